"""The C kernels, on NumPy views of any backend's CPU arrays."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._backend import Array, Backend, Raw
from ._dim import Dim, extents
from ._tensor import Tensor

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


def take(backend: Backend, source: Array, axis: int, index: Array, shape: Sequence[int]) -> Array:
    """Gather along ``axis`` with indices for each entry of the axes before it. An index of -1 gives zeros."""
    result = backend.empty(shape, source.dtype)
    kernels.take(result, source, axis, np.ascontiguousarray(index), None, None, HOLES, threads(backend, result))
    return result


def add(backend: Backend, source: Array, index: Array, size: int) -> Array:
    """The gradient of ``take`` on a matrix of float32 or float64."""
    result = backend.empty((size, source.shape[1]), source.dtype)
    result.fill(0)
    kernels.add(result, np.require(source, requirements="CA"), np.ascontiguousarray(index), threads(backend, result))
    return result
