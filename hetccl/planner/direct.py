"""Plans in which data goes straight from the rank that has it to the rank that wants it."""

from __future__ import annotations

from typing import cast

from .builder import Builder, Run, cut
from .call import Call
from .steps import Buffer, Exchange, Fold, Operand, Part, Plan, Span, Vendor, Verb
from .topology import Lane, Topology

# Work at home comes once the first messages are on their way.
SEND, RECEIVE, EXCHANGE = range(3)
_ONCE = range(1)


def whole_call(topology: Topology, call: Call) -> Plan:
    """The group is one library's domain, so the library does it all."""
    verb = "all_reduce" if call.kind == "barrier" else cast(Verb, call.kind)
    target = Span(Buffer.OUTPUT, 0, 0)
    source = Span(Buffer.INPUT, 0, 0) if verb in ("reduce_scatter", "all_gather") else target
    members = topology.domains[0].ranks
    step = Vendor(0, _ONCE, verb, members, call.count, source, target, call.root, whole=True)
    return Plan("library", Lane.WIDE, (step,))


def one_step_all_reduce(topology: Topology, call: Call, rank: int, lane: Lane) -> Plan:
    """Every rank sends to all and folds in rank order: more bytes, but a single crossing."""
    builder, ranks = Builder(), range(topology.size)
    averages = call.op == "avg"
    scaled = ranks if averages and call.floating else ()
    for run in cut(call.count, topology.slot_bytes(lane) // call.itemsize):
        tensor = run.span(Buffer.OUTPUT, 0)
        builder.fold(SEND, run, run.length, [tensor], [Part(r) for r in ranks if r != rank])
        sources = [tensor if peer == rank else Part(peer) for peer in ranks]
        builder.fold(RECEIVE, run, run.length, sources, [tensor], scaled, averages and not scaled)
    return Plan("latency", lane, builder.steps())


def pairwise(topology: Topology, call: Call, rank: int) -> Plan:
    """All-to-all, gather and scatter. Each pair cuts its own chunks, knowing no other's split."""
    size = topology.size
    sends, receives = call.input_blocks(rank, size), call.output_blocks(rank, size)
    domain = topology.domains[topology.domain_of[rank]]
    by_library = (
        domain.library is not None
        and not call.counted
        and "exchange" not in domain.library.lacks
        and (call.root is None or call.root in domain.ranks)
    )
    joined = set(domain.ranks) if by_library else {rank}
    slot = topology.mesh_slot_bytes // call.itemsize
    builder = Builder()

    def copy(stage: int, run: Run, source: Operand, target: Operand, table: Span) -> None:
        limit = table if call.counted else None
        builder.add(Fold(stage, run.chunks, run.length, (source,), (target,), limit=limit))

    # Each rank starts with a different peer, so that no rank gets every first message.
    for distance in range(1, size):
        peer = (rank + distance) % size
        for run in cut(sends[peer], slot) if peer not in joined else ():
            copy(
                SEND, run, run.span(Buffer.INPUT, peer), Part(peer), Span(Buffer.INPUT, peer, 4, 4)
            )
        peer = (rank - distance) % size
        for run in cut(receives[peer], slot) if peer not in joined else ():
            copy(
                RECEIVE,
                run,
                Part(peer),
                run.span(Buffer.OUTPUT, peer),
                Span(Buffer.OUTPUT, peer, 4, 4),
            )
    if by_library:
        among = domain.ranks
        sizes = tuple(sends[r] for r in among), tuple(receives[r] for r in among)
        builder.add(Exchange(EXCHANGE, _ONCE, among, *sizes))
    else:
        own = Run(_ONCE, 0, sends[rank])
        spans = [own.span(Buffer.INPUT, rank)], [own.span(Buffer.OUTPUT, rank)]
        builder.fold(EXCHANGE, own, own.length, *spans)
    return Plan("pairwise", Lane.MESH, builder.steps())
