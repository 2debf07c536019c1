"""A lease: the buffers that a group holds for one lane, with the links that use them."""

from __future__ import annotations

from ..device.contract import Backend
from ..executor.workspace import Workspace
from ..link.budget import Budget, Needs, Sizes
from ..link.links import LinkSet
from ..planner.topology import Topology


class Declined(Exception):
    """No lease can serve a call, and every member finds so at that call. The user gets `error`."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class Lease:
    """A slot size, a scratch and a workspace, which all members of a group have agreed on.

    The lease owns `reserved` bytes of the budget. It allocates them only as calls use them.
    """

    def __init__(
        self,
        links: LinkSet,
        needs: Needs,
        sizes: Sizes,
        topology: Topology,
        backend: Backend,
        budget: Budget,
    ) -> None:
        self.links, self.sizes, self._budget = links, sizes, budget
        self.reserved = needs.cost(sizes)
        # The topology with which to plan the lane's calls.
        self.topology = topology.sized(*sizes)
        self.scratch = Workspace(backend.lasting_memory, sizes.scratch)
        self.workspace = Workspace(backend.lasting_memory, needs.workspace_bytes(sizes.slot))

    def release(self) -> None:
        """Gives the memory back. The lease's links must have been closed."""
        self.scratch.release()
        self.workspace.release()
        self._budget.release(self.reserved)
