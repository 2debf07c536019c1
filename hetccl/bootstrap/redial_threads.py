"""The threads that redial for broken lines: one for each peer, for as long as it has any."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from functools import partial

from ..common.log import log
from .line import Line
from .peer_info import Contact
from .redial import Dialer, Redial

# The end that did not open a line waits this long, so that usually only the opener dials. Both wait
# if the peer has hung up, since this rank is often about to close its end too.
_DEFERENCE_SECONDS = 0.03
# How often a rank whose dials fail asks the peer to dial.
CALL_BACK_SECONDS = 0.2


def on_new_thread(name: str, work: Callable[[], None]) -> None:
    """Starts `work` on a thread, or else runs it. Python starts none at exit, when calls go on."""
    try:
        threading.Thread(target=work, name=name, daemon=True).start()
    except RuntimeError:
        work()


class RedialThreads:
    """The lines that want a dial, by peer, and the threads that work through them."""

    def __init__(self, dialer: Dialer, request_call: Callable[[Line], None]) -> None:
        """`request_call` asks a line's other end to dial."""
        self._dialer, self._request_call = dialer, request_call
        self._lock = threading.RLock()
        self._mending: dict[str, list[Line]] = {}
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True

    def mend(self, line: Line) -> None:
        peer = line.peer
        with self._lock:
            if (lines := self._mending.get(peer.local_name)) is not None:
                return None if line in lines else lines.append(line)
            self._mending[peer.local_name] = [line]
        on_new_thread("hetccl-redial", partial(self._keep_mending, peer))

    def _keep_mending(self, peer: Contact) -> None:
        while True:
            try:
                return self._mend_all(peer)
            except Exception:
                log.exception("hetccl: mending a connection to %s met an error, and goes on", peer)
                time.sleep(1)

    def _mend_all(self, peer: Contact) -> None:
        """Dials for a peer's lines, one after another, until none wants that."""
        redial, next_request = Redial(self._dialer, peer), time.monotonic() + CALL_BACK_SECONDS
        while lines := self._still_to_mend(peer):
            line = next((each for each in lines if each.is_opener), lines[0])
            if (seconds := self._deference(line)) > 0:
                time.sleep(seconds)
                continue
            closed = [each for each in lines[1:] if each.peer_hung_up]
            if redial.attempt(line, partial(self._check_wanted, line), closed):
                time.sleep(redial.pause * line.wants_dial)
                continue
            # A line that only wanted to go home still works where it is.
            line.wants_home = False
            broken = [each for each in lines if each.broken_at is not None]
            self._end_if_gone(broken, redial)
            if time.monotonic() > next_request:
                next_request = time.monotonic() + CALL_BACK_SECONDS
                for each in filter(lambda each: each.wants_dial, broken):
                    self._request_call(each)
            if line.wants_dial:
                time.sleep(redial.pause)
            elif not line.has_ended:
                # The peer's own dial has mended the line, so the failures say nothing of the peer.
                redial = Redial(self._dialer, peer)

    def _end_if_gone(self, broken: list[Line], redial: Redial) -> None:
        """Ends each broken line that shows its peer to have gone, or all if a tripwire does."""
        gone = [line for line in broken if redial.has_gone(line)]
        for line in broken if any(each.is_tripwire for each in gone) else gone:
            # A tripwire stays until the death has been reported, since a live peer will mend it.
            # Meanwhile its requests for a dial make a dead peer's host reset the tree's line.
            if not line.is_tripwire or line.lingers or line.peer.rank in self._dialer.reach.gone:
                line.end()

    def _deference(self, line: Line) -> float:
        """How much longer to leave a line to the peer, who may be working through many."""
        since = line.broken_at
        if since is None or not line.path or (line.is_opener and not line.peer_hung_up):
            return 0.0
        if not line.is_opener:
            since = max(since, self._dialer.reach.mended_at.get(line.peer.local_name, since))
        return since + _DEFERENCE_SECONDS - time.monotonic()

    def _still_to_mend(self, peer: Contact) -> list[Line]:
        with self._lock:
            lines = self._mending[peer.local_name]
            lines[:] = [line for line in lines if line.wants_dial and not self._is_closed]
            if not lines:
                del self._mending[peer.local_name]
            return lines.copy()

    def _check_wanted(self, line: Line) -> None:
        if self._is_closed or not line.wants_dial:
            raise ConnectionAbortedError("the line needs no socket any more")
