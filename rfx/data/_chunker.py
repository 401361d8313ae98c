"""The stage that cuts long sequences."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ._items import Item, edited, position_of
from ._nested import Watch
from ._plan import Plan, compact
from ._samples import Sample, check_ints, check_sample, describe, length_of, lengths_of
from ._stage import Holds, Stage
from ._state import Pass, StageState


class Chunker(Stage[Sample]):
    """Cut each sample into chunks of at most `size` frames, one every `step` (by default `size`), up to its end.

    An int `size` cuts every sequence. A dict cuts the keys that it names, and each chunk has the others whole.
    All cut keys must give the same number of chunks, or end within a frame of the coarsest one. Each chunk has the
    sample's metadata, and `chunk_idx` from 0.

    >>> [chunk["x"] for chunk in Chunker([{"x": [1, 2, 3, 4, 5, 6]}], size=3, step=2)]
    [[1, 2, 3], [3, 4, 5], [5, 6]]
    """

    def __init__(
        self, samples: Iterable[Sample], *, size: int | Mapping[str, int], step: int | Mapping[str, int] | None = None
    ) -> None:
        self._size = check_ints("Chunker", "size", size)
        self._step = self._size if step is None else check_ints("Chunker", "step", step)
        if self._size == {}:
            raise ValueError("Chunker: size names no key. Give an int, or a size for each key to cut.")
        if isinstance(self._size, dict) and isinstance(self._step, dict):
            for key in self._step:
                if key not in self._size:
                    raise ValueError(f"Chunker: step names the key {key!r}, but size has only {list(self._size)}.")
        super().__init__(samples, size=self._size, step=self._step)

    def _run(self, items: Iterator[Item], state: StageState, current: Pass) -> Iterator[Item]:
        (held,), watch = state.buffers, Watch("Chunker", "cut")
        while item := (held[0] if held else next(items, None)):
            if not held:
                held.append(item)
            position = position_of(item[0])
            num_chunks, windows = self._windows(item[1], position)
            if isinstance(self._size, dict):
                for key in self._size:
                    watch.check_key(item[1], position, key)
            else:
                watch.check(item[1], position, self._size)
            for index in range(state.count, num_chunks):
                state.count += 1
                yield _chunk(item, windows, index)
            held.clear()
            state.count = 0

    def _windows(self, sample: Sample, position: int) -> tuple[int, dict[str, tuple[int, int]]]:
        """The number of chunks, and (size, step) for each key to cut."""
        check_sample("Chunker", sample, position)
        sizes = self._size if isinstance(self._size, dict) else dict.fromkeys(lengths_of(sample), self._size)
        steps = self._step if isinstance(self._step, dict) else dict.fromkeys(sizes, self._step)
        lengths = {key: length_of("Chunker", sample, key, position) for key in {**sizes, **steps}}
        windows = {key: (size, steps.get(key, size)) for key, size in sizes.items()}
        counts = {key: _num_chunks(lengths[key], *window) for key, window in windows.items() if lengths[key]}
        spans = [lengths[key] / windows[key][1] for key in counts]
        # Subsampling rounds, so one key may need a last chunk for less than a frame of the coarsest key.
        if len(set(counts.values())) > 1 and max(spans) - min(spans) > 1 / min(windows[key][1] for key in counts):
            found = ", ".join(f"{count} of {key!r} (length {lengths[key]})" for key, count in counts.items())
            raise ValueError(
                f"Chunker: the keys of {describe(sample, position)} give different numbers of chunks: {found}. "
                "Give size and step per key, in proportion to the lengths, and leave out keys that stay whole."
            )
        count = max(counts.values(), default=1)
        return count, {
            key: window for key, window in windows.items() if lengths[key] > (window[0] if count == 1 else 0)
        }

    def _length_keys(self) -> list[str]:
        return [key for each in (self._size, self._step) if isinstance(each, dict) for key in each]

    def _plans(self, holds: Holds) -> Holds | None:
        return "samples" if holds == "samples" else None

    def _plan(self, plan: Plan, state: StageState) -> Plan:
        number = len(self._stages()) - 1
        sizes: Mapping[Any, int] = (
            self._size if isinstance(self._size, dict) else dict.fromkeys(plan.lengths, self._size)
        )
        steps = self._step if isinstance(self._step, dict) else dict.fromkeys(sizes, self._step)
        windows = {key: (np.int64(size), np.int64(steps.get(key, size))) for key, size in sizes.items()}
        counts = np.ones(len(plan), np.int64)
        for key, (size, step) in windows.items():
            lengths = plan.lengths[key]
            np.maximum(counts, np.minimum(1 - (size - lengths) // step, -(-lengths // step)), out=counts)
        counts = compact(counts)
        plan = plan.in_pieces(number, counts)
        index = plan.columns[f"piece{number}"].astype(np.int64)
        cut = {key: compact((plan.lengths[key] - index * step).clip(0, size)) for key, (size, step) in windows.items()}
        return replace(plan, lengths={**plan.lengths, **cut})

    def _piece(self, sample: Sample, position: int, index: int) -> tuple[int, Sample]:
        count, windows = self._windows(sample, position)
        return count, _chunk((position, sample), windows, index)[1]


def _chunk(item: Item, windows: dict[str, tuple[int, int]], index: int) -> Item:
    spans = {key: [index * step, index * step + size] for key, (size, step) in windows.items()}
    return edited(edited(item, "cut", spans) if spans else item, "stamp", [{"chunk_idx": index}])


def _num_chunks(length: int, size: int, step: int) -> int:
    """Chunks go on until one reaches the end, and none but the first starts at or beyond it."""
    return max(1, min(1 - (size - length) // step, -(-length // step)))
