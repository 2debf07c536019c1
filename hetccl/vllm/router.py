"""An HTTP server that takes each completion to a prefill server, and then to a decode server."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import AsyncIterator, Awaitable, Mapping
from typing import Any, TypeVar

import aiohttp
from aiohttp import web

from ..common.log import log, warn_once
from .bodies import can_use_offer, length_of
from .fleet import Fleet, NoServerError, Server, now
from .params import Description, Params

T = TypeVar("T")

_LONGEST_BODY = 256 << 20
_RETRY_SECONDS = 0.5
_PASSED_HEADERS = (
    "Authorization", "X-Request-Id", "X-Session-ID", "X-Vllm-Priority", "traceparent", "tracestate",
)  # fmt: skip
# A prefill server computes the prompt, and one token that nobody reads.
_FOR_PREFILL = {"max_tokens": 1, "stream": False, "n": 1}
_NOT_FOR_PREFILL = ("max_completion_tokens", "min_tokens", "stream_options")
_PROBE = {"prompt": [0], "max_tokens": 1, "kv_transfer_params": {"describe": True}}


class _ServerFailedError(Exception):
    """A server died, fell silent or had an error of its own, so another may do better."""


class _NoRetryLeftError(Exception):
    """So many servers have failed while they had a request that it may be the cause."""


class _Attempts:
    """The servers that have failed one request, which may be moved `retries` times."""

    def __init__(self, retries: int) -> None:
        self.failed: list[Server] = []
        self._retries_left = retries

    def note_failure(self, server: Server, error: _ServerFailedError) -> None:
        self.failed.append(server)
        # A request cannot have harmed a server that it never reached.
        if not isinstance(error.__cause__, aiohttp.ClientConnectorError):
            if not self._retries_left:
                raise _NoRetryLeftError(error)
            self._retries_left -= 1


class Router:
    """Routes requests, and watches the servers.

    A server may be silent for `patience` seconds, and a request may be moved `retries` times.
    """

    def __init__(self, fleet: Fleet, patience: float, retries: int) -> None:
        self._fleet, self._patience, self._retries = fleet, patience, retries
        self.app = web.Application(client_max_size=_LONGEST_BODY)
        self.app.cleanup_ctx.append(self._connections)
        self.app.router.add_post("/v1/completions", self._complete)
        self.app.router.add_post("/v1/chat/completions", self._complete)
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_get("/health", self._health)

    async def _connections(self, app: web.Application) -> AsyncIterator[None]:
        # A server may close an idle connection just as it is reused, which would look like a death.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        no_limit = aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(connector=connector, timeout=no_limit) as self._session:
            servers = self._fleet.prefill + self._fleet.decode
            watchers = [asyncio.create_task(self._watch(server)) for server in servers]
            yield
            for watcher in watchers:
                watcher.cancel()

    async def _watch(self, server: Server) -> None:
        """Asks a quiet server for one token. vLLM's /health would not notice a frozen engine."""
        while True:
            is_quiet = now() - server.heard_at > self._patience / 4
            if is_quiet or server.is_suspect or not server.description:
                asked_at, server.is_suspect = now(), False
                try:
                    description = await asyncio.wait_for(self._probe(server), self._patience)
                    self._fleet.mark_up(server, description)
                except asyncio.TimeoutError:
                    # A busy server may keep the probe in its queue while it answers others.
                    if server.heard_at < asked_at:
                        self._give_up(server)
                except aiohttp.ClientError as error:
                    self._fleet.mark_down(server, str(error))
                    # A host that has lost its power or its network closes no connection.
                    if now() - server.heard_at > self._patience:
                        self._give_up(server)
                except ValueError as error:
                    warn_once(f"{server.url} cannot be used: {error}")
                    self._fleet.mark_down(server, str(error))
            await asyncio.sleep(_RETRY_SECONDS)

    def _give_up(self, server: Server) -> None:
        self._fleet.mark_down(server, f"it was silent for {self._patience:g} s")
        for call in server.calls:
            call.cancel()

    async def _probe(self, server: Server) -> Description:
        key = os.environ.get("VLLM_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        url = f"{server.url}/v1/completions"
        async with self._session.post(url, json=_PROBE, headers=headers) as reply:
            if not reply.ok:
                cure = "; set VLLM_API_KEY for the router" if reply.status == 401 else ""
                raise ValueError(f"it answers {reply.status} {reply.reason}{cure}")
            params = _params_in(await reply.json())
        if params is None:
            raise ValueError("it has no HetcclConnector; see its --kv-transfer-config")
        description = Description.model_validate(params)
        is_prefill = server in self._fleet.prefill
        if not (description.is_producer if is_prefill else description.is_consumer):
            role = "kv_producer" if is_prefill else "kv_consumer"
            raise ValueError(f"its kv_role must be {role} or kv_both")
        return description

    async def _health(self, request: web.Request) -> web.Response:
        state = {
            role: {server.url: server.description is not None for server in servers}
            for role, servers in (("prefill", self._fleet.prefill), ("decode", self._fleet.decode))
        }
        return web.json_response(state, status=200 if any(state["decode"].values()) else 503)

    async def _models(self, request: web.Request) -> web.StreamResponse:
        for server in self._fleet.decode:
            if server.description:
                try:
                    return await self._relay(request, server, None, {})
                except _ServerFailedError:
                    continue
        return _error(503, "no decode server is up")

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        try:
            body = json.loads(await request.read())
        except (ValueError, RecursionError) as error:
            return _error(400, f"the body is not JSON: {error}")
        if not isinstance(body, dict):
            return _error(400, "the body is not a JSON object")
        # These name addresses that the servers would connect to, so only the router may give them.
        body.pop("kv_transfer_params", None)
        if isinstance(body.get("vllm_xargs"), dict):
            body["vllm_xargs"].pop("kv_transfer_params", None)
        try:
            return await self._route(request, body)
        except _NoRetryLeftError as error:
            why = f"a server failed while it had the request ({error}), and --retries is used up"
            log.warning("hetccl: a request is not moved again, in case it is the cause: %s", why)
            response = _error(502, why)
            # OpenAI's clients would otherwise send the request again by themselves.
            response.headers["X-Should-Retry"] = "false"
            return response

    async def _route(self, request: web.Request, body: dict[str, Any]) -> web.StreamResponse:
        length, attempts, why = length_of(body), _Attempts(self._retries), "no decode server is up"
        while True:
            try:
                async with self._fleet.decoder(length, attempts.failed) as decoder:
                    params, route = await self._prefill(request, body, length, decoder, attempts)
                    route["X-Hetccl-Decode"] = str(self._fleet.decode.index(decoder))
                    return await self._relay(request, decoder, body | params, route)
            except NoServerError:
                return _error(503, why)
            except _ServerFailedError as error:
                attempts.note_failure(decoder, error)
                why = f"no other decode server is up, and the last one failed: {error}"

    async def _prefill(
        self,
        request: web.Request,
        body: dict[str, Any],
        length: int,
        decoder: Server,
        attempts: _Attempts,
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns what to add to the decoder's request, and the headers that say who prefilled."""
        if not can_use_offer(body):
            return {}, {}
        while True:
            async with self._fleet.prefiller(length, decoder, attempts.failed) as chosen:
                if chosen is None:
                    warn_once("with no prefill server up, decode servers compute their own prompts")
                    return {}, {}
                server, reader = chosen
                via = reader.description.workers if reader is decoder and reader.description else []
                try:
                    params = await self._ask_for_offer(request, server, body, via)
                except _ServerFailedError as error:
                    attempts.note_failure(server, error)
                    continue
            if params is None:
                return {}, {}
            return {"kv_transfer_params": params}, {
                "X-Hetccl-Prefill": str(self._fleet.prefill.index(server)),
                "X-Hetccl-Path": "decode" if via else "prefill",
            }

    async def _ask_for_offer(
        self, request: web.Request, server: Server, body: dict[str, Any], via: list[str]
    ) -> Any:
        """The params of a prefill server's reply. If it refuses, the decode server will say why."""
        short = {name: value for name, value in body.items() if name not in _NOT_FOR_PREFILL}
        short["kv_transfer_params"] = Params(do_remote_decode=True, read_via=via).model_dump()
        async with await self._send(request, server, short | _FOR_PREFILL) as reply:
            if not reply.ok:
                return None
            answer = await self._await(server, reply.json())
        server.heard_at = now()
        return _params_in(answer)

    async def _relay(
        self, request: web.Request, server: Server, body: Any, headers: Mapping[str, str]
    ) -> web.StreamResponse:
        """Passes a reply on as it comes. Until its first bytes, another server can take over."""
        async with await self._send(request, server, body) as reply:
            data = await self._await(server, reply.content.readany())
            response = web.StreamResponse(status=reply.status, headers=headers)
            response.headers["Content-Type"] = reply.headers.get("Content-Type", "text/plain")
            try:
                await response.prepare(request)
                while data:
                    # Headers, refusals and the list of models come even while the engine is frozen.
                    if reply.ok and body is not None:
                        server.heard_at = now()
                    await response.write(data)
                    data = await self._await(server, reply.content.readany())
            except (_ServerFailedError, ConnectionError):
                # To end the reply in the usual way would pass it off as whole.
                if request.transport:
                    request.transport.abort()
            return response

    async def _send(self, request: web.Request, server: Server, body: Any) -> Any:
        headers = {
            name: request.headers[name] for name in _PASSED_HEADERS if name in request.headers
        }
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            # The failure to send it would be taken for the server's.
            raise web.HTTPBadRequest(text=f"the headers {', '.join(headers)} must be plain ASCII")
        url = server.url + request.path
        call = self._session.request(request.method, url, json=body, headers=headers)
        reply = await self._await(server, call)
        if reply.status >= 500 and reply.status != 501:
            reply.close()
            # The fault may lie with the request, so the watcher decides whether the server is down.
            server.is_suspect = True
            log.warning("hetccl: %s answered %s %s", server.url, reply.status, reply.reason)
            raise _ServerFailedError(f"{reply.status} {reply.reason}")
        return reply

    async def _await(self, server: Server, awaited: Awaitable[T]) -> T:
        """Waits for something from `server`, unless the server dies or falls silent."""
        call: Any = asyncio.ensure_future(awaited)
        server.calls.add(call)
        try:
            await asyncio.wait([call])
        finally:
            server.calls.remove(call)
            call.cancel()
        if call.cancelled():
            raise _ServerFailedError("it fell silent")
        try:
            result: T = call.result()
        except (aiohttp.ClientError, ValueError) as error:
            self._fleet.mark_down(server, str(error))
            raise _ServerFailedError(type(error).__name__) from error
        return result


def _params_in(reply: Any) -> Any:
    return reply.get("kv_transfer_params") if isinstance(reply, dict) else None


def _error(status: int, message: str) -> web.Response:
    """An error in the form of OpenAI's."""
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


def serve(router: Router, host: str, port: int) -> None:
    """Runs a router until SIGINT or SIGTERM. A client that hangs up cancels its request."""
    web.run_app(router.app, host=host, port=port, handler_cancellation=True)
