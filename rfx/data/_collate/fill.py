"""The option `pad_value`: what an array holds where no sample has a value."""

from __future__ import annotations

import cmath
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._samples import is_number
from .values import on_numpy


class Fill:
    """One number for all keys, or a dict for some. `named` is that dict; only its keys may be None in a sample."""

    def __init__(self, op: str, pad_value: Any) -> None:
        self._op = op
        self._default: complex = 0
        self.named: dict[str, complex] = {}
        if isinstance(pad_value, Mapping):
            self.named = {key: self._number(f"pad_value[{key!r}]", value) for key, value in pad_value.items()}
        else:
            self._default = self._number("pad_value", pad_value)

    def _number(self, option: str, value: Any) -> complex:
        if not is_number(value):
            remedy = " Pass the id of a token, such as 0." if value is None or isinstance(value, str) else ""
            raise TypeError(f"{self._op}: {option} must be a number, got {value!r:.40}.{remedy}")
        return value if type(value) is int else on_numpy(value).item()

    def array(self, key: str, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """A new array that holds the key's pad value, which may be rounded only if `dtype` is a float."""
        value = self.named.get(key, self._default)
        if type(value) is int and value == 0:
            return np.zeros(shape, dtype)
        try:
            with np.errstate(all="ignore"):
                cast = np.array(value, dtype)
            kept = cast.item()
            fits = kept == value if dtype.kind in "biu" else _kind(kept) == _kind(value)
        except (OverflowError, TypeError, ValueError):
            fits = False
        if not fits:
            raise ValueError(
                f"{self._op}: pad_value {value} does not fit {key!r}, which has the dtype {dtype}. Cast {key!r} to a "
                "dtype that holds it, or pass pad_value as a dict with a value for each key that is not to get 0."
            )
        return np.full(shape, cast)


def _kind(value: complex) -> tuple[bool, bool]:
    return cmath.isinf(value), cmath.isnan(value)
