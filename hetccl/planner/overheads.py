"""Estimates the time that hetccl's own steps take on a rank, beside the library's and the NICs'."""

from __future__ import annotations

from typing import NamedTuple

from .topology import OVER_PCIE, Domain

# A stream's wait for a counter, or its write to one.
SIGNAL_SECONDS = 3e-6
# One launch of hetccl's kernel, which does all the folds of a stage.
LAUNCH_SECONDS = 4e-6
# The copies that fit the table of one launch.
COPIES_A_LAUNCH = 158
# The bytes a second that a fold writes to device memory.
COPY_BANDWIDTH = 1.5e12
# One operation on a device that Python drives.
PYTHON_SECONDS = 42e-6
# The bytes a second that such a device's host forwards from one slot to another.
FORWARD_BANDWIDTH = 50e9
# If such a device stages this many bytes for a chunk, it copies them on streams of their own. Fewer
# would cross PCIe in less time than the host takes to order the streams.
OVERLAPPED_BYTES = 2 << 20


class Work(NamedTuple):
    """What one rank does for one chunk."""

    messages: float  # sent and received
    carried: float  # the bytes of those messages
    launches: float
    library_calls: float
    # The blocks that it packs or scales, and their bytes. Evenly spaced blocks count as one.
    blocks: float = 0
    copied: float = 0
    # Those of the `carried` bytes that go in the busier direction, if a device that stages them can
    # do so beside the library's calls.
    one_way: float = 0

    def seconds(self, domain: Domain) -> float:
        """The time on a rank of `domain`. A CPU rank's time is part of its channels' speeds."""
        if domain.driver == "host":
            return 0.0
        if domain.driver == "python":
            copies = self.carried / OVER_PCIE.bandwidth + self.copied / COPY_BANDWIDTH
            return self._host_seconds + copies
        signals = 2 * self.messages * SIGNAL_SECONDS
        return (
            signals + self.launches * LAUNCH_SECONDS + (self.carried + self.copied) / COPY_BANDWIDTH
        )

    def beat(self, domain: Domain, library: float = 0.0) -> float:
        """The time from chunk to chunk, if the library's calls take `library` seconds for each."""
        if not self.overlaps(domain):
            return self.seconds(domain) + library
        computing = library + self.copied / COPY_BANDWIDTH + self.launches * LAUNCH_SECONDS
        return max(self._host_seconds, computing, self.one_way / OVER_PCIE.bandwidth)

    def overlaps(self, domain: Domain) -> bool:
        """Whether the host, the library and each direction of PCIe all work at the same time."""
        return domain.driver == "python" and self.one_way > 0 and self.carried >= OVERLAPPED_BYTES

    @property
    def _host_seconds(self) -> float:
        return (self.messages + self.blocks + self.library_calls) * PYTHON_SECONDS
