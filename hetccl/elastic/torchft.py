"""hetccl as a process group for torchft's Manager. Importing this module needs torchft."""

from __future__ import annotations

from datetime import timedelta

import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from ..c10d import creation
from ..errors import HetcclError

__all__ = ["ProcessGroupHetccl"]

_TORCHFTS_TIMEOUT = timedelta(seconds=60)


class ProcessGroupHetccl(ProcessGroupWrapper):  # type: ignore[misc]
    """A group that torchft makes again for each quorum. It replaces its ProcessGroupNCCL."""

    def __init__(self, timeout: timedelta = _TORCHFTS_TIMEOUT) -> None:
        super().__init__(timeout)
        # The error of a group that was aborted, until the next one has been made.
        self._aborted: HetcclError | None = None

    def getBackendName(self) -> str:
        return "torchft-hetccl"

    def errored(self) -> HetcclError | None:
        """Why the group has failed. On a GPU, this is how torchft learns not to commit a step."""
        group: creation.ProcessGroupHetccl | None = self._pg
        health = group.communicator.health if group else None
        return health.error() if health and health.failed else self._aborted

    def abort(self, errored: bool = True) -> None:
        """Ends the group. torchft passes `errored=False` before it makes the next quorum's."""
        if not errored and self._pg and not self._pg.communicator.busy:
            # An abort would be reported on every peer as a failure.
            return self.shutdown()
        self._aborted = self.errored() or HetcclError("torchft aborted the group")
        super().abort(errored)

    def shutdown(self) -> None:
        if self._pg:
            self._pg.shutdown()
        super().shutdown()

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if self._pg:
            self._pg.set_timeout(timeout)

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        group = creation.ProcessGroupHetccl(store, rank, world_size, self._timeout)
        self._aborted = None
        return group
