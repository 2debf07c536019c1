"""Device tensors whose operations are queued on the current stream, as CUDA's are.

Device 3 is called "cpu:3", and the host is "cpu". torch drops that index from a tensor, so a tensor
counts as being on the device if allocator.py owns its memory. The host waits for the stream only
where it does with CUDA: for a blocking copy, and for a value or a shape that depends on the data.
"""

import functools
import threading
from contextlib import suppress

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from . import streams
from .allocator import allocate, borrowed, is_on_device
from .nested import each_tensor, tensors_in

aten = torch.ops.aten
_HOST = torch.device("cpu")
_DEPENDS_ON_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _is_card(device):
    if device.type != "cpu" or device.index is None:
        return False
    assert device.index == streams.own_card(), f"{device} is not this rank's card"
    return True


@functools.cache
def _is_metadata(op):
    return op.is_view or torch.Tag.inplace_view in op.tags or op is aten._unsafe_view.default


def _queue(function, *arguments, **named):
    arguments, named = each_tensor(borrowed, (arguments, named))
    streams.launch(streams.thread.stream, lambda: function(*arguments, **named))


def _copy(target, source, non_blocking=False):
    _queue(Tensor.copy_, target, source)
    if not (non_blocking or (is_on_device(target) and is_on_device(source))):
        streams.thread.stream.synchronize()
    return target


def _host_tensor(like):
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)


def _outlines(op, arguments, named):
    """Results with the right dtypes, shapes and strides, or None if those depend on the data."""
    if op is aten.index.Tensor:
        depends = any(index.dtype == torch.bool for index in tensors_in(arguments[1]))
    else:
        depends = not _DEPENDS_ON_DATA.isdisjoint(op.tags)
    if not depends:
        # Meta tensors would give the same, but their first use imports dynamo, which takes seconds.
        arguments, named = each_tensor(lambda like: _host_tensor(like).zero_(), (arguments, named))
        # Zeros are not valid everywhere, as divisors for one.
        with suppress(RuntimeError, IndexError):
            return op(*arguments, **named)
    return None


def _fill(outputs, op, arguments, named):
    for output, result in zip(outputs, tensors_in(op(*arguments, **named)), strict=True):
        output.copy_(result)


def _written(op, arguments, named):
    """The return value of an in-place or `out=` operation: the tensors that it writes."""
    schema = op._schema
    given = dict(zip((each.name for each in schema.arguments), arguments, strict=False), **named)
    written = [given[a.name] for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    return None if not schema.returns else written[0] if len(written) == 1 else tuple(written)


def _with_new_results(op, arguments, named, to_card):
    place, outlines = allocate if to_card else _host_tensor, _outlines(op, arguments, named)
    if outlines is None:
        streams.thread.stream.synchronize()
        return each_tensor(lambda result: _copy(place(result), result), op(*arguments, **named))
    results = each_tensor(place, outlines)
    if op is aten._to_copy.default:
        _copy(results, arguments[0], named.get("non_blocking", False))
    elif "empty" not in op.__name__:
        _queue(_fill, tensors_in(results), op, arguments, named)
    return results


class _Queuing(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        # Nothing is compiled here, and to import dynamo takes seconds.
        return False

    def __torch_dispatch__(self, op, types, arguments=(), named=None):
        named = named or {}
        from_card = any(map(is_on_device, tensors_in((arguments, named))))
        to_card = _is_card(named["device"]) if named.get("device") else from_card
        if op.has_kernel_for_dispatch_key(_COMPOSITE):
            # In inference mode these arrive whole, and may or may not return a view.
            with _queuing():
                return op._op_dk(_COMPOSITE, *arguments, **named)
        if not (from_card or to_card) or _is_metadata(op):
            return op(*arguments, **named)
        if op is aten.copy_.default:
            return _copy(*arguments, **named)
        if op._schema.is_mutable:
            _queue(op, *arguments, **named)
            return _written(op, arguments, named)
        return _with_new_results(op, arguments, named, to_card)


class _queuing:
    """Enters the dispatch mode on one thread. The mode's own `with` sets flags for all threads."""

    def __enter__(self):
        torch._C._push_on_torch_dispatch_stack(_Queuing())

    def __exit__(self, *error):
        torch._C._pop_torch_dispatch_stack(None)


def _to(tensor, *arguments, copy=False, **named):
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*arguments, **named)
    device, dtype = device or tensor.device, dtype or tensor.dtype
    if (device, dtype, copy, memory_format) == (tensor.device, tensor.dtype, False, None):
        return tensor
    options = {"non_blocking": non_blocking, "memory_format": memory_format}
    return aten._to_copy.default(tensor, device=device, dtype=dtype, **options)


def _from_the_host(method):
    return lambda tensor, *arguments, **named: method(tensor.cpu(), *arguments, **named)


def _made_on_the_host(make):
    return lambda *arguments, device=None, **named: make(*arguments, **named).to(device or _HOST)


def _start_queuing(thread, start=threading.Thread.start):
    """Replaces `Thread.start`, since each thread must enter the dispatch mode for itself."""

    def run(run=thread.run):
        with _queuing():
            run()

    if not thread.name.startswith("double-"):
        thread.run = run
    start(thread)


def install():
    card, own = torch.device("cpu", streams.own_card()), torch._C.TensorBase

    def on_card(value, otherwise):
        return lambda tensor: value if is_on_device(tensor) else otherwise(tensor)

    Tensor.device = property(on_card(card, own.device.__get__))
    Tensor.is_cpu = property(on_card(False, own.is_cpu.__get__))
    Tensor.get_device = on_card(card.index, own.get_device)
    Tensor.to, Tensor.cpu = _to, functools.partialmethod(_to, _HOST)
    # These read memory without an operation.
    for name in ("tolist", "numpy", "__repr__"):
        setattr(Tensor, name, _from_the_host(getattr(Tensor, name)))
    torch.tensor = _made_on_the_host(torch.tensor)
    threading.Thread.start = _start_queuing
    _queuing().__enter__()
