import pytest

pytest.register_assert_rewrite("harness", "llama", "rdma_scenarios", "scenarios", "transport_suite")
