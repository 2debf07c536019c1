"""Compares the example's training with one process on the same global batches."""

import runpy
from pathlib import Path

import scenarios
import torch
import torch.distributed as dist

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_llama.py"


def matches_one_process(rank):
    example = runpy.run_path(str(EXAMPLE))
    options = example["parse"](["--steps=20", "--length=32"])
    tokens, device = example["load_tokens"](options), scenarios.device()
    losses = [loss for loss, _ in example["train"](options, tokens, device)]
    if rank:
        return
    model, alone = example["load_model"](options, device), []
    optimizer = torch.optim.AdamW(model.parameters(), options.lr)
    for batch in example["global_batches"](tokens, options, dist.get_world_size()):
        loss = model(input_ids=batch.to(device), labels=batch.to(device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        alone.append(loss.item())
    assert len(losses) == 20
    assert losses[-1] < losses[0] - 1
    torch.testing.assert_close(losses, alone, rtol=1e-5, atol=0)
