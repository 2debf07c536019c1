"""`hetccl bench moe`: times dispatch plus combine, beside a permute and `all_to_all_single`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from ... import moe
from ... import stats as stats_of
from ...c10d.gathering import gather_json
from .. import flags as values
from ..terminal import columns
from .turns import in_turns, own_device, seconds_of, settle, show

# Runs the local experts. It takes their rows, sorted by expert, and the count for each expert.
Experts = Callable[[Tensor, Tensor], Tensor]
_DEEPEP_TOKENS = {"high_throughput": 4096, "low_latency": 128}


def add_to(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, values.at_least(1)
    add("--mode", choices=list(_DEEPEP_TOKENS), default="high_throughput")
    add("--tokens", type=count, help="a rank's (4096, or 128 for low latency)")
    add("--hidden", type=count, default=7168)
    add("--topk", type=count, default=8)
    add("--experts", type=count, default=256)
    add("--fp8", action="store_true", help="also time a dispatch in FP8")
    add("--multiprocessors", type=count, help="the most that hetccl's kernels may use")
    add("-n", "--iters", type=count, default=7, help="turns of each contender (7)")


def check(flags: argparse.Namespace, ranks: int) -> None:
    if flags.experts % ranks or flags.topk > flags.experts:
        raise ValueError(f"--experts must be a multiple of the {ranks} ranks, and at least --topk")


@torch.no_grad()
def one_rank(flags: argparse.Namespace) -> int:
    """Runs one rank of the benchmark. Returns the exit status: 1 if any value was wrong."""
    device, rank, ranks = own_device(), dist.get_rank(), dist.get_world_size()
    count, seeded = flags.tokens or _DEEPEP_TOKENS[flags.mode], torch.Generator().manual_seed(rank)
    tokens = torch.randn(count, flags.hidden, generator=seeded).bfloat16().to(device)
    scores, ids = torch.rand(count, flags.experts, generator=seeded).to(device).topk(flags.topk)
    batch = tokens, ids, scores / scores.sum(1, keepdim=True)
    groups = {
        "hetccl.moe" + ", FP8" * fp8: moe.Group(
            flags.experts, hidden=flags.hidden, topk=flags.topk, max_tokens=count,
            mode=flags.mode, fp8=fp8, multiprocessors=flags.multiprocessors,
        )
        for fp8 in sorted({False, flags.fp8})
    }  # fmt: skip
    layers = {name: partial(_by_dispatch, group, *batch) for name, group in groups.items()}
    for name, group in (("hetccl", None), ("gloo", dist.new_group(backend="gloo"))):
        layers[f"all_to_all on {name}"] = partial(_by_all_to_all, group, flags.experts, *batch)
    factors = 1 + torch.arange(flags.experts, device=device) / flags.experts
    wanted = tokens.float() * (factors[ids] * batch[2]).sum(1, keepdim=True)

    def scaling(rows: Tensor, counts: Tensor) -> Tensor:
        each = factors.chunk(ranks)[rank].repeat_interleave(counts.to(device))
        rows[: len(each)] *= each[:, None]
        return rows

    wrong = {}
    for name, layer in layers.items():
        error = (layer(scaling) - wanted).abs() - wanted.abs() * (0.1 if "FP8" in name else 0.03)
        wrong[name] = sum(gather_json(int((~(error <= 1e-3)).sum())))
    sent = sum(gather_json(groups["hetccl.moe"].stats()["cross_domain_bytes_sent"]))

    def timed(layer: Callable[[Experts], Tensor], repeats: int) -> float:
        def calls() -> None:
            for _ in range(repeats):
                layer(lambda rows, counts: rows)
            settle(device)

        return seconds_of(calls) / repeats

    repeats = 1 if device.type == "cpu" else 3
    times = in_turns(
        {n: partial(timed, layer, repeats) for n, layer in layers.items()}, flags.iters
    )
    rows = [
        (n, f"{t * 1e3:.2f}", f"{t / times['hetccl.moe']:.2f}x", wrong[n]) for n, t in times.items()
    ]
    show(
        f"# {flags.mode} on {ranks} ranks ({device.type}): {count} tokens a rank, hidden "
        f"{flags.hidden}, top-{flags.topk} of {flags.experts}, bfloat16, rows by expert",
        *columns([("Dispatch and combine", "Time (ms)", "Against hetccl.moe", "#wrong"), *rows]),
    )
    if flags.mode == "high_throughput" and (pairs := sum(gather_json(_pairs(ids, flags.experts)))):
        least = 2 * pairs * flags.hidden * tokens.itemsize
        show(f"# Bytes across borders: {sent / least:.4f} of a row each way for a token and domain")
    dist.destroy_process_group()
    return int(any(wrong.values()))


def _pairs(ids: Tensor, experts: int) -> int:
    """Counts the pairs of a token of this rank and another domain that hosts one of its experts."""
    stats, owners = stats_of(), ids.cpu() // (experts // dist.get_world_size())
    abroad = [own["ranks"] for name, own in stats["domains"].items() if name != stats["domain"]]
    return sum(int(torch.isin(owners, torch.tensor(ranks)).any(1).sum()) for ranks in abroad)


def _by_dispatch(
    group: moe.Group, tokens: Tensor, ids: Tensor, weights: Tensor, run: Experts
) -> Tensor:
    rows, counts, handle = group.dispatch(tokens, ids, weights)
    assert isinstance(rows, Tensor)
    return group.combine(run(rows, counts), handle)


def _by_all_to_all(
    group: dist.ProcessGroup | None,
    experts: int,
    tokens: Tensor,
    ids: Tensor,
    weights: Tensor,
    run: Experts,
) -> Tensor:
    """The baseline.

    Like Megatron's all-to-all dispatcher, it sends a row for each token and expert.
    """
    ranks, device = dist.get_world_size(), tokens.device

    def exchanged(rows: Tensor, sends: list[int], receives: list[int]) -> Tensor:
        out = rows.new_empty(sum(receives), rows.shape[1])
        dist.all_to_all_single(out, rows, receives, sends, group)
        return out

    order, going = ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=experts)
    coming = exchanged(going.view(ranks, -1), [1] * ranks, [1] * ranks)
    sends, receives = torch.stack([going.view(ranks, -1).sum(1), coming.sum(1)]).tolist()
    rows = exchanged(tokens.index_select(0, order // ids.shape[1]), sends, receives)
    local = torch.arange(experts // ranks, device=device).repeat(ranks)
    by_expert = local.repeat_interleave(coming.flatten(), output_size=len(rows)).argsort(
        stable=True
    )
    rows = run(rows.index_select(0, by_expert), coming.sum(0))
    rows = exchanged(rows.index_select(0, by_expert.argsort()), receives, sends)
    rows = rows.index_select(0, order.argsort()).unflatten(0, ids.shape)
    return torch.bmm(weights[:, None].to(rows.dtype), rows)[:, 0]
