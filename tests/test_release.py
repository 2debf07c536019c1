"""Whatever a release made public still exists, and can be used in the same way."""

import copy
import logging.handlers
import os

import pytest
import yaml
from support import DATA, public_surface
from support.harness import layout, run

RELEASES = {path.stem: yaml.safe_load(path.read_text()) for path in DATA.glob("releases/*.yaml")}
FIRST = RELEASES["0.1.0"]


def surface_and_log(launch):
    # An empty setting has its default value, but hetccl still warns if it does not know the name.
    for release in RELEASES.values():
        for name in release["settings"]:
            os.environ.setdefault(name, "")
    os.environ["HETCCL_NO_SUCH_SETTING"] = ""
    log = logging.handlers.BufferingHandler(1000)
    logging.getLogger("hetccl").addHandler(log)
    return public_surface.describe(), [record.getMessage() for record in log.buffer]


@pytest.mark.parametrize("version", RELEASES)
def test_a_releases_surface_is_whole(version):
    [(current, log)] = run(surface_and_log, layout("a", socket_ifname="lo"), init=False)
    assert list(public_surface.broken_promises(RELEASES[version], current)) == []
    [unknown] = [line for line in log if "is not a setting" in line]
    assert "HETCCL_NO_SUCH_SETTING" in unknown


GONE = object()
STORE = ("names", "hetccl.kv.Store", "arguments")
BENCH = ("commands", "hetccl bench")


def complaints_after_changing(path, value):
    changed = part = copy.deepcopy(FIRST)
    for key in path[:-1]:
        part = part[key]
    if value is GONE:
        del part[path[-1]]
    else:
        part[path[-1]] = value
    return list(public_surface.broken_promises(FIRST, changed))


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (("names", "hetccl.stats"), GONE, "hetccl.stats is gone"),
        (("names", "hetccl.moe.Group.local_experts"), GONE, "local_experts is gone"),
        (("names", "hetccl.errors.PeerError", "bases", 0), GONE, "no longer a HetcclError"),
        ((*STORE, "limit"), GONE, "argument limit"),
        ((*STORE, "limit", "default"), "0", "argument limit"),
        ((*STORE, "limit", "kind"), "keyword_only", "argument limit"),
        ((*STORE, "limit", "position"), 3, "argument limit"),
        ((*STORE, "new"), {"kind": "keyword_only"}, "new has no default"),
        ((*BENCH, "--json"), GONE, "--json is gone"),
        ((*BENCH, "--json", "default"), "'out'", "--json had default"),
        ((*BENCH, "--new"), {"required": True}, "--new is required"),
        (("commands", "hetccl", "argument 1", "choices", 0), GONE, "had choices"),
        (("settings", 0), GONE, "HETCCL_BULK_DSCP is no longer read"),
    ],
)
def test_each_kind_of_break_is_noticed(path, value, words):
    [complaint] = complaints_after_changing(path, value)
    assert words in complaint


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("names", "hetccl.new"), {}),
        ((*STORE, "new"), {"kind": "keyword_only", "default": "None"}),
        ((*BENCH, "--new"), {"required": False}),
    ],
)
def test_additions_are_allowed(path, value):
    assert complaints_after_changing(path, value) == []
