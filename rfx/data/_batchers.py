"""The stages that group samples into batches."""

from __future__ import annotations

import inspect
import math
import warnings
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np

from ._items import Item, batch_of, position_of, with_progress
from ._journal import Buffer
from ._nested import Watch, may_nest
from ._plan import Plan, compact, ints_in
from ._samples import (
    Sample,
    check_int,
    check_ints,
    check_sample,
    describe,
    epoch_continuous,
    is_number,
    is_sequence,
    length_of,
    lengths_of,
    progress_of,
)
from ._stage import Holds, Stage
from ._state import Pass, StageState

Budget = float | Mapping[str, float | None] | None
_BUDGETS = ("batch_size", "packed_batch_size")


class Batcher(Stage[list[Sample]]):
    """Group samples into lists, greedily and in order, within all the limits that are given.

    `batch_size` limits count x longest length, that is, frames with padding. `packed_batch_size` limits the sum of the
    lengths. Each is one number for every key, a dict for some keys, or None. `max_seqs` limits the count (None or -1:
    no limit). A sample that is over a budget by itself forms a batch alone. With the `pad_to_multiple` that
    `collate` is given, an int or a dict for some keys, `batch_size` counts that padding too.

    Each limit may be a function. It is asked for every sample, with the keywords `epoch`, `seq_idx` and
    `epoch_continuous` (None if the dataset has no length), and must take `**kwargs`, since more may be added.

    >>> samples = [{"x": [0] * n} for n in (2, 2, 2, 9)]
    >>> [[len(sample["x"]) for sample in batch] for batch in Batcher(samples, batch_size=12)]
    [[2, 2, 2], [9]]
    """

    _multiples: int | dict[str, int] = 1

    def __init__(
        self,
        samples: Iterable[Sample],
        *,
        batch_size: Budget | Callable[..., Budget] = None,
        max_seqs: int | None | Callable[..., int | None] = None,
        packed_batch_size: Budget | Callable[..., Budget] = None,
        pad_to_multiple: int | Mapping[str, int] = 1,
    ) -> None:
        given = {"batch_size": batch_size, "max_seqs": max_seqs, "packed_batch_size": packed_batch_size}
        self._limits: dict[str, Any] = {
            name: _check_function(name, limit) if callable(limit) else _check_limit(name, limit)
            for name, limit in given.items()
        }
        settings = {name: "function" if callable(limit) else limit for name, limit in self._limits.items()}
        self._multiples = check_ints("Batcher", "pad_to_multiple", pad_to_multiple)
        if self._multiples != 1:
            settings["pad_to_multiple"] = self._multiples
        self._counts_all = any(type(self._limits[name]) is int for name in _BUDGETS)
        super().__init__(samples, **settings)

    def _run(self, items: Iterator[Item], state: StageState, current: Pass) -> Iterator[Item]:
        (held,), load, watch = state.buffers, _Load(self._multiples), Watch("Batcher", "counted")
        scheduled = any(map(callable, self._limits.values()))
        padded, max_seqs, packed = self._limits.values()
        for _, sample in held:
            load.overflows(lengths_of(sample), None, None, None)

        for item in items:
            recipe, sample = item
            if type(sample) is not dict:
                check_sample("Batcher", sample, position_of(recipe))
            if scheduled:
                padded, max_seqs, packed = self._ask(sample, position_of(recipe), current.epoch)
            lengths = lengths_of(sample)
            if type(padded) is dict or type(packed) is dict or type(self._multiples) is dict or not lengths:
                _check_keys(item, lengths, padded, max_seqs, packed, self._multiples)
            if (padded or packed) and may_nest(sample):
                keys = None if int in (type(padded), type(packed)) else {**(padded or {}), **(packed or {})}
                watch.check(sample, position_of(recipe), max(lengths.values(), default=0), keys)
            if load.overflows(lengths, padded, max_seqs, packed):
                batch = batch_of(held)
                held.clear()
                held.append(item)
                yield batch
            else:
                held.append(item)
        if held:
            batch = batch_of(held)
            held.clear()
            yield batch

    def _length_keys(self) -> list[str]:
        return [key for each in (*self._limits.values(), self._multiples) if type(each) is dict for key in each]

    def _plans(self, holds: Holds) -> Holds | None:
        return "batches" if holds == "samples" else None

    def _plan(self, plan: Plan, state: StageState) -> Plan:
        load, starts, keys = _Load(self._multiples), array("q", [0] if len(plan) else []), list(plan.lengths)
        rows = zip(*map(ints_in, plan.lengths.values()))
        for place, (row, limits) in enumerate(zip(rows, self._planned_limits(plan))):
            if load.overflows(dict(zip(keys, row)) if len(keys) > 1 else {keys[0]: row[0]}, *limits):
                starts.append(place)
        return replace(plan, offsets=np.append(np.asarray(starts), len(plan)))

    def _planned_limits(self, plan: Plan) -> Iterator[Iterable[Any]]:
        if not any(map(callable, self._limits.values())):
            yield from repeat(tuple(self._limits.values()), len(plan))
            return
        for index, seq_idx, done in zip(
            *(ints_in(plan.columns[k]) for k in ("dataset_idx", "seq_idx", "complete_frac"))
        ):
            limits = self._ask({"dataset_idx": index, "complete_frac": done / plan.total}, seq_idx, plan.epoch)
            for key in (key for limit in limits if type(limit) is dict for key in limit if key not in plan.lengths):
                raise ValueError(
                    f"Batcher: its function gives a budget for {key!r}, but Source has no lengths under that key. "
                    f"Give them as lengths={{{key!r}: ...}}."
                )
            yield limits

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


class _Load:
    """How full the batch is that is being gathered."""

    def __init__(self, multiples: int | dict[str, int]) -> None:
        self._multiples = multiples
        self._count = 0
        self._longest: dict[Any, int] = {}
        self._total: dict[Any, int] = {}

    def overflows(self, lengths: dict[Any, int], padded: Any, max_seqs: Any, packed: Any) -> bool:
        """Add a sample. If it does not fit, it opens the next batch."""
        longest, total = self._longest, self._total
        count = self._count = self._count + 1
        for key, length in lengths.items():
            total[key] = total.get(key, 0) + length
            if length > longest.get(key, -1):
                multiple = self._multiples if isinstance(self._multiples, int) else self._multiples.get(key, 1)
                longest[key] = -(-length // multiple) * multiple
        if count > 1 and (
            (max_seqs is not None and count > max_seqs)
            or (padded is not None and _exceeds(longest, count, padded))
            or (packed is not None and _exceeds(total, 1, packed))
        ):
            self._count, self._longest, self._total = 0, {}, {}
            self.overflows(lengths, None, None, None)
            return True
        return False


def _exceeds(frames: dict[str, int], factor: int, budget: Any) -> bool:
    if type(budget) is dict:
        return any(frames.get(key, 0) * factor > limit for key, limit in budget.items())
    for count in frames.values():
        if count * factor > budget:
            return True
    return False


def _check_keys(item: Item, lengths: dict[str, int], padded: Any, max_seqs: Any, packed: Any, multiples: Any) -> None:
    for budget in (padded, packed, multiples):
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
    if isinstance(limit, Mapping) and name in _BUDGETS:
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
        watch = Watch("BucketBatcher", "counted")
        for item in items:
            length = length_of("BucketBatcher", item[1], self._key, position_of(item[0]))
            watch.check_key(item[1], position_of(item[0]), self._key)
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
            warnings.warn(self._report_all(state.dropped_samples, current.epoch), stacklevel=1)

    def _drop(self, item: Item, length: int, state: StageState) -> None:
        state.dropped_samples += 1
        state.queue.replace_last(progress_of(item[1]))
        if state.dropped_samples == 1:
            warnings.warn(self._report_first(describe(item[1], position_of(item[0])), length), stacklevel=1)

    def _report_first(self, name: str, length: int) -> str:
        return (
            f"BucketBatcher: dropped {name}: its {self._key!r} has length {length}, and the largest bucket holds "
            f"{self._max_lens[-1]}. Add a bucket, or a Chunker before it."
        )

    def _report_all(self, count: int, epoch: int) -> str:
        return (
            f"BucketBatcher: dropped {count} samples in epoch {epoch}, "
            f"whose {self._key!r} is longer than {self._max_lens[-1]}."
        )

    def _length_keys(self) -> list[str]:
        return [self._key]

    def _plans(self, holds: Holds) -> Holds | None:
        return "batches" if holds == "samples" else None

    def _plan(self, plan: Plan, state: StageState) -> Plan:
        dropped = plan.lengths[self._key] > self._max_lens[-1]
        state.dropped_samples = int(dropped.sum())
        if state.dropped_samples:
            first = int(dropped.argmax())
            plan = plan.noting(self._report_first(plan.name(first), int(plan.lengths[self._key][first])))
        if state.dropped_samples > 1:
            plan = plan.noting(self._report_all(state.dropped_samples, plan.epoch))
        plan = plan.without(dropped)

        # A batch leaves when its last sample comes. Those that never fill follow all others.
        buckets = compact(np.searchsorted(self._max_lens, plan.lengths[self._key]))
        leaves = np.empty(len(plan), compact(np.array(len(plan) + len(self._buckets))).dtype)
        for index, (_, size) in enumerate(self._buckets):
            places = np.flatnonzero(buckets == index)
            lasts = places[size - 1 :: size]
            leaves[places] = len(plan) + index
            leaves[places[: len(lasts) * size]] = np.repeat(lasts, size)
        del buckets
        order = np.argsort(leaves, kind="stable")
        leaves = leaves[order]
        offsets = np.append(np.flatnonzero(np.diff(leaves, prepend=leaves[:1] - 1)), len(plan))
        return replace(plan.samples(order, staying=["complete_frac"]), offsets=offsets)


def _check_bucket(bucket: Any) -> tuple[int, int]:
    if not is_sequence(bucket) or len(bucket) != 2:
        raise TypeError(f"BucketBatcher: each of buckets must be a pair (max_len, max_seqs), got {bucket!r}.")
    return check_int("BucketBatcher", "max_len", bucket[0]), check_int("BucketBatcher", "max_seqs", bucket[1])


def _take(held: Buffer, state: StageState) -> Item:
    batch = batch_of([with_progress(item, state.queue.popleft()) for item in held])
    held.clear()
    return batch
