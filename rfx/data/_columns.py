"""Turning one key's values in a batch, in whatever form they came, into NumPy arrays of one dtype and shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rfx._backends.on_numpy import exact_array

from ._samples import is_number, is_sequence

#: What Python numbers become where no array under the same key says otherwise, by NumPy's kind.
_DEFAULTS = {"b": "bool", "i": "int64", "u": "uint64", "f": "float64", "c": "complex128"}
_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
_FIRST = (True,)


class Origin(NamedTuple):
    """Where values come from, for error messages. `sample` names the sample that holds the value of an index."""

    op: str
    key: str
    sample: Callable[[int], str]

    def at(self, indices: Sequence[int]) -> Origin:
        """The origin of other values, each of which is or lies in the value at its entry of `indices`."""
        return Origin(self.op, self.key, lambda index: self.sample(indices[index]))


def sequences(origin: Origin, values: list[Any]) -> list[np.ndarray] | None:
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
    return unify(origin, values) if are_sequences(origin, values) else None


def are_sequences(origin: Origin, values: list[Any]) -> bool:
    found = [is_sequence(value) for value in values]
    if all(found):
        return True
    # An empty list among lists of strings is not a sequence of numbers.
    filled = [index for index, value in enumerate(values) if found[index] and len(value)]
    if filled:
        raise _mixed(origin, "a sequence", filled[0], found.index(False), values)
    return False


def scalars(origin: Origin, values: list[Any]) -> np.ndarray | None:
    """The values as one array, or None if they are not numbers."""
    types = set(map(type, values))
    if len(types) == 1 and isinstance(values[0], (int, float, np.number)):
        if (array := np.array(values)).dtype.kind in "bi" or not isinstance(values[0], int):
            return array
    found = [is_number(value) for value in values]
    if all(found):
        return np.array(unify(origin, values, ()))
    if any(found):
        raise _mixed(origin, "a number", found.index(True), found.index(False), values)
    return None


def _mixed(origin: Origin, what: str, good: int, bad: int, values: list[Any]) -> ValueError:
    op, key, name = origin
    remedy = "Give every sample the same kind of value"
    if values[bad] is None:
        options = "pad_value and time_dims" if what == "a sequence" and op == "collate" else "pad_value"
        remedy = f"Name the key in {options} to fill it in"
    return ValueError(
        f"{op}: {key!r} is {what} in {name(good)}, but {values[bad]!r:.40} in {name(bad)}. "
        f"{remedy}, or name it in meta_keys to get a list."
    )


def unify(origin: Origin, values: list[Any], free: Sequence[bool] = _FIRST) -> list[np.ndarray]:
    """The values as arrays of one dtype, whose shapes differ only in the leading axes that are `free`."""
    op, key, name = origin
    arrays = [_array(origin, index, value) for index, value in enumerate(values)]

    # An empty list says nothing about dtype and features, and Python numbers say nothing about their width.
    shaped = [index for index, array in enumerate(arrays) if array.shape != (0,)]
    typed = [index for index in shaped or range(len(arrays)) if _has_dtype(values[index])]
    if typed:
        dtype = arrays[typed[0]].dtype
    else:
        kinds = sorted({array.dtype.kind for array in arrays if array.size}, key=lambda kind: (_RANKS[kind], kind))
        dtype = np.dtype(_DEFAULTS[kinds[-1] if kinds else "i"])

    features = features_of(arrays[shaped[0]].shape, free) if shaped else ()
    for index in shaped:
        array = arrays[index]
        if array.ndim < len(free):
            raise ValueError(
                f"{op}: {key!r} has fewer axes in {name(index)} than time_dims gives it. Give one entry for each axis."
            )
        if (found := features_of(array.shape, free)) != features:
            axes = "the first axis, time," if tuple(free) == _FIRST else "the axes that time_dims names"
            remedy = f" Name each axis that differs, as in time_dims={{{key!r}: (None, 'time')}} for channels first."
            raise ValueError(
                f"{op}: {key!r} has the feature shape {found} in {name(index)}, but {features} in {name(shaped[0])}. "
                f"Only {axes} may differ between samples.{remedy if op == 'collate' else ''}"
            )
        if array.dtype != dtype and array.size and (_has_dtype(values[index]) or not _fits(array, dtype)):
            raise ValueError(
                f"{op}: {key!r} has the dtype {array.dtype} in {name(index)}, but {dtype} in "
                f"{name(typed[0]) if typed else 'the rest of the batch'}. Cast them to one dtype."
            )
    shape = arrays[shaped[0]].shape if shaped else (0,) * len(free)
    empty = [0 if axis < len(free) and free[axis] else size for axis, size in enumerate(shape)]
    return [
        array.astype(dtype, copy=False) if array.size else np.zeros(empty if array.ndim == 1 else array.shape, dtype)
        for array in arrays
    ]


def features_of(shape: tuple[int, ...], free: Sequence[bool]) -> tuple[int, ...]:
    if free is _FIRST:
        return shape[1:]
    return tuple(size for axis, size in enumerate(shape) if axis >= len(free) or not free[axis])


def _array(origin: Origin, index: int, value: Any) -> np.ndarray:
    op, key, name = origin
    try:
        if np.ma.is_masked(value):
            raise ValueError("it would lose its mask")
        array = exact_array(value.tolist() if isinstance(value, np.ndarray) and value.dtype == object else value)
        if array.dtype.kind in "OSUT":
            raise ValueError("its entries are not all numbers of up to 64 bits")
    except (TypeError, ValueError, RuntimeError) as error:
        nested = f" For lists of lists that differ in length, pass time_dims={{{key!r}: ('outer', ['inner'])}}."
        raise ValueError(
            f"{op}: {key!r} of {name(index)} cannot be made a NumPy array: {str(error).rstrip('.')}. "
            "Give numbers on the host, with the same shape in every frame, or name the key in meta_keys."
            f"{nested if op == 'collate' else ''}"
        ) from error
    return array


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
