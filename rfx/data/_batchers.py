"""The stages that group samples into batches."""

from __future__ import annotations

import inspect
import math
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ._items import Item, batch_of, position_of, with_progress
from ._samples import (
    Sample,
    check_int,
    check_sample,
    describe,
    epoch_continuous,
    is_number,
    is_sequence,
    length_of,
    lengths_of,
    progress_of,
)
from ._stage import Stage
from ._state import Pass, StageState

Budget = float | Mapping[str, float | None] | None


class Batcher(Stage[list[Sample]]):
    """Group samples into lists, greedily and in order, within all the limits that are given.

    `batch_size` limits count x longest length, that is, frames with padding. `packed_batch_size` limits the sum of the
    lengths. Each is one number for every key, a dict for some keys, or None. `max_seqs` limits the count (None or -1:
    no limit). A sample that is over a budget by itself forms a batch alone.

    Each limit may be a function. It is asked for every sample, with the keywords `epoch`, `seq_idx` and
    `epoch_continuous` (None if the dataset has no length), and must take `**kwargs`, since more may be added.

    >>> samples = [{"x": [0] * n} for n in (2, 2, 2, 9)]
    >>> [[len(sample["x"]) for sample in batch] for batch in Batcher(samples, batch_size=12)]
    [[2, 2, 2], [9]]
    """

    def __init__(
        self,
        samples: Iterable[Sample],
        *,
        batch_size: Budget | Callable[..., Budget] = None,
        max_seqs: int | None | Callable[..., int | None] = None,
        packed_batch_size: Budget | Callable[..., Budget] = None,
    ) -> None:
        given = {"batch_size": batch_size, "max_seqs": max_seqs, "packed_batch_size": packed_batch_size}
        self._limits: dict[str, Any] = {
            name: _check_function(name, limit) if callable(limit) else _check_limit(name, limit)
            for name, limit in given.items()
        }
        settings = {name: "function" if callable(limit) else limit for name, limit in self._limits.items()}
        super().__init__(samples, **settings)

    def _run(self, items: Iterator[Item], state: StageState, current: Pass) -> Iterator[Item]:
        (held,) = state.buffers
        scheduled = any(map(callable, self._limits.values()))
        padded, max_seqs, packed = self._limits.values()
        longest: dict[str, int] = {}
        total: dict[str, int] = {}
        for _, sample in held:
            _add(lengths_of(sample), longest, total)

        for item in items:
            recipe, sample = item
            if type(sample) is not dict:
                check_sample("Batcher", sample, position_of(recipe))
            if scheduled:
                padded, max_seqs, packed = self._ask(sample, position_of(recipe), current.epoch)
            lengths = lengths_of(sample)
            if type(padded) is dict or type(packed) is dict or not lengths:
                _check_keys(item, lengths, padded, max_seqs, packed)
            _add(lengths, longest, total)
            count = len(held) + 1
            if count > 1 and (
                (max_seqs is not None and count > max_seqs)
                or (padded is not None and _exceeds(longest, count, padded))
                or (packed is not None and _exceeds(total, 1, packed))
            ):
                batch = batch_of(held)
                held[:] = [item]
                longest, total = lengths, dict(lengths)
                yield batch
            else:
                held.append(item)
        if held:
            batch = batch_of(held)
            held.clear()
            yield batch

    def _ask(self, sample: Sample, position: int, epoch: int) -> list[Any]:
        epoch, seq_idx = int(sample.get("epoch", epoch)), int(sample.get("seq_idx", position))
        keywords = {
            "epoch": epoch,
            "seq_idx": seq_idx,
            "epoch_continuous": epoch_continuous(epoch, progress_of(sample)),
        }
        where = f" for {describe(sample, position)}"
        return [
            _check_limit(name, limit(**keywords), where) if callable(limit) else limit
            for name, limit in self._limits.items()
        ]


def _add(lengths: dict[str, int], longest: dict[str, int], total: dict[str, int]) -> None:
    for key, length in lengths.items():
        total[key] = total.get(key, 0) + length
        if length > longest.get(key, -1):
            longest[key] = length


def _exceeds(frames: dict[str, int], factor: int, budget: Any) -> bool:
    if type(budget) is dict:
        return any(frames.get(key, 0) * factor > limit for key, limit in budget.items())
    for count in frames.values():
        if count * factor > budget:
            return True
    return False


def _check_keys(item: Item, lengths: dict[str, int], padded: Any, max_seqs: Any, packed: Any) -> None:
    for budget in (padded, packed):
        for key in budget if type(budget) is dict else ():
            if key not in lengths:
                length_of("Batcher", item[1], key, position_of(item[0]))
    if not lengths and max_seqs is None and (padded or packed):
        raise ValueError(
            f"Batcher: {describe(item[1], position_of(item[0]))} has no sequence for the budget to count: its keys "
            f"{list(item[1])} are all metadata. Give it an array or a list of numbers, or limit the count by max_seqs."
        )


def _check_limit(name: str, limit: Any, where: str = "") -> Any:
    """The limit in Python numbers, with None for no limit."""
    if limit is None or (name == "max_seqs" and is_number(limit) and limit == -1):
        return None
    if isinstance(limit, Mapping) and name in ("batch_size", "packed_batch_size"):
        limits = {key: _check_limit(f"{name}[{key!r}]", entry, where) for key, entry in limit.items()}
        return {key: entry for key, entry in limits.items() if entry is not None}
    if isinstance(limit, bool) or not is_number(limit):
        raise TypeError(f"Batcher: {name} must be a number or None, got {limit!r}{where}.")
    if not limit >= 1:
        raise ValueError(f"Batcher: {name} must be at least 1, got {limit}{where}. Pass None for no limit.")
    return None if limit == math.inf else int(limit)


def _check_function(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(function).parameters.values()
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        raise TypeError(
            f"Batcher: the function for {name} must accept unknown keywords, since more may be added. "
            "Write it as def f(*, epoch_continuous, **kwargs)."
        )
    return function


class BucketBatcher(Stage[list[Sample]]):
    """Group samples of similar length. `buckets` lists `(max_len, max_seqs)` in any order.

    A sample goes to the smallest bucket that holds its `length_key`, and a full bucket is a batch. At the end the rest
    follow, shortest first. A sample that fits no bucket is dropped, with a warning. `complete_frac` keeps its order.

    >>> samples = [{"x": [0] * n} for n in (1, 7, 2, 3, 8)]
    >>> batches = BucketBatcher(samples, buckets=[(4, 2), (8, 2)], length_key="x")
    >>> [[len(sample["x"]) for sample in batch] for batch in batches]
    [[1, 2], [7, 8], [3]]
    """

    def __init__(self, samples: Iterable[Sample], *, buckets: Iterable[tuple[int, int]], length_key: str) -> None:
        self._buckets = sorted(map(_check_bucket, buckets))
        self._max_lens = [max_len for max_len, _ in self._buckets]
        if not self._buckets or len(set(self._max_lens)) < len(self._buckets):
            raise ValueError(f"BucketBatcher: give at least one bucket, and each max_len once; got {self._buckets}.")
        self._key = length_key
        self._num_buffers = len(self._buckets)
        super().__init__(samples, buckets=self._buckets, length_key=length_key)

    @property
    def dropped_samples(self) -> int:
        """How many samples the latest pass has dropped as too long."""
        return self._latest.dropped_samples if self._latest else 0

    def _run(self, items: Iterator[Item], state: StageState, current: Pass) -> Iterator[Item]:
        # A full bucket waits for the next sample that is kept. If none comes, it has to report the end of the epoch.
        full = next((held for held, (_, size) in zip(state.buffers, self._buckets) if len(held) >= size), None)
        for item in items:
            length = length_of("BucketBatcher", item[1], self._key, position_of(item[0]))
            index = bisect_left(self._max_lens, length)
            if index == len(self._buckets):
                self._drop(item, length, state)
                continue
            batch = _take(full, state) if full else None
            held = state.buffers[index]
            held.append(item)
            state.queue.append(progress_of(item[1]))
            full = held if len(held) >= self._buckets[index][1] else None
            if batch:
                yield batch
        if full:
            yield _take(full, state)
        for held in state.buffers:
            if held:
                yield _take(held, state)
        if state.dropped_samples > 1:
            warnings.warn(
                f"BucketBatcher: dropped {state.dropped_samples} samples in epoch {current.epoch}, "
                f"whose {self._key!r} is longer than {self._max_lens[-1]}.",
                stacklevel=1,
            )

    def _drop(self, item: Item, length: int, state: StageState) -> None:
        state.dropped_samples += 1
        if state.queue:
            state.queue[-1] = progress_of(item[1])
        if state.dropped_samples == 1:
            warnings.warn(
                f"BucketBatcher: dropped {describe(item[1], position_of(item[0]))}: its {self._key!r} has length "
                f"{length}, and the largest bucket holds {self._max_lens[-1]}. Add a bucket, or a Chunker before it.",
                stacklevel=1,
            )


def _check_bucket(bucket: Any) -> tuple[int, int]:
    if not is_sequence(bucket) or len(bucket) != 2:
        raise TypeError(f"BucketBatcher: each of buckets must be a pair (max_len, max_seqs), got {bucket!r}.")
    return check_int("BucketBatcher", "max_len", bucket[0]), check_int("BucketBatcher", "max_seqs", bucket[1])


def _take(held: list[Item], state: StageState) -> Item:
    batch = batch_of([with_progress(item, state.queue.popleft()) for item in held])
    held.clear()
    return batch
