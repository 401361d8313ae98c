"""Reductions, cumsum and softmax, which all ignore padding."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ._backend import Backend, Number, Raw
from ._dim import Dim
from ._dims import check_closed, check_dims, check_has, volume, without
from ._dtypes import (
    BOOL,
    COMPLEX,
    INT,
    accumulator,
    from_ordered,
    identity,
    kind,
    to_ordered,
)
from ._place import Place, place
from ._tensor import Tensor, check_tensor, make

Axis = Dim | Sequence[Dim]
MODES = ("sum", "mean", "max", "min", "logsumexp")


def reduce_values(
    op: str,
    backend: Backend,
    mode: str,
    raw: Raw,
    dtype: str,
    mask: Callable[[Raw, Number], Raw],
    combine: Callable[[str, Raw, Number], Raw],
    spread: Callable[[Raw], Raw],
    count: Callable[[], Raw],
) -> tuple[Raw, str]:
    """One of ``MODES`` and its dtype, for any grouping of the values.

    ``mask`` fills their padding, ``combine`` takes a sum, max or min per group, ``spread`` gives each value its
    group's result, and ``count`` counts each group's valid values.
    """
    if mode not in MODES:
        raise ValueError(f"{op}: {mode!r} is not a mode. Use one of {', '.join(MODES)}.")
    if mode in ("max", "min"):
        raw, start = _ordered(op, backend, mode, raw, dtype)
        return from_ordered(backend, combine(mode, mask(raw, start), start), dtype), dtype
    if mode == "sum":
        result = _sum_dtype(op, dtype)
        raw = combine("sum", mask(backend.cast(raw, accumulator(op, dtype)), 0), 0)
        return backend.cast(raw, result), result
    result = _float_dtype(op, dtype, mode == "mean")
    raw = backend.cast(raw, accumulator(op, result))
    if mode == "mean":
        counts = backend.cast(backend.elementwise("maximum", count(), 1), accumulator(op, result))
        return backend.cast(backend.elementwise("truediv", combine("sum", mask(raw, 0), 0), counts), result), result
    raw = mask(raw, -math.inf)
    peak = _peak(backend, raw, combine)
    total = combine("sum", backend.elementwise("exp", backend.elementwise("sub", raw, spread(peak))), 0)
    empty = backend.elementwise("eq", total, 0.0)
    raw = backend.elementwise("log", backend.where(empty, 1.0, total)) + peak  # the gradient of log(0) is not finite
    return backend.cast(backend.where(empty, identity("max", result), raw), result), result


def _ordered(op: str, backend: Backend, mode: str, raw: Raw, dtype: str) -> tuple[Raw, Number]:
    """The values in a dtype that every framework can compare, and the identity of ``mode`` in it."""
    if kind(op, dtype) == COMPLEX:
        raise TypeError(f"{op}: {dtype} values have no order. Reduce their abs.")
    raw, working = to_ordered(backend, raw, dtype)
    return raw, int(mode == "min") if dtype == "bool" else identity(mode, working if dtype == "uint64" else dtype)


def _sum_dtype(op: str, dtype: str) -> str:
    return dtype if kind(op, dtype) > INT or dtype == "uint64" else "int64"


def _float_dtype(op: str, dtype: str, complex_too: bool) -> str:
    if kind(op, dtype) == COMPLEX and not complex_too:
        raise TypeError(f"{op}: it is not defined on {dtype}. Pass real values.")
    return "float32" if kind(op, dtype) <= INT else dtype


def _peak(backend: Backend, raw: Raw, combine: Callable[[str, Raw, Number], Raw]) -> Raw:
    """What to subtract before ``exp``: each group's maximum, or 0 where that is not finite."""
    peak = combine("max", backend.stop_gradient(raw), -math.inf)
    return backend.where(backend.elementwise("lt", backend.elementwise("abs", peak), math.inf), peak, 0.0)


def _axes(op: str, x: Tensor, axis: Any) -> tuple[Dim, ...]:
    check_tensor(op, "x", x)
    axes = check_dims(op, list(axis) if isinstance(axis, (set, frozenset)) else axis)
    check_has(op, "x", x._dims, axes)
    return axes


def _combiner(at: Place, dims: Sequence[Dim], axes: Sequence[Dim]) -> Callable[[str, Raw, Number], Raw]:
    def combine(mode: str, raw: Raw, start: Number) -> Raw:
        if mode != "sum" and len(axes) > 1:  # in one step, so that all tied values share the gradient equally
            kept = without(dims, axes)
            raw = at.backend.reshape(at.arrange(raw, dims, (*kept, *axes)), [*[d._extent for d in kept], volume(axes)])
            return at.backend.reduce(mode, raw, len(kept), start)
        for axis in sorted([dims.index(dim) for dim in axes], reverse=True):
            raw = at.backend.reduce(mode, raw, axis, start)
        return raw

    return combine


def _reduce(op: str, mode: str, x: Tensor, axis: Any) -> Tensor:
    axes = _axes(op, x, axis)
    dims, kept, at = x._dims, without(x._dims, axes), place(op, [x])
    check_closed(op, kept)
    raw, dtype = reduce_values(
        op,
        at.backend,
        mode,
        at.raw(x),
        x._dtype,
        lambda raw, fill: at.masked(raw, dims, fill),
        _combiner(at, dims, axes),
        lambda raw: at.arrange(raw, kept, dims),
        lambda: at.count(axes, kept),
    )
    sparse = x._sparse if mode in ("max", "min") else None
    return make(raw, kept, at.backend, dtype, None, sparse, x._feature if x._feature in kept else None)


def reduce_sum(x: Tensor, *, axis: Axis) -> Tensor:
    """Sum the valid values over one Dim or several: ``[B, T] -> [B]``. Bools and integers sum in int64.

    >>> x = rfx.from_list([[1, 2, 3], [], [4]])
    >>> reduce_sum(x, axis=x.dim("time")).to_list()
    [6, 0, 4]
    """
    return _reduce("reduce_sum", "sum", x, axis)


def reduce_mean(x: Tensor, *, axis: Axis) -> Tensor:
    """The mean of the valid values; 0 for an empty sequence. Over several Dims, each valid value counts once.

    >>> x = rfx.from_list([[1, 2, 3], [], [6]])
    >>> reduce_mean(x, axis=x.dim("time")).to_list(), reduce_mean(x, axis=x.dims).to_list()
    ([2.0, 0.0, 6.0], 3.0)
    """
    return _reduce("reduce_mean", "mean", x, axis)


def reduce_max(x: Tensor, *, axis: Axis) -> Tensor:
    """The largest valid value; for an empty sequence, -inf or the dtype's minimum. Ties share the gradient.

    >>> x = rfx.from_list([[-1.0, -2.0], []])
    >>> reduce_max(x, axis=x.dim("time")).to_list()
    [-1.0, -inf]
    """
    return _reduce("reduce_max", "max", x, axis)


def reduce_min(x: Tensor, *, axis: Axis) -> Tensor:
    """The smallest valid value; for an empty sequence, inf or the dtype's maximum. Ties share the gradient.

    >>> x = rfx.from_list([[1.0, 2.0], []])
    >>> reduce_min(x, axis=x.dim("time")).to_list()
    [1.0, inf]
    """
    return _reduce("reduce_min", "min", x, axis)


def reduce_logsumexp(x: Tensor, *, axis: Axis) -> Tensor:
    """``log(sum(exp(x)))`` of the valid values, without overflow; -inf for an empty sequence.

    >>> x = rfx.from_list([[1000.0], []])
    >>> reduce_logsumexp(x, axis=x.dim("time")).to_list()
    [1000.0, -inf]
    """
    return _reduce("reduce_logsumexp", "logsumexp", x, axis)


def _reduce_bool(op: str, mode: str, x: Tensor, axis: Axis) -> Tensor:
    if kind(op, check_tensor(op, "x", x)._dtype) != BOOL:
        raise TypeError(f"{op}: x must be bool, got {x._dtype}. Compare it, as in `x != 0`.")
    return _reduce(op, mode, x, axis)


def reduce_any(x: Tensor, *, axis: Axis) -> Tensor:
    """Whether any valid value is True; False for an empty sequence.

    >>> x = rfx.from_list([[1, 5], [], [2]])
    >>> reduce_any(x > 4, axis=x.dim("time")).to_list()
    [True, False, False]
    """
    return _reduce_bool("reduce_any", "max", x, axis)


def reduce_all(x: Tensor, *, axis: Axis) -> Tensor:
    """Whether all valid values are True; True for an empty sequence.

    >>> x = rfx.from_list([[1, 5], [], [2]])
    >>> reduce_all(x < 4, axis=x.dim("time")).to_list()
    [False, True, True]
    """
    return _reduce_bool("reduce_all", "min", x, axis)


def reduce_argmax(x: Tensor, *, axis: Axis) -> Tensor:
    """The first position of the largest valid value, as int64; NaN is largest, and an empty sequence gives 0.

    Over one Dim, that Dim is the result's ``sparse_dim``. Over several, positions count row-major through their
    extents, in the order given.

    >>> x = rfx.from_list([[1, 5, 5], [-2]])
    >>> reduce_argmax(x, axis=x.dim("time")).to_list()
    [1, 0]
    """
    op = "reduce_argmax"
    if isinstance(axis, (set, frozenset)) and len(axis) > 1:
        raise TypeError(f"{op}: positions count through the Dims in order, and a set has none. Pass a list.")
    axes = _axes(op, x, axis)
    dims, kept, at = x._dims, without(x._dims, axes), place(op, [x])
    check_closed(op, kept)
    backend, combine = at.backend, _combiner(at, dims, axes)
    raw, start = _ordered(op, backend, "max", backend.stop_gradient(at.raw(x)), x._dtype)
    raw = at.masked(raw, dims, start)
    if len(axes) > 1:  # padding may come first here, and must not win a tie
        best = backend.elementwise("eq", raw, at.arrange(combine("max", raw, start), kept, dims))
        best = backend.elementwise("or_", best, backend.elementwise("ne", raw, raw))
        raw, start = at.masked(backend.cast(best, "uint8"), dims, 0), 0
    raw = combine("argmax", raw, start) if axes else at.full(dims, 0, "int64")
    return make(raw, kept, backend, "int64", None, axes[0] if len(axes) == 1 else None)


def cumsum(x: Tensor, *, spatial_dim: Dim) -> Tensor:
    """The running sum of the valid values along a Dim. Bools and integers sum in int64.

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> cumsum(x, spatial_dim=x.dim("time")).to_list()
    [[1, 3, 6], [4]]
    """
    op = "cumsum"
    _axes(op, x, [spatial_dim])
    at = place(op, [x])
    dtype = _sum_dtype(op, x._dtype)
    raw = at.masked(at.backend.cast(at.raw(x), accumulator(op, x._dtype)), x._dims, None)
    raw = at.backend.cast(at.backend.cumsum(raw, x._dims.index(spatial_dim)), dtype)
    return make(raw, x._dims, at.backend, dtype, None, None, x._feature)


def _normalize(op: str, x: Tensor, axis: Axis, log: bool) -> Tensor:
    axes = _axes(op, x, axis)
    dims, kept, at, dtype = x._dims, without(x._dims, axes), place(op, [x]), _float_dtype(op, x._dtype, False)
    backend, combine = at.backend, _combiner(at, dims, axes)
    raw = at.masked(backend.cast(at.raw(x), accumulator(op, dtype)), dims, -math.inf)
    raw = backend.elementwise("sub", raw, at.arrange(_peak(backend, raw, combine), kept, dims))
    weights = backend.elementwise("exp", raw)
    total = combine("sum", weights, 0)
    total = at.arrange(backend.where(backend.elementwise("eq", total, 0.0), 1.0, total), kept, dims)
    if log:
        raw = backend.elementwise("sub", raw, backend.elementwise("log", total))
    else:
        raw = backend.elementwise("truediv", weights, total)
    return make(backend.cast(at.masked(raw, dims, None), dtype), dims, backend, dtype, None, None, x._feature, True)


def softmax(x: Tensor, *, axis: Axis) -> Tensor:
    """Softmax over the valid values of each sequence. The padding is zero, as is a sequence that is all -inf.

    >>> x = rfx.from_list([[0.0, 0.0], []])
    >>> softmax(x, axis=x.dim("time")).to_list()
    [[0.5, 0.5], []]
    """
    return _normalize("softmax", x, axis, False)


def log_softmax(x: Tensor, *, axis: Axis) -> Tensor:
    """The logarithm of :func:`softmax`, computed without overflow. The padding is zero.

    >>> x = rfx.from_list([[1000.0], []])
    >>> log_softmax(x, axis=x.dim("time")).to_list()
    [[0.0], []]
    """
    return _normalize("log_softmax", x, axis, True)
