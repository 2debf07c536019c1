"""What a failed group raises. Bad arguments and settings raise ValueError instead."""

from torch.distributed import DistBackendError


class HetcclError(DistBackendError):
    """The group cannot complete the call."""


class PeerError(HetcclError):
    """A rank that the call needs has died, left or aborted."""


class CallTimeoutError(HetcclError):
    """The call made no progress within its timeout."""


class MismatchError(HetcclError):
    """Ranks made different calls."""


BY_NAME = {
    kind.__name__: kind for kind in (HetcclError, PeerError, CallTimeoutError, MismatchError)
}
