"""An example backend that moves data from device to device, over both `ipc` and `rdma`.

Acme is an imaginary vendor. Its torch extension provides `torch.acme` and `ProcessGroupACCL`, and
its driver is the C library libacme.so. To adapt the example, replace each `call` with the matching
function of your own driver.
"""

import ctypes
from ctypes import byref, c_int, c_uint64
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist

from hetccl.backend import IpcBackend, Joining, Library, RdmaBackend
from hetccl.errors import HetcclError

HANDLE_BYTES = 64


@cache
def driver() -> ctypes.CDLL:
    # Loaded on first use, since hetccl imports every installed backend, even on hosts without Acme.
    return ctypes.CDLL("libacme.so")


def call(name: str, *arguments: Any) -> None:
    if status := getattr(driver(), name)(*arguments):
        raise HetcclError(f"{name} returned error {status}")


class AcmeBackend(IpcBackend, RdmaBackend):
    """hetccl calls the methods that handle memory with this rank's device current."""

    # Every backend needs these three.

    device_type = "acme"
    library = Library("accl", lacks=frozenset({"int16", "band", "bor", "bxor"}))

    def join(self, joining: Joining) -> Any:
        accl = vars(dist)["ProcessGroupACCL"]
        options = accl.Options()
        options._timeout = timedelta(days=20)  # hetccl times the calls itself
        return accl(joining.store, joining.rank, joining.size, options)

    # Both IpcBackend and RdmaBackend need these two.

    def allocate(self, nbytes: int) -> int:
        address = c_uint64()
        call("acmeMalloc", byref(address), c_uint64(nbytes))
        return address.value

    def free(self, address: int) -> None:
        driver().acmeFree(c_uint64(address))

    # IpcBackend needs these four.

    def can_access_peer(self, index: int) -> bool:
        answer = c_int()
        call("acmeCanAccessPeer", byref(answer), index)
        return bool(answer.value)

    def export_ipc(self, address: int) -> bytes:
        handle = ctypes.create_string_buffer(HANDLE_BYTES)
        call("acmeIpcExport", handle, c_uint64(address))
        return handle.raw

    def open_ipc(self, handle: bytes) -> int:
        address = c_uint64()
        call("acmeIpcOpen", byref(address), handle)
        return address.value

    def close_ipc(self, address: int) -> None:
        driver().acmeIpcClose(c_uint64(address))

    # RdmaBackend needs this one.

    def export_dma_buf(self, address: int, nbytes: int) -> tuple[int, int]:
        fd, offset = c_int(), c_uint64()
        call("acmeDmaBufExport", byref(fd), byref(offset), c_uint64(address), c_uint64(nbytes))
        return fd.value, offset.value
