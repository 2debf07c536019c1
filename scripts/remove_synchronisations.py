"""Shows that the tests notice the loss of each stream synchronisation in hetccl.

Each removal is made in a temporary copy of the package, and the test beside it must then fail.
Arguments pick removals by a part of their file's name or their text. Run it with the Python that
has the test extra installed, after scripts/fetch-vendors.
"""

import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
# A missing order shows only if the device takes the other one, so a test gets several seeds.
SEEDS = 4
# A line like this that no removal touches is an error.
SYNCHRONISES = re.compile(
    r"\.(synchronize|follow|follow_overlapping|wait_event|wait_stream|mark|query)\(|event\.wait\("
)
# Benchmarks synchronise only to time.
UNCHECKED = "bench/"


class Removal(NamedTuple):
    file: str
    text: str
    test: str
    # If the text cannot simply go.
    instead: str = "pass"


def cuda(program):
    return f"test_stream_order.py::test_one_program[cuda-{program}]"


def ascend(program):
    return f"test_stream_order.py::test_one_program[ascend-{program}]"


def layers(test):
    return f"test_stream_order_layers.py::test_{test}"


def launches(test):
    return f"test_launch_order.py::test_{test}"


KV = layers("kv_is_copied_after_its_producer_and_before_its_consumer")
MOE = layers("low_latency_buffers_pass_from_one_stream_to_another")
SUM = "test_kernels.py::test_the_sums_source_rounds_as_the_host_does[none]"
TWO_GROUPS = launches("async_calls_on_two_groups_during_a_receive[eight-queues-two-domains]")
STREAMED = "executor/streamed.py"

# Text after a "|" must follow, and stays.
REMOVALS = [
    Removal(STREAMED, "stream.follow(start)", cuda("async_calls")),
    Removal(STREAMED, "None if callers else self.backend.mark()", cuda("calls_during_a_receive"), "None"),
    Removal(STREAMED, "self._executor.backend.follow(self.end)|self._executor.copy", cuda("async_calls")),
    Removal(STREAMED, "self._executor.backend.follow(self.end)|return", cuda("a_future_for_a_call_on_the_callers_stream")),
    Removal(STREAMED, "stream.follow(self._last_end)", cuda("a_call_after_an_async_one_on_another_stream")),
    Removal(STREAMED, "_core.queue_call(stream.signals.wait, stream.handle, self._finished_on_device, last)", cuda("a_call_after_a_blocking_one_on_another_stream")),
    Removal(STREAMED, "stream.mark()", cuda("async_calls"), "start or self.backend.mark()"),
    Removal(STREAMED, "self._block(self.ended, limit)", cuda("cpu_tensors")),
    Removal(STREAMED, "self._block(self.ended, math.inf)", cuda("futures_during_a_receive")),
    Removal(STREAMED, "self._executor.copy_back_to_host(self)", cuda("cpu_outputs_before_a_later_blocking_call")),
    Removal(STREAMED, "self.copy_back_to_host()", cuda("cpu_outputs_before_a_later_blocking_call")),
    Removal(STREAMED, "self.in_flight.append(call)|return (call,) def", cuda("dropped_works")),
    Removal(STREAMED, "not self.wait_finished(self._last_number, SLICE_SECONDS)", cuda("a_group_destroyed_under_its_last_call"), "False"),
    Removal(STREAMED, "stream.current(),|torch.inference_mode()", cuda("folds_without_the_sum_kernel"), ""),
    Removal(STREAMED, "and self.backend.is_active()", cuda("calls_from_a_thread_on_another_card"), ""),
    Removal(STREAMED, "self._await_turn(ahead)", TWO_GROUPS),
    Removal(STREAMED, "self._await_turn(calls_ahead())", launches("a_groups_first_call_comes_after_the_calls_before_it[cuda]")),
    Removal("executor/base.py", "call.wait(math.inf)", cuda("a_staged_call_on_the_result_of_an_async_one")),
    Removal("executor/device_fold.py", "self._stream.synchronize()|for", ascend("folds_without_the_sum_kernel")),
    Removal("executor/device_fold.py", "self._stream.synchronize()|def", ascend("folds_without_the_sum_kernel")),
    Removal("executor/vendor.py", "stream.synchronize()", launches("a_communicator_is_warm_before_the_first_call_is_queued")),
    Removal("executor/vendor.py", "work.wait()", "test_stream_order.py::test_hccl_runs_on_a_stream_of_its_own"),
    Removal("communicator.py", "self._executor.follow_overlapping(tensors, staged)", cuda("a_staged_call_on_the_result_of_an_async_one")),
    Removal("communicator.py", "self._executor.follow_overlapping(tensors[:count], staged=True)", cuda("an_exchange_in_place_on_the_result_of_an_async_call")),
    Removal("communicator.py", "self._executor.follow_overlapping([target, source], staged=True)", cuda("an_uneven_gather_of_the_result_of_an_async_call")),
    Removal("futures.py", "devices=self._device.future_devices()", cuda("futures"), ""),
    Removal("p2p/transfer.py", "backend.mark()", cuda("sends_and_receives"), "type('', (), {'query': lambda self: True})()"),
    Removal("p2p/transfer.py", "self._start.query()", cuda("sends_and_receives"), "True"),
    Removal("p2p/transfer.py", "stream.synchronize()", cuda("strided_sends_and_receives")),
    Removal("p2p/protocol.py", "self._stream.synchronize()", cuda("sends_and_receives")),
    Removal("p2p/protocol.py", "self._stream.current() if self._stream else", cuda("a_message_that_comes_before_its_receive"), ""),
    Removal("p2p/progress.py", "self._device.active() if self._device else", cuda("calls_from_a_thread_on_another_card"), ""),
    Removal("p2p/progress.py", "unissued.add(transfer)", "test_stream_executor.py::test_a_collective_is_driven_from_the_host_while_a_receive_is_outstanding"),
    Removal("marks.py", "self.event.record(stream)", cuda("async_calls")),
    Removal("marks.py", "self.event.query()", cuda("sends_and_receives"), "True"),
    Removal("torch_stream.py", "event.event.wait(self._stream)", ascend("async_calls")),
    Removal("torch_stream.py", "self._stream.synchronize()", cuda("sends_and_receives")),
    Removal("torch_stream.py", "mark.event.synchronize()", ascend("async_calls")),
    Removal("backend.py", "self._runtime.current_stream(self.device).wait_event(event.event)", "test_stream_order.py::test_a_backend_with_only_torchs_events_that_can_abort"),
    Removal("backends/gpu.py", "self.callers_stream().follow(event)", cuda("async_calls")),
    Removal("backends/gpu.py", "self.callers_stream().mark()", cuda("calls_from_a_side_stream"), "self._wrap(torch.cuda.Stream()).mark()"),
    Removal("kv/ferry.py", "self._stream.follow(mark)", KV),
    Removal("kv/ferry.py", "self._stream.synchronize()", KV),
    Removal("kv/ferry.py", "self._backend.mark()", KV, "None"),
    Removal("kv/attempt.py", "ferry.mark()|,", KV, "ferry._stream.mark()"),
    Removal("kv/attempt.py", "site.ferry.mark()", KV, "site.ferry._stream.mark()"),
    Removal("moe/latency.py", "self._backend.follow(last_use)", MOE),
    Removal("moe/latency.py", "self._backend.mark()", MOE, "None"),
    Removal("moe/deep_ep_events.py", "self._runtime.current_stream().wait_event(self._mark.event)", layers("deep_eps_event_orders_another_stream")),
    Removal("balance/stopwatch.py", "torch.get_device_module(self._device).synchronize(self._device)", layers("the_stopwatch_counts_work_that_is_still_queued")),
    # Not synchronisations, but the same question for the kernel.
    Removal("backends/sum.cu", "__fadd_rn", SUM, "__fmul_rn"),
    Removal("backends/sum.cu", "+ (bits >> 16 & 1)", SUM, ""),
]  # fmt: skip


def locate(package, removal):
    """The file's text, and where in it the removal lies."""
    text, _, after = removal.text.partition("|")
    following = r"\s*".join(map(re.escape, after.split()))
    source = (package / removal.file).read_text()
    found = list(re.finditer(rf"(?<!\w){re.escape(text)}(?=\s*{following})", source))
    if len(found) != 1:
        sys.exit(f"{removal.file} has `{removal.text}` {len(found)} times; update {__file__}")
    return source, found[0]


def check_that_none_is_left_out(package):
    covered = set()
    for removal in REMOVALS:
        source, found = locate(package, removal)
        covered.add((removal.file, source.count("\n", 0, found.start())))
    for path in package.rglob("*.py"):
        file = str(path.relative_to(package))
        for index, line in enumerate(path.read_text().splitlines()):
            is_due = SYNCHRONISES.search(line) and not file.startswith(UNCHECKED)
            if is_due and (file, index) not in covered:
                sys.exit(f"{file} has `{line.strip()}`, which needs a removal in {__file__}")


def pytest_on(package, tests, seed=0):
    """Returns pytest's exit code and output. A fork saves importing torch each time."""
    with tempfile.TemporaryFile("w+") as output:
        if not (child := os.fork()):
            code = 99
            try:
                for descriptor in (1, 2):
                    os.dup2(output.fileno(), descriptor)
                os.environ.update(FORK_RANKS="1", DOUBLES_SEED=str(seed))
                sys.path.insert(0, str(package.parent))
                import hetccl

                assert Path(hetccl.__file__).parent == package
                named = [str(ROOT / "tests" / test) for test in tests]
                code = pytest.main(["-q", "-m", "", "--tb=short", "-pno:cacheprovider", *named])
            finally:
                sys.stdout.flush()
                os._exit(code)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(0)
        return code, output.read()


def failure_without(package, removal):
    """The first line of the test's failure, or None if it passes with every seed."""
    path, (source, found) = package / removal.file, locate(package, removal)
    changed = source[: found.start()] + removal.instead + source[found.end() :]
    if path.suffix == ".py":
        # Any test would fail on a syntax error.
        compile(changed, path, "exec")
    path.write_text(changed)
    # Bytecode is checked by its source's size and time, which two removals could share.
    shutil.rmtree(path.with_name("__pycache__"), ignore_errors=True)
    try:
        for seed in range(SEEDS):
            code, output = pytest_on(package, [removal.test], seed)
            if code == pytest.ExitCode.TESTS_FAILED:
                return re.search(r"^E +(.*)", output, re.M)[1]
            if code:
                sys.exit(output)
        return None
    finally:
        path.write_text(source)
        shutil.rmtree(path.with_name("__pycache__"), ignore_errors=True)


@contextmanager
def copy_of_the_package():
    with tempfile.TemporaryDirectory() as folder:
        package = shutil.copytree(ROOT / "hetccl", Path(folder, "hetccl"))
        for name in ("backends", "transports"):
            shutil.copytree(ROOT / name, package / name)
        yield package


def count_unnoticed(removals):
    with copy_of_the_package() as package:
        check_that_none_is_left_out(package)
        code, output = pytest_on(package, dict.fromkeys(removal.test for removal in removals))
        if code or "skipped" in output:
            sys.exit(f"{output}\nthe tests must all run and pass with nothing removed")
        unnoticed = 0
        for removal in removals:
            failure, text = failure_without(package, removal), removal.text.partition("|")[0]
            unnoticed += not failure
            verdict = f"fails: {failure[:80]}" if failure else "STILL PASSES"
            print(f"{removal.file} without `{text}`\n    {removal.test}\n    {verdict}", flush=True)
    return unnoticed


def main(words):
    chosen = [r for r in REMOVALS if any(word in r.file + r.text for word in words or [""])]
    if not chosen:
        sys.exit(f"no removal has any of {words} in its file's name or its text")
    # In two halves side by side, each with tests of its own.
    chosen.sort(key=lambda removal: removal.test)
    halves = filter(None, (chosen[: len(chosen) // 2], chosen[len(chosen) // 2 :]))
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        unnoticed = sum(pool.map(count_unnoticed, halves))
    print(f"{len(chosen) - unnoticed} of {len(chosen)} removals fail a test")
    sys.exit(bool(unnoticed))


if __name__ == "__main__":
    # Otherwise torch would import the real hetccl, and not the copy.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    import pytest
    import torch.distributed  # noqa: F401

    main(sys.argv[1:])
