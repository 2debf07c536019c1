"""A model's KV cache: stored in blocks, and loaded through both prefill and decode ranks."""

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
