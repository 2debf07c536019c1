"""Ways to place a call's values in memory, most of which give a tensor that is not contiguous."""

from dataclasses import dataclass

import torch

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Spaced:
    """Values are `step` elements apart. The gaps hold ones, which a call must leave alone."""

    step: int = 1

    def store(self, values):
        if self.step == 1:
            return values
        memory = torch.ones(len(values) * self.step, dtype=INTEGERS[values.itemsize])
        # As integers, since a copy of floats need not keep the bits of a NaN.
        self.view(memory).copy_(values.view(memory.dtype))
        return memory.view(values.dtype)

    def view(self, memory):
        return memory[self.step - 1 :: self.step]


@dataclass(frozen=True)
class Transposed:
    """The tensor is a matrix whose columns are contiguous."""

    rows: int

    def store(self, values):
        matrix = values.view(INTEGERS[values.itemsize]).view(self.rows, -1)
        return matrix.t().contiguous().view(-1).view(values.dtype)

    def view(self, memory):
        return memory.view(-1, self.rows).t()


def choose(number, count, may_be_matrix):
    """The layout that a random `number` gives to `count` values."""
    if not count:
        return Spaced()
    rows = [rows for rows in (2, 3, 5) if may_be_matrix and count % rows == 0]
    layouts = [Spaced(1), Spaced(2), Spaced(3), *map(Transposed, rows)]
    return layouts[number % len(layouts)]
