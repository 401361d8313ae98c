"""moments: the mean and the variance."""

from __future__ import annotations

import math
from typing import Any

from ..._backends.dtypes import BITS, INT_RANGE, accumulator, as_number, float_dtype
from ..._core.call import call_at
from ..._core.dim import Dim
from ..._core.structure import check_dims, without
from ..._core.tensor import Tensor, check_tensor, type_name
from ..packing.packing import Packing, with_mask
from ..shape.dims import sequence_mask
from .along import Axis, dims_along
from .elementwise import as_dtype, binary, where
from .reduce import reduced

_OP = "moments"


def moments(x: Tensor, *, axis: Axis, mask: Tensor | None = None, correction: float = 0) -> tuple[Tensor, Tensor]:
    """The mean and the variance of the valid values: `[B, T] -> [B], [B]`. Both are 0 for an empty sequence.

    The squares are divided by the number of values minus `correction`. So the default gives the population variance,
    and 1 gives that of `torch.var`, but with 0 in place of NaN for a single value. `axis` and `mask` are as in
    `reduce_sum`.

    A large mean costs the variance no precision. The mean of equal values is exact, so they normalise to 0.

    >>> x = rfx.from_list([[1.0, 3.0], [], [5.0]])
    >>> [y.to_list() for y in rfx.moments(x, axis=x.dim("time"), correction=1)]
    [[2.0, 0.0, 5.0], [2.0, 0.0, 0.0]]
    """
    dtype, correction = float_dtype(_OP, check_tensor(_OP, "x", x)._dtype, False), _as_correction(correction)
    if isinstance(axis, Packing) and axis._is_over_segment_ids(x):
        return axis._via_packed_rows(_OP, x, lambda x: moments(x, axis=axis, mask=mask, correction=correction))
    if not isinstance(axis, (Dim, Packing)):
        axis = dims_along(_OP, x, axis)
    if mask is not None:
        x, mask = with_mask(_OP, x, axis, mask)
    floats = as_dtype(x, dtype)
    spread = _above_the_least(x, axis, mask) if x._dtype in INT_RANGE and BITS[x._dtype] > 16 else floats
    mean, variance = reduced(_OP, "centre", floats, axis, mask), reduced(_OP, "variance", spread, axis, mask)
    if correction == 0:
        return mean, variance
    count = reduced(_OP, "sum", as_dtype(_counted(floats, axis, mask), accumulator(_OP, dtype)), axis)
    return mean, as_dtype(variance * where(count > correction, count / (count - correction), 0), dtype)


def _counted(x: Tensor, axis: Axis, mask: Tensor | None) -> Tensor:
    """Whether each position along the axis counts, apart from padding."""
    dims = (*axis._selection.groups, axis.dim) if isinstance(axis, Packing) else check_dims(_OP, axis)
    if mask is None:
        return sequence_mask(dims, like=x)
    if without(dims, mask._dims):
        return binary("and_", sequence_mask(dims, like=x), mask, True)
    return call_at(_OP, [x, mask]).bring(mask)


def _as_correction(value: Any) -> float:
    number = as_number(value)
    if number is None or isinstance(number, complex):
        raise TypeError(f"{_OP}: correction must be a number, got {type_name(value)}.")
    if not 0 <= number < math.inf:
        raise ValueError(f"{_OP}: correction is {number}, but must be 0 or more. 1 gives the unbiased variance.")
    return float(number)


def _above_the_least(x: Tensor, axis: Axis, mask: Tensor | None) -> Tensor:
    """Integers less a constant for each sequence, as floats. Cast as they are, large ones would become equal."""

    def less_least(x: Tensor) -> Tensor:
        least = reduced(_OP, "min", x, axis, mask)
        return as_dtype(x - (axis._beside_rows(least) if isinstance(axis, Packing) else least), "float32")

    return less_least(x) if x._dtype.startswith("u") else less_least(x // 2) * 2 + x % 2  # halves cannot wrap around
