"""A process's life: a rank of one job after another, which tells the supervisor how each ends."""

import contextlib
import ctypes
import faulthandler
import gc
import logging
import os
import random
import signal
import time
import traceback
from collections import defaultdict, deque
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from hetccl.errors import HetcclError

from . import calls

# Longer than the supervisor waits, so that a timeout cannot pass for the news of a death.
PATIENT_SECONDS = 120
_MOST_SUBGROUPS = 3
_UNSENT_TAG = 1 << 30


@dataclass
class Raised:
    at: float
    kind: type
    words: str
    ranks: tuple[int, ...]
    trace: str

    @classmethod
    def now(cls, error):
        return cls(time.monotonic(), type(error), str(error), error.ranks, traceback.format_exc())


class _Log(logging.StreamHandler):
    """The engine's threads log their errors and go on, which must not pass for success."""

    def __init__(self):
        super().__init__()
        self._errors = []

    def emit(self, record):
        if record.levelno >= logging.ERROR:
            self._errors.append(self.format(record))
        elif "gloo has no" not in record.getMessage():
            super().emit(record)

    def take_errors(self):
        errors, self._errors = self._errors, []
        return errors


def live(pipe, progress, port):
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    log = _Log()
    logging.getLogger("hetccl").addHandler(log)
    # Collections then skip all that torch imported.
    gc.freeze()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = None
    # The pipe breaks if the supervisor is gone.
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            episode, rank = pipe.recv()
            try:
                # Not before the first order: with no supervisor, it would try for minutes.
                store = store or dist.TCPStore("127.0.0.1", port)
                Rank(pipe, progress, episode, rank).play(store)
            except calls.WrongResult as error:
                pipe.send(("wrong result", str(error)))
            except Exception:
                pipe.send(("unexpected error", traceback.format_exc()))
            else:
                # What the allocators merely keep is not growth.
                gc.collect()
                ctypes.CDLL(None).malloc_trim(0)
                pipe.send(("destroyed", log.take_errors()))


class Rank:
    def __init__(self, pipe, progress, episode, rank):
        self._pipe, self._progress, self._episode, self._rank = pipe, progress, episode, rank
        # Every rank throws the same dice, also for the groups that it is not in.
        self._dice = random.Random(episode.name)
        self._device = torch.device(episode.settings[rank]["HETCCL_DEVICE"])
        self._world = list(range(len(episode.settings)))
        self._timeout = timedelta(seconds=PATIENT_SECONDS)
        self._groups = []
        self._busy_with = self._world
        self._recent = defaultdict(lambda: deque(maxlen=16))

    def play(self, store):
        for name in [name for name in os.environ if name.startswith("HETCCL_")]:
            del os.environ[name]
        os.environ.update(self._episode.settings[self._rank])
        dist.init_process_group(
            "hetccl",
            store=store,
            rank=self._rank,
            world_size=len(self._world),
            timeout=self._timeout,
        )
        self._groups.append((dist.group.WORLD, self._world))
        self._pipe.send(("joined", None))
        try:
            self._call_until_the_end()
        except HetcclError as error:
            self._pipe.send(("raised", Raised.now(error)))
            if self._episode.faults and self._episode.faults[-1].kind == "freeze":
                # Leaving now would give the others another error before their own timeouts.
                self._pipe.recv()
        dist.destroy_process_group()

    def _call_until_the_end(self):
        faults = self._episode.faults
        try:
            while faults or self._progress.value < self._episode.calls:
                if self._pipe.poll():
                    self._set_timeout(self._pipe.recv())
                if self._dice.random() < 0.02:
                    self._change_groups()
                self._progress.value += self._round()
        except HetcclError as error:
            if not faults or faults[-1].victim in self._busy_with:
                raise
            # A group without the victim knows only that a survivor has stopped calling.
            self._pipe.send(("knocked on", Raised.now(error)))
            dist.recv(torch.empty(1), faults[-1].victim, tag=_UNSENT_TAG)

    def _set_timeout(self, seconds):
        self._timeout = timedelta(seconds=seconds)
        for group, members in self._groups:
            if self._rank in members:
                group.set_timeout(self._timeout)
        self._pipe.send(("impatient", None))

    def _change_groups(self):
        dice, subgroups = self._dice, len(self._groups) - 1
        if dice.randrange(_MOST_SUBGROUPS) < subgroups:
            group, self._busy_with = self._groups.pop(dice.randint(1, subgroups))
            if self._rank in self._busy_with:
                dist.destroy_process_group(group)
        else:
            self._busy_with = sorted(dice.sample(self._world, dice.randint(2, len(self._world))))
            self._groups.append((dist.new_group(self._busy_with, self._timeout), self._busy_with))

    def _draw(self, members):
        """Mostly a recent call again, as in training: planning a new one takes far longer."""
        recent = self._recent[tuple(members)]
        if recent and self._dice.random() < 0.8:
            return self._dice.choice(recent).again(self._dice)
        recent.append(calls.draw(self._dice, len(members)))
        return recent[-1]

    def _round(self):
        """Starts a few calls, and then finishes them in any order. Returns how many."""
        dice, in_flight = self._dice, []
        for _ in range(dice.randint(1, 6)):
            group, members = dice.choice([self._groups[0], *self._groups])
            call, self._busy_with = self._draw(members), members
            mine = self._rank in members
            in_flight.append(mine and calls.Started(call, group, members, self._device))
        dice.shuffle(in_flight)
        for started in filter(None, in_flight):
            self._busy_with = started.members
            started.finish()
        return len(in_flight)
