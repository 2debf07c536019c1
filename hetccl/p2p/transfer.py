"""A transfer is one send or receive, from its posting until its tensor is free again."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from .. import _core
from .._core import ENDED, ENQUEUED, FAILED
from ..common.constants import SLICE_SECONDS
from ..errors import HetcclError
from ..executor.pending import Pending
from ..executor.stand_ins import StandIns
from ..executor.submit_thread import connecting, unissued

if TYPE_CHECKING:
    from .mailbox import Mailbox


class Transfer(Pending):
    """A send or receive that has been posted. A caller that waits for it moves all of them on."""

    in_turn = False
    # The error of a transfer that has failed alone, in a group that goes on.
    error: HetcclError | None = None
    stand_ins: StandIns | None = None
    # Whether `wait` may return once the caller's stream follows the transfer.
    only_orders = False
    # Anything else that must live as long as the transfer.
    owner: object = None
    # The receives with its tag that were still to copy a stand-in back when this one was posted.
    earlier: Sequence[Transfer] = ()
    # Whether it is one replay of a transfer that a graph has captured.
    is_captured = False
    # When it was first seen to be waiting for a link that has closed.
    cut_off_at = math.inf

    def __init__(
        self,
        mailbox: Mailbox,
        core: _core.Transfer,
        tensor: Tensor | None,
        nbytes: int,
        sends: bool,
        peer: int | None,
        tag: int,
    ) -> None:
        """`peer` is None for a receive from any rank. A graph keeps its own tensors."""
        self.health, self._mailbox, self.core = mailbox.health, mailbox, core
        self._tensor = tensor
        self.sends, self._peer, self.tag, self.nbytes = sends, peer, tag, nbytes

    @property
    def peer(self) -> int | None:
        """The peer's rank in the group. A receive from any rank has one once a message matches."""
        if self._peer is None and (matched := _core.transfer_peer(self.core)) != _core.ANY_RANK:
            self._peer = matched
        return self._peer

    def source(self) -> int | None:
        return self.peer if ENQUEUED <= self.state <= ENDED else None

    @property
    def state(self) -> int:
        """The transfer's stage in the core, plus FAILED if it has failed."""
        if self.health.is_inherited:
            return FAILED
        return _core.transfer_state(self._mailbox.core, self.core)

    def ended(self) -> bool:
        state = self.state
        if state & ENDED == ENDED:
            self._release(state)
        return state >= ENDED

    def wait(self, limit: float, may_only_order: bool = True) -> None:
        if self.health.is_inherited:
            raise self.health.error()
        stays = limit == math.inf
        only_orders = self.only_orders and stays and may_only_order
        wanted = ENQUEUED if only_orders else ENDED
        state = self._move_on(limit if limit < SLICE_SECONDS else SLICE_SECONDS, stays, only_orders)
        if state < wanted:
            since = time.monotonic() - SLICE_SECONDS if stays else math.inf

            def poll(seconds: float) -> bool:
                nonlocal state
                self.check(since)
                state = self._move_on(seconds, stays, only_orders)
                return state >= wanted

            self._block(poll, limit, waited=min(limit, SLICE_SECONDS))
        if state == ENQUEUED:
            self._order_callers_stream()
        elif state & ENDED == ENDED:
            self._release(state)
        if state & FAILED:
            self._mailbox.explain_failure()
            raise self.error or self.health.error()
        if self.earlier:
            self._finish_earlier()

    def finish(self) -> None:
        self.wait(math.inf, may_only_order=False)

    def when_ended(self, callback: Callable[[], None]) -> None:
        self._mailbox.watcher.add(self, callback)

    def check(self, waited_since: float) -> None:
        """Fails the transfer if its peer has gone. Times the group out if the transfer has not
        moved for too long since the time `waited_since`, at which someone began to wait for it."""
        self._mailbox.give_up_if_hopeless(self)
        timeout, now = self.health.timeout, time.monotonic()
        if now - waited_since > timeout and self.state < ENDED:
            _, _, moved_at = _core.transfer_progress(self._mailbox.core, self.core)
            if now - moved_at > timeout:
                self.health.time_out(str(self), timeout, self.awaited_ranks())

    def awaited_ranks(self) -> list[int]:
        """The world ranks that the transfer is waiting for."""
        ranks = list(self.health.peer_infos)
        if (peer := self.peer) is not None:
            return [ranks[peer]]
        return [rank for rank in ranks if rank != self.health.me.rank]

    def __str__(self) -> str:
        """What the transfer is waiting for, worded to follow "waits for" in an error message."""
        peer = "any rank" if self.peer is None else self.health.peer_infos[self.awaited_ranks()[0]]
        return f"{peer} to {'receive' if self.sends else 'send'} a message with tag {self.tag}"

    def _move_on(self, seconds: float, stays: bool, only_orders: bool) -> int:
        mailbox = self._mailbox
        allows_waits = only_orders and not (unissued or connecting)
        arguments = mailbox.core, self.core, seconds, stays, only_orders, allows_waits
        if not mailbox.streams or mailbox.streams.backend.is_active():
            return _core.transfer_wait(*arguments)
        with mailbox.streams.backend.active():
            return _core.transfer_wait(*arguments)

    def _order_callers_stream(self) -> None:
        mailbox, peer = self._mailbox, self.peer
        assert mailbox.streams and peer is not None
        route = mailbox.routes[peer]
        stream = route.send_stream if self.sends else route.receive_stream
        assert stream
        mailbox.streams.backend.wait_event(stream.record_event())
        # The tensor stays until the transfer ends, since it may be from another stream's pool.
        mailbox.on_streams.append(self)
        unissued.discard(self)

    def _finish_earlier(self) -> None:
        """Copies back the messages that came before this one, though nobody may wait for them."""
        earlier, self.earlier = self.earlier, ()
        for receive in earlier:
            if receive.peer == self.peer and not receive.error:
                receive.finish()

    def _release(self, state: int) -> None:
        """Copies a stand-in's data back, and lets go of the tensors. The transfer has ended."""
        if state == ENDED:
            if self.stand_ins:
                self._copy_back(self.stand_ins)
        elif not self.error:
            # A dump lists the transfers that were outstanding when the group failed.
            self._mailbox.explain_failure()
        self._tensor = self.stand_ins = None
        self._mailbox.outstanding.pop(self.core, None)
        self._mailbox.copying_back.pop(self, None)
        unissued.discard(self)

    def _copy_back(self, stand_ins: StandIns) -> None:
        streams = self._mailbox.streams
        if stand_ins.writes_back and streams and not stand_ins.plain[0].is_cpu:
            stream = streams.spare()
            with streams.backend.active(), stream.current():
                stand_ins.finish()
                stream.synchronize()
        else:
            stand_ins.finish()
