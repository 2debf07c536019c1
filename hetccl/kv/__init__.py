"""Stores a model's KV cache in blocks, and loads it through both prefill and decode ranks.

The names in `__all__` are public; see docs/kv.md. To read the source, start at connector.py. A
prompt then passes through request.py and load_task.py on its prefill rank, and through
decode_side.py on its decode rank.
"""

from . import scheduler
from .connector import Connector
from .decode_side import Handover
from .errors import CacheMiss, NoRoomError
from .layout import Layout
from .request import Request
from .store import Store

__all__ = [
    "CacheMiss", "Connector", "Handover", "Layout", "NoRoomError", "Request", "Store", "scheduler",
]  # fmt: skip
