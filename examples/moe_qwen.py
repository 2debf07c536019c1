"""Runs transformers' Qwen3-MoE with its experts spread over the ranks.

    python examples/moe_qwen.py                  # 3+1 local ranks in two domains
    torchrun --nproc-per-node 8 examples/moe_qwen.py
    srun hetccl run examples/moe_qwen.py         # or mpirun, or mpiexec

The model is small and starts from random weights. Each rank also runs the whole model by itself, on
the global batch. The spread model must give the same logits, training losses and generated text.
"""

from __future__ import annotations

import argparse
import copy
import os
from pydoc_data.topics import topics
from typing import Any

import local_launch
import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import hetccl
from hetccl import moe

LENGTH, BATCH, STEPS = 32, 2, 8
CONFIG: dict[str, Any] = {
    "vocab_size": 256, "hidden_size": 128, "moe_intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 16, "num_experts_per_tok": 4,
}  # fmt: skip


class SpreadExperts(nn.Module):
    """Replaces a layer's experts. It holds only this rank's, and reaches the rest by dispatch."""

    def __init__(self, whole: Any, group: moe.Group) -> None:
        super().__init__()
        self.group, self.activation, own = group, whole.act_fn, list(group.local_experts)
        self.gate_up, self.down = (
            nn.Parameter(w[own]) for w in (whole.gate_up_proj, whole.down_proj)
        )

    def forward(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        rows, counts, handle = self.group.dispatch(tokens, ids, weights)
        assert isinstance(rows, Tensor)
        # In low-latency mode, `rows` is padded with zeros after the last expert's rows.
        *parts, rest = rows.split([*counts.tolist(), len(rows) - int(counts.sum())])
        for expert, part in enumerate(parts):
            gate, up = (part @ self.gate_up[expert].T).chunk(2, dim=-1)
            parts[expert] = (self.activation(gate) * up) @ self.down[expert].T
        return self.group.combine(torch.cat([*parts, rest]), handle)


def train(model: Any, batches: Tensor, shared: list[nn.Parameter], ranks: int) -> list[float]:
    """Trains on `batches`, and returns each step's loss over the global batch.

    Only the `shared` parameters, which every rank holds, need an all-reduce. An expert's gradient
    already covers the tokens of all ranks.
    """
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.03), []
    for batch in batches:
        loss = model(batch, labels=batch).loss / ranks
        loss.backward()
        for summed in [*(each.grad for each in shared), loss.detach()] if ranks > 1 else ():
            dist.all_reduce(summed)
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


def compare(mode: str = "auto") -> list[str]:
    """Checks the spread model against the whole model, and returns the lines of a report."""
    rank, ranks, device = dist.get_rank(), dist.get_world_size(), hetccl.stats()["device"]
    torch.manual_seed(0)
    whole: Any = Qwen3MoeForCausalLM(Qwen3MoeConfig(**CONFIG))
    spread = copy.deepcopy(whole.to(device))
    group = moe.Group(
        CONFIG["num_experts"], hidden=CONFIG["hidden_size"], topk=CONFIG["num_experts_per_tok"],
        max_tokens=BATCH * LENGTH, dtype=torch.float32, mode=mode,
    )  # fmt: skip
    for layer in spread.model.layers:
        layer.mlp.experts = SpreadExperts(layer.mlp.experts, group)
    text = topics["assignment"].encode()[: STEPS * ranks * BATCH * LENGTH]
    batches = torch.tensor(list(text), device=device).view(STEPS, ranks, BATCH, LENGTH)
    own = batches[:, rank]

    with torch.no_grad():
        error = (spread(own[0]).logits - whole(own[0]).logits).abs().max().item()
    assert error < 1e-4, f"the logits differ by {error}"
    shared = [each for name, each in spread.named_parameters() if ".experts." not in name]
    losses, alone = train(spread, own, shared, ranks), train(whole, batches.flatten(1, 2), [], 1)
    torch.testing.assert_close(losses, alone, rtol=1e-3, atol=0)
    assert losses[-1] < losses[0], f"the loss did not fall: {losses}"
    # Every rank must make the same number of dispatches, so no rank may stop generating early.
    greedy = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False}
    # A barely trained model would repeat its commonest byte, which would be a weak comparison.
    greedy["no_repeat_ngram_size"] = 2
    written, wanted = (model.generate(own[0, :1], **greedy) for model in (spread, whole))
    assert written.equal(wanted), "the generated text differs"
    return [
        f"{group.mode} on {ranks} ranks: logits within {error:.1e} of one process's",
        f"loss {losses[0]:.4f} -> {losses[-1]:.4f}; alone {alone[0]:.4f} -> {alone[-1]:.4f}",
        f"both go on with {bytes(written[0, LENGTH:].tolist())!r}",
        f"tokens by expert: {group.load().tolist()}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--domains", nargs="+", help="each rank's domain (run alone: a a a b)")
    domains = parser.parse_args().domains
    if not local_launch.has_launcher():
        domains = domains or ["a", "a", "a", "b"]
        local_launch.torchrun(len(domains), __file__, "--domains", *domains)
        return
    if domains:
        if len(domains) != int(os.environ["WORLD_SIZE"]):
            parser.error(f"--domains must name one for each of {os.environ['WORLD_SIZE']} ranks")
        os.environ["HETCCL_DOMAIN"] = domains[int(os.environ["RANK"])]
    dist.init_process_group("hetccl")
    lines = [*compare("high_throughput"), *compare("low_latency")]
    if dist.get_rank() == 0:
        print(*lines, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
