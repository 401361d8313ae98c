"""Counting padding."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import rfx

from ._ruler import Ruler
from ._samples import Sample
from .state.pickles import stored


class PaddingStats:
    """Count how much of some batches is padding, for each key.

    A batch is a list of samples, or a TensorDict from `collate`, in which `pad_to_multiple` counts too. The attributes
    `packed` and `padded` are dicts with the number of frames without and with padding.

    >>> from rfx.data import PaddingStats
    >>> stats = PaddingStats([[{"x": [1, 2, 3]}, {"x": [4]}]])
    >>> stats.update([{"x": [5, 6]}])
    >>> print(stats)
    x: 25.0% padding (6 of 8 frames used)
    """

    def __init__(self, batches: Iterable[Iterable[Sample] | rfx.TensorDict] = ()) -> None:
        self.packed: dict[str, int] = {}
        self.padded: dict[str, int] = {}
        for batch in batches:
            self.update(batch)

    def update(self, batch: Iterable[Sample] | rfx.TensorDict) -> None:
        """Count one more batch."""
        counts = list(_count_tensors(batch) if isinstance(batch, rfx.TensorDict) else _count_samples(batch))
        for key, packed, padded in counts:
            self.packed[key] = self.packed.get(key, 0) + packed
            self.padded[key] = self.padded.get(key, 0) + padded

    @property
    def ratio(self) -> dict[str, float]:
        """The share of the frames that is padding, per key; 0 where there are no frames."""
        return {key: (padded - self.packed[key]) / padded if padded else 0.0 for key, padded in self.padded.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return stored("PaddingStats", vars(self))

    def __repr__(self) -> str:
        parts = (
            f"{key}: {ratio:.1%} padding ({self.packed[key]:,} of {self.padded[key]:,} frames used)"
            for key, ratio in self.ratio.items()
        )
        return "; ".join(parts) or "no sequences counted"


def _count_samples(batch: Iterable[Sample]) -> Iterator[tuple[str, int, int]]:
    if isinstance(batch, Mapping):
        raise TypeError("PaddingStats: expected a list of samples or a TensorDict, got a single dict.")
    ruler = Ruler("PaddingStats", getattr(batch, "time_axes", {}))
    samples = list(batch)
    found = [ruler.lengths(sample, index) for index, sample in enumerate(samples)]
    for key in dict.fromkeys(key for each in found for key in each):
        if any(isinstance(sample.get(key), (list, tuple)) and key not in each for sample, each in zip(samples, found)):
            continue  # lists of strings, of which one is empty
        lengths = [ruler.lengths(sample, index, [key])[key] for index, sample in enumerate(samples)]
        yield key, sum(lengths), len(lengths) * max(lengths)


def _count_tensors(batch: rfx.TensorDict) -> Iterator[tuple[str, int, int]]:
    for key, tensor in batch.items():
        for dim in tensor.dims:
            if (sizes := dim.dyn_size_ext) is not None and sizes.dims:
                extents = (int(each.get_dim_value()) for each in (*sizes.dims, dim))
                yield key, sum(sizes.to_list()), math.prod(extents)
                break
