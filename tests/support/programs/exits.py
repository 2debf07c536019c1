"""A program whose ranks still make calls after their main function has returned.

Its first argument is a folder. There each rank leaves a file for each such call that gave the right
sum.
"""

import atexit
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing


def weights(rank):
    return torch.arange(1000.0) + 1000 * rank


def late_call(note, group=None, delay=0.0):
    time.sleep(delay)
    dist.all_reduce(total := weights(dist.get_rank()), group=group)
    if torch.equal(total, weights(0) + weights(1)):
        Path(f"{note}-{dist.get_rank()}").touch()


class Slow(dcp.DefaultSavePlanner):
    def create_local_plan(self):
        time.sleep(0.3)
        return super().create_local_plan()


def be(rank, folder):
    folder.mkdir(exist_ok=True)
    # Registered before hetccl's own, so it runs after that.
    atexit.register(late_call, folder / "atexit")
    os.environ.update(HETCCL_DEVICE="cpu", HETCCL_DOMAIN="ab"[rank], HETCCL_SOCKET_IFNAME="lo")
    dist.init_process_group("hetccl", f"file://{folder}/store", rank=rank, world_size=2)
    arguments = folder / "thread", dist.new_group(), 0.3
    threading.Thread(target=late_call, args=arguments).start()
    state = {f"rank {rank}": weights(rank)}
    dcp.async_save(state, checkpoint_id=folder / "checkpoint", planner=Slow())
    # Nobody waits for this one, but rank 1 must get it.
    if rank == 0:
        dist.isend(torch.arange(200_000.0), 1)
    else:
        threading.Thread(target=late_receive, args=(folder / "received",)).start()


def late_receive(note):
    time.sleep(1)
    dist.recv(message := torch.empty(200_000), 0)
    if torch.equal(message, torch.arange(200_000.0)):
        note.touch()


if __name__ == "__main__":
    folder, method = Path(sys.argv[1]), sys.argv[2]
    torch.multiprocessing.start_processes(be, (folder,), nprocs=2, start_method=method)
