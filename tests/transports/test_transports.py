"""The cases of support/scenarios/transport_suite.py, on the transports that need no hardware."""

import pytest
from support.doubles.nics import with_nics
from support.harness import layout, on_doubles
from support.scenarios import transport_suite

LINKS = [
    ("shm", "cpu cpu", "1"),
    ("tcp", "cpu cpu", "1"),
    ("tcp", "cpu cpu", "3"),
    ("ipc", "cuda:0 cuda:0", "1"),
    ("rdma", "cuda:0 cpu", "1"),
]
# These move many slots of data, and a link with several sockets has long slots.
LONG_CASES = {
    transport_suite.holds_back_a_sender_whose_receiver_is_slow,
    transport_suite.keeps_both_directions_busy,
}


@pytest.mark.parametrize(
    ("transport", "devices", "sockets", "case"),
    [
        pytest.param(
            *link, case, marks=pytest.mark.slow if link[2] != "1" and case in LONG_CASES else ()
        )
        for link in LINKS
        for case in transport_suite.CASES
    ],
)
def test_conformance(transport, devices, sockets, case, tmp_path):
    # The cases' lengths follow the slots, which must be long only to have several stripes.
    limits = {"host_memory": "8M" if sockets == "1" else "64M", "device_memory": "4M"}
    ranks = on_doubles(layout("ab", transport=transport, sockets=sockets, **limits), devices)
    if transport == "rdma":
        ranks = with_nics(ranks, tmp_path)
    transport_suite.check(case, ranks, transport)
