"""Scenarios in which the GPU ranks replay CUDA graphs, and the other ranks make ordinary calls."""

import gc
import os
import signal
import time
import weakref
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import hetccl
from hetccl.errors import CallTimeoutError, HetcclError, MismatchError, PeerError
from hetccl.planner.topology import Lane
from support.doubles import graphs
from support.scenarios import Suite, device, meet, poison, raises_within, same, synchronize


def cuda():
    """The module that has this rank's `CUDAGraph` and `graph`, or None if it cannot capture."""
    vendor = os.environ["HETCCL_DEVICE"].partition(":")[0]
    if vendor not in ("cuda", "rocm") or "NO_GRAPHS" in os.environ:
        return None
    return torch.cuda if device().type == "cuda" else graphs


def long_kernel():
    if cuda() is graphs:
        graphs.streams.long_kernel()
    elif cuda():
        torch.cuda._sleep(20_000_000)


class Repeated:
    """Runs `body` once, and then again at each call: by a replay on a GPU, and else as it is."""

    def __init__(self, body, warms_up=True):
        if warms_up:
            body()
        self._run, self.graph = body, None
        if module := cuda():
            self.graph = module.CUDAGraph()
            with module.graph(self.graph):
                body()
            self._run = self.graph.replay

    def __call__(self):
        self._run()


def pattern(rank, count, turn, dtype=torch.float32):
    """Whole numbers that differ by rank, position and turn, and whose sums are exact."""
    return ((torch.arange(count) * 7 + rank * 11 + turn * 3) % 29).to(dtype)


class EveryCall:
    """One of each collective, and a ring of sends, on tensors that stay where they are."""

    def __init__(self, count, async_op=False, group=None):
        self.count, self.options = count, {"async_op": async_op, "group": group}
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.source = poison(self.size * count)
        names = ["sum", "mean", "root", "broadcast", "scattered", "share", "ring", "strided"]
        self.out = {name: poison(count) for name in names}
        names = ["gathered", "listed", "exchanged", "collected"]
        self.out |= {name: poison(self.size * count) for name in names}
        self.pairs = poison(2 * count).view(count, 2)

    def fill(self, turn):
        self.source.copy_(pattern(self.rank, len(self.source), turn))

    def __call__(self):
        out, options, last = self.out, self.options, self.size - 1
        first = self.source[: self.count]
        for tensor in (out["sum"], out["mean"], out["root"], out["broadcast"], self.pairs[:, 1]):
            tensor.copy_(first)

        def blocks(tensor, at=None):
            return list(tensor.view(self.size, -1)) if at in (None, self.rank) else None

        works = [
            dist.all_reduce(out["sum"], **options),
            dist.all_reduce(out["mean"], ReduceOp.AVG, **options),
            dist.all_reduce(self.pairs[:, 1], ReduceOp.MAX, **options),
            dist.reduce(out["root"], 0, **options),
            dist.broadcast(out["broadcast"], last, **options),
            dist.all_gather_into_tensor(out["gathered"], first, **options),
            dist.all_gather(blocks(out["listed"]), first, **options),
            dist.reduce_scatter_tensor(out["share"], self.source, **options),
            dist.all_to_all_single(out["exchanged"], self.source, **options),
            dist.gather(first, blocks(out["collected"], 0), 0, **options),
            dist.scatter(out["scattered"], blocks(self.source, last), last, **options),
        ]
        group = options["group"]
        works += dist.batch_isend_irecv([
            dist.P2POp(dist.irecv, out["ring"], (self.rank - 1) % self.size, group),
            dist.P2POp(dist.isend, first, (self.rank + 1) % self.size, group),
        ])  # fmt: skip
        for work in filter(None, works):
            work.wait()
        out["strided"].copy_(self.pairs[:, 1])

    def check(self, turn):
        rank, size, out = self.rank, self.size, self.out
        every = torch.stack(
            [pattern(r, len(self.source), turn).view(size, -1) for r in range(size)]
        )
        firsts = every[:, 0]
        wanted = {
            "sum": firsts.sum(0), "strided": firsts.amax(0), "broadcast": firsts[-1],
            "root": firsts[rank] if rank else firsts.sum(0), "gathered": firsts, "listed": firsts,
            "share": every[:, rank].sum(0), "exchanged": every[:, rank],
            "scattered": every[-1, rank], "ring": firsts[rank - 1],
        }  # fmt: skip
        for name, values in {**wanted, **({} if rank else {"collected": firsts})}.items():
            assert torch.equal(out[name].cpu(), values.flatten()), f"{name} in turn {turn}"
        torch.testing.assert_close(out["mean"].cpu(), firsts.mean(0))


def every_call_is_replayed(rank, counts, turns):
    """Graphs of each size and form take turns with each other and with eager calls."""
    cases = [EveryCall(count, async_op) for count in counts for async_op in (False, True)]
    repeated = [Repeated(case) for case in cases]
    for turn in range(turns):
        for case, replay in zip(cases, repeated, strict=True):
            case.fill(turn)
            (case if turn == rank else replay)()
            if turn % 2:
                Suite().all_reduce(counts[0] + turn)
            case.check(turn)


def many_replays(rank, replays, count=4096):
    """The host runs far ahead, and the device adds up every result's error."""
    size, place = dist.get_world_size(), device()
    ramp, step = pattern(0, count, 0).to(place), poison(1).zero_()
    tensor, errors = poison(count), poison(count).zero_()

    def body():
        step.add_(1).remainder_(1000)
        tensor.copy_(ramp * (rank + 1) + step)
        dist.all_reduce(tensor)
        errors.add_((tensor - ramp * (size * (size + 1) // 2) - step * size).abs())

    replay, before = Repeated(body), hetccl.stats()["cross_domain_bytes_sent"]
    for turn in range(replays):
        replay()
        if turn % 7 == 3:
            body()
    calls = replays + len(range(3, replays, 7))
    same(errors, torch.zeros(count))
    assert step.item() == (1 + calls) % 1000
    communicator = dist.group.WORLD.communicator
    assert communicator.calls == communicator.state()["calls"][-1]["number"] == 1 + calls
    assert hetccl.stats()["cross_domain_bytes_sent"] == before * (1 + calls)


def replays_on_several_streams(rank, count=3000):
    """Each call's stream is held up in turn, so only hetccl keeps them in order."""
    runtime = torch.cuda if device().type == "cuda" else graphs.streams
    on_stream = torch.cuda.stream if runtime is torch.cuda else runtime.on_stream
    tensors = [poison(count) for _ in range(3)]
    replays = [Repeated(lambda tensor=tensor: dist.all_reduce(tensor)) for tensor in tensors[:2]]
    calls, size = [*replays, lambda: dist.all_reduce(tensors[2])], dist.get_world_size()
    sides = [runtime.Stream() for _ in calls]
    for turn in range(3):
        for index, tensor in enumerate(tensors):
            tensor.copy_(pattern(rank, count, turn + index))
        synchronize()
        for index in ((turn + k) % 3 for k in range(3)):
            with on_stream(sides[index]) if cuda() else nullcontext():
                if index == turn:
                    long_kernel()
                calls[index]()
        synchronize()
        for index, tensor in enumerate(tensors):
            same(tensor, sum(pattern(peer, count, turn + index) for peer in range(size)))


def edges(rank, count=300):
    """Each result is used at once, and each input is written just before its call."""
    source, tensor, got, pairs = poison(count), poison(count), poison(count), poison(2 * count)
    column, peer = pairs.view(count, 2)[:, 0], 1 - rank

    def body():
        tensor.copy_(source)
        dist.all_reduce(tensor, async_op=True).wait()
        long_kernel()
        tensor.mul_(rank + 2)
        posts = dist.P2POp(dist.isend, tensor, peer), dist.P2POp(dist.irecv, got, peer)
        for work in dist.batch_isend_irecv(list(posts)):
            work.wait()
        column.copy_(got)
        time.sleep(0.05 * rank)
        # Nothing but the order of the calls joins these two, and the second needs a stand-in.
        dist.all_reduce(pairs, async_op=True)
        dist.all_reduce(column)

    replay = Repeated(body)
    for turn in range(3):
        source.copy_(pattern(rank, count, turn))
        replay()
        same(column, 10 * (pattern(0, count, turn) + pattern(1, count, turn)))


def captured_transfers(rank, long):
    """Rank 0 replays. Its peer's messages come early, in another order, and between eager ones."""
    sizes = [0, 3, 5, 7, 9, 11, 1001, long]
    outgoing, incoming = ([poison(size) for size in sizes] for _ in range(2))
    strided, peer = poison(2 * 100).view(100, 2), 1 - rank

    def body():
        tags = range(len(sizes))[:: 1 - 2 * rank]
        works = [dist.isend(outgoing[tag], peer, tag=tag) for tag in tags]
        works += [dist.irecv(incoming[tag], peer, tag=tag) for tag in tags]
        post = dist.isend if rank else dist.irecv
        for work in [*works, post(strided[:, rank], peer, tag=99)]:
            work.wait()

    body()
    replay = body if rank else Repeated(body, warms_up=False)
    for turn in range(4):
        for tensor in (*outgoing, strided[:, 1]):
            tensor.copy_(pattern(rank, len(tensor), turn + len(tensor)))
        if not rank and turn % 2:
            # This open receive has the early messages set aside.
            later = dist.irecv(token := poison(1), peer, tag=50)
            time.sleep(0.2)
        replay()
        if turn % 2:
            dist.send(poison(1).fill_(turn), peer, tag=50) if rank else later.wait()
            assert rank or token.item() == turn
        Suite().ring(long)
        for tensor in (*incoming, *[strided[:, 0]][rank:]):
            same(tensor, pattern(peer, len(tensor), turn + len(tensor)))


def refusals(rank):
    """Whatever cannot be captured says why, and leaves the capture and the group usable."""
    tensor, wide, peer, unused = (
        poison(1001),
        poison(1001, torch.float64),
        1 - rank,
        dist.new_group(),
    )
    fresh, swapped, on_host = poison(999), poison(4), torch.ones(1001)
    for each in (tensor, wide, on_host):
        dist.all_reduce(each)
    Suite().ring(3)

    def body():
        for cause, call in {
            "all_reduce in a graph, as it must first": lambda: dist.all_reduce(
                tensor, group=unused
            ),
            "sum of float64": lambda: dist.all_reduce(wide),
            "a tensor that is not on": lambda: dist.all_reduce(on_host),
            "a barrier blocks the host": dist.barrier,
            "needs to know the peer": lambda: dist.irecv(tensor),
            "send .* once before": lambda: dist.isend(tensor, peer, unused),
        }.items():
            if cuda():
                raises_within(1, ValueError, cause, call)
        # A new size or lane needs no warm-up, and nobody waits for the last call.
        dist.all_to_all_single(swapped, fresh[:4])
        work = dist.all_reduce(fresh, async_op=True)
        cuda() or work.wait()

    replay = Repeated(body, warms_up=False)
    fresh.copy_(pattern(rank, 999, 0))
    replay()
    same(fresh, pattern(0, 999, 0) + pattern(1, 999, 0))
    same(swapped, torch.cat([pattern(each, 4, 0)[2 * rank :][:2] for each in range(2)]))


def a_graph_keeps_its_lease_and_no_longer(rank, count):
    groups = [dist.new_group() for _ in range(4)]
    tensor = poison(count)
    replay = Repeated(lambda: dist.all_reduce(tensor, group=groups[0]))
    holding = groups[0].communicator._leases._holding(Lane.WIDE)
    for turn in range(3):
        for group in groups[1:]:
            synchronize()
            meet(f"idle/{turn}/{group.group_name}")
            Suite(group).all_reduce(count)
        tensor.copy_(pattern(rank, count, turn))
        replay()
        same(tensor, pattern(0, count, turn) + pattern(1, count, turn))
    assert holding.full and not holding.losses
    if cuda():
        part = weakref.ref(next(iter(groups[0].communicator._launcher.capturer.parts)))
        del replay
        gc.collect()
        assert not part()
    for turn in range(2):
        for group in (dist.new_group(), *groups[1:]):
            synchronize()
            meet(f"idle again/{turn}/{group.group_name}")
            Suite(group).all_reduce(count)
    assert holding.losses


def captured_on_a_small_lease(rank, count):
    """The full leases come free later, and the peer's eager calls would then ask for one."""
    tensor, size = poison(count), dist.get_world_size()
    groups = [dist.new_group() for _ in range(3)]
    pinning = [Repeated(partial(dist.all_reduce, tensor, group=each)) for each in groups[:2]]
    meet("pinned")
    replay = Repeated(partial(dist.all_reduce, tensor, group=groups[2]))
    holding = groups[2].communicator._leases._holding(Lane.WIDE)
    meet("captured")
    del pinning
    for group in groups[:2]:
        dist.destroy_process_group(group)
    for turn in range(6):
        tensor.copy_(pattern(rank, count, turn))
        replay()
        same(tensor, sum(pattern(peer, count, turn) for peer in range(size)))
    assert holding.keeps_small and not holding.full


def three_groups_in_one_graph(rank, count):
    """Only two can have full leases, so each warm-up takes another group's."""
    groups, tensor = [dist.new_group() for _ in range(3)], poison(count)

    def body():
        for group in groups:
            dist.all_reduce(tensor, group=group)
            if not (cuda() and group.communicator.backend.capturing()):
                synchronize()

    replay = Repeated(body)
    for turn in range(2):
        tensor.copy_(pattern(rank, count, turn))
        replay()
        same(tensor, 4 * (pattern(0, count, turn) + pattern(1, count, turn)))


def captured_again(rank):
    """The second graph gets the first's placement, while the mailbox may still be using it."""
    tensor = poison(1001)
    _exchange(tensor, "send")
    for replays in (5, 1):
        replay = Repeated(lambda: _exchange(tensor, "send"), warms_up=False)
        for turn in range(replays):
            tensor.copy_(pattern(rank, 1001, turn))
            replay()
        same(tensor, pattern(1, 1001, replays - 1))
        if cuda():
            replay.graph.reset()
    dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
    time.sleep(0.7)
    dist.group.WORLD.set_timeout(timedelta(seconds=30))
    meet("waited")
    Suite().all_reduce(3)


def a_strided_send_follows_an_async_call(rank):
    source, tensor, got = poison(200), poison(200), poison(100)

    def body():
        time.sleep(0.05 * rank)
        work = dist.all_reduce(tensor.copy_(source), async_op=True)
        if rank or not dist.group.WORLD.communicator.backend.capturing():
            work.wait()
        dist.recv(got, 0) if rank else dist.send(tensor[::2], 1)

    replay = Repeated(body)
    source.copy_(pattern(rank, 200, 0))
    replay()
    assert not rank or got.cpu().equal((pattern(0, 200, 0) + pattern(1, 200, 0))[::2])


def a_replayed_receive_beside_an_eager_transfer(rank, long):
    tensor, other = poison(1001), poison(long)
    replay = Repeated(lambda: _exchange(tensor, "send"))
    for turn, posts in enumerate(((dist.isend, dist.recv), (dist.irecv, dist.send))):
        for each in (tensor, other):
            each.copy_(pattern(rank, len(each), turn))
        synchronize()
        meet(f"open/{turn}")
        time.sleep(0.05 * rank)
        work = posts[rank](other, 1 - rank, tag=7)
        replay()
        rank or work.wait()
        same(tensor, pattern(1, 1001, turn))
        same(other, pattern(turn, long, turn))


def one_domain_refuses_cpu_tensors(rank):
    output, tensor = torch.zeros(8), poison(4)
    dist.all_gather_into_tensor(output, tensor)
    gather = partial(dist.all_gather_into_tensor, output, tensor)
    Repeated(lambda: raises_within(1, ValueError, "not on", gather), warms_up=False)


def _exchange(tensor, kind, group=None):
    if kind == "all_reduce":
        return dist.all_reduce(tensor, group=group)
    return dist.send(tensor, 0, group) if dist.get_rank() else dist.recv(tensor, 1, group)


def until_it_raises(replay):
    while True:
        replay()
        synchronize()


@contextmanager
def rank_1_stops(rank, how):
    """Rank 1 soon sends itself the signal `how`. If that freezes it, it is killed afterwards."""
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    synchronize()
    meet()
    if rank:
        time.sleep(0.3)
        os.kill(os.getpid(), how)
    try:
        yield
    finally:
        if how == signal.SIGSTOP:
            os.kill(pids[1], signal.SIGKILL)


def a_peer_stops_in_mid_replay(rank, kind, how):
    tensor = poison(1001)
    replay = Repeated(lambda: _exchange(tensor, kind))
    replay()
    with rank_1_stops(rank, how):
        dist.group.WORLD.set_timeout(timedelta(seconds=2))
        error, seconds = (PeerError, 2.3) if how == signal.SIGKILL else (CallTimeoutError, 9)
        raises_within(seconds, error, "rank 1", until_it_raises, replay)
    same(poison(3) + 1, torch.full((3,), 112.0))
    dist.destroy_process_group()
    return "raised"


def a_peer_makes_another_call(rank):
    tensor = poison(1001)
    replay = Repeated(lambda: dist.all_reduce(tensor))
    other = replay if not rank else lambda: dist.all_reduce(tensor, ReduceOp.MAX)
    with pytest.raises(MismatchError, match=r"call number 2: rank 0 called .*sum"):
        until_it_raises(other)


def launch_unannounced(graph):
    if cuda() is graphs:
        return graph.launch_raw()
    return torch._C._CUDAGraph.replay(graph)


def a_launch_behind_torchs_back(rank, kind):
    """It would take the last replay's message for a new one."""
    tensor = poison(1001)
    replay = Repeated(lambda: _exchange(tensor, kind))
    replay()
    synchronize()
    meet()
    if not rank:
        tensor.fill_(5)
        launch_unannounced(replay.graph)
        same(tensor, torch.full((1001,), 5.0))
    time.sleep(0.5)
    raises_within(3, PeerError, "rank 0 .* other way than", Suite().all_reduce, 3)


def replays_around_the_groups_end(rank):
    group, tensor = dist.new_group(), poison(1001)
    replay = Repeated(lambda: [_exchange(tensor, kind, group) for kind in ("send", "all_reduce")])
    tensor.copy_(pattern(rank, 1001, 0))
    time.sleep(0.3 * rank)
    replay()
    dist.destroy_process_group(group)
    same(tensor, 2 * pattern(1, 1001, 0))
    if cuda():
        raises_within(1, HetcclError, "has been destroyed", replay)
