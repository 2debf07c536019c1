"""Builds a real shared library whose C functions call back into Python."""

import ctypes
import subprocess
import tempfile
import traceback

_callbacks = []


class Handle(ctypes.Structure):
    _fields_ = [("content", ctypes.c_char * 64)]


def load_library(name, functions):
    """Builds and loads a library. `functions` maps each symbol to its argument types and body.

    If a body raises, its C function returns an error code.
    """
    source = ["typedef struct { char content[64]; } Handle;"]
    for symbol, (types, body) in functions.items():

        def guarded(*arguments, body=body):
            try:
                body(*arguments)
            except Exception:
                traceback.print_exc()
                return 1
            return 0

        _callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *types)(guarded))
        target = ctypes.cast(_callbacks[-1], ctypes.c_void_p).value
        kinds = ["Handle" if kind is Handle else "long" for kind in types]
        declared = ", ".join(f"{kind} a{index}" for index, kind in enumerate(kinds))
        passed = ", ".join(f"a{index}" for index in range(len(kinds)))
        call = f"((int (*)({declared})){target}L)({passed})"
        source.append(f"int {symbol}({declared}) {{ return {call}; }}")
    with tempfile.TemporaryDirectory() as folder:
        command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-xc", "-", "-o", name]
        subprocess.run(command, input="\n".join(source), text=True, cwd=folder, check=True)
        # From now on, loading it by name alone finds this one.
        ctypes.CDLL(f"{folder}/{name}")
