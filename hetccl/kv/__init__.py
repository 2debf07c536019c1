"""Moves a model's KV cache between servers, and stores it in blocks.

The names in `__all__` are public; see docs/kv.md. `Endpoint` is in the package `engine`. For
`Connector`, start at connector.py. A prompt then passes through request.py and load_task.py on its
prefill rank, and through decode_side.py on its decode rank. peer.py hands its KV to the engine.
"""

from . import scheduler
from .connector import Connector
from .decode_side import Handover
from .engine.endpoint import Endpoint
from .engine.geometry import Layer
from .engine.transfers import Fetch, Load, Offer, Result, Save
from .errors import CacheMiss, NoRoomError
from .layout import Layout
from .request import Request
from .storage import BlockStore
from .store import Store

__all__ = [
    "BlockStore", "CacheMiss", "Connector", "Endpoint", "Fetch", "Handover", "Layer", "Layout",
    "Load", "NoRoomError", "Offer", "Request", "Result", "Save", "Store", "scheduler",
]  # fmt: skip
