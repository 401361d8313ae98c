"""A plan that the kernels have made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._backends import NUMPY, Array, Raw, Size
from ..plans import Layout, Lines
from . import loading

INT64 = np.dtype(np.int64)
_STARTS, _COUNTS, _LIMITS, _TOTALS, _MASK, _OFFSETS = range(6)  # as in csrc/plan.h


class NativeLines(Lines):
    """It shows its parts as NumPy arrays, so that every engine can use it."""

    backend, device, _shared = NUMPY, None, None

    def __init__(self, handle: Any, layout: Layout, whole: bool = False) -> None:
        self.handle, self._made, self._whole = handle, {}, whole
        self.shape, self.group_axes, self.widthless, _, _, _, longest_first = layout
        self.in_order = not longest_first

    def _column(self, which: int, shape: Sequence[int]) -> Array:
        return np.ndarray(shape, INT64, loading.kernels.column(self.handle, which))

    @property
    def sizes(self) -> Raw:
        return self._column(_LIMITS, [*self.outer, 1])

    @property
    def mask(self) -> Raw:
        mask = loading.kernels.column(self.handle, _MASK)
        return None if mask is None else np.ndarray([*self.outer, self.width], bool, mask)

    @property
    def masked(self) -> bool:
        return loading.kernels.has_mask(self.handle)

    @property
    def whole(self) -> bool:
        return self._whole

    def lengths(self) -> Raw:
        return self._column(_LIMITS, self.outer)

    def counts(self) -> Raw:
        return self._column(_COUNTS, self.flat_shape[:2])

    def starts(self) -> Raw:
        return self._column(_STARTS, self.flat_shape[:2])

    def offsets(self) -> Raw:
        return np.frombuffer(loading.kernels.column(self.handle, _OFFSETS), INT64)

    def totals(self) -> Raw:
        return self._column(_TOTALS, self.groups)

    def largest(self) -> Size:
        return loading.kernels.largest(self.handle)
