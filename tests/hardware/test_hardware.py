"""For the owner of any vendor's card, or of an RDMA NIC: the real thing, on one host.

HETCCL_IB_* and the vendors' own settings reach the ranks.
"""

import os
from pathlib import Path

import pytest
import torch
from support import scenarios
from support.harness import each_with, layout, on_devices, run
from support.scenarios import transport_suite

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
CARDS = torch.accelerator.device_count() if ACCELERATOR else 0
HAS_NIC = any(Path("/sys/class/infiniband").glob("*"))
SETTINGS = {
    "HETCCL_HOST_MEMORY": "32M",
    "HETCCL_DEVICE_MEMORY": "32M",
    **{name: value for name, value in os.environ.items() if name.startswith("HETCCL_IB_")},
}

transports = pytest.mark.parametrize(
    "transport",
    [
        pytest.param("shm", marks=pytest.mark.skipif(not CARDS, reason="needs an accelerator")),
        pytest.param("rdma", marks=pytest.mark.skipif(not HAS_NIC, reason="needs an RDMA NIC")),
    ],
)


def on_cards(domains, transport):
    devices = [f"{ACCELERATOR.type}:{r % CARDS}" if CARDS else "cpu" for r in range(len(domains))]
    return each_with(on_devices(layout(domains, transport=transport), *devices), SETTINGS)


@transports
@pytest.mark.parametrize("case", transport_suite.CASES, ids=lambda case: case.__name__)
def test_conformance(transport, case):
    transport_suite.check(case, on_cards("ab", transport), transport)


@transports
def test_every_collective_on_two_domains_of_two(transport):
    """With a card for each rank of a domain, the vendor's library joins them."""
    calls = (0, 1, 37, 700_001), scenarios.REDUCIBLE
    results = run(scenarios.every_collective, on_cards("aabb", transport), *calls, limit=300)
    scenarios.assert_bit_identical(results)
    assert results[0][1]["links"][2] == transport
