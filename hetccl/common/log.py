"""hetccl's log: warnings always, and the reasons for its choices with HETCCL_DEBUG=info."""

import logging
from functools import cache

log = logging.getLogger("hetccl")
_warned: set[str] = set()


@cache
def show_info() -> None:
    log.setLevel(logging.INFO)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())


def warn_once(message: str, topic: str | None = None) -> None:
    """Of the messages on one `topic`, such as one for each peer, only the first is a warning."""
    if (topic or message) not in _warned:
        _warned.add(topic or message)
        log.warning("hetccl: %s", message)
    elif topic:
        log.info("hetccl: %s", message)
