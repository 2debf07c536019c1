"""Scenarios for hetccl.kv, with KV that differs by token, position, layer and column."""

import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

from hetccl import kv

LAYOUT = kv.Layout("model", 5, (2, 3, 80), torch.bfloat16, block_tokens=8)
PATIENCE = timedelta(seconds=30)


def prompt(length, seed=0):
    """A prompt's tokens. Prompts with the same seed share their prefix."""
    return [(seed * 7919 + place * place) % 50_000 for place in range(length)]


def kv_of(tokens, layout=LAYOUT):
    rows = torch.tensor(tokens).cumsum(0) + torch.arange(len(tokens))
    columns = torch.arange(layout.layers * torch.Size(layout.shape).numel()) * 13
    values = (rows[:, None] + columns.view(layout.layers, 1, -1)) % 251
    return list(values.to(layout.dtype).unflatten(2, layout.shape))


def blocks_of(store, tokens):
    return [
        store.folder / k[:2] / f"{k}.safetensors"
        for k in store.layout._keys(torch.tensor(tokens).numpy())
    ]


def flip_a_bit(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def connect(folder, decode=(1,), prefill=(0,), limit=None, memory="16M", **options):
    store = kv.Store(folder, LAYOUT, limit)
    return kv.Connector(store, prefill=prefill, decode=decode, memory=memory, **options)


def compute(request, device="cpu"):
    """Plays the model's prefill, again after each CacheMiss. Returns each try's cached tokens."""
    wanted, tries = [rows.to(device) for rows in kv_of(request.tokens)], []
    while True:
        tries.append(cached := request.cached)
        try:
            for layer, rows in zip(np.arange(len(wanted)), wanted, strict=True):
                assert request.wait_for_layer(layer).equal(rows[:cached])
                for piece in rows[cached:].split(100):
                    request.save_layer(layer, piece)
            return tries
        except kv.CacheMiss:
            pass


def serve(connector, tokens, decode=1, path="auto"):
    with connector.start_load(tokens, decode=decode, path=path) as request:
        tries = compute(request, connector.device)
        request.wait_for_saves(note={"length": len(tokens)})
    return tries


def thread_names():
    return [thread.name for thread in threading.enumerate()]


def accept_all(connector):
    """Accepts and checks handovers until the prefill ranks close. Returns the prompts' lengths."""
    lengths = []
    while True:
        try:
            tokens, layers, note, _ = connector.accept(PATIENCE)
        except EOFError:
            assert_idle(connector)
            return lengths
        assert note == {"length": len(tokens)}
        for got, wanted in zip(layers, kv_of(tokens), strict=True):
            assert got.device == connector.device and got.cpu().equal(wanted)
        lengths.append(len(tokens))


def assert_idle(connector):
    deadline, names = time.monotonic() + 20, ("requests", "memory_in_use", "read_queue")
    while any(connector.stats()[name] for name in names):
        assert time.monotonic() < deadline, connector.stats()
        time.sleep(0.01)


def both_paths(rank, folder):
    lengths = [1, 7, 8, 9, 300, 301, 640, 640, 900]
    with connect(folder) as connector:
        if rank:
            assert accept_all(connector) == lengths * 2
        for first, paths in enumerate([("prefill", "decode"), ("decode", "prefill")] * (not rank)):
            for turn, (before, length) in enumerate(zip([0, *lengths], lengths, strict=False)):
                tokens, cached = prompt(length, first), min(before, length - 1) // 8 * 8
                assert connector.lookup(tokens) == cached
                assert serve(connector, tokens, path=paths[turn % 2]) == [cached]
        assert_idle(connector)
    # Each path has read half of all that was cached.
    assert connector.store.stats()["bytes_read"] == (8 + 8 + 296 + 296 + 632 + 640) * 5 * 960


class BulkTraffic:
    """Hands prompts over from rank 0 to rank 1, in the background. None fills a stored block."""

    def __init__(self):
        layout = kv.Layout("bulk", 1, (256,), torch.int32, block_tokens=1 << 20)
        self._folder, self._thread = tempfile.TemporaryDirectory(), ThreadPoolExecutor(1)
        store = kv.Store(self._folder.name, layout)
        self._connector, self._turn = kv.Connector(store, prefill=[0], decode=[1], memory="40M"), 0

    def start(self, kibibytes):
        """Returns a future, which fails if the KV is wrong."""
        connector, self._turn = self._connector, self._turn + 1
        rows = torch.arange(kibibytes * 256, dtype=torch.int32).view(-1, 256) + self._turn

        def receive():
            assert connector.accept(PATIENCE).layers[0].cpu().equal(rows)

        if dist.get_rank():
            return self._thread.submit(receive)
        request = connector.start_load(prompt(kibibytes), decode=1)
        request.save_layer(0, rows)
        return self._thread.submit(request.wait_for_saves)


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "vocab_size": 300}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(**sizes, **heads, initializer_range=0.2, eos_token_id=None)
    return LlamaForCausalLM(config).eval()


@torch.no_grad()
def llama_turns(rank, folder):
    import kv_chat

    from hetccl.kv import transformers as adaptor

    model = tiny_llama()
    store = kv.Store(folder, adaptor.layout_of(model, block_tokens=8))
    first, second = ([token % 300 for token in prompt(length)] for length in (40, 61))
    with kv.Connector(store, prefill=[0], decode=[1], memory="16M") as connector:
        model.to(connector.device)
        if rank:
            for tokens in (first, second, second, second):
                answered = kv_chat.decode_turn(model, connector)
                assert answered == kv_chat.generate(model, tokens, **kv_chat.GREEDY)
                dist.barrier()
            return
        with connector.start_load(first, decode=1) as request:
            saved = adaptor.LoadingCache(request)
            ids = torch.tensor([second], device=model.device)
            request.wait_for_saves(
                int(model(ids[:, :40], **adaptor.as_argument(model, saved)).logits[0, -1].argmax())
            )
        dist.barrier()
        cache = adaptor.cache_of(adaptor.layers_of(saved))
        wanted = model(ids[:, 40:], **adaptor.as_argument(model, cache), logits_to_keep=1).logits[
            0, -1
        ]
        for path, is_damaged in (("prefill", False), ("decode", False), ("decode", True)):
            for block in blocks_of(store, second)[5:]:
                block.unlink(missing_ok=True)
            if is_damaged:
                flip_a_bit(blocks_of(store, second)[2], -1)
            with connector.start_load(second, decode=1, path=path) as request:
                with pytest.raises(ValueError, match="only 21 of the prompt are not cached"):
                    model(ids, **adaptor.as_argument(model, adaptor.LoadingCache(request)))
                logits = adaptor.prefill(model, request, chunk=9 if is_damaged else None)
                request.wait_for_saves(int(logits.argmax()))
            assert (request.cached, request.path) == (16 if is_damaged else 40, path)
            torch.testing.assert_close(logits, wanted, rtol=0, atol=1e-3 * is_damaged)
            dist.barrier()
