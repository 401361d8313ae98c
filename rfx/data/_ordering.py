"""The stages that change the order. Samples move, while their progress values stay in line."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from ._items import Item, edited, position_of, samples_in, with_progress
from ._samples import Sample, check_int, describe, is_sequence, length_of, progress_of
from ._stage import Stage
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
        (held,) = state.buffers
        while True:
            while held:
                yield with_progress(held.pop(), state.queue.popleft())
            arrived = list(islice(items, self._bin_size))
            if not arrived:
                return
            held.extend(reversed(sorted(arrived, key=self._length, reverse=state.count % 2 == 1)))
            state.queue.extend(progress_of(sample) for _, sample in arrived)
            state.count += 1
            del arrived  # or two bins would be alive while the next is read

    def _length(self, item: Item) -> int:
        return length_of("LaplaceOrdering", item[1], self._key, position_of(item[0]))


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
            # A hash of a counter is a random generator whose whole state is that counter.
            digest = hashlib.sha256(f"{self._seed} {current.epoch} {current.worker[0]} {state.count}".encode()).digest()
            item = held.pop(int.from_bytes(digest, "big") % len(held))
            state.count += 1
            updates = [state.queue.popleft() for _ in samples_in(item[1])]
            yield edited(item, "stamp", updates) if any(updates) else item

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
