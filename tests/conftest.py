import pytest

pytest.register_assert_rewrite("harness", "llama", "scenarios", "transport_suite")
