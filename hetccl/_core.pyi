"""The C core. Times are seconds, memory is passed by address, and counters wrap at 2^32."""

from collections.abc import Callable, Hashable
from socket import socket
from typing import Any, NewType

Link = NewType("Link", object)
Pump = NewType("Pump", object)
Relay = NewType("Relay", object)
Guard = NewType("Guard", object)
Program = NewType("Program", object)
Runner = NewType("Runner", object)
Script = NewType("Script", object)

RING_SLOTS: int
PIECE: int
CALL_ARGUMENTS: int
KERNEL_PLACES: int
MAX_SOCKETS: int
TIMED_OUT: int
PEER_CLOSED: int
PEER_FAILED: int
MISMATCH: int

def page_init(page: int, /) -> None: ...
def link_new(
    page: int,
    side: bool,
    tx_slots: int,
    rx_slots: int,
    slot_bytes: int,
    peer: int,
    polled: bool,
    spins: bool,
    trades: bool,
    lifeline: int,
    point_to_point: bool,
    owners: object,
    /,
) -> Link: ...
def link_counts(link: Link, /) -> tuple[int, int]:
    """The numbers of the next messages to be sent and taken."""

def link_set_doorbell(link: Link, eventfd: int, /) -> None:
    """For a mover that is outside the core; -1 once that has gone."""

def link_room(link: Link, /) -> int | None:
    """The next slot to fill, if it is free."""

def link_publish(
    link: Link, length: int, kind: int, tag: int, total: int, transfer: int, /
) -> None: ...
def link_peek(link: Link, /) -> tuple[int, int, int, int, int, int] | None:
    """The next filled slot, followed by what link_publish was given."""

def link_release(link: Link, /) -> None: ...
def link_move_pieces(
    link: Link, outgoing: tuple[int, int, int, int], incoming: tuple[int, int, int, int], /
) -> tuple[int, int]:
    """Each side is a transfer's number, address, bytes left and size. Returns the bytes moved."""

def link_closed(link: Link, /) -> bool: ...
def link_flushed(link: Link, /) -> bool:
    """Whether no mover still has something of ours to deliver."""

def pump_start(
    link: Link, sockets: list[socket], driven: bool = False, is_bulk: bool = False, /
) -> Pump: ...
def pump_stop(pump: Pump, /) -> None: ...
def relay_new(page: int, side: bool, owners: object, /) -> Relay:
    """A mover's view of the link at `page`. It counts messages from 0, and never wraps."""

def relay_descriptors(relay: Relay, /) -> tuple[int, int, int, int]:
    """Where the tx and the rx descriptors begin in the page, their stride, and their size."""

def relay_fill(relay: Relay, /) -> None:
    """Hands the rank the next slot, which has arrived."""

def relay_drain(relay: Relay, /) -> None:
    """Gives the rank back the next slot, which has left."""

def relay_end(relay: Relay, failed: bool, /) -> None: ...
def relays_news(relays: tuple[Relay, ...], /) -> list[tuple[int, int, int, bool]]:
    """For each that has changed: its index, slots newly filled, slots newly read, and failure."""

def relays_sleep(relays: tuple[Relay, ...], fd: int, /) -> None:
    """Until there is news, or `fd` is readable."""

def guard_new(timeout: float, /) -> Guard: ...
def guard_set_timeout(guard: Guard, timeout: float, /) -> None: ...
def guard_time_call(guard: Guard, number: int, timeout: float, /) -> None:
    """Gives a call that has yet to start a timeout in place of the group's."""

def guard_timeout(guard: Guard, /) -> tuple[int, float]:
    """The number of the oldest unfinished call, and its timeout. A failure freezes both."""

def guard_wait_stream(guard: Guard, finished: int, number: int, limit: float, /) -> bool:
    """Waits for a stream's counter. Then fails the guard if a peer has marked a link as failed."""

def guard_add(guard: Guard, link: Link, /) -> None: ...
def guard_watch_stream(guard: Guard, finished: int, owner: object, /) -> None:
    """`finished` is the counter to which the group's stream writes each call's number."""

def guard_enqueued(guard: Guard, number: int, /) -> None: ...
def guard_fail(guard: Guard, /) -> None: ...
def guard_failure(guard: Guard, /) -> tuple[int, int] | None:
    """The cause, and the peer or -1."""

def guard_close(guard: Guard, /) -> None: ...
def guard_ring(guard: Guard, /) -> None: ...
def guard_activity(guard: Guard, /) -> int: ...
def guard_wait_activity(guard: Guard, seen: int, waited: float, limit: float, /) -> None: ...
def counter_set(counter: int, value: int, /) -> None: ...
def stamps_agree(guard: Guard, after: Link, before: Link, signature: int, number: int, /) -> bool:
    """Shows a call's stamp to one peer, and fails the guard unless another shows the same."""

def pool_resize(threads: int, /) -> None: ...
def program_new(
    steps: bytes,
    operands: bytes,
    links: tuple[Link, ...],
    tensors: int,
    first_tick: int,
    end_tick: int,
    dtype: str,
    op: str | None,
    itemsize: int,
    signature: int,
    ranks: int,
    /,
) -> Program: ...
def runner_new(guard: Guard, /) -> Runner: ...
def runner_launch(
    runner: Runner,
    program: Program,
    blocking: bool,
    run_in_python: Callable[[int, int, int], bool],
    number: int,
    addresses: list[int],
    counts: tuple[int, ...] | None = None,
    copies_back: object = False,
    is_brief: bool = False,
    /,
) -> bool | None:
    """Returns whether the call succeeded if it has ended on this thread, or None if it is queued.

    An open program takes `counts`, and the address of each block or of one input and one output.
    """

def runner_wait(runner: Runner, number: int, limit: float, /) -> bool: ...
def runner_succeeded(runner: Runner, number: int, /) -> bool: ...
def runner_serve(runner: Runner, run_in_python: Callable[[int, int, int], bool], /) -> None: ...
def runner_stop(runner: Runner, /) -> None: ...
def script_new(program: Program, actions: bytes, calls: bytes, uses: bytes, /) -> Script: ...
def queue_run(
    guard: Guard,
    script: Script,
    signals: bytes,
    stream: int,
    by_host: bool,
    step: Callable[[int, int, bytes], None] | None,
    number: int,
    addresses: list[int],
    counts: tuple[int, ...] | None = None,
    /,
) -> bool:
    """Enqueues a call, and returns False if the guard has failed.

    `step` enqueues a step that has no native calls. It gets the step's index, the chunk, and the
    operands' addresses and lengths.
    """

def inspect(
    request: Hashable, tensors: list[Any], inputs: int, by_size: bool, layout: Any, device: Any, /
) -> tuple[Hashable, list[int] | None]:
    """A call's key, and its tensors' addresses if all are plain and no output may overlap an input.

    The key has the request and each tensor's dtype, and with `by_size` its number of elements.
    """

def split_counts(
    input_shape: Any, sends: Any, output_shape: Any, receives: Any, ranks: int, /
) -> tuple[int, ...] | None:
    """The counts of an all-to-all whose splits are in rows, or None if the splits do not fit."""

def queue_call(call: bytes, stream: int, first: int, second: int, /) -> bool: ...

# Each of one or two terms is a source and its stride, picks, weights or 0, and their columns.
def rows_sum(
    dtype: str, out: int, stride: int, rows: int, width: int, /, *terms: tuple[int, ...]
) -> None: ...
