"""A real GPU that is late for every call, while its host runs ahead."""

import re
import time
from unittest import mock

import pytest
import torch
from support.harness import layout, needs_nvidia, on_devices, run
from support.scenarios import watching

pytestmark = needs_nvidia
CYCLES = 200_000_000


def trains_behind_a_long_kernel(rank, folder, how):
    if rank == 0:
        return watching.trains(rank, folder, 1, how)
    for _ in range(2):
        start = time.monotonic()
        torch.cuda._sleep(CYCLES)
        torch.cuda.synchronize()
    hertz = CYCLES / (time.monotonic() - start)
    with mock.patch.object(watching, "kernel_of", lambda s: torch.cuda._sleep(int(s * hertz))):
        return watching.trains(rank, folder, 1, how)


@pytest.mark.parametrize(
    ("devices", "how"),
    [("cpu cuda:0", "stream"), ("cpu cuda:0", "graph"), ("cuda:0 cuda:0", "stream")],
)
def test_the_late_gpu_is_named(devices, how, tmp_path, capsys):
    run(trains_behind_a_long_kernel, on_devices(layout("ab"), *devices.split()), tmp_path, how)
    watching.set_clocks_apart(tmp_path)
    _, report = watching.doctor(tmp_path, capsys)
    assert re.search(r"Habitually late: rank 1 on [^,]*\n", report), report
