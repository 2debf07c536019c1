"""Random calls and their exact references. Every rank can work out every other's data."""

import functools
import random
import warnings
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

warnings.filterwarnings("ignore", ".*_(into_tensor|scatter_tensor).* is deprecated")

LONGEST_BYTES = 4 << 20
# All data are slices of this, which is much cheaper than drawing them.
_NOISE = torch.frombuffer(
    bytearray(random.Random(0).randbytes(3 * LONGEST_BYTES)), dtype=torch.uint8
)
# Whole numbers of this many bits add up without rounding, over five ranks and in any order.
_EXACT_BITS = {torch.bfloat16: 6, torch.float16: 9, torch.float32: 21, torch.float64: 50}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DTYPES = [*_EXACT_BITS, *_INTEGERS.values(), torch.uint8, torch.bool]
_FOLDS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "PRODUCT": torch.mul,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Call:
    """The same on every rank. `root` and `peer` are ranks of the group."""

    kind: str
    size: int
    count: int
    dtype: torch.dtype
    op: str | None
    root: int
    peer: int
    listed: bool
    async_op: bool
    salt: int

    def data(self, *key, count=None):
        count = self.count if count is None else count
        start = 8 * (hash((self.salt, *key)) % (2 * LONGEST_BYTES // 8))
        noise = _NOISE[start : start + count * self.dtype.itemsize]
        if self.dtype == torch.bool:
            return noise > 127
        if self.op and self.dtype.is_floating_point:
            bits = 3 if self.op == "PRODUCT" else _EXACT_BITS[self.dtype]
            noise = noise.view(_INTEGERS[self.dtype.itemsize]) >> (8 * self.dtype.itemsize - bits)
        else:
            noise = noise.view(self.dtype)
        # Odd factors, since one zero would hide all the others.
        return (noise | 1 if self.op == "PRODUCT" else noise).to(self.dtype)

    def reduced(self, *key):
        contributions = (self.data(rank, *key) for rank in range(self.size))
        total = functools.reduce(_FOLDS[self.op], contributions)
        if self.op != "AVG":
            return total
        return total.div(self.size, rounding_mode=None if total.is_floating_point() else "trunc")

    def again(self, dice):
        return replace(self, async_op=dice.random() < 0.5, salt=dice.getrandbits(48))


def draw(dice, size):
    kind, dtype = dice.choice(_KINDS), dice.choice(_DTYPES)
    longest = dice.choices([0, 64, 4 << 10, 128 << 10, LONGEST_BYTES], [3, 32, 45, 18, 2])[0]
    blocks = 1 if kind in ("all_reduce", "reduce", "broadcast", "send", "ring") else size
    return Call(
        kind=kind,
        size=size,
        count=dice.randint(0, longest // dtype.itemsize // blocks),
        dtype=dtype,
        op=dice.choice(_exact_ops(dtype, size)) if "reduce" in kind else None,
        root=(root := dice.randrange(size)),
        peer=(root + dice.randrange(1, size)) % size,
        listed=dice.random() < 0.5,
        async_op=dice.random() < 0.5,
        salt=dice.getrandbits(48),
    )


def _exact_ops(dtype, size):
    ops = ["SUM", "SUM", "MIN", "MAX", "PRODUCT"]
    if dtype.is_floating_point:
        # Floats are scaled first, which is exact only for a power of two.
        return ops + ["AVG"] * (size.bit_count() == 1)
    return [*ops, "BAND", "BOR", "BXOR"] + ["AVG"] * (dtype != torch.bool)


class Started:
    """One rank's part in a call. Each kind of call is a method."""

    def __init__(self, call, group, members, device):
        self.call, self.group, self.members, self._device = call, group, members, device
        self._me, self._ranks = members.index(dist.get_rank()), range(call.size)
        self._root = members[call.root]
        self._works, self._expected = [], []
        getattr(self, f"_{call.kind}")(call)

    def finish(self):
        for work in self._works:
            work.wait()
        for tensor, wanted in self._expected:
            got = tensor.cpu()
            # As bytes, since noise holds NaNs.
            if not torch.equal(got.view(torch.uint8), wanted.view(torch.uint8)):
                self._report(got, wanted)

    def _report(self, got, wanted):
        if self._device.type != "cpu":
            # On a device a failed call has already returned, and it is the next that raises.
            self.group.communicator.health.check()
        differs = (got.view(torch.uint8) != wanted.view(torch.uint8)).nonzero()
        first = differs[0].item() // got.itemsize
        raise WrongResult(
            f"{self.call} among ranks {self.members}: {len(differs)} bytes differ; "
            f"element {first} is {got[first].item()}, not {wanted[first].item()}"
        )

    def _tensor(self, before, after=None):
        """Without `after` it is an input, which must stay as it is."""
        tensor = before.to(self._device, copy=True)
        self._expected.append((tensor, before if after is None else after))
        return tensor

    def _output(self, wanted):
        return self._tensor(self.call.data(self.call.size, count=len(wanted)), wanted)

    def _blocks(self, make, blocks):
        return [make(block) for block in blocks] if self.call.listed else make(torch.cat(blocks))

    def _run(self, function, *arguments):
        op = {"op": getattr(dist.ReduceOp, self.call.op)} if self.call.op else {}
        work = function(*arguments, **op, group=self.group, async_op=self.call.async_op)
        if self.call.async_op:
            self._works.append(work)

    def _all_reduce(self, call):
        self._run(dist.all_reduce, self._tensor(call.data(self._me), call.reduced()))

    def _reduce(self, call):
        after = call.reduced() if self._me == call.root else None
        self._run(dist.reduce, self._tensor(call.data(self._me), after), self._root)

    def _reduce_scatter(self, call):
        inputs = self._blocks(self._tensor, [call.data(self._me, to) for to in self._ranks])
        function = dist.reduce_scatter if call.listed else dist.reduce_scatter_tensor
        self._run(function, self._output(call.reduced(self._me)), inputs)

    def _broadcast(self, call):
        tensor = self._tensor(call.data(self._me), call.data(call.root))
        self._run(dist.broadcast, tensor, self._root)

    def _all_gather(self, call):
        outputs = self._blocks(self._output, [call.data(rank) for rank in self._ranks])
        function = dist.all_gather if call.listed else dist.all_gather_into_tensor
        self._run(function, outputs, self._tensor(call.data(self._me)))

    def _gather(self, call):
        is_root = self._me == call.root
        outputs = [self._output(call.data(rank)) for rank in self._ranks] if is_root else None
        self._run(dist.gather, self._tensor(call.data(self._me)), outputs, self._root)

    def _scatter(self, call):
        is_root = self._me == call.root
        inputs = [self._tensor(call.data(rank)) for rank in self._ranks] if is_root else None
        self._run(dist.scatter, self._output(call.data(self._me)), inputs, self._root)

    def _all_to_all(self, call, length=lambda sender, receiver: None):
        sends = [call.data(self._me, to, count=length(self._me, to)) for to in self._ranks]
        wanted = [call.data(rank, self._me, count=length(rank, self._me)) for rank in self._ranks]
        tensors = self._blocks(self._output, wanted), self._blocks(self._tensor, sends)
        if call.listed:
            self._run(dist.all_to_all, *tensors)
        else:
            splits = ([len(block) for block in side] for side in (wanted, sends))
            self._run(dist.all_to_all_single, *tensors, *splits)

    def _uneven_all_to_all(self, call):
        self._all_to_all(call, lambda *pair: call.count * (hash((call.count, *pair)) % 4) // 3)

    def _barrier(self, call):
        self._run(dist.barrier)

    def _send(self, call):
        tag = call.salt % (1 << 30)
        if self._me == call.root:
            function = dist.isend if call.async_op else dist.send
            work = function(self._tensor(call.data()), self.members[call.peer], self.group, tag)
        elif self._me == call.peer:
            function = dist.irecv if call.async_op else dist.recv
            work = function(self._output(call.data()), self._root, self.group, tag)
        else:
            return
        if call.async_op:
            self._works.append(work)

    def _ring(self, call):
        tag, step = call.salt % (1 << 30), call.peer - call.root
        to, source = (self._me + step) % call.size, (self._me - step) % call.size
        posts = [
            (dist.isend, self._tensor(call.data(self._me)), self.members[to]),
            (dist.irecv, self._output(call.data(source)), self.members[source]),
        ]
        self._works += dist.batch_isend_irecv([dist.P2POp(*p, self.group, tag) for p in posts])


_KINDS = [
    "all_reduce", "all_reduce", "all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather",
    "gather", "scatter", "all_to_all", "uneven_all_to_all", "barrier", "send", "ring",
]  # fmt: skip
