"""Sends and subgroups in `hetccl plan` and `hetccl simulate`."""

import re
from types import SimpleNamespace

import pytest
from support import CHECKOUT

from hetccl.cli.forecast.blueprint import blueprint, subgroup
from hetccl.cli.forecast.paths import path_between
from hetccl.cli.main import main
from hetccl.cluster import units
from hetccl.cluster.description import Description
from hetccl.link import selection
from hetccl.planner.overheads import PYTHON_SECONDS
from hetccl.planner.transfers import EAGER_BYTES, Hop, Path, Transfer, together

EXAMPLES = CHECKOUT / "topology_examples"
MIB = 1 << 20


def cluster_of(name):
    return blueprint(Description(EXAMPLES / f"{name}.yaml"))


def seconds(cluster, nbytes, *pairs):
    transfers = [Transfer(path_between(cluster, *pair), nbytes) for pair in pairs]
    return max(estimate.seconds for estimate in together(transfers))


@pytest.fixture
def printed(capsys):
    def run(command, name, *arguments, status=0):
        assert main([command, str(EXAMPLES / f"{name}.yaml"), *arguments]) == status
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("name", "pair", "transport", "is_staged", "bandwidth"),
    [
        ("three_vendors", (0, 7), "ipc", False, 370e9),
        ("three_vendors", (33, 32), "ipc", False, 310e9),
        ("three_vendors", (0, 8), "rdma", False, 50e9),
        ("three_vendors", (0, 32), "rdma", False, 50e9),
        ("three_vendors", (0, 55), "rdma", True, 12.5e9),
        ("gpu_and_cpu", (0, 2), "shm", True, 25e9),
        ("gpu_and_cpu", (2, 3), "shm", False, 6e9),
    ],
)
def test_a_long_send_runs_at_its_slowest_hop(name, pair, transport, is_staged, bandwidth):
    cluster = cluster_of(name)
    path = path_between(cluster, *pair)
    assert (path.transport, path.is_staged, path.bandwidth) == (transport, is_staged, bandwidth)
    # NVLink carries a slot in about twice the time of a launch and its signals.
    least = 0.6 if transport == "ipc" else 0.8
    assert least < (1 << 30) / bandwidth / seconds(cluster, 1 << 30, pair) < 1


def test_a_long_send_between_ascends_pays_for_python_at_each_slot():
    cluster = cluster_of("three_vendors")
    path = path_between(cluster, 48, 49)
    assert (path.transport, path.is_staged, path.bandwidth) == ("ipc", False, 150e9)
    each_slot = 8 * MIB / 150e9 + PYTHON_SECONDS
    assert seconds(cluster, 1024 * MIB, (48, 49)) == pytest.approx(128 * each_slot, rel=0.01)


def test_hosts_whose_nics_are_not_stated_use_tcp_at_a_speed_that_is_shown(tmp_path, capsys):
    file = tmp_path / "cluster.yaml"
    file.write_text("version: 1\ndomains:\n  nvidia: {ranks: 0-3, ranks_per_host: 2}\n")
    assert main(["plan", str(file), "send", "1G", "--ranks", "0,2"]) == 0
    shown = capsys.readouterr().out
    assert "Assumed: 10 Gb/s for the network of nvidia" in shown
    assert "Path: tcp, staged through the host, at up to 10 Gb/s" in shown


def test_tcp_between_rails_is_said_to_depend_on_routing(tmp_path, capsys):
    host = "vendor: cpu, ranks_per_host: 2, nics: [{bandwidth: 1Gb/s}, {bandwidth: 3Gb/s}]"
    (file := tmp_path / "it.yaml").write_text(f"version: 1\ndomains:\n  a: {{ranks: 0-3, {host}}}")
    for ranks, rate in (("0,3", 1), ("1,3", 3)):
        assert main(["plan", str(file), "send", "1G", "--ranks", ranks]) == 0
        shown = capsys.readouterr().out
        assert f"up to {rate} Gb/s" in shown and ("routing table" in shown) == (rate == 1)


def test_slots_are_those_that_the_transport_wants_and_the_budget_allows():
    def wanted(transport, *devices):
        ends = (SimpleNamespace(device=each, threads=1, cores=1) for each in devices)
        return selection.transports()[transport].best_slot_bytes(*ends)

    cluster = cluster_of("gpu_and_cpu")
    assert path_between(cluster, 0, 1).slot_bytes == wanted("ipc", "one", "other")
    assert path_between(cluster, 2, 3).slot_bytes == wanted("shm", "", "")
    # Eight slots may take nearly an eighth of the host's 256 MiB.
    assert 3.5 * MIB < path_between(cluster, 0, 2).slot_bytes <= 4 * MIB < wanted("shm", "one", "")


def test_only_a_long_message_waits_for_a_round_trip():
    path = Path("tcp", (Hop("wire", {"nic": 1e9}, latency=1e-3),), MIB, False)
    short, long = (together([Transfer(path, EAGER_BYTES + more)])[0].seconds for more in (0, 1))
    assert (short, long) == pytest.approx((1e-3 + 65536e-9, 3e-3 + 65537e-9))


def test_four_slots_in_flight_limit_a_far_link():
    path = Path("tcp", (Hop("wire", {"nic": 1e12}, latency=10e-3),), MIB, False)
    (estimate,) = together([Transfer(path, 4000 * MIB)])
    assert estimate.seconds == pytest.approx(1000 * 20e-3, rel=0.01)


def test_sends_share_a_nic_only_in_the_same_direction():
    cluster = cluster_of("three_vendors")  # Ranks 32 and 33 have one NIC between them.
    alone = seconds(cluster, 1 << 30, (32, 0))
    assert seconds(cluster, 1 << 30, (32, 0), (33, 1)) == pytest.approx(2 * alone, rel=0.02)
    assert seconds(cluster, 1 << 30, (32, 0), (1, 33), (34, 2)) == alone


def test_a_send_is_explained(printed):
    shown = printed("plan", "three_vendors", "send", "64M", "--ranks", "48,1", "--slot", "1M")
    assert "send of 64 MiB from rank 48 (ascend) to rank 1 (nvidia)" in shown
    assert "rdma, staged through the host, at up to 200 Gb/s, with slots of 1 MiB" in shown
    assert "flows in 64 chunks" in shown and "different rails" in shown
    assert "copy to the host" in shown and "copy to the device" not in shown
    shown = printed("plan", "three_vendors", "send", "0", "--ranks", "0,8")
    assert "sent at once" in shown and "different rails" not in shown


def test_a_ring_is_as_slow_as_its_slowest_message(printed):
    shown = printed("simulate", "three_vendors", "sendrecv_perf", "-b", "16G")
    assert "a prediction, not a measurement" in shown and "rank 55 (ascend) to rank 0" in shown
    assert float(shown.split()[-2]) == pytest.approx(12.5, rel=0.02)


@pytest.mark.parametrize(
    "text",
    ["0,8,16,24", "0 8 16 24", "[0, 8, 16, 24]", "0-31:8", "0 - 24:8,", "0,8,...,24", "0, 8 … 24",
     "0..8:8, rest"],
)  # fmt: skip
def test_a_group_as_people_type_it(text):
    assert units.group(text, {"rest": (16, 24)}) == [0, 8, 16, 24]


def test_a_subgroup_is_the_cluster_that_a_file_of_only_its_ranks_describes(tmp_path):
    whole = (EXAMPLES / "nvidia_amd.yaml").read_text()
    (file := tmp_path / "half.yaml").write_text(whole.replace("[01-02]", "01"))
    group = subgroup(cluster_of("nvidia_amd"), [*range(16, 24), *range(8)])
    assert group.topology == blueprint(Description(file)).topology


def test_a_subgroup_gets_its_own_algorithm_and_nics(printed):
    shown = printed("plan", "nvidia_amd", "all_reduce", "1G", "--ranks", "amd")
    assert "on 16 ranks" in shown and "rccl joins all the ranks" in shown
    shown = printed("plan", "nvidia_amd", "all_reduce", "1G", "--ranks", "3,19")
    milliseconds = float(re.search(r"Predicted: (\S+) ms", shown)[1])
    assert 1 < milliseconds / ((1 << 30) / 50e9 * 1e3) < 1.1


def test_flags_and_steps_name_ranks_of_the_whole_cluster(printed):
    call = "plan", "nvidia_amd", "broadcast", "1M", "--ranks", "9,25", "--rank", "25"
    assert "rank 9 -> output" in printed(*call)
    assert "output -> rank 9" in printed(*call, "--root", "25")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("send 1M", "name them as in --ranks 0,8"),
        ("send 1M --ranks 3,3", "rank 3 is listed twice"),
        ("send 1M --ranks 0,1 -r 1", "send takes no -r"),
        ("sendrecv 1M --ranks 3", "at least 2 ranks"),
        ("reduce 1M --ranks 0-32", "has no rank 32; its last is 31"),
        ("reduce 1M --ranks 8-15 -r 0", "--root 0 is not one of the 8 ranks; name one of 8-15"),
        ("reduce 1M --ranks 0:32:8", "write 0-7,16-23, or 0-31:8 for every eighth"),
        ("reduce 1M --ranks 0-8:0", "is not a rank or a range"),
        ("reduce 1M --ranks intel", "name a domain: nvidia, amd"),
        ("reduce 1M --ranks 0,8,...,20", "one even stride"),
        ("reduce 1M --ranks 0,...,7", "one even stride"),
        ("reduce 1M --ranks ,", "has no ranks"),
    ],
)
def test_bad_ranks_are_refused(printed, arguments, words):
    assert words in printed("plan", "nvidia_amd", *arguments.split(), status=2)


def test_a_message_shorter_than_the_ring_still_fills_it():
    path = path_between(cluster_of("nvidia_amd"), 0, 16)
    counts = [together([Transfer(path, kib << 10)])[0].chunks for kib in (200, 600, 4096)]
    assert counts == [1, 3, 4]
