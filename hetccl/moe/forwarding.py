"""Works out every hop of a high-throughput dispatch, from all ranks' expert ids.

Each token has one carrier in each domain: its own rank at home, and abroad the border rank that
faces that one. The ids are gathered first, so the rows themselves need no header.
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
from ..planner.topology import Domain
from .layouts import counts_of
from .peers import Peers
from .placement import Placement
from .route import Sizes

BORDER_OUT, HOME_OUT, BORDER_IN, HOME_IN = _HOPS = range(4)
_MOST_CHUNKS = 4
# A chunk costs the host a few calls, which a device's links outrun more easily.
_HOST_CHUNK_BYTES, _DEVICE_CHUNK_BYTES = 1 << 20, 16 << 20
# Neighbouring tokens take distant parts of their rank's share of a border.
_SPREAD = 0.6180339887
# Before its ids a rank sends its count of tokens, its least and greatest id, and its needs.
_FIGURES = 4


class Hop(NamedTuple):
    """One chunk's all-to-all. `out` is among the outgoing rows, and `into` in the arena."""

    group: Communicator
    out: slice
    into: slice
    sends: list[int]
    receives: list[int]


class Forwarding(NamedTuple):
    tokens: int
    ids: Tensor
    order: Tensor
    sizes: Sizes
    # The arena row that each outgoing one copies; and for each arena row, its outgoing ones or -1.
    outgoing: Tensor
    returns: Tensor
    # Over the border, and at home.
    chunks: list[tuple[Hop | None, Hop | None]]
    # All ranks' `Errand.needs` together.
    needs: int


class Forwarder:
    def __init__(self, peers: Peers, placement: Placement, most_tokens: int | None) -> None:
        self._peers, self._placement, self._most_tokens = peers, placement, most_tokens
        # Ranks are labelled domain by domain, so that sorted labels are also by domain.
        domains, device = peers.topology.domains, peers.device
        ranks = [rank for domain in domains for rank in domain.ranks]
        self._labels = torch.tensor([*ranks, peers.size], device=device).argsort()[placement.owners]
        homes = [peers.topology.domain_of[rank] for rank in ranks]
        self._domains = torch.tensor([*homes, len(domains)], device=device)
        self._home, self._label = peers.topology.domain_of[peers.rank], ranks.index(peers.rank)
        self._first_label = ranks.index(peers.domain.ranks[0])
        self._room, self._tables = 1, dict[tuple[int, int], _Tables]()

    def find(self, ids: Tensor, row_bytes: int, needs: int = 0) -> Forwarding:
        """All ranks call this. In a steady job it waits for the device once."""
        peers, (tokens, width) = self._peers, ids.shape
        while True:
            # Room for as many tokens as lately. If a rank has more, all go round again.
            room, chunks = self._room, self._chunks(self._room * row_bytes)
            heads, chosen = self._gather(ids, room, needs)
            if (room, chunks) not in self._tables:
                self._tables = {(room, chunks): _Tables(peers, room, chunks)}
            tables = self._tables[room, chunks]
            keys, local, tally = (self._keys_fused if peers.fused else self._keys)(chosen, tables)
            keys, entries = keys.flatten().sort(stable=True)
            edges = torch.searchsorted(keys, tables.every_key)
            known = torch.cat([heads.flatten(), edges, tally]).tolist()
            peers.everyone.health.check()
            most = self._check(known[: heads.numel()])
            if not most <= room <= max(2 * most, 1):
                self._room = max(1, most + most // 8 * (room > 1))
            if most <= room:
                break
        bounds, (arrived, *counts) = known[heads.numel() : -len(tally)], known[-len(tally) :]
        leaving, moving = bounds[BORDER_IN * chunks * peers.size], bounds[-1]
        moved = entries[:moving] // (width + 1)
        own = torch.arange(peers.rank * room, peers.rank * room + tokens, device=ids.device)
        held = torch.cat([own, moved[leaving:]])
        places, returns = moved.new_empty(len(chosen)), torch.full_like(entries, -1)
        places[held] = torch.arange(len(held), device=ids.device)
        returns[entries[:leaving]] = torch.arange(leaving, device=ids.device)
        return Forwarding(
            tokens,
            local[held],
            held.argsort(),
            Sizes(arrived, counts),
            places[moved[:leaving]],
            returns.view(-1, width + 1)[held, :width],
            [self._hops(bounds, chunk, chunks, tokens - leaving) for chunk in range(chunks)],
            reduce(or_, known[3 : heads.numel() : _FIGURES]),
        )

    def _chunks(self, nbytes: int) -> int:
        has_devices = any(info.device for info in self._peers.everyone.peer_infos)
        count = nbytes // (_DEVICE_CHUNK_BYTES if has_devices else _HOST_CHUNK_BYTES)
        return 1 if self._peers.topology.take_turns else min(max(count, 1), _MOST_CHUNKS)

    def _gather(self, ids: Tensor, room: int, needs: int) -> tuple[Tensor, Tensor]:
        """Each rank's figures, and all the ids."""
        peers, width = self._peers, ids.shape[1]
        small = torch.int16 if self._placement.count < 1 << 15 else torch.int32
        head = _FIGURES * 8 // small.itemsize
        own = torch.full(
            (head + room * width + -room * width % 4,), -1, dtype=small, device=ids.device
        )
        figures = own[:head].view(torch.int64)
        figures[0].fill_(len(ids))
        figures[3].fill_(needs)
        if len(ids):
            torch.aminmax(ids.long(), out=(figures[1], figures[2]))
            own[head : head + min(len(ids), room) * width] = ids[:room].flatten()
        every = own.new_empty(peers.size, len(own))
        wait_for(peers.everyone.collective(ALL_GATHER, [own], [every], True))
        chosen = self._placement.safe(every[:, head : head + room * width])
        return every[:, :head].view(torch.int64), chosen.reshape(-1, width)

    def _check(self, heads: list[int]) -> int:
        """Returns the most tokens of any rank."""
        for rank in range(self._peers.size):
            tokens, least, most = heads[_FIGURES * rank : _FIGURES * rank + 3]
            who = self._peers.name(rank)
            if tokens > (self._most_tokens or tokens):
                raise ValueError(too_many(who, tokens, self._most_tokens))
            if complaint := self._placement.complaint(who, least, most):
                raise ValueError(complaint)
        return max(heads[::_FIGURES])

    def _keys(self, chosen: Tensor, tables: _Tables) -> tuple[Tensor, Tensor, Tensor]:
        """The hop, chunk and peer of each row that leaves for a token, and last of one that comes.

        Also the ids as local numbers; and how many tokens this rank gets, and each of its experts.
        """
        labels = self._labels[chosen].sort(1).values
        domains = self._domains[labels]
        at_home, mine, own = domains == self._home, labels == self._label, tables.own
        fans_out = _firsts(labels) & at_home & ~mine & tables.carried[:, None]
        leaving = torch.where(fans_out, labels + (tables.home_out - self._first_label), tables.none)
        crossing = tables.border_out.gather(1, domains[own])
        leaving[own] = torch.where(_firsts(domains[own]) & ~at_home[own], crossing, leaving[own])
        wanted = mine.any(1)
        comes = torch.where(tables.carried, at_home.any(1), wanted)
        coming = torch.where(comes, tables.incoming, tables.none)
        local = self._placement.local[chosen]
        tally = torch.cat([wanted.sum()[None], counts_of(local, len(self._placement.own))[:-1]])
        return torch.cat([leaving, coming[:, None]], 1).int(), local, tally

    def _keys_fused(self, chosen: Tensor, tables: _Tables) -> tuple[Tensor, Tensor, Tensor]:
        placement, (tokens, width), chosen = self._placement, chosen.shape, chosen.contiguous()
        keys = chosen.new_empty(tokens, width + 1, dtype=torch.int32)
        found = keys, torch.empty_like(chosen), chosen.new_zeros(1 + len(placement.own))
        assert self._peers.fused
        self._peers.fused(
            "keys", tokens, chosen, tokens, width, placement.count, placement.local,
            len(placement.own), self._labels, self._domains, self._label, self._first_label,
            self._home, tables.own.start, len(tables.border_out), tables.carried, tables.home_out,
            tables.border_out, tables.border_out.shape[1], tables.incoming, tables.none, *found,
        )  # fmt: skip
        return found

    def _hops(
        self, bounds: list[int], chunk: int, chunks: int, shift: int
    ) -> tuple[Hop | None, Hop | None]:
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
    """What holds for any ids, with `room` tokens a rank. Most have an entry for each of those."""

    def __init__(self, peers: Peers, room: int, chunks: int) -> None:
        topology, size, device = peers.topology, peers.size, peers.device
        tokens = torch.arange(room, device="cpu")

        def key(hop: int) -> Tensor:
            return (hop * chunks + tokens * chunks // room) * size

        def carriers(source: int, domain: Domain) -> Tensor:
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
        abroad = [key(BORDER_OUT) + carriers(peers.rank, domain) for domain in topology.domains]
        self.border_out = torch.stack([*abroad, torch.full_like(tokens, self.none)], 1).to(device)
        self.home_out = key(HOME_OUT).repeat(size)[:, None].to(device)
        emulated_op = torch.stack([carriers(source, peers.domain) for source in range(size)])
        places = torch.searchsorted(tokens.new_tensor(peers.domain.ranks), emulated_op)
        from_abroad = key(BORDER_IN) + torch.arange(size, device="cpu")[:, None]
        incoming = torch.where(emulated_op == peers.rank, from_abroad, key(HOME_IN) + places)
        incoming[peers.rank] = self.none
        self.carried = (emulated_op == peers.rank).flatten().to(device)
        self.incoming = incoming.flatten().to(device)


def too_many(who: str, tokens: int, most: int | None) -> str:
    return f"{who} has {tokens} tokens, but {most} were declared; raise max_tokens, or send fewer"


def _firsts(values: Tensor) -> Tensor:
    """In each sorted row, the first of each value."""
    return values.diff(dim=1, prepend=values[:, :1] - 1).bool()
