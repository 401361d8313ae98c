"""The stage for the user's own step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import rfx

from .._samples import METADATA_KEYS, samples_in
from ..state.position import Held
from .base import Stage

T = TypeVar("T")
_KEPT = sorted(METADATA_KEYS)


class Map(Stage[T]):
    """A step of your own: it yields `fn(sample)`, and drops the sample where that is None.

    `fn` gets a dict of its own, and the keys that the stages have set are put back if it leaves them out. After a
    batcher, it gets and returns a batch. Since only `fn` knows what it drops, the pipeline has no `len()`, and every
    sample that comes this far is read.

    On resuming, `fn` is called again for the samples that were waiting, and dropping one of them then is an error. So
    seed any random choice to drop with the sample's `epoch` and `dataset_idx`.

    >>> from rfx.data import Map, Source
    >>> texts = Source([{"text": "ab"}, {"text": ""}])
    >>> samples = Map(texts, lambda sample: {"x": list(sample["text"].encode())} if sample["text"] else None)
    >>> [(sample["x"], sample["complete_frac"]) for sample in samples], samples.dropped_samples
    ([([97, 98], 1.0)], 1)
    """

    _name = "Map"

    def __init__(self, samples: Iterable[Any], fn: Callable[[Any], T | None]) -> None:
        if not callable(fn):
            raise TypeError(f"Map: fn must be a function, got a {type(fn).__name__}. Call it as Map(samples, fn).")
        self._fn = fn
        super().__init__(samples, fn=fn)

    @property
    def dropped_samples(self) -> int:
        """How many samples the latest pass has dropped."""
        return self._tally.dropped_samples

    def _settings(self) -> dict[str, Any]:
        return {}

    def _plans(self, batches: bool) -> bool:
        return False

    def _warning(self, held: Held, epoch: int) -> str | None:
        if held.count or not held.tally.dropped_samples:
            return None
        return (
            f"Map: dropped all {held.tally.dropped_samples} samples of epoch {epoch}, since fn returned None for each. "
            "Let it return the sample."
        )

    def _call(self, value: Any) -> Any:
        if _is_sample(value):
            result: Any = self._fn(dict(value))
            if not _is_sample(result):
                return result
            return {**result, **{key: value[key] for key in _KEPT if key in value and key not in result}}
        if isinstance(value, list) and value and samples_in(value) and all(map(_is_sample, value)):
            value = [dict(sample) for sample in value]
        return self._fn(self._before[-1]._pipeline.labelled(value))


def _is_sample(value: Any) -> bool:
    return type(value) is dict or (isinstance(value, Mapping) and not isinstance(value, rfx.TensorDict))
