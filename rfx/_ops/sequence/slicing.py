"""slice."""

from __future__ import annotations

from typing import Any

from ..._backends import Size
from ..._core.call import Call, call_nearest
from ..._core.dim import MAX_EXTENT, Dim, static_dim
from ..._core.recipes import recipe
from ..._core.row_order import remember_order
from ..._core.sizes import dim_of_lengths
from ..._core.structure import axes_of, union
from ..._core.tensor import Tensor
from ..._core.totals import most_positions, remember_total
from ..._engines.axes import Axes
from ..._engines.plans import Copy
from ..._engines.rules import smaller
from ..indexing.gather import as_integers
from ..math.operands import tensors_of
from .copies import copied, copy_recipe
from .derive import chosen_name, new_name, over_out_dim


def slice(
    x: Tensor,
    *,
    axis: Dim,
    start: Tensor | int | None = None,
    end: Tensor | int | None = None,
    size: Tensor | int | None = None,
    name: str | None = None,
    out_dim: Dim | None = None,
) -> tuple[Tensor, Dim]:
    """`sequence[start:end]` of each sequence: `[B, T, F] -> [B, U, F]`. Returns the Tensor and its new Dim.

    As in Python, a negative `start` or `end` counts from the sequence's own end, and a bound beyond the sequence is cut
    back. In place of `end`, `size` takes at most so many entries. Each of the three is an int, or a Tensor with one for
    each sequence. A bound's Dims that `x` lacks come just before the new Dim.

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> rfx.slice(x, axis=x.dim("time"), start=-2)[0].to_list()
    [[2, 3], [4]]
    """
    op = "slice"
    if end is not None and size is not None:
        raise ValueError(f"{op}: end and size both say where to stop. Pass only one of them.")
    first = 0 if start is None else as_integers(op, "start", start)
    stop = None if end is None else as_integers(op, "end", end)
    count = None if size is None else as_integers(op, "size", size)
    bounds = (first, stop, count)
    how, (default, axes) = copy_recipe(op, x, axis, bounds, True), _slice_recipe(x, axis, bounds)
    name = default if name is None and out_dim is None else chosen_name(op, name, out_dim, None, how.before + how.after)
    call, outer = Call(op, how.site), how.ends.dims
    if count is not None and (not isinstance(count, int) or count < 0):
        _check_size(op, count, outer)
    source, static = call.plan(how.frame), axis._static and len(tensors_of(bounds)) == 0
    if static:
        capacity: Size = len(range(axis._extent)[first:stop][:count])  # type: ignore[index]
    else:
        capacity = _room(axis._extent, first, stop, count) if axis._capped or axis._static else None
    raws = [bound._raw if isinstance(bound, Tensor) else bound for bound in bounds]
    begin, target = call.cut(source, raws, axes, width=capacity, name=name)
    dim = static_dim(name, capacity) if static else dim_of_lengths(call, target, outer, name, capacity is not None)
    if axis._total is not None:
        remember_total(dim, most_positions((axis, *outer)))
    y = copied(
        call,
        x,
        how,
        Copy(source, target, begin, between=how.between, complete=True),
        dim=remember_order(dim, axis._order),
    )
    return over_out_dim(op, y, dim, out_dim)


@recipe
def _slice_recipe(x: Tensor, axis: Dim, bounds: tuple[Any, ...]) -> tuple[str | None, tuple[Axes, ...]]:
    outer = union(axis._deps, *[bound._dims for bound in tensors_of(bounds)])
    axes = [axes_of(bound._dims, outer) if isinstance(bound, Tensor) else None for bound in bounds]
    return new_name(axis, x._dims + outer), tuple(axes)


def _check_size(op: str, count: Tensor | int, outer: tuple[Dim, ...]) -> None:
    if isinstance(count, int):
        raise ValueError(f"{op}: size is negative. Pass 0 or more.")
    at = call_nearest(op, [count], outer)
    at.require(at.arrange(at.index(count), count._dims, outer) >= 0, outer, "size is negative", "Pass 0 or more.")


def _room(extent: Size, first: Any, stop: Any, count: Any) -> Size:
    """The most entries that a slice can have of a sequence of up to ``extent``, as far as the int bounds tell."""

    limits = [count] if isinstance(count, int) else []
    if isinstance(first, int) and first < 0:
        limits.append(max(0, min(stop, 0) - first) if isinstance(stop, int) and stop < 0 else -first)
    dropped = first if isinstance(first, int) and first > 0 else 0
    if isinstance(stop, int) and stop >= 0:
        limits.append(max(0, stop - dropped))
    elif isinstance(stop, int):
        dropped -= stop
    room = extent - smaller(extent, min(dropped, MAX_EXTENT)) if dropped else extent
    return smaller(room, min(*limits, MAX_EXTENT)) if limits else room
