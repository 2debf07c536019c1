"""torch's device module, such as `torch.cuda`, as all the vendors' doubles imitate it."""

import os
from importlib import import_module
from types import SimpleNamespace

import torch

from . import fibers, streams


def runtime(vendor, **more):
    """A module like `torch.cuda`, for a host with eight of the vendor's devices."""

    def properties(index):
        place = {"pci_domain_id": 0, "pci_bus_id": 0x10 * (index + 1), "pci_device_id": 0}
        place |= fibers.properties(vendor)
        uuid = os.environ.get("DOUBLES_UUID", f"{vendor}-{index}")
        name = os.environ.get("DOUBLES_NAME", vendor)
        return SimpleNamespace(uuid=uuid, name=name, total_memory=1 << 30, **place)

    functions = {
        "is_available": lambda: True,
        "is_initialized": lambda: False,
        "device_count": lambda: 8,
        "current_device": streams.torchs_card,
        "set_device": streams.set_card,
        "device": streams.on_card,
        "get_device_properties": properties,
        "Stream": streams.Stream,
        "stream": streams.on_stream,
        "current_stream": streams.current_stream,
        "is_current_stream_capturing": lambda: bool(streams.thread.stream.capture),
    }
    return SimpleNamespace(**{**functions, **more})


class Overlay:
    """A module, with some of its names replaced."""

    def __init__(self, module, **replaced):
        self.__dict__.update(replaced, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


def replace_torch(modules, **replaced):
    """Gives hetccl's `modules` a torch in which every device is the CPU under another name."""
    overlay = Overlay(
        torch,
        device=lambda kind, index: torch.device("cpu", index if streams.queues else None),
        empty=lambda *shape, pin_memory=False, **options: torch.empty(*shape, **options),
        **replaced,
    )
    for module in ("hetccl.backend", *modules):
        import_module(module).torch = overlay
    if not streams.queues:
        import_module("hetccl.backend").TorchBackend.future_devices = lambda self: []
