"""Moving rows by a flat index: the portable way, which every op can fall back on."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from . import _native
from ._backend import Backend, Number, Raw, Size
from ._dim import Dim
from ._dims import extents, volume, without
from ._place import Place
from ._tensor import Tensor

NO_HOLES, FEW_HOLES, MANY_HOLES = range(3)


def take_rows(at: Place, rows: Raw, index: Raw, holes: int, fill: Number | None = None) -> Raw:
    """``rows[index]`` of a matrix at this place. If there may be ``holes``, an index of -1 gives ``fill``."""
    backend = at.backend
    if isinstance(index, np.ndarray) and not backend.tracing():
        memory = _native.view(backend, rows) if fill is None else None
        dtype = backend.dtype(rows)
        if memory is not None and not backend.records_gradient(rows):
            return _take_natively(backend, rows, index)
        if memory is not None and dtype in ("float32", "float64"):
            size = len(memory)
            return backend.linear(
                rows, lambda raw: _take_natively(backend, raw, index), lambda raw: _add_rows(at, raw, index, size)
            )
        holes = holes if holes and (index < 0).any() else NO_HOLES
    index = backend.convert(index, at.like)
    if at.like is not None and fill is None and not backend.tracing() and not backend.records_gradient(rows):
        engine = None if _native.kernels is None else backend._device_kernels(rows)
        shape = (backend.shape(index)[0], backend.shape(rows)[1])
        taken = None if engine is None else engine.take(backend, rows, 0, shape, index, None, None, _native.HOLES)
        if taken is not None:
            return taken
    if holes == MANY_HOLES:
        return backend.spread_rows(rows, index, fill)
    return backend.take_rows(rows, index, holes != NO_HOLES, fill)


def _take_natively(backend: Backend, rows: Raw, index: Raw) -> Raw:
    memory: Raw = backend.view(rows)
    return _native.take_or_zero(backend, memory, 0, index, (len(index), memory.shape[1]), backend.dtype(rows))


def _add_rows(at: Place, rows: Raw, index: Raw, size: int) -> Raw:
    """The adjoint of ``take_rows`` with an index on the host."""
    backend = at.backend
    if _native.view(backend, rows) is None:
        spilled = backend.convert(np.where(index < 0, size, index), at.like)
        return backend.narrow(backend.scatter_rows("sum", rows, spilled, size + 1, 0), 0, size)

    def add(raw: Raw) -> Raw:
        memory: Raw = backend.view(raw)
        return backend.adopt(_native.add(backend, memory, index, size), backend.dtype(raw))

    if backend.records_gradient(rows):
        return backend.linear(rows, add, lambda raw: take_rows(at, raw, index, FEW_HOLES))
    return add(rows)


def take_vector(at: Place, vector: Raw, index: Raw, holes: bool = False, fill: Number | None = None) -> Raw:
    backend = at.backend
    column = backend.reshape(vector, [backend.shape(vector)[0], 1])
    return backend.reshape(backend.take_rows(column, index, holes, fill), backend.shape(index))


def take_positions(
    at: Place, x: Tensor, over: Sequence[Dim], into: Sequence[Dim], planner: Place, index: Raw, holes: int, fill: Raw
) -> Raw:
    """``[over..., rest...] -> [into..., rest...]``: each position of ``into`` names a flat position of ``over``.

    ``x`` may hold ``over`` in any order, or only in part. Then the index is translated, and the data is not copied.
    """
    own, rest = tuple([dim for dim in x._dims if dim in over]), without(x._dims, over)
    if own != tuple(over):
        numbers = planner.backend.reshape(planner.backend.arange(volume(own), planner.like), extents(own))
        numbers = planner.expand(planner.arrange(numbers, own, over), over)
        index = take_vector(planner, planner.backend.reshape(numbers, [volume(over)]), index, holes != NO_HOLES, -1)
    rows = at.backend.reshape(at.align(x, (*own, *rest)), [volume(own), volume(rest)])
    return at.backend.reshape(take_rows(at, rows, index, holes, fill), extents((*into, *rest)))


def resize(at: Place, raw: Raw, dims: Sequence[Dim], axis: int, extent: Size) -> Raw:
    """An array over ``dims``, with one axis cut or filled with zeros to a new extent."""
    backend, dim = at.backend, dims[axis]
    if backend.decide(extent == dim._extent):
        return raw
    if backend.decide(extent <= dim._extent):
        return backend.narrow(raw, axis, extent)
    others = without(dims, [dim])
    rows = backend.reshape(at.arrange(raw, dims, (dim, *others)), [dim._extent, volume(others)])
    index = backend.arange(extent, at.like)
    rows = backend.take_rows(rows, backend.where(index < dim._extent, index, -1), True, None)
    order = [*range(1, axis + 1), 0, *range(axis + 1, len(dims))]
    return backend.transpose(backend.reshape(rows, [extent, *extents(others)]), order)
