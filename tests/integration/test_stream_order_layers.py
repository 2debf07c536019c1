"""The order of device work in hetccl.kv, moe and balance, against doubles that run late."""

import pytest
import torch
import torch.distributed as dist
from support.doubles import device, streams
from support.harness import layout, on_doubles, run, running_late
from support.scenarios import caches, experts, same
from support.scenarios.stream_order import data, produced, turns

from hetccl.balance import stopwatch
from hetccl.moe import deep_ep_events

pytestmark = pytest.mark.slow

RANKS = running_late(on_doubles(layout("ab"), "cuda:1 cuda:2"))


def kv_behind_long_kernels(rank, folder):
    """Each layer is computed late, and each cached layer lands in memory that is still in use."""
    prompts = [(40, "auto"), (80, "prefill"), (120, "decode")]
    with caches.connect(folder) as connector:
        if rank:
            assert caches.accept_all(connector) == [length for length, _ in prompts]
            return
        for length, path in prompts:
            tokens = caches.prompt(length)
            layers = caches.kv_of(tokens)
            sources = [rows.to(connector.device) for rows in layers]
            streams.long_kernel()
            with connector.start_load(tokens, decode=1, path=path) as request:
                assert request.cached == length - 40
                loaded = []
                for layer, rows in enumerate(sources):
                    streams.long_kernel()
                    loaded.append(request.wait_for_layer(layer).clone())
                    request.save_layer(layer, rows[request.cached :].clone())
                request.wait_for_saves(note={"length": length})
            for got, rows in zip(loaded, layers, strict=True):
                same(got, rows[: length - 40])
        caches.assert_idle(connector)


def test_kv_is_copied_after_its_producer_and_before_its_consumer(tmp_path):
    run(kv_behind_long_kernels, RANKS, tmp_path, timeout=10)


def dispatches_on_two_streams(rank):
    """The second takes the buffers that the first has yet to read on its own stream."""
    with experts.made(mode="low_latency") as group:
        batches = [[t.to(group.device) for t in experts.batch(rank, salt=s)] for s in range(2)]
        wanted = [group.dispatch(*batch)[0].cpu() for batch in batches]
        one, other = streams.Stream(), streams.Stream()
        with streams.on_stream(one):
            sent = group.dispatch(*batches[0], send_only=True)
            streams.long_kernel()
            first = sent.complete()
        with streams.on_stream(other):
            second = group.dispatch(*batches[1])
        streams.synchronize()
        same(first[0], wanted[0])
        same(second[0], wanted[1])


def test_low_latency_buffers_pass_from_one_stream_to_another():
    run(dispatches_on_two_streams, RANKS, timeout=10)


def waits_for_a_deep_ep_event(rank):
    runtime = device.runtime("nvidia", is_initialized=lambda: True)
    accelerator = device.Overlay(None, current_accelerator=lambda: torch.device("cuda"))
    deep_ep_events.torch = device.Overlay(torch, accelerator=accelerator, cuda=runtime)
    streams.set_card(streams.own_card())
    streams.Stream.device = dist.group.WORLD.communicator.device
    for salt, slow in turns(rank):
        tensor, event = produced(rank, salt, slow), deep_ep_events.EventHandle()
        with streams.on_stream(streams.Stream()):
            deep_ep_events.EventOverlap(event).current_stream_wait()
            same(tensor, data(rank, salt))


def test_deep_eps_event_orders_another_stream():
    run(waits_for_a_deep_ep_event, RANKS[:1])


def times_a_kernel(rank):
    """The clock is one that only the kernel moves."""
    clock = [0.0]

    def kernel():
        streams.long_kernel()
        streams.launch(streams.thread.stream, clock.append, 7.0)

    stopwatch.perf_counter = lambda: clock[-1]
    stopwatch.torch = device.Overlay(torch, get_device_module=lambda place: streams)
    return stopwatch.Stopwatch(dist.group.WORLD.communicator.device).time(kernel)


def test_the_stopwatch_counts_work_that_is_still_queued():
    assert run(times_a_kernel, RANKS[:1]) == [7.0]
