"""The core's Python binding, without torch, so that it also runs quickly under a sanitizer."""

import ctypes
import gc
import mmap
import os
import signal
import socket
import sys
import threading
import time
import traceback
import weakref
from array import array
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from hetccl import _core
from hetccl.device.native_call import COUNTER, VALUE, NativeCall, Signals, address_of

PAGE, SLOT, PATIENCE = 4096, 1024, 20.0
RING = _core.RING_SLOTS * SLOT
START = 0xFFFFFFF0


class Memory(mmap.mmap):
    def __new__(cls, nbytes=PAGE + 2 * RING):
        memory = super().__new__(cls, -1, nbytes)
        memory.address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        return memory


def new_page():
    memory = Memory()
    _core.page_init(memory.address)
    return memory


def new_link(memory, side):
    tx, rx = (memory.address + PAGE + RING * ring for ring in (side, not side))
    return _core.link_new(memory.address, side, tx, rx, SLOT, 7, False, False, False, -1, memory)


def shared_links():
    memory = new_page()
    return new_link(memory, False), new_link(memory, True)


def pumped_links(held, sockets):
    """The links, and their pumps."""
    ends = list(zip(*(socket.socketpair() for _ in range(2 * sockets)), strict=True))
    for connection in ends[0] + ends[1]:
        held.enter_context(connection).setblocking(False)
    links = [new_link(new_page(), side) for side in (False, True)]
    pumps = [_core.pump_start(link, sockets, SLOT // 4) for link in links]
    for pump, end in zip(pumps, ends, strict=True):
        held.callback(_core.pump_stop, pump)
        for index, connection in enumerate(end):
            _core.pump_resume(pump, index, connection.fileno(), 0)
    return links, pumps


def sending_script(link):
    """One step, which Python is to carry out, fills a slot."""
    steps, operands = array("q", [0, 0, 1, 1, 1, 1, 0, 0, 0, -1]), array("q", [0] * 22)
    operands[0], operands[16] = -1, True
    program = _core.program_new(
        steps.tobytes(), operands.tobytes(), (link,), 1, 0, 1, "uint8", None, 1, 0, 2
    )
    return _core.script_new(
        program, array("q", [0, 0, 0, 0, 1]).tobytes(), b"", array("q", [0, 0, 0]).tobytes()
    )


def signals_that(body):
    """The callback, which must be kept, and what the core takes."""
    callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint64, ctypes.c_uint64)(body)
    call = NativeCall("signal", address_of(callback), (COUNTER, VALUE))
    return callback, Signals(call, call, call)


def queue_a_send(guard, link, step=lambda *given: None, by_host=False):
    """Returns whether it was queued, and the counters and values of its signals."""
    seen = []
    _kept, signals = signals_that(lambda *given: seen.append(given) or 0)
    script = sending_script(link)
    return _core.queue_run(guard, script, signals.packed, 0, by_host, step, 1, [64]), seen


def guard_of(link, timeout=PATIENCE):
    guard = _core.guard_new(timeout)
    _core.guard_add(guard, link)
    return guard


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.0005)
    return result


def pass_message(sender, receiver, body):
    ctypes.memmove(eventually(lambda: _core.link_room(sender)), body, len(body))
    _core.link_publish(sender, len(body), 2**32 - 1, -(2**63), 2**64 - 1, 5)
    slot, length, *rest = eventually(lambda: _core.link_peek(receiver))
    assert (ctypes.string_at(slot, length), rest) == (body, [2**32 - 1, -(2**63), 2**64 - 1, 5])
    _core.link_release(receiver)


def threads(*names):
    count = 0
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            count += (task / "comm").read_text().strip().removeprefix("hetccl-") in names
    return count


def eventfds():
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if "eventfd" in os.readlink(f"/proc/self/fd/{fd}"):
                found.add(int(fd))
    return found


def operand(link=-1, tensor=0):
    """As Operand in program.h."""
    return [link, tensor, 0, 0, 0, link >= 0, 0, -1, 0, 0, 0]


def program(links, count, *steps):
    """Each step is its sources and its targets. With neither, it is a vendor's call."""
    table, operands = array("q"), []
    for sources, targets in steps:
        table.extend((0, 0, 1, count, len(sources), len(targets), 0, len(operands), 0, -1))
        operands += sources + targets
    flat = array("q", [field for fields in operands for field in fields])
    return _core.program_new(
        table.tobytes(), flat.tobytes(), links, 2, 0, 1, "int32", "sum", 4, 9, 2
    )


def addresses(*arrays):
    return [values.buffer_info()[0] for values in arrays]


def double_with_the_pool():
    count, guard = 1 << 18, _core.guard_new(PATIENCE)
    given, result = array("i", [21]) * count, array("i", [0]) * count
    double = program((), count, ([operand(), operand()], [operand(tensor=1)]))
    runner = _core.runner_new(guard)
    assert _core.runner_launch(runner, double, True, None, 1, addresses(given, result))
    assert result == array("i", [42]) * count


@pytest.mark.parametrize("sockets", [0, 1, 3])
def test_messages_cross_the_counters_wrap(sockets):
    with ExitStack() as held:
        first, second = pumped_links(held, sockets)[0] if sockets else shared_links()
        for number in range(20):
            pass_message(first, second, bytes([number]) * (SLOT * number // 19))
        assert _core.link_counts(first) == (4, START)
        eventually(lambda: _core.link_flushed(first))
        assert not _core.link_closed(second)


def test_a_message_longer_than_its_slot_fails_the_link():
    first, second = shared_links()
    guard = guard_of(second)
    _core.link_publish(first, SLOT + 1, 0, 0, 0, 0)
    assert _core.link_peek(second) is None
    assert eventually(lambda: _core.guard_failure(guard)) == (_core.PEER_FAILED, 7)


def test_capsules_keep_their_memory_for_just_as_long_as_they_need_it():
    memory, finished = new_page(), Memory(PAGE)
    link = new_link(memory, False)
    guard, holder = guard_of(link), program((link,), 0)
    _core.guard_watch_stream(guard, finished.address, finished)
    memory, finished = weakref.ref(memory), weakref.ref(finished)
    del link
    gc.collect()
    assert memory() is not None and finished() is not None
    _core.guard_close(guard)
    assert memory() is not None and finished() is None
    del holder
    assert memory() is None


def test_a_queued_and_a_blocking_call_reduce():
    links = shared_links()
    steps = ([operand()], [operand(0)]), ([], []), ([operand(), operand(0)], [operand(tensor=1)])
    programs = [program((link,), 3, *steps) for link in links]
    runners = [_core.runner_new(guard_of(link)) for link in links]
    tensors = [(array("i", values), array("i", [0] * 3)) for values in ([1, 2, 3], [10, 20, 30])]
    calls = []

    def vendor(*call):
        calls.append(call)
        return True

    server = threading.Thread(target=_core.runner_serve, args=(runners[0], vendor), daemon=True)
    server.start()
    for rank, outcome in enumerate([None, True]):
        given = runners[rank], programs[rank], bool(rank), vendor, 1, addresses(*tensors[rank])
        assert _core.runner_launch(*given) is outcome
    assert _core.runner_wait(runners[0], 1, PATIENCE) and _core.runner_succeeded(runners[0], 1)
    _core.runner_stop(runners[0])
    server.join()
    assert [list(output) for _, output in tensors] == [[11, 22, 33]] * 2
    assert calls == [(1, 1, 0)] * 2


def test_an_exception_in_a_vendor_call_reaches_the_caller():
    guard = _core.guard_new(PATIENCE)
    runner, call = _core.runner_new(guard), program((), 0, ([], []))
    with pytest.raises(ZeroDivisionError):
        _core.runner_launch(runner, call, True, lambda *_: 1 / 0, 1, [0, 0])
    assert _core.guard_failure(guard) and not _core.runner_succeeded(runner, 1)


def test_a_signal_ends_a_blocking_call():
    link, _ = shared_links()
    runner, call = _core.runner_new(guard_of(link)), program((link,), 0, ([operand(0)], []))
    usual = signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    try:
        with pytest.raises(ZeroDivisionError):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            _core.runner_launch(runner, call, True, None, 1, [0, 0])
    finally:
        signal.signal(signal.SIGALRM, usual)
    assert _core.runner_wait(runner, 1, 0) and not _core.runner_succeeded(runner, 1)


def test_waits_end():
    (link, _), counter = shared_links(), Memory(PAGE)
    guard = guard_of(link, 0.01)
    for limit in (float("-inf"), 0, 0.002):
        assert not _core.guard_wait_stream(_core.guard_new(PATIENCE), counter.address, 1, limit)
    queued = [queue_a_send(guard, link, by_host=True)[0] for _ in range(_core.RING_SLOTS + 1)]
    assert queued == [True] * _core.RING_SLOTS + [False]
    assert _core.guard_failure(guard) == (_core.TIMED_OUT, 7)


def test_a_queued_step_lies_between_its_wait_and_its_counter():
    memory, steps = new_page(), []
    link = new_link(memory, False)
    guard = guard_of(link)
    for turn in range(20):
        _, (*waits, filled) = queue_a_send(guard, link, lambda *given: steps.append(given))
        number, slot = START + turn, memory.address + PAGE + turn % _core.RING_SLOTS * SLOT
        # The first slots are known to be free. The peer drains none, so the rest need a wait.
        targets = [(number + 1 - _core.RING_SLOTS) % 2**32] * (turn >= _core.RING_SLOTS)
        assert [target for _, target in waits] == targets
        assert filled == (memory.address, (number + 1) % 2**32)
        # The batch and its chunk, and then the step's index, bytes and operands' addresses.
        assert steps.pop() == (1, 0, array("Q", [0, 1, 64, slot]).tobytes())


def test_queuing_passes_errors_on():
    link, _ = shared_links()
    with pytest.raises(ZeroDivisionError):
        queue_a_send(guard_of(link), link, lambda *given: 1 / 0)
    _kept, signals = signals_that(lambda counter, value: 719)
    with pytest.raises(RuntimeError, match="signal returned error 719"):
        _core.queue_call(signals.set, 0, 0, 0)


def test_an_aborted_stream_is_released():
    (link, _), finished = shared_links(), Memory(PAGE)
    guard = guard_of(link)
    _core.guard_watch_stream(guard, finished.address, finished)
    for _ in range(_core.RING_SLOTS + 1):
        _, (wait, *_) = queue_a_send(guard, link)
    assert not _core.guard_wait_stream(guard, *wait, 0)
    _core.guard_enqueued(guard, 1)
    _core.guard_fail(guard)
    assert _core.guard_wait_stream(guard, *wait, PATIENCE)


def test_a_relay_reports_each_change_once():
    memory, doorbell = new_page(), os.eventfd(0)
    link = new_link(memory, True)
    relays = _core.relays_new((relay := _core.relay_new(memory.address, True, False, memory),))
    _core.link_set_doorbell(link, doorbell)
    _core.link_publish(link, 77, 0, 0, 0, 0)
    assert memory[_core.relay_descriptors(relay)[0]] == 77
    _core.relays_sleep(relays, doorbell)
    assert os.eventfd_read(doorbell) == 1 and not _core.link_flushed(link)
    _core.relay_drain(relay)
    _core.relay_fill(relay)
    assert _core.link_flushed(link) and _core.link_peek(link)
    _core.link_release(link)
    assert (_core.relays_news(relays), _core.relays_news(relays)) == ([(0, 1, 1, False)], [])
    _core.relay_end(relay, True)
    assert _core.relays_news(relays) == [(0, 0, 0, True)] and _core.link_closed(link)
    os.close(doorbell)


def test_a_busy_relay_is_seen_at_once_and_starves_no_idle_one():
    pages = [new_page() for _ in range(64)]
    links = [new_link(page, True) for page in pages]
    relays = _core.relays_new(tuple(_core.relay_new(p.address, True, False, p) for p in pages))
    for late in range(1, 64):
        _core.link_publish(links[late], 1, 0, 0, 0, 0)
        assert _core.relays_news(relays) == [(late, 1, 0, False)]
    for _ in range(1000):
        assert _core.relays_glance(relays) == []
    _core.link_publish(links[0], 1, 0, 0, 0, 0)
    assert _core.relays_news(relays) == [(0, 1, 0, False)]
    for link in links[1:]:
        _core.link_publish(link, 1, 0, 0, 0, 0)
    seen = []
    for _ in range(16):
        _core.link_publish(links[0], 1, 0, 0, 0, 0)
        busy, *idle = _core.relays_glance(relays)
        assert busy == (0, 1, 0, False) and len(idle) <= 4
        seen += [index for index, *_ in idle]
    assert sorted(seen) == list(range(1, 64))


def test_wrong_arguments_raise_and_keep_no_reference():
    link, _ = shared_links()
    guard = _core.guard_new(PATIENCE)
    runner, call = _core.runner_new(guard), program((), 0)
    references = sys.getrefcount(link), sys.getrefcount(guard)
    for error, function, *arguments in [
        (ValueError, _core.link_room, guard),
        (ValueError, _core.pump_start, link, 0, 1),
        (ValueError, _core.pump_start, link, _core.MAX_SOCKETS + 1, 1),
        (ValueError, _core.pump_end, link, 0),
        (ValueError, _core.pump_stop, link),
        (ValueError, program, (link, guard), 0),
        (ValueError, _core.program_new, b"", b"", (), 0, 0, 0, "float32", "bxor", 4, 0, 2),
        (IndexError, _core.runner_launch, runner, call, True, None, 1, [0]),
        (TypeError, _core.runner_launch, runner, call, True, None, 1, [0, None]),
        (ValueError, _core.relays_new, (guard,)),
        (ValueError, _core.relays_news, link),
        (ValueError, _core.relays_sleep, link, -1),
        (TypeError, _core.guard_new, None),
    ]:
        with pytest.raises(error):
            function(*arguments)
    gc.collect()
    assert (sys.getrefcount(link), sys.getrefcount(guard)) == references


def test_pumps_and_the_pool_leave_no_thread_or_descriptor():
    before = threads("send", "receive"), eventfds()
    with ExitStack() as held:
        _, pumps = pumped_links(held, _core.MAX_SOCKETS)
        assert threads("send", "receive") == 2 * _core.MAX_SOCKETS
        _core.pool_resize(3)
        double_with_the_pool()
        assert threads("pool") == 2
    _core.pool_resize(1)
    eventually(lambda: (threads("send", "receive"), eventfds()) == before and not threads("pool"))
    with pytest.raises(ValueError):
        _core.pump_stop(pumps[0])


def _as_forked_child(held, link, doorbells, pipe):
    assert not eventfds() & doorbells
    for number in doorbells:
        os.dup2(pipe[1], number)
    reader = os.dup(pipe[0])
    double_with_the_pool()
    assert threads("pool") == 1
    with ExitStack() as own:
        links, _ = pumped_links(own, 1)
        queue_a_send(guard_of(link), link)
        held.close()
        pass_message(*links, b"the child's own")
    with pytest.raises(BlockingIOError):
        os.read(reader, 1)
    eventually(lambda: not threads("send", "receive", "pool"))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_drops_its_parents_threads_and_can_have_its_own():
    before = eventfds()
    with ExitStack() as held:
        # Keeps the watchdog from ending, and so from holding a sanitizer's lock, at the fork.
        held.callback(_core.guard_close, _core.guard_new(PATIENCE))
        links, _ = pumped_links(held, 1)
        held.callback(_core.pool_resize, 1)
        _core.pool_resize(2)
        double_with_the_pool()
        pass_message(*links, b"before")
        doorbells, pipe = eventfds() - before, os.pipe2(os.O_NONBLOCK)
        for fd in pipe:
            held.callback(os.close, fd)
        if not (child := os.fork()):
            signal.alarm(int(PATIENCE))
            try:
                _as_forked_child(held, links[0], doorbells, pipe)
                os._exit(0)
            except BaseException:
                traceback.print_exc(file=sys.__stderr__)
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        pass_message(*links, b"after")
