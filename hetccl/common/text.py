"""Users' text, made safe to show in a message."""

from __future__ import annotations


def escaped(text: str) -> str:
    """Text for one line of a message, with its control characters spelled as Python spells them."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
