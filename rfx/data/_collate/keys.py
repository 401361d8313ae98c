"""Sorting the keys of a batch into columns and metadata, for both `collate` and `collate_rows`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._samples import METADATA_KEYS, Batch, Sample, check_sample, is_sequence
from .._tables import by_rows, from_arrow
from .axes import Axis
from .columns import Column
from .progress import PROGRESS_KEYS, progress
from .values import Place, Values, name_at


class Keys:
    """A batch by key: `columns` has what `read` makes of a key's values, and `meta` the keys that it gives None for.

    `named` are the keys that other options name. An empty batch from Shard is read from the one sample that it
    remembers, so `size` is then 0 while `samples` is not empty.
    """

    def __init__(
        self,
        op: str,
        samples: Iterable[Sample],
        read: Callable[[Values], Column | None],
        meta_keys: Iterable[str],
        named: Collection[str],
    ) -> None:
        if isinstance(samples, Mapping):
            stage = "Batcher" if op == "collate" else "RowPacker"
            raise TypeError(f"{op}: expected a list of samples, got a single dict. Put a {stage} before it.")
        self.batch = samples if isinstance(samples, Batch) else Batch(by_rows(samples))
        self.samples, self.size = self.batch or self.batch.like, len(self.batch)
        self._op, self._read, self._named = op, read, named
        self._meta_keys = _check_meta_keys(op, meta_keys)

        by_key = _by_key(op, self.samples)
        self.columns: dict[str, Column] = {}
        self.meta = progress(op, self.samples, by_key)
        self._seen = dict.fromkeys(by_key)
        for key, entries in by_key.items():
            if key not in METADATA_KEYS:
                self._add(key, entries)
            elif key not in PROGRESS_KEYS:
                self.meta[key] = entries[: self.size]
        self.check("meta_keys", self._meta_keys, self._seen, "keys")

    def name(self, place: Place) -> str:
        return name_at(self.samples, place)

    def check(self, option: str, keys: Iterable[str], known: Collection[str], what: str) -> None:
        """An option may name only keys that it has an effect on."""
        for key in keys:
            if self.samples and key not in known:
                raise ValueError(
                    f"{self._op}: {option} names the key {key!r}, but the {what} of {self.name(0)} are {list(known)}."
                )

    def lengths(self, axis: Axis, remedy: str) -> dict[Place, int]:
        """The lengths along an axis, on which all keys that have it must agree."""
        by_key = {key: column.lengths[axis] for key, column in self.columns.items() if axis in column.lengths}
        known: dict[Place, int] = {}
        for key, lengths in by_key.items():
            for place, length in lengths.items() if known and known != lengths else ():
                if known.get(place, length) != length:
                    first = next(first for first in by_key if place in by_key[first])
                    raise ValueError(
                        f"{self._op}: {first!r} and {key!r} are to share the Dim {axis.name!r}, but their lengths are "
                        f"{known[place]} and {length} in {self.name(place)}. {remedy}"
                    )
            known |= lengths
        return known

    def _add(self, key: str, entries: list[Any]) -> None:
        types = set(map(type, entries))
        if key in self._meta_keys or types == {str}:
            self.meta[key] = entries[: self.size]
            return
        if types != {np.ndarray} and any(each.__module__.startswith("pyarrow") for each in types):
            entries = list(map(from_arrow, entries))
        time_axis = self.batch.time_axes.get(key, 0)
        if column := self._read(Values(self._op, self.samples, key, entries, range(len(entries)), time_axis)):
            self.columns[key] = column if self.size else column.emptied()
        else:
            self.meta[key] = entries[: self.size]
            self._open(key, [entry if isinstance(entry, Mapping) else {} for entry in entries])

    def _open(self, key: str, dicts: list[Mapping[Any, Any]]) -> None:
        """Add the entries of nested dicts as `key.entry`. Dicts without a sequence are just metadata."""
        if not _is_named(key, (*self._named, *self._meta_keys)) and not any(map(_holds_sequence, dicts)):
            return
        for name in dict.fromkeys(name for each in dicts for name in each):
            path, entries = f"{key}.{name}", [each.get(name) for each in dicts]
            if path in self._seen:
                raise ValueError(
                    f"{self._op}: {path!r} is both a key and an entry of {key!r}. Rename one of them, or keep the "
                    f"dict whole with meta_keys=[{key!r}]."
                )
            self._seen[path] = None
            if any(map(_is_foreign, entries)):
                self.meta[path] = entries[: self.size]
                continue
            try:
                self._add(path, entries)
            except ValueError as error:
                # A nested dict may hold anything, so only an entry that an option asks for has to make a Tensor.
                if _is_named(path, self._named):
                    raise
                self.meta[path] = entries[: self.size]
                warnings.warn(f"{error} It is only in .meta; accept this with meta_keys=[{path!r}].", stacklevel=1)


def _is_named(key: str, names: Iterable[str]) -> bool:
    """Whether the key, or an entry of the dicts under it, is among the names."""
    return any(f"{name}.".startswith(f"{key}.") for name in names)


def _holds_sequence(entries: Mapping[Any, Any]) -> bool:
    return any(_holds_sequence(each) if isinstance(each, Mapping) else is_sequence(each) for each in entries.values())


def _is_foreign(value: Any) -> bool:
    """Whether it is an array of dates or records, with which the batch could not move to a framework."""
    return isinstance(value, np.ndarray) and (value.dtype.kind in "mM" or value.dtype.names is not None)


def _check_meta_keys(op: str, meta_keys: Iterable[str]) -> tuple[str, ...]:
    if not isinstance(meta_keys, Iterable):
        raise TypeError(f"{op}: meta_keys must be a list of keys, got {meta_keys!r:.40}.")
    keys = (meta_keys,) if isinstance(meta_keys, str) else tuple(meta_keys)
    for key in keys:
        if key in PROGRESS_KEYS:
            raise ValueError(
                f"{op}: meta_keys names {key!r}, but .meta has one value for the whole batch under that key. "
                "Copy it to another key in the samples."
            )
    return keys


def _by_key(op: str, samples: Sequence[Sample]) -> dict[str, list[Any]]:
    if set(map(type, samples)) != {dict} or sum(map(len, samples)) != len(samples) * len(set().union(*samples)):
        _check_samples(op, samples)
    return {key: [sample[key] for sample in samples] for key in (samples[0] if samples else ())}


def _check_samples(op: str, samples: Sequence[Sample]) -> None:
    for index, sample in enumerate(samples):
        check_sample(op, sample, index)
        first = samples[0]
        if sample.keys() != first.keys():
            key = next(key for key in (*first, *sample) if (key in first) != (key in sample))
            has, lacks = (0, index) if key in first else (index, 0)
            raise ValueError(
                f"{op}: {name_at(samples, lacks)} has no key {key!r}, which {name_at(samples, has)} has. "
                "Give every sample the same keys."
            )
