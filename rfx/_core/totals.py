"""A Dim's total: a bound on the sum of its lengths. With it, valid rows can be packed without looking at a value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._backends import Size
from .._backends.dtypes import index_number
from .call import call_nearest
from .dim import Dim, as_size
from .structure import volume, without


def with_checked_total(op: str, dim: Dim, total: Any) -> Dim:
    """For a Dim that is being made, and that nothing else has yet. Its sizes are 0 in their own padding."""
    total = as_size(op, f"the total of {dim._name!r}", total)[0]
    at = call_nearest(op, [], [dim])
    backend = at.backend
    found = backend.reduce("sum", backend.reshape(at.sizes(dim, dim._deps), [volume(dim._deps)]), 0, 0)
    fits = backend.elementwise("le", found, index_number(backend, total) if type(total) is int else total)
    at.require(
        fits,
        (),
        f"the lengths of '{dim._name}' add up to more than its total",
        "Pass a larger total, or make smaller batches.",
        shown=(found,),
        explain=lambda _, found: f"the lengths of {dim._name!r} add up to {found}, but its total is {total}",
    )
    size = dim._size
    if size is not None and backend._compiling():  # compiled checks have no order, so let no later one fail instead
        dim._size = size._like(backend.where(fits, at.raw(size), 0), size._dims, backend)
        dim._backend = backend
    return remember_total(dim, total)


def remember_total(dim: Dim, total: Size | None) -> Dim:
    """For a Dim that is being made, and that nothing else has yet. One without lengths needs none."""
    dim._total = None if dim._size is None else total
    return dim


def most_positions(dims: Sequence[Dim]) -> Size | None:
    """A bound on the number of valid positions of these Dims, if one of them has a total."""
    for dim in dims:
        if dim._total is not None:
            return dim._total * volume(without(dims, (*dim._deps, dim)))
    return None


def most_in_all(parts: Sequence[Sequence[Dim]]) -> Size | None:
    """The same for several lists of Dims together."""
    bounds = [most_positions(dims) for dims in parts]
    if all([bound is None for bound in bounds]):
        return None
    total = 0
    for dims, bound in zip(parts, bounds):
        total = total + (volume(dims) if bound is None else bound)
    return total
