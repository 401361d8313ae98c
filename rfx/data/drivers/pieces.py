"""Cutting a real sample as a stage's rule says."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._ruler import Ruler
from .._samples import SOURCE_KEYS, Sample, describe, taken_key
from ..stages.base import Stage
from ..state.origins import Item, with_stamps


def ruler_of(stage: Stage) -> Ruler:
    return Ruler(stage._name, stage._reader._time_axes, stage._keys, every=stage._every)


def check_free(stage: Stage, key: str, sample: Sample, position: int) -> None:
    """For a sample that has a key which the stage is about to set: refuse it, unless that is an earlier stage's."""
    from_another_pipeline = stage._reader._name != "Source" and SOURCE_KEYS.issubset(sample)
    if not from_another_pipeline and not any(earlier._sets(key) for earlier in stage._before):
        raise taken_key(stage._name, key, describe(sample, position))


class Pieces:
    """What a stage makes of one sample. Piece 0 of a sample that is not `long` is all of it."""

    def __init__(self, stage: Stage, ruler: Ruler, sample: Sample, position: int) -> None:
        cut = stage._cut
        assert cut
        self._ruler, self._sample = ruler, sample
        self._lengths: Mapping[str, int] = ruler.lengths(sample, position)
        self._numbered = cut.numbers_pieces
        self.long, self.count = cut.is_long(self._lengths), 1
        self._windows: dict[str, tuple[Any, Any]] = {}
        if cut.leading_key and (unsure := ruler.equal_by_chance(self._lengths, cut.leading_key)) and self.long:
            raise ValueError(
                f"{stage._name}: in {describe(sample, position)}, {sorted(unsure)} would be cut for being as long as "
                f"{cut.leading_key!r}, which in other samples they are not. Put a Chunker before it, with a dict as "
                "its size that names the keys to cut."
            )
        if self.long:
            self._lengths = cut.checked(self._lengths, sample, position)
            self.count, self._windows = int(cut.count(self._lengths)), cut.windows(self._lengths)
        if self._numbered and "chunk_idx" in sample:
            check_free(stage, "chunk_idx", sample, position)
            self._numbered = self.long or stage._yields is None  # a batcher keeps the numbers of what it leaves whole

    def piece(self, index: int, origin: Any = None) -> Item:
        sample = self._sample
        if self.long:
            spans = {
                key: [index * int(step), index * int(step) + size]
                for key, (size, step) in self._windows.items()
                if step and self._lengths[key]
            }
            origin, sample = {"of": origin, "cut": list(spans.items())}, self._ruler.cut(sample, self._lengths, spans)
        return with_stamps(origin, sample, [{"chunk_idx": index}]) if self._numbered else (origin, sample)
