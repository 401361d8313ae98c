"""The plan of a time-major order that is mostly padding. As a mask, it would take a byte for each padded position."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._backends import NUMPY, Array, Raw, Size
from .interface import SPARSE, Engine
from .lines import Bound, Lines, arranged, product


def sparse_plan(engine: Engine, shape: list[Size], bounds: Sequence[Bound]) -> Lines | None:
    """For all of ``[time, sequences...]``, if the host can read the lengths and they leave most of it empty."""
    if len(bounds) != 1 or bounds[0][0] != 0:
        return None
    _, raw, axes = bounds[0]
    views = engine._on_host([raw], shape)
    if views is None:
        return None
    sizes = np.broadcast_to(arranged(NUMPY, views[0], axes), [1, *shape[1:]]).astype(np.int64).ravel()
    return TimeMajor(shape, sizes) if product(shape) > SPARSE * int(sizes.sum()) else None


class TimeMajor(Lines):
    """Its indices come from the sequences' ``sizes``. The mask is made only for what is as large as it is."""

    __slots__ = ("_sizes",)

    def __init__(self, shape: list[Size], sizes: Array) -> None:
        self.backend, self.like, self.shape, self.kept, self.unit, self.in_order = NUMPY, None, shape, 0, False, True
        self._lengths = self._inside = self._starts = None
        self._sizes, self._known = sizes, {}

    @property
    def _mask(self) -> Raw:
        return self._once("mask", lambda: self.positions_along(0) < self._sizes.reshape(self.shape[1:]))

    @property
    def masked(self) -> bool:
        return True

    def totals(self) -> Raw:
        return np.asarray(self._sizes.sum())

    def largest(self) -> Size:
        return int(self._sizes.sum())

    def _pack_index(self, extent: Size) -> Raw:
        sizes, index = self._sizes, np.full(extent, -1, np.int64)
        sequences = np.arange(len(sizes)).repeat(sizes)
        steps = np.arange(len(sequences)) - (sizes.cumsum() - sizes)[sequences]
        index[: len(steps)] = np.sort(steps * len(sizes) + sequences)
        return index

    def _owner_index(self, extent: Size) -> Raw:
        return self.pack_index(extent, False) // self.width

    def _pad_index(self, extent: Size) -> Raw:
        total, index = self.largest(), np.full(product(self.shape), -1, np.int64)
        index[self.pack_index(extent, False)[:total]] = np.arange(total)
        return index
