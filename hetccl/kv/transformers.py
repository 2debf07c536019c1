"""Adapts hetccl.kv to models of transformers 5.

One token's KV in one layer has the shape [2, heads, head size]: its keys, then its values.
"""

from __future__ import annotations

import hashlib
import inspect
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from .errors import CacheMiss
from .layout import Layout
from .request import Request

__all__ = ["LoadingCache", "as_argument", "cache_of", "layers_of", "layout_of", "prefill"]

_SAMPLES_A_WEIGHT, _BYTES_AT_ONCE = 1024, 1 << 24
_NO_SETTINGS = "transformers_version", "architectures", "dtype", "use_cache"


def layout_of(model: Any, block_tokens: int = 64, name: str | None = None) -> Layout:
    """Returns the model's Layout. Without `name`, its configuration and weights identify it."""
    config, kind = model.config.get_text_config(decoder=True), type(model).__name__
    layers = {type(layer) for layer in DynamicCache(config=model.config).layers}
    if layers != {DynamicLayer} or getattr(config, "kv_lora_rank", None):
        raise ValueError(
            f"{kind} has layers that are not plain full attention; give its KV to hetccl.kv's own "
            "calls"
        )
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    if rope in ("dynamic", "longrope"):
        raise ValueError(
            f"{kind} has {rope} RoPE, so a prefix's KV changes with the prompt's length"
        )
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    name = name or f"{config.model_type} {_digest(model, config.to_dict())}"
    return Layout(name, config.num_hidden_layers, (2, heads, size), model.dtype, block_tokens)


def _digest(model: Any, settings: dict[str, Any]) -> str:
    kept = {key: settings[key] for key in settings if key[0] != "_" and key not in _NO_SETTINGS}
    digest = hashlib.sha256(json.dumps(kept, sort_keys=True, default=str).encode())
    for _, weight in sorted(model.named_parameters(), key=lambda named: named[0]):
        # Hashing every byte would take minutes, so hash a sample and the sum of the bytes. An
        # integer sum is quick, and the same on every device.
        data = weight.detach().flatten().view(torch.uint8)
        total = sum(part.sum() for part in data.split(_BYTES_AT_ONCE))
        sample = data[:: len(data) // _SAMPLES_A_WEIGHT | 1]
        digest.update(b"%d." % int(total) + sample.cpu().numpy().tobytes())
    return digest.hexdigest()


def _by_token(keys: Tensor, values: Tensor) -> Tensor:
    """Converts transformers' [1, heads, tokens, size] pair to [tokens, 2, heads, size]."""
    if len(keys) != 1:
        raise ValueError(f"the batch has {len(keys)} sequences; a request is one")
    return torch.cat([keys, values]).permute(2, 0, 1, 3)


def _by_head(kv: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of `_by_token`."""
    both = kv.permute(1, 2, 0, 3)
    return both[:1], both[1:]


class _LoadingLayer(DynamicLayer):
    """One layer of a LoadingCache. `length` is the number of tokens in the prompt."""

    def __init__(self, request: Request, index: int, length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._request, self._index, self._length = request, index, length
        self._cached = request.cached

    def get_seq_length(self) -> int:
        return super().get_seq_length() if self.is_initialized else self._cached

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        request, given, left = (
            self._request,
            key_states.shape[-2],
            self._length - self.get_seq_length(),
        )
        if request.cached != self._cached:
            raise ValueError("the request has begun again after a miss; make a new LoadingCache")
        if self._cached and 0 < left < given:
            raise ValueError(
                f"the model got {given} tokens, but only {left} of the prompt are not cached; give "
                "it tokens[request.cached:], and use no assisted generation"
            )
        if not self.is_initialized:
            super().update(*_by_head(request.wait_for_layer(self._index)))
        # Tokens generated after the prompt are not part of the request, so they are not saved.
        if left > 0:
            request.save_layer(self._index, _by_token(key_states, value_states)[:left])
        return super().update(key_states, value_states, *args, **kwargs)


class LoadingCache(Cache):
    """A cache that waits for each layer as the model reaches it, and saves the model's new KV."""

    def __init__(self, request: Request) -> None:
        length, layers = len(request.tokens), range(request._layout.layers)
        super().__init__(layers=[_LoadingLayer(request, index, length) for index in layers])


def as_argument(model: Any, cache: Cache) -> dict[str, Cache]:
    """Returns the keyword argument that passes `cache` to `forward` or `generate`.

    The keyword was renamed within transformers 5.
    """
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if is_renamed else "past_key_values": cache}


@torch.no_grad()
def prefill(model: Any, request: Request, chunk: int | None = None) -> Tensor:
    """Computes the uncached tokens, `chunk` at a time, and returns the last token's logits.

    After a cache miss it starts again with the tokens that can still be loaded.
    """
    ids = torch.tensor([request.tokens], device=model.device)
    while True:
        cache = as_argument(model, LoadingCache(request))
        try:
            for some in ids[:, request.cached :].split(chunk or ids.shape[1], 1):
                logits: Tensor = model(some, **cache, logits_to_keep=1).logits
        except CacheMiss:
            continue
        return logits[0, -1]


def cache_of(layers: Sequence[Tensor]) -> DynamicCache:
    """Builds a cache from `Handover.layers`, or from the result of `Store.load`."""
    cache = DynamicCache()
    for index, kv in enumerate(layers):
        cache.update(*_by_head(kv), index)
    return cache


def layers_of(cache: Any) -> list[Tensor]:
    """Returns a cache's KV in the form that `Store.save` takes."""
    return [_by_token(layer.keys, layer.values) for layer in cache.layers]
