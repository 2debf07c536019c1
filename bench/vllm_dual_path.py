"""Times DualPath against reading through the prefill server alone, with real vLLM servers.

    python bench/vllm_dual_path.py                  # in an environment that has vLLM

One prefill server and two decode servers run on this host. Each request is a stored context and a
few new tokens, and all are sent at once. Each server's reads of the store are slowed to --rate, so
that storage is the limit; the last row, with no such limit, shows whether it was. Arguments that
this program does not know go to `vllm serve`.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from hetccl import kv

HOST, NEW_TOKENS = "127.0.0.1", 8


class Throttle:
    """Methods that vLLM adds to each worker."""

    def limit_reads(self, bytes_per_second: str) -> None:
        load = vars(self).setdefault("_unlimited_load", kv.BlockStore.load)

        def limited(store: kv.BlockStore, *arguments: Any, **named: Any) -> Any:
            start, before = time.monotonic(), store.stats()["bytes_read"]
            count = load(store, *arguments, **named)
            seconds = (store.stats()["bytes_read"] - before) / float(bytes_per_second)
            time.sleep(max(0, start + seconds - time.monotonic()))
            return count

        kv.BlockStore.load = limited  # type: ignore[assignment]


def call(url: str, body: Any = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = Request(url, data, {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=1200) as reply:
        return json.loads(reply.read() or "null")


@contextmanager
def serving(command: Sequence[str], port: int, folder: Path) -> Iterator[str]:
    """Runs a server until the block ends, and gives its URL once it answers."""
    log, url = folder / f"{port}.log", f"http://{HOST}:{port}"
    with log.open("w") as file:
        command = [sys.executable, "-m", *command, f"--host={HOST}", f"--port={port}"]
        process = subprocess.Popen(command, stdout=file, stderr=file)
    try:
        while process.poll() is None:
            with suppress(OSError):
                health = call(f"{url}/health") or {}
                if all(up for servers in health.values() for up in servers.values()):
                    break
            time.sleep(0.5)
        else:
            sys.exit(f"{log.read_text()[-5000:]}\nthe server on port {port} has ended")
        yield url
    finally:
        process.terminate()
        process.wait()


def complete_all(url: str, prompts: list[list[int]]) -> list[list[int]]:
    def complete(prompt: list[int]) -> Any:
        body = {"prompt": prompt, "max_tokens": 2, "temperature": 0, "return_token_ids": True}
        return call(f"{url}/v1/completions", body)["choices"][0]["token_ids"]

    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(complete, prompts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=12)
    parser.add_argument("--context", type=int, default=512, help="stored tokens in each request")
    parser.add_argument("--rate", type=float, default=4, help="each server's reads, in MB/s")
    parser.add_argument("--port", type=int, default=18700, help="the first of four ports")
    flags, extra = parser.parse_known_args()
    os.environ.update(
        HETCCL_SECRET=secrets.token_hex(),
        VLLM_SERVER_DEV_MODE="1",
        VLLM_NO_USAGE_STATS="1",
        PYTHONPATH=os.pathsep.join([str(Path(__file__).parent), *sys.path[1:]]),
    )
    length = flags.context + NEW_TOKENS
    prompts = [random.Random(n).choices(range(100, 40000), k=length) for n in range(flags.requests)]

    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        options = {"store": str(folder / "store"), "timeout_seconds": 1200, "lease_seconds": 1200}
        connector = {"kv_connector": "HetcclConnector", "kv_role": "kv_both"}
        serve = [
            "vllm.entrypoints.cli.main", "serve", flags.model, "--dtype=float32", "--enforce-eager",
            # So that every run reads the store, as when the chats exceed the servers' memory.
            "--no-enable-prefix-caching",
            f"--max-model-len={2 * length}", "--kv-cache-memory-bytes=1G", "--block-size=32",
            f"--worker-extension-cls={Path(__file__).stem}.Throttle", "--kv-transfer-config",
            json.dumps(connector | {"kv_connector_extra_config": options}), *extra,
        ]  # fmt: skip
        servers = [stack.enter_context(serving(serve, flags.port + n, folder)) for n in range(3)]
        route = ["hetccl", "route", "--patience=1200", "--prefill", servers[0]]
        route += ["--decode", *servers[1:]]
        expected = complete_all(servers[0], prompts)

        print(f"{'reads':>10} {'--path prefill':>16} {'--path auto':>13} {'ratio':>7}")
        for rate in (flags.rate, float("inf")):
            for url in servers:
                call(f"{url}/collective_rpc", {"method": "limit_reads", "args": [str(rate * 1e6)]})
            seconds = []
            for path in ("prefill", "auto"):
                with serving([*route, f"--path={path}"], flags.port + 3, folder) as router:
                    start = time.monotonic()
                    if complete_all(router, prompts) != expected:
                        sys.exit(f"with --path {path}, the tokens are not one server's")
                    seconds.append(time.monotonic() - start)
            single, dual = seconds
            print(f"{rate:>5g} MB/s {single:>14.1f} s {dual:>11.1f} s {single / dual:>6.2f}x")


if __name__ == "__main__":
    main()
