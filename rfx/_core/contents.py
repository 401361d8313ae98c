"""What the arguments and the results of a call hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .dim import Dim
from .tensor import Tensor


def is_packing(value: Any) -> bool:
    return hasattr(type(value), "_selection")


def tensors_in(value: Any, found: dict[int, Tensor | Dim]) -> dict[int, Tensor | Dim]:
    """All Tensors and Dims in a nest, and those that they are made of, by their ``id``."""
    parts: Any = ()
    if id(value) in found:
        return found
    if isinstance(value, Tensor):
        found[id(value)], parts = value, (*value._dims, value._sparse)
    elif isinstance(value, Dim):
        found[id(value)], parts = value, (value._size,)
    elif isinstance(value, (tuple, list, set, frozenset)):
        parts = value
    elif isinstance(value, Mapping):
        parts = value.values()
    elif is_packing(value):
        parts = (value.dim, *value.dims)
    for part in parts:
        tensors_in(part, found)
    return found
