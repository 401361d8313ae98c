"""One key's arrays in a batch, with their lengths along each of the padded axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import rfx
from rfx._core.call import MAX_BYTES

from .._samples import is_number, is_sequence
from .axes import Axes, Axis
from .values import Place, Values, as_arrays, name_at, number_at

#: NumPy makes the right array of a list of any one of these.
_PLAIN_NUMBERS = {bool, float, *(np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + "efd")}


class Column(NamedTuple):
    """The arrays under one key, and the place of each in the batch. A column of numbers has no axes."""

    axes: Axes
    places: Sequence[Place]
    arrays: Sequence[np.ndarray] | np.ndarray
    dtype: np.dtype
    features: tuple[int, ...]  # the sizes of the axes that are not padded
    lengths: dict[Axis, dict[Place, int]]

    @property
    def frame_bytes(self) -> int:
        """What one position along all padded axes takes."""
        return math.prod(self.features) * self.dtype.itemsize

    def emptied(self) -> Column:
        return self._replace(places=[], arrays=[], lengths={axis: {} for axis in self.lengths})

    def feature_dims(self, key: str) -> list[rfx.Dim]:
        """Named, so that they are equal in all batches and all workers."""
        if len(self.features) == 1:
            return [rfx.Dim(self.features[0], name=f"{key}_feature")]
        return [rfx.Dim(size, name=f"{key}_feature{axis}") for axis, size in enumerate(self.features, 1)]


def check_bytes(op: str, size: int, options: str) -> None:
    """Refuse a batch that no machine holds, before it is allocated."""
    if size > MAX_BYTES:
        raise ValueError(f"{op}: the batch would take more than {MAX_BYTES >> 30} GiB. Check {options}.")


def read_numbers(values: Values) -> Column | None:
    """None if the values are not numbers."""
    kind, *others = set(map(type, values.entries))
    if not others and (kind in _PLAIN_NUMBERS or (kind is int and max(map(abs, values.entries)) < 2**63)):
        array = np.array(values.entries)
    elif values.all_are("a number", is_number):
        array = np.array(as_arrays(values))
    else:
        return None
    return Column((), values.places, array[: len(values.places)], array.dtype, (), {})


def read_sequences(values: Values, axes: Axes) -> Column | None:
    """None if the values are not sequences. A single axis is time, wherever the pipeline has that."""
    if len(axes) == 1 and axes[0] and not values.time_axis and _are_alike(values.entries):
        first, along_time = values.entries[0], dict(zip(values.places, map(len, values.entries)))
        return Column(axes, values.places, values.entries, first.dtype, first.shape[1:], {axes[0]: along_time})
    if not values.all_are("a sequence", is_sequence):
        return None

    lengths: dict[Axis, dict[Place, int]] = {axis: {} for axis in axes if axis}
    depth = max(len(axis.within) for axis in lengths)  # so many axes are lists, and not part of the arrays
    for axis in filter(None, axes[:depth]):
        values = _inner(values, axis, lengths)
    arrays = as_arrays(values)
    if len(axes) == 1:
        axes = (None,) * (values.time_axis % max(array.ndim for array in arrays)) + axes
    features = _features(values, arrays, axes[depth:])
    for place, array in zip(values.places, arrays):
        empty = False
        for each, length in zip(axes[depth:], array.shape):
            if each and (length or not empty):  # an empty list says nothing about the axes inside it
                _note(values, lengths, each, place, length)
                empty = empty or not length
    filled = {place: array for place, array in zip(values.places, arrays) if array.size}
    return Column(axes, list(filled), list(filled.values()), arrays[0].dtype, features, lengths)


def _are_alike(entries: list[Any]) -> bool:
    """Whether they are NumPy arrays that differ only in their length, as most are. Those need no closer look."""
    first = entries[0]
    if type(first) is not np.ndarray or not first.ndim or first.dtype.kind not in "biufc":
        return False
    dtype, ndim, features = first.dtype, first.ndim, first.shape[1:]
    for entry in entries:
        if type(entry) is not np.ndarray or entry.dtype != dtype or entry.ndim != ndim:
            return False
        if features and entry.shape[1:] != features:
            return False
    return True


def _inner(values: Values, axis: Axis, lengths: dict[Axis, dict[Place, int]]) -> Values:
    """The entries of lists that run along `axis`."""
    entries, places = [], []
    for place, outer in zip(values.places, values.entries):
        if not is_sequence(outer):
            raise ValueError(
                f"collate: {values.key!r} has {outer!r:.40} in {name_at(values.samples, place)}, where time_dims has "
                f"the axis {axis.name!r}. Give one entry for each level of its lists."
            )
        _note(values, lengths, axis, place, len(outer))
        entries += list(outer)
        places += [(*place, index) if axis.within else (place, index) for index in range(len(outer))]
    return values._replace(entries=entries or [[]], places=places)


def _note(values: Values, lengths: dict[Axis, dict[Place, int]], axis: Axis, place: Place, length: int) -> None:
    known = lengths[axis].setdefault(place if axis.within else number_at(place), length)
    if known != length:
        raise ValueError(
            f"collate: {values.key!r} has both the lengths {known} and {length} along {axis.name!r} in "
            f"{name_at(values.samples, place)}. To let them differ, put the name in brackets: [{axis.name!r}]."
        )


def _features(values: Values, arrays: list[np.ndarray], axes: Axes) -> tuple[int, ...]:
    """The sizes of the axes that are not padded. All arrays share them, but for empty lists."""
    op, key = values.op, values.key
    fixed = [number for number, axis in enumerate(axes) if axis is None]
    first: int | None = None
    features = (0,) * len(fixed)
    for index, array in enumerate(arrays):
        if array.shape == (0,):
            continue
        if array.ndim < len(axes):
            raise ValueError(
                f"{op}: {key!r} has fewer axes in {values.sample(index)} than time_dims gives it. "
                "Give one entry for each axis."
            )
        found = (*map(array.shape.__getitem__, fixed), *array.shape[len(axes) :])
        if first is None:
            first, features = index, found
        elif found != features:
            free = "the first axis, time," if len(axes) == 1 else "the axes that time_dims names"
            remedy = f" Name each axis that differs, as in time_dims={{{key!r}: (None, 'time')}} for channels first."
            raise ValueError(
                f"{op}: {key!r} has the feature shape {found} in {values.sample(index)}, but {features} in "
                f"{values.sample(first)}. Only {free} may differ between samples.{remedy if op == 'collate' else ''}"
            )
    return features
