"""The errors that a failed group raises. Bad arguments and settings raise ValueError instead."""

from torch.distributed import DistBackendError


class HetcclError(DistBackendError):
    """The group cannot complete the call. This is the base class of the errors below."""

    # The world ranks at fault, as far as they are known.
    ranks: tuple[int, ...] = ()


class PeerError(HetcclError):
    """A rank that the call needs has died, left or aborted."""


class CallTimeoutError(HetcclError):
    """The call made no progress within its timeout."""


class MismatchError(HetcclError):
    """Ranks made different calls."""
