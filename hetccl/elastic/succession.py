"""Replaces torch's default group by the next world, and keeps what lasts from world to world."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ..bootstrap.door import Door
from ..bootstrap.peer_store import PeerStore
from ..c10d.creation import Started
from ..c10d.process_group import Group
from ..comm.job import Job, Place
from ..common import exiting
from ..common.constants import NAME
from ..common.log import log
from ..common.torch_internals import clear_dtensor_caches, name_next_group
from ..errors import HetcclError
from .agreement import Agreement, Terms, store_name
from .invitation import Invitation, MeetingPlace
from .roster import Member, Roster

# How often a start with the same members may fail. A newcomer gives up sooner, since it is the
# likeliest cause, and the others can then go on without it.
_TRIES, _NEWCOMERS_TRIES = 3, 2
_REPOST_SECONDS = 5.0
_NAMES_IN_A_WORLD = 10**9


class Succession:
    """This process's part in a series of worlds. It is a dependent of the present one.

    The process keeps one door through all of them. So members that are in different worlds, after a
    start that failed for only some, still find each other, and one that was left out is told so.
    """

    def __init__(
        self,
        door: Door,
        roster: Roster,
        close_door: Callable[[], None],
        device_id: torch.device | None = None,
    ) -> None:
        self.agreement, self._close_door = Agreement(door, roster), close_door
        self._pid = os.getpid()
        # What the next world takes over from the last.
        self._device = device_id
        self._pg_options: Any = None
        self._place: Place | None = None
        self._store: PeerStore | None = None
        # Where this world's invitation lies, and when to try again if it could not be put there.
        self._posted_at: MeetingPlace | None = None
        self._next_post = 0.0
        # A control tree that ends without a goodbye would report this process's exit as a death.
        exiting.at_the_end.append(self.close)

    @classmethod
    def of(cls, world: Group) -> Succession:
        """The world's succession. If it has none, it is the first world, whose door is kept."""
        for dependent in world.dependents:
            if isinstance(dependent, Succession):
                return dependent
        job = world.job
        members = tuple(Member(door.rank, door) for door in job.contacts())
        roster = Roster(0, members, len(members), world.communicator.health.timeout)
        succession = cls(job.door, roster, job.release_door)
        job.hold_door()
        world.dependents.append(succession)
        return succession

    def fail(self, what_happened: str) -> None:
        """Does nothing, since the world itself tells the peers."""

    def close(self) -> None:
        exiting.cancel(self.close)
        if os.getpid() == self._pid:
            self.agreement.close()
            self._drop_store()
            self._close_door()

    def invite(self, place: MeetingPlace) -> None:
        """Posts the invitation, once for each world. A meeting place that fails stops no call."""
        if place == self._posted_at or time.monotonic() < self._next_post:
            return
        door = self.agreement.door
        try:
            Invitation(door.me, door.secret).post(place)
            self._posted_at = place
        except (OSError, ValueError, dist.DistError) as error:
            self._next_post = time.monotonic() + _REPOST_SECONDS
            log.warning(
                "hetccl: no process can join until rank 0, on %s, can write to the meeting place: "
                "%s", door.me.host, error,
            )  # fmt: skip

    def replace(self, world: Group, terms: Terms) -> None:
        """Destroys the world and its groups, and starts the next. On an error, no world is left."""
        self._device = world.communicator.device
        self._pg_options, self._place = world.pg_options, world.job.place
        world.dependents.remove(self)
        # The old control tree must last until every member has come, since a member that waits in
        # a group without the dead rank hears of the failure only through the tree.
        job, roster = world.job, self.agreement.formed
        job.hold_door()
        try:
            self.agreement.arrive()
            late = roster.blamed_for_timeout(_spread_failure(world))
            self.agreement.reported_dead = dead = roster.keys_of(job.dead_ranks())
            for group in job.assembled_groups():
                # Destroying a group waits for its calls and messages, perhaps for a silent rank.
                group.health.set_timeout(min(group.health.timeout, terms.seconds))
            dist.destroy_process_group()
            self.agreement.agree(replace(terms, suspects=late | dead))
            self.start(terms)
        except BaseException:
            self.close()
            raise
        finally:
            if job.door is not self.agreement.door:
                # On a thread, since a goodbye to a frozen rank takes seconds.
                threading.Thread(target=job.release_door, name="hetccl-end", daemon=False).start()

    def start(self, terms: Terms) -> None:
        """Starts the world of the roster that was just agreed, agreeing again until one starts."""
        agreement, failures = self.agreement, Counter[tuple[str, ...]]()
        is_newcomer = not agreement.formed.members
        while True:
            old, roster = agreement.formed, agreement.roster
            try:
                with agreement.starting():
                    started = self._start_job(roster, terms)
                break
            except (ValueError, RuntimeError) as error:
                failures[keys := tuple(roster.keys)] += 1
                # A bad setting is a newcomer's, if there is one.
                is_own = isinstance(error, ValueError) and (is_newcomer or {*keys} <= {*old.keys})
                if is_own or failures[keys] == (_NEWCOMERS_TRIES if is_newcomer else _TRIES):
                    raise
                log.warning("hetccl: %s will try again, since: %s", agreement.me, error)
                suspects = roster.blamed_for_timeout(error)
            agreement.agree(replace(terms, suspects=suspects, max_size=0))
        started.communicator.health.set_timeout(terms.world_timeout)
        self._make_default(started, roster, is_newcomer)
        _log_change(old, roster, agreement.me)

    def _start_job(self, roster: Roster, terms: Terms) -> Started:
        me, ranks, seconds = self.agreement.me, range(len(roster.members)), terms.start_seconds
        self._drop_store()
        door, leader = self.agreement.door, roster.members[0].door
        client = partial(PeerStore, door, leader, store_name(roster), server_rank=0)
        self._store = client(seconds)
        place = self._place or Place(me.number, max(roster.first_size, me.number + 1))
        rank = roster.members.index(me)
        job = Job(self._store, ranks, rank, seconds, self._device, True, place)
        self._store.hang_up()
        # From here on it is the world's default store.
        self._store = client(terms.world_timeout)
        return Started(job, job.make_group(ranks, seconds, self._pg_options))

    def _make_default(self, started: Started, roster: Roster, is_newcomer: bool) -> None:
        # A DeviceMesh and a compiled graph find their groups by name, and torch would use the same
        # names again. They would then work on this world's groups as if those were the old ones.
        name_next_group(roster.epoch * _NAMES_IN_A_WORLD)
        # Meshes of one shape are equal, though this rank's place in them may have changed.
        clear_dtensor_caches(started.communicator.device)
        # torch wraps the hook at every call, to put the rank before each line of a traceback.
        hook, group = sys.excepthook, started.communicator
        dist.init_process_group(
            NAME,
            timeout=timedelta(seconds=group.health.timeout),
            world_size=group.size,
            rank=group.rank,
            store=self._store,
            pg_options=started,
        )
        if not is_newcomer:
            sys.excepthook = hook
        world = dist.group.WORLD
        assert isinstance(world, Group)
        world.pg_options, self._posted_at = self._pg_options, None
        world.dependents.append(self)

    def _drop_store(self) -> None:
        if self._store:
            self._store.hang_up()
            self.agreement.door.stores.retire(self._store.name)


def _spread_failure(world: Group) -> HetcclError | None:
    """Gives the failure to every group of the job, since a peer may be waiting in any of them.

    Returns the error, if there is one.
    """
    healths = [group.health for group in world.job.assembled_groups()]
    cause = world.communicator.health
    if not cause.failed:
        # A subgroup's failure may be an old one, unless the caller is handling it now.
        in_hand = "".join(traceback.format_exception(exiting.error_in_hand()))
        causes = [each for each in healths if each.failure and each.failure.cause in in_hand]
        if not causes:
            return None
        cause = causes[0]
    # This waits until the cause is known.
    error = cause.error()
    assert cause.failure
    world.job.fail_every_group(cause.failure)
    for health in healths:
        # The same notice may have come before, from a peer. Reading an error keeps it unlogged.
        health.accept(cause.failure, is_news=False)
        health.error()
    return error


def _log_change(old: Roster, new: Roster, me: Member) -> None:
    lost = [str(member) for member in old.members if member not in new.members]
    won = [str(member) for member in new.members if old.members and member not in old.members]
    rank = new.members.index(me)
    # One warning is enough for the whole world.
    (log.info if rank else log.warning)(
        "hetccl: %s is rank %d of a new world of %d. Gone: %s. New: %s.",
        me, rank, len(new.members), ", ".join(lost) or "none", ", ".join(won) or "none",
    )  # fmt: skip
