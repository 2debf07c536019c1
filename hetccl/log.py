"""hetccl's log: warnings always, and the reasons for its choices with HETCCL_DEBUG=info."""

import logging
from functools import cache

log = logging.getLogger("hetccl")


@cache
def show_info() -> None:
    log.setLevel(logging.INFO)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())


@cache
def warn_once(message: str) -> None:
    log.warning("hetccl: %s", message)
