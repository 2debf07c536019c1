"""An outside plug-in that moves data from device to device, found through its entry point."""

import ast
import re
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from support import CHECKOUT, scenarios
from support.doubles import acme
from support.doubles.nics import with_nics
from support.harness import SMALL_BUFFERS, at_both_paces, each_with, layout, on_doubles, run
from support.scenarios import raises_within
from support.scenarios.rdma_scenarios import with_warnings

from hetccl import backend
from hetccl.device import registry
from hetccl.errors import HetcclError

EXAMPLE = CHECKOUT / "examples/vendor_plugin"
SHARED = {"device_type", "library", "join", "allocate", "free"}
FOR_IPC = {"can_access_peer", "export_ipc", "open_ipc", "close_ipc"}
FOR_RDMA = {"export_dma_buf"}


@pytest.fixture(scope="module")
def on_acme(tmp_path_factory):
    """Installs the example, and gives a function that places ranks on its devices."""
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE, folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", folder / "site", source], check=True, capture_output=True)

    def ranks(domains, devices, **settings):
        placed = on_doubles(layout(domains, **settings), devices)
        return each_with(placed, {**SMALL_BUFFERS, "ACME_SITE": str(folder / "site")})

    return ranks


def every_collective(rank):
    return scenarios.every_collective(rank, (1, 10_007), [torch.bfloat16, torch.int16])


@pytest.mark.slow
@at_both_paces
def test_every_collective_goes_over_ipc_without_staging(on_acme, pace):
    results = run(
        every_collective, pace(on_acme("aab", "acme:0 acme:1 acme:2", require_direct="1"))
    )
    scenarios.assert_bit_identical(results)
    for _, stats in results:
        assert stats["domains"]["a"]["library"] == "accl"
        assert set(stats["links"].values()) == {"ipc"}
        assert stats["host_staged_bytes"] == 0


@pytest.mark.slow
@at_both_paces
def test_every_collective_goes_over_rdma_to_another_vendor_without_staging(on_acme, tmp_path, pace):
    ranks = on_acme("aab", "acme:0 acme:1 cuda:2", require_direct="1", transport="rdma")
    ranks = with_nics(pace(ranks), tmp_path, needs_flush=[True, True, False])
    results = run(every_collective, ranks)
    scenarios.assert_bit_identical(results)
    assert results[2][1]["links"] == {0: "rdma", 1: "rdma"}
    assert [stats["host_staged_bytes"] for _, stats in results] == [0, 0, 0]


def keep_only(bases, members):
    """Replaces the installed plug-in with one that has other bases, and only these members."""
    whole = vars(registry.backends()["acme"])
    own = {"__module__": "partial", **{name: whole[name] for name in members}}
    registry.backends()["acme"] = type("Partial", bases, own)


@pytest.mark.slow
def test_a_plug_in_may_have_only_ipc(on_acme, tmp_path):
    ranks = with_nics(on_acme("abc", "acme:0 acme:1 acme:4"), tmp_path)
    ranks[2]["HETCCL_TRANSPORT"] = "rdma"
    results = run(only_ipc, ranks, init=False)
    _, stats, warnings = results[0]
    assert stats["links"] == {1: "ipc", 2: "rdma"}
    assert stats["host_staged_bytes"] > 0
    assert any("a NIC cannot register acme memory" in warning for warning in warnings)


def only_ipc(launch):
    keep_only((backend.IpcBackend,), SHARED | FOR_IPC)
    return with_warnings(launch)


def only_rdma(launch):
    keep_only((backend.RdmaBackend,), SHARED | FOR_RDMA)
    result = with_warnings(launch)
    assert acme.held
    dist.destroy_process_group()
    assert not acme.held
    return result


@pytest.mark.slow
def test_a_plug_in_may_have_only_rdma(on_acme, tmp_path):
    ranks = with_nics(on_acme("ab", "acme:0 acme:1", require_direct="1"), tmp_path)
    for rank, (_, stats, warnings) in enumerate(run(only_rdma, ranks, init=False)):
        assert (stats["links"], stats["host_staged_bytes"]) == ({1 - rank: "rdma"}, 0)
        assert warnings == []


@pytest.mark.slow
def test_devices_that_cannot_reach_each_other_share_host_memory(on_acme):
    _, stats, _ = run(with_warnings, on_acme("abc", "acme:0 acme:1 acme:4"), init=False)[0]
    assert stats["links"] == {1: "ipc", 2: "shm"}


def without_a_dma_buf(launch):
    def refuse(self, address, nbytes):
        raise HetcclError("this driver is too old")

    registry.backends()["acme"].export_dma_buf = refuse
    result = with_warnings(launch)
    assert not acme.held
    return result


@pytest.mark.slow
def test_a_driver_without_dma_buf_is_staged_with_its_reason(on_acme, tmp_path):
    ranks = with_nics(on_acme("ab", "acme:0 acme:1", transport="rdma"), tmp_path)
    for _, stats, [warning] in run(without_a_dma_buf, ranks, init=False):
        assert stats["host_staged_bytes"] > 0
        assert re.search("stages .*by dma-buf: this driver is too old", warning)


def with_members_missing(launch):
    every, whole = SHARED | FOR_IPC | FOR_RDMA, registry.backends()["acme"]
    for member in sorted(every):
        registry.backends()["acme"] = whole
        keep_only(whole.__bases__, every - {member})
        message = rf"the backend 'acme' \(partial.Partial\) does not define {member}; see "
        raises_within(10, ValueError, message, launch.init)


def test_a_missing_member_is_named(on_acme):
    run(with_members_missing, on_acme("a", "acme:0"), init=False)


@pytest.mark.parametrize("example", ["hetccl_acme.py", "hetccl_intel.py"])
def test_the_examples_import_only_public_names(example):
    public = {"hetccl.backend": backend.__all__, "hetccl.errors": ["HetcclError"]}
    nodes = ast.walk(ast.parse((EXAMPLE / example).read_text()))
    imports = [n for n in nodes if isinstance(n, ast.ImportFrom) and n.module.startswith("hetccl")]
    assert imports
    for node in imports:
        assert {alias.name for alias in node.names} <= set(public[node.module])
