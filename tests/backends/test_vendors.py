"""The real backends of all vendors, against the doubles of their drivers and libraries."""

import ctypes
import mmap
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from hetccl.backends import gpu, hip, hiprtc
from support import CHECKOUT, scenarios
from support.doubles import VENDORS, ascend, device, library, needs_vendor, rocm, streams
from support.doubles.nics import with_nics
from support.harness import (
    SMALL_BUFFERS,
    at_both_paces,
    each_with,
    layout,
    on_devices,
    on_doubles,
    outcomes,
    run,
)
from support.scenarios import (
    Suite,
    meet,
    poison,
    raises_within,
    reduce_until_it_raises,
    same,
    values,
)
from support.scenarios.rdma_scenarios import with_warnings
from torch.distributed import ReduceOp

import hetccl
from hetccl.errors import HetcclError, PeerError

pytestmark = [needs_vendor("hip"), needs_vendor("torch_npu")]


def found_by_vendor(devices, **settings):
    """No rank names its domain."""
    ranks = on_doubles(layout([""] * len(devices.split()), **settings), devices)
    return each_with(ranks, SMALL_BUFFERS)


def what_hccl_lacks_and_the_rest(rank):
    suite = Suite()
    suite.everything(10_007)
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int32):
        for op in (ReduceOp.AVG, ReduceOp.PRODUCT):
            suite.all_reduce(3001, op, dtype)
    suite.reduce_scatter(501, ReduceOp.MAX, torch.uint8)
    bits = values(rank, 3001, torch.int64)
    dist.all_reduce(bits, ReduceOp.BXOR)
    wanted = values(0, 3001, torch.int64)
    for peer in range(1, suite.size):
        wanted ^= values(peer, 3001, torch.int64)
    same(bits, wanted)
    suite.async_op = True
    suite.everything(37)
    return suite.digest.hexdigest(), hetccl.stats()


@pytest.mark.slow
@at_both_paces
def test_nccl_rccl_and_hccl_in_one_group(tmp_path, pace):
    ranks = found_by_vendor("cuda:0 rocm:2 ascend:4 cuda:1 rocm:3 ascend:5", transport="rdma")
    ranks = with_nics(pace(ranks), tmp_path, needs_flush=[False, True, False] * 2)
    results = run(with_warnings, ranks, what_hccl_lacks_and_the_rest, init=False)
    scenarios.assert_bit_identical([result for result, _, _ in results])
    for rank, (_, stats, warnings) in enumerate(results):
        libraries = {name: domain["library"] for name, domain in stats["domains"].items()}
        assert libraries == {"cuda": "nccl", "rocm": "rccl", "ascend": "hccl"}
        assert (stats["host_staged_bytes"] > 0) == (stats["domain"] == "ascend")
        staging = [warning for warning in warnings if "through the host over rdma" in warning]
        assert len(staging) == (stats["domain"] == "ascend")
        assert stats["links"][(rank + 1) % 6] == "rdma"


@pytest.mark.parametrize("vendor", ["rocm", pytest.param("ascend", marks=pytest.mark.slow)])
@at_both_paces
def test_the_border_reduction_is_the_librarys(vendor, pace):
    ranks = pace(found_by_vendor(f"{vendor}:0 {vendor}:1 cpu", reduce="border"))
    results = run(scenarios.every_collective, ranks, (1, 10_007), [torch.float16, torch.int8])
    scenarios.assert_bit_identical(results)
    assert results[0][1]["border_reductions"] > 0
    assert results[0][1]["links"] == {1: "ipc" if vendor == "rocm" else "shm", 2: "shm"}


def patched_calls(launch):
    from torch.distributed import batch_isend_irecv, gather

    rank, on_ascend = launch.rank, launch.rank == 0
    assert gather.__name__ == ("_gather" if on_ascend else "gather")
    store = dist.PrefixStore("gloo", dist.TCPStore("127.0.0.1", launch.port))
    if on_ascend:
        # As torch_npu 2.10 does.
        torch.nn.SyncBatchNorm.forward = lambda module, batch: batch
        torch.nn.SyncBatchNorm.forward.__module__ = "torch_npu.utils._module"
    # torch's store keys begin with the first device type that the backend is asked for.
    launch.init(["npu:hetccl", "cuda:hetccl", "hetccl"][rank])
    pair = dist.new_group([0, 2])
    for group, root in [(None, 0), (None, 1), (pair, 2)]:
        members = [0, 2] if group is not None else [0, 1, 2]
        if rank in members:
            parts = [poison(5) for _ in members] if rank == root else None
            gather(values(rank, 5), parts, root, group)
            for part, member in zip(parts or [], members, strict=False):
                same(part, values(member, 5))
    objects = [None] * 3 if on_ascend else None
    dist.gather_object("x" * rank, objects, dst=0)
    assert objects == (["", "x", "xx"] if on_ascend else None)

    outputs = {tag: poison(30_000) for tag in (7, 8)}
    sends = [(dist.isend, values(rank, 30_000, salt=tag), (rank + 1) % 3, tag) for tag in (8, 7)]
    receives = [(dist.irecv, output, (rank - 1) % 3, tag) for tag, output in outputs.items()]
    posts = [dist.P2POp(op, tensor, peer, tag=tag) for op, tensor, peer, tag in receives + sends]
    for work in batch_isend_irecv(posts):
        work.wait()
    for tag, output in outputs.items():
        same(output, values((rank - 1) % 3, 30_000, salt=tag))

    if on_ascend:
        normalise = torch.nn.SyncBatchNorm(3)
        raises_within(5, ValueError, "wrong statistics", normalise, outputs[7])
        assert normalise.eval()(outputs[7]) is outputs[7]
        # Other backends' groups still get torch_npu's own, which asks for a backend's batch.
        other = dist.ProcessGroup(store, 0, 1)
        post = type("", (), {"group": other, "tensor": outputs[7]})
        raises_within(5, RuntimeError, "No backend type", batch_isend_irecv, [post])


def test_torch_npus_patches_on_the_ascend_rank_alone():
    run(patched_calls, found_by_vendor("ascend:0 cuda:0 cpu"), init=False)


def tiled_tensor(rank):
    communicator, tensor = dist.group.WORLD.communicator, values(rank, 100)
    ascend.tiled.add(tensor.data_ptr())
    executor = communicator._launcher_in_use().executor
    launch, seen = executor.launch, []
    executor.launch = lambda *given: seen.extend(given[1]) or launch(*given)
    dist.all_reduce(tensor)
    same(tensor, values(0, 100) + values(1, 100))
    assert seen[0].data_ptr() != tensor.data_ptr()
    assert ascend.pinned
    dist.destroy_process_group()
    assert not ascend.pinned


def test_an_ascend_rank_pins_its_slots_and_copies_a_tiled_tensor():
    ranks = each_with(found_by_vendor("ascend:0 ascend:1"), {"HETCCL_LIBRARY": "builtin"})
    run(tiled_tensor, ranks)


def with_a_dead_peer(rank):
    # Enough messages for HIP's streams to be doing the waiting.
    for _ in range(30):
        Suite().all_reduce(1000)
    meet()
    if rank == 1:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    raises_within(10, PeerError, "rank 1 on .* died", reduce_until_it_raises)
    return "raised"


@at_both_paces
def test_a_dead_peer_ends_an_hccl_call_and_a_hip_wait(pace):
    results, codes = outcomes(with_a_dead_peer, pace(found_by_vendor("ascend:0 ascend:1 rocm:0")))
    assert results == ["raised", None, "raised"], results
    assert codes == [0, -signal.SIGKILL, 0]


def counting_destroyed_events(rank):
    made, destroyed = [], []
    streams.Event.__init__ = lambda event: made.append(1)
    streams.Event.__del__ = lambda event: destroyed.append(1)
    for _ in range(5):
        Suite(async_op=True).everything(1001)
    assert 0 < len(made) < 50
    assert not destroyed


def test_events_are_reused_since_destroying_one_can_block():
    run(counting_destroyed_events, found_by_vendor("ascend:0 cuda:0"))


def with_a_broken_device(rank):
    def broken(event):
        raise RuntimeError("the card fell off the bus")

    Suite().all_reduce(1000)
    meet()
    if rank == 0:
        streams.Event.synchronize = broken
    raises_within(10, HetcclError, "rank 0 on .* fell off the bus", reduce_until_it_raises)


def test_an_error_on_the_device_fails_the_group():
    run(with_a_broken_device, found_by_vendor("ascend:0 cpu"))


def test_the_double_has_only_what_torch_npus_binary_has():
    hccl = library.ProcessGroupHCCL
    names = [hccl.__name__, *hccl.Options.__slots__[1:]]
    with open(ascend.SOURCE / "lib/libtorch_npu.so", "rb") as file:
        binary = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    for name in [*names, hccl.watchdog_setting, "get_npu_format"]:
        assert binary.find(f"{name}\0".encode()) >= 0, name


def test_canns_prototypes_are_those_of_its_header():
    path = ascend.SOURCE / "include/acl/acl_rt.h"
    if not path.exists():
        pytest.skip("torch_npu has CANN's whole header only from 2.13 on")
    header = path.read_text()
    types = {
        "void*": ctypes.c_void_p,
        "void**": ctypes.POINTER(ctypes.c_void_p),
        "uint64_t": ctypes.c_uint64,
        "aclrtHostRegisterType": ctypes.c_int,
        "aclrtMemMallocPolicy": ctypes.c_int,
        "size_t": ctypes.c_size_t,
        "int32_t": ctypes.c_int32,
        "int32_t*": ctypes.POINTER(ctypes.c_int32),
        "char*": ctypes.c_void_p,
        "constchar*": ctypes.c_void_p,
    }
    for name, arguments in ascend.ACL.items():
        declared = re.search(rf"aclError {name}\((.*?)\);", header, re.S)[1].split(",")
        assert [types[re.sub(r"\w+$|\s", "", each)] for each in declared] == arguments


def test_hips_prototypes_and_constants_are_hip_pythons(monkeypatch):
    monkeypatch.syspath_prepend(VENDORS)
    from hip import hip as real

    for name, types in {**hip.PROTOTYPES, **hiprtc.PROTOTYPES}.items():
        declared = [hip.IpcHandle if kind is rocm.Handle else kind for kind in rocm.prototype(name)]
        assert types == declared, name
    waits = real.hipDeviceAttribute_t.hipDeviceAttributeCanUseStreamWaitValue
    for ours, theirs in [
        (hip.CAN_USE_STREAM_WAIT_VALUE, waits),
        (hip.COPY_BY_ADDRESS, real.hipMemcpyKind.hipMemcpyDefault),
        (gpu.CAPTURE_RELAXED, real.hipStreamCaptureMode.hipStreamCaptureModeRelaxed),
        (hip.BUFFER_ID, real.hipPointer_attribute.HIP_POINTER_ATTRIBUTE_BUFFER_ID),
        (hip.WAIT_AT_LEAST, real.hipStreamWaitValueGte),
        (gpu.PORTABLE_AND_MAPPED, real.hipHostRegisterPortable | real.hipHostRegisterMapped),
        (gpu.LAZY_PEER_ACCESS, real.hipIpcMemLazyEnablePeerAccess),
        (gpu.NON_BLOCKING, real.hipStreamNonBlocking),
        (gpu.IPC_HANDLE_BYTES, real.HIP_IPC_HANDLE_SIZE),
    ]:
        assert ours == theirs
    attributes = real.hipPointerAttribute_t(allocationFlags=hip.UNCACHED, device=5)
    assert attributes.c_sizeof() == ctypes.sizeof(hip.PointerAttributes)
    ours = hip.PointerAttributes.from_address(int(attributes))
    assert (ours.allocationFlags, ours.device) == (hip.UNCACHED, 5)


def test_a_failed_hip_call_leaves_no_error_for_torch_to_find(monkeypatch):
    kept = []
    library = SimpleNamespace(
        hipFree=lambda address: kept.append(1) or 1, hipGetLastError=lambda: kept.pop()
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda path: library)
    with pytest.raises(HetcclError, match="hipFree returned error 1"):
        hip.Hip("libamdhip64.so").call("hipFree", 8)
    assert not kept


def with_a_plug_in(launch, site):
    sys.path.append(str(site))
    device.replace_torch([], xpu=device.runtime("intel"))
    os.environ[library.ProcessGroupNCCL.watchdog_setting] = "0"
    dist.ProcessGroupXCCL = library.ProcessGroupNCCL
    launch.init()
    return scenarios.every_collective(launch.rank, (1, 10_007), [torch.int16])


@pytest.mark.slow
def test_a_vendor_is_added_from_outside_the_tree(tmp_path):
    source = shutil.copytree(CHECKOUT / "examples/vendor_plugin", tmp_path / "in")
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", source], check=True, capture_output=True)
    ranks = each_with(on_devices(layout([""] * 3), "xpu:0", "xpu:1", "cpu"), SMALL_BUFFERS)
    results = run(with_a_plug_in, ranks, tmp_path / "site", init=False)
    scenarios.assert_bit_identical(results)
    assert results[2][1]["domains"]["intel"]["library"] == "xccl"


def never_sets_its_device(rank):
    # Any torch operation on the rank's device enters and leaves such a guard.
    with streams.on_card(streams.own_card()):
        pass
    Suite().everything(1001)
    (domain,) = hetccl.stats()["domains"].values()
    return domain["library"]


def test_nccl_works_on_every_card_of_a_program_that_never_sets_its_device():
    assert run(never_sets_its_device, found_by_vendor("cuda:1 cuda:2")) == ["nccl", "nccl"]


@pytest.mark.parametrize(
    ("devices", "library"), [("rocm:0 rocm:1", "rccl"), ("rocm:1 rocm:1", "builtin")]
)
def test_amd_cards_that_have_no_uuid_are_told_apart(devices, library):
    ranks = each_with(found_by_vendor(devices), {"DOUBLES_UUID": "GPU-XX"})
    assert run(never_sets_its_device, ranks) == [library, library]
