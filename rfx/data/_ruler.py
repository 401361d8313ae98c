"""Measuring a sample's sequences along time, and cutting them.

A sequence inside another value goes by its path: `"audio.array"` in `{"audio": {"array": wave}}`, and `"audio.0"` in
`{"audio": (wave, rate)}`. The outer key, `"audio"`, stands for the longest sequence inside.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ._samples import METADATA_KEYS, SCALAR_TYPES, Sample, check_sample, describe, is_sequence
from ._tables import from_arrow

#: A longer list is a run of like entries, not a record such as `(wave, rate)`.
_RECORD = 8
#: A first axis of up to this size may be one of channels.
_CHANNELS = 8
#: A later axis that is so many times as long as the first is too long for features.
_LOPSIDED = 2000


class Ruler:
    """Measures the samples of one pass for `owner`, who goes by the `keys`, and with `every` by all sequences."""

    def __init__(
        self, owner: str, time_axes: Mapping[str, int], keys: Collection[str] = (), *, every: bool = False
    ) -> None:
        self._owner, self._time_axes, self._keys, self._every = owner, time_axes, keys, every
        #: The keys whose first axis is taken for time from now on, with the type of their arrays, or `list`.
        self._settled: dict[str, Any] = {}
        #: For each key of which that is not yet known: its first shape, and how many samples have had that first axis.
        self._shapes: dict[str, tuple[tuple[int, ...], int]] = {}
        #: The keys that have been seen with another length than the one that a cut goes by.
        self._unaligned: set[str] = set()

    def lengths(self, sample: Sample, position: int, keys: Collection[str] = ()) -> dict[str, int]:
        """The lengths of all sequences, and those under `keys`, which by default are the owner's."""
        if type(sample) is not dict:
            check_sample(self._owner, sample, position)
        found, settled = {}, self._settled
        for key in sample:
            if key in METADATA_KEYS:
                continue
            value = sample[key]
            kind = type(value)
            if kind is settled.get(key) and (kind is list or value.ndim):
                found[key] = len(value)
            elif kind not in SCALAR_TYPES:
                for path, sequence in _sequences(key, value):
                    found[path] = self._measure(path, sequence, sample, position)
        for key in keys or self._keys:
            if key not in found:
                found[key] = self._named(key, found, sample, position)
        return found

    def equal_by_chance(self, lengths: Mapping[str, int], key: str) -> set[str]:
        """The keys that have the length of `key`, although in an earlier sample they had not."""
        self._unaligned.update(other for other, length in lengths.items() if 0 < length != lengths[key])
        return {other for other in self._unaligned if lengths.get(other) == lengths[key]}

    def cut(self, sample: Sample, lengths: Mapping[str, int], spans: Mapping[str, Sequence[int]]) -> Sample:
        """The sample with each key cut to its `(start, stop)`. Lists such as words go with a key of their length."""
        by_length = {lengths[key]: slice(*span) for key, span in spans.items() if key in lengths}
        keys = [key for key in sample if key not in METADATA_KEYS]
        return {**sample, **{key: self._cut(key, sample[key], None, spans, by_length) for key in keys}}

    def _cut(self, path: str, value: Any, span: slice | None, spans: Any, by_length: Mapping[int, slice]) -> Any:
        """`span` is that of an outer key."""
        if type(value) in SCALAR_TYPES:
            return value
        span = slice(*spans[path]) if path in spans else span
        if _is_frames(value):
            shape = _shape(value)
            axis = self._axis(path, shape)
            if span is not None and (path in spans or shape[axis] in by_length):
                return _sliced(from_arrow(value), axis, span)
            return value
        if _is_entries(value) and len(value) in by_length:
            return from_arrow(value)[by_length[len(value)]]
        parts = _parts(value).items()
        return _rebuilt(
            value, {name: self._cut(f"{path}.{name}", part, span, spans, by_length) for name, part in parts}
        )

    def _named(self, key: str, found: Mapping[str, int], sample: Sample, position: int) -> int:
        if inner := [length for path, length in found.items() if str(path).startswith(f"{key}.")]:
            return max(inner)
        if key not in METADATA_KEYS and _is_entries(sample.get(key)):
            return len(sample[key])
        problem = f"holds metadata, not a sequence, under {key!r}" if key in sample else f"has no key {key!r}"
        raise ValueError(f"{self._owner}: {describe(sample, position)} {problem}. Its sequences are {list(found)}.")

    def _axis(self, path: str, shape: tuple[int, ...]) -> int:
        if not self._time_axes:
            return 0
        axis = self._time_axes.get(path, 0)
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"{self._owner}: time_axes gives {path!r} the axis {axis}, but it has the shape {shape}.")
        return axis % len(shape)

    def _measure(self, path: str, sequence: Any, sample: Sample, position: int) -> int:
        if path in self._time_axes:
            shape = _shape(sequence)
            return shape[self._axis(path, shape)]
        if path not in self._settled and len(sequence):
            counts = self._every or any(path == key or str(path).startswith(f"{key}.") for key in self._keys)
            if not counts or self._starts_with_time(path, sequence, describe(sample, position)):
                self._settled[path] = type(sequence) if hasattr(sequence, "ndim") else list
        return len(sequence)

    def _starts_with_time(self, path: str, sequence: Any, name: str) -> bool:
        """Whether the first axis has shown itself to be the one that varies. Such as `[1, T]` audio is refused."""
        shape = _shape(sequence)
        first, count = self._shapes.get(path, (shape, 0))
        if len(shape) == 1 or shape[0] != first[0]:
            return True
        self._shapes[path] = first, count + 1
        channels = shape[0] <= _CHANNELS
        # A few first axes may agree by chance: larger ones, and those of lists such as words, whose entries differ.
        is_array = hasattr(sequence, "shape") or (shape[1] > _CHANNELS**2 and len(set(map(len, sequence))) == 1)
        others_vary = is_array and shape != first and (count >= 3 or (channels and hasattr(sequence, "shape")))
        if others_vary or (channels and max(shape[1:]) >= _LOPSIDED * shape[0]):
            raise ValueError(
                f"{self._owner}: {path!r} has the shape {shape} in {name}, and its first axis does not look like time. "
                f"Name the time axis with Source(dataset, time_axes={{{path!r}: -1}}), or with 0 if it is the first."
            )
        return False


def aligned(lengths: Mapping[str, int], sample: Sample, size: int) -> Mapping[str, int]:
    """Without the short arrays inside other values, such as an answer's span, which are not along time."""
    if lengths.keys() <= sample.keys():
        return lengths
    longest = max((length for key, length in lengths.items() if key in sample), default=0)
    return {key: length for key, length in lengths.items() if key in sample or length >= longest or length > size}


def _sequences(path: str, value: Any) -> list[tuple[str, Any]]:
    if _is_frames(value):
        return [(path, value)]
    parts = [(name, part) for name, part in _parts(value).items() if type(part) not in SCALAR_TYPES]
    return [found for name, part in parts for found in _sequences(f"{path}.{name}", part)]


def _is_frames(value: Any) -> bool:
    return is_sequence(value) and not _is_record(value)


def _is_record(value: Any) -> bool:
    if not isinstance(value, (list, tuple)) or len(value) > _RECORD or SCALAR_TYPES.issuperset(map(type, value)):
        return False
    return len(set(map(is_sequence, value))) == 2


def _is_entries(value: Any) -> bool:
    """Whether a value that is no sequence of numbers still has one entry after another, as a list of words has."""
    value = from_arrow(value)
    return (isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim > 0)) and (
        not _is_record(value)
    )


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, (list, tuple)) and (len(value) <= _RECORD or _sequences("", value[0])):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    return {}


def _rebuilt(value: Any, parts: dict[Any, Any]) -> Any:
    if all(part is parts[name] for name, part in _parts(value).items()):
        return value
    if isinstance(value, Mapping):
        return parts
    if isinstance(value, (list, tuple)):
        return getattr(value, "_make", type(value))(parts.values())
    return dataclasses.replace(value, **parts)


def _shape(sequence: Any) -> tuple[int, ...]:
    if hasattr(sequence, "shape"):
        return tuple(sequence.shape)
    return len(sequence), *(_shape(sequence[0]) if len(sequence) and is_sequence(sequence[0]) else ())


def _sliced(sequence: Any, axis: int, span: slice) -> Any:
    if not axis:
        return sequence[span]
    if hasattr(sequence, "shape"):
        return sequence[(*[slice(None)] * axis, span)]
    return [_sliced(part, axis - 1, span) for part in sequence]
