"""Why a group or a job failed, in the form that ranks pass to each other."""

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
    error: str  # the name of its class
    cause: str
    ranks: list[int]  # the world ranks at fault, as far as they are known

    @classmethod
    def of(cls, kind: type[Exception], cause: str, ranks: Iterable[int]) -> Failure:
        return cls(kind.__name__, cause[:_LONGEST_CAUSE] + _cure(cause), sorted(ranks))

    @classmethod
    def read(cls, message: Mapping[str, Any]) -> Failure:
        return cls(*(message[field] for field in cls._fields))

    def raised(self, prefix: str = "") -> HetcclError:
        error = _KINDS[self.error](prefix + self.cause)
        error.ranks = tuple(self.ranks)
        return error


def _cure(cause: str) -> str:
    """For the one that can come from any call that opens anything."""
    if os.strerror(errno.EMFILE) not in cause or "ulimit" in cause:
        return ""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return f"; raise `ulimit -n` there from {most} (in Docker, --ulimit nofile=65536)"
