"""Rebuilding Tensors over new Dims, so that what was shared stays shared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .dim import Dim
from .row_order import remember_order
from .tensor import Tensor, make
from .totals import remember_total


def rebuilder(
    new_dim: Callable[[Dim, Tensor | None], Dim], new_tensor: Callable[[Tensor, tuple[Dim, ...]], Tensor]
) -> Callable[[Any], Any]:
    """A function for the leaves of a nest. It replaces a Dim, given its new sizes, and a Tensor, given its new Dims."""
    known: dict[Dim, Dim] = {}
    return lambda value: _visit(value, known, new_dim, new_tensor)


def _visit(value: Any, known: dict[Dim, Dim], new_dim: Callable[..., Dim], new_tensor: Callable[..., Tensor]) -> Any:
    if isinstance(value, Dim):
        if value not in known:
            known[value] = dim = new_dim(value, _visit(value._size, known, new_dim, new_tensor))
            if dim is not value:
                remember_total(dim, value._total)
            if dim is not value and value._order is not None:
                axes = tuple([_visit(axis, known, new_dim, new_tensor) for axis in value._order[2]])
                remember_order(dim, (*value._order[:2], axes))
        return known[value]
    if not isinstance(value, Tensor):
        return value
    *dims, sparse, feature = [
        _visit(dim, known, new_dim, new_tensor) for dim in (*value._dims, value._sparse, value._feature)
    ]
    y = new_tensor(value, tuple(dims))
    return make(y._raw, y._dims, y._backend, value._dtype, name=value._name, sparse=sparse, feature=feature)
