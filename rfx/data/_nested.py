"""Arrays that lie inside another value, such as `{"array": wave, "rate": 16000}` or `(wave, rate)`.

No stage counts or cuts them. Where that would change the result, the stage says so.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from ._samples import METADATA_KEYS, Sample, describe, is_sequence

_FLAT = frozenset({np.ndarray, int, float, bool, str, bytes, type(None)})
#: A longer list is a run of like entries, not a record, and is judged by its first.
_RECORD = 8


def may_nest(sample: Sample) -> bool:
    return not _FLAT.issuperset(map(type, sample.values()))


def nested_lengths(sample: Sample) -> dict[str, int]:
    """For each key that holds arrays but is not itself a sequence of frames, the length of the longest."""
    if not may_nest(sample):
        return {}
    return {
        key: length
        for key, value in sample.items()
        if type(value) not in _FLAT and (length := _inside(value)) and key not in METADATA_KEYS
    }


def length_at(sample: Sample, path: str) -> int | None:
    """The length of the sequence that `collate` calls `path`, such as `"audio.array"`."""
    value: Any = sample
    for key in str(path).split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return len(value) if is_sequence(value) else None


def _inside(value: Any) -> int | None:
    if isinstance(value, (list, tuple)):
        if len(value) > _RECORD and type(value[0]) in (int, float):
            return None
        parts = value if len(value) <= _RECORD else value[:1]
        if _is_frames(value, parts):
            return None
    elif isinstance(value, Mapping):
        parts = list(value.values())
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        return None
    lengths = [_inside(part) or (len(part) if is_sequence(part) else 0) for part in parts]
    return max(lengths, default=0) or None


def _is_frames(value: Any, parts: Any) -> bool:
    if all(type(part) in (int, float) for part in parts):
        return True
    return is_sequence(value) and all(map(is_sequence, parts))


class Watch:
    """Warns once a pass of each key whose nested array a stage overlooks."""

    def __init__(self, stage: str, verb: str) -> None:
        self._stage, self._verb = stage, verb
        self._warned: set[str] = set()

    def check_key(self, sample: Sample, position: int, key: str) -> None:
        """For a stage that goes by the sequence under `key` alone."""
        if type(sample[key]) is not np.ndarray:
            self.check(sample, position, len(sample[key]), (key,))

    def check(self, sample: Sample, position: int, harmless: int, keys: Container[str] | None = None) -> None:
        """An array of up to `harmless` frames would change nothing. `keys` are those that the stage goes by."""
        for key, length in nested_lengths(sample).items():
            if length > harmless and key not in self._warned and (keys is None or key in keys):
                self._warned.add(key)
                warnings.warn(
                    f"{self._stage}: {key!r} of {describe(sample, position)} is a {type(sample[key]).__name__} with an "
                    f"array of length {length} inside, which is not {self._verb}. Give that array a key of its own, in "
                    "the dataset or with Map, or name the keys that you mean.",
                    stacklevel=1,
                )
