"""Every private name of torch's that hetccl uses, so that a new torch is checked in one place.

Private methods that hetccl overrides, such as `ProcessGroup._allgather_base`, are not here.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._C._dynamo import eval_frame
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler
from torch.distributed import distributed_c10d
from torch.distributed.rendezvous import _rendezvous_handlers
from torch.utils import _python_dispatch

from .log import warn_once

NEWEST_TESTED = 2, 14

_Target = TypeVar("_Target")


@cache
def warn_if_untested() -> None:
    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    if version > NEWEST_TESTED:
        warn_once(
            f"torch {torch.__version__} is newer than {'.'.join(map(str, NEWEST_TESTED))}, the "
            "newest that this release was tested with; if a call fails, upgrade hetccl"
        )


# Process groups.

AllreduceOptions, AllreduceCoalescedOptions = c10d.AllreduceOptions, c10d.AllreduceCoalescedOptions
AllgatherOptions, ReduceScatterOptions = c10d.AllgatherOptions, c10d.ReduceScatterOptions
AllToAllOptions, BarrierOptions = c10d.AllToAllOptions, c10d.BarrierOptions
BroadcastOptions, ReduceOptions = c10d.BroadcastOptions, c10d.ReduceOptions
GatherOptions, ScatterOptions = c10d.GatherOptions, c10d.ScatterOptions

rendezvous_handlers = _rendezvous_handlers
default_store = distributed_c10d._get_default_store
store_of_group = distributed_c10d._get_process_group_store
device_for_objects = distributed_c10d._get_object_coll_device
group_named: Callable[[Any], dist.ProcessGroup] = c10d._resolve_process_group
# `wait_tensor` waits for the Works that are registered for a tensor.
register_work = c10d._register_work
registers_every_work = c10d._allow_inflight_collective_as_graph_input


def is_on_record(group: dist.ProcessGroup) -> bool:
    """Whether torch has finished making the group, and has not destroyed it."""
    return group in distributed_c10d._world.pg_map


def record_world_size(world: dist.ProcessGroup, size: int) -> None:
    """Updates torch's table of the world's ranks, which `reconfigure` leaves as it was."""
    distributed_c10d._world.pg_group_ranks[world] = {rank: rank for rank in range(size)}


def name_next_group(number: int) -> None:
    """Sets the counter from which torch takes the names of new groups."""
    distributed_c10d._world.group_count = number


def clear_dtensor_caches(device: torch.device) -> None:
    """Makes DTensor forget its meshes, on this thread and on autograd's thread for the device."""
    if "torch.distributed.tensor" not in sys.modules:
        return
    from torch.distributed.tensor import DTensor, _redistribute

    modules: list[Any] = [torch._C, _redistribute]

    def clear(_: object = None) -> None:
        DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
        _redistribute._gen_transform_infos.cache_clear()
        # Older versions of torch lack these caches.
        names = "_clear_DTensor_sharding_propagator_cache", "clear_redistribute_planner_cache"
        for module, name in zip(modules, names, strict=True):
            getattr(module, name, lambda: None)()

    clear()
    if device.type != "cpu":
        with torch.inference_mode(False), torch.enable_grad():
            probe = torch.zeros((), device=device, requires_grad=True)
            probe.register_hook(clear)
            probe.backward()


def wait_tensor(tensor: torch.Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor(tensor)


def waited(value: Any) -> Any:
    """Waits for a functional collective's result, and unwraps it. Other values pass through."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    pending: Any = value
    return pending.trigger_wait() if isinstance(value, AsyncCollectiveTensor) else value


def has_functional_op(name: str) -> bool:
    return hasattr(torch.ops._c10d_functional, name)


dispatch_key_for_device = torch._C._dispatch_key_for_device


def raise_on_read(future: torch.futures.Future[Any], unwrap: Callable[[Any], Any]) -> None:
    """Has `wait()` and `value()` call `unwrap` on the future's value, so that it can raise."""
    future._set_unwrap_func(unwrap)


# Vendors' backends.


def timeout_of(library: Any) -> Any:
    """The timeout in a c10d backend's options, or None for a plug-in's that has none."""
    return getattr(getattr(library, "options", None), "_timeout", None)


def set_timeout_of(library: Any, timeout: Any) -> None:
    library._set_default_timeout(timeout)


def all_gather_single(library: Any, *arguments: Any) -> Any:
    return library._allgather_base(*arguments)


def reduce_scatter_single(library: Any, *arguments: Any) -> Any:
    return library._reduce_scatter_base(*arguments)


# Autograd, tracers and the profiler.

record_function = _RecordFunctionFast
is_jit_tracing = torch._C._is_tracing
TorchDispatchMode = _python_dispatch.TorchDispatchMode


def is_observed() -> bool:
    """Whether the profiler, a tracer or any dispatch mode is on."""
    return (
        profiler._is_profiler_enabled
        or _python_dispatch._is_in_torch_dispatch_mode
        or is_jit_tracing()
    )


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def is_fx_tracing() -> bool:
    proxy = torch._C._TorchDispatchModeKey.PROXY
    return bool(
        torch._C._get_dispatch_mode(proxy) or torch._ops._get_dispatch_mode_pre_dispatch(proxy)
    )


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def call_after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def never_traced(target: _Target) -> _Target:
    """Keeps torch.compile out of a function or a class, and out of all that it calls.

    Dynamo would otherwise trace hetccl's own frames after a graph break. Unlike
    `torch.compiler.disable`, this adds no time to a call.
    """
    frames: Any = eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for member in vars(target).values() if isinstance(target, type) else [target]:
        if code := getattr(getattr(member, "fget", member), "__code__", None):
            frames.set_code_exec_strategy(code, skip)
    return target


# Pipeline stages.


def pipeline_stage_base() -> type:
    """The base of a stage that runs under torch's schedules, but makes its own messages.

    A subclass defines torch's public `get_*_ops` and `set_local_*_input` methods, and these three:

    - `prepare(args, kwargs)` runs before a schedule's first step, and calls `expect_inputs`. Its
      result is the `args` of this rank's next stage.
    - `activations_of(microbatch)` returns the inputs that have arrived for a forward pass.
    - `gradients_of(microbatch)` returns the gradients that have arrived for a backward pass.
    """
    # Importing torch's pipelining takes seconds, which only its users should pay.
    from torch.distributed.pipelining.stage import _PipelineStageBase

    base: Any = _PipelineStageBase

    class Stage(base):  # type: ignore[misc]
        """A stage on pipeline rank `rank` of `size`, whatever the size of its group."""

        def __init__(
            self,
            module: Any,
            index: int,
            stages: int,
            device: Any,
            group: Any,
            rank: int,
            size: int,
        ) -> None:
            # torch takes each rank of the group for a pipeline rank, and wants a stage for each.
            super().__init__(module, index, max(stages, dist.get_world_size(group)), device, group)
            self.num_stages, self.group_rank, self.group_size = stages, rank, size
            self.stage_index_to_group_rank = {stage: stage % size for stage in range(stages)}
            # Schedules check these receives, and this flag has torch check tensors against them.
            self.args_recv_info, self._runtime_validate = {0: ()}, False

        def expect_inputs(self, count: int) -> None:
            # From 2.12, torch keeps as many gradients as this has items.
            if hasattr(self, "_stage_meta"):
                self._stage_meta.inputs = (None,) * count

        def _prepare_forward_infra(self, chunks: int, args: Any, kwargs: Any, **_: Any) -> Any:
            self.chunks = chunks
            return self.prepare(args or (), kwargs or {})

        def _retrieve_recv_activations(self, microbatch: int) -> Any:
            return self.activations_of(microbatch)

        def _retrieve_recv_grads(self, microbatch: int) -> Any:
            return self.gradients_of(microbatch)

        def _unneeded(self, *arguments: Any, **options: Any) -> list[Any]:
            return []

        _prepare_backward_infra = _create_grad_recv_info = _get_init_p2p_neighbors_ops = _unneeded
        _validate_fwd_input = _validate_fwd_outputs = _unneeded

    return Stage


# CUDA and ROCm.


class GpuQueries:
    """The C functions behind three queries of torch.cuda, whose public forms take microseconds."""

    def __init__(self) -> None:
        self.current_stream_handle: Callable[[int], int] = torch._C._cuda_getCurrentRawStream
        self.current_device: Callable[[], int] = torch._C._cuda_getDevice
        self.is_capturing: Callable[[], bool] = torch._C._cuda_isCurrentStreamCapturing


def storage_at(address: int, device: torch.device, nbytes: int) -> Any:
    return torch._C._construct_storage_from_data_pointer(address, device, nbytes)


def custom_allocator(allocate: int, free: int) -> Any:
    """An allocator for `torch.cuda.MemPool`, from the addresses of its two C functions."""
    return torch._C._cuda_customAllocator(allocate, free)


def loaded_library_path() -> str:
    """A shared library that depends on all of torch's, and so on NCCL and HIP."""
    return str(torch._C.__file__)


def nccl_communicator(backend: Any) -> int:
    """The `ncclComm_t` of a ProcessGroupNCCL. Raises once that has been aborted."""
    return int(backend._comm_ptr())
