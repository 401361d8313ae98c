"""The stages that change the order. Samples move, while their progress values stay in line."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from .._samples import SOURCE_KEYS, Sample, check_int
from .base import Arrivals, Stage

T = TypeVar("T")
_BLOCK = 4096


class LaplaceOrdering(Stage[Sample]):
    """Sort each run of `num_seqs_per_bin` samples by the length of `length_key`, rising and falling in turn.

    Neighbours then have similar lengths, also where two bins meet, so a `Batcher` after it pads little. Choose bins of
    about a hundred batches, and shuffle the batches afterwards with a `ShuffleBuffer`.

    >>> from rfx.data import LaplaceOrdering
    >>> samples = [{"x": [0] * n} for n in (3, 1, 2, 4, 6, 5)]
    >>> [len(sample["x"]) for sample in LaplaceOrdering(samples, num_seqs_per_bin=3, length_key="x")]
    [1, 2, 3, 6, 5, 4]
    """

    _name = "LaplaceOrdering"
    _yields = "items"

    def __init__(self, samples: Iterable[Sample], *, num_seqs_per_bin: int, length_key: str) -> None:
        self._bin_size = check_int("LaplaceOrdering", "num_seqs_per_bin", num_seqs_per_bin)
        self._keys = [length_key]
        super().__init__(samples, num_seqs_per_bin=self._bin_size, length_key=length_key)

    def _rule(self, arrivals: Arrivals) -> Iterator[int]:
        lengths, first = arrivals.lengths(self._keys[0]), 0
        bins, gone = divmod(arrivals.done, self._bin_size)
        while len(held := np.fromiter(itertools.islice(lengths, self._bin_size - gone), np.int64)):
            yield from (first + np.argsort(-held if bins % 2 else held, kind="stable")).tolist()
            bins, gone, first = bins + 1, 0, first + len(held)


class ShuffleBuffer(Stage[T]):
    """Shuffle batches, or single samples, by keeping `buffer_size` of them and yielding a random one each time.

    The order depends on `seed` and the epoch. The values under `monotonic_data_keys` do not move with their samples,
    but leave in the order in which they came. With other keys there than `complete_frac`, `seq_idx`, `epoch` and
    `num_seqs`, the stage has to see the data, and the pipeline has no `len()`.

    >>> from rfx.data import Batcher, ShuffleBuffer, Source
    >>> batches = ShuffleBuffer(Batcher(Source([{"x": [n]} for n in range(4)]), max_seqs=1), buffer_size=4)
    >>> [(sample["x"], sample["complete_frac"]) for (sample,) in batches]
    [([2], 0.25), ([1], 0.5), ([3], 0.75), ([0], 1.0)]
    """

    _name = "ShuffleBuffer"
    _yields = "items"
    _shuffles = True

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
        keys = [monotonic_data_keys] if isinstance(monotonic_data_keys, str) else sorted(monotonic_data_keys)
        self._staying = keys
        super().__init__(batches, buffer_size=self._size, monotonic_data_keys=keys, seed=self._seed)

    def _plans(self, batches: bool) -> bool:
        return (SOURCE_KEYS - {"dataset_idx"}).issuperset(self._staying)

    def _rule(self, arrivals: Arrivals) -> Iterator[int]:
        coming, pool = enumerate(arrivals.items()), _Pool()
        for count in itertools.count(arrivals.done):
            for number, _ in itertools.islice(coming, self._size - pool.size):
                pool.append(number)
            if not pool.size:
                return
            # A hash of a counter is a random generator whose whole state is that counter.
            digest = hashlib.sha256(f"{self._seed} {arrivals.draw} {arrivals.worker} {count}".encode()).digest()
            yield pool.pop(int.from_bytes(digest, "big") % pool.size)


class _Pool:
    """A list from whose middle `pop` takes logarithmic time: blocks, under a binary tree of their sizes."""

    def __init__(self) -> None:
        self.size = 0
        self._blocks: list[list[int]] = []
        self._rebuild()

    def _rebuild(self) -> None:
        numbers = list(itertools.chain.from_iterable(self._blocks))
        leaves = 1 << (2 * len(numbers) // _BLOCK).bit_length()
        self._blocks = [numbers[leaf * _BLOCK : (leaf + 1) * _BLOCK] for leaf in range(leaves)]
        self._sizes = [0] * leaves + list(map(len, self._blocks))  # the children of node n are 2n and 2n + 1
        for node in reversed(range(1, leaves)):
            self._sizes[node] = self._sizes[2 * node] + self._sizes[2 * node + 1]
        self._slot = len(numbers)

    def append(self, number: int) -> None:
        if self._slot == len(self._blocks) * _BLOCK:
            self._rebuild()
        leaf = self._slot // _BLOCK
        self._blocks[leaf].append(number)
        self._slot += 1
        self.size += 1
        node = len(self._blocks) + leaf
        while node > 1:
            self._sizes[node] += 1
            node //= 2

    def pop(self, index: int) -> int:
        sizes, leaves, node = self._sizes, len(self._blocks), 1
        while node < leaves:
            node *= 2
            if index >= sizes[node]:
                index -= sizes[node]
                node += 1
            sizes[node] -= 1
        self.size -= 1
        return self._blocks[node - leaves].pop(index)
