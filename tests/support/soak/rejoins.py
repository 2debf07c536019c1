"""A rank's part in the episode whose world shrinks and grows again after each kill."""

import random
import time
from collections import Counter
from datetime import timedelta

import torch.distributed as dist

from hetccl import elastic
from hetccl.errors import PeerError

from .rounds import Rounds
from .teams import Teams

_ROUNDS_BETWEEN_GROWS = 3


class Lives:
    """Makes random calls in one world after another, until the episode's kills are used up."""

    def __init__(self, episode, meeting_place, device, seconds):
        self._episode, self._place, self._device = episode, meeting_place, device
        self._seconds = seconds
        self.seen = Counter()

    def join(self):
        elastic.join(self._place, timeout=timedelta(seconds=self._seconds))

    def play(self, progress, on_whole, on_error):
        """Calls `on_whole` whenever the world has all its ranks again, and `on_error` at a kill."""
        # The episode's list of faults grows shorter for the processes that join later.
        for left in range(len(self._episode.faults), -1, -1):
            self._become_whole()
            rounds = self._rounds(f"{left} left")
            progress.value = 0
            on_whole(elastic.members())
            try:
                while left or progress.value < self._episode.calls:
                    progress.value += rounds.play(is_safe=False)
            except PeerError as error:
                on_error(error)
                elastic.shrink()
            self.seen += rounds.seen

    def _become_whole(self):
        """Makes calls in the smaller world until it has grown. A second kill may come meanwhile."""
        while dist.get_world_size() < len(self._episode.places):
            try:
                rounds = self._rounds(f"among {elastic.members()}")
                # The calls come first, since the replacement is usually waiting already.
                while True:
                    for _ in range(_ROUNDS_BETWEEN_GROWS):
                        self.seen["calls in a smaller world"] += rounds.play(is_safe=False)
                    if elastic.grow(self._place):
                        break
                    time.sleep(0.01)
            except PeerError:
                elastic.shrink()

    def _rounds(self, name):
        dice = random.Random(f"{self._episode.name}, {name}")
        return Rounds(dice, Teams(dice, None, self._seconds), self._device, self._episode.features)
