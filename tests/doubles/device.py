"""What the vendors' doubles share: device memory, pinned memory, and torch's view of a device."""

import ctypes
import json
import mmap
import os
import time
from contextlib import nullcontext
from importlib import import_module
from types import SimpleNamespace

import torch

# A block does not begin its dma-buf, so that code which ignores the offset fails.
BLOCK_OFFSET = 2 * mmap.PAGESIZE
# Nor does a device see pinned memory at the host's address.
_ALIAS = 1 << 60


class Memory:
    def __init__(self, block_offset):
        self.block_offset, self._blocks, self._pinned = block_offset, {}, {}

    def allocate(self, nbytes):
        fd = os.memfd_create("device-memory")
        os.ftruncate(fd, self.block_offset + nbytes)
        return self._map(fd)

    def handle(self, pointer):
        return json.dumps([os.getpid(), self._blocks[pointer][0]]).encode().ljust(64)

    def open(self, handle):
        return self._map(os.open("/proc/{}/fd/{}".format(*json.loads(handle)), os.O_RDWR))

    def free(self, pointer):
        fd, mapping = self._blocks.pop(pointer)
        os.close(fd)
        mapping.close()

    def export(self, pointer, nbytes):
        assert nbytes % mmap.PAGESIZE == 0
        return os.dup(self._blocks[pointer][0])

    def pin(self, address, nbytes):
        self._pinned[address] = range(address, address + nbytes)

    def alias(self, address):
        return self._pinned[address].start + _ALIAS

    def unpin(self, address):
        del self._pinned[address]

    def seen_by_a_kernel(self, address):
        assert not any(address in pinned for pinned in list(self._pinned.values()))
        return address % _ALIAS

    def word(self, alias, kind=ctypes.c_uint32):
        assert any(alias - _ALIAS in pinned for pinned in list(self._pinned.values()))
        return kind.from_address(alias - _ALIAS)

    def wait(self, alias, passes):
        counter, start = self.word(alias), time.monotonic()
        while not passes(counter.value):
            time.sleep(min((time.monotonic() - start) / 8, 0.005))

    def _map(self, fd):
        mapping = mmap.mmap(fd, 0)
        pointer = ctypes.addressof(ctypes.c_char.from_buffer(mapping)) + self.block_offset
        self._blocks[pointer] = fd, mapping
        return pointer


class Event:
    def record(self, stream):
        assert isinstance(stream, Stream)

    def wait(self, stream):
        assert isinstance(stream, Stream)

    def query(self):
        return True

    def synchronize(self):
        pass


class Stream:
    cuda_stream = 0

    def __init__(self, *where, priority=0):
        pass

    def record_event(self):
        return Event()

    def wait_event(self, event):
        assert isinstance(event, Event)

    def synchronize(self):
        pass


def runtime(vendor, **more):
    """`torch.cuda` or the like, on a host with eight of the vendor's cards."""

    def properties(index):
        place = {"pci_domain_id": 0, "pci_bus_id": 0x10 * (index + 1), "pci_device_id": 0}
        place["gcnArchName"] = "gfx942:sramecc+:xnack-"
        return SimpleNamespace(uuid=f"{vendor}-{index}", name=vendor, total_memory=1 << 30, **place)

    functions = {
        "is_available": lambda: True,
        "is_initialized": lambda: False,
        "device_count": lambda: 8,
        "current_device": lambda: 0,
        "set_device": lambda index: None,
        "device": lambda index: nullcontext(),
        "get_device_properties": properties,
        "Stream": Stream,
        "stream": lambda stream: nullcontext(),
        "current_stream": lambda device: Stream(),
        "is_current_stream_capturing": lambda: False,
    }
    return SimpleNamespace(**{**functions, **more})


class Overlay:
    """A module, with some of its names replaced."""

    def __init__(self, module, **replaced):
        self.__dict__.update(replaced, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


def replace_torch(modules, **replaced):
    """In those modules, every device is the CPU under another name."""
    overlay = Overlay(
        torch,
        device=lambda kind, index: torch.device("cpu"),
        empty=lambda *shape, pin_memory=False, **options: torch.empty(*shape, **options),
        **replaced,
    )
    for module in ("hetccl.backend", *modules):
        import_module(module).torch = overlay
    import_module("hetccl.backend").TorchBackend.future_devices = lambda self: []
