"""The calls that Megatron and vLLM make to DeepEP, run against hetccl's `deep_ep.Buffer`."""

import os
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import hetccl
from hetccl.errors import HetcclError
from hetccl.moe import deep_ep
from support.scenarios import raises_within
from support.scenarios.experts import (
    EXPERTS,
    MOST,
    TOPK,
    batch,
    close,
    dense,
    expert,
    gains,
    is_a_mismatch,
)


def megatron(rank):
    """Runs Megatron's own token dispatcher, unmodified."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    deep_ep.install()
    from megatron.core.transformer.moe.token_dispatcher import MoEFlexTokenDispatcher
    from megatron.core.transformer.transformer_config import TransformerConfig

    ranks, device = dist.get_world_size(), hetccl.stats()["device"]
    own = list(range(EXPERTS))[rank * EXPERTS // ranks :][: EXPERTS // ranks]
    config = TransformerConfig(
        num_layers=1, hidden_size=256, num_attention_heads=4, num_moe_experts=EXPERTS,
        moe_router_topk=TOPK, moe_token_dispatcher_type="flex", expert_model_parallel_size=ranks,
        moe_flex_dispatcher_backend="deepep", moe_ffn_hidden_size=8, add_bias_linear=False,
    )  # fmt: skip
    groups = SimpleNamespace(
        ep=dist.group.WORLD, tp_ep=dist.group.WORLD, expt_tp=dist.new_subgroups(1)[0]
    )
    dispatcher = MoEFlexTokenDispatcher(len(own), own, config, groups)
    tokens, logits = batch(rank)[0], batch(rank, salt=1)[0][:, :EXPERTS]
    leaves = [each.to(device, copy=True).requires_grad_() for each in (tokens, logits)]
    weights, ids = leaves[1].softmax(1).topk(TOPK)
    probs = torch.zeros_like(leaves[1]).scatter(1, ids, weights)
    rows, probs = dispatcher.dispatch_preprocess(leaves[0], probs > 0, probs)
    rows, counts, probs = dispatcher.dispatch_postprocess(*dispatcher.token_dispatch(rows, probs))
    rows = expert(rows, gains()[own].repeat_interleave(counts, 0).to(device)) * probs[:, None]
    out = dispatcher.combine_postprocess(
        dispatcher.token_combine(dispatcher.combine_preprocess(rows))
    )
    out.square().sum().backward()

    weights, ids = logits.requires_grad_().softmax(1).topk(TOPK)
    wanted = dense(tokens.requires_grad_(), ids, weights, gains())
    wanted.square().sum().backward()
    for found, right in (
        (out, wanted),
        (leaves[0].grad, tokens.grad),
        (leaves[1].grad, logits.grad),
    ):
        close(found.detach(), right.detach(), 1e-5)


def like_vllm(launch):
    launch.init("gloo")
    ranks, rank, hidden = launch.size, launch.rank, 512
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(MOST, hidden, ranks, EXPERTS)
    buffer = deep_ep.Buffer(
        group=dist.new_group(backend="gloo"), num_nvl_bytes=0, num_rdma_bytes=size,
        low_latency_mode=True, num_qps_per_rank=3, allow_mnnvl=False, explicitly_destroy=True,
    )  # fmt: skip
    device, gain = buffer._peers.device, gains(hidden).chunk(ranks)[rank]
    given = batch(rank, dtype=torch.bfloat16, hidden=hidden)
    tokens, ids, weights = (each.to(device) for each in given)
    wanted, seen = (
        dense(*given, gains(hidden)),
        torch.zeros(len(gain), dtype=torch.int32, device=device),
    )
    for use_fp8, packed in ((False, False), (True, False), (True, True)):
        rows, counts, handle, _, hook = buffer.low_latency_dispatch(
            tokens, ids, MOST, EXPERTS, seen, use_fp8=use_fp8, round_scale=packed,
            use_ue8m0=packed, async_finish=False, return_recv_hook=True,
        )  # fmt: skip
        hook()
        if use_fp8:
            values, scales = rows
            assert scales.stride(1) == 1
            scales = (
                2.0 ** (scales.reshape(-1).view(torch.uint8).float() - 127) if packed else scales
            )
            rows = (
                values.float() * scales.reshape(*values.shape[:2], -1).repeat_interleave(128, 2)
            ).bfloat16()
        assert rows.shape == (len(gain), ranks * MOST, hidden)
        rows = expert(rows, gain[:, None].to(device))
        for index, count in enumerate(counts.tolist()):
            rows[index, count:] = torch.nan
        out = torch.empty_like(tokens)
        buffer.low_latency_combine(rows, ids, weights, handle, return_recv_hook=True, out=out)[2]()
        close(out, wanted, 0.15 if use_fp8 else 0.03)
    assert seen.equal(3 * counts)

    by_rank, _, by_expert, is_in, event = buffer.get_dispatch_layout(ids, EXPERTS, buffer.capture())
    assert by_expert.sum() == (ids >= 0).sum() and by_rank.equal(is_in.sum(0).int())
    pair = tokens.to(torch.float8_e4m3fn), torch.full((len(tokens), 4), 2.0, device=device)
    (values, scales), local, received, listed, handle, event = buffer.dispatch(
        x=pair, num_tokens_per_rank=by_rank, is_token_in_rank=is_in, topk_idx=ids,
        num_tokens_per_expert=by_expert, topk_weights=weights, expert_alignment=4,
        previous_event=event, async_finish=True,
    )  # fmt: skip
    event.current_stream_wait()
    assert listed == (counts + -counts % 4).tolist() and not received[local < 0].any()
    rows = values.float() * scales[:, :1] / 2
    rows = (expert(rows[:, None], gain.to(device)[local]) * received[..., None]).sum(1)
    out, summed, _ = buffer.combine(x=rows.bfloat16(), handle=handle, topk_weights=received)
    close(out, wanted, 0.15)
    close(summed, given[2] * (given[1] >= 0), 1e-6)
    buffer.destroy()
    dist.destroy_process_group()


def like_vllms_managers(rank):
    """The arguments of vLLM 0.36's managers, two micro-batches at once, and its fault handling."""
    shared = {"group": dist.group.WORLD, "num_nvl_bytes": 1 << 30, "explicitly_destroy": True}
    low_latency = {
        **shared, "num_rdma_bytes": 0, "low_latency_mode": True, "num_qps_per_rank": 4,
        "allow_nvlink_for_low_latency_mode": True, "allow_mnnvl": False,
    }  # fmt: skip
    with pytest.raises(ValueError, match="enable_shrink"):
        deep_ep.Buffer(**low_latency, enable_shrink=True)
    buffer = deep_ep.Buffer(**low_latency, enable_shrink=False)
    assert weakref.ref(buffer)() is buffer
    gain = gains().chunk(dist.get_world_size())[rank]
    batches = [batch(rank, kind, dtype=torch.bfloat16) for kind in ("random", "idle rank")]
    tokens, ids, weights = batches[0]
    fp8, scales = tokens.to(torch.float8_e4m3fn), torch.ones(len(tokens), 2)
    for words, call in {
        "use_nvfp4": lambda: buffer.low_latency_dispatch(
            tokens, ids, MOST, EXPERTS, use_nvfp4=True, x_global_scale=scales[0, 0]
        ),
        "update_mask_buffer cannot mask rank 1": lambda: buffer.low_latency_update_mask_buffer(
            1, True
        ),
        "get_local_buffer_tensor cannot": lambda: buffer.get_local_buffer_tensor(torch.int8, (4,)),
        "x is torch.int8": lambda: buffer.dispatch((tokens.char(), scales)),
        "scales of torch.uint8": lambda: buffer.dispatch((fp8, scales.byte())),
        "scales of torch.int32": lambda: buffer.dispatch((fp8, scales.int())),
    }.items():
        with pytest.raises(ValueError, match=words):
            call()

    flags = {"async_finish": False, "return_recv_hook": True}
    unquantised = {"use_fp8": False, "round_scale": False, "use_ue8m0": False}
    dispatched = [
        buffer.low_latency_dispatch(*each[:2], MOST, EXPERTS, **unquantised, **flags)
        for each in batches
    ]
    combined = []
    for (rows, _, handle, _, hook), given in zip(dispatched, batches, strict=True):
        hook()
        outputs, out = expert(rows, gain[:, None]), torch.empty_like(given[0])
        combined.append(
            buffer.low_latency_combine(
                outputs, *given[1:], handle, zero_copy=False, out=out, **flags
            )
        )
    buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
    buffer.low_latency_clean_mask_buffer()
    buffer.low_latency_update_mask_buffer(1, False)
    buffer.low_latency_query_mask_buffer(mask := torch.ones(buffer.group_size, dtype=torch.int32))
    assert not mask.any()
    for (out, _, hook), given in zip(combined, batches, strict=True):
        hook()
        close(out, dense(*given, gains()), 0.03)

    buffer = deep_ep.Buffer(**shared, num_rdma_bytes=0, low_latency_mode=False, num_qps_per_rank=1)
    deep_ep.Buffer.set_num_sms(20)
    streams = {"previous_event": buffer.capture(), "allocate_on_comm_stream": False}
    dispatched = []
    for tokens, ids, weights in batches:
        by_rank, by_node, by_expert, is_in, _ = buffer.get_dispatch_layout(
            topk_idx=ids, num_experts=EXPERTS, async_finish=False, **streams
        )
        dispatched.append(buffer.dispatch(
            x=tokens, handle=None, num_tokens_per_rank=by_rank, num_tokens_per_rdma_rank=by_node,
            is_token_in_rank=is_in, num_tokens_per_expert=by_expert, topk_idx=ids,
            topk_weights=weights, expert_alignment=1, config=deep_ep.Buffer.get_dispatch_config(2),
            async_finish=True, **streams,
        ))  # fmt: skip
    for (rows, local, weights, listed, handle, event), given in zip(
        dispatched, batches, strict=True
    ):
        event.current_stream_wait()
        assert local.dtype == torch.int64 and local.min() == -1
        assert listed == [int((local == each).sum()) for each in range(len(gain))]
        outputs = (expert(rows[:, None], gain[local]) * weights[..., None]).sum(1).bfloat16()
        out, _, event = buffer.combine(
            x=outputs, handle=handle, topk_weights=None, async_finish=False,
            config=deep_ep.Buffer.get_combine_config(2), **streams,
        )  # fmt: skip
        assert event.event is None
        close(out, dense(*given, gains()), 0.03)

    dist.barrier()
    buffer._peers._groups.fail("failed on purpose")
    for call in (
        buffer.low_latency_clean_mask_buffer,
        lambda: buffer.low_latency_query_mask_buffer(mask),
        lambda: buffer.low_latency_update_mask_buffer(1, False),
    ):
        with pytest.raises(HetcclError):
            call()
    dist.barrier()
    buffer.destroy()


def high_throughput_dispatch(buffer, tokens, ids, weights):
    by_expert = tokens.new_zeros(EXPERTS)
    rows, *_, handle, _ = buffer.dispatch(
        tokens, num_tokens_per_expert=by_expert, topk_idx=ids, topk_weights=weights
    )
    return rows, handle


def buffer_with_another_handle(rank, call):
    buffer = deep_ep.Buffer(dist.group.WORLD)
    peers = buffer._peers
    tokens, ids, weights = (each.to(peers.device) for each in batch(rank, "full"))
    if call == "low_latency_combine":
        both = [
            buffer.low_latency_dispatch(tokens + n, ids, MOST, EXPERTS, use_fp8=False)[:3:2]
            for n in range(2)
        ]
    else:
        both = [high_throughput_dispatch(buffer, tokens + n, ids, weights) for n in range(2)]
    rows, handle = both[rank == 1]
    given = {"dispatch": [tokens], "combine": [rows]}.get(call, [rows, ids, weights])
    is_a_mismatch(lambda: getattr(buffer, call)(*given, handle), peers.check)
    dist.barrier()
    buffer.destroy()


def buffer_with_bad_ids(rank):
    """Every rank passes a bad expert id. For CPU ranks, which each raise in the call itself."""
    tokens, good, weights = batch(rank, "full")
    for dtype, bad, words in (
        (torch.int64, -(1 << 63), f"the expert id {-(1 << 63)};"),
        (torch.int8, -128, "the expert id -128;"),
        (torch.uint8, 255, "the expert id 255;"),
        (torch.uint64, (1 << 64) - 1, "topk_idx is torch.uint64"),
        (torch.float32, -1.5, "topk_idx is torch.float32"),
    ):
        buffer, listed = deep_ep.Buffer(dist.group.WORLD), good.clamp(min=0).tolist()
        listed[rank][1] = bad
        ids = torch.tensor(listed, dtype=dtype)
        raises_within(5, ValueError, words, high_throughput_dispatch, buffer, tokens, ids, weights)
        dist.barrier()
        raises_within(5, ValueError, words, buffer.low_latency_dispatch, tokens, ids, MOST, EXPERTS)
        buffer.destroy()


def qwen(rank):
    import moe_qwen

    for mode in ("high_throughput", "low_latency"):
        moe_qwen.compare(mode)
