"""A short run of scripts/soak."""

import re
import subprocess
import sys

import pytest
from support.soak.episodes import FEATURES


@pytest.mark.slow
def test_a_short_soak_finds_nothing():
    command = [
        sys.executable,
        "-m",
        "support.soak",
        "--seed=1",
        "--calls=2000",
        "--faults=4",
        "--rejoins=2",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) calls", done.stdout)[1]) >= 2000
    for kind in ("kill", "freeze", "pause", "rejoin"):
        assert re.search(rf"^{kind}: [1-9]", done.stdout, re.MULTILINE), done.stdout
    for feature in (*FEATURES, "calls made by handlers", "calls refused to handlers"):
        assert re.search(rf"\b{feature}: [1-9]", done.stdout), done.stdout
