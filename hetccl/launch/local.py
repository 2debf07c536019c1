"""Starts a job's ranks on this host, for commands that were run without a launcher."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

# After one rank fails, how long the others get to report their errors before they are killed.
_GRACE_SECONDS = 10.0


def run_local_ranks(arguments: Sequence[str], settings: Sequence[Mapping[str, str]]) -> int:
    """Runs one rank of Python with `arguments` for each set of environment variables in `settings`.

    Returns the exit status: 1 if any rank failed.
    """
    from torch.distributed import TCPStore

    # This process hosts the store, as torchrun's agent does, so no rank has to find a free port.
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    threads = max(1, len(os.sched_getaffinity(0)) // len(settings))
    shared = {
        "OMP_NUM_THREADS": str(threads),
        "GLOO_SOCKET_IFNAME": "lo",
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(len(settings)),
        "LOCAL_WORLD_SIZE": str(len(settings)),
    }
    ranks: list[subprocess.Popen[bytes]] = []
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        for rank, own in enumerate(settings):
            environment = {**shared, **own, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            ranks.append(subprocess.Popen([sys.executable, *arguments], env=environment))
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.05)
        deadline = time.monotonic() + _GRACE_SECONDS
        while any(rank.poll() is None for rank in ranks) and time.monotonic() < deadline:
            time.sleep(0.05)
        return int(any(codes))
    finally:
        for process in ranks:
            process.kill()
            process.wait()
