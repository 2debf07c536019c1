"""From the ranks' cards to domains and links. Every rank draws the same conclusions."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from ipaddress import ip_address
from typing import NamedTuple

from .borders import find_seats, outline
from .card import Card, Contact
from .contracts import Transport
from .topology import Domain, Library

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


def require_one_topology_file(cards: Sequence[Card]) -> None:
    _require_same(
        cards, "the digest of HETCCL_TOPOLOGY's file", lambda card: card.stated.digest or "none",
        "give every rank the same file, or none",
    )  # fmt: skip


def reconcile(cards: Sequence[Card]) -> list[Card]:
    """Checks that the ranks can form one job, and fills in what their settings leave open."""
    check_addresses(cards)
    _require_same(cards, "HETCCL_WIRE_DTYPE", lambda card: card.wire_dtype, "set it on all or none")
    versions = defaultdict(set)
    for card in cards:
        versions[card.vendor].add(card.library_version)

    tenants = Counter(card.machine for card in cards)
    devices = Counter(card.machine for card in cards if card.device)

    def threads(card: Card, cores: int) -> int:
        beside = devices[card.machine]
        if card.device or not beside:
            return min(cores, _MOST_THREADS)
        # A device does its rank's folds, so the CPU ranks take half of that rank's cores.
        spare = cores * beside // (2 * (tenants[card.machine] - beside))
        return min(cores + spare, card.cores, _MOST_THREADS_BESIDE_DEVICES)

    def completed(card: Card) -> Card:
        several = len(versions[card.vendor]) > 1
        cores = min(card.cores, card.machine_cores // tenants[card.machine])
        return replace(
            card,
            domain=card.domain or card.vendor + (f"-{card.library_version}" if several else ""),
            cores=cores,
            threads=card.threads or max(1, threads(card, cores)),
            # Each socket has a sending and a receiving thread.
            sockets=card.sockets or min(max(1, cores // 2), _MOST_SOCKETS),
        )

    return [completed(card) for card in cards]


def find_domains(
    cards: Sequence[Card], transports: Mapping[str, Transport]
) -> tuple[tuple[Domain, ...], dict[str, str]]:
    """The domains among a group's cards, and for each the reason for its library."""
    members = defaultdict(list)
    for rank, card in enumerate(cards):
        members[card.domain].append(rank)
    seats = find_seats(cards, members, transports.values())
    forced = (transports.get(card.wants_transport) for card in cards)
    over_network = len({card.network for card in cards}) > 1 or any(
        t and not t.local for t in forced
    )
    domains, reasons = [], {}
    for name, ranks in members.items():
        own = [cards[rank] for rank in ranks]
        split = f"give them different HETCCL_DOMAIN values than {name!r}"
        _require_same(own, "the vendor", lambda card: card.vendor, split)
        _require_same(own, "HETCCL_LIBRARY", lambda card: card.wants_library, split)
        _require_same(own, "HETCCL_REDUCE", lambda card: card.wants_reduce, split)
        library, reasons[name] = _choose_library(own)
        if library:
            _require_same(own, f"{library.name}'s version", lambda c: c.library_version, split)
        domain = outline(name, seats[name], library, bool(own[0].device), over_network)
        domains.append(replace(domain, border_reduce=own[0].wants_reduce != "local"))
    return tuple(domains), reasons


class Choice(NamedTuple):
    transport: Transport
    forced: bool
    # Why the better ones were passed over, and of those the one that users expected.
    reason: str
    regret: str


def choose_transport(
    one: Card,
    other: Card,
    transports: Mapping[str, Transport],
    failures: Mapping[str, str] | None = None,
) -> Choice:
    """The transport between two ranks. `failures` has those that were tried, and what happened."""
    forced = {one.wants_transport, other.wants_transport} - {"auto"}
    if one.domain == other.domain:
        forced = set()
    if len(forced) > 1:
        _require_same([one, other], "HETCCL_TRANSPORT", lambda c: c.wants_transport, "set one")
    strict = [card for card in (one, other) if card.require_direct and card.device]
    reasons: list[str] = []
    regret = ""
    for transport in sorted(transports.values(), key=lambda t: not all(map(t.direct, strict))):
        if forced and transport.name not in forced:
            continue
        refusal = (failures or {}).get(transport.name) or transport.refusal(one, other)
        if refusal is None:
            reason = "; ".join(reasons) or ("forced" if forced else "the fastest")
            return Choice(transport, bool(forced), reason, regret)
        reasons.append(f"not {transport.name}, as {refusal}")
        if transport.expected(one, other):
            regret = reasons[-1]
    raise ValueError(
        f"HETCCL_TRANSPORT={', '.join(forced) or 'auto'} cannot join {one} and {other}: "
        f"{'; '.join(reasons) or 'it is not installed'}; or else use auto"
    )


def _choose_library(cards: Sequence[Card]) -> tuple[Library | None, str]:
    first = cards[0]
    library = Library(
        first.library, frozenset(lack for card in cards for lack in card.library_lacks)
    )
    if len(cards) == 1:
        return None, "it has one rank"
    if first.wants_library == "builtin":
        return None, "HETCCL_LIBRARY=builtin"
    seated: dict[str, Card] = {}
    for card in cards if first.device else ():
        if (rival := seated.setdefault(card.seat, card)) is not card:
            clash = (
                f"ranks {rival.rank} and {card.rank} share a device, which {library.name} refuses"
            )
            if first.wants_library == "auto":
                return None, clash
            raise ValueError(f"HETCCL_LIBRARY={first.wants_library}, but {clash}; use auto")
    if first.wants_library != "auto":
        return library, f"HETCCL_LIBRARY={first.wants_library}"
    if not first.device and len({card.network for card in cards}) == 1:
        return None, "shared memory joins the ranks of one host"
    return library, "it is the vendor's own"


def _require_same(
    cards: Sequence[Card], what: str, value: Callable[[Card], str], cure: str
) -> None:
    for card in cards:
        if value(card) != value(cards[0]):
            raise ValueError(
                f"{what} is {value(cards[0])!r} for {cards[0]} but {value(card)!r} for {card}; "
                + cure
            )
