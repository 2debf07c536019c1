"""Expert parallelism across vendors. The names in `__all__` are public; see docs/moe.md."""

from .fp8 import Fp8
from .group import Dispatched, Group, Handle, InFlight

__all__ = ["Dispatched", "Fp8", "Group", "Handle", "InFlight"]
