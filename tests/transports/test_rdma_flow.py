"""Parts of the RDMA proxy, driven by hand. Each runs in a rank, which has the verbs double."""

import ctypes
from unittest.mock import Mock

import pytest
from support.doubles.nics import with_nics
from support.harness import layout, run

from hetccl import _core
from hetccl.device.memory import PAGE, HostMemory


def reads_are_credited_though_a_write_is_refused(_):
    from hetccl.transports.rdma.proxy.flow import Flow
    from pyverbs.pyverbs_error import PyverbsError

    page, lengths = HostMemory(PAGE), [ctypes.c_uint32(8)] * _core.RING_SLOTS
    flow = Flow(_core.relay_new(page.address, True, False, page), lengths, False, False, Mock())
    flow.go_on([Mock(write=Mock(side_effect=PyverbsError("refused")))])
    with pytest.raises(PyverbsError):
        flow.on_rank(1, 3)
    assert flow.restart_receiving() == (0, _core.RING_SLOTS + 3)


def the_detour_sends_nothing_after_a_bad_copy(_):
    from hetccl.transports.rdma.proxy.copier import CopyError
    from hetccl.transports.rdma.proxy.detour import Buffers, Detour

    page = HostMemory(PAGE)
    places = [page.address] * _core.RING_SLOTS
    layout = Mock(tx_slots=places, tx_descriptors=places, descriptor_bytes=8)
    # The second copy fails, or the group fails during it.
    for second, spoiled in ((CopyError, [False, False]), (b"2", [False, True, False])):
        slots, lifeline = Mock(obstacle="", read=Mock(side_effect=[b"1", second, b"3"])), Mock()
        buffers = Buffers(layout, slots, Mock(), Mock(side_effect=spoiled))
        detour = Detour({}, buffers, Mock(), lifeline, "")
        assert detour.agree(detour.announce()) == [detour] and not detour.prepare()
        for slot in range(3):
            detour.write(slot, (0, 1, 0))
        assert [call.args for call in lifeline.send.call_args_list] == [("write", b"1")]
        assert detour.prepare()


@pytest.mark.parametrize(
    "case",
    [reads_are_credited_though_a_write_is_refused, the_detour_sends_nothing_after_a_bad_copy],
)
def test_by_hand(case, tmp_path):
    run(case, with_nics(layout("a"), tmp_path), init=False)
