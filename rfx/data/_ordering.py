"""The stages that change the order. Samples move, while their progress values stay in line."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from ._items import Item, edited, position_of, samples_in, with_progress
from ._nested import Watch
from ._plan import Plan
from ._samples import Sample, check_int, describe, is_sequence, length_of, progress_of
from ._stage import Holds, Stage
from ._state import Pass, StageState

T = TypeVar("T")


class LaplaceOrdering(Stage[Sample]):
    """Sort each run of `num_seqs_per_bin` samples by the length of `length_key`, rising and falling in turn.

    Neighbours then have similar lengths, also where two bins meet. `complete_frac` keeps its order.

    >>> samples = [{"x": [0] * n} for n in (3, 1, 2, 4, 6, 5)]
    >>> [len(sample["x"]) for sample in LaplaceOrdering(samples, num_seqs_per_bin=3, length_key="x")]
    [1, 2, 3, 6, 5, 4]
    """

    def __init__(self, samples: Iterable[Sample], *, num_seqs_per_bin: int, length_key: str) -> None:
        self._bin_size = check_int("LaplaceOrdering", "num_seqs_per_bin", num_seqs_per_bin)
        self._key = length_key
        super().__init__(samples, num_seqs_per_bin=self._bin_size, length_key=length_key)

    def _run(self, items: Iterator[Item], state: StageState, current: Pass) -> Iterator[Item]:
        (held,), watch = state.buffers, Watch("LaplaceOrdering", "counted")

        def length(item: Item) -> int:
            found = length_of("LaplaceOrdering", item[1], self._key, position_of(item[0]))
            watch.check_key(item[1], position_of(item[0]), self._key)
            return found

        while True:
            while held:
                yield with_progress(held.pop(), state.queue.popleft())
            arrived = list(islice(items, self._bin_size))
            if not arrived:
                return
            held.extend(reversed(sorted(arrived, key=length, reverse=state.count % 2 == 1)))
            state.queue.extend(progress_of(sample) for _, sample in arrived)
            state.count += 1
            del arrived  # or two bins would be alive while the next is read

    def _length_keys(self) -> list[str]:
        return [self._key]

    def _plans(self, holds: Holds) -> Holds | None:
        return "samples" if holds == "samples" else None

    def _plan(self, plan: Plan, state: StageState) -> Plan:
        lengths, order = plan.lengths[self._key], np.empty(len(plan), np.int64)
        for count, start in enumerate(range(0, len(plan), self._bin_size)):
            span = slice(start, start + self._bin_size)
            order[span] = start + np.argsort(-lengths[span] if count % 2 else lengths[span], kind="stable")
        return plan.samples(order, staying=["complete_frac"])


class ShuffleBuffer(Stage[T]):
    """Keep `buffer_size` batches (or single samples) and yield a random one each time, by `seed` and the epoch.

    The values under `monotonic_data_keys` do not move with their samples: they leave in the order in which they came.

    >>> from rfx.data import Batcher, Source
    >>> batches = ShuffleBuffer(Batcher(Source([{"x": [n]} for n in range(4)]), max_seqs=1), buffer_size=4)
    >>> [(sample["x"], sample["complete_frac"]) for (sample,) in batches]
    [([2], 0.25), ([1], 0.5), ([3], 0.75), ([0], 1.0)]
    """

    def __init__(
        self,
        batches: Iterable[T],
        *,
        buffer_size: int,
        monotonic_data_keys: Iterable[str] = ("complete_frac",),
        seed: int = 0,
    ) -> None:
        self._size = check_int("ShuffleBuffer", "buffer_size", buffer_size)
        self._seed = check_int("ShuffleBuffer", "seed", seed, minimum=0)
        self._keys = [monotonic_data_keys] if isinstance(monotonic_data_keys, str) else sorted(monotonic_data_keys)
        super().__init__(batches, buffer_size=self._size, monotonic_data_keys=self._keys, seed=self._seed)

    def _run(self, items: Iterator[Item], state: StageState, current: Pass) -> Iterator[Item]:
        (held,) = state.buffers
        while True:
            for item in islice(items, self._size - len(held)):
                held.append(item)
                state.queue.extend(self._values(sample, item) for sample in samples_in(item[1]))
            if not held:
                return
            item = held.pop(self._random(current.epoch, current.worker[0], state.count) % len(held))
            state.count += 1
            updates = [state.queue.popleft() for _ in samples_in(item[1])]
            yield edited(item, "stamp", updates) if any(updates) else item

    def _random(self, epoch: int, worker: int, count: int) -> int:
        """A hash of a counter is a random generator whose whole state is that counter."""
        return int.from_bytes(hashlib.sha256(f"{self._seed} {epoch} {worker} {count}".encode()).digest(), "big")

    def _plans(self, holds: Holds) -> Holds | None:
        known = {"complete_frac", "seq_idx", "epoch", "num_seqs"}
        return holds if known.issuperset(self._keys) and holds != "mixed" else None

    def _plan(self, plan: Plan, state: StageState) -> Plan:
        total, order = len(plan), array("q")
        held = list(range(min(self._size - 1, total)))
        for count in range(total):
            if count + len(held) < total:
                held.append(count + len(held))
            order.append(held.pop(self._random(plan.draw, 0, count) % len(held)))
        return plan.items(np.asarray(order), staying=self._keys)

    def _values(self, sample: Sample, item: Item) -> dict[str, Any]:
        values = {}
        for key in self._keys:
            if key == "complete_frac":
                if (progress := progress_of(sample)) is not None:
                    values[key] = progress
            elif key in sample and not is_sequence(sample[key]):
                values[key] = sample[key]
            else:
                raise ValueError(
                    f"ShuffleBuffer: {describe(sample, position_of(item[0]))} has no scalar under the key {key!r}, "
                    f"which monotonic_data_keys names. Its keys are {list(sample)}."
                )
        return values
