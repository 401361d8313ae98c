"""What the ops share that copy a stretch of every line to a new place: slices, shifts, padding and splitting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._backends import NUMPY, Number
from ..._backends.dtypes import fill_value
from ..._core.call import Call
from ..._core.dim import Dim
from ..._core.frames import Frame, frame_of
from ..._core.recipes import recipe
from ..._core.site import Site, site_of
from ..._core.structure import axes_of, check_dims, check_has, describe, union, without
from ..._core.tensor import Tensor, check_tensor
from ..._engines import adjoints
from ..._engines.axes import Axes, arranged
from ..._engines.plans import Copy
from ..carry import Carrier, carried_by, feature_among
from ..indexing.gather import check_moves_along
from ..math.elementwise import where
from ..math.operands import Operand, as_operand, tensors_of


class CopyAxes(NamedTuple):
    """What a recipe knows of a copy along an axis. The engine sees the array as ``[outer, between, axis, rest]``.

    There is a line for each position of the outer Dims. The result is over ``[before, new axis, after]``.
    """

    site: Site
    frame: Frame  # the lines along the axis
    ends: Frame  # one position for each line
    axes: Axes
    between: int  # how many such axes there are
    out_axes: Axes
    before: tuple[Dim, ...]
    after: tuple[Dim, ...]
    carried: tuple[Dim, ...]
    feature: Dim | None
    along_features: bool


@recipe
def copy_recipe(op: str, x: Tensor, axis: Dim, lines: Sequence[Any], has_axis: bool) -> CopyAxes:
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
    return CopyAxes(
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


def copied(
    call: Call,
    x: Tensor,
    how: CopyAxes,
    plan: Copy,
    *,
    dim: Dim | None,
    fill: Number | None = None,
    carrier: Carrier | None = None,
) -> Tensor:
    """The copied rows lie along ``dim``. Without a Dim, there is one for each sequence, and no axis."""
    op, dims = call.op, how.before + how.after if dim is None else (*how.before, dim, *how.after)
    call.check_size(dims, x._dtype)
    raw = adjoints.move(call.engine, "copy", plan, call.raw(x), axes=how.axes, fill=fill)
    raw = raw if how.out_axes is None else arranged(call.backend, raw, how.out_axes)
    y = call.moved(x, raw, dims, dim if how.along_features else how.feature)
    if not how.carried:
        return y
    *outer, axis = how.frame.dims

    def move(sizes: Tensor, carrier: Carrier) -> Tensor:
        own = copy_recipe(op, sizes, axis, outer, dim is not None)
        return copied(call, sizes, own, plan._replace(between=own.between), dim=dim, carrier=carrier)

    return (carrier or Carrier(op, [axis], move)).mend(y, how.carried, fill)


def copy_along(
    op: str, x: Tensor, how: CopyAxes, dim: Dim | None, *, first: int = 0, flips: int = 0, default: Any
) -> Tensor:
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
        return copied(call, x, how, plan, dim=dim, fill=default)
    inside = call.engine.copy(plan._replace(between=0), call.full((), True, "bool"), (-1,) * (len(outer) + 1), None)
    inside = call.tensor(inside, outer if dim is None else (*outer, dim), "bool")
    return or_default(op, inside, copied(call, x, how, plan, dim=dim), default)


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


def pieces(op: str, x: Tensor, axis: Dim, dims: Sequence[Dim]) -> tuple[Tensor, ...]:
    """One stretch of each sequence after the other, as long as each of the Dims says."""
    outer = union(axis._deps, *[dim._deps for dim in dims])
    how, results = copy_recipe(op, x, axis, outer, True), []
    call, first = Call(op, how.site), 0
    plans = [call.plan(frame) for frame in (how.frame, *[_frame_recipe(outer, dim) for dim in dims])]
    if any([lines.backend is not NUMPY for lines in plans]):
        plans = [call.engine.portable.upload(lines) for lines in plans]
    for dim, target in zip(dims, plans[1:]):
        results.append(copied(call, x, how, Copy(plans[0], target, first, between=how.between), dim=dim))
        first = first + dim._extent if dim._static else target.lengths() + first
    return tuple(results)
