"""Which rows a program works on, and what a plan says of them.

A plan of ``lines`` lines, ``per_group`` to a group, is a ``table``: each line's length, then 0 and the running sum of
the lines' counts. Without a table, every line is ``width`` long. A plan with a mask also has ``ranks``: for each
position, how many are chosen before it in its line, or -1 if it is not chosen.

A row is ``columns`` vectors of ``V`` items. A program takes ``BLOCK`` vectors in the order of memory, whatever rows and
lines they belong to, so long lines, short lines and rows of any width fill the device alike.
"""

import triton
import triton.language as tl

BLOCK = tl.constexpr(512)


@triton.jit
def _divided(base, steps, size):
    """The quotient of ``base + steps``, in two parts, and the remainder. Only the scalar is divided in 64 bits."""
    steps = (base % size).to(tl.int32) + steps
    return base // size, steps // size.to(tl.int32), steps % size.to(tl.int32)


@triton.jit
def places(columns, width, V: tl.constexpr):
    """For each of this program's vectors: its row, that row's line and step in the line, and its items in the row."""
    row, rows, column = _divided(tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)[:, None], columns)
    line, lines, step = _divided(row, rows, width)
    return row + rows, line + lines, step.to(tl.int64), column.to(tl.int64) * V + tl.arange(0, V)[None, :]


@triton.jit
def quotient(line, size):
    """The number of a line, and of the lines in anything, fit in 32 bits."""
    return (line.to(tl.int32) // size.to(tl.int32)).to(tl.int64)


@triton.jit
def length_of(table, line, live, width):
    """0 where it is not ``live``. A Dim may share the lengths, so they are not trusted."""
    if table is None:
        length = tl.where(live, width, 0)
    else:
        length = tl.minimum(tl.maximum(tl.load(table + line, live, 0), 0), width)
    return length


@triton.jit
def offset_of(table, line, live, lines, width):
    """How many positions count before a line."""
    if table is None:
        offset = line * width
    else:
        offset = tl.load(table + lines + line, live, 0)
    return offset


@triton.jit
def rank_of(table, ranks, row, line, step, live, width):
    """How many positions of its line count before this one, or -1 if it does not count itself."""
    if ranks is None:
        rank = tl.where(step < length_of(table, line, live, width), step, -1)
    else:
        rank = tl.load(ranks + row, live, -1).to(tl.int64)
    return rank


@triton.jit
def read(source, row, items, wanted, otherwise, columns, V: tl.constexpr):
    return tl.where(wanted, tl.load(source + row * columns * V + items, wanted, 0), otherwise)


@triton.jit
def write(result, row, items, wanted, values, columns, V: tl.constexpr):
    tl.store(result + row * columns * V + items, values, wanted)
