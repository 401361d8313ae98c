"""The C kernels, on NumPy views of any backend's CPU arrays."""

from __future__ import annotations

import importlib
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._backend import NUMPY, Array, Backend, Number, Raw
from ._dim import Dim
from ._dims import extents
from ._tensor import Tensor

Layout = tuple[int, tuple[int, ...]]  # the axis along which rows move, and the shape
STRICT, CLIP, HOLES = range(3)  # what the take kernel does with an index that is out of range
MAPPED_BYTES = 1 << 25  # malloc takes more than this from the system, whose pages are zero already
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


def threads(backend: Backend, result: Raw) -> int:
    """The count as the kernels take it: negative, to borrow the framework's OpenMP threads."""
    return 1 if result.nbytes < _THREADED_BYTES else -backend.threads() if backend._openmp else backend.threads()


def empty(backend: Backend, shape: tuple[int, ...], like: Raw, zeroed: bool = False) -> Raw:
    """Memory for a result, of the same kind as the memory ``like`` that a backend has lent."""
    return backend.empty(shape, like.dtype, zeroed) if type(like) is np.ndarray else kernels.empty(shape, like, zeroed)


def item(backend: Backend, value: Number | None, dtype: str) -> Array | None:
    """The bytes of one value, for a kernel to fill with."""
    return None if value is None else backend.view(backend.full((), value, dtype, None))


def adopt(backend: Backend, result: Raw, dtype: str) -> Raw:
    return backend.adopt(result, dtype) if backend is not NUMPY and type(result) is np.ndarray else result


class Runs:
    """For each line of ``width`` positions, where its selected rows lie among the packed rows of its group."""

    __slots__ = ("_runs", "_totals", "_mask", "_width", "_largest")

    def __init__(
        self, backend: Any, like: Raw, lengths: Raw | None, mask: Raw | None, groups: int, lines: int, width: int
    ) -> None:
        """``backend`` and ``like`` say where the data is, which matters to the subclass for a device."""
        self._runs = bytearray(16 * lines)  # made in a third of the time of a NumPy array
        self._totals = bytearray(8 * groups)
        self._mask = mask
        self._width = width
        self._largest: int = kernels.plan(self._runs, self._totals, lengths, mask, width)
        if self._largest < 0:
            raise ValueError("A length is out of range.")

    @property
    def runs(self) -> Array:
        """The start and the count of each line."""
        return np.frombuffer(self._runs, np.int64).reshape(-1, 2)

    @property
    def totals(self) -> Array:
        return np.frombuffer(self._totals, np.int64)

    def extent(self) -> int:
        """The largest total."""
        return self._largest

    def sizes(self, home: Backend, shape: list[int]) -> Raw:
        """The totals as an array of that backend."""
        totals = home.empty(shape, np.dtype(np.int64))
        totals.ravel()[:] = self.totals
        return adopt(home, totals, "int64")

    def fits(self, backend: Backend, sizes: Raw | None, extent: int) -> bool:
        """Whether the totals are these sizes, or without sizes, the extent."""
        if sizes is None:
            return self._largest == extent
        values = sizes if type(sizes) is np.ndarray else backend.view(sizes)
        return values is not None and self._largest <= extent and values.astype(np.int64).tobytes() == self._totals

    def move(
        self, backend: Backend, source: Raw, packing: bool, axis: int, shape: tuple[int, ...], extent: int, fill: Raw
    ) -> Raw:
        """Pack the lines along ``axis`` into ``extent`` rows per group, or pad the rows along it into lines."""
        zeroed = fill is None and not packing and math.prod(shape) * source.itemsize > MAPPED_BYTES
        result, fill = empty(backend, shape, source, zeroed), False if zeroed else fill
        kernel, size = (kernels.pack, extent) if packing else (kernels.pad, self._width)
        kernel(result, source, axis, size, self._runs, self._totals, self._mask, fill, threads(backend, result))
        return result

    def index(self, packing: bool, extent: int) -> Array:
        """For each row that ``move`` writes, the flat row that it reads, or -1."""
        padded, packed = (len(self.runs), self._width), (len(self.totals), extent)
        source, result = (padded, packed) if packing else (packed, padded)
        numbers = np.arange(math.prod(source)).reshape(source)
        return self.move(NUMPY, numbers, packing, 1, (math.prod(result),), extent, np.array(-1))

    def _lend(self, backend: Backend, raw: Raw) -> Raw | None:
        return backend.lend(raw)

    def frozen(self, backend: Backend) -> Runs:
        """These runs with their own copy of the mask, so that overwriting it does not change a later gradient."""
        if self._mask is not None:
            self._mask = np.array(self._mask if type(self._mask) is np.ndarray else backend.view(self._mask))
        return self

    def differentiable(
        self, backend: Backend, raw: Raw, dtype: str, packing: bool, source: Layout, result: Layout, fill: Raw = None
    ) -> Raw:
        """``move`` on a backend's array, with the opposite move as its gradient."""
        (axis, have), (other, shape) = source, result
        memory, extent = (
            None if backend.tracing() else self._lend(backend, raw),
            shape[other] if packing else have[axis],
        )
        if memory is None:  # a gradient that is itself being traced or batched
            rows = backend.reshape(raw, [math.prod(have[: axis + 1]), math.prod(have[axis + 1 :])])
            rows = backend.take_rows(rows, backend.convert(self.index(packing, extent), raw), True, None)
            return backend.reshape(rows, shape)

        def forward(raw: Raw) -> Raw:
            return adopt(backend, self.move(backend, memory, packing, axis, shape, extent, fill), dtype)

        if not backend.records_gradient(raw):
            return forward(raw)
        return backend.linear(
            raw, forward, lambda g: self.differentiable(backend, g, dtype, not packing, result, source)
        )


def take(
    backend: Backend, source: Raw, axis: int, shape: tuple[int, ...], index: Raw, limits: Raw, counts: Raw, mode: int
) -> Raw | None:
    """Gather along ``axis``, with indices for each entry of the axes before it. None if an index is refused."""
    result = empty(backend, shape, source)
    return None if kernels.take(result, source, axis, index, limits, counts, mode, threads(backend, result)) else result


def take_or_zero(backend: Backend, source: Array, axis: int, index: Array, shape: Sequence[int], dtype: str) -> Raw:
    """``take`` as an array of the backend, with zeros for an index of -1."""
    result = take(backend, source, axis, tuple(shape), np.ascontiguousarray(index), None, None, HOLES)
    return adopt(backend, result, dtype)


def add(backend: Backend, source: Array, index: Array, size: int) -> Array:
    """The gradient of ``take`` on a matrix of float32 or float64."""
    result = backend.empty((size, source.shape[1]), source.dtype, zeroed=True)
    kernels.add(
        result, np.require(source, requirements=["C", "A"]), np.ascontiguousarray(index), threads(backend, result)
    )
    return result
