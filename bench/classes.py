"""A 1 MiB all-to-all on a link that KV traffic saturates. Needs root, and iproute2.

    python bench/classes.py

Two CPU ranks are in network namespaces, joined by a veth that is shaped to 1 Gb/s. The shaper's
burst is small, since a real link cannot send faster after a pause. KV flows both ways: the decode
rank reads long prompts for the prefill rank, which reads others and passes them on. Three cases
take turns: an idle link, and KV with and without traffic classes. A pause before each all-to-all
stands for compute.
"""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import torch
import torch.distributed as dist
from contest import hetccl_group
from network import GIGABIT, network

from hetccl import kv
from hetccl.c10d.gathering import gather_json
from hetccl.cli.bench.agents import kv_of
from hetccl.cli.bench.turns import seconds_of, show

LAYOUT = kv.Layout("classes", 4, (256,), torch.int32, block_tokens=1024)
PROMPT = torch.arange(8 * LAYOUT.block_tokens + 1)
ROUNDS, CALLS, PAUSE = 5, 60, 0.01


@contextmanager
def saturating(connector: kv.Connector) -> Iterator[None]:
    """Keeps the link full of KV traffic, in both directions, for the length of the block."""
    stop, last = threading.Event(), kv_of(PROMPT, LAYOUT)[:, -1:]

    def load(path: str) -> None:
        while not stop.is_set():
            with connector.start_load(PROMPT, decode=1, path=path) as request:
                for layer in range(LAYOUT.layers):
                    request.wait_for_layer(layer)
                    request.save_layer(layer, last[layer])
                request.wait_for_saves()

    with ThreadPoolExecutor(8) as threads:
        loads = [threads.submit(load, path) for path in ["prefill"] * 2 + ["decode"] * 6]
        try:
            yield
        finally:
            stop.set()
        for each in loads:
            each.result()


def drain(connector: kv.Connector) -> None:
    with suppress(EOFError):
        while True:
            connector.accept()


def sent() -> int:
    interface = os.environ["HETCCL_SOCKET_IFNAME"]
    return int(Path(f"/sys/class/net/{interface}/statistics/tx_bytes").read_text())


def all_to_alls(group: dist.ProcessGroup) -> tuple[list[float], float]:
    """Returns each all-to-all's time, and the utilisation of the link's less busy direction."""
    rank, half = dist.get_rank(), torch.arange(1 << 17, dtype=torch.int32)
    given = torch.cat([half + 2 * rank + to for to in range(2)])
    wanted, got = torch.cat([half + 2 * of + rank for of in range(2)]), torch.empty_like(given)
    spans = []
    for call in range(-CALLS // 3, CALLS):
        if not call:
            before, start = sent(), time.monotonic()
        got.zero_()
        time.sleep(PAUSE)
        spans.append(
            (time.monotonic(), seconds_of(lambda: dist.all_to_all_single(got, given, group=group)))
        )
        assert got.equal(wanted)
    used = (sent() - before) * 8 / (time.monotonic() - start) / GIGABIT
    # The namespaces share a clock. A call lasts from the last rank's start to the last one's end.
    both = zip(*gather_json(spans[-CALLS:]), strict=True)
    times = [max(map(sum, pair)) - max(begin for begin, _ in pair) for pair in both]
    return times, min(gather_json(used))


def one_rank(folder: str) -> None:
    dist.init_process_group("gloo")
    rank, store = dist.get_rank(), kv.Store(folder, LAYOUT)
    store.save(PROMPT, list(kv_of(PROMPT, LAYOUT)))
    settings = {"domain": str(rank), "host_memory": "4G"}
    group = hetccl_group(None, **settings)
    connectors = {
        name: kv.Connector(
            store, prefill=[0], decode=[1], group=hetccl_group(None, traffic_classes=on, **settings)
        )
        for name, on in (("KV, with classes", "1"), ("KV, classes off", "0"))
    }
    drains = [threading.Thread(target=drain, args=[each]) for each in connectors.values() if rank]
    for thread in drains:
        thread.start()
    figures: dict[str, list[tuple[list[float], float]]] = {n: [] for n in ("idle", *connectors)}
    for name in [*figures] * (1 + ROUNDS):
        with saturating(connectors[name]) if name != "idle" and not rank else nullcontext():
            figures[name].append(all_to_alls(group))
        dist.barrier()
    # Drop the first round, which pays for the first touch of the connectors' memory.
    figures = {name: rounds[1:] for name, rounds in figures.items()}
    times = {name: [t for each, _ in rounds for t in each] for name, rounds in figures.items()}
    for name, each in times.items():
        median, used = statistics.median(each), statistics.mean(used for _, used in figures[name])
        show(
            f"{name:17}{median * 1e3:6.2f} ms, {median / statistics.median(times['idle']):.2f}x; "
            f"90% within {statistics.quantiles(each, n=10)[-1] * 1e3:6.2f} ms; link {used:.0%} busy"
        )
    # The draining threads end when the prefill rank closes its connectors.
    for thread in drains:
        thread.join()
    for connector in connectors.values():
        connector.close()
    dist.destroy_process_group()


def main() -> None:
    if "RANK" in os.environ:
        return one_rank(sys.argv[1])
    with network(2) as made, tempfile.TemporaryDirectory() as folder:
        made.mesh({(0, 1): GIGABIT}, burst="32kb")
        names = "GLOO_SOCKET_IFNAME", "HETCCL_SOCKET_IFNAME"
        ranks = [(host, dict.fromkeys(names, f"to{1 - host}")) for host in range(2)]
        sys.exit(made.launch([__file__, folder], ranks))


if __name__ == "__main__":
    main()
