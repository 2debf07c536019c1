"""The core: hetccl's C extension, whose sources are in hetccl/csrc.

Times are in seconds, memory is passed by address, and counters wrap at 2^32. The C headers define
the terms: channel.h has links and movers, guard.h has guards, and relay.h has relays.
"""

from collections.abc import Callable, Hashable
from typing import Any, NewType

Link = NewType("Link", object)
Pump = NewType("Pump", object)
Relay = NewType("Relay", object)
Relays = NewType("Relays", object)
LaunchState = NewType("LaunchState", object)
Guard = NewType("Guard", object)
Program = NewType("Program", object)
Runner = NewType("Runner", object)
Script = NewType("Script", object)
Mailbox = NewType("Mailbox", object)
Transfer = NewType("Transfer", object)

RING_SLOTS: int
# For messages that use registered memory in place; see csrc/channel.h and csrc/program.h.
IS_LENT: int
LANDS: int
IS_OFFER: int
RECALLS: int
OFFSET_BITS: int
CALL_ARGUMENTS: int
# For the kernels; see csrc/table.h and csrc/p2p/captured.h.
TABLE_WORDS: int
MOST_PORTS: int
FOLDING_THREADS: int
FIRST_CHANNEL_BASE: int
MOST_BASES: int
COUNTER_BYTES: int
DESCRIPTOR_STRIDE: int
TRANSFER_THREADS: int
MOST_CAPTURED_TRANSFERS: int
PLACEMENT_BYTES: int
MOST_TABLE_OPERANDS: int
MAX_SOCKETS: int
# See csrc/call_log.h.
LOGGED_CALLS: int
OPENING_BYTES: int
TIMED_OUT: int
PEER_CLOSED: int
PEER_FAILED: int
MISMATCH: int
INTERRUPTED: int
UNANNOUNCED: int
ANY_RANK: int
EAGER_BYTES: int
# A transfer's state is its stage, as in csrc/p2p/mailbox.h, plus FAILED if it has failed.
ENQUEUED: int
ENDED: int
FAILED: int
WRONG_SIZE: int
WRONG_PROTOCOL: int
OUT_OF_MEMORY: int

def page_init(page: int, /) -> None:
    """Initialises a link's shared counters, in the zeroed memory at `page`."""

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
    owners: object,
    /,
) -> Link:
    """Makes one rank's end of a link. csrc/channel.h explains the fields.

    `side` picks which of the page's two rings this end sends on. `owners` is kept alive with the
    link, since the link points into its memory.
    """

def link_counts(link: Link, /) -> tuple[int, int]:
    """The numbers of the next message to send and the next to receive."""

def link_set_doorbell(link: Link, eventfd: int, /) -> None:
    """Sets the eventfd that wakes the link's RDMA proxy, or -1 once the proxy has gone."""

def link_room(link: Link, /) -> int | None:
    """The address of the next slot to fill, or None if that slot is not yet free."""

def link_publish(
    link: Link, length: int, kind: int, tag: int, total: int, transfer: int, /
) -> None:
    """Sends the slot that link_room gave. The other arguments become the message's descriptor."""

def link_peek(link: Link, /) -> tuple[int, int, int, int, int, int] | None:
    """The next message's address and the fields given to link_publish, or None if none has come."""

def link_release(link: Link, /) -> None:
    """Gives the slot that link_peek gave back to the sender."""

def link_room_ahead(link: Link, ahead: int, /) -> int | None:
    """Like `link_room`, for the slot that is `ahead` slots further on. The link must not trade."""

def link_peek_ahead(link: Link, ahead: int, /) -> tuple[int, int, int, int] | None:
    """The same for `link_peek`. It gives the address, length, tag and total, or raises
    ConnectionError if the link has failed."""

def links_sleep(
    bell: int, seen: int, sending: list[Link], receiving: list[Link], spin: float, limit: float, /
) -> None:
    """Waits until the counter `bell` is not `seen`, or one of the links can send or receive.

    For the first `spin` seconds it only yields its core, if that has been quick.
    """

def pages_copy(copy: bytes, pid: int, /) -> None:
    """Copies between paged caches, or raises OSError; see csrc/pages.h."""

def pages_pool_resize(threads: int, /) -> None:
    """Sets how many threads, counting the caller, may share a long `pages_copy`."""

def link_closed(link: Link, /) -> bool:
    """Whether the peer has gone. Messages that it has already sent can still be read."""

def link_flushed(link: Link, /) -> bool:
    """Whether the link's mover, if it has one, has nothing left to send for this rank."""

def pump_start(
    link: Link,
    stripes: int,
    least_stripe_bytes: int,
    is_inline: bool = False,
    is_bulk: bool = False,
    /,
) -> Pump:
    """Starts moving a link's messages over TCP. The sockets come from `pump_resume`.

    With `is_inline`, the thread that waits moves the messages. With `is_bulk` they give way to
    those of other links.
    """

def pump_suspend(pump: Pump, index: int, /) -> int:
    """This and the next two are a `Carrier`'s methods for one of the sockets; see csrc/pump.h."""

def pump_resume(pump: Pump, index: int, fd: int, peer_received: int, /) -> None: ...
def pump_end(pump: Pump, index: int, /) -> None: ...
def pump_note_mender() -> None:
    """Tells the pumps that the mender can run, so that they leave closed sockets to it."""

def pump_stop(pump: Pump, /) -> None: ...
def relay_new(page: int, side: bool, keeps_awake: bool, owners: object, /) -> Relay:
    """Makes the RDMA proxy's view of the link whose counters are at `page`.

    With `keeps_awake`, `relays_sleep` only yields the core while a counter is due to move.
    """

def relay_descriptors(relay: Relay, /) -> tuple[int, int, int, int]:
    """The offsets of the tx and rx descriptors in the page, then their stride and their size."""

def relay_fill(relay: Relay, /) -> None:
    """Tells the rank that the next message has arrived in its slot."""

def relay_drain(relay: Relay, /) -> None:
    """Tells the rank that its oldest message has left, so that it can reuse the slot."""

def relay_end(relay: Relay, failed: bool, /) -> None:
    """Tells the rank that the link has closed, and marks the link if it has `failed`."""

def relays_new(relays: tuple[Relay, ...], /) -> Relays: ...
def relays_news(relays: Relays, /) -> list[tuple[int, int, int, bool]]:
    """What the rank has done since the last call, with one tuple for each relay that has changed.

    A tuple has the relay's index, the slots newly filled, the slots newly drained, and whether the
    link has failed. The news of a relay that has long been idle may wait for a later call, but the
    list is empty only if there is none.
    """

def relays_glance(relays: Relays, /) -> list[tuple[int, int, int, bool]]:
    """Like `relays_news`, but never looks at more than a few of the relays that have been idle."""

def relays_sleep(relays: Relays, fd: int, /) -> None:
    """Blocks until a relay has news, or `fd` is readable."""

def completions_poll(queue: int, /) -> list[tuple[int, int, int]]:
    """Polls the `ibv_cq` at an address. Returns each completion's ID, status and immediate."""

def guard_new(timeout: float, /) -> Guard: ...
def guard_set_timeout(guard: Guard, timeout: float, /) -> None: ...
def guard_timeout(guard: Guard, /) -> tuple[int, float]:
    """The number of the oldest unfinished call, and its timeout. A failure freezes both."""

def guard_wait_stream(guard: Guard, finished: int, number: int, limit: float, /) -> bool:
    """Waits up to `limit` for a stream's counter to reach `number`, and returns whether it has.

    If it has, this also fails the guard if a peer has marked one of the links as failed.
    """

def guard_add(guard: Guard, link: Link, /) -> None: ...
def guard_remove(guard: Guard, link: Link, /) -> None: ...
def guard_watch_stream(guard: Guard, finished: int, owner: object, /) -> None:
    """Has the watchdog watch the group's stream, which writes each call's number to `finished`."""

def guard_watch_alarm(guard: Guard, alarm: int, owner: object, /) -> None:
    """Has the watchdog fail the guard once a kernel sets the word. A guard can watch two."""

def guard_enqueued(guard: Guard, number: int, /) -> None:
    """Tells the watchdog the number of the last call that was enqueued on the stream."""

def guard_call_times(guard: Guard, first: int, last: int, /) -> list[tuple[int, int, int]]:
    """In microseconds, when each call was made, was reached by the stream, and ended; or 0."""

def guard_is_behind(guard: Guard, number: int, /) -> bool:
    """Whether the group's stream has been seen not to have reached that call."""

def guard_describe(guard: Guard, job: str, heading: str, /) -> None:
    """Includes the group in the partial dumps of `job`, with those members of JSON."""

def dumper_add(job: str, path: bytes, draft: bytes, request: bytes, heading: str, /) -> None:
    """Has a job's dump written on SIGTERM and on request; see DumpFile in csrc/dumper.h."""

def dumper_remove(job: str, /) -> None: ...
def dumper_await(answered: int, /) -> int:
    """Says that a request has been answered, waits for a later one, and returns its number."""

def is_terminated() -> bool:
    """Whether the process has had SIGTERM while a job had a dump folder."""

def link_totals(link: Link, /) -> tuple[int, int, int, float]:
    """The link's calls, its bytes sent and received, and the time that this rank waited on it."""

def link_rates(link: Link, /) -> tuple[float, float, float]:
    """The `best` and `latest` of the link's Meter, and the `rate` of its Intake."""

def guard_fail(guard: Guard, /) -> None: ...
def guard_failure(guard: Guard, /) -> tuple[int, int] | None:
    """The cause of the failure and the peer's world rank (or -1), or None if there is none."""

def guard_close(guard: Guard, /) -> None: ...
def counter_set(counter: int, value: int, /) -> None: ...
def stamps_agree(guard: Guard, after: Link, before: Link, checksum: int, number: int, /) -> bool:
    """Sends a call's stamp on `after`, and fails the guard unless `before` brings the same."""

def pool_resize(threads: int, /) -> None:
    """Sets how many threads, counting the caller, may share a long copy or reduction."""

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
    checksum: int,
    ranks: int,
    inputs: int = 0,
    canonical: bool = False,
    prelude: Program = ...,
    forwarded: int = 0,
    /,
) -> Program:
    """Makes the core's form of a plan, from tables that are laid out as in csrc/program.h."""

def runner_new(guard: Guard, /) -> Runner: ...
def runner_launch(
    runner: Runner,
    program: Program,
    blocking: bool,
    run_in_python: Callable[[int, int, int], bool],
    number: int,
    addresses: list[int],
    /,
) -> bool | None:
    """The last part of `launch` alone, which lets the core be tested without torch.

    Returns whether the call succeeded if it has ended on this thread, or None if it is queued.
    """

def runner_wait(runner: Runner, number: int, limit: float, /) -> bool:
    """Waits up to `limit` for call `number` to end, and returns whether it has."""

def runner_succeeded(runner: Runner, number: int, /) -> bool: ...
def runner_serve(runner: Runner, run_in_python: Callable[[int, int, int], bool], /) -> None:
    """The body of the runner's thread. It returns after runner_stop, once the queue is empty."""

def runner_stop(runner: Runner, /) -> None: ...
def script_new(
    program: Program,
    actions: bytes,
    calls: bytes,
    uses: bytes,
    launch: bytes | None = None,
    format: int = 0,
    op: int = 0,
    may_spin: bool = False,
    suits_tables: bool = False,
    /,
) -> Script:
    """Pairs a program with the native calls that enqueue its steps; see csrc/queue.h."""

def queue_run(
    guard: Guard,
    script: Script,
    signals: bytes,
    stream: int,
    by_host: bool,
    queue_batch: Callable[[int, int, bytes], None] | None,
    number: int,
    addresses: list[int],
    counts: tuple[int, ...] | None = None,
    finished: int = 0,
    capture: tuple[int, ...] | None = None,
    /,
) -> bool:
    """Enqueues a call on a device's stream. Returns False if the guard has failed.

    The core calls `queue_batch` once for all of a batch's steps that have no native calls. It gets
    the batch's number among all of the call's batches, its chunk and, as uint64, each step's index,
    length in bytes and operands' addresses. csrc/queue.h describes the last two arguments.
    """

def half_queue(
    guard: Guard,
    script: Script,
    signals: bytes,
    stream: int,
    by_host: bool,
    number: int,
    addresses: list[int],
    counts: tuple[int, ...],
    finished: int,
    capture: tuple[int, ...] | None,
    kernel: tuple[bytes, int, int, bytes],
    receives: bool,
    overlaps: bool,
    /,
) -> bool:
    """As `queue_run`, for one half of an all-to-all; see csrc/halves.h."""

def half_launch(stream: int, kernel: tuple[bytes, int, int, bytes], /) -> bool:
    """Launches a half's kernel with no ports."""

def queue_bases(
    launch: bytes,
    stream: int,
    bases: int,
    number: int,
    bookings: list[tuple[Link, int, int, int, int, int]],
    guard: Guard,
    openings: bytes,
    /,
) -> bool:
    """Has the stream set the bases for a replay, and the watchdog watch the replay's calls."""

def host_functions() -> tuple[int, int]:
    """The addresses of two C functions that act on host memory at once, for native calls.

    The first copies, with the arguments of memcpy. The second writes a 64-bit value to an address.
    """

def launch_state_new(
    guard: Guard,
    runner: Runner | None,
    acquire: Callable[[], object],
    release: Callable[[], object],
    debts: object,
    capturing: Callable[[], bool],
    device_index: int,
    routines: dict[Hashable, Any],
    signatures: list[str],
    all_to_alls: list[tuple[int, tuple[int, ...]]],
    running: dict[int, Any],
    /,
) -> LaunchState:
    """What `launch` keeps for one group.

    `acquire` and `release` work the group's lock. `debts` is the object of that name in
    executor/futures.py, and `running` is HostExecutor's. Calls are recorded in the two lists.
    """

def launch_state_read(state: LaunchState, /) -> tuple[int, bool, tuple[int, int, int]]:
    """The number of calls, whether a thread is starting one, and the stats."""

def launch_begin_replay(state: LaunchState, calls: int, stats: tuple[int, ...], /) -> int | None:
    """Counts a replay's calls, and returns the last one's number. The lock must be held.

    Returns None, and changes nothing, if the thread is already starting a call.
    """

def launch_end_replay(state: LaunchState, /) -> None: ...
def launch(
    state: LaunchState,
    launcher: object,
    request: Hashable,
    inputs: list[Any],
    outputs: list[Any],
    wait: bool,
    timeout: float | None = None,
    counts: tuple[int, ...] | None = None,
    factor: object = None,
    halves: object = None,
    /,
) -> tuple[Any, ...]:
    """Starts a collective. hetccl/comm/launcher.py has the arguments, and what it calls back."""

def is_launching() -> bool:
    """Whether this thread is inside `launch`, which has no frame on Python's stack."""

def split_counts(
    input_shape: Any, sends: Any, output_shape: Any, receives: Any, ranks: int, /
) -> tuple[int, ...] | None:
    """Turns an all-to-all's splits from rows into elements. Returns None if they do not fit."""

def plain_address(tensor: Any, device_index: int, /) -> int | None:
    """A contiguous tensor's address, if it has memory on that device and is not negated."""

def queue_call(call: bytes, stream: int, first: int, second: int, /) -> bool:
    """Makes one native call on a stream, such as a wait for a counter, with two given arguments."""

def allocator_of(malloc: int, flags: int = 0, /) -> int:
    """Adapts a function like cudaMalloc to the form of torch's pluggable allocators.

    `flags` is the function's third argument, which cudaMalloc ignores. Both functions go by their
    addresses. A process can adapt only one.
    """

# Each of the one or two terms is (source, stride, picks, weights or 0, columns); see csrc/rows.h.
def rows_sum(
    dtype: str, out: int, stride: int, rows: int, width: int, /, *terms: tuple[int, ...]
) -> None: ...
def block_io(
    writes: bool,
    threads: int,
    files: int,
    file_count: int,
    pieces: int,
    piece_count: int,
    pages: int,
    page_tokens: int,
    block_tokens: int,
    offsets: int,
    checksums: int,
    headers: int,
    header_bytes: int,
    /,
) -> None:
    """Moves KV between block files and pages. csrc/block_io.h explains the arguments."""

def crc32(seed: int, address: int, size: int, vector_bits: int = 512, /) -> int:
    """Returns what zlib.crc32 would, using vectors of at most `vector_bits` bits."""

# A word's address, a value and a shift, as in csrc/p2p/copier.h.
_Mark = tuple[int, int, int]

def mailbox_new(
    guard: Guard,
    rank: int,
    ranks: int,
    may_spin: bool,
    device_calls: bytes | None,
    waits_wrap: bool,
    isolates_streams: bool,
    callers_issue: bool,
    /,
) -> Mailbox:
    """Makes a group's mailbox. csrc/p2p/mailbox.h explains the fields, and those of a route."""

def mailbox_attach(
    mailbox: Mailbox,
    peer: int,
    control: Link | None,
    data: Link | None,
    shift: int,
    is_abroad: bool,
    has_device: bool,
    has_mover: bool,
    allows_waits: bool,
    pid: int,
    tx: tuple[int, _Mark | None, int],
    rx: tuple[int, _Mark | None, int],
    /,
) -> None:
    """Gives the mailbox a route. A direction is a stream, a word for it, and the slots' base."""

def mailbox_counts(mailbox: Mailbox, peer: int, /) -> tuple[int, int]:
    """How many sends have been posted to a peer, and how many messages it has offered."""

def mailbox_totals(mailbox: Mailbox, /) -> tuple[int, int, int, int]:
    """The bytes sent to other domains, staged and spilled; and the transfers that succeeded."""

def mailbox_log(mailbox: Mailbox, /) -> list[tuple[bool, int, int, int, int, int, int]]:
    """The latest transfers that succeeded: whether each sent, its peer, tag and bytes; and in
    microseconds when it was made, how long it was waited for, and when it ended."""

def transfer_times(mailbox: Mailbox, transfer: Transfer, /) -> dict[str, int]:
    """The members "made" and "waited" of an outstanding transfer's entry in a dump."""

def mailbox_fault(mailbox: Mailbox, /) -> tuple[int, int, int, int, int, str | None, int] | None:
    """The fields of the mailbox's Fault, and the name and status of a driver call that failed."""

def mailbox_await_ending(mailbox: Mailbox, seen: int, limit: float, /) -> int:
    """Waits up to `limit` for the count of endings to differ from `seen`, and returns it."""

def mailbox_serve(mailbox: Mailbox, /) -> None:
    """The body of a thread that moves transfers on. It returns once the mailbox is closed."""

def mailbox_close(mailbox: Mailbox, /) -> bool:
    """Closes the mailbox unless it has work left, and returns whether it is closed."""

def mailbox_free(mailbox: Mailbox, /) -> None:
    """Frees a closed mailbox's messages. Its streams must be idle."""

def transfer_new(
    sends: bool,
    peer: int,
    tag: int,
    address: int,
    base: int,
    nbytes: int,
    start: _Mark | None,
    placement: int = 0,
    /,
) -> Transfer: ...
def transfers_launch(
    launch: bytes, stream: int, entries: list[tuple[Mailbox, bool, int, int, int, int, int]], /
) -> bool:
    """Launches the kernel for a batch of captured transfers.

    An entry has the mailbox, whether it sends, the peer, the tensor's address and bytes, and the
    device's addresses of the placement and the alarm.
    """

def piece_bytes(slot_bytes: int, total: int, /) -> int:
    """The size of the pieces in which a message of `total` bytes is sent."""

def placement_is_idle(placement: int, /) -> bool:
    """Whether the kernel has ended every replay that was announced."""

def transfer_start(
    mailbox: Mailbox,
    transfer: Transfer,
    outstanding: dict[Transfer, Any],
    owner: object,
    stream: int | None,
    /,
) -> int:
    """Posts a transfer, and returns its state. A `stream` is first told to set its start.

    It also stores `owner` in `outstanding`, where it must stay until the transfer has ended. Python
    could not do both without a signal handler getting between them.
    """

def transfer_wait(
    mailbox: Mailbox,
    transfer: Transfer,
    limit: float,
    stays: bool,
    only_orders: bool,
    allows_waits: bool,
    /,
) -> int:
    """Moves all transfers on, until this one has ended or `limit` is up. Returns its state.

    With `only_orders` it returns once the transfer is enqueued. See Pass in csrc/p2p/mailbox.h.
    """

def transfer_state(mailbox: Mailbox, transfer: Transfer, /) -> int: ...
def transfer_peer(transfer: Transfer, /) -> int: ...
def transfer_progress(mailbox: Mailbox, transfer: Transfer, /) -> tuple[bool, bool, float]:
    """How far a transfer has got.

    Returns whether a receive has its message or a send has started, whether the transfer waits only
    for its peer, and when it last moved by `time.monotonic`.
    """

def transfer_abandon(mailbox: Mailbox, transfer: Transfer, /) -> None:
    """Fails one transfer, unless all of its copies have been issued."""

def streams_must_not_wait(isolates_streams: bool, /) -> bool:
    """Whether a transfer of this process could be held up by a stream that waits for a counter."""

def set_early_limit(nbytes: int, /) -> None:
    """Sets the most memory that the process's early messages may take, beyond links' credit."""

def can_read_process(pid: int, /) -> bool: ...
