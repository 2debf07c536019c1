"""The stream between two RDMA proxies, whose socket is cut at random bytes."""

import random
import socket
import struct
from contextlib import suppress

import pytest
from hetccl.transports.rdma.proxy.events import Events
from hetccl.transports.rdma.proxy.lifeline import Lifeline
from hetccl.transports.rdma.proxy.messages import VerbsError

MOST_PAYLOAD = 1 << 19


class End:
    """A lifeline, and the far end of its socket, where the test plays the network."""

    def __init__(self, events):
        self.sent, self.received, self.network = [], [], None
        self.lifeline = Lifeline(events, MOST_PAYLOAD, self._on_frame, lambda function: function())

    def _on_frame(self, frame, payload):
        self.received.append((frame["number"], bytes(payload)))

    def send(self, payload):
        self.lifeline.send("test", payload, number=len(self.sent))
        self.sent.append((len(self.sent), payload))

    def plug_in(self, peer_received):
        if self.network:
            self.network.close()
        ours, self.network = socket.socketpair()
        with ours:
            self.lifeline.resume(ours.fileno(), peer_received)
        self.network.setblocking(False)

    def close(self):
        self.lifeline.close()
        self.network.close()


@pytest.fixture
def ends():
    events = Events()
    made = [End(events), End(events)]
    for end in made:
        end.plug_in(0)
    yield events, *made
    for end in made:
        end.close()
    events.close()


def test_every_frame_arrives_once_though_bytes_are_lost_at_each_cut(ends):
    (events, one, other), dice = ends, random.Random(0)

    def carry():
        for sender, receiver in ((one, other), (other, one)):
            with suppress(BlockingIOError):
                receiver.network.sendall(sender.network.recv(dice.choice((1, 7, 1 << 16))))
            events.dispatch()

    for _ in range(200):
        dice.choice((one, other)).send(dice.randbytes(dice.choice((0, 5, 300_000))))
        for _ in range(dice.randrange(12)):
            carry()
        if dice.random() < 0.3:
            one.network.shutdown(socket.SHUT_RDWR)
            events.dispatch()
            assert not one.lifeline.is_connected
            counts = one.lifeline.suspend(), other.lifeline.suspend()
            one.plug_in(counts[1])
            other.plug_in(counts[0])
    for _ in range(2000):
        carry()
    assert (one.received, other.received) == (other.sent, one.sent)
    # A frame confirms what its sender has received, so the peer forgets that.
    other.send(b"")
    for _ in range(50):
        carry()
    with pytest.raises(VerbsError, match="cannot go on from byte 0"):
        one.plug_in(0)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (struct.pack("!QII", 0, 2, MOST_PAYLOAD + 1), "a frame of 524291 bytes"),
        (struct.pack("!QII", 0, 2, 0) + b"{]", "malformed"),
    ],
)
def test_a_bad_frame_is_refused(ends, data, cause):
    events, one, _ = ends
    one.network.sendall(data)
    with pytest.raises(VerbsError, match=cause):
        events.dispatch()
