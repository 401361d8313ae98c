"""Ops along a sequence. Each copies a stretch of every line to a new place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._backends import NUMPY, Number, Size
from ..._backends.dtypes import fill_value
from ..._core.call import Call, call_nearest
from ..._core.dim import MAX_EXTENT, Dim, static_dim
from ..._core.frames import Frame, frame_of
from ..._core.recipes import recipe
from ..._core.row_order import remember_order
from ..._core.site import Site, site_of
from ..._core.sizes import dim_of_lengths, needs_capacity
from ..._core.structure import (
    axes_of,
    check_dims,
    check_has,
    describe,
    union,
    without,
)
from ..._core.tensor import Tensor, check_tensor
from ..._engines import adjoints, mirrors
from ..._engines.axes import Axes, arranged
from ..._engines.plans import FLIP_SOURCE, ONE_TARGET, Copy, Slide, Unfixed
from ..carry import Carrier, carried_by, feature_among
from ..indexing.gather import as_integers, check_moves_along
from ..math.elementwise import where
from ..math.operands import Operand, as_operand, tensors_of
from ..packing.packing import Packing
from ..packing.within import found_within, moved_within
from .derive import chosen_name, new_name, over_out_dim, smaller


class _Copy(NamedTuple):
    """What a recipe knows of a copy along an axis. In the result, that is between ``before`` and ``after``."""

    site: Site
    frame: Frame
    ends: Frame  # one position for each line
    axes: Axes
    between: int
    order: Axes  # of the result
    before: tuple[Dim, ...]
    after: tuple[Dim, ...]
    carried: tuple[Dim, ...]
    feature: Dim | None
    along_features: bool


@recipe
def copy_recipe(op: str, x: Tensor, axis: Dim, lines: Sequence[Any], has_axis: bool) -> _Copy:
    """There is a line for each position of the Dims of the axis's sizes, and of the Dims and Tensors in ``lines``."""
    check_has(op, "x", check_tensor(op, "x", x)._dims, check_dims(op, [axis]))
    tensors, given = tensors_of(lines), [dim for dim in lines if isinstance(dim, Dim)]
    outer = check_dims(op, union(given, axis._deps, *[bound._dims for bound in tensors]))
    if axis in outer:
        raise ValueError(f"{op}: a bound has the Dim {describe([axis])} that is sliced. Give one bound per sequence.")
    check_moves_along(op, x, axis, outer)
    split, own = x._dims.index(axis), (axis,) if has_axis else ()
    between, rest = without(x._dims[:split], outer), without(x._dims[split + 1 :], outer)
    before, after = x._dims[:split] + without(outer, x._dims), x._dims[split + 1 :]
    return _Copy(
        site_of(op, [x, *tensors], outer),
        frame_of(outer, (axis,)),
        frame_of(outer, ()),
        axes_of(x._dims, (*outer, *between, axis, *rest)),
        len(between),
        axes_of(outer + between + own + rest, before + own + after),
        before,
        after,
        carried_by(x, (*outer, axis)),
        feature_among(x, before + after),
        x._feature is not None and x._feature == axis,
    )


def _copied(
    call: Call,
    x: Tensor,
    how: _Copy,
    plan: Copy,
    *,
    dim: Dim | None,
    fill: Number | None = None,
    carrier: Carrier | None = None,
) -> Tensor:
    """The copied rows lie along ``dim``. Without a Dim, there is one for each sequence, and no axis."""
    _, frame, _, axes, _, order, before, after, carried, feature, along_features = how
    op, dims, axis = call.op, before + after if dim is None else (*before, dim, *after), frame.dims[-1]
    call.check_size(dims, x._dtype)
    raw = adjoints.move(call.engine, "copy", plan, call.raw(x), axes=axes, fill=fill)
    raw = raw if order is None else arranged(call.backend, raw, order)
    y = call.moved(x, raw, dims, dim if along_features else feature)
    if not carried:
        return y

    def move(sizes: Tensor, carrier: Carrier) -> Tensor:
        own = copy_recipe(op, sizes, axis, frame.dims[:-1], dim is not None)
        return _copied(call, sizes, own, plan._replace(between=own.between), dim=dim, carrier=carrier)

    return (carrier or Carrier(op, [axis], move)).mend(y, carried, fill)


def moved(op: str, x: Tensor, how: _Copy, dim: Dim | None, *, first: int = 0, flips: int = 0, default: Any) -> Tensor:
    """A copy along a Dim that exists, with a number or a Tensor as ``default`` wherever there is no row to take."""
    default = as_default(op, default, x)
    call, outer = Call(op, how.site), how.ends.dims
    source = call.plan(how.frame)
    if dim is None:
        target = call.plan(how.ends)
    else:
        target = source if dim is how.frame.dims[-1] else call.plan(_frame_recipe(outer, dim))
    plan = Copy(source, target, first, flips, how.between)
    if not isinstance(default, Tensor):
        return _copied(call, x, how, plan, dim=dim, fill=default)
    inside = call.engine.copy(plan._replace(between=0), call.full((), True, "bool"), (-1,) * (len(outer) + 1), None)
    inside = call.tensor(inside, outer if dim is None else (*outer, dim), "bool")
    return or_default(op, inside, _copied(call, x, how, plan, dim=dim), default)


@recipe
def _frame_recipe(outer: tuple[Dim, ...], dim: Dim) -> Frame:
    return frame_of(outer, (dim,))


def as_default(op: str, value: Any, x: Tensor) -> Operand | None:
    """A Tensor, a number of the dtype of ``x``, or None for zero."""
    value = value if type(value) is int else as_operand(op, value)
    return value if isinstance(value, Tensor) else fill_value(op, value, x._dtype)


def or_default(op: str, inside: Tensor, y: Tensor, default: Operand) -> Tensor:
    check_has(op, "the result", y._dims, default._dims if isinstance(default, Tensor) else ())
    return where(inside, y, default).copy_transpose(y._dims)


def _along(op: str, x: Tensor, axis: Dim | Packing, *, first: int = 0, flags: int = 0, default: Any) -> Tensor:
    """A Copy along a Dim, or a Slide within the sequences of a Packing. With ``ONE_TARGET`` the axis goes."""
    has_axis = not flags & ONE_TARGET
    if not isinstance(axis, Packing):
        how = copy_recipe(op, x, axis, (), has_axis)
        dim = how.frame.dims[-1] if has_axis else None
        return moved(op, x, how, dim, first=first, flips=flags & FLIP_SOURCE, default=default)
    default, selection = as_default(op, default, check_tensor(op, "x", x)), axis._sequences(op)
    slide = Slide(selection.plan, first, flags)
    if not isinstance(default, Tensor):
        return moved_within(op, selection, x, slide, fill=default)
    y, found = moved_within(op, selection, x, slide), found_within(op, selection, x, slide)
    if has_axis and any([dim in default._dims for dim in without(axis.dims, found._dims)]):
        default = axis.pack(default)  # one for each sequence
    return or_default(op, found, y, default)


def pieces(op: str, x: Tensor, axis: Dim, dims: Sequence[Dim]) -> tuple[Tensor, ...]:
    """One stretch of each sequence after the other, as long as each of the Dims says."""
    outer = union(axis._deps, *[dim._deps for dim in dims])
    how, results = copy_recipe(op, x, axis, outer, True), []
    call, first = Call(op, how.site), 0
    plans = [call.plan(frame) for frame in (how.frame, *[_frame_recipe(outer, dim) for dim in dims])]
    if any([lines.backend is not NUMPY for lines in plans]):
        plans = [call.engine.portable.upload(lines) for lines in plans]
    for dim, target in zip(dims, plans[1:]):
        results.append(_copied(call, x, how, Copy(plans[0], target, first, between=how.between), dim=dim))
        first = first + dim._extent if dim._static else target.lengths() + first
    return tuple(results)


def reverse_sequence(x: Tensor, *, axis: Dim | Packing) -> Tensor:
    """Reverse each sequence within its own length. The padding stays at the end, and is zero.

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> reverse_sequence(x, axis=x.dim("time")).to_list()
    [[3, 2, 1], [4]]
    """
    return _along("reverse_sequence", x, axis, flags=FLIP_SOURCE, default=0)


def last(x: Tensor, *, axis: Dim | Packing, default: Operand = 0) -> Tensor:
    """The last valid entry of each sequence, or ``default`` for an empty one: ``[B, T, F] -> [B, F]``.

    >>> x = rfx.from_list([[1, 2, 3], [], [4]])
    >>> last(x, axis=x.dim("time"), default=-1).to_list()
    [3, -1, 4]
    """
    return _along("last", x, axis, flags=FLIP_SOURCE | ONE_TARGET, default=default)


def _amount(op: str, amount: Any) -> int:
    steps = as_integers(op, "amount", amount)
    if not isinstance(steps, int) or steps < 0:
        raise ValueError(f"{op}: amount must be an int of 0 or more, got {amount!r}. Shift the other way, or gather.")
    return steps


def shift_right(x: Tensor, *, axis: Dim | Packing, pad_value: Operand, amount: int = 1) -> Tensor:
    """Delay each sequence: ``pad_value`` enters at the start, and its last entries drop out. The Dims stay.

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> shift_right(x, axis=x.dim("time"), pad_value=9).to_list()
    [[9, 1, 2], [9]]
    """
    return _along("shift_right", x, axis, first=-_amount("shift_right", amount), default=pad_value)


def shift_left(x: Tensor, *, axis: Dim | Packing, pad_value: Operand, amount: int = 1) -> Tensor:
    """Advance each sequence: its first entries drop out, and ``pad_value`` enters at its own end. The Dims stay.

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> shift_left(x, axis=x.dim("time"), pad_value=9).to_list()
    [[2, 3, 9], [9]]
    """
    return _along("shift_left", x, axis, first=_amount("shift_left", amount), default=pad_value)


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
    """``sequence[start:end]`` of each sequence, or at most ``size`` entries from ``start``. Returns it and its Dim.

    Each bound is an int or a Tensor. As in Python, a negative ``start`` or ``end`` counts from the sequence's own
    end, and bounds beyond it are cut back.

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> slice(x, axis=x.dim("time"), start=-2)[0].to_list()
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
    try:
        begin, target = mirrors.cut(call.engine, source, raws, axes, capacity)
    except Unfixed as error:
        raise needs_capacity(op, name, error.mode) from None
    dim = static_dim(name, capacity) if static else dim_of_lengths(call, target, outer, name, capacity is not None)
    y = _copied(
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
