"""The rules on where code lives, which CONTRIBUTING.md states. `lint-imports` checks the rest."""

import ast
import configparser
import logging
from importlib import import_module

import pytest
import torch
from support import CHECKOUT
from support.public_surface import PUBLIC_NAMES

from hetccl.common import torch_internals

SOURCE_FOLDERS = {
    "hetccl": "hetccl",
    "backends": "hetccl.backends",
    "transports": "hetccl.transports",
}


def python_files(*folders):
    files = sorted(file for folder in folders for file in (CHECKOUT / folder).rglob("*.py"))
    assert files
    return files


def dotted_names(source):
    """Yields the line and the full name of each import, and of each attribute reached from one.

    After `import torch.distributed as dist`, `dist.x.y` is reported as `torch.distributed.x.y`.
    """
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                root = alias.name.partition(".")[0]
                imported[alias.asname or root] = alias.name if alias.asname else root
                yield node.lineno, alias.name
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                name = imported[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                yield node.lineno, name
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            if root in imported and all(part.isidentifier() for part in rest.split(".")):
                yield node.lineno, f"{imported[root]}.{rest}"


def assert_none_used(files, is_forbidden):
    uses = {
        f"{file.relative_to(CHECKOUT)}:{line}": name
        for file in files
        for line, name in dotted_names(file.read_text())
        if is_forbidden(name)
    }
    assert not uses, "\n".join(f"{place}: {name}" for place, name in uses.items())


def is_private_to_torch(name):
    root, *parts = name.split(".")
    return root == "torch" and any(p.startswith("_") and not p.endswith("__") for p in parts)


def is_private_to_hetccl(name):
    if name.partition(".")[0] != "hetccl" or name in PUBLIC_NAMES:
        return False
    module = max((each for each in PUBLIC_NAMES if name.startswith(f"{each}.")), key=len)
    member = name.removeprefix(f"{module}.").partition(".")[0]
    if member in PUBLIC_NAMES[module].split():
        return False
    return member not in getattr(import_module(module), "__all__", ())


@pytest.mark.parametrize(("folder", "pattern", "most"), [("hetccl", "*.py*", 8), ("tests", "*", 4)])
def test_few_files_are_loose(folder, pattern, most):
    loose = [path.name for path in (CHECKOUT / folder).glob(pattern) if path.is_file()]
    assert 0 < len(loose) <= most, loose


def test_private_names_of_torch_are_used_in_one_module():
    allowed = CHECKOUT / "hetccl/common/torch_internals.py"
    files = [file for file in python_files(*SOURCE_FOLDERS) if file != allowed]
    assert_none_used(files, is_private_to_torch)


def test_examples_use_only_the_public_surface():
    assert_none_used(python_files("examples"), is_private_to_hetccl)


@pytest.mark.parametrize(
    ("source", "is_forbidden"),
    [
        ("import torch._dynamo", is_private_to_torch),
        ("from torch._C import Stream", is_private_to_torch),
        ("from torch.utils import _pytree", is_private_to_torch),
        ("import torch; torch._C.f()", is_private_to_torch),
        ("import torch.distributed as dist; dist.distributed_c10d._world", is_private_to_torch),
        ("from torch.distributed import distributed_c10d as d; d._world", is_private_to_torch),
        ("from hetccl import launch", is_private_to_hetccl),
        ("from hetccl.kv.store import Store", is_private_to_hetccl),
        ("import hetccl; hetccl.moe.kernels", is_private_to_hetccl),
    ],
)
def test_each_way_to_reach_a_private_name_is_noticed(source, is_forbidden):
    assert any(is_forbidden(name) for _, name in dotted_names(source))


def test_every_package_is_installed():
    """An editable install finds a package that setup.cfg omits, but a user's install does not."""
    setup = configparser.ConfigParser()
    setup.read(CHECKOUT / "setup.cfg")
    found = {
        ".".join([package, *file.parent.relative_to(CHECKOUT / folder).parts])
        for folder, package in SOURCE_FOLDERS.items()
        for file in python_files(folder)
    }
    assert set(setup["options"]["packages"].split()) == found


def test_a_torch_newer_than_those_tested_is_warned_of_once(monkeypatch, caplog):
    def warnings_on(version):
        monkeypatch.setattr(torch, "__version__", version)
        caplog.clear()
        for _ in range(2):
            torch_internals.warn_if_untested.cache_clear()
            torch_internals.warn_if_untested()
        return [record.message for record in caplog.records if record.levelno == logging.WARNING]

    major, minor = torch_internals.NEWEST_TESTED
    assert warnings_on(f"{major}.{minor}.9+cu130") == []
    assert warnings_on("2.9.0") == []
    for newer in (f"{major}.{minor + 1}.0a0+git1234", f"{major + 1}.0.0"):
        [warning] = warnings_on(newer)
        assert f"torch {newer} is newer than {major}.{minor}" in warning
