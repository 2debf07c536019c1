"""Describes vLLM's paged KV cache to hetccl, and refuses the formats that it does not know."""

from __future__ import annotations

from typing import Any

import torch
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MLAAttentionSpec

from .. import kv

# In these backends' pages each token has its key and then its value, or else MLA's one vector.
_PLAIN = {
    "FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "ROCM_AITER_UNIFIED_ATTN",
    "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "CUTLASS_MLA", "TRITON_MLA", "ROCM_AITER_MLA",
}  # fmt: skip
_FP8 = {"fp8", "fp8_e4m3"}


class Pages:
    """The layers of the whole model's KV cache, over all of a server's workers."""

    def __init__(self, config: Any, cache_config: Any) -> None:
        self._config = config
        parallel, groups = config.parallel_config, cache_config.global_kv_cache_groups
        if len(groups) != 1 or groups[0].manager_config.manager_cls is not FullAttentionManager:
            raise _refusal("a model with sliding windows or recurrent layers")
        if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
            raise _refusal("context parallelism")
        self._block_size, self._specs = groups[0].block_size, groups[0].kv_cache_specs
        self._names = sorted(self._specs, key=extract_layer_index)
        layers = config.model_config.get_total_num_hidden_layers()
        if list(map(extract_layer_index, self._names)) != list(range(layers)):
            raise _refusal(f"{len(self._names)} caches for {layers} layers, as with a draft model")
        for name, spec in self._specs.items():
            own_heads = max(1, self._heads(spec) // parallel.tensor_parallel_size)
            if type(spec) not in (AttentionSpec, MLAAttentionSpec) or spec.num_heads != own_heads:
                raise _refusal(f"the cache of {name}, which is {spec}")

    def stored_layers(self) -> list[tuple[int, int, torch.dtype]]:
        """The layers as a BlockStore takes them. FP8 is stored in the model's own dtype."""
        specs, dtype = (self._specs[name] for name in self._names), self._config.model_config.dtype
        return [(self._heads(spec), spec.head_size + spec.head_size_v, dtype) for spec in specs]

    def views(self, caches: dict[str, torch.Tensor]) -> tuple[int, list[kv.Layer]]:
        """The number of this worker's first layer, and its layers."""
        own = [name for name in self._names if name in caches]
        return self._names.index(own[0]), [self._view(name, caches[name]) for name in own]

    def _heads(self, spec: Any) -> int:
        is_mla = isinstance(spec, MLAAttentionSpec)
        return 1 if is_mla else int(self._config.model_config.get_total_num_kv_heads())

    def _view(self, name: str, cache: torch.Tensor) -> kv.Layer:
        spec = self._specs[name]
        layer = self._config.compilation_config.static_forward_context[name]
        backend, key_size = layer.attn_backend.get_name(), spec.head_size
        shape = (spec.num_kv_heads, self._block_size, key_size + spec.head_size_v)
        if cache.shape[1:] != shape:
            raise _refusal(
                f"{backend}'s pages of shape {tuple(cache.shape[1:])}, where {shape} was expected",
                "choose another --block-size or --attention-backend",
            )
        scales: Any = (1.0, 1.0)
        if spec.kv_quant_mode != KVQuantMode.NONE:
            cache, scales = self._as_fp8(layer, cache)
        if backend == "CPU_ATTN" and not _is_packed_on_cpu(cache):
            keys, values = cache.view(*cache.shape[:2], 2, -1).unbind(2)
            keys = keys.unflatten(2, (key_size, -1)).mT
            values = values.unflatten(2, (-1, key_size))
        elif backend in _PLAIN and not _is_shuffled():
            keys, values = cache.split([key_size, spec.head_size_v], -1)
        else:
            raise _refusal(
                f"the way that {backend} arranges {cache.dtype} pages here",
                "choose another --attention-backend, such as TRITON_ATTN, or another dtype",
            )
        return kv.Layer(keys, values if spec.head_size_v else None, self._heads(spec), scales)

    def _as_fp8(self, layer: Any, cache: torch.Tensor) -> tuple[torch.Tensor, Any]:
        if layer.kv_cache_dtype not in _FP8:
            raise _refusal(f"--kv-cache-dtype {layer.kv_cache_dtype}", "choose auto or fp8")
        if self._config.weight_transfer_config is not None:
            raise _refusal("an FP8 cache together with weight updates, which may change its scales")
        scales = (scale.squeeze().tolist() for scale in (layer._k_scale, layer._v_scale))
        return cache.view(current_platform.fp8_dtype()), tuple(scales)


def _is_packed_on_cpu(cache: torch.Tensor) -> bool:
    """Whether vLLM's kernels may interleave the tokens, as for AMX and on Arm."""
    is_x86 = current_platform.get_cpu_architecture().name == "X86"
    return not is_x86 or cache.dtype not in (torch.float32, torch.float16)


def _is_shuffled() -> bool:
    from vllm._aiter_ops import rocm_aiter_ops

    return bool(current_platform.is_rocm() and rocm_aiter_ops.is_shuffle_kv_cache_enabled())


def _refusal(what: str, cure: str = "serve this model without it") -> ValueError:
    return ValueError(f"HetcclConnector does not support {what}; {cure}")
