"""The world that `init_process_group(enable_reconfigure=True)` makes, from torch 2.14.

It has no members until `reconfigure` names them by their *handles*. A handle holds the address and
the secret of a process's door. The members meet in a store at the first handle's door, so they need
no store of torch's.
"""

from __future__ import annotations

import json
import os
import secrets
import socket
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..bootstrap.door import Door
from ..bootstrap.peer_info import Contact
from ..bootstrap.peer_store import PeerStore
from ..bootstrap.rendezvous import store_host
from ..comm.job import Job, Place
from ..common.constants import VERSION
from ..common.torch_internals import is_on_record, never_traced, record_world_size
from .process_group import Group
from .work import Work


class _Handle(NamedTuple):
    """What a reconfigure handle says."""

    door: Contact
    secret: str

    @classmethod
    def read(cls, text: str) -> _Handle:
        with suppress(ValueError, TypeError, KeyError):
            fields = json.loads(text)
            return cls(Contact.read(fields["door"]), str(fields["secret"]))
        # The text is not quoted, since it may hold a secret.
        raise ValueError(
            f"a handle given to reconfigure is not one of hetccl {VERSION}'s; pass each process's "
            "dist._get_reconfigure_handle() unchanged"
        )


@never_traced
class ReconfigurableGroup(Group):
    """A group whose members, rank and size change at each `reconfigure`."""

    def __init__(self, request: Any, pg_options: Any, device_id: torch.device | None) -> None:
        self._rank, self._size = request.group_rank, request.group_size
        dist.ProcessGroup.__init__(self, self._rank, self._size)  # type: ignore[call-arg]
        self._begin(request.store)
        self.pg_options, self._device = pg_options, device_id
        self._place, self._timeout = Place(self._rank, self._size), request.timeout.total_seconds()
        towards = store_host(request.store) or os.environ.get("MASTER_ADDR") or socket.gethostname()
        self._door, self._pid = Door.open(towards, secrets.token_hex(16)), os.getpid()
        self._used: set[int] = set()

    def __getattr__(self, name: str) -> Any:
        if name in ("communicator", "job"):
            raise ValueError(
                "the group was made with enable_reconfigure=True, and has no members until "
                "dist._reconfigure succeeds; call that first"
            )
        raise AttributeError(f"a hetccl group has no attribute {name!r}")

    def getRank(self) -> int:
        return self._rank

    def getSize(self) -> int:
        return self._size

    @property
    def supports_reconfigure(self) -> bool:
        return True

    def get_reconfigure_handle(self) -> str:
        return json.dumps({"door": self._door.me.as_json(), "secret": self._door.secret})

    def reconfigure(self, opts: Any) -> Work:
        """Ends the group's present communicator, and makes one among `opts.handles`.

        It returns once all of them have met, so its Work is already complete.
        """
        handles = self._checked(opts.uuid, opts.handles)
        seconds = opts.timeout.total_seconds() if opts.timeout else self._timeout
        self._used.add(opts.uuid)
        self._end_communicator()
        first, ranks, name = handles[0], range(len(handles)), f"reconfigure/{opts.uuid}"
        rank = [self._door.is_own(each.door) for each in handles].index(True)
        # A door dials with its own secret, so another process's store needs a door with its secret.
        with closing(Door.open(first.door.address, first.secret)) as guest:
            door = guest if rank else self._door
            store = PeerStore(door, first.door, name, seconds, server_rank=0)
            try:
                job = Job(store, ranks, rank, seconds, self._device, False, self._place)
            finally:
                store.hang_up()
                self._door.stores.retire(name)
        self._adopt(job, job.make_group(ranks, seconds, self.pg_options))
        self.communicator.health.set_timeout(self._timeout)
        self._device = self.communicator.device
        if is_on_record(self):
            record_world_size(self, self._size)
        return Work(self, [])

    def _checked(self, uuid: int, given: Collection[str]) -> list[_Handle]:
        """The handles in the order of their ranks. Raises before anything has changed."""
        handles = [_Handle.read(h) for h in (given if isinstance(given, list) else sorted(given))]
        if uuid in self._used:
            raise ValueError(f"reconfigure was given uuid={uuid} before; pass a new one each time")
        if len(set(handles)) < len(handles):
            raise ValueError("reconfigure was given one handle twice; pass one for each process")
        if not any(self._door.is_own(each.door) for each in handles):
            raise ValueError(
                f"none of the {len(handles)} handles given to reconfigure is that of this process, "
                f"on {self._door.me.host}; only the members of the new group may call it"
            )
        return handles

    def _end_communicator(self) -> None:
        if "communicator" in vars(self):
            self._timeout = self.communicator.health.timeout
            # A call in flight may need a rank that is about to be left out.
            (self._abort if self.communicator.busy else self._shut_down)()
            del self.job, self.communicator

    def _get_backend(self, device: torch.device) -> Any:
        # torch asks this while it makes the group, to see whether it should connect at once.
        return super()._get_backend(device) if "communicator" in vars(self) else _Unconfigured()

    get_backend = _get_backend

    def _end(self, how: Callable[[], None]) -> None:
        if "communicator" in vars(self):
            super()._end(how)
        self._store = None
        if os.getpid() == self._pid:
            self._door.close()


class _Unconfigured:
    """The c10d backend of a group that has no members yet."""

    supports_splitting = False
