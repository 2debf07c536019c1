"""A group's leases: it gets one for a lane when a call first needs that lane.

Device memory cannot be freed while a job runs, since freeing waits for streams that may be waiting
for counters. So a lease is reused instead. *Siblings* are groups with the same members, and a full
lease moves, with its links, from a sibling that is idle on every member. A group that can get no
full lease takes a *small* one, which it keeps, and asks again once its calls have lost enough time.
No round ever waits for memory.

Every member must use the same lease for the same call, though a lease may arrive while a member is
several calls behind. So a full lease serves only the call that it was asked for, and later ones.
"""

from __future__ import annotations

import errno
import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from ..bootstrap.connection import Connection, Message
from ..bootstrap.listener import Listener
from ..bootstrap.peer_info import PeerInfo
from ..common.constants import SLICE_SECONDS
from ..common.failure import Failure
from ..common.latch import Latch
from ..common.log import log
from ..device.contract import Backend
from ..discovery.negotiation import Negotiation
from ..errors import HetcclError, PeerError
from ..fault.health import EXPLANATION_SECONDS, Deadline, Health
from ..link.budget import Budget, Bytes, Needs, Sizes, first_sizes
from ..link.links import Links, LinkSet
from ..planner.topology import Lane
from .lease import Declined, Lease
from .lease_round import Lost, Round
from .offers import Decision, Offer, decided, merged

# About how many chunks take as long as a round, with a device among the members and without.
_DEVICE_CHUNKS_A_ROUND, _HOST_CHUNKS_A_ROUND = 16, 256
# A call that loses less than a round's time on a small lease counts for only this part of what it
# loses. Otherwise groups that take turns with such calls would spend half their time in rounds.
_SHORT_CALLS_WEIGHT = 1 / 32
# What an all-to-all counts for. Its sizes differ from rank to rank, so they cannot decide.
_ALL_TO_ALL_ROUNDS = 1 / 64
# A group that gets no full lease doubles its patience, up to this many rounds' time.
_MOST_PATIENCE = 16
# Siblings get this many full leases for a lane, so that two can take turns without moving one.
# Their other leases are extras; see `Budget.allowance_beside`.
_FULL_LEASES = 2
_MOST_CANDIDATES = 8

_clock = itertools.count()


class User(Protocol):
    """What the leases need from the group's Launcher."""

    # No call starts while this is held.
    lock: threading.RLock

    def idle_after(self) -> int | None:
        """The number of calls made, if all have succeeded and the group can take more."""

    def pins(self, lease: Lease) -> bool:
        """Whether a graph uses the lease, which then cannot move."""

    def unbind(self, lease: Lease) -> None:
        """Makes the group's routines let go of a lease."""


@dataclass
class _Holding:
    """A group's leases for one lane, and the state of its rounds for that lane."""

    full: Lease | None = None
    small: Lease | None = None
    # The numbers of the calls that the two leases were asked for.
    full_since: int = 0
    small_since: int = 0
    # How many times a sibling has taken the full lease.
    losses: int = 0
    # The time that calls have lost on `small` since the last round, and how much they may lose
    # before the next. Both are counted in rounds, and are the same on every member.
    wasted: float = 0
    patience: int = 1
    # Whether a member's graph has used `small` for a call that a full lease would serve. The group
    # then asks for none, since a graph cannot change its lease and does not count what it loses.
    keeps_small: bool = False
    # The last call for which a round has been asked, and the last for which one has ended.
    asked: int = 0
    ended: int = 0
    # By call number: why a member had no room for any lease, and that member's world rank.
    refusals: dict[int, tuple[str, int]] = field(default_factory=dict)
    # Set when a round ends, and then replaced.
    changed: Latch = field(default_factory=Latch)
    # Held by the thread that takes part in a round.
    in_round: AbstractContextManager[object] = field(default_factory=threading.Lock)


class Leases:
    """One rank's leases in one group."""

    user: User | None = None

    def __init__(
        self,
        name: str,
        peer_infos: Sequence[PeerInfo],
        rank: int,
        negotiation: Negotiation,
        backend: Backend,
        listener: Listener,
        links: Links,
        health: Health,
        budget: Budget,
        siblings: dict[str, Leases],
    ) -> None:
        """`siblings` is shared by the groups that may pass leases to each other."""
        self._name, self._peer_infos, self._rank = name, peer_infos, rank
        self.negotiation, self._backend, self._listener = negotiation, backend, listener
        self._links, self._health, self._budget, self._siblings = links, health, budget, siblings
        self._holdings: dict[Lane, _Holding] = {}
        # The number of calls at which a sibling last saw this group idle, and when it first did.
        self._idle_after, self._idle_since = -1, 0
        self._closed = False
        has_device = any(info.device for info in peer_infos)
        self._chunks_a_round = _DEVICE_CHUNKS_A_ROUND if has_device else _HOST_CHUNKS_A_ROUND
        siblings[name] = self

    def for_call(self, lane: Lane, number: int, nbytes: int, is_common: bool) -> tuple[Lease, bool]:
        """The lease for call `number`, which puts about `nbytes` on each link.

        `is_common` says that all members have the same `nbytes`. Also returns whether repeats of
        the call may use the lease without asking. The caller must hold the user's lock. Raises
        Declined if a member has no room for even the smallest lease.
        """
        holding = self._holding(lane)
        if not (holding.small or holding.full):
            self._await_round(lane, number, nbytes)
        # A member that is behind may already hold the lease of a later call.
        if refusal := holding.refusals.pop(number, None):
            cause, rank = refusal
            raise Declined(self._health.local_error(HetcclError, cause, [rank]))
        if not (small := holding.small):
            assert holding.full
            return holding.full, True
        lease, is_settled = self._or_small(holding, small, number, nbytes, is_common)
        if is_settled or number == holding.small_since:
            return lease, is_settled
        lost = self._rounds_lost(nbytes, small.sizes.slot)
        weighted = lost if lost >= 1 else lost * _SHORT_CALLS_WEIGHT
        holding.wasted += weighted if is_common else _ALL_TO_ALL_ROUNDS
        if holding.wasted >= holding.patience:
            self._await_round(lane, number, nbytes)
            lease, is_settled = self._or_small(holding, small, number, nbytes, is_common)
            holding.wasted, holding.patience = 0, min(2 * holding.patience, _MOST_PATIENCE)
        return lease, is_settled

    def for_graph(self, lane: Lane, number: int, nbytes: int, is_common: bool) -> Lease | None:
        """The lease that `for_call` will give this call and all its repeats, or else None.

        If that is the small lease for want of a full one, the group keeps to it from now on. Raises
        Declined as `for_call` does.
        """
        holding = self._holding(lane)
        if not (holding.small or holding.full):
            self._await_round(lane, number, nbytes)
        with holding.in_round:
            if not holding.small:
                if not holding.full:
                    raise Declined(HetcclError(holding.refusals[number][0]))
                return holding.full
            lease, is_settled = self._or_small(holding, holding.small, number, nbytes, is_common)
            holding.keeps_small |= not (is_settled or holding.full)
            return lease if is_settled or holding.keeps_small else None

    def larger_than(self, lease: Lease, lane: Lane, number: int, nbytes: int) -> Lease | None:
        """The full lease, if the group can get one, for a call that does not fit `lease`."""
        holding = self._holding(lane)
        if not holding.full:
            self._await_round(lane, number, nbytes)
        full = holding.full
        return full if full is not lease and holding.full_since <= number else None

    def take_now(self, lane: Lane, sizes: Sizes) -> None:
        """Takes a full lease with no round, as the group is made. All members give equal sizes."""
        lease = self._new(self.negotiation.needs(lane), sizes, 0)
        self._budget.reserve(lease.reserved)
        self._links.attach(lease.links)
        self._holding(lane).full = lease

    def held(self, lane: Lane) -> Lease:
        """The lease that the group has for a lane. It prefers the full lease."""
        holding = self._holdings[lane]
        lease = holding.full or holding.small
        assert lease
        return lease

    def answer(self, connection: Connection, hello: Message) -> None:
        """Handles a child's request or the parent's round, on a thread of the listener's."""
        # Only a round lists idle siblings.
        if "idle" in hello:
            self._guarded(self._take_part, hello, connection)
        else:
            self._guarded(self._ask, hello)

    def stop(self) -> None:
        """Waits for the rounds that are running, and takes part in no more."""
        self._closed = True
        self._siblings.pop(self._name, None)
        for holding in list(self._holdings.values()):
            with holding.in_round:
                pass

    def release(self) -> None:
        """Gives the leases' memory back, once the group's links have been closed."""
        while self._holdings:
            _, holding = self._holdings.popitem()
            for lease in filter(None, (holding.full, holding.small)):
                lease.release()

    def _holding(self, lane: Lane) -> _Holding:
        return self._holdings.get(lane) or self._holdings.setdefault(lane, _Holding())

    def _rounds_lost(self, nbytes: int, slot: int) -> float:
        """The time that a call loses by moving `nbytes` through small slots, counted in rounds."""
        return nbytes // slot / self._chunks_a_round

    @staticmethod
    def _or_small(
        holding: _Holding, small: Lease, number: int, nbytes: int, is_common: bool
    ) -> tuple[Lease, bool]:
        """The full lease if the call may use it and would gain from it, or else the small one."""
        if holding.keeps_small or (is_common and nbytes <= small.sizes.slot):
            return small, True
        full = holding.full
        return (full, True) if full and holding.full_since <= number else (small, False)

    def _await_round(self, lane: Lane, number: int, nbytes: int) -> None:
        """Asks for a round, and waits for it. Another thread talks, so Ctrl-C cannot break it."""
        holding, health = self._holding(lane), self._health
        if holding.asked < number:
            about = {"lane": lane.value, "number": number, "bytes": nbytes}
            ask = partial(self._guarded, self._ask, {"to": "lease", "group": self._name, **about})
            threading.Thread(target=ask, name="hetccl-lease", daemon=True).start()
        deadline = Deadline(health)
        while True:
            changed = holding.changed
            has_outcome = holding.small or number in holding.refusals
            if holding.full or (has_outcome and holding.ended >= number):
                return
            changed.wait(SLICE_SECONDS)
            if deadline.has_passed():
                health.time_out("its peers to agree on the group's buffers")
            health.check()

    def _ask(self, request: Message) -> None:
        """Passes a request for a round up the tree, unless it is a repeat. The root starts it."""
        lane, number = Lane(request["lane"]), request["number"]
        holding = self._holding(lane)
        if holding.asked >= number:
            return
        holding.asked = number
        if not self._rank:
            return self._take_part(request, None)
        try:
            with self._round() as round_:
                round_.tell_parent(request)
        except Lost:
            # The parent may have had the round, made its call and left. The decision is then on
            # its way to this rank.
            deadline = time.monotonic() + EXPLANATION_SECONDS
            while holding.ended < number and not (self._closed or self._health.failed):
                holding.changed.wait(SLICE_SECONDS)
                if time.monotonic() > deadline:
                    raise

    def _take_part(self, request: Message, from_parent: Connection | None) -> None:
        lane, number = Lane(request["lane"]), request["number"]
        holding = self._holding(lane)
        with holding.in_round, self._round() as round_:
            if self._closed or (not from_parent and (holding.full or holding.ended >= number)):
                return
            holding.asked = max(holding.asked, number)
            idle = self._idle_siblings(lane, request.get("idle"))
            round_.begin({**request, "idle": idle}, from_parent)
            self._agree(round_, lane, request, idle)
            holding.ended = max(holding.ended, number)
            changed, holding.changed = holding.changed, Latch()
            changed.set()

    def _agree(self, round_: Round, lane: Lane, request: Message, idle: dict[str, int]) -> None:
        """Makes this member's offer, and carries out the root's decision."""
        holding, needs = self._holding(lane), self.negotiation.needs(lane)
        offer = self._offer(needs, idle)._replace(keeps_small=holding.keeps_small)
        reserved = needs.cost(Sizes(offer.slot, offer.scratch)) if offer.slot else Bytes()

        def decide(all_offers: Message) -> Message:
            has_small, keeps_losing = bool(holding.small), holding.losses > 1
            lost = partial(self._rounds_lost, request["bytes"])
            return decided(Offer(**all_offers), lost, has_small, keeps_losing)._asdict()

        try:
            decision = Decision(**round_.agree(offer._asdict(), merged, decide))
            holding.keeps_small = decision.keeps_small
            lease = self._from_sibling(round_, lane, decision) if decision.sibling else None
            is_full = bool(lease) or decision.is_full
            if not lease and decision.slot:
                lease = self._new(needs, Sizes(decision.slot, decision.scratch), request["number"])
                reserved = reserved.plus(lease.reserved, -1)
        finally:
            self._budget.release(reserved)
        if lease:
            self._links.attach(lease.links)
            if is_full:
                holding.full_since, holding.full = request["number"], lease
            else:
                holding.small_since, holding.small = request["number"], lease
            log.info(
                "hetccl rank %d: a group of %d has %s lease for its %s lane; slots of %d bytes",
                self._health.me.rank, len(self._peer_infos), "a full" if is_full else "a small",
                lane.value, lease.sizes.slot,
            )  # fmt: skip
        elif decision.refusal:
            holding.refusals[request["number"]] = decision.refusal

    def _offer(self, needs: Needs, idle: dict[str, int]) -> Offer:
        """Reserves what this member could give a new lease. The caller must release it."""
        budget, me = self._budget, self._health.me
        full = budget.sizes(needs) if budget.for_one_group else first_sizes(needs, budget.limit)
        living = (s for s in list(self._siblings.values()) if not s._health.failed)
        holdings = [sibling._holdings.get(needs.lane) for sibling in living]
        fulls = [lease for each in holdings if each and (lease := each.full)]
        extras = fulls[_FULL_LEASES:] + [each.small for each in holdings if each and each.small]
        most = None
        if len(fulls) >= _FULL_LEASES or (extras and not budget.sizes(needs).is_nearly(full)):
            taken = map(sum, zip(Bytes(), *(lease.reserved for lease in extras), strict=True))
            most = budget.allowance_beside(Bytes(*taken))
        try:
            return Offer(*budget.reserve_next(needs, most), *full, idle)
        except ValueError as error:
            return Offer(0, 0, *full, idle, (f"{me}: {error}", me.rank))

    def _new(self, needs: Needs, sizes: Sizes, number: int) -> Lease:
        lane = needs.lane
        multiples = self.negotiation.links_of(lane)
        slots = {peer: multiple * sizes.slot for peer, multiple in multiples.items()}
        links = LinkSet(
            f"{self._name}/{lane.value}/{number}", lane, self._health, slots, self._budget
        )
        return Lease(links, needs, sizes, self.negotiation.topology, self._backend, self._budget)

    def _idle_siblings(self, lane: Lane, among: dict[str, int] | None) -> dict[str, int]:
        """The siblings whose leases could move, as `Offer.idle` lists them.

        The root chooses a few, and the other members look only `among` those.
        """
        idle, names = [], list(self._siblings if among is None else among)
        for sibling in filter(None, map(self._siblings.get, names)):
            holding = sibling._holdings.get(lane)
            if holding and holding.full and sibling.user and not sibling.user.pins(holding.full):
                calls = sibling.user.idle_after()
                # A capture asks for the lease of a call that is yet to come, and cannot ask twice.
                if calls is not None and calls >= holding.full_since:
                    if calls != sibling._idle_after:
                        sibling._idle_after, sibling._idle_since = calls, next(_clock)
                    idle.append((sibling._idle_since, sibling._name, calls))
        return {name: calls for _, name, calls in sorted(idle)[:_MOST_CANDIDATES]}

    def _from_sibling(self, round_: Round, lane: Lane, decision: Decision) -> Lease | None:
        """Takes the chosen sibling's lease, if that sibling is still idle on every member."""

        def vote(is_idle: bool) -> bool:
            def both(one: Message, other: Message) -> Message:
                return {"is_idle": one["is_idle"] and other["is_idle"]}

            return bool(round_.agree({"is_idle": is_idle}, both)["is_idle"])

        sibling = self._siblings.get(decision.sibling or "")
        if not (sibling and sibling.user and sibling.user.lock.acquire(blocking=False)):
            vote(False)
            return None
        try:
            full = sibling._holding(lane).full
            if full and not sibling.user.pins(full) and sibling.user.idle_after() == decision.calls:
                return sibling._give_up(lane, vote)
        finally:
            sibling.user.lock.release()
        vote(False)
        return None

    def _give_up(self, lane: Lane, vote: Callable[[bool], bool]) -> Lease | None:
        """Returns the full lease for a sibling to have, if all members vote for that.

        The lease is set aside before the vote. Once one member knows the result, neither group's
        calls or failure can then reach the other group through this rank.
        """
        holding = self._holding(lane)
        lease, holding.full = holding.full, None
        assert lease
        assert self.user
        self._links.detach(lease.links)
        moves = False
        try:
            moves = vote(True)
        except Lost as lost:
            # Some members may have moved the lease, so this group cannot go on either.
            self._fail_for(lost)
            raise
        finally:
            if not moves:
                self._links.attach(lease.links)
                holding.full = lease
        if not moves:
            return None
        holding.losses += 1
        # A member that was behind when the lease came has not counted as the others did.
        holding.wasted, holding.patience = 0, 1
        self.user.unbind(lease)
        return lease

    def _round(self) -> Round:
        give_up_at = math.inf

        def check() -> None:
            # A round that can end does so, even in a failed group: a sibling may depend on it.
            nonlocal give_up_at
            if self._closed or self._health.failed:
                give_up_at = min(give_up_at, time.monotonic() + EXPLANATION_SECONDS / 2)
            if time.monotonic() > give_up_at:
                raise ConnectionError("the group ended while it waited for an answer")

        return Round(self._peer_infos, self._rank, self.negotiation.choices, self._listener, check)

    def _guarded(self, work: Callable[..., None], *arguments: object) -> None:
        """Runs one of the threads of a round. An error fails the group."""
        try:
            work(*arguments)
        except Lost as lost:
            self._fail_for(lost)
        except Exception as error:
            self._health.fail_on(error, "agreeing on the group's buffers")

    def _fail_for(self, lost: Lost) -> None:
        """Fails the group, but leaves time for the control tree to bring a better cause."""
        health = self._health
        if lost.error.errno == errno.EMFILE:
            health.fail_on(lost.error, f"connecting to {lost.member}")
        elif not self._closed:
            cause = f"{health.me} cannot reach {lost}"
            health.suspect(Failure.of(PeerError, cause, [lost.member.rank]), EXPLANATION_SECONDS)
