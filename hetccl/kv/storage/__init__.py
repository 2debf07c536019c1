"""The folder of KV blocks on disk; see docs/kv-store.md.

block_store.py is the store whose caller gives the keys. It shares folder.py, and everything below
that, with the `Store` of whole sequences in the parent package.
"""

from .block_store import BlockStore

__all__ = ["BlockStore"]
