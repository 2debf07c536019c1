"""`hetccl route`: one address in front of vLLM's prefill and decode servers."""

from __future__ import annotations

import argparse
from importlib.util import find_spec
from urllib.parse import urlsplit

from ..common import settings
from ..common.log import show_info
from .flags import at_least, count

SUMMARY = "route completions through vLLM's prefill and decode servers"


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    servers = {"type": _url, "nargs": "+", "action": "extend", "required": True, "metavar": "URL"}
    for role in ("prefill", "decode"):
        add(f"--{role}", help=f"the {role} servers", **servers)  # type: ignore[arg-type]
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_port, default=8000, help="the port to listen on (default: %(default)s)")
    add(
        "--path",
        choices=["auto", "prefill", "decode"],
        default="auto",
        help="which server reads the store (default: the one with the shorter read queue)",
    )
    add(
        "--patience",
        type=at_least(1),
        default=60,
        metavar="SECONDS",
        help="how long a server may be silent before its requests are moved (default: %(default)s)",
    )
    add(
        "--retries",
        type=at_least(0),
        default=1,
        metavar="N",
        help="how often a request is moved after a server that had it fails (default: %(default)s)",
    )
    add(
        "--most-tokens",
        type=count,
        default="1024k",
        metavar="N",
        help="requests wait while each prefill server has more tokens (default: %(default)s)",
    )
    add(
        "--short-queue",
        type=count,
        default="64k",
        metavar="N",
        help="prefer prefill servers with at most so many tokens to read (default: %(default)s)",
    )


def run(flags: argparse.Namespace) -> int:
    if not find_spec("aiohttp"):
        raise ValueError("the router needs aiohttp; pip install aiohttp")
    for urls in (flags.prefill, flags.decode):
        if repeated := [url for url in urls if urls.count(url) > 1]:
            raise ValueError(f"{repeated[0]} is given twice; name each server once")
    if settings.choice("DEBUG", ["warn", "info"]) == "info":
        show_info()
    from ..vllm.fleet import Fleet
    from ..vllm.router import Router, serve

    fleet = Fleet(flags.prefill, flags.decode, flags.path, flags.short_queue, flags.most_tokens)
    serve(Router(fleet, flags.patience, flags.retries), flags.host, flags.port)
    return 0


def _url(text: str) -> str:
    """A server's address. OpenAI's clients add /v1 to it, so that is accepted too."""
    try:
        parts = urlsplit(text)
        # Paths are added to the URL, and /health shows it to any client.
        is_plain = not any(mark in text for mark in "@?#")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_plain:
            return text.rstrip("/").removesuffix("/v1")
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a URL; write it like http://host:8000")


def _port(text: str) -> int:
    try:
        return settings.parse_number(text, 1, 65535)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
