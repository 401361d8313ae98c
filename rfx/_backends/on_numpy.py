"""The backend protocol on NumPy."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from .protocol import Array, Backend, Number, Raw, Size

_FUNCTIONS: dict[str, Any] = {"exp": np.exp, "log": np.log, "minimum": np.minimum, "maximum": np.maximum}
for _op in "add sub mul truediv floordiv mod pow neg abs lt le gt ge eq ne and_ or_ xor invert".split():
    _FUNCTIONS[_op] = getattr(operator, _op)
_REAL: dict[str, Any] = {
    "sqrt": np.sqrt,
    "rsqrt": lambda raw: 1 / np.sqrt(raw),
    "tanh": np.tanh,
    "sigmoid": lambda raw: 1 / (1 + np.exp(-raw)),
    "softplus": lambda raw: np.maximum(raw, 0) + np.log1p(np.exp(-np.abs(raw))),
}
_COMBINE: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}
# NumPy adds one value after the other, so a long sum in 32 bits would lose most of its digits.
_WIDER: dict[Any, Any] = {np.dtype(np.float32): np.float64, np.dtype(np.complex64): np.complex128}
_quietly = np.errstate(all="ignore")  # padding may hold anything, and must not cause warnings
_QUIET = {op: _quietly(function) for op, function in _FUNCTIONS.items()}
_EXACT = frozenset("add sub mul lt le gt ge eq ne minimum maximum".split())  # these never warn of integer arrays


@functools.cache
def _name(dtype: np.dtype[Any]) -> str:
    return dtype.name if dtype.kind in "biufc" else str(dtype)


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401  (it teaches NumPy these names)
    return np.dtype(name)


def exact_array(value: Any) -> Array:
    """``np.asarray``, which by itself rounds Python ints to floats if some need 64 unsigned bits, as hashes do."""
    array = np.asarray(value)
    if isinstance(value, (list, tuple)) and array.dtype == np.float64 and (array >= 2.0**63).any():
        if all(isinstance(number, int) for number in np.asarray(value, object).flat):
            return np.asarray(value, np.uint64 if array.min() >= 0 else object)
    return array


def _scalar(value: Number | None, dtype: np.dtype[Any]) -> Array:
    return np.zeros((), dtype) if value is None else np.asarray(value, dtype)


class NumpyBackend(Backend):
    name = "numpy"
    _exchanges = True

    def owns(self, raw: object) -> bool:
        return isinstance(raw, (np.ndarray, np.generic))

    def shape(self, raw: Raw) -> tuple[Size, ...]:
        return raw.shape

    def dtype(self, raw: Raw) -> str:
        return _name(raw.dtype)

    def view(self, raw: Raw) -> Array:
        return raw

    lend = view

    def to_numpy(self, raw: Raw) -> Array:
        return np.asarray(raw)

    def convert(self, raw: Raw, like: Raw) -> Raw:
        return raw

    def full(self, shape: Sequence[Size], value: Number | None, dtype: str, like: Raw) -> Raw:
        return np.full(shape, _scalar(value, numpy_dtype(dtype)))

    def arange(self, size: Size, like: Raw) -> Raw:
        return np.arange(size, dtype=np.int64)

    @_quietly
    def cast(self, raw: Raw, dtype: str) -> Raw:
        return np.asarray(raw).astype(numpy_dtype(dtype), copy=False)

    def reshape(self, raw: Raw, shape: Sequence[Size]) -> Raw:
        return np.asarray(raw).reshape(shape)

    def transpose(self, raw: Raw, order: Sequence[int]) -> Raw:
        return raw.transpose(order)

    def broadcast_to(self, raw: Raw, shape: Sequence[Size]) -> Raw:
        return raw if raw.shape == tuple(shape) else np.broadcast_to(raw, shape)

    def narrow(self, raw: Raw, axis: int, size: Size) -> Raw:
        return raw[(slice(None),) * axis + (slice(size),)]

    def concat(self, raws: Sequence[Raw]) -> Raw:
        return np.concatenate(raws)

    def elementwise(self, op: str, *operands: Raw) -> Raw:
        dtype = (operands[0] if self.owns(operands[0]) else operands[1]).dtype
        if dtype.isbuiltin != 1:  # some versions of ml_dtypes widen their floats when they meet a Python number
            operands = tuple([np.asarray(operand, dtype) for operand in operands])
        return np.asarray((_FUNCTIONS if dtype.kind == "i" and op in _EXACT else _QUIET)[op](*operands))

    def clamp(self, raw: Raw, low: Number | None, high: Number | None) -> Raw:
        return np.asarray(raw.clip(low, high), raw.dtype)

    def where(self, condition: Raw, a: Raw, b: Raw) -> Raw:
        a = a if self.owns(a) else _scalar(a, b.dtype)
        return np.where(condition, a, b if self.owns(b) else _scalar(b, a.dtype))

    @_quietly
    def reduce(self, op: str, raw: Raw, axis: int, identity: Number) -> Raw:
        if op != "argmax":
            dtype = _WIDER.get(raw.dtype, raw.dtype) if op == "sum" else raw.dtype
            return np.asarray(_COMBINE[op].reduce(raw, axis, dtype, initial=identity), raw.dtype)
        if raw.shape[axis] == 0:
            return np.zeros(raw.shape[:axis] + raw.shape[axis + 1 :], np.int64)
        return np.asarray(raw.argmax(axis), np.int64)

    @_quietly
    def cumsum(self, raw: Raw, axis: int) -> Raw:
        return raw.cumsum(axis, _WIDER.get(raw.dtype, raw.dtype)).astype(raw.dtype, copy=False)

    def _flipped(self, table: Raw) -> Raw:
        return table[:, ::-1].copy()

    def argsort(self, raw: Raw) -> Raw:
        return raw.argsort(kind="stable")

    @_quietly
    def function(self, name: str, raw: Raw) -> Raw:
        wide = raw.astype(np.float32) if raw.itemsize < 4 else raw
        return np.asarray(_REAL[name](wide), raw.dtype)

    @_quietly
    def matmul(self, a: Raw, b: Raw) -> Raw:
        dtype = np.dtype(np.float32) if a.dtype.kind not in "iu" and a.itemsize < 4 else a.dtype
        return np.matmul(a.astype(dtype, copy=False), b.astype(dtype, copy=False)).astype(a.dtype, copy=False)

    def order(self, raw: Raw, k: Size, descending: bool) -> Raw:
        if descending:
            return (raw.shape[1] - 1 - raw[:, ::-1].argsort(1, kind="stable"))[:, ::-1][:, :k]
        return raw.argsort(1, kind="stable")[:, :k]

    def nonzero(self, raw: Raw) -> Raw:
        return raw.nonzero()[0]

    def take_rows(self, rows: Raw, index: Raw, holes: bool, fill: Number | None) -> Raw:
        if not len(rows):
            return np.full((len(index), rows.shape[1]), _scalar(fill, rows.dtype))
        result = rows.take(index, axis=0)
        if holes:
            result[index < 0] = _scalar(fill, rows.dtype)
        return result

    @_quietly
    def scatter_rows(self, op: str, rows: Raw, index: Raw, size: Size, identity: Number) -> Raw:
        dtype = _WIDER.get(rows.dtype, rows.dtype) if op == "sum" else rows.dtype
        result = np.full((size, rows.shape[1]), identity, dtype)
        which = 0 if rows.shape[1] == 1 else slice(None)  # NumPy has a fast loop for vectors
        _COMBINE[op].at(result[:, which], index, rows.astype(dtype, copy=False)[:, which])
        return result.astype(rows.dtype, copy=False)

    def _copy(self, raw: Raw) -> Raw:
        return raw.copy()

    def _split(self, raw: Raw, axis: int, sizes: Sequence[int]) -> Sequence[Raw]:
        ends = itertools.accumulate(sizes)
        return [raw[(slice(None),) * axis + (slice(end - size, end),)] for size, end in zip(sizes, ends)]

    def _multiplies_into(self, dtype: str) -> bool:
        return dtype in ("float32", "float64")

    @_quietly
    def _matmul_into(self, a: Raw, b: Raw, result: Raw) -> None:
        np.matmul(a, b, out=result)

    def _lends(self, arrays: Sequence[Raw]) -> bool:
        for raw in arrays:
            if raw.dtype.hasobject:
                return False
        return True


NUMPY: Backend = NumpyBackend()
