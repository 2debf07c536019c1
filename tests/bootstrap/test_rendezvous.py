"""Orders of events that processes reach only now and then."""

import pytest
import torch.distributed as dist

from hetccl.bootstrap.rendezvous import Rendezvous
from hetccl.errors import CallTimeoutError, HetcclError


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


@pytest.mark.parametrize(
    ("waiter", "has_given"),
    [(0, False), (0, True), (1, False), (1, True)],
    ids=["never came", "never read", "the first never came", "the first never collected"],
)
def test_a_timeout_names_the_rank_that_froze_and_its_host(waiter, has_given):
    store, frozen = dist.HashStore(), 1 - waiter
    if has_given:
        store.set(str(frozen), "{}")
    peer_infos = {0: "rank 0 on east", 1: "rank 1 on west"}
    with pytest.raises(
        CallTimeoutError, match=rf"0.05 s \({peer_infos[frozen]}\); every"
    ) as caught:
        Rendezvous(store, [0, 1], waiter, 0.05, peer_infos=peer_infos).exchange(dict)
    assert caught.value.ranks == (frozen,)
