"""One key's values in a batch, and how they become NumPy arrays of one dtype, in whatever form they came."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rfx._backends.on_numpy import exact_array
from rfx._backends.registry import backend_of

from .._samples import Sample, describe, is_number

#: What Python numbers become where no array under the same key says otherwise, by NumPy's kind.
_DEFAULTS = {"b": "bool", "i": "int64", "u": "uint64", "f": "float64", "c": "complex128"}
_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}

#: The number of a sample. For an entry of its nested lists, a tuple of that number and the entry's indices.
Place = Any


class Values(NamedTuple):
    """The `entries` under one key, and the place of each in the batch."""

    op: str
    samples: Sequence[Sample]
    key: str
    entries: list[Any]
    places: Sequence[Place]
    time_axis: int  # of an entry, as the pipeline has counted it

    def sample(self, index: int) -> str:
        """The name of the sample that holds an entry."""
        return name_at(self.samples, self.places[index])

    def without_none(self, stand_in: Any) -> Values:
        """If no entry is left, `stand_in` tells the dtype. It has no place."""
        places = [place for place, entry in zip(self.places, self.entries) if entry is not None]
        entries = [entry for entry in self.entries if entry is not None]
        return self._replace(entries=entries or [stand_in], places=places)

    def all_are(self, kind: str, test: Callable[[Any], bool]) -> bool:
        """Whether the entries are of this kind. Either all are, or none."""
        found = list(map(test, self.entries))
        if all(found):
            return True
        for index, entry in enumerate(self.entries):
            if found[index] and (is_number(entry) or len(entry)):  # an empty list may be one of strings
                raise self._mixed(kind, index, found.index(False))
        return False

    def _mixed(self, kind: str, good: int, bad: int) -> ValueError:
        remedy = "Give every sample the same kind of value"
        if self.entries[bad] is None:
            options = "pad_value and time_dims" if kind == "a sequence" and self.op == "collate" else "pad_value"
            remedy = f"Name the key in {options} to fill it in"
        return ValueError(
            f"{self.op}: {self.key!r} is {kind} in {self.sample(good)}, but {self.entries[bad]!r:.40} in "
            f"{self.sample(bad)}. {remedy}, or name it in meta_keys to get a list."
        )


def number_at(place: Place) -> int:
    return place[0] if isinstance(place, tuple) else place


def name_at(samples: Sequence[Sample], place: Place) -> str:
    return describe(samples[number_at(place)], number_at(place))


def as_arrays(values: Values) -> list[np.ndarray]:
    """The entries as arrays of one dtype. Python numbers say nothing of their width, and empty lists nothing at all."""
    op, key = values.op, values.key
    arrays = [_array(values, index) for index in range(len(values.entries))]
    telling = [index for index, array in enumerate(arrays) if array.shape != (0,)] or range(len(arrays))
    typed = [index for index in telling if _has_dtype(values.entries[index])]
    if typed:
        dtype = arrays[typed[0]].dtype
    else:
        kinds = sorted({array.dtype.kind for array in arrays if array.size}, key=lambda kind: (_RANKS[kind], kind))
        dtype = np.dtype(_DEFAULTS[kinds[-1] if kinds else "i"])

    for index, array in enumerate(arrays):
        if array.dtype == dtype:
            continue
        if array.size and (_has_dtype(values.entries[index]) or not _fits(array, dtype)):
            raise ValueError(
                f"{op}: {key!r} has the dtype {array.dtype} in {values.sample(index)}, but {dtype} in "
                f"{values.sample(typed[0]) if typed else 'the rest of the batch'}. Cast them to one dtype."
            )
        arrays[index] = array.astype(dtype) if array.size else np.zeros(array.shape, dtype)
    return arrays


def _array(values: Values, index: int) -> np.ndarray:
    op, key, entry = values.op, values.key, values.entries[index]
    try:
        if isinstance(entry, np.ma.MaskedArray) and np.ma.is_masked(entry):
            raise ValueError("it would lose its mask")
        array = on_numpy(entry)
        if array.dtype.kind in "OSUT":
            raise ValueError("its entries are not all numbers of up to 64 bits")
    except (TypeError, ValueError, RuntimeError) as error:
        nested = f" For lists of lists that differ in length, pass time_dims={{{key!r}: ('outer', ['inner'])}}."
        raise ValueError(
            f"{op}: {key!r} of {values.sample(index)} cannot be made a NumPy array: {str(error).rstrip('.')}. "
            "Give numbers on the host, with the same shape in every frame, or name the key in meta_keys."
            f"{nested if op == 'collate' else ''}"
        ) from error
    return array


def on_numpy(entry: Any) -> np.ndarray:
    if _holds_objects(entry):  # pandas has such an array for each level of nested lists
        entry = [on_numpy(part) if _holds_objects(part) else part for part in entry]
    try:
        return exact_array(entry)
    except TypeError:  # torch hands NumPy no bfloat16 or float8
        if isinstance(entry, (list, tuple)):
            return np.asarray([on_numpy(part) for part in entry])
        backend = backend_of(entry)
        if backend is None or backend.on_device(entry):
            raise
    try:
        return backend.to_numpy(entry)
    except ImportError:
        raise TypeError(f"NumPy holds {backend.dtype(entry)} only after `pip install ml_dtypes`") from None


def _holds_objects(entry: Any) -> bool:
    return isinstance(entry, np.ndarray) and entry.dtype == object and entry.ndim > 0


def _has_dtype(entry: Any) -> bool:
    while isinstance(entry, (list, tuple, range)) or _holds_objects(entry):
        if len(entry) == 0:
            return False
        entry = entry[0]
    return type(entry) not in (bool, int, float, complex)


def _fits(array: np.ndarray, dtype: np.dtype) -> bool:
    """Whether Python numbers may take `dtype`: their kind must fit, and none may wrap around or overflow."""
    if _RANKS[array.dtype.kind] > _RANKS.get(dtype.kind, 2):
        return False
    if dtype.kind in "iu":
        return np.iinfo(dtype).min <= int(array.min()) <= int(array.max()) <= np.iinfo(dtype).max
    with np.errstate(over="ignore"):
        return np.array_equal(np.isfinite(array.astype(dtype)), np.isfinite(array))
