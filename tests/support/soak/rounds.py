"""Rounds: the few calls that ranks make between two reports of progress, in various styles."""

import itertools
import random
from collections import Counter, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from hetccl.errors import HetcclError

from . import calls, forks, signals

# How often each feature makes a round of its own, for every 100 plain ones.
_WEIGHTS = {"threads": 8, "signals": 8, "destroys": 1, "forks": 2, "dropped": 8, "receives": 8}
_MOST_THREADS = 3
# No round makes more.
MOST_CALLS = 13


class Rounds:
    """Plays rounds. Each style of round is a method, which returns how many calls it made.

    Every rank draws the same random numbers, also for the groups that it is not in.
    """

    def __init__(self, dice, teams, device, features):
        self._dice, self._teams, self._device, self._features = dice, teams, device, features
        self._recent = defaultdict(lambda: deque(maxlen=16))
        # How many rounds or calls have had each feature.
        self.seen = Counter()

    def play(self, is_safe):
        """Plays a round.

        `is_safe` says that no rank will be killed or frozen before the round ends.
        """
        dice = self._dice
        # A job that is starting learns of a death only at its timeout.
        may_separate = is_safe and "separate" in self._features
        if dice.random() < 0.02:
            self._teams.change(may_separate)
        weights = {name: weight for name, weight in _WEIGHTS.items() if name in self._features}
        manner = dice.choices(["plain", *weights], [100, *weights.values()])[0]
        # A real fault could not be told from the errors that a destroy must cause.
        if manner == "plain" or (manner == "destroys" and not is_safe):
            return self._plain()
        self.seen[manner] += 1
        return getattr(self, f"_{manner}")()

    def _plain(self, meanwhile=lambda: None):
        """Starts a few calls, and then finishes them in any order."""
        in_flight = []
        for _ in range(self._dice.randint(1, 6)):
            team = self._teams.pick()
            call = self._draw(team)
            in_flight.append(team.group and self._start(team, call))
        meanwhile()
        self._dice.shuffle(in_flight)
        for started in filter(None, in_flight):
            started.finish()
        return len(in_flight)

    def _threads(self):
        """Each thread makes calls in a group of its own."""
        dice, every = self._dice, self._teams.all
        if len(every) == 1:
            every.append(self._teams.make(is_separate=False))
        teams = dice.sample(every, min(len(every), _MOST_THREADS))
        work = {team: [self._draw(team) for _ in range(dice.randint(1, 4))] for team in teams}

        def call_in(team):
            if self._device.index is not None:
                torch.get_device_module(self._device).set_device(self._device)
            for started in [self._start(team, call) for call in work[team]]:
                started.finish()

        with ThreadPoolExecutor(len(teams)) as pool:
            futures = [pool.submit(call_in, team) for team in teams if team.group]
        errors = [error for future in futures if (error := future.exception())]
        # A fault excuses only hetccl's own errors, so any other comes first.
        errors.sort(key=lambda error: isinstance(error, HetcclError))
        if errors:
            raise errors[0]
        return sum(map(len, work.values()))

    def _signals(self):
        """A timer's handler makes some of the calls, in the group that it interrupts."""
        dice, team = self._dice, self._teams.pick()
        collective, ring = self._draw(team, calls.COLLECTIVES), self._draw(team, ["ring"])
        share_of_rings = dice.choice([0, 0.5, 1])
        made = [
            ring.again(dice)
            if dice.random() < share_of_rings
            else replace(collective, async_op=dice.random() < 0.5)
            for _ in range(dice.randint(4, 12))
        ]
        periods = {rank: dice.uniform(20e-6, 500e-6) for rank in team.members}
        if team.group:
            start = partial(self._start, team)
            signals.share_with_a_handler(made, start, periods[dist.get_rank()], self.seen)
        return len(made)

    def _destroys(self):
        """A timer's handler on one rank destroys a new group, in which all are making calls."""
        dice = self._dice
        team = self._teams.make("separate" in self._features and dice.random() < 0.3)
        # Each needs data from every rank, so none can succeed without the one that has left.
        call = self._draw(team, ["all_reduce"])
        call = replace(call, count=max(call.count, 1))
        destroyer, delay = dice.choice(team.members), dice.uniform(1e-4, 0.02)
        # How many calls are made depends on timing, so they cannot use the shared dice.
        endless = map(call.again, itertools.repeat(random.Random(call.salt)))
        if team.group:
            start = partial(self._start, team)
            signals.destroy_from_a_handler(team, destroyer, endless, start, delay)
        return 1

    def _forks(self):
        """A child of one rank tries a call, while the ranks have calls of their own in flight."""
        dice, team = self._dice, self._teams.pick()
        call = self._draw(team, [*calls.COLLECTIVES, "ring"])
        parent, destroys = dice.choice(team.members), dice.random() < 0.5

        def fork():
            if dist.get_rank() == parent:
                # On the CPU, since a forked child cannot use its parent's device.
                start = partial(calls.Started, call, team, torch.device("cpu"))
                forks.be_refused_in_a_child(start, destroys)

        return self._plain(meanwhile=fork)

    def _dropped(self):
        """Nobody waits for these collectives.

        Their results are checked after the next blocking call.
        """
        dice, team = self._dice, self._teams.pick()
        *earlier, last = (self._draw(team, calls.COLLECTIVES) for _ in range(dice.randint(2, 5)))
        if team.group:
            dropped = [self._start(team, replace(c, async_op=True)).drop() for c in earlier]
            blocking = self._start(team, replace(last, async_op=False))
            for started in [*dropped, blocking]:
                started.finish()
        return len(earlier) + 1

    def _receives(self):
        """Receives stay open while other calls are made, and only then do their messages leave."""
        team = self._teams.pick()
        call = self._draw(team, ["late_ring"])
        started = team.group and self._start(team, call)
        count = sum(self._plain() for _ in range(self._dice.randint(1, 2)))
        if started:
            started.finish()
        return count + 1

    def _draw(self, team, kinds=calls.KINDS):
        """Picks a call.

        Most repeat a recent call, as in training, since planning takes far longer.
        """
        dice, recent = self._dice, self._recent[tuple(team.members)]
        fitting = [call for call in recent if call.kind in kinds]
        if fitting and dice.random() < 0.8:
            call = dice.choice(fitting).again(dice)
        else:
            recent.append(call := calls.draw(dice, len(team.members), kinds))
        call = replace(call, strided="strided" in self._features and dice.random() < 0.25)
        self.seen["strided"] += call.strided
        self.seen["separate"] += team.is_separate
        return call

    def _start(self, team, call):
        return calls.Started(call, team, self._device)
