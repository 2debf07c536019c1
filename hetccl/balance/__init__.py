"""Data-parallel training on devices of unequal speed.

The names in `__all__` are public; see docs/balance.md.
"""

from .drift import find_drift, resync
from .mesh import domain_mesh
from .sampler import BalancedBatchSampler
from .speed import Speed, measure

__all__ = ["BalancedBatchSampler", "Speed", "domain_mesh", "find_drift", "measure", "resync"]
