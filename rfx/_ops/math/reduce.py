"""Reductions, cumsum and softmax, which all ignore padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._backends.dtypes import BITS, BOOL, FLOAT, INT_RANGE, accumulator, float_dtype, kind, reduced_dtype, sum_dtype
from ..._core.call import Call, call_at
from ..._core.dim import Dim
from ..._core.frames import Frame, frame_of
from ..._core.padding import drop_padding_gradient, masked
from ..._core.recipes import recipe
from ..._core.site import Site, site_of
from ..._core.structure import (
    axes_of,
    check_closed,
    check_dims,
    check_has,
    describe,
    extents,
    has_padding,
    outer_first,
    volume,
    without,
)
from ..._core.tensor import Tensor, check_tensor, make
from ..._engines import adjoints
from ..._engines.axes import Axes
from ..._engines.portable.grouping import ordered
from ..._engines.portable.ordering import DESCENDING, NAN_FIRST
from ..carry import feature_among
from ..indexing.order import first_in_order
from ..packing.packing import Packing
from ..packing.within import reduced_within, softmax_within, summed_within
from .elementwise import as_dtype

Axis = Dim | Sequence[Dim] | Packing


class _Along(NamedTuple):
    """What a recipe knows of an op along some Dims of a Tensor."""

    site: Site
    frame: Frame
    axes: Axes
    kept: tuple[Dim, ...]
    dtype: str
    sparse: Dim | None
    feature: Dim | None


def _axes(op: str, x: Tensor, axis: Any) -> tuple[Dim, ...]:
    check_tensor(op, "x", x)
    axes = check_dims(op, list(axis) if isinstance(axis, (set, frozenset)) else axis)
    check_has(op, "x", x._dims, axes)
    return axes


@recipe
def _recipe(op: str, mode: str, x: Tensor, axis: Any) -> _Along:
    """The groups are the other Dims, up to the last that has to do with padding or comes before an axis."""
    axes = _axes(op, x, axis)
    dims, kept = x._dims, without(x._dims, axes)
    if mode == "softmax":
        dtype = float_dtype(op, x._dtype, False)
    else:
        check_closed(op, kept)
        dtype = x._dtype if mode in ("centre", "variance") else reduced_dtype(op, mode, x._dtype)
    needed = outer_first([dim for dim in dims if dim._padded or dim in axes])
    end = max([dims.index(dim) + 1 for dim in needed] + [0])
    groups = without(dims[:end], axes)
    inner = tuple([dim for dim in outer_first(without(dims[:end], groups)) if dim in axes])
    order = axes_of(dims, groups + inner + dims[end:])
    sparse = x._sparse if mode in ("max", "min") else None
    return _Along(site_of(op, [x]), frame_of(groups, inner), order, kept, dtype, sparse, feature_among(x, kept))


def _reduce(op: str, mode: str, x: Tensor, axis: Any) -> Tensor:
    if isinstance(axis, Packing):
        return reduced_within(op, mode, axis._sequences(op), x)
    site, frame, axes, kept, dtype, sparse, feature = _recipe(op, mode, x, axis)
    call = Call(op, site, kept, dtype)
    raw = adjoints.reduce(call.engine, mode, call.plan(frame), call.raw(x), axes)
    return make(raw, kept, call.backend, dtype, sparse=sparse, feature=feature)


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
    sizes, in the order given, and only the first may have padding. :func:`top_k` takes any Dims.

    >>> x = rfx.from_list([[1, 5, 5], [-2]])
    >>> reduce_argmax(x, axis=x.dim("time")).to_list()
    [1, 0]
    """
    return _best_position("reduce_argmax", x, axis, False)


def reduce_argmin(x: Tensor, *, axis: Axis) -> Tensor:
    """As :func:`reduce_argmax`, for the smallest valid value. NaN wins here too, as it does in :func:`reduce_min`.

    >>> x = rfx.from_list([[5, 1, 1], [2]])
    >>> reduce_argmin(x, axis=x.dim("time")).to_list()
    [1, 0]
    """
    return _best_position("reduce_argmin", x, axis, True)


def _best_position(op: str, x: Tensor, axis: Axis, smallest: bool) -> Tensor:
    if isinstance(axis, (set, frozenset)) and len(axis) > 1:
        raise TypeError(f"{op}: positions count through the Dims in order, and a set has none. Pass a list.")
    axes: Any = (axis,) if isinstance(axis, (Dim, Packing)) else _axes(op, x, axis)
    if len(axes) == 1:
        return first_in_order(op, x, axes[0], NAN_FIRST if smallest else DESCENDING)
    kept, at = _recipe(op, "max", x, axes).kept, call_at(op, [x])
    if has_padding(axes[1:]):
        ranked = "x" if not smallest else "-x" if kind(op, x._dtype) == FLOAT else "~x"
        raise ValueError(
            f"{op}: a position that counts through {describe(axes)} would depend on the padding of "
            f"{describe([dim for dim in axes[1:] if dim._padded])}. Use top_k({ranked}, axis=[...], k=1), "
            "which gives a position along each Dim."
        )
    backend, dims, flat = at.backend, kept + axes, [*extents(kept), volume(axes)]
    mode = "min" if smallest else "max"
    raw, start = ordered(backend, mode, backend.stop_gradient(at.raw(x)))
    raw = at.arrange(at.masked(raw, x._dims, start), x._dims, dims)  # padding may come first, and must not win a tie
    best = at.arrange(backend.reduce(mode, backend.reshape(raw, flat), len(kept), start), kept, dims)
    best = backend.elementwise("or_", backend.elementwise("eq", raw, best), backend.elementwise("ne", raw, raw))
    best = backend.reshape(at.masked(backend.cast(best, "uint8"), dims, 0), flat)
    return make(backend.reduce("argmax", best, len(kept), 0), kept, backend, backend._index)


def moments(x: Tensor, *, axis: Axis) -> tuple[Tensor, Tensor]:
    """The mean and the population variance of the valid values; both 0 for an empty sequence.

    The variance is taken around the mean, so a large mean cancels none of its digits. Of equal values, the mean is
    exactly that value, so they normalise to 0.

    >>> x = rfx.from_list([[1.0, 3.0], [], [5.0]])
    >>> [y.to_list() for y in moments(x, axis=x.dim("time"))]
    [[2.0, 0.0, 5.0], [1.0, 0.0, 0.0]]
    """
    op = "moments"
    dtype = float_dtype(op, check_tensor(op, "x", x)._dtype, False)
    axis = axis if isinstance(axis, (Dim, Packing)) else _axes(op, x, axis)
    floats = as_dtype(x, dtype)
    spread = _above_the_least(op, x, axis) if x._dtype in INT_RANGE and BITS[x._dtype] > 16 else floats
    return _reduce(op, "centre", floats, axis), _reduce(op, "variance", spread, axis)


def _above_the_least(op: str, x: Tensor, axis: Axis) -> Tensor:
    """Integers less a constant for each sequence, as floats. Cast as they are, large ones would become equal."""

    def less_least(x: Tensor) -> Tensor:
        least = _reduce(op, "min", x, axis)
        return as_dtype(x - (axis.pack(least) if isinstance(axis, Packing) else least), "float32")

    return less_least(x) if x._dtype.startswith("u") else less_least(x // 2) * 2 + x % 2  # halves cannot wrap around


def cumsum(x: Tensor, *, axis: Dim | Packing | None = None, spatial_dim: Dim | Packing | None = None) -> Tensor:
    """The running sum of the valid values along a Dim. Bools and integers sum in int64.

    ``spatial_dim`` is another name for ``axis``.

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> cumsum(x, axis=x.dim("time")).to_list()
    [[1, 3, 6], [4]]
    """
    op = "cumsum"
    if (axis is None) == (spatial_dim is None):
        raise TypeError(f"{op}: pass the Dim to sum along once, as axis or as spatial_dim.")
    along: Any = spatial_dim if axis is None else axis
    if isinstance(along, Packing):
        return summed_within(op, along._sequences(op), x)
    _axes(op, x, [along])
    dtype, x = sum_dtype(op, x._dtype), masked(op, x, None)
    backend = x._backend
    raw = backend.cumsum(backend.cast(x._raw, accumulator(op, x._dtype)), x._dims.index(along))
    return drop_padding_gradient(op, make(backend.cast(raw, dtype), x._dims, backend, dtype, feature=x._feature))


def _normalize(op: str, x: Tensor, axis: Axis, log: bool) -> Tensor:
    if isinstance(axis, Packing):
        return softmax_within(op, log, axis._sequences(op), x)
    site, frame, axes, _, dtype, _, _ = _recipe(op, "softmax", x, axis)
    call = Call(op, site, x._dims, dtype)
    raw = adjoints.softmax(call.engine, log, call.plan(frame), call.raw(x), axes)
    return make(raw, x._dims, call.backend, dtype, feature=x._feature)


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
