"""The proxy process's main script, run as `python start.py FOLDER FD`.

FOLDER is the hetccl package's folder, and FD is the socket to the rank. Every Python 3 must be able
to parse this file, so that an old one can report that it is too old.
"""

import ctypes
import importlib
import json
import os
import resource
import signal
import socket
import sys
import types
from typing import Any

_PR_SET_PDEATHSIG = 1
_OLDEST = (3, 10)


def _load(folder: str) -> Any:
    if sys.version_info < _OLDEST:
        raise ImportError("it is older than Python 3.10")
    # Empty packages stand in for the real ones, since this Python may not have hetccl installed,
    # and hetccl's `__init__` may import torch.
    for name, path in (("hetccl", folder), ("hetccl_proxy", os.path.dirname(__file__))):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [path]
    return importlib.import_module("hetccl_proxy.loop")


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
    control = socket.socket(fileno=int(sys.argv[2]))
    try:
        loop = _load(sys.argv[1])
    except ImportError as error:
        control.send(json.dumps({"request": 0, "error": str(error)}).encode())
    else:
        loop.Loop(control).serve()
    # Skips Python's cleanup, since the kernel frees what is left faster than pyverbs would.
    os._exit(0)


if __name__ == "__main__":
    main()
