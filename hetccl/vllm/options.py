"""The KV connector's options, which a server gives as `kv_connector_extra_config`."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..common.constants import NAME


class Options(BaseModel):
    """docs/vllm.md says what each option means."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    store: str | None = Field(None, min_length=1)
    store_limit: int | str | None = None
    store_block_tokens: int = Field(64, gt=0)
    model: str | None = Field(None, min_length=1)
    lease_seconds: float = Field(120, gt=0, le=86400)
    timeout_seconds: float = Field(30, gt=0, le=86400)

    @classmethod
    def of(cls, given: dict[str, Any]) -> Options:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(
                f"kv_connector_extra_config has {first['loc'][0]}={first['input']!r}: "
                f"{first['msg']}; the options are {', '.join(cls.model_fields)}"
            ) from None

    def check_store(self, config: Any) -> None:
        """Refuses a store for a server, with this VllmConfig, that would load wrong KV from it."""
        if not self.store:
            return
        updates = config.weight_transfer_config
        if updates is not None and updates.backend != NAME:
            raise ValueError(
                f"updates by the weight-transfer backend {updates.backend!r} would leave stale KV "
                f"in the store; choose the backend {NAME!r}, or give no store"
            )
        if config.cache_config.enable_prefix_caching:
            return
        # vLLM turns both off for a model whose KV depends on later tokens, or that pools over the
        # whole prompt.
        if not config.scheduler_config.enable_chunked_prefill:
            raise ValueError(
                "with neither prefix caching nor chunked prefill, the model may need each prompt "
                "whole; turn either on if the model allows that, or give no store"
            )
        if (media := config.model_config.multimodal_config) and not media.mm_processor_cache_gb:
            raise ValueError(
                "with --no-enable-prefix-caching and --mm-processor-cache-gb 0, vLLM does not hash "
                "images, so one would load another's KV; leave out either flag, or give no store"
            )
