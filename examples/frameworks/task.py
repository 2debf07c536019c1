"""The model and data that every recipe trains on.

The global batch is fixed, so the losses do not depend on the number of ranks.
"""

from __future__ import annotations

import os
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist

STEPS, BATCH, LENGTH, VOCABULARY, LEARNING_RATE = 6, 8, 32, 256, 0.1


def samples() -> torch.Tensor:
    text = bytearray(topics["assignment"].encode())[: STEPS * BATCH * LENGTH]
    return torch.frombuffer(text, dtype=torch.uint8).long().view(-1, LENGTH)


def own_batches(rank: int, ranks: int) -> list[torch.Tensor]:
    """This rank's share of each step's global batch."""
    return [batch.chunk(ranks)[rank] for batch in samples().split(BATCH)]


def llama() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    shape: dict[str, Any] = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "use_cache": False,
    }
    return LlamaForCausalLM(LlamaConfig(**shape))


def on_cpu() -> bool:
    return not torch.accelerator.is_available() or os.environ.get("HETCCL_DEVICE") == "cpu"


def make_group_on_cpu() -> None:
    """On CPUs, makes the default group before Accelerate or DeepSpeed can ask for Gloo by name."""
    if on_cpu() and "RANK" in os.environ:
        dist.init_process_group()


def finish(losses: list[float]) -> None:
    """Prints the c10d backend and each step's loss over the global batch, and ends the job."""
    backend = dist.get_backend() if dist.is_initialized() else "one process"
    if backend == "hetccl":
        import hetccl

        backend += f" over {len(hetccl.stats()['domains'])} domains"
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"{backend}, losses:", *(f"{loss:.6f}" for loss in losses), flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()
