"""A bad setting that one rank finds while a group is being made."""

import time

from support.harness import layout, on_doubles, outcomes

from hetccl.comm.job import Job


def with_a_late_second_rank(launch):
    make_group = Job.make_group
    if launch.rank:
        Job.make_group = lambda *given: (time.sleep(0.3), make_group(*given))[1]
    launch.init()


def test_a_late_rank_still_reads_the_refusal_of_the_rank_that_serves_the_store():
    ranks = on_doubles(layout("ab"), "cuda:0 cpu")
    ranks[0]["HETCCL_REQUIRE_DIRECT"] = "1"
    results, _ = outcomes(with_a_late_second_rank, ranks, init=False)
    assert [type(raised.error) for raised in results] == [ValueError] * 2
    assert all("HETCCL_REQUIRE_DIRECT=1" in str(raised.error) for raised in results)
