"""clip_by_value."""

from __future__ import annotations

import math
from typing import Any

from ._backend import Raw
from ._convert import convert_to_tensor
from ._dim import Dim
from ._dtypes import BITS, FLOAT, FLOAT_MAX, INT, INT_RANGE, KINDS, WORKING
from ._elementwise import Operand, as_operand, compute, joint_dims, tensors_of
from ._place import Place, place
from ._tensor import Tensor, make

_OP = "clip_by_value"


def clip_by_value(
    x: Tensor,
    clip_value_min: Operand | None,
    clip_value_max: Operand | None,
    *,
    allow_broadcast_all_sources: bool = False,
) -> Tensor:
    """Limit values to a range. Each bound is a number, a Tensor or None.

    Value and gradient are those of ``y = where(x < lo, lo, x); where(y > hi, hi, y)``: the upper bound wins if they
    cross, NaN stays NaN, and exactly on a bound the gradient goes to ``x``. The result keeps the dtype of ``x``, and
    a bound beyond that dtype's range saturates. Padding stays padding.

    >>> clip_by_value(rfx.from_list([[0, 5, 9], [7]]), 2, 6).to_list()
    [[2, 5, 6], [6]]
    """
    if type(x) is not Tensor:
        x = convert_to_tensor(as_operand(_OP, x))
    dtype, backend = x._dtype, x._backend
    if dtype not in INT_RANGE and dtype not in FLOAT_MAX:
        raise TypeError(f"{_OP}: x must hold integers or floats, got {dtype}. Cast it with rfx.cast.")
    low, high = _bound(clip_value_min, dtype), _bound(clip_value_max, dtype)
    if low is None and high is None:
        return x
    if type(low) is not Tensor and type(high) is not Tensor and dtype not in WORKING:
        start = high if low is not None and high is not None and low > high else low
        if not backend.records_gradient(x._raw):
            return make(backend.clamp(x._raw, start, high), x._dims, backend, dtype, x._name, x._sparse, x._feature)
        if not backend.tracing():  # a framework's clamp is several times faster than where, but has another gradient
            tests = [backend.elementwise(op, x._raw, v) for op, v in (("lt", low), ("gt", high)) if v is not None]
            outside = tests[0] if len(tests) == 1 else backend.elementwise("or_", *tests)
            raw = backend.linear(
                x._raw, lambda raw: backend.clamp(raw, start, high), lambda grad: backend.where(outside, None, grad)
            )
            return x._like(raw, x._dims)
    tensors = tensors_of([x, low, high])
    dims = joint_dims(_OP, tensors, allow_broadcast_all_sources)
    at = place(_OP, tensors)
    raw = at.align(x, dims)
    for bound, beyond in ((low, "lt"), (high, "gt")):
        if bound is not None:
            limit = _saturated(at, bound, dims, dtype) if isinstance(bound, Tensor) else at.full((), bound, dtype)
            raw = at.backend.where(compute(at.backend, beyond, dtype, raw, limit), limit, raw)
    return x._like(raw, dims, at.backend)


def _bound(value: Any, dtype: str) -> Any:
    """A bound as a Tensor, as a number of the dtype, or as None if it limits nothing."""
    if value is None:
        return None
    if type(value) is not float and type(value) is not int:
        value = as_operand(_OP, value)
    if isinstance(value, Tensor):
        if KINDS.get(value._dtype, FLOAT + 1) > KINDS[dtype]:
            raise TypeError(
                f"{_OP}: a bound of dtype {value._dtype} does not fit x of dtype {dtype}. Cast one of them."
            )
        return value
    if isinstance(value, complex):
        raise TypeError(f"{_OP}: the bound {value} is complex, and so has no order. Pass a real number.")
    if dtype in FLOAT_MAX:
        largest = FLOAT_MAX[dtype]
        if -largest <= value <= largest or abs(value) == math.inf:
            return float(value)
        return largest if value > 0 else -largest if value < 0 else None  # no value is beyond NaN
    if isinstance(value, float) and not (value.is_integer() or math.isinf(value)):
        raise TypeError(f"{_OP}: the bound {value} is fractional, but x has dtype {dtype}. Round it, or cast x.")
    low, high = INT_RANGE[dtype]
    return int(max(low, min(high, value)))


def _saturated(at: Place, bound: Tensor, dims: tuple[Dim, ...], dtype: str) -> Raw:
    """A Tensor bound as an aligned array of the dtype."""
    backend, raw, own = at.backend, at.align(bound, dims), bound._dtype
    if own == dtype:
        return raw
    if KINDS[dtype] == INT:
        (low, high), (own_low, own_high) = INT_RANGE[dtype], INT_RANGE.get(own, (0, 1))
        raw = compute(backend, "maximum", own, raw, at.full((), low, own)) if low > own_low else raw
        raw = compute(backend, "minimum", own, raw, at.full((), high, own)) if high < own_high else raw
    elif FLOAT_MAX.get(own, 2.0 ** BITS[own]) > FLOAT_MAX[dtype]:
        raw = backend.cast(raw, "float64" if own == "float64" else "float32")
        for beyond, sign in (("gt", 1), ("lt", -1)):
            outside = backend.elementwise(beyond, raw, sign * FLOAT_MAX[dtype])
            finite = backend.elementwise("ne", raw, sign * math.inf)
            raw = backend.where(backend.elementwise("and_", outside, finite), sign * FLOAT_MAX[dtype], raw)
    return backend.cast(raw, dtype)
