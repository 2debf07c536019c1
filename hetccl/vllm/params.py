"""The `kv_transfer_params` of requests and replies, which pass between the router and servers."""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

_Addresses = Annotated[list[Annotated[str, Field(max_length=2000)]], Field(max_length=4096)]


class _Params(BaseModel):
    # They come from clients, and a wrong type would stop the engine.
    model_config = ConfigDict(strict=True, frozen=True)


class Offered(_Params):
    """The KV of a prompt's first `tokens`, which a prefill server's workers hold."""

    workers: _Addresses = Field(min_length=1)
    nonce: str = Field(pattern=r"^[0-9a-f]{32}$")
    digest: str = Field(pattern=r"^[0-9a-f]{64}$")
    tokens: int = Field(gt=0)
    is_stored: bool

    @property
    def name(self) -> str:
        """With the digest in the name, an altered digest finds no offer."""
        return self.nonce + self.digest


class Params(_Params):
    """What a request asks of the connector. vLLM itself reads the two `do_remote` names."""

    # To a prefill server: offer the prompt's KV, and have the workers `read_via` read the store.
    do_remote_decode: bool = False
    read_via: _Addresses = []
    # To a decode server, as the prefill server's reply had them.
    do_remote_prefill: bool = False
    offered: Offered | None = None
    # To any server: reply with a Description.
    describe: bool = False


class Description(_Params):
    """What the router must know of a server. `room` is the size of its KV cache, in tokens."""

    workers: _Addresses
    room: int = Field(gt=0)
    has_store: bool
    is_producer: bool
    is_consumer: bool
