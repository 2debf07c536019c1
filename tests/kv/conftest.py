"""Fixtures for the tests of kv.Endpoint that keep all endpoints in the test's own process."""

import os
from contextlib import ExitStack

import pytest
import torch
from support.scenarios import paged


@pytest.fixture
def start(monkeypatch):
    """A function that makes a cache of some form, and returns it with its endpoint."""
    for name in [name for name in os.environ if name.startswith("HETCCL_")]:
        monkeypatch.delenv(name)
    for name, value in paged.SETTINGS.items():
        monkeypatch.setenv(name, value)
    paged.use_small_buffers(monkeypatch.setattr)
    with ExitStack() as held:
        # On a busy machine, torch's threads would spend most of the test waiting for each other.
        held.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)

        def start(form=paged.Form(), *requests, **options):  # noqa: B008
            cache = paged.Cache(form)
            cache.hold(*requests)
            return cache, held.enter_context(cache.open(**options))

        yield start
