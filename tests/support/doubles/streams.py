"""Streams and events as `torch.cuda` has them, and each thread's current device and stream.

A rank uses the one device that its HETCCL_DEVICE names. As in CUDA, a new thread starts on device
0, and the driver refuses the thread's calls until it has switched to the rank's device.
"""

import _thread
import os
import threading
from contextlib import contextmanager
from typing import NamedTuple

# The hardware queues, if work runs late. Without them it runs in the call that queues it.
queues = None
# By handle.
_streams = []
_submitting = threading.RLock()
_LONG_KERNEL_ROUNDS = 20


class Event:
    _operation = None

    def record(self, stream):
        self._operation = record(stream)

    def wait(self, stream):
        follow(stream, self._operation)

    def query(self):
        return self._operation is None or self._operation.done

    def synchronize(self):
        join(self._operation)


class Capture:
    """What the streams of one graph have been given; see graphs.py."""

    def __init__(self, origin):
        # Each node is a stream, and a function that gives its work to a stream in a replay.
        self.nodes, self.streams, self.twins, self.is_open = [], {origin}, {}, True
        # For each stream, the positions of the nodes with work that it comes after.
        self._ancestors, self._working = {origin: frozenset()}, set()
        origin.capture = self

    def add(self, stream, submit, is_work=True):
        self.nodes.append((stream, submit))
        position = len(self.nodes) - 1
        if is_work:
            self._working.add(position)
            self._ancestors[stream] |= {position}
        return CapturedPoint(self, position, self._ancestors[stream])

    def follow(self, stream, point):
        assert self.is_open, "a stream waits for an event of a capture that has ended"
        assert stream.capture in (None, self)
        stream.capture = self
        self.streams.add(stream)
        self._ancestors[stream] = self._ancestors.get(stream, frozenset()) | point.ancestors
        self.add(stream, lambda twin, done: follow(twin, done[point.position]), is_work=False)

    def end(self, origin):
        self.is_open = False
        for stream in self.streams:
            stream.capture = None
        assert self._ancestors[origin] == self._working, "the capture has unjoined work"


class CapturedPoint(NamedTuple):
    capture: Capture
    position: int
    ancestors: frozenset

    @property
    def done(self):
        raise AssertionError("the host asks about an event of a graph")


class Stream:
    capture = None

    def __init__(self, device=None, priority=0):
        with _submitting:
            self.cuda_stream, self.last = len(_streams), None
            _streams.append(self)

    def record_event(self):
        event = Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        follow(self, record(stream))

    def synchronize(self):
        assert not self.capture, "the host waits for a stream that is capturing"
        join(self.last)


class _Thread(threading.local):
    card = 0
    # When torch goes back to a device that has no context, it only notes the index here. It then
    # reports that index as current, whichever context the driver has.
    noted = None
    stream = Stream()


thread = _Thread()


def own_card():
    index = os.environ.get("HETCCL_DEVICE", "").partition(":")[2]
    return int(index) if index else thread.card


def check_card():
    name = threading.current_thread().name
    assert thread.card == own_card(), f"{name} is on card {thread.card}, not on {own_card()}"


def set_context(index):
    thread.card = index


def set_card(index):
    thread.card, thread.noted = index, None


def torchs_card():
    return thread.card if thread.noted is None else thread.noted


@contextmanager
def on_card(index):
    before = torchs_card()
    set_card(index)
    try:
        yield
    finally:
        thread.card, thread.noted = before, None if before == own_card() else before


def current_stream(device=None):
    if device is None:
        check_card()
    return thread.stream


def set_stream(stream):
    check_card()
    thread.stream = stream


@contextmanager
def on_stream(stream):
    """Like `torch.cuda.stream`: makes the stream and its device current for a block."""
    before, thread.stream = thread.stream, stream
    try:
        with on_card(own_card()):
            yield
    finally:
        thread.stream = before


def by_handle(handle):
    """The stream that a handle in a driver call refers to."""
    check_card()
    return _streams[handle or 0]


def new_handle():
    check_card()
    return Stream().cuda_stream


def wait_until(stream, passes):
    """Holds up the stream's hardware queue until `passes()`. Only for work that runs late."""
    if stream.capture:
        return stream.capture.add(stream, lambda twin, _: wait_until(twin, passes))
    with _submitting:
        operation = stream.last = queues.submit(stream.cuda_stream, passes)
    return operation


def launch(stream, function, *arguments):
    """Queues a kernel or a copy. Returns its operation, or None if it has run at once."""

    def attempt():
        function(*arguments)
        return True

    if queues:
        return wait_until(stream, attempt)
    attempt()


def launch_spinning(stream, blocks):
    """Queues a kernel that may wait for the host. Each of its `blocks` gets a thread."""
    if stream.capture:
        return stream.capture.add(stream, lambda twin, _: launch_spinning(twin, blocks))
    if not queues:
        (block,) = blocks
        return block()
    waiting, running = list(blocks), []

    def run(block):
        block()
        running.pop()
        queues.hurry()

    def attempt():
        while waiting:
            running.append(None)
            _thread.start_new_thread(run, (waiting.pop(),))
        return not running

    return wait_until(stream, attempt)


def record(stream):
    assert isinstance(stream, Stream)
    if stream.capture:
        return stream.capture.add(stream, lambda twin, _: record(twin), is_work=False)
    return launch(stream, lambda: None)


def follow(stream, operation):
    assert isinstance(stream, Stream)
    if isinstance(operation, CapturedPoint):
        return operation.capture.follow(stream, operation)
    assert not stream.capture, "a stream that is capturing waits for an event from outside"
    if operation and not operation.done:
        wait_until(stream, lambda: operation.done)


def join(operation):
    if operation and not operation.done:
        queues.hurry()
        operation.join()


def synchronize(device=None):
    for operation in [stream.last for stream in _streams]:
        join(operation)


def long_kernel():
    """Keeps the current stream busy until all the work that can overtake it has done so."""
    wait_until(thread.stream, lambda: queues.idle_rounds > _LONG_KERNEL_ROUNDS)
