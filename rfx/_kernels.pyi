from typing import Any

_Array = Any  # it has the buffer protocol, or DLPack's C exchange table

def empty(shape: tuple[int, ...], like: _Array, zeroed: bool = False, /) -> _Array:
    """A new array of the same framework and dtype as ``like``, which has the exchange table."""

def plan(runs: _Array, totals: _Array, lengths: _Array | None, mask: _Array | None, width: int, /) -> int:
    """Fill ``runs`` [lines, 2] and ``totals`` [groups]. Returns the largest total, or -1 for a length out of range."""

def pack(
    result: _Array,
    source: _Array,
    axis: int,
    extent: int,
    runs: _Array,
    totals: _Array,
    mask: _Array | None,
    fill: _Array | None,
    threads: int,
    /,
) -> int:
    """``[lines..., width, row...] -> [groups, extent, row]``, with the width at ``axis``."""

def pad(
    result: _Array,
    source: _Array,
    axis: int,
    width: int,
    runs: _Array,
    totals: _Array,
    mask: _Array | None,
    fill: _Array | None,
    threads: int,
    /,
) -> int:
    """``[groups..., extent, row...] -> [lines, width, row]``, with the extent at ``axis``.

    ``fill`` is one item, None for zeros, or False if the result holds zeros already.
    """

def take(
    result: _Array,
    source: _Array,
    axis: int,
    index: _Array,
    limits: _Array | None,
    counts: _Array | None,
    mode: int,
    threads: int,
    /,
) -> int:
    """Gather ``index`` [lines, n] along ``axis``. A line has ``limits`` rows and ``counts`` indices. -1: refused."""

def add(result: _Array, source: _Array, index: _Array, threads: int, /) -> int:
    """``result[index[j]] += source[j]`` on float rows, passing over indices that are out of range."""
