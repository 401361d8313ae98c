"""Sorting the keys of a batch into data and metadata, for both `collate` and `collate_rows`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from ._columns import Origin
from ._items import EmptyBatch, batch_progress
from ._samples import METADATA_KEYS, Sample, check_sample, describe, epoch_continuous, is_sequence

_Data = TypeVar("_Data")
_PROGRESS_KEYS = ("epoch", "complete_frac", "epoch_continuous", "num_seqs")


class Keys(Generic[_Data]):
    """A batch by key: `data` has what `convert` makes of a key's values, and `meta` the keys that it gives None for.

    `named` are the keys that other options name. An empty batch from Shard is read from the one sample that it
    remembers, so `size` is then 0 while `samples` is not empty.
    """

    def __init__(
        self,
        op: str,
        samples: Iterable[Sample],
        convert: Callable[[Origin, list[Any]], _Data | None],
        meta_keys: Iterable[str],
        named: Collection[str],
    ) -> None:
        if isinstance(samples, Mapping):
            stage = "Batcher" if op == "collate" else "RowPacker"
            raise TypeError(f"{op}: expected a list of samples, got a single dict. Put a {stage} before it.")
        self.samples = samples.like if isinstance(samples, EmptyBatch) and not samples else list(samples)
        self.size = len(samples) if isinstance(samples, EmptyBatch) else len(self.samples)
        self._op, self._convert, self._named = op, convert, named
        self._meta_keys = _check_meta_keys(op, meta_keys)

        columns = _by_key(op, self.samples)
        self.data: dict[str, _Data] = {}
        self.meta = _progress(self.samples, columns)
        self._seen = set(columns)
        for key, values in columns.items():
            if key in METADATA_KEYS:
                self.meta.setdefault(key, values[: self.size])
            else:
                self._add(key, values)
        self.check("meta_keys", self._meta_keys, self._seen, "keys")

    def name(self, index: int) -> str:
        return describe(self.samples[index], index)

    def check(self, option: str, keys: Iterable[str], known: Collection[str], what: str) -> None:
        """An option may name only keys that it has an effect on."""
        for key in keys if self.samples else ():
            if key not in known:
                listed = [each for each in {**self.samples[0], **self.data, **self.meta} if each in known]
                raise ValueError(
                    f"{self._op}: {option} names the key {key!r}, but the {what} of {self.name(0)} are {listed}."
                )

    def _add(self, key: str, values: list[Any]) -> None:
        as_given = key in self._meta_keys or (type(values[0]) is str and set(map(type, values)) == {str})
        if not as_given and (data := self._convert(Origin(self._op, key, self.name), values)) is not None:
            self.data[key] = data
            return
        self.meta.setdefault(key, values[: self.size])
        if not as_given and any(isinstance(value, Mapping) for value in values):
            self._open(key, values)

    def _open(self, key: str, dicts: list[Any]) -> None:
        """Add the entries of nested dicts as `key.entry`. Dicts without a sequence are just metadata."""
        asked = any(str(name).startswith(f"{key}.") for name in (*self._named, *self._meta_keys))
        if not asked and not any(isinstance(each, Mapping) and _holds_sequence(each) for each in dicts):
            return
        dicts = [each if isinstance(each, Mapping) else {} for each in dicts]
        for entry in dict.fromkeys(entry for each in dicts for entry in each):
            path, values = f"{key}.{entry}", [each.get(entry) for each in dicts]
            if path in self._seen:
                self._warn(f"{path!r} is both a key and an entry of {key!r}, so that entry", "Rename one of them", key)
                continue
            self._seen.add(path)
            if any(map(_is_foreign, values)):
                self.meta[path] = values[: self.size]
                continue
            try:
                self._add(path, values)
            except ValueError:
                # A nested dict may hold anything, so only an entry that an option asks for has to make a Tensor.
                if any(name == path or str(name).startswith(f"{path}.") for name in self._named):
                    raise
                self.meta[path] = values[: self.size]
                remedy = f"To see why, pass pad_value={{{path!r}: 0}}"
                self._warn(f"the values of {path!r} do not make one array, so it", remedy, path)

    def _warn(self, problem: str, remedy: str, key: str) -> None:
        message = f"{self._op}: {problem} is only in .meta. {remedy}, or accept this with meta_keys=[{key!r}]."
        warnings.warn(message, stacklevel=2)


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
        if key in _PROGRESS_KEYS:
            raise ValueError(
                f"{op}: meta_keys names {key!r}, but .meta has one value for the whole batch under that key. "
                "Copy it to another key in the samples."
            )
    return keys


def _by_key(op: str, samples: Sequence[Sample]) -> dict[str, list[Any]]:
    if not samples:
        return {}
    first = samples[0]
    for index, sample in enumerate(samples):
        if type(sample) is not dict:
            check_sample(op, sample, index)
        if sample.keys() != first.keys():
            key = next(key for key in (*first, *sample) if (key in first) != (key in sample))
            has, lacks = (0, index) if key in first else (index, 0)
            raise ValueError(
                f"{op}: {describe(samples[lacks], lacks)} has no key {key!r}, which {describe(samples[has], has)} "
                "has. Give every sample the same keys."
            )
    return {key: [sample[key] for sample in samples] for key in first}


def _progress(samples: Sequence[Sample], columns: Mapping[str, list[Any]]) -> dict[str, Any]:
    epochs = [epoch for epoch in columns.get("epoch", ()) if epoch is not None]
    epoch = int(max(epochs)) if epochs else None
    fracs = columns.get("complete_frac", [])
    if epochs and min(epochs) != epoch:
        samples = [sample for sample in samples if sample["epoch"] == epoch]
        fracs = [sample.get("complete_frac") for sample in samples]
    frac = float(max([frac for frac in fracs if frac is not None], default=-1))
    num_seqs = samples[-1].get("num_seqs") if samples else None
    known = frac if frac >= 0 else batch_progress(samples) if num_seqs else None
    return {
        "epoch": epoch,
        "complete_frac": frac,
        "epoch_continuous": epoch_continuous(epoch, known),
        "num_seqs": -1 if num_seqs is None else int(num_seqs),
    }
