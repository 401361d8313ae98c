"""The part of the backend protocol by which kernels read and make a framework's arrays."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .arrays import Array, Raw
from .tracing import Tracing


class Memory(Tracing):
    """The defaults suit a framework whose ``view`` gives the memory of an array on the host."""

    _openmp = False  # the framework's own ops run on OpenMP's threads
    _exchanges = False  # the C kernels read and make its arrays as they are, without `lend` and `adopt`

    def lend(self, raw: Raw) -> Raw | None:
        """``view``, called only when not tracing; or the array itself, if it has DLPack's C exchange table."""
        return self.view(raw)

    def _lends(self, arrays: Sequence[Raw]) -> bool:
        """Whether the C kernels can read all of these arrays, each of which is NumPy's or this backend's."""
        if self.tracing():
            return False
        if not self._lends_converted and any([type(raw) is np.ndarray for raw in arrays]):
            return False
        memories = [raw if type(raw) is np.ndarray else self.lend(self.convert(raw, None)) for raw in arrays]
        return not any(raw is None or (type(raw) is np.ndarray and raw.dtype.hasobject) for raw in memories)

    @functools.cached_property
    def _lends_converted(self) -> bool:
        """Whether NumPy's arrays stay readable when they are converted. Asking for each one could cost a copy."""
        return self.lend(self.convert(np.zeros(1, np.float32), None)) is not None

    def _memory(self, raw: Raw) -> Raw:
        """``lend`` of an array that is known to allow it."""
        return self.lend(raw)

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any], zeroed: bool = False) -> Array:
        """Memory for a kernel to write its result to."""
        return np.zeros(shape, dtype) if zeroed else np.empty(shape, dtype)

    def adopt(self, array: Array, dtype: str) -> Raw:
        """The memory from ``empty`` as an array of this backend: the inverse of ``view``."""
        return self.convert(array, None)

    def threads(self) -> int:
        """How many threads the kernels may use."""
        return 1

    def _multiplies_into(self, dtype: str) -> bool:
        """Whether values can be read now, and ``_matmul_into`` gives for this dtype what ``matmul`` would."""
        return False

    def _matmul_into(self, a: Raw, b: Raw, result: Raw) -> None:
        """``matmul`` of slices, written to a slice. No gradient is being recorded."""
        raise NotImplementedError

    def _device_engine(self, like: Raw, arrays: Sequence[Raw]) -> Any:
        """An engine with kernels for the device of ``like`` that can read these arrays, or None."""
        return None
