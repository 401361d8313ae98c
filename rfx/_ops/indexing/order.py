"""top_k and sort: the valid values of each sequence in their order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

from ..._backends import Size
from ..._backends.dtypes import COMPLEX, index_number, kind
from ..._core.call import Call
from ..._core.dim import Dim, static_dim, trusted_dim
from ..._core.frames import Frame, frame_of
from ..._core.recipes import recipe
from ..._core.site import Site, site_of
from ..._core.structure import axes_of, check_closed, check_dims, check_has, extents, fresh_name, volume, without
from ..._core.tensor import Tensor, check_tensor, make
from ..._engines.axes import Axes, arranged
from ..._engines.plans import CLIP
from ..._engines.portable.engine import Sequences
from ..._engines.portable.ordering import ASCENDING, DESCENDING
from ..._engines.rules import Rule, smaller
from ..packing.packing import Packing
from ..packing.selection import Outline
from ..packing.within import Rows, first_rows, rows_recipe
from ..sequence.derive import as_count, chosen_name, derived, mapped_by, over_out_dim
from ..shape.dims import redescribed
from .gather import flattened, taken


@overload
def top_k(
    x: Tensor, *, axis: Dim | Packing, k: int, name: str | None = None, out_dim: Dim | None = None
) -> tuple[Tensor, Tensor, Dim]: ...
@overload
def top_k(
    x: Tensor, *, axis: Sequence[Dim], k: int, name: str | None = None, out_dim: Dim | None = None
) -> tuple[Tensor, tuple[Tensor, ...], Dim]: ...
def top_k(
    x: Tensor, *, axis: Any, k: int, name: str | None = None, out_dim: Dim | None = None
) -> tuple[Tensor, Any, Dim]:
    """The `k` largest values of each sequence, largest first: `[B, T] -> [B, K]`. Returns them, their positions and K.

    A shorter sequence gives all that it has, so K has the lengths `min(k, length)`. Ties go to the lower position, and
    NaN is largest.

    Over a list of Dims, such as `[beam, vocab]`, the positions are a tuple with a Tensor for each, and K stands where
    the earliest of them stood. The Dims K of two different axes are never equal, unless you give them one `name`.

    >>> x = rfx.from_list([[1, 5, 3], [4]])
    >>> values, positions, best = rfx.top_k(x, axis=x.dim("time"), k=2)
    >>> values.to_list(), positions.to_list()
    ([[5, 3], [4]], [[1, 2], [0]])
    """
    op = "top_k"
    k = as_count(op, "k", k)
    indices: list[Tensor]
    if isinstance(axis, Packing) and axis._is_over_segment_ids(x):
        return axis._via_packed_rows(op, x, lambda x: top_k(x, axis=axis, k=k, name=name, out_dim=out_dim))
    if isinstance(axis, Packing):
        (_, _, _, others), default = _packed_recipe(op, x, axis._sequences(op).outline)
        best = chosen_name(op, name, out_dim, default, others)
        dim = _told_apart(_best_of_packed(op, axis, best, k), axis.dims[-1:], name)
        values, *indices = _ordered_within(op, x, axis, dim, DESCENDING)
    else:
        axes, others, default = _top_recipe(x, axis)
        best = chosen_name(op, name, out_dim, default, others)
        x, flat, unravel = _as_one_axis(op, x, axes)
        dim = _told_apart(_best_of(op, flat, best, k), axes, name)
        values, found = _ordered(op, x, flat, dim, DESCENDING)
        indices = unravel(found)
    if out_dim is not None:
        indices = [redescribed(op, index, (dim,), (out_dim,), dim) for index in indices]
    values, dim = over_out_dim(op, values, dim, out_dim)
    return values, indices[0] if isinstance(axis, (Dim, Packing)) else tuple(indices), dim


def sort(x: Tensor, *, axis: Dim | Packing, descending: bool = False) -> tuple[Tensor, Tensor]:
    """Sort each sequence within its own length. Returns the values and the positions that they had.

    Both have the Dims of `x`. Equal values keep their order, and NaN is largest.

    >>> x = rfx.from_list([[3, 1, 3], [4]])
    >>> [y.to_list() for y in rfx.sort(x, axis=x.dim("time"))]
    [[[1, 3, 3], [4]], [[1, 0, 2], [0]]]
    """
    direction = DESCENDING if descending else ASCENDING
    if isinstance(axis, Packing) and axis._is_over_segment_ids(x):
        return axis._via_packed_rows("sort", x, lambda x: sort(x, axis=axis, descending=descending))
    if isinstance(axis, Packing):
        return _ordered_within("sort", x, axis, None, direction)
    return _ordered("sort", x, axis, axis, direction)


def first_in_order(op: str, x: Tensor, axis: Any, direction: int) -> Tensor:
    """The position of each sequence's first value in that order, or 0. ``axis`` is a Packing or a Dim."""
    sparse: Dim | None
    if isinstance(axis, Packing):
        selection, back = axis._sequences(op), None
        (site, axes, _, dims), _ = _packed_recipe(op, x, selection.outline)
        call, sparse = selection.call_for(op, site), axis.dims[-1] if selection.mask is None else None
        plan: Sequences = selection.plan
    else:
        site, frame, axes, dims, back = _first_recipe(op, x, axis)
        call, sparse = Call(op, site), frame.dims[-1]
        plan = call.plan(frame)
    backend, raw = call.backend, arranged(call.backend, call.raw(x), axes)
    call.check_size(dims, backend._index)
    raw = backend.reshape(call.engine.order(plan, raw, 1, direction), extents(dims))
    dims = dims if back is None else tuple([dims[number] for number in back])
    return call.tensor(arranged(backend, raw, back), dims, sparse=sparse)


@recipe
def _first_recipe(op: str, x: Tensor, axis: Dim) -> tuple[Site, Frame, Axes, tuple[Dim, ...], Axes]:
    site, frame, axes, _, _ = _recipe(op, x, axis)
    dims = frame.dims[:-1] + without(x._dims, frame.dims)
    return site, frame, axes, dims, axes_of(dims, without(x._dims, [axis]))


@recipe
def _packed_recipe(op: str, x: Tensor, outline: Outline) -> tuple[Rows, str | None]:
    """With the default name of the Dim of the best values."""
    _check_ordered(op, x)
    _, dims, dim, _ = outline
    check_closed(op, without(x._dims, [dim]))
    rows = rows_recipe(op, x, outline)
    return rows, _top_name(dims[-1:], rows.reduced)


def _check_ordered(op: str, x: Tensor) -> None:
    if kind(op, check_tensor(op, "x", x)._dtype) == COMPLEX:
        raise TypeError(f"{op}: {x._dtype} values have no order. Order their abs.")


@recipe
def _top_recipe(x: Tensor, axis: Any) -> tuple[tuple[Dim, ...], tuple[Dim, ...], str | None]:
    axes = check_dims("top_k", axis)
    check_has("top_k", "x", check_tensor("top_k", "x", x)._dims, axes)
    if not axes:
        raise ValueError("top_k: axis is empty. Pass at least one Dim.")
    check_closed("top_k", without(x._dims, axes))
    return axes, without(x._dims, axes), _top_name(axes, x._dims)


def _top_name(axes: Sequence[Dim], others: Sequence[Dim]) -> str | None:
    """A static Dim without a name is told from others only by identity, and so must its best be."""
    return None if axes[0]._static and any([dim._name is None for dim in axes]) else fresh_name("top", others)


def _told_apart(dim: Dim, axes: Sequence[Dim], given_name: str | None) -> Dim:
    """The best of two different axes would be equal by name and size. So the Dim gets as its origin the first axes that
    the values came from, which do not grow with the steps of a search."""
    if not dim._static or dim._name is None or given_name is not None:
        return dim
    own = [axis._origin or (f"{axis._name}={axis._extent}" if axis._static else f"{axis._name}") for axis in axes]
    return static_dim(dim._name, dim._extent, origin="*".join(dict.fromkeys("*".join(own).split("*"))))


def _as_one_axis(op: str, x: Tensor, axes: tuple[Dim, ...]) -> tuple[Tensor, Dim, Any]:
    """The Tensor with one Dim for ``axes``; that Dim; and the way from its positions to theirs."""
    if len(axes) == 1:
        return x, axes[0], lambda found: [found]
    outer, inner = axes[0], axes[1:]
    if any([dim._padded or dim in outer._deps or (outer._static and not dim._static) for dim in inner]):
        capped = all([dim._capped or dim._static for dim in axes])
        packing = Packing(axes, capacity=volume(axes) if capped else None)
        y = packing.pack(x)
        split = min([x._dims.index(dim) for dim in axes])
        y = y.copy_transpose([*x._dims[:split], packing.dim, *without(x._dims[split:], axes)])

        def looked_up(found: Tensor) -> list[Tensor]:
            return [
                taken(op, packing.coords(dim), found, packing.dim, CLIP).copy_transpose(found._dims) for dim in axes
            ]

        return y, packing.dim, looked_up
    size = volume(inner)
    flat = mapped_by(op, outer, None, outer._extent * size, lambda backend, n: n * size)  # the size may be a symbol

    def divided(found: Tensor) -> list[Tensor]:
        backend, rest, raws = found._backend, found._raw, []
        for dim in reversed(inner):
            extent: Size = dim._extent + 1 - smaller(dim._extent, 1)  # not 0
            raws.append(backend.elementwise("mod", rest, extent))
            rest = backend.elementwise("floordiv", rest, extent)
        return [
            make(raw, found._dims, backend, found._dtype, sparse=dim) for raw, dim in zip([rest, *raws[::-1]], axes)
        ]

    return flattened(op, x, axes, flat), flat, divided


def _best_of(op: str, axis: Dim, name: str | None, k: int) -> Dim:
    return derived(op, axis, name, Rule(most=k))


def _best_of_packed(op: str, packing: Packing, name: str | None, k: int) -> Dim:
    selection = packing._sequences(op)
    if selection.mask is None:
        return _best_of(op, selection.dims[-1], name, k)
    lines, planner = selection.plan.lines, selection.planner
    k = index_number(lines.backend, k)
    sizes = planner.bring(lines.backend.elementwise("minimum", lines.backend.reshape(lines.counts(), lines.outer), k))
    sizes = make(sizes, packing.dims[:-1], planner.backend, planner.backend._index)
    return trusted_dim(name, sizes, smaller(lines.width, k), True)


@recipe
def _recipe(op: str, x: Tensor, axis: Dim) -> tuple[Site, Frame, Axes, Axes, int]:
    check_has(op, "x", check_tensor(op, "x", x)._dims, check_dims(op, [axis]))
    _check_ordered(op, x)
    check_closed(op, without(x._dims, [axis]))
    split = x._dims.index(axis)
    outer = tuple([dim for number, dim in enumerate(x._dims) if number < split or dim in axis._deps])
    dims = (*outer, axis, *without(x._dims, (*outer, axis)))
    return (
        site_of(op, [x]),
        frame_of(outer, (axis,), (axis, *axis._deps)),
        axes_of(x._dims, dims),
        axes_of(dims, x._dims),
        split,
    )


def _ordered(op: str, x: Tensor, axis: Dim, dim: Dim, direction: int) -> tuple[Tensor, Tensor]:
    """The first values along ``axis``, as many as ``dim`` has room for, and their positions."""
    site, frame, axes, back, split = _recipe(op, x, axis)
    call = Call(op, site)
    backend, k = call.backend, None if dim is axis else dim._extent
    raw = call.engine.order(call.plan(frame), arranged(backend, call.raw(x), axes), k, direction)
    dims = (*x._dims[:split], dim, *x._dims[split + 1 :])
    found = call.tensor(arranged(backend, raw, back), dims, sparse=axis)
    return taken(op, x, found, axis, CLIP), found


def _ordered_within(op: str, x: Tensor, packing: Packing, dim: Dim | None, direction: int) -> tuple[Tensor, Tensor]:
    """The same for packed rows. Without ``dim`` all are ordered, and stay packed."""
    selection = packing._sequences(op)
    (site, axes, _, _), _ = _packed_recipe(op, x, selection.outline)
    call = selection.call_for(op, site)
    backend, packed = call.backend, (*selection.groups, selection.dim)
    raw = arranged(backend, call.raw(x), axes)
    raw = call.engine.order(selection.plan, raw, None if dim is None else dim._extent, direction)
    dims = (*(packed if dim is None else (*packing.dims[:-1], dim)), *without(x._dims, packed))
    found = call.tensor(raw, check_dims(op, dims), sparse=packing.dims[-1] if selection.mask is None else None)
    found = found.copy_transpose(x._dims) if dim is None else found
    at, first = call.for_indices(), first_rows(selection, dim is None)
    rows = at.tensor(at.backend.elementwise("add", at.raw(found), at.align(first, found._dims)), found._dims)
    values = taken(op, x, rows, selection.dim, CLIP)
    return values.copy_transpose(found._dims), found
