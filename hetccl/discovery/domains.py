"""From the ranks' cards to domains and links. Every rank draws the same conclusions."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from ipaddress import ip_address

from ..bootstrap.peer_info import Contact, PeerInfo, require_same
from ..link.contract import Transport
from ..planner.topology import Domain, Library
from .borders import find_seats, outline

_MOST_THREADS = 8
# It takes this many to keep a device's PCIe link busy.
_MOST_THREADS_BESIDE_DEVICES = 12
_MOST_SOCKETS = 4


def check_addresses(ranks: Sequence[Contact]) -> None:
    if len({rank.network for rank in ranks}) > 1:
        for rank in ranks:
            if ip_address(rank.address).is_loopback:
                raise ValueError(
                    f"{rank} would listen on {rank.address}, which the job's other hosts cannot "
                    "reach; set HETCCL_SOCKET_IFNAME there to the interface that they share"
                )


def require_one_topology_file(peer_infos: Sequence[PeerInfo]) -> None:
    require_same(
        peer_infos, "the digest of HETCCL_TOPOLOGY's file",
        lambda info: info.stated.digest or "none", "give every rank the same file, or none",
    )  # fmt: skip


def reconcile(peer_infos: Sequence[PeerInfo]) -> list[PeerInfo]:
    """Checks that the ranks can form one job, and fills in what their settings leave open."""
    check_addresses(peer_infos)
    require_same(
        peer_infos, "HETCCL_WIRE_DTYPE", lambda info: info.wire_dtype, "set it on all or none"
    )
    versions = defaultdict(set)
    for info in peer_infos:
        versions[info.vendor].add(info.library_version)

    tenants = Counter(info.machine for info in peer_infos)
    devices = Counter(info.machine for info in peer_infos if info.device)

    def threads(info: PeerInfo, cores: int) -> int:
        beside = devices[info.machine]
        if info.device or not beside:
            return min(cores, _MOST_THREADS)
        # A device does its rank's folds, so the CPU ranks take half of that rank's cores.
        spare = cores * beside // (2 * (tenants[info.machine] - beside))
        return min(cores + spare, info.cores, _MOST_THREADS_BESIDE_DEVICES)

    def completed(info: PeerInfo) -> PeerInfo:
        several = len(versions[info.vendor]) > 1
        cores = min(info.cores, info.machine_cores // tenants[info.machine])
        return replace(
            info,
            domain=info.domain or info.vendor + (f"-{info.library_version}" if several else ""),
            cores=cores,
            threads=info.threads or max(1, threads(info, cores)),
            # Each socket has a sending and a receiving thread.
            sockets=info.sockets or min(max(1, cores // 2), _MOST_SOCKETS),
        )

    return [completed(info) for info in peer_infos]


def find_domains(
    peer_infos: Sequence[PeerInfo], transports: Mapping[str, Transport]
) -> tuple[tuple[Domain, ...], dict[str, str]]:
    """The domains among a group's cards, and for each the reason for its library."""
    members = defaultdict(list)
    for rank, info in enumerate(peer_infos):
        members[info.domain].append(rank)
    seats = find_seats(peer_infos, members, transports.values())
    forced = (transports.get(info.wants_transport) for info in peer_infos)
    over_network = len({info.network for info in peer_infos}) > 1 or any(
        t and not t.local for t in forced
    )
    domains, reasons = [], {}
    for name, ranks in members.items():
        own = [peer_infos[rank] for rank in ranks]
        split = f"give them different HETCCL_DOMAIN values than {name!r}"
        require_same(own, "the vendor", lambda info: info.vendor, split)
        require_same(own, "HETCCL_LIBRARY", lambda info: info.wants_library, split)
        require_same(own, "HETCCL_REDUCE", lambda info: info.wants_reduce, split)
        library, reasons[name] = _choose_library(own)
        if library:
            require_same(own, f"{library.name}'s version", lambda c: c.library_version, split)
        domain = outline(name, seats[name], library, bool(own[0].device), over_network)
        domains.append(replace(domain, border_reduce=own[0].wants_reduce != "local"))
    return tuple(domains), reasons


def _choose_library(peer_infos: Sequence[PeerInfo]) -> tuple[Library | None, str]:
    first = peer_infos[0]
    library = Library(
        first.library, frozenset(lack for info in peer_infos for lack in info.library_lacks)
    )
    if len(peer_infos) == 1:
        return None, "it has one rank"
    if first.wants_library == "builtin":
        return None, "HETCCL_LIBRARY=builtin"
    seated: dict[str, PeerInfo] = {}
    for info in peer_infos if first.device else ():
        if (rival := seated.setdefault(info.seat, info)) is not info:
            clash = (
                f"ranks {rival.rank} and {info.rank} share a device, which {library.name} refuses"
            )
            if first.wants_library == "auto":
                return None, clash
            raise ValueError(f"HETCCL_LIBRARY={first.wants_library}, but {clash}; use auto")
    if first.wants_library != "auto":
        return library, f"HETCCL_LIBRARY={first.wants_library}"
    if not first.device and len({info.network for info in peer_infos}) == 1:
        return None, "shared memory joins the ranks of one host"
    return library, "it is the vendor's own"
