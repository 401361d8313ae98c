"""The masks and flat indices that follow from a plan, on the plan's backend. An index of -1 has nothing to take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._backends import NUMPY, Backend, Device, Raw, Size
from ..._backends.dtypes import index_beside, index_number
from ..axes import Axes, arranged, both, product, take_vector
from ..plans import CLIP, FROM_END, MIRROR, MOST_SHARED, STRICT, Lines, Packed, Picks, Refused, shaping
from .time_major import TimeMajor

# Aligned arrays, over the padded positions. Of a mask, None stands for True throughout.


def aligned(lines: Lines, raw: Raw, axes: Axes) -> Raw:
    """An array over the plan's shape, as one of the plan's."""
    backend = lines.backend
    raw = arranged(backend, backend.convert(raw, lines.device), axes)
    return backend.reshape(raw, [*backend.shape(raw), 1]) if lines.widthless else raw


def positions_along(lines: Lines, axis: int) -> Raw:
    sizes = [*lines.outer, lines.width]
    numbers = lines.backend._multiples(sizes[axis], 1, lines.device)
    return lines.backend.reshape(numbers, [size if i == axis else 1 for i, size in enumerate(sizes)])


def steps(lines: Lines) -> Raw:
    """The positions along the width."""
    return lines.once("steps", lambda: positions_along(lines, len(lines.outer)), shared=True)


def multiples(lines: Lines, step: Size, start: Size = 0) -> Raw:
    """Each line's number times ``step``, plus ``start``."""
    numbers = lines.backend._multiples(product(lines.outer), step, lines.device, start)
    return lines.backend.reshape(numbers, [*lines.outer, 1])


def lasts(lines: Lines) -> Raw:
    """The flat position of each line's last row, or of the row before an empty line."""
    return lines.once("lasts", lambda: multiples(lines, lines.width, -1) + lines.limits(), shared=True)


def within(lines: Lines) -> Raw:
    """Whether a position is within the lengths, be it chosen or not."""
    backend, sizes = lines.backend, lines.sizes
    if sizes is None:
        return lines.inside
    return lines.once(
        "within", lambda: both(backend, lines.inside, backend.elementwise("lt", steps(lines), sizes)), shared=True
    )


def valid(lines: Lines) -> Raw:
    """Whether a position counts."""
    return lines.mask if lines.masked else within(lines)


def by_sizes(backend: Backend, lines: Lines) -> bool:
    """Whether the plan's sizes alone say what counts, and are arrays of that backend."""
    return lines.backend is backend and not lines.masked and lines.inside is None and not lines.whole


def masked(backend: Backend, lines: Lines, valid: Raw, raw: Raw, fill: Raw) -> Raw:
    """An arranged array with ``fill`` in its padding, given ``valid`` as it is to be broadcast over that array."""
    if by_sizes(backend, lines):
        return backend._mask_lines(valid, raw, fill, lines.sizes)
    return backend.where(valid, raw, fill)


def selected(lines: Lines) -> Raw:
    """``valid`` as ``[groups, lines, width]``."""
    mask = valid(lines)
    if mask is None:
        return lines.backend.full(lines.flat_shape, True, "bool", lines.device)
    return lines.flat(mask, lines.width)


def divisors(lines: Lines, of_groups: bool) -> Raw:
    """The count of each line or group, but at least 1, in any shape."""
    of_groups = of_groups and len(lines.outer) > lines.group_axes

    def make() -> Raw:
        return lines.backend.elementwise("maximum", lines.totals() if of_groups else lines.counts(), 1)

    return lines.once(f"divisors of {lines.group_axes if of_groups else 'lines'}", make, shared=True)


# Between the padded positions and the packed rows


def once(packed: Packed, name: Any, make: Callable[[], Raw]) -> Raw:
    """``Lines.once``. A plan on the host may be a Dim's, and serve several extents, none of which is a symbol."""
    return packed.lines.once((name, packed.extent) if packed.lines.backend is NUMPY else name, make)


def packed_tightly(lines: Lines) -> Packed:
    """``Engine.packed``. Where a mask is needed anyway, one op counts the rows and finds them."""
    backend = lines.backend
    if _best_listed(lines) and (backend is NUMPY or lines.on_host() is None):
        sources = _counted(lines)
        return Packed(lines, backend.shape(sources)[0], True, sources)
    return Packed(lines, lines.largest(), lines.group_axes == 0)


def _best_listed(lines: Lines) -> bool:
    """Whether the packed rows are the True positions of a mask, which is at hand or costs little."""
    if lines.group_axes or not lines.in_order or lines.whole:
        return False
    return lines.masked or lines.backend.tracing() or (lines.device is not None and product(lines.shape) <= MOST_SHARED)


def _counted(lines: Lines) -> Raw:
    """The flat positions that count."""
    if isinstance(lines, TimeMajor):
        return lines.counted()
    mask = shaping(lines.backend, lines.backend.reshape(selected(lines), [product(lines.shape)]))
    return lines.once("counted", lambda: lines.backend.nonzero(mask), shared=True)


def _sources(packed: Packed) -> Raw | None:
    """The pack index, if it is known, or if nothing smaller tells it."""
    if packed.sources is not None or not isinstance(packed.lines, TimeMajor):
        return packed.sources
    sources = packed.lines.counted()
    return np.pad(sources, (0, packed.extent - len(sources)), constant_values=-1)


def listed(packed: Packed) -> Raw | None:
    """The pack index, if it is known, or if one op of the framework's finds it in the mask."""
    lines, sources = packed.lines, _sources(packed)
    if sources is not None or lines.backend is NUMPY or not _best_listed(lines):
        return sources
    return lines.backend._first_nonzero(lines.backend.reshape(selected(lines), [product(lines.shape)]), packed.extent)


def pad_index(packed: Packed) -> Raw:
    """For each padded position, its packed row."""
    return once(packed, "pad", lambda: _pad_index(packed.lines, packed.extent))


def _pad_index(lines: Lines, extent: Size) -> Raw:
    backend, (groups, count, width), mask = lines.backend, lines.flat_shape, selected(lines)
    # inductor would work this out again for every few columns; XLA, whose shapes are fixed, does not.
    if not lines.masked and (not backend.tracing() or backend.fixed_shapes(mask) is not None):
        index = backend.reshape(steps(lines), [width]) + backend.reshape(lines.starts(), [groups, count, 1])
    elif lines.in_order:
        ones = backend.reshape(backend.cast(mask, backend._index), [groups, count * width])
        index = backend.reshape(backend.cumsum(ones, 1), [groups, count, width]) - 1
    else:
        index = backend.cumsum(backend.cast(mask, backend._index), 2)
        index = index + backend.reshape(lines.starts() - 1, [groups, count, 1])
    index = backend.at_most(index, extent - 1)
    index = backend.where(mask & (index < extent), across_groups(lines, index, extent), -1)
    return backend.reshape(index, [groups * count * width])


def pack_index(packed: Packed) -> Raw:
    """For each packed row, its padded position."""
    return once(packed, "pack", lambda: _pack_index(packed)) if packed.sources is None else packed.sources


def _pack_index(packed: Packed) -> Raw:
    lines, extent, sources = packed.lines, packed.extent, listed(packed)
    backend, (groups, count, width) = lines.backend, lines.flat_shape
    if sources is not None:
        return sources
    if lines.masked:
        size, positions = groups * extent, groups * count * width
        numbers = backend.reshape(backend._multiples(positions, 1, lines.device), [positions, 1])
        places = spilled(backend, pad_index(packed), size, lines.device)
        found = backend.scatter_rows("sum", numbers + 1, places, size + 1, 0)
        return backend.reshape(backend.narrow(found, 0, size), [size]) - 1
    if not lines.in_order:
        owners = owner_index(packed)
        return backend.where(owners >= 0, owners * width + steps_in_lines(packed), -1)
    counts = lines.counts()  # a row lies further on by the padding before it, which takes the tail beyond all lines
    index = _sum_before(packed, counts, width - counts) + backend._multiples(extent, 1, lines.device)
    index = backend.where(index < count * width, across_groups(lines, index, count * width), -1)
    return backend.reshape(index, [groups * extent])


def owner_index(packed: Packed) -> Raw:
    """For each packed row, its line."""
    return once(packed, "owners", lambda: _owner_index(packed))


def _owner_index(packed: Packed) -> Raw:
    lines, sources = packed.lines, _sources(packed)
    backend, (groups, count, width) = lines.backend, lines.flat_shape
    if sources is not None:
        return backend.elementwise("floordiv", sources, width)
    counts, order = _in_packed_order(lines)
    owners = _sum_before(packed, counts, backend.full([groups, count], 1, backend._index, lines.device))
    owners = backend.where(owners < count, across_groups(lines, owners, count), -1)
    owners = backend.reshape(owners, [groups * packed.extent])
    return owners if order is None else take_vector(backend, order, owners, True, -1)


def steps_in_lines(packed: Packed) -> Raw:
    """For each packed row that has a line, its place in that line."""
    lines, backend = packed.lines, packed.lines.backend
    if packed.sources is not None and not lines.masked:
        return backend.elementwise("mod", packed.sources, lines.width)
    counts = _in_packed_order(lines)[0]
    found = backend._multiples(packed.extent, 1, lines.device) - _sum_before(packed, counts, counts)
    return backend.reshape(found, [lines.flat_shape[0] * packed.extent])


def positions(packed: Packed) -> Raw:
    """``Engine.positions``."""
    lines, backend = packed.lines, packed.lines.backend
    found = backend.reshape(steps_in_lines(packed), [*lines.groups, packed.extent])
    if packed.sources is not None:
        return found
    totals = backend.reshape(lines.totals(), [*lines.groups, 1])  # the owners would take a second running sum
    rows = backend._multiples(packed.extent, 1, lines.device)
    return backend.where(backend.elementwise("lt", rows, totals), found, 0)


def across_groups(lines: Lines, index: Raw, size: Size) -> Raw:
    """Positions within each group of ``size``, with the groups as their first axis, as positions in all of them."""
    if lines.group_axes == 0:
        return index
    backend, groups = lines.backend, lines.flat_shape[0]
    ones = [1] * (len(backend.shape(index)) - 1)
    return index + backend.reshape(backend._multiples(groups, size, lines.device), [groups, *ones])


def _sum_before(packed: Packed, counts: Raw, values: Raw) -> Raw:
    """For each packed row, the sum of the values of the lines that end before it: ``[groups, extent]``.

    Both arrays are ``[groups, lines]``, in the packed order. Nothing is made for each padded position.
    """
    lines, extent = packed.lines, packed.extent
    backend, (groups, count, _) = lines.backend, lines.flat_shape
    ends = backend.elementwise("minimum", backend.at_most(backend.cumsum(counts, 1), extent), extent)
    ends = backend.reshape(across_groups(lines, ends, extent + 1), [groups * count])
    marks = backend.scatter_rows("sum", backend.reshape(values, [groups * count, 1]), ends, groups * (extent + 1), 0)
    return backend.cumsum(backend.narrow(backend.reshape(marks, [groups, extent + 1]), 1, extent), 1)


def _in_packed_order(lines: Lines) -> tuple[Raw, Raw | None]:
    """The counts, and unless that order is their own, the number of each line."""
    backend, (groups, count, width), counts = lines.backend, lines.flat_shape, lines.counts()
    if lines.in_order:
        return counts, None
    keys = backend.reshape(across_groups(lines, lines.starts(), count * width + 1), [groups * count])
    order = lines.once("order", lambda: backend.argsort(keys))
    counts = take_vector(backend, backend.reshape(counts, [groups * count]), order)
    return backend.reshape(counts, [groups, count]), order


def spilled(backend: Backend, index: Raw, size: Size, device: Device) -> Raw:
    """An index into ``size`` rows, with a spare row after those in place of -1."""
    if backend.tracing():  # a compiler fuses these ops, and would divide again for every few columns
        return backend.where(index >= 0, index, backend.full((), size, backend._index, device))
    return backend.elementwise("mod", index, size + 1)


def has_holes(picks: Picks) -> bool:
    """Whether ``picked`` may give -1. A failed check stops all later ops, unless a compiler orders them."""
    return picks.outside not in (STRICT, FROM_END) or not picks.target.whole or picks.target.backend.tracing()


def picked(picks: Picks, problem: str) -> Raw:
    """The flat position in the source of each in the target. Off the host, a bad index asserts ``problem``."""
    source, target, given, axes, outside = picks[:5]
    backend, elementwise = target.backend, target.backend.elementwise
    ones = [1] * (len(target.outer) + 1 - target.group_axes)
    limits = backend.reshape(source.lengths(), [*source.outer, *ones])
    if isinstance(given, int):
        index = backend.full([1] * (len(target.outer) + 1), index_number(backend, given), backend._index, target.device)
    else:
        index = aligned(target, index_beside(backend, given, target.device), axes)
    clips = outside in (CLIP, MIRROR)
    if outside == MIRROR:
        index = elementwise("abs", index)
        index = elementwise("minimum", index, elementwise("sub", limits * 2 - 2, index))
    if clips:
        index = backend.clamp(index, 0, limits - 1)
    elif outside == FROM_END:
        index = elementwise("add", index, limits)
    inside, counting = index >= 0, valid(target)
    if not clips:
        inside = elementwise("and_", inside, elementwise("lt", index, limits))
    if outside in (STRICT, FROM_END):
        fine = inside if counting is None else backend.where(counting, inside, True)
        if backend is not NUMPY:
            backend.check(fine, problem)
        elif not fine.all() and product(target.shape):
            raise Refused
    flat = elementwise("add", index, backend.reshape(multiples(source, source.width), [*source.outer, *ones]))
    flat = backend.where(both(backend, counting, inside), flat, -1) if has_holes(picks) else flat
    return backend.reshape(backend.broadcast_to(flat, [*target.outer, target.width]), [product(target.shape)])
