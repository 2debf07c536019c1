"""A world with GPU ranks loses the store's host, and admits a replacement."""

import pytest
from support.harness import layout, needs_nvidia, on_devices, run, with_nccl
from support.scenarios import meshes
from support.scenarios.regrouping import is_replaced, results_without

pytestmark = needs_nvidia

GPU = "cuda:0"


@pytest.mark.parametrize(
    "ranks",
    [
        on_devices(layout("abcd"), GPU, GPU, "cpu", GPU),
        with_nccl(on_devices(layout("aaaba"), GPU, GPU, GPU, "cpu", GPU)),
    ],
    ids=["links", "nccl"],
)
def test_a_killed_gpu_rank_is_replaced(tmp_path, ranks):
    results = results_without({0}, is_replaced, ranks, tmp_path / "join.json", limit=180)
    assert all(each == results[0] for each in results)


def test_an_old_mesh_raises_and_a_new_one_of_its_shape_is_right(tmp_path):
    ranks = on_devices(layout("ab"), GPU, GPU)
    run(meshes.ranks_change_places, ranks, tmp_path / "join.json", init=False)
