"""A rank is killed during training, and the other ranks go on without it, in the same processes.

    python examples/survive.py

The example does not use torchrun, which ends all workers when one fails. elastic_llama.py also
replaces the rank.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys

import torch
import torch.distributed as dist

from hetccl import elastic
from hetccl.errors import PeerError

WORKERS, STEPS, VICTIM, FATAL_STEP = 4, 10, 0, 4


def work(port: int, me: int) -> None:
    """Trains as worker `me`, and forms a smaller world whenever a peer dies."""
    os.environ.update(HETCCL_DOMAIN="ab"[me % 2], HETCCL_DEVICE="cpu")
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("hetccl", store=store, rank=me, world_size=WORKERS)
    # The state is the step and one weight. Each worker pulls the weight towards its own number.
    state = torch.zeros(2)
    while state[0] < STEPS:
        if (me, int(state[0])) == (VICTIM, FATAL_STEP):
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            gradient = state[1] - me
            dist.all_reduce(gradient, dist.ReduceOp.AVG)
            state += torch.stack([torch.tensor(1.0), -gradient])
        except PeerError as error:
            print(f"worker {me} caught: {error}", flush=True)
            elastic.shrink()
            # Some workers may have finished the step in which others failed, so agree on the state.
            dist.broadcast(state, 0)
    workers = elastic.members()
    print(f"worker {me} ended step {state[0]:.0f} among {workers}, at {state[1]:.1f}", flush=True)
    dist.destroy_process_group()


def main() -> int:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    workers = [context.Process(target=work, args=(store.port, me)) for me in range(WORKERS)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return int(any(worker.exitcode for me, worker in enumerate(workers) if me != VICTIM))


if __name__ == "__main__":
    sys.exit(main())
