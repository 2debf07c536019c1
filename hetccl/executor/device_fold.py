"""Folds on a device, made of DMA copies and torch's own kernels so that they work on any vendor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import gcd

import torch
from torch import Tensor

from ..device.contract import Stream
from ..device.memory import Place
from ..device.views import Views
from ..planner.steps import Fold
from .binding import Binding
from .lattices import Axis, Lattice
from .overlap import COMPUTING, RECEIVING, SENDING
from .recipe import WORKSPACE, Recipe, View, flat, rows, symbolic

_OPS: dict[str | None, Callable[..., Tensor]] = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
_CANONICAL_NANS = {
    torch.float32: (torch.int32, 0x7FC00000),
    torch.bfloat16: (torch.int16, 0x7FC0),
    torch.float16: (torch.int16, 0x7E00),
}
# What a strided copy moves at once, by its bytes. Some devices are slow with 64-bit integers.
_UNITS = {4: torch.int32, 2: torch.int16, 1: torch.uint8}
_ALIGNMENT = 16
# A sum fetches up to this many sources from the host before it needs the first. Those copies can
# then all run beside earlier work.
_MOST_FETCHED = 2
_loaded: set[tuple[object, ...]] = set()

# Where a fold's operand lies: the address and the number of elements of each stretch, in order.
# Only an operand in host memory may have more than one.
Stretches = Sequence[tuple[int, int]]


class DeviceFolder:
    """Adds a plan's folds to a recipe. All addresses here are the recipe's symbolic ones.

    The workspace holds copies of slots that are in host memory, and sums that are made in a wider
    dtype. `factors` is where a device that has only torch's operations keeps constants from call to
    call. It is None for a device with a driver's calls, whose stream differs between calls.
    """

    def __init__(
        self, recipe: Recipe, binding: Binding, factors: dict[float, Tensor] | None = None
    ) -> None:
        self._recipe, self._binding, self._factors = recipe, binding, factors
        self._on_host = recipe.is_on_host

    def copy(self, nbytes: int, source: int, targets: Sequence[int]) -> None:
        if self._on_host(source):
            # Copy from the host only once: fill one target on the device, and the rest from it.
            first = next((each for each in targets if not self._on_host(each)), source)
            self._copy(source, first, nbytes)
            source = first
        for target in targets:
            self._copy(source, target, nbytes)

    def fold(self, step: Fold, sources: Sequence[Stretches], targets: Sequence[Stretches]) -> None:
        """Adds a fold that does more than copy."""
        binding = self._binding
        is_plain = len(sources) == 2 and not (step.scaled or step.divide or binding.plan.canonical)
        if is_plain and not any(map(binding.is_halved, (*step.sources, *step.targets))):
            return self._fold_pair(step, sources, targets)
        return self._fold_in_pieces(step, sources, targets)

    def fold_lattice(self, step: Fold, lattice: Lattice, source: int, target: int) -> None:
        """Carries out all of a lattice's folds. The step and the places are those of its first."""
        binding = self._binding
        nbytes = step.length * binding.call.itemsize
        if not step.scaled:
            return copy_rows(self._recipe, COMPUTING, lattice.axes, source, target, nbytes)
        sizes, *strides = zip(*lattice.axes, strict=True)
        read = rows(source, sizes, strides[0], nbytes, binding.dtype)
        written = rows(target, sizes, strides[1], nbytes, binding.dtype)
        self._scale(read, step.weight_of(0) / binding.size, written)

    def fold_on_host(self, step: Fold, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Folds on the CPU, for a dtype that the device gets wrong or lacks.

        The thread that runs the recipe must have waited for the slots. It blocks for each source on
        the device.
        """
        nbytes = step.length * self._binding.call.itemsize
        read, written = ([flat(each, nbytes) for each in side] for side in (sources, targets))
        fold = partial(_fold_on_host, self._binding, step, list(map(self._on_host, sources)))
        self._recipe.add(SENDING, fold, read, written)

    def _fold_pair(
        self, step: Fold, sources: Sequence[Stretches], targets: Sequence[Stretches]
    ) -> None:
        """Combines two sources by one operation, which needs no wider dtype."""
        dtype, op = self._binding.dtype, _OPS[self._binding.call.fold_op]
        half = self._recipe.room // 2 // _ALIGNMENT * _ALIGNMENT
        spares = symbolic(WORKSPACE), symbolic(WORKSPACE, half)
        direct = next((each for each in targets if not self._is_slot(each)), None)
        needs_room = not direct or any(map(self._is_slot, sources))
        for piece in _pieces(step.length, half // dtype.itemsize if needs_room else step.length):
            pair = [
                self._fetch(source, piece, dtype, spare)
                for source, spare in zip(sources, spares, strict=True)
            ]
            result = _view(direct, piece, dtype, spares[0])
            self._compute(op, pair, result)
            for target in targets:
                self._store(result, target, piece)

    def _fold_in_pieces(
        self, step: Fold, sources: Sequence[Stretches], targets: Sequence[Stretches]
    ) -> None:
        """Any fold, in pieces that fit the workspace.

        It rounds as the host does: 16-bit floats are combined as float32.
        """
        binding, recipe = self._binding, self._recipe
        dtype, itemsize, op = binding.dtype, binding.call.itemsize, _OPS[binding.call.fold_op]
        wide = torch.float32 if binding.call.floating and itemsize < 4 else dtype
        spares = min(sum(map(self._is_slot, sources)), _MOST_FETCHED)
        most = recipe.room // (2 * wide.itemsize + (1 + spares) * itemsize)
        most -= most % _ALIGNMENT
        total_at = symbolic(WORKSPACE)
        term_at = total_at + most * wide.itemsize
        narrow_at = term_at + most * wide.itemsize
        spares_at = [narrow_at + (1 + each) * most * itemsize for each in range(spares)]
        operands = *step.sources, *step.targets
        kinds = [torch.bfloat16 if binding.is_halved(each) else dtype for each in operands]
        written = kinds[len(sources) :]
        final = next((kind for kind in written if kind != wide), wide)
        last = -1 if step.divide else len(sources) - 1
        # The last operation rounds the result and writes it, straight to a target if it can.
        ends = list(zip(targets, written, strict=True))
        direct = next((end for end, kind in ends if not self._is_slot(end) and kind == final), None)
        for piece in _pieces(step.length, most):
            result = _view(direct, piece, final, total_at if final == wide else narrow_at)
            total, term = (_view(None, piece, wide, at) for at in (total_at, term_at))
            for index, values in enumerate(self._terms(sources, piece, kinds, spares_at)):
                out = result if index == last else total
                is_scaled = index in step.scaled
                if is_scaled:
                    factor = step.weight_of(index) / binding.size
                    self._scale(values, factor, term if index else out)
                elif not index:
                    recipe.copy(COMPUTING, out, values)
                if index:
                    self._compute(op, [total, term if is_scaled else values], out)
            if step.divide:
                divide = partial(torch.div, other=binding.size, rounding_mode="trunc")
                self._compute(divide, [total], result)
            if final != wide and wide in written:
                recipe.copy(COMPUTING, total, result)
            if binding.plan.canonical:
                mask = _view(None, piece, torch.bool, term_at)
                recipe.add(COMPUTING, _make_canonical, [], [result, mask])
            for target, kind in ends:
                self._store(result if kind == final else total, target, piece)

    def _terms(
        self,
        sources: Sequence[Stretches],
        piece: range,
        kinds: Sequence[torch.dtype],
        spares: Sequence[int],
    ) -> Iterator[View]:
        """Each source's piece on the device, in turn. Each fetch fills all the `spares`."""
        unfetched = [index for index, source in enumerate(sources) if self._is_slot(source)]
        fetched: dict[int, View] = {}
        for index, source in enumerate(sources):
            if index in unfetched[:1]:
                for spare in spares[: len(unfetched)]:
                    ahead = unfetched.pop(0)
                    fetched[ahead] = self._fetch(sources[ahead], piece, kinds[ahead], spare)
            yield fetched.get(index) or _view(source, piece, kinds[index], 0)

    def _compute(self, op: Callable[..., Tensor], terms: Sequence[View], result: View) -> None:
        self._recipe.add(COMPUTING, lambda out, *given: op(*given, out=out), terms, [result])

    def _scale(self, values: View, factor: float, out: View) -> None:
        """Multiplies as the host does: in float32 or wider, and with one rounding at the end."""
        if values.dtype.itemsize >= 4:
            return self._compute(partial(torch.mul, other=factor), [values], out)
        if self._factors is not None:
            scale = partial(_scale_by_tensor, self._factors, factor)
            return self._recipe.add(COMPUTING, scale, [values], [out])
        is_wide = out.dtype.itemsize >= 4
        wide = out if is_wide else flat(symbolic(WORKSPACE), 2 * out.nbytes, torch.float32)
        self._recipe.copy(COMPUTING, wide, values)
        self._scale(wide, factor, wide)
        if not is_wide:
            self._recipe.copy(COMPUTING, out, wide)

    def _is_slot(self, operand: Stretches) -> bool:
        return self._on_host(operand[0][0])

    def _fetch(self, source: Stretches, piece: range, dtype: torch.dtype, spare: int) -> View:
        """A piece of the source, on the device. One in host memory is first copied to `spare`."""
        if not self._is_slot(source):
            return _view(source, piece, dtype, spare)
        for address, offset, nbytes in _within(source, piece, dtype.itemsize):
            self._copy(address, spare + offset, nbytes, dtype)
        return _view(None, piece, dtype, spare)

    def _store(self, result: View, target: Stretches, piece: range) -> None:
        for address, offset, nbytes in _within(target, piece, result.dtype.itemsize):
            self._copy(result.address + offset, address, nbytes)

    def _copy(
        self, source: int, target: int, nbytes: int, dtype: torch.dtype = torch.uint8
    ) -> None:
        if target == source:
            return
        on_host, recipe = self._on_host, self._recipe
        role = SENDING if on_host(target) else RECEIVING if on_host(source) else COMPUTING
        if self._factors is None:
            ends = [View(source, nbytes)], [View(target, nbytes)]
            recipe.add(role, partial(_copy_by_driver, nbytes), *ends, with_stream=True)
        else:
            recipe.copy(role, flat(target, nbytes, dtype), flat(source, nbytes, dtype))


def _pieces(length: int, most: int) -> Iterator[range]:
    return (range(first, min(first + most, length)) for first in range(0, length, most))


def _view(operand: Stretches | None, piece: range, dtype: torch.dtype, otherwise: int) -> View:
    """A piece of an operand on the device or, if there is none, as many elements at `otherwise`."""
    address = operand[0][0] + piece.start * dtype.itemsize if operand else otherwise
    return flat(address, len(piece) * dtype.itemsize, dtype)


def _within(operand: Stretches, piece: range, itemsize: int) -> Iterator[tuple[int, int, int]]:
    """For each stretch's part of a piece: its address, its byte offset in the piece, its bytes."""
    first = 0
    for address, length in operand:
        start, stop = max(first, piece.start), min(first + length, piece.stop)
        if start < stop:
            offset, nbytes = (start - piece.start) * itemsize, (stop - start) * itemsize
            yield address + (start - first) * itemsize, offset, nbytes
        first += length


def copy_rows(
    recipe: Recipe, role: int, axes: Sequence[Axis], source: int, target: int, nbytes: int
) -> None:
    """Copies rows of `nbytes` on the device, by one operation. The places are the first row's."""
    sizes, reads, writes = zip(*axes, strict=True)
    dtype = _UNITS[gcd(max(_UNITS), nbytes, source, target, *reads, *writes)]
    read = rows(source, sizes, reads, nbytes, dtype)
    recipe.copy(role, rows(target, sizes, writes, nbytes, dtype), read)


def _copy_by_driver(nbytes: int, target: Place, source: Place, stream: Stream) -> None:
    stream.copy(target, source, nbytes)


def _scale_by_tensor(
    factors: dict[float, Tensor], factor: float, out: Tensor, values: Tensor
) -> None:
    # A device might round a number to the values' dtype. A tensor widens the values instead.
    if factor not in factors:
        factors[factor] = values.new_full((1,), factor, dtype=torch.float32)
    torch.mul(values, factors[factor], out=out)


def _fold_on_host(binding: Binding, step: Fold, on_host: Sequence[bool], *operands: Tensor) -> None:
    """`operands` are the bytes of the step's targets, and then of its sources."""
    dtype, targets = binding.dtype, len(step.targets)
    wide = torch.float32 if binding.call.floating and dtype.itemsize < 4 else dtype
    terms = []
    for index, data in enumerate(operands[targets:]):
        if not on_host[index]:
            data = torch.empty(data.shape, dtype=torch.uint8, device="cpu").copy_(data)
        term = data.view(dtype).to(wide, copy=True)
        if index in step.scaled:
            term.mul_(step.weight_of(index) / binding.size)
        terms.append(term)
    total = terms[0]
    for term in terms[1:]:
        _OPS[binding.call.fold_op](total, term, out=total)
    if step.divide:
        total.div_(binding.size, rounding_mode="trunc")
    total = total.to(dtype)
    if binding.plan.canonical:
        _make_canonical(total, torch.empty_like(total, dtype=torch.bool))
    for target in operands[:targets]:
        # torch is given the tensor and not its address, so it makes the data last long enough.
        target.copy_(total.view(torch.uint8), non_blocking=True)


def _make_canonical(values: Tensor, mask: Tensor) -> None:
    """Gives every NaN in `values` the bits that `Plan.canonical` names. Overwrites `mask`."""
    integer, bits = _CANONICAL_NANS[values.dtype]
    values.view(integer).masked_fill_(torch.ne(values, values, out=mask), bits)


def load_kernels(
    stream: Stream,
    device: torch.device,
    binding: Binding,
    steps: Sequence[Fold],
    factors: dict[float, Tensor] | None,
) -> None:
    """Runs each kernel that the steps need once, on dummy data, so that the driver loads it.

    Loading a kernel waits for all streams. Later, that could block the host behind a counter wait.
    """
    for step in steps:
        halved = tuple(map(binding.is_halved, (*step.sources, *step.targets)))
        arithmetic = binding.call.op, len(step.sources), step.scaled, step.divide
        kind = device, binding.dtype, arithmetic, any(halved) and halved, binding.plan.canonical
        if kind not in _loaded and (any(halved) or not step.copies):
            _loaded.add(kind)
            block = torch.empty(2048, dtype=torch.uint8, device=device)
            recipe, memory = Recipe([False], 1024), Place(block.data_ptr(), block)
            # torch has a kernel for each alignment.
            for elements in (0, 1, 2, 4):
                place = symbolic(WORKSPACE, recipe.room + elements * binding.call.itemsize)
                ends = [[(place, 8)]] * len(step.sources), [[(place + 512, 8)]] * len(step.targets)
                DeviceFolder(recipe, binding, factors).fold(step._replace(length=8), *ends)
            recipe.run([memory.address], [memory.base], Views(), stream)
