"""The lengths that the user gives to `Source`, and holding each sample to them."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ._nested import length_at, nested_lengths
from ._plan import compact
from ._samples import Sample, describe, lengths_of


class Lengths:
    """One length for each sample, by key. A single array stands under None."""

    def __init__(self, given: Any, num_samples: int) -> None:
        if isinstance(given, Mapping) and not given:
            raise ValueError("Source: lengths names no key. Give an array, or a dict with an array for each key.")
        named = given.items() if isinstance(given, Mapping) else [(None, given)]
        self._arrays: dict[str | None, np.ndarray] = {key: _array(_name(key), each) for key, each in named}
        self.check_count(num_samples)

    def digest(self) -> str:
        """Tells these lengths from others in a saved state."""
        digest = hashlib.sha256()
        for key in sorted(self._arrays, key=str):
            array = self._arrays[key]
            digest.update(repr(key).encode())
            digest.update(array.astype(array.dtype.newbyteorder("<"), copy=False).data)
        return digest.hexdigest()[:16]

    def check_count(self, num_samples: int) -> None:
        for key, array in self._arrays.items():
            if len(array) != num_samples:
                raise ValueError(
                    f"Source: {_name(key)} has {len(array)} entries, but the dataset has {num_samples} samples. "
                    "Give one for each."
                )

    def check_keys(self, stage: str, keys: Sequence[str]) -> None:
        for key in keys:
            if key not in self._arrays and None not in self._arrays:
                raise ValueError(
                    f"{stage}: it goes by the length of {key!r}, but Source has lengths only for "
                    f"{list(self._arrays)}. Add that key to lengths."
                )

    def by_key(self, named: Sequence[str]) -> dict[str | None, np.ndarray]:
        """A single array stands for the keys that the stages have `named`, or else for the longest sequence."""
        return dict.fromkeys(named, self._arrays[None]) if named and None in self._arrays else self._arrays

    def check(self, sample: Sample, index: int, named: Sequence[str]) -> str | None:
        """Refuse a sample of another length. Return the key of a sequence that is longer than any in the plan."""
        found, longest = {**lengths_of(sample), **nested_lengths(sample)}, 0
        for key, array in self.by_key(named).items():
            expected = int(array[index])
            if key is None:
                actual = max(found.values(), default=None)
            else:
                actual = found[key] if key in found else length_at(sample, key)
            if actual != expected:
                what = "its longest sequence" if key is None else repr(key)
                remedy = ", or give a dict of lengths by key" if None in self._arrays and len(found) > 1 else ""
                raise ValueError(
                    f"Source: lengths gives {expected} for {what} in {describe(sample, index)}, but its sequences have "
                    f"the lengths {found}. Compute the lengths from the samples as the dataset returns them{remedy}."
                )
            longest = max(longest, expected)
        return next((key for key, length in found.items() if length > longest), None)


def _name(key: str | None) -> str:
    return "lengths" if key is None else f"lengths[{key!r}]"


def _array(name: str, given: Any) -> np.ndarray:
    if hasattr(given, "__getitem__") and not hasattr(given, "__array__"):
        given = given[:]  # a column of a Hugging Face dataset is slow to read entry by entry
    try:
        array = np.asarray(given)
    except ValueError:  # lists of unequal lengths
        array = np.asarray(given, object)
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise TypeError(
            f"Source: {name} must be an array or a list with one int for each sample, got {given!r:.60}. "
            "For several keys, give a dict of such arrays."
        )
    if len(wrong := np.flatnonzero(~((array >= 0) & (array < np.float64(2**62)) & (np.floor(array) == array)))):
        raise ValueError(f"Source: {name} must hold whole numbers from 0, got {array[wrong[0]]} for sample {wrong[0]}.")
    return compact(array).copy()
