"""Shows calls to torch's profiler, and refuses them under tracers that would miss them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor

from ..common.torch_internals import is_fx_tracing, is_jit_tracing, is_profiling, record_function


@contextmanager
def observed(name: str, tensors: Sequence[Tensor], ranks: int) -> Iterator[None]:
    """Wraps a call that is made while the profiler, a tracer or a dispatch mode is on."""
    refuse_tracing(name)
    with ExitStack() as events:
        if is_profiling():
            nbytes = sum(tensor.numel() * tensor.itemsize for tensor in tensors)
            details = {"bytes": nbytes, "ranks": ranks}
            events.enter_context(record_function(f"hetccl:{name}", list(tensors), details))
            # The profiler keeps an event's details only with record_shapes, but always its name.
            events.enter_context(record_function(f"{name} of {nbytes} bytes among {ranks} ranks"))
        yield


def refuse_tracing(name: str) -> None:
    """Tracers record only what passes torch's dispatcher, which a Python backend's calls do not."""
    if tracer := "torch.jit.trace" * is_jit_tracing() or "make_fx" * is_fx_tracing():
        raise ValueError(
            f"{tracer} cannot record hetccl's {name}, which would be missing from the graph; use "
            "torch.distributed._functional_collectives, or torch.compile"
        )
