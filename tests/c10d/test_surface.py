"""torch.distributed's whole surface, and a group's options."""

import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.harness import SMALL_BUFFERS, each_with, layout, on_doubles, outcomes, run
from support.scenarios import (
    Suite,
    built_on_torch,
    poison,
    raises_within,
    same,
    surface,
    tensor_kinds,
)
from support.scenarios.rdma_scenarios import with_warnings

import hetccl
from hetccl.errors import CallTimeoutError, MismatchError, PeerError

RANKS = {
    "gloo-and-builtin": layout("aab", library="gloo"),
    "two-ranks": layout("ab"),
    "doubles": on_doubles(layout("aab"), "cuda:0 cuda:1 cuda:2"),
}


def everything(rank):
    tensor_kinds.every_kind(rank)
    surface.every_call(rank)
    surface.groups_on_threads(rank)


@pytest.mark.parametrize(
    "name", [pytest.param("gloo-and-builtin", marks=pytest.mark.slow), "two-ranks", "doubles"]
)
def test_every_call_and_kind_of_tensor(name):
    run(everything, each_with(RANKS[name], SMALL_BUFFERS))


@pytest.mark.slow
def test_what_torch_builds_on_collectives(tmp_path):
    run(built_on_torch.everything, layout("aab"), tmp_path, limit=180)


@pytest.mark.exhaustive
def test_collectives_compiled_by_inductor():
    run(built_on_torch.compiled_collectives, layout("ab"), "inductor", limit=240, timeout=200)


@pytest.mark.exhaustive
def test_more_than_two_to_the_31_elements():
    run(tensor_kinds.past_two_to_the_31, layout("ab"), limit=180)


def started_again(launch):
    for backend in ("cpu:gloo,cuda:hetccl", "hetccl", "hetccl"):
        launch.init(backend)
        Suite().all_reduce(99)
        Suite(dist.new_group()).all_gather(9)
        assert hetccl.stats()["cross_domain_bytes_sent"] == 396
        dist.destroy_process_group()


def under_autocast(rank):
    data, share = tensor_kinds.everyones(8, torch.float16), poison(4, torch.float16)
    with torch.autocast("cpu"):
        dist.reduce_scatter(share, list(data[rank].split(4)))
    same(share, (data[0] + data[1]).split(4)[rank])


def test_autocast_does_not_reach_a_librarys_call():
    run(under_autocast, layout("aa", library="gloo"))


def test_a_mixed_backend_string_and_starting_again():
    run(started_again, layout("ab"), init=False)


def timeouts_that_change(rank):
    setters = {
        "method": lambda group, timeout: group.set_timeout(timeout),
        "function": lambda group, timeout: dist.distributed_c10d._set_pg_timeout(timeout, group),
    }
    for setter in setters.values():
        longer, shorter = dist.new_group(timeout=timedelta(seconds=20)), dist.new_group()
        setter(longer, timedelta(seconds=0.3))
        setter(longer, timedelta(seconds=20))
        setter(shorter, timedelta(seconds=0.3))
        time.sleep(0.3)
        time.sleep(0.5 * rank)
        Suite(longer).all_reduce(9)
        if rank == 0:
            raises_within(5, CallTimeoutError, "waited 0.3 s", dist.barrier, shorter)
        dist.barrier()
    options = dist.BarrierOptions()
    options.asyncOp, options.timeout = False, timedelta(seconds=0.2)
    if rank == 0:
        raises_within(5, CallTimeoutError, "barrier.* waited 0.2 s", longer.barrier, options)
    dist.barrier()


@pytest.mark.parametrize(
    ("domains", "library"), [("ab", "auto"), pytest.param("aa", "gloo", marks=pytest.mark.slow)]
)
def test_a_timeout_can_be_set_later(domains, library):
    run(timeouts_that_change, layout(domains, library=library))


def library_with_a_long_timeout(launch):
    """A plug-in gives its library a timeout that never runs out, and may choose any."""
    from hetccl.backends import host

    host.NEVER = timedelta(days=365)
    launch.timeout = 5
    launch.init()
    library = dist.group.WORLD._get_backend(torch.device("cpu"))
    assert library.options._timeout == host.NEVER
    # hetccl looks at the library's timeout five times a second.
    time.sleep(0.5)
    assert dist.group.WORLD.communicator.health.timeout == 5


def test_a_group_does_not_adopt_the_timeout_that_a_plug_in_gave_its_library():
    run(library_with_a_long_timeout, layout("aa", library="gloo"), init=False)


def options_and_backends(rank, kind):
    library = dist.ProcessGroupGloo
    if kind == "gloo":
        options, field = library._Options(), "_threads"
    else:
        from support.doubles.library import ProcessGroupNCCL as library

        options, field = library.Options(), "cga_cluster_size"
    setattr(options, field, 3)
    place = torch.device("cpu")
    home, across = (dist.new_group(ranks, pg_options=options) for ranks in ([0, 1], [1, 2]))
    if rank == 0 and kind == "nccl":
        assert not library.made, "a communicator is made on first use"
    if rank < 2:
        Suite(home).all_reduce(9)
        assert type(home._get_backend(place)) is library
        assert getattr(home._get_backend(place).options, field) == 3
    if rank:
        assert across._get_backend(place).name() == "hetccl"
        with pytest.raises(AttributeError, match=r"no _comm_ptr; .* only if it is one domain"):
            across._get_backend(place)._comm_ptr()
    dist.barrier()


@pytest.mark.parametrize("kind", ["gloo", "nccl"])
def test_one_domain_honours_its_options_and_shows_its_backend(kind):
    ranks = layout("aab", library=kind)
    ranks = on_doubles(ranks, "cuda:0 cuda:1 cuda:2") if kind == "nccl" else ranks
    results = run(with_warnings, ranks, options_and_backends, kind, init=False)
    warned = [any("have no effect" in line for line in lines) for *_, lines in results]
    assert warned == [False, True, True]


def of_another_version(launch):
    from hetccl.bootstrap import listener

    if launch.rank:
        listener.VERSION = "9.9"
    launch.init()


def test_ranks_with_different_versions_are_refused():
    results, _ = outcomes(of_another_version, layout("ab"), init=False)
    for raised in results:
        assert isinstance(raised.error, ValueError)
        assert f"runs hetccl {hetccl.__version__}, but rank 1 on " in str(raised.error)
        assert "runs hetccl 9.9; install one version" in str(raised.error)


def disagreements(rank):
    def sparse(size):
        return torch.eye(size).to_sparse()

    def until_it_raises(tensor, group):
        while True:
            dist.all_reduce(tensor, group=group)

    pairs = {
        r"shape \[2, 2\] .* but rank 1 .* shape \[3, 3\]": (sparse(2), sparse(3)),
        "dtype=float8_e4m3fn": (poison(4), poison(4).to(torch.float8_e4m3fn)),
    }
    for pattern, tensors in pairs.items():
        raises_within(5, MismatchError, pattern, until_it_raises, tensors[rank], dist.new_group())
    dist.barrier()


def test_ranks_that_disagree_on_a_carried_or_sparse_call():
    run(disagreements, layout("ab"))


def callback_needs_a_held_lock(rank):
    lock = threading.Lock()
    dist.group.WORLD.set_timeout(timedelta(seconds=1))
    time.sleep(0.2 * rank)
    with lock:
        future = dist.all_reduce(poison(1), async_op=True).get_future()
        if rank == 0:
            future.then(lambda _: lock.acquire())
        raises_within(9, CallTimeoutError, "waited 1 s", dist.barrier)


def test_a_callback_that_cannot_run_times_out():
    run(callback_needs_a_held_lock, layout("ab"), limit=30)


def failed_futures(rank):
    group = dist.new_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2), process_group=group)
    if rank == 1:
        dist.recv(poison(1), 0)
        time.sleep(0.3)
        return group.abort()
    loss = model(torch.ones(3)).sum()
    work = dist.all_reduce(poison(5), group=group, async_op=True)
    future = work.get_future()
    dist.send(poison(1), 1)
    raises_within(5, RuntimeError, "rank 1 on .* aborted", loss.backward)
    raises_within(5, PeerError, "aborted", future.wait)
    raises_within(5, RuntimeError, "aborted", future.then(lambda done: done.value()).wait)
    raises_within(5, PeerError, "aborted", torch.futures.wait_all, [future])
    assert isinstance(work.exception(), PeerError)


def test_a_failure_reaches_futures_and_ddp():
    run(failed_futures, layout("ab"))
