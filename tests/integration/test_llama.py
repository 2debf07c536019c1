"""examples/train_llama.py, whose loss must match that of one process."""

import subprocess
import sys

import pytest
from support.harness import layout, run
from support.scenarios import llama

pytestmark = pytest.mark.slow


def test_each_mode_matches_a_single_process():
    modes = ("ddp", "fsdp", "hsdp", "tp", "pipeline")
    run(llama.matches_one_process, layout("aabb", library="gloo"), modes, 6, limit=180)


def test_layers_and_tied_weights_split_across_the_border():
    run(llama.matches_one_process, layout("ab"), ("tp", "pipeline"), 6, True)


def test_the_example_starts_its_own_ranks_and_reports(tmp_path):
    text = tmp_path / "my text.txt"
    text.write_text("Grüße aus dem Rechenzentrum.\r\n" * 40, "utf-8-sig")
    flags = ["--layout=1+1", "--devices=cpu,cpu", "--steps=4", "--text", str(text)]
    output = subprocess.check_output(
        [sys.executable, llama.EXAMPLE, *flags], stderr=subprocess.STDOUT, text=True, timeout=180
    )
    assert "UserWarning" not in output
    assert "domain domain1: ranks [1], library builtin" in output
    assert "rank 0 on cpu, links: 1 by shm" in output
    losses = [float(line.split()[-1]) for line in output.splitlines() if " loss " in line]
    assert losses[3] < losses[0]
    assert losses[:4] == pytest.approx(losses[4:], abs=1e-3)
    assert "median step: hetccl" in output
