"""Devices, completion queues and reliable-connected queue pairs."""

import errno
import os
import queue
import secrets
import socket
import threading
import time
import zlib
from collections import deque
from contextlib import suppress
from ipaddress import IPv6Address
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

from . import faults
from .memory import LOCAL_WRITE, RELAXED, REMOTE_READ, REMOTE_WRITE, SETTINGS, PyverbsError, warm_up

WRITE, WRITE_WITH_IMMEDIATE, READ, SIGNALED = 0, 1, 4, 2
LOCAL_PROTECTION, FLUSHED, REMOTE_ACCESS, RETRY_EXCEEDED, NOT_READY = 4, 5, 10, 12, 13
AHAttr = GlobalRoute = QPAttr = QPCap = QPInitAttr = RecvWR = SimpleNamespace
GID = str

# Held while memory is touched, so that none is once its queue pair has been closed.
_lock = threading.RLock()
_timeouts = []


class Context:
    def __init__(self, name):
        self.name, self.folder = name, Path(SETTINGS["sysfs"], "class/infiniband", name)
        if name in SETTINGS.get("hidden", ""):
            raise PyverbsError(f"Failed to find device {name}")

    def query_port(self, number):
        return SimpleNamespace(
            lid=0, active_mtu=5, flags=0, max_msg_sz=SETTINGS.get("max_msg_sz", 1 << 30)
        )

    def close(self):
        pass


class CompChannel:
    def __init__(self, context):
        self.fd = os.eventfd(0)

    def get_cq_event(self, expected):
        os.eventfd_read(self.fd)


class CQ:
    def __init__(self, context, capacity, owner, channel):
        self._channel, self._completions, self._armed = channel, deque(), False

    def add(self, pair, wr_id, status, imm_data=0, reaped=lambda: None):
        with _lock:
            completion = SimpleNamespace(pair=pair, wr_id=wr_id, status=status, imm_data=imm_data)
            self._completions.append((completion, reaped))
            if self._armed:
                self._armed = False
                os.eventfd_write(self._channel.fd, 1)

    def poll(self, most):
        taken = [self._completions.popleft() for _ in range(min(most, len(self._completions)))]
        for _, reaped in taken:
            reaped()
        return len(taken), [completion for completion, _ in taken]

    def purge(self, pair):
        """Drops a destroyed queue pair's completions, as mlx5 does."""
        self._completions = deque(each for each in self._completions if each[0].pair is not pair)

    def req_notify(self):
        with _lock:
            self._armed = True

    def ack_events(self, count):
        pass


class SGE:
    def __init__(self, addr, length, lkey):
        self.addr, self.length, self.lkey = addr, length, lkey


class SendWR:
    def __init__(self, opcode, num_sge, sg, send_flags):
        self.opcode, self.num_sge, self.send_flags = opcode, num_sge, send_flags
        self.sg_list = SGE(**vars(sg[0]))
        self.wr_id, self.imm_data, self.next_wr = 0, 0, None

    def set_wr_rdma(self, rkey, addr):
        self.remote = rkey, addr


class QP:
    def __init__(self, pd, wanted, attributes):
        self._pd, self._wanted, self.qp_num = pd, wanted, secrets.randbits(24)
        self._receives, self._posted = deque(), queue.SimpleQueue()
        # Requests stay in the send queue until a later completion is polled.
        self._queued, self._closed, self._listener = deque(), False, None
        self._has_failed = self._refuses = False

    def to_rts(self, attributes):
        assert not self._listener, "the queue pair is already connected"
        if attributes.dest_qp_num != self.qp_num and len(_timeouts) < SETTINGS.get("lost_arps", 0):
            _timeouts.append(self.qp_num)
            with open(Path(SETTINGS["sysfs"], "timeouts"), "a") as log:
                log.write(f"{self.qp_num}\n")
            raise PyverbsError("Failed to modify QP state to RTR", errno.ETIMEDOUT)
        self._attributes, route = attributes, attributes.ah_attr.gr
        gid = self._pd.context.folder / f"ports/{attributes.port_num}/gids/{route.sgid_index}"
        if not int(gid.read_text().replace(":", ""), 16):
            raise PyverbsError("Failed to modify QP state to RTR", errno.ENODATA)
        is_remote = route.dgid != gid.read_text().strip()
        if is_remote and faults.outage(self._pd.context.name) == faults.SILENT:
            # The kernel waits this long for an answer to ARP.
            time.sleep(1)
            raise PyverbsError("Failed to modify QP state to RTR", errno.ETIMEDOUT)
        with open(Path(SETTINGS["folder"], "classes"), "a") as log:
            log.write(f"{attributes.ah_attr.sl} {route.traffic_class}\n")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(_address(gid.read_text().strip(), self.qp_num, attributes.rq_psn))
        self._listener.listen()
        subnets = {IPv6Address(each).packed[:-1] for each in (gid.read_text().strip(), route.dgid)}
        self._is_cut_off = "rails" in SETTINGS and len(subnets) > 1
        self._theirs = _address(route.dgid, attributes.dest_qp_num, attributes.sq_psn)
        warm_up()
        for work in (self._respond, self._request):
            threading.Thread(target=work, daemon=True).start()

    def post_recv(self, request):
        if len(self._receives) == self._wanted.cap.max_recv_wr or self._refuses:
            raise PyverbsError("Failed to post recv")
        self._receives.append(request.wr_id)

    def post_send(self, request):
        if self._refuses or faults.outage(self._pd.context.name) == faults.REFUSED:
            raise PyverbsError("Failed to post send")
        while request:
            if len(self._queued) == self._wanted.cap.max_send_wr or not self._listener:
                raise PyverbsError("Failed to post send")
            copy = SimpleNamespace(**vars(request))
            copy.sg_list = SGE(**vars(request.sg_list))
            self._queued.append(copy)
            self._posted.put(copy)
            request = request.next_wr

    def close(self):
        with _lock:
            self._closed = True
            self._wanted.scq.purge(self)
        # Writes that the NIC has passed on reach the device in the end, even without a flush.
        if any(pair is self for pair, _ in self._pd.unflushed):
            threading.Timer(0.01, self._settle).start()
        self._posted.put(None)
        if self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()

    def _settle(self):
        with _lock:
            for each in [each for each in self._pd.unflushed if each[0] is self]:
                self._pd.unflushed.remove(each)
                each[1]()

    def _fail(self):
        """Enters the error state, in which a queue pair answers nothing."""
        with _lock:
            self._has_failed = True
            while self._receives and not self._closed:
                self._wanted.rcq.add(self, self._receives.popleft(), FLUSHED)

    def _request(self):
        peer, status = None, 0
        while request := self._posted.get():
            try:
                if not peer:
                    connection = socket.socket(socket.AF_UNIX)
                    connection.connect(self._theirs)
                    peer = Connection(connection.detach())
                status = FLUSHED if self._has_failed else self._carry_out(request, peer)
            except (OSError, EOFError):
                status = RETRY_EXCEEDED

            def reaped(request=request):
                while self._queued.popleft() is not request:
                    pass

            if status or request.send_flags & SIGNALED:
                self._wanted.scq.add(self, request.wr_id, status, reaped=reaped)
            if status:
                self._fail()

    def _carry_out(self, request, peer):
        name = self._pd.context.name
        while name in SETTINGS.get("stalled", "") and not Path(SETTINGS["folder"], "go").exists():
            time.sleep(0.01)
        unplugged = self._is_cut_off or name in SETTINGS.get("unplugged", "")
        if unplugged or Path(SETTINGS["folder"], "cut").exists():
            return RETRY_EXCEEDED
        part, reads, data, length = request.sg_list, request.opcode == READ, b"", 0
        if "lag" in SETTINGS and request.num_sge and part.length > 1 << 10:
            time.sleep(SETTINGS["lag"])
        with _lock:
            if request.num_sge:
                length = part.length or 1 << 31
                local = self._pd.find("local", part.lkey, part.addr, length, reads * LOCAL_WRITE)
                if not local or self._closed:
                    return LOCAL_PROTECTION
                data = b"" if reads else local[0].read(local[1], length)
        if length > 1 << 18:
            with open(Path(SETTINGS["sysfs"], "stripes"), "a") as log:
                log.write(f"{self.qp_num}\n")
        packet = request.opcode, *request.remote, length, data, request.imm_data
        status, data = self._transmit(packet, peer)
        with _lock:
            if reads and not status and not self._closed:
                local[0].write(local[1], data)
        return status

    def _transmit(self, packet, peer):
        """Returns the peer's answer to the packet, or what a fault makes of it."""
        name = self._pd.context.name
        mishap = faults.mishap()
        fault = mishap or faults.outage(name)
        if fault == faults.LATE:
            threading.Timer(faults.dice().uniform(0, 0.1), _send_late, (packet, peer)).start()
        if fault in (faults.LOST, faults.LATE) or (fault, packet[0]) == (faults.UNFLUSHED, READ):
            return RETRY_EXCEEDED, b""
        if fault == faults.DENIED and packet[0] == WRITE:
            return REMOTE_ACCESS, b""
        swallowing = faults.SWALLOWED if packet[3] else faults.SWALLOWED_EMPTY
        if fault == swallowing and packet[0] == WRITE_WITH_IMMEDIATE:
            self._fail()
            return 0, b""
        # A packet that a switch has held is delivered even if its sender has given up on it.
        while fault == faults.SILENT and (not self._closed if mishap else faults.outage(name)):
            time.sleep(0.02)
        peer.send(packet)
        answer = peer.recv()
        while fault == faults.MUTE and not self._closed:
            time.sleep(0.02)
        if fault == faults.REFUSING:
            self._refuses = True
            self._fail()
        # An outage spares the stripe, so that the descriptor behind it completes the message.
        if fault == faults.UNACKNOWLEDGED and (mishap or packet[0] != WRITE):
            return RETRY_EXCEEDED, b""
        return answer

    def _respond(self):
        with suppress(OSError, EOFError), Connection(self._listener.accept()[0].detach()) as peer:
            while True:
                packet = peer.recv()
                with _lock:
                    is_deaf = self._closed or self._has_failed
                    answer = (RETRY_EXCEEDED, b"") if is_deaf else self._answer(*packet)
                peer.send(answer)

    def _answer(self, opcode, key, address, length, data, immediate):
        access, pd = REMOTE_READ if opcode == READ else REMOTE_WRITE, self._pd
        if length:
            found = pd.find("remote", key, address, length, access)
            if not found or not self._attributes.qp_access_flags & access:
                return REMOTE_ACCESS, b""
            region, offset = found
            if region.on_device and SETTINGS.get("blocked"):
                return REMOTE_ACCESS, b""
            if opcode == READ:
                while region.on_device and not region.access & RELAXED and pd.unflushed:
                    pd.unflushed.pop(0)[1]()
                return 0, region.read(offset, length)
            if region.on_device and SETTINGS.get("needs_flush"):
                pd.unflushed.append((self, lambda: region.write(offset, data)))
            else:
                region.write(offset, data)
        if opcode == WRITE_WITH_IMMEDIATE:
            if not self._receives:
                return NOT_READY, b""
            self._wanted.rcq.add(self, self._receives.popleft(), 0, immediate)
        return 0, b""


def _send_late(packet, peer):
    with suppress(OSError):
        peer.send(packet)


def _address(gid, number, sequence):
    return f"\0verbs-double/{zlib.crc32(SETTINGS['folder'].encode())}/{gid}/{number}/{sequence}"
