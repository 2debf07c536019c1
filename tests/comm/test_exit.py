"""Groups serve every call until the process really ends."""

import subprocess
import sys

import pytest
import torch
from support.programs import exits
from support.scenarios import same
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_threads_and_exit_handlers_may_make_the_last_calls(method, tmp_path):
    subprocess.run([sys.executable, exits.__file__, tmp_path, method], check=True, timeout=120)
    notes = ["thread-0", "thread-1", "received"]
    # Other children of multiprocessing may run no exit handlers at all.
    notes += ["atexit-0", "atexit-1"] * (method == "spawn")
    assert [note for note in notes if not (tmp_path / note).exists()] == []
    dcp_to_torch_save(tmp_path / "checkpoint", tmp_path / "whole")
    for rank in range(2):
        same(torch.load(tmp_path / "whole")[f"rank {rank}"], exits.weights(rank))
