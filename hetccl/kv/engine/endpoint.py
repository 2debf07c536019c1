"""The entry point of the transfer engine. Its methods run on the caller's thread."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import numpy as np

from ...common import exiting
from ...common.log import log, show_info
from ...common.settings import Settings
from ...common.torch_internals import never_traced
from ...device import registry
from ...device.contract import DeviceBackend
from ...errors import HetcclError
from ...link import selection
from ...link.budget import Bytes, budget
from ..storage import BlockStore
from .addressing import OwnDoor
from .assembly import Engine
from .copiers import DeviceCopier, HostCopier
from .geometry import Geometry, Layer, whole
from .overlap import require_no_overlap
from .owners import Owners
from .staging import StoredForm
from .transfers import (
    CANCELLED,
    Blocks,
    Fetch,
    Load,
    Offer,
    Result,
    Save,
    Task,
    Transfer,
    are_below,
    cells_of,
)

_LONGEST_NAME = 1000
# A fetch or its release may come this long before its offer, or after it.
_NAME_SECONDS = 600.0


@never_traced
class Endpoint:
    """Moves KV between one worker's paged cache, other workers' caches, and a store.

    `shard` and `stage` are the worker's rank and size in tensor and in pipeline parallelism, and
    `layers` are the model's from `first_layer` on. Peers must have the same `model` and `secret`.
    A transfer fails once it has made no progress for `timeout`.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        *,
        model: str,
        shard: tuple[int, int] = (0, 1),
        stage: tuple[int, int] = (0, 1),
        first_layer: int = 0,
        store: BlockStore | None = None,
        secret: str | None = None,
        timeout: timedelta = timedelta(seconds=30),
    ) -> None:
        shard, stage = _place("shard", shard), _place("stage", stage)
        first_layer = whole("first_layer", first_layer)
        self._geometry = geometry = Geometry.of(layers, model, shard, stage, first_layer)
        require_no_overlap(geometry)
        self._owners = Owners(geometry.blocks, geometry.block_tokens)
        self._form = StoredForm(store, geometry, shard) if store else None
        settings = Settings.from_environment(selection.transport_settings())
        if not (secret or settings.secret):
            raise ValueError("an endpoint needs a secret that its peers share; set HETCCL_SECRET")
        if not isinstance(timeout, timedelta) or timeout <= timedelta():
            raise ValueError(f"timeout={timeout!r} is not a positive datetime.timedelta")
        if settings.debug:
            show_info()
        self.device, seconds = layers[0].keys.device, timeout.total_seconds()
        vendor, backend = registry.open_backend(settings.device, 0, self.device)
        if any(
            plane.tensor is not None and backend.is_opaque(plane.tensor)
            for plane in geometry.planes
        ):
            raise ValueError(
                "the cache is in the vendor's own format, which its strides do not show"
            )
        budget.limit = Bytes(settings.device_memory, settings.host_memory)
        self._pid, self._tasks, self._offered = os.getpid(), dict[Transfer, Task](), set[str]()
        self._results: list[Result] = []
        with ExitStack() as held:
            addressing = OwnDoor(vendor, backend, settings, secret or "", held)
            self.address = addressing.address
            copier = HostCopier(settings.threads)
            if isinstance(backend, DeviceBackend):
                copier = DeviceCopier(backend, held)
            self._engine = Engine(
                addressing, geometry, copier, held, self._form,
                timeout=seconds, name_seconds=_NAME_SECONDS,
            )  # fmt: skip
            self._loop = self._engine.loop
            # Close before the interpreter exits, which would stop the threads in mid-work.
            exiting.at_the_end.append(self.close)
            held.callback(exiting.cancel, self.close)
            exiting.watch()
            self._resources = held.pop_all()

    def submit(self, transfers: Iterable[Transfer]) -> None:
        """Starts transfers, after the work that is now on the caller's stream.

        If any of them is not valid, this raises ValueError and starts none.
        """
        self._check()
        tasks = list(map(self._task_of, transfers))
        names = [task.transfer.name for task in tasks if isinstance(task.transfer, Offer)]
        if len(set(names) - self._offered) < len(names):
            raise ValueError(
                f"one of the names {names} is already offered; poll for its result first"
            )
        batch = {task.transfer: task for task in tasks}
        if len(batch) < len(tasks) or not self._tasks.keys().isdisjoint(batch):
            raise ValueError("a transfer was submitted again before its result had been polled")
        if tasks:
            event = self._loop.copier.callers_event()
            self._owners.add(tasks)
            self._tasks.update(batch)
            self._offered.update(names)
            self._engine.start(tasks, event)

    def poll(self, timeout: timedelta | None = None) -> list[Result]:
        """Returns the results that have come since the last call. Each transfer has exactly one.

        With a `timeout`, it waits up to that long for the first.
        """
        self._check()
        if not isinstance(timeout, timedelta | None):
            raise ValueError(f"timeout={timeout!r} is not a datetime.timedelta")
        with (loop := self._loop).changed:
            if timeout:
                seconds = timeout.total_seconds()
                loop.changed.wait_for(lambda: self._results or loop.stopped, seconds)
            results, self._results = self._results, []
        for transfer, *_ in results:
            self._owners.discard(self._tasks.pop(transfer))
            if isinstance(transfer, Offer):
                self._offered.remove(transfer.name)
        return results

    def cancel(self, *transfers: Transfer) -> None:
        """Ends transfers early. It does nothing for one whose result has come.

        The blocks of an offer or a save may be overwritten as soon as this returns. Those of a
        fetch or a load may still be written to until its result has been polled.
        """
        self._check()
        for task in filter(None, map(self._tasks.get, transfers)):
            self._engine.cancel(task)
            if not task.writes:
                self._owners.discard(task)

    def stats(self) -> dict[str, Any]:
        """Counts this endpoint's transfers, peers and bytes, and the tokens in its read queue."""
        return {"transfers": len(self._tasks), **self._engine.stats()}

    def close(self) -> None:
        """Abandons all transfers. When it returns, no copy touches the cache any more."""
        if os.getpid() == self._pid:
            self._resources.close()

    def __enter__(self) -> Endpoint:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _keep(self, result: Result) -> None:
        """Keeps a result for `poll`. This runs on the engine's thread."""
        loop, error = self._loop, result.error
        if error and not (error == CANCELLED or loop.stopped):
            log.warning("hetccl: %s: %r failed: %s", loop.who, result.transfer, error)
        with loop.changed:
            self._results.append(result)
            loop.changed.notify_all()

    def _task_of(self, transfer: Transfer) -> Task:
        if type(transfer) not in self._engine.starters:
            has_kind = isinstance(transfer, Load | Save)
            raise ValueError(f"{transfer!r} {'needs a store' if has_kind else 'is not a transfer'}")
        name, tokens = transfer.name, transfer.tokens
        if not isinstance(name, str) or len(name) > _LONGEST_NAME:
            raise ValueError(f"{transfer!r} needs a name of at most {_LONGEST_NAME} characters")
        if not (
            isinstance(tokens, range) and tokens.step == 1 and 0 <= tokens.start <= tokens.stop
        ):
            raise ValueError(f"{transfer!r} needs a range of tokens that goes up by 1")
        keys: tuple[Any, ...] = ()
        addresses: tuple[str, ...] = ()
        if isinstance(transfer, Load | Save) and self._form:
            size = self._form.wire.cell_tokens
            if isinstance(transfer, Save) and tokens:
                tokens = range(tokens.start // size * size, tokens.stop // size * size)
            keys = _listed(transfer, transfer.keys)
            if len(keys) < (needed := cells_of(tokens, size).stop):
                raise ValueError(f"{transfer!r} has {len(keys)} keys, and needs the first {needed}")
        if isinstance(transfer, Fetch | Load):
            addresses = _listed(
                transfer, transfer.sources if isinstance(transfer, Fetch) else transfer.via
            )
            if not all(isinstance(each, str) for each in addresses):
                raise ValueError(f"{transfer!r} has an address that is not text")
        if isinstance(transfer, Offer) and not isinstance(transfer.lease, timedelta):
            raise ValueError(f"{transfer!r} needs a datetime.timedelta for its lease")
        blocks = self._checked_blocks(transfer, tokens)
        return Task(transfer, blocks, tokens, self._keep, keys, addresses)

    def _checked_blocks(self, transfer: Transfer, tokens: range) -> Blocks:
        cells, count = cells_of(tokens, self._geometry.block_tokens), self._geometry.blocks
        if not cells:
            return np.zeros(1, np.int64)
        try:
            blocks = np.asarray(transfer.blocks[: cells.stop])
        except (TypeError, ValueError, LookupError, RuntimeError):
            blocks = np.zeros(0)
        if blocks.shape != (cells.stop,) or blocks.dtype.kind not in "iu":
            raise ValueError(
                f"{transfer!r} needs the numbers of its first {cells.stop} blocks, in a list or an "
                "array on the CPU"
            )
        blocks = blocks.astype(np.int64)
        if not are_below(blocks[cells.start :], count):
            raise ValueError(f"{transfer!r} names a block that is not among the cache's {count}")
        return blocks

    def _check(self) -> None:
        if os.getpid() != self._pid:
            raise ValueError("a forked child cannot use its parent's KV endpoint")
        if stopped := self._loop.stopped:
            raise (HetcclError if self._loop.crash else ValueError)(stopped) from self._loop.crash


def _place(name: str, given: Sequence[int]) -> tuple[int, int]:
    if not (isinstance(given, tuple | list) and len(given) == 2):
        raise ValueError(f"{name}={given!r} is not a pair of a rank and a size")
    return whole(name, given[0]), whole(name, given[1])


def _listed(transfer: Transfer, given: Sequence[Any]) -> tuple[Any, ...]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise ValueError(f"{transfer!r} has {given!r} in place of a list of keys or addresses")
    return tuple(given)
