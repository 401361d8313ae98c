"""The stage for the user's own step."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import rfx

from ._items import Item, batch_progress, samples_in, with_progress
from ._samples import METADATA_KEYS
from ._stage import Stage
from ._state import Pass, StageState

T = TypeVar("T")
_KEPT = sorted(METADATA_KEYS)


class Map(Stage[T]):
    """Yield `fn(sample)` for each sample, or `fn(batch)` after a batcher. Where `fn` returns None, drop it.

    `fn` gets a dict of its own, and the keys that `Source` set are put back if it leaves them out. On resuming it is
    called again for the samples that were waiting, and must keep them again. Since only `fn` knows what it drops, the
    pipeline has no `len()`, and every sample that comes this far is read.

    >>> from rfx.data import Source
    >>> texts = Source([{"text": "ab"}, {"text": ""}])
    >>> samples = Map(texts, lambda sample: {"x": list(sample["text"].encode())} if sample["text"] else None)
    >>> [(sample["x"], sample["complete_frac"]) for sample in samples], samples.dropped_samples
    ([([97, 98], 1.0)], 1)
    """

    def __init__(self, samples: Iterable[Any], fn: Callable[[Any], T | None]) -> None:
        if not callable(fn):
            raise TypeError(f"Map: fn must be a function, got a {type(fn).__name__}. Call it as Map(samples, fn).")
        self._fn = fn
        super().__init__(samples)

    @property
    def dropped_samples(self) -> int:
        """How many samples the latest pass has dropped."""
        return self._latest.dropped_samples if self._latest else 0

    def _run(self, items: Iterator[Item], state: StageState, current: Pass) -> Iterator[Item]:
        # Each result waits for the next one. If none comes, it has to report the end of the epoch.
        (held,), number = state.buffers, len(self._stages()) - 1
        for recipe, value in items:
            result = self._call(value)
            if result is None:
                state.dropped_samples += len(value) if isinstance(value, list) else 1
                if held:
                    held.append(with_progress(held.pop(), batch_progress(value)))
                continue
            state.count += 1
            held.append(({"of": recipe, "map": number}, result))
            if len(held) > 1:
                yield held.pop(0)
        if held:
            yield held.pop()
        if state.dropped_samples and not state.count:
            warnings.warn(
                f"Map: dropped all {state.dropped_samples} samples of epoch {current.epoch}, since fn returned None "
                "for each. Let it return the sample.",
                stacklevel=1,
            )

    def _call(self, value: Any) -> Any:
        if _is_sample(value):
            result: Any = self._fn(dict(value))
            if not _is_sample(result):
                return result
            return {**result, **{key: value[key] for key in _KEPT if key in value and key not in result}}
        if type(value) is list and samples_in(value) and all(map(_is_sample, value)):
            return self._fn([dict(sample) for sample in value])
        return self._fn(value)

    def _apply(self, value: Any) -> Any:
        if (result := self._call(value)) is None:
            raise ValueError(
                "Map: on resuming, fn returned None for a sample that it had kept when the state was saved. "
                "Let it decide by the sample alone: seed any randomness with the sample's epoch and dataset_idx."
            )
        return result


def _is_sample(value: Any) -> bool:
    return type(value) is dict or (isinstance(value, Mapping) and not isinstance(value, rfx.TensorDict))
