"""The memory that a driver manages: device blocks, pinned host memory, and the counters in it."""

import ctypes
import itertools
import json
import mmap
import os
import time

from . import allocator, streams

# A block does not begin its dma-buf, so that code which ignores the offset fails.
BLOCK_OFFSET = 2 * mmap.PAGESIZE
# Nor does a device see pinned memory at the host's address.
_ALIAS = 1 << 47


class Memory:
    def __init__(self, block_offset):
        self.block_offset, self._blocks, self._pinned = block_offset, {}, {}
        self._numbers, self._next_number = {}, itertools.count(1)

    def allocate(self, nbytes):
        fd = os.memfd_create("device-memory")
        os.ftruncate(fd, self.block_offset + nbytes)
        return self._map(fd)

    def handle(self, pointer):
        streams.check_card()
        return json.dumps([os.getpid(), self._blocks[pointer][0]]).encode().ljust(64)

    def number_of(self, address):
        """A number that no other allocation has had. The caching allocator's blocks share 0."""
        found = self.range_of(address)
        return self._numbers[found[0]] if found else 0

    def range_of(self, address):
        """The start and size of the driver's allocation that holds an address, if there is one."""
        streams.check_card()
        for pointer, (_, mapping) in list(self._blocks.items()):
            if 0 <= address - pointer < (nbytes := len(mapping) - self.block_offset):
                return pointer, nbytes
        return None

    def open(self, handle):
        return self._map(os.open("/proc/{}/fd/{}".format(*json.loads(handle)), os.O_RDWR))

    def free(self, pointer):
        streams.check_card()
        allocator.disown(pointer)
        fd, mapping = self._blocks.pop(pointer)
        del self._numbers[pointer]
        os.close(fd)
        mapping.close()

    def export(self, pointer, nbytes):
        assert nbytes % mmap.PAGESIZE == 0
        return os.dup(self._blocks[pointer][0])

    def pin(self, address, nbytes):
        streams.check_card()
        self._pinned[address] = range(address, address + nbytes)

    def alias(self, address):
        return self._pinned[address].start + _ALIAS

    def unpin(self, address):
        del self._pinned[address]

    def seen_by_a_kernel(self, address):
        assert address & _ALIAS
        return address - _ALIAS

    def is_pinned(self, address):
        """Whether `address` is the host's or the device's address of some pinned memory.

        A kernel may be given more bits above an address, which this ignores.
        """
        return any(address % _ALIAS in pinned for pinned in list(self._pinned.values()))

    def copy(self, handle, target, source, nbytes):
        streams.launch(streams.by_handle(handle), ctypes.memmove, target, source, nbytes)

    def writer(self, kind):
        """Returns the driver function that queues a write to a counter of the C type `kind`."""

        def write(handle, alias, value, flags):
            word = self._word(alias, kind)
            streams.launch(streams.by_handle(handle), setattr, word, "value", value)

        return write

    def wait(self, handle, alias, passes):
        counter = self._word(alias)
        stream, start = streams.by_handle(handle), time.monotonic()
        assert not stream.capture, "a graph's wait would have the same value in every replay"
        if streams.queues:
            streams.wait_until(stream, lambda: passes(counter.value))
            return
        while not passes(counter.value):
            time.sleep(min((time.monotonic() - start) / 8, 0.005))

    def _word(self, alias, kind=ctypes.c_uint32):
        assert any(alias - _ALIAS in pinned for pinned in list(self._pinned.values()))
        return kind.from_address(alias - _ALIAS)

    def _map(self, fd):
        streams.check_card()
        mapping = mmap.mmap(fd, 0)
        pointer = ctypes.addressof(ctypes.c_char.from_buffer(mapping)) + self.block_offset
        self._numbers[pointer] = next(self._next_number)
        self._blocks[pointer] = fd, mapping
        return pointer
