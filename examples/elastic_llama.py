"""Trains a Llama under DDP while a rank is killed and replaced, and checks the final weights.

    python examples/elastic_llama.py
    python examples/elastic_llama.py --devices cuda,cpu,cpu,cuda    # the last is the replacement's

Rank 0, which also hosts torch's store, is killed in the middle of a backward pass. The others go on
without it, and admit a replacement when that has started. Each step's batch is the same whoever
shares it, so the weights must end as those of one process that trains alone.
"""

from __future__ import annotations

import argparse
import gc
import inspect
import io
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import train_llama
from torch.nn.parallel import DistributedDataParallel

import hetccl
from hetccl import elastic
from hetccl.errors import PeerError

STEPS, FATAL_STEP, SEQUENCES, TOLERANCE = 10, 3, 7, 1e-4
# DDP's options that make it broadcast weights or buffers. Newer versions of torch rename the last.
_OPTIONS = inspect.signature(DistributedDataParallel).parameters
SYNCS = (
    "init_sync",
    "forward_sync_buffers" if "forward_sync_buffers" in _OPTIONS else "broadcast_buffers",
)


class Trainer:
    """A model, its optimizer, and the number of steps that they have made."""

    def __init__(self, device: torch.device) -> None:
        options = train_llama.parse([f"--steps={STEPS}", f"--batch={SEQUENCES}", "--length=32"])
        tokens = train_llama.load_tokens(options)
        self.batches = [each.to(device) for each in train_llama.global_batches(tokens, options, 1)]
        # One seed gives the same weights everywhere only if they are drawn on the CPU.
        self.model = train_llama.load_model(options, torch.device("cpu")).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9)
        self.step = 0

    def backward(self, module: Any, rank: int = 0, ranks: int = 1) -> None:
        """Works out the gradient of this rank's share of the step's batch."""
        self.optimizer.zero_grad()
        share = self.batches[self.step].tensor_split(ranks)[rank]
        # DDP averages over the ranks, whose shares may differ in size.
        weight = len(share) * ranks / SEQUENCES
        (module(input_ids=share, labels=share).loss * weight).backward()

    def update(self) -> None:
        self.optimizer.step()
        self.step += 1

    def catch_up(self) -> None:
        """Gives every rank the state of the rank that has made the most steps.

        That is needed by a newcomer, and by a survivor that failed in a step which others finished.
        """
        steps = [0] * dist.get_world_size()
        dist.all_gather_object(steps, self.step)
        if min(steps) == max(steps):
            return
        source, file = steps.index(max(steps)), io.BytesIO()
        if dist.get_rank() == source:
            torch.save([self.model.state_dict(), self.optimizer.state_dict()], file)
        # The state is loaded only once all of it has come, so a death now spoils nothing.
        received = [file.getvalue()]
        dist.broadcast_object_list(received, source)
        weights, momenta = torch.load(io.BytesIO(received[0]), "cpu", weights_only=True)
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(momenta)
        self.step = max(steps)


def train_in_this_world(trainer: Trainer, meeting_place: Path, size: int) -> bool:
    """Trains to the end and returns True, or returns False once the world has grown."""
    trainer.catch_up()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    # Each world needs a wrapper of its own. The weights are equal already, and must not be
    # overwritten by a broadcast that may fail half way.
    without_syncs: dict[str, Any] = dict.fromkeys(SYNCS, False)
    module = DistributedDataParallel(trainer.model, **without_syncs)
    while trainer.step < STEPS:
        trainer.backward(module, rank, ranks)
        # On a GPU, backward returns before its calls have ended. The barrier waits for them, and
        # raises if they have failed, so no step is made with a spoilt gradient.
        dist.barrier()
        trainer.update()
        if rank == 0:
            print(f"step {trainer.step} by members {elastic.members()}", flush=True)
        while not (has_grown := elastic.grow(meeting_place, max_size=size)):
            # The tiny model would otherwise finish before its replacement has started.
            if ranks == size or trainer.step < STEPS - 3:
                break
            time.sleep(0.05)
        if has_grown:
            return False
    return True


def work(number: int, devices: list[str], folder: Path, ports: Any) -> None:
    """Runs one process. The last `number` is the replacement's."""
    torch.set_num_threads(1)
    size, meeting_place = len(devices) - 1, folder / "join.json"
    # The domains stand for two vendors, and the replacement is of the second.
    os.environ.update(
        HETCCL_DEVICE=devices[number], HETCCL_DOMAIN=f"{devices[number]}-{number // 2}"
    )
    if number == size:
        elastic.join(meeting_place)
    else:
        port = ports.get() if number else 0
        store = dist.TCPStore("127.0.0.1", port, is_master=not number, wait_for_workers=False)
        for _ in range(0 if number else size - 1):
            ports.put(store.port)
        dist.init_process_group("hetccl", store=store, rank=number, world_size=size)
    trainer = Trainer(torch.device(hetccl.stats()["device"]))

    def die_at_the_fatal_step(_: torch.Tensor) -> None:
        if (number, trainer.step) == (0, FATAL_STEP):
            os.kill(os.getpid(), signal.SIGKILL)

    trainer.model.get_input_embeddings().weight.register_hook(die_at_the_fatal_step)
    is_done = False
    while not is_done:
        try:
            is_done = train_in_this_world(trainer, meeting_place, size)
        except PeerError as error:
            print(f"process {number} caught: {error}", flush=True)
            elastic.shrink()
        # The old wrapper's hooks stay on the parameters until it has been freed.
        gc.collect()
    torch.save(trainer.model.state_dict(), folder / f"{number}.pt")
    dist.destroy_process_group()


def largest_difference(files: list[Path]) -> float:
    """Trains alone, and compares the weights with those in `files`."""
    torch.set_num_threads(1)
    alone = Trainer(torch.device("cpu"))
    while alone.step < STEPS:
        alone.backward(alone.model)
        alone.update()
    expected, found = alone.model.state_dict(), [torch.load(file, "cpu") for file in files]
    differences = [(each[name] - expected[name]).abs().max() for each in found for name in expected]
    return float(torch.stack(differences).max())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--devices", default="cpu,cpu,cpu,cpu", help="one for each process")
    devices = [device.strip() for device in parser.parse_args().devices.split(",")]
    if not 3 <= len(devices) <= SEQUENCES + 1:
        parser.error(f"--devices must name 2 to {SEQUENCES} ranks' devices, and the replacement's")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.models.llama.modeling_llama", "hetccl.elastic"])
    with tempfile.TemporaryDirectory() as name:
        folder, ports = Path(name), context.SimpleQueue()
        victim, *others, replacement = (
            context.Process(target=work, args=(number, devices, folder, ports), daemon=True)
            for number in range(len(devices))
        )
        for process in (victim, *others):
            process.start()
        # This process stands for a scheduler, which starts a new process when one has died.
        victim.join()
        if victim.exitcode != -signal.SIGKILL:
            return 1
        replacement.start()
        for process in (*others, replacement):
            process.join()
            if process.exitcode:
                return 1
        files = [folder / f"{number}.pt" for number in range(1, len(devices))]
        with context.Pool(1) as pool:
            difference = pool.apply(largest_difference, [files])
    print(f"the weights differ from one process's by at most {difference:.1e}")
    return int(not difference < TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
