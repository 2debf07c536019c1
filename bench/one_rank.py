"""hetccl's own part of a large job: one rank's real plan, on one NVIDIA GPU, with no other ranks.

    python bench/one_rank.py TOPOLOGY_FILE... [--sizes 1G 4K]

This is not a collective, and its times are not a cluster's. The rank's peers answer at once: every
slot is already filled or drained when the rank waits for it. The library's calls are left out. What
remains is the device's time for hetccl's waits, copies and sums, the host's time to enqueue them,
and the number of launches. Each time is set against what the cost model gives the libraries and the
NICs for the same call. The slots are those that a job's first group would get.

One rank of each kind of backend is measured. A rank whose steps the core enqueues, as on NVIDIA and
AMD, has its slots on the device. A rank that Python drives, as on Ascend, stages through pinned
host memory, so its device time includes the PCIe copies. Only its `ipc` slots are on the device.
"""

from __future__ import annotations

import argparse
import ctypes
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from hetccl.backends.ascend_memory import PeerTensor
from hetccl.backends.cuda import CudaBackend
from torch.profiler import ProfilerActivity, profile

from hetccl import _core
from hetccl.backend import TorchBackend
from hetccl.cli.forecast.blueprint import Blueprint, blueprint
from hetccl.cli.terminal import columns
from hetccl.cluster.description import Description
from hetccl.cluster.units import spell_bytes, spell_time
from hetccl.comm import routines
from hetccl.common.settings import parse_bytes
from hetccl.device.memory import PAGE, HostMemory, Place
from hetccl.device.native_call import LibraryCalls, NativeCall, address_of
from hetccl.executor.libraries import Libraries
from hetccl.executor.stream import StreamExecutor
from hetccl.executor.workspace import Workspace
from hetccl.link.budget import Bytes, Needs
from hetccl.planner import cost, gateways
from hetccl.planner.call import Call, Kind
from hetccl.planner.choice import choose
from hetccl.planner.lanes import links_of
from hetccl.planner.overheads import Work
from hetccl.planner.steps import Buffer, Fold, Part, Plan, Span
from hetccl.planner.topology import RING_SLOTS, Topology

KINDS: dict[Kind, str | None] = {
    "all_reduce": "sum",
    "all_gather": None,
    "reduce_scatter": "avg",
    "all_to_all": None,
}
ROUNDS = 9
NOTHING = NativeCall("abs", address_of(ctypes.CDLL(None).abs), (0,))


class LeftOut(LibraryCalls):
    """Stands for a group's libraries, and for a communicator whose calls do nothing.

    Unless they are `native`, Python prepares each call, as it does for a c10d backend.
    """

    options, _on_device = Libraries.options, True

    def __init__(self, backend: Any, rank: int, native: bool) -> None:
        self.backend, self.rank, self._native = backend, rank, native

    def check(self, *arguments: Any) -> None:
        pass

    def collective(self, *arguments: Any) -> NativeCall:
        return NOTHING

    def exchange(self, ranks: int) -> list[NativeCall]:
        return [NOTHING]

    def native_calls(self, members: tuple[int, ...]) -> LeftOut | None:
        return self if self._native else None

    def join(self, members: tuple[int, ...]) -> LeftOut:
        return self

    def has_joined(self, members: tuple[int, ...]) -> bool:
        return True

    def needs_mesh(self, members: tuple[int, ...]) -> bool:
        return False

    check_exposed = abort = wait = check
    allreduce = reduce = broadcast = alltoall = _allgather_base = _reduce_scatter_base = check


class ThroughTorch(TorchBackend):
    """Uses the GPU as the Ascend backend uses its device: through torch's copies and events."""

    device_type, library = "cuda", CudaBackend.library
    join = CudaBackend.join


class ReadyLinks:
    """Makes links on which every message has already arrived, and every slot has been drained."""

    def __init__(self, gpu: Any, topology: Topology, lane: Any, rank: int, direct: bool) -> None:
        self._gpu, self._topology, self._direct = gpu, topology, direct
        self._slot_bytes = topology.slot_bytes
        self._multiples, self._rank = links_of(topology, lane, rank), rank
        self.held = ExitStack()

    def is_direct(self, peer: int) -> bool:
        """Whether the link's slots are on the device."""
        topology = self._topology
        domain = topology.domains[topology.domain_of[self._rank]]
        hosts = topology.hosts
        is_beside = hosts[peer] == hosts[self._rank] if hosts else domain.hosts == 1
        return self._direct or (domain.has_ipc and peer in domain.ranks and is_beside)

    def staged_slots(self) -> int:
        staged = (count for peer, count in self._multiples.items() if not self.is_direct(peer))
        return 2 * RING_SLOTS * sum(staged)

    def needed(self, peer: int, lease: Any) -> Any:
        topology, slot_bytes = self._topology, self._slot_bytes * self._multiples[peer]
        ring, direct = RING_SLOTS * slot_bytes, self.is_direct(peer)
        memory = HostMemory(PAGE + (0 if direct else 2 * ring))
        _core.page_init(memory.address)
        words = (ctypes.c_uint32 * (PAGE // 4)).from_address(memory.address)
        start = words[0]
        words[:] = [(word + (1 << 30)) % 2**32 if word == start else word for word in words]
        shift = self.held.enter_context(self._gpu.pinned(memory)) - memory.address
        tx = Place(memory.address + PAGE)
        if direct:
            slots = torch.zeros(2 * ring, dtype=torch.uint8, device="cuda")
            tx = Place(slots.data_ptr(), slots)
        rx = tx.plus(ring)
        if direct and not self._direct:
            tx = Place(tx.address, slots[:ring].as_subclass(PeerTensor))
        places = memory.address, False, tx.address, rx.address, slot_bytes, peer
        is_home = topology.domain_of[peer] == topology.domain_of[self._rank]
        return SimpleNamespace(
            core=_core.link_new(*places, True, True, False, -1, memory),
            peer=SimpleNamespace(device=f"another {peer}", domain="home" if is_home else "abroad"),
            tx=tx, rx=rx, slot_bytes=slot_bytes, direct=direct, device_shift=shift,
            needs_descriptors=True,
        )  # fmt: skip


def counts_at_once(topology: Topology, call: Call, rank: int) -> tuple[Plan, int]:
    """The count exchange, with this rank's own first count in place of each of its peers'."""
    plan, forwarded = gateways.count_exchange(topology, call, rank)
    own = (Span(Buffer.OUTPUT, 0, 0),)
    folds = (step for step in plan.steps if isinstance(step, Fold))
    steps = (s._replace(sources=own) for s in folds if isinstance(s.sources[0], Part))
    return replace(plan, steps=tuple(steps)), forwarded


@contextmanager
def launcher(topology: Topology, call: Call, rank: int) -> Iterator[Callable[[], None]]:
    """Compiles the rank's part of the call, and gives a function that enqueues it."""
    group = dist.new_group()
    parts, size = group.communicator, topology.size
    parts.health.me = replace(parts.health.me, domain="home")
    domain = topology.domains[topology.domain_of[rank]]
    direct = domain.driver != "python"
    backend = parts.backend if direct else ThroughTorch(0, 0)
    libraries: Any = LeftOut(backend, rank, direct)
    executor = StreamExecutor(backend, parts.health, libraries, parts.completer)
    sides = call.input_blocks(rank, size), call.output_blocks(rank, size)
    tensors = [torch.ones(sum(s), dtype=torch.bfloat16, device="cuda") for s in sides if s]
    counts = sides[0] + sides[1] if call.kind == "all_to_all" else None
    routine = routines.Routine(call, None, False, len(tensors) - 1, topology, rank)
    assert routine.lane
    links: Any = ReadyLinks(parts.backend, topology, routine.lane, rank, direct)
    staged = links.staged_slots()
    needs = Needs(routine.lane, 0, Bytes(host=staged), on_device=True).driven_as(domain, topology)
    lease: Any = SimpleNamespace(
        topology=topology, sizes=None, links=None,
        scratch=Workspace(backend.lasting_memory, topology.scratch_bytes),
        workspace=Workspace(backend.lasting_memory, needs.workspace_bytes(topology.slot_bytes)),
    )  # fmt: skip
    with mock.patch.object(routines, "count_exchange", counts_at_once):
        routine.compile(executor, links, lease, True, len(tensors), counts)
    if routine.packed.scratch:
        tensors.append(routine.packed.scratch[0])
    addresses, numbers = [tensor.data_ptr() for tensor in tensors], iter(range(1, 1 << 30))

    def launch() -> None:
        given = routine.packed.compiled, tensors, addresses, counts, None, next(numbers), True
        for pending in executor.launch(*given):
            pending.wait(math.inf)

    with links.held:
        yield launch
        executor.close()
    dist.destroy_process_group(group)


def host_seconds(launch: Callable[[], None]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    launch()
    return time.perf_counter() - start


def device_seconds(launch: Callable[[], None], head_start: float) -> float:
    """The device is first kept busy for `head_start` seconds, so it never waits for the host."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    torch.cuda._sleep(int(head_start * 2e9))
    start.record()
    launch()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def launches(launch: Callable[[], None]) -> int:
    """The kernels and copies of one call."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        launch()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in recorded.events())


def measured(cluster: Blueprint, kind: Kind, nbytes: int, rank: int) -> list[object]:
    size = cluster.topology.size
    count = max(1, nbytes // 2 // (1 if kind == "all_reduce" else size))
    splits = (count,) * size if kind == "all_to_all" else ()
    call = Call(kind, count, "bfloat16", 2, KINDS[kind], None, splits, splits)
    topology = cluster.sized_for(call)
    way = choose(topology, call)
    with (
        mock.patch.multiple(Work, seconds=lambda *_: 0.0, overlaps=lambda *_: False),
        mock.patch.object(cost, "_hop_bandwidth", lambda domain: math.inf),
    ):
        theirs = way.estimate(call).seconds
    with launcher(topology, call, rank) as launch:
        host = statistics.median(host_seconds(launch) for _ in range(ROUNDS))
        device = statistics.median(device_seconds(launch, 2 * host + 2e-4) for _ in range(ROUNDS))
        launched = launches(launch)
    shares = (f"{spell_time(each)}, {each / theirs:.0%}" for each in (device, host))
    slot = spell_bytes(topology.slot_bytes)
    return [kind, spell_bytes(nbytes), way.name, slot, spell_time(theirs), *shares, launched]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--sizes", nargs="+", type=parse_bytes, default=[1 << 30, 4 << 10])
    given = parser.parse_args()
    dist.init_process_group("hetccl", store=dist.HashStore(), rank=0, world_size=1)
    print(f"One rank's plan on {torch.cuda.get_device_name()}: no peers, no library, bfloat16.")
    heading = ["Call", "Size", "Plan", "Slot", "Libraries, NICs", "Device", "Host", "Launches"]
    for file in given.files:
        cluster = blueprint(Description(file))
        for domain in {d.driver: d for d in reversed(cluster.topology.domains)}.values():
            rank, sizes = (
                domain.ranks[0],
                "+".join(str(len(d.ranks)) for d in cluster.topology.domains),
            )
            rows = [measured(cluster, kind, each, rank) for each in given.sizes for kind in KINDS]
            print(f"\nRank {rank} of {sizes}, in {domain.name}", flush=True)
            print("\n".join(columns([heading, *rows], left=3)), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
