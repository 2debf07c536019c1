"""Why a group or a job failed, in a form that ranks can send to each other."""

from __future__ import annotations

import errno
import os
import resource
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..errors import CallTimeoutError, HetcclError, MismatchError, PeerError

_KINDS = {kind.__name__: kind for kind in (HetcclError, PeerError, CallTimeoutError, MismatchError)}
# A cause may quote any exception, and must fit a control message.
_LONGEST_CAUSE = 3000


class Failure(NamedTuple):
    """An error as plain data, which can travel as JSON and be raised on another rank."""

    error: str  # the name of the exception's class
    cause: str
    ranks: list[int]  # the world ranks at fault, as far as they are known

    @classmethod
    def of(cls, kind: type[Exception], cause: str, ranks: Iterable[int]) -> Failure:
        return cls(kind.__name__, cause[:_LONGEST_CAUSE] + _cure(cause), sorted(ranks))

    @classmethod
    def read(cls, message: Mapping[str, Any]) -> Failure:
        return cls(*(message[field] for field in cls._fields))

    def raised(self, prefix: str = "") -> HetcclError:
        """The exception to raise for this failure."""
        error = _KINDS[self.error](prefix + self.cause)
        error.ranks = tuple(self.ranks)
        return error


def _cure(cause: str) -> str:
    """Advice to append if the cause is "Too many open files", which any call can run into."""
    if os.strerror(errno.EMFILE) not in cause or "ulimit" in cause:
        return ""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return f"; raise `ulimit -n` there from {most} (in Docker, --ulimit nofile=65536)"
