"""Five ways to spread a Hugging Face Llama over ranks. They are plain torch, and use no hetccl.

Each function takes the model and a grid: a matrix of ranks in which every row lies inside one
domain. Traffic along a row therefore stays in a domain, and traffic along a column may leave it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


class Spread(NamedTuple):
    """This rank's part of the model, and the function that runs a training step on it."""

    module: nn.Module
    # Runs forward and backward on this rank's share of a global batch. The mean of the values that
    # it returns on all ranks is the loss of the batch.
    backward: Callable[[Tensor], Tensor]


def ddp(model: Any, grid: Tensor) -> Spread:
    module = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return _data_parallel(module, dist.get_rank(), grid.numel())


def fsdp(model: Any, grid: Tensor) -> Spread:
    _shard(model, DeviceMesh(model.device.type, torch.arange(grid.numel())))
    return _data_parallel(model, dist.get_rank(), grid.numel())


def hsdp(model: Any, grid: Tensor) -> Spread:
    """Shards the model along each row, so only gradients pass between domains."""
    _shard(model, _mesh(model, grid))
    return _data_parallel(model, dist.get_rank(), grid.numel())


def tensor_parallel(model: Any, grid: Tensor) -> Spread:
    """Splits each layer among as many ranks of a row as its heads allow, with FSDP2 on top.

    If the heads cannot be split inside a row, each layer is split between two neighbouring ranks,
    which may be in different domains.
    """
    heads = model.config.num_key_value_heads
    width = max(n for n in range(1, heads + 1) if heads % n == grid.shape[1] % n == 0)
    if width == 1 and heads % 2 == grid.numel() % 2 == 0:
        width = 2
    if width == 1:
        raise ValueError(f"no number of ranks divides both {heads} heads and {grid.numel()} ranks")
    mesh = _mesh(model, grid.reshape(-1, width))
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    closing = {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in model.model.layers:
        parallelize_module(layer, mesh["row"], {**plan, **closing})
    _shard(model, mesh["column"])
    return _data_parallel(model, mesh["column"].get_local_rank(), mesh["column"].size())


def pipeline(model: Any, grid: Tensor) -> Spread:
    """Makes each row a stage: activations pass between domains, and gradients are averaged inside.

    A grid of one row is turned on its side, so that each rank is a stage.
    """
    grid = grid if len(grid) > 1 else grid.t()
    mesh, device, stages = _mesh(model, grid), model.device, len(grid)
    row, column = mesh["row"], mesh["column"]
    tied = model.config.tie_word_embeddings and stages > 1
    # The first and the last stage each hold a copy of tied weights, and must sum their gradients.
    ends = dist.new_subgroups_by_enumeration(grid[[0, -1]].t().tolist())[0] if tied else None
    module = _Stage(model, column.get_local_rank(), stages)
    stage = PipelineStage(module, column.get_local_rank(), stages, device, group=column.get_group())
    schedules: dict[int, Any] = {}

    def backward(batch: Tensor) -> Tensor:
        mine = batch.chunk(row.size())[row.get_local_rank()].to(device)
        if len(mine) not in schedules:
            kind = Schedule1F1B if len(mine) >= stages else ScheduleGPipe
            schedules[len(mine)] = kind(stage, len(mine), _next_token_loss)
        losses: list[Tensor] = []
        inputs = [mine] if stage.is_first else []
        schedules[len(mine)].step(*inputs, target=mine if stage.is_last else None, losses=losses)
        for parameter in module.parameters():
            dist.all_reduce(parameter.grad, dist.ReduceOp.AVG, row.get_group())
        if tied and (stage.is_first or stage.is_last):
            dist.all_reduce((module.head or module.body.embed_tokens).weight.grad, group=ends)
        return torch.stack(losses).mean() * stages if losses else torch.zeros((), device=device)

    return Spread(module, backward)


MODES = {"ddp": ddp, "fsdp": fsdp, "hsdp": hsdp, "tp": tensor_parallel, "pipeline": pipeline}


class _Stage(nn.Module):
    """One pipeline stage: its layers, with the embedding if it is first and the head if last."""

    def __init__(self, model: Any, index: int, stages: int) -> None:
        super().__init__()
        self.body, layers = model.model, len(model.model.layers)
        if stages > layers:
            raise ValueError(f"{layers} layers do not make {stages} stages; use equal domains")
        self.head = model.lm_head if index == stages - 1 else None
        self.body.layers = self.body.layers[
            layers * index // stages : layers * (index + 1) // stages
        ]
        if index:
            self.body.embed_tokens = None
        if not self.head:
            self.body.norm = nn.Identity()

    def forward(self, inputs: Tensor) -> Any:
        given = {"input_ids" if self.body.embed_tokens else "inputs_embeds": inputs}
        hidden = self.body(**given, use_cache=False).last_hidden_state
        return self.head(hidden) if self.head else hidden


def _next_token_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    return nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten()
    )


def _mesh(model: Any, grid: Tensor) -> DeviceMesh:
    return DeviceMesh(model.device.type, grid, mesh_dim_names=("column", "row"))


def _shard(model: Any, mesh: DeviceMesh) -> None:
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)


def _data_parallel(module: nn.Module, replica: int, replicas: int) -> Spread:
    """Gives `module` share number `replica` of each global batch."""
    device = next(module.parameters()).device

    def backward(batch: Tensor) -> Tensor:
        mine = batch.chunk(replicas)[replica].to(device)
        loss: Tensor = module(input_ids=mine, labels=mine, use_cache=False).loss
        loss.backward()
        return loss

    return Spread(module, backward)
