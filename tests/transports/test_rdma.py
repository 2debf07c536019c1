"""The `rdma` transport and its real proxy, against the verbs double."""

import platform
import re
import signal
import socket
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import scenarios
from support.doubles import needs_vendor
from support.doubles.nics import add_nic, with_nics
from support.harness import SMALL_BUFFERS, each_with, layout, on_doubles, outcomes, run
from support.scenarios import (
    Suite,
    device,
    rdma_scenarios,
    same,
    values,
)
from support.scenarios.rdma_scenarios import on_own_hosts, with_warnings

from hetccl.errors import HetcclError
from hetccl.planner.topology import Lane


def forced(domains, devices=None, **settings):
    ranks = layout(domains, transport="rdma", **settings)
    return each_with(on_doubles(ranks, devices) if devices else ranks, SMALL_BUFFERS)


def long_messages(rank):
    suite = Suite()
    for count in (1, 131_072, 262_145, 1_500_001):
        suite.broadcast(count, root=0)
        suite.all_reduce(count)
    return dist.group.WORLD.communicator.links.existing()[1 - rank, Lane.WIDE].details


@needs_vendor("hip")
def test_stripes_between_unequal_nics_are_flushed_into_a_dma_buf_at_an_offset(tmp_path):
    ranks = on_doubles(layout("ab", require_direct="1"), "rocm:0 cuda:1")
    ranks = with_nics(ranks, tmp_path, counts=[2, 3], needs_flush=[True, False])
    for details, stats, warnings in run(with_warnings, ranks, long_messages, init=False):
        assert details.startswith("dma-buf")
        assert details.count("from mlx5") == 3
        assert (stats["host_staged_bytes"], warnings) == (0, [])


def test_a_device_is_reached_by_pointer_or_else_staged_with_one_warning(tmp_path):
    ranks = forced("abc", "cuda:0 cuda:1 cuda:2")
    ranks = with_nics(ranks, tmp_path, dma_buf=[1, 0, 1], peer_memory=[0, 1, 0], blocked=[0, 0, 1])
    # It has no dma-buf, and must not decide for the fast NIC.
    add_nic(tmp_path / "sysfs0", "irdma0", [("fe80::9", 1)], layer="InfiniBand", rate=25)
    (_, direct, none), (_, threaded, [cost]), (_, staged, [why]) = run(
        with_warnings, ranks, init=False
    )
    assert direct["host_staged_bytes"] == threaded["host_staged_bytes"] == 0
    assert staged["host_staged_bytes"] > 0
    assert none == []
    assert re.search("rank 1 runs its RDMA proxy as a thread, .*80-90%.* open kernel modules", cost)
    assert re.search("rank 2 stages .*by dma-buf: .*ACS.* by pointer: .* nvidia-peermem", why)


def test_a_fast_nic_that_alone_cannot_reach_the_device_is_named(tmp_path):
    ranks = with_nics(forced("ab", "cuda:0 cuda:1"), tmp_path)
    # The double gives a NIC of this name no dma-buf.
    add_nic(tmp_path / "sysfs0", "irdma0", [("fe80::9", 1)], layer="InfiniBand", rate=400)
    (_, stats, [warning]), (_, _, none) = run(with_warnings, ranks, init=False)
    assert re.search("rank 0 uses only mlx5_0.*: port irdma0.* cannot reach the device", warning)
    assert (stats["host_staged_bytes"], none) == (0, [])


def test_auto_keeps_the_rails_that_work_and_else_falls_to_tcp(tmp_path):
    ranks = each_with(layout("abcd"), SMALL_BUFFERS)
    ranks[3]["HETCCL_IB_PYTHON"] = str(tmp_path / "python")
    broken = {"unplugged": ["mlx5_1", "", "mlx5_0", ""], "hidden": ["mlx5_2", "", "", ""]}
    ranks = with_nics(ranks, tmp_path, counts=[3, 2, 1, 1], **broken)
    (_, stats, first), _, (_, _, unplugged), (_, _, bare) = run(on_own_hosts, ranks, init=False)
    assert stats["links"] == {1: "rdma", 2: "tcp", 3: "tcp"}
    assert len(first) == 2
    assert any("only 1 of its 2 RDMA rails to rank 1" in warning for warning in first)
    (warning,) = unplugged
    assert re.search("rank 2 reaches rank . on .* over tcp, and not rdma, as", warning)
    assert re.search("no Python has pyverbs .* install .*python3-pyverbs", bare[0])


def folds_with_torch(rank):
    """The messages are longer than half of the workspace, which was sized for a direct link."""
    with mock.patch("hetccl.executor.script._core.MOST_TABLE_OPERANDS", 0):
        Suite().all_reduce(6_000_001, dist.ReduceOp.MAX, torch.int64)
    return dist.group.WORLD.communicator.slot_bytes(Lane.WIDE)


@pytest.mark.slow
def test_a_direct_link_that_falls_to_tcp_is_then_charged_for_host_memory(tmp_path):
    ranks = on_doubles(layout("ab"), "cuda:0 cuda:1")
    ranks = with_nics(ranks, tmp_path, counts=[3, 3], lost_arps=[10**6, 0])
    for slot, stats, _ in run(with_short_proofs, ranks, folds_with_torch, init=False):
        assert set(stats["links"].values()) == {"tcp"}
        assert stats["reserved_host_bytes"] == 8 * slot == 96 << 20
        assert stats["reserved_device_bytes"] > 8 * slot


def with_a_late_test_write(launch, folder):
    from hetccl.transports.rdma import handshake

    handshake._PROOF_SECONDS = 3.0
    socket.setdefaulttimeout(0.8)
    launch.init()
    handshake.Handshake._prove = counted(handshake.Handshake._prove, proofs := [])
    for salt in range(6):
        if (launch.rank, salt) == (1, 0):
            group = dist.group.WORLD.communicator
            group.links.get(0, group._leases.for_call(Lane.SHORT, 1, 0, True)[0].links)
            time.sleep(1)
            Path(folder, "go").touch()
            time.sleep(0.5)
        tensor = values(launch.rank, 32, salt=salt)
        dist.broadcast(tensor, 0)
        same(tensor, values(0, 32, salt=salt))
    Suite().ring(32)
    return [len(rails) for _, rails in proofs]


def counted(function, calls):
    """Records the calls that have no keyword."""
    return lambda *given, **named: (named or calls.append(given), function(*given, **named))[1]


def with_one_end_late_to_test_its_rails(launch):
    from hetccl.transports.rdma.handshake import Handshake

    prove, platform.machine = Handshake._prove, lambda: "aarch64"

    def late(*given, **named):
        time.sleep(0.1 * launch.rank)
        return prove(*given, **named)

    Handshake._prove = late
    launch.init()
    tensors = [(values(1, 16, salt=salt) * launch.rank).to(device()) for salt in range(3)]
    for tensor in tensors:
        dist.broadcast(tensor, 1)
    torch.cat(tensors).cpu()
    links = dist.group.WORLD.communicator.links.existing().values()
    if launch.rank == 0:
        (link,) = links
        first_slot = link.rx.base.view(torch.float32)[link.slot_bytes :]
        same(first_slot[:16], values(1, 16))


@pytest.mark.slow
def test_a_test_write_never_reaches_the_device_after_a_message(tmp_path):
    """The first message comes on one rail, and the next ones flush the other rails."""
    ranks = with_nics(forced("ab", "cuda:0 cuda:1"), tmp_path, counts=[3, 3], needs_flush=True)
    run(with_one_end_late_to_test_its_rails, ranks, init=False)


@pytest.mark.slow
def test_a_rail_that_stalls_is_closed_and_not_tried_again(tmp_path):
    ranks = with_nics(forced("ab"), tmp_path, counts=[2, 2], stalled=["mlx5_1", ""])
    # Sends make two links after the broadcast's: one for control messages and one for data.
    assert run(with_a_late_test_write, ranks, tmp_path, init=False) == [[2, 1, 1]] * 2


def test_roce_joins_two_infiniband_fabrics_that_look_like_one(tmp_path):
    ranks = with_nics(forced("ab"), tmp_path, unplugged="ib0")
    for rank in range(2):
        add_nic(tmp_path / f"sysfs{rank}", "ib0", [(f"fe80::{rank + 1}", 1)], layer="InfiniBand")
    for _, stats, [warning] in run(with_warnings, ranks, init=False):
        assert set(stats["links"].values()) == {"rdma"}
        assert re.search("only 1 of its 2 RDMA rails .* from ib0:1 .*HETCCL_IB_HCA", warning)


def test_a_forced_link_that_fails_its_test_write_raises_at_both_ends(tmp_path):
    ranks = with_nics(forced("ab"), tmp_path, unplugged=["", "mlx5_0"])
    for raised in outcomes(with_warnings, ranks, init=False)[0]:
        assert isinstance(raised.error, HetcclError), raised.trace
        assert re.search("HETCCL_TRANSPORT=rdma cannot join .* retry exceeded", str(raised.error))


def test_a_killed_proxy_fails_the_group(tmp_path):
    run(rdma_scenarios.loses_its_proxy, with_nics(forced("ab", "cuda:0 cpu"), tmp_path), 10)


def test_a_proxy_dies_with_its_rank(tmp_path):
    ranks = with_nics(forced("ab"), tmp_path)
    results, codes = outcomes(rdma_scenarios.killed_with_a_forked_child, ranks, tmp_path, 10)
    assert results == ["raised", None], results
    assert codes == [0, -signal.SIGKILL]


def test_one_proxy_lives_from_the_first_link_to_the_last(tmp_path):
    run(rdma_scenarios.lives_only_with_its_links, with_nics(forced("ab"), tmp_path), init=False)


@pytest.mark.slow
def test_border_ranks_follow_the_nics(tmp_path):
    ranks = with_nics(each_with(layout("aaab"), SMALL_BUFFERS), tmp_path, counts=[2, 0, 1, 1])
    calls = scenarios.every_collective, (1, 20_003), [torch.int32]
    results = run(on_own_hosts, ranks, *calls, init=False)
    scenarios.assert_bit_identical([result for result, _, _ in results])
    assert results[0][1]["domains"]["a"]["border_ranks"] == [0, 2]


def test_a_host_with_no_nic_is_named(tmp_path):
    for raised in outcomes(print, with_nics(forced("ab"), tmp_path, counts=[1, 0]))[0]:
        assert isinstance(raised.error, ValueError)
        assert re.search("rank 1 on .* has no RDMA device; load", str(raised.error))


def test_a_pyverbs_that_is_too_old_for_dma_bufs_is_named_and_the_kernel_is_not_blamed(tmp_path):
    ranks = with_nics(forced("ab", "cuda:0 cuda:1"), tmp_path, is_old=[True, False])
    (_, staged, [why]), (_, direct, none) = run(with_warnings, ranks, init=False)
    assert (staged["host_staged_bytes"] > 0, direct["host_staged_bytes"], none) == (True, 0, [])
    assert "pyverbs 44 or later" in why and "kernel modules" not in why


@needs_vendor("hip")
def test_an_amd_gpu_is_staged_if_its_kernel_would_move_the_dma_buf_to_the_host(tmp_path):
    ranks = with_nics(forced("ab", "rocm:0 cpu"), tmp_path)
    ranks[0]["DOUBLES_KERNEL_LACKS"] = "CONFIG_PCI_P2PDMA"
    (_, stats, [why]), _ = run(with_warnings, ranks, init=False)
    assert stats["host_staged_bytes"] > 0 and "built without CONFIG_PCI_P2PDMA" in why


def route_taken(rank):
    Suite().everything(1001)
    links = dist.group.WORLD.communicator.links.existing().values()
    return {link.details.partition(",")[0] for link in links}


def test_a_setting_chooses_the_route(tmp_path):
    ranks = forced("abc", "cuda:0 cuda:1 cuda:2")
    for own, route in zip(ranks, ("peer-memory", "host", "dma-buf"), strict=True):
        own["HETCCL_IB_ROUTE"] = route
    ranks = with_nics(ranks, tmp_path, peer_memory=True, dma_buf=[1, 1, 0])
    routes, _, warnings = zip(*run(with_warnings, ranks, route_taken, init=False), strict=True)
    assert routes == ({"peer memory"}, {"host memory"}, {"host memory"})
    none, [asked], [failed] = warnings
    assert none == [] and "HETCCL_IB_ROUTE=host" in asked
    assert "by dma-buf" in failed and "by pointer" not in failed


def test_lost_arp_packets_cost_no_rail(tmp_path):
    ranks = each_with(on_doubles(layout("ab"), "cuda:0 cuda:1"), SMALL_BUFFERS)
    ranks = with_nics(ranks, tmp_path, counts=[2, 2], lost_arps=[3, 0])
    for _, stats, warnings in run(on_own_hosts, ranks, init=False):
        assert (set(stats["links"].values()), warnings) == ({"rdma"}, [])


def with_short_proofs(launch, *arguments):
    from hetccl.transports.rdma import handshake

    handshake._PROOF_SECONDS = 0.5
    return on_own_hosts(launch, *arguments)


def test_an_address_that_never_resolves_falls_to_tcp(tmp_path):
    ranks = each_with(layout("ab", ib_qps_per_connection="16"), SMALL_BUFFERS)
    ranks = with_nics(ranks, tmp_path, lost_arps=[10**6, 0])
    for _, stats, [warning] in run(with_short_proofs, ranks, init=False):
        assert set(stats["links"].values()) == {"tcp"}
        assert re.search("cannot find a route from mlx5_0.*timed out", warning)
    # Each try blocks a real proxy for a second, so one queue pair must stand for all.
    assert len(set((tmp_path / "sysfs0/timeouts").read_text().split())) == 1


@needs_vendor("hip")
def test_queue_pairs_share_the_stripes_and_relaxed_writes_are_flushed(tmp_path):
    ranks = on_doubles(layout("ab", require_direct="1"), "rocm:0 cuda:1")
    ranks[1]["NCCL_IB_QPS_PER_CONNECTION"] = "4"
    ranks = with_nics(ranks, tmp_path, needs_flush=[True, False])
    for details, _, warnings in run(with_warnings, ranks, long_messages, init=False):
        assert details.endswith("on 4 queue pairs") and warnings == []
    assert len(set((tmp_path / "sysfs0/stripes").read_text().split())) == 4
    regions = [map(int, line.split()) for line in (tmp_path / "sysfs0/regions").open()]
    relaxed = {length: bool(access & 1 << 20) for length, access in regions}
    assert relaxed[max(relaxed)] and not relaxed[min(relaxed)]


def test_a_sites_settings_for_nccl_reach_the_queue_pairs(tmp_path):
    site = tmp_path / "nccl.conf"
    site.write_text("NCCL_IB_TC=106\nNCCL_IB_HCA=^mlx5_0\n")
    settings = {"NCCL_CONF_FILE": str(site), "NCCL_IB_SL": "3", "NCCL_IB_DISABLE": "1"}
    ranks = with_nics(each_with(layout("ab", transport="rdma"), settings), tmp_path, counts=[2, 2])
    for details in run(long_messages, ranks):
        assert "mlx5_1" in details and "mlx5_0" not in details
    assert set((tmp_path / "classes").read_text().splitlines()) == {"3 106"}


def test_auto_keeps_off_rdma_where_nccl_is_told_to(tmp_path):
    ranks = with_nics(each_with(layout("ab"), SMALL_BUFFERS), tmp_path)
    ranks[1]["NCCL_IB_DISABLE"] = "1"
    for _, stats, [warning] in run(on_own_hosts, ranks, init=False):
        assert set(stats["links"].values()) == {"tcp"} and "NCCL_IB_DISABLE" in warning


def test_relaxed_ordering_is_off_where_the_site_turns_it_off(tmp_path):
    ranks = with_nics(forced("ab", "cuda:0 cuda:1"), tmp_path)
    ranks[0]["NCCL_IB_PCI_RELAXED_ORDERING"] = "0"
    run(with_warnings, ranks, init=False)
    logs = [(tmp_path / f"sysfs{rank}/regions").read_text().split() for rank in range(2)]
    assert [any(int(access) & 1 << 20 for access in log[1::2]) for log in logs] == [False, True]
