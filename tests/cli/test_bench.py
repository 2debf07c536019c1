"""`hetccl bench`: its launchers, its rivals and what it prints."""

import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.harness import layout, run

from hetccl import launch
from hetccl.cli.bench.cases import Case
from hetccl.cli.bench.options import COLLECTIVES, OPS
from hetccl.cli.bench.rivals import Mpi
from hetccl.cli.main import main
from hetccl.common.settings import parse_bytes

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
TIERS = {"alone": pytest.mark.slow, "torchrun": pytest.mark.slow, "mpirun": pytest.mark.exhaustive}


@pytest.mark.parametrize("launcher", [pytest.param(name, marks=TIERS[name]) for name in LAUNCHERS])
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


@pytest.mark.slow
def test_a_sweep_beside_mpi_as_json_and_as_a_plot(tmp_path):
    if not shutil.which("mpirun"):
        pytest.skip("needs mpirun")
    figures, picture = tmp_path / "my figures.json", tmp_path / "sweep.svg"
    command = [*LAUNCHERS["mpirun"], *BENCH, "--against=gloo,mpi"]
    command += ["--json", figures, "--plot", picture]
    output = subprocess.check_output(command, text=True, env=ENVIRONMENT, timeout=120)
    printed = [line.split() for line in output.splitlines() if not line.startswith("#")]
    stored = json.loads(figures.read_text())
    assert (stored["format"], stored["version"]) == ("hetccl-bench", 1)
    assert [row["nbytes"] for row in stored["rows"]] == [8, 2048, 524288]
    for line, row in zip(printed, stored["rows"], strict=True):
        timings = row["timings"]
        assert [timing["library"] for timing in timings] == ["hetccl", "hetccl", "gloo", "mpi"]
        assert [timing["wrong"] for timing in timings] == [0] * 4
        assert [f"{t['seconds'] * 1e6:.1f}" for t in timings] == [line[i] for i in (5, 9, 13, 18)]
        assert line[22] == f"{timings[3]['seconds'] / timings[1]['seconds']:.2f}x"
    for label in ("hetccl", "gloo", "mpi", "bus bandwidth (GB/s)"):
        assert f"<!-- {label} -->" in picture.read_text()


@pytest.mark.slow
def test_mpi_is_given_each_collective_rightly():
    if not shutil.which("mpirun"):
        pytest.skip("needs mpirun")
    command = [*LAUNCHERS["mpirun"], __file__]
    command[command.index("-n") + 1] = "3"
    subprocess.run(command, env=ENVIRONMENT, timeout=120, check=True)


def every_case_by_mpi():
    launch.init_world()
    rival = Mpi()
    for collective in COLLECTIVES:
        case = Case(collective, 60_000, torch.float32, "SUM", 1, torch.device("cpu"))
        case.fill(rival.in_place(case))
        rival.call(case)()
        assert case.wrong(rival.in_place(case)) == 0, collective
    dist.destroy_process_group()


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


def test_a_wrong_element_is_found_in_the_last_piece_of_a_long_block():
    with mock.patch.multiple(dist, get_rank=lambda _: 0, get_world_size=lambda _: 1):
        case = Case("broadcast", 2_500_000, torch.uint8, "SUM", 0, torch.device("cpu"))
    case.fill(True)
    _, result = case.tensors(True)
    assert (case.wrong(True), case.first_wrong(True)) == (0, "")
    right, result[-1] = int(result[-1]), 0
    assert (case.wrong(True), case.first_wrong(True)) == (1, f"element 2499999 is 0, not {right}")


@pytest.mark.slow
@pytest.mark.parametrize("op", ["SUM", "AVG"])
def test_a_bfloat16_sum_of_many_ranks_may_be_rounded_but_may_not_miss_a_rank(op):
    with mock.patch.multiple(dist, get_rank=lambda _: 0, get_world_size=lambda _: 48):
        case = Case("all_reduce", 4000, torch.bfloat16, op, 0, torch.device("cpu"))
    inputs = []
    for case.rank in range(48):
        case.fill(False)
        inputs.append(
            case.tensors(False)[0] * torch.tensor(1 / 48 if op == "AVG" else 1).bfloat16()
        )
    _, result = case.tensors(False)
    result.copy_(sum(inputs))  # This rounds after each rank, as a ring does.
    assert case.wrong(False) == 0
    for missing in range(48):
        result.copy_(sum(inputs[:missing] + inputs[missing + 1 :]))
        assert case.wrong(False) == inputs[missing].count_nonzero() > 100


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-b 1G -e 1M", "-b 1073741824 is above -e 1048576"),
        ("-b 8X", "'8X' is not a size"),
        ("--against nccl", "'nccl' is not gloo, mpi or gloo,mpi"),
        ("--against mpi", "run `mpirun -n 2 hetccl bench"),
        ("--plot sweep.txt", "does not end in .png, .svg or .pdf"),
        ("--json no/such/folder/a.json", "cannot write 'no/such/folder/a.json'"),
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
    sizes |= {"2T": 2 << 40, "0.5 TiB": 1 << 39}
    assert {text: parse_bytes(text) for text in sizes} == sizes


if __name__ == "__main__":
    every_case_by_mpi()
