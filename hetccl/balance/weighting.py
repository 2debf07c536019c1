"""Turns a step's micro-batches, whatever their sizes, into the gradient of the global mean."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

Passes = Iterator[tuple[Any, Callable[[Tensor], Tensor]]]


def weighted_passes(
    batches: Sequence[Any],
    counts: Sequence[float],
    total: float,
    replicas: int,
    model: nn.Module | None,
) -> Passes:
    """Each batch holds its count of the `total` terms that the step's loss is a mean of."""
    for number, (batch, count) in enumerate(zip(batches, counts, strict=True), 1):
        # DDP and FSDP2 divide the sum of the gradients by the number of replicas.
        weight = replicas * count / total if count else 0.0
        more_follow = number < len(batches)
        with _deferring_all_reduce(model) if more_follow and model is not None else nullcontext():
            yield batch, partial(_weigh, weight)


def _weigh(weight: float, loss: Tensor) -> Tensor:
    # A mean of no terms is NaN. Its backward pass must still run, for the collectives in it.
    return loss * weight if weight else loss.nan_to_num() * 0.0


@contextmanager
def _deferring_all_reduce(model: nn.Module) -> Iterator[None]:
    """FSDP2 still reduce-scatters in each pass: otherwise it would hold whole gradients."""
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                stack.enter_context(module.no_sync())
            elif isinstance(module, FSDPModule):
                module.set_requires_all_reduce(False, recurse=False)
                stack.callback(module.set_requires_all_reduce, True, recurse=False)
        yield
