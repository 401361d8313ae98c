"""Ops within each sequence of packed rows: what a Packing means as an ``axis``. Nothing here is padded."""

from __future__ import annotations

from typing import Any

from .._backends import Number, Raw
from .._backends.dtypes import sum_dtype
from .._core.dim import Dim
from .._core.frames import masked
from .._core.placement import Site, check_volume, site_of
from .._core.recipes import recipe
from .._core.structure import axes_of, check_dims, extents, without
from .._core.tensor import Tensor, make
from .._engines import gradients
from .._engines.interface import Engine
from .._engines.lines import ONE_TARGET, Axes, Lines, arranged, restored
from .carry import Carrier, carried_by, feature_among
from .packing import Packing, check_packed_rows
from .selection import Selection


def packed_rows(op: str, packing: Packing, y: Tensor) -> tuple[Selection, Engine, Axes, tuple[Dim, ...]]:
    """The plan, the engine for ``y``, the Axes that arrange it, and those of its other Dims that have padding."""
    selection = packing._sequences(op)
    site, axes, carried = _recipe(op, y, selection.groups, selection.dim, selection.planner.backend)
    return selection, selection.engine_for(site), axes, carried


@recipe
def _recipe(op: str, y: Tensor, groups: tuple[Dim, ...], dim: Dim, home: Any) -> tuple[Site, Axes, tuple[Dim, ...]]:
    packed = (*groups, dim)
    check_packed_rows(op, "x", y, packed)
    site = site_of(op, [y], (), home)
    axes = axes_of(y._dims, packed + without(y._dims, packed))
    return Site(site.backend, (y._raw,), site.others), axes, carried_by(y, packed)


def running_sums(op: str, packing: Packing, y: Tensor) -> Tensor:
    selection, engine, axes, carried = packed_rows(op, packing, y)
    backend, dtype = engine.backend, sum_dtype(op, y._dtype)
    check_volume(op, engine, y._dims, dtype)
    raw = engine.bring((masked(op, y, None, carried) if carried else y)._raw)
    raw = restored(backend, gradients.scan(engine, selection.lines, arranged(backend, raw, axes), False), axes)
    return make(raw, y._dims, backend, dtype, None, None, y._feature)


def _index(lines: Lines, raw: Raw, dims: tuple[Dim, ...]) -> Tensor:
    return make(raw, dims, lines.backend, lines.backend._index)


def moved_within(
    op: str, packing: Packing, y: Tensor, first: int, flags: int, fill: Number | None, carrier: Carrier | None = None
) -> Tensor:
    """Row j of each sequence is its row ``first + j``, or ``fill`` if it has none. ``flags`` are those of ``slide``."""
    selection, one = packing._sequences(op), bool(flags & ONE_TARGET)
    site, axes, carried, order, dims, feature = _move_recipe(
        op, y, selection.groups, selection.dims, selection.dim, selection.planner.backend, one
    )
    engine = selection.engine_for(site)
    check_volume(op, engine, dims, y._dtype)
    backend, extent = engine.backend, selection.dim._extent
    raw = gradients.slide(engine, selection.lines, engine.bring(y._raw), axes, extent, first, flags, fill)
    raw = raw if order is None else arranged(backend, raw, order)
    z = make(raw, dims, backend, y._dtype, y._name, y._sparse, feature)
    if not carried:
        return z

    def move(sizes: Tensor, carrier: Carrier) -> Tensor:
        return moved_within(op, packing, sizes, first, flags, None, carrier)

    return (carrier or Carrier(op, [selection.dim], move)).mend(z, carried, fill)


@recipe
def _move_recipe(
    op: str, y: Tensor, groups: tuple[Dim, ...], padded: tuple[Dim, ...], dim: Dim, home: Any, one: bool
) -> tuple[Site, Axes, tuple[Dim, ...], Axes, tuple[Dim, ...], Dim | None]:
    """With ``one`` row for each sequence, the Dims of those come first."""
    site, axes, carried = _recipe(op, y, groups, dim, home)
    rest = without(y._dims, (*groups, dim))
    if one:
        dims = check_dims(op, groups + padded[:-1] + rest)
        return site, axes, carried, None, dims, feature_among(y, dims)
    return site, axes, carried, axes_of((*groups, dim, *rest), y._dims), y._dims, y._feature


def found_within(op: str, packing: Packing, y: Tensor, first: int, flags: int) -> Tensor:
    """Where ``moved_within`` has a row to take."""
    selection, engine = packed_rows(op, packing, y)[:2]
    backend, dims = engine.backend, (*selection.groups, selection.dim)
    raw = backend.broadcast_to(backend.full((), True, "bool", engine.like), extents(dims))
    return moved_within(op, packing, make(raw, dims, backend, "bool"), first, flags, None)


def first_rows(selection: Selection, for_each_row: bool) -> Tensor:
    """The packed row at which each sequence starts, or at which the sequence of each row does."""
    lines, extent = selection.lines, selection.dim._extent
    if not for_each_row:
        return _index(lines, lines.backend.reshape(lines.starts(), lines.outer), selection.groups + selection.dims[:-1])
    raw = lines.backend.arange(extent, lines.like) - lines.positions(extent)
    return _index(lines, raw, (*selection.groups, selection.dim))
