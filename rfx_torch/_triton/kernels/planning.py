"""The kernels that make plans. An array over the lines comes with ``every`` and ``size``: see ``_entry``."""

import triton
import triton.language as tl

from rfx._engines import plans

from ..launch import kernel
from .places import BLOCK, length_of, places, quotient, rank_of, read, write

_STRICT, _FROM_END = tl.constexpr(plans.STRICT), tl.constexpr(plans.FROM_END)
_CLIP, _MIRROR = tl.constexpr(plans.CLIP), tl.constexpr(plans.MIRROR)


@triton.jit
def _numbers(COUNT: tl.constexpr):
    return tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT)


@triton.jit
def _entry(array, number, live, every, size):
    """From an array of ``size`` entries that moves on to the next after ``every`` numbers, and then starts again."""
    return tl.load(array + number // every % size, live, 0).to(tl.int64)


@triton.jit
def _record(table, line, length, count, lines):
    """Where one program has all lines, its caller sums the counts up. Otherwise the next launch does."""
    tl.store(table + line, length, line < lines)
    tl.store(table + lines + line, tl.zeros_like(line), line == 0)
    tl.store(table + lines + line + 1, count, line < lines)


@triton.jit
def _record_lengths(table, line, length, lines):
    length = tl.where(line < lines, length, 0)
    _record(table, line, length, tl.where(lines <= BLOCK, tl.cumsum(length, 0), length), lines)


@kernel()
def measure(
    table, ranks, lengths, outer, mask,
    lines: tl.int64, width: tl.int64, every: tl.int64, size: tl.int64,
    outer_every: tl.int64, outer_size: tl.int64, axis_every: tl.int64, axis_size: tl.int64,
    LINES: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """``outer`` has the sizes of an axis among the lines. A line beyond them is empty."""
    line = _numbers(LINES)
    live = line < lines
    length = tl.where(live, width, 0).to(tl.int64)
    if lengths is not None:
        length = tl.minimum(tl.maximum(_entry(lengths, line, live, every, size), 0), length)
    if outer is not None:
        length = tl.where(
            line // axis_every % axis_size < _entry(outer, line, live, outer_every, outer_size), length, 0
        )
    if mask is None:
        _record_lengths(table, line, length, lines)
    else:
        count = tl.zeros([LINES], tl.int32)
        for first in range(0, width, STEPS):
            step = first + tl.arange(0, STEPS)[None, :]
            at = line[:, None] * width + step
            chosen = (tl.load(mask + at, step < length[:, None], 0) != 0).to(tl.int32)
            rank = tl.where(chosen != 0, count[:, None] + tl.cumsum(chosen, 1) - 1, -1)
            tl.store(ranks + at, rank, live[:, None] & (step < width))
            count += tl.sum(chosen, 1)
        _record(table, line, length, count.to(tl.int64), lines)


@kernel(asserts=True)
def tabulate(table, lengths, lines: tl.int64, width: tl.int64, checks: tl.int64):
    """``measure`` of a length for each line. A new Dim ``checks`` them, and so compiles what its plans will need."""
    line = _numbers(BLOCK)
    given = tl.load(lengths + line, line < lines, 0).to(tl.int64)
    length = tl.minimum(tl.maximum(given, 0), width)
    tl.device_assert((length == given) | (checks == 0), "rfx: a size of a Dim is negative or above its capacity.")
    _record_lengths(table, line, length, lines)


@triton.jit
def _bound(array, line, live, number):
    if array is None:
        bound = tl.zeros_like(line) + number
    else:
        bound = tl.load(array + line, live, 0).to(tl.int64)
    return bound


@triton.jit
def _position(bound, length):
    return tl.minimum(tl.maximum(tl.where(bound < 0, bound + length, bound), 0), length)


@kernel()
def cut(
    table, firsts, source, starts, stops, sizes,
    lines: tl.int64, width: tl.int64, start: tl.int64, stop: tl.int64, size: tl.int64,
):  # fmt: skip
    """Each bound is an array with an entry for each line, or else the number."""
    line = _numbers(BLOCK)
    live = line < lines
    length = length_of(source, line, live, width)
    first = _position(_bound(starts, line, live, start), length)
    kept = tl.minimum(_position(_bound(stops, line, live, stop), length) - first, _bound(sizes, line, live, size))
    tl.store(firsts + line, first, live)
    _record_lengths(table, line, tl.maximum(kept, 0), lines)


@kernel()
def chain(table, a, b, c, lines: tl.int64, a_width: tl.int64, b_width: tl.int64, c_width: tl.int64):
    line = _numbers(BLOCK)
    live = line < lines
    length = length_of(a, line, live, a_width) + length_of(b, line, live, b_width) + length_of(c, line, live, c_width)
    _record_lengths(table, line, length.to(tl.int64), lines)


@triton.jit
def _named(
    row, index, source, table, ranks, lines, per_group, width, source_width, every, size, number, MODE: tl.constexpr
):
    """For positions of the plan, the row of ``source`` that each names, or -1. ``number`` is an int index."""
    line = row // width
    live = line < lines
    valid = rank_of(table, ranks, row, line, row % width, live, width) >= 0
    group = quotient(line, per_group)
    length = length_of(source, group, live, source_width)
    if index is None:
        step = tl.zeros_like(row) + number
    else:
        step = _entry(index, row, valid, every, size)
    if MODE == _MIRROR:
        step = tl.maximum(step, -step)
        step = tl.minimum(step, 2 * length - 2 - step)
    if MODE == _CLIP or MODE == _MIRROR:
        step = tl.minimum(tl.maximum(step, 0), length - 1)
    if MODE == _FROM_END:
        step = step + length
    inside = (step >= 0) & (step < length)
    if MODE == _STRICT or MODE == _FROM_END:
        tl.device_assert(inside | ~valid, "rfx: an index of gather or scatter is outside its sequence.")
    return tl.where(valid & inside, group * source_width + step, -1), live


@kernel(asserts=True)
def pick(
    flat, index, source, table, ranks,
    lines: tl.int64, per_group: tl.int64, width: tl.int64, source_width: tl.int64,
    every: tl.int64, size: tl.int64, number: tl.int64, MODE: tl.constexpr,
):  # fmt: skip
    row = _numbers(BLOCK)
    named, live = _named(
        row, index, source, table, ranks, lines, per_group, width, source_width, every, size, number, MODE
    )
    tl.store(flat + row, named, live)


@kernel(words=2, asserts=True)
def pick_and_take(
    result, rows, flat, index, source, table, ranks,
    lines: tl.int64, per_group: tl.int64, width: tl.int64, source_width: tl.int64,
    every: tl.int64, size: tl.int64, number: tl.int64, columns: tl.int64, MODE: tl.constexpr, V: tl.constexpr,
):  # fmt: skip
    """``pick``, whose result the gradient needs, and ``moving.take``."""
    row, _, _, items = places(columns, columns, V)
    named, live = _named(
        row, index, source, table, ranks, lines, per_group, width, source_width, every, size, number, MODE
    )
    tl.store(flat + row, named, live & (tl.min(items, 1)[:, None] == 0))
    zeros = tl.zeros_like(items).to(result.dtype.element_ty)
    write(result, row, items, live, read(rows, named, items, named >= 0, zeros, columns, V), columns, V)
