"""Running sums within lines, in the framework's own ops.

One running sum over all packed rows, less its value at each line's start, would let a large or infinite value spoil the
lines that follow. So each line is cut into chunks, which are summed side by side in a table. The running sum of a
line's full chunks is the same problem again, with fewer rows.

A line's last chunk is partly empty. So the first chunks are short, and they grow only as short lines drop out: no table
has more than five times as many rows as the operand.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from ..._backends import Backend, Device, Raw, Size, under_dynamo
from ..._backends.dtypes import FAR, accumulator, sum_dtype
from ..axes import product, take_vector
from ..plans import Lines, Packed
from .indices import owner_index, steps_in_lines

if TYPE_CHECKING:
    from .engine import Engine

_CHUNKS = (4, 16, 256)  # after these, a row stands for 16,384 positions, and a line is one chunk


class _Rows(NamedTuple):
    """Each row's line, or -1, and its step in that line. Lines have ``counts`` rows, at most ``width``."""

    owners: Raw
    steps: Raw
    counts: Raw
    width: Size


def scan_padded(engine: Engine, lines: Lines, raw: Raw, backward: bool, discount: float) -> Raw:
    """``Engine.scan`` of an arranged array with zeros in its padding. That of the result may hold anything."""
    backend, device = engine.backend, engine.device
    shape, dtype = backend.shape(raw), backend.dtype(raw)
    count, width, columns = product(lines.outer), lines.width, product(shape[len(lines.shape) :])
    raw = backend.cast(raw, accumulator("rfx", dtype))
    if discount == 1:
        table = backend.reshape(raw, [count, width, columns])
        sums = backend._flipped(backend.cumsum(backend._flipped(table), 1)) if backward else backend.cumsum(table, 1)
    else:
        steps = backend.arange(width, device) * -1 + (width - 1) if backward else backend.arange(width, device)
        steps = backend.reshape(backend.broadcast_to(steps, [count, width]), [count * width])
        rows = backend.reshape(raw, [count * width, columns])
        sums = _discounted(engine, rows, steps, width, discount, backward=backward)
    return backend.reshape(backend.cast(sums, sum_dtype("rfx", dtype)), shape)


def scan_packed(engine: Engine, packed: Packed, raw: Raw, backward: bool, discount: float) -> Raw:
    """``Engine.scan`` of arranged rows."""
    backend, device, lines = engine.backend, engine.device, packed.lines
    shape, dtype = backend.shape(raw), backend.dtype(raw)
    rows = backend.reshape(raw, [product(shape[: lines.group_axes + 1]), product(shape[lines.group_axes + 1 :])])
    owners, steps = [backend.convert(part, device) for part in (owner_index(packed), steps_in_lines(packed))]
    counts = backend.reshape(backend.convert(lines.counts(), device), [product(lines.outer)])
    steps = take_vector(backend, counts, owners, True) - 1 - steps if backward else steps
    rows = backend.cast(rows, accumulator("rfx", dtype))
    if discount == 1:
        sums = _scanned(backend, device, rows, _Rows(owners, steps, counts, lines.width), 0)
    else:
        used = owners >= 0
        rows = backend.where(backend.reshape(used, [backend.shape(rows)[0], 1]), rows, None)
        sums = _discounted(engine, rows, backend.where(used, steps, 0), lines.width, discount, backward=backward)
    return backend.reshape(backend.cast(sums, sum_dtype("rfx", dtype)), shape)


def _discounted(engine: Engine, rows: Raw, steps: Raw, width: Size, discount: float, *, backward: bool) -> Raw:
    """Each pass doubles how many terms a sum has. A row's step is the number of rows that its sum has besides itself.

    The closed form, which divides by the discount's powers, would overflow after a few thousand steps. Here they only
    multiply. The passes end at the width; or, since that may be a symbol, where the powers are too small for the dtype.
    """
    backend, size = engine.backend, engine.backend.shape(rows)[0]
    least = -1021 if backend.dtype(rows) in ("float64", "complex128") else -125  # as a power of 2
    known = not under_dynamo() and isinstance(width, int)
    end = width if known else min(least / math.log2(discount), FAR if backend._narrows else 2**36)
    numbers, sign, reach = backend.arange(size, engine.device), 1 if backward else -1, 1
    room = numbers * -1 + (size - 1) if backward else numbers  # where a check has failed, a step may be too large
    steps = backend.elementwise("minimum", steps, room)
    while reach < end:
        others = backend.take_rows(rows, backend.where(steps >= reach, numbers + sign * reach, -1), True, None)
        scaled = backend.elementwise("mul", others, discount**reach)
        if discount**reach < 2.0**least:  # it may count as 0, which would turn an infinite value into NaN
            scaled = backend.where(backend.elementwise("abs", backend.stop_gradient(others)) < math.inf, scaled, others)
        rows, reach = backend.elementwise("add", rows, scaled), reach * 2
    return rows


def _scanned(backend: Backend, device: Device, rows: Raw, layout: _Rows, level: int) -> Raw:
    owners, steps, counts, width = layout
    (size, columns), (count,) = backend.shape(rows), backend.shape(counts)
    running = (count + size - abs(count - size)) // 2  # no more lines have a row; `min` would branch on symbols
    known = not under_dynamo() and all([isinstance(number, int) for number in (running, width, size)])
    whole = level == len(_CHUNKS) or (known and running * width <= _CHUNKS[level] * size)

    def before(counts: Raw) -> Raw:
        """For each row, the sum of these over the lines before its own."""
        return take_vector(backend, backend.cumsum(counts, 0) - counts, owners, True)

    def sources(sent: Raw, places: Raw, room: Size) -> Raw:
        """For each of some places, the row that is sent there, or -1. Where a check has failed, some have no room."""
        places = backend.where(sent & (places < room), places, backend.full((), room, backend._index, device))
        numbers = backend.reshape(backend.arange(size, device), [size, 1])
        return backend.reshape(
            backend.narrow(backend.scatter_rows("max", numbers, places, room + 1, -1), 0, room), [room]
        )

    if whole:
        chunk, chunks = width, running
        places = before(backend.elementwise("minimum", counts, 1)) * chunk + steps
    else:
        chunk = _CHUNKS[level]
        chunks = size // chunk + running
        places = before((counts + (chunk - 1)) // chunk) * chunk + steps
    valid = (owners >= 0) & (steps >= 0) & (places < chunks * chunk)
    sums = backend.take_rows(rows, sources(valid, places, chunks * chunk), True, None)  # the table
    sums = backend.cumsum(backend.reshape(sums, [chunks, chunk, columns]), 1)
    sums = backend.reshape(sums, [chunks * chunk, columns])
    sums = backend.take_rows(sums, backend.where(valid, places, -1), True, None)
    if whole:
        return sums

    full, numbers, room = counts // chunk, steps // chunk, size // chunk + 2  # a compiler tells sizes below 2 apart
    places = before(full) + numbers
    ends = sources(valid & (steps % chunk >= chunk - 1), places, room)
    layout = _Rows(
        take_vector(backend, owners, ends, True, -1),
        take_vector(backend, numbers, ends, True),
        full,
        width // chunk + 2,
    )
    carried = _scanned(backend, device, backend.take_rows(sums, ends, True, None), layout, level + 1)
    previous = backend.where(valid & (numbers > 0) & (places <= room), places - 1, -1)
    return backend.elementwise("add", sums, backend.take_rows(carried, previous, True, None))
