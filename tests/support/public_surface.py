"""Describes hetccl's public surface as plain data, and finds what a later version has broken.

data/releases/ has the description of each release. To add one, install the release and run
`python -m support.public_surface > support/data/releases/VERSION.yaml` in tests/. This module
reaches hetccl only through public names, so the same code describes every release.
"""

import argparse
import ast
import inspect
import os
import runpy
import sys
import textwrap
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import torch.distributed as dist
import yaml

# As docs/reference.md and the pages that it links list them.
PUBLIC_NAMES = {
    "hetccl": "ProcessGroupHetccl __version__ dump get_error stats",
    "hetccl.backend": "Joining Library TorchBackend",
    "hetccl.balance": (
        "BalancedBatchSampler Speed domain_mesh find_drift measure resync Border DoesNotFitError "
        "LayerSplit MeshStage PartCost RankCost measure_layers split_layers"
    ),
    "hetccl.elastic": "grow join members shrink",
    "hetccl.errors": "CallTimeoutError HetcclError MismatchError PeerError",
    "hetccl.kv": (
        "CacheMiss Connector Endpoint Fetch Handover Layer Layout Load NoRoomError Offer Request "
        "Result Save Store"
    ),
    "hetccl.kv.scheduler": (
        "Engine balanced_ratios choose_path fill_batch place_decode place_in_groups place_prefill"
    ),
    "hetccl.kv.transformers": "LoadingCache as_argument cache_of layers_of layout_of prefill",
    "hetccl.moe": "Dispatched Fp8 Group Handle InFlight",
    "hetccl.moe.deep_ep": "Buffer Config EventHandle EventOverlap install",
    "hetccl.prometheus": "Collector",
    "hetccl.vllm.trainer": "TrainerInitInfo WeightSender",
}
# Of these classes, the manual makes only some members public.
_LISTED_MEMBERS = {
    "TorchBackend": {
        "can_abort", "device_type", "join", "library", "library_version", "options_type",
    },
    "Library": {"name", "lacks"},
    "MeshStage": {"shard_batch"},  # the rest is for torch's schedules
    "ProcessGroupHetccl": set(),  # its interface is torch's
}  # fmt: skip
# Users never construct these classes themselves, so their constructors are private.
_MADE_BY_HETCCL = {"Handle", "InFlight", "LayerSplit", "Request", "TorchBackend"}
_PROTOCOLS = {"__enter__", "__exit__", "__iter__", "__len__"}
_COMMANDS = (
    "", "run", "bench", "bench kv", "bench moe", "check", "doctor", "plan", "simulate", "route",
)  # fmt: skip


def describe():
    """The installed hetccl's surface. This starts a job, so call it in a process of its own."""
    return {
        "names": dict(_names()),
        "commands": {f"hetccl {command}".strip(): _flags(command) for command in _COMMANDS},
        "settings": _settings_read_by_a_job(),
    }


def broken_promises(released, current):
    """Yields a sentence for each part of the description `released` that `current` lacks."""
    for name, was in released["names"].items():
        if (now := current["names"].get(name)) is None:
            yield f"{name} is gone"
            continue
        for base in set(was.get("bases", ())) - set(now.get("bases", ())):
            yield f"{name} is no longer a {base}"
        if "arguments" in was:
            yield from _broken_arguments(name, was["arguments"], now.get("arguments"))
    for command, flags in released["commands"].items():
        yield from _broken_flags(command, flags, current["commands"].get(command, {}))
    for setting in released["settings"]:
        if setting not in current["settings"]:
            yield f"{setting} is no longer read"


def _broken_arguments(name, was, now):
    if now is None:
        yield f"{name} can no longer be called"
        return
    for argument, details in was.items():
        if now.get(argument) != details:
            yield f"{name}: argument {argument} was {details}, and is {now.get(argument, 'gone')}"
    for argument, details in now.items():
        if argument not in was and "default" not in details and not argument.startswith("*"):
            yield f"{name}: the new argument {argument} has no default"


def _broken_flags(command, was, now):
    for flag, details in was.items():
        if flag not in now:
            yield f"{command}: {flag} is gone"
            continue
        for key, old in details.items():
            new = now[flag][key]
            has_only_grown = key == "choices" and old and (not new or set(old) <= set(new))
            if new != old and not has_only_grown:
                yield f"{command}: {flag} had {key} {old}, and has {new}"
    for flag, details in now.items():
        if flag not in was and details["required"]:
            yield f"{command}: the new {flag} is required"


def _names():
    for module_name, names in PUBLIC_NAMES.items():
        if module_name.startswith("hetccl.vllm") and not find_spec("vllm"):
            continue
        module = import_module(module_name)
        for name in names.split():
            if not hasattr(module, name):
                continue
            thing, path = getattr(module, name), f"{module_name}.{name}"
            if not isinstance(thing, type):
                yield path, _arguments(thing)
                continue
            is_error = issubclass(thing, Exception)
            if is_error:
                yield path, {"bases": [base.__name__ for base in thing.__mro__[1:-1]]}
            else:
                yield path, {} if name in _MADE_BY_HETCCL else _arguments(thing)
            members = _members(thing)
            for member in sorted(members & _LISTED_MEMBERS.get(name, members)):
                yield f"{path}.{member}", _arguments(getattr(thing, member, None))


def _members(cls):
    """The public methods, fields and attributes that hetccl's own code gives a class."""
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith("hetccl."):
            names |= {*vars(base), *inspect.get_annotations(base)}
            tree = ast.parse(textwrap.dedent(inspect.getsource(base)))
            names |= {node.attr for node in ast.walk(tree) if _assigns_to_self(node)}
    return {name for name in names if not name.startswith("_") or name in _PROTOCOLS}


def _assigns_to_self(node):
    is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    return is_assigned and ast.unparse(node.value) == "self"


def _arguments(thing):
    if not callable(thing):
        return {}
    # Python calls these by position, so their arguments' names are no part of the surface.
    if getattr(thing, "__name__", "") in _PROTOCOLS:
        return {}
    arguments = {}
    for position, parameter in enumerate(inspect.signature(thing).parameters.values()):
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind)
        details = arguments[stars or parameter.name] = {"kind": parameter.kind.name.lower()}
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
            details["position"] = position
        if parameter.default is not parameter.empty:
            details["default"] = repr(parameter.default)
    return {"arguments": arguments}


class _Parsing(BaseException):
    """Stops the `hetccl` command as it begins to parse, and carries its parser."""


def _flags(command):
    def stop(parser, *arguments):
        raise _Parsing(parser)

    words = command.split()
    try:
        with (
            mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop),
            mock.patch.object(sys, "argv", ["hetccl", *words]),
        ):
            runpy.run_module("hetccl", run_name="__main__")
    except _Parsing as parsing:
        (parser,) = parsing.args
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction) and words:
            parser = action.choices[words[0]]
    positionals = [action for action in parser._actions if not action.option_strings]
    return {
        flag: {
            "values": action.nargs,
            "required": action.required,
            "default": repr(action.default),
            "choices": sorted(map(str, action.choices or ())),
        }
        for action in parser._actions
        for flag in action.option_strings or [f"argument {positionals.index(action) + 1}"]
    }


def _settings_read_by_a_job():
    read, lookup = set(), type(os.environ).__getitem__

    def noting(environment, name):
        read.add(name)
        return lookup(environment, name)

    with mock.patch.object(type(os.environ), "__getitem__", noting):
        dist.init_process_group("hetccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()
    return sorted(name for name in read if name.startswith("HETCCL_"))


if __name__ == "__main__":
    os.environ.update(HETCCL_DEVICE="cpu", HETCCL_SOCKET_IFNAME="lo")
    yaml.safe_dump(describe(), sys.stdout, sort_keys=False, default_flow_style=None, width=200)
