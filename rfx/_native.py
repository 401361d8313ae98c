"""The C kernels, on NumPy views of any backend's CPU arrays."""

from __future__ import annotations

import importlib
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._backend import NUMPY, Array, Backend, Raw
from ._dim import Dim, extents
from ._tensor import Tensor

Layout = tuple[int, tuple[int, ...]]  # the axis along which rows move, and the shape
STRICT, CLIP, HOLES = range(3)  # what the take kernel does with an index that is out of range
_THREADED_BYTES = 1 << 21  # below this, asking the framework for its thread count is not worth the time


def _load() -> tuple[Any, str]:
    if os.environ.get("RFX_NATIVE") == "0":
        return None, "off (RFX_NATIVE=0)"
    try:
        return importlib.import_module("rfx._kernels"), "on"
    except ImportError as error:
        return None, f"off (not built: {error}; reinstall with a C compiler)"


kernels, _status = _load()


def show_config() -> None:
    """Print rfx's version, and whether the native kernels move the rows of eager CPU arrays."""
    from . import __version__

    print(f"rfx {__version__}\nnative kernels: {_status}")


def view(backend: Backend, raw: Raw) -> Array | None:
    """The array's memory, if the kernels can move it."""
    array = None if kernels is None else backend.view(raw)
    return None if array is None or array.dtype.hasobject else array


def strided(array: Array, x: Tensor, dims: Sequence[Dim]) -> Array:
    """A view of the memory of ``x`` with the axes ``dims``. Along one that ``x`` lacks, it stays in place."""
    if x._dims == dims:
        return array
    array = array.transpose([x._dims.index(dim) for dim in dims if dim in x._dims])
    if len(x._dims) == len(dims):
        return array
    return np.broadcast_to(array[tuple(slice(None) if dim in x._dims else None for dim in dims)], extents(dims))


def threads(backend: Backend, result: Array) -> int:
    return 1 if result.nbytes < _THREADED_BYTES else backend.threads()


class Runs:
    """For each line of ``width`` positions, where its selected rows lie among the packed rows of its group."""

    __slots__ = ("runs", "totals", "mask", "width", "largest")

    def __init__(self, lengths: Array | None, mask: Array | None, groups: int, lines: int, width: int) -> None:
        self.runs = np.empty((lines, 2), np.int64)
        self.totals = np.empty(groups, np.int64)
        self.mask = mask
        self.width = width
        self.largest: int = kernels.plan(self.runs, self.totals, lengths, mask, width)

    def pack(self, backend: Backend, source: Array, axis: int, shape: Sequence[int], extent: int, fill: Any) -> Array:
        result = backend.empty(shape, source.dtype)
        kernels.pack(result, source, axis, extent, self.runs, self.totals, self.mask, fill, threads(backend, result))
        return result

    def pad(self, backend: Backend, source: Array, axis: int, shape: Sequence[int], fill: Any) -> Array:
        result = backend.empty(shape, source.dtype)
        kernels.pad(result, source, axis, self.width, self.runs, self.totals, self.mask, fill, threads(backend, result))
        return result

    def index(self, packing: bool, extent: int) -> Array:
        """For each row that ``pack`` or ``pad`` writes, the flat row that it reads, or -1."""
        groups, lines = len(self.totals), len(self.runs)
        if packing:
            numbers = np.arange(lines * self.width).reshape(lines, self.width)
            return self.pack(NUMPY, numbers, 1, [groups * extent], extent, np.array(-1))
        return self.pad(
            NUMPY, np.arange(groups * extent).reshape(groups, extent), 1, [lines * self.width], np.array(-1)
        )

    def frozen(self) -> Runs:
        """These runs with their own copy of the mask, so that overwriting it does not change a later gradient."""
        self.mask = None if self.mask is None else self.mask.copy()
        return self

    def move(self, backend: Backend, raw: Raw, packing: bool, source: Layout, result: Layout) -> Raw:
        """``pack`` or ``pad`` on a backend's array, with the opposite move as its gradient."""
        memory, extent = view(backend, raw), result[1][result[0]] if packing else source[1][source[0]]
        if memory is None:  # a gradient that is itself being traced or batched
            rows = backend.reshape(raw, [math.prod(source[1][: source[0] + 1]), math.prod(source[1][source[0] + 1 :])])
            rows = backend.take_rows(rows, backend.convert(self.index(packing, extent), None), True, None)
            return backend.reshape(rows, result[1])

        def forward(raw: Raw) -> Raw:
            if packing:
                return backend.adopt(self.pack(backend, memory, source[0], result[1], extent, None), backend.dtype(raw))
            return backend.adopt(self.pad(backend, memory, source[0], result[1], None), backend.dtype(raw))

        if not backend.records_gradient(raw):
            return forward(raw)
        return backend.linear(raw, forward, lambda raw: self.move(backend, raw, not packing, result, source))


def take(backend: Backend, source: Array, axis: int, index: Array, shape: Sequence[int]) -> Array:
    """Gather along ``axis`` with indices for each entry of the axes before it. An index of -1 gives zeros."""
    result = backend.empty(shape, source.dtype)
    kernels.take(result, source, axis, np.ascontiguousarray(index), None, None, HOLES, threads(backend, result))
    return result


def add(backend: Backend, source: Array, index: Array, size: int) -> Array:
    """The gradient of ``take`` on a matrix of float32 or float64."""
    result = backend.empty((size, source.shape[1]), source.dtype)
    result.fill(0)
    kernels.add(result, np.require(source, requirements=["C", "A"]), np.ascontiguousarray(index), threads(backend, result))
    return result
