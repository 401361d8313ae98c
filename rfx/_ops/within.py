"""Ops within each sequence of packed rows: what a Packing means as an ``axis``. Nothing here is padded."""

from __future__ import annotations

from typing import Any

from .._backends import Raw
from .._backends.dtypes import sum_dtype
from .._core.dim import Dim
from .._core.frames import masked
from .._core.placement import Site, check_volume, site_of
from .._core.recipes import recipe
from .._core.structure import axes_of, without
from .._core.tensor import Tensor, make
from .._engines import gradients
from .._engines.interface import Engine
from .._engines.lines import SKIP, Axes, Lines, arranged, product, restored, take_vector
from .carry import carried_by
from .gather import taken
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


def moved_within(op: str, packing: Packing, y: Tensor, has_axis: bool, first: int, flip: bool) -> tuple[Tensor, Tensor]:
    """Row j of each sequence is its row ``first + j``, counted from the end if ``flip``; without an axis there is only
    row 0. Returns that, with zeros where there is no such row, and the index, which is -1 there."""
    selection, engine = packed_rows(op, packing, y)[:2]
    lines, extent = engine.near(selection.lines), selection.dim._extent
    backend = lines.backend

    def source(steps: Raw, counts: Raw, starts: Raw) -> Raw:
        inside = (steps >= 0) & (steps < counts)
        return backend.where(inside, starts + (counts - 1 - steps if flip else steps), -1)

    def for_each_row() -> Raw:
        owners, steps = lines.owners(extent)
        counts, starts = [
            take_vector(backend, backend.reshape(part, [product(lines.outer)]), owners, True)
            for part in (lines.counts(), lines.starts())
        ]
        return backend.reshape(source(steps + first, counts, starts), [*lines.shape[: lines.kept], extent])

    def for_each_sequence() -> Raw:
        return backend.reshape(source(lines.counts() * 0 + first, lines.counts(), lines.starts()), lines.outer)

    dims = (*selection.groups, *([selection.dim] if has_axis else selection.dims[:-1]))
    make_index = for_each_row if has_axis else for_each_sequence
    raw = make_index() if backend.tracing() else lines._once(f"{has_axis} {first} {flip}", make_index)
    index = _index(lines, raw, dims)
    return taken(op, y, index, selection.dim, SKIP), index


def first_rows(selection: Selection, for_each_row: bool) -> Tensor:
    """The packed row at which each sequence starts, or at which the sequence of each row does."""
    lines, extent = selection.lines, selection.dim._extent
    if not for_each_row:
        return _index(lines, lines.backend.reshape(lines.starts(), lines.outer), selection.groups + selection.dims[:-1])
    raw = lines.backend.arange(extent, lines.like) - lines.positions(extent)
    return _index(lines, raw, (*selection.groups, selection.dim))
