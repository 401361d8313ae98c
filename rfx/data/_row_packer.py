"""The stage that fills rows of a fixed length with whole samples."""

from __future__ import annotations

from array import array
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from ._items import Item, edited, position_of
from ._nested import Watch, may_nest
from ._plan import Plan, compact, ints_in, offsets_of
from ._samples import Sample, check_int, check_sample, describe, length_of, lengths_of, progress_of
from ._stage import Holds, Stage
from ._state import Pass, StageState

_OVERLONG = ("error", "split", "truncate", "drop")
#: More than the samples of any epoch, so that a length and a number make one int that sorts by both.
_SPAN = 2**40


class RowPacker(Stage[list[Sample]]):
    """Fill rows of `length` with whole samples, and yield a list of samples for every `rows` rows.

    Each sample gets `row_idx`, its row within the list, which `collate_rows` follows. Of `buffer_size` waiting samples,
    the oldest opens a row, and then the longest that fits is added until none does. `complete_frac` keeps its order.

    A sample's sequences must all have one length, unless `length_key` names the one that counts. For a sample that is
    longer than a row, `overlong` is `"error"`, `"split"` (into pieces with a `chunk_idx`), `"truncate"` or `"drop"`.

    >>> samples = [{"x": [0] * n} for n in (3, 4, 2, 1, 5)]
    >>> [[(s["row_idx"], len(s["x"])) for s in batch] for batch in RowPacker(samples, length=5, rows=2)]
    [[(0, 3), (0, 2), (1, 4), (1, 1)], [(0, 5)]]
    """

    _num_buffers = 2

    def __init__(
        self,
        samples: Iterable[Sample],
        *,
        length: int,
        rows: int = 1,
        buffer_size: int = 1000,
        overlong: str = "error",
        length_key: str | None = None,
    ) -> None:
        self._length = check_int("RowPacker", "length", length)
        self._rows = check_int("RowPacker", "rows", rows)
        self._size = check_int("RowPacker", "buffer_size", buffer_size)
        if overlong not in _OVERLONG:
            raise ValueError(f"RowPacker: overlong must be one of {list(_OVERLONG)}, got {overlong!r}.")
        self._overlong, self._key = overlong, length_key
        settings = {"length": self._length, "rows": self._rows, "buffer_size": self._size}
        super().__init__(samples, **settings, overlong=overlong, length_key=length_key)

    @property
    def dropped_samples(self) -> int:
        """How many samples the latest pass has dropped as too long."""
        return self._latest.dropped_samples if self._latest else 0

    @property
    def split_samples(self) -> int:
        """How many samples the latest pass has split."""
        return self._latest.cut_samples if self._latest and self._overlong == "split" else 0

    @property
    def truncated_samples(self) -> int:
        """How many samples the latest pass has truncated."""
        return self._latest.cut_samples if self._latest and self._overlong == "truncate" else 0

    def _run(self, items: Iterator[Item], state: StageState, current: Pass) -> Iterator[Item]:
        held, queue = state.buffers[0], state.queue
        known = [self._measure(sample, position_of(recipe)) for recipe, sample in held]
        numbers = list(range(len(held)))  # of the items in `held`, as `_best_fit` counts them
        rows = _best_fit(chain(known, self._arrivals(items, state, numbers)), self._length, self._size)
        while chosen := list(islice(rows, self._rows)):
            recipes, samples = [], []
            for row_idx, row in enumerate(chosen):
                for number in row:
                    del numbers[place := bisect_left(numbers, number)]
                    (recipe, sample), progress = held.pop(place), queue.popleft()
                    stamp = (
                        {"row_idx": row_idx} if progress is None else {"row_idx": row_idx, "complete_frac": progress}
                    )
                    recipes.append({"of": recipe, "stamp": [stamp]})
                    samples.append({**sample, **stamp})
            yield recipes, samples

    def _arrivals(self, items: Iterator[Item], state: StageState, numbers: list[int]) -> Iterator[int]:
        """Put each piece that fits a row into the buffer, and yield its length."""
        (held, cutting), queue, watch = state.buffers, state.queue, Watch("RowPacker", "counted")
        if cutting and self._measure(cutting[0][1], position_of(cutting[0][0])) <= self._length:
            cutting.clear()  # it came out shorter on resuming, and its first piece has left already
            state.count = 0
        number, room, splits = len(numbers), self._length, self._overlong == "split"
        for item in chain(list(cutting), items):
            recipe, sample = item
            position = recipe if type(recipe) is int else position_of(recipe)
            length = self._measure(sample, position)
            if may_nest(sample):
                watch.check(sample, position, length, self._length_keys() or None)
            pieces: Iterable[tuple[Item, int]]
            if length > room:
                pieces = self._pieces(item, length, state)
            else:
                pieces = ((self._cut(item, length, 0) if splits else item, length),)
            for piece, length in pieces:
                held.append(piece)
                queue.append(progress_of(sample))
                numbers.append(number)
                number += 1
                yield length

    def _pieces(self, item: Item, length: int, state: StageState) -> Iterator[tuple[Item, int]]:
        """What becomes of a sample that is longer than a row. While it is being cut, it waits in the second buffer."""
        if self._overlong == "error":
            raise self._too_long(describe(item[1], position_of(item[0])), length)
        if self._overlong == "drop":
            state.dropped_samples += 1
            state.queue.replace_last(progress_of(item[1]))
            return
        cutting = state.buffers[1]
        if not cutting:
            cutting.append(item)
            state.cut_samples += 1
        for index in range(state.count, self._num_pieces(length)):
            state.count += 1
            yield self._cut(item, length, index), min(length - index * self._length, self._length)
        cutting.clear()
        state.count = 0

    def _measure(self, sample: Sample, position: int) -> int:
        if self._key is not None:
            return length_of("RowPacker", sample, self._key, position)
        if type(sample) is not dict:
            check_sample("RowPacker", sample, position)
        lengths = lengths_of(sample)
        if len(distinct := set(lengths.values())) != 1:
            raise self._no_single_length(describe(sample, position), lengths)
        return distinct.pop()

    def _num_pieces(self, length: int) -> int:
        return max(1, -(-length // self._length)) if self._overlong == "split" else 1

    def _cut(self, item: Item, length: int, index: int) -> Item:
        """One piece of a sample. Sequences of another length than the one that counts stay whole."""
        if length > self._length:
            span = [index * self._length, (index + 1) * self._length]
            item = edited(item, "cut", {key: span for key, each in lengths_of(item[1]).items() if each == length})
        if self._overlong == "split" and (length > self._length or "chunk_idx" not in item[1]):
            item = edited(item, "stamp", [{"chunk_idx": index}])
        return item

    def _too_long(self, name: str, length: int) -> ValueError:
        return ValueError(
            f"RowPacker: {name} has the length {length}, but a row has length={self._length}. "
            "Pass overlong='split', 'truncate' or 'drop', or a greater length."
        )

    def _no_single_length(self, name: str, lengths: dict[str, int]) -> ValueError:
        if not lengths:
            return ValueError(f"RowPacker: {name} has no sequence. Give it an array or a list of numbers.")
        return ValueError(
            f"RowPacker: the sequences of {name} differ in length: {lengths}. Name the one that fills the rows as "
            "length_key."
        )

    def _length_keys(self) -> list[str]:
        return [] if self._key is None else [self._key]

    def _plans(self, holds: Holds) -> Holds | None:
        return "batches" if holds == "samples" else None

    def _plan(self, plan: Plan, state: StageState) -> Plan:
        plan = self._plan_pieces(plan, state)
        order, sizes = array("q"), array("q")
        for row in _best_fit(ints_in(self._planned_lengths(plan)), self._length, self._size):
            order.extend(row)
            sizes.append(len(row))
        plan = plan.samples(np.asarray(order), staying=["complete_frac"])
        row_idx = np.repeat(compact(np.arange(len(sizes)) % self._rows), sizes)
        offsets = np.append(offsets_of(sizes)[: -1 : self._rows], len(order))
        return replace(plan.with_columns(row_idx=row_idx), offsets=offsets)

    def _planned_lengths(self, plan: Plan) -> np.ndarray:
        if self._key is not None:
            return plan.lengths[self._key]
        first, *others = plan.lengths.values()
        for other in others:
            for place in np.flatnonzero(first != other)[:1]:
                found = {str(key): int(lengths[place]) for key, lengths in plan.lengths.items()}
                raise self._no_single_length(plan.name(place), found)
        return first

    def _plan_pieces(self, plan: Plan, state: StageState) -> Plan:
        number, lengths = len(self._stages()) - 1, self._planned_lengths(plan)
        overlong = lengths > self._length
        if self._overlong == "error" and overlong.any():
            raise self._too_long(plan.name(int(overlong.argmax())), int(lengths[overlong.argmax()]))
        if self._overlong in ("error", "drop"):
            state.dropped_samples = int(overlong.sum())
            return plan.without(overlong)
        state.cut_samples = int(overlong.sum())
        counts = np.maximum(-(-lengths // np.int64(self._length)), 1) if self._overlong == "split" else overlong | True
        plan = plan.in_pieces(number, compact(counts))
        lengths = self._planned_lengths(plan)
        cut = compact(
            np.minimum(lengths - plan.columns[f"piece{number}"].astype(np.int64) * self._length, self._length)
        )
        return replace(plan, lengths={key: np.where(each == lengths, cut, each) for key, each in plan.lengths.items()})

    def _piece(self, sample: Sample, position: int, index: int) -> tuple[int, Sample]:
        length = self._measure(sample, position)
        return self._num_pieces(length), self._cut((position, sample), length, index)[1]


def _best_fit(lengths: Iterator[int], room: int, buffer_size: int) -> Iterator[list[int]]:
    """Rows, as the numbers of their samples from 0. Each row depends only on what waits and what is yet to come."""
    waiting = dict(enumerate(islice(lengths, buffer_size)))
    # Sorted by length, and among equals with the oldest last.
    ranked = sorted(length * _SPAN - number for number, length in waiting.items())
    oldest, arrived = 0, len(waiting)
    while waiting:
        while oldest not in waiting:
            oldest += 1
        row, left, place = [], room, bisect_left(ranked, waiting[oldest] * _SPAN - oldest)
        while place >= 0:
            number = -ranked.pop(place) % _SPAN
            row.append(number)
            left -= waiting.pop(number)
            if (length := next(lengths, None)) is not None:
                waiting[arrived] = length
                insort(ranked, length * _SPAN - arrived)
                arrived += 1
            place = bisect_left(ranked, left * _SPAN + 1) - 1
        yield row
