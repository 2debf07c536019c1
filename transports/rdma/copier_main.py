"""The copier's main script, run as `python copier_main.py MODULE CLASS INDEX FD`.

It opens the device INDEX with the backend CLASS of MODULE, and copies between the rank's device
memory and a host buffer that it shares with the proxy. FD is its socket to the proxy, which gets a
message when the imports are done, and one for each request. proxy/copier.py says why it is needed.
"""

from __future__ import annotations

import ctypes
import json
import os
import signal
import socket
import sys
from contextlib import ExitStack
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from hetccl.backend import IpcBackend

_PR_SET_PDEATHSIG = 1
_MOST_ERROR_CHARACTERS = 500


def _serve(control: socket.socket, module: str, name: str, index: int) -> None:
    kind: type[IpcBackend] = getattr(import_module(module), name)
    from hetccl.transports.rdma.proxy import messages

    from hetccl.device.memory import HostMemory, Place

    messages.send(control, {})
    order, fds = messages.receive(control)
    if order is None:
        return
    buffer, backend = HostMemory(os.fstat(fds[0]).st_size, fds[0]), kind(index, 0)
    backend.enter_thread()
    mapped: dict[str, tuple[Tensor, ExitStack]] = {}
    with backend.active(), backend.copying_stream() as stream, backend.pinned(buffer):
        messages.send(control, {})
        while order := messages.receive(control)[0]:
            handle = order["handle"]
            if order["verb"] == "unmap":
                mapped.pop(handle)[1].close()
            else:
                if handle not in mapped:
                    opened = backend.opened(bytes.fromhex(handle), order["block_bytes"])
                    mapped[handle] = (held := ExitStack()).enter_context(opened), held
                block, host = mapped[handle][0], Place(buffer.address)
                device = Place(block.data_ptr() + order["offset"], block)
                target, source = (host, device) if order["verb"] == "read" else (device, host)
                stream.copy(target, source, order["nbytes"])
                stream.synchronize()
            messages.send(control, {})


def main() -> None:
    # This comes before the imports, which take seconds.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The modules beside this script must not hide others of the same names.
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [folder for folder in sys.path if folder != here]
    module, name, index, fd = sys.argv[1:]
    control = socket.socket(fileno=int(fd))
    try:
        _serve(control, module, name, int(index))
    except Exception as error:
        control.send(json.dumps({"error": repr(error)[:_MOST_ERROR_CHARACTERS]}).encode())
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
