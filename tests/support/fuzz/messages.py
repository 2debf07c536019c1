"""Feeds any bytes to both parsers of control messages.

For coverage-guided fuzzing, install atheris and run this file with -max_total_time=120.
"""

import socket
import sys

from hetccl.bootstrap import connection


class _Peer:
    """A socket on which `data` arrives in pieces, and which then closes."""

    family = socket.AF_UNIX

    def __init__(self, data, piece):
        self._data, self._piece = memoryview(data), piece

    def recv(self, count):
        assert 0 < count <= connection.MAX_MESSAGE_BYTES
        count = min(count, self._piece)
        some, self._data = self._data[:count], self._data[count:]
        return bytes(some)

    def settimeout(self, seconds):
        pass

    def close(self):
        pass


def received(data, piece):
    reader, messages = connection.Connection(_Peer(data, piece), timeout=1), []
    try:
        while True:
            messages.append(reader.receive())
    except ConnectionError:
        return messages


def taken(data, piece):
    buffer, messages = bytearray(), []
    try:
        for start in range(0, len(data), piece):
            buffer += data[start : start + piece]
            while (message := connection.take_message(buffer)) is not None:
                messages.append(message)
    except ConnectionError:
        pass
    return messages


def framed(body):
    return len(body).to_bytes(4, "big") + body


def check(data):
    """Parses `data` as a stream and as one message's body.

    Returns how many messages were accepted.
    """
    passed = 0
    for stream in (data, framed(data)):
        piece = 1 + len(stream) // (1 + len(data) % 5)
        first, second = received(stream, piece), taken(stream, piece)
        assert all(type(message) is dict for message in first + second)
        assert [list(message) for message in first] == [list(message) for message in second]
        passed += len(first)
    return passed


if __name__ == "__main__":
    import json.decoder
    import json.scanner

    import atheris

    # Coverage cannot see into the scanner that is written in C.
    if "--python-scanner" in sys.argv:
        json.scanner.make_scanner = json.scanner.py_make_scanner
        json.decoder.scanstring = json.decoder.py_scanstring
    atheris.instrument_all()
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
