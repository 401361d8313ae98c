"""clip_by_value."""

from __future__ import annotations

import math
from typing import Any

from ..._backends import Raw
from ..._backends.dtypes import BITS, FLOAT, FLOAT_MAX, INT, INT_RANGE, KINDS, PLAIN_FLOATS, WORKING
from ..._core.call import Call, check_own_size
from ..._core.padding import drop_padding_gradient, padding_recipe
from ..._core.recipes import recipe
from ..._core.tensor import Tensor, make
from ..._engines import adjoints
from ..._engines.axes import Axes
from ..shape.create import convert_to_tensor
from .elementwise import Joint, compute, joint_of
from .operands import Operand, aligned, as_operand, expanded

_OP = "clip_by_value"


def clip_by_value(
    x: Tensor,
    clip_value_min: Operand | None = None,
    clip_value_max: Operand | None = None,
    *,
    allow_broadcast_all_sources: bool = False,
) -> Tensor:
    """Limit each value to a range. Each bound is a number, a Tensor or None.

    Value and gradient are those of `y = where(x < lo, lo, x); where(y > hi, hi, y)`. So the upper bound wins if the two
    cross, NaN stays NaN, a bound that is NaN is ignored, and exactly on a bound the gradient goes to `x`. With a bound
    of 0, a zero may change its sign.

    The result keeps the dtype of `x`, and a bound beyond that dtype's range saturates. A fractional number or a float
    Tensor as the bound of integers is a TypeError. Tensors broadcast as in `combine`.

    >>> rfx.clip_by_value(rfx.from_list([[0, 5, 9], [7]]), 2, 6).to_list()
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
    if type(low) is Tensor or type(high) is Tensor or dtype in WORKING:
        return _clip_by_choosing(x, low, high, bool(allow_broadcast_all_sources))
    low = high if low is not None and high is not None and low > high else low
    if dtype in PLAIN_FLOATS and backend.records_gradient(x._raw):  # a framework's clamp has another gradient
        site, frame = padding_recipe(_OP, x, None)
        call = Call(_OP, site, x._dims, dtype)
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        raw = adjoints.clip(call.engine, call.plan(frame), call.raw(x), (low, high))
    else:
        check_own_size(_OP, x, dtype)
        raw = backend.clamp(x._raw, low, high)
    return make(raw, x._dims, backend, dtype, name=x._name, sparse=x._sparse, feature=x._feature)


@recipe
def _joint_recipe(x: Tensor, low: Any, high: Any, allow_broadcast_all_sources: bool) -> Joint:
    return joint_of(_OP, [x, low, high], None, allow_broadcast_all_sources)


def _clip_by_choosing(x: Tensor, low: Any, high: Any, allow_broadcast_all_sources: bool) -> Tensor:
    site, dims, axes, *_ = _joint_recipe(x, low, high, allow_broadcast_all_sources)
    call, dtype = Call(_OP, site), x._dtype
    call.check_size(dims, dtype)
    backend, raw = call.backend, expanded(call, aligned(call, x, axes[0], dtype), x, dims)
    for bound, own, beyond in ((low, axes[1], "lt"), (high, axes[2], "gt")):
        if bound is not None:
            is_tensor = isinstance(bound, Tensor)
            limit = _saturated(call, bound, own, dtype) if is_tensor else backend.full((), bound, dtype, call.device)
            limit = expanded(call, limit, bound, dims)
            raw = backend.where(compute(backend, beyond, dtype, raw, limit), limit, raw)
    return drop_padding_gradient(_OP, x._like(raw, dims, backend))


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


def _saturated(call: Call, bound: Tensor, axes: Axes, dtype: str) -> Raw:
    """A Tensor bound as an aligned array of the dtype."""
    backend, own = call.backend, bound._dtype
    raw = aligned(call, bound, axes, own)
    if own == dtype:
        return raw
    if KINDS[dtype] == INT:
        (low, high), (own_low, own_high) = INT_RANGE[dtype], INT_RANGE.get(own, (0, 1))
        raw = compute(backend, "maximum", own, raw, call.full((), low, own)) if low > own_low else raw
        raw = compute(backend, "minimum", own, raw, call.full((), high, own)) if high < own_high else raw
    elif FLOAT_MAX.get(own, 2.0 ** BITS[own]) > FLOAT_MAX[dtype]:
        raw = backend.cast(raw, "float64" if own == "float64" else "float32")
        for beyond, sign in (("gt", 1), ("lt", -1)):
            outside = backend.elementwise(beyond, raw, sign * FLOAT_MAX[dtype])
            finite = backend.elementwise("ne", raw, sign * math.inf)
            raw = backend.where(backend.elementwise("and_", outside, finite), sign * FLOAT_MAX[dtype], raw)
    return backend.cast(raw, dtype)
