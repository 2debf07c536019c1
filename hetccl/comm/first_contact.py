"""Joins a rank to its neighbours in the control tree, while only the store can tell of them."""

from __future__ import annotations

import errno
import json
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from torch.distributed import DistError, Store

from ..bootstrap import address
from ..bootstrap.connection import Message
from ..bootstrap.listener import Listener
from ..bootstrap.peer_info import Contact
from ..bootstrap.redial import REFUSAL_SECONDS
from ..bootstrap.rendezvous import pause
from ..common.failure import Failure
from ..common.log import warn_once
from ..discovery.domains import check_addresses
from ..errors import PeerError
from ..fault.tree import Tree, neighbours_of

_WATCH_SECONDS = 0.2
# A dial that takes this long is warned about. If the host still has no route, it is given up.
_PATIENT_SECONDS = 3.5
_CURE = "check HETCCL_SOCKET_IFNAME and HETCCL_SECRET on both, and the firewall"


class FirstContact:
    """Dials the rank's parent, and watches over its children until they have connected.

    A child that cannot dial this rank asks through the store to be dialed.
    """

    def __init__(self, store: Store, ranks: Sequence[int], listener: Listener, tree: Tree) -> None:
        """Publishes the rank's contact."""
        self._store, self._listener, self._tree, self._size = store, listener, tree, len(ranks)
        self._me = me = listener.contact
        index = ranks.index(me.rank)
        self._children = [ranks[at] for at in neighbours_of(index, len(ranks))]
        self.parent = self._children.pop(0) if index else None
        self._refused_since: dict[int, float] = {}
        self._done = threading.Event()
        self._watcher = threading.Thread(target=self._watch_children, daemon=True)
        listener.mender.ask_to_call_back = self._ask_to_call_back
        store.set(f"contact/{me.rank}", json.dumps(me.as_json()))
        self._watcher.start()

    def close(self) -> None:
        self._done.set()
        self._watcher.join()
        self._listener.mender.ask_to_call_back = self._tree.ask_to_call_back

    def attach(self, found: Message, timeout: float) -> None:
        """Connects to the parent, whose contact is `found`."""
        me = self._me
        # Different versions could make plans that do not fit together. Every version must keep the
        # three fields read here, so that it can report the difference.
        if found["version"] != me.version:
            raise ValueError(
                f"rank {found['rank']} on {found['host']} runs hetccl {found['version']}, but {me} "
                f"runs hetccl {me.version}; install one version on all ranks"
            )
        parent = Contact.read(found)
        check_addresses([parent, me])
        place = f"{parent.address} port {parent.port}"
        try:
            try:
                self._tree.attach(parent, min(timeout, _PATIENT_SECONDS))
            except TimeoutError as error:
                has_no_route = getattr(error.__cause__, "errno", 0) == errno.ENETUNREACH
                if has_no_route or timeout <= _PATIENT_SECONDS:
                    raise
                warn_once(f"{me} is still trying to reach {parent} at {place}: {error}; {_CURE}")
                self._tree.attach(parent, timeout - _PATIENT_SECONDS)
        except OSError as error:
            # Some interfaces, such as docker0, have the same address on every host.
            dialed_itself = parent.address == me.address and parent.network != me.network
            if isinstance(error, ConnectionRefusedError) and not dialed_itself:
                cause = f"{parent} died at start-up, or a firewall keeps {me} from {place}"
                raise Failure.of(PeerError, cause, [parent.rank]).raised() from None
            cause = f"{me} cannot reach {parent} at {place}: {error}; {_CURE}"
            raise Failure.of(PeerError, cause, [parent.rank, me.rank]).raised() from None

    def _ask_to_call_back(self, peer: Contact, request: Message) -> None:
        if peer.rank == self.parent:
            with suppress(DistError):
                self._store.set(f"call/{self._me.rank}", json.dumps(request))

    def _watch_children(self) -> None:
        seconds = max(_WATCH_SECONDS, pause(0, self._size))
        with suppress(DistError):
            while not self._done.wait(seconds):
                for rank in set(self._children) - self._tree.ever_joined:
                    self._look_after(rank)

    def _look_after(self, rank: int) -> None:
        """Dials a child that has asked for that. Notices one that died before it could connect."""
        store = self._store
        if not store.check([f"contact/{rank}"]):
            return
        if store.check([f"call/{rank}"]):
            self._listener.mender.call_back(json.loads(store.get(f"call/{rank}")))
        child, now = json.loads(store.get(f"contact/{rank}")), time.monotonic()
        if not address.refuses(child["address"], child["port"], child["network"]):
            self._refused_since.pop(rank, None)
            return
        # Another host may be refusing all connections, and be about to dial.
        patience = REFUSAL_SECONDS * (child["network"] != self._me.network)
        if now - self._refused_since.setdefault(rank, now) >= patience:
            self._tree.announce({"type": "died", "rank": rank, "host": child["host"]})
