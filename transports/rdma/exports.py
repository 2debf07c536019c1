"""Tells the proxy how a copier can reach a block of device memory; see proxy/copier.py."""

from __future__ import annotations

import sys
from pathlib import Path

from hetccl.device.contract import Backend

from .proxy.messages import Message


def export(backend: Backend, rank: int, handle: bytes, nbytes: int) -> Message:
    """`handle` is the block's IPC handle."""
    script, kind = Path(__file__).with_name("copier_main.py"), type(backend)
    command = sys.executable, script, kind.__module__, kind.__name__, backend.device.index or 0
    return {
        "command": list(map(str, command)),
        "rank": rank,
        "handle": handle.hex(),
        "block_bytes": nbytes,
    }
