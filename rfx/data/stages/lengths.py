"""The lengths that the user gives to `Source`, and holding each sample to them."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .._samples import Sample, describe


class Lengths:
    """One length for each sample, by key. A single array stands under None."""

    def __init__(self, given: Any, num_samples: int) -> None:
        if isinstance(given, Mapping) and not given:
            raise ValueError("Source: lengths names no key. Give an array, or a dict with an array for each key.")
        named = given.items() if isinstance(given, Mapping) else [(None, given)]
        self.arrays: dict[str | None, np.ndarray] = {key: _array(_name(key), each) for key, each in named}
        self.check_count(num_samples)

    @cached_property
    def digest(self) -> str:
        """Tells these lengths from others in a saved state."""
        digest = hashlib.sha256()
        for key in sorted(self.arrays, key=str):
            array = self.arrays[key]
            digest.update(repr(key).encode())
            digest.update(array.astype(array.dtype.newbyteorder("<"), copy=False).data)
        return digest.hexdigest()[:16]

    @cached_property
    def tell_the_order(self) -> bool:
        """Whether a dataset in another order would have other lengths in most places."""
        return any(2 * np.count_nonzero(array != array[:1]) > len(array) for array in self.arrays.values())

    def check_count(self, num_samples: int) -> None:
        for key, array in self.arrays.items():
            if len(array) != num_samples:
                raise ValueError(
                    f"Source: {_name(key)} has {len(array)} entries, but the dataset has {num_samples} samples. "
                    "Give one for each."
                )

    def check_keys(self, stage: str, keys: Sequence[str]) -> None:
        for key in keys:
            if key not in self.arrays and None not in self.arrays:
                raise ValueError(
                    f"{stage}: it goes by the length of {key!r}, but Source has lengths only for "
                    f"{list(self.arrays)}. Add that key to lengths."
                )

    def by_key(self, named: Sequence[str]) -> dict[str | None, np.ndarray]:
        """A single array stands for the keys that the stages have `named`, or else for the longest sequence."""
        return dict.fromkeys(named, self.arrays[None]) if named and None in self.arrays else self.arrays

    def check(self, sample: Sample, index: int, found: Mapping[str, int], named: Sequence[str] = ()) -> None:
        """Refuse a sample whose sequences were `found` to have other lengths."""
        for key, array in self.by_key(named).items():
            expected = array.item(index)
            if expected != (max(found.values(), default=None) if key is None else found[key]):
                what = "its longest sequence" if key is None else repr(key)
                remedy = ", or give a dict of lengths by key" if None in self.arrays and len(found) > 1 else ""
                raise ValueError(
                    f"Source: lengths gives {expected} for {what} in {describe(sample, index)}, but its sequences have "
                    f"the lengths {found}. Compute the lengths from the samples as the dataset returns them{remedy}. "
                    "If time is not the first axis, name it in time_axes."
                )


def compact(counts: np.ndarray) -> np.ndarray:
    return counts.astype(np.int32 if counts.max(initial=0) < 2**31 else np.int64, copy=False)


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
