"""Tensor and pipeline parallelism over several domains."""

import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.serving import Program, Server, Service, free_port, serve_flags
from support.serving.prompts import question

CHATS = [[question(seed, facts=2 + seed)] for seed in range(3)]
# A token's hidden state, in float32.
HIDDEN_BYTES = 576 * 4


def check_chats(server, single):
    """Asks all the chats at once, and returns how many tokens the server must have computed."""
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(server.ask, CHATS))
    for answer, chat in zip(answers, CHATS, strict=True):
        answer.check(single.ask(chat))
    return sum(answer.prompt_tokens - answer.cached + len(answer.tokens) - 1 for answer in answers)


def other_verbs():
    """Runs in each of three workers: the calls that a dense model's forward pass does not make."""
    from vllm.distributed import get_tp_group

    group = get_tp_group()
    rank, communicator = group.rank_in_group, group.device_communicator

    def rows(rank, count):
        return torch.arange(count * 4.0).view(count, 4) + 100 * rank

    def same(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    own = rows(rank, 6)
    total = sum(rows(each, 6) for each in range(3))
    same(group.all_reduce(own), total)
    same(own, rows(rank, 6))
    same(group.all_gather(own.T, 1), torch.cat([rows(each, 6).T for each in range(3)], 1))
    same(group.reduce_scatter(own, 0), total.chunk(3)[rank])
    for sizes in ([1, 0, 5], [2, 2, 2]):
        expected = torch.cat([rows(each, size) for each, size in enumerate(sizes)])
        block = rows(rank, sizes[rank])
        floats, integers = group.all_gatherv([block, block.long()], sizes=sizes)
        same(floats, expected)
        same(integers, expected.long())
        same(group.reduce_scatterv(own.T, 1, sizes), total.split(sizes)[rank].T)
        output = torch.empty(sizes[rank], 4)
        group.reduce_scatterv_into_output(own, output, 0, sizes)
        same(output, total.split(sizes)[rank])
    same(communicator.broadcast(own.clone(), 2), rows(2, 6))
    same(
        communicator.all_to_all_single(own),
        torch.cat([rows(r, 6).chunk(3)[rank] for r in range(3)]),
    )
    assert communicator.get_symmetric_memory_buffer("any", (1,), own.dtype, own.device) is None
    assert not communicator.supports_sharded_sequential_sampling


def test_tensor_parallelism_over_two_domains(single, tmp_path):
    with Server(tmp_path / "log", "--tensor-parallel-size=3", domains="aab") as server:
        tokens = check_chats(server.ready(), single)
        stats = [worker["tp"] for worker in server.each_worker("group_stats")]
        assert {each["communicator"] for each in stats} == {"MixedCommunicator"}
        # Domain b's one rank sends its part of two all-reduces in each of the 30 layers.
        assert stats[2]["crossed"] >= tokens * 60 * HIDDEN_BYTES
        assert server.each_worker("run_function", f"{__name__}:other_verbs") == [None] * 3


def test_pipeline_parallelism_over_two_domains(single, tmp_path):
    flags = "--pipeline-parallel-size=2", "--max-num-batched-tokens=48", "--max-num-seqs=8"
    settings = {"HETCCL_TRANSPORT": "tcp", "VLLM_PP_LAYER_PARTITION": "19,11"}
    with Server(tmp_path / "log", *flags, domains="ab", **settings) as server:
        tokens = check_chats(server.ready(), single)
        # A stage sends each token's hidden state and residual.
        assert server.each_worker("group_stats")[0]["pp"]["crossed"] >= tokens * 2 * HIDDEN_BYTES


@pytest.mark.exhaustive
def test_a_group_inside_one_domain_keeps_vllms_communicator(single, tmp_path):
    flags = "--tensor-parallel-size=3", "--pipeline-parallel-size=2"
    with Server(tmp_path / "log", *flags, domains="aaabbb") as server:
        check_chats(server.ready(), single)
        for worker in server.each_worker("group_stats"):
            assert worker["tp"] == {"communicator": "CpuCommunicator", "crossed": 0}
            assert worker["pp"]["communicator"] == "MixedCommunicator"


@pytest.mark.exhaustive
def test_two_nodes_as_a_user_starts_them(single, tmp_path):
    """Nothing is forked or preloaded, and the workers are vLLM's own."""
    command = [
        f"{sysconfig.get_path('scripts')}/hetccl", "run", "vllm", "serve", *serve_flags(),
        "--pipeline-parallel-size=2", "--nnodes=2", "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]  # fmt: skip
    second = [*command, "--node-rank=1", "--headless"]
    with (
        Service(command, tmp_path / "first", HETCCL_DOMAIN="a", HETCCL_DEBUG="info") as server,
        Program(second, tmp_path / "second", HETCCL_DOMAIN="b"),
    ):
        check_chats(server.ready(), single)
        assert "vLLM's group pp:0 has the domains {'a': [0], 'b': [1]}" in server.log()
