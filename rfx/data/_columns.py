"""Turning one key's values in a batch, in whatever form they came, into NumPy arrays of one dtype and shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rfx._backends.on_numpy import exact_array

from ._samples import Sample, describe, is_number, is_sequence

#: What Python numbers become where no array under the same key says otherwise, by NumPy's kind.
_DEFAULTS = {"b": "bool", "i": "int64", "u": "uint64", "f": "float64", "c": "complex128"}
_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


def sequences(key: str, values: list[Any], samples: Sequence[Sample]) -> list[np.ndarray] | None:
    """The values as arrays with the same dtype and feature shape, or None if they are not sequences."""
    first = values[0]
    if type(first) is np.ndarray and first.ndim and first.dtype.kind in _RANKS:
        dtype, ndim, features = first.dtype, first.ndim, first.shape[1:]
        for value in values:
            if type(value) is not np.ndarray or value.dtype != dtype or value.ndim != ndim:
                break
            if features and value.shape[1:] != features:
                break
        else:
            return values
    found = [is_sequence(value) for value in values]
    if all(found):
        return _unify(key, values, samples)
    # An empty list among lists of strings is not a sequence of numbers.
    filled = [index for index, value in enumerate(values) if found[index] and len(value)]
    if filled:
        raise _mixed(key, "a sequence", filled[0], found.index(False), values, samples)
    return None


def scalars(key: str, values: list[Any], samples: Sequence[Sample]) -> np.ndarray | None:
    """The values as one array, or None if they are not numbers."""
    types = set(map(type, values))
    if len(types) == 1 and isinstance(values[0], (int, float, np.number)):
        if (array := np.array(values)).dtype.kind in "bi" or not isinstance(values[0], int):
            return array
    found = [is_number(value) for value in values]
    if all(found):
        return np.array(_unify(key, values, samples))
    if any(found):
        raise _mixed(key, "a number", found.index(True), found.index(False), values, samples)
    return None


def _mixed(key: str, what: str, good: int, bad: int, values: list[Any], samples: Sequence[Sample]) -> ValueError:
    return ValueError(
        f"collate: {key!r} is {what} in {describe(samples[good], good)}, but {values[bad]!r:.40} in "
        f"{describe(samples[bad], bad)}. Give every sample the same kind of value."
    )


def _unify(key: str, values: list[Any], samples: Sequence[Sample]) -> list[np.ndarray]:
    def name(index: int) -> str:
        return describe(samples[index], index)

    arrays = []
    for index, value in enumerate(values):
        try:
            if np.ma.is_masked(value):
                raise ValueError("it would lose its mask")
            array = exact_array(value.tolist() if isinstance(value, np.ndarray) and value.dtype == object else value)
            if array.dtype.kind in "OSUT":
                raise ValueError("its entries are not all numbers of up to 64 bits")
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"collate: {key!r} of {name(index)} cannot be made a NumPy array: {error}. "
                "Give numbers on the host, with the same shape in every frame."
            ) from error
        arrays.append(array)

    # An empty list says nothing about dtype and features, and Python numbers say nothing about their width.
    shaped = [index for index, array in enumerate(arrays) if array.shape != (0,)] or range(len(arrays))
    typed = [index for index in shaped if _has_dtype(values[index])]
    features = arrays[shaped[0]].shape[1:]
    if typed:
        dtype = arrays[typed[0]].dtype
    else:
        kinds = sorted({array.dtype.kind for array in arrays if array.size}, key=lambda kind: (_RANKS[kind], kind))
        dtype = np.dtype(_DEFAULTS[kinds[-1] if kinds else "i"])

    for index in shaped:
        array = arrays[index]
        if array.shape[1:] != features:
            raise ValueError(
                f"collate: {key!r} has the feature shape {array.shape[1:]} in {name(index)}, but {features} in "
                f"{name(shaped[0])}. Only the first axis, time, may differ between samples."
            )
        if array.dtype != dtype and array.size and (_has_dtype(values[index]) or not _fits(array, dtype)):
            raise ValueError(
                f"collate: {key!r} has the dtype {array.dtype} in {name(index)}, but {dtype} in "
                f"{name(typed[0]) if typed else 'the rest of the batch'}. Cast them to one dtype."
            )
    return [
        array.astype(dtype, copy=False) if array.size else np.zeros((len(array), *features), dtype) for array in arrays
    ]


def _has_dtype(value: Any) -> bool:
    while isinstance(value, (list, tuple, range)) or (isinstance(value, np.ndarray) and value.dtype == object):
        if len(value) == 0:
            return False
        value = value[0]
    return type(value) not in (bool, int, float, complex)


def _fits(array: np.ndarray, dtype: np.dtype) -> bool:
    """Whether Python numbers may take `dtype`: their kind must fit, and an int must not wrap around."""
    if _RANKS[array.dtype.kind] > _RANKS.get(dtype.kind, 2):
        return False
    return dtype.kind not in "iu" or np.iinfo(dtype).min <= int(array.min()) <= int(array.max()) <= np.iinfo(dtype).max
