"""How the processes that are left agree on the next world's roster.

The first member that is ready becomes the *leader*. It asks every later member until that member is
ready too, has gone, or has run out of time. It then *offers* the new roster to all who are ready.

A world can start only if every member of its roster takes part, and a member takes one offer at a
time. So members never disagree about a world that has started. If the leader dies half way, or two
members lead at once, the start fails, and the members agree again from the newest roster.
"""

from __future__ import annotations

import enum
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from ..bootstrap.connection import Connection, Message
from ..bootstrap.door import Door
from ..bootstrap.peer_info import Contact
from ..bootstrap.redial import REFUSAL_SECONDS
from ..bootstrap.rendezvous import pause
from ..bootstrap.store_server import ENDLESS_SECONDS, receive_value, send_value
from ..common.constants import SLICE_SECONDS
from ..common.failure import Failure
from ..errors import CallTimeoutError, HetcclError
from ..fault.tree import seems_gone
from .roster import Member, Roster

# Long enough for a dial to find that a process on another host has gone.
_ANSWER_SECONDS = REFUSAL_SECONDS + 0.5
_ASKED_AT_ONCE = 64
_MOST_NAMED = 8
# Starting a world is at most this many exchanges, each of which may take the whole timeout.
_ROUNDS_OF_A_START = 6
# A newcomer keeps knocking while it waits. One that has stopped for this long is forgotten.
_KNOCK_SECONDS = 3.0
# A start gets this long, however little patience the caller has with absent members.
_LEAST_START_SECONDS = 10.0


class LeftOutError(HetcclError):
    """The other members have agreed on a world without this process."""


class _State(enum.Enum):
    """What a question shows about a process."""

    READY = enum.auto()  # It is waiting for an offer.
    STARTING = enum.auto()  # It has taken an offer, and is trying to start that world.
    ARRIVING = enum.auto()  # It has come, and is ending its last world's groups.
    ABSENT = enum.auto()  # It is doing something else, or did not answer.
    GONE = enum.auto()  # Its host refuses connections to its door.


@dataclass(frozen=True)
class Terms:
    """What one call of `shrink` or `grow` asks of the agreement."""

    # How long to wait for members that are absent.
    seconds: float
    # The timeout of the next world's calls.
    world_timeout: float
    # The keys of members that an error has already blamed, and that are not waited for again.
    suspects: Collection[str] = ()
    # The fewest members that may go on. None asks for a quorum instead.
    min_size: int | None = None
    # Newcomers are admitted until the world has this many members.
    max_size: float = 0

    @property
    def start_seconds(self) -> float:
        """The timeout for starting a world, whose members have all just answered."""
        return max(self.seconds, _LEAST_START_SECONDS)


class _Knock(NamedTuple):
    """A newcomer's latest request for admission."""

    door: Contact
    at: float
    # Whether it must be the only newcomer, so that a bad setting can be traced to one process.
    is_alone: bool


class Agreement:
    """One process's part in every agreement, from its first world to its last."""

    def __init__(self, door: Door, roster: Roster) -> None:
        self.door, self._key = door, door.me.local_name
        # The newest roster that this process has taken, and that of the last world that it was in.
        self.roster = self.formed = roster
        self._lock = threading.Condition()
        self._state = _State.ABSENT
        # The keys of the members that are known to have ended.
        self._gone: set[str] = set()
        # The keys of the members that the last world has reported dead.
        self.reported_dead: Collection[str] = ()
        # The waiting newcomers by key, in the order of their arrival.
        self._knocks: dict[str, _Knock] = {}
        # For the leader whose offer was taken: what went wrong here at the start, or "".
        self._outcome: Future[str] | None = None
        door.listener.handlers.update(
            {"member": self._answer, "offer": self._consider, "knock": self._note_newcomer}
        )

    @property
    def me(self) -> Member:
        return self.roster.members[self.roster.keys.index(self._key)]

    @property
    def _is_ready(self) -> bool:
        return self._state is _State.READY

    def newcomers(self) -> list[Contact]:
        """The processes that are waiting at this door, and may be admitted together."""
        with self._lock:
            since, members = time.monotonic() - _KNOCK_SECONDS, set(self.roster.keys)
            self._knocks = {
                key: knock
                for key, knock in self._knocks.items()
                if knock.at > since and key not in members
            }
            knocks = list(self._knocks.values())
        return [k.door for k in knocks if not k.is_alone] or [k.door for k in knocks[:1]]

    def knock(
        self, host: Contact, is_alone: bool, seconds: float, check: Callable[[], None]
    ) -> bool:
        """Asks `host` for admission, and returns whether an offer has come within `seconds`."""
        with self._lock:
            if self.roster.members:
                return True
            self._state = _State.READY
        hello: Message = {"to": "knock", "door": self.door.me.as_json(), "is_alone": is_alone}
        with self.door.dial(host, _ANSWER_SECONDS, check, **hello) as connection:
            connection.receive()
        return self._await_offer(seconds)

    def arrive(self) -> None:
        """Has the others wait for this process, whose old groups a silent member may hold up."""
        with self._lock:
            self._state = _State.ARRIVING

    def agree(self, terms: Terms) -> None:
        """Returns once `roster` is a new one, which this process should now try to start.

        After an error, the caller must close the agreement.
        """
        deadline = time.monotonic() + terms.seconds
        with self._lock:
            self._state = _State.READY
        while not (self._follow(terms, deadline) or self._lead(terms, deadline)):
            self._await_offer(SLICE_SECONDS)
        # The leader may have been in `grow`, or have had another min_size.
        if len(self.roster.members) < (terms.min_size or 0):
            raise self._too_few({*self.roster.keys}, terms)

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Wraps the start of the roster's world, so that the leader hears how it ends."""
        roster, outcome, state = self.roster, "was interrupted", _State.STARTING
        try:
            yield
            outcome, state, self.formed = "", _State.ABSENT, roster
            self._gone.clear()
        except ValueError:
            # The start-up itself tells every member of a bad setting, and so must not be cut short.
            outcome = ""
            raise
        except Exception as error:
            outcome = f"could not start: {error}"
            raise
        finally:
            # After a failure this process is about to be ready again, and should be waited for.
            self._report(outcome, state)
            if outcome and roster.keys[0] == self._key:
                self._abandon(roster, f"{self.me} {outcome}")

    def close(self) -> None:
        """Takes no more offers, and gives back any that was taken but not started."""
        self._report("has given up", _State.ABSENT)

    def _report(self, outcome: str, state: _State) -> None:
        with self._lock:
            awaited, self._outcome, self._state = self._outcome, None, state
        if awaited:
            awaited.set_result(outcome)

    def _await_offer(self, seconds: float) -> bool:
        with self._lock:
            return self._lock.wait_for(lambda: not self._is_ready, seconds)

    def _follow(self, terms: Terms, deadline: float) -> bool:
        """Waits for an offer while an earlier member may lead. Returns whether one has come."""
        start, passed = time.monotonic(), set[str]()
        while self._is_ready:
            roster = self.roster
            earlier = roster.members[: roster.keys.index(self._key)]
            # A lost host takes many members with it, so ask more at once after each that is passed.
            asked = [each for each in earlier if each.key not in passed][: len(passed) + 1]
            if not asked:
                return False
            overdue = time.monotonic() - deadline
            states = zip(asked, self._ask_all([each.door for each in asked]), strict=True)
            passed |= {m.key for m, state in states if _is_given_up(m, state, terms, overdue)}
            if asked[0].key not in passed:
                self._await_offer(SLICE_SECONDS + pause(time.monotonic() - start, len(earlier)))
        return True

    def _lead(self, terms: Terms, deadline: float) -> bool:
        """Makes and offers the next roster. Returns False if it is too early, or too late."""
        roster, present, start = self.roster, {self._key}, time.monotonic()
        awaited = list(roster.members[roster.keys.index(self._key) + 1 :])
        while awaited and self._is_ready and self.roster is roster:
            overdue = time.monotonic() - deadline
            states = self._ask_all([each.door for each in awaited])
            asked, awaited = awaited, []
            for member, state in zip(asked, states, strict=True):
                if state is _State.READY:
                    present.add(member.key)
                elif not _is_given_up(member, state, terms, overdue):
                    awaited.append(member)
            if awaited:
                self._await_offer(pause(time.monotonic() - start, len(roster.members)))
        waiting = self.newcomers() if terms.max_size > len(present) else []
        answers = zip(waiting, self._ask_all(waiting), strict=True)
        admitted = [door for door, state in answers if state is _State.READY]
        del admitted[int(min(len(admitted), terms.max_size - len(present))) :]
        with self._lock:
            if not self._is_ready or self.roster is not roster:
                return False
            if not self._are_enough(present, terms):
                # The suspects may yet come.
                most = len({*roster.keys} - self._gone)
                if start < deadline and most >= (terms.min_size or 0):
                    return False
                raise self._too_few(present, terms)
            self.roster = roster.followed_by(present, admitted, terms.world_timeout)
            self._state = _State.STARTING
            offer = {"roster": self.roster.to_json(), "gone": sorted(self._gone)}
        for member in self.roster.members[1:]:
            arguments = member, self.roster, offer, terms.start_seconds
            threading.Thread(
                target=self._offer, args=arguments, name="hetccl-offer", daemon=True
            ).start()
        return True

    def _are_enough(self, present: set[str], terms: Terms) -> bool:
        if not self.formed.members:
            raise LeftOutError("hetccl: the world that was admitting this process has ended")
        if terms.min_size:
            return len(present) >= terms.min_size
        # A roster whose world did not start here may have started elsewhere, so both count.
        return all(each.has_quorum(present, self._gone) for each in (self.roster, self.formed))

    def _too_few(self, present: set[str], terms: Terms) -> HetcclError:
        problem = (
            f"min_size is {terms.min_size}"
            if terms.min_size
            else "they may be running behind a cut in the network; pass min_size to go on anyway"
        )
        missing = {
            rank: member
            for rank, member in enumerate(self.formed.members)
            if member.key not in present and (terms.min_size or member.key not in self._gone)
        }
        named = ", ".join(map(str, list(missing.values())[:_MOST_NAMED]))
        cause = (
            f"hetccl: {self.me} found only {len(present)} members ready, with a timeout of "
            f"{terms.seconds:g} s. {len(missing)} are missing ({named}), and {problem}"
        )
        return Failure.of(CallTimeoutError, cause, missing).raised()

    def _ask_all(self, doors: Sequence[Contact]) -> list[_State]:
        with ThreadPoolExecutor(_ASKED_AT_ONCE, "hetccl-ask") as threads:
            return list(threads.map(self._ask, doors))

    def _ask(self, door: Contact) -> _State:
        """Asks a process whether it is ready. Takes its roster, if that is newer."""
        # A world's report is no proof. It is also made of members that have ended that world, and
        # gone on behind a cut in the network. But their doors are open.
        is_reported = door.local_name in self.reported_dead and door.local_name not in self._gone
        if self.door.knows_gone(door) or (is_reported and seems_gone(door, self.door.listener)):
            self._gone.add(door.local_name)
        if door.local_name in self._gone:
            return _State.GONE
        hello: Message = {"to": "member", "key": self._key, "epoch": self.roster.epoch}
        try:
            with self.door.dial(door, _ANSWER_SECONDS, **hello) as connection:
                reply = receive_value(connection)
        except ConnectionRefusedError:
            self._gone.add(door.local_name)
            return _State.GONE
        except OSError:
            return _State.ABSENT
        with self._lock:
            # An offer that came meanwhile makes the answer out of date.
            if self._is_ready and reply["is_left_out"]:
                raise LeftOutError(
                    f"hetccl: the other members have gone on without {self.me}, which was too "
                    "late or could not be reached; hetccl.elastic.join lets it in again"
                )
            newer = Roster.from_json(reply["roster"]) if reply["roster"] else None
            if self._is_ready and newer and newer.epoch > self.roster.epoch:
                self.roster = newer
                self._gone.update(reply["gone"])
        return _State[reply["state"]]

    def _answer(self, connection: Connection, hello: Message) -> None:
        with self._lock:
            roster, state, gone = self.roster, self._state, sorted(self._gone)
        is_left_out = roster.epoch >= hello["epoch"] and hello["key"] not in roster.keys
        is_newer = roster.epoch > hello["epoch"] and not is_left_out
        news = {"roster": roster.to_json(), "gone": gone} if is_newer else {"roster": None}
        send_value(connection, {"state": state.name, "is_left_out": is_left_out, **news})

    def _offer(self, member: Member, roster: Roster, offer: Message, seconds: float) -> None:
        """Offers a roster to one member, and abandons the start if that member fails."""
        limit = min(_ROUNDS_OF_A_START * seconds, ENDLESS_SECONDS)
        try:
            with self.door.dial(member.door, limit, to="offer") as connection:
                send_value(connection, offer)
                outcome = receive_value(connection)
        except OSError as error:
            outcome = f"was lost as the world started: {error}"
        if outcome:
            self._abandon(roster, f"{member} {outcome}")

    def _consider(self, connection: Connection, hello: Message) -> None:
        """Takes an offer if this process is ready, and later tells the leader how it went."""
        offer = receive_value(connection)
        roster = Roster.from_json(offer["roster"])
        outcome: Future[str] = Future()
        with self._lock:
            # The leader's answer to a question may have brought the roster a moment earlier.
            if self._is_ready and (roster.epoch > self.roster.epoch or roster == self.roster):
                self.roster, self._state = roster, _State.STARTING
                self._gone.update(offer["gone"])
                self._outcome = outcome
                self._lock.notify_all()
            else:
                outcome.set_result("had taken another leader's offer")
        send_value(connection, outcome.result())

    def _abandon(self, roster: Roster, reason: str) -> None:
        # After the start, the store is the world's default store, and the world reports failures.
        if self.formed.epoch < roster.epoch:
            self.door.stores.abandon(store_name(roster), reason)

    def _note_newcomer(self, connection: Connection, hello: Message) -> None:
        door = Contact.read(hello["door"])
        with self._lock:
            self._knocks[door.local_name] = _Knock(door, time.monotonic(), hello["is_alone"])
        connection.send()


def store_name(roster: Roster) -> str:
    """The name of the store, at the leader's door, in which a roster's members meet."""
    return f"world/{roster.epoch}"


def _is_given_up(member: Member, state: _State, terms: Terms, overdue: float) -> bool:
    """Whether the next world should be made without a member that is in this state.

    `overdue` is how long after the deadline it was asked. The answers may be seconds old by now, if
    another member was silent.
    """
    if state is _State.ABSENT:
        return member.key in terms.suspects or overdue > 0
    if state in (_State.STARTING, _State.ARRIVING):
        # It will soon be ready or make its offer, or else will run into a timeout of its own.
        return overdue > terms.start_seconds + _ANSWER_SECONDS
    return state is _State.GONE
