import pytest
import transport_suite
from harness import layout


@pytest.mark.parametrize("case", transport_suite.CASES, ids=lambda case: case.__name__)
@pytest.mark.parametrize(
    ("transport", "device", "sockets"),
    [("shm", "cpu", "1"), ("tcp", "cpu", "1"), ("tcp", "cpu", "3"), ("ipc", "double", "1")],
)
def test_conformance(transport, device, sockets, case):
    limits = {"host_memory": "64M", "device_memory": "4M"}
    ranks = layout("ab", transport=transport, device=device, sockets=sockets, **limits)
    transport_suite.check(case, ranks, transport)
