"""The stage that groups samples of similar length."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

from .._samples import Sample, check_int, is_sequence
from .base import Arrivals
from .cutting import Limited, Overlong


class BucketBatcher(Limited):
    """Group samples of similar length, by `buckets`: a list of `(max_len, max_seqs)` in any order.

    A sample goes into the smallest bucket that fits its `length_key`, and a full bucket is a batch. At the end of the
    epoch the rest follow, shortest first. `overlong` says what becomes of a sample that fits no bucket, as in
    `RowPacker`.

    >>> from rfx.data import BucketBatcher
    >>> samples = [{"x": [0] * n} for n in (1, 7, 2, 3, 8)]
    >>> batches = BucketBatcher(samples, buckets=[(4, 2), (8, 2)], length_key="x")
    >>> [[len(sample["x"]) for sample in batch] for batch in batches]
    [[1, 2], [7, 8], [3]]
    """

    _name = "BucketBatcher"
    _yields = "batches"

    def __init__(
        self, samples: Iterable[Sample], *, buckets: Iterable[tuple[int, int]], length_key: str, overlong: str = "error"
    ) -> None:
        self._buckets = sorted(map(_check_bucket, buckets))
        if not self._buckets or len(dict(self._buckets)) < len(self._buckets):
            raise ValueError(f"BucketBatcher: give at least one bucket, and each max_len once; got {self._buckets}.")
        self._keys = [length_key]
        limit = self._buckets[-1][0]
        self._cut = Overlong("BucketBatcher", overlong, key=length_key, limit=limit, remedy="add a larger bucket")
        super().__init__(samples, buckets=self._buckets, length_key=length_key, overlong=overlong)

    def _settings(self) -> dict[str, Any]:
        # "error" and "drop" give the same batches up to the error, so a run that it stopped can go on with "drop".
        cuts = self._cut.policy in ("split", "truncate")
        return {name: value for name, value in self._arguments.items() if name != "overlong" or cuts}

    def _rule(self, arrivals: Arrivals) -> Iterator[list[int]]:
        max_lens, sizes = map(list, zip(*self._buckets))
        held: list[list[int]] = [[] for _ in sizes]
        full = None
        for number, index in enumerate(map(bisect_left, repeat(max_lens), arrivals.lengths(self._keys[0]))):
            # A full bucket waits for the next sample that is kept. If none comes, it has to report the epoch's end.
            if full:
                yield full
                full = None
            bucket = held[index]
            bucket.append(number)
            if len(bucket) == sizes[index]:
                full, held[index] = bucket, []
        yield from filter(None, [full, *held])


def _check_bucket(bucket: Any) -> tuple[int, int]:
    if not is_sequence(bucket) or len(bucket) != 2:
        raise TypeError(f"BucketBatcher: each of buckets must be a pair (max_len, max_seqs), got {bucket!r}.")
    return check_int("BucketBatcher", "max_len", bucket[0]), check_int("BucketBatcher", "max_seqs", bucket[1])
