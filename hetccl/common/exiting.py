"""Runs hetccl's clean-up after everything else that a process does as it ends.

Other threads and exit handlers may still make calls after the main program has ended, as
`dcp.async_save` does. So there are two stages: `after_main` runs when the main program has ended,
and `at_the_end` runs when nothing else is left.
"""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable

# The functions under which multiprocessing runs a child, and whether that child skips atexit.
_SKIPS_ATEXIT = {"spawn_main": False, "_launch": True, "_serve_one": True}

# Each stage's callbacks, which are called in reverse order. Those of the first stage are passed the
# uncaught exception, or None.
after_main: list[Callable[[BaseException | None], None]] = []
at_the_end: list[Callable[[], None]] = []
_watched_pid = 0

os.register_at_fork(after_in_child=after_main.clear)
os.register_at_fork(after_in_child=at_the_end.clear)


def error_in_hand() -> BaseException | None:
    """The exception that this thread is handling, unless it is an exit with status 0."""
    return _unless_success(sys.exc_info()[1])


def watch() -> None:
    """Arranges for both stages to run in this process."""
    global _watched_pid
    if _watched_pid != os.getpid():
        _watched_pid = os.getpid()
        atexit.register(_Hooks().on_atexit)
        multiprocessing.util.Finalize(None, _on_multiprocessing_exit, exitpriority=0)


def cancel(callback: Callable[[], None]) -> None:
    """Removes a callback from the last stage, unless it has already been called."""
    if callback in at_the_end:
        at_the_end.remove(callback)


class _Hooks:
    """Runs the first stage from atexit, and the last stage when atexit releases this object.

    atexit releases its handlers only after running all of them, so `__del__` comes after every
    other exit handler.
    """

    def __init__(self) -> None:
        self._pid, self._has_run = os.getpid(), False

    def on_atexit(self) -> None:
        if self._pid == os.getpid():
            self._has_run = True
            # At an interactive prompt, `last_value` is an old exception that ended nothing.
            uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
            _first_stage(_unless_success(uncaught))

    def __del__(self) -> None:
        if self._has_run and self._pid == os.getpid():
            _last_stage()


def _on_multiprocessing_exit() -> None:
    """Runs the stages in a child of multiprocessing.

    The child calls this when its target function ends, before it waits for its other threads.
    """
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    starter = next((name for name in callers if name in _SKIPS_ATEXIT), None)
    if starter:
        _first_stage(error_in_hand())
    # From Python 3.13 every child runs atexit, and calls this function from there. The main thread
    # has then ended, and `_Hooks` runs the last stage.
    if starter and _SKIPS_ATEXIT[starter] and threading.main_thread().is_alive():
        threading.Thread(target=_outlast_threads, name="hetccl-exit", daemon=False).start()


def _outlast_threads() -> None:
    """Runs the last stage once all other non-daemon threads have ended."""
    me = threading.current_thread()
    while others := [t for t in threading.enumerate() if t is not me and _holds_up_exit(t)]:
        others[0].join()
    _last_stage()


def _holds_up_exit(thread: threading.Thread) -> bool:
    return not thread.daemon and thread.is_alive()


def _first_stage(error: BaseException | None) -> None:
    for callback in reversed(after_main.copy()):
        callback(error)


def _last_stage() -> None:
    while at_the_end:
        at_the_end.pop()()


def _unless_success(error: BaseException | None) -> BaseException | None:
    return None if isinstance(error, SystemExit) and not error.code else error
