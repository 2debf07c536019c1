"""A trainer updates running servers."""

import re
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import CHECKOUT
from support.serving import LIMIT, Program, Server, connector_flag, free_port, model_folder
from support.serving.prompts import token_ids

UPDATES = '--weight-transfer-config={"backend": "hetccl"}'


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Two servers with one store. The second is a pipeline over two domains."""
    folder = tmp_path_factory.mktemp("weights")
    flags = UPDATES, connector_flag("both", store=folder / "store")
    with (
        Server(folder / "first", *flags) as first,
        Server(folder / "second", *flags, "--pipeline-parallel-size=2", domains="ab") as second,
    ):
        yield first.ready(), second.ready()


def run_to_the_end(programs):
    with ExitStack() as stack:
        for program in [stack.enter_context(program) for program in programs]:
            program.process.join(LIMIT)
            assert program.process.exitcode == 0, program.errors()


def test_an_fsdp_trainer_updates_two_servers_and_their_stored_kv_is_not_used(servers, tmp_path):
    first, second = servers
    prompt = token_ids(1, 70)
    before = first.ask(prompt)
    first.forget()
    assert second.ask(prompt).cached == 64

    command = [CHECKOUT / "examples/vllm_trainer.py", model_folder(), first.url, second.url]
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [
        Program(command, tmp_path / name, RANK=str(rank), HETCCL_DOMAIN=name, **world)
        for rank, name in enumerate(["x", "y"])
    ]
    # The example fails unless each server's tokens are the trainer's.
    run_to_the_end(ranks)
    sayings = re.findall(r"the trainer says (.*), and", ranks[0].log())
    assert len(sayings) == 4 and len(set(sayings)) == 2 and "Paris" not in sayings[-1], sayings

    after = first.ask(prompt)
    assert after.cached == 0 and after.logprobs != pytest.approx(before.logprobs, abs=1e-2)
    first.forget()
    from_the_store = second.ask(prompt)
    assert from_the_store.cached == 64
    from_the_store.check(after)

    # Having had the same update, each server can fetch from the other.
    for seed, (prefill, decoder) in enumerate([servers, servers[::-1]], 10):
        prompt = token_ids(seed, 20)
        expected = prefill.ask(prompt, 2, kv_transfer_params={"do_remote_decode": True})
        fetched = decoder.ask(prompt, 2, kv_transfer_params=expected.params)
        assert fetched.cached == 19
        fetched.check(expected)


def test_failed_updates_are_reported_and_a_whole_one_mends_them(servers, single, tmp_path):
    first, second = servers
    prompt = token_ids(2, 70)
    first.ask(prompt)
    run_to_the_end([trainer(send_badly_and_then_well, first, tmp_path)])
    # There was no pause, so only the connector can have emptied vLLM's own cache.
    answer = first.ask(prompt)
    assert answer.cached == 0
    answer.check(single.ask(prompt))

    # The other server has not had this update.
    prompt = token_ids(3, 20)
    params = first.ask(prompt, 1, kv_transfer_params={"do_remote_decode": True}).params
    assert second.ask(prompt, 1, kv_transfer_params=params).cached == 0
    assert "version of the weights is different here" in second.log()
    first.forget()


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_a_whole_update_mends_any_unfinished_one(single, tmp_path, mode):
    """vLLM reloads layer by layer if a server has LoRA, offloads, or quantises as it loads."""
    prompt, scenarios = token_ids(4, 20), [vanish_before_sending, leave_weights_out]
    if mode == "layerwise":
        scenarios.append(stop_inside_a_layer)
    with Server(tmp_path / "server", UPDATES, VLLM_RELOAD_MODE=mode) as server:
        for scenario in scenarios:
            run_to_the_end([trainer(scenario, server.ready(), tmp_path)])
            server.forget()
            server.ask(prompt).check(single.ask(prompt))


def trainer(scenario, server, folder):
    return Program([Path(__file__), scenario.__name__, server.url], folder / scenario.__name__)


def weights(change=list):
    """The checkpoint's weights as a source, after a `change` to the list of them."""
    from transformers import AutoModelForCausalLM
    from vllm.distributed.weight_transfer.base import ModuleSource

    model = AutoModelForCausalLM.from_pretrained(model_folder())
    kept = change(list(model.named_parameters()))
    return ModuleSource(SimpleNamespace(named_parameters=lambda: kept))


def connect(source, url):
    from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
    from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

    from hetccl.vllm.trainer import TrainerInitInfo

    info = TrainerInitInfo("127.0.0.1", 2, 0, 8 << 20, timedelta(seconds=LIMIT), rank=0)
    client = HTTPVLLMWeightSyncClient(url)
    return WeightTransferTrainerFactory.trainer_init(info, client=client, source=source)


def send_well(url):
    sender = connect(weights(), url)
    sender.send_weights()
    sender.shutdown()


def send_in_vain(source, url):
    from requests import HTTPError

    from hetccl.errors import PeerError

    sender = connect(source, url)
    with pytest.raises((PeerError, HTTPError)):
        sender.send_weights()
    with pytest.raises(RuntimeError, match="call trainer_init again"):
        sender.send_weights()


def stop_inside_a_layer(url):
    """The first update leaves one q_proj behind, which must not complete the second's layer."""
    send_in_vain(weights(lambda named: [*named[:2], ("unknown", torch.ones(1))]), url)
    send_in_vain(weights(lambda named: [named[0], *named[2:]]), url)
    send_well(url)


def vanish_before_sending(url):
    from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient

    HTTPVLLMWeightSyncClient(url).start_weight_update()
    send_well(url)


def leave_weights_out(url):
    """As a trainer might that has changed only the queries. The keys must not become zeros."""
    send_in_vain(weights(lambda named: [each for each in named if "q_proj" in each[0]]), url)
    send_well(url)


def send_badly_and_then_well(url):
    from requests import HTTPError
    from vllm.distributed.weight_transfer.base import ModuleSource

    unknown = ModuleSource(torch.nn.Linear(2, 2))
    with pytest.raises(HTTPError, match="404"):
        connect(unknown, f"{url}/nowhere")
    send_in_vain(unknown, url)

    short = weights()
    short.iter_full = partial(islice, short.iter_full(), 40)
    with pytest.raises(ValueError, match="but it yielded None"):
        connect(short, url).send_weights()
    send_well(url)


if __name__ == "__main__":
    import sys

    globals()[sys.argv[1]](sys.argv[2])
