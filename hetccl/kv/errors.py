"""Errors that affect a single request, and leave the connector usable."""

from ..errors import HetcclError


class CacheMiss(HetcclError):
    """A stored block could not be used. Only the prompt's first `tokens` tokens can be loaded."""

    tokens = 0

    @classmethod
    def after(cls, tokens: int, cause: str) -> "CacheMiss":
        miss = cls(cause)
        miss.tokens = tokens
        return miss


class NoRoomError(HetcclError):
    """A request does not fit in a connector's memory beside the requests already under way."""
