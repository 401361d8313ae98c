"""The pickle format of Dims, Tensors and TensorDicts.

Users' pickles name ``rfx._stored.load``, so it never moves, and it reads every version that was ever written.
"""

from __future__ import annotations

from typing import Any

from ._backends import NUMPY
from ._core.dim import Dim, full_dim
from ._core.tensor import Tensor
from ._core.tensor_dict import TensorDict

_VERSION = 1


def store_dim(dim: Dim) -> tuple[Any, ...]:
    if dim._static or dim._size is not None:
        size = dim._extent if dim._static else dim._size
        return load, (_VERSION, "dim", size, dim._name, dim.capacity)
    return load, (_VERSION, "full_dim", dim._extent, dim._name, dim._capped)


def store_tensor(x: Tensor) -> tuple[Any, ...]:
    return load, (_VERSION, "tensor", x._name, x._dims, x._raw, x._sparse, x._feature)


def store_tensor_dict(batch: TensorDict) -> tuple[Any, ...]:
    return load, (_VERSION, "tensor_dict", dict(batch), dict(batch.meta))


def load(version: int, kind: str, *fields: Any) -> Any:
    if version > _VERSION:
        raise ValueError(f"This pickle has format {version}, but this rfx reads up to {_VERSION}. Upgrade rfx.")
    if kind == "dim":
        size, name, capacity = fields
        return Dim(size, name=name, capacity=capacity)
    if kind == "full_dim":
        extent, name, capped = fields
        return full_dim(name, extent, NUMPY, capped)
    if kind == "tensor":
        name, dims, raw, sparse_dim, feature_dim = fields
        return Tensor(name, dims, raw_tensor=raw, sparse_dim=sparse_dim, feature_dim=feature_dim)
    entries, meta = fields
    return TensorDict(entries, meta=meta)
