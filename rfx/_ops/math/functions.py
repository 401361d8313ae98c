"""Functions of each value. Bools and integers give float32. Afterwards the padding may hold anything."""

from __future__ import annotations

import math

from ..._backends import Backend, Raw
from ..._backends.dtypes import INT, WORKING, accumulator, fit, float_dtype, kind
from ..._core.call import Call, check_own_size
from ..._core.padding import drop_padding_gradient, padding_recipe
from ..._core.recipes import recipe
from ..._core.structure import has_padding
from ..._core.tensor import Tensor, check_tensor, make
from ..._engines import adjoints
from .elementwise import Joint, compute, joint_of
from .operands import Operand, aligned, as_operand, expanded, joint_dtype


def _function(op: str, x: Tensor) -> Tensor:
    dtype = float_dtype(op, check_tensor(op, "x", x)._dtype, op in ("exp", "log"))
    check_own_size(op, x, dtype)
    x = drop_padding_gradient(op, x)  # the slope in the padding may be NaN
    backend, working = x._backend, WORKING.get(dtype, dtype)
    raw = x._raw if working == x._dtype else backend.cast(x._raw, working)
    if op == "log_sigmoid":
        raw = backend.elementwise("neg", backend.function("softplus", backend.elementwise("neg", raw)))
    else:
        raw = backend.elementwise(op, raw) if op in ("exp", "log") else backend.function(op, raw)
    return make(backend.cast(raw, dtype), x._dims, backend, dtype, feature=x._feature)


def exp(x: Tensor) -> Tensor:
    """e to the power of each value, which may be complex.

    >>> rfx.exp(rfx.from_list([[0.0], []])).to_list()
    [[1.0], []]
    """
    return _function("exp", x)


def log(x: Tensor) -> Tensor:
    """The natural logarithm of each value, which may be complex. That of 0 is -inf, and of a negative float NaN.

    >>> rfx.log(rfx.from_list([[1.0, 0.0], []])).to_list()
    [[0.0, -inf], []]
    """
    return _function("log", x)


def sqrt(x: Tensor) -> Tensor:
    """The square root of each value.

    >>> rfx.sqrt(rfx.from_list([[4, 9], [1]])).to_list()
    [[2.0, 3.0], [1.0]]
    """
    return _function("sqrt", x)


def rsqrt(x: Tensor) -> Tensor:
    """`1 / sqrt(x)` of each value.

    >>> rfx.rsqrt(rfx.from_list([[4.0], [16.0]])).to_list()
    [[0.5], [0.25]]
    """
    return _function("rsqrt", x)


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent of each value.

    >>> rfx.tanh(rfx.from_list([[0.0, 99.0], []])).to_list()
    [[0.0, 1.0], []]
    """
    op = "tanh"
    if check_tensor(op, "x", x)._dtype == "float32" and has_padding(x._dims):
        site, frame = padding_recipe(op, x, None)
        call = Call(op, site, x._dims, x._dtype)
        if call.engine.reads_numpy and call.backend is x._backend:  # torch's takes three times as long as the kernel
            raw = adjoints.tanh(call.engine, call.plan(frame), call.raw(x))
            return call.tensor(raw, x._dims, x._dtype, feature=x._feature)
    return _function(op, x)


def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))` of each value.

    >>> rfx.sigmoid(rfx.from_list([[0.0, 99.0], []])).to_list()
    [[0.5, 1.0], []]
    """
    return _function("sigmoid", x)


def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`. Its value and gradient are finite for every finite `x`.

    >>> rfx.softplus(rfx.from_list([[200.0], []])).to_list()
    [[200.0], []]
    """
    return _function("softplus", x)


def log_sigmoid(x: Tensor) -> Tensor:
    """`log(sigmoid(x))`, as in the loss of DPO. Its value and gradient are finite for every finite `x`.

    >>> rfx.log_sigmoid(rfx.from_list([[-200.0], []])).to_list()
    [[-200.0], []]
    """
    return _function("log_sigmoid", x)


def logaddexp(a: Operand, b: Operand, *, allow_broadcast_all_sources: bool = False) -> Tensor:
    """`log(exp(a) + exp(b))`, without overflow. The operands broadcast as in `combine`.

    If both are -inf, so is the result, and the gradient is zero.

    >>> rfx.logaddexp(rfx.from_list([[200.0, -200.0], []]), 100).to_list()
    [[200.0, 100.0], []]
    """
    op = "logaddexp"
    a, b = as_operand(op, a), as_operand(op, b)
    (site, dims, axes, _, feature), dtype = _pair_recipe(op, a, b, bool(allow_broadcast_all_sources))
    call, wide, raws = Call(op, site, dims, dtype), accumulator(op, dtype), []
    for x, own in zip((a, b), axes):
        raw = aligned(call, x, own, wide) if isinstance(x, Tensor) else call.full((), fit(op, x, dtype), wide)
        if call.backend.records_gradient(raw):
            raw = call.masked(expanded(call, raw, x, dims), dims, None)  # the slope in the padding may be NaN
        raws.append(raw)
    return call.tensor(call.backend.cast(_log_added(call.backend, *raws), dtype), dims, dtype, feature=feature)


@recipe
def _pair_recipe(op: str, a: Operand, b: Operand, allow_broadcast_all_sources: bool) -> tuple[Joint, str]:
    dtype = float_dtype(op, joint_dtype(op, [a, b]), False)
    return joint_of(op, [a, b], dtype, allow_broadcast_all_sources), dtype


def _log_added(backend: Backend, a: Raw, b: Raw) -> Raw:
    """The frameworks' own differ in the gradient at infinities, which on torch is NaN."""
    compute, ordered = backend.elementwise, backend.elementwise("ge", a, b)
    high, low = backend.where(ordered, a, b), backend.where(ordered, b, a)
    infinite = compute("and_", compute("eq", a, b), compute("eq", compute("abs", backend.stop_gradient(a)), math.inf))
    gap = backend.where(infinite, -math.inf, compute("sub", low, high))
    high = backend.where(compute("eq", high, -math.inf), -math.inf, high)
    return compute("add", high, backend.function("softplus", gap))


def isfinite(x: Tensor) -> Tensor:
    """Whether each value is neither NaN nor infinite.

    >>> rfx.isfinite(rfx.log(rfx.from_list([[1.0, 0.0, -1.0], []]))).to_list()
    [[True, False, False], []]
    """
    op = "isfinite"
    check_own_size(op, check_tensor(op, "x", x), "bool")
    backend, raw = x._backend, x._backend.stop_gradient(x._raw)
    if kind(op, x._dtype) <= INT:
        raw = compute(backend, "eq", x._dtype, raw, raw)
    else:
        raw = backend.cast(raw, WORKING.get(x._dtype, x._dtype))
        raw = (
            backend.elementwise("eq", backend.elementwise("sub", raw, raw), 0.0)
            if "complex" in x._dtype
            else backend.elementwise("lt", backend.elementwise("abs", raw), float("inf"))
        )
    return make(raw, x._dims, backend, "bool", feature=x._feature)


def stop_gradient(x: Tensor) -> Tensor:
    """The same values, through which no gradient passes, as with torch's `detach`.

    >>> rfx.stop_gradient(rfx.from_list([[1.0], []])).to_list()
    [[1.0], []]
    """
    return check_tensor("stop_gradient", "x", x)._like(x._backend.stop_gradient(x._raw), x._dims)
