"""The HETCCL_IB_* settings. A setting that NCCL also has takes the same values as NCCL's."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from hetccl.common import settings

NAMES = (
    "IB_HCA", "IB_GID_INDEX", "IB_SL", "IB_TC", "IB_BULK_SL", "IB_BULK_TC", "IB_TIMEOUT",
    "IB_PYTHON",
)  # fmt: skip


@dataclass(frozen=True)
class Options:
    """The parsed settings; docs/rdma.md describes each."""

    hca: str
    gid_index: int  # -1 chooses the best GID
    service_level: int
    traffic_class: int
    bulk_service_level: int
    bulk_traffic_class: int
    timeout: int
    python: str

    @classmethod
    def from_environment(cls) -> Options:
        options = cls(
            hca=settings.text("IB_HCA"),
            gid_index=settings.number("IB_GID_INDEX", -1, 255, default=-1),
            service_level=(level := settings.number("IB_SL", 0, 15, default=0)),
            traffic_class=(kind := settings.number("IB_TC", 0, 255, default=0)),
            # Bulk traffic gets no class of its own by default, since another class may be lossy on
            # a fabric that was not set up for it.
            bulk_service_level=settings.number("IB_BULK_SL", 0, 15, default=level),
            bulk_traffic_class=settings.number("IB_BULK_TC", 0, 255, default=kind),
            timeout=settings.number("IB_TIMEOUT", 1, 31, default=20),
            python=settings.text("IB_PYTHON"),
        )
        # Raises now if HETCCL_IB_HCA is malformed.
        options.allows("", 1)
        return options

    def for_bulk(self) -> Options:
        level, kind = self.bulk_service_level, self.bulk_traffic_class
        return replace(self, service_level=level, traffic_class=kind)

    def allows(self, device: str, port: int) -> bool:
        """Whether HETCCL_IB_HCA lets a port be used.

        The setting lists prefixes of names, or whole names after "=". A leading "^" inverts it.
        """
        listed = self.hca.removeprefix("^").lstrip()
        entries = [entry.strip() for entry in listed.removeprefix("=").split(",") if entry.strip()]
        named = False
        for entry in entries:
            match = re.fullmatch(r"([\w.-]+)(?::(\d{1,3}))?", entry)
            if not match:
                raise ValueError(
                    f"HETCCL_IB_HCA={self.hca!r} is not a list of NICs; write it like mlx5, "
                    "=mlx5_0:1,mlx5_1:1 or ^mlx5_2"
                )
            same = device == match[1] if listed.startswith("=") else device.startswith(match[1])
            named |= same and int(match[2] or port) == port
        return not entries or named != self.hca.startswith("^")
