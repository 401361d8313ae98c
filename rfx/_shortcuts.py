"""The moving ops on the common layouts, in few enough steps that a small batch beats hand-written code.

A shortcut takes one eager Tensor whose leading axes are the moved ones, and whose other Dims have no padding. For
anything else, and for any bad input, it returns None: the general path then does the work, or raises the error.
Every call counts here, so some helpers that the rest of rfx uses are written out.
"""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from . import _native
from ._backend import NUMPY, Backend, Raw
from ._dim import Dim, full_dim, trusted_dim
from ._dims import MAX_BYTES, MAX_RANK
from ._dtypes import KINDS, fit
from ._native import Runs, adopt
from ._tensor import Tensor, make

_MAX_LINES = 2**24
_REFUSALS = (ValueError, BufferError, RuntimeError)  # of an operand that is strided, out of range or on a device
_INTEGERS = ("int64", "int32")


def _engine(x: Any) -> tuple[Any, Raw]:
    """The module whose kernels move this Tensor, or None; and its array as they take it."""
    if type(x) is not Tensor or x._backend.tracing() or _native.kernels is None or x._dtype not in KINDS:
        return None, None
    memory = x._backend.lend(x._raw)
    return (x._backend._device_kernels(x._raw), x._raw) if memory is None else (_native, memory)


def _operand(x: Any, backend: Backend, memory: Raw, dims: tuple[Dim, ...], dtypes: tuple[str, ...]) -> Raw | None:
    """Lengths, indices or a mask for the kernels, if they have these Dims and mix with the data."""
    if type(x) is not Tensor or x._dims != dims or x._dtype not in dtypes:
        return None
    if x._backend is NUMPY or type(x._raw) is type(memory):
        return x._raw
    return backend.view(x._raw) if x._backend is backend else None


def _plan(engine: Any, backend: Backend, memory: Raw, dims: Any, mask: Any) -> tuple[Runs, tuple[Dim, ...], int] | None:
    """The runs, the padded Dims and how many of them stay, if each one's sizes are over all the Dims before it."""
    if (type(dims) is not list and type(dims) is not tuple) or not dims or type(last := dims[-1]) is not Dim:
        return None
    if mask is None:
        padded = last._deps + (last,)
    elif type(mask) is not Tensor or (mask := _operand(mask, backend, memory, padded := mask._dims, ("bool",))) is None:
        return None
    outer, kept, lengths = padded[:-1], len(padded) - len(dims), None
    if padded[kept:] != tuple(dims):
        return None
    if last._padded and (lengths := _operand(last._size, backend, memory, outer, _INTEGERS)) is None:
        return None
    groups = lines = 1
    depth = 0
    for dim in outer:
        lines *= dim._extent
        if dim._padded:
            sizes = _operand(dim._size, backend, memory, outer[:depth], _INTEGERS)
            if (
                depth < kept
                or lengths is None
                or sizes is None
                or (lengths := _nested(backend, lengths, sizes, dim)) is None
            ):
                return None
        if depth < kept:
            groups = lines
        depth += 1
    try:
        if lines <= _MAX_LINES:
            return engine.Runs(backend, memory, lengths, mask, groups, lines, last._extent), padded, kept
    except _REFUSALS:
        pass
    return None


def _nested(backend: Backend, lengths: Raw, sizes: Raw, dim: Dim) -> Raw | None:
    """The lengths with 0 for each line that is padding along an outer Dim."""
    lengths, sizes = [raw if type(raw) is np.ndarray else backend.view(raw) for raw in (lengths, sizes)]
    if lengths is None or sizes is None:
        return None
    valid = np.arange(dim._extent) < sizes[..., None]
    return lengths * valid.reshape(valid.shape + (1,) * (lengths.ndim - valid.ndim))


def _carry(rest: tuple[Dim, ...], others: tuple[Dim, ...], shape: list[int]) -> tuple[int, ...] | None:
    """The shape with the extents of ``rest`` added, if those Dims can stand beside the others as they are."""
    for dim in rest:
        if dim._padded:
            return None
        for other in others:
            if other._name == dim._name and (other is dim or dim._name is not None):
                return None
        shape.append(dim._extent)
    return tuple(shape) if len(shape) <= MAX_RANK and prod(shape) <= MAX_BYTES // 16 else None


def _result(x: Tensor, raw: Raw, dims: tuple[Dim, ...], rest: tuple[Dim, ...], zeroed: bool = True) -> Tensor:
    feature = x._feature if x._feature is not None and (x._feature in rest or x._feature in dims) else None
    return make(raw, dims + rest, x._backend, x._dtype, x._name, x._sparse, feature, zeroed)


def flatten_batch(x: Any, dims: Any, mask: Any, name: str) -> Any:
    """``select`` for ``[B, T] -> [N]`` with at most one feature Dim, on the CPU and without a gradient.

    By hand this is the single call ``x[mask]``, so here even the helpers above would cost too much.
    """
    if type(x) is not Tensor or type(dims) is not list or len(dims) != 2 or not 2 <= len(x._dims) <= 3:
        return None
    (batch, time), backend, raw, kernels, rest = dims, x._backend, x._raw, _native.kernels, x._dims[2:]
    if (
        backend.tracing()
        or kernels is None
        or x._dims[0] is not batch
        or x._dims[1] is not time
        or x._dtype not in KINDS
    ):
        return None
    sizes = time._size
    if batch._padded or sizes is None or sizes._dims != (batch,) or sizes._dtype not in _INTEGERS:
        return None
    if batch._name == name or time._name == name or (rest and (rest[0]._padded or rest[0]._name == name)):
        return None
    if sizes._backend is not backend or backend.lend(raw) is not raw or backend.records_gradient(raw):
        return None
    if mask is not None:
        if type(mask) is not Tensor or mask._dims != (batch, time) or mask._dtype != "bool":
            return None
        if mask._backend is not backend:
            return None
        mask = mask._raw
    runs, total = bytearray(16 * batch._extent), bytearray(8)
    try:
        extent = kernels.plan(runs, total, sizes._raw, mask, time._extent)
    except _REFUSALS:
        return None
    if extent < 0:
        return None
    shape = (extent, rest[0]._extent) if rest else (extent,)
    result = np.empty(shape, x._raw.dtype) if backend is NUMPY else kernels.empty(shape, raw)
    kernels.pack(result, raw, 1, extent, runs, total, mask, None, _native.threads(backend, result))
    new, feature = full_dim(name, extent, backend), rest[0] if rest and x._feature == rest[0] else None
    return make(result, (new, *rest), backend, x._dtype, x._name, x._sparse, feature, True), new


def select(x: Any, dims: Any, mask: Tensor | None, name: str) -> Any:
    engine, memory = _engine(x)
    if engine is None or (engine is not _native and x._backend.fixed_shapes(memory) is not None):
        return None
    if (plan := _plan(engine, x._backend, memory, dims, mask)) is None:
        return None
    runs, padded, kept = plan
    backend, count, gradient = x._backend, len(padded), x._backend.records_gradient(x._raw)
    if x._dims[:count] != padded:
        if gradient or count != 2 or x._dims[:2] != padded[::-1]:
            return None
        memory = memory.swapaxes(0, 1)
    rest, home = x._dims[count:], NUMPY if mask is None else mask._backend
    shape: list[int] = []
    for dim in padded:
        if dim._name == name:
            return None
        if dim._size is not None and dim._backend is not NUMPY:
            home = backend
        if len(shape) < kept:
            shape.append(dim._extent)
    extent = runs.extent()
    if kept:
        new = trusted_dim(name, make(runs.sizes(home, shape), padded[:kept], home, "int64"), extent, False)
    else:
        new = full_dim(name, extent, home)
    shape.append(extent)
    if (packed := _carry(rest, (new,), shape)) is None:
        return None
    if gradient:
        raw = runs.frozen(backend).differentiable(
            backend, x._raw, x._dtype, True, (count - 1, memory.shape), (kept, packed)
        )
    else:
        raw = adopt(backend, runs.move(backend, memory, True, count - 1, packed, extent, None), x._dtype)
    return _result(x, raw, padded[:kept] + (new,), rest), new


def scatter(op: str, x: Any, dims: Any, mask: Tensor | None, in_dim: Dim, value: Any) -> Any:
    engine, memory = _engine(x)
    zero = type(value) is int and value == 0
    if not zero and (engine is not _native or type(value) not in (int, float)):
        return None
    if engine is None or (plan := _plan(engine, x._backend, memory, dims, mask)) is None:
        return None
    runs, padded, kept = plan
    backend, rest, shape = x._backend, x._dims[kept + 1 :], []
    for dim in padded:
        shape.append(dim._extent)
    if x._dims[: kept + 1] != padded[:kept] + (in_dim,) or (full := _carry(rest, padded, shape)) is None:
        return None
    sizes = _operand(in_dim._size, backend, memory, padded[:kept], _INTEGERS) if in_dim._padded else None
    if (sizes is None and (kept or in_dim._padded)) or not runs.fits(backend, sizes, in_dim._extent):
        return None
    fill = None if zero else _native.item(backend, fit(op, value, x._dtype), x._dtype)
    if backend.records_gradient(x._raw):
        layouts = (kept, memory.shape), (len(padded) - 1, full)
        raw = runs.frozen(backend).differentiable(backend, x._raw, x._dtype, False, *layouts, fill)
    else:
        raw = adopt(backend, runs.move(backend, memory, False, kept, full, in_dim._extent, fill), x._dtype)
    return _result(x, raw, padded, rest, zero)


def gather(x: Any, indices: Any, axis: Any, clip: bool) -> Any:
    engine, memory = _engine(x)
    if engine is None or type(indices) is not Tensor or len(indices._dims) != 2:
        return None
    (batch, own), backend, rest = indices._dims, x._backend, x._dims[2:]
    if x._dims[:2] != (batch, axis) or batch._padded or backend.records_gradient(x._raw):
        return None
    shape = _carry(rest, indices._dims, [batch._extent, own._extent])
    index = _operand(indices, backend, memory, indices._dims, _INTEGERS)
    limits = _operand(axis._size, backend, memory, (batch,), _INTEGERS) if axis._padded else None
    counts = _operand(own._size, backend, memory, (batch,), _INTEGERS) if own._padded else None
    if shape is None or index is None or (limits is None and axis._padded) or (counts is None and own._padded):
        return None
    try:
        result = engine.take(backend, memory, 1, shape, index, limits, counts, _native.CLIP if clip else _native.STRICT)
    except _REFUSALS:
        return None
    return None if result is None else _result(x, adopt(backend, result, x._dtype), indices._dims, rest)
