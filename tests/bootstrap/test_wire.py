"""Whatever bytes a peer sends, the parsers return a dict or raise ConnectionError."""

import random
import socket

import pytest
from support.fuzz.messages import check, framed, received, taken

from hetccl.bootstrap.connection import MAX_MESSAGE_BYTES, Connection, encode, take_message

GOOD = [
    {},
    {"to": "link", "rank": 3, "slot_bytes": None, "local": True},
    {"notice": {"cause": "r\u00e4nk \U0001f4a5\n", "ranks": [0, -1, 2**64], "after": 1.5e-3}},
]

BAD = {
    "huge length": b"\xff\xff\xff\xff",
    "length just over": (MAX_MESSAGE_BYTES + 1).to_bytes(4, "big"),
    "empty": framed(b""),
    "bad UTF-8": framed(b'{"a": "\xff"}'),
    "UTF-16": framed("{}".encode("utf-16")),
    "cut short": framed(b'{"a": '),
    "trailing bytes": framed(b"{}{}"),
    "deep arrays": framed(b'{"a":' + b"[" * 500_000 + b"]" * 500_000 + b"}"),
    "deep objects": framed(b'{"a":' * 200_000),
    "huge integer": framed(b'{"a":' + b"9" * 1_000_000 + b"}"),
    "long integer": framed(b'{"a":' + b"9" * 400 + b"}"),
    **{f"only {body}": framed(body.encode()) for body in ("null", "[]", "1", '"a"', "true")},
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_message_is_a_connection_error(name):
    with pytest.raises(ConnectionError, match="a control message"):
        take_message(bytearray(BAD[name]))
    assert received(encode(GOOD[1]) + BAD[name] + encode({}), 1 << 16) == [GOOD[1]]


def test_a_huge_length_is_refused_without_waiting_for_the_body():
    ours, theirs = socket.socketpair()
    with Connection(ours, timeout=5) as wire, theirs:
        theirs.sendall(BAD["huge length"])
        with pytest.raises(ConnectionError, match="claims 4294967295 bytes"):
            wire.receive()


@pytest.mark.parametrize("parser", [received, taken])
def test_good_messages_pass_however_they_are_cut(parser):
    for piece in (1, 3, 7, 1000):
        assert parser(b"".join(map(encode, GOOD)), piece) == GOOD
    longest = {"a": "x" * (MAX_MESSAGE_BYTES - len('{"a": ""}'))}
    assert parser(encode(longest), 1 << 16) == [longest]


def test_mutated_messages():
    chance = random.Random(1)
    seeds = [b"".join(map(encode, GOOD)), *(encode(message)[4:] for message in GOOD)]
    words = [b"", b"\\u", b"\\ud800", b"NaN", b"1e999", b"null", *(bytes([c]) for c in b'[]{}",:-')]
    passed = []
    for _ in range(4000):
        data = bytearray(chance.choice(seeds))
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(data) + 1)
            data[at : at + chance.randrange(3)] = chance.choice([*words, chance.randbytes(2)])
        passed.append(check(bytes(data)))
    assert 400 < passed.count(0) < 3600
