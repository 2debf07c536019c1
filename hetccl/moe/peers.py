"""The communicators of the ranks that share a layer's experts, and the all-to-all of rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor

from ..c10d.observers import refuse_tracing
from ..c10d.own_group import OwnGroups
from ..comm.communicator import Communicator
from ..comm.requests import Extras, Request
from ..common.torch_internals import is_observed
from ..device.contract import DeviceBackend
from ..errors import HetcclError, MismatchError
from ..executor.pending import Pending
from . import fp8
from .kernels import FusedRows, rows_for

# The most memory that the slots of each of the two communicators may take.
_SLOT_BYTES = 256 << 20
# A row's length, its dtype, and the exchange's purpose. The label is part of the call's signature,
# which ranks compare to detect mismatched calls.
Label = tuple[int, str, str]


class Peers:
    """This rank's communicators, and the row operations for its device.

    Rows cross borders in the communicator `everyone`, and spread inside this rank's domain in
    `home`. Using two communicators lets the two hops overlap.
    """

    def __init__(self, parent: dist.ProcessGroup | None, timeout: timedelta | None) -> None:
        self._groups = OwnGroups(parent, timeout)
        self.everyone = everyone = self._groups.make(range(len(self._groups.ranks)), _SLOT_BYTES)
        self.rank, self.size, self.device = everyone.rank, everyone.size, everyone.device
        self.topology = topology = everyone.topology
        self.domain = topology.domains[topology.domain_of[self.rank]]
        self.home = everyone
        if 1 < len(self.domain.ranks) < self.size:
            self.home = self._groups.make(self.domain.ranks, _SLOT_BYTES)
        self.backend = everyone.backend
        self.rows = rows_for(self.backend)
        # Made now, since a capture could not copy them to the device.
        fp8.tables(self.rows.fp8_dtype, self.device)
        self.fused = self.rows.index if isinstance(self.rows, FusedRows) else None
        self.close = self._groups.close
        # How many dispatches and combines have been made. The count is the same on every rank.
        self.exchanges = 0
        # The low-latency calls in flight, each with its buffers: eager calls, and a capture's.
        self.in_flight: tuple[dict[object, object], dict[object, object]] = {}, {}

    @contextmanager
    def active(self) -> Iterator[None]:
        """Makes the rank's device current, and fails both communicators if either fails."""
        backend = self.backend
        if is_observed():
            refuse_tracing("dispatch or combine")
        try:
            if isinstance(backend, DeviceBackend) and not backend.is_active():
                with backend.active():
                    yield
            else:
                yield
        except HetcclError as error:
            # Peers may be waiting for this rank in the communicator that has not failed.
            if failure := self.everyone.health.failure or self.home.health.failure:
                for group in (self.everyone, self.home):
                    group.health.accept(failure, is_news=True)
            if isinstance(error, MismatchError):
                cure = (
                    "all ranks must dispatch, combine and go backward in one order, by one handle"
                )
                error.args = (f"{error}; {cure}",)
            raise

    def check(self) -> None:
        with self.active():
            self.everyone.health.check()
            self.home.health.check()

    def name(self, rank: int | None = None) -> str:
        """Describes `rank`, by default this rank, for an error message."""
        return str(self.everyone.peer_infos[self.rank if rank is None else rank])


def request_for(label: Label, counted: bool) -> Request:
    return "all_to_all", None, None, Extras(label, counted, routed=True)


def all_to_all_rows(
    group: Communicator,
    label: Label,
    outgoing: Tensor,
    incoming: Tensor,
    sends: Sequence[int],
    receives: Sequence[int],
    overlaps: bool,
    counted: bool = False,
) -> tuple[Pending, ...]:
    """Starts an all-to-all of uint8 rows, whose splits `sends` and `receives` are in rows.

    The call stays on the current stream, unless it `overlaps` other work. With `counted`, each
    block starts with the header that fixed_buffers.py describes.
    """
    row = outgoing.shape[1]
    counts = tuple(rows * row for rows in (*sends, *receives))
    request = request_for(label, counted)
    return group.collective(request, [outgoing], [incoming], not overlaps, None, counts)
