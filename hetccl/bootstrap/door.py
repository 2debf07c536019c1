"""A door: a listener through which a process serves stores and reaches other processes' doors.

Every job has a door. A process that is yet to join a job opens one of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..common import settings
from . import address
from .connection import Connection
from .listener import Listener
from .peer_info import Contact
from .store_server import StoreServer


class Door:
    """An open listener, with its contact and the server of this process's stores."""

    def __init__(self, listener: Listener, secret: str) -> None:
        """`secret` is the shared part of the listener's secret, without HETCCL_SECRET."""
        self.listener, self.me, self.secret = listener, listener.contact, secret
        self.stores = StoreServer()
        listener.handlers["store"] = self.stores.serve

    @classmethod
    def open(cls, towards: str, secret: str) -> Door:
        """Listens on the interfaces of HETCCL_SOCKET_IFNAME, or else on the one towards a host."""
        usual = address.address_towards(towards)
        chosen = address.addresses_of(address.chosen_interfaces(usual))
        listener = Listener(chosen[0][0] if chosen else usual, chosen=chosen)
        door = cls(listener, secret)
        listener.open((settings.text("SECRET") + secret).encode())
        return door

    def close(self) -> None:
        self.stores.close()
        self.listener.close()

    def is_own(self, peer: Contact) -> bool:
        return peer.local_name == self.me.local_name

    def knows_gone(self, peer: Contact) -> bool:
        """Whether the control tree of the door's job has reported the peer's death or exit."""
        return peer.rank in self.listener.mender.reach.gone

    def dial(
        self, peer: Contact, timeout: float, check: Callable[[], None] = lambda: None, **hello: Any
    ) -> Connection:
        """Connects to a door that has the same secret, by its Unix socket if that is in reach."""
        return self.listener.dial(peer, peer.network == self.me.network, timeout, check, **hello)
