"""`monitored_barrier`: the first rank hears from each of the others, and names those it did not.

The errors begin with Gloo's words, which programs look for.
"""

from __future__ import annotations

import math
import time

import torch

from .communicator import Communicator
from .errors import CallTimeoutError, HetcclError
from .pending import Pending

RESERVED_TAG = -(1 << 63)


def monitored_barrier(group: Communicator, seconds: float, names_all: bool) -> None:
    health = group.health

    def post(sends: bool, peer: int) -> Pending:
        return group.transfer(torch.empty(0, device="cpu"), sends, peer, RESERVED_TAG)

    if group.rank:
        try:
            for pending in (post(True, 0), post(False, 0)):
                pending.wait(math.inf)
        except HetcclError as error:
            raise type(error)(
                f"Rank {group.rank} successfully reached monitoredBarrier, but received errors "
                f"while waiting for send/recv from rank 0: {error}"
            ) from None
        return
    deadline = time.monotonic() + seconds
    absent = []
    for peer, pending in {peer: post(False, peer) for peer in range(1, group.size)}.items():
        try:
            pending.wait(max(0.0, deadline - time.monotonic()))
        except HetcclError:
            absent.append(peer)
    if absent:
        named = absent if names_all else absent[:1]
        cause = (
            f"Rank{'s' * names_all} {', '.join(map(str, named))} failed to pass monitoredBarrier, "
            f"so Rank 0 timed out in monitoredBarrier after {seconds:g} s; see the output of "
            + ", ".join(str(group.cards[peer]) for peer in named)
        )
        ranks = [group.cards[peer].rank for peer in absent]
        health.fail(CallTimeoutError, cause, ranks)
        raise health.local_error(CallTimeoutError, cause, ranks)
    for pending in [post(True, peer) for peer in range(1, group.size)]:
        pending.wait(math.inf)
