"""Other forms of the same inputs: on another backend, with other padding, and one sequence at a time."""

from __future__ import annotations

import math
from typing import Any

from .._backends import NUMPY, Backend, Raw
from .._backends.dtypes import INT_RANGE, KINDS
from .._core.call import Call
from .._core.dim import Dim, full_dim, trusted_dim
from .._core.rebuild import rebuilder
from .._core.tensor import Tensor, make
from .._core.transfer import converted
from .._engines.choose import choose
from .._ops.carry import resize
from ._calls import map_leaves, matches

# NaN spreads through arithmetic, but a comparison hides it; so the extremes follow.
POISONS = ("NaN (or 1)", "the largest value", "the smallest value")
_MORE_PADDING = 2


def on_backend(backend: Backend, tree: Any) -> Any:
    def new_dim(dim: Dim, sizes: Tensor | None) -> Dim:
        if dim._static or (dim._backend is NUMPY and (sizes is None or sizes._dims == dim._deps)):
            return dim  # lengths on the host mix with every backend, so fn may use such a Dim from outside
        if sizes is None:
            return full_dim(dim._name, dim._extent, backend, dim._capped)
        return trusted_dim(dim._name, sizes, dim._extent, dim._capped)

    def new_tensor(x: Tensor, dims: tuple[Dim, ...]) -> Tensor:
        if x._backend is backend:
            return make(x._raw, dims, backend, x._dtype)
        return make(backend._copy(converted("rfx.testing", x, backend)), dims, backend, x._dtype)  # fn may overwrite it

    return map_leaves(rebuilder(new_dim, new_tensor), tree)


def _resized(x: Tensor, raw: Raw, dims: tuple[Dim, ...]) -> Tensor:
    """``raw``, an array like that of ``x``, cut or filled to the extents of ``dims``."""
    at = Call("rfx.testing", choose(x._backend, [raw]))
    for axis, dim in enumerate(dims):
        raw = resize(at, raw, [Dim(size) for size in x._backend.shape(raw)], axis, dim._extent)
    return make(raw, dims, x._backend, x._dtype)


def poisoned(tree: Any, poison: str) -> Any:
    def new_dim(dim: Dim, sizes: Tensor | None) -> Dim:
        if sizes is None or not dim._padded:
            return dim
        return trusted_dim(dim._name, sizes, dim._extent + _MORE_PADDING * bool(dim._deps), True)

    def new_tensor(x: Tensor, dims: tuple[Dim, ...]) -> Tensor:
        y = _resized(x, x._raw, dims)
        if x._dtype not in KINDS:
            return y
        low, high = (0, 1) if x._dtype == "bool" else INT_RANGE.get(x._dtype, (-math.inf, math.inf))
        high = min(high, 2**63 - 1) if isinstance(high, int) else high
        return y.copy_masked((math.nan if high == math.inf else 1, high, low)[POISONS.index(poison)])

    return map_leaves(rebuilder(new_dim, new_tensor), tree)


def one_sequence(tree: Any, batch: Dim | None, i: int) -> Any:
    def new_dim(dim: Dim, sizes: Tensor | None) -> Dim:
        if matches(dim, batch):
            return Dim(1, name=dim._name) if dim._static else full_dim(dim._name, 1, dim._backend, dim._capped)
        if sizes is None or not dim._deps:
            return dim
        return trusted_dim(dim._name, sizes, Dim(sizes)._extent, dim._capped)

    def new_tensor(x: Tensor, dims: tuple[Dim, ...]) -> Tensor:
        index = tuple(slice(i, i + 1) if matches(dim, batch) else slice(None) for dim in x._dims)
        return _resized(x, x._raw[index] if index else x._raw, dims)

    return map_leaves(rebuilder(new_dim, new_tensor), tree)
