"""Scenarios for hetccl.moe, and the dense computation that their results are compared with."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist

import hetccl
from hetccl import moe
from hetccl.c10d.gathering import member_of
from support.scenarios import raises_within

EXPERTS, TOPK, HIDDEN, MOST = 12, 3, 256, 40
MODES = "high_throughput", "low_latency"
TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def batch(rank, kind="random", salt=0, dtype=torch.float32, hidden=HIDDEN):
    seeded = torch.Generator().manual_seed(100 * salt + rank)
    count = {"random": MOST - 7 * rank, "idle rank": 9 * (rank != 1), "nothing": 0}.get(kind, MOST)
    tokens = torch.randn(count, hidden, generator=seeded).to(dtype)
    # The last expert gets no token.
    weights, ids = torch.rand(count, EXPERTS - 1, generator=seeded).topk(TOPK)
    ids[torch.rand(ids.shape, generator=seeded) < 0.2] = -1
    if kind == "one expert":
        ids[:] = torch.tensor([-1, 4, -1])
    return tokens, ids, weights


def gains(hidden=HIDDEN):
    return torch.randn(EXPERTS, hidden, generator=torch.Generator().manual_seed(7))


def expert(rows, gain):
    return (rows.float() * gain).tanh().to(rows.dtype)


def dense(tokens, ids, weights, gain):
    return (expert(tokens[:, None], gain[ids]) * (weights * (ids >= 0))[..., None]).sum(1)


def run_experts(rows, counts, handle, gain):
    if handle.offsets is None:
        ids = handle.ids
        assert counts.tolist() == [int((ids == e).sum()) for e in range(len(gain))]
        outputs = expert(rows[:, None], torch.cat([gain, gain.new_zeros(1, rows.shape[1])])[ids])
        return (outputs * handle.weights[..., None]).sum(1).to(rows.dtype)
    parts, starts = list(rows.tensor_split(handle.offsets[1:].tolist())), handle.offsets.tolist()
    for index, count in enumerate(counts.tolist()):
        assert not parts[index][count:].any() and parts[index][:count].any(1).all()
        assert starts[index + 1] - starts[index] in (count, count + -count % 4)
        parts[index] = expert(parts[index], gain[index])
    assert not parts[-1].any()
    return torch.cat(parts)


def close(found, wanted, tolerance):
    scale = wanted.abs().max().item() if wanted.numel() else 0
    torch.testing.assert_close(found.cpu().float(), wanted.float(), rtol=0, atol=tolerance * scale)


def matches_dense(group, kind, dtype=torch.float32, hidden=HIDDEN, tolerance=None, parent=None):
    parent, tolerance = member_of(parent), tolerance or TOLERANCE[dtype]
    rank, own = parent.rank(), list(group.local_experts)
    batches = [batch(r, kind, 1, dtype, hidden) for r in range(parent.size())]
    probes = [batch(r, kind, 2, hidden=hidden)[0] for r in range(len(batches))]
    tokens, ids, weights = (each.to(group.device, copy=True) for each in batches[rank])
    gain, whole = gains(hidden)[own].to(group.device), gains(hidden).requires_grad_()
    leaves = [each.requires_grad_() for each in (tokens, weights, gain)]
    rows, counts, handle = group.dispatch(tokens, ids, weights)
    out = group.combine(run_experts(rows, counts, handle, gain), handle)
    (out * probes[rank].to(group.device)).sum().backward()

    wanted = [dense(t.requires_grad_(), i, w.requires_grad_(), whole) for t, i, w in batches]
    sum((each * probe).sum() for each, probe in zip(wanted, probes, strict=True)).backward()
    close(out.detach(), wanted[rank].detach(), tolerance)
    gradients = batches[rank][0].grad, batches[rank][2].grad, whole.grad[own]
    for leaf, gradient in zip(leaves, gradients, strict=True):
        close(leaf.grad if leaf.numel() else leaf.detach(), gradient, tolerance)
    chosen = torch.cat([each[1].flatten() for each in batches])
    assert (
        group.load(reset=True).tolist() == chosen[chosen >= 0].bincount(minlength=EXPERTS).tolist()
    )


def made(experts=EXPERTS, **options):
    shape = {"hidden": HIDDEN, "topk": TOPK, "max_tokens": MOST, "dtype": torch.float32}
    return moe.Group(experts, **{**shape, **options})


def every_case(rank):
    # Two chunks and more, from these few tokens.
    moe.hops._HOST_CHUNK_BYTES = moe.hops._DEVICE_CHUNK_BYTES = 8 << 10
    ranks = dist.get_world_size()
    uneven = [[11, 0, 5, 4, 2, 9, 8], *[[]] * (ranks - 2), [1, 3, 6, 7, 10]]
    for mode in MODES:
        for layout, experts in (("expert_major", EXPERTS), ("flat", uneven)):
            with made(experts, mode=mode, layout=layout, alignment=4) as group:
                for kind in ("random", "idle rank", "one expert", "nothing", "full"):
                    matches_dense(group, kind)
        for dtype, hidden in ((torch.bfloat16, 2176), (torch.float16, 128), (torch.float32, 5)):
            with made(uneven, mode=mode, dtype=dtype, hidden=hidden) as group:
                matches_dense(group, "random", dtype, hidden)
        with made(mode=mode, fp8=True, multiprocessors=2) as group:
            matches_dense(group, "random", tolerance=0.15)
        several_handles(rank, mode)
        without_gradients_on_one_rank(rank, mode)
        in_fp8(rank, mode)


def several_handles(rank, mode):
    with made(mode=mode) as group:
        gain = gains()[list(group.local_experts)].to(group.device)
        batches = [batch(rank, salt=salt) for salt in range(3)]
        placed = [[each.to(group.device) for each in own] for own in batches]
        sent = [group.dispatch(*own, send_only=True) for own in placed[:2]]
        if mode == "low_latency":
            raises_within(1, ValueError, "calls in flight", group.dispatch, *placed[2])
        first, second = (each.complete() for each in reversed(sent))
        again = group.dispatch(placed[2][0], handle=second.handle)
        weighed = group.dispatch(placed[2][0], None, placed[2][2], handle=first.handle)
        (x0, ids0, w0), (x1, ids1, w1), (x2, _, w2) = batches
        cases = (
            (first, x1, ids1, w1),
            (second, x0, ids0, w0),
            (again, x2, ids0, w0),
            (weighed, x2, ids1, w2),
        )
        for received, *own in cases:
            out = group.combine(run_experts(*received, gain), received.handle, send_only=True)
            close(out.complete(), dense(*own, gains()), 1e-5)


def without_gradients_on_one_rank(rank, mode):
    """Rank 1 has no tokens, and passes tensors that need no gradient, whatever its peers' need."""
    ranks = dist.get_world_size()
    # In the second, it also has no experts.
    for experts in (EXPERTS, [EXPERTS, *[0] * (ranks - 1)]):
        with made(experts, mode=mode) as group:
            for needs in ("tokens weights", "tokens", "weights", "experts"):
                idle_rank_matches_dense(group, rank, needs, is_cached=False)
                idle_rank_matches_dense(group, rank, needs, is_cached=True)


def idle_rank_matches_dense(group, rank, needs, is_cached):
    batches = [batch(r, "idle rank") for r in range(dist.get_world_size())]
    own, whole = list(group.local_experts), gains().requires_grad_()
    gain = gains()[own].to(group.device).requires_grad_(needs == "experts")
    tokens, ids, weights = (each.to(group.device, copy=True) for each in batches[rank])
    if is_cached:
        with torch.no_grad():
            earlier = group.dispatch(-tokens, ids, weights).handle
    tokens.requires_grad_(rank != 1 and "tokens" in needs)
    weights.requires_grad_(rank != 1 and "weights" in needs)
    if is_cached:
        given = weights if "weights" in needs else None
        rows, counts, handle = group.dispatch(tokens, None, given, handle=earlier)
    else:
        rows, counts, handle = group.dispatch(tokens, ids, weights)
    assert rows.requires_grad == (needs != "experts")
    outputs = run_experts(rows, counts, handle, gain) if own else torch.zeros_like(rows)
    group.combine(outputs, handle).square().sum().backward()

    wanted = [dense(t.requires_grad_(), i, w.requires_grad_(), whole) for t, i, w in batches]
    torch.cat(wanted).square().sum().backward()
    gradients = batches[rank][0].grad, batches[rank][2].grad, whole.grad[own]
    for leaf, gradient in zip((tokens, weights, gain), gradients, strict=True):
        if leaf.requires_grad and leaf.numel():
            close(leaf.grad, gradient, 1e-5)


def with_another_handle(rank, mode, call, odd):
    """Rank `odd` passes another handle than its peers. Both route alike, so no size differs."""
    with made(mode=mode, timeout=timedelta(seconds=10)) as group:
        tokens, ids, weights = (each.to(group.device) for each in batch(rank, "full"))
        both = [group.dispatch((tokens + n).requires_grad_(), ids, weights) for n in range(2)]
        outs = [group.combine(rows, handle) for rows, _, handle in both]
        rows, _, handle = both[rank == odd]
        calls = {
            "combine": lambda: group.combine(rows, handle, send_only=True).complete(),
            "dispatch": lambda: group.dispatch(tokens, handle=handle),
            "backward": lambda: outs[rank == odd].sum().backward(),
            # Both send rows of one size with one handle.
            "backward or dispatch": lambda: (
                outs[0].sum().backward()
                if rank == odd
                else group.dispatch(tokens, handle=both[0].handle)
            ),
        }
        is_a_mismatch(calls[call], group.check)
        dist.barrier()


def is_a_mismatch(call, check):
    """Expects MismatchError: from `call` on a CPU rank, and from a later `check` on a device."""
    on_a_device = dist.group.WORLD.communicator.on_device

    def until_told():
        dist.barrier()  # Or a rank that is still in an earlier call would raise there.
        call()
        deadline = time.monotonic() + 5
        while on_a_device and time.monotonic() < deadline:
            check()
            time.sleep(0.02)

    words = r"ranks disagree.*rank \d called .*handle"
    raises_within(5, hetccl.errors.MismatchError, words, until_told)


def every_mismatch(rank):
    for mode in MODES:
        for odd, call in enumerate(("combine", "dispatch", "backward", "backward or dispatch")):
            with_another_handle(rank, mode, call, odd % dist.get_world_size())


def in_fp8(rank, mode):
    """Each rank receives its peers' tokens in its own FP8 format, whatever format the peers use."""
    for dtype in (torch.bfloat16, torch.float32):
        with made(mode=mode, layout="flat", fp8=True, dtype=dtype) as group:
            batches = [batch(r, dtype=dtype) for r in range(dist.get_world_size())]
            for tokens, _, _ in batches:
                tokens[:, :128] *= 1000
                tokens[:, 130:133] = torch.tensor([0, -0.0, -1e-9])
            given = [each.to(group.device) for each in batches[rank]]
            (values, scales), *_ = group.dispatch(*given, dequantise=False)
            numbers, *_ = group.dispatch(*given)
            here = torch.tensor(group.local_experts)
            wanted = torch.cat([t[torch.isin(ids, here).any(1)] for t, ids, _ in batches]).float()
            found = values.cpu().float() * scales.cpu().repeat_interleave(128, 1)
            assert found.to(dtype).equal(numbers.cpu()) and not found[len(wanted) :].any()
            error = (found[: len(wanted)] - wanted).abs()
            assert (
                error
                <= wanted.abs() / 16 + scales.cpu()[: len(wanted)].repeat_interleave(128, 1) / 512
            ).all()
            assert error.any()
    return values.dtype


def bad_input(rank, mode, fault, id_dtype=torch.int64):
    """Rank 1 passes too many tokens, if `fault` is "many", or else the expert id `fault`."""
    group, (tokens, ids, weights) = made(mode=mode), batch(rank, "full")
    ids = ids.to(id_dtype)
    dist.barrier()
    if rank == 1 and fault == "many":
        tokens, ids, weights = (torch.cat([each, each[:1]]) for each in (tokens, ids, weights))
    elif rank == 1:
        ids[5, 1] = fault

    def layer():
        rows, _, handle = group.dispatch(
            *(each.to(group.device) for each in (tokens, ids, weights))
        )
        out = group.combine(rows, handle)
        assert rank != 1 or out[5].isnan().any()
        group.load()

    words = (
        "has 41 tokens, but 40"
        if fault == "many"
        else f"has the expert id {fault}; ids are 0 to 11"
    )
    is_told = mode == "low_latency" and rank != 1
    raises_within(
        20, hetccl.errors.PeerError if is_told else ValueError, f"rank 1 on .* {words}", layer
    )
    if mode == "high_throughput":
        matches_dense(group, "random")
    group.close()


def every_fault(rank):
    for mode in MODES:
        for fault in (EXPERTS, -2, 1 << 40, -(1 << 63), "many"):
            bad_input(rank, mode, fault)
        bad_input(rank, mode, -(1 << 31), torch.int32)
    raises_within(
        20,
        ValueError,
        "hidden=256 on rank 0 .* but 128 on rank 1",
        lambda: made(hidden=256 >> (rank == 1)),
    )
