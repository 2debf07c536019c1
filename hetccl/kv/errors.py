"""What ends one request, or one try at it, and leaves the connector usable."""

from ..errors import HetcclError


class CacheMiss(HetcclError):
    """A stored block could not be used. Only the first `tokens` are to be had."""

    tokens = 0

    @classmethod
    def after(cls, tokens: int, cause: str) -> "CacheMiss":
        miss = cls(cause)
        miss.tokens = tokens
        return miss


class NoRoomError(HetcclError):
    """The request does not fit a connector's memory beside those that are under way."""
