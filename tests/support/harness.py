"""Runs a function as the ranks of a job, in real processes.

A test describes its ranks as a list with one dict of environment variables for each rank. `layout`
makes that list, and the other helpers here return changed copies of it. `run` then starts a process
for each rank, initialises the world, and calls `function(rank, *arguments)` there:

    run(some_scenario, layout("aab", transport="tcp"))
"""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pickle
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from importlib.metadata import entry_points
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from support import doubles

# Importing torch takes seconds, so it is done once and the ranks are forked from there.
# Under emulation it takes minutes, so there they are forked from the tests' own process.
# FORK_RANKS asks for the same, for a run of a single test.
_forks = "SOFTROCE_GUEST" in os.environ or "FORK_RANKS" in os.environ
_context = multiprocessing.get_context("fork" if _forks else "forkserver")
_plug_ins = [
    entry.module
    for group in ("hetccl.backends", "hetccl.transports")
    for entry in entry_points(group=group)
]
_built_on_torch = [
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
    "transformers.models.llama.modeling_llama",
]
_context.set_forkserver_preload(
    ["hetccl.c10d.creation", "hetccl.kv", "hypothesis", "pytest", *_plug_ins, *_built_on_torch]
)

needs_nvidia = pytest.mark.skipif(
    not (torch.version.cuda and torch.cuda.is_available()), reason="needs an NVIDIA GPU"
)

# Buffers this small cut a few thousand elements into many chunks.
SMALL_BUFFERS = {"HETCCL_HOST_MEMORY": "1M", "HETCCL_DEVICE_MEMORY": "1M"}


def layout(domains, **shared):
    """The settings of CPU ranks, with one letter of `domains` naming each rank's domain.

    Each keyword is a setting for all ranks: `transport="tcp"` sets HETCCL_TRANSPORT.
    """
    common = {f"HETCCL_{name.upper()}": value for name, value in shared.items()}
    return [{"HETCCL_DEVICE": "cpu", "HETCCL_DOMAIN": name, **common} for name in domains]


def each_with(ranks, extra):
    """The same ranks, each with the environment variables `extra` added."""
    return [{**settings, **extra} for settings in ranks]


def on_devices(ranks, *devices):
    """The same ranks, placed on real devices: one value of HETCCL_DEVICE for each rank."""
    return [{**own, "HETCCL_DEVICE": name} for own, name in zip(ranks, devices, strict=True)]


def on_doubles(ranks, devices):
    """The same ranks, placed on doubles of devices.

    `devices` has one word for each rank: cpu, or a vendor and a device's index, as in rocm:1.
    """
    placed = on_devices(ranks, *devices.split())
    vendors = [own["HETCCL_DEVICE"].partition(":")[0].replace("cpu", "") for own in placed]
    return [{**own, "DOUBLES": vendor} for own, vendor in zip(placed, vendors, strict=True)]


def running_late(ranks, queues=64, seed=0):
    """Makes the devices of ranks from `on_doubles` asynchronous; see doubles/late.py.

    By default each stream has a hardware queue to itself. DOUBLES_SEED overrides `seed`.
    """
    late = {
        "DOUBLES_QUEUES": str(queues),
        "CUDA_DEVICE_MAX_CONNECTIONS": str(queues),
        "DOUBLES_SEED": os.environ.get("DOUBLES_SEED", str(seed)),
    }
    return [
        {**own, **late, "DOUBLES": f"late {own['DOUBLES']}"} if own["DOUBLES"] else own
        for own in ranks
    ]


# Runs a test with the doubles as they are, and in the slow tier also with them running late.
at_both_paces = pytest.mark.parametrize(
    "pace",
    [
        pytest.param(list, id="at-once"),
        pytest.param(running_late, id="late", marks=pytest.mark.slow),
    ],
)


def with_nccl(ranks):
    """Lets ranks share one GPU under NCCL, by making each rank look like a separate host."""
    over_loopback = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return [{**own, **over_loopback, "NCCL_HOSTID": f"host{r}"} for r, own in enumerate(ranks)]


@dataclass
class Raised:
    """Stands for the result of a rank whose function raised."""

    error: Exception
    trace: str


@dataclass
class Launch:
    """What a rank needs to initialise the world.

    With `init=False`, it replaces the rank's number.
    """

    rank: int
    size: int
    port: int
    timeout: float

    def init(self, backend="hetccl", **options):
        dist.init_process_group(
            backend,
            store=dist.TCPStore("127.0.0.1", self.port),
            rank=self.rank,
            world_size=self.size,
            timeout=timedelta(seconds=self.timeout),
            **options,
        )


def store_of(launch, prefix):
    """A new connection to the test's store, with its keys under `prefix`."""
    return dist.PrefixStore(prefix, dist.TCPStore("127.0.0.1", launch.port))


def _rank_main(pipe, launch, settings, function, arguments, init, limit):
    faulthandler.dump_traceback_later(limit - 2)
    if _forks:
        # An earlier test's garbage may hold a store, whose destructor joins a thread that is gone.
        gc.freeze()
    for name in [name for name in os.environ if name.startswith("HETCCL_")]:
        del os.environ[name]
    os.environ.update(settings, GLOO_SOCKET_IFNAME="lo", DOUBLES_RANK=str(launch.rank))
    torch.set_num_threads(1)
    try:
        doubles.install(settings.get("DOUBLES", ""))
        if init:
            launch.init()
        result = function(launch.rank if init else launch, *arguments)
    except BaseException as error:
        plain = error if isinstance(error, Exception) else AssertionError(repr(error))
        result = Raised(plain, traceback.format_exc())
    pipe.send_bytes(pickle.dumps(result))


def outcomes(function, ranks, *arguments, timeout=60, limit=90, init=True):
    """Runs a job whose ranks may fail, and returns their results and their exit codes.

    A rank's result is what `function` returned, a `Raised`, or None if the rank died. `timeout` is
    the world's timeout, and a job that takes more than `limit` fails the test; both are in seconds.
    """
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    processes, pipes, results = [], {}, [None] * len(ranks)
    try:
        for rank, settings in enumerate(ranks):
            reader, writer = _context.Pipe(duplex=False)
            launch = Launch(rank, len(ranks), store.port, timeout)
            given = (writer, launch, settings, function, arguments, init, limit)
            processes.append(_context.Process(target=_rank_main, args=given))
            processes[-1].start()
            writer.close()
            pipes[reader] = rank
        deadline = time.monotonic() + limit
        while pipes and (ready := wait(list(pipes), max(0, deadline - time.monotonic()))):
            for reader in ready:
                rank = pipes.pop(reader)
                with reader, contextlib.suppress(EOFError):
                    results[rank] = pickle.loads(reader.recv_bytes())
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in processes]
        assert None not in codes, f"ranks still run after {limit} s: {codes}\n{_traces(results)}"
        return results, codes
    finally:
        for process in processes:
            process.kill()
            process.join()


def run(function, ranks, *arguments, **options):
    """Runs a job and returns each rank's result. The test fails unless every rank exits cleanly."""
    results, codes = outcomes(function, ranks, *arguments, **options)
    assert not _traces(results), _traces(results)
    assert not any(codes), f"exit codes: {codes}"
    return results


def _traces(results):
    """The ranks' tracebacks. Each starts with its error, the part that pytest's summary shows."""
    raised = {rank: each for rank, each in enumerate(results) if isinstance(each, Raised)}
    return "\n".join(f"rank {rank}: {each.error!r}\n{each.trace}" for rank, each in raised.items())
