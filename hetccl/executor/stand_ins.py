"""Stand-ins: plain copies of the tensors that hetccl cannot use where they lie.

A tensor is plain if it is on the rank's device, with its values in order from its address. One that
is strided, in a vendor's tiled format, or on the CPU of a device rank needs a stand-in.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from ..device.contract import Backend, DeviceBackend
from ..planner.call import IN_PLACE, Call
from .emulated_ops import EmulatedOp

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16}


def is_plain(tensor: Tensor, backend: Backend, device: torch.device) -> bool:
    """Whether the tensor is on `device`, with its values lying in order from its address."""
    if tensor.device != device or tensor.layout != torch.strided or not tensor.is_contiguous():
        return False
    if not _has_memory(tensor) or tensor.is_conj() or tensor.is_neg():
        return False
    return device != backend.device or not backend.is_opaque(tensor)


def check_usable(tensor: Tensor, device: torch.device, written: bool) -> None:
    """Raises ValueError if not even a stand-in would let hetccl use the tensor."""
    if tensor.layout != torch.strided:
        raise ValueError(
            f"a tensor has layout {tensor.layout}; hetccl takes dense tensors, and sparse COO "
            "ones in all_reduce"
        )
    if tensor.is_meta:
        raise ValueError(
            "a tensor is on meta, and so has no values; give it memory with to_empty()"
        )
    if tensor.device != device and not tensor.is_cpu:
        raise ValueError(
            f"a tensor is on {tensor.device}, but this rank's device is {device}; move it, or set "
            f"HETCCL_DEVICE={tensor.device} before init_process_group"
        )
    if tensor.numel() and not _has_memory(tensor):
        raise ValueError(
            f"a {type(tensor).__name__} has no memory of its own; pass the plain tensor that it "
            "wraps, such as a DTensor's to_local()"
        )
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    if written and tensor.numel() and any(size > 1 and not stride for size, stride in sizes):
        raise ValueError(
            f"an output with strides {tensor.stride()} has elements that share memory; clone it"
        )


class StandIns:
    """One call's stand-ins, and the copies that return their results to the user's tensors.

    `plain[i]` is the tensor to use for `tensors[i]`. It is `tensors[i]` itself if that is plain and
    the op is not emulated. `read` and `written` are the indices that the call reads and writes.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        backend: Backend,
        device: torch.device,
        read: range,
        written: range,
        emulated_op: EmulatedOp | None = None,
    ) -> None:
        # A functional collective returns a wrapper around the tensor that it is still filling.
        tensors = [t.trigger_wait() if hasattr(t, "trigger_wait") else t for t in tensors]
        for index, tensor in enumerate(tensors):
            check_usable(tensor, device, index in written)
        self.originals, self.plain = tensors, list(tensors)
        self.has_cpu_tensors = any(tensor.device != device for tensor in tensors)
        self._emulated_op = emulated_op
        self._returns: list[tuple[Tensor, Tensor]] = []
        self._lock = threading.RLock()
        for index, tensor in enumerate(tensors):
            if emulated_op or not is_plain(tensor, backend, device):
                self.plain[index] = self._stand_in(tensor, backend, device, index in read)
                if index in written:
                    self._returns.append((tensor, self.plain[index]))
        self.writes_back = bool(self._returns)
        self.writes_to_host = any(tensor.device != device for tensor, _ in self._returns)

    def _stand_in(
        self, tensor: Tensor, backend: Backend, device: torch.device, read: bool
    ) -> Tensor:
        emulated_op = self._emulated_op
        # Inference mode allows writes to any tensor, including Parameters and inference tensors.
        with torch.inference_mode():
            plain = emulated_op.encode(tensor) if emulated_op and read else tensor
            if plain is tensor or not is_plain(plain, backend, device):
                dtype = emulated_op.dtype if emulated_op else tensor.dtype
                values, plain = plain, torch.empty(tensor.shape, dtype=dtype, device=device)
                if read:
                    _copy(plain, values)
        return plain

    def return_on_stream(self, backend: DeviceBackend) -> None:
        """Enqueues the copies back to the user's tensors on the current stream.

        A CPU tensor's result gets only as far as pinned memory, and `finish` copies it from there.
        """
        with self._lock, torch.inference_mode():
            left = []
            for tensor, plain in self._returns:
                if tensor.device == backend.device:
                    self._return(tensor, plain)
                else:
                    left.append(
                        (tensor, backend.host_tensor(plain).copy_(plain, non_blocking=True))
                    )
            self._returns = left

    def finish(self) -> None:
        """Copies back the results that have not been copied yet. A second call does nothing."""
        with self._lock:
            for tensor, plain in self._returns:
                with torch.inference_mode():
                    self._return(tensor, plain)
            self._returns = []

    def _return(self, tensor: Tensor, plain: Tensor) -> None:
        # Write through `data`, because autograd does not count a collective as an in-place change.
        _copy(tensor.data, self._emulated_op.decode(plain) if self._emulated_op else plain)


def stand_ins_for(
    call: Call,
    inputs: list[Tensor],
    outputs: list[Tensor],
    emulated_op: EmulatedOp | None,
    backend: Backend,
    rank: int,
) -> StandIns:
    """The stand-ins for a collective, given which of its tensors this rank reads and writes."""
    end = len(inputs) + len(outputs)
    only_gives = call.kind in ("broadcast", "reduce") and (
        (call.root == rank) == (call.kind == "broadcast")
    )
    read = range(end if call.kind in IN_PLACE else len(inputs))
    written = range(end if only_gives or call.kind == "barrier" else len(inputs), end)
    return StandIns(inputs + outputs, backend, backend.device, read, written, emulated_op)


def _has_memory(tensor: Tensor) -> bool:
    """False for a wrapper, or a tensor whose storage was freed. Its address is just its offset."""
    return tensor.data_ptr() not in (0, tensor.storage_offset() * tensor.itemsize)


def _copy(target: Tensor, source: Tensor) -> None:
    if target.dtype == source.dtype and not (target.is_neg() or source.is_neg()):
        # Copy small dtypes as integers, since not all of them have a kernel for strided copies.
        alike = _INTEGER_OF_SIZE.get(target.itemsize, target.dtype)
        if alike != target.dtype:
            target, source = target.view(alike), source.view(alike)
    target.copy_(source)
