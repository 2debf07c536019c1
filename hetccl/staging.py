"""Plain stand-ins for tensors that are strided, tiled, or on the CPU of a device rank."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from .contracts import Backend, DeviceBackend


def check_usable(tensor: Tensor, device: torch.device, written: bool) -> None:
    if tensor.layout != torch.strided:
        raise ValueError(f"a tensor has layout {tensor.layout}; hetccl takes dense tensors")
    if tensor.device != device and not tensor.is_cpu:
        raise ValueError(
            f"a tensor is on {tensor.device}, but this rank's device is {device}; move it, or set "
            f"HETCCL_DEVICE={tensor.device} before init_process_group"
        )
    if tensor.numel() and not tensor.data_ptr():
        raise ValueError(
            f"a {type(tensor).__name__} has no memory of its own; pass the plain tensor that it "
            "wraps, such as a DTensor's to_local()"
        )
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    if written and tensor.numel() and any(size > 1 and not stride for size, stride in sizes):
        raise ValueError(
            f"an output with strides {tensor.stride()} has elements that share memory; clone it"
        )


class Staging:
    """`plain[i]` is `tensors[i]` itself where that is contiguous and on `device`."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        backend: Backend,
        device: torch.device,
        read: range,
        written: range,
    ) -> None:
        # A functional collective's result is a wrapper around the tensor that it is filling.
        tensors = [t.trigger_wait() if hasattr(t, "trigger_wait") else t for t in tensors]
        for index, tensor in enumerate(tensors):
            check_usable(tensor, device, index in written)
        self.plain = list(tensors)
        self.has_foreign = any(tensor.device != device for tensor in tensors)
        self._returns: list[tuple[Tensor, Tensor]] = []
        self._lock = threading.Lock()
        # Inference mode may write to anything: Parameters, and tensors made in that mode.
        with torch.inference_mode():
            for index, tensor in enumerate(tensors):
                opaque = tensor.device == backend.device and backend.is_opaque(tensor)
                if tensor.device == device and tensor.is_contiguous() and not opaque:
                    continue
                self.plain[index] = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                if index in read:
                    self.plain[index].copy_(tensor)
                if index in written:
                    self._returns.append((tensor, self.plain[index]))

    def return_on_stream(self, backend: DeviceBackend) -> None:
        """Queues the copies back. CPU tensors get as far as pinned memory, and need `finish`."""
        with self._lock, torch.inference_mode():
            left = []
            for tensor, plain in self._returns:
                if tensor.device == backend.device:
                    tensor.copy_(plain)
                else:
                    left.append(
                        (tensor, backend.host_tensor(plain).copy_(plain, non_blocking=True))
                    )
            self._returns = left

    def finish(self) -> None:
        """Copies results back, once."""
        with self._lock, torch.inference_mode():
            for tensor, plain in self._returns:
                tensor.copy_(plain)
            self._returns = []
