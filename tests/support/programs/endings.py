"""A program that ends a job of two ranks in several ways, through the interpreter's own exit.

For each way it prints the ranks' exit codes, the seconds that rank 0 took, and rank 1's errors.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import hetccl.c10d.creation  # noqa: F401  (once, and not in every fork)
from support.scenarios.faults import signal_later


def sleeps_and_calls():
    time.sleep(0.1)
    dist.all_reduce(torch.ones(1))


def raises():
    dist.all_reduce(torch.ones(1), async_op=True)
    raise KeyError("a bug")


def interrupted():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal_later(0.1, signal.SIGINT)
    dist.all_reduce(torch.ones(1))


def aborts():
    dist.all_reduce(torch.ones(1), async_op=True)
    dist.distributed_c10d._abort_process_group()
    sys.exit(5)


def destroys():
    dist.destroy_process_group()
    sys.exit(6)


WAYS = {
    "returns": (lambda: None, lambda: None),
    "exits": (lambda: sys.exit(7), sleeps_and_calls),
    "destroys": (destroys, sleeps_and_calls),
    "raises": (raises, sleeps_and_calls),
    "interrupted": (interrupted, sleeps_and_calls),
    "aborts": (aborts, sleeps_and_calls),
}


def be(rank, way, folder, go):
    signal.alarm(60)
    os.dup2(os.open(f"{folder}/{way}-{rank}", os.O_WRONLY | os.O_CREAT), 2)
    os.environ.update(HETCCL_DEVICE="cpu", HETCCL_DOMAIN="ab"[rank], HETCCL_SOCKET_IFNAME="lo")
    dist.init_process_group("hetccl", f"file://{folder}/{way}", rank=rank, world_size=2)
    dist.barrier()
    if rank == 1:
        # Rank 0 must not need it in order to end.
        os.kill(os.getpid(), signal.SIGSTOP)
    else:
        # A failure would also end the barrier of a rank 1 that is still in it.
        os.read(go, 1)
    WAYS[way][rank]()
    sys.exit()


def main(folder):
    go, release = os.pipe()
    for way in WAYS:
        pids = [os.fork() or be(rank, way, folder, go) for rank in range(2)]
        errors = Path(folder, f"{way}-1")
        assert os.WIFSTOPPED(os.waitpid(pids[1], os.WUNTRACED)[1]), errors.read_text()
        start = time.monotonic()
        os.write(release, b"!")
        first = os.waitpid(pids[0], 0)[1]
        seconds = time.monotonic() - start
        os.kill(pids[1], signal.SIGCONT)
        codes = list(map(os.waitstatus_to_exitcode, (first, os.waitpid(pids[1], 0)[1])))
        print(json.dumps([way, codes, seconds, errors.read_text()]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
