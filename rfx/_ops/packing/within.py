"""Ops within each sequence of packed rows: what a Packing means as an ``axis``. Nothing here is padded."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..._backends import Number
from ..._backends.dtypes import float_dtype, reduced_dtype
from ..._core.call import Call
from ..._core.dim import Dim
from ..._core.padding import masked
from ..._core.recipes import recipe
from ..._core.site import Site, site_of_data
from ..._core.structure import axes_of, check_closed, check_dims, check_has, extents, without
from ..._core.tensor import Tensor, check_tensor, make
from ..._engines import adjoints
from ..._engines.axes import Axes, arranged, restored
from ..._engines.choose import engine_of
from ..._engines.plans import ONE_TARGET, Chosen, Slide
from ..carry import Carrier, carried_by, feature_among
from ..math.elementwise import as_dtype
from .selection import Outline, Selection


class Rows(NamedTuple):
    """What a recipe knows of a Tensor of packed rows."""

    site: Site
    axes: Axes
    carried: tuple[Dim, ...]
    reduced: tuple[Dim, ...]  # its Dims with one row for each sequence


@recipe
def rows_recipe(op: str, y: Tensor, outline: Outline) -> Rows:
    groups, dims, dim, plan_backend = outline
    packed, what = (*groups, dim), "y" if op == "Packing.reduce" else "x"
    remedy = "Pack it with this Packing, or wrap packed rows with its dim."
    check_has(op, what, check_tensor(op, what, y)._dims, [dim], remedy)
    check_has(op, what, y._dims, packed)
    rest, site = without(y._dims, packed), site_of_data(op, y, (), plan_backend)
    return Rows(site, axes_of(y._dims, packed + rest), carried_by(y, packed), groups + dims[:-1] + rest)


@recipe
def _reduce_recipe(op: str, mode: str, y: Tensor, outline: Outline) -> tuple[Rows, str, Dim | None]:
    rows = rows_recipe(op, y, outline)
    check_closed(op, check_dims(op, rows.reduced))
    dtype = y._dtype if op == "moments" and mode in ("centre", "variance") else reduced_dtype(op, mode, y._dtype)
    return rows, dtype, feature_among(y, rows.reduced)


def _plan(call: Call, selection: Selection, y: Tensor, mask: Tensor) -> Chosen:
    packed = (*selection.groups, selection.dim)
    return call.engine.chosen(selection.plan, call.align(mask, packed + without(y._dims, packed)), None)


def reduced_within(op: str, mode: str, selection: Selection, y: Tensor, mask: Tensor | None = None) -> Tensor:
    (site, axes, carried, dims), dtype, feature = _reduce_recipe(op, mode, y, selection.outline)
    if carried:  # where its lengths vary from row to row, that padding lies within a sequence
        y = masked(op, y, None, carried)
    call = selection.call_for(op, site, dims, dtype)
    plan = selection.plan if mask is None else _plan(call, selection, y, mask)
    raw = adjoints.reduce(call.engine, mode, plan, arranged(call.backend, call.raw(y), axes), None)
    return call.tensor(raw, dims, dtype, feature=feature)


def softmax_within(op: str, log: bool, selection: Selection, y: Tensor, mask: Tensor | None) -> Tensor:
    site, axes, carried, _ = rows_recipe(op, y, selection.outline)
    dtype = float_dtype(op, y._dtype, False)
    if carried:
        y = masked(op, as_dtype(y, dtype), -math.inf, carried)
    call = selection.call_for(op, site, y._dims, dtype)
    plan = selection.plan if mask is None else _plan(call, selection, y, mask)
    raw = adjoints.softmax(call.engine, log, plan, arranged(call.backend, call.raw(y), axes), None)
    result = call.tensor(restored(call.backend, raw, axes), y._dims, dtype, feature=y._feature)
    return masked(op, result, None, carried) if carried else result


@recipe
def _move_recipe(op: str, y: Tensor, outline: Outline, one: bool) -> tuple[Rows, tuple[Dim, ...], Dim | None]:
    rows = rows_recipe(op, y, outline)
    dims = check_dims(op, rows.reduced) if one else y._dims
    return rows, dims, feature_among(y, dims)


def moved_within(
    op: str,
    selection: Selection,
    y: Tensor,
    slide: Slide,
    *,
    fill: Number | None = None,
    carrier: Carrier | None = None,
) -> Tensor:
    """With one row for each sequence, the Dims of those come first."""
    one = bool(slide.flags & ONE_TARGET)
    (site, axes, carried, _), dims, feature = _move_recipe(op, y, selection.outline, one)
    call = selection.call_for(op, site, dims, y._dtype)
    raw = adjoints.move(call.engine, "slide", slide, call.raw(y), axes=axes, fill=fill)
    z = call.moved(y, raw if one else restored(call.backend, raw, axes), dims, feature)
    if not carried:
        return z

    def move(sizes: Tensor, carrier: Carrier) -> Tensor:
        return moved_within(op, selection, sizes, slide, carrier=carrier)

    return (carrier or Carrier(op, [selection.dim], move)).mend(z, carried, fill)


def found_within(op: str, selection: Selection, y: Tensor, slide: Slide) -> Tensor:
    """Where ``moved_within`` has a row to take."""
    call, dims = selection.call_for(op, rows_recipe(op, y, selection.outline).site), (*selection.groups, selection.dim)
    raw = call.backend.broadcast_to(call.full((), True, "bool"), extents(dims))
    return moved_within(op, selection, call.tensor(raw, dims, "bool"), slide)


def first_rows(selection: Selection, for_each_row: bool) -> Tensor:
    """The packed row at which each sequence starts, or at which the sequence of each row does."""
    lines, backend = selection.plan.lines, selection.plan.lines.backend
    if for_each_row:
        raw = backend.arange(selection.dim._extent, lines.device) - engine_of(lines).positions(selection.plan)
        return make(raw, (*selection.groups, selection.dim), backend, backend._index)
    raw = backend.reshape(lines.starts(), lines.outer)
    return make(raw, selection.groups + selection.dims[:-1], backend, backend._index)
