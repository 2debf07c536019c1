"""Installing as users do, into a new environment outside the checkout."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from support import CHECKOUT


def output_of(*command, folder):
    environment = {**os.environ, "HETCCL_DEVICE": "cpu"}
    return subprocess.check_output(command, cwd=folder, env=environment, text=True, timeout=300)


@pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="needs a git checkout")
@pytest.mark.parametrize(
    "source",
    [
        pytest.param("git", marks=pytest.mark.slow),
        pytest.param("wheel", marks=pytest.mark.exhaustive),
    ],
)
def test_it_installs_and_runs_the_benchmark(source, tmp_path):
    home, target = tmp_path / "environment", f"git+{CHECKOUT.as_uri()}"
    venv.create(home)
    # torch, pip and setuptools are borrowed. A folder named so does not run its own .pth files,
    # and so brings no editable hetccl.
    own = Path(sysconfig.get_path("purelib", vars={"base": home}))
    borrowed = [folder for folder in sys.path if folder.endswith("-packages")]
    (own / "borrowed.pth").write_text("\n".join(borrowed))
    python, offline = home / "bin" / "python", ["--quiet", "--no-deps", "--no-build-isolation"]
    if source == "wheel":
        output_of(python, "-m", "pip", "wheel", *offline, target, folder=tmp_path)
        (target,) = tmp_path.glob("hetccl-*-cp310-abi3-linux_*.whl")
    output_of(python, "-m", "pip", "install", "-I", *offline, target, folder=tmp_path)
    found = output_of(python, "-c", "from hetccl import _core; print(_core)", folder=tmp_path)
    assert f"{own}/hetccl/_core.abi3.so" in found
    assert [path.name for path in own.iterdir() if path.is_dir() and "-" not in path.name] == [
        "hetccl"
    ]
    table = output_of(
        home / "bin" / "hetccl", "bench", "all_reduce", "-b1M", "-e1M", folder=tmp_path
    )
    assert "Out of bounds values : 0 OK" in table
