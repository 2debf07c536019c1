"""A double of a host's RDMA NICs: a sysfs tree for the rank, and verbs/pyverbs for its proxy."""

import json
import os
import sys
import threading
from contextlib import contextmanager
from ipaddress import IPv6Address, ip_address
from pathlib import Path

import torch

UNUSED_GID = IPv6Address(0).exploded


def add_pci_device(sysfs, path, cores="ffffffff,ffffffff"):
    """Adds a PCI device to the sysfs tree. `path` leads from a root complex to the device."""
    device = sysfs / "devices" / path
    device.mkdir(parents=True)
    (device / "local_cpus").write_text(f"{cores}\n")
    (sysfs / "bus/pci/devices").mkdir(parents=True, exist_ok=True)
    (sysfs / "bus/pci/devices" / device.name).symlink_to(device)
    return device


def add_nic(sysfs, name, gids, device=None, layer="Ethernet", state="4: ACTIVE", rate=400, abi=1):
    """Adds a NIC to the sysfs tree.

    A GID is an address and its RoCE version, or None if unreadable.
    """
    nic = sysfs / "class/infiniband" / name
    files = {
        "node_type": "1: CA",
        "node_guid": f"guid-of-{name}",
        "ports/1/link_layer": layer,
        "ports/1/state": state,
        "ports/1/rate": f"{rate} Gb/sec (4X NDR)",
        f"ports/1/gids/{len(gids)}": UNUSED_GID,
    }
    for index, (address, version) in enumerate(gids):
        mapped = f"::ffff:{address}" if ip_address(address).version == 4 else address
        digits = f"{int(IPv6Address(mapped)):032x}"
        files[f"ports/1/gids/{index}"] = ":".join(digits[k : k + 4] for k in range(0, 32, 4))
        if version:
            files[f"ports/1/gid_attrs/types/{index}"] = ["IB/RoCE v1", "RoCE v2"][version - 1]
    node = sysfs / "class/infiniband_verbs" / f"uverbs-{name}"
    files |= {node / "ibdev": name, node / "abi_version": abi}
    for path, text in files.items():
        (nic / path).parent.mkdir(parents=True, exist_ok=True)
        (nic / path).write_text(f"{text}\n")
    if device:
        (nic / "device").symlink_to(device)


def with_nics(ranks, folder, counts=None, **behaviour):
    """Gives each rank its own NICs. `behaviour` is described in verbs/pyverbs/__init__.py."""
    equipped, behaviour["gpu"] = [], torch.cuda.is_available()
    for rank, settings in enumerate(ranks):
        sysfs = folder / f"sysfs{rank}"
        for nic in range(counts[rank] if counts else 1):
            if rails := behaviour.get("rails"):
                add_nic(sysfs, f"mlx5_{rank % rails}", [(f"198.18.{rank % rails}.{rank + 1}", 2)])
            else:
                add_nic(sysfs, f"mlx5_{nic}", [(f"192.0.2.{10 * rank + nic + 1}", 2)])
        own = {
            name: value[rank] if isinstance(value, list) else value
            for name, value in behaviour.items()
        }
        equipped.append(
            {
                **settings,
                "DOUBLES": f"{settings.get('DOUBLES', '')} nics",
                "VERBS_DOUBLE": json.dumps({"folder": str(folder), "sysfs": str(sysfs), **own}),
            }
        )
    return equipped


@contextmanager
def outage(folder, fault, *nics):
    """Gives these NICs of every host a fault from verbs/pyverbs/faults.py, for the `with` block."""
    for nic in nics:
        Path(folder, "next-outage").write_text(fault)
        Path(folder, "next-outage").rename(Path(folder, f"outage-{nic}"))
    yield
    for nic in nics:
        Path(folder, f"outage-{nic}").unlink()


def install():
    from hetccl.backends.cuda import CudaBackend
    from hetccl.transports.rdma import handshake, ports, sharing

    settings = json.loads(os.environ["VERBS_DOUBLE"])
    ports.SYSFS = Path(settings["sysfs"])
    # The double's NICs are threads of the proxy, which a busy machine can stop for seconds.
    sharing.TICK_SECONDS, handshake._GRACE_SECONDS = 1.0, 5.0
    verbs = str(Path(__file__).with_name("verbs"))
    sys.path.insert(0, verbs)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [verbs, os.environ.get("PYTHONPATH")]))
    # Some kernels give all dma-bufs one inode.
    export, one_at_a_time = CudaBackend.dma_buf, threading.Lock()

    @contextmanager
    def recorded(backend, block):
        """Exports a dma-buf, and notes the block's IPC handle, since only a real NIC can map it."""
        with one_at_a_time, export(backend, block) as (fd, offset):
            note = Path(settings["sysfs"], f"dma-buf-{os.fstat(fd).st_ino}")
            note.write_text(json.dumps([backend.handle(block).hex(), block.nbytes]))
            yield fd, offset

    if torch.cuda.is_available():
        CudaBackend.dma_buf = recorded
