"""Measures the time and the memory that a model's parts take on each rank of a pipeline."""

from __future__ import annotations

import socket
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..c10d.gathering import gather_checked, gather_json
from ..common.free_memory import free_on_host
from ..common.torch_internals import waited
from ..planner.layer_split import PartCost, RankCost
from .allocations import Allocations, plain_tensors
from .arguments import integer
from .restoring import restoring

MakeOptimizer = Callable[[list[Tensor]], Optimizer]

_WARM_UP_PASSES = 2
# The rest of the free memory is left for fragmentation, libraries' workspaces and hetccl's links.
_USABLE = 0.9


def measure_layers(
    layer: tuple[Any, ...],
    *,
    embedding: tuple[Any, ...] | None = None,
    head: tuple[Any, ...] | None = None,
    loss_fn: Callable[[Any], Tensor] | None = None,
    optimizer: MakeOptimizer | None = torch.optim.AdamW,
    meshes: Sequence[DeviceMesh] | None = None,
    fsdp_ranks: int = 1,
    free_bytes: float | None = None,
    repeats: int = 9,
    group: dist.ProcessGroup | None = None,
) -> list[list[RankCost]]:
    """Returns the costs on the ranks of each pipeline rank, for `split_layers`.

    Every rank of `group` must call it, and all get the same result. Each part of the model is a
    tuple of a module and its arguments for this rank's share of one micro-batch. Apply tensor
    parallelism to the modules first, but not DDP or FSDP2. Their weights are not changed, and
    their gradients, their buffers and torch's random generators are restored.

    Args:
        layer: One of the layers, as in `(block, hidden)`.
        embedding: What comes before the layers. Only the first pipeline rank runs it.
        head: What comes after the layers. Only the last pipeline rank runs it.
        loss_fn: Makes the loss from the head's result, so that the loss's cost counts too.
        optimizer: Makes the optimiser from a list of parameters, so that its memory is counted.
            None measures inference, which has no backward pass, gradients or state.
        meshes: The mesh of each pipeline rank (default: each rank is a pipeline rank).
        fsdp_ranks: The number of ranks over which FSDP2 will shard this rank's stages.
        free_bytes: The memory that this rank has for its stages. The default is 90% of what is
            free on its device now, divided among the ranks that share the device.
        repeats: The number of timed passes through each part. Their median time is used.
        group: The ranks that take part (default: the world).
    """
    parts = {"layer": layer, "embedding": embedding, "head": head}
    members: list[list[int]] = []

    def check() -> None:
        for name, part in parts.items():
            if part is not None or name == "layer":
                _check_part(name, part)
        integer("repeats", repeats)
        integer("fsdp_ranks", fsdp_ranks)
        if free_bytes is not None:
            RankCost(PartCost(), free_bytes=free_bytes)
        members.extend(_members(meshes, group))

    def measure_parts() -> dict[str, Any]:
        rank, costs = dist.get_rank(), {}
        for name, ranks in [("layer", [rank]), ("embedding", members[0]), ("head", members[-1])]:
            if (part := parts[name]) and rank in ranks:
                trial = _Trial(part, loss_fn if name == "head" else None, optimizer)
                costs[name] = asdict(trial.cost(repeats, fsdp_ranks))
        return costs

    gather_checked(check, group, lambda: {"the meshes": str(members), "repeats": repeats})
    # Free memory comes first, because a CPU's allocator may keep what the trial passes have freed.
    free = _free_bytes(_device_of(layer), free_bytes, group)
    # A stage keeps a message that it has received, and one that it has sent, until the step ends.
    buffers = 2 * _nbytes(_activations(layer[1:])) if optimizer else 0
    everyone = gather_checked(lambda: (measure_parts(), free, buffers), group)
    costs = {
        rank: RankCost(
            **{name: PartCost(**cost) for name, cost in measured.items()},
            free_bytes=free,
            buffer_bytes=buffers,
        )
        for rank, (measured, free, buffers) in everyone.items()
    }
    return [[costs[rank] for rank in ranks] for ranks in members]


class _Trial:
    """Runs one part of a model as a pipeline stage would, with gradients that accumulate."""

    def __init__(
        self,
        part: tuple[Any, ...],
        loss_fn: Callable[[Any], Tensor] | None,
        optimizer: MakeOptimizer | None,
    ) -> None:
        self._module, *self._arguments = part
        self._device, self._loss_fn, self._optimizer = _device_of(part), loss_fn, optimizer
        # Gradients for the part's results, which a pipeline would receive from the next stage.
        self._gradients: list[Tensor] = []

    def cost(self, repeats: int, fsdp_ranks: int) -> PartCost:
        trains = self._optimizer is not None
        with restoring(self._module, self._device), torch.set_grad_enabled(trains):
            self._module.zero_grad()
            seconds = [self._timed_pass() for _ in range(_WARM_UP_PASSES + repeats)]
            arguments = self._new_arguments()
            with Allocations(self._device) as allocations:
                results = self._forward(arguments)
                saved = allocations.live_bytes if trains else 0
                self._backward(results)
        median = statistics.median(seconds[_WARM_UP_PASSES:])
        working = allocations.peak_bytes - saved
        del results
        state, update = self._state_and_update_bytes(fsdp_ranks)
        return PartCost(median, state, saved, working, update)

    def _timed_pass(self) -> float:
        synchronize = torch.get_device_module(self._device).synchronize
        arguments = self._new_arguments()
        synchronize(self._device)
        start = perf_counter()
        self._backward(self._forward(arguments))
        synchronize(self._device)
        return perf_counter() - start

    def _new_arguments(self) -> list[Any]:
        """Copies of the arguments. The module may change them in place, as they are no leaves."""
        arguments, activations = list(self._arguments), _activations(self._arguments)
        for index, each in enumerate(arguments):
            if isinstance(each, Tensor):
                has_gradient = index in activations and each.is_floating_point()
                arguments[index] = each.detach().requires_grad_(has_gradient).clone()
        return arguments

    def _forward(self, arguments: list[Any]) -> list[Any]:
        """Returns the loss if there is one, and then the module's results, which a stage keeps."""
        result = self._module(*arguments)
        results = list(result) if isinstance(result, tuple | list) else [result]
        # Tensor parallelism's last all-reduce may still be running, and is part of the time.
        for each in results:
            waited(each)
        if not any(isinstance(each, Tensor) for each in results):
            raise ValueError(
                f"{type(self._module).__name__} returned a {type(result).__name__}; give a module "
                "that returns a tensor, or a tuple of tensors"
            )
        return [self._loss_fn(result), *results] if self._loss_fn else results

    def _backward(self, results: Sequence[Any]) -> None:
        roots = results[:1] if self._loss_fn else results
        roots = [each for each in roots if isinstance(each, Tensor) and each.requires_grad]
        if roots and self._optimizer:
            self._gradients = self._gradients or [torch.ones_like(each) for each in roots]
            torch.autograd.backward(roots, self._gradients)

    def _state_and_update_bytes(self, fsdp_ranks: int) -> tuple[int, int]:
        parameters = list(self._module.parameters())
        trained = [each for each in parameters if each.requires_grad and self._optimizer]
        whole = _nbytes(parameters) + _nbytes(trained)
        state, update = self._optimizer_bytes(trained) if trained else (0, 0)
        if fsdp_ranks > 1:
            # torch's schedules keep whole weights and gradients beside the shards, all step long.
            state, update = -(-(whole + state) // fsdp_ranks), -(-update // fsdp_ranks)
        return whole + state + _nbytes(list(self._module.buffers())), update

    def _optimizer_bytes(self, parameters: Sequence[Tensor]) -> tuple[int, int]:
        """Steps an optimiser on stand-ins. Returns the bytes of its state and its temporaries."""
        assert self._optimizer
        stand_ins: list[Tensor] = []
        for each in plain_tensors(parameters):
            stand_ins.append(nn.Parameter(torch.zeros_like(each)))
            stand_ins[-1].grad = torch.zeros_like(each)
        optimizer = self._optimizer(stand_ins)
        with Allocations(self._device) as allocations:
            optimizer.step()
        return _nbytes(optimizer.state), allocations.peak_bytes - allocations.live_bytes


def _activations(arguments: Sequence[Any]) -> dict[int, Tensor]:
    """By position, the arguments that come from the stage before, and not masks or the like."""
    tensors = [(index, each) for index, each in enumerate(arguments) if isinstance(each, Tensor)]
    return dict(tensors[:1]) | {index: each for index, each in tensors if each.requires_grad}


def _check_part(name: str, part: Any) -> None:
    if not isinstance(part, tuple) or not part or not isinstance(part[0], nn.Module):
        raise ValueError(f"{name} is a {type(part).__name__}; give a tuple (module, *arguments)")
    if not any(isinstance(each, Tensor) for each in part[1:]):
        raise ValueError(f"{name} has no tensor among its arguments; give (module, *arguments)")
    if any(isinstance(each, FSDPModule | DistributedDataParallel) for each in part[0].modules()):
        raise ValueError(
            f"{name} is under DDP or FSDP2, which would communicate in every pass as a pipeline "
            "does not; measure it first, and give fsdp_ranks for FSDP2"
        )


def _members(meshes: Sequence[DeviceMesh] | None, group: Any) -> list[list[int]]:
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    if meshes is None:
        return [[rank] for rank in ranks]
    if not isinstance(meshes, Sequence) or not all(isinstance(m, DeviceMesh) for m in meshes):
        raise ValueError(f"meshes is {meshes!r}; give a list, with one for each pipeline rank")
    members = [mesh.mesh.flatten().tolist() for mesh in meshes]
    if sorted(rank for own in members for rank in own) != sorted(ranks):
        raise ValueError(f"the meshes have the ranks {members}; put each of {ranks} in one mesh")
    return members


def _free_bytes(device: torch.device, given: float | None, group: Any) -> float:
    """This rank's share of its device's free memory, unless it is `given`."""
    module, identity = torch.get_device_module(device), str(device)
    if hasattr(module, "get_device_properties"):
        # One GPU may have different indices in different processes.
        identity = str(getattr(module.get_device_properties(device), "uuid", identity))
    if hasattr(module, "empty_cache"):
        module.empty_cache()
    own = f"{socket.gethostname()} {identity}"
    sharing = Counter(gather_json(own, group))[own]

    def share() -> float:
        if given is not None:
            return given
        if device.type != "cpu" and not hasattr(module, "mem_get_info"):
            raise ValueError(f"torch cannot tell the free memory of {device}; give free_bytes")
        free = free_on_host() if device.type == "cpu" else module.mem_get_info(device)[0]
        return int(_USABLE * free / sharing)

    # The gather also keeps a quick rank from starting its passes while another is still reading.
    return gather_checked(share, group)[dist.get_rank()]


def _device_of(part: Iterable[Any]) -> torch.device:
    return next(each.device for each in part if isinstance(each, Tensor))


def _nbytes(value: Any) -> int:
    return sum(each.nbytes for each in plain_tensors(value))
