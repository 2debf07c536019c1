"""Endpoints in processes of their own: on doubles of devices, and with peers that freeze or die."""

import os
import re
import signal
import threading
import time
from collections import defaultdict
from pathlib import Path

import pytest
from support.doubles import needs_vendor, streams
from support.doubles.fibers import with_fused_kernels
from support.doubles.nics import with_nics
from support.doubles.nvrtc import needs_compiler
from support.harness import each_with, layout, on_doubles, outcomes, run, running_late, store_of
from support.scenarios import paged
from support.scenarios.paged import TOKENS, WIDE_MODEL, Form, carry_out, keys_of, succeed

from hetccl import kv
from hetccl.kv.engine.copiers import DeviceCopier

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive


def gpus(devices, transport="auto", has_kernels=True):
    """Two ranks on doubles that run late, so that only streams and events order their work."""
    ranks = running_late(on_doubles(layout("ab", transport=transport), devices))
    ranks = each_with(ranks, {"DOUBLES_HCCS": "1"})
    architectures = ["gfx942" if "rocm" in each else "sm_90" for each in devices.split()]
    return with_fused_kernels(ranks, " ".join(architectures)) if has_kernels else ranks


def ways(stats):
    """How a receiver's KV came: its links, whether it read in place, and whether it staged."""
    counts = stats["bytes_read_in_place"], stats["host_staged_bytes"]
    assert set(counts) <= {0, stats["bytes_received"]}
    return [*stats["links"].values()], *map(bool, counts)


@needs_compiler
@pytest.mark.parametrize("is_shareable", [True, False])
def test_device_pages_reach_device_pages_over_ipc_with_no_byte_staged(is_shareable):
    ranks = gpus("cuda:0 cuda:1")
    sent, received = run(paged.fetch_between, ranks, paged.UNLIKE[:1], is_shareable, init=False)
    assert ways(received[0]) == (([], True, False) if is_shareable else (["ipc"], False, False))
    assert sent[0]["host_staged_bytes"] == 0


@needs_compiler
@needs_vendor("hip")
def test_device_pages_reach_another_vendors_over_rdma_with_no_byte_staged(tmp_path):
    ranks = with_nics(gpus("cuda:0 rocm:1", "rdma"), tmp_path, needs_flush=[False, True])
    sent, received = run(paged.fetch_between, ranks, paged.UNLIKE[1:2], init=False)
    assert ways(received[0]) == (["rdma"], False, False)
    assert sent[0]["host_staged_bytes"] == 0


def test_a_device_without_kernels_uses_torchs_and_counts_what_it_stages():
    ranks = gpus("cuda:0 cuda:1", "tcp", has_kernels=False)
    sent, received = run(paged.fetch_between, ranks, paged.UNLIKE[1:2], init=False)
    assert ways(received[0]) == (["tcp"], False, True)
    assert sent[0]["host_staged_bytes"] == sent[0]["bytes_sent"]


@needs_compiler
@pytest.mark.parametrize(
    ("devices", "has_kernels"),
    [
        ("cuda:0 cuda:1", True),
        pytest.param("cuda:0 cuda:1", False, marks=exhaustive),
        pytest.param("ascend:0 ascend:1", False, marks=[exhaustive, needs_vendor("torch_npu")]),
    ],
)
def test_devices_save_and_load_on_both_read_paths(tmp_path, devices, has_kernels):
    ranks = gpus(devices, has_kernels=has_kernels)
    (forwarded, _), (read, stats) = run(
        paged.both_read_paths, ranks, paged.UNLIKE[1], tmp_path, init=False
    )
    assert (6 * forwarded, [*stats["links"].values()]) == (5 * read, ["ipc"])


@exhaustive
@needs_vendor("hip")
@needs_vendor("torch_npu")
@pytest.mark.parametrize(
    ("devices", "transport", "has_kernels"),
    [
        ("cuda:0 cuda:0", "ipc", True),
        ("cuda:0 cuda:1", "ipc", False),
        ("rocm:0 rocm:1", "ipc", True),
        ("cuda:0 cpu", "shm", True),
        ("cpu rocm:0", "tcp", True),
        ("ascend:0 ascend:1", "ipc", False),
        ("ascend:0 cuda:1", "shm", False),
    ],
)
def test_every_form_on_every_kind_of_device(devices, transport, has_kernels):
    ranks = gpus(devices, transport, has_kernels)
    run(paged.fetch_between, ranks, paged.UNLIKE, init=False, limit=300)


@exhaustive
def test_the_scenario_for_real_gpus(tmp_path):
    run(paged.on_two_devices_of_one_host, gpus("cuda:0 cuda:0"), tmp_path, init=False, limit=300)


@exhaustive
def test_torchs_operations_convert_as_the_kernel_does():
    ranks = gpus("cuda:0 cuda:1", has_kernels=False)
    run(paged.converts_every_number, ranks, paged.CONVERSIONS, init=False, limit=300)


def test_two_endpoints_of_one_process_map_nothing_and_a_capture_is_refused():
    run(paged.within_one_process, running_late(on_doubles(layout("a"), "cuda:0")), init=False)


def bytes_kept_for_plans(launch, folder):
    worker = paged.Worker(launch, form := Form())
    cache = worker.cache
    with worker.held, cache.open(store=paged.store_for(folder, form)) as endpoint:
        cache.hold(0)
        succeed(carry_out(endpoint, kv.Save("", cache.blocks(0), range(192), keys_of(0))))
        (table,) = endpoint._loop.copier._tables.values()
        return table.on_device.nbytes, table.array.nbytes


@needs_compiler
def test_a_plan_keeps_no_transfers_block_table_on_the_device(tmp_path):
    ((kept, needed),) = run(bytes_kept_for_plans, gpus("cuda:0 cuda:1")[:1], tmp_path, init=False)
    assert kept == needed


class Gates:
    """Holds streams up until the host asks about them. Work that nobody awaits thus never runs."""

    def __init__(self):
        self._closed, self.open_on_query = defaultdict(list), True
        record, query = streams.Event.record, streams.Event.query
        synchronize = streams.Stream.synchronize

        def recording(event, stream):
            event.stream = stream
            record(event, stream)

        def querying(event):
            if not (is_done := query(event)) and self.open_on_query:
                self.open(event.stream)
            return is_done

        def synchronizing(stream):
            self.open(stream)
            synchronize(stream)

        streams.Event.record, streams.Event.query = recording, querying
        streams.Stream.synchronize = synchronizing

    def hold_current_stream(self):
        self._closed[streams.thread.stream].append(gate := threading.Event())
        streams.wait_until(streams.thread.stream, gate.is_set)

    def open(self, *chosen):
        for stream in chosen or list(self._closed):
            for gate in self._closed.pop(stream, ()):
                gate.set()


def keep_the_streams_order(launch, folder):
    worker = paged.Worker(launch, form := Form(model=((1, 4, 4),)))
    cache, tokens, gates = worker.cache, range(192), Gates()
    copy, has_copied = DeviceCopier.copy, threading.Event()

    def copy_late(*arguments):
        gates.hold_current_stream()
        copy(*arguments)
        has_copied.set()

    DeviceCopier.copy = copy_late
    with cache.open(store=paged.store_for(folder, form)) as endpoint:
        cache.expect(0)
        computed = cache.mirror.to(endpoint.device)
        gates.hold_current_stream()
        cache.buffer.copy_(computed)
        succeed(carry_out(endpoint, kv.Save("", cache.blocks(0), tokens, keys_of(0))))
        cache.buffer.zero_(), cache.mirror.zero_()
        succeed(carry_out(endpoint, kv.Load("", cache.blocks(0), tokens, keys_of(0))))
        cache.expect(0, tokens)
        cache.check()
        gates.open_on_query = False
        has_copied.clear()
        endpoint.submit([kv.Load("", cache.blocks(1), tokens, keys_of(0))])
        has_copied.wait()
    cache.buffer.copy_(cache.mirror)
    gates.open()
    streams.synchronize()
    cache.check()


def test_an_endpoint_copies_after_the_callers_work_and_before_a_result_or_its_close(tmp_path):
    ranks = running_late(on_doubles(layout("a"), "cuda:0"))
    run(keep_the_streams_order, ranks, tmp_path, init=False)


def outlive_a_peer(launch, form):
    """Rank 0 fetches from rank 1, which it freezes, thaws and kills, and from rank 2."""
    os.environ.update(paged.SETTINGS)
    store, cache = store_of(launch, "kv"), paged.Cache(form)
    with cache.open() as endpoint:
        if launch.rank:
            cache.hold(0, 1, 2, 3)
            endpoint.submit(kv.Offer(str(n), cache.blocks(n), range(TOKENS)) for n in range(4))
            store.set(str(launch.rank), f"{os.getpid()} {endpoint.address}")
            return store.wait(["done"])
        (pid, victim), (_, other) = (store.get(rank).decode().split(" ", 1) for rank in "12")

        def fetch(request, source):
            return kv.Fetch(str(request), cache.blocks(request), range(TOKENS), [source])

        def arrives(request, source):
            succeed(carry_out(endpoint, fetch(request, source)))
            cache.expect(request)
            cache.check()

        def fails(transfer):
            (result,) = paged.results_of(endpoint, transfer)
            assert result.bad_blocks == transfer.blocks
            return result.error

        def freeze():
            os.kill(int(pid), signal.SIGSTOP)
            tasks = Path(f"/proc/{pid}/task")
            while any("\nState:\tT" not in each.read_text() for each in tasks.glob("*/status")):
                time.sleep(0.01)

        arrives(0, victim)
        freeze()
        endpoint.submit([stuck := fetch(1, victim)])
        arrives(2, other)
        # Only this fetch gets a short timeout, which a busy machine cannot make the others miss.
        endpoint._loop.timeout = 0.1
        errors, endpoint._loop.timeout = [fails(stuck)], paged.PATIENCE.total_seconds()
        os.kill(int(pid), signal.SIGCONT)
        arrives(3, victim)
        freeze()
        endpoint.submit([stuck := fetch(2, victim)])
        arrives(0, other)
        os.kill(int(pid), signal.SIGKILL)
        errors.append(fails(stuck))
        arrives(1, other)
        store.set("done", "")
        return errors


@pytest.mark.parametrize(
    "form",
    [Form(), pytest.param(Form(model=WIDE_MODEL), marks=exhaustive)],
    ids=["through slots", "in place"],
)
def test_a_peer_that_freezes_returns_and_dies_fails_only_the_fetches_that_need_it(form):
    (errors, *_), codes = outcomes(outlive_a_peer, layout("abc"), form, init=False)
    assert codes == [0, -signal.SIGKILL, 0]
    assert isinstance(errors, list), errors
    assert re.fullmatch(r"the KV endpoint at .* has not answered for 0\.1 s", errors[0])
    assert re.fullmatch("the KV endpoint at .* was lost: .*", errors[1])
