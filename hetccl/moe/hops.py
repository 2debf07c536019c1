"""Works out every hop of a high-throughput dispatch from the expert ids of all ranks.

A token makes up to two hops. The border hop takes it to its entry rank in each other domain that
needs it; the entry rank is a border rank chosen by the token's source and position. The home hop
takes it from the entry rank to the other ranks of that domain. In the token's own domain, the entry
rank is the source itself. "Home" always means this rank's domain.

All ranks gather all ids first and compute the same hops, so the rows need no header. Each row that
this rank sends or receives gets an integer key, made of its hop, chunk and peer. Sorting the keys
puts the rows in the order of the all-to-all calls.
"""

from __future__ import annotations

from functools import reduce
from itertools import accumulate, pairwise
from operator import or_
from typing import NamedTuple

import torch
from torch import Tensor

from ..c10d.own_group import wait_for
from ..comm.communicator import Communicator
from ..comm.requests import ALL_GATHER
from ..executor.captured import uncapturable
from ..planner.topology import Domain
from .layouts import counts_of
from .peers import Peers
from .placement import Placement
from .route import Sizes

BORDER_OUT, HOME_OUT, BORDER_IN, HOME_IN = _HOPS = range(4)
_MOST_CHUNKS = 4
# Each chunk costs the host a few calls. Links between devices are faster, so their chunks must be
# larger to hide that cost.
_HOST_CHUNK_BYTES, _DEVICE_CHUNK_BYTES = 1 << 20, 16 << 20
# Multiples of the golden ratio spread consecutive tokens evenly over the border ranks that serve
# their source.
_SPREAD = 0.6180339887
# A rank's ids follow a header of int64 words: its number of tokens, its least id, its greatest id,
# and its `Operation.needs`.
_HEADER_WORDS = 4


class Hop(NamedTuple):
    """One chunk's all-to-all, with its split sizes in rows.

    `out` is a slice of the outgoing rows, and `into` is a slice of the token buffer.
    """

    group: Communicator
    out: slice
    into: slice
    sends: list[int]
    receives: list[int]


class HopTable(NamedTuple):
    """This rank's part in one dispatch. `tokens`, `ids`, `order` and `sizes` are as in Route."""

    tokens: int
    ids: Tensor
    order: Tensor
    sizes: Sizes
    # `outgoing` gives the row of the token buffer that each outgoing row copies. `returns` is the
    # inverse: the outgoing rows made from each row of the token buffer, padded with -1.
    outgoing: Tensor
    returns: Tensor
    # For each chunk, the border hop and the home hop. None stands for a hop that the topology does
    # not need.
    chunks: list[tuple[Hop | None, Hop | None]]
    # The bitwise OR of all ranks' `Operation.needs`.
    needs: int


class HopFinder:
    """Computes a HopTable for each batch of expert ids."""

    def __init__(self, peers: Peers, placement: Placement, most_tokens: int | None) -> None:
        self._peers, self._placement, self._most_tokens = peers, placement, most_tokens
        # A rank's label is its position when ranks are listed domain by domain. Sorting labels
        # therefore also groups them by domain.
        domains, device = peers.topology.domains, peers.device
        ranks = [rank for domain in domains for rank in domain.ranks]
        self._labels = torch.tensor([*ranks, peers.size], device=device).argsort()[placement.owners]
        homes = [peers.topology.domain_of[rank] for rank in ranks]
        self._domains = torch.tensor([*homes, len(domains)], device=device)
        self._home, self._label = peers.topology.domain_of[peers.rank], ranks.index(peers.rank)
        self._first_label = ranks.index(peers.domain.ranks[0])
        self._room, self._tables = 1, dict[tuple[int, int], _Tables]()

    def find(self, ids: Tensor, row_bytes: int, needs: int = 0) -> HopTable:
        """Gathers all ranks' ids, and returns this rank's hops. Every rank must call it.

        It waits for the device once, or twice when a batch is larger than recent batches.
        """
        peers, (tokens, width) = self._peers, ids.shape
        if peers.backend.capturing():
            why = "the host must learn its sizes; use the low-latency mode"
            raise uncapturable("dispatch", why)
        while True:
            # The all-gather has room for as many tokens a rank as recent batches needed. If a rank
            # has more, every rank enlarges the room and repeats the loop.
            room, chunks = self._room, self._chunks(self._room * row_bytes)
            heads, chosen = self._gather(ids, room, needs)
            if (room, chunks) not in self._tables:
                self._tables = {(room, chunks): _Tables(peers, room, chunks)}
            tables = self._tables[room, chunks]
            keys, local, counts_here = (self._keys_fused if peers.fused else self._keys)(
                chosen, tables
            )
            keys, entries = keys.flatten().sort(stable=True)
            edges = torch.searchsorted(keys, tables.every_key)
            known = torch.cat([heads.flatten(), edges, counts_here]).tolist()
            peers.everyone.health.check()
            most = self._check(known[: heads.numel()])
            if not most <= room <= max(2 * most, 1):
                self._room = max(1, most + most // 8 * (room > 1))
            if most <= room:
                break
        bounds, (arrived, *counts) = (
            known[heads.numel() : -len(counts_here)],
            known[-len(counts_here) :],
        )
        leaving, moving = bounds[BORDER_IN * chunks * peers.size], bounds[-1]
        moved = entries[:moving] // (width + 1)
        own = torch.arange(peers.rank * room, peers.rank * room + tokens, device=ids.device)
        held = torch.cat([own, moved[leaving:]])
        places, returns = moved.new_empty(len(chosen)), torch.full_like(entries, -1)
        places[held] = torch.arange(len(held), device=ids.device)
        returns[entries[:leaving]] = torch.arange(leaving, device=ids.device)
        return HopTable(
            tokens,
            local[held],
            held.argsort(),
            Sizes(arrived, counts),
            places[moved[:leaving]],
            returns.view(-1, width + 1)[held, :width],
            [self._hops(bounds, chunk, chunks, tokens - leaving) for chunk in range(chunks)],
            reduce(or_, known[3 : heads.numel() : _HEADER_WORDS]),
        )

    def _chunks(self, nbytes: int) -> int:
        has_devices = any(info.device for info in self._peers.everyone.peer_infos)
        count = nbytes // (_DEVICE_CHUNK_BYTES if has_devices else _HOST_CHUNK_BYTES)
        return 1 if self._peers.topology.take_turns else min(max(count, 1), _MOST_CHUNKS)

    def _gather(self, ids: Tensor, room: int, needs: int) -> tuple[Tensor, Tensor]:
        """Returns every rank's header, and every rank's ids padded with -1 to `room` tokens."""
        peers, width = self._peers, ids.shape[1]
        small = torch.int16 if self._placement.count < 1 << 15 else torch.int32
        head = _HEADER_WORDS * 8 // small.itemsize
        own = torch.full(
            (head + room * width + -room * width % 4,), -1, dtype=small, device=ids.device
        )
        header = own[:head].view(torch.int64)
        header[0].fill_(len(ids))
        header[3].fill_(needs)
        if len(ids):
            torch.aminmax(ids.long(), out=(header[1], header[2]))
            own[head : head + min(len(ids), room) * width] = ids[:room].flatten()
        every = own.new_empty(peers.size, len(own))
        wait_for(peers.everyone.collective(ALL_GATHER, [own], [every], True))
        chosen = self._placement.safe(every[:, head : head + room * width])
        return every[:, :head].view(torch.int64), chosen.reshape(-1, width)

    def _check(self, heads: list[int]) -> int:
        """Raises if any rank's header shows bad input. Returns the largest number of tokens."""
        for rank in range(self._peers.size):
            tokens, least, most = heads[_HEADER_WORDS * rank : _HEADER_WORDS * rank + 3]
            who = self._peers.name(rank)
            if tokens > (self._most_tokens or tokens):
                raise ValueError(too_many_tokens(who, tokens, self._most_tokens))
            if range_error := self._placement.range_error(who, least, most):
                raise ValueError(range_error)
        return max(heads[::_HEADER_WORDS])

    def _keys(self, chosen: Tensor, tables: _Tables) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the keys, the ids as local expert numbers, and the counts for this rank.

        Each token of every rank has a key for each row that this rank may send, and a last key for
        the row that it may receive. Unused keys are `tables.none`. The counts are the tokens that
        this rank's experts get in all, followed by the tokens that each expert gets.
        """
        labels = self._labels[chosen].sort(1).values
        domains = self._domains[labels]
        at_home, mine, own = domains == self._home, labels == self._label, tables.own
        fans_out = _firsts(labels) & at_home & ~mine & tables.enters_here[:, None]
        leaving = torch.where(fans_out, labels + (tables.home_out - self._first_label), tables.none)
        crossing = tables.border_out.gather(1, domains[own])
        leaving[own] = torch.where(_firsts(domains[own]) & ~at_home[own], crossing, leaving[own])
        wanted = mine.any(1)
        comes = torch.where(tables.enters_here, at_home.any(1), wanted)
        coming = torch.where(comes, tables.incoming, tables.none)
        local = self._placement.local[chosen]
        counts_here = torch.cat(
            [wanted.sum()[None], counts_of(local, len(self._placement.own))[:-1]]
        )
        return torch.cat([leaving, coming[:, None]], 1).int(), local, counts_here

    def _keys_fused(self, chosen: Tensor, tables: _Tables) -> tuple[Tensor, Tensor, Tensor]:
        """As `_keys`, in one kernel."""
        placement, (tokens, width), chosen = self._placement, chosen.shape, chosen.contiguous()
        keys = chosen.new_empty(tokens, width + 1, dtype=torch.int32)
        found = keys, torch.empty_like(chosen), chosen.new_zeros(1 + len(placement.own))
        assert self._peers.fused
        self._peers.fused(
            "keys", tokens, chosen, tokens, width, placement.count, placement.local,
            len(placement.own), self._labels, self._domains, self._label, self._first_label,
            self._home, tables.own.start, len(tables.border_out), tables.enters_here,
            tables.home_out, tables.border_out, tables.border_out.shape[1], tables.incoming,
            tables.none, *found,
        )  # fmt: skip
        return found

    def _hops(
        self, bounds: list[int], chunk: int, chunks: int, shift: int
    ) -> tuple[Hop | None, Hop | None]:
        """Returns a chunk's border hop and home hop.

        `bounds` says where each key starts among the sorted keys. Adding `shift` turns an incoming
        row's sorted position into its row of the token buffer.
        """
        peers = self._peers

        def hop(group: Communicator, out: int, into: int) -> Hop:
            sent, got = (
                bounds[(h * chunks + chunk) * peers.size :][: group.size + 1] for h in (out, into)
            )
            sizes = ([stop - start for start, stop in pairwise(each)] for each in (sent, got))
            return Hop(
                group, slice(sent[0], sent[-1]), slice(got[0] + shift, got[-1] + shift), *sizes
            )

        return (
            hop(peers.everyone, BORDER_OUT, BORDER_IN) if len(peers.topology.domains) > 1 else None,
            hop(peers.home, HOME_OUT, HOME_IN) if len(peers.domain.ranks) > 1 else None,
        )


class _Tables:
    """The parts of the keys that do not depend on the ids, for `room` tokens a rank.

    `border_out` has a row for each of this rank's tokens and a column for each domain. `home_out`,
    `incoming` and `enters_here` have an entry for each token of every rank. `enters_here` says
    whether this rank is the token's entry rank.
    """

    def __init__(self, peers: Peers, room: int, chunks: int) -> None:
        topology, size, device = peers.topology, peers.size, peers.device
        tokens = torch.arange(room, device="cpu")

        def key(hop: int) -> Tensor:
            return (hop * chunks + tokens * chunks // room) * size

        def entry_ranks(source: int, domain: Domain) -> Tensor:
            origin = topology.domains[topology.domain_of[source]]
            if origin is domain:
                return torch.full_like(tokens, source)
            parts = (origin.ranks.index(source) + (tokens.double() * _SPREAD + 0.5) % 1) / len(
                origin.ranks
            )
            edges = parts.new_tensor([*accumulate(border.weight for border in domain.borders)])
            chosen = torch.bucketize(parts * domain.total_weight, edges[:-1], right=True)
            return tokens.new_tensor([border.rank for border in domain.borders])[chosen]

        self.none = len(_HOPS) * chunks * size
        self.every_key = torch.arange(self.none + 1, dtype=torch.int32, device=device)
        self.own = slice(peers.rank * room, (peers.rank + 1) * room)
        to_domains = [
            key(BORDER_OUT) + entry_ranks(peers.rank, domain) for domain in topology.domains
        ]
        self.border_out = torch.stack([*to_domains, torch.full_like(tokens, self.none)], 1).to(
            device
        )
        self.home_out = key(HOME_OUT).repeat(size)[:, None].to(device)
        entry_rank = torch.stack([entry_ranks(source, peers.domain) for source in range(size)])
        places = torch.searchsorted(tokens.new_tensor(peers.domain.ranks), entry_rank)
        over_border = key(BORDER_IN) + torch.arange(size, device="cpu")[:, None]
        incoming = torch.where(entry_rank == peers.rank, over_border, key(HOME_IN) + places)
        incoming[peers.rank] = self.none
        self.enters_here = (entry_rank == peers.rank).flatten().to(device)
        self.incoming = incoming.flatten().to(device)


def too_many_tokens(who: str, tokens: int, most: int | None) -> str:
    return f"{who} has {tokens} tokens, but {most} were declared; raise max_tokens, or send fewer"


def _firsts(values: Tensor) -> Tensor:
    """Returns a mask of the first occurrence of each value in each sorted row."""
    return values.diff(dim=1, prepend=values[:, :1] - 1).bool()
