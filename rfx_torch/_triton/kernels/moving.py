"""The kernels that move rows, as integers of their items' width. ``fill`` has the bits of one item."""

import triton
import triton.language as tl

from rfx._engines import plans

from ..launch import kernel
from .places import BLOCK, length_of, offset_of, places, quotient, rank_of, read, write

_FLIP_SOURCE, _FLIP_TARGET = tl.constexpr(plans.FLIP_SOURCE), tl.constexpr(plans.FLIP_TARGET)


@triton.jit
def _packed_row(table, starts, rank, line, lines, per_group, width, extent):
    """The packed row of a position, and whether it has one. ``starts`` is for lines that are not packed in order."""
    group, counts = quotient(line, per_group), rank >= 0
    if starts is None:
        start = offset_of(table, line, counts, lines, width) - offset_of(table, group * per_group, counts, lines, width)
    else:
        start = tl.load(starts + line, counts, 0)
    return group * extent + start + rank, counts & (start >= 0) & (start + rank < extent)


@triton.jit
def _total(table, group, lines, per_group, width):
    """How many positions count in a group, and whether there is such a group."""
    first = group * per_group
    live = first < lines
    return offset_of(table, first + per_group, live, lines, width) - offset_of(table, first, live, lines, width), live


@triton.jit
def _check_totals(table, sizes, wanted, lines, per_group, width):
    """Each group must have as many positions as ``sizes`` says, or else as are ``wanted``, unless that is -1."""
    group = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total, live = _total(table, group, lines, per_group, width)
    if sizes is None:
        fits = (total == wanted) | (wanted < 0)
    else:
        fits = total == tl.load(sizes + group, live, 0).to(tl.int64)
    tl.device_assert(fits | ~live, "rfx: the packed Dim has another number of positions than are selected.")


@triton.jit
def _fill_tails(result, table, lines, per_group, width, extent, columns, fill, V: tl.constexpr):
    """The rows of each group that are in no line."""
    row, group, step, items = places(columns, extent, V)
    total, live = _total(table, group, lines, per_group, width)
    write(result, row, items, live & (step >= total), fill, columns, V)


@kernel(words=2)
def pack(
    result, source, table, ranks, starts, sizes,
    lines: tl.int64, per_group: tl.int64, width: tl.int64, extent: tl.int64, columns: tl.int64, fill: tl.int64,
    wanted: tl.int64, TAILS: tl.constexpr, V: tl.constexpr,
):  # fmt: skip
    """Without a source, each row is its rank. With ``TAILS``, the programs cover the result too, to fill the rest."""
    _check_totals(table, sizes, wanted, lines, per_group, width)
    row, line, step, items = places(columns, width, V)
    rank = rank_of(table, ranks, row, line, step, line < lines, width)
    packed, moves = _packed_row(table, starts, rank, line, lines, per_group, width, extent)
    fill = fill.to(result.dtype.element_ty)
    if source is None:
        write(result, packed, items, moves, rank, columns, V)
    else:
        write(result, packed, items, moves, read(source, row, items, moves, fill, columns, V), columns, V)
    if TAILS:
        _fill_tails(result, table, lines, per_group, width, extent, columns, fill, V)


@kernel(words=3)
def pad(
    result, source, backup, table, ranks, starts, sizes,
    lines: tl.int64, per_group: tl.int64, width: tl.int64, extent: tl.int64, columns: tl.int64, fill: tl.int64,
    wanted: tl.int64, V: tl.constexpr,
):  # fmt: skip
    _check_totals(table, sizes, wanted, lines, per_group, width)
    row, line, step, items = places(columns, width, V)
    live = line < lines
    rank = rank_of(table, ranks, row, line, step, live, width)
    packed, moves = _packed_row(table, starts, rank, line, lines, per_group, width, extent)
    values = fill.to(result.dtype.element_ty)
    if backup is not None:
        values = read(backup, row, items, (rank < 0) & (step < length_of(table, line, live, width)), values, columns, V)
    write(result, row, items, live, read(source, packed, items, moves, values, columns, V), columns, V)


# The same two with their assertions kept, for a plan whose totals are yet to be checked.
checked_pack, checked_pad = [kernel(plain.words, True)(plain.function.fn) for plain in (pack, pad)]


@triton.jit
def _first_line(table, lines):
    """The first line that is not empty, or ``lines``. Mostly that is line 0, and otherwise it is found by halving."""
    low = lines.to(tl.int64) * 0
    high = tl.where(tl.load(table + lines + 1) > 0, low, lines)
    while low < high:
        middle = (low + high) // 2
        found = tl.load(table + lines + middle + 1) > 0
        low = tl.where(found, low, middle + 1)
        high = tl.where(found, middle, high)
    return low


@kernel(words=2)
def keep(
    result, source, table, ranks,
    lines: tl.int64, width: tl.int64, columns: tl.int64, fill: tl.int64, STUFF: tl.constexpr, V: tl.constexpr,
):  # fmt: skip
    """With ``STUFF``, which is for plans without a mask, the padding gets the first valid row."""
    row, line, step, items = places(columns, width, V)
    live = line < lines
    wanted, taken = rank_of(table, ranks, row, line, step, live, width) >= 0, row
    if STUFF:
        first = _first_line(table, lines)
        taken = tl.where(wanted, row, first * width)
        wanted = live & (first < lines)
    values = read(source, taken, items, wanted, fill.to(result.dtype.element_ty), columns, V)
    write(result, row, items, live, values, columns, V)


@kernel(words=2)
def copy(
    result, source, table, source_table, firsts,
    lines: tl.int64, between: tl.int64, width: tl.int64, source_width: tl.int64, first: tl.int64, flips: tl.int64,
    columns: tl.int64, fill: tl.int64, V: tl.constexpr,
):  # fmt: skip
    """Each line of the plans stands for ``between`` sequences of the arrays."""
    row, sequence, step, items = places(columns, width, V)
    line = quotient(sequence, between)
    live = line < lines
    length, source_length = length_of(table, line, live, width), length_of(source_table, line, live, source_width)
    index = tl.where((flips & _FLIP_TARGET) != 0, length - 1 - step, step) + first
    if firsts is not None:
        index += tl.load(firsts + line, live, 0)
    wanted = (step < length) & (index >= 0) & (index < source_length)
    index = tl.where((flips & _FLIP_SOURCE) != 0, source_length - 1 - index, index)
    values = read(source, sequence * source_width + index, items, wanted, fill.to(result.dtype.element_ty), columns, V)
    write(result, row, items, live, values, columns, V)


@kernel(words=2)
def slide(
    result, source, table,
    lines: tl.int64, per_group: tl.int64, width: tl.int64, extent: tl.int64, steps: tl.int64, first: tl.int64,
    flips: tl.int64, columns: tl.int64, fill: tl.int64, ONE_SOURCE: tl.constexpr, ONE_TARGET: tl.constexpr,
    V: tl.constexpr,
):  # fmt: skip
    """A line of the result has at most ``steps`` rows. The programs cover those, and all packed rows of a result."""
    row, line, step, items = places(columns, steps, V)
    live = line < lines
    count = offset_of(table, line + 1, live, lines, width) - offset_of(table, line, live, lines, width)
    count = tl.where(live, count, 0)
    length, source_length = count, count
    if ONE_SOURCE:
        source_length = tl.minimum(count, 1)
    if ONE_TARGET:
        length = tl.where(live, steps, 0)
    index = tl.where((flips & _FLIP_TARGET) != 0, length - 1 - step, step) + first
    wanted = (step < length) & (index >= 0) & (index < source_length)
    index = tl.where((flips & _FLIP_SOURCE) != 0, source_length - 1 - index, index)
    taken = line
    if not ONE_SOURCE:
        taken, wanted = _packed_row(table, None, tl.where(wanted, index, -1), line, lines, per_group, width, extent)
    fill = fill.to(result.dtype.element_ty)
    values = read(source, taken, items, wanted, fill, columns, V)
    if ONE_TARGET:
        write(result, row, items, live, values, columns, V)
    else:
        packed, moves = _packed_row(
            table, None, tl.where(step < length, step, -1), line, lines, per_group, width, extent
        )
        write(result, packed, items, moves, values, columns, V)
        _fill_tails(result, table, lines, per_group, width, extent, columns, fill, V)


@triton.jit
def _part(source, table, width, sequence, line, step, items, live, values, columns, V: tl.constexpr):
    """The values with the rows of one more part, and the steps counted from that part's end."""
    length = length_of(table, line, live, width)
    return read(
        source, sequence * width + step, items, (step >= 0) & (step < length), values, columns, V
    ), step - length


@kernel(words=4)
def join(
    result, a, b, c, a_table, b_table, c_table,
    lines: tl.int64, between: tl.int64, width: tl.int64, a_width: tl.int64, b_width: tl.int64, c_width: tl.int64,
    columns: tl.int64, V: tl.constexpr,
):  # fmt: skip
    row, sequence, step, items = places(columns, width, V)
    line = quotient(sequence, between)
    live = line < lines
    values = tl.zeros_like(items).to(result.dtype.element_ty)
    values, step = _part(a, a_table, a_width, sequence, line, step, items, live, values, columns, V)
    if b is not None:
        values, step = _part(b, b_table, b_width, sequence, line, step, items, live, values, columns, V)
    if c is not None:
        values, step = _part(c, c_table, c_width, sequence, line, step, items, live, values, columns, V)
    write(result, row, items, live, values, columns, V)


@kernel(words=2)
def take(result, source, flat, rows: tl.int64, columns: tl.int64, V: tl.constexpr):
    row, _, _, items = places(columns, columns, V)
    taken = tl.load(flat + row, row < rows, -1)
    zeros = tl.zeros_like(items).to(result.dtype.element_ty)
    write(result, row, items, row < rows, read(source, taken, items, taken >= 0, zeros, columns, V), columns, V)
