"""The kernels, without a card: the vendors' compilers build them, and the host runs the sum."""

import ctypes
import re
import sys
from pathlib import Path

import pytest
import torch
from hetccl.backends import hiprtc, stage_kernels
from hetccl.backends.nvrtc import compiled
from support import CHECKOUT, real_hiprtc, scenarios
from support.doubles import VENDORS, needs_vendor, nvrtc
from support.harness import each_with, layout, on_doubles, run

from hetccl.errors import HetcclError
from hetccl.kv.engine import copiers
from hetccl.moe import kernels
from hetccl.moe.rows import FORMATS

MOE = Path(kernels.__file__).parent
# A100, H100 and B200.
CAPABILITIES = 80, 90, 100
# MI300, MI200 and a Radeon, with their lanes and FP8. This HIPRTC is older than the MI350's gfx950.
ARCHITECTURES = {
    "gfx942:sramecc+:xnack-": (64, torch.float8_e4m3fnuz),
    "gfx90a": (64, torch.float8_e4m3fn),
    "gfx1100": (32, torch.float8_e4m3fn),
}


def builds(lanes, fp8_dtype):
    """The files that hetccl compiles together, their options, and the kernels that it launches."""
    python = "".join(path.read_text() for path in MOE.glob("*.py"))
    moving = set(re.findall(r'\._launch\(\s*module,\s*"(\w+)"', python))
    indexing = set(re.findall(r'fused\(\s*"(\w+)"', python))
    files = [CHECKOUT / "backends" / name for name in stage_kernels.FILES]
    yield files, stage_kernels.OPTIONS, set(stage_kernels.NAMES)
    yield copiers.SOURCES, copiers.OPTIONS, {copiers.KERNEL}
    sending = set(re.findall(r'_Half\("(\w+)"', python))
    for name, launched in {"indices": indexing, "rows": moving, "low_latency": sending}.items():
        for dtype in [torch.float32] if name == "indices" else FORMATS:
            paths = [MOE / file for file in kernels.SOURCES[name]]
            yield paths, kernels.options_for(dtype, fp8_dtype, lanes), launched


def joined(paths):
    return b"".join(path.read_bytes() for path in paths)


def test_the_compilers_are_given_every_source_file():
    folders = CHECKOUT / "hetccl", CHECKOUT / "backends", CHECKOUT / "transports"
    found = {path.name for folder in folders for path in folder.rglob("*.cu")}
    assert found == {path.name for paths, _, _ in builds(32, torch.float8_e4m3fn) for path in paths}


def real_nvrtc():
    """For a process of its own, since torch too would find these packages."""
    sys.path.insert(0, str(VENDORS))
    for name in ("libnvrtc-builtins.so.*", "libnvrtc.so.*"):
        (library,) = (VENDORS / "nvidia/cuda_nvrtc/lib").glob(name)
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    for name in [name for name in sys.modules if name.partition(".")[0] == "cuda"]:
        del sys.modules[name]


def compile_for_nvidia(launch, capability):
    real_nvrtc()
    for paths, options, launched in builds(32, torch.float8_e4m3fn):
        cubin = compiled(joined(paths), options, capability).decode("latin-1")
        assert set(re.findall(r"\.nv\.constant0\.(\w+)\0", cubin)) == launched, paths
    with pytest.raises(HetcclError, match='identifier "missing" is undefined'):
        compiled(b"__global__ void bad(int *out) { *out = missing; }", [], capability)


@needs_vendor("nvidia")
@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_nvrtc_compiles_every_kernel(capability):
    run(compile_for_nvidia, layout("a"), capability, init=False)


def compile_for_amd(launch, architecture):
    real_hiprtc.install()
    for paths, options, launched in builds(*ARCHITECTURES[architecture]):
        found = real_hiprtc.kernels_in(hiprtc.compiled(joined(paths), options, architecture))
        # Scratch memory is far slower than registers, and the driver may wait to allocate it.
        scratch = {name: needs["scratch"] for name, needs in found.items()}
        assert scratch == dict.fromkeys(launched, 0), (paths, options, scratch)


@real_hiprtc.needs_hiprtc
@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_hiprtc_compiles_every_kernel_without_scratch_memory(architecture):
    run(compile_for_amd, layout("a"), architecture, init=False)


def summed_by_the_kernel(rank, nbytes):
    from hetccl.executor.device_fold import DeviceFolder

    # Otherwise torch's kernels could be doing the work.
    del DeviceFolder.fold
    return scenarios.sums_of_any_bits(rank, nbytes)


@nvrtc.needs_compiler
@pytest.mark.parametrize("wire", ["none", pytest.param("bf16", marks=pytest.mark.slow)])
def test_the_sums_source_rounds_as_the_host_does(wire):
    memory = {"HETCCL_HOST_MEMORY": "16M", "HETCCL_DEVICE_MEMORY": "16M"}
    ranks = each_with(layout("abc", wire_dtype=wire), memory)
    # An owner's own term does not cross as bfloat16, so both jobs must give each element the same
    # owner. Their slots differ, so that holds only for a tensor that is a single chunk in both.
    nbytes = 300_000 if wire == "none" else 100_000
    on_the_host, *_ = run(scenarios.sums_of_any_bits, ranks, nbytes)
    for results in run(summed_by_the_kernel, on_doubles(ranks, "cuda:0 cuda:0 cpu"), nbytes):
        assert all(map(torch.equal, results, on_the_host))
