"""Pages and keys of kinds that no server here has. These run in a worker, which has vLLM loaded."""

from types import SimpleNamespace as Fields

import pytest
import torch


def layer_of(backend, spec, cache, dtype="auto", windowed=False):
    """The view of the second of two layers, on one of two tensor-parallel workers."""
    from vllm.v1.core import single_type_kv_cache_manager as managers

    from hetccl.vllm.pages import Pages

    names = [f"model.layers.{number}.attn" for number in (1, 0)]
    manager = managers.SlidingWindowManager if windowed else managers.FullAttentionManager
    specs = dict.fromkeys(names, spec)
    group = Fields(manager_config=Fields(manager_cls=manager), block_size=16, kv_cache_specs=specs)
    layer = Fields(attn_backend=Fields(get_name=lambda: backend), kv_cache_dtype=dtype)
    layer._k_scale, layer._v_scale = torch.tensor(0.5), torch.tensor([2.0, 3.0])
    config = Fields(
        parallel_config=Fields(
            tensor_parallel_size=2, decode_context_parallel_size=1, prefill_context_parallel_size=1
        ),
        model_config=Fields(
            get_total_num_hidden_layers=lambda: 2, get_total_num_kv_heads=lambda: 4
        ),
        compilation_config=Fields(static_forward_context=dict.fromkeys(names, layer)),
        weight_transfer_config=None,
    )
    first, [view] = Pages(config, Fields(global_kv_cache_groups=[group])).views({names[0]: cache})
    assert first == 1
    return view


def pages_of_gpus():
    from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MLAAttentionSpec

    fields = {"block_size": 16, "num_kv_heads": 2, "head_size": 8, "dtype": torch.float32}
    spec = AttentionSpec(**fields)
    # Tokens are outside heads in memory, as FlashAttention likes them.
    cache = torch.arange(3 * 16 * 2 * 16.0).view(3, 16, 2, 16).transpose(1, 2)
    view = layer_of("FLASH_ATTN", spec, cache)
    assert view.keys.equal(cache[..., :8]) and view.values.equal(cache[..., 8:]) and view.heads == 4

    latent = MLAAttentionSpec(**fields | {"num_kv_heads": 1, "head_size": 16})
    view = layer_of("TRITON_MLA", latent, cache[:, :1])
    assert view.keys.equal(cache[:, :1]) and view.values is None and view.heads == 1

    fp8 = AttentionSpec(**fields | {"dtype": torch.uint8}, kv_quant_mode=KVQuantMode.FP8_PER_TENSOR)
    view = layer_of("TRITON_ATTN", fp8, cache.byte(), "fp8")
    assert view.values.dtype == torch.float8_e4m3fn and view.scales == (0.5, [2, 3])

    for arguments, words in [
        (("ROCM_ATTN", spec, cache), "the way that ROCM_ATTN arranges"),
        (("CPU_ATTN", spec, cache.bfloat16()), "arranges torch.bfloat16 pages"),
        (("FLASHINFER", spec, cache[:, :, :8]), "choose another --block-size"),
        (("FLASHINFER", fp8, cache.byte(), "nvfp4"), "--kv-cache-dtype nvfp4"),
        (("FLASH_ATTN", spec, cache, "auto", True), "sliding windows"),
    ]:
        with pytest.raises(ValueError, match=words):
            layer_of(*arguments)


def keys_of_adapters_and_images():
    from hetccl.vllm.keys import Keys

    def hashes(version="", **changes):
        plain = dict.fromkeys(["cache_salt", "lora_request", "mm_features", "prompt_embeds"])
        fields = {"all_token_ids": list(range(13)), "_prompt_embeds_per_block_hashes": {}}
        keys = Keys(Fields(**plain | fields | changes), version)
        return [*keys.of_blocks(13, 4), keys.of_prefix(13)]

    def image(name):
        return {"mm_features": [Fields(identifier=name, mm_position=Fields(offset=5, length=2))]}

    def adapter(path, number):
        return {"lora_request": Fields(lora_name="a", lora_path=path, lora_int_id=number)}

    unlike = [
        hashes(),
        hashes("updated"),
        hashes(all_token_ids=[99, *range(1, 13)]),
        *(hashes(cache_salt=salt) for salt in ("a", "\ud800")),
        # The last is another load at the same path, which has no files to show that it is the same.
        *(hashes(**adapter(*load)) for load in [("x", 1), ("y", 1), ("y", 2)]),
        *(hashes(prompt_embeds=torch.full([13, 2], value)) for value in (1.0, 2.0)),
    ]
    assert hashes() == unlike[0] and len({key for keys in unlike for key in keys}) == 4 * len(
        unlike
    )
    # Blocks before an image are shared.
    same = [a == b for a, b in zip(hashes(**image("cat")), hashes(**image("dog")), strict=True)]
    assert same == [True, False, False, False]


def allocation_of_the_cache():
    """On GPUs vLLM's default is a cache that cannot be mapped, unless the connector objects."""
    from vllm.config.kv_transfer import KVCacheAccess, KVTransferConfig

    config = KVTransferConfig(
        kv_connector="HetcclConnector",
        kv_connector_module_path="hetccl.vllm.connector",
        kv_role="kv_both",
    )
    assert KVCacheAccess.LEGACY_IPC in config.kv_cache_access()


@pytest.mark.parametrize(
    "check", [pages_of_gpus, keys_of_adapters_and_images, allocation_of_the_cache]
)
def test_in_a_worker(single, check):
    assert single.each_worker("run_function", f"{__name__}:{check.__name__}") == [None]
