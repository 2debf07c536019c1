"""Compares hetccl.moe's fused kernels with torch's operations, bit for bit, on a rank's device."""

import torch
import torch.distributed as dist

from hetccl import moe
from hetccl.moe import fp8
from hetccl.moe.delivery import row_format_for
from hetccl.moe.kernels import rows_for
from hetccl.moe.rows import FORMATS, Holes, Rows, Terms
from support.scenarios import experts

# A row of this length has whole runs of a warp's and then a part of one, in every dtype.
HIDDEN, ROWS, PICKED = 4096 + 128, 40, 60


def same_bits(found, wanted):
    """Any NaN equals any other, but zeros differ by their sign."""
    found, wanted = found.cpu().float(), wanted.float()
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
    assert (found.signbit() == wanted.signbit())[~wanted.isnan()].all()


class Comparison:
    """Runs an operation with torch on the host, and then fused on this rank's device."""

    def __init__(self, backend, rank):
        fused = rows_for(backend)
        assert all(fused.module("rows", dtype) for dtype in FORMATS)
        # Each warp then takes several runs.
        fused.multiprocessors = 2
        self.own, self.seeded = fused.fp8_dtype, torch.Generator().manual_seed(rank)
        self._ways = (Rows(self.own), torch.device("cpu")), (fused, backend.device)

    def check(self, operation, *given):
        """`operation(rows, *given)` returns tensors. Each way gets its own copies of `given`."""
        wanted, found = (
            operation(rows, *(each.to(device, copy=True) for each in given))
            for rows, device in self._ways
        )
        for pair in zip(found, wanted, strict=True):
            same_bits(*pair)

    def tokens(self, dtype):
        """Numbers of every size, with rows of the values that are hard to round."""
        shape, seeded = (ROWS, HIDDEN), self.seeded
        tokens = torch.randn(shape, generator=seeded) * torch.rand(shape, generator=seeded) ** 8
        # Beside the largest value the scale is 1, so these are all ties or exact in FP8.
        every = torch.arange(127, dtype=torch.uint8).view(self.own).float()
        ties = (every[1:] + every[:-1]) / 2
        for block, values in enumerate((every, -every, ties, -ties)):
            tokens[0, 128 * block :][: len(values)] = values
        tokens[0, 127::128] = torch.finfo(self.own).max
        tokens[1] = 0
        tokens[2] *= torch.finfo(dtype).tiny
        tokens[3] = tokens[3].clamp(-1, 1) * torch.finfo(dtype).max
        tokens[4, 5], tokens[4, 300], tokens[4, 600] = torch.nan, torch.inf, -torch.inf
        return tokens.to(dtype)

    def picks(self, *shape):
        picks = torch.randint(-ROWS // 4, ROWS, shape, generator=self.seeded).clamp(min=-1)
        picks.view(-1)[:ROWS] = torch.randperm(ROWS, generator=self.seeded)
        return picks


def rows_both_ways(rank):
    """Returns the device's FP8 format."""
    backend = dist.group.WORLD.communicator.backend
    both = Comparison(backend, rank)
    with backend.active():
        for dtype in FORMATS:
            for compare in (_moved, _quantised, _restored, _summed):
                compare(both, dtype)
    return both.own


def _moved(both, dtype):
    def move(rows, tokens, index):
        # The output is wider than the rows, whose neighbours must stay as they are.
        out = tokens.new_ones(3, PICKED, HIDDEN + 8)
        copied, zeroed, skipped = out[..., :HIDDEN]
        rows.copy(tokens, copied[:ROWS])
        rows.gather(tokens, index, gathered := zeroed.contiguous(), Holes.ZERO)
        rows.gather(tokens, index, skipped, Holes.SKIP)
        return out, gathered

    both.check(move, both.tokens(dtype), both.picks(PICKED))


def _quantised(both, dtype):
    wire = row_format_for(HIDDEN, dtype, True, 0)

    def quantise(rows, tokens):
        for round_up in (False, True):
            out = wire.empty(ROWS, tokens.device).zero_()
            rows.quantise(tokens, wire.values_of(out), wire.scales_of(out), round_up)
            yield from (wire.values_of(out).cpu().view(both.own), wire.scales_of(out))

    both.check(quantise, both.tokens(dtype))


def _restored(both, dtype):
    """The rows have every byte, and come in both formats."""
    wire = row_format_for(HIDDEN, dtype, True, 0)
    arrived = wire.empty(ROWS, "cpu").random_(256, generator=both.seeded)
    wire.scales_of(arrived).normal_(generator=both.seeded).pow_(6)
    wire.formats_of(arrived).random_(len(fp8.FORMATS), generator=both.seeded)

    def restore(rows, arrived, index):
        source = moe.Fp8(wire.values_of(arrived), wire.scales_of(arrived))
        numbers = arrived.new_ones(PICKED, HIDDEN, dtype=dtype)
        codes = moe.Fp8(
            arrived.new_ones(PICKED, HIDDEN), source.scales.new_ones(PICKED, wire.scales)
        )
        for out in (numbers, codes):
            rows.restore(source, wire.formats_of(arrived), index, out, Holes.ZERO)
        return numbers, codes.values.cpu().view(both.own), codes.scales

    both.check(restore, arrived, both.picks(PICKED))


def _summed(both, dtype):
    def add(rows, one, picks, weights, other, more):
        for terms in ([Terms(one, picks, weights), Terms(other, more)], [Terms(one, picks)]):
            out = one.new_ones(PICKED, HIDDEN + 8)
            rows.sum(terms, out[:, :HIDDEN])
            yield out

    weights = torch.rand(PICKED, 3, generator=both.seeded)
    one, other = both.tokens(dtype), both.tokens(dtype)
    both.check(add, one, both.picks(PICKED, 3), weights, other, both.picks(PICKED, 2))


def placed_both_ways(rank):
    """For three ranks. Long enough for several turns of each kernel's loops."""
    seeded, device = torch.Generator().manual_seed(rank), dist.group.WORLD.communicator.device
    chosen = torch.rand(1500 + rank, 200, generator=seeded).topk(6)
    weights, ids = (each.to(device) for each in chosen)
    tokens = torch.randn(len(ids), 64, generator=seeded).to(device)
    shape = {"hidden": 64, "topk": 6, "max_tokens": 1600, "dtype": torch.float32, "alignment": 8}
    for mode in experts.MODES:
        results = []
        for is_fused in (True, False):
            with moe.Group([130, 1, 69], mode=mode, multiprocessors=1, **shape) as group:
                assert group._peers.fused
                if not is_fused:
                    group._peers.fused, group._peers.rows = None, Rows(group._peers.rows.fp8_dtype)
                rows, counts, handle = group.dispatch(tokens, ids.int(), weights)
                results.append([rows, counts, handle.offsets, handle.ids, handle.weights])
                out = group.combine(rows, handle)
                torch.testing.assert_close(out, tokens * weights.sum(1, keepdim=True))
        torch.testing.assert_close(*results, rtol=0, atol=0)
