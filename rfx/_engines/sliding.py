"""Moves within the lines of packed rows, in the framework's own ops: by an index that the plan keeps."""

from __future__ import annotations

from .._backends import Raw, Size
from .._backends.dtypes import index_number
from .lines import FLIP_SOURCE, FLIP_TARGET, ONE_SOURCE, ONE_TARGET, Lines, product, take_vector


def index_for(lines: Lines, extent: Size, first: int, flags: int) -> Raw:
    """For each row of the result of ``Engine.slide``, the flat row of its source, or -1."""
    if lines.backend.tracing():
        return _index(lines, extent, first, flags)
    return lines._once(f"slide {first} {flags}", lambda: _index(lines, extent, first, flags))


def _index(lines: Lines, extent: Size, first: int, flags: int) -> Raw:
    backend, count, starts = lines.backend, product(lines.outer), lines.starts()
    counts = backend.elementwise("minimum", lines.counts(), starts * -1 + extent)  # if a capacity's check was dropped
    counts = backend.reshape(counts, [count])
    if flags & ONE_SOURCE:
        starts, limits = backend._numbers(count, lines.like), backend.elementwise("minimum", counts, 1)
    else:
        starts, limits = backend.reshape(lines._across_groups(starts, extent), [count]), counts
    if flags & ONE_TARGET:
        steps = counts * 0
    else:
        owners, steps = lines.owners(extent)
        steps = take_vector(backend, counts, owners, True) - 1 - steps if flags & FLIP_TARGET else steps
        starts, limits = [take_vector(backend, part, owners, True) for part in (starts, limits)]
    steps = steps + index_number(backend, first)
    rows = starts + (limits - 1 - steps if flags & FLIP_SOURCE else steps)
    return backend.where((steps >= 0) & (steps < limits), rows, -1)
