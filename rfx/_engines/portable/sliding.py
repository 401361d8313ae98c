"""Moves within the lines of packed rows, in the framework's own ops: by an index that the plan keeps."""

from __future__ import annotations

from ..._backends import Raw
from ..._backends.dtypes import index_number
from ..axes import product, take_vector
from ..plans import FLIP_SOURCE, FLIP_TARGET, ONE_SOURCE, ONE_TARGET, Packed
from .indices import across_groups, once, owner_index, steps_in_lines


def index_for(packed: Packed, first: int, flags: int) -> Raw:
    """For each row of the result of ``Engine.slide``, the flat row of its source, or -1."""
    if packed.lines.backend.tracing():  # `first` may be a symbol
        return _index(packed, first, flags)
    return once(packed, ("slide", first, flags), lambda: _index(packed, first, flags))


def _index(packed: Packed, first: int, flags: int) -> Raw:
    lines, extent = packed.lines, packed.extent
    backend, count, starts = lines.backend, product(lines.outer), lines.starts()
    counts = backend.elementwise("minimum", lines.counts(), starts * -1 + extent)  # if a capacity's check has failed
    counts = backend.reshape(counts, [count])
    if flags & ONE_SOURCE:
        starts, limits = backend._multiples(count, 1, lines.device), backend.elementwise("minimum", counts, 1)
    else:
        starts, limits = backend.reshape(across_groups(lines, starts, extent), [count]), counts
    if flags & ONE_TARGET:
        steps = counts * 0
    else:
        owners, steps = owner_index(packed), steps_in_lines(packed)
        steps = take_vector(backend, counts, owners, True) - 1 - steps if flags & FLIP_TARGET else steps
        starts, limits = [take_vector(backend, part, owners, True) for part in (starts, limits)]
    steps = steps + index_number(backend, first)
    rows = starts + (limits - 1 - steps if flags & FLIP_SOURCE else steps)
    return backend.where((steps >= 0) & (steps < limits), rows, -1)
