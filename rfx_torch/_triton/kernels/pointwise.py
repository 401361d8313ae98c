"""The kernels that compute on each valid item by itself."""

import triton
import triton.language as tl

from ..launch import kernel
from .floats import divide, widened
from .places import places, rank_of, write


@triton.jit
def _number(bits, like):
    return bits.to(tl.int64).to(tl.float64, bitcast=True).to(like.dtype)


@triton.jit
def _operand(array, bits, row, items, valid, zeros, every, size, columns, SPREAD: tl.constexpr, V: tl.constexpr):
    """A number, or an array. If it is ``SPREAD``, it has ``size`` rows, and each serves ``every`` rows in turn."""
    if array is None:
        values = tl.broadcast(_number(bits, zeros), zeros)[0]
    else:
        if SPREAD:
            row = row // every % size
        values = widened(tl.load(array + row * columns * V + items, valid, 0.0))
    return values


@kernel()
def combine(
    result, a, b, table, ranks,
    lines: tl.int64, width: tl.int64, columns: tl.int64,
    a_bits: tl.int64, a_every: tl.int64, a_size: tl.int64, b_bits: tl.int64, b_every: tl.int64, b_size: tl.int64,
    OP: tl.constexpr, A_SPREAD: tl.constexpr, B_SPREAD: tl.constexpr, V: tl.constexpr,
):  # fmt: skip
    row, line, step, items = places(columns, width, V)
    valid = rank_of(table, ranks, row, line, step, line < lines, width) >= 0
    zeros = widened(tl.zeros(items.shape, result.dtype.element_ty))
    x = _operand(a, a_bits, row, items, valid, zeros, a_every, a_size, columns, A_SPREAD, V)
    y = _operand(b, b_bits, row, items, valid, zeros, b_every, b_size, columns, B_SPREAD, V)
    if OP == "add":
        values = x + y
    elif OP == "sub":
        values = x - y
    elif OP == "mul":
        values = x * y
    else:
        values = divide(x, y)
    write(result, row, items, line < lines, tl.where(valid, values, zeros).to(result.dtype.element_ty), columns, V)


@kernel()
def clip(
    result, source, gradient, table, ranks,
    lines: tl.int64, width: tl.int64, columns: tl.int64, low_bits: tl.int64, high_bits: tl.int64, V: tl.constexpr,
):  # fmt: skip
    """The clipped values, or if there is a gradient, the part of it that passes."""
    row, line, step, items = places(columns, width, V)
    valid = rank_of(table, ranks, row, line, step, line < lines, width) >= 0
    at = row * columns * V + items
    x = widened(tl.load(source + at, valid, 0.0))
    low, high = _number(low_bits, x), _number(high_bits, x)
    if gradient is None:
        values = tl.where(x < low, low, tl.where(x > high, high, x))
    else:
        values = tl.where((x < low) | (x > high), 0.0, widened(tl.load(gradient + at, valid, 0.0)))
    tl.store(result + at, tl.where(valid, values, 0.0).to(result.dtype.element_ty), line < lines)


@kernel()
def add_rows(result, source, flat, rows: tl.int64, columns: tl.int64, V: tl.constexpr):
    """Add each row to the one that ``flat`` names, in no fixed order. The result is float32 or float64."""
    row, _, _, items = places(columns, columns, V)
    target = tl.load(flat + row, row < rows, -1)
    sent = tl.broadcast(target >= 0, items)[0]
    values = widened(tl.load(source + row * columns * V + items, sent, 0.0))
    tl.atomic_add(result + target * columns * V + items, values.to(result.dtype.element_ty), sent, sem="relaxed")
