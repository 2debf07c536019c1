import pytest

pytest.register_assert_rewrite(
    "balancing",
    "built_on_torch",
    "expert_clients",
    "experts",
    "faults",
    "harness",
    "llama",
    "namespaces",
    "rdma_scenarios",
    "scenarios",
    "stream_order",
    "surface",
    "tensor_kinds",
    "transport_suite",
)
