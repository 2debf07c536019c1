"""Shows calls in torch.profiler: `hetccl:all_reduce`, and inside that event, its size."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler

_NOTHING = nullcontext()


def calling(name: str, tensors: Sequence[Tensor], ranks: int) -> AbstractContextManager[object]:
    return _calling(name, tensors, ranks) if profiler._is_profiler_enabled else _NOTHING


def waiting() -> AbstractContextManager[object]:
    return _RecordFunctionFast("hetccl:wait") if profiler._is_profiler_enabled else _NOTHING


@contextmanager
def _calling(name: str, tensors: Sequence[Tensor], ranks: int) -> Iterator[None]:
    nbytes = sum(tensor.numel() * tensor.itemsize for tensor in tensors)
    # The profiler keeps an event's arguments only with record_shapes, but always its name.
    with (
        _RecordFunctionFast(f"hetccl:{name}", list(tensors), {"bytes": nbytes, "ranks": ranks}),
        _RecordFunctionFast(f"{name} of {nbytes} bytes among {ranks} ranks"),
    ):
        yield
