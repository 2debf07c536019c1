"""The results of a sweep over sizes, and their JSON form. docs/benchmark.md has the format."""

from __future__ import annotations

from typing import Any, NamedTuple

FORMAT, VERSION = "hetccl-bench", 1


def bus_factor(collective: str, ranks: int) -> float:
    """The factor that turns algorithm bandwidth into bus bandwidth, as in nccl-tests."""
    if collective in ("broadcast", "reduce", "sendrecv"):
        return 1.0
    return (2 if collective == "all_reduce" else 1) * (ranks - 1) / ranks


class Timing(NamedTuple):
    """One library's time for one call, and how many elements it got wrong."""

    library: str
    in_place: bool
    seconds: float
    wrong: int | None  # None if the result was not checked


class Row(NamedTuple):
    """All the timings for one size, dtype and op."""

    nbytes: int
    elements: int
    dtype: str
    op: str | None
    root: int | None
    bus_factor: float
    timings: list[Timing]

    def of(self, library: str, in_place: bool | None = None) -> Timing | None:
        """A library's timing.

        If it has both forms and `in_place` is not given, the in-place timing.
        """
        found = [t for t in self.timings if t.library == library and in_place in (None, t.in_place)]
        return found[-1] if found else None

    def algbw(self, timing: Timing) -> float:
        return self.nbytes / timing.seconds / 1e9

    def busbw(self, timing: Timing) -> float:
        return self.algbw(timing) * self.bus_factor


class Results(NamedTuple):
    """A whole sweep, with the versions and the ranks that it ran on."""

    hetccl: str
    torch: str
    collective: str
    # For each rank: its host, domain, library and device, and the device's name.
    ranks: list[dict[str, str]]
    # For each rival library: whether device tensors were staged through pinned memory for it.
    staged: dict[str, bool]
    rows: list[Row]

    @property
    def wrong(self) -> int:
        return sum(timing.wrong or 0 for row in self.rows for timing in row.timings)

    def as_json(self) -> dict[str, Any]:
        def described(row: Row) -> dict[str, Any]:
            timings = [
                {**timing._asdict(), "algbw": row.algbw(timing), "busbw": row.busbw(timing)}
                for timing in row.timings
            ]
            return {**row._asdict(), "timings": timings}

        rows = list(map(described, self.rows))
        return {"format": FORMAT, "version": VERSION, **self._asdict(), "rows": rows}
