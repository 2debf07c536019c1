"""Expert parallelism across vendors. The names in `__all__` are public; see docs/moe.md.

To read the source, start at group.py. A dispatch finds a route (route.py), sends the tokens along
the route (exchange.py), and arranges the received rows for the experts (layouts.py). A combine
follows the same route backwards.
"""

from .fp8 import Fp8
from .group import Dispatched, Group, Handle, InFlight

__all__ = ["Dispatched", "Fp8", "Group", "Handle", "InFlight"]
