"""Weights the losses of unequal micro-batches, so that they give the global mean's gradient."""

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
    """Yields each batch of a step with the function that weights its loss.

    The step's loss is a mean of `total` terms over all replicas, and `counts` says how many of the
    terms each batch holds.
    """
    for number, (batch, count) in enumerate(zip(batches, counts, strict=True), 1):
        # DDP and FSDP2 divide the sum of the gradients by the number of replicas.
        weight = replicas * count / total if count else 0.0
        more_follow = number < len(batches)
        with _deferring_all_reduce(model) if more_follow and model is not None else nullcontext():
            yield batch, partial(_weigh, weight)


def _weigh(weight: float, loss: Tensor) -> Tensor:
    # The mean of an empty batch is NaN. Its backward pass must still run, to join the collectives.
    return loss * weight if weight else loss.nan_to_num() * 0.0


@contextmanager
def _deferring_all_reduce(model: nn.Module) -> Iterator[None]:
    """Turns off the gradient all-reduce of DDP and HSDP inside the block.

    FSDP2 still reduce-scatters in each pass, since it would otherwise hold unsharded gradients.
    """
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                stack.enter_context(module.no_sync())
            elif isinstance(module, FSDPModule):
                module.set_requires_all_reduce(False, recurse=False)
                stack.callback(module.set_requires_all_reduce, True, recurse=False)
        yield
