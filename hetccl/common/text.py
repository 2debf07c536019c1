"""Makes text that came from a user safe to show in a message."""

from __future__ import annotations


def escaped(text: str) -> str:
    """Replaces control characters with Python's escapes, so that the text stays on one line."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
