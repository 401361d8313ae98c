"""Tensor.unbind: the entries along a Dim, each without the padding that the others needed."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._backends import NUMPY
from ..._core.dim import Dim, full_dim, trusted_dim
from ..._core.padding import drop_padding_gradient, masked
from ..._core.structure import check_dims, check_has, describe, extents, has_padding, outer_first, without
from ..._core.tensor import Tensor, make

_OP = "unbind"
_REMEDY = "Call it eagerly, or take one entry with rfx.gather."


def unbind(x: Tensor, dim: Dim) -> tuple[Tensor, ...]:
    check_has(_OP, "x", x._dims, check_dims(_OP, [dim]))
    if dim._deps:
        raise ValueError(
            f"{_OP}: {describe([dim])} has another length for each of {describe(dim._deps)}. Unbind that first."
        )
    following = [other for other in outer_first(x._dims) if dim in outer_first(other._deps)]
    lengths = {other: lengths_on_the_host(_OP, other, _REMEDY) for other in following}
    count = dim._extent if dim._size is None else int(lengths_on_the_host(_OP, dim, _REMEDY)._raw)
    x, axis = drop_padding_gradient(_OP, x), x._dims.index(dim)
    backend, others = x._backend, without(x._dims, [dim])
    parts = backend._split_apart(backend._copy(x._raw), axis, [*[1] * count, dim._extent - count])
    results = []
    for number, raw in enumerate(parts[:count]):
        new = _dims_of_an_entry(dim, number, lengths)
        dims = tuple([new.get(other, other) for other in others])
        raw = backend.reshape(raw, extents(others))
        for place, other in enumerate(others):
            raw = backend.narrow(raw, place, new[other]._extent) if other in new else raw
        sparse = None if x._sparse == dim else new.get(x._sparse, x._sparse)
        feature = None if x._feature == dim else new.get(x._feature, x._feature)
        results.append(make(raw, dims, backend, x._dtype, name=x._name, sparse=sparse, feature=feature))
    return tuple(results)


def lengths_on_the_host(op: str, dim: Dim, remedy: str) -> Tensor:
    """With zeros in their own padding. This waits for a device, unless the host has them too."""
    size = masked(op, dim.get_size_tensor(), None)
    values = None if dim._mirror is None or has_padding(dim._deps) else dim._mirror.on_host()
    values = size._backend._values(size._raw) if values is None else values
    if values is None:
        raise ValueError(
            f"{op}: the lengths of {describe([dim])} are not known while the call is traced or captured. {remedy}"
        )
    return make(np.array(values, np.int64), size._dims, NUMPY, "int64")


def _dims_of_an_entry(dim: Dim, number: int, lengths: dict[Dim, Tensor]) -> dict[Any, Dim]:
    """A new Dim for each of those with ``lengths``, which are outermost first."""
    new: dict[Any, Dim] = {}
    for old, size in lengths.items():
        index = [number if dep == dim else slice(new[dep]._extent if dep in new else None) for dep in size._dims]
        own, deps = np.array(size._raw[tuple(index)]), [new.get(dep, dep) for dep in without(size._dims, [dim])]
        if deps:
            new[old] = trusted_dim(old._name, make(own, tuple(deps), NUMPY, "int64"), int(own.max(initial=0)), False)
        else:
            new[old] = full_dim(old._name, int(own), NUMPY)
    return new
