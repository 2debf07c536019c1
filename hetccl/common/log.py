"""hetccl's logger. It always shows warnings, and explains its choices with HETCCL_DEBUG=info."""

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
    """Logs a warning, unless it is a repeat.

    Messages that share a `topic`, such as one for each peer, count as repeats of the first, and are
    logged at the info level.
    """
    if (topic or message) not in _warned:
        _warned.add(topic or message)
        log.warning("hetccl: %s", message)
    elif topic:
        log.info("hetccl: %s", message)
