"""Orders of events that processes reach only now and then."""

import pytest
import torch.distributed as dist

from hetccl.control.rendezvous import Rendezvous
from hetccl.errors import HetcclError


def refuse():
    raise ValueError("no room")


@pytest.mark.parametrize("waiter", [0, 2], ids=["the first rank", "another"])
def test_a_refusal_outranks_the_failure_that_it_causes(waiter):
    store = dist.HashStore()

    def hears_of_the_failure():
        with pytest.raises(ValueError, match="no room"):
            Rendezvous(store, [0, 1, 2], 1, 5).exchange(refuse)
        raise HetcclError("a rank stopped while making the group")

    with pytest.raises(ValueError, match="rank 1: no room"):
        Rendezvous(store, [0, 1, 2], waiter, 5, hears_of_the_failure).exchange(dict)


def test_a_failure_with_no_refusal_ends_the_wait():
    def failed():
        raise HetcclError("rank 1 died")

    with pytest.raises(HetcclError, match="rank 1 died"):
        Rendezvous(dist.HashStore(), [0, 1], 0, 5, failed).exchange(dict)
