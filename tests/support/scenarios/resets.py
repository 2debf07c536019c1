"""Scenarios in which a rank resets its own TCP connections, which needs no privilege."""

import ctypes
import os
import random
import socket
import threading
import time
from contextlib import contextmanager, suppress

import torch.distributed as dist

import hetccl
from support.scenarios import Suite, synchronize

_libc = ctypes.CDLL(None)


def own_lines():
    return list(dist.group.WORLD.job._services.listener.mender._lines.values())


def reset(sock):
    """Tells the peer of a reset, and drops all that the socket holds in both directions."""
    # Connecting to the address family AF_UNSPEC does that, but Python cannot write the address.
    _libc.connect(sock.fileno(), bytes(16), 16)


def hang_up(sock):
    """Ends a connection as a proxy in the network might, which looks like the peer's exit."""
    sock.shutdown(socket.SHUT_RDWR)


def break_connections(lines, how=reset):
    """Breaks the lines' sockets, and returns how many there were."""
    sockets = []
    for line in lines:
        with line.lock, suppress(AttributeError):
            sockets.append(line._socket.dup())
    for sock in sockets:
        with sock, suppress(OSError):
            how(sock)
    return len(sockets)


@contextmanager
def breaking_connections(seed, every=0.1, lines=own_lines):
    """Meanwhile breaks all of the rank's connections, or a few, about `every` so many seconds."""
    chance, done, broken = random.Random(seed), threading.Event(), []

    def work():
        while not done.wait(chance.expovariate(1 / every)):
            share = chance.choice([1, 1, 0.3])
            some = [line for line in lines() if chance.random() < share]
            broken.append(break_connections(some, chance.choice([reset, reset, hang_up])))
            # Some faults come in mid-repair. If all did, a busy machine would never catch up.
            while chance.random() < 0.98 and any(line.wants_dial for line in lines()):
                time.sleep(0.01)

    breaker = threading.Thread(target=work)
    breaker.start()
    try:
        yield broken
    finally:
        done.set()
        breaker.join()


def calls_among_resets(rank, faults, counts=(3, 20_003, 300_001), every=0.1):
    """Every kind of call, from a link's first use on, until each rank has caused `faults`."""
    seed = int(os.environ.get("RESETS_SEED", "0"))
    suites = [Suite(), Suite(dist.new_group(), async_op=True)]
    with breaking_connections(100 * seed + rank, every) as broken:
        least = 0
        while least < faults:
            for suite, count in zip(suites * len(counts), sorted(counts * 2), strict=True):
                suite.everything(count)
            done = [None] * dist.get_world_size()
            dist.all_gather_object(done, sum(map(bool, broken)))
            least = min(done)
    synchronize()
    dist.barrier()
    links = dist.group.WORLD.communicator.links.existing().values()
    assert sum(link.repairs.counts["reconnects"] for link in links)
    return [suite.digest.hexdigest() for suite in suites], hetccl.stats()
