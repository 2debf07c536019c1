"""The KV connector's options, which a server gives as `kv_connector_extra_config`."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError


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
