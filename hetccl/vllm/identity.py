"""Names a checkpoint by its contents, so that only servers of the same model share KV."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

# How much of each tensor is read. To read all of a large model would take minutes.
_SAMPLE_BYTES = 256


def identity_of(model: Any) -> str:
    """A hash of the configuration and of a sample of each weight. `model` is vLLM's ModelConfig.

    The path is left out, since hosts may keep one checkpoint in different places, and a path may
    later hold another checkpoint.
    """
    folder = Path(model.model)
    if not folder.is_dir():
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(model.model, "config.json", revision=model.revision)
        folder = Path(found).parent if isinstance(found, str) else folder
    files = sorted(folder.glob("*.safetensors"))
    if not files or not (folder / "config.json").is_file():
        raise ValueError(
            f"{model.model!r} has no config.json and safetensors files to identify it by; give it "
            'a name of its own, as "model" in kv_connector_extra_config'
        )
    digest = hashlib.sha256((folder / "config.json").read_bytes())
    digest.update(repr((model.hf_overrides, model.quantization)).encode())
    for file in files:
        digest.update(_samples(file))
    return digest.hexdigest()


def _samples(path: Path) -> bytes:
    """A safetensors file's header, and the middle of each of its tensors."""
    with path.open("rb", buffering=0) as file:
        parts = [header := file.read(int.from_bytes(file.read(8), "little"))]
        for name, tensor in json.loads(header).items():
            if name != "__metadata__":
                start, stop = tensor["data_offsets"]
                length = min(stop - start, _SAMPLE_BYTES)
                file.seek(8 + len(header) + (start + stop - length) // 2)
                parts.append(file.read(length))
    return b"".join(parts)
