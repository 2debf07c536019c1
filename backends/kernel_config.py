"""Reads from the running Linux's configuration whether a NIC can reach an AMD GPU's dma-buf."""

from __future__ import annotations

import gzip
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from hetccl.common.log import warn_once

FILES = Path("/proc/config.gz"), Path(f"/boot/config-{os.uname().release}")


@cache
def missing_for_peer_to_peer() -> list[str]:
    """The options that the kernel is known to lack."""
    for path in FILES:
        opener = gzip.open if path.suffix == ".gz" else open
        with suppress(OSError), opener(path, "rt") as file:
            lines = file.read().splitlines()
            lacks = {
                "CONFIG_PCI_P2PDMA": "CONFIG_PCI_P2PDMA=y" not in lines,
                # A kernel that does not offer this option is not held to lack the feature.
                "CONFIG_DMABUF_MOVE_NOTIFY": "# CONFIG_DMABUF_MOVE_NOTIFY is not set" in lines,
            }
            return [option for option, is_missing in lacks.items() if is_missing]
    warn_once(
        f"neither {' nor '.join(map(str, FILES))} can be read, so hetccl cannot tell whether RDMA "
        "reaches the GPU's own memory or a copy in the host's; give a container /boot"
    )
    return []
