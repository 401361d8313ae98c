"""concat: sequences joined with no padding in between."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._backends.dtypes import fit
from ..._core.call import Call
from ..._core.dim import Dim, static_dim
from ..._core.frames import Frame, frame_of
from ..._core.padding import masked
from ..._core.recipes import recipe
from ..._core.row_order import joined_order, remember_order
from ..._core.site import Site, site_of
from ..._core.sizes import dim_of_lengths
from ..._core.structure import (
    axes_of,
    check_closed,
    check_dims,
    check_has,
    depends_on,
    describe,
    extents,
    has_padding,
    union,
    without,
)
from ..._core.tensor import Tensor, make
from ..._core.totals import most_in_all, remember_total
from ..._engines import adjoints
from ..._engines.axes import Axes, arranged
from ..math.operands import Operand, aligned, as_operand, joint_dtype, tensors_of
from .derive import chosen_name, new_name, over_out_dim
from .pairing import own_dims, paired


def concat(
    *sources: tuple[Operand, Dim | None], name: str | None = None, out_dim: Dim | None = None
) -> tuple[Tensor, Dim]:
    """Join sequences with no padding in between: `[B, T], [B, U] -> [B, T+U]`. Returns the Tensor and its new Dim.

    Each source is a pair of a Tensor and its Dim to join along. With None as the Dim, the Tensor or number is a single
    entry, such as a new token. One source must have all the other Dims of the rest. The first that does and has a Dim
    to join along gives the axis order. If there is no such source, the new Dim is last.

    Batches that each have their own time Dim can be joined along their batch Dims. The result has a new time Dim, in
    which every sequence keeps its length. If each source has several such Dims, they pair up by name.

    >>> x = rfx.from_list([[1, 2], [3]])
    >>> rfx.concat((x, x.dim("time")), (9, None))[0].to_list()
    [[1, 2, 9], [3, 9]]
    """
    op = "concat"
    if not sources or not all(isinstance(source, (tuple, list)) and len(source) == 2 for source in sources):
        raise TypeError(f"{op}: expected pairs of a Tensor and its Dim, as in concat((a, a_time), (b, b_time)).")
    parts = [part if type(part) is Tensor else as_operand(op, part) for part, _ in sources]
    axes = [axis for _, axis in sources]
    how = _recipe(parts, axes)
    if isinstance(how, _Join):
        return over_out_dim(op, *_joined(parts, how, name, out_dim), out_dim)

    def join(parts: Any) -> tuple[Tensor, Dim]:
        how: Any = _recipe(parts, axes)
        return over_out_dim(op, *_joined(parts, how, name, out_dim), out_dim)

    return paired(op, tensors_of(parts), how, axes, join)


def _joined(parts: list[Operand], how: _Join, name: str | None, out_dim: Dim | None) -> tuple[Tensor, Dim]:
    op = "concat"
    name = (
        how.name if name is None and out_dim is None else chosen_name(op, name, out_dim, None, how.before + how.after)
    )
    call, dtype, width, joined = Call(op, how.site), how.dtype, 0, []
    backend = call.backend
    for part, (frame, axes, wanted) in zip(parts, how.parts):
        if isinstance(part, Tensor):
            raw = aligned(call, part, None, dtype)
        else:
            raw = backend.full((), fit(op, part, dtype), dtype, call.device)
        if wanted is not None:
            lacking = [i for i, axis in enumerate(axes or ()) if axis < 0]
            raw, axes = adjoints.expand(backend, arranged(backend, raw, axes), extents(wanted), lacking), None
        joined.append((call.plan(frame), raw, axes))
        width = width + joined[-1][0].width
    target = call.chain([lines for lines, _, _ in joined], width=width if how.capped else None, name=name)
    dim = static_dim(name, width) if how.static else dim_of_lengths(call, target, how.outer, name, how.capped)
    remember_order(dim, joined_order([frame.dims[-1]._order for frame, _, _ in how.parts if not frame.widthless]))
    remember_total(dim, most_in_all([frame.dims for frame, _, _ in how.parts]))
    dims = (*how.before, dim, *how.after)
    call.check_size(dims, dtype)
    raw = arranged(backend, adjoints.join(call.engine, target, joined, how.between), how.order)
    y = make(raw, dims, backend, dtype, sparse=how.sparse, feature=dim if how.joins_features else how.feature)
    return (masked(op, y, None, how.carried) if how.carried else y), dim


class _Join(NamedTuple):
    site: Site
    parts: tuple[tuple[Frame, Axes, tuple[Dim, ...] | None], ...]  # with the Dims to broadcast to, if it lacks any
    dtype: str
    outer: tuple[Dim, ...]
    between: int
    order: Axes
    before: tuple[Dim, ...]
    after: tuple[Dim, ...]
    carried: tuple[Dim, ...]
    name: str | None
    static: bool
    capped: bool
    sparse: Dim | None
    feature: Dim | None
    joins_features: bool


@recipe
def _recipe(parts: list[Operand], given: list[Any]) -> _Join | tuple[tuple[Dim, ...], ...]:
    """If a source has lengths that vary along its axis, just the Dims of each source that are to be paired."""
    op, tensors, axes = "concat", tensors_of(parts), [axis for axis in given if axis is not None]
    held = [part._dims if isinstance(part, Tensor) else () for part in parts]
    joined = [check_dims(op, [] if axis is None else [axis]) for axis in given]
    for have, own in zip(held, joined):
        check_has(op, "a source", have, own)
    if len(tensors) == len(parts) and any([depends_on(dim, own) for have, own in zip(held, joined) for dim in have]):
        return tuple(own_dims(tensors, given))
    others = [without(have, own) for have, own in zip(held, joined)]
    rest = check_dims(op, union(*others))
    if not any([len(dims) == len(rest) for dims in others]) or without(rest, axes) != rest:
        raise ValueError(
            f"{op}: no source has all the other Dims of the rest: {', '.join(map(describe, others))}. "
            "Sources may differ only in the Dim that they are joined along."
        )
    check_closed(op, rest)
    model = next((x for x in tensors if len(x._dims) > len(rest)), None)
    before, after, feature = rest, union(), None if model is None else model._feature
    if model is not None:
        split = model._dims.index(without(model._dims, rest)[0])
        before, after = model._dims[:split], model._dims[split + 1 :]
    outer = union(*[axis._deps for axis in axes])
    between, tail, layouts = without(before, outer), without(after, outer), []
    for have, own in zip(held, joined):
        wanted = outer + between + own + tail
        layouts.append((frame_of(outer, own), axes_of(have, wanted), wanted if len(have) < len(wanted) else None))
    sparse, named = union([x._sparse for x in tensors if x._sparse is not None]), [a for a in axes if a._name]
    new: Any = None  # it stands for the new Dim
    return _Join(
        site_of(op, tensors),
        tuple(layouts),
        joint_dtype(op, parts),
        outer,
        len(between),
        axes_of((*outer, *between, new, *tail), (*before, new, *after)),
        before,
        after,
        between + tail if has_padding(between + tail) else (),
        new_name(named[0], (*rest, *axes)) if named else None,
        all([axis._static for axis in axes]),
        all([axis._static or axis._capped for axis in axes]),
        sparse[0] if len(sparse) == 1 else None,
        feature,
        feature is not None and feature not in rest,
    )
