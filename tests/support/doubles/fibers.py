"""Lets the CUDA and HIP doubles run hetccl.moe's fused kernels, whose threads work together.

fibers.h runs the threads. Compiling takes seconds, so a rank's double has a compiler for hetccl.moe
only if `with_fused_kernels` gave it one. Any other rank uses torch's operations, as a plug-in does.
"""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path


@cache
def can_compile():
    """AMD's lines use _Float16, which g++ has from version 12 on."""
    probe = ["g++", "-fsyntax-only", "-xc++", "-"]
    return bool(shutil.which("g++")) and not (
        subprocess.run(probe, input=b"_Float16 half;", capture_output=True).returncode
    )


def with_fused_kernels(ranks, architectures):
    """The same ranks, each on a GPU of one of the `architectures`, such as "sm_90 gfx942"."""
    named = zip(ranks, architectures.split(), strict=True)
    return [{**own, "DOUBLES_ARCHITECTURE": architecture} for own, architecture in named]


def is_wanted():
    return "DOUBLES_ARCHITECTURE" in os.environ


def properties(vendor):
    """What `get_device_properties` says of the GPU's architecture."""
    name = os.environ.get("DOUBLES_ARCHITECTURE", "gfx942" if vendor == "amd" else "sm_90")
    sizes = {
        "warp_size": 64 if name.startswith("gfx9") else 32,
        "multi_processor_count": 3 if is_wanted() else 132,
    }
    return {"gcnArchName": f"{name}:sramecc+:xnack-", "major": 9, "minor": 0, **sizes}


def prelude(options, is_hip):
    """What goes before a source that is compiled with `options`."""
    if not any(each.startswith(b"-DLANES=") for each in options):
        return ""
    return "#define __HIP__\n" * is_hip + Path(__file__).with_suffix(".h").read_text()
