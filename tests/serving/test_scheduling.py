"""vLLM's own scheduler with the connector's half, stepped by hand inside a worker."""

import tempfile
from contextlib import contextmanager
from copy import copy
from unittest import mock

import pytest
import torch

from hetccl import kv

pytestmark = pytest.mark.exhaustive
BLOCK = 32


class Engine:
    """A scheduler with four free pages, whose transfers end only when a test says so."""

    def __init__(self, store):
        from support.serving.preloaded import Worker
        from vllm.config import KVTransferConfig
        from vllm.v1.core.sched.scheduler import Scheduler
        from vllm.v1.structured_output import StructuredOutputManager

        from hetccl.vllm.messages import Introduction

        config = copy(Worker.current.vllm_config)
        config.kv_transfer_config = KVTransferConfig(
            kv_connector="HetcclConnector",
            kv_connector_module_path="hetccl.vllm.connector",
            kv_role="kv_both",
            kv_connector_extra_config={"store": store, "store_block_tokens": BLOCK // 2},
        )
        config.scheduler_config = copy(config.scheduler_config)
        config.scheduler_config.disable_hybrid_kv_cache_manager = True
        cache = copy(Worker.current.model_runner.kv_cache_config)
        cache.num_blocks = 5
        self.scheduler = Scheduler(config, cache, StructuredOutputManager(config), BLOCK, BLOCK)
        worker = Introduction("address", "model", [(1, 8, torch.float32)])
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): worker})
        # The store is empty, and a look-up could take more than a step.
        self.scheduler.connector.scheduler._lookups = None
        self.saves, self.offers = [], []

    def add(self, name, length, tokens=9, **params):
        from vllm import SamplingParams
        from vllm.v1.request import Request

        sampling = SamplingParams(max_tokens=tokens, extra_args={"kv_transfer_params": params})
        request = Request(name, [ord(name[0])] * length, sampling, None)
        self.scheduler.add_request(request)
        return request

    def step(self, ended=(), version=None):
        """Returns the requests that ran. The worker reports the `ended` jobs and its `version`."""
        from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

        from hetccl.vllm.messages import Report

        step = self.scheduler.schedule()
        jobs = step.kv_connector_metadata.jobs
        self.saves = [job for job in self.saves if job not in ended]
        self.saves += [job for job in jobs if isinstance(jobs[job], kv.Save)]
        self.offers += [job for job in jobs.values() if isinstance(job, kv.Offer)]
        names = list(step.num_scheduled_tokens)
        output = ModelRunnerOutput(names, {name: at for at, name in enumerate(names)})
        output.sampled_token_ids = [[7] for _ in names]
        report = Report(ended, version)
        output.kv_connector_output = KVConnectorOutput(kv_connector_worker_meta=report)
        self.scheduler.update_from_output(step, output)
        return names


@contextmanager
def engine_and_clock():
    with (
        tempfile.TemporaryDirectory() as store,
        mock.patch("hetccl.vllm.scheduler_side.monotonic", return_value=0) as clock,
    ):
        yield Engine(store), clock


def fill_the_pages(engine):
    """The first request then needs a page, and a save holds all three of the second's."""
    first, second = engine.add("first", BLOCK), engine.add("second", 2 * BLOCK + BLOCK // 2)
    assert engine.step() == ["first", "second"]
    assert engine.step() == engine.step() == []
    assert (first.num_preemptions, second.num_preemptions) == (0, 1)
    return first


def a_preemption_waits_for_its_victims_save():
    with engine_and_clock() as (engine, _):
        first = fill_the_pages(engine)
        engine.step(ended=engine.saves)
        assert engine.step() == ["first"] and not first.num_preemptions


def a_save_that_hangs_is_not_waited_for():
    with engine_and_clock() as (engine, clock):
        first = fill_the_pages(engine)
        clock.return_value = 2
        engine.step()
        assert first.num_preemptions


def an_offer_is_not_waited_for():
    with engine_and_clock() as (engine, _):
        engine.add("offered", 2 * BLOCK, tokens=1, do_remote_decode=True)
        first, second = engine.add("first", BLOCK - 1), engine.add("second", BLOCK - 1)
        while len(first.output_token_ids) < 2:
            engine.step()
        engine.step(ended=engine.saves)
        assert engine.step() == ["first"] and second.num_preemptions and not first.num_preemptions


def kv_of_new_weights_is_not_offered_as_that_of_the_old():
    """A request ends, and names its offer, just before the scheduler reads that step's report."""
    with engine_and_clock() as (engine, _):
        for name, version in [("before", None), ("after", "updated")]:
            engine.add(name, 20, tokens=1, do_remote_decode=True)
            assert engine.step(version=version) == [name]
            engine.step()
        assert [len(offer.tokens) for offer in engine.offers] == [20, 0]


@pytest.mark.parametrize(
    "check",
    [
        a_preemption_waits_for_its_victims_save,
        a_save_that_hangs_is_not_waited_for,
        an_offer_is_not_waited_for,
        kv_of_new_weights_is_not_offered_as_that_of_the_old,
    ],
)
def test_in_a_worker(single, check):
    [failure] = single.each_worker("run_function", f"{__name__}:{check.__name__}")
    assert not failure, failure
