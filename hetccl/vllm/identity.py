"""Names models and LoRA adapters by their contents, so that only equal ones share KV."""

from __future__ import annotations

import hashlib
import json
import secrets
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..common.log import warn_once

# How much of each tensor is read. To read all of a large model would take minutes.
_SAMPLE_BYTES = 256
# The fields of vLLM's configuration that change a checkpoint's KV, and that vLLM does not hash.
_MODEL_SETTINGS = (
    "hf_overrides", "hf_config_path", "quantization", "quantization_config", "code_revision",
    "model_class_overrides", "disable_sliding_window",
)  # fmt: skip
_MEDIA_SETTINGS = (
    "mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "video_pruning_method",
)  # fmt: skip


def identity_of(config: Any, name: str | None = None) -> str:
    """A hash of the checkpoint, or else of its `name`, and of the settings that change its KV.

    `config` is a VllmConfig. The path is left out, since hosts may keep one checkpoint in different
    places, and a path may later hold another checkpoint.
    """
    model = config.model_config
    if config.load_config.load_format == "dummy" and not name:
        raise ValueError('with dummy weights, give "model" in kv_connector_extra_config')
    if not (checkpoint := name or _contents(model.model, "config.json", model.revision)):
        raise ValueError(
            f"{model.model!r} has no config.json and safetensors files to identify it by; give it "
            'a name of its own, as "model" in kv_connector_extra_config'
        )
    settings = [getattr(model, field) for field in _MODEL_SETTINGS]
    settings.append(config.lora_config and config.lora_config.target_modules)
    if "longrope" in repr(getattr(model.hf_text_config, "rope_parameters", None)):
        # vLLM chooses LongRoPE's factors, for every position, by the longest length that it serves.
        settings.append(model.max_model_len)
    if media := model.multimodal_config:
        settings += [getattr(media, field) for field in _MEDIA_SETTINGS]
    return hashlib.sha256(ascii((checkpoint, settings)).encode()).hexdigest()


@lru_cache(4096)
def adapter_identity(path: str, number: int) -> str:
    """A hash of a LoRA adapter. It is read once for each `number`, which vLLM gives at a load."""
    try:
        found = _contents(path, "adapter_config.json")
    except (OSError, ValueError, LookupError, TypeError):
        found = None
    if not found:
        warn_once(
            f"the adapter {path!r} has no adapter_config.json and safetensors files to identify it "
            "by, so its KV is not shared with other servers"
        )
    return found or secrets.token_hex(16)


def _contents(place: str, config: str, revision: str | None = None) -> str | None:
    """A hash of the file `config` and of a sample of each weight, in a folder or a repository."""
    folder = Path(place).expanduser()
    if not folder.is_dir():
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(place, config, revision=revision)
        folder = Path(found).parent if isinstance(found, str) else folder
    files = sorted(folder.glob("*.safetensors"))
    if not files or not (folder / config).is_file():
        return None
    digest = hashlib.sha256((folder / config).read_bytes())
    for file in files:
        digest.update(_samples(file))
    return digest.hexdigest()


def _samples(path: Path) -> bytes:
    """A safetensors file's header, and the middle of each of its tensors."""
    with path.open("rb", buffering=0) as file:
        size = int.from_bytes(file.read(8), "little")
        if size > path.stat().st_size:
            raise ValueError(f"{path} is not a whole safetensors file; copy it again")
        parts = [header := file.read(size)]
        for name, tensor in json.loads(header).items():
            if name != "__metadata__":
                start, stop = tensor["data_offsets"]
                length = min(stop - start, _SAMPLE_BYTES)
                file.seek(8 + len(header) + (start + stop - length) // 2)
                parts.append(file.read(length))
    return b"".join(parts)
