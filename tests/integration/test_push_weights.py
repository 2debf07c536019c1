"""examples/push_weights.sh, run as a user would: two torchruns, and a group between their jobs."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import CHECKOUT

SCRIPT = CHECKOUT / "examples" / "push_weights.sh"
STEPS = 4


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
def test_the_engine_has_the_trainers_weights_after_every_step():
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = {**os.environ, "PATH": path, "HETCCL_SOCKET_IFNAME": "lo"}
    # `timeout` sends SIGTERM, on which the script ends both jobs.
    command = ["timeout", "240", SCRIPT, f"--steps={STEPS}", f"--port={free_port()}"]
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "trainer domains: trainer0 [0, 1], trainer1 [2, 3]" in done.stdout
    assert "bridge domains: trainer0 [0], engine [1, 2]" in done.stdout
    reports = re.findall(r"engine step (\d+): logits off by (\S+) before .* by (\S+) ", done.stdout)
    assert [int(step) for step, _, _ in reports] == list(range(1, STEPS + 1))
    for _, before, after in reports:
        assert float(before) > 0.05, "the step must change the logits, or stale weights would pass"
        assert float(after) < 1e-3
    losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", done.stdout)]
    assert losses[-1] < losses[0] - 0.3
