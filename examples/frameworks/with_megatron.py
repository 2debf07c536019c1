"""Trains Megatron Core's GPT on GPUs: data parallel, or split by --tensor and --pipeline."""

# mypy: disable-error-code="import-not-found"
import argparse
import os
from collections.abc import Iterator
from typing import Any

import task
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

MICROBATCHES = 2


def build(tensor: int, pipeline: int) -> Any:
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=pipeline,
        pipeline_dtype=torch.float32,
        finalize_model_grads_func=finalize_model_grads,
        use_cpu_initialization=True,
        init_method=same_weights,
        output_layer_init_method=same_weights,
        embedding_init_method=same_weights,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        task.VOCABULARY,
        task.LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )
    sharded = DistributedDataParallelConfig(use_distributed_optimizer=True)
    return DistributedDataParallel(config, sharded, model.cuda())


def same_weights(weight: torch.Tensor) -> torch.Tensor:
    """Seeds each weight by its size, so that it starts the same whichever rank builds it."""
    return torch.nn.init.normal_(weight, 0, 0.02, torch.Generator().manual_seed(weight.numel()))


def forward(batches: Iterator[torch.Tensor], model: Any) -> tuple[torch.Tensor, Any]:
    """Megatron's forward step: returns the output, and the function that makes a loss of it."""
    tokens = next(batches).cuda()
    positions = torch.arange(task.LENGTH, device="cuda").expand_as(tokens)
    future = torch.ones(1, 1, task.LENGTH, task.LENGTH, dtype=torch.bool, device="cuda").triu(1)
    output = model(tokens, positions, future, labels=tokens.roll(-1, 1))
    return output, lambda losses: (losses.mean(), losses.detach().mean())


def train(tensor: int, pipeline: int) -> list[float]:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel(tensor, pipeline)
    model_parallel_cuda_manual_seed(0)
    model = build(tensor, pipeline)
    settings = OptimizerConfig(lr=1e-3, use_distributed_optimizer=True)
    optimizer = get_megatron_optimizer(settings, [model])
    replicas = parallel_state.get_data_parallel_world_size()
    losses = []
    for batch in task.own_batches(parallel_state.get_data_parallel_rank(), replicas):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        on_last_stage = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(batch.chunk(MICROBATCHES)),
            model=model,
            num_microbatches=MICROBATCHES,
            seq_length=task.LENGTH,
            micro_batch_size=len(batch) // MICROBATCHES,
            forward_only=False,
        )
        optimizer.step()
        total = sum(on_last_stage, torch.zeros((), device="cuda"))
        dist.all_reduce(total)
        losses.append(total.item() / (MICROBATCHES * replicas * tensor))
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensor", type=int, default=1)
    parser.add_argument("--pipeline", type=int, default=1)
    flags = parser.parse_args()
    task.finish(train(flags.tensor, flags.pipeline))
