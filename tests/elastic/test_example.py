"""examples/elastic_llama.py, whose weights must end as those of one process."""

import re
import subprocess
import sys

import pytest
from support import CHECKOUT


@pytest.mark.slow
def test_llama_trains_on_while_a_rank_is_killed_and_replaced():
    command = [sys.executable, CHECKOUT / "examples" / "elastic_llama.py"]
    output = subprocess.check_output(command, text=True, timeout=240)
    assert output.count("caught") == output.count("rank 0 on") == 2
    for line in (
        "step 3 by members [0, 1, 2]",
        "step 4 by members [1, 2]",
        "step 10 by members [1, 2, 0]",
    ):
        assert line in output
    assert float(re.search(r"by at most (\S+)", output)[1]) < 1e-5
