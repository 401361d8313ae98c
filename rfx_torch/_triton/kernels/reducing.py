"""The kernels that compute along sequences, by the formulas of ``rfx._engines.portable.grouping``.

A program has ``ITEMS`` items of each row of one sequence, and reads ``ROWS`` rows at a time. Each of those has a sum
of its own until the end, so a sum is blocked, and its order is fixed.

``LAYOUT`` is "packed", or "line" where a padded sequence is the start of one line, or else "group".
"""

import triton
import triton.language as tl

from ..launch import kernel
from .floats import INFINITY, divide, widened
from .places import offset_of, rank_of


@triton.jit
def _sequence(table, lines, per_group, width, extent, size, LAYOUT: tl.constexpr, ITEMS: tl.constexpr):
    """This program's sequence: its number, how many rows count, how many it must write, and its ``stretch``.

    That is its first row, how many rows hold those that count, the width, the size of a row, and the items to take.
    """
    program, blocks = tl.program_id(0).to(tl.int64), (size + ITEMS - 1) // ITEMS
    number, items = program // blocks, program % blocks * ITEMS + tl.arange(0, ITEMS)[None, :]
    live = number >= 0
    if LAYOUT == "packed":
        group, before = number // per_group, offset_of(table, number, live, lines, width)
        start = tl.minimum(tl.maximum(before - offset_of(table, group * per_group, live, lines, width), 0), extent)
        count = tl.minimum(offset_of(table, number + 1, live, lines, width) - before, extent - start)
        base, span = group * extent + start, count
        reach = tl.where(number % per_group == per_group - 1, extent - start, count)  # the last line has the tail
    else:
        line, reach = number * per_group, per_group * width
        count = offset_of(table, line + per_group, live, lines, width) - offset_of(table, line, live, lines, width)
        base, span = line * width, reach
        if LAYOUT == "line":
            span = tl.minimum(count, reach)
    return number, count, reach, (base, span, width, size, items)


@triton.jit
def _block(table, ranks, stretch, first, LAYOUT: tl.constexpr, ROWS: tl.constexpr):
    """Where the items of the rows from ``first`` on lie, and which of them count."""
    base, span, width, size, items = stretch
    step = first + tl.arange(0, ROWS)[:, None]
    row, valid = base + step, step < span
    if LAYOUT == "group":
        valid = rank_of(table, ranks, row, row // width, row % width, valid, width) >= 0
    return row * size + items, valid & (items < size)


@triton.jit
def _extreme(source, table, ranks, stretch, zeros, LEAST: tl.constexpr, LAYOUT: tl.constexpr, ROWS: tl.constexpr):
    """The largest value or the least, or NaN if there is one."""
    best = zeros - INFINITY
    for first in range(0, stretch[1], ROWS):
        at, valid = _block(table, ranks, stretch, first, LAYOUT, ROWS)
        x = widened(tl.load(source + at, valid, 0.0))
        if LEAST:
            x = x * -1.0
        best = tl.where(valid & ((x > best) | (x != x)), x, best)
    nans = tl.sum(tl.where(best != best, best, 0.0), 0)[None, :]  # tl.max would pass over them
    peak = tl.where(nans != nans, nans, tl.max(tl.where(best != best, -INFINITY, best), 0)[None, :])
    if LEAST:
        peak = peak * -1.0
    return peak


@triton.jit
def _total(source, other, table, ranks, stretch, zeros, TERM: tl.constexpr, LAYOUT: tl.constexpr, ROWS: tl.constexpr):
    """The sum of the values, of ``x - other`` or its exp or square, or of their ties or products with it."""
    total = zeros
    for first in range(0, stretch[1], ROWS):
        at, valid = _block(table, ranks, stretch, first, LAYOUT, ROWS)
        x = widened(tl.load(source + at, valid, 0.0))
        if TERM == "exp":
            x = tl.exp(x - other)
        elif TERM == "distance":
            x = x - other
        elif TERM == "square":
            x = (x - other) * (x - other)
        elif TERM == "tie":
            x = ((x == other) | (x != x)).to(x.dtype)
        elif TERM == "product":
            x = x * widened(tl.load(other + at, valid, 0.0))
        total += tl.where(valid, x, 0.0)
    return tl.sum(total, 0)[None, :]


@triton.jit
def _exponentials(source, table, ranks, stretch, zeros, LAYOUT: tl.constexpr, ROWS: tl.constexpr):
    """The maximum, or 0 where that is not finite, and the sum of ``exp(x - maximum)``."""
    peak = _extreme(source, table, ranks, stretch, zeros, False, LAYOUT, ROWS)
    peak = tl.where(tl.abs(peak) < INFINITY, peak, 0.0)
    return peak, _total(source, peak, table, ranks, stretch, zeros, "exp", LAYOUT, ROWS)


@kernel()
def reduce(
    result, source, table, ranks,
    lines: tl.int64, per_group: tl.int64, width: tl.int64, extent: tl.int64, columns: tl.int64,
    MODE: tl.constexpr, LAYOUT: tl.constexpr, ROWS: tl.constexpr, ITEMS: tl.constexpr, V: tl.constexpr,
):  # fmt: skip
    number, count, _, stretch = _sequence(table, lines, per_group, width, extent, columns * V, LAYOUT, ITEMS)
    zeros = widened(tl.zeros([ROWS, ITEMS], result.dtype.element_ty))
    if MODE == "max" or MODE == "min":
        values = _extreme(source, table, ranks, stretch, zeros, MODE == "min", LAYOUT, ROWS)
    elif MODE == "logsumexp":
        peak, total = _exponentials(source, table, ranks, stretch, zeros, LAYOUT, ROWS)
        values = tl.log(total) + peak
    else:
        values = _total(source, None, table, ranks, stretch, zeros, "value", LAYOUT, ROWS)
        if MODE != "sum":
            values = divide(values, tl.maximum(count, 1).to(values.dtype))
        if MODE == "variance" or MODE == "centre":
            divisor = tl.maximum(count, 1).to(values.dtype)
            lost = divide(_total(source, values, table, ranks, stretch, zeros, "distance", LAYOUT, ROWS), divisor)
        if MODE == "centre":
            values = values + tl.where(tl.abs(lost) < INFINITY, lost, 0.0)
        if MODE == "variance":
            values = divide(_total(source, values, table, ranks, stretch, zeros, "square", LAYOUT, ROWS), divisor)
            values = values - lost * lost  # what the mean has lost in rounding
            values = tl.where(values < 0, 0.0, values)
    size, items = stretch[3], stretch[4]
    tl.store(result + number * size + items, values.to(result.dtype.element_ty), items < size)


@kernel()
def spread(
    result, source, gradient, table, ranks,
    lines: tl.int64, per_group: tl.int64, width: tl.int64, extent: tl.int64, columns: tl.int64,
    MODE: tl.constexpr, LAYOUT: tl.constexpr, ROWS: tl.constexpr, ITEMS: tl.constexpr, V: tl.constexpr,
):  # fmt: skip
    """A value for each row: the gradient of the reduction ``MODE``, a softmax, or its gradient from its result."""
    number, count, reach, stretch = _sequence(table, lines, per_group, width, extent, columns * V, LAYOUT, ITEMS)
    size, items = stretch[3], stretch[4]
    zeros = widened(tl.zeros([ROWS, ITEMS], result.dtype.element_ty))
    if MODE == "softmax_gradient":
        total = _total(gradient, source, table, ranks, stretch, zeros, "product", LAYOUT, ROWS)
    elif MODE == "log_softmax_gradient":
        total = _total(gradient, None, table, ranks, stretch, zeros, "value", LAYOUT, ROWS)
    elif gradient is not None:
        share = widened(tl.load(gradient + number * size + items, items < size, 0.0))
    if MODE == "mean":
        share = divide(share, tl.maximum(count, 1).to(share.dtype))
    elif MODE == "variance":
        divisor = tl.maximum(count, 1).to(share.dtype)
        mean = divide(_total(source, None, table, ranks, stretch, zeros, "value", LAYOUT, ROWS), divisor)
        lost = divide(_total(source, mean, table, ranks, stretch, zeros, "distance", LAYOUT, ROWS), divisor)
        share = divide(share, divisor) * 2.0
    elif MODE == "max" or MODE == "min":
        peak = _extreme(source, table, ranks, stretch, zeros, MODE == "min", LAYOUT, ROWS)
        ties = _total(source, peak, table, ranks, stretch, zeros, "tie", LAYOUT, ROWS)
        share = divide(share, tl.where(ties == 0, 1.0, ties))
    elif MODE == "logsumexp" or gradient is None:
        peak, total = _exponentials(source, table, ranks, stretch, zeros, LAYOUT, ROWS)
        total = tl.where(total == 0, 1.0, total)
        scale, logarithm = divide(tl.zeros_like(total) + 1.0, total), tl.log(total)
    for first in range(0, reach, ROWS):
        at, valid = _block(table, ranks, stretch, first, LAYOUT, ROWS)
        if source is not None:
            x = widened(tl.load(source + at, valid, 0.0))
        if MODE == "sum" or MODE == "mean":
            values = share
        elif MODE == "variance":
            values = (x - mean - lost) * share
        elif MODE == "max" or MODE == "min":
            values = tl.where((x == peak) | (x != x), share, 0.0)
        elif MODE == "logsumexp":
            values = tl.exp(x - peak) * scale * share
        elif MODE == "softmax":
            values = tl.exp(x - peak) * scale
        elif MODE == "log_softmax":
            values = x - peak - logarithm
        elif MODE == "softmax_gradient":
            values = x * (widened(tl.load(gradient + at, valid, 0.0)) - total)
        else:
            values = widened(tl.load(gradient + at, valid, 0.0)) - tl.exp(x) * total
        written = (first + tl.arange(0, ROWS)[:, None] < reach) & (items < size)
        tl.store(result + at, tl.where(valid, values, 0.0).to(result.dtype.element_ty), written)
