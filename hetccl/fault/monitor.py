"""The monitor connects one group to the job's control tree."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from ..bootstrap.connection import Message
from ..bootstrap.peer_info import PeerInfo
from ..common.failure import Failure
from ..errors import CallTimeoutError, MismatchError, PeerError
from .control_plane import ControlPlane
from .flight_recorder import FlightRecorder
from .health import EXPLANATION_SECONDS, Health
from .roll_call import Last, verdict
from .signatures import Run
from .splits import balance

# Collectives that cannot end on any rank until every rank has begun them.
_MADE_BY_ALL = ("all_reduce(", "all_gather(", "reduce_scatter(", "barrier(")
_CALLS_IN_A_GOODBYE = 8
_MOST_NAMED = 4
_STAGGER_SECONDS = 0.05


class Monitor:
    """Reports a group's calls and failures to the other ranks, and acts on their notices.

    It owns the group's flight recorder and health, and is the health's `Observer`.
    """

    def __init__(
        self,
        name: str,
        peer_infos: Sequence[PeerInfo],
        rank: int,
        timeout: float,
        control: ControlPlane,
        after_failure: Callable[[], None],
    ) -> None:
        self.name, self._peer_infos, self._rank = name, peer_infos, rank
        self._control, self._after_failure = control, after_failure
        self.recorder = FlightRecorder()
        self.health = Health(peer_infos, peer_infos[rank], timeout, self)
        # Returns the number of the oldest collective that has not ended, or 0.
        self.unfinished: Callable[[], int] = lambda: 0
        # The last collective that can complete, because `_leaver` left after making it.
        self.last_possible: float = math.inf
        self._leaver = peer_infos[rank]
        self._roll_is_called = threading.Event()
        self.has_left = False
        control.members[name] = self

    def report(self) -> None:
        """Sends the calls made since the last report, to be compared with the other ranks'."""
        first, signatures, all_to_alls = self.recorder.take_news()
        size = len(self._peer_infos)
        if signatures and len(self._peer_infos) > 1:
            self._control.report_calls(self.name, Run(self.health.me.rank, first, signatures))
        self._control.add_balances(
            (self.name, size, number, 1, balance(self._rank, counts[:size], counts[size:]))
            for number, counts in all_to_alls
        )

    def leave(self, sent: dict[int, int]) -> None:
        """Tells the peers that this rank is leaving the group, and what its last calls were.

        `sent` has the number of messages that each world rank should expect from this rank.
        """
        self.has_left = True
        self.report()
        last = self.recorder.recent(_CALLS_IN_A_GOODBYE)
        self._announce(
            "left", rank=self.health.me.rank, sent=sorted(sent.items()),
            calls=last[-1][0] if last else 0, last=[signature for _, signature in last],
        )  # fmt: skip

    def fail_for_leaver(self) -> None:
        cause = (
            f"{self._leaver} left the group after {self.last_possible} collectives, so it will "
            "never make this one"
        )
        self.health.fail(PeerError, cause, [self._leaver.rank])

    def on_notice(self, notice: Message) -> None:
        kind, health = notice["type"], self.health
        if kind in ("died", "exited"):
            if failure := self._loss_of([notice["rank"]], kind):
                health.accept(failure, is_news=False, is_announced=kind == "died")
        elif kind == "deaths ruled":
            if failure := self._loss_of(notice["ranks"], "died"):
                health.take_ruling(failure)
        elif notice.get("group") != self.name:
            return
        elif kind == "failed":
            health.accept(Failure.read(notice), is_news=False, is_announced=True)
        elif kind == "failure ruled":
            health.take_ruling(Failure.read(notice))
        elif kind == "left" and notice["rank"] != health.me.rank:
            self._on_left(notice)
        elif kind in ("timed out", "roll call"):
            health.await_roll_call("a rank of the group ran into its timeout and could not say why")
            if kind == "roll call":
                self._roll_is_called.set()
        elif kind == "unbalanced":
            self._on_unbalanced(notice["number"])
        elif kind == "splits":
            self._on_splits(notice)

    def last_call(self) -> str:
        number, signature = self.recorder.last()
        return f", whose last collective is number {number}, {signature}" if number else ""

    def on_failure(self, failure: Failure, is_news: bool) -> None:
        if is_news:
            self._announce("failed", **failure._asdict())
        self._after_failure()

    def on_mismatch(self) -> None:
        self.report()
        if self.recorder.counts_of(number := self.unfinished() or self.recorder.last()[0]):
            self._announce("unbalanced", number=number)

    def on_timeout(self, lead: str, suspects: Sequence[int]) -> None:
        # Every rank announces an identical notice, so the tree carries it only once.
        self._announce("timed out")
        stuck = self.unfinished() or self.recorder.last()[0]
        caller = threading.Thread(target=self._call_roll, args=(lead, stuck, suspects), daemon=True)
        # Python cannot start a thread at exit. The health then reports the plain timeout.
        with suppress(RuntimeError):
            caller.start()

    def _loss_of(self, ranks: Sequence[int], verb: str) -> Failure | None:
        """The failure that the end of those world ranks causes, if any of them is a member."""
        members = self.health.peer_infos
        if not (lost := [r for r in ranks if r in members and r not in self.health.left]):
            return None
        names = [str(members[rank]) for rank in lost[:_MOST_NAMED]]
        names += [f"{len(lost) - _MOST_NAMED} more"] * (len(lost) > _MOST_NAMED)
        whose = "their" if len(lost) > 1 else "its"
        cause = f"{' and '.join(names)} {verb}; {whose} own output may say why"
        return Failure.of(PeerError, cause, lost)

    def _call_roll(self, lead: str, stuck: int, suspects: Sequence[int]) -> None:
        """Asks every member for its last call, and fails the group naming those at fault."""
        # Most ranks time out together. Higher ranks wait longer, so that only the first few ask.
        time.sleep(_STAGGER_SECONDS * (self._rank // 4).bit_length())
        if self._roll_is_called.is_set() or self.health.failure:
            return
        self._announce("roll call")
        members = [info for info in self._peer_infos if info.rank not in self.health.left]
        roll = self._control.roll_call(self.name)
        roll.ask(members)
        words, ranks = verdict(roll, members, stuck, self._shared(stuck), suspects)
        failure = Failure.of(CallTimeoutError, f"{lead}. {words}", ranks)
        # Tell the ranks that the tree cannot reach before the caller sees the error and exits.
        roll.tell_the_cut_off(members, {"type": "failed", "group": self.name, **failure._asdict()})
        self.health.accept(failure, is_news=True)

    def _shared(self, stuck: int) -> Last:
        """The last call before `stuck` that all ranks must have made, since it has ended here."""
        ended = [last for last in self.recorder.recent() if last[0] < stuck]
        shared = (e for e in ended if e[1].startswith(_MADE_BY_ALL) and "count=0," not in e[1])
        return max(shared, default=(0, ""))

    def _on_left(self, notice: Message) -> None:
        health, rank, calls = self.health, notice["rank"], notice["calls"]
        # Compare the leaver's last calls here: the ranks that would have done so may be gone too.
        self.report()
        self._control.compare(self.name, Run(rank, calls + 1 - len(notice["last"]), notice["last"]))
        health.left[rank] = dict(notice["sent"]).get(health.me.rank, 0)
        if calls < self.last_possible:
            self._leaver, self.last_possible = health.peer_infos[rank], calls
        if self.recorder.last()[0] > self.last_possible:
            self.fail_for_leaver()

    def _on_unbalanced(self, number: int) -> None:
        """Tells the peers this rank's side of an all-to-all whose sizes do not add up."""
        if counts := self.recorder.counts_of(number):
            self._announce("splits", number=number, member=self._rank, counts=list(counts))
        cause = f"ranks disagree on the split sizes of the group's call number {number}, all_to_all"
        self.health.suspect(Failure.of(MismatchError, cause, ()), EXPLANATION_SECONDS)

    def _on_splits(self, notice: Message) -> None:
        """Compares a peer's splits for an unbalanced all-to-all with this rank's."""
        mine, theirs = self.recorder.counts_of(notice["number"]), notice["counts"]
        member, me, size = notice["member"], self._rank, len(self._peer_infos)
        if not mine:
            return
        for sender, receiver, sent, expected in (
            (member, me, theirs[me], mine[size + member]),
            (me, member, mine[member], theirs[size + me]),
        ):
            if sent != expected:
                pair = self._peer_infos[sender], self._peer_infos[receiver]
                cause = (
                    f"ranks disagree on the group's call number {notice['number']}, all_to_all: "
                    f"{pair[0]} sends {sent} elements to {pair[1]}, which expects {expected}"
                )
                self.health.fail(MismatchError, cause, [info.rank for info in pair])

    def _announce(self, kind: str, **fields: object) -> None:
        self._control.announce({"type": kind, "group": self.name, **fields})
