"""The caches and transfers that an endpoint takes from its caller, and those that it refuses."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.scenarios import paged
from support.scenarios.paged import TOKENS, Form, fetch, offer, results_of, succeed

from hetccl import kv

ALL = range(TOKENS)
slow = pytest.mark.slow


def test_a_bad_transfer_raises_and_none_of_its_batch_starts(start):
    cache, endpoint = start()
    blocks, good = cache.blocks(0), offer(cache, 1)
    bad = {
        "needs the numbers of its first 13 blocks": kv.Offer("", blocks[:12], ALL),
        "needs the numbers": kv.Offer("", [0.0] * 13, ALL),
        "not among the cache's 55": kv.Fetch("", [55], range(1), []),
        "not among": kv.Fetch("", [0, -1], range(17), []),
        "in a list or an array on the CPU": kv.Offer("", None, ALL),
        "numbers of its first 1 blocks": kv.Offer("", np.int64(3), range(1)),
        "numbers of its first 2 blocks": kv.Offer("", torch.ones(2).requires_grad_(), range(17)),
        "would write twice to a block": kv.Fetch("", [blocks[0]] * 2, range(17), []),
        "use the same tokens of block": fetch(cache, [], 1, range(199, 200)),
        "goes up by 1": kv.Offer("", blocks, range(0, 9, 2)),
        "needs a name": kv.Offer(7, blocks, ALL),
        "needs a datetime.timedelta": kv.Offer("", blocks, ALL, 60),
        "in place of a list": kv.Fetch("", blocks, ALL, endpoint.address),
        "has None in place of a list": kv.Fetch("", blocks, ALL, None),
        "needs a store": kv.Load("", blocks, ALL, []),
        "is not a transfer": "1",
        "already offered": offer(cache, 1),
    }
    for message, transfer in bad.items():
        with pytest.raises(ValueError, match=message):
            endpoint.submit([good, transfer])
    assert endpoint.stats()["transfers"] == 0
    endpoint.submit([good])
    with pytest.raises(ValueError, match="already offered"):
        endpoint.submit([offer(cache, 1)])
    with pytest.raises(ValueError, match="timeout=5 is not"):
        endpoint.poll(5)
    endpoint.close()
    with pytest.raises(ValueError, match="was closed"):
        endpoint.poll()


def test_no_transfer_may_use_tokens_that_another_is_writing(start):
    cache, endpoint = start()

    def refuses(*transfers):
        with pytest.raises(ValueError, match="use the same tokens of block"):
            endpoint.submit(transfers)

    # A fetch with no sources fails, but owns its blocks until its result has been polled.
    first, second = (fetch(cache, [], 0, tokens) for tokens in (range(5, 20), range(20, 40)))
    refuses(first, offer(cache, 0, range(6)))
    endpoint.submit([first, second, lease := offer(cache, 0, range(40, 50))])
    endpoint.cancel(first)
    refuses(kv.Offer("again", cache.blocks(0)[1:], range(3, 4)))
    refuses(fetch(cache, [], 0, range(39, 40)))
    refuses(reuse := fetch(cache, [], 0, range(49, 70)))
    endpoint.cancel(lease)
    endpoint.submit([reuse])
    results_of(endpoint, first, second, lease, reuse)
    endpoint.submit([offer(cache), kv.Offer("twice", cache.blocks(0), ALL)])


@slow
def test_numbers_and_block_tables_may_be_numpys_or_torchs(start):
    (held, source), cache = start(Form(), 0), paged.Cache(Form())
    layers = [replace(layer, heads=np.int64(layer.heads)) for layer in cache.layers]
    place, table = (np.int64(0), np.int64(1)), torch.tensor(cache.blocks(0))
    with kv.Endpoint(layers, model="tiny", shard=place, first_layer=np.int32(0)) as endpoint:
        endpoint.submit([transfer := kv.Fetch("0", table, ALL, [source.address])])
        table.zero_()
        source.submit([offer(held)])
        succeed(results_of(endpoint, transfer))
    cache.expect(0)
    cache.check()


def test_a_bad_cache_is_refused(start, monkeypatch):
    pages = torch.zeros(4, 2, 16, 8)
    bad = {
        r"has \[2, 16, 8\]; give views": [kv.Layer(pages[0])],
        "all layers share a block table": [kv.Layer(pages), kv.Layer(pages[:, :, :8])],
        "not one rank's share of heads=4": [kv.Layer(pages, heads=4)],
        "one for each of its 2 heads": [kv.Layer(pages, scales=([1, 2, 3], 1))],
        r"scales=\(2,\); give a pair": [kv.Layer(*pages.chunk(2, -1), scales=(2,))],
        r"scales=\[1, 2, 3\]; give a pair": [kv.Layer(pages, scales=[1, 2, 3])],
        "keys of layer 0 repeat their memory": [kv.Layer(pages[:1].expand(4, -1, -1, -1))],
        "layer 0 repeat": [kv.Layer(pages.as_strided(pages.shape, (256, 128, 7, 1)))],
        "keys of layer 0 and the values of layer 0 share": [kv.Layer(pages, pages[..., :4])],
        "layer 0 and the keys of layer 1 share": [kv.Layer(pages[:3]), kv.Layer(pages[1:])],
        "view its tokens as several blocks": [kv.Layer(torch.empty(1, 1, 1 << 20, 33))],
        "give one positive number": [kv.Layer(pages, pages, scales=(1, 0))],
        "view it as its own kind of FP8": [kv.Layer(pages.byte(), scales=(0.5, 1))],
        "one or more kv.Layer": [pages],
    }
    for message, layers in bad.items():
        with pytest.raises(ValueError, match=message):
            kv.Endpoint(layers, model="")
    with pytest.raises(ValueError, match="first_layer=0 is not the first layer of stage 1"):
        kv.Endpoint([kv.Layer(pages)], model="", stage=(1, 2))
    monkeypatch.delenv("HETCCL_SECRET")
    with pytest.raises(ValueError, match="needs a secret"):
        kv.Endpoint([kv.Layer(pages)], model="")
