"""The router, in front of imitations of servers."""

import asyncio
import contextlib

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from hetccl.vllm.fleet import Fleet, now
from hetccl.vllm.router import Router

PATIENCE = 10_000


class Imitation:
    """Records its requests, and answers them once `gate` is open. `fault` spoils the answers."""

    def __init__(self, name, room):
        self.name, self.room, self.fault = name, room, None
        self.requests, self.probes, self.gate = [], 0, asyncio.Event()
        self.gate.set()
        self.app = web.Application()
        self.app.router.add_post("/v1/completions", self.complete)
        self.app.router.add_get("/v1/models", self.models)

    async def models(self, request):
        return web.json_response({"data": []})

    async def complete(self, request):
        body = await request.json()
        params = body.get("kv_transfer_params", {})
        if params.get("describe"):
            self.probes += 1
            if self.fault == "unreachable":
                request.transport.close()
            if self.fault == "frozen":
                await self.gate.wait()
            flags = dict.fromkeys(["has_store", "is_producer", "is_consumer"], True)
            description = {"workers": [self.name], "room": self.room, **flags}
            return web.json_response({"kv_transfer_params": description})
        self.requests.append(body)
        self.headers = request.headers
        if body.get("temperature") == -1:
            raise web.HTTPBadRequest
        if body.get("crashes") in ("any", "decode" if "from" in params else "prefill"):
            self.fault = "unreachable"
            request.transport.close()
        await self.gate.wait()
        if self.fault == "error":
            raise web.HTTPInternalServerError
        if self.fault == "cut":
            response = web.StreamResponse()
            await response.prepare(request)
            await response.write(b"data: half")
            request.transport.close()
            return response
        return web.json_response({"by": self.name, "kv_transfer_params": {"from": self.name}})


def routed(prefill=1, decode=2, room=1000, most_tokens=1000, retries=1):
    """Runs a test with a client of a router, the router's fleet, and the servers."""

    async def run(test):
        servers = [Imitation(f"server{number}", room) for number in range(prefill + decode)]
        async with contextlib.AsyncExitStack() as stack:
            started = [await stack.enter_async_context(TestServer(each.app)) for each in servers]
            for server, listener in zip(servers, started, strict=True):
                server.stop = listener.close
            urls = [str(each.make_url("")) for each in started]
            fleet = Fleet(urls[:prefill], urls[prefill:], "auto", 1000, most_tokens)
            client = TestClient(
                TestServer(Router(fleet, PATIENCE, retries).app), timeout=aiohttp.ClientTimeout()
            )
            await stack.enter_async_context(client)
            await until(lambda: all(each.description for each in fleet.prefill + fleet.decode))
            await test(client, fleet, *servers)

    return lambda test: lambda: asyncio.run(run(test))


async def until(is_true):
    for _ in range(12_000):
        if is_true():
            return
        await asyncio.sleep(0.005)
    pytest.fail("waited in vain")


def ask(client, tokens=10, **fields):
    async def call():
        reply = await client.post("/v1/completions", json={"prompt": [7] * tokens, **fields})
        return reply.status, await reply.json(), reply.headers

    return asyncio.create_task(call())


def skip_ahead(seconds):
    loop = asyncio.get_running_loop()
    loop.time = lambda earlier=loop.time: earlier() + seconds


@routed()
async def test_a_request_is_shortened_for_prefill_and_loses_its_own_params(client, _, p, d, other):
    own = {"max_tokens": 9, "min_tokens": 3, "n": 2, "cache_salt": "salt"}
    await ask(client, 2, kv_transfer_params={"read_via": ["elsewhere"]}, **own)
    [short], [whole] = p.requests, d.requests
    assert short.pop("kv_transfer_params")["read_via"] == []
    assert short == {
        "prompt": [7, 7],
        "max_tokens": 1,
        "n": 1,
        "stream": False,
        "cache_salt": "salt",
    }
    assert whole == {"prompt": [7, 7], **own, "kv_transfer_params": {"from": p.name}}


@routed()
async def test_reads_are_spread_over_all_the_servers(client, fleet, prefill, *decoders):
    prefill.gate.clear()
    asked = [ask(client) for _ in range(6)]
    await until(lambda: len(prefill.requests) == 6)
    readers = sorted(body["kv_transfer_params"]["read_via"] for body in prefill.requests)
    assert readers == [[]] * 2 + [["server1"]] * 2 + [["server2"]] * 2
    prefill.gate.set()
    await asyncio.gather(*asked)
    assert [len(each.requests) for each in decoders] == [3, 3]
    await until(lambda: not any(s.tokens or s.read_queue for s in fleet.prefill + fleet.decode))


@routed(decode=1, room=25)
async def test_requests_wait_in_order_for_room(client, fleet, prefill, decoder):
    decoder.gate.clear()
    asked = []
    for waiting, tokens in enumerate([20, 24, 1]):
        asked.append(ask(client, tokens))
        # The second waits for room, and the third behind it, although it would fit.
        queue = fleet._decode_queue
        await until(lambda: [decoder.requests, queue.locked(), queue._waiters][waiting])  # noqa: B023
    assert len(decoder.requests) == 1
    decoder.gate.set()
    await asyncio.gather(*asked)
    assert [len(body["prompt"]) for body in decoder.requests] == [20, 24, 1]


@routed(prefill=2, decode=1, most_tokens=5)
async def test_a_full_prefill_server_gets_no_more(client, fleet, first, second, decoder):
    first.gate.clear(), second.gate.clear()
    asked = [ask(client) for _ in range(3)]
    await until(lambda: first.requests and second.requests and fleet._prefill_queue.locked())
    second.gate.set()
    await until(lambda: len(decoder.requests) == 2)
    first.gate.set()
    await asyncio.gather(*asked)
    assert (len(first.requests), len(second.requests)) == (1, 2)


@routed()
async def test_a_silent_servers_requests_are_moved_and_it_is_used_again(client, fleet, p, a, b):
    a.fault = "frozen"
    a.gate.clear()
    asked = ask(client)
    await until(lambda: a.requests)
    skip_ahead(PATIENCE / 2)
    others = fleet.prefill[0], fleet.decode[1]
    await until(lambda: a.probes == 2 and all(now() - each.heard_at < 1000 for each in others))
    assert not asked.done()
    skip_ahead(PATIENCE)
    assert (await asked)[1]["by"] == b.name and not fleet.decode[0].description
    a.gate.set()
    await until(lambda: fleet.decode[0].description)
    assert (await ask(client))[1]["by"] == a.name


@routed(decode=1, room=25)
async def test_a_request_that_can_never_fit_holds_up_no_other(client, fleet, prefill, decoder):
    decoder.gate.clear()
    asked = []
    for tokens in (20, 26, 5):
        asked.append(ask(client, tokens))
        await until(lambda: len(decoder.requests) == len(asked))
    decoder.gate.set()
    await asyncio.gather(*asked)


@routed()
async def test_the_requests_of_a_host_that_has_vanished_are_moved(client, fleet, p, a, b):
    """New connections fail at once, but nothing closes the old ones."""
    a.gate.clear()
    asked = ask(client)
    await until(lambda: a.requests)
    a.fault = "unreachable"
    skip_ahead(PATIENCE * 2)
    await until(asked.done)
    assert (await asked)[1]["by"] == b.name
    a.gate.set()


@routed(decode=1)
async def test_only_tokens_show_that_an_engine_runs(client, fleet, *servers):
    def heard():
        return [server.heard_at for server in fleet.prefill + fleet.decode]

    before = heard()
    assert (await client.get("/v1/models")).status == 200
    assert (await client.post("/v1/completions", json={"temperature": -1})).status == 400
    assert heard() == before
    await ask(client)
    assert all(new > old for new, old in zip(heard(), before, strict=True))


@routed(decode=1)
async def test_headers_are_passed_on_and_a_bad_one_harms_no_server(client, fleet, *servers):
    passed = {"Authorization": "Bearer key", "X-Vllm-Priority": "3", "traceparent": "00-1-2-01"}
    await client.post("/v1/completions", json={}, headers=passed | {"Cookie": "a=b"})
    for server in servers:
        assert {name: server.headers[name] for name in passed} == passed
        assert "Cookie" not in server.headers
    reader, writer = await asyncio.open_connection(client.host, client.port)
    writer.write(b"GET /v1/models HTTP/1.1\r\nHost: a\r\nX-Request-Id: \xff\r\n\r\n")
    assert b" 400 " in await reader.readline()
    writer.close()
    assert all(server.description for server in fleet.prefill + fleet.decode)


@pytest.mark.parametrize("retries", [0, 1, 2])
@pytest.mark.parametrize("crashes", ["prefill", "decode", "any"])
def test_a_request_that_crashes_engines_leaves_the_others_up(crashes, retries):
    @routed(prefill=3, decode=4, retries=retries)
    async def check(client, fleet, *servers):
        status, reply, headers = await ask(client, crashes=crashes)
        assert (status, headers["X-Should-Retry"]) == (502, "false")
        assert "--retries" in reply["error"]["message"]
        assert sum(server.fault == "unreachable" for server in servers) == 1 + retries
        assert (await ask(client))[0] == 200

    check()


@routed(prefill=2, decode=3, retries=0)
async def test_servers_that_were_already_dead_use_up_no_retry(client, fleet, *servers):
    for number in (0, 2, 3):
        await servers[number].stop()
    _, reply, headers = await ask(client)
    assert (reply["by"], headers["X-Hetccl-Prefill"]) == ("server4", "1")


@routed(retries=3)
async def test_each_server_is_tried_once(client, fleet, prefill, first, second):
    prefill.fault = first.fault = "error"
    _, reply, headers = await ask(client)
    assert reply["by"] == second.name and "X-Hetccl-Prefill" not in headers
    assert "kv_transfer_params" not in second.requests[0]
    second.fault = "error"
    status, reply, _ = await ask(client)
    assert status == 503 and "500 Internal Server Error" in reply["error"]["message"]
    assert len(prefill.requests) == len(first.requests) == len(second.requests) == 2


@routed(decode=1)
async def test_a_reply_that_is_cut_short_does_not_look_whole(client, fleet, prefill, decoder):
    decoder.fault = "cut"
    with contextlib.suppress(aiohttp.ClientPayloadError):
        # If the router sees the cut before the first bytes, it has no other server to try.
        assert (await ask(client))[0] == 503


@routed()
async def test_bad_bodies_are_refused(client, fleet, *servers):
    for data in (b"", b"\xff", b"[1]", b"[" * 100_000):
        assert (await client.post("/v1/completions", data=data)).status == 400
    assert not any(server.requests for server in servers)
    for prompt in (None, [], {}, 5, [[]], ""):
        assert (await client.post("/v1/completions", json={"prompt": prompt})).status == 200
