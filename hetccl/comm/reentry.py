"""Lets a signal handler or a finalizer destroy a group while its thread is inside hetccl.

The interrupted code cannot continue until the handler returns. That code may hold locks that
destroying the group needs, and may still use memory that would be freed. So another thread destroys
the group.
"""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial

from .. import _core
from .communicator import Communicator

# One of these modules is on a thread's stack while it starts a send or receive, waits for a call,
# makes or ends a group, or holds a KV connector's lock. The core knows whether it is starting a
# collective.
_UNINTERRUPTIBLE = {
    f"hetccl.{name}"
    for name in (
        "comm.communicator",
        "comm.job",
        "device.graph",
        "fault.health",
        "p2p.mailbox",
        "p2p.transfer",
        "executor.pending",
        "c10d.work",
        "kv.arena",
        "kv.decode_side",
        "kv.load_task",
        "kv.reader",
    )
}
# How long an interrupted call has to end by itself, before its group is failed.
_GRACE_SECONDS = 0.5


def end_safely(end: Callable[[], None], *groups: Communicator) -> None:
    """Calls `end`, which destroys `groups`.

    If the caller has interrupted hetccl, `end` runs on another thread and may outlast this call.
    """
    if not _has_interrupted_hetccl():
        return end()
    ender = _started(end)
    ender.join(_GRACE_SECONDS)
    for group in groups:
        if group.busy:
            _started(partial(group.health.fail_here, "destroyed the group during a call"))
    ender.join(_GRACE_SECONDS)


def _has_interrupted_hetccl() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    modules = {frame.f_globals.get("__name__") for frame, _ in frames}
    return _core.is_launching() or bool(modules & _UNINTERRUPTIBLE)


def _started(work: Callable[[], None]) -> threading.Thread:
    # Not a daemon, so that the process waits for it.
    thread = threading.Thread(target=work, name="hetccl-end", daemon=False)
    thread.start()
    return thread
