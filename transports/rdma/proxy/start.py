"""The proxy's main script: `python start.py FOLDER FD`. FOLDER is hetccl's; FD reaches the rank.

Any Python 3 must be able to parse this, in order to say that it is too old.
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
    # Bare packages: this Python need not have hetccl installed, and `__init__` may load torch.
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
    # The kernel frees what is left, and sooner than pyverbs would.
    os._exit(0)


if __name__ == "__main__":
    main()
