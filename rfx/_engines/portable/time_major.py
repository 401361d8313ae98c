"""The plan of a time-major order that is mostly padding. As a mask, it would take a byte for each padded position."""

from __future__ import annotations

import numpy as np

from ..._backends import NUMPY, Array, Raw, Size
from ..axes import arranged, product
from ..plans import Layout, Lines

SPARSE = 8  # padded positions for each row, beyond which nothing is to be made for each position
SMALL = 4096  # padded positions, whose mask takes less time than counting the rows


def sparse_plan(layout: Layout) -> Lines | None:
    """For all of ``[time, sequences...]``, with one bound on the host, if that leaves most of it empty."""
    shape, (_, raw, axes) = layout.shape, layout.bounds[0]
    if product(shape) <= SMALL:
        return None
    sizes = np.broadcast_to(arranged(NUMPY, raw, axes), [1, *shape[1:]]).astype(np.int64).ravel()
    return TimeMajor(shape, sizes) if product(shape) > SPARSE * int(sizes.sum()) else None


class TimeMajor(Lines):
    """Its indices come from the sequences' lengths. The mask is made only for what is as large as it is."""

    backend, device, group_axes, widthless, _shared = NUMPY, None, 0, False, None

    def __init__(self, shape: list[Size], lengths: Array) -> None:
        self.shape, self._lengths, self._made = shape, lengths, {}

    @property
    def mask(self) -> Raw:
        return self.once("mask", lambda: (np.arange(self.shape[0])[:, None] < self._lengths).reshape(self.shape))

    @property
    def masked(self) -> bool:
        return True

    @property
    def whole(self) -> bool:
        return False

    def totals(self) -> Raw:
        return np.asarray(self._lengths.sum())

    def counted(self) -> Array:
        """The flat positions that count."""
        lengths = self._lengths
        sequences = np.arange(len(lengths)).repeat(lengths)
        steps = np.arange(len(sequences)) - (lengths.cumsum() - lengths)[sequences]
        return np.sort(steps * len(lengths) + sequences)
