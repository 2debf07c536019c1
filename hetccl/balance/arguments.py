"""Validation of the arguments that users give to hetccl.balance."""

import operator
from typing import Any


def integer(name: str, value: Any, least: int = 1) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} is {value!r}; give an integer of at least {least}")
    return operator.index(value)
