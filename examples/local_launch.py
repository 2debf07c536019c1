"""Lets an example start its own ranks, so that `python EXAMPLE.py` works without a launcher."""

from __future__ import annotations

import os

import torch.distributed.run


def has_launcher() -> bool:
    """Whether this process is a rank. torchrun sets RANK, as does `hetccl run` under a launcher."""
    return "RANK" in os.environ


def torchrun(ranks: int, program: str, *arguments: str) -> None:
    """Runs `program` as `ranks` ranks on this host. Raises if any of them fails."""
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    torch.distributed.run.main([*flags, "--", program, *arguments])
