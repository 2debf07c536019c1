"""A door: a listener through which a process serves stores and reaches other processes' doors.

Every job has a door. A process that is yet to join a job opens one of its own.
"""

from __future__ import annotations

import socket
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from ..common import settings
from ..common.constants import VERSION
from . import address
from .connection import Connection
from .listener import Listener
from .peer_info import Contact
from .store_server import StoreServer

# The rank of a process that is in no job.
_NO_RANK = -1


def contact_of(peer: Contact) -> Contact:
    """The part of a peer info that is needed to dial the rank."""
    return Contact(**{field.name: getattr(peer, field.name) for field in fields(Contact)})


class Door:
    """An open listener, with its contact and the server of this process's stores."""

    def __init__(self, listener: Listener, me: Contact, secret: str) -> None:
        """`secret` is the shared part of the listener's secret, without HETCCL_SECRET."""
        self.listener, self.me, self.secret = listener, contact_of(me), secret
        self.stores = StoreServer()
        listener.handlers["store"] = self.stores.serve

    @classmethod
    def open(cls, towards: str, secret: str) -> Door:
        """Listens on the interface of HETCCL_SOCKET_IFNAME, or else on the one towards a host."""
        usual = address.address_towards(towards)
        interface = address.chosen_interface(usual)
        listener = Listener(address.address_of_interface(interface) if interface else usual)
        me = Contact(
            _NO_RANK, VERSION, socket.gethostname(), address.network_identity(), listener.address,
            listener.port, listener.local_name,
        )  # fmt: skip
        door = cls(listener, me, secret)
        listener.open((settings.text("SECRET") + secret).encode())
        return door

    def close(self) -> None:
        self.stores.close()
        self.listener.close()

    def is_own(self, peer: Contact) -> bool:
        return peer.local_name == self.me.local_name

    def dial(
        self, peer: Contact, timeout: float, check: Callable[[], None] = lambda: None, **hello: Any
    ) -> Connection:
        """Connects to a door that has the same secret, by its Unix socket if that is in reach."""
        return self.listener.dial(peer, peer.network == self.me.network, timeout, check, **hello)
