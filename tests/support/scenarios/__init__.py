"""Scenarios: functions that every rank of a job runs, and that check their own results.

A scenario takes its layout of ranks from the test, so the same code runs on CPUs, on doubles and on
real GPUs. This module has the collectives, sends and receives, and the helpers that all scenarios
use. Data differs by rank and by position, so that a misplaced element is noticed.
"""

import hashlib
import math
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import hetccl
from hetccl.errors import PeerError
from support.doubles import streams

OPS = [ReduceOp.SUM, ReduceOp.AVG, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.PRODUCT]
REDUCIBLE = [
    torch.float32, torch.float64, torch.float16, torch.bfloat16,
    torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
]  # fmt: skip

warnings.filterwarnings("ignore", ".*_(into_tensor|scatter_tensor).* is deprecated")


def device():
    """The device that hetccl has chosen for this rank."""
    return torch.device(hetccl.stats()["device"])


def synchronize():
    """Waits for all the work that has been enqueued on this rank's device or its double."""
    (streams.synchronize if device().type == "cpu" else torch.cuda.synchronize)()


def values(rank, count, dtype=torch.float32, salt=0):
    """Random data on the CPU, which any rank can make again. Another `salt` gives other data."""
    generator = torch.Generator().manual_seed(1000 * salt + rank)
    if dtype.is_floating_point:
        # torch draws float32 several times quicker than float64.
        drawn = torch.float64 if dtype == torch.float64 else torch.float32
        return torch.randn(count, generator=generator, dtype=drawn).to(dtype)
    return torch.randint(-100, 100, (count,), generator=generator).to(dtype)


def poison(count, dtype=torch.float32):
    """A tensor on this rank's device, filled with 111 so that an unwritten element is noticed."""
    return torch.full((count,), 111, dtype=dtype, device=device())


def same(got, wanted):
    assert torch.equal(got.cpu(), wanted), f"{got} is not {wanted}"


def meet(name="before the fault", ranks=None):
    """A barrier through the store, which makes no call in any group.

    `dist.barrier` is unsafe just before a fault, which fails it on the ranks that have yet to leave
    it.
    """
    store = dist.distributed_c10d._get_default_store()
    store.set(f"{name}/{dist.get_rank()}", "")
    # wait() would hold the connection that hetccl's threads use too.
    while not store.check([f"{name}/{rank}" for rank in ranks or range(dist.get_world_size())]):
        time.sleep(0.01)


def eventually(condition):
    """Whether a condition comes true within 10 s.

    Counts of threads and descriptors need this, since serving a peer takes one of each for a while.
    """
    deadline = time.monotonic() + 10
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def check_reduced(got, contributions, op):
    dtype, ranks = got.dtype, len(contributions)
    wide = torch.stack(contributions).to(torch.float64 if dtype.is_floating_point else torch.int64)
    fold = {ReduceOp.MIN: wide.amin, ReduceOp.MAX: wide.amax, ReduceOp.PRODUCT: wide.prod}
    wanted = fold.get(op, wide.sum)(0)
    if not dtype.is_floating_point:
        wanted = wanted.to(dtype)
        same(got, wanted.div(ranks, rounding_mode="trunc") if op == ReduceOp.AVG else wanted)
    elif op in (ReduceOp.MIN, ReduceOp.MAX):
        same(got, wanted.to(dtype))
    else:
        # At most one rounding a rank, each relative to the largest partial result.
        scale = wanted.abs() if op == ReduceOp.PRODUCT else wide.abs().sum(0)
        divisor = ranks if op == ReduceOp.AVG else 1
        info = torch.finfo(dtype)
        bound = ranks * info.eps * (scale / divisor + 16 * info.tiny)
        error = (got.cpu().double() - wanted / divisor).abs()
        assert (error <= bound).all(), f"{op} of {dtype} is off by up to {error.max()}"


class Suite:
    """Makes and checks each collective in one group.

    `digest` is a hash of the results that must have the same bits on every rank.
    """

    def __init__(self, group=None, async_op=False):
        self.group, self.async_op = group, async_op
        self.ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        self.me, self.size = dist.get_rank(group), len(self.ranks)
        self.digest = hashlib.sha256()
        self.salt = 0

    def call(self, function, *arguments, **options):
        work = function(*arguments, **options, group=self.group, async_op=self.async_op)
        if self.async_op:
            work.wait()

    def data(self, count, dtype=torch.float32):
        """Every rank's values, and a copy of this rank's on its device."""
        self.salt += 1
        everyone = [values(rank, count, dtype, self.salt) for rank in range(self.size)]
        return everyone, everyone[self.me].to(device(), copy=True)

    def all_reduce(self, count, op=ReduceOp.SUM, dtype=torch.float32):
        everyone, mine = self.data(count, dtype)
        self.call(dist.all_reduce, mine, op)
        check_reduced(mine, everyone, op)
        self.digest.update(mine.cpu().view(torch.uint8).numpy().tobytes() if count else b"")

    def reduce(self, count, root, op=ReduceOp.SUM, dtype=torch.float32):
        everyone, mine = self.data(count, dtype)
        self.call(dist.reduce, mine, self.ranks[root], op)
        if root == self.me:
            check_reduced(mine, everyone, op)
        else:
            same(mine, everyone[self.me])

    def reduce_scatter(self, count, op=ReduceOp.SUM, dtype=torch.float32, listed=False):
        everyone, mine = self.data(self.size * count, dtype)
        output = poison(count, dtype)
        if listed:
            self.call(dist.reduce_scatter, output, list(mine.view(self.size, count)), op)
        else:
            self.call(dist.reduce_scatter_tensor, output, mine, op)
        check_reduced(output, [each.view(self.size, count)[self.me] for each in everyone], op)
        same(mine, everyone[self.me])

    def all_gather(self, count, dtype=torch.float32):
        everyone, mine = self.data(count, dtype)
        whole, parts = poison(self.size * count, dtype), [poison(count, dtype) for _ in everyone]
        self.call(dist.all_gather_into_tensor, whole, mine)
        self.call(dist.all_gather, parts, mine)
        same(whole, torch.cat(everyone))
        same(torch.cat(parts), torch.cat(everyone))
        same(mine, everyone[self.me])

    def broadcast(self, count, root):
        everyone, mine = self.data(count)
        self.call(dist.broadcast, mine, self.ranks[root])
        same(mine, everyone[root])

    def gather(self, count, root):
        everyone, mine = self.data(count)
        parts = [poison(count) for _ in everyone] if root == self.me else None
        self.call(dist.gather, mine, parts, self.ranks[root])
        same(torch.cat(parts or [mine]), torch.cat(everyone if parts else [everyone[self.me]]))

    def scatter(self, count, root):
        everyone, _ = self.data(count)
        parts = [each.to(device()) for each in everyone] if root == self.me else None
        output = poison(count)
        self.call(dist.scatter, output, parts, self.ranks[root])
        same(output, everyone[self.me])

    def all_to_all(self, count):
        everyone, mine = self.data(self.size * count)
        output = poison(self.size * count)
        self.call(dist.all_to_all_single, output, mine)
        same(output, torch.cat([each.view(self.size, count)[self.me] for each in everyone]))

        def block(sender, receiver):
            length = count * ((sender + 2 * receiver) % 3)
            return values(sender * self.size + receiver, length, torch.int64, self.salt)

        sends = [block(self.me, peer).to(device()) for peer in range(self.size)]
        wanted = [block(peer, self.me) for peer in range(self.size)]
        splits = [len(each) for each in wanted], [len(each) for each in sends]
        whole = poison(sum(splits[0]), torch.int64)
        parts = [poison(length, torch.int64) for length in splits[0]]
        self.call(dist.all_to_all_single, whole, torch.cat(sends), *splits)
        self.call(dist.all_to_all, parts, sends)
        same(whole, torch.cat(wanted))
        same(torch.cat(parts), torch.cat(wanted))

    def ring(self, count):
        everyone, mine = self.data(count)
        output, before = poison(count), (self.me - 1) % self.size
        sending = dist.isend(mine, self.ranks[(self.me + 1) % self.size], self.group)
        dist.recv(output, self.ranks[before], self.group)
        sending.wait()
        same(output, everyone[before])

    def everything(self, count):
        self.all_reduce(count)
        self.reduce_scatter(count)
        self.reduce_scatter(count, ReduceOp.AVG, listed=True)
        self.all_gather(count)
        self.all_to_all(count)
        for root in range(self.size):
            self.reduce(count, root, OPS[root % 2])
            self.broadcast(count, root)
            self.gather(count, root)
            self.scatter(count, root)
        if self.size > 1:
            self.ring(count)
        self.call(dist.barrier)

    def reductions(self, count, dtypes):
        for dtype in dtypes:
            for op in OPS:
                self.all_reduce(count, op, dtype)
                self.reduce_scatter(count // self.size, op, dtype)


def every_collective(rank, counts=(0, 1, 37, 40_003), dtypes=(torch.float32, torch.int32)):
    suite = Suite()
    for count in counts:
        suite.everything(count)
    suite.async_op = True
    for count in sorted({counts[0], counts[-1]}):
        suite.everything(count)
    suite.reductions(counts[-1] // 4, dtypes)
    return suite.digest.hexdigest(), hetccl.stats()


def assert_bit_identical(results):
    assert len({digest for digest, _ in results}) == 1


def crossed_transfers(rank, count):
    """Both ranks post both halves before either waits, in each order."""
    peer = 1 - rank
    for salt, receive_first in enumerate((True, False)):
        mine, output = values(rank, count, salt=salt).to(device()), poison(count)
        posts = [dist.P2POp(dist.irecv, output, peer), dist.P2POp(dist.isend, mine, peer)]
        for work in dist.batch_isend_irecv(posts if receive_first else posts[::-1]):
            work.wait()
        same(output, values(peer, count, salt=salt))


def receive_across_a_collective(rank, count):
    """Rank 0 keeps a receive open during an all-reduce, and rank 1 sends before or after it.

    The receive's copies are queued behind the all-reduce, which itself waits for the sender.
    """
    suite = Suite()
    suite.all_reduce(count)
    for send_first in (True, False):
        if rank == 0:
            output = poison(count)
            receiving = dist.irecv(output, 1)
            suite.all_reduce(count)
            receiving.wait()
            same(output, values(7, count))
            continue
        time.sleep(0.2)
        if send_first:
            dist.send(values(7, count).to(device()), 0)
        suite.all_reduce(count)
        if not send_first:
            dist.send(values(7, count).to(device()), 0)


def freed_after_an_async_call(rank, count):
    """Frees an async call's input, which the call reads much later because a peer is late."""
    Suite().all_gather(count)
    size = dist.get_world_size()
    output, mine = poison(size * count), values(rank, count).to(device())
    # Queued first, so that the call below cannot start before the peer arrives.
    blocker = poison(count)
    if rank == 1:
        time.sleep(0.3)
    dist.all_reduce(blocker, async_op=True)
    dist.all_gather_into_tensor(output, mine, async_op=True)
    del mine, blocker
    reusers = [poison(count) for _ in range(4)]
    dist.barrier()
    same(output, torch.cat([values(peer, count) for peer in range(size)]))
    same(torch.cat(reusers), torch.full((4 * count,), 111.0))


def many_groups(rank, groups, count):
    made = [dist.new_group() for _ in range(groups)]
    tensors = [values(rank, count, salt=index).to(device()) for index in range(groups)]
    works = [dist.all_reduce(t, group=g, async_op=True) for t, g in zip(tensors, made, strict=True)]
    for index, work in reversed(list(enumerate(works))):
        work.wait()
        everyone = [values(peer, count, salt=index) for peer in range(dist.get_world_size())]
        check_reduced(tensors[index], everyone, ReduceOp.SUM)
    return hetccl.stats()


def awkward_tensors(rank):
    """Calls on a strided tensor, a CPU tensor on a rank of any device, a Parameter and a scalar."""
    size = dist.get_world_size()
    everyone = [values(peer, 600, torch.int64).view(20, 30) for peer in range(size)]
    for place in (device(), "cpu"):
        for async_op in (False, True):
            matrix, wanted = everyone[rank].to(place, copy=True), everyone[rank].clone()
            wanted[:, 3] = sum(each[:, 3] for each in everyone)
            # Only one rank's tensor is strided; the others must not need to know.
            column = matrix[:, 3] if rank == 0 else matrix[:, 3].clone()
            work = dist.all_reduce(column, async_op=async_op)
            if async_op:
                assert work.get_future().wait()[0] is column
            same(column, wanted[:, 3])
            same(matrix, wanted if rank == 0 else everyone[rank])

            output = torch.zeros(20, 2, dtype=torch.int64, device=place)
            sending = dist.isend(matrix[:, 5], (rank + 1) % size)
            dist.recv(output[:, 1], (rank - 1) % size)
            sending.wait()
            same(output, torch.stack([0 * wanted[:, 0], everyone[rank - 1][:, 5]], 1))
    weight = torch.nn.Parameter(torch.tensor(rank + 1.0, device=device()))
    dist.all_reduce(weight)
    assert weight.item() == size * (size + 1) / 2
    names = [None] * size
    dist.all_gather_object(names, {"rank": rank})
    assert names == [{"rank": peer} for peer in range(size)]


def raises_within(seconds, kind, pattern, function, *arguments, **options):
    start = time.monotonic()
    with pytest.raises(kind, match=pattern):
        function(*arguments, **options)
    assert time.monotonic() - start < seconds


def reduce_until_it_raises(count=1000):
    """Repeats an all-reduce, because on a device only the call after the failed one raises."""
    while True:
        tensor = poison(count)
        dist.all_reduce(tensor)
        tensor.cpu()


def halved_on_the_wire(rank, count):
    suite = Suite()
    domains = len(hetccl.stats()["domains"])

    def check(got, everyone, op):
        # One rounding to bfloat16 for each partial, and one for the result.
        wide = torch.stack(everyone).double() / (suite.size if op == ReduceOp.AVG else 1)
        assert ((got.cpu() - wide.sum(0)).abs() <= 2.01 * 2**-8 * wide.abs().sum(0)).all()

    results = []
    for op in (ReduceOp.SUM, ReduceOp.AVG):
        everyone, mine = suite.data(count)
        dist.all_reduce(mine, op)
        check(mine, everyone, op)
        results.append(mine.cpu())
    crossed = hetccl.stats()["cross_domain_bytes_sent"]
    everyone, mine = suite.data(count * suite.size)
    dist.reduce_scatter_tensor(share := poison(count), mine)
    check(share, [each.view(-1, count)[rank] for each in everyone], ReduceOp.SUM)
    # These are exact, or as precise as ever.
    suite.all_reduce(1000)
    suite.all_reduce(count, ReduceOp.MAX)
    suite.all_reduce(count, dtype=torch.float64)
    suite.all_gather(count)
    suite.broadcast(count, 0)
    return torch.cat(results), crossed, domains


def assert_halved(results, count):
    tensors, crossed, domains = zip(*results, strict=True)
    assert all(torch.equal(tensor, tensors[0]) for tensor in tensors)
    # Two calls, two passes, and two bytes.
    assert sum(crossed) == 8 * count * (domains[0] - 1)


def sums_of_any_bits(rank, nbytes=1 << 20):
    """Sums and averages random bit patterns.

    Returns the results' bytes, with all NaNs made alike.
    """
    generator, results = torch.Generator().manual_seed(rank), []
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for op, start in ((ReduceOp.SUM, 0), (ReduceOp.AVG, 0), (ReduceOp.AVG, 1)):
            bits = torch.randint(256, (nbytes,), generator=generator, dtype=torch.uint8)
            tensor = bits.view(dtype).to(device())[start:]
            dist.all_reduce(tensor, op)
            results.append(tensor.cpu().nan_to_num(0.5, math.inf, -math.inf).view(torch.uint8))
    return results


def library_ended_by_the_user(device):
    """The user aborts the library's communicator, so no later call may touch its freed memory."""
    Suite().all_reduce(1001)
    dist.barrier()
    meet()
    dist.group.WORLD._get_backend(device).abort()
    raises_within(5, PeerError, "aborted", Suite().all_reduce, 1001)
