"""Finds the tensors in nested arguments, several times as fast as torch's pytree."""

from torch import Tensor


def each_tensor(function, nested):
    """A copy of `nested`, with `function` applied to its tensors."""
    if isinstance(nested, dict):
        return {name: each_tensor(function, each) for name, each in nested.items()}
    if type(nested) in (list, tuple):
        return type(nested)(each_tensor(function, each) for each in nested)
    return function(nested) if isinstance(nested, Tensor) else nested


def tensors_in(nested):
    found = []
    each_tensor(found.append, nested)
    return found
