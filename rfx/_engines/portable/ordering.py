"""The order of each line's values, in the framework's own ops."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ..._backends import Raw, Size
from ..._backends.dtypes import FLOAT_MAX, accumulator, identity, to_ordered
from ..axes import product, take_vector
from ..plans import Packed
from . import indices

if TYPE_CHECKING:
    from .engine import Engine, Sequences

# NaN is largest. With NAN_FIRST it comes first, and then the values ascend. These numbers are those of csrc.
ASCENDING, DESCENDING, NAN_FIRST = range(3)


def order(engine: Engine, lines: Sequences, raw: Raw, k: Size | None, direction: int) -> Raw:
    """``Engine.order``."""
    backend, device = engine.backend, engine.device
    raw, dtype, descending = backend.stop_gradient(raw), backend.dtype(raw), direction != ASCENDING
    if dtype in FLOAT_MAX:
        raw, last = backend.cast(raw, accumulator("rfx", dtype)), -math.inf if descending else math.nan
    else:
        raw, dtype = to_ordered(backend, raw, dtype)
        last = identity("max" if descending else "min", dtype)  # type: ignore[assignment]
    if direction == NAN_FIRST:
        raw = backend.elementwise("neg" if dtype in FLOAT_MAX else "invert", raw)
    if isinstance(lines, Packed):
        return _of_packed_rows(engine, lines, raw, k, descending)
    row, count, width = backend.shape(raw)[len(lines.shape) :], product(lines.outer), lines.width
    if descending and isinstance(k, int) and backend.decide(k == 1):
        valid = indices.valid(lines)
        if valid is not None:
            valid = lines.backend.reshape(valid, [*lines.backend.shape(valid), *[1] * len(row)])
            raw = backend.where(backend.convert(valid, device), raw, last)
        return backend.reshape(backend.reduce("argmax", raw, len(lines.outer), last), [*lines.outer, 1, *row])
    k, columns = width if k is None else k, product(row)
    raw = backend.transpose(backend.reshape(raw, [count, width, columns]), [0, 2, 1])
    if indices.valid(lines) is None:
        found = backend.order(backend.reshape(raw, [count * columns, width]), k, descending)
        found = backend.reshape(found, [count, columns, k])
    else:  # the padding is at the end of its line, so it loses a tie with the value that comes last
        valid = backend.convert(lines.backend.reshape(indices.selected(lines), [count, 1, width]), device)
        found = backend.order(backend.reshape(backend.where(valid, raw, last), [count * columns, width]), k, descending)
        found = backend.where(backend.narrow(valid, 2, k), backend.reshape(found, [count, columns, k]), None)
    return backend.reshape(backend.transpose(found, [0, 2, 1]), [*lines.outer, k, *row])


def _of_packed_rows(engine: Engine, packed: Packed, raw: Raw, k: Size | None, descending: bool) -> Raw:
    """All rows are ordered by their value, and then stably by their line."""
    backend, device, lines = engine.backend, engine.device, packed.lines
    shape, count = backend.shape(raw), product(lines.outer)
    size, row = product(shape[: lines.group_axes + 1]), shape[lines.group_axes + 1 :]
    columns = product(row)
    owners, steps, offsets = [
        backend.convert(part, device)
        for part in (indices.owner_index(packed), indices.steps_in_lines(packed), lines.offsets())
    ]
    by_value = backend.order(backend.transpose(backend.reshape(raw, [size, columns]), [1, 0]), size, descending)
    by_value = backend.reshape(by_value, [columns * size])
    keys = backend.where(owners >= 0, owners, backend.full((), count, backend._index, device))
    by_line = backend.order(backend.reshape(take_vector(backend, keys, by_value), [columns, size]), size, False)
    by_line = backend.reshape(
        by_line + backend.reshape(backend.arange(columns, device), [columns, 1]) * size, [columns * size]
    )
    found = take_vector(backend, steps, take_vector(backend, by_value, by_line))
    found = backend.transpose(backend.reshape(found, [columns, size]), [1, 0])  # line after line, with no gaps
    if k is None:
        places = backend.where(owners >= 0, take_vector(backend, offsets, owners, True) + steps, -1)
        return backend.reshape(backend.take_rows(found, places, True, None), shape)
    ranks, counts = backend.arange(k, device), backend.reshape(backend.convert(lines.counts(), device), [count, 1])
    places = backend.where(ranks < counts, backend.reshape(backend.narrow(offsets, 0, count), [count, 1]) + ranks, -1)
    places = backend.where(places < size, places, -1)  # where the check of a capacity has failed
    found = backend.take_rows(found, backend.reshape(places, [count * k]), True, None)
    return backend.reshape(found, [*lines.outer, k, *row])
