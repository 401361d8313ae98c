"""matmul: the framework's own product, with its axes found by Dim."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._backends import Array
from ..._backends.dtypes import promote, sum_dtype, working_dtype
from ..._core.call import Call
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
    extents,
    has_padding,
    union,
    volume,
    without,
)
from ..._core.tensor import Tensor, check_tensor, make
from ..._engines import adjoints
from ..._engines.axes import Axes
from ..._engines.portable import products
from .elementwise import records_gradient
from .operands import aligned

_OP = "matmul"


def matmul(a: Tensor, b: Tensor, *, reduce: Dim | Sequence[Dim]) -> Tensor:
    """The sum of `a * b` over the Dim or Dims `reduce`: `[B, T, F]` and `[B, U, F] -> [B, T, U]`.

    The other Dims that both have are batch Dims and come first, followed by those of `a` and those of `b`. Padding
    along `reduce` adds nothing. In eager NumPy and torch on the CPU, a large product of float32 or float64 also spends
    no work on padding, if the lengths vary along its batch Dims.

    Floats have the precision of the framework's own matrix product, which over 200,000 float32 values can be three
    digits. `reduce_sum` of `a * b` keeps them all.

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> rfx.matmul(x, x, reduce=x.dim("time")).to_list()
    [14, 16]
    """
    site, shared, rows, inner, columns, axes, transposed, dtype, ragged, feature, corners = _recipe(a, b, reduce)
    dims = shared + rows + columns
    call = Call(_OP, site, dims, dtype)
    backend, gradient = call.backend, records_gradient((a, b))
    groups, size = volume(shared), volume(inner)
    sizes = None
    if corners is not None and call.device is None and backend._multiplies_into(dtype):
        sizes = _sizes_of_runs(call, corners, groups, [volume(rows), size, volume(columns)])
    if sizes is None and (gradient or ragged):  # each operand meets the other's gradient, and 0 * NaN is NaN
        a, b = masked(_OP, a, None, None if gradient else ragged), masked(_OP, b, None, None if gradient else ragged)
    working = working_dtype(backend, dtype)
    first, second = [backend.cast(aligned(call, x, own, dtype, gradient), working) for x, own in zip((a, b), axes)]
    if transposed:
        second = backend.transpose(backend.reshape(second, [groups, volume(columns), size]), [0, 2, 1])
    else:
        second = backend.reshape(second, [groups, size, volume(columns)])
    first = backend.reshape(first, [groups, volume(rows), size])
    raw = backend.matmul(first, second) if sizes is None else adjoints.matmul(call.engine, first, second, sizes)
    raw = backend.reshape(raw if working == dtype else backend.cast(raw, dtype), extents(dims))
    y = make(raw, dims, backend, backend.dtype(raw), feature=feature)  # autocast may narrow it
    return drop_padding_gradient(_OP, y) if sizes is None else y


def _sizes_of_runs(call: Call, corners: Sequence[Frame | None], groups: int, whole: list[int]) -> Array | None:
    """The sizes for ``Engine.matmul``, or None if one product with all the padding takes less time."""
    frames = [frame for frame in corners if frame is not None]
    runs = volume(frames[0].dims[:-1])
    if not products.could_gain(runs, groups * math.prod(whole)):
        return None
    sizes = np.full((runs, 3), whole)
    for column, frame in enumerate(corners):
        if frame is not None:
            lines = call.plan(frame)
            sizes[:, column] = lines.backend.to_numpy(lines.lengths()).ravel() * (whole[column] // lines.width)
    padding = groups * (math.prod(whole) - sizes.prod(1, dtype=np.float64).mean())
    return sizes if products.could_gain(runs, padding) else None


def _corners(shared: tuple[Dim, ...], sides: Sequence[tuple[Dim, ...]]) -> tuple[Frame | None, ...] | None:
    """If all that is valid of each matrix is its first rows and columns: the frame of the lengths of each side."""
    ragged = [side[0] for side in sides if side and side[0]._padded]
    needed = union(*[dim._deps for dim in ragged])
    if not ragged or without(needed, shared) or any([has_padding(dims) for dims in (shared, *[s[1:] for s in sides])]):
        return None
    outer = shared[: max([shared.index(dim) + 1 for dim in needed] + [0])]
    return tuple([frame_of(outer, side[:1]) if has_padding(side) else None for side in sides])


class _Product(NamedTuple):
    site: Site
    shared: tuple[Dim, ...]
    rows: tuple[Dim, ...]
    inner: tuple[Dim, ...]
    columns: tuple[Dim, ...]
    axes: tuple[Axes, Axes]
    transposed: bool  # b has its inner Dims last, and as a matrix is transposed without a copy
    dtype: str
    ragged: tuple[Dim, ...]  # those of `inner` that have padding
    feature: Dim | None
    corners: tuple[Frame | None, ...] | None


@recipe
def _recipe(a: Tensor, b: Tensor, reduce: Any) -> _Product:
    inner = check_dims(_OP, reduce)
    check_has(_OP, "a", check_tensor(_OP, "a", a)._dims, inner)
    check_has(_OP, "b", check_tensor(_OP, "b", b)._dims, inner)
    rows, columns = without(a._dims, b._dims), without(b._dims, a._dims)
    shared = without(a._dims, rows + inner)
    dims = check_dims(_OP, shared + rows + columns)
    check_closed(_OP, dims)
    dtype, transposed = promote(_OP, a._dtype, b._dtype), len(b._dims) > 0 and b._dims[-1] in inner
    features = [x._feature for x in (b, a) if x._feature is not None and x._feature in dims]
    return _Product(
        site_of(_OP, [a, b]),
        shared,
        rows,
        inner,
        columns,
        (
            axes_of(a._dims, shared + rows + inner),
            axes_of(b._dims, shared + columns + inner if transposed else shared + inner + columns),
        ),
        transposed,
        sum_dtype(_OP, dtype),
        tuple([dim for dim in inner if dim._padded]),
        features[0] if features else None,
        _corners(shared, (rows, inner, columns)),
    )
