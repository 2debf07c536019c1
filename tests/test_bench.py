import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from harness import layout, run

from hetccl.bench.cases import Case
from hetccl.bench.options import COLLECTIVES, OPS
from hetccl.cli import main
from hetccl.settings import parse_bytes

BENCH = ["-m", "hetccl", "bench", "allreduce_perf", "-b8", "-e1M", "-f256", "-n5", "--against=gloo"]
ENVIRONMENT = {**os.environ, "HETCCL_DEVICE": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
LAUNCHERS = {
    "alone": [sys.executable],
    "torchrun": [
        sys.executable, "-m", "torch.distributed.run",
        "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2",
    ],
    "mpirun": [
        "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2",
        "--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo", sys.executable,
    ],
}  # fmt: skip


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_sweep_beside_gloo(launcher):
    if launcher == "mpirun" and not shutil.which("mpirun"):
        pytest.skip("needs mpirun")
    command = [*LAUNCHERS[launcher], *BENCH]
    output = subprocess.check_output(command, text=True, env=ENVIRONMENT, timeout=120)
    rows = [line.split() for line in output.splitlines() if not line.startswith("#")]
    assert [row[:5] for row in rows] == [
        [str(size), str(size // 4), "float", "sum", "-1"] for size in (8, 2048, 524288)
    ]
    for row in rows:
        assert row[8] == row[12] == row[16] == "0"
        assert float(row[10]) == pytest.approx(int(row[0]) / float(row[9]) / 1e3, abs=0.02)
    assert "Out of bounds values : 0 OK" in output
    assert "Rank  0 links: 1 by shm" in output
    assert "host-staged bytes 0" in output
    assert output.count("minBytes") == 1, "one job, and not one for each launched process"


def every_case(rank):
    for collective in COLLECTIVES:
        kinds = [(torch.float32, "SUM")]
        if "reduce" in collective:
            kinds = [(dtype, op) for dtype in (torch.bfloat16, torch.int8) for op in OPS.values()]
        for dtype, op in kinds:
            case = Case(collective, 600_000, dtype, op, 1, torch.device("cpu"))
            for in_place in {False, case.has_in_place}:
                case.fill(in_place)
                unreduced = torch.tensor(case.wrong(in_place))
                dist.all_reduce(unreduced)
                assert unreduced > case.count // 2, "the check must notice a call that did nothing"
                case.call(in_place, None)()
                assert case.wrong(in_place) == 0, (collective, dtype, op, in_place)


def test_each_case_passes_its_check_only_once_it_has_run():
    run(every_case, layout("aab"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-b 1G -e 1M", "-b 1073741824 is above -e 1048576"),
        ("-b 8X", "'8X' is not a size"),
        ("-n 0", "'0' is not a whole number of at least 1"),
        ("-i 0", "-i 0 never reaches"),
        ("-r 2", "-r 2 is not one of the 2 ranks"),
        ("--layout 2+", "'' is not a whole number"),
        ("--layout 2+2 --devices cpu", "1 devices for 2 domains"),
    ],
)
def test_bad_flags_are_named(flags, words, capsys):
    with pytest.raises(SystemExit) as exit_:
        sys.exit(main(["bench", "all_reduce", *flags.split()]))
    assert exit_.value.code == 2
    assert words in capsys.readouterr().err


def test_sizes_as_people_write_them():
    sizes = {"8": 8, "64k": 65536, "256M": 1 << 28, " 1.5 GiB": 3 << 29, "2MB": 2 << 20, "7 b": 7}
    assert {text: parse_bytes(text) for text in sizes} == sizes
