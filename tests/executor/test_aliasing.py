"""An input is copied aside exactly when the call would write over it."""

from itertools import product

import pytest
import torch

from hetccl.executor.aliasing import overwrites_inputs
from hetccl.planner.call import Call

SIZE, COUNT, OUTPUT_AT = 3, 2, 10
EVEN = (COUNT,) * SIZE


@pytest.mark.parametrize(
    ("call", "read", "written", "own_block_ahead"),
    [
        (Call("all_gather", COUNT, "int32", 4), COUNT, SIZE * COUNT, COUNT),
        (Call("reduce_scatter", COUNT, "int32", 4, "sum"), SIZE * COUNT, COUNT, -COUNT),
        (Call("all_to_all", 0, "int32", 4, sends=EVEN, receives=EVEN), *[SIZE * COUNT] * 2, None),
    ],
    ids=["all_gather", "reduce_scatter", "all_to_all"],
)
def test_an_input_at_every_distance_from_the_output(call, read, written, own_block_ahead):
    memory = torch.empty(3 * OUTPUT_AT, dtype=torch.int32)
    output = memory[OUTPUT_AT : OUTPUT_AT + written]
    for rank, start in product(range(SIZE), range(2 * OUTPUT_AT)):
        shared = set(range(start, start + read)) & set(range(OUTPUT_AT, OUTPUT_AT + written))
        in_place = own_block_ahead is not None and start == OUTPUT_AT + rank * own_block_ahead
        found = overwrites_inputs(call, [memory[start : start + read]], [output], rank, SIZE)
        assert found == (bool(shared) and not in_place), (rank, start)
