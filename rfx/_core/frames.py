"""From Dims to an engine's plans, and a Tensor's padding by such a plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .._backends import Number, Raw
from .._engines import gradients, mirrors
from .._engines.interface import Engine
from .._engines.lines import Axes, Bound, Lines
from .dim import Dim
from .placement import MAX_BYTES, Site, check_volume, engine_at, site_of
from .recipes import recipe
from .structure import axes_of, check_replayed, has_padding, outer_first
from .tensor import Tensor, make


class Frame(NamedTuple):
    """Dims as the axes of a plan: ``kept`` groups, then lines, then the width, unless the frame is ``unit``."""

    dims: tuple[Dim, ...]
    kept: int
    unit: bool
    bounds: tuple[Bound, ...]


def frame_of(groups: Sequence[Dim], inner: Sequence[Dim], among: Sequence[Dim] | None = None) -> Frame:
    """The Dims must include all that their sizes depend on. With ``among``, only the padding of those counts."""
    dims = (*groups, *inner)
    bounds = [
        (axis, dim._size._raw, axes_of(dim._deps, dims))
        for axis, dim in enumerate(dims)
        if dim._padded and dim._size is not None and (among is None or dim in among)
    ]
    return Frame(dims, len(groups), len(inner) == 0, tuple(bounds))


def padding_of(dims: Sequence[Dim], among: Sequence[Dim] | None = None) -> Frame:
    """The frame of an array's first axes: as few as tell its padding, but one if there is any."""
    needed = outer_first([dim for dim in (dims if among is None else among) if dim._padded])
    return frame_of((), dims[: max([dims.index(dim) + 1 for dim in needed] + [1])], needed)


def plan(
    op: str, engine: Engine, frame: Frame, mask: Raw = None, mask_axes: Axes = None, longest_first: bool = False
) -> Lines:
    dims, kept, unit, bounds = frame
    shape, size, mirrored = [], 1, False
    for dim in dims:  # a loop costs less than a comprehension
        shape.append(dim._extent)
        size = size * dim._extent
        if dim._mirror is not None:
            mirrored = True
    if engine.exceeds(size, MAX_BYTES):  # a plan may have a byte for each position
        check_volume(op, engine, dims, "bool")
    if engine.like is not None:
        check_replayed(dims, engine.backend, engine.like)
    if mirrored and bounds:
        held = [dims[bound[0]]._mirror for bound in bounds]
        return mirrors.plan(engine, held, shape, kept, unit, bounds, mask, mask_axes, longest_first)
    return engine.plan(shape, kept, unit, bounds, mask, mask_axes, longest_first)


@recipe
def _padding(op: str, x: Tensor, among: Sequence[Dim] | None) -> tuple[Site, Frame]:
    return site_of(op, [x]), padding_of(x._dims, among)


def masked(op: str, x: Tensor, fill: Number | None, among: Sequence[Dim] | None = None) -> Tensor:
    """The Tensor with ``fill`` in its padding (along ``among``), and so with no gradient there."""
    site, frame = _padding(op, x, among)
    if not frame.bounds:
        return x
    engine = engine_at(site)
    check_volume(op, engine, x._dims, x._dtype)
    raw = gradients.keep(engine, plan(op, engine, frame), engine.bring(x._raw), fill)
    return make(raw, x._dims, engine.backend, x._dtype, x._name, x._sparse, x._feature)


def fenced(op: str, x: Tensor) -> Tensor:
    """The Tensor, but a gradient that arrives in its padding goes no further."""
    if not x._backend.records_gradient(x._raw) or not has_padding(x._dims):
        return x
    site, frame = _padding(op, x, None)
    engine = engine_at(site)
    return x._like(gradients.fence(engine, plan(op, engine, frame), engine.bring(x._raw)), x._dims)
