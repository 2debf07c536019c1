"""Starts real vLLM servers and routers on the loopback interface, and talks to them by HTTP."""

import contextlib
import functools
import json
import multiprocessing
import os
import runpy
import signal
import socket
import sys
import threading
import time
import urllib.error
import urllib.request
from importlib.metadata import entry_points
from pathlib import Path
from typing import NamedTuple

from hetccl.common.constants import REDIRECTING

# Importing vLLM takes most of a server's start, so it is done once, and servers are forked.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([f"{__name__}.preloaded"])
# With tensor parallelism vLLM compiles a few small functions, which takes longer than any test.
os.environ["TORCHDYNAMO_DISABLE"] = "1"
# No request may go to a proxy that the environment names.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
LIMIT = 300
# SmolLM2's KV for one token, in float32.
TOKEN_BYTES = 30 * 3 * 128 * 4


@functools.cache
def model_folder():
    from huggingface_hub import hf_hub_download

    names = "config generation_config tokenizer tokenizer_config special_tokens_map"
    for name in ("model.safetensors", *(f"{name}.json" for name in names.split())):
        path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)
    return str(Path(path).parent)


def free_port():
    """A free port below those that the kernel gives out, so that it stays free."""
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


_ports = iter(range(10000 + os.getpid() % 90 * 100, 20000))


def wait_until(is_true, what):
    deadline = time.monotonic() + LIMIT
    while not (result := is_true()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.1)
    return result


def _main(command, settings, log):
    os.setsid()
    os.environ.update(settings, HETCCL_SECRET="the tests' secret", no_proxy="127.0.0.1")
    with open(log, "a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)

    def end_with_the_tests():
        multiprocessing.parent_process().join()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_the_tests, daemon=True).start()
    sys.argv = list(map(str, command))
    if os.path.isabs(sys.argv[0]) and not sys.argv[0].endswith(".py"):
        os.execv(sys.argv[0], sys.argv)
    if sys.argv[0].endswith(".py"):
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        [script] = entry_points(group="console_scripts", name=sys.argv[0])
        sys.exit(script.load()())


class Program:
    """A command with a process group and a log of its own.

    A console script's name, or a Python file, is run in a forked process. A path is executed.
    """

    def __init__(self, command, log, **settings):
        self._arguments, self._log = (command, settings, log), Path(log)
        self.start()

    def start(self):
        self.process = _context.Process(target=_main, args=self._arguments)
        self.process.start()

    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def errors(self):
        lines = [line for line in self.log().splitlines() if "Error" in line or "error" in line]
        return "\n".join([*lines[:20], f"See {self._log}"])

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)
        self.process.kill()
        self.process.join()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()


class Answer(NamedTuple):
    """A greedy completion. The log-probabilities show a wrong KV that leaves the tokens alone."""

    text: str
    tokens: list
    logprobs: list
    prompt_tokens: int
    cached: int
    headers: dict
    params: dict | None

    def check(self, expected):
        assert self.tokens == expected.tokens, f"{self.text!r} is not {expected.text!r}"
        errors = [abs(a - b) for a, b in zip(self.logprobs, expected.logprobs, strict=True)]
        assert max(errors) < 1e-3, errors


class Service(Program):
    """A program that answers OpenAI's requests."""

    def __init__(self, command, log, **settings):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        super().__init__([*command, "--host", "127.0.0.1", "--port", port], log, **settings)

    def open(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        return _opener.open(request, timeout=LIMIT)

    def call(self, path, body=None):
        with self.open(path, body) as reply:
            return json.loads(reply.read() or "null")

    def is_up(self):
        assert self.process.is_alive(), self.errors()
        with contextlib.suppress(OSError):
            self.call("/health")
            return True

    def ready(self):
        wait_until(self.is_up, self.url)
        return self

    def ask(self, prompt, tokens=6, **fields):
        """Completes a list of chat messages, a text, or a list of token ids."""
        is_chat = isinstance(prompt[0], dict)
        body = {
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        body |= (
            {"messages": prompt, "logprobs": True} if is_chat else {"prompt": prompt, "logprobs": 0}
        )
        with self.open(f"/v1/{'chat/' * is_chat}completions", body | fields) as response:
            reply, headers = json.load(response), dict(response.headers)
        choice, usage = reply["choices"][0], reply["usage"]
        found = choice["logprobs"]
        if params := reply.get("kv_transfer_params"):
            # Given this, a decode server would report the prefill server's hit in place of its own.
            params.pop("remote_prefill_cached_tokens", None)
        return Answer(
            choice["message"]["content"] if is_chat else choice["text"],
            choice["token_ids"],
            [each["logprob"] for each in found["content"]] if is_chat else found["token_logprobs"],
            usage["prompt_tokens"],
            usage["prompt_tokens_details"]["cached_tokens"],
            headers,
            params,
        )


def serve_flags(room=2048, block_size=32):
    """The arguments of `vllm serve` for a SmolLM2 whose KV cache holds `room` tokens."""
    return [
        model_folder(), "--served-model-name=smol", "--dtype=float32", "--enforce-eager",
        f"--max-model-len={min(room, 4096)}", f"--block-size={block_size}",
        f"--num-gpu-blocks-override={room // block_size + 1}",
        f"--kv-cache-memory-bytes={2 * room * TOKEN_BYTES}", "--enable-prompt-tokens-details",
        '--kernel-config={"enable_jit_warmup": false}',
    ]  # fmt: skip


def connector_flag(role, **options):
    config = {
        "kv_connector": "HetcclConnector",
        "kv_role": f"kv_{role}",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": options,
    }
    return f"--kv-transfer-config={json.dumps(config, default=str)}"


class Server(Service):
    """`vllm serve`. With `domains`, a letter for each worker, it runs as under `hetccl run`."""

    def __init__(self, log, *flags, domains="", room=2048, block_size=32, **settings):
        settings = {
            "VLLM_WORKER_MULTIPROC_METHOD": "fork",
            "VLLM_SERVER_DEV_MODE": "1",
            **({REDIRECTING: "1", "WORKER_DOMAINS": domains} if domains else {}),
            **settings,
        }
        worker = f"--worker-cls={__name__}.preloaded.Worker"
        command = ["vllm", "serve", *serve_flags(room, block_size), worker, *flags]
        super().__init__(command, log, **settings)

    def each_worker(self, method, *arguments):
        """Calls a method of preloaded.Worker."""
        return self.call("/collective_rpc", {"method": method, "args": arguments})["results"]

    def stat(self, name):
        """One of the endpoints' or the store's numbers, summed over the workers."""
        return sum(worker[name] for worker in self.each_worker("kv_stats"))

    def metric(self, name):
        with self.open("/metrics") as reply:
            lines = reply.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))

    def forget(self):
        """Empties vLLM's own cache. That can succeed only once the connector holds no block."""
        wait_until(lambda: self.call("/reset_prefix_cache", {})["success"], "blocks to be freed")


class Router(Service):
    def __init__(self, log, prefill, decode, *flags):
        servers = ["--prefill", *(s.url for s in prefill), "--decode", *(s.url for s in decode)]
        # So patient that no server is probed, or given up, while a test runs.
        super().__init__(["hetccl", "route", *servers, "--patience=86400", *flags], log)

    def sees(self):
        """Whether each prefill server, and then each decode server, is up."""
        try:
            state = self.call("/health")
        except urllib.error.HTTPError as error:
            state = json.load(error)
        return [*state["prefill"].values(), *state["decode"].values()]

    def ready(self):
        wait_until(lambda: self.is_up() and all(self.sees()), "the router to see every server")
        return self
