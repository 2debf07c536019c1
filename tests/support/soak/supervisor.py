"""Runs episodes on a pool of processes, injects the faults, and judges what the ranks report."""

import functools
import multiprocessing
import operator
import os
import re
import signal
import sys
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait

import torch.distributed as dist

from hetccl.errors import CallTimeoutError, PeerError

from . import network
from . import rank as life
from .episodes import CREW, VETERANS
from .growth import BUSY_BOUNDS, Growth, excesses
from .rounds import MOST_CALLS

HANG_SECONDS = 20
FREEZE_TIMEOUT = 1.0
_ERRORS = {"kill": PeerError, "rejoin": PeerError, "freeze": CallTimeoutError}
_context = multiprocessing.get_context("forkserver")
_printing = threading.RLock()


@dataclass
class Tally:
    calls: int = 0
    faults: Counter = field(default_factory=Counter)
    seen: Counter = field(default_factory=Counter)
    problems: Counter = field(default_factory=Counter)
    # By kind of fault, the seconds until each survivor's error.
    delays: dict = field(default_factory=lambda: defaultdict(list))
    levels: list = field(default_factory=list)
    rejoin_levels: list = field(default_factory=list)


class Broken(Exception):
    """A problem after which the soak cannot go on, as its kind and its details."""


class Member:
    def __init__(self, stores):
        self.pipe, theirs = _context.Pipe()
        self.progress = _context.RawValue("q")
        self.process = _context.Process(
            target=life.live, args=(theirs, self.progress, [s.port for s in stores]), daemon=True
        )
        self.process.start()
        theirs.close()

    def signal(self, number):
        if self.process.is_alive():
            os.kill(self.process.pid, number)

    def end(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Supervisor:
    def __init__(self):
        self.tally = Tally()
        # One for the world, and one for separate groups.
        self._stores = [
            dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) for _ in range(2)
        ]
        self._crew = [Member(self._stores) for _ in range(CREW)]

    def run(self, episodes):
        growths = [Growth(member.process.pid) for member in self._crew[:VETERANS]]
        served = set()
        try:
            for episode in episodes:
                self._play(episode)
                for place in set(episode.places) & set(range(VETERANS)):
                    growths[place].sample()
                    served.add(place)
            for place in served:
                self.tally.levels.append(growths[place].since_warm_up())
                for excess in excesses(self.tally.levels[-1]):
                    self._problem("growth", f"process {place} went {excess}", "the whole run")
        except Broken as broken:
            with _printing:
                self._problem(*broken.args)
                if broken.args[0] == "hang":
                    self._print_stacks()
        finally:
            for member in self._crew:
                member.end()
        return self.tally

    def _play(self, episode):
        self._episode = episode
        self._ranks = {rank: self._crew[place] for rank, place in enumerate(episode.places)}
        self._listening = dict(self._ranks)
        self._heard = defaultdict(dict)
        self._struck_at = None
        self._faults_left = list(episode.faults)
        # The veterans' holdings in each whole world of an episode of rejoins.
        self._growths = [Growth(member.process.pid) for member in self._crew[:VETERANS]]
        for rank, member in self._ranks.items():
            member.progress.value = 0
            member.pipe.send((episode, rank))
        self._await("joined", self._ranks)
        for fault in episode.faults:
            self._await_calls(self._calls() + fault.after_calls)
            self._faults_left.pop(0)
            getattr(self, f"_{fault.kind}")(fault, self._ranks[fault.victim])
            self.tally.faults[fault.kind] += 1
        if not episode.faults:
            self._await_calls(episode.calls)
        self._await("destroyed", self._listening)
        self.tally.calls += self._calls()
        for place, growth in enumerate(self._growths if episode.is_elastic else ()):
            self.tally.rejoin_levels.append(growth.plateau())
            for excess in excesses(self.tally.rejoin_levels[-1], BUSY_BOUNDS):
                self._problem("growth", f"process {place} went {excess}")
        logs, counts = zip(*self._heard["destroyed"].values(), strict=True)
        # The most on any one rank, since all count the same rounds.
        self.tally.seen += functools.reduce(operator.or_, counts)
        if logged := [error for errors in logs for error in errors]:
            self._problem("logged error", f"{len(logged)} in all, the first being: {logged[0]}")

    def _pause(self, fault, victim):
        time.sleep(fault.jitter)
        victim.signal(signal.SIGSTOP)
        time.sleep(fault.pause_seconds)
        victim.signal(signal.SIGCONT)
        self._outlast_calls_in_flight()

    def _reset(self, fault, victim):
        time.sleep(fault.jitter)
        network.reset_all_but([store.port for store in self._stores])
        self._outlast_calls_in_flight()

    def _flap(self, fault, victim):
        time.sleep(fault.jitter)
        network.flap(fault.pause_seconds)
        self._outlast_calls_in_flight()

    def _outlast_calls_in_flight(self):
        """Waits, so that the next fault cannot excuse an error."""
        self._await_calls(
            max(member.progress.value for member in self._ranks.values()) + MOST_CALLS + 1
        )

    def _kill(self, fault, victim):
        self._strike(fault, victim, signal.SIGKILL)
        del self._listening[fault.victim]
        self._judge_survivors(fault)
        victim.end()
        self._crew[self._episode.places[fault.victim]] = Member(self._stores)

    def _rejoin(self, fault, victim):
        """Kills a rank, and perhaps a second during the shrink, and then replaces them."""
        # A rank here is a rank of the first world. Errors name the rank in the present one.
        present_rank = self._heard["joined"][fault.victim][0]
        self.tally.calls += self._calls()
        self._heard.clear()
        self._strike(fault, victim, signal.SIGKILL)
        del self._listening[fault.victim]
        self._judge_survivors(fault, present_rank)
        if fault.second_victim is not None:
            time.sleep(2 * fault.jitter)
            self._listening.pop(fault.second_victim).signal(signal.SIGKILL)
            self.tally.faults["second kill"] += 1
        rest = replace(self._episode, faults=self._faults_left, is_under_way=True)
        for rank in set(self._ranks) - set(self._listening):
            self._ranks[rank].end()
            member = self._crew[rest.places[rank]] = Member(self._stores)
            self._ranks[rank] = self._listening[rank] = member
            member.pipe.send((rest, rank))
        self._await("joined", self._ranks)
        ranks, rosters = zip(*self._heard["joined"].values(), strict=True)
        if sorted(ranks) != sorted(self._ranks) or any(each != rosters[0] for each in rosters):
            raise Broken("wrong result", f"ranks {ranks} see the members {rosters}")
        for growth in self._growths:
            growth.sample()

    def _freeze(self, fault, victim):
        # Only now, so that a busy machine has little time in which to trip it.
        for member in self._ranks.values():
            member.pipe.send(FREEZE_TIMEOUT)
        self._await("impatient", self._ranks)
        self._strike(fault, victim, signal.SIGSTOP)
        survivors = self._judge_survivors(fault)
        for rank in survivors:
            self._ranks[rank].pipe.send("destroy")
        self._await("destroyed", survivors)
        victim.signal(signal.SIGCONT)
        self._await("raised", [fault.victim])
        victim.pipe.send("destroy")

    def _strike(self, fault, victim, number):
        time.sleep(fault.jitter)
        self._struck_at = time.monotonic()
        victim.signal(number)

    def _judge_survivors(self, fault, present_rank=None):
        survivors = [rank for rank in self._ranks if rank != fault.victim]
        self._await("raised", survivors)
        wrong = []
        for rank in survivors:
            raised = self._heard["raised"][rank]
            self.tally.delays[fault.kind].append(raised.at - self._struck_at)
            victim = raised.number_of(fault.victim if present_rank is None else present_rank)
            named, blamed = re.search(rf"\brank {victim} on ", raised.words), victim in raised.ranks
            if not (named and blamed and issubclass(raised.kind, _ERRORS[fault.kind])):
                among = f" among {raised.renumbered}" if raised.renumbered else ""
                wrong.append(f"{raised.kind.__name__}, ranks={raised.ranks}{among}: {raised.words}")
        if wrong:
            wanted = f"wanted a {_ERRORS[fault.kind].__name__} that names rank {fault.victim}"
            self._problem("wrong error", "\n".join([wanted, *wrong]))
        return survivors

    def _calls(self):
        """The number of calls that every rank has finished and checked."""
        return min(member.progress.value for member in self._ranks.values())

    def _await_calls(self, count):
        while (done := self._calls()) < count:
            deadline = time.monotonic() + HANG_SECONDS
            while self._calls() == done:
                if time.monotonic() > deadline:
                    raise Broken("hang", f"no call after number {done} for {HANG_SECONDS} s")
                self._listen(0.01)

    def _await(self, event, ranks):
        deadline = time.monotonic() + HANG_SECONDS
        while silent := [rank for rank in ranks if rank not in self._heard[event]]:
            if time.monotonic() > deadline:
                raise Broken("hang", f"ranks {silent} have not {event} after {HANG_SECONDS} s")
            self._listen(0.1)

    def _listen(self, seconds):
        pipes = {member.pipe: rank for rank, member in self._listening.items()}
        for pipe in wait(list(pipes), seconds):
            rank = pipes[pipe]
            try:
                event, details = pipe.recv()
            except (EOFError, ConnectionError):
                process = self._ranks[rank].process
                process.join(HANG_SECONDS)
                raise Broken(
                    "unexpected error", f"rank {rank} exited: {process.exitcode}"
                ) from None
            if event in ("wrong result", "unexpected error"):
                raise Broken(event, f"rank {rank}: {details}")
            is_error = event in ("raised", "knocked on")
            if is_error and (self._struck_at is None or details.at < self._struck_at):
                raise Broken("unexpected error", f"rank {rank}, with no cause: {details.trace}")
            self._heard[event][rank] = details

    def _problem(self, kind, details, where=None):
        self.tally.problems[kind] += 1
        with _printing:
            heading = f"{kind.upper()} in {where or self._episode}"
            print(f"{heading}\n{details}\n", file=sys.stderr, flush=True)

    def _print_stacks(self):
        for rank, member in self._listening.items():
            print(f"Stacks of rank {rank}:", file=sys.stderr, flush=True)
            member.signal(signal.SIGUSR1)
            time.sleep(0.3)
        # Last, since a frozen rank prints only once it runs, and that may end the hang.
        print("Stacks of the frozen rank, if there is one:", file=sys.stderr, flush=True)
        for member in self._listening.values():
            member.signal(signal.SIGCONT)
        time.sleep(0.3)
