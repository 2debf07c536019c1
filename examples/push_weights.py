"""An FSDP2 trainer that pushes its weights to a separately launched inference engine at every step.

    examples/push_weights.sh        # both jobs on this host

    torchrun ... examples/push_weights.py trainer --host TRAINER_RANK_0
    torchrun ... examples/push_weights.py engine --host TRAINER_RANK_0

Each job has a launcher and a world of its own. A third group, the bridge, joins the trainer's rank
0 to all of the engine's ranks. After each push, the engine must compute the trainer's logits.
"""

from __future__ import annotations

import argparse
import sys
from datetime import timedelta
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import hetccl

TEXT = torch.tensor(list("\n".join(topics.values()).encode()))
VOCABULARY, WIDTH, LENGTH, BATCH = 256, 64, 32, 4
# Both jobs run their model on these tokens, to compare the logits.
PROBE = TEXT[: BATCH * LENGTH].view(BATCH, LENGTH)
# Allows for devices that round differently. One step of training moves the logits by far more.
TOLERANCE = 1e-3
TIMEOUT = timedelta(minutes=5)


class Model(nn.Module):
    """A tiny causal transformer, whose tokens are bytes."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, tokens.device)
        hidden = self.tokens(tokens) + self.positions.weight
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits: Tensor = self.head(hidden)
        return logits


def device_of(group: dist.ProcessGroup | None) -> torch.device:
    """Returns the device that hetccl has chosen for this rank, and makes it the current device."""
    device = torch.device(hetccl.stats(group)["device"])
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    return device


def open_bridge(options: argparse.Namespace) -> hetccl.ProcessGroupHetccl:
    """Joins the bridge. The trainer's rank 0 hosts the store and is the bridge's rank 0.

    The engine's ranks are numbered from 1. They tell the trainer their number through the store.
    """
    is_trainer = options.role == "trainer"
    store = dist.TCPStore(
        options.host, options.port, is_master=is_trainer, timeout=TIMEOUT, wait_for_workers=False
    )
    if not is_trainer:
        store.set("engine ranks", str(dist.get_world_size()))
    rank = 0 if is_trainer else 1 + dist.get_rank()
    return hetccl.ProcessGroupHetccl(store, rank, 1 + int(store.get("engine ranks")), TIMEOUT)


def broadcast(bridge: hetccl.ProcessGroupHetccl, tensor: Tensor) -> Tensor:
    # `src=` means a rank of the world, and the bridge has no world, so `group_src=` is needed.
    dist.broadcast(tensor, None, bridge, group_src=0)
    return tensor


def train(options: argparse.Namespace) -> None:
    """The trainer: takes a step, and then broadcasts its weights and logits over the bridge."""
    dist.init_process_group("hetccl")
    device, rank = device_of(None), dist.get_rank()
    bridge = open_bridge(options) if rank == 0 else None
    # The model is built on the CPU, since one seed gives different weights on different devices.
    torch.manual_seed(0)
    model = Model().to(device)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    if bridge:
        show_domains("trainer", None)
        show_domains("bridge", bridge)
        broadcast(bridge, torch.tensor(options.steps, device=device))
    torch.manual_seed(1 + rank)
    for step in range(1, options.steps + 1):
        starts = torch.randint(len(TEXT) - LENGTH, (BATCH, 1))
        batch = TEXT[starts + torch.arange(LENGTH + 1)].to(device)
        loss = nn.functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # One tensor at a time, so that no rank ever holds the whole model.
        for shard in model.state_dict().values():
            whole = shard.full_tensor()
            if bridge:
                broadcast(bridge, whole)
        with torch.no_grad():
            logits = model(PROBE.to(device))
        if bridge:
            print(f"trainer step {step}: loss {loss.item():.3f}", flush=True)
            broadcast(bridge, logits)
    if bridge:
        # The barrier raises if the engine has exited because the last step's weights were wrong.
        dist.barrier(bridge)
        bridge.shutdown()
    dist.destroy_process_group()


@torch.no_grad()
def serve(options: argparse.Namespace) -> None:
    """The engine: receives each step's weights, and checks that they give the trainer's logits."""
    # The engine's own world can use any c10d backend.
    dist.init_process_group("gloo")
    bridge = open_bridge(options)
    device = device_of(bridge)
    model, probe = Model().to(device), PROBE.to(device)
    steps = int(broadcast(bridge, torch.tensor(0, device=device)))
    for step in range(1, steps + 1):
        stale = model(probe)
        for weight in model.state_dict().values():
            broadcast(bridge, weight)
        fresh, wanted = model(probe), broadcast(bridge, torch.empty_like(stale))
        errors = torch.stack([(logits - wanted).abs().max() for logits in (stale, fresh)])
        # MAX may drop a NaN, so NaN is turned into infinity first.
        errors = errors.nan_to_num(torch.inf).cpu()
        dist.all_reduce(errors, dist.ReduceOp.MAX)
        before, after = errors.tolist()
        if dist.get_rank() == 0:
            report = f"logits off by {before:.1e} before the push, and by {after:.1e} after it"
            print(f"engine step {step}: {report}", flush=True)
        if after > TOLERANCE:
            sys.exit(f"the engine does not have the trainer's weights of step {step}")
    dist.barrier(bridge)
    bridge.shutdown()
    dist.destroy_process_group()


def show_domains(name: str, group: dist.ProcessGroup | None) -> None:
    domains = hetccl.stats(group)["domains"]
    listed = ", ".join(f"{domain} {about['ranks']}" for domain, about in domains.items())
    print(f"{name} domains: {listed}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("role", choices=("trainer", "engine"))
    add("--host", default="127.0.0.1", help="the host of the trainer's rank 0")
    add("--port", type=int, default=29600, help="a free port on that host, for the bridge's store")
    add("--steps", type=int, default=5, help="training steps; the trainer tells the engine")
    options = parser.parse_args()
    (train if options.role == "trainer" else serve)(options)


if __name__ == "__main__":
    main()
