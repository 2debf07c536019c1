"""Compares examples/train_llama.py with one process on the same global batches."""

import sys
from importlib import import_module

import torch
import torch.distributed as dist

from support import CHECKOUT, scenarios

EXAMPLE = CHECKOUT / "examples" / "train_llama.py"


def matches_one_process(rank, modes=("ddp",), steps=20, tied=False):
    sys.path.insert(0, str(EXAMPLE.parent))
    example = import_module(EXAMPLE.stem)
    example.SHAPES["tiny"]["tie_word_embeddings"] = tied
    # Adam would hide a gradient that is off by a factor.
    torch.optim.AdamW = lambda groups, lr, **_: torch.optim.SGD(groups, 100 * lr, momentum=0.5)
    options = example.parse([f"--steps={steps}", "--length=32"])
    tokens, device = example.load_tokens(options), scenarios.device()
    losses = {}
    for options.mode in modes:
        trained = example.train(options, tokens, device, example.grid_of_ranks())
        losses[options.mode] = [loss for loss, _ in trained]
    if rank:
        return
    model, alone = example.load_model(options, device), []
    optimizer = torch.optim.AdamW(model.parameters(), options.lr)
    for batch in example.global_batches(tokens, options, dist.get_world_size()):
        loss = model(input_ids=batch.to(device), labels=batch.to(device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        alone.append(loss.item())
    assert len(alone) == steps
    assert min(alone) < alone[0] - 1
    torch.testing.assert_close(losses, dict.fromkeys(modes, alone), rtol=1e-5, atol=0)
