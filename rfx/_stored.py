"""The pickle format of Dims, Tensors, TensorDicts and Packings.

Users' pickles name ``rfx._stored.load``, so it never moves, and it reads every version that was ever written.
"""

from __future__ import annotations

from typing import Any

from ._backends import NUMPY
from ._core.dim import Dim, full_dim, static_dim
from ._core.row_order import remember_order
from ._core.tensor import Tensor
from ._core.tensor_dict import TensorDict
from ._ops.packing.packing import Packing, packing_from, parts_of

_VERSION = 2


def store_dim(dim: Dim) -> tuple[Any, ...]:
    if dim._origin is not None:
        return load, (_VERSION, "static_dim", dim._extent, dim._name, dim._origin)
    if dim._static or dim._size is not None:
        size = dim._extent if dim._static else dim._size
        return load, (_VERSION, "dim", size, dim._name, dim.capacity, dim._order, dim._total)
    return load, (_VERSION, "full_dim", dim._extent, dim._name, dim._capped, dim._order)


def store_tensor(x: Tensor) -> tuple[Any, ...]:
    return load, (_VERSION, "tensor", x._name, x._dims, x._raw, x._sparse, x._feature)


def store_tensor_dict(batch: TensorDict) -> tuple[Any, ...]:
    return load, (_VERSION, "tensor_dict", dict(batch), dict(batch.meta))


def store_packing(packing: Packing) -> tuple[Any, ...]:
    return load, (_VERSION, "packing", *parts_of(packing))


def load(version: int, kind: str, *fields: Any) -> Any:
    if version > _VERSION:
        raise ValueError(f"This pickle has format {version}, but this rfx reads up to {_VERSION}. Upgrade rfx.")
    if version == 1 and kind in ("dim", "full_dim"):
        fields = (*fields, None, None) if kind == "dim" else (*fields, None)  # no order of packed rows, and no total
    if kind == "dim":
        size, name, capacity, order, total = fields
        return remember_order(Dim(size, name=name, capacity=capacity, total=total), order)
    if kind == "full_dim":
        extent, name, capped, order = fields
        return remember_order(full_dim(name, extent, NUMPY, capped), order)
    if kind == "static_dim":
        extent, name, origin = fields
        return static_dim(name, extent, origin=origin)
    if kind == "tensor":
        name, dims, raw, sparse_dim, feature_dim = fields
        return Tensor(name, dims, raw_tensor=raw, sparse_dim=sparse_dim, feature_dim=feature_dim)
    if kind == "packing":
        return packing_from(*fields)
    entries, meta = fields
    return TensorDict(entries, meta=meta)
