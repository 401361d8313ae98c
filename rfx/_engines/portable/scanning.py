"""Running sums within lines, in the framework's own ops.

One running sum over all packed rows, less its value at each line's start, would let a large or infinite value spoil the
lines that follow. So each line is cut into chunks, which are summed side by side in a table. The running sum of a
line's full chunks is the same problem again, with fewer rows.

A line's last chunk is partly empty. So the first chunks are short, and they grow only as short lines drop out: no table
has more than five times as many rows as the operand.

A discount is carried as its logarithm, the ``decay``. Its powers only ever multiply: dividing by them, as the closed
form of a discounted sum does, would overflow after a few thousand steps.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from ..._backends import Backend, Device, Raw, Size, under_dynamo
from ..._backends.dtypes import accumulator, sum_dtype
from ..axes import product, take_vector
from ..plans import Packed, Scan
from .indices import owner_index, steps_in_lines

if TYPE_CHECKING:
    from .engine import Engine

_CHUNKS = (4, 16, 256)  # after these, a row stands for 16,384 positions, and a line is one chunk
_DOUBLES = ("float64", "complex128")


class _Rows(NamedTuple):
    """Each row's line, or -1, and its step in that line. Lines have ``counts`` rows, at most ``width``."""

    owners: Raw
    steps: Raw
    counts: Raw
    width: Size


def scan_padded(engine: Engine, plan: Scan, raw: Raw) -> Raw:
    """``Engine.scan`` of an arranged array with zeros in its padding. That of the result may hold anything."""
    backend, device, lines = engine.backend, engine.device, plan.rows
    assert not isinstance(lines, Packed)
    shape, dtype, decay = backend.shape(raw), backend.dtype(raw), math.log(plan.discount)
    count, width, columns = product(lines.outer), lines.width, product(shape[len(lines.shape) :])
    table = backend.reshape(backend.cast(raw, accumulator("rfx", dtype)), [count, width, columns])
    table = backend._flipped(table) if plan.backward else table
    if decay == 0 or _known(width):
        table = _running(backend, device, table, decay, width)
    else:  # only chunks have a width that is known
        owners = backend.broadcast_to(backend.reshape(backend.arange(count, device), [count, 1]), [count, width])
        steps = backend.broadcast_to(backend.arange(width, device), [count, width])
        owners, steps = backend.reshape(owners, [count * width]), backend.reshape(steps, [count * width])
        layout = _Rows(owners, steps, backend.full([count], width, backend._index, device), width)
        rows = _scanned(backend, device, backend.reshape(table, [count * width, columns]), layout, 0, decay=decay)
        table = backend.reshape(rows, [count, width, columns])
    table = backend._flipped(table) if plan.backward else table
    return backend.reshape(backend.cast(table, sum_dtype("rfx", dtype)), shape)


def scan_packed(engine: Engine, packed: Packed, raw: Raw, backward: bool, discount: float) -> Raw:
    """``Engine.scan`` of arranged rows."""
    backend, device, lines = engine.backend, engine.device, packed.lines
    shape, dtype = backend.shape(raw), backend.dtype(raw)
    rows = backend.reshape(raw, [product(shape[: lines.group_axes + 1]), product(shape[lines.group_axes + 1 :])])
    owners, steps = [backend.convert(part, device) for part in (owner_index(packed), steps_in_lines(packed))]
    counts = backend.reshape(backend.convert(lines.counts(), device), [product(lines.outer)])
    steps = take_vector(backend, counts, owners, True) - 1 - steps if backward else steps
    rows = backend.cast(rows, accumulator("rfx", dtype))
    sums = _scanned(backend, device, rows, _Rows(owners, steps, counts, lines.width), 0, decay=math.log(discount))
    return backend.reshape(backend.cast(sums, sum_dtype("rfx", dtype)), shape)


def _scanned(backend: Backend, device: Device, rows: Raw, layout: _Rows, level: int, *, decay: float) -> Raw:
    owners, steps, counts, width = layout
    (size, columns), (count,) = backend.shape(rows), backend.shape(counts)
    running = (count + size - abs(count - size)) // 2  # no more lines have a row; `min` would branch on symbols
    known = _known(running) and _known(width) and _known(size)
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
    sums = _running(
        backend, device, backend.reshape(sums, [chunks, chunk, columns]), decay, chunk if known or not whole else None
    )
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
    carried = _scanned(
        backend, device, backend.take_rows(sums, ends, True, None), layout, level + 1, decay=decay * chunk
    )
    previous = backend.where(valid & (numbers > 0) & (places <= room), places - 1, -1)
    carried = backend.take_rows(carried, previous, True, None)
    if decay:
        distances = backend.reshape(steps % chunk + 1, [size, 1])
        carried = backend.elementwise("mul", carried, _powers(backend, distances, decay, backend.dtype(rows)))
    return backend.elementwise("add", sums, carried)


def _known(size: Size) -> bool:
    return not under_dynamo() and isinstance(size, int)


def _running(backend: Backend, device: Device, table: Raw, decay: float, width: Size | None) -> Raw:
    """The running sums of ``[lines, width, columns]``. With a decay, ``width`` is an int, or None if it is small."""
    if decay == 0:
        return backend.cumsum(table, 1)
    (count, size, columns), dtype = backend.shape(table), backend.dtype(table)
    if width is None:  # each sum is taken on its own
        steps = backend.arange(size, device)
        distances = backend.reshape(steps, [1, size, 1, 1]) - backend.reshape(steps, [1, 1, size, 1])
        powers = _powers(backend, backend.elementwise("maximum", distances, 0), decay, dtype)
        terms = backend.elementwise("mul", backend.reshape(table, [count, 1, size, columns]), powers)
        return backend.reduce("sum", backend.where(distances >= 0, terms, None), 2, 0)
    reach = 1  # each sum has so many terms, and each pass doubles that
    while reach < width:
        zeros = backend.full([count, reach, columns], None, dtype, device)
        earlier = backend._concat_along([zeros, backend.narrow(table, 1, width - reach)], 1)
        power = max(math.exp(decay * reach), _least(dtype))
        table = backend.elementwise("add", table, backend.elementwise("mul", earlier, power))
        reach *= 2
    return table


def _powers(backend: Backend, distances: Raw, decay: float, dtype: str) -> Raw:
    exponents = backend.cast(distances, "float64" if dtype in _DOUBLES else "float32") * decay
    return backend.cast(backend.elementwise("maximum", backend.elementwise("exp", exponents), _least(dtype)), dtype)


def _least(dtype: str) -> float:
    """No power is taken to be smaller, since 0 would turn an infinite value into NaN."""
    return 2.0**-1021 if dtype in _DOUBLES else 2.0**-125
