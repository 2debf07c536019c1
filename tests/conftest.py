import pytest

pytest.register_assert_rewrite(
    "balancing",
    "built_on_torch",
    "copied_outputs",
    "expert_clients",
    "experts",
    "faults",
    "harness",
    "llama",
    "namespaces",
    "own_timeouts",
    "rdma_scenarios",
    "scenarios",
    "surface",
    "tensor_kinds",
    "transport_suite",
)
