"""Hashes of all that a request's KV depends on.

vLLM's own hashes cannot be shared between servers, since they depend on each server's block size.
"""

from __future__ import annotations

import hashlib
from array import array
from typing import Any

from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

from .identity import adapter_identity


class Keys:
    """The keys of one request's blocks in the store, under one version of the weights."""

    def __init__(self, request: Any, version: str) -> None:
        if adapter := request.lora_request:
            # vLLM knows an adapter by its name and path, which may later hold other weights.
            version += adapter_identity(adapter.lora_path, adapter.lora_int_id)
        self._request, self._root = request, hashlib.sha256(version.encode()).digest()
        self._keys: list[bytes] = []

    def of_blocks(self, tokens: int, block_tokens: int) -> list[bytes]:
        """The key of each whole block of the first `tokens`. Each key covers all before it."""
        keys = self._keys
        for start in range(len(keys) * block_tokens, tokens - block_tokens + 1, block_tokens):
            keys.append(self._hash(keys[-1] if keys else self._root, start, start + block_tokens))
        return keys[: tokens // block_tokens]

    def of_prefix(self, tokens: int) -> str:
        return self._hash(self._root, 0, tokens).hex()

    def _hash(self, before: bytes, start: int, stop: int) -> bytes:
        # The cache salt, the LoRA adapter, images and prompt embeddings.
        extra, _ = generate_block_hash_extra_keys(self._request, start, stop, 0)
        digest = hashlib.sha256(before + ascii((start, stop, extra)).encode())
        digest.update(array("q", self._request.all_token_ids[start:stop]))
        return digest.digest()
