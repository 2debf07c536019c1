"""Finds the links that have slowed, from the rates that their two ends have measured.

A sender's messages are also slow to leave if the receiver is slow to take them, and a receiver also
waits if the sender is late. Only a slow link does both. csrc/meter.h says how the sender measures.
"""

from __future__ import annotations

from typing import NamedTuple

from .jobs import Job

# How many times slower than its best the link must be, as the sender and the receiver see it.
_SENDER_FACTOR, _RECEIVER_FACTOR = 3, 2
# A receiver's wait may be spread over several slow links, but each must have a fair part of it.
_MOST_SHARING = 4


class SlowLink(NamedTuple):
    """One direction of a link that has slowed. Rates are in bytes a second."""

    sender: int
    receiver: int
    transport: str
    best: float
    latest: float


def slow_links(job: Job) -> list[SlowLink]:
    """The slowest direction of each pair of ranks whose link has slowed, the worst first."""
    found = []
    for states in job.groups.values():
        for sender, state in states.items():
            for (receiver, name), (transport, best, latest, _) in state.links.items():
                other = states[receiver].links.get((sender, name)) if receiver in states else None
                most_intake = min(best / _RECEIVER_FACTOR, latest * _MOST_SHARING)
                if other and 0 < latest < best / _SENDER_FACTOR and 0 < other.intake < most_intake:
                    found.append(SlowLink(sender, receiver, transport, best, latest))
    pairs: dict[frozenset[int], SlowLink] = {}
    for link in sorted(found, key=lambda link: link.latest / link.best):
        pairs.setdefault(frozenset(link[:2]), link)
    return list(pairs.values())
