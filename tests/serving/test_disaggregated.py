"""Separate prefill and decode servers, with a store and a router."""

import http.client
import json
import random
import signal
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
from support.serving import LIMIT, TOKEN_BYTES, Router, Server, connector_flag, wait_until
from support.serving.prompts import question, token_ids

BLOCK = 32
OFFER = {"kv_transfer_params": {"do_remote_decode": True}}


class Cluster(NamedTuple):
    prefill: Server
    decoders: list
    store: object

    @property
    def servers(self):
        return [self.prefill, *self.decoders]

    def router(self, folder, *flags):
        return Router(folder / "router", [self.prefill], self.decoders, *flags)

    def forget(self):
        """Leaves KV only in the store, as if other requests had taken the servers' memory."""
        for server in self.servers:
            server.forget()

    def count(self, name):
        return [server.stat(name) for server in self.servers]

    def computed_by_decoders(self):
        """The prompts' tokens that the decode servers have computed. A fetch leaves them one."""
        return sum(
            server.metric("prompt_tokens_total") - server.metric("prompt_tokens_cached_total")
            for server in self.decoders
        )

    def files(self):
        return set(self.store.rglob("*.safetensors"))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Prefill is chunked. The second decode server has pages of another size, and few of them."""
    folder = tmp_path_factory.mktemp("cluster")
    options = {"store": folder / "store", "store_block_tokens": BLOCK, "timeout_seconds": LIMIT}
    producer, consumer = (connector_flag(role, **options) for role in ("producer", "consumer"))
    chunked = "--max-num-batched-tokens=48", "--max-num-seqs=8"
    with (
        Server(folder / "prefill", producer, *chunked) as prefill,
        Server(folder / "decode0", consumer) as first,
        Server(folder / "decode1", consumer, block_size=64, room=256) as second,
    ):
        yield Cluster(prefill.ready(), [first.ready(), second.ready()], options["store"])


def at_once(function, *arguments):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, *arguments))


def growth(after, before):
    return [new - old for new, old in zip(after, before, strict=True)]


def hand_over(prefill, decoder, prompt, tokens=6, **fields):
    """Does the router's work. Returns the prefill server's answer and the decode server's."""
    first = prefill.ask(prompt, 1, **OFFER, **fields)
    return first, decoder.ask(prompt, tokens, kv_transfer_params=first.params, **fields)


@pytest.mark.parametrize("path", ["prefill", "decode"])
def test_chats_get_a_single_servers_tokens(cluster, single, path, tmp_path):
    chats, earlier = [[], []], [0, 0]
    with cluster.router(tmp_path, "--path", path) as router:
        router.ready()
        for turn in range(3):
            for number, chat in enumerate(chats):
                chat.append(question(f"{path} {number} {turn}", facts=3))
            cluster.forget()
            read, computed = cluster.count("bytes_read"), cluster.computed_by_decoders()
            answers = at_once(lambda n: router.ask(chats[n], cache_salt=f"{path} {n}"), [0, 1])
            stored = [tokens // BLOCK * BLOCK for tokens in earlier]
            for chat, answer, least in zip(chats, answers, stored, strict=True):
                answer.check(single.ask(chat))
                # Through the router, this is what the prefill server did not have to compute.
                assert answer.cached >= least and answer.headers["X-Hetccl-Path"] == path
                chat.append({"role": "assistant", "content": answer.text})
            assert cluster.computed_by_decoders() - computed == len(chats)
            # Only the path's own side has read the store.
            read = growth(cluster.count("bytes_read"), read)
            own, other = (read[0], sum(read[1:]))[:: 1 if path == "prefill" else -1]
            assert own >= sum(stored) * TOKEN_BYTES and other == 0
            earlier = [answer.prompt_tokens for answer in answers]


@pytest.mark.parametrize("which", [0, 1])
def test_only_what_a_decoder_lacks_is_sent_and_what_it_generates_is_stored(cluster, single, which):
    decoder, prompt = cluster.decoders[which], token_ids(f"lacks {which}", 59)
    _, answer = hand_over(cluster.prefill, decoder, prompt)
    answer.check(single.ask(prompt))
    # The second block is whole only with the generated tokens.
    longer = prompt + answer.tokens + token_ids("more", 10)
    wait_until(lambda: not decoder.stat("transfers"), "the decoder's save")
    cluster.prefill.forget()
    fetched = decoder.stat("bytes_received")
    first, answer = hand_over(cluster.prefill, decoder, longer)
    answer.check(single.ask(longer))
    assert first.cached == 2 * BLOCK
    assert answer.cached == len(longer) - 1
    assert 0 < decoder.stat("bytes_received") - fetched <= BLOCK * TOKEN_BYTES


def test_a_preempted_request_goes_on_from_the_store(cluster, single):
    """Two prompts fill the small server's four pages, so one must give way to the other."""
    prefill, small = cluster.prefill, cluster.decoders[1]
    prompts = [token_ids(f"preempted {n}", 125) for n in range(2)]
    cluster.forget()
    offers = [prefill.ask(prompt, 1, **OFFER).params for prompt in prompts]
    wait_until(lambda: prefill.stat("transfers") == 2, "all but the offers to end")
    preemptions, read = small.metric("num_preemptions_total"), small.stat("bytes_read")
    with ThreadPoolExecutor() as pool:
        # This holds the first request back until both have their pages.
        prefill.signal(signal.SIGSTOP)
        try:
            asked = [
                pool.submit(small.ask, prompt, 8, kv_transfer_params=offer)
                for prompt, offer in zip(prompts, offers, strict=True)
            ]
            wait_until(lambda: small.stat("transfers") == 2, "both fetches to start")
        finally:
            prefill.signal(signal.SIGCONT)
        for future, prompt in zip(asked, prompts, strict=True):
            future.result().check(single.ask(prompt, 8))
    assert small.stat("bytes_read") > read
    wait_until(lambda: small.metric("num_preemptions_total") > preemptions, "the metric")


def test_a_frozen_prefill_server_holds_up_only_its_own_request(cluster, single):
    prefill, decoder = cluster.prefill, cluster.decoders[0]
    stuck, other = token_ids("stuck", 20), token_ids("other", 9)
    cluster.forget()
    params = prefill.ask(stuck, 1, **OFFER).params
    prefill.signal(signal.SIGSTOP)
    try:
        client = http.client.HTTPConnection(decoder.url.removeprefix("http://"))
        body = json.dumps({"prompt": stuck, "kv_transfer_params": params})
        client.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        wait_until(lambda: decoder.stat("transfers"), "the fetch to start")
        decoder.ask(other, 2).check(single.ask(other, 2))
        # The client gives up, and its request's blocks are freed.
        client.close()
        decoder.forget()
    finally:
        prefill.signal(signal.SIGCONT)
    prefill.forget()


@pytest.mark.parametrize("path", ["prefill", "decode"])
def test_a_damaged_block_is_computed_and_stored_again(cluster, single, path):
    decoder, prompt = cluster.decoders[0], token_ids(f"damaged {path}", 3 * BLOCK + 5)
    workers = decoder.ask([0], 1, kv_transfer_params={"describe": True}).params["workers"]
    params = {"do_remote_decode": True, "read_via": workers if path == "decode" else []}
    files = []
    cluster.forget()
    for blocks in (1, 2, 3):
        known = cluster.files()
        cluster.prefill.ask(prompt[: blocks * BLOCK + 1], 1)
        wait_until(lambda: not cluster.prefill.stat("transfers"), "the save")
        files += cluster.files() - known
    [_, middle, _] = files
    data = bytearray(middle.read_bytes())
    data[len(data) // 2] ^= 0x40
    middle.write_bytes(data)

    corrupt, expected = cluster.count("blocks_corrupt"), single.ask(prompt)
    for _ in ("damaged", "mended"):
        cluster.forget()
        first = cluster.prefill.ask(prompt, 1, kv_transfer_params=params)
        decoder.ask(prompt, kv_transfer_params=first.params).check(expected)
    assert growth(cluster.count("blocks_corrupt"), corrupt) == [
        path == "prefill",
        path == "decode",
        0,
    ]
    assert first.cached == 3 * BLOCK and middle.read_bytes() != data


def test_two_salts_share_no_block(cluster):
    prefill, decoder, prompt = cluster.prefill, cluster.decoders[0], token_ids("salts", 70)

    def cached(**salt):
        answer = prefill.ask(prompt, 1, **salt)
        cluster.forget()
        return answer.cached

    salts = [{"cache_salt": "one"}, {"cache_salt": "two"}, {}]
    assert [cached(**salt) for salt in salts * 2] == [0, 0, 0, 64, 64, 64]
    # Nor can one tenant fetch another's offer.
    params = prefill.ask(prompt, 1, cache_salt="one", **OFFER).params
    assert decoder.ask(prompt, 1, cache_salt="three", kv_transfer_params=params).cached == 0
    cluster.forget()


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": "7"},
        {"tokens": 10**15},
        {"workers": []},
        {"workers": ["nonsense"]},
        {"nonce": None},
    ],
    ids=str,
)
def test_a_request_with_bad_params_is_computed(cluster, single, change):
    decoder, prompt = cluster.decoders[0], token_ids(f"bad {change}", 9)
    params = cluster.prefill.ask(prompt, 1, **OFFER).params
    cluster.decoders[1].ask(prompt, 1, kv_transfer_params=params)
    bad = params | {"offered": params["offered"] | change}
    decoder.ask(prompt, 2, kv_transfer_params=bad).check(single.ask(prompt, 2))


def test_a_long_request_id_is_saved_and_loaded_like_any_other(cluster):
    prompt = token_ids("long id", BLOCK + 1)
    for cached in (0, BLOCK):
        assert cluster.prefill.ask(prompt, 1, request_id="x" * 2000).cached == cached
        cluster.prefill.forget()


def test_the_router_passes_on_streams_samples_batches_and_refusals(cluster, single, tmp_path):
    prompt = token_ids("stream", 20)
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 0}
    text = single.call("/v1/completions", body)["choices"][0]["text"]
    with cluster.router(tmp_path) as router:
        assert router.ready().call("/v1/models")["data"][0]["id"] == "smol"
        streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
        with router.open("/v1/completions", streamed) as reply:
            *events, last = reply.read().decode().split("data: ")[1:]
        assert last.strip() == "[DONE]" and reply.headers["X-Hetccl-Prefill"] == "0"
        assert "".join(c["text"] for event in events for c in json.loads(event)["choices"]) == text
        for several in (
            {"n": 2, "temperature": 1, "top_p": 1.0, "seed": 1},
            {"prompt": [prompt] * 2},
        ):
            assert len(router.call("/v1/completions", body | several)["choices"]) == 2
        with pytest.raises(urllib.error.HTTPError, match="400"):
            router.call("/v1/completions", body | {"temperature": -1})
    cluster.forget()


def test_a_decoder_is_frozen_killed_and_restarted(cluster, single, tmp_path):
    prefill, victim = cluster.prefill, cluster.decoders[0]

    def decoder_of(seed):
        prompt = token_ids(f"faults {seed}", 20)
        answer = router.ask(prompt, 3)
        answer.check(single.ask(prompt, 3))
        return int(answer.headers["X-Hetccl-Decode"])

    with cluster.router(tmp_path) as router, ThreadPoolExecutor() as pool:
        assert router.ready() and decoder_of("first") == 0
        prefill.forget()
        victim.signal(signal.SIGSTOP)
        try:
            waiting = pool.submit(decoder_of, "frozen")
            wait_until(lambda: prefill.stat("transfers"), "an offer")
            assert decoder_of("beside") == 1
            assert not waiting.done()
        finally:
            victim.kill()
        assert waiting.result() == 1
        assert router.sees() == [True, False, True]
        # This spares the later tests the rest of the abandoned offer's lease.
        prefill.each_worker("cancel_transfers")
        victim.start()
        assert router.ready() and decoder_of("restarted") == 0
        assert victim.metric("prompt_tokens_cached_total") == 19


def test_prefill_at_tensor_parallel_3_with_decode_at_1(cluster, single, tmp_path):
    flag = connector_flag("both", store=cluster.store, store_block_tokens=BLOCK)
    with Server(tmp_path / "log", flag, "--tensor-parallel-size=3", block_size=128) as wide:
        prompt, decoder = token_ids("wide", 77), cluster.decoders[1]
        _, answer = hand_over(wide.ready(), decoder, prompt)
        answer.check(single.ask(prompt))
        assert answer.cached == 76
        # What three workers stored, one reads. And what one offers, three fetch.
        wide.forget()
        first, answer = hand_over(cluster.prefill, wide, prompt)
        answer.check(single.ask(prompt))
        assert (first.cached, answer.cached) == (64, 76)


@pytest.mark.exhaustive
def test_offers_of_a_server_that_abandons_them_or_dies(cluster, single, tmp_path):
    decoder, prompts = cluster.decoders[0], [token_ids(f"lost {n}", 40) for n in range(2)]
    with Server(tmp_path / "log", connector_flag("producer", lease_seconds=1)) as prefill:
        prefill.ready().ask(prompts[0], 1, **OFFER)
        prefill.forget()
        params = prefill.ask(prompts[1], 1, **OFFER).params
    decoder.ask(prompts[1], kv_transfer_params=params).check(single.ask(prompts[1]))


@pytest.mark.exhaustive
def test_asynchronous_scheduling_and_data_parallelism(single, tmp_path):
    """vLLM schedules asynchronously on GPUs. The stored blocks here do not divide the pages."""
    options = {"store": tmp_path / "store", "store_block_tokens": 24}
    producer = connector_flag("producer", **options), "--no-enable-prefix-caching"
    consumer = connector_flag("consumer", **options), "--data-parallel-size=2"
    # This setting, whatever its value, lets both engines use one NUMA node.
    one_node = {"VLLM_CPU_SIM_MULTI_NUMA": "0"}
    prompts = [token_ids("parallel", 100)[:length] for length in (1, 24, 25, 49, 96, 100)]
    with (
        Server(tmp_path / "prefill", *producer, "--async-scheduling") as prefill,
        Server(tmp_path / "decode", *consumer, "--api-server-count=1", **one_node) as decoder,
        Router(tmp_path / "router", [prefill.ready()], [decoder.ready()]) as router,
    ):
        for _ in ("computed", "stored"):
            for answer, prompt in zip(at_once(router.ready().ask, prompts), prompts, strict=True):
                answer.check(single.ask(prompt))
            prefill.forget()
        assert answer.cached == 96 and decoder.metric("prompt_tokens_cached_total")


@pytest.mark.exhaustive
def test_a_crowd_of_requests_with_shared_prefixes_leaks_no_block(cluster, single, tmp_path):
    choose, stems = random.Random(0), [token_ids(f"stem {n}", 160) for n in range(3)]
    lengths = [1, 31, 32, 33, 63, 64, 65, 96, 127, 128, 129, 160]
    prompts = [choose.choice(stems)[:length] for length in lengths * 2]
    choose.shuffle(prompts)
    expected = at_once(single.ask, prompts)

    def ask_after_an_impatient_client(prompt):
        client = http.client.HTTPConnection(router.url.removeprefix("http://"))
        client.request("POST", "/v1/completions", json.dumps({"prompt": prompt}))
        answer = router.ask(prompt)
        client.close()
        return answer

    with cluster.router(tmp_path) as router:
        router.ready()
        for ask in (router.ask, ask_after_an_impatient_client):
            for answer, right in zip(at_once(ask, prompts), expected, strict=True):
                answer.check(right)
            cluster.forget()
    wait_until(
        lambda: all(each.each_worker("transfers_remembered") == [[]] for each in cluster.servers),
        "the workers to forget every transfer",
    )
