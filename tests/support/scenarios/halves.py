"""Scenarios for MoE's low-latency kernels, which write into the links' slots and read from them."""

import signal
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from hetccl import _core, moe
from hetccl.errors import CallTimeoutError, HetcclError, PeerError
from hetccl.executor.submit_thread import deferring
from hetccl.moe import deep_ep
from support.scenarios import graphs, meet, raises_within, synchronize
from support.scenarios.experts import (
    EXPERTS,
    MOST,
    batch,
    close,
    dense,
    expert,
    gains,
    made,
    matches_dense,
    run_experts,
)


@contextmanager
def making(group, in_slots, in_buffers=0):
    """Checks how many calls a rank with kernels makes in each way. Each has two halves."""
    with (
        mock.patch.object(_core, "half_queue", wraps=_core.half_queue) as queued,
        mock.patch.object(_core, "half_launch", wraps=_core.half_launch) as launched,
    ):
        yield
        group.check()
    if group._peers.fused:
        assert (queued.call_count, launched.call_count) == (2 * in_slots, 2 * in_buffers)


def placed(group, rank, salt=0):
    return [each.to(group.device, copy=True) for each in batch(rank, salt=salt)]


@torch.no_grad()
def layer(group, rank, salt):
    gain = gains()[list(group.local_experts)].to(group.device)
    received = group.dispatch(*placed(group, rank, salt))
    out = group.combine(run_experts(*received, gain), received.handle)
    close(out, dense(*batch(rank, salt=salt), gains()), 1e-5)


def blocks_of_several_slots(rank):
    """For three ranks. A block of three slots goes round the ring of four. A longer one cannot."""
    for nbytes, fits in ((370 << 10, True), (150 << 10, False)):
        with mock.patch.object(moe.peers, "_SLOT_BYTES", nbytes), made(mode="low_latency") as group:
            slots = -(-(MOST + 1) * 1024 // group._fixed.slot)
            assert slots == 3 if fits else slots > 4, slots
            matches_dense(group, "full")
            with making(group, in_slots=4 * fits, in_buffers=4 * (not fits)):
                layer(group, rank, 1), layer(group, rank, 2)


def every_kind_of_batch(rank):
    """For three ranks. In the second group, rank 1 has no experts."""
    uneven = [[11, 0, 5, 4, 2, 9, 8], [], [1, 3, 6, 7, 10]]
    for layout, experts in (("expert_major", EXPERTS), ("flat", uneven)):
        with made(experts, mode="low_latency", layout=layout, alignment=4) as group:
            for kind in ("random", "idle rank", "one expert", "nothing"):
                matches_dense(group, kind)


def deferred_calls(rank):
    """As while a send waits for its receiver."""
    with made(mode="low_latency") as group:
        layer(group, rank, 0)
        with making(group, 2, 1), deferring(), torch.no_grad():
            layer(group, rank, 1)
            sent = group.dispatch(*placed(group, rank), send_only=True).complete()
        assert sent.tokens.cpu().equal(group.dispatch(*placed(group, rank)).tokens.cpu())


@torch.no_grad()
def inputs_change_after_send_only(rank):
    with made(mode="low_latency") as group:
        layer(group, rank, 0)
        gain, given = gains()[list(group.local_experts)].to(group.device), placed(group, rank, 1)
        with making(group, 2):
            graphs.long_kernel()
            sent = group.dispatch(*given, send_only=True)
            for each in given:
                each.zero_()
            received = sent.complete()
            outputs = run_experts(*received, gain)
            graphs.long_kernel()
            returned = group.combine(outputs, received.handle, send_only=True)
            outputs.zero_()
            close(returned.complete(), dense(*batch(rank, salt=1), gains()), 1e-5)


@torch.no_grad()
def two_sends_wait_for_no_peer(rank):
    """Rank 0's stream gets past both of its dispatches before any peer has made one."""
    with made(mode="low_latency") as group:
        wanted = [group.dispatch(*placed(group, rank, salt)).tokens.cpu() for salt in range(2)]
        given = [placed(group, rank, salt) for salt in range(2)]
        with making(group, 1, 1):
            rank and meet("sent")
            sent = [group.dispatch(*each, send_only=True) for each in given]
            given[0][0].cpu()
            rank or meet("sent")
            for salt in (1, 0):
                assert sent[salt].complete().tokens.cpu().equal(wanted[salt])


@torch.no_grad()
def padding_left_undefined(rank):
    for mode in ("low_latency", "high_throughput"):
        with (
            made(mode=mode, alignment=4) as zeroed,
            made(mode=mode, alignment=4, zero_padding=False) as undefined,
        ):
            wanted, _, _ = zeroed.dispatch(*placed(zeroed, rank))
            rows, _, handle = undefined.dispatch(*placed(zeroed, rank))
            is_used = wanted.any(1, keepdim=True)
            assert rows.where(is_used, 0).cpu().equal(wanted.cpu()) and not is_used.all()
            tokens, ids, weights = batch(rank)
            out = undefined.combine(rows.where(is_used, torch.nan), handle)
            close(out, tokens * (weights * (ids >= 0)).sum(1, keepdim=True), 1e-5)


def the_caller_edits_the_counts(rank):
    """The backward pass of a combine lays its rows out again, and must not go by those."""
    with made(mode="low_latency", alignment=4) as group:
        found = []
        for edit in (
            lambda counts: None,
            lambda counts: counts.clamp_(max=2),
            lambda counts: counts.add_(3),
        ):
            rows, counts, handle = group.dispatch(*placed(group, rank))
            edit(counts), edit(handle.offsets)
            group.combine(rows.requires_grad_(), handle).square().sum().backward()
            found.append(rows.grad.cpu())
        assert found[0].any() and all(each.equal(found[0]) for each in found)


@torch.no_grad()
def load_is_reset_beside_a_dispatch(rank):
    with made(mode="low_latency") as group:
        sent = group.dispatch(*placed(group, rank), send_only=True)
        before = group.load(reset=True)
        sent.complete()
        chosen = torch.cat([batch(each)[1] for each in range(dist.get_world_size())])
        assert (before + group.load()).equal(chosen[chosen >= 0].bincount(minlength=EXPERTS))


@torch.no_grad()
def sums_of_the_same_tokens(rank):
    """Each rank's experts scale their rows differently, so the order of a sum shows in its bits."""
    sums = []
    for topk in (2, 3):
        with made(mode="low_latency", topk=topk) as group:
            tokens, ids, weights = placed(group, 0)
            rows, _, handle = group.dispatch(tokens, ids[:, :topk], weights[:, :topk])
            sums.append(group.combine(rows * 3.0**rank, handle).cpu().tolist())
    return sums


@torch.no_grad()
def first_calls_in_a_capture(rank):
    with made(mode="low_latency", fp8=True) as group:
        given, out = placed(group, rank), torch.empty_like(placed(group, rank)[0])

        def body():
            rows, _, handle = group.dispatch(*given)
            out.copy_(group.combine(rows, handle))

        graphs.Repeated(body, warms_up=False)()
        tokens, ids, weights = batch(rank)
        close(out, tokens * (weights * (ids >= 0)).sum(1, keepdim=True), 0.1)
    buffer = deep_ep.Buffer(dist.group.WORLD)
    buffer.low_latency_dispatch(*given[:2], MOST, EXPERTS)
    if graphs.cuda():
        longer = buffer.low_latency_dispatch, *given[:2], MOST + 1, EXPERTS
        graphs.Repeated(lambda: raises_within(1, ValueError, "shape is new", *longer), False)
    buffer.destroy()


def a_buffers_bad_arguments_and_repeated_hook(rank):
    buffer = deep_ep.Buffer(dist.group.WORLD)
    tokens, ids, weights = (each.to(buffer._peers.device) for each in batch(rank))
    seen = ids.new_zeros(EXPERTS // dist.get_world_size(), dtype=torch.int32)
    rows, counts, handle, _, hook = buffer.low_latency_dispatch(
        tokens, ids, MOST, EXPERTS, seen, use_fp8=False, return_recv_hook=True
    )
    hook(), hook()
    assert seen.cpu().equal(counts.cpu())
    for bad in (weights[1:], weights[:, 1:], torch.empty(weights.shape, device="meta")):
        raises_within(
            1, ValueError, "topk_weights", buffer.low_latency_combine, rows, ids, bad, handle
        )
    for bad in (ids[..., None], torch.empty(ids.shape, dtype=ids.dtype, device="meta")):
        raises_within(
            1, ValueError, "topk_idx", buffer.low_latency_dispatch, tokens, bad, MOST, EXPERTS
        )
    total = buffer.low_latency_combine(rows, ids, weights, handle)[0]
    rows, _, handle, *_ = buffer.low_latency_dispatch(
        tokens, ids.cpu(), MOST, EXPERTS, use_fp8=False
    )
    routed_on_host = buffer.low_latency_combine(rows, ids.cpu(), weights.cpu(), handle)[0]
    assert total.cpu().any() and routed_on_host.cpu().equal(total.cpu())
    buffer.destroy()


def deep_ep_layer_is_replayed(rank, turns=3):
    """With hooks and `zero_copy`, as vLLM decodes."""
    buffer = deep_ep.Buffer(dist.group.WORLD)
    device = buffer._peers.device
    gain = gains().chunk(dist.get_world_size())[rank][:, None].to(device)
    tokens, ids, weights = (each.to(device, copy=True) for each in batch(rank))
    out, before = torch.empty_like(tokens), torch.empty_like(tokens)

    def decode():
        rows, _, handle, _, hook = buffer.low_latency_dispatch(
            tokens, ids, MOST, EXPERTS, use_fp8=False, return_recv_hook=True
        )
        hook()
        buffer.get_next_low_latency_combine_buffer(handle).copy_(expert(rows, gain))
        _, _, hook = buffer.low_latency_combine(
            rows, ids, weights, handle, zero_copy=True, return_recv_hook=True, out=out.fill_(7)
        )
        graphs.long_kernel()
        before.copy_(out)
        hook()

    replay = graphs.Repeated(decode)
    for turn in range(1, 1 + turns):
        given = batch(rank, salt=turn)
        for static, values in zip((tokens, ids, weights), given, strict=True):
            static.copy_(values)
        (decode if turn == 2 + rank else replay)()
        close(out, dense(*given, gains()), 1e-5)
        assert before.eq(7).all()
    rows, _, handle, *_ = buffer.low_latency_dispatch(tokens, ids, MOST, EXPERTS, use_fp8=False)
    unfilled = rows, ids, weights, handle, False, True
    raises_within(1, ValueError, "get_next_low_latency", buffer.low_latency_combine, *unfilled)
    buffer.destroy()


def an_expert_overflows(rank):
    """Every token names expert 0, on rank 0, in all of its ids."""
    buffer = deep_ep.Buffer(dist.group.WORLD)
    tokens, ids, _ = (each.to(buffer._peers.device) for each in batch(rank, "full"))

    def until_it_raises():
        for _ in range(100):
            buffer.low_latency_dispatch(tokens, ids * 0, MOST, EXPERTS)[1].cpu()

    error = PeerError if rank else ValueError
    raises_within(20, error, "expert of rank 0 .* has no room", until_it_raises)
    buffer.destroy()


def _replayed_layer(group, rank):
    given = placed(group, rank)

    @torch.no_grad()
    def body():
        rows, _, handle = group.dispatch(*given)
        group.combine(rows, handle)

    return graphs.Repeated(body)


def a_peer_stops_in_mid_replay(rank, how):
    group = made(mode="low_latency", timeout=timedelta(seconds=8))
    replay = _replayed_layer(group, rank)
    with graphs.rank_1_stops(rank, how):
        error, seconds = (PeerError, 4) if how == signal.SIGKILL else (CallTimeoutError, 16)
        raises_within(seconds, error, "rank 1", graphs.until_it_raises, replay)
    assert torch.ones(3, device=group.device).sum().item() == 3
    dist.destroy_process_group()
    return "raised"


def a_launch_behind_torchs_back(rank):
    with made(mode="low_latency") as group:
        replay = _replayed_layer(group, rank)
        replay()
        synchronize()
        meet()
        rank or graphs.launch_unannounced(replay.graph)
        raises_within(5, HetcclError, "other way than", graphs.until_it_raises, group.check)
