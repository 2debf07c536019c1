"""Bulk links: their marks, and how they yield. bench/classes.py times them."""

import fcntl
import os
import socket
import struct
import termios
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from hetccl.transports.rdma.proxy.precedence import Precedence
from network import address
from support.doubles.nics import with_nics
from support.harness import layout, run
from support.namespaces import two_hosts
from support.scenarios import Suite
from support.scenarios.caches import BulkTraffic


def marked_sockets():
    """The DSCP of each of this process's that has one, and the bytes that it holds."""
    found = []
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{fd}").startswith("socket"):
                with socket.socket(fileno=os.dup(int(fd))) as own:
                    if mark := own.getsockopt(socket.IPPROTO_IP, socket.IP_TOS) >> 2:
                        held = fcntl.ioctl(own, termios.TIOCOUTQ, bytes(4))
                        found.append((mark, *struct.unpack("i", held)))
    return found


def marks(rank):
    Suite().all_reduce(1000)
    assert not marked_sockets()
    BulkTraffic().start(800).result()
    found = {mark for mark, _ in marked_sockets()}
    dist.barrier()
    return found


def test_only_bulk_sockets_have_the_dscp():
    ranks = layout("ab", transport="tcp")
    ranks[1]["HETCCL_BULK_DSCP"] = "0x0a"
    assert run(marks, ranks) == [{8}, {10}]
    assert run(marks, layout("ab", transport="tcp", traffic_classes="0")) == [set(), set()]


def queued_beside_collectives(launch, hosts):
    hosts.init(launch, address(0))
    Suite().all_reduce(10)
    transfer, queued = BulkTraffic().start(16 << 10), []
    ended = torch.tensor([False])
    while not ended:
        queued.append(sum(held for _, held in marked_sockets()))
        dist.all_reduce(ended := torch.tensor([transfer.done()]), dist.ReduceOp.MIN)
        time.sleep(0.005)
    transfer.result()
    return sorted(queued)[len(queued) * 3 // 4]


def test_bulk_keeps_little_in_its_sockets_while_collectives_run():
    with two_hosts() as hosts:
        hosts.network.mesh({(0, 1): 400e6}, burst="32kb")
        most, _ = run(queued_beside_collectives, layout("ab"), hosts, init=False)
    # A millisecond's is 50 KB. Left alone, a socket would hold megabytes.
    assert 0 < most < 150_000


def while_the_peer_waits_in_a_collective(rank):
    transfer = BulkTraffic().start(32 << 10)
    if rank:
        transfer.result()
    Suite().all_reduce(8 << 20)
    transfer.result()


@pytest.mark.slow
def test_a_collective_that_waits_for_bulk_does_not_starve_it():
    run(while_the_peer_waits_in_a_collective, layout("ab", transport="tcp"))


def over_rdma(rank):
    transfer = BulkTraffic().start(8 << 10)
    for _ in range(20):
        Suite().all_reduce(50_000)
    transfer.result()
    dist.barrier()


def test_bulk_has_its_own_queue_pairs_service_level_and_traffic_class(tmp_path):
    levels = {"ib_sl": "1", "ib_tc": "106", "ib_bulk_sl": "2", "ib_bulk_tc": "32"}
    run(over_rdma, with_nics(layout("ab", transport="rdma", **levels), tmp_path))
    assert set((tmp_path / "classes").read_text().splitlines()) == {"1 106", "2 32"}


def flow(is_bulk, **state):
    return SimpleNamespace(
        **{"is_bulk": is_bulk, "has_chunk": True, "in_flight": 0, "sent": 0, **state}
    )


@pytest.mark.parametrize(("others_sent", "gets_a_turn"), [(98, False), (99, True)])
def test_the_proxy_holds_bulk_back_but_never_starves_it(others_sent, gets_a_turn):
    other, bulk = flow(False, in_flight=1), flow(True)
    precedence = Precedence([other, bulk])
    other.sent = others_sent
    assert (precedence.next_to_send() is bulk) == gets_a_turn
    assert precedence.next_to_send() is None


def test_bulk_links_take_turns_within_one_window():
    flows = [flow(True, name=name) for name in "abc"]
    precedence, order = Precedence([flow(False), *flows]), ""
    while chosen := precedence.next_to_send():
        chosen.in_flight += 1
        order += chosen.name
    assert order == "abca"
