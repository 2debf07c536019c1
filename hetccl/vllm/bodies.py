"""What the router reads in a request's body. It has no tokenizer, so its lengths are estimates."""

from __future__ import annotations

from typing import Any

_BYTES_PER_TOKEN = 4
# The size of an image's or a sound's encoding says little about its tokens.
_TOKENS_PER_MEDIUM = 1000
_MEDIA = ("_url", "_embeds", "input_audio")


def length_of(body: dict[str, Any]) -> int:
    """About how many tokens the prompt has. A body need not be valid."""
    size = _BYTES_PER_TOKEN * _TOKENS_PER_MEDIUM * _count(body.get("prompt_embeds"))
    parts = [body.get(name) for name in ("prompt", "messages", "tools", "documents")]
    while parts:
        part = parts.pop()
        if isinstance(part, str):
            size += len(part.encode(errors="replace"))
        elif isinstance(part, list) and part and isinstance(part[0], int):
            size += _BYTES_PER_TOKEN * len(part)
        elif isinstance(part, list):
            parts += part
        elif isinstance(part, dict) and _is_medium(part):
            size += _BYTES_PER_TOKEN * _TOKENS_PER_MEDIUM
        elif isinstance(part, dict):
            parts += part.values()
    return max(1, size // _BYTES_PER_TOKEN)


def can_use_offer(body: dict[str, Any]) -> bool:
    """Whether a decode server would take a prefill server's KV for this request."""
    # A reply can name the KV of only one sequence.
    if _count(body.get("prompt")) + _count(body.get("prompt_embeds")) > 1:
        return False
    # To score a prompt, vLLM must compute all of it.
    scores = body.get("prompt_logprobs") is not None or (
        "prompt" in body and body.get("echo") and body.get("logprobs") is not None
    )
    return not (scores or body.get("use_beam_search"))


def _count(prompts: Any) -> int:
    """How many prompts a field has. A list of token ids is one prompt."""
    if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int):
        return len(prompts)
    return int(bool(prompts))


def _is_medium(part: dict[str, Any]) -> bool:
    """Whether this is a message's image, video, sound or embedding, whose type may be left out."""
    kind = part.get("type")
    return any(name.endswith(_MEDIA) for name in ([kind] if isinstance(kind, str) else part))
