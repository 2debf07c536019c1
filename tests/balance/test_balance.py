"""hetccl.balance, against one process. The jobs are few, since starting one is what takes time."""

import pytest
from support.harness import layout, run
from support.scenarios.balancing import in_turn
from support.scenarios.balancing.drift import DRIFT, drift_on_two_dimensions
from support.scenarios.balancing.measuring import MEASURING
from support.scenarios.balancing.mesh import MESH, mesh_where_a_torch_sorts_groups
from support.scenarios.balancing.training import TRAINING

pytestmark = pytest.mark.slow


def test_on_two_equal_domains():
    run(in_turn, layout("abab"), TRAINING + MEASURING + DRIFT + MESH)


def test_on_unequal_domains_that_no_mesh_keeps_in_order():
    run(
        in_turn, layout("abbaaa"), [*MESH, mesh_where_a_torch_sorts_groups, drift_on_two_dimensions]
    )
