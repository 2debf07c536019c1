"""The parts of the plug-in for vLLM that run without vLLM. tests/serving has the rest."""

import json
import threading
from itertools import chain
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from support.harness import layout, run

from hetccl.cli.main import main
from hetccl.vllm import buckets
from hetccl.vllm.identity import identity_of
from hetccl.vllm.lookups import Lookups
from hetccl.vllm.options import Options

SHAPES = [(), (3,), (0, 4), (700,), (5, 7), (1,), (9, 11), (130,)]
DTYPES = [torch.float32, torch.bfloat16, torch.uint8, torch.int64]


def named_weights():
    for number, shape in enumerate(SHAPES):
        values = torch.arange(torch.Size(shape).numel()).view(shape) + number
        yield f"weight{number}", values.to(DTYPES[number % 4]).t()


def listed():
    weights = [buckets.Weight.of(name, each.dtype, each.shape) for name, each in named_weights()]
    return [buckets.Weight(*weight) for weight in json.loads(json.dumps(weights))]


def broadcast_weights(rank):
    group, device = dist.group.WORLD, torch.device("cpu")
    if rank == 0:
        return buckets.send(group, device, listed(), 1024, named_weights())
    got = list(buckets.receive(group, device, listed(), 1024))
    torch.testing.assert_close(dict(chain(*got)), dict(named_weights()), rtol=0, atol=0)
    return list(map(len, got))


@pytest.mark.slow
def test_weights_cross_in_buckets():
    assert run(broadcast_weights, layout("abb")) == [None, [3, 1, 3, 1], [3, 1, 3, 1]]


def test_a_bucket_is_under_way_while_the_last_is_packed_or_loaded():
    events = []

    def broadcast(packed, root):
        events.append("B")
        return SimpleNamespace(wait=lambda: events.append("W"))

    def source():
        for name in "abc":
            events.append(name)
            yield name, torch.zeros(64)

    weights = [buckets.Weight(name, "float32", [64]) for name in "abc"]
    arguments = SimpleNamespace(broadcast=broadcast), torch.device("cpu"), weights, 256
    buckets.send(*arguments, source())
    assert "".join(events) == "aBbBWcBWW"
    events.clear()
    for [(name, _)] in buckets.receive(*arguments):
        events.append(name)
    assert "".join(events) == "BBWaBWbWc"
    for wrong in ("ab", "abcd", "acb"):
        with pytest.raises(ValueError, match="metadata"):
            buckets.send(*arguments, ((name, torch.zeros(64)) for name in wrong))


def test_a_model_is_known_by_its_contents_and_not_by_its_path(tmp_path):
    def identity(folder, last=0.0, config="{}", overrides=None):
        (folder := tmp_path / folder).mkdir(exist_ok=True)
        (folder / "config.json").write_text(config)
        tensors = {"a": torch.ones(5000), "b": torch.full([3], last), "c": torch.ones(5000)}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return identity_of(SimpleNamespace(model=folder, hf_overrides=overrides, quantization=None))

    assert identity("here") == identity("there")
    changes = [{}, {"last": 1.0}, {"config": "{ }"}, {"overrides": {"rope_theta": 1}}]
    assert len({identity("here", **change) for change in changes}) == len(changes)
    with pytest.raises(ValueError, match="give it a name of its own"):
        identity_of(SimpleNamespace(model=tmp_path))


def test_a_store_that_hangs_holds_up_no_step_and_then_no_request(monkeypatch):
    clock, entered, mended = [0], threading.Event(), threading.Event()
    monkeypatch.setattr("hetccl.vllm.lookups.monotonic", lambda: clock[0])
    lookups = Lookups(lambda keys: entered.set() or (mended.wait(60) and len(keys)), timeout=30)
    first, second = lookups.start([b"a"]), lookups.start([b"a", b"b"])
    assert entered.wait(60) and lookups.blocks(first) is lookups.blocks(second) is None
    clock[0] = 31
    assert lookups.blocks(second) == lookups.blocks(lookups.start([b"c"])) == 0
    mended.set()
    assert second.result(60) == lookups.blocks(second) == 2


@pytest.mark.parametrize("given", [{"stor": "x"}, {"store": ""}, {"lease_seconds": float("nan")}])
def test_a_bad_option_is_named(given):
    with pytest.raises(ValueError, match=rf"has {next(iter(given))}=.*the options are store,"):
        Options.of(given)


@pytest.mark.parametrize("url", ["host:8000", "http://", "http://host:port", "ftp://host"])
def test_the_router_refuses_a_bad_url(url, capsys):
    with pytest.raises(SystemExit):
        main(["route", "--prefill", url, "--decode", "http://127.0.0.1:1"])
    assert "write it like http://host:8000" in capsys.readouterr().err
