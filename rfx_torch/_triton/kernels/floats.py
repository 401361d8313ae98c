"""Arithmetic as torch does it: 16-bit floats compute in float32, and a quotient is rounded correctly."""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))


@triton.jit
def widened(values):
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def divide(a, b):
    a, b = tl.broadcast(a, b)
    if a.dtype == tl.float64:
        result = a / b
    else:
        result = tl.div_rn(a, b)
    return result
