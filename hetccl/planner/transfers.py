"""Estimates the time of sends and receives. docs/planning.md has the formulas."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from .. import _core
from .cost import Estimate, Stage
from .topology import RING_SLOTS

# A message of up to this many bytes is sent at once. A longer one is offered first, and waits
# until the receiver claims it.
EAGER_BYTES = _core.EAGER_BYTES


class Hop(NamedTuple):
    """One stage of a message's way, such as a copy over PCIe or the crossing of a network."""

    name: str
    # The bandwidth of each thing that the hop uses, such as a NIC in one direction. Transfers that
    # name the same thing share its bandwidth.
    limits: Mapping[Hashable, float]
    # The seconds by which the hop delays a piece, while it can already take the next piece.
    latency: float = 0.0
    # The seconds for which each piece occupies the hop, however short the piece is.
    overhead: float = 0.0


class Path(NamedTuple):
    """The way from one rank's tensor to another's."""

    transport: str
    hops: tuple[Hop, ...]
    slot_bytes: int
    # Whether a device's data passes through host memory.
    is_staged: bool

    @property
    def bandwidth(self) -> float:
        return min(min(hop.limits.values()) for hop in self.hops)

    @property
    def round_trip(self) -> float:
        return 2 * sum(hop.latency for hop in self.hops)


class Transfer(NamedTuple):
    """One message, whose receive has been posted."""

    path: Path
    nbytes: int


def together(transfers: Sequence[Transfer]) -> list[Estimate]:
    """Prices each of several transfers that start at the same time."""
    loads: dict[Hashable, int] = defaultdict(int)
    for path, nbytes in transfers:
        for hop in path.hops:
            for shared in hop.limits:
                loads[shared] += nbytes
    return [_priced(transfer, loads) for transfer in transfers]


def _priced(transfer: Transfer, loads: Mapping[Hashable, int]) -> Estimate:
    """Prices a transfer that gets a part of each bandwidth, in proportion to its bytes."""
    path, nbytes = transfer
    piece = _core.piece_bytes(path.slot_bytes, nbytes)
    pieces = max(1, -(-nbytes // piece))
    part = piece / nbytes if pieces > 1 else 1.0
    flows = [max(loads[each] / speed for each, speed in hop.limits.items()) for hop in path.hops]

    def occupied(share: float) -> list[float]:
        return [hop.overhead + share * flow for hop, flow in zip(path.hops, flows, strict=True)]

    def beat(share: float) -> float:
        # A slot is filled again only once its piece has been read, and the sender has heard so.
        return max(*occupied(share), (sum(occupied(share)) + path.round_trip) / RING_SLOTS)

    stages = tuple(
        Stage(hop.name, "border", hop.latency + seconds)
        for hop, seconds in zip(path.hops, occupied(part), strict=True)
    )
    seconds = sum(stage.seconds for stage in stages) + path.round_trip * (nbytes > EAGER_BYTES)
    full, left_over = divmod(nbytes, piece) if pieces > 1 else (1, 0)
    seconds += (full - 1) * beat(part)
    if left_over:
        seconds += max(occupied(left_over / nbytes))
    tails = (left_over / piece,) if left_over else ()
    return Estimate(seconds, stages, pieces, beat(part), tails)
