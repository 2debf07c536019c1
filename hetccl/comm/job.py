"""A job: the processes that have met on one store, with their control tree and their groups.

This module also ends the process's jobs when it exits, and disowns them in a forked child.
"""

from __future__ import annotations

import ctypes
import math
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .. import _core
from ..bootstrap.connection import Connection, Message
from ..bootstrap.generation import generation
from ..bootstrap.peer_info import Contact
from ..bootstrap.peer_store import PeerStore
from ..bootstrap.rendezvous import name_of, without_prefixes
from ..common import exiting
from ..common.failure import Failure
from ..common.log import log
from ..common.settings import dump_folder, parse_path
from ..common.torch_internals import warn_if_untested
from ..errors import HetcclError
from ..executor.futures import debts
from ..executor.libraries import free_stranded
from ..fault import dump_requests, dumps
from ..fault.roll_call import Last
from ..link.budget import Budget, Bytes, budget
from .communicator import Communicator, Services
from .leases import Leases
from .startup import Startup

_ALL_FAILED = "all failed"

# The jobs that are open in this process.
_jobs: list[Job] = []


class Place(NamedTuple):
    """A process's rank in its launch, and the launch's size. They choose its device and domain."""

    rank: int
    size: int


def _worlds_place() -> Place | None:
    """A process has one place in the cluster, whatever its rank is in a later job."""
    world = dist.group.WORLD
    if world is None:
        return None
    job = getattr(world, "job", None)
    return job.place if isinstance(job, Job) else Place(world.rank(), world.size())


def _tell(group: Communicator, notice: Message) -> None:
    if notice["type"] == _ALL_FAILED:
        group.health.accept(Failure.read(notice), is_news=False)
    else:
        group.monitor.on_notice(notice)


def dump_all(given: str | os.PathLike[str] | None) -> list[Path]:
    folder = dump_folder() if given is None else parse_path(given)
    if folder is None:
        raise ValueError("hetccl.dump needs a folder; pass one, or set HETCCL_DUMP_DIR")
    return [job.dump(folder) for job in _jobs]


def _let_callbacks_end() -> None:
    """Waits for futures' callbacks, which may still have collectives to make."""
    with suppress(HetcclError):
        debts.await_callbacks()


def _groups_of_all_jobs() -> list[tuple[Job, Communicator]]:
    return [(job, group) for job in _jobs.copy() for group in job.assembled_groups()]


def _after_main(error: BaseException | None) -> None:
    """Runs when the main program ends. An uncaught exception fails every group."""
    if not error:
        return _let_callbacks_end()
    for _, group in _groups_of_all_jobs():
        group.health.fail_here(f"ended with {error!r}")


def _destroy_all() -> None:
    _let_callbacks_end()
    groups = _groups_of_all_jobs()
    # Leave every group before closing any, since a peer may be waiting in any of them.
    for _, group in groups:
        group.leave()
    for job, group in reversed(groups):
        job.destroy_group(group)


def _disown_all() -> None:
    """Leaks the parent's jobs in a forked child, where destructors would disturb the peers."""
    for job in _jobs:
        job.disown()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(job))
    _jobs.clear()


os.register_at_fork(after_in_child=_disown_all)


class Job:
    """This process's part of a job. It lives until the last of its groups is destroyed.

    The groups share the job's backend, listener and control tree. The job passes the tree's notices
    and the listener's connections on to the right group.
    """

    def __init__(
        self,
        store: dist.Store,
        ranks: Sequence[int],
        rank: int,
        timeout: float,
        device_id: torch.device | None,
        one_launch: bool,
        place: Place | None = None,
    ) -> None:
        """Meets the other `ranks` on the store.

        `one_launch` says that the ranks share a default group, and so must have one topology file.
        `place` is given by a process that has had another rank before, and keeps its device.
        """
        warn_if_untested()
        self.place = place or _worlds_place() or Place(rank, len(ranks))
        self._rank, self._pid = rank, os.getpid()
        self._groups: dict[str, Communicator] = {}
        self._undestroyed: dict[str, Communicator] = {}
        self._made: Counter[tuple[int, ...]] = Counter()
        # For each list of members, the leases of its groups, by the group's name.
        self._siblings: defaultdict[tuple[int, ...], dict[str, Leases]] = defaultdict(dict)
        self._lock = threading.RLock()
        self._has_dumped = self._is_door_held = False
        with ExitStack() as resources:
            with generation(store, ranks, rank, timeout) as this:
                start = Startup(this, ranks, rank, timeout, resources, self.place)
                met = start.meet(self, device_id, one_launch)
                self.peer_infos = {info.rank: info for info in met}
            self._resources = resources.pop_all()
        self._name, self._dump_folder = this.name, start.settings.dump_folder
        self.door = start.door
        # Apart from the resources, since a job that has ended has nothing to dump.
        self._dump_service = ExitStack()
        self._dump_service.enter_context(
            dump_requests.served(self, self._name, self.peer_infos[rank], self._dump_folder)
        )
        self.has_classes = start.settings.traffic_classes
        self._services = Services(
            start.backend, start.listener, start.control, self._dump_on_failure
        )
        # torch keeps only the C++ half of a store that is written in Python. So hold the innermost
        # store, to keep its Python half alive.
        self._stores = [without_prefixes(store)]
        start.listener.handlers.update(dict.fromkeys(("link", "lease", "registered"), self._answer))
        start.listener.on_error = self._fail_to_listen
        budget.limit = Bytes(start.settings.device_memory, start.settings.host_memory)
        # Only the first job sizes the thread pool. A later job may know fewer of the ranks that
        # share this host's cores.
        if not _jobs:
            _core.pool_resize(self.peer_infos[rank].threads)
        _jobs.append(self)
        if _destroy_all not in exiting.at_the_end:
            exiting.after_main.append(_after_main)
            exiting.at_the_end.append(_destroy_all)
            exiting.watch()

    def make_group(
        self,
        ranks: Sequence[int],
        timeout: float,
        pg_options: Any,
        own: Budget | None = None,
    ) -> Communicator:
        """Makes a group of `ranks`, all of which must call this.

        `own` is a memory budget to use in place of the process's.
        """
        if os.getpid() != self._pid:
            raise next(iter(self._groups.values())).health.error()
        with self._lock:
            self._has_dumped = False
            self._made[tuple(ranks)] += 1
            name = f"{name_of(ranks)}.{self._made[tuple(ranks)]}"
        peer_infos = [self.peer_infos[rank] for rank in ranks]
        group = Communicator(name, peer_infos, ranks.index(self._rank), timeout, self._services)
        self._groups[name] = group
        store = PeerStore(self.door, peer_infos[0], name, timeout, group.health.check)
        try:
            for notice in self._services.control.tree.notices():
                _tell(group, notice)
            # A lease stays with its budget.
            siblings = {} if own else self._siblings[tuple(ranks)]
            group.assemble(store, pg_options, own or budget, siblings)
        except BaseException as error:
            if isinstance(error, HetcclError) and error.ranks:
                # Peers that got further must blame the ranks at fault, and not this rank.
                group.health.fail(type(error), str(error), error.ranks)
            group.health.fail_on(error, "making the group")
            self._forget(group)
            raise
        finally:
            store.hang_up()
        self._undestroyed[name] = group
        return group

    def destroy_group(self, group: Communicator) -> None:
        # A group is destroyed once, however many threads and signal handlers ask.
        if os.getpid() != self._pid or not self._undestroyed.pop(group.name, None):
            return
        # The caller is in a `finally` or an `except`. The peers may be waiting in another call, so
        # fail the group and do not wait for them.
        if (error := exiting.error_in_hand()) and group.busy:
            group.health.fail_here(f"ended with {error!r}")
        try:
            _let_callbacks_end()
            group.close()
        except BaseException as interruption:
            group.health.fail_on(interruption, "destroying the group")
            raise
        finally:
            self._forget(group)
            group.health.log_if_unheard(math.inf)

    def destroy_later(self, group: Communicator) -> None:
        """Destroys a group on a new thread, since the garbage collector may hold any lock."""
        if group.name in self._undestroyed:
            ending = partial(self.destroy_group, group)
            threading.Thread(target=ending, name="hetccl-end", daemon=False).start()

    def contacts(self) -> list[Contact]:
        """Where each of the job's ranks listens."""
        return [Contact.read(info.as_json()) for info in self.peer_infos.values()]

    def fail_every_group(self, failure: Failure) -> None:
        """Fails all of the job's groups on all ranks, including groups that are yet to be made."""
        self._services.control.announce({"type": _ALL_FAILED, **failure._asdict()})

    def dead_ranks(self) -> set[int]:
        notices = self._services.control.tree.notices()
        return {notice["rank"] for notice in notices if notice["type"] == "died"}

    def hold_door(self) -> None:
        """Keeps the door and the control tree open after the last group, until `release_door`."""
        self._is_door_held = True

    def release_door(self) -> None:
        with self._lock:
            self._is_door_held, has_ended = False, self not in _jobs
        if has_ended:
            self._resources.close()

    def disown(self) -> None:
        self._undestroyed.clear()
        for group in self._groups.values():
            group.disown()

    def dump(self, folder: Path) -> Path:
        with self._lock:
            groups = [group.state() for group in list(self._groups.values())]
            return dumps.write(folder, self._name, self.peer_infos[self._rank], groups)

    def on_notice(self, notice: Message) -> None:
        if "group" not in notice:
            for group in list(self._groups.values()):
                _tell(group, notice)
        elif named := self._groups.get(notice["group"]):
            named.monitor.on_notice(notice)

    def keep_house(self) -> None:
        for group in self.assembled_groups():
            group.keep_house()
        free_stranded()

    def last_call(self, group: str) -> Last:
        found = self._groups.get(group)
        return found.monitor.recorder.last() if found else (0, "")

    def partners(self, group: str) -> list[int]:
        """The world ranks with which this rank has a send or receive outstanding in the group."""
        found = self._groups.get(group)
        transfers = found.state()["transfers"] if found else []
        peers = {each["peer"] for each in transfers}
        # A receive from any source may be waiting for any member.
        return sorted(found.health.peer_infos if found and None in peers else peers)

    def assembled_groups(self) -> list[Communicator]:
        return [group for group in list(self._groups.values()) if group.assembled.is_set()]

    def _dump_on_failure(self) -> None:
        """Writes a dump for the first failure only, since later ones follow from it.

        Making a new group shows that the program has recovered, and allows another dump.
        """
        with self._lock:
            has_dumped, self._has_dumped = self._has_dumped, True
        try:
            if self._dump_folder and not has_dumped:
                self.dump(self._dump_folder)
        except OSError as error:
            log.warning("hetccl: rank %d cannot write to HETCCL_DUMP_DIR: %s", self._rank, error)

    def _fail_to_listen(self, error: OSError) -> None:
        for group in list(self._groups.values()):
            group.health.fail_on(error, "accepting a connection")

    def _answer(self, connection: Connection, hello: Message) -> None:
        """Passes a peer's request to the group that it names, once that group is ready."""
        # The peer has finished making the group, so this rank has at least begun to make it.
        while group := self._groups.get(hello["group"]):
            if group.assembled.wait(0.1):
                return group.answer(connection, hello)

    def _forget(self, group: Communicator) -> None:
        """Drops a group, and closes the job if no group is left."""
        self.door.stores.retire(group.name)
        with self._lock:
            self._groups.pop(group.name, None)
            if self._groups or self not in _jobs:
                return
            _jobs.remove(self)
            is_door_held = self._is_door_held
        self._dump_service.close()
        if not is_door_held:
            self._resources.close()
        self._stores.clear()
        free_stranded()
        if not _jobs:
            _core.pool_resize(1)
