"""`hetccl run`: prepares the environment, and then replaces itself with the user's program."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import NoReturn

from .. import launch
from ..common.constants import NAME, REDIRECTING
from .flags import Parser

SUMMARY = "run a program with its default, nccl and hccl groups sent to hetccl"


def run(arguments: Sequence[str]) -> NoReturn:
    command = _command(list(arguments))
    _check_that_torch_will_load_hetccl()
    launch.export()
    os.environ[REDIRECTING] = "1"
    # Python ignores these signals, and the program would inherit that across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(command[0], command)
    except OSError as error:
        raise ValueError(
            f"cannot start {command[0]}: {error.strerror}; check its #! line, "
            "or name its interpreter before it"
        ) from None


def _command(arguments: list[str]) -> list[str]:
    parser = Parser(
        prog="hetccl run", usage="%(prog)s [-h] [-m] TARGET [ARGS ...]", description=SUMMARY
    )
    parser.add_argument("-m", action="store_true", help="TARGET is a module, as for python -m")
    parser.add_argument("TARGET", help="a Python file, or any command; ARGS go to it untouched")
    # Show argparse nothing after the target, since it would drop a "--" there.
    end = next((at for at, word in enumerate(arguments, 1) if not word.startswith("-")), None)
    own, rest = arguments[:end], arguments[end:] if end else []
    flags = parser.parse_args(own)
    if flags.m:
        return [*_python(), "-m", flags.TARGET, *rest]
    return [*_program(flags.TARGET), *rest]


def _program(target: str) -> list[str]:
    """The command that starts `target`: a Python file, an executable, or a command's name."""
    if os.path.isfile(target):
        is_python = target.endswith((".py", ".pyc", ".pyz")) or not os.access(target, os.X_OK)
        return [*_python(), target] if is_python else [os.path.join(os.curdir, target)]
    # Search this Python environment first, even if it is not activated, since it has hetccl.
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if found := shutil.which(target, path=folders):
        return [found]
    if os.path.exists(target):
        return [*_python(), target]
    raise ValueError(f"{target!r} is not a file, nor a command on PATH; for a module, write -m")


def _python() -> list[str]:
    """The command for this interpreter, with the flags that it was started with.

    torchrun passes -u, which `sys.flags` does not record, so that flag is inferred from stdout.
    """
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    unbuffered = ["-u"] if getattr(sys.stdout, "write_through", False) else []
    return [sys.executable, *flags, *unbuffered]


def _check_that_torch_will_load_hetccl() -> None:
    """Without this check the program could silently run on NCCL instead."""
    autoload = os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1")
    if autoload != "1":
        raise ValueError(
            f"TORCH_DEVICE_BACKEND_AUTOLOAD={autoload!r} keeps torch from loading hetccl; unset it"
        )
    if not entry_points(group="torch.backends", name=NAME):
        raise ValueError("hetccl is importable but not installed; run `python -m pip install .`")
