"""Reductions, which all ignore padding."""

from __future__ import annotations

from typing import Any

from ..._backends.dtypes import BOOL, FLOAT, kind
from ..._core.call import Call, call_at
from ..._core.dim import Dim
from ..._core.structure import describe, extents, has_padding, volume
from ..._core.tensor import Tensor, check_tensor, make
from ..._engines import adjoints
from ..._engines.portable.grouping import ordered
from ..._engines.portable.ordering import DESCENDING, NAN_FIRST
from ..indexing.order import first_in_order
from ..packing.packing import Packing, with_mask
from ..packing.within import reduced_within
from .along import Axis, along_recipe, dims_along
from .elementwise import as_dtype
from .functions import stop_gradient


def reduced(op: str, mode: str, x: Tensor, axis: Any, mask: Tensor | None = None) -> Tensor:
    packed = isinstance(axis, Packing)
    if packed and axis._is_over_segment_ids(x):
        return axis._via_packed_rows(op, x, lambda x: reduced(op, mode, x, axis, mask))
    if mask is not None:
        x, mask = with_mask(op, x, axis, mask)
    if packed:
        return reduced_within(op, mode, axis._sequences(op), x, mask)
    site, frame, axes, staying, dtype, sparse, feature = along_recipe(op, mode, x, axis)
    call = Call(op, site, staying, dtype)
    plan = call.plan(frame) if mask is None else call.engine.chosen(call.plan(frame), call.align(mask, x._dims), axes)
    raw = adjoints.reduce(call.engine, mode, plan, call.raw(x), axes)
    return make(raw, staying, call.backend, dtype, sparse=sparse, feature=feature)


def reduce_sum(x: Tensor, *, axis: Axis, mask: Tensor | None = None) -> Tensor:
    """The sum of the valid values: `[B, T, F] -> [B, F]`. It is 0 for an empty sequence.

    All reductions take these two arguments:

    - `axis` is a Dim or a list of Dims. It may also be a `Packing`: `x` is then its packed rows, and each sequence is
      reduced.
    - `mask` is a bool Tensor over any of the Dims of `x`, or of those that the Packing packs. What it leaves out counts
      as padding in this call, so it may be NaN and gets a gradient of zero. That cannot undo an infinite slope in an
      earlier op, such as an `exp` that overflows. Use `masked_select` before such an op.

    Sums and their gradients keep the precision of their dtype over millions of rows, also when compiled. The exceptions
    are on torch, where the fourth digit of a float32 sum may be off: for up to 65,536 values that are compiled or
    scattered on a GPU, and for more in an export with a dynamic length or on Apple's GPUs.

    >>> x = rfx.from_list([[1, 2, 3], [], [4]])
    >>> rfx.reduce_sum(x, axis=x.dim("time")).to_list()
    [6, 0, 4]
    >>> rfx.reduce_sum(x, axis=x.dim("time"), mask=x != 2).to_list()
    [4, 0, 4]
    """
    return reduced("reduce_sum", "sum", x, axis, mask)


def reduce_mean(x: Tensor, *, axis: Axis, mask: Tensor | None = None) -> Tensor:
    """The mean of the valid values: `[B, T, F] -> [B, F]`. It is 0 for an empty sequence.

    Over several Dims each valid value counts once, so a long sequence weighs more than a short one.

    >>> x = rfx.from_list([[1, 2, 3], [], [6]])
    >>> rfx.reduce_mean(x, axis=x.dim("time")).to_list(), rfx.reduce_mean(x, axis=x.dims).to_list()
    ([2.0, 0.0, 6.0], 3.0)
    """
    return reduced("reduce_mean", "mean", x, axis, mask)


def reduce_max(x: Tensor, *, axis: Axis, mask: Tensor | None = None) -> Tensor:
    """The largest valid value: `[B, T, F] -> [B, F]`. Ties share the gradient.

    An empty sequence gives -inf, or an integer dtype's minimum, and a valid NaN gives NaN. The gradient of a result
    that is not finite differs between compilers, so leave such values out with `mask`.

    >>> x = rfx.from_list([[-1.0, -2.0], []])
    >>> rfx.reduce_max(x, axis=x.dim("time")).to_list()
    [-1.0, -inf]
    """
    return reduced("reduce_max", "max", x, axis, mask)


def reduce_min(x: Tensor, *, axis: Axis, mask: Tensor | None = None) -> Tensor:
    """The smallest valid value: `[B, T, F] -> [B, F]`. Ties share the gradient.

    An empty sequence gives inf, or an integer dtype's maximum. Everything else is as in `reduce_max`.

    >>> x = rfx.from_list([[1.0, 2.0], []])
    >>> rfx.reduce_min(x, axis=x.dim("time")).to_list()
    [1.0, inf]
    """
    return reduced("reduce_min", "min", x, axis, mask)


def reduce_logsumexp(x: Tensor, *, axis: Axis, mask: Tensor | None = None) -> Tensor:
    """`log(sum(exp(x)))` of the valid values, without overflow: `[B, T] -> [B]`. It is -inf for an empty sequence.

    >>> x = rfx.from_list([[1000.0], []])
    >>> rfx.reduce_logsumexp(x, axis=x.dim("time")).to_list()
    [1000.0, -inf]
    """
    return reduced("reduce_logsumexp", "logsumexp", x, axis, mask)


def _reduce_bool(op: str, mode: str, x: Tensor, axis: Axis, mask: Tensor | None) -> Tensor:
    if kind(op, check_tensor(op, "x", x)._dtype) != BOOL:
        raise TypeError(f"{op}: x must be bool, got {x._dtype}. Compare it, as in `x != 0`.")
    return reduced(op, mode, x, axis, mask)


def reduce_any(x: Tensor, *, axis: Axis, mask: Tensor | None = None) -> Tensor:
    """Whether any valid value of a bool Tensor is True: `[B, T] -> [B]`. It is False for an empty sequence.

    >>> x = rfx.from_list([[1, 5], [], [2]])
    >>> rfx.reduce_any(x > 4, axis=x.dim("time")).to_list()
    [True, False, False]
    """
    return _reduce_bool("reduce_any", "max", x, axis, mask)


def reduce_all(x: Tensor, *, axis: Axis, mask: Tensor | None = None) -> Tensor:
    """Whether all valid values of a bool Tensor are True: `[B, T] -> [B]`. It is True for an empty sequence.

    >>> x = rfx.from_list([[1, 5], [], [2]])
    >>> rfx.reduce_all(x < 4, axis=x.dim("time")).to_list()
    [False, True, True]
    """
    return _reduce_bool("reduce_all", "min", x, axis, mask)


def reduce_argmax(x: Tensor, *, axis: Axis, mask: Tensor | None = None) -> Tensor:
    """The position of the first largest valid value, as int64: `[B, T] -> [B]`.

    NaN is largest, and an empty sequence gives 0. Over one Dim, that Dim is the result's `sparse_dim`. Over several,
    the position is a flat one in the order given, and only the first Dim may have padding. `top_k` takes any Dims.

    >>> x = rfx.from_list([[1, 5, 5], [-2]])
    >>> rfx.reduce_argmax(x, axis=x.dim("time")).to_list()
    [1, 0]
    """
    return _best_position("reduce_argmax", x, axis, mask, False)


def reduce_argmin(x: Tensor, *, axis: Axis, mask: Tensor | None = None) -> Tensor:
    """As `reduce_argmax`, for the smallest valid value. NaN wins here too, as it does in `reduce_min`.

    >>> x = rfx.from_list([[5, 1, 1], [2]])
    >>> rfx.reduce_argmin(x, axis=x.dim("time")).to_list()
    [1, 0]
    """
    return _best_position("reduce_argmin", x, axis, mask, True)


def _best_position(op: str, x: Tensor, axis: Axis, mask: Tensor | None, smallest: bool) -> Tensor:
    if isinstance(axis, (set, frozenset)) and len(axis) > 1:
        raise TypeError(f"{op}: positions count through the Dims in order, and a set has none. Pass a list.")
    axes: Any = (axis,) if isinstance(axis, (Dim, Packing)) else dims_along(op, x, axis)
    if isinstance(axis, Packing) and axis._is_over_segment_ids(x):
        return axis._via_packed_rows(op, x, lambda x: _best_position(op, x, axis, mask, smallest))
    if mask is not None:
        x, smallest = _is_best(op, x, axis if isinstance(axis, Packing) else axes, mask, smallest), False
    if len(axes) == 1:
        return first_in_order(op, x, axes[0], NAN_FIRST if smallest else DESCENDING)
    staying, at = along_recipe(op, "max", x, axes).staying, call_at(op, [x])
    if has_padding(axes[1:]):
        ranked = "x" if not smallest else "-x" if kind(op, x._dtype) == FLOAT else "~x"
        raise ValueError(
            f"{op}: a position that counts through {describe(axes)} would depend on the padding of "
            f"{describe([dim for dim in axes[1:] if dim._padded])}. Use top_k({ranked}, axis=[...], k=1), "
            "which gives a position along each Dim."
        )
    backend, dims, flat = at.backend, staying + axes, [*extents(staying), volume(axes)]
    mode = "min" if smallest else "max"
    raw, start = ordered(backend, mode, backend.stop_gradient(at.raw(x)))
    raw = at.arrange(at.masked(raw, x._dims, start), x._dims, dims)  # padding may come first, and must not win a tie
    best = at.arrange(backend.reduce(mode, backend.reshape(raw, flat), len(staying), start), staying, dims)
    best = backend.elementwise("or_", backend.elementwise("eq", raw, best), backend.elementwise("ne", raw, raw))
    best = backend.reshape(at.masked(backend.cast(best, "uint8"), dims, 0), flat)
    return make(backend.reduce("argmax", best, len(staying), 0), staying, backend, backend._index)


def _is_best(op: str, x: Tensor, axis: Any, mask: Tensor, smallest: bool) -> Tensor:
    """1 at the best values that the mask chooses, and else 0. No value could stand in for the others, and never win."""
    x, mask = with_mask(op, x, axis, mask)
    x = stop_gradient(x)
    best = reduced(op, "min" if smallest else "max", x, axis, mask)
    best = axis._beside_rows(best) if isinstance(axis, Packing) else best
    return as_dtype(((x == best) | (x != x)) & mask, "float32")
