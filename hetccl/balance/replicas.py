"""Which tensors of a model and its optimisers are replicated, and on which ranks."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer


class Replica:
    """This rank's copy of a tensor or of a shard. `ranks` lists all ranks that hold a copy."""

    def __init__(self, name: str, tensor: Tensor, group_ranks: Sequence[int]) -> None:
        self.name, self.ranks = name, group_ranks
        self.description = f"{name} of {tensor.dtype} and shape {list(tensor.shape)}"
        self.local = tensor.detach()
        self._mesh = None
        if isinstance(tensor, DTensor):
            self.local, self._mesh = tensor.to_local().detach(), tensor.device_mesh
            self._dims = [dim for dim, how in enumerate(tensor.placements) if how.is_replicate()]
            self.description += f", replicated along mesh dimensions {self._dims}"
            outside = self._mesh.get_coordinate() is None
            self.ranks = [dist.get_rank()] if outside else self._ranks_along(self._dims)
            if not set(self.ranks) <= set(group_ranks):
                raise ValueError(f"{name} has copies on ranks {self.ranks}; give a group of all")
        if self.local.layout != torch.strided or self.local.is_meta:
            raise ValueError(f"{name} is sparse or on the meta device; list it in `ignore`")

    def copy_from(self, source: int, group: dist.ProcessGroup | None) -> None:
        """Overwrites every copy with the copy on rank `source`. All of `ranks` must call it."""
        if self._mesh is None:
            dist.broadcast(self.local, source, group)
            return
        # A mesh has groups only along single dimensions, so broadcast along one dimension at a
        # time.
        origin = (self._mesh.mesh == source).nonzero()[0].tolist()
        for dim in self._dims:
            sender = self._ranks_along([dim])[origin[dim]]
            dist.broadcast(self.local, sender, self._mesh.get_group(dim))

    def _ranks_along(self, dims: Collection[int]) -> list[int]:
        assert self._mesh is not None
        place = enumerate(self._mesh.get_coordinate() or ())
        index = tuple(slice(None) if dim in dims else own for dim, own in place)
        return self._mesh.mesh[index].flatten().tolist()


def replicated_tensors(
    model: nn.Module, optimizers: Sequence[Optimizer], ignore: Collection[str], running_stats: bool
) -> Iterator[tuple[str, Tensor]]:
    """Lists, by name, the parameters, buffers and optimiser state that should be compared."""
    if not isinstance(model, nn.Module) or not all(isinstance(o, Optimizer) for o in optimizers):
        given = ", ".join(type(each).__name__ for each in (model, *optimizers))
        raise ValueError(f"give a module and then its optimisers, not {given}")
    for module in model.modules():
        # After a forward pass with no backward pass, FSDP2 exposes all-gathered parameters in place
        # of the shards.
        if isinstance(module, FSDPModule):
            module.reshard()
    patterns = [ignore] if isinstance(ignore, str) else ignore
    own = set(_rank_local_names(model, running_stats))

    def wanted(name: str) -> bool:
        return name not in own and not any(fnmatchcase(name, pattern) for pattern in patterns)

    names: dict[Tensor, str] = {each: name for name, each in model.named_parameters()}
    found: list[tuple[str, Tensor]] = [*model.named_parameters(), *model.named_buffers()]
    for number, optimizer in enumerate(optimizers):
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        for index, parameter in enumerate(parameters):
            # An optimiser may hold parameters that the model lacks, such as float32 master weights.
            if parameter not in names:
                names[parameter] = f"optimizer{number}.param{index}"
                found.append((names[parameter], parameter))
            if wanted(names[parameter]):
                found += _tensors_in(names[parameter], optimizer.state.get(parameter))
    return ((name, tensor) for name, tensor in found if wanted(name))


def _rank_local_names(model: nn.Module, running_stats: bool) -> Iterator[str]:
    """Yields the names of the tensors that are expected to differ between ranks."""
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        if isinstance(module, DistributedDataParallel):
            yield from (f"{prefix}module.{name}" for name in module.parameters_to_ignore)
        # Running statistics follow each rank's own batches, so they differ even when nothing is
        # wrong.
        tracks = getattr(module, "track_running_stats", False)
        if tracks and not running_stats and not isinstance(module, nn.SyncBatchNorm):
            yield from (prefix + name for name, _ in module.named_buffers(recurse=False))


def _tensors_in(name: str, state: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(state, Tensor):
        yield name, state
    elif isinstance(state, Mapping):
        # Sort the keys, since state loaded from a checkpoint may be in a different order.
        for key in sorted(state, key=str):
            yield from _tensors_in(f"{name}:{key}", state[key])
    elif isinstance(state, list | tuple):
        yield from _tensors_in(name, dict(enumerate(state)))
