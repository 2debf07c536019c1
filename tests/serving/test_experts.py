"""vLLM's own classes for expert parallelism, on a group over two domains."""

import sys
from contextlib import contextmanager
from copy import copy
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.serving import Server

pytestmark = pytest.mark.exhaustive
RANKS, EXPERTS, HIDDEN = 3, 6, 2048


@contextmanager
def expert_group(backend, ranks=((0, 1, 2),)):
    """The device communicator that vLLM would make for a MoE model with data parallelism."""
    from support.serving.preloaded import Worker
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_model_parallel_group

    config = copy(Worker.current.vllm_config)
    config.parallel_config = copy(config.parallel_config)
    config.parallel_config.all2all_backend = backend
    with set_current_vllm_config(config):
        ranks = list(map(list, ranks))
        group = init_model_parallel_group(ranks, 0, "hetccl", group_name="ep", use_all2all=True)
        yield group.device_communicator


def check_round_trip(layer, rank, run_experts):
    """Expert `e` multiplies by `e + 1`. The numbers are so small that every sum is exact."""
    from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
    from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
        TopKWeightAndReduceDelegate,
    )

    generator, count = torch.Generator().manual_seed(rank), [5, 1, 8][rank]
    tokens = torch.randint(8, [count, HIDDEN], generator=generator).bfloat16()
    ids = torch.rand(count, EXPERTS, generator=generator).argsort()[:, :2].contiguous()
    weights = torch.tensor([1.0, 0.5]).repeat(count, 1)
    rows, _, _, own_ids, own_weights = layer.prepare(
        tokens, weights, ids, EXPERTS, None, False, FUSED_MOE_UNQUANTIZED_CONFIG
    )
    outputs, total = run_experts(rows, own_ids, own_weights), torch.empty_like(tokens)
    reduction = TopKWeightAndReduceDelegate() if own_ids is None else summed_already()
    layer.finalize(total, outputs.bfloat16(), weights, ids, False, reduction)
    assert total.equal((tokens * ((ids + 1) * weights).sum(1, keepdim=True)).bfloat16())


def summed_already():
    return SimpleNamespace(apply=lambda fused_expert_output, **_: fused_expert_output)


def high_throughput_without_deep_ep():
    from vllm.model_executor.layers.fused_moe import all2all_utils
    from vllm.utils.import_utils import has_deep_ep

    assert not has_deep_ep()
    with expert_group("deepep_high_throughput") as communicator:
        rank, buffer = communicator.rank, communicator.all2all_manager.get_handle({})

    def run_experts(rows, ids, weights):
        return rows * ((ids + 1) * weights * (ids // 2 == rank)).sum(1, keepdim=True)

    layer = all2all_utils.DeepEPHTPrepareAndFinalize(buffer, RANKS, RANKS, 2 * rank)
    check_round_trip(layer, rank, run_experts)


def low_latency_in_place_of_the_real_deep_ep():
    from vllm.model_executor.layers.fused_moe import all2all_utils
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht, deepep_ll

    real = module_from_spec(ModuleSpec("deep_ep", None))
    sys.modules["deep_ep"] = deepep_ht.deep_ep = deepep_ll.deep_ep = real
    with expert_group("deepep_low_latency", ranks=[(0, 1), (2,)]):
        assert sys.modules["deep_ep"] is real, "a group inside one domain must keep the real DeepEP"
    shape = {
        "max_num_tokens_per_dp_rank": 8, "token_hidden_size": HIDDEN, "num_ep_ranks": RANKS,
        "num_global_experts": EXPERTS, "num_local_experts": 2,
    }  # fmt: skip
    with expert_group("deepep_low_latency") as communicator:
        rank, buffer = communicator.rank, communicator.all2all_manager.get_handle(shape)
    assert deepep_ht.deep_ep.Buffer is deepep_ll.deep_ep.Buffer is type(buffer)
    factors = torch.tensor([1, 2]).view(2, 1, 1) + 2 * rank
    layer = all2all_utils.DeepEPLLPrepareAndFinalize(buffer, 8, RANKS)
    check_round_trip(layer, rank, lambda rows, *_: rows * factors)


def settings_that_cannot_cross_domains():
    with pytest.raises(ValueError, match="mori cannot cross domains"), expert_group("mori"):
        pass
    with (
        mock.patch("vllm.envs.VLLM_BATCH_INVARIANT", True),
        pytest.raises(ValueError, match="unset VLLM_BATCH_INVARIANT"),
        expert_group("allgather_reducescatter"),
    ):
        pass


def test_deep_eps_backends_use_hetccls_buffer_and_others_are_refused(tmp_path):
    with Server(tmp_path / "log", f"--tensor-parallel-size={RANKS}", domains="aab") as server:
        for check in (
            high_throughput_without_deep_ep,
            low_latency_in_place_of_the_real_deep_ep,
            settings_that_cannot_cross_domains,
        ):
            results = server.ready().each_worker("run_function", f"{__name__}:{check.__name__}")
            assert results == [None] * RANKS, results[0]
