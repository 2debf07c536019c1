"""Finds leaks: whether a process's memory, descriptors or threads grow from job to job."""

import math
import os
import time
from pathlib import Path

BOUNDS = {"MiB resident": 16, "descriptors": 2, "threads": 2}
# For samples that are taken while a job runs, and so vary with the groups and links in use.
BUSY_BOUNDS = {"MiB resident": 16, "descriptors": 8, "threads": 4}
_SETTLING_SECONDS = 3


def _holdings(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    status = dict(line.split(":", 1) for line in lines)
    # Without the pages of libraries, which come in as new code runs.
    kibibytes = sum(int(status[name].split()[0]) for name in ("RssAnon", "RssShmem"))
    return {
        "MiB resident": kibibytes / 1024,
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "threads": int(status["Threads"]),
    }


class Growth:
    def __init__(self, pid):
        self._pid, self._samples = pid, []

    def sample(self):
        self._samples.append(_holdings(self._pid))

    def since_warm_up(self):
        """The amount of each resource held after a quarter of the jobs, and after the last."""
        warm_up, window = (math.ceil(len(self._samples) / part) for part in (4, 16))
        # The least of a few samples, since a job's threads may outlive it by a moment.
        warm = self._samples[warm_up - 1 :][:window]
        before = {name: min(sample[name] for sample in warm) for name in BOUNDS}
        deadline = time.monotonic() + _SETTLING_SECONDS
        while True:
            levels = {name: (before[name], now) for name, now in _holdings(self._pid).items()}
            if not excesses(levels) or time.monotonic() > deadline:
                return levels
            time.sleep(0.1)

    def plateau(self):
        """The least of each resource in the second quarter of the samples, and in the last."""
        quarter = math.ceil(len(self._samples) / 4)
        parts = self._samples[len(self._samples) // 4 :][:quarter], self._samples[-quarter:]
        return {name: tuple(min(each[name] for each in part) for part in parts) for name in BOUNDS}


def excesses(levels, bounds=BOUNDS):
    return [
        f"from {before:.0f} to {after:.0f} {name}, which is more than {bounds[name]}"
        for name, (before, after) in levels.items()
        if after - before > bounds[name]
    ]
