"""Registration, and what importing costs."""

import os
import subprocess
import sys

import pytest

JOB = """
import torch, torch.distributed as dist
assert "hetccl" not in dist.Backend.default_device_backend_map.values()
dist.init_process_group("hetccl", store=dist.HashStore(), rank=0, world_size=1)
tensor = torch.arange(3.0)
dist.all_reduce(tensor, dist.ReduceOp.AVG)
print(dist.get_backend(), tensor.tolist())
"""


def python(code, folder, **settings):
    environment = {**os.environ, "HETCCL_DEVICE": "cpu", "HETCCL_SOCKET_IFNAME": "lo", **settings}
    return subprocess.run(
        [sys.executable, "-c", code],
        cwd=folder, env=environment, capture_output=True, text=True, timeout=120, check=True,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("imports", "autoload"),
    [
        ("", "1"),
        pytest.param("import hetccl", "1", marks=pytest.mark.slow),
        pytest.param("import torch, hetccl", "0", marks=pytest.mark.slow),
    ],
)
def test_the_backend_is_registered_whatever_is_imported_first(imports, autoload, tmp_path):
    result = python(imports + JOB, tmp_path, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload)
    assert result.stdout == "hetccl [0.0, 1.0, 2.0]\n"


def test_the_core_and_the_planner_import_without_torch(tmp_path):
    code = "import sys, hetccl._core, hetccl.planner.checker; print(*sys.modules)"
    assert not {"torch", "numpy"} & set(python(code, tmp_path).stdout.split())


@pytest.mark.slow
def test_the_log_explains_choices_and_names_a_misspelt_setting(tmp_path):
    log = python(JOB, tmp_path, HETCCL_DEBUG="INFO", HETCCL_TRANSPORTS="tcp").stderr
    assert "HETCCL_TRANSPORTS is not a setting" in log
    assert "did you mean HETCCL_TRANSPORT?" in log
    assert "domain 'cpu' has ranks [0], border ranks [0] and library builtin (it has one" in log
