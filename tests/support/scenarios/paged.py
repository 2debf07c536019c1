"""Paged caches for tests of kv.Endpoint, and scenarios in which two processes exchange their KV.

A cache is one buffer, with a mirror on the CPU of what that should hold. A check compares all of
the two, so it also notices a write outside the tokens that were asked for.
"""

import itertools
import math
import os
import random
import time
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from unittest import mock

import pytest
import torch

from hetccl import kv
from hetccl.device.registry import open_backend
from hetccl.kv.engine import access, copiers, handshake, receiver, staging
from support.doubles import graphs, streams
from support.harness import store_of

# For each layer: its KV heads, and the sizes of a head's key and value. The third is MLA.
MODEL = (6, 16, 16), (2, 24, 8), (1, 40, 0), (6, 5, 3)
# Each page of this one is long enough for a CPU endpoint to read it in place.
WIDE_MODEL = (6, 128, 128), (6, 128, 128), (1, 576, 0)
TOKENS = 200
SETTINGS = {"HETCCL_SECRET": "shared", "HETCCL_SOCKET_IFNAME": "lo"}
PATIENCE = timedelta(seconds=40)
_POISON = 0x55


@dataclass(frozen=True)
class Form:
    """How a worker keeps its cache. `order` lists blocks, heads and tokens, the outermost first.

    It may also be "apart", for separate tensors of keys and values, or "transposed", for vLLM's
    pages on the CPU.
    """

    order: str = "bht"
    block_tokens: int = 16
    dtype: torch.dtype = torch.bfloat16
    shard: tuple = (0, 1)
    stage: tuple = (0, 1)
    model: tuple = MODEL
    # Whether the scales differ by layer, by head, and between keys and values.
    is_scaled: bool = False

    @property
    def numbers(self):
        rank, size = self.stage
        return range(rank * len(self.model) // size, (rank + 1) * len(self.model) // size)

    def heads(self, number):
        (rank, size), heads = self.shard, self.model[number][0]
        return range(rank * heads // size, rank * heads // size + max(1, heads // size))

    def scales(self, number, side):
        powers = [(number + side + head // 2) % 3 - 1 for head in self.heads(number)]
        return [2.0**power if self.is_scaled else 1.0 for power in powers]


def true_kv(model, request, number, side):
    """A request's keys or values in one layer, as `[tokens, heads, dim]`. They are exact in FP8."""
    generator = torch.Generator().manual_seed(1000 * request + 2 * number + side)
    shape = TOKENS, model[number][0], model[number][1 + side]
    return torch.randint(-7, 8, shape, generator=generator).float()


class Cache:
    """A worker's cache, with room for four requests in blocks that are scattered at random."""

    def __init__(self, form, allocate=lambda nbytes: torch.empty(nbytes, dtype=torch.uint8)):
        self.form, self._count = form, 4 * math.ceil(TOKENS / form.block_tokens) + 3
        row = sum(len(form.heads(n)) * sum(form.model[n][1:]) for n in form.numbers)
        nbytes = self._count * form.block_tokens * row * form.dtype.itemsize
        self.mirror = torch.full((nbytes,), _POISON, dtype=torch.uint8)
        self.buffer = allocate(nbytes)[:nbytes].copy_(self.mirror)
        self._order = random.Random(repr(form)).sample(range(self._count), self._count)
        self.layers = [
            kv.Layer(*views, heads=form.model[n][0], scales=(form.scales(n, 0), form.scales(n, 1)))
            for n, views in zip(form.numbers, self._views(self.buffer), strict=True)
        ]

    def open(self, model="tiny", **options):
        form = self.form
        place = {"shard": form.shard, "stage": form.stage, "first_layer": form.numbers.start}
        return kv.Endpoint(self.layers, model=model, **place, **{"timeout": PATIENCE, **options})

    def blocks(self, request):
        return self._order[request % 4 :: 4][: math.ceil(TOKENS / self.form.block_tokens)]

    def expect(self, request, tokens=range(TOKENS)):
        """Notes that the cache should hold some of a request's KV."""
        form, token = self.form, torch.arange(tokens.start, tokens.stop)
        blocks = torch.tensor(self.blocks(request))[token // form.block_tokens]
        for number, views in zip(form.numbers, self._views(self.mirror), strict=True):
            for side, view in enumerate(views):
                true = true_kv(form.model, request, number, side)[token][
                    :, list(form.heads(number))
                ]
                stored = (true / torch.tensor(form.scales(number, side))[:, None]).to(form.dtype)
                view[blocks, :, token % form.block_tokens] = stored

    def hold(self, *requests):
        """Puts the requests' KV in the cache."""
        for request in requests:
            self.expect(request)
        self.buffer.copy_(self.mirror)

    def check(self):
        wrong = (self.buffer.cpu() != self.mirror).nonzero().flatten()
        assert not len(wrong), f"{len(wrong)} bytes are wrong, from byte {int(wrong[0])} on"

    def _views(self, buffer):
        form, rest = self.form, buffer.view(self.form.dtype)
        for number in form.numbers:
            _, key, value = form.model[number]
            b, h, t = self._count, len(form.heads(number)), form.block_tokens
            own, rest = rest[: (size := b * h * t * (key + value))], rest[size:]
            if form.order == "transposed":
                keys, values = own.view(b, h, -1).split([t * key, t * value], -1)
                views = keys.view(b, h, key, t).mT, values.view(b, h, t, value)
            elif form.order == "apart":
                keys, values = own.split([b * h * t * key, b * h * t * value])
                views = (
                    keys.view(b, t, h, key).transpose(1, 2),
                    values.view(b, t, h, value).transpose(1, 2),
                )
            else:
                whole = own.view(*({"b": b, "h": h, "t": t}[each] for each in form.order), -1)
                views = whole.permute(*map(form.order.index, "bht"), 3).split([key, value], -1)
            yield views if value else views[:1]


def use_small_buffers(patch=setattr):
    """Makes slots and turns so small that a request takes many, and that they divide its cells."""
    patch(handshake, "_SLOT_UNIT", 16 << 10)
    patch(handshake.PairLinks, "_slot_bytes", lambda links, *_: links.least_slot_bytes)
    patch(copiers, "_SCRATCH_BYTES", 10 << 10)
    patch(staging, "CHUNK_BYTES", 48 << 10)
    for name in ("_HOST_TURN_BYTES", "_DEVICE_TURN_BYTES"):
        patch(receiver, name, 100 << 10)


def offer(cache, request=0, tokens=range(TOKENS), **options):
    return kv.Offer(str(request), cache.blocks(request), tokens, **options)


def fetch(cache, sources, request=0, tokens=range(TOKENS)):
    return kv.Fetch(str(request), cache.blocks(request), tokens, [each.address for each in sources])


def results_of(endpoint, *transfers):
    """Waits for the results of transfers, which must be all that the endpoint has under way."""
    found, deadline = {}, time.monotonic() + 2 * PATIENCE.total_seconds()
    while len(found) < len(transfers):
        assert time.monotonic() < deadline
        for result in endpoint.poll(timedelta(seconds=1)):
            assert found.setdefault(result.transfer, result) is result
    return [found[transfer] for transfer in transfers]


def carry_out(endpoint, *transfers):
    endpoint.submit(transfers)
    return results_of(endpoint, *transfers)


def succeed(results):
    for result in results:
        assert result[1:] == (result.transfer.tokens, [], None), result


def store_for(folder, form, block_tokens=32, dtype=None, kind=kv.BlockStore):
    layers = [(heads, key + value, dtype or form.dtype) for heads, key, value in form.model]
    return kind(folder, "tiny", layers, block_tokens)


def keys_of(request):
    return [("weights 1", request, bytes([block])) for block in range(TOKENS)]


class Worker:
    """One of a scenario's two processes, with its cache on its own device.

    With `is_shareable`, a double's cache lies in an allocation of the driver's, as real ones do.
    """

    _numbers = itertools.count()

    def __init__(self, launch, form, is_shareable=True):
        os.environ.update(SETTINGS)
        use_small_buffers()
        self._store = store_of(launch, f"worker {next(self._numbers)}")
        self._rank, self.held = launch.rank, ExitStack()
        _, backend = open_backend(os.environ["HETCCL_DEVICE"], 0, None)
        self._is_real = backend.device.type != "cpu"

        def allocate(nbytes):
            if is_shareable and hasattr(backend, "allocated") and not self._is_real:
                return self.held.enter_context(backend.allocated(nbytes))
            return torch.empty(nbytes, dtype=torch.uint8, device=backend.device)

        self.cache = Cache(form, allocate)

    def swap(self, step, text=""):
        """Gives the other process some text, and waits for its text."""
        self._store.set(f"{step}/{self._rank}", text)
        return self._store.get(f"{step}/{1 - self._rank}").decode()

    def write_late(self, content):
        """Queues a write of the whole cache, behind work that keeps the stream busy."""
        on_device = content.to(self.cache.buffer.device, copy=True)
        if self._is_real:
            torch.cuda._sleep(100_000_000)
        elif streams.queues:
            streams.long_kernel()
        self.cache.buffer.copy_(on_device)


# Pairs of a sender's form and a receiver's.
UNLIKE = [
    (Form(), Form("bth", 24)),
    (
        Form("apart", 32, torch.float8_e4m3fn, is_scaled=True),
        Form("transposed", 16, torch.float8_e4m3fnuz),
    ),
    (Form("transposed", 8, torch.float32), Form("hbt", 20, torch.float16, is_scaled=True)),
    (Form(model=WIDE_MODEL), Form(model=WIDE_MODEL)),
]
RANGES = range(TOKENS), range(32, 64), range(5, 171), range(70, 71)


def fetch_between(launch, forms, is_shareable=True):
    """Rank 1 fetches from rank 0, for each pair of forms. Returns the stats of each endpoint.

    One rank's stream has yet to write that rank's cache when the rank submits.
    """
    stats = []
    for step, pair in enumerate(forms):
        worker = Worker(launch, pair[launch.rank], is_shareable)
        cache = worker.cache
        with worker.held, cache.open() as endpoint:
            peer = worker.swap(f"address {step}", endpoint.address)
            # The first round also connects, which would outlast any stream's delay.
            for first in (0, 4, 8):
                requests = dict(enumerate(RANGES, first))
                before = cache.mirror.clone()
                for n, tokens in requests.items():
                    cache.expect(n, tokens if launch.rank else range(TOKENS))
                transfers = [
                    kv.Fetch(str(n), cache.blocks(n), tokens, [peer])
                    if launch.rank
                    else kv.Offer(str(n), cache.blocks(n), range(TOKENS))
                    for n, tokens in requests.items()
                ]
                worker.swap(f"ready {step} {first}")
                # In the second round rank 0 is the later, and otherwise rank 1.
                if launch.rank != (first == 4):
                    worker.write_late(before if launch.rank else cache.mirror)
                elif not launch.rank:
                    cache.buffer.copy_(cache.mirror)
                succeed(carry_out(endpoint, *transfers))
                cache.check()
            stats.append(endpoint.stats())
            worker.swap(f"done {step}")
            endpoint.close()
            worker.swap(f"closed {step}")
    return stats


def both_read_paths(launch, forms, folder):
    """Rank 0 saves. Rank 1 loads one request by itself, and another through rank 0."""
    worker = Worker(launch, form := forms[launch.rank])
    cache, store = worker.cache, store_for(folder, form, dtype=torch.bfloat16)
    with worker.held, cache.open(store=store) as endpoint:
        if not launch.rank:
            cache.expect(0), cache.expect(1)
            worker.write_late(cache.mirror)
            saves = [kv.Save("", cache.blocks(n), range(TOKENS), keys_of(n)) for n in (0, 1)]
            succeed(carry_out(endpoint, *saves))
        peer = worker.swap("saved", endpoint.address)
        if launch.rank:
            worker.write_late(cache.mirror)
            here = kv.Load("", cache.blocks(0), range(192), keys_of(0))
            there = kv.Load("", cache.blocks(1), range(40, 180), keys_of(1), via=[peer])
            succeed(carry_out(endpoint, here, there))
            cache.expect(0, here.tokens), cache.expect(1, there.tokens)
            cache.check()
        stats = endpoint.stats()
        worker.swap("loaded")
        return store.stats()["bytes_read"], stats


def outlives_its_source(launch):
    """Rank 0 exits while rank 1 has its cache mapped. Returns the error of rank 1's next fetch."""
    worker = Worker(launch, Form(model=WIDE_MODEL))
    cache, tokens = worker.cache, range(TOKENS)
    with worker.held, cache.open() as endpoint:
        peer = worker.swap("address", endpoint.address)
        if not launch.rank:
            cache.hold(0)
            succeed(carry_out(endpoint, kv.Offer("0", cache.blocks(0), tokens)))
            worker.swap("fetched")
            os._exit(0)
        succeed(carry_out(endpoint, kv.Fetch("0", cache.blocks(0), tokens, [peer])))
        worker.swap("fetched")
        (result,) = carry_out(endpoint, kv.Fetch("1", cache.blocks(1), tokens, [peer]))
        endpoint.close()
        cache.expect(0)
        cache.check()
        return result.error


def on_two_devices_of_one_host(launch, folder):
    """All that two neighbours do, in one job, since a process is slow to start on a real GPU."""
    in_place = fetch_between(launch, UNLIKE)
    with mock.patch.object(access, "are_neighbours", return_value=False):
        through_slots = fetch_between(launch, UNLIKE[1:])
    for stats, links in [(in_place, []), (through_slots, ["ipc"])]:
        for each in stats:
            assert [*each["links"].values()] == links, each
            assert each["bytes_read_in_place"] == (0 if links else each["bytes_received"]), each
            assert each["host_staged_bytes"] == 0, each
    converts_every_number(launch, CONVERSIONS)
    both_read_paths(launch, UNLIKE[1], folder)
    assert "the KV endpoint at" in outlives_its_source(launch)


def within_one_process(launch):
    """Two endpoints on one device, whose process cannot open its own IPC handles."""
    one, other = (Worker(launch, form) for form in UNLIKE[0])
    held, cache, tokens = one.cache, other.cache, range(TOKENS)
    held.hold(0)
    with one.held, other.held, held.open() as source, cache.open() as endpoint:
        source.submit([kv.Offer("0", held.blocks(0), tokens)])
        fetch = kv.Fetch("0", cache.blocks(0), tokens, [source.address])
        succeed(carry_out(endpoint, fetch))
        assert [*endpoint.stats()["links"].values()] == ["shm"]
        cache.expect(0)
        cache.check()
        module = torch.cuda if cache.buffer.is_cuda else graphs
        with module.graph(module.CUDAGraph()):
            cache.buffer.zero_()
            with pytest.raises(ValueError, match="a graph cannot capture a transfer"):
                endpoint.submit([fetch])


def converts_every_number(launch, pairs):
    """Rank 1 fetches every bit pattern of a dtype, and compares its conversion with torch's."""
    os.environ.update(SETTINGS)
    device = open_backend(os.environ["HETCCL_DEVICE"], 0, None)[1].device
    store = store_of(launch, "kv")
    layers = conversion_layers(pairs, device)[launch.rank]
    with kv.Endpoint(layers, model="numbers", timeout=PATIENCE) as endpoint:
        if launch.rank:
            source = store.get("address").decode()
            succeed(carry_out(endpoint, kv.Fetch("all", [0], range(256), [source])))
            check_conversions(pairs, layers)
        else:
            store.set("address", endpoint.address)
            succeed(carry_out(endpoint, kv.Offer("all", [0], range(256))))


def _numbers_of(dtype):
    """Every number of an 8-bit or 16-bit dtype. Of float32, many at and beside ties."""
    if dtype == torch.float32:
        bits = torch.arange(1 << 16, dtype=torch.int32) << 16
        low = torch.tensor([0, 1, 0x1000, 0x3000, 0x8000, 0x7FFF, 0xFFFF], dtype=torch.int32)
        return (bits + low.repeat(1 << 14)[: 1 << 16]).view(dtype).view(1, 1, 256, -1)
    bits = torch.arange(1 << 8 * dtype.itemsize).to(
        torch.int16 if dtype.itemsize == 2 else torch.uint8
    )
    return bits.view(dtype).view(1, 1, 256, -1)


def conversion_layers(pairs, device="cpu"):
    """For the sender and for the receiver, a layer for each (source, target, scale)."""
    sent = [
        kv.Layer(_numbers_of(source).to(device), scales=(scale, 1)) for source, _, scale in pairs
    ]
    zeros = [torch.zeros(_numbers_of(source).shape).to(target) for source, target, _ in pairs]
    return sent, [kv.Layer(each.to(device)) for each in zeros]


def check_conversions(pairs, layers):
    for (source, target, scale), layer in zip(pairs, layers, strict=True):
        most = math.inf if target == torch.float32 else torch.finfo(target).max
        wanted = (_numbers_of(source).float() * scale).clamp(-most, most).to(target).float()
        got = layer.keys.cpu().float()
        same = (got.view(torch.int32) == wanted.view(torch.int32)) | (got.isnan() & wanted.isnan())
        assert same.all(), (source, target, scale, got[~same][:5], wanted[~same][:5])


FLOATS = (
    torch.float32, torch.bfloat16, torch.float16,
    torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2,
)  # fmt: skip
CONVERSIONS = [
    (source, target, scale)
    for source in FLOATS
    for target in FLOATS
    for scale in ([0.37] if source == target else [1.0, 0.37])
]
