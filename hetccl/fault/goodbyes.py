"""Packs many ranks' goodbyes into few messages of the control tree.

Every rank must hear that every other has left. One message for each would make the end of a group
cost ranks^2 messages. But ranks leave together and after the same calls, so their notices differ in
little but the rank.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..bootstrap.connection import MAX_MESSAGE_BYTES, Message

# In this order, since a rank leaves its groups before it exits.
_KINDS = ("left", "exited")
_OWN_FIELDS = ("rank", "sent")


def is_goodbye(notice: Message) -> bool:
    return notice["type"] in _KINDS


def pack(goodbyes: Iterable[Message]) -> Iterator[Message]:
    """Messages that each have what some goodbyes share, and then the rest of each."""
    alike: defaultdict[str, list[Message]] = defaultdict(list)
    for notice in sorted(goodbyes, key=lambda notice: _KINDS.index(notice["type"])):
        shared = {key: value for key, value in notice.items() if key not in _OWN_FIELDS}
        alike[json.dumps(shared)].append({key: notice[key] for key in notice.keys() - shared})
    for text, rests in alike.items():
        step = max(1, MAX_MESSAGE_BYTES // 2 // max(len(json.dumps(rest)) for rest in rests))
        for start in range(0, len(rests), step):
            yield {"goodbyes": rests[start : start + step], "shared": json.loads(text)}


def unpack(message: Message) -> list[Message]:
    return [{**message["shared"], **rest} for rest in message["goodbyes"]]
