"""Scenarios for hetccl.balance, which the tests of the CPU and of the GPU share."""


def in_turn(rank, scenarios):
    for scenario in scenarios:
        scenario(rank)
