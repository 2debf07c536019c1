"""A double of `torch.futures.Future(devices=...)`, which a CPU build of torch lacks.

Such a future is complete before its tensors are written, and records an event on the stream that
completes it. `wait` makes the current stream wait for that event. A callback runs with a new stream
that waits for the event too.
"""

from torch.futures import Future

from . import streams
from .allocator import is_on_device
from .nested import tensors_in

_PLAIN = {name: getattr(Future, name) for name in ("__init__", "set_result", "wait", "then")}
_add_done_callback = Future.add_done_callback


def _init(future, *, devices=None):
    _PLAIN["__init__"](future)
    future.devices, future.event = devices, None


def _set_result(future, result):
    if future.devices and any(map(is_on_device, tensors_in(result))):
        future.event = streams.record(streams.thread.stream)
    _PLAIN["set_result"](future, result)


def _wait(future):
    result = _PLAIN["wait"](future)
    streams.follow(streams.thread.stream, future.event)
    return result


def _when_done(future, callback):
    def run(_):
        with streams.on_stream(streams.Stream()):
            streams.follow(streams.thread.stream, future.event)
            callback(future)

    _add_done_callback(future, run if future.devices else callback)


def _then(future, callback):
    if not future.devices:
        return _PLAIN["then"](future, callback)
    chained = Future(devices=future.devices)

    def run(_):
        try:
            chained.set_result(callback(future))
        except Exception as error:
            chained.set_exception(error)

    _when_done(future, run)
    return chained


def install():
    Future.__init__, Future.set_result, Future.wait = _init, _set_result, _wait
    Future.then, Future.add_done_callback = _then, _when_done
