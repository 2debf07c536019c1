"""Whole models in CUDA graphs. Each is compared with one process that uses no graph."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from support.scenarios import device, experts, poison, raises_within
from support.scenarios.graphs import Repeated, cuda

WIDTH, HEADS, WORDS, LAYERS, LENGTH = 64, 4, 97, 2, 24


class Llama:
    """One rank's share of a small Llama with random weights, which decodes a token at a time."""

    def __init__(self, share, shares, place):
        generator, self.shares = torch.Generator().manual_seed(0), shares

        def weight(rows, columns, split=None):
            whole = torch.randn(rows, columns, generator=generator) / columns**0.5
            return (whole if split is None else whole.chunk(shares, split)[share]).to(place)

        self.words, self.head = weight(WORDS, WIDTH), weight(WORDS, WIDTH)
        shapes = [(WIDTH, WIDTH, 0)] * 3 + [(WIDTH, WIDTH, 1)]
        shapes += [(4 * WIDTH, WIDTH, 0)] * 2 + [(WIDTH, 4 * WIDTH, 1)]
        self.layers = [[weight(*shape) for shape in shapes] for _ in range(LAYERS)]
        self.cache = torch.zeros(LAYERS, 2, HEADS // shares, LENGTH, WIDTH // HEADS, device=place)
        self.positions = torch.arange(LENGTH, device=place)
        self.rates = 1e4 ** -torch.linspace(0, 1, WIDTH // HEADS // 2, device=place)

    def summed(self, part):
        if self.shares > 1:
            dist.all_reduce(part)
        return part

    def next_token(self, token, position):
        def rotated(heads):
            (first, second), angles = heads.chunk(2, -1), position * self.rates
            cos, sin = angles.cos(), angles.sin()
            return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)

        hidden = self.words[token]
        for (*qkv, out, gate, up, down), (keys, values) in zip(
            self.layers, self.cache, strict=True
        ):
            normed = functional.rms_norm(hidden, [WIDTH])
            query, key, value = ((normed @ each.T).view(len(keys), 1, -1) for each in qkv)
            keys.index_copy_(1, position, rotated(key))
            values.index_copy_(1, position, value)
            scores = (rotated(query) @ keys.mT).masked_fill(self.positions > position, -torch.inf)
            hidden = hidden + self.summed((scores.softmax(-1) @ values).view(1, -1) @ out.T)
            normed = functional.rms_norm(hidden, [WIDTH])
            hidden = hidden + self.summed(
                (functional.silu(normed @ gate.T) * (normed @ up.T)) @ down.T
            )
        return (functional.rms_norm(hidden, [WIDTH]) @ self.head.T).argmax(-1)


def _decoded(next_token, place, repeated):
    token, position = (torch.zeros(1, dtype=torch.int64, device=place) for _ in range(2))

    def step():
        token.copy_(next_token(token, position))
        position.add_(1)

    step, tokens = repeated(step), []
    token.fill_(5)
    position.zero_()
    for _ in range(LENGTH):
        step()
        tokens.append(token.item())
    return tokens


@torch.no_grad()
def llama_decodes(rank, compiles):
    model = Llama(rank, dist.get_world_size(), device())
    if not compiles:
        tokens = _decoded(model.next_token, device(), Repeated)
    elif not cuda():
        tokens = _decoded(model.next_token, device(), lambda step: step)
    else:
        torch._dynamo.mark_static_address(model.cache)
        compiled = torch.compile(model.next_token, mode="reduce-overhead", fullgraph=True)
        tokens = _decoded(compiled, device(), lambda step: step)
        # Otherwise torch may have left the calls out of its graph.
        assert len(dist.group.WORLD.communicator._launcher.capturer.parts) == 1
    assert tokens == _decoded(Llama(0, 1, "cpu").next_token, "cpu", lambda step: step)
    assert len(set(tokens)) > 5


def ddp_step_is_captured(rank, steps=30):
    """torch wants DDP made on a side stream, and eleven steps before the capture."""
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(32, 700), nn.Tanh(), nn.Linear(700, 700), nn.Linear(700, 1))
    size, place = dist.get_world_size(), device()
    batches = torch.randn(steps, size, 16, 32)
    side = torch.cuda.stream(torch.cuda.Stream() if cuda() else None)
    batch, loss, losses = batches[0, rank].to(place, copy=True), poison(1), []

    def step(model, optimizer, batch, loss):
        optimizer.zero_grad()
        error = (model(batch) - batch.sum(-1, keepdim=True)).square().mean()
        error.backward()
        optimizer.step()
        loss.copy_(error.detach())

    with side:
        model = DistributedDataParallel(copy.deepcopy(alone).to(place), bucket_cap_mb=0.05)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for each in batches[:11]:
            step(model, optimizer, batch.copy_(each[rank]), loss)
    replay = Repeated(lambda: step(model, optimizer, batch, loss), warms_up=False)
    for each in batches[11:]:
        batch.copy_(each[rank])
        replay()
        dist.all_reduce(loss, dist.ReduceOp.AVG)
        losses.append(loss.item())
    optimizer, wanted = torch.optim.SGD(alone.parameters(), 1e-3), torch.zeros(steps)
    for each, its_loss in zip(batches, wanted, strict=True):
        step(alone, optimizer, each, its_loss)
    torch.testing.assert_close(torch.tensor(losses), wanted[11:], rtol=1e-3, atol=0)
    assert wanted[-1] < wanted[0] / 2


@torch.no_grad()
def moe_layer_is_replayed(rank, turns=3):
    with experts.made(mode="low_latency", layout="flat") as group:
        gain = experts.gains()[list(group.local_experts)].to(group.device)
        gain = torch.cat([gain, gain[:1] * 0])
        tokens, ids, weights = (each.to(group.device) for each in experts.batch(rank))
        outs = [torch.empty_like(tokens) for _ in range(2)]

        def layers():
            sent = group.dispatch(tokens, ids, weights, send_only=True)
            for out, (rows, _, handle) in zip(
                outs, (group.dispatch(tokens, ids, weights), sent.complete()), strict=True
            ):
                outputs = experts.expert(rows[:, None], gain[handle.ids])
                out.copy_(group.combine((outputs * handle.weights[..., None]).sum(1), handle))

        replay = Repeated(layers)
        group.load(reset=True)
        chosen = []
        for turn in range(1, 1 + turns):
            given = experts.batch(rank, salt=turn)
            for static, values in zip((tokens, ids, weights), given, strict=True):
                static.copy_(values)
            (layers if turn == 2 + rank else replay)()
            for out in outs:
                experts.close(out, experts.dense(*given, experts.gains()), 1e-5)
            chosen += [experts.batch(r, salt=turn)[1] for r in range(dist.get_world_size())]
        chosen = torch.cat(chosen)
        assert group.load().equal(2 * chosen[chosen >= 0].bincount(minlength=experts.EXPERTS))
    with experts.made(mode="high_throughput") as group:
        if cuda():
            refused = "cannot capture this dispatch .* low-latency"
            Repeated(
                lambda: raises_within(1, ValueError, refused, group.dispatch, tokens, ids, weights),
                warms_up=False,
            )
