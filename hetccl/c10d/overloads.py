"""c10d's short forms of the collectives, such as `group.reduce(tensor, root, op)`.

They are C++ overloads, so a Python method of the same name would hide them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_Method = Callable[..., _Result]
_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}


def short_forms(
    kind: Callable[[], Any], *fields: str
) -> Callable[[_Method[_Result]], _Method[_Result]]:
    """Lets callers give `fields` and a timeout in place of a method's options, of class `kind`."""

    def decorate(method: _Method[_Result]) -> _Method[_Result]:
        # Where the options are among the arguments, of which the first is the group.
        place = method.__code__.co_argcount - 1

        @wraps(method)
        def call(*given: Any, **named: Any) -> _Result:
            if not named and type(given[-1]) is kind:
                return method(*given)
            if len(given) > place and hasattr(given[place], "asyncOp"):
                return method(*given, **named)
            options = named.pop("opts", None) or kind()
            values = dict(zip((*fields, "timeout"), given[place:], strict=False))
            values.update({name: named.pop(name) for name in _FIELDS if name in named})
            for name, value in values.items():
                if value is not None:
                    setattr(options, _FIELDS[name], value)
            # Each form has its own names for the buffers, but all take them in this order.
            rest = sorted(named, key=lambda name: ("split" in name, "output" not in name))
            return method(*given[:place], *(named[name] for name in rest), options)

        return call

    return decorate
