"""The peak memory of a rank's buffers, for short and long tensors, compared with Gloo's.

    torchrun --standalone --nproc-per-node 2 bench/memory.py

Each rank is its own domain. Ranks that share a GPU are each charged an equal part of its growth.
"""

from __future__ import annotations

import os
from pathlib import Path

import torch
import torch.distributed as dist

import hetccl

MIB = 1 << 20


def host_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def device_mib(device: torch.device, gloo: dist.ProcessGroup) -> float:
    """This rank's share of the GPU's used memory.

    The barriers are Gloo's, since hetccl's would allocate buffers before they are counted.
    """
    if device.type == "cpu":
        return 0.0
    torch.cuda.synchronize(device)
    dist.barrier(gloo)
    free, total = torch.cuda.mem_get_info(device)
    dist.barrier(gloo)
    return (total - free) / MIB / dist.get_world_size()


def main() -> None:
    os.environ["HETCCL_DOMAIN"] = os.environ["RANK"]
    dist.init_process_group("hetccl")
    device = torch.device(hetccl.stats()["device"])
    source = torch.rand(1024 * MIB // 4, device=device)
    # The addition also loads torch's kernels, so that their memory is not counted as buffers.
    target = source + source
    gloo = dist.new_group(backend="gloo")
    for name, group in (("hetccl", None), ("gloo", gloo)):
        on_device, on_host = device_mib(device, gloo), host_mib("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        for size in (128, 1024):
            count = size * MIB // 4
            dist.all_reduce(target[:count], group=group)
            dist.all_to_all_single(target[:count], source[:count], group=group)
            gpu, host = device_mib(device, gloo) - on_device, host_mib("VmHWM") - on_host
            if dist.get_rank() == 0:
                print(f"{name:6} {size:4} MiB tensor: device {gpu:4.0f} MiB, host {host:4.0f} MiB")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
