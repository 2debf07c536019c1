"""What a rank tells the others about itself when a job starts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..planner.topology import FabricKind


class Nic(NamedTuple):
    name: str = ""
    bandwidth: float = 0.0  # bytes a second
    latency: float = 0.0
    rail: int = 0


class Stated(NamedTuple):
    """What the topology file says of a rank. A pair is a bandwidth and a latency; 0 is unstated."""

    digest: str = ""
    nics: tuple[Nic, ...] = ()
    is_border: bool = False
    link: tuple[float, float] = (0.0, 0.0)
    # Its domain's fabric.
    kind: FabricKind = "switched"
    inside: tuple[float, float] = (0.0, 0.0)
    between_hosts: tuple[float, float] = (0.0, 0.0)
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Contact:
    rank: int  # in the world
    version: str
    host: str
    network: str  # the same for ranks that can pass each other descriptors
    address: str
    port: int
    local_name: str  # of its Unix socket

    def __str__(self) -> str:
        return f"rank {self.rank} on {self.host}"


@dataclass(frozen=True)
class PeerInfo(Contact):
    machine: str  # the same for ranks under one running kernel
    cores: int  # that it may run on; once the job has met, that it has to itself
    machine_cores: int

    vendor: str
    architecture: str
    device: str  # unique to the card; empty for a CPU rank
    reaches: list[str]  # the devices whose memory it can map
    seat: str  # the vendor's library takes one rank a seat
    library: str
    library_version: str
    library_lacks: list[str]
    adverts: dict[str, Any]  # by transport: what that needs to know of it

    # Its settings, where they concern others.
    domain: str
    wants_library: str
    wants_transport: str
    wants_reduce: str
    wire_dtype: str
    require_direct: bool
    threads: int  # 0 until the job has met, unless set
    sockets: int  # likewise
    stated: Stated

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> PeerInfo:
        stated = Stated(*fields["stated"])
        stated = stated._replace(nics=tuple(Nic(*nic) for nic in stated.nics))
        return cls(**{**fields, "stated": stated._replace(shape=tuple(stated.shape))})


def require_same(
    peer_infos: Sequence[PeerInfo], what: str, value: Callable[[PeerInfo], str], cure: str
) -> None:
    for info in peer_infos:
        if value(info) != value(peer_infos[0]):
            raise ValueError(
                f"{what} is {value(peer_infos[0])!r} for {peer_infos[0]} but "
                f"{value(info)!r} for {info}; {cure}"
            )
