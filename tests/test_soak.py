"""A short run of scripts/soak."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_short_soak_finds_nothing():
    command = [sys.executable, "-m", "soak", "--seed=1", "--calls=500", "--faults=4"]
    done = subprocess.run(
        command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=180
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) calls", done.stdout)[1]) >= 500
    for kind in ("kill", "freeze", "pause"):
        assert re.search(rf"^{kind}: [1-9]", done.stdout, re.MULTILINE), done.stdout
