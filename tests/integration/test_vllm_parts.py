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
from hetccl.vllm.bodies import can_use_offer, length_of
from hetccl.vllm.identity import adapter_identity, identity_of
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


def checkpoint(folder, last=0.0, config="{}", config_name="config.json"):
    folder.mkdir(exist_ok=True)
    (folder / config_name).write_text(config)
    tensors = {"a": torch.ones(5000), "b": torch.full([3], last), "c": torch.ones(5000)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


class Settings(SimpleNamespace):
    """A part of vLLM's configuration, in which any field that is not given is None."""

    def __getattr__(self, name):
        return None


def identity(folder, name=None, lora=None, **model):
    config = Settings(
        model_config=Settings(model=str(folder), **model), load_config=Settings(), lora_config=lora
    )
    return identity_of(config, name)


def test_a_model_is_known_by_its_contents_and_not_by_its_path(tmp_path):
    assert identity(checkpoint(tmp_path / "here")) == identity(checkpoint(tmp_path / "there"))
    changes = [{}, {"last": 1.0}, {"config": "{ }"}]
    assert len({identity(checkpoint(tmp_path / "here", **each)) for each in changes}) == 3
    with pytest.raises(ValueError, match="give it a name of its own"):
        identity(tmp_path)


@pytest.mark.parametrize("name", [None, "named"])
def test_settings_that_change_the_kv_change_the_identity(tmp_path, name):
    folder, long_rope = checkpoint(tmp_path), Settings(rope_parameters={"rope_type": "longrope"})
    changes = [
        {},
        {"hf_overrides": {"rope_theta": 1}},
        {"quantization_config": {"linear": "fp8"}},
        {"lora": Settings(target_modules=["q_proj"])},
        *({"hf_text_config": long_rope, "max_model_len": length} for length in (4096, 8192)),
        *({"multimodal_config": Settings(mm_processor_kwargs={"size": n})} for n in (1, 2)),
    ]
    assert len({identity(folder, name, **change) for change in changes}) == len(changes)
    assert identity(folder, name, max_model_len=8192, lora=Settings()) == identity(folder, name)


def test_a_store_is_refused_where_its_kv_could_be_wrong():
    def check(store="folder", caching=False, chunks=True, media_cache=4, backend="hetccl"):
        config = Settings(
            cache_config=Settings(enable_prefix_caching=caching),
            scheduler_config=Settings(enable_chunked_prefill=chunks),
            model_config=Settings(multimodal_config=Settings(mm_processor_cache_gb=media_cache)),
            weight_transfer_config=Settings(backend=backend),
        )
        Options(store=store).check_store(config)

    check()
    check(caching=True, chunks=False, media_cache=0)
    for change, words in [
        ({"backend": "nccl"}, "stale KV"),
        ({"chunks": False}, "each prompt whole"),
        ({"media_cache": 0}, "does not hash images"),
    ]:
        check(store=None, **change)
        with pytest.raises(ValueError, match=words):
            check(**change)


def test_an_adapter_that_is_trained_again_at_one_path_has_another_identity(tmp_path):
    def loaded(number, last):
        return adapter_identity(checkpoint(tmp_path, last, "{}", "adapter_config.json"), number)

    assert loaded(1, 0.0) == loaded(2, 0.0) != loaded(3, 1.0)
    (tmp_path / "model.safetensors").write_bytes(b"\xff" * 9)
    for path in (str(tmp_path), str(tmp_path / "absent")):
        assert adapter_identity(path, 4) == adapter_identity(path, 4) != adapter_identity(path, 5)


def test_a_length_counts_text_by_its_bytes_and_an_image_as_one_image():
    image = {"image_url": {"url": "data:image/png;base64," + "A" * 1_000_000}}
    for part in (image, image | {"type": "image_url"}):
        assert length_of({"messages": [{"content": [part, {"text": "\u597d" * 40}]}]}) == 1030
    assert length_of({"prompt": [[1, 2, 3], [4]]}) == 4
    assert length_of({"prompt": "\ud800" * 8, "tools": [{"name": "four"}]}) == 3


def test_only_a_request_that_can_use_an_offer_is_prefilled():
    for body in ({"prompt": [1, 2]}, {"prompt": ["a"], "logprobs": 0}, {"prompt_embeds": "AA"}):
        assert can_use_offer(body)
    for body in (
        {"prompt": ["a", "b"]},
        {"prompt_embeds": ["AA", "BB"]},
        {"prompt": "a", "prompt_embeds": "AA"},
        {"prompt": "a", "echo": True, "logprobs": 0},
        {"messages": [], "prompt_logprobs": 0},
        {"prompt": "a", "use_beam_search": True},
    ):
        assert not can_use_offer(body)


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


@pytest.mark.parametrize(
    "url", ["host:8000", "http://", "http://host:port", "ftp://host", "http://me:word@host"]
)
def test_the_router_refuses_a_bad_url(url, capsys):
    with pytest.raises(SystemExit):
        main(["route", "--prefill", url, "--decode", "http://127.0.0.1:1"])
    assert "write it like http://host:8000" in capsys.readouterr().err
