"""The latency of short calls, eager and replayed from a CUDA graph.

    torchrun --standalone --nproc-per-node 2 bench/graphs.py --device cuda:0,cpu
    torchrun --standalone --nproc-per-node 8 bench/graphs.py --alone --moe

Each rank is its own domain. A GPU rank replays its graphs, and a CPU rank answers with eager calls.
Calls follow each other with no synchronisation between, unless the row says so.

With `--alone`, **the times are not a collective's.** All ranks first make the calls, which leaves
real messages in rank 0's slots. Rank 0 then goes on by itself, with its counters set so that every
peer seems to have answered already.
"""

from __future__ import annotations

import argparse
import ctypes
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from transfers import medians

import hetccl
from hetccl import _core, moe
from hetccl.device.memory import HostMemory
from hetccl.link.link import Link
from hetccl.moe import deep_ep
from hetccl.planner.topology import RING_SLOTS

Call = Callable[[], object]
IN_A_GRAPH, TURNS = 50, 15
TOKENS, HIDDEN, EXPERTS, TOPK = 128, 7168, 256, 8


def replayed(call: Call, device: str, times: int = 1) -> Call:
    """A function that makes `call` so many times: by one graph on a GPU."""

    def all_of_them() -> None:
        for _ in range(times):
            call()

    if device == "cpu":
        return all_of_them
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        all_of_them()
    return graph.replay


def checked_all_reduce(device: str) -> Callable[..., Any]:
    tensor = torch.arange(4096.0, device=device) + dist.get_rank()
    dist.all_reduce(tensor)
    size = dist.get_world_size()
    assert tensor.cpu().equal(torch.arange(4096.0) * size + sum(range(size)))
    return lambda async_op=False: dist.all_reduce(tensor, async_op=async_op)


def moe_cases(device: str) -> dict[str, Call]:
    """A dispatch and a combine at DeepEP's shape, in several ways. The experts change nothing."""
    torch.manual_seed(dist.get_rank())
    tokens = torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16, device=device)
    weights, ids = torch.rand(TOKENS, EXPERTS, device=device).topk(TOPK)
    weights /= weights.sum(1, keepdim=True)

    made = partial(moe.Group, EXPERTS, hidden=HIDDEN, topk=TOPK, max_tokens=TOKENS, fp8=True)
    unpadded = made(zero_padding=False)

    def by_group(group: moe.Group) -> torch.Tensor:
        rows, _, handle = group.dispatch(tokens, ids, weights)
        assert isinstance(rows, torch.Tensor)
        return group.combine(rows, handle)

    def with_send_only() -> torch.Tensor:
        rows, _, handle = unpadded.dispatch(tokens, ids, weights, send_only=True).complete()
        assert isinstance(rows, torch.Tensor)
        return unpadded.combine(rows, handle, send_only=True).complete()

    cases: dict[str, Call] = {
        "dispatch and combine": partial(by_group, made()),
        "dispatch and combine, zero_padding=False": partial(by_group, unpadded),
        "the same with send_only": with_send_only,
    }
    # A Buffer's two calls make three exchanges, so a slot's old message would be of the wrong kind.
    # Each call therefore has a Buffer to itself.
    one, other = (deep_ep.Buffer(dist.new_group()) for _ in range(2))
    given = tokens, ids, TOKENS, EXPERTS
    outputs, _, handle, *_ = one.low_latency_dispatch(*given, use_fp8=False)
    cases["DeepEP's combine"] = lambda: one.low_latency_combine(outputs, ids, weights, handle)[0]
    for call in cases.values():
        torch.testing.assert_close(call(), tokens, rtol=0.1, atol=0.05)
    return cases | {"DeepEP's dispatch": partial(other.low_latency_dispatch, *given)}


def with_peers(device: str) -> None:
    call = checked_all_reduce(device)
    cases = {
        "blocking": call,
        "async": lambda: call(True).wait(),
        "replayed": replayed(call, device),
    }
    many = {f"replayed, {IN_A_GRAPH} in a graph": replayed(call, device, IN_A_GRAPH)}
    shares_card = hetccl.stats()["links"][1 - dist.get_rank()] == "ipc"
    calls = 1 if shares_card else 10

    def in_a_row(case: Call) -> Call:
        return lambda: [case() for _ in range(IN_A_GRAPH)]

    rows = medians(
        {**{name: in_a_row(each) for name, each in cases.items()}, **many}, calls, device
    )
    rows = {name: seconds / IN_A_GRAPH for name, seconds in rows.items()}
    synchronised = {f"{name}, then synchronised": each for name, each in cases.items()}
    rows |= medians(synchronised, 20 * calls, device)
    for name, seconds in rows.items() if not dist.get_rank() else ():
        print(f"16 KiB all-reduce, {name}: {seconds * 1e6:.1f} us")


def alone(cases: dict[str, Call], device: str, pages: list[tuple[HostMemory, bool]]) -> None:
    for case in cases.values():
        for _ in range(RING_SLOTS):
            case()
    torch.cuda.synchronize()
    store = dist.distributed_c10d._get_default_store()
    store.set(f"idle/{dist.get_rank()}", "")
    store.wait([f"idle/{rank}" for rank in range(dist.get_world_size())])
    if dist.get_rank():
        store.wait(["timed"])
        return
    for page, side in pages:
        answer_at_once(page, side)
    for name, case in cases.items():
        replay, times = replayed(case, device, IN_A_GRAPH), []
        for _ in range(TURNS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(1_000_000)
            start.record()
            replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1e3 / IN_A_GRAPH)
        ranks = dist.get_world_size()
        print(f"Rank 0 of {ranks}, alone, {name}: {sorted(times)[TURNS // 2]:.1f} us", flush=True)
    store.set("timed", "")


def answer_at_once(page: HostMemory, side: bool) -> None:
    """Sets the two counters that the peer writes far ahead; see LinkPage in csrc/channel.h."""
    ring = 2 * _core.COUNTER_BYTES + RING_SLOTS * _core.DESCRIPTOR_STRIDE + _core.COUNTER_BYTES
    for offset in (side * ring + _core.COUNTER_BYTES, (not side) * ring):
        ctypes.c_uint32.from_address(page.address + offset).value += 1 << 29


def noting_pages() -> list[tuple[HostMemory, bool]]:
    pages, make = [], Link.__init__

    def note(link: Link, meeting: Any, memory: HostMemory, *rings: Any, **options: Any) -> None:
        make(link, meeting, memory, *rings, **options)
        pages.append((memory, meeting.dialed))

    Link.__init__ = note  # type: ignore[method-assign, assignment]
    return pages


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="one device, or one for each rank")
    parser.add_argument("--alone", action="store_true", help="time rank 0 without its peers")
    parser.add_argument("--moe", action="store_true", help="with --alone: dispatch and combine too")
    options, rank = parser.parse_args(), int(os.environ["RANK"])
    devices = options.device.split(",")
    device = os.environ["HETCCL_DEVICE"] = devices[rank % len(devices)]
    os.environ["HETCCL_DOMAIN"] = f"rank{rank}"
    pages = noting_pages()
    dist.init_process_group("hetccl")
    if not options.alone:
        with_peers(device)
        dist.destroy_process_group()
        return
    cases = {"16 KiB all-reduce": checked_all_reduce(device)}
    if options.moe:
        cases |= moe_cases(device)
    alone(cases, device, pages)
    # The ranks have made different calls, so there is no orderly end.
    os._exit(0)


if __name__ == "__main__":
    main()
