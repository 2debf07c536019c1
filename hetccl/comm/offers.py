"""What each member offers in a round for a lease, and what the group does with the offers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..bootstrap.connection import Message
from ..link.budget import Sizes


class Offer(NamedTuple):
    """What one member can do for a lease, or what several members can all do."""

    # The sizes that the member has reserved for a new lease. They are 0 if it has no room.
    slot: int
    scratch: int
    # The sizes that it would offer if it had reserved nothing else.
    full_slot: int
    full_scratch: int
    # The siblings that hold a full lease and are idle, each with the number of calls it has made.
    # The one that has been idle longest comes first.
    idle: dict[str, int]
    # Why the member has no room, and its world rank.
    refusal: tuple[str, int] | None = None
    # Whether the member's graphs need the group to stay on its small lease.
    keeps_small: bool = False

    @property
    def is_full(self) -> bool:
        return Sizes(self.slot, self.scratch).is_nearly(Sizes(self.full_slot, self.full_scratch))


class Decision(NamedTuple):
    """The outcome of a round's offers."""

    # The sibling whose lease the group tries to take, and the number of calls that it has made.
    sibling: str | None
    calls: int
    # The sizes of a new lease, if the group takes no sibling's. With a slot of 0 it gets none.
    slot: int
    scratch: int
    is_full: bool
    refusal: tuple[str, int] | None
    keeps_small: bool = False


def merged(one: Message, other: Message) -> Message:
    """The offer that two members, or two parts of the tree, can both keep."""
    first, second = Offer(**one), Offer(**other)
    return Offer(
        min(first.slot, second.slot),
        min(first.scratch, second.scratch),
        min(first.full_slot, second.full_slot),
        min(first.full_scratch, second.full_scratch),
        {name: calls for name, calls in first.idle.items() if second.idle.get(name) == calls},
        first.refusal or second.refusal,
        first.keeps_small or second.keeps_small,
    )._asdict()


def decided(
    offer: Offer, rounds_lost: Callable[[int], float], has_small: bool, keeps_losing: bool
) -> Decision:
    """Chooses between a new lease and a sibling's.

    A group that `keeps_losing` its lease to siblings is taking turns with too many of them. It
    takes a sibling's only if the call would lose more on small slots than a round costs.
    `rounds_lost` says how many rounds' time the call would lose on slots of a given size.
    """
    if offer.keeps_small:
        return Decision(None, 0, 0, 0, False, None, keeps_small=True)
    is_short = not has_small and offer.slot and rounds_lost(offer.slot) < 1
    takes_new = offer.is_full or (keeps_losing and is_short)
    sibling = None if takes_new else next(iter(offer.idle), None)
    slot = offer.slot if offer.is_full or not has_small else 0
    calls = offer.idle[sibling] if sibling else 0
    refusal = None if has_small else offer.refusal
    return Decision(sibling, calls, slot, offer.scratch, offer.is_full, refusal)
