"""Who belongs to a world, and whether enough of them are present to make the next one."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import count
from typing import Any, NamedTuple

from ..bootstrap.peer_info import Contact
from ..errors import CallTimeoutError


class Member(NamedTuple):
    """A process, with the number that it keeps while its rank changes, and its door."""

    number: int
    door: Contact

    @property
    def key(self) -> str:
        """A name that no other process has had. A number is used again by a replacement."""
        return self.door.local_name

    def __str__(self) -> str:
        return f"member {self.number} on {self.door.host}"


class Roster(NamedTuple):
    """The members of one world, or of one attempt to make a world, in the order of their ranks.

    Each roster has a higher `epoch` than the one that it follows, and keeps the members' order.
    """

    epoch: int
    members: tuple[Member, ...]
    # The size of the first world, which a topology file describes.
    first_size: int
    # The world's timeout, in seconds.
    timeout: float
    # How many of the members were not in the roster before.
    newcomers: int = 0

    @property
    def keys(self) -> list[str]:
        return [member.key for member in self.members]

    def followed_by(
        self, present: Collection[str], newcomers: Iterable[Contact], timeout: float
    ) -> Roster:
        """The next roster. Newcomers go last, and take the lowest numbers that are free."""
        kept = [member for member in self.members if member.key in present]
        taken = {member.number for member in kept}
        free = (number for number in count() if number not in taken)
        members = (*kept, *map(Member, free, newcomers))
        return Roster(self.epoch + 1, members, self.first_size, timeout, len(members) - len(kept))

    def has_quorum(self, present: Collection[str], gone: Collection[str]) -> bool:
        """Whether `present` has most of the members that may be alive, or half with the first.

        Two sides of a cut network cannot both have that.
        """
        alive = [key for key in self.keys if key not in gone]
        votes = sum(key in present for key in alive)
        return 2 * votes > len(alive) or (2 * votes == len(alive) > 0 and alive[0] in present)

    def keys_of(self, ranks: Collection[int]) -> set[str]:
        return {key for rank, key in enumerate(self.keys) if rank in ranks}

    def blamed_for_timeout(self, error: BaseException | None) -> set[str]:
        """The keys of the members that an error of this world names, if it is a timeout."""
        return self.keys_of(error.ranks if isinstance(error, CallTimeoutError) else ())

    def to_json(self) -> dict[str, Any]:
        members = [(member.number, member.door.as_json()) for member in self.members]
        return {**self._asdict(), "members": members}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Roster:
        members = tuple(Member(number, Contact.read(door)) for number, door in fields["members"])
        return cls(**{**fields, "members": members})


# The roster of a process that has not been admitted yet.
EMPTY = Roster(-1, (), 0, 0.0)
