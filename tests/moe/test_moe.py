"""hetccl.moe on CPU ranks and on the vendors' doubles. The GPU cases are in tests/hardware."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest
import torch
import torch.distributed as dist
from network import address
from support.doubles import needs_vendor
from support.doubles.nics import with_nics
from support.harness import layout, on_doubles, run
from support.namespaces import two_hosts
from support.scenarios import caches, expert_clients, experts

import hetccl
from hetccl.cli.main import main
from hetccl.moe import deep_ep, fp8
from hetccl.moe.placement import by_rank
from hetccl.moe.rows import FORMATS, Rows, Terms


@pytest.mark.parametrize(
    ("domains", "transport"),
    [
        ("aba", "tcp"),
        pytest.param("abab", "tcp", marks=pytest.mark.slow),
        pytest.param("aaab", "auto", marks=pytest.mark.slow),
        pytest.param("abcab", "auto", marks=pytest.mark.slow),
        pytest.param("aaa", "auto", marks=pytest.mark.slow),
    ],
)
def test_outputs_and_gradients_match_a_dense_layer(domains, transport):
    run(experts.every_case, layout(domains, transport=transport))


def with_bad_input(rank):
    experts.every_fault(rank)
    expert_clients.buffer_with_bad_ids(rank)


def test_bad_input_is_named_on_every_rank():
    run(with_bad_input, layout("aab"))


def with_different_handles(rank):
    experts.every_mismatch(rank)
    for call in ("combine", "dispatch", "low_latency_combine"):
        expert_clients.buffer_with_another_handle(rank, call)


@pytest.mark.parametrize(
    "devices", ["cpu cpu cpu", pytest.param("cuda:0 cuda:1 cpu", marks=pytest.mark.slow)]
)
def test_ranks_that_pass_different_handles_get_an_error(devices):
    run(with_different_handles, on_doubles(layout("aab"), devices))


def counting_plans(rank):
    """One handle is kept for ever, and each step makes two more."""
    with experts.made(mode="low_latency") as group:
        tokens, ids, weights = experts.batch(rank)
        kept, counts = group.dispatch(tokens, ids, weights).handle, []
        for _ in range(6):
            out = tokens.clone().requires_grad_()
            for _ in range(2):
                rows, _, handle = group.dispatch(out, ids, weights)
                out = group.combine(rows, handle)
            out.sum().backward()
            group.dispatch(tokens, handle=kept)
            counts.append(len(group._peers.everyone._launcher.routines))
    return counts


def test_comparing_handles_needs_no_new_plan_in_a_steady_job():
    assert all(counts[0] == counts[-1] for counts in run(counting_plans, layout("ab")))


def on_a_group_of_its_own(launch, folder):
    """With no world, and then beside a Gloo world in which the ranks have other numbers."""
    for has_world in (False, True):
        if has_world:
            launch.init("gloo")
        store = dist.PrefixStore(f"own {has_world}", dist.TCPStore("127.0.0.1", launch.port))
        parent = hetccl.ProcessGroupHetccl(store, (launch.rank + 1) % launch.size, launch.size)
        for mode in experts.MODES:
            with experts.made(mode=mode, group=parent) as group:
                assert group.local_experts[0] == 4 * parent.rank()
                experts.matches_dense(group, "random", parent=parent)
        buffer, (tokens, ids, weights) = deep_ep.Buffer(parent), experts.batch(parent.rank())
        rows, handle = expert_clients.high_throughput_dispatch(buffer, tokens, ids, weights)
        copies = buffer.get_dispatch_layout(ids, experts.EXPERTS)[3].sum(1, keepdim=True)
        experts.close(buffer.combine(rows, handle)[0], tokens * copies, 1e-6)
        with caches.connect(folder, prefill=[2], decode=[0], group=parent) as connector:
            if parent.rank() == 2:
                assert caches.serve(connector, caches.prompt(43), decode=0) == [40 * has_world]
            elif parent.rank() == 0:
                assert caches.accept_all(connector) == [43]
        parent.barrier().wait()
        parent.shutdown()
    dist.destroy_process_group()


def test_experts_and_kv_work_on_a_group_that_is_no_part_of_a_world(tmp_path):
    run(on_a_group_of_its_own, layout("aab"), tmp_path, init=False)


def in_each_format(rank):
    with experts.made(mode="low_latency") as group:
        experts.matches_dense(group, "random")
    return {experts.in_fp8(rank, mode) for mode in experts.MODES}


@needs_vendor("hip")
@pytest.mark.slow
def test_fp8_is_converted_between_nvidia_and_amd(tmp_path):
    ranks = on_doubles(layout("aab", transport="rdma"), "cuda:0 cuda:1 rocm:0")
    formats = run(in_each_format, with_nics(ranks, tmp_path))
    assert formats == [{torch.float8_e4m3fn}] * 2 + [{torch.float8_e4m3fnuz}]


@pytest.mark.parametrize("own", fp8.FORMATS)
def test_every_byte_keeps_its_number(own):
    tables = fp8.tables(own, torch.device("cpu"))
    converted = tables.bytes.view(own).float() * tables.factors[:, None]
    # The least magnitudes of e4m3fnuz lie between two of e4m3fn's.
    is_tiny = (tables.numbers.abs() < 2**-6) & (own != torch.float8_e4m3fnuz)
    assert ((converted - tables.numbers).nan_to_num().abs() <= is_tiny * 2**-10).all()
    assert converted.isnan().equal(tables.numbers.isnan())


@pytest.mark.parametrize("dtype", [*FORMATS, torch.float64])
def test_the_weighted_sum_in_the_core_and_in_torch(dtype):
    seeded = torch.Generator().manual_seed(0)
    one, other = torch.randn(2, 50, 2100, generator=seeded).to(dtype)[..., :2050]
    picks, weights = (
        torch.randint(-1, 50, (90, 3), generator=seeded),
        torch.rand(90, 3, generator=seeded),
    )
    out = torch.ones(90, 2060, dtype=dtype)
    Rows(torch.float8_e4m3fn).sum([Terms(one, picks, weights), Terms(other, picks)], out[:, :2050])
    terms = one[picks].float() * weights[..., None] + other[picks].float()
    wanted = (terms * (picks >= 0)[..., None]).sum(1)
    torch.testing.assert_close(
        out[:, :2050].float(), wanted, rtol=max(torch.finfo(dtype).eps, 1e-6), atol=1e-5
    )
    assert out[:, 2050:].eq(1).all()


@torch.no_grad()
def crossing(rank, fp8):
    """The bytes that a dispatch and a combine send, and this rank's pairs of token and domain."""
    group = experts.made(mode="high_throughput", hidden=2048, dtype=torch.bfloat16, fp8=fp8)
    tokens, ids, weights = experts.batch(rank, "full", dtype=torch.bfloat16, hidden=2048)
    sent = [group.stats()["cross_domain_bytes_sent"]]
    rows, _, handle = group.dispatch(tokens, ids, weights)
    sent.append(group.stats()["cross_domain_bytes_sent"])
    group.combine(rows, handle)
    sent.append(group.stats()["cross_domain_bytes_sent"])
    abroad = (ids >= 0) & ((ids >= 9) == (rank < 3))
    return sent[1] - sent[0], sent[2] - sent[1], int(abroad.any(1).sum())


@pytest.mark.parametrize(("fp8", "row"), [(False, 4096), (True, 2048 + 64)])
def test_a_token_crosses_to_a_domain_once(fp8, row):
    out, back, pairs = map(sum, zip(*run(crossing, layout("aaab"), fp8), strict=True))
    assert 1 <= out / (pairs * row) < 1.03
    assert back == pairs * 4096


def on_the_wire(launch, hosts, most):
    hosts.init(launch, address(0))
    group = experts.made(max_tokens=most, mode="low_latency")
    experts.matches_dense(group, "idle rank")
    dist.barrier()
    (line,) = (each for each in Path("/proc/net/dev").read_text().splitlines() if "rail0" in each)
    return int(line.split()[9])


@pytest.mark.parametrize(
    "devices", ["cpu cpu", pytest.param("cuda:0 cuda:0", marks=pytest.mark.slow)]
)
def test_low_latency_sends_no_empty_rows_over_a_network(devices):
    with two_hosts() as hosts:
        hosts.network.rails(0)
        sent = run(on_the_wire, on_doubles(layout("ab"), devices), hosts, 4096, init=False)
    assert max(sent) < 4096 * experts.HIDDEN * 4 / 20


@pytest.mark.parametrize(
    ("given", "words"),
    [([3, 3], "2 entries, but the group has 3"), ([[0, 1], [1], [3]], "expert 1 is on 2 ranks"),
     (0, "give 1 to"), ([2, -1, 1], "give 1 to")],
)  # fmt: skip
def test_a_bad_placement_is_refused(given, words):
    with pytest.raises(ValueError, match=words):
        by_rank(given, 3)
    assert by_rank(4, 3) == by_rank([2, 1, 1], 3) == [(0, 1), (2,), (3,)]


def test_the_buffer_takes_vllms_calls_and_a_gloo_group():
    run(expert_clients.like_vllm, layout("aab"), init=False)


@pytest.mark.slow
def test_each_call_of_vllms_managers_is_answered_or_refused_by_name():
    run(expert_clients.like_vllms_managers, layout("ab"))


def test_an_installed_deep_ep_is_replaced_only_when_asked(monkeypatch, caplog):
    real = ModuleType("deep_ep")
    real.__spec__ = ModuleSpec("deep_ep", None)
    for name in ("deep_ep", "deep_ep.utils"):
        monkeypatch.setitem(sys.modules, name, real)
    with pytest.raises(ValueError, match="replace=True"):
        deep_ep.install()
    assert sys.modules["deep_ep"] is real
    monkeypatch.setitem(sys.modules, deep_ep._VLLM, real)
    deep_ep.install(replace=True)
    assert "vLLM may have looked" in caplog.text
    installed = sys.modules["deep_ep"]
    assert installed.utils.EventOverlap is deep_ep.EventOverlap
    assert find_spec("deep_ep") and not hasattr(installed, "ElasticBuffer")
    with pytest.raises(AttributeError, match="hetccl's deep_ep has no ElasticBuffer; use Buffer"):
        installed.ElasticBuffer()


@pytest.mark.slow
def test_megatrons_flex_dispatcher():
    run(expert_clients.megatron, layout("aab"), limit=180)


@pytest.mark.slow
def test_qwen3_moe_gives_one_processs_logits_losses_and_text():
    run(expert_clients.qwen, layout("aaab"), limit=180)


@pytest.mark.slow
@pytest.mark.parametrize("mode", experts.MODES)
def test_the_benchmark(mode, capfd):
    shape = ["--tokens", "32", "--hidden", "256", "--experts", "16", "-n", "1", "--fp8"]
    assert main(["bench", "moe", "--mode", mode, "--devices", "cpu,cpu", *shape]) == 0
    assert "all_to_all on gloo" in capfd.readouterr().out
