"""A group's collectives in a CUDA graph. Capturing makes no call, and each replay makes them all.

So a replay numbers, records and counts its calls as `launch` does, and a peer cannot tell them from
eager ones.
"""

from __future__ import annotations

from operator import add
from typing import TYPE_CHECKING

from .. import _core
from ..device.graph import Part
from ..executor.captured import Recording
from ..executor.stream import StreamExecutor
from ..link.stats import Tally
from ..planner.call import Counts
from .lease import Lease
from .routines import Routine

if TYPE_CHECKING:
    from .launcher import Launcher


class CapturedCollectives(Part):
    """One group's collectives in one graph. While it lives, its leases stay with the group."""

    def __init__(self, launcher: Launcher, executor: StreamExecutor) -> None:
        self._launcher, self._backend = launcher, executor.backend
        self.recording = Recording(executor)
        self.leases: set[Lease] = set()
        self._signatures: list[str] = []
        # For each all-to-all: its position among the calls, counted from 1, and its counts.
        self._all_to_alls: list[tuple[int, Counts]] = []
        self._tally = Tally()

    def add(self, routine: Routine, counts: Counts | None) -> None:
        """Notes a call that has been captured. Only an all-to-all has `counts` of its own."""
        if routine.lease:
            self.leases.add(routine.lease)
        self._signatures.append(routine.packed.signature)
        if counts:
            self._all_to_alls.append((len(self._signatures), counts))
        self._tally = Tally(*map(add, self._tally, routine.tally_of(counts)))

    def check(self) -> None:
        self._launcher.refuse()
        if self._backend.capturing():
            raise ValueError("a graph with calls of hetccl's cannot be replayed during a capture")

    def begin_replay(self) -> None:
        launcher, calls = self._launcher, len(self._signatures)
        launcher.lock.acquire()
        if (last := _core.launch_begin_replay(launcher.state, calls, self._tally)) is None:
            launcher.lock.release()
            launcher.refuse_handler()
        try:
            monitor = launcher.monitor
            monitor.recorder.unreported += self._signatures
            if self._all_to_alls:
                first = last - calls
                monitor.recorder.counts += [(first + at, each) for at, each in self._all_to_alls]
            if last > monitor.last_possible:
                monitor.fail_for_leaver()
            launcher.refuse()
            self.recording.begin_replay(last)
        except BaseException as error:
            self.end_replay(error)
            raise

    def end_replay(self, error: BaseException | None) -> None:
        launcher = self._launcher
        try:
            if error:
                # The calls have their numbers, so the peers would wait for them.
                launcher.executor.fail_on(error)
            self.recording.end_replay(is_launched=not error)
        finally:
            _core.launch_end_replay(launcher.state)
            launcher.lock.release()
