"""What the ops share that compute along some Dims: their recipe."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._backends.dtypes import float_dtype, reduced_dtype, sum_dtype
from ..._core.dim import Dim
from ..._core.frames import Frame, frame_of
from ..._core.recipes import recipe
from ..._core.site import Site, site_of
from ..._core.structure import axes_of, check_closed, check_dims, check_has, outer_first, without
from ..._core.tensor import Tensor, check_tensor
from ..._engines.axes import Axes
from ..carry import feature_among
from ..packing.packing import Packing

Axis = Dim | Sequence[Dim] | Packing


class Along(NamedTuple):
    """What a recipe knows of an op along some Dims of a Tensor."""

    site: Site
    frame: Frame
    axes: Axes
    staying: tuple[Dim, ...]
    dtype: str
    sparse: Dim | None
    feature: Dim | None


def dims_along(op: str, x: Tensor, axis: Any) -> tuple[Dim, ...]:
    check_tensor(op, "x", x)
    axes = check_dims(op, list(axis) if isinstance(axis, (set, frozenset)) else axis)
    check_has(op, "x", x._dims, axes)
    return axes


@recipe
def along_recipe(op: str, mode: str, x: Tensor, axis: Any) -> Along:
    """The groups are the other Dims, up to the last that has to do with padding or comes before an axis."""
    axes = dims_along(op, x, axis)
    dims, staying = x._dims, without(x._dims, axes)
    if mode in ("softmax", "cumsum"):
        dtype = float_dtype(op, x._dtype, False) if mode == "softmax" else sum_dtype(op, x._dtype)
    else:
        check_closed(op, staying)
        dtype = x._dtype if mode in ("centre", "variance") else reduced_dtype(op, mode, x._dtype)
    needed = outer_first([dim for dim in dims if dim._padded or dim in axes])
    end = max([dims.index(dim) + 1 for dim in needed] + [0])
    groups = without(dims[:end], axes)
    inner = tuple([dim for dim in outer_first(without(dims[:end], groups)) if dim in axes])
    order = axes_of(dims, groups + inner + dims[end:])
    sparse = x._sparse if mode in ("max", "min") else None
    return Along(site_of(op, [x]), frame_of(groups, inner), order, staying, dtype, sparse, feature_among(x, staying))
