"""What a rank tells the others about itself when a job starts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from ipaddress import ip_network
from typing import Any, NamedTuple

from ..planner.topology import FabricKind


class Nic(NamedTuple):
    """A network interface or RDMA port that a rank uses. A speed of 0 means that it is unknown."""

    name: str = ""
    bandwidth: float = 0.0  # bytes a second
    latency: float = 0.0
    rail: int = 0


class Stated(NamedTuple):
    """What the topology file states about one rank. The defaults mean that nothing is stated.

    Each pair of floats is a bandwidth in bytes a second and a latency in seconds, with 0 for either
    if the file does not give it.
    """

    digest: str = ""  # of the whole file, to check that all ranks have the same one
    nics: tuple[Nic, ...] = ()
    is_border: bool = False
    # The rank's path to other domains, where that is not a NIC.
    link: tuple[float, float] = (0.0, 0.0)
    # The fabric of the rank's domain, as in `planner.topology.Fabric`.
    kind: FabricKind = "switched"
    inside: tuple[float, float] = (0.0, 0.0)
    between_hosts: tuple[float, float] = (0.0, 0.0)
    shape: tuple[int, ...] = ()
    # Whether the file gives the NICs' rails. If not, `Nic.rail` is only their order on the host.
    states_rails: bool = False


class Interface(NamedTuple):
    """An address and port on which a rank listens, and the length of the address's subnet mask."""

    address: str
    port: int
    prefix: int = 0

    @property
    def subnet(self) -> str:
        return str(ip_network((self.address, self.prefix), strict=False))


@dataclass(frozen=True)
class Contact:
    """Where a rank listens. Ranks exchange this first, so that they can connect to each other."""

    rank: int  # in the world
    version: str  # of hetccl
    host: str
    network: str  # the same for ranks that can reach each other over Unix sockets
    address: str
    port: int
    local_name: str  # the name of the rank's Unix socket
    # All that the rank uses for TCP, if it was told which. `address` is then the first one's.
    interfaces: tuple[Interface, ...] = field(default=(), kw_only=True)

    @staticmethod
    def read(given: dict[str, Any]) -> Contact:
        return Contact(**_with_interfaces(given))

    def as_json(self) -> dict[str, Any]:
        """The contact's own fields, without those of a subclass."""
        return {each.name: getattr(self, each.name) for each in fields(Contact)}

    def __str__(self) -> str:
        return f"rank {self.rank} on {self.host}"


@dataclass(frozen=True)
class PeerInfo(Contact):
    """Everything that other ranks need to know about a rank: its machine, device and settings.

    Every rank has every rank's peer info, and works out domains and transports from that alone.
    """

    machine: str  # the same for ranks under one running kernel
    # At first, the cores that the rank may run on. Once the job has met, its fair share of them.
    cores: int
    machine_cores: int

    vendor: str
    architecture: str
    device: str  # unique to the physical device; empty for a CPU rank
    reaches: list[str]  # the devices whose memory the rank can map
    seat: str  # the library refuses two ranks with the same seat, as NCCL does on one GPU
    library: str
    library_version: str
    library_lacks: list[str]
    adverts: dict[str, Any]  # what each transport's `advertise` returned

    # The rank's HETCCL_* settings, as far as they concern other ranks.
    domain: str
    wants_library: str
    wants_transport: str
    wants_reduce: str
    wire_dtype: str
    require_direct: bool
    threads: int  # Unless the user set them, these two are 0 until the job has met.
    sockets: int
    stated: Stated
    # Whether Python enqueues the device's steps through torch, as its backend has no driver calls.
    driven_by_python: bool = False
    # Whether its backend has `Segments`, for registered memory.
    shares_segments: bool = False
    # Where the rank also listens, on the interface that NCCL_SOCKET_IFNAME names.
    second_address: str = ""
    second_port: int = 0
    # The same for the ranks that one process has in different jobs.
    process: str = ""

    @classmethod
    def from_json(cls, given: dict[str, Any]) -> PeerInfo:
        stated = Stated(*given["stated"])
        nics = tuple(Nic(*nic) for nic in stated.nics)
        stated = stated._replace(nics=nics, shape=tuple(stated.shape))
        return cls(**{**_with_interfaces(given), "stated": stated})


def _with_interfaces(given: dict[str, Any]) -> dict[str, Any]:
    return {**given, "interfaces": tuple(Interface(*each) for each in given["interfaces"])}


def require_same(
    peer_infos: Sequence[PeerInfo], what: str, value: Callable[[PeerInfo], str], cure: str
) -> None:
    """Raises ValueError, naming two ranks and the `cure`, unless `value` is equal for all ranks."""
    for info in peer_infos:
        if value(info) != value(peer_infos[0]):
            raise ValueError(
                f"{what} is {value(peer_infos[0])!r} for {peer_infos[0]} but "
                f"{value(info)!r} for {info}; {cure}"
            )
