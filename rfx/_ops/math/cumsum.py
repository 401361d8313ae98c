"""cumsum: running sums, from either end, and with a discount."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._backends.dtypes import as_number, float_dtype, sum_dtype
from ..._core.call import Call
from ..._core.dim import Dim
from ..._core.padding import masked
from ..._core.tensor import Tensor, check_tensor, type_name
from ..._engines import adjoints
from ..._engines.axes import restored
from ..._engines.plans import Lines, Packed, Scan
from ..packing.packing import Packing
from ..packing.within import rows_recipe
from .along import along_recipe
from .elementwise import as_dtype

_OP = "cumsum"


def cumsum(
    x: Tensor,
    *,
    axis: Dim | Packing | None = None,
    reverse: bool = False,
    discount: float = 1,
    spatial_dim: Dim | Packing | None = None,
) -> Tensor:
    """The running sum along each sequence: `y[t] = x[t] + discount * y[t - 1]`. The Dims stay.

    With `reverse=True` it starts at each sequence's own end, and adds `discount * y[t + 1]`, which gives the returns of
    reinforcement learning. `discount` is a number from 0 to 1, and the sums keep their precision at any length. With a
    discount other than 1, bools and integers give float32. `spatial_dim` is another name for `axis`.

    >>> x = rfx.from_list([[1, 2, 4], [4]])
    >>> rfx.cumsum(x, axis=x.dim("time")).to_list()
    [[1, 3, 7], [4]]
    >>> rfx.cumsum(x, axis=x.dim("time"), reverse=True, discount=0.5).to_list()
    [[3.0, 4.0, 4.0], [4.0]]
    """
    if (axis is None) == (spatial_dim is None):
        raise TypeError(f"{_OP}: pass the Dim to sum along once, as axis or as spatial_dim.")
    along: Any = spatial_dim if axis is None else axis
    discount = _as_discount(discount)
    if discount != 1:
        x = as_dtype(x, float_dtype(_OP, check_tensor(_OP, "x", x)._dtype, True))
    if isinstance(along, Packing) and along._is_over_segment_ids(x):
        return along._via_packed_rows(_OP, x, lambda x: _summed(x, along, bool(reverse), discount))
    return _summed(x, along, bool(reverse), discount)


def _summed(x: Tensor, axis: Dim | Packing, backward: bool, discount: float) -> Tensor:
    rows: Lines | Packed
    if isinstance(axis, Packing):
        selection = axis._sequences(_OP)
        site, axes, carried, _ = rows_recipe(_OP, x, selection.outline)
        dtype, x = sum_dtype(_OP, x._dtype), masked(_OP, x, None, carried) if carried else x
        call, rows = selection.call_for(_OP, site, x._dims, dtype), selection.plan
    else:
        site, frame, axes, _, dtype, _, _ = along_recipe(_OP, "cumsum", x, [axis])
        call = Call(_OP, site, x._dims, dtype)
        rows = call.plan(frame)
    if discount == 0:  # as a factor, it would turn an infinite sum into NaN
        return masked(_OP, x, None)
    raw = adjoints.move(call.engine, "scan", Scan(rows, backward, discount), call.raw(x), axes=axes)
    return call.tensor(restored(call.backend, raw, axes), x._dims, dtype, feature=x._feature)


def _as_discount(value: Any) -> float:
    number = as_number(value[()] if type(value) is np.ndarray else value)
    if number is None or isinstance(number, complex):
        raise TypeError(
            f"{_OP}: discount must be one Python or NumPy number, got {type_name(value)}. It cannot be traced, so "
            "close over it in a compiled function. To end a sum early, make each episode a sequence of a Packing."
        )
    if not 0 <= number <= 1:
        raise ValueError(f"{_OP}: discount is {number}, but must be from 0 to 1.")
    return float(number)
