"""A worker process. It is a rank of one job after another, and reports how each job ends."""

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
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from hetccl.errors import HetcclError

from . import calls
from .rejoins import Lives
from .rounds import Rounds
from .teams import Teams

# Longer than the supervisor waits, so that a timeout cannot pass for the news of a death.
PATIENT_SECONDS = 120
_UNSENT_TAG = 1 << 30
_M_ARENA_MAX = -8


@dataclass
class Raised:
    at: float
    kind: type
    words: str
    ranks: tuple[int, ...]
    trace: str
    # The world ranks of a separate group's members, whose errors use that group's own numbers.
    renumbered: list[int] | None

    @classmethod
    def now(cls, error):
        renumbered = error.team.members if error.team.is_separate else None
        trace = traceback.format_exc()
        return cls(time.monotonic(), type(error), str(error), error.ranks, trace, renumbered)

    def number_of(self, world_rank):
        return self.renumbered.index(world_rank) if self.renumbered else world_rank


class _Log(logging.StreamHandler):
    """Reports logged errors, since hetccl's threads log an error and go on, as if all were well."""

    def __init__(self):
        super().__init__()
        self._errors = []

    def emit(self, record):
        if record.levelno >= logging.ERROR:
            self._errors.append(self.format(record))
        elif not any(words in record.getMessage() for words in ("gloo has no", "made again")):
            super().emit(record)

    def take_errors(self):
        errors, self._errors = self._errors, []
        return errors


def _tidy_memory():
    """Frees what the allocators merely keep, which is not growth."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def live(pipe, progress, ports):
    # malloc_trim cannot shrink the heaps that glibc gives to threads, which would look like growth.
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    log = _Log()
    logging.getLogger("hetccl").addHandler(log)
    # Collections then skip all that torch imported.
    gc.freeze()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    stores = None
    # The pipe breaks if the supervisor is gone.
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            episode, rank = pipe.recv()
            try:
                # Not before the first order: with no supervisor, it would try for minutes.
                stores = stores or [dist.TCPStore("127.0.0.1", port) for port in ports]
                seen = Rank(pipe, progress, episode, rank).play(*stores)
            except calls.WrongResult as error:
                pipe.send(("wrong result", str(error)))
            except Exception:
                pipe.send(("unexpected error", traceback.format_exc()))
            else:
                _tidy_memory()
                pipe.send(("destroyed", (log.take_errors(), seen)))


class Rank:
    def __init__(self, pipe, progress, episode, rank):
        self._pipe, self._progress, self._episode, self._rank = pipe, progress, episode, rank

    def play(self, store, other_store):
        """Runs this rank's part in the episode. Returns how often each feature came up."""
        episode, settings = self._episode, self._episode.settings[self._rank]
        for name in [name for name in os.environ if name.startswith("HETCCL_")]:
            del os.environ[name]
        os.environ.update(settings)
        if not episode.is_under_way:
            dist.init_process_group(
                "hetccl",
                store=store,
                rank=self._rank,
                world_size=len(episode.settings),
                timeout=timedelta(seconds=PATIENT_SECONDS),
            )
        dice, device = random.Random(episode.name), torch.device(settings["HETCCL_DEVICE"])
        if episode.is_elastic:
            return self._outlive_kills(Lives(episode, other_store, device, PATIENT_SECONDS))
        teams = Teams(dice, other_store, PATIENT_SECONDS)
        if "separate" in episode.features and dice.random() < 0.5:
            teams.all.append(teams.make(is_separate=True))
        rounds = Rounds(dice, teams, device, episode.features)
        self._pipe.send(("joined", None))
        try:
            self._call_until_the_end(teams, rounds)
        except HetcclError as error:
            self._pipe.send(("raised", Raised.now(error)))
            if episode.faults and episode.faults[-1].kind == "freeze":
                # Leaving now would give the others another error before their own timeouts.
                self._pipe.recv()
        teams.destroy()
        return rounds.seen

    def _outlive_kills(self, lives):
        def on_whole(members):
            _tidy_memory()
            self._pipe.send(("joined", (dist.get_rank(), members)))

        if self._episode.is_under_way:
            lives.join()
        lives.play(self._progress, on_whole, lambda e: self._pipe.send(("raised", Raised.now(e))))
        dist.destroy_process_group()
        return lives.seen

    def _call_until_the_end(self, teams, rounds):
        faults, progress = self._episode.faults, self._progress
        try:
            # No rank is killed or frozen until every rank has made the episode's calls.
            while (is_safe := progress.value < self._episode.calls) or faults:
                if self._pipe.poll():
                    teams.set_timeout(self._pipe.recv())
                    self._pipe.send(("impatient", None))
                progress.value += rounds.play(is_safe)
        except HetcclError as error:
            if not faults or faults[-1].victim in error.team.members:
                raise
            # A group without the victim knows only that a survivor has stopped calling.
            self._pipe.send(("knocked on", Raised.now(error)))
            with teams.world.blamed():
                dist.recv(torch.empty(1), faults[-1].victim, tag=_UNSENT_TAG)
