"""Running sums within the lines of packed rows, in the framework's own ops.

One running sum over all rows, less its value at each line's start, would let a large or infinite value spoil the lines
that follow. So each line is cut into chunks, which are summed side by side. The running sum of a line's chunks is the
same problem again, with shorter lines.
"""

from __future__ import annotations

from .._backends import Backend, Raw, Size, under_dynamo
from .._backends.dtypes import accumulator, sum_dtype
from .lines import Lines, product, take_vector

_CHUNK = 32
_LEVELS = 3  # for a width that is a symbol: the last level then has a row for every 32,768 padded positions


def scan(backend: Backend, like: Raw, lines: Lines, raw: Raw, backward: bool) -> Raw:
    """``Engine.scan``."""
    shape, dtype = backend.shape(raw), backend.dtype(raw)
    rows = backend.reshape(raw, [product(shape[: lines.kept + 1]), product(shape[lines.kept + 1 :])])
    owners, steps = [backend.convert(part, like) for part in lines.owners(shape[lines.kept])]
    counts = backend.reshape(backend.convert(lines.counts(), like), [product(lines.outer)])
    steps = take_vector(backend, counts, owners, True) - 1 - steps if backward else steps
    sums = _scanned(backend, like, backend.cast(rows, accumulator("rfx", dtype)), owners, steps, counts, lines.width, 0)
    return backend.reshape(backend.cast(sums, sum_dtype("rfx", dtype)), shape)


def _scanned(
    backend: Backend, like: Raw, rows: Raw, owners: Raw, steps: Raw, counts: Raw, width: Size, level: int
) -> Raw:
    """Each row has its line, or -1, and its step in that line. Lines have ``counts`` rows, at most ``width``."""
    (size, columns), (count,) = backend.shape(rows), backend.shape(counts)
    whole = width <= _CHUNK if isinstance(width, int) and not under_dynamo() else level == _LEVELS
    if whole:
        chunks, own, places = count, owners, steps
    else:
        counts, numbers = backend.elementwise("floordiv", counts + (_CHUNK - 1), _CHUNK), steps // _CHUNK
        own = take_vector(backend, backend.cumsum(counts, 0) - counts, owners, True) + numbers
        chunks, places, rest, width = size // _CHUNK + count, steps % _CHUNK, (width + _CHUNK - 1) // _CHUNK, _CHUNK
    valid = (owners >= 0) & (steps >= 0) & (own < chunks)

    def scattered(mode: str, rows: Raw, index: Raw, size: Size, start: int) -> Raw:
        index = backend.where(valid, index, backend.full((), size, backend._index, like))  # a spare row
        return backend.narrow(backend.scatter_rows(mode, rows, index, size + 1, start), 0, size)

    places = own * width + places
    table = backend.reshape(scattered("sum", rows, places, chunks * width, 0), [chunks, width, columns])
    sums = backend.reshape(backend.cumsum(table, 1), [chunks * width, columns])
    sums = backend.take_rows(sums, backend.where(valid, places, -1), True, None)
    if whole:
        return sums
    owners, steps = [
        backend.reshape(scattered("max", backend.reshape(part, [size, 1]), own, chunks, -1), [chunks])
        for part in (owners, numbers)
    ]
    before = _scanned(backend, like, backend.reduce("sum", table, 1, 0), owners, steps, counts, rest, level + 1)
    before = backend.take_rows(before, backend.where(valid & (numbers > 0), own - 1, -1), True, None)
    return backend.elementwise("add", sums, before)
