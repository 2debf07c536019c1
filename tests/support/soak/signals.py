"""Signal handlers that use a group while the main thread is in the middle of using it."""

import contextlib
import signal
from collections import deque
from dataclasses import replace

from hetccl.errors import HetcclError, PeerError

from .calls import WrongResult


@contextlib.contextmanager
def _alarms(handler, first, then=0.0):
    """Calls `handler` after `first` seconds, and then `then` seconds after each call has ended.

    What it raises is held until the block ends, since raising it would abort the interrupted call.
    """
    errors, is_over = [], False

    def on_alarm(number, frame):
        if is_over:
            return
        try:
            handler()
        except Exception as error:
            errors.append(error)
        else:
            signal.setitimer(signal.ITIMER_REAL, then)

    signal.signal(signal.SIGALRM, on_alarm)
    signal.setitimer(signal.ITIMER_REAL, first)
    try:
        yield
    finally:
        is_over = True
        signal.setitimer(signal.ITIMER_REAL, 0)
        # Not the default, which would let a signal that is already on its way end the process.
        signal.signal(signal.SIGALRM, lambda number, frame: None)
        if errors:
            raise errors.pop()


def share_with_a_handler(calls, start, period, seen):
    """Makes each call once, from the main thread or from a handler, whichever reaches it first.

    Ranks may then make the calls in different orders. So the collectives must all be alike, and any
    other call must be a ring of sends with a tag of its own.
    """
    left, in_flight = deque(calls), []
    # A handler that blocked could wait for a peer that needs the ring which it has interrupted.
    may_block = all(call.kind != "ring" for call in calls)

    def handler():
        if not left:
            return
        call = left.popleft()
        try:
            in_flight.append(start(call if may_block else replace(call, async_op=True)))
            seen["calls made by handlers"] += 1
        except ValueError as error:
            if "signal handler" not in str(error):
                raise
            left.appendleft(call)
            seen["calls refused to handlers"] += 1

    with _alarms(handler, period, period):
        while call := _take(left):
            start(call).finish()
        for started in in_flight:
            started.finish()


def _take(calls):
    """Pops a call in one step, since a handler could run just after a test for emptiness."""
    try:
        return calls.popleft()
    except IndexError:
        return None


def destroy_from_a_handler(team, destroyer, calls, start, delay):
    """Makes endless `calls`, until a handler on the world rank `destroyer` ends the group."""
    index = team.members.index(destroyer)
    is_destroyer, has_destroyed = team.group.rank() == index, False

    def handler():
        nonlocal has_destroyed
        team.destroy()
        has_destroyed = True

    with _alarms(handler, delay if is_destroyer else 0):
        try:
            for call in calls:
                start(call).finish()
        except HetcclError as error:
            culprits = (index if team.is_separate else destroyer,)
            is_named = isinstance(error, PeerError) and error.ranks == culprits
            if not (has_destroyed if is_destroyer else is_named):
                raise WrongResult(
                    f"rank {destroyer} destroyed the group of ranks {team.members} in a handler, "
                    f"which gave {error!r} with ranks={error.ranks}"
                ) from error
    if not is_destroyer:
        team.destroy()
