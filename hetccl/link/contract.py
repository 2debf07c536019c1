"""What a transport implements: one for each kind of link, such as `shm` or `rdma`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..bootstrap.peer_info import PeerInfo
from ..device.contract import Backend
from .link import Link, Meeting


class Uplink(NamedTuple):
    """A NIC through which a rank reaches other hosts."""

    name: str  # unique to the port
    gigabits: float
    near: bool  # reached without crossing between processors
    label: str  # what the host calls it


class Remark(NamedTuple):
    text: str
    # Then the text has the cure.
    is_problem: bool = False


class Transport(ABC):
    name: str
    # With HETCCL_TRANSPORT=auto, a pair of ranks takes the highest that can join them.
    preference: int
    # Whether its ends meet over a Unix socket, which can carry descriptors.
    local: bool
    # How many rings of slots each end pays for.
    rings: int
    # Whether `connect` can raise LinkError, and so leave its slots to one that stages.
    fallible = False
    # The HETCCL_* variables that it reads.
    settings: tuple[str, ...] = ()

    def nics(self) -> list[str]:
        """The names of this host's NICs that it could use."""
        return []

    def advertise(self, backend: Backend, wanted: str, nics: Sequence[str] = ()) -> Any:
        """JSON for this rank's card, under `adverts[name]`.

        `wanted` is its HETCCL_TRANSPORT, and `nics` are those that a topology file gives it.
        """
        return None

    def examine(self, backend: Backend) -> list[Remark]:
        """What `hetccl doctor` says of this host."""
        return []

    def direct(self, info: PeerInfo) -> bool:
        """Whether the slots at that rank's end are device memory."""
        return False

    def staging(self, info: PeerInfo) -> str | None:
        """Why they are not, and the cure, if the transport itself is not the reason."""
        return None

    def uplinks(self, info: PeerInfo) -> list[Uplink]:
        return []

    def expected(self, one: PeerInfo, other: PeerInfo) -> bool:
        """Whether users would take its use for granted, and so must hear of a refusal."""
        return False

    def free_unused(self) -> None:  # noqa: B027
        """Frees what closed links had to leave behind. It may wait for the device's streams."""

    @abstractmethod
    def refusal(self, one: PeerInfo, other: PeerInfo) -> str | None:
        """Why it cannot join two ranks, if it cannot. The same for either order."""

    @abstractmethod
    def best_slot_bytes(self, one: PeerInfo, other: PeerInfo) -> int:
        """The slot beyond which it gets no faster."""

    @abstractmethod
    def connect(self, meeting: Meeting) -> Link:
        """Called at both ends at once. If it raises LinkError at one, it does at both."""
