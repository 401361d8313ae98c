"""One key's sequences in a batch, with the axes along which they differ in length: the option `time_dims`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import rfx
from rfx._core.placement import MAX_BYTES

from . import _columns
from ._columns import Origin
from ._samples import is_sequence

#: The number of a sample, or with further indices an entry of its nested lists.
Place = Any


class Axis(NamedTuple):
    """An axis that is padded. It has a length for each sample, and there for each entry of the axes `within`."""

    name: str | None
    within: tuple[str | None, ...] = ()


#: The leading axes of a sample's array. None stands for one of a fixed size.
Axes = tuple[Axis | None, ...]


def parse_time_dims(time_dims: Any) -> dict[str, Axes]:
    if time_dims is None:
        return {}
    if isinstance(time_dims, Mapping):
        parsed = {key: _parse(key, entry) for key, entry in time_dims.items()}
        named = dict.fromkeys(axis for axes in parsed.values() for axis in axes if axis)
        names = [axis.name for axis in named]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(
                    f"collate: time_dims nests the Dim {name!r} in different ways for different keys. "
                    "Put it in brackets after the same names in each, or give it another name in one."
                )
        if "batch" not in names:
            return parsed
    raise ValueError(f"collate: time_dims must map keys to Dim names other than 'batch', got {time_dims!r}.")


def _parse(key: str, entry: Any) -> Axes:
    if not isinstance(entry, (list, tuple)):
        return (Axis(entry),)
    axes: list[Axis | None] = []
    names: list[str | None] = []
    for part in entry:
        nested = isinstance(part, (list, tuple)) and len(part) == 1 and len(names) == len(axes) > 0
        name = part[0] if nested else part
        if part is not None and (not isinstance(name, str) or name in names):
            break
        axes.append(None if part is None else Axis(name, tuple(names) if nested else ()))
        names += [] if part is None else [name]
    if not names or len(axes) < len(entry):
        raise ValueError(
            f"collate: time_dims[{key!r}] is {entry!r}. Give each axis that is padded a name of its own, and None to "
            "the others, as in (None, 'time'). A name in brackets may follow only names, as in ('words', ['chars'])."
        )
    return tuple(axes)


class Column(NamedTuple):
    """The arrays under one key, where each belongs in the batch, and the lengths along each of the padded axes."""

    axes: Axes
    places: Sequence[Place]
    arrays: list[np.ndarray]  # never empty, so that the first tells the dtype even if there is no place
    features: tuple[int, ...]  # the sizes of the axes that are not padded
    lengths: dict[Axis, dict[Place, int]]

    @property
    def frame_bytes(self) -> int:
        """What one position along all padded axes takes."""
        return math.prod(self.features) * self.arrays[0].itemsize


def check_bytes(op: str, size: int, options: str) -> None:
    """Refuse a batch that no machine holds, before it is allocated."""
    if size > MAX_BYTES:
        raise ValueError(f"{op}: the batch would take more than {MAX_BYTES >> 30} GiB. Check {options}.")


def read(origin: Origin, values: list[Any], axes: Axes, optional: bool) -> Column | None:
    """None if the values are not sequences. If they are `optional`, a None among them has no place and no length."""
    places: Sequence[Place] = range(len(values))
    if optional:
        places = [place for place in places if values[place] is not None]
        values = [values[place] for place in places] or [[]]
    if len(axes) == 1 and axes[0]:
        arrays = _columns.sequences(origin.at(places) if optional else origin, values)
        if arrays is None:
            return None
        return Column(axes, places, arrays, arrays[0].shape[1:], {axes[0]: dict(zip(places, map(len, arrays)))})
    if not _columns.are_sequences(origin.at(places), values):
        return None

    lengths: dict[Axis, dict[Place, int]] = {axis: {} for axis in axes if axis}

    def note(axis: Axis, place: tuple[int, ...], length: int) -> None:
        known = lengths[axis].setdefault(place if axis.within else place[0], length)
        if known != length:
            raise ValueError(
                f"collate: {origin.key!r} has both the lengths {known} and {length} along {axis.name!r} in "
                f"{origin.sample(place[0])}. To let them differ, put the name in brackets: [{axis.name!r}]."
            )

    depth = max(len(axis.within) for axis in lengths)  # so many axes are lists, and not part of the arrays
    entries: list[tuple[tuple[int, ...], Any]] = [((place,), value) for place, value in zip(places, values)]
    for axis in filter(None, axes[:depth]):
        for place, value in entries:
            if not is_sequence(value):
                raise ValueError(
                    f"collate: {origin.key!r} has {value!r:.40} in {origin.sample(place[0])}, where time_dims has the "
                    f"axis {axis.name!r}. Give one entry for each level of its lists."
                )
            note(axis, place, len(value))
        entries = [((*place, index), entry) for place, value in entries for index, entry in enumerate(value)]

    places = [place for place, _ in entries]
    free = [axis is not None for axis in axes[depth:]]
    arrays = _columns.unify(origin.at([place[0] for place in places]), [value for _, value in entries] or [[]], free)
    for place, array in zip(places, arrays):
        empty = False
        for each, length in zip(axes[depth:], array.shape):
            if each and (length or not empty):  # an empty list says nothing about the axes inside it
                note(each, place, length)
                empty = empty or not length
    return Column(axes, places, arrays, _columns.features_of(arrays[0].shape, free), lengths)


def copy_into(raw: np.ndarray, column: Column) -> None:
    if len(column.axes) == 1:
        for place, array in zip(column.places, column.arrays):
            raw[place, : len(array)] = array
    else:
        for place, array in zip(column.places, column.arrays):
            raw[(*place, *map(slice, array.shape))] = array


def feature_dims(key: str, sizes: Sequence[int]) -> list[rfx.Dim]:
    """Named, so that they are equal in all batches and all workers."""
    if len(sizes) == 1:
        return [rfx.Dim(sizes[0], name=f"{key}_feature")]
    return [rfx.Dim(size, name=f"{key}_feature{axis}") for axis, size in enumerate(sizes, 1)]
