"""c10d's short forms, such as `group.reduce(tensor, root, op)`, which an override would hide."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from ..comm.tracing import may_be_tracing, refuse_tracing

_Result = TypeVar("_Result")
_Method = Callable[..., _Result]
_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}


def short_forms(
    kind: Callable[[], Any], *fields: str
) -> Callable[[_Method[_Result]], _Method[_Result]]:
    """For a method whose last argument is options of `kind`, which `fields` may stand for."""

    def decorate(method: _Method[_Result]) -> _Method[_Result]:
        buffers = method.__code__.co_argcount - 2

        @wraps(method)
        def call(self: Any, *given: Any, **named: Any) -> _Result:
            if may_be_tracing():
                refuse_tracing(method.__name__.lstrip("_"))
            if len(given) > buffers and hasattr(given[buffers], "asyncOp"):
                return method(self, *given, **named)
            options = named.pop("opts", None) or kind()
            values = dict(zip((*fields, "timeout"), given[buffers:], strict=False))
            values.update({name: named.pop(name) for name in _FIELDS if name in named})
            for name, value in values.items():
                if value is not None:
                    setattr(options, _FIELDS[name], value)
            # Each form has its own names for the buffers, but all take them in this order.
            rest = sorted(named, key=lambda name: ("split" in name, "output" not in name))
            return method(self, *given[:buffers], *(named[name] for name in rest), options)

        return call

    return decorate
