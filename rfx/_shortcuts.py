"""The moving ops on the common layouts, in few enough steps that a small batch beats hand-written code.

A shortcut takes one CPU Tensor whose leading axes are the moved ones, and whose other Dims have no padding. For
anything else, and for any bad input, it returns None: the general path then does the work, or raises the error.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from . import _native
from ._backend import NUMPY, Array, Backend
from ._dim import MAX_BYTES, MAX_RANK, Dim, full_dim, trusted_dim
from ._native import Runs
from ._tensor import Tensor, make

_MAX_LINES = 2**24


def _array(x: Any, backend: Backend, dims: tuple[Dim, ...], dtypes: tuple[str, ...]) -> Array | None:
    """Lengths, indices or a mask as the kernels take them, if they have these Dims and mix with the backend."""
    if type(x) is not Tensor or x._dims != dims or x._dtype not in dtypes:
        return None
    array = x._raw if x._backend is NUMPY else backend.view(x._raw) if x._backend is backend else None
    return array if array is None or array.flags.c_contiguous else array.copy()


def _sizes(dim: Dim, backend: Backend, outer: tuple[Dim, ...]) -> Array | None:
    return _array(dim._size, backend, outer, ("int64", "int32"))


def _plan(backend: Backend, dims: Any, mask: Tensor | None) -> tuple[Runs, tuple[Dim, ...], int] | None:
    """The runs, the padded Dims and how many of them stay, if each one's sizes are over all the Dims before it."""
    if (type(dims) is not list and type(dims) is not tuple) or not dims or type(dims[-1]) is not Dim:
        return None
    last, chosen = dims[-1], None
    if mask is None:
        padded = (*last._deps, last)
    else:
        padded = mask._dims if type(mask) is Tensor else ()
        if (chosen := _array(mask, backend, padded, ("bool",))) is None:
            return None
    kept = len(padded) - len(dims)
    if padded[kept:] != tuple(dims):
        return None
    lengths = _sizes(last, backend, padded[:-1]) if last._padded else None
    if lengths is None and last._padded:
        return None
    groups = lines = 1
    for i, dim in enumerate(padded[:-1]):
        lines *= dim._extent
        if i < kept:
            groups = lines
        if dim._padded:
            if i < kept or lengths is None or (sizes := _sizes(dim, backend, padded[:i])) is None:
                return None
            valid = np.arange(dim._extent) < sizes[..., None]
            lengths = lengths * valid.reshape(valid.shape + (1,) * (lengths.ndim - valid.ndim))
    if lines > _MAX_LINES:
        return None
    runs = Runs(lengths, chosen, groups, lines, last._extent)
    return (runs, padded, kept) if runs.largest >= 0 else None


def _are_plain(rest: tuple[Dim, ...], others: tuple[Dim, ...]) -> bool:
    """Whether these Dims can be carried along as they are, beside the others."""
    for dim in rest:
        if dim._padded:
            return False
        for other in others:
            if other._name == dim._name and (other is dim or dim._name is not None):
                return False
    return len(rest) + len(others) <= MAX_RANK


def _memory(x: Any) -> Array | None:
    return _native.view(x._backend, x._raw) if type(x) is Tensor else None


def select(x: Any, dims: Any, mask: Tensor | None, name: str) -> tuple[Tensor, Dim] | None:
    if (memory := _memory(x)) is None or (plan := _plan(x._backend, dims, mask)) is None:
        return None
    (runs, padded, kept), backend, raw = plan, x._backend, x._raw
    count, gradient = len(padded), backend.records_gradient(raw)
    if x._dims[:count] != padded:
        if gradient or count != 2 or x._dims[:2] != padded[::-1]:
            return None
        memory = memory.swapaxes(0, 1)
    for dim in x._dims:
        if dim._name == name:
            return None
    rest = x._dims[count:]
    if not _are_plain(rest, ()):
        return None
    home = NUMPY if mask is None else mask._backend
    for dim in padded:
        if dim._size is not None and dim._backend is not NUMPY:
            home = backend
    if kept:
        totals = home.empty(memory.shape[:kept], runs.totals.dtype)
        totals.ravel()[:] = runs.totals
        new = trusted_dim(name, make(home.adopt(totals, "int64"), padded[:kept], home, "int64"), runs.largest, False)
    else:
        new = full_dim(name, runs.largest, home)
    shape = (*memory.shape[:kept], runs.largest, *memory.shape[count:])
    if gradient:
        raw = runs.frozen().move(backend, raw, True, (count - 1, memory.shape), (kept, shape))
    else:
        raw = backend.adopt(runs.pack(backend, memory, count - 1, shape, runs.largest, None), x._dtype)
    feature = x._feature if x._feature is not None and x._feature in rest else None
    return make(raw, (*padded[:kept], new, *rest), backend, x._dtype, x._name, x._sparse, feature, True), new


def scatter(x: Any, dims: Any, mask: Tensor | None, in_dim: Dim) -> Any:
    if (memory := _memory(x)) is None or (plan := _plan(x._backend, dims, mask)) is None:
        return None
    (runs, padded, kept), backend, raw = plan, x._backend, x._raw
    rest = x._dims[kept + 1 :]
    if x._dims[: kept + 1] != (*padded[:kept], in_dim) or not _are_plain(rest, padded):
        return None
    if kept:
        sizes = _sizes(in_dim, backend, padded[:kept])
        if sizes is None or sizes.astype(np.int64, copy=False).tobytes() != runs.totals.tobytes():
            return None
    elif in_dim._padded or in_dim._extent != runs.largest:
        return None
    shape = (*[dim._extent for dim in padded], *memory.shape[kept + 1 :])
    if runs.largest > in_dim._extent or math.prod(shape) * memory.itemsize > MAX_BYTES:
        return None
    if backend.records_gradient(raw):
        raw = runs.frozen().move(backend, raw, False, (kept, memory.shape), (len(padded) - 1, shape))
    else:
        raw = backend.adopt(runs.pad(backend, memory, kept, shape, None), x._dtype)
    feature = x._feature if x._feature is not None and x._feature in rest else None
    return make(raw, padded + rest, backend, x._dtype, x._name, x._sparse, feature, True)


def gather(x: Any, indices: Any, axis: Any, clip: bool) -> Any:
    if (memory := _memory(x)) is None or type(indices) is not Tensor or len(indices._dims) != 2:
        return None
    (batch, own), backend, rest = indices._dims, x._backend, x._dims[2:]
    if x._dims[:2] != (batch, axis):
        if x._dims[:2] != (axis, batch):
            return None
        memory = memory.swapaxes(0, 1)
    if batch._padded or not _are_plain(rest, indices._dims) or backend.records_gradient(x._raw):
        return None
    index = _array(indices, backend, indices._dims, ("int64", "int32"))
    limits = _sizes(axis, backend, (batch,)) if axis._padded else None
    counts = _sizes(own, backend, (batch,)) if own._padded else None
    if index is None or (limits is None and axis._padded) or (counts is None and own._padded):
        return None
    shape = index.shape + memory.shape[2:]
    if math.prod(shape) * memory.itemsize > MAX_BYTES:
        return None
    result = backend.empty(shape, memory.dtype)
    mode = _native.CLIP if clip else _native.STRICT
    if _native.kernels.take(result, memory, 1, index, limits, counts, mode, _native.threads(backend, result)):
        return None
    feature = x._feature if x._feature is not None and x._feature in rest else None
    y = make(
        backend.adopt(result, x._dtype), indices._dims + rest, backend, x._dtype, x._name, x._sparse, feature, True
    )
    return y if x._dims[0] == batch else y.copy_transpose((own, batch, *rest))
