"""These tests need vLLM. `scripts/test-vllm` builds it and runs them."""

import os
from importlib.util import find_spec

import pytest

if not (find_spec("vllm") and os.environ.get("VLLM_TARGET_DEVICE") == "cpu"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def single(tmp_path_factory):
    """One server with nothing of hetccl's, whose answers the others must give."""
    from support.serving import Server

    with Server(tmp_path_factory.mktemp("single") / "log", VLLM_PLUGINS="") as server:
        yield server.ready()
