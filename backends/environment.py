"""Temporary environment variables, for settings that a library reads from nowhere else."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_lock = threading.Lock()


@contextmanager
def overridden(settings: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for the length of the `with` block, one thread at a time."""
    with _lock:
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name in settings:
                del os.environ[name]
            os.environ.update(before)
