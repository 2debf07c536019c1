"""PyTorch's own distributed tests, run on hetccl by support/programs/torch_suite.py."""

import re
import subprocess
import sys

import pytest
from support import PROGRAMS


@pytest.mark.slow
@pytest.mark.parametrize(("like", "names", "least"), [("gloo", "", 88), ("mpi", "all_to_all", 12)])
def test_pytorchs_own_suite(like, names, least, tmp_path):
    driver = PROGRAMS / "torch_suite.py"
    command = [sys.executable, driver, "--like", like, "-k", names, "-j3", "--logs", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    report = re.sub("(?m)^(SKIPPED|PASSED).*\n", "", result.stdout) + result.stderr
    assert result.returncode == 0, report
    passed, refused = map(int, re.search(r"(\d+) passed, 0 failed, (\d+) ref", report).groups())
    assert passed >= least, report
    assert refused <= 2, report
