"""`hetccl run`: the program's view, the launchers' variables, and the redirection."""

import ast
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.doubles import VENDORS
from support.harness import layout, run
from torch.distributed import distributed_c10d, init_process_group, new_group
from torch.distributed.device_mesh import init_device_mesh

import hetccl
from hetccl import launch
from hetccl.c10d import redirect
from hetccl.cli.main import main
from hetccl.common import log

RUN = [sys.executable, "-m", "hetccl", "run"]
EXPORTED = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
LAUNCHERS = {
    "mpirun": ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"],
    "mpiexec.hydra": ["-launcher", "fork", "-iface", "lo"],
}


@pytest.fixture
def environment(monkeypatch):
    """One that no launcher has touched, and that is dropped after the test."""
    foreign = re.compile(rf"SLURM|OMPI_|PMI|MPI_|HETCCL_|.*_VISIBLE_DEVICES|{'|'.join(EXPORTED)}")
    clean = {name: value for name, value in os.environ.items() if not foreign.match(name)}
    monkeypatch.setattr(os, "environ", clean)
    monkeypatch.setattr(log, "_warned", set())
    return clean


def outcome(command, folder):
    done = subprocess.run(
        command, cwd=folder, env=os.environ, capture_output=True, text=True, timeout=120
    )
    return done.returncode, done.stdout, done.stderr


PROBE = """
import os, sys
print(sys.argv, sys.path[0], __name__, __file__, __spec__ and __spec__.name, sys.flags)
print(sys.stdout.write_through, "torch" in sys.modules, "RANK" in os.environ)
sys.exit(7) if "--exit" in sys.argv else 1 / 0
"""


@pytest.mark.parametrize(
    ("flags", "target", "status"),
    [
        ([], ["app/__main__.py", "--", "-h", "-m", "two words", "$HOME", ""], 1),
        (["-u", "-O"], ["-m", "app", "--help", "--exit"], 7),
        ([], ["app", "--exit"], 7),
    ],
)
def test_the_program_sees_what_it_would_under_python(flags, target, status, tmp_path, environment):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(PROBE)
    expected = outcome([sys.executable, *flags, *target], tmp_path)
    assert expected[0] == status
    assert outcome([sys.executable, *flags, *RUN[1:], *target], tmp_path) == expected


def test_a_command_on_the_path_is_a_target(tmp_path, environment):
    script = tmp_path / "bin" / "train"
    script.parent.mkdir()
    script.write_text('#!/bin/sh\necho "$1 $RANK"; yes | head -n 1\n')
    script.chmod(0o755)
    (tmp_path / "train").mkdir()
    environment.update(OPEN_MPI, PATH=f"{script.parent}:{environment['PATH']}")
    assert outcome([*RUN, "train", "-h"], tmp_path) == (0, "-h 1\ny\n", "")


@pytest.mark.parametrize(
    ("arguments", "settings", "words"),
    [
        ([], {}, "required: TARGET"),
        (["-m"], {}, "required: TARGET"),
        (["--fast", __file__], {}, "unrecognized arguments: --fast"),
        (["absent.train"], {}, "'absent.train' is not a file, nor a command on PATH"),
        ([__file__], {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, "keeps torch from loading hetccl"),
        ([__file__], {"RANK": "1"}, "WORLD_SIZE is not set"),
    ],
)
def test_a_bad_command_is_named(arguments, settings, words, environment, capsys, monkeypatch):
    monkeypatch.setattr(os, "execv", lambda *command: pytest.fail(f"ran {command}"))
    environment.update(settings)
    with pytest.raises(SystemExit) as exit_:
        sys.exit(main(["run", *arguments]))
    assert exit_.value.code == 2
    assert words in capsys.readouterr().err


def variables(text, prefix=""):
    return dict(f"{prefix}{pair}".split("=", 1) for pair in text.split())


# In the form that Open MPI 4.1, MPICH 5.0 and Slurm 22.05 give them.
OPEN_MPI = variables("RANK=1 SIZE=2 LOCAL_RANK=1 LOCAL_SIZE=2", "OMPI_COMM_WORLD_")
MPICH = variables("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2")
TORCHRUN = variables(
    "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=29500"
)
BATCH = variables("JOB_ID=7 PROCID=0 LOCALID=0 NTASKS=5 JOB_NODELIST=nv[09-10]", "SLURM_")
STEP = BATCH | variables(
    "STEP_ID=0 PROCID=4 LOCALID=1 GTIDS=3,4 STEP_NUM_TASKS=5 STEP_NODELIST=nv[09-10]", "SLURM_"
)
HETEROGENEOUS = STEP | variables(
    "HET_SIZE=3 STEP_NODELIST=amd-1,nv[09-10] JOB_NODELIST_HET_GROUP_0=nv10 "
    "JOB_NODELIST_HET_GROUP_1=nv09 JOB_NODELIST_HET_GROUP_2=amd-1",
    "SLURM_",
)
OLDER_SPELLING = {name.replace("_HET_G", "_PACK_G"): v for name, v in HETEROGENEOUS.items()}


def exported(environment, given):
    for name in EXPORTED:
        environment.pop(name, None)
    environment.update(given)
    launch.export()
    return [environment.get(name, "-") for name in EXPORTED]


@pytest.mark.parametrize(
    ("given", "changes", "expected"),
    [
        ({}, "", "- - - - - -"),
        (TORCHRUN, "", "5 8 1 4 head 29500"),
        ({}, "RANK=1 WORLD_SIZE=2", "1 2 - - - -"),
        (OPEN_MPI, "", "1 2 1 2 127.0.0.1"),
        (OPEN_MPI, "MASTER_PORT=1234", "1 2 1 2 127.0.0.1 1234"),
        (MPICH, "MASTER_ADDR=head", "3 4 1 2 head"),
        (STEP, "", "4 5 1 2 nv09"),
        (STEP, "MASTER_ADDR=head MASTER_PORT=1234", "4 5 1 2 head 1234"),
        (STEP, "SLURM_STEP_NODELIST=nv10", "4 5 1 2 127.0.0.1"),
        (STEP, "SLURM_STEP_NODELIST=r[07,9-11]n[008-010].x,b", "4 5 1 2 r07n008.x"),
        (STEP, "PMI_RANK=4 PMI_SIZE=5", "4 5 1 2 nv09"),
        # Processes of an allocation that srun did not start as tasks.
        (BATCH, "", "- - - - - -"),
        (STEP, "SLURM_STEP_ID=4294967290", "- - - - - -"),
        # Rank 0 is on the first component that the step uses.
        (HETEROGENEOUS, "", "4 5 1 2 nv10"),
        (OLDER_SPELLING, "", "4 5 1 2 nv10"),
        (HETEROGENEOUS, "SLURM_STEP_NODELIST=amd-1,nv09", "4 5 1 2 nv09"),
        # Nested launchers.
        (STEP | OPEN_MPI | TORCHRUN, "", "5 8 1 4 head 29500"),
        (STEP | TORCHRUN, "RANK=2 WORLD_SIZE=5 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1", "2 5 0 1 head"),
        (STEP | OPEN_MPI, "", "1 2 1 2 127.0.0.1"),
        (STEP | MPICH, "MASTER_ADDR=head", "3 4 1 2 head"),
        # A wrapper's own variables.
        (STEP, "RANK=4 LOCAL_RANK=0", "4 5 0 2 nv09"),
        (OPEN_MPI, "RANK=9 WORLD_SIZE=10", "9 10 1 - - -"),
        # LOCAL_RANK is a device that the task can see.
        (STEP, "CUDA_VISIBLE_DEVICES=GPU-8932f937", "4 5 0 2"),
        (STEP, "ROCR_VISIBLE_DEVICES=2,3 HIP_VISIBLE_DEVICES=1", "4 5 0 2"),
        (TORCHRUN, "ASCEND_RT_VISIBLE_DEVICES=3", "5 8 0 4"),
        (STEP, "CUDA_VISIBLE_DEVICES=2,3", "4 5 1 2"),
        (STEP, "CUDA_VISIBLE_DEVICES=", "4 5 1 2"),
        (STEP, "CUDA_VISIBLE_DEVICES=3 HETCCL_DEVICE=cpu", "4 5 1 2"),
    ],
)
def test_what_each_launcher_exports(given, changes, expected, environment):
    found = exported(environment, given | variables(changes))
    assert found[: len(expected.split())] == expected.split()
    assert (launch.find() is not None) == (found[0] != "-")
    assert launch.local_rank() == (None if found[2] == "-" else int(found[2]))
    launch.export()
    assert [environment.get(name, "-") for name in EXPORTED] == found, (
        "a nested run changes nothing"
    )


def test_a_port_belongs_to_a_step(environment):
    changes = ["", "SLURM_PROCID=1", "SLURM_STEP_ID=1", "SLURM_JOB_ID=8"]
    ports = [int(exported(environment, STEP | variables(change))[-1]) for change in changes]
    assert ports[0] == ports[1]
    assert len(set(ports)) == 3
    assert all(1024 <= port < 32768 for port in ports)


def test_a_command_typed_in_sruns_shell_is_not_a_task(environment, monkeypatch):
    given = STEP | variables("SLURM_PTY_PORT=40000 SLURM_TASK_PID=1")
    monkeypatch.setattr(os, "ctermid", lambda: os.devnull)
    assert exported(environment, given)[0] == "-"
    assert exported(environment, given | {"SLURM_TASK_PID": str(os.getpid())})[0] == "4"
    monkeypatch.setattr(os, "ctermid", lambda: f"{os.devnull}/absent")
    assert exported(environment, given)[0] == "4"


def test_a_world_size_that_gives_way_is_reported(environment, caplog):
    assert exported(environment, STEP | {"WORLD_SIZE": "16"})[1] == "5"
    assert "rank 4: WORLD_SIZE=16 gives way to the 5 ranks that srun started" in caplog.text


@pytest.mark.parametrize(
    ("given", "changes", "words"),
    [
        (TORCHRUN, "RANK=8", "RANK=8 is not below WORLD_SIZE=8"),
        (TORCHRUN, "WORLD_SIZE=two", "WORLD_SIZE='two' is not a whole number"),
        (STEP, "MASTER_PORT=70000", "MASTER_PORT='70000' is not a whole number from 1 to 65535"),
        (STEP, "RANK=0 WORLD_SIZE=5 LOCAL_RANK=0", "RANK=0, but srun made this rank 4"),
        (STEP, "SLURM_STEP_NODELIST=nv[09-", "'nv[09-' is not a list of nodes; export MASTER_ADDR"),
        (STEP, "SLURM_PROCID=0 SLURMD_NODENAME=nv10", "export MASTER_ADDR=nv10"),
        (MPICH, "", "rank 3 needs mpi4py"),
    ],
)
def test_a_bad_variable_is_named(given, changes, words, environment, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ValueError, match=re.escape(words)):
        exported(environment, given | variables(changes))


def launched(launcher, folder, *target):
    if not shutil.which(launcher):
        pytest.skip(f"needs {launcher}")
    status, output, errors = outcome([launcher, *LAUNCHERS[launcher], "-n", "2", *target], folder)
    assert status == 0, errors
    return output


SHOW = [*RUN, "sh", "-c", 'echo "$RANK/$WORLD_SIZE $MASTER_ADDR $MASTER_PORT"']


def test_ranks_on_several_hosts_ask_rank_zero(tmp_path, environment):
    pytest.importorskip("mpi4py")
    environment["OMPI_MCA_btl"] = "self,vader"
    output = launched("mpirun", tmp_path, "env", "OMPI_COMM_WORLD_LOCAL_SIZE=1", *SHOW)
    meeting = f"{socket.getfqdn()} {int(output.split()[2])}"
    assert sorted(output.splitlines()) == [f"{rank}/2 {meeting}" for rank in (0, 1)]


def test_mpichs_ranks_agree_on_a_port_of_their_own(tmp_path, environment):
    # Behind a shell that stays, the ranks have different parents.
    output = launched("mpiexec.hydra", tmp_path, "sh", "-c", '"$@" || exit', "sh", *SHOW)
    port = output.split()[2]
    assert sorted(output.splitlines()) == [f"{rank}/2 127.0.0.1 {port}" for rank in (0, 1)]
    assert int(port) != launch.place.port_of("")


STARTER = """
import os, subprocess, sys
os.environ.update(HETCCL_DOMAIN="domain" + os.environ["RANK"], HETCCL_DEVICE="cpu")
subprocess.run([sys.executable, "worker.py"], check=True)
"""
WORKER = """
import json, pathlib, torch
from torch.distributed import all_reduce, get_backend, get_rank, init_process_group
init_process_group("nccl")
total = torch.tensor(get_rank() + 1)
all_reduce(total)
import hetccl
report = [get_backend(), total.item(), sorted(hetccl.stats()["domains"])]
pathlib.Path(f"{get_rank()}.json").write_text(json.dumps(report))
"""


@pytest.mark.slow
def test_a_programs_own_workers_are_redirected_under_mpirun(tmp_path, environment):
    (tmp_path / "starter.py").write_text(STARTER)
    (tmp_path / "worker.py").write_text(WORKER)
    launched("mpirun", tmp_path, *RUN, "starter.py")
    reports = [json.loads(Path(tmp_path, f"{rank}.json").read_text()) for rank in (0, 1)]
    assert reports == [["hetccl", 3, ["domain0", "domain1"]]] * 2


def emulated_op(group=None):
    """Who adds up the group's ranks. Only a hetccl group has statistics."""
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total, group=group)
    assert total == sum(rank + 1 for rank in dist.get_process_group_ranks(group))
    if dist.get_backend(group) == "hetccl":
        assert len(hetccl.stats(group)["domains"]) == dist.get_world_size(group)
    return dist.get_backend(group)


def start(launch, attempt, backend, init=init_process_group):
    store = dist.PrefixStore(str(attempt), dist.TCPStore("127.0.0.1", launch.port))
    timeout = timedelta(seconds=launch.timeout)
    init(backend, store=store, rank=launch.rank, world_size=launch.size, timeout=timeout)


def every_request(launch):
    redirect.install()
    assert {dist.get_default_backend_for_device(kind) for kind in ("cpu", "cuda")} == {"hetccl"}
    names = [dist.Backend.NCCL, "NCCL", "hccl", "cuda:nccl", "npu:hccl", "cpu:gloo,cuda:nccl"]
    # Vendors' ranks ask for one group by different names.
    for attempt, name in enumerate([None, *(names[::-1] if launch.rank else names)]):
        start(launch, attempt, name)
        assert emulated_op() == "hetccl", name
        dist.destroy_process_group()

    start(launch, "subgroups", "nccl")
    assert {emulated_op(new_group(backend=name)) for name in (None, "nccl", "hccl")} == {"hetccl"}
    assert emulated_op(new_group(backend="gloo")) == "gloo"
    assert emulated_op(new_group(backend="cpu:gloo")) == "cpu:gloo"
    mesh = init_device_mesh("cpu", (2, 1), backend_override={0: "nccl"})
    assert {emulated_op(group) for group in mesh.get_all_groups()} == {"hetccl"}
    dist.destroy_process_group()

    start(launch, "gloo", "gloo")
    assert [emulated_op(), emulated_op(new_group())] == ["gloo", "gloo"]
    assert any("stays on Gloo" in warning for warning in log._warned)
    assert emulated_op(new_group(backend="nccl")) == "hetccl"
    dist.destroy_process_group()


def test_default_nccl_and_hccl_requests_go_to_hetccl_and_gloo_stays():
    run(every_request, layout("ab"), init=False)


def behind_transfer_to_npu(launch, source):
    definitions = ast.parse(source.read_text()).body
    wrapper = next(node for node in definitions if getattr(node, "name", "") == "_wrapper_hccl")
    exec(f"from functools import wraps\n{ast.unparse(wrapper)}", theirs := {})
    wrap = theirs["_wrapper_hccl"]
    # torch loads its extensions in no fixed order.
    if launch.rank == 0:
        redirect.install()
    distributed_c10d._new_group_with_tag = wrap(distributed_c10d._new_group_with_tag)
    if launch.rank == 1:
        redirect.install()
    start(launch, 0, "cpu:gloo,cuda:nccl", wrap(init_process_group))
    return emulated_op(), emulated_op(new_group(backend="nccl"))


def test_names_that_transfer_to_npu_has_rewritten():
    source = VENDORS / "torch_npu/contrib/transfer_to_npu.py"
    if not source.exists():
        pytest.skip("needs torch_npu's source; run scripts/fetch-vendors")
    assert run(behind_transfer_to_npu, layout("ab"), source, init=False) == [("hetccl",) * 2] * 2


def without_a_launcher(_launch):
    redirect.install()
    mesh = init_device_mesh("cpu", (1,))
    assert emulated_op(mesh.get_group()) == "hetccl"
    assert any("a job of one rank" in warning for warning in log._warned)
    dist.destroy_process_group()
    with pytest.raises(ValueError, match="MASTER_ADDR"):
        init_process_group("nccl", rank=0, world_size=2)


def test_a_program_run_alone_is_a_job_of_one():
    run(without_a_launcher, layout("a"), init=False)
