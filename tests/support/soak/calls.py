"""Random calls and their exact expected results. Every rank can compute every other rank's data."""

import functools
import random
import warnings
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from . import layouts
from .layouts import INTEGERS

warnings.filterwarnings("ignore", ".*_(into_tensor|scatter_tensor).* is deprecated")

LONGEST_BYTES = 4 << 20
# All data are slices of this, which is much cheaper than drawing them.
_NOISE = torch.frombuffer(
    bytearray(random.Random(0).randbytes(3 * LONGEST_BYTES)), dtype=torch.uint8
)
# Whole numbers of this many bits add up without rounding, over five ranks and in any order.
_EXACT_BITS = {torch.bfloat16: 6, torch.float16: 9, torch.float32: 21, torch.float64: 50}
_DTYPES = [*_EXACT_BITS, *INTEGERS.values(), torch.uint8, torch.bool]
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
COLLECTIVES = [
    "all_reduce", "all_reduce", "all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather",
    "gather", "scatter", "all_to_all", "uneven_all_to_all", "barrier",
]  # fmt: skip
KINDS = [*COLLECTIVES, "send", "ring"]
# The others take a block for each rank.
_OF_ONE_BLOCK = ("all_reduce", "reduce", "broadcast", "send", "ring", "late_ring")


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Call:
    """Describes one call, alike on every rank. `root` and `peer` are ranks of the group."""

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
    strided: bool = False

    @property
    def tag(self):
        return self.salt % (1 << 30)

    def data(self, *key, count=None):
        count = self.count if count is None else count
        start = 8 * (hash((self.salt, *key)) % (2 * LONGEST_BYTES // 8))
        noise = _NOISE[start : start + count * self.dtype.itemsize]
        if self.dtype == torch.bool:
            return noise > 127
        if self.op and self.dtype.is_floating_point:
            bits = 3 if self.op == "PRODUCT" else _EXACT_BITS[self.dtype]
            noise = noise.view(INTEGERS[self.dtype.itemsize]) >> (8 * self.dtype.itemsize - bits)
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


def draw(dice, size, kinds):
    kind, dtype = dice.choice(kinds), dice.choice(_DTYPES)
    longest = dice.choices([0, 64, 4 << 10, 128 << 10, LONGEST_BYTES], [3, 32, 45, 18, 2])[0]
    blocks = 1 if kind in _OF_ONE_BLOCK else size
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

    def __init__(self, call, team, device):
        self.call, self._team, self._group, self._device = call, team, team.group, device
        self._me, self._ranks = team.members.index(dist.get_rank()), range(call.size)
        self._works, self._expected = [], []
        self._last_step = lambda: None
        with team.blamed():
            getattr(self, f"_{call.kind}")(call)

    def drop(self):
        """Lets go of the Works, so that `finish` checks the tensors without waiting."""
        self._works.clear()
        return self

    def finish(self):
        with self._team.blamed():
            self._last_step()
            for work in self._works:
                work.wait()
            for memory, wanted in self._expected:
                got = memory.cpu()
                # As bytes, since noise holds NaNs.
                if not torch.equal(got.view(torch.uint8), wanted.view(torch.uint8)):
                    self._report(got.clone(), wanted)

    def _report(self, got, wanted):
        if self._device.type != "cpu":
            # On a device a failed call has already returned, and it is the next that raises.
            self._group.communicator.health.check()
        differs = (got.view(torch.uint8) != wanted.view(torch.uint8)).nonzero()
        if not len(differs):
            raise WrongResult(f"{self.call} among ranks {self._team.members}: the result came late")
        first = differs[0].item() // got.itemsize
        raise WrongResult(
            f"{self.call} among ranks {self._team.members}: {len(differs)} bytes differ; "
            f"element {first} is {got[first].item()}, not {wanted[first].item()}"
        )

    def _tensor(self, before, after=None):
        """A tensor that holds `before`, and must end as `after`. An input has no `after`."""
        call, layout = self.call, layouts.Spaced()
        if call.strided:
            # Each rank and each tensor has a layout of its own.
            number = hash((call.salt, self._me, len(self._expected)))
            layout = layouts.choose(number, len(before), call.kind in _OF_ONE_BLOCK)
        stored = layout.store(before)
        memory = stored.to(self._device, copy=True)
        self._expected.append((memory, stored if after is None else layout.store(after)))
        return layout.view(memory)

    def _output(self, wanted):
        return self._tensor(self.call.data(self.call.size, count=len(wanted)), wanted)

    def _blocks(self, make, blocks):
        return [make(block) for block in blocks] if self.call.listed else make(torch.cat(blocks))

    def _run(self, function, *arguments, **named):
        op = [getattr(dist.ReduceOp, self.call.op)] if self.call.op else []
        # With `group=`, torch turns any error into a ValueError if the group is not its own.
        work = function(*arguments, *op, self._group, async_op=self.call.async_op, **named)
        if self.call.async_op:
            self._works.append(work)

    def _naming(self, rank, keyword):
        """Names a rank of the group to torch: by its world rank, or else by a keyword."""
        return (None, {keyword: rank}) if self._team.is_separate else (self._team.members[rank], {})

    def _rooted(self, function, keyword, *arguments):
        root, named = self._naming(self.call.root, keyword)
        self._run(function, *arguments, root, **named)

    def _post(self, function, tensor, peer):
        keyword = "group_dst" if function in (dist.send, dist.isend) else "group_src"
        peer, named = (None, {}) if peer is None else self._naming(peer, keyword)
        return function(tensor, peer, self._group, self.call.tag, **named)

    def _all_reduce(self, call):
        self._run(dist.all_reduce, self._tensor(call.data(self._me), call.reduced()))

    def _reduce(self, call):
        after = call.reduced() if self._me == call.root else None
        self._rooted(dist.reduce, "group_dst", self._tensor(call.data(self._me), after))

    def _reduce_scatter(self, call):
        inputs = self._blocks(self._tensor, [call.data(self._me, to) for to in self._ranks])
        function = dist.reduce_scatter if call.listed else dist.reduce_scatter_tensor
        self._run(function, self._output(call.reduced(self._me)), inputs)

    def _broadcast(self, call):
        tensor = self._tensor(call.data(self._me), call.data(call.root))
        self._rooted(dist.broadcast, "group_src", tensor)

    def _all_gather(self, call):
        outputs = self._blocks(self._output, [call.data(rank) for rank in self._ranks])
        function = dist.all_gather if call.listed else dist.all_gather_into_tensor
        self._run(function, outputs, self._tensor(call.data(self._me)))

    def _gather(self, call):
        is_root = self._me == call.root
        outputs = [self._output(call.data(rank)) for rank in self._ranks] if is_root else None
        self._rooted(dist.gather, "group_dst", self._tensor(call.data(self._me)), outputs)

    def _scatter(self, call):
        is_root = self._me == call.root
        inputs = [self._tensor(call.data(rank)) for rank in self._ranks] if is_root else None
        self._rooted(dist.scatter, "group_src", self._output(call.data(self._me)), inputs)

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
        if self._me == call.root:
            function = dist.isend if call.async_op else dist.send
            work = self._post(function, self._tensor(call.data()), call.peer)
        elif self._me != call.peer:
            return
        elif call.async_op or self._team.is_separate:
            # `recv` returns its sender's world rank, which a separate group does not have.
            work = self._post(dist.irecv, self._output(call.data()), call.root)
            if not call.async_op:
                work.wait()
        else:
            work = self._post(dist.recv, self._output(call.data()), call.root)
        if call.async_op:
            self._works.append(work)

    def _ring(self, call):
        posts = self._ring_posts(call)
        if self._team.is_separate:
            # P2POp wants world ranks too.
            self._works += [self._post(*post) for post in posts]
        else:
            members = self._team.members
            ops = [dist.P2POp(*post, members[peer], self._group, call.tag) for *post, peer in posts]
            self._works += dist.batch_isend_irecv(ops)

    def _late_ring(self, call):
        """The receive is posted now, from any source if `listed`. The send waits for `finish`."""
        send, (irecv, output, source) = self._ring_posts(call)
        self._works.append(self._post(irecv, output, None if call.listed else source))
        self._last_step = lambda: self._works.append(self._post(*send))

    def _ring_posts(self, call):
        step = call.peer - call.root
        to, source = (self._me + step) % call.size, (self._me - step) % call.size
        return [
            (dist.isend, self._tensor(call.data(self._me)), to),
            (dist.irecv, self._output(call.data(source)), source),
        ]
