"""After a timeout, asks a group's ranks for their last calls, to name those that are missing.

They are dialed directly, since a frozen rank cuts the control tree in two.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

from ..bootstrap.listener import Listener
from ..bootstrap.peer_info import PeerInfo
from .tree import neighbours_of

_ANSWER_SECONDS = 1.0
_CALLERS = 64
# When hundreds are silent, naming some in time is worth more than naming all.
_ROUND_SECONDS = 1.5
_MOST_NAMED = 8

# A call's number and signature. Number 0 is no call.
Last = tuple[int, str]


class RollCall:
    def __init__(self, listener: Listener, job: Sequence[PeerInfo], group: str) -> None:
        self._listener, self._job, self._group = listener, job, group
        # By world rank: what each said of itself, and what its neighbours last heard from it.
        self.answers: dict[int, Last] = {}
        self.hearsay: dict[int, Last] = {}
        # By world rank: the ranks with which it has a send or receive outstanding.
        self.partners: dict[int, list[int]] = {}
        self._asked: set[int] = set()

    def silent(self, members: Iterable[PeerInfo]) -> list[PeerInfo]:
        return [c for c in members if c.rank in self._asked and c.rank not in self.answers]

    def holding_up(self, ranks: Iterable[int]) -> set[int]:
        """These ranks, and all that they wait for through a chain of sends and receives."""
        found = set(ranks)
        while more := {other for rank in found for other in self.partners.get(rank, ())} - found:
            found |= more
        return found

    def ask(self, members: Iterable[PeerInfo]) -> None:
        members = list(members)
        self._call_all(members, self._ask)
        near = self._neighbours(self.silent(members))
        self._call_all([info for info in near if info.rank not in self._asked], self._ask)

    def tell_the_cut_off(self, members: Iterable[PeerInfo], notice: Mapping[str, object]) -> None:
        """Each part of the tree then hears the notice from one of its own."""

        def tell(info: PeerInfo) -> None:
            with self._listener.dial(info, False, _ANSWER_SECONDS, to="notice", notice=notice):
                pass

        near = self._neighbours(self.silent(members))
        self._call_all([info for info in near if info.rank in self.answers], tell)

    def _ask(self, info: PeerInfo) -> None:
        self._asked.add(info.rank)
        dial = self._listener.dial
        with dial(info, False, _ANSWER_SECONDS, to="roll", group=self._group) as connection:
            reply = connection.receive()
        self.answers[info.rank], self.partners[info.rank] = tuple(reply["last"]), reply["partners"]
        for rank, *last in reply["neighbours"]:
            self.hearsay[rank] = max(tuple(last), self.hearsay.get(rank, (0, "")))

    def _neighbours(self, peer_infos: Iterable[PeerInfo]) -> list[PeerInfo]:
        places = {info.rank: index for index, info in enumerate(self._job)}
        size = len(self._job)
        near = {at for info in peer_infos for at in neighbours_of(places[info.rank], size)}
        return [self._job[at] for at in near]

    def _call_all(self, peer_infos: Iterable[PeerInfo], call: Callable[[PeerInfo], None]) -> None:
        waiting, deadline = deque(peer_infos), time.monotonic() + _ROUND_SECONDS

        def work() -> None:
            with suppress(IndexError):
                while time.monotonic() < deadline and (info := waiting.popleft()):
                    with suppress(OSError):
                        call(info)

        threads = [threading.Thread(target=work, daemon=True) for _ in waiting][:_CALLERS]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def verdict(
    roll: RollCall,
    members: Sequence[PeerInfo],
    stuck: int,
    made_by_all: Last,
    suspects: Sequence[int],
) -> tuple[str, list[int]]:
    """Who keeps call number `stuck` from ending, in words, and the ranks most at fault."""
    chain = roll.holding_up(suspects)
    silent = [info for info in roll.silent(members) if not suspects or info.rank in chain]
    answered = [info for info in members if info.rank in roll.answers]
    behind = [c for c in answered if c.rank in suspects or roll.answers[c.rank][0] < stuck]
    behind.sort(key=lambda info: roll.answers[info.rank])
    if behind and not suspects:
        # These have made the call, and are likelier busy than at fault.
        silent = [info for info in silent if roll.hearsay.get(info.rank, (0, ""))[0] < stuck]
    lines = [
        f"{info} does not answer, so it is frozen or cut off, and "
        + _last(max(roll.hearsay.get(info.rank, (0, "")), made_by_all), "known ")
        for info in silent[:_MOST_NAMED]
    ]
    lines += [
        f"{info} is alive, and {_last(roll.answers[info.rank])}"
        for info in behind[: _MOST_NAMED - len(lines)]
    ]
    if not lines:
        cure = "check the link between them, and whether a device is stuck or slow"
        return f"Every rank has made the call; {cure}", []
    unnamed = len(silent) + len(behind) - len(lines)
    lines += [f"and {unnamed} more"] * bool(unnamed)
    furthest = [c for c in behind if roll.answers[c.rank][0] == roll.answers[behind[0].rank][0]]
    cure = "Check that every rank makes the call, or raise the timeout to allow for slow ones"
    return f"Missing: {'; '.join(lines)}. {cure}", [info.rank for info in silent or furthest]


def _last(last: Last, known: str = "") -> str:
    number, signature = last
    if not number:
        return f"has made no {known}collective in the group"
    return f"its last {known}collective is number {number}, {signature}"
