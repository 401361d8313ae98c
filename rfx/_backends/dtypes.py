"""Dtypes by name, and the one promotion rule of all backends."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .protocol import Array, Backend, Number, Raw

BOOL, INT, FLOAT, COMPLEX = range(4)

INT_RANGE = {f"int{n}": (-(2 ** (n - 1)), 2 ** (n - 1) - 1) for n in (8, 16, 32, 64)}
INT_RANGE |= {f"uint{n}": (0, 2**n - 1) for n in (8, 16, 32, 64)}
FLOAT_MAX = {
    "float8_e4m3fn": 448.0,
    "float8_e5m2": 57344.0,
    "float16": 65504.0,
    "bfloat16": 3.3895313892515355e38,
    "float32": 3.4028234663852886e38,
    "float64": 1.7976931348623157e308,
}
KINDS = {"bool": BOOL, "complex64": COMPLEX, "complex128": COMPLEX}
KINDS |= dict.fromkeys(INT_RANGE, INT) | dict.fromkeys(FLOAT_MAX, FLOAT)
BITS = {name: int("".join(filter(str.isdigit, name.split("_")[0])) or 8) for name in KINDS}
BYTES = {name: bits // 8 for name, bits in BITS.items()}
PLAIN_FLOATS = ("float32", "float64", "bfloat16", "float16")  # every framework computes with these
MODES = ("sum", "mean", "max", "min", "logsumexp")
DEFAULT = ("bool", "int64", "float32", "complex64")  # by kind

# Some framework lacks arithmetic on each of these, so all backends do it in a wider dtype.
WORKING = {
    "uint16": "int64",
    "uint32": "int64",
    "uint64": "int64",
    "float8_e4m3fn": "float32",
    "float8_e5m2": "float32",
}


FAR = 2**30  # 32-bit indices count fewer positions than this, so that no sum of two of them wraps around


class TooWide(ValueError):
    """An integer does not fit the dtype in which a backend would hold it."""


def dtype_name(op: str, dtype: Any) -> str:
    """The name of a dtype that is given as a string, or as any framework's dtype object."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else getattr(dtype, "name", None) or str(dtype)
    name = name.removeprefix("torch.")
    if name not in KINDS:
        raise TypeError(f"{op}: {dtype!r} is not a dtype that rfx knows. Use one of {', '.join(KINDS)}.")
    return name


def kind(op: str, dtype: str) -> int:
    if dtype not in KINDS:
        raise TypeError(f"{op}: values of dtype {dtype} can be moved, but not computed with. Convert them to numbers.")
    return KINDS[dtype]


def promote(op: str, a: str, b: str) -> str:
    """The higher kind wins (bool < int < float < complex); within a kind, the smallest dtype that holds both."""
    if a == b:
        return a
    if (kind(op, a), BITS.get(a)) < (kind(op, b), BITS.get(b)):
        a, b = b, a
    if KINDS[a] != KINDS[b]:
        return "complex128" if b == "float64" else a
    if KINDS[a] == INT and a.startswith("u") != b.startswith("u"):
        signed, unsigned = (b, a) if a.startswith("u") else (a, b)
        if unsigned == "uint64":
            raise TypeError(f"{op}: no dtype holds both {a} and {b}. Cast one of them with rfx.cast.")
        return f"int{max(BITS[signed], 2 * BITS[unsigned])}"
    return "float32" if BITS[a] == BITS[b] else a


def as_number(value: object) -> Number | None:
    """A Python or NumPy number as a Python one; None for anything else."""
    if isinstance(value, np.generic):
        value = value.item()
    return value if isinstance(value, (bool, int, float, complex)) else None


def number_kind(value: Number) -> int:
    if isinstance(value, int):
        return BOOL if isinstance(value, bool) else INT
    return FLOAT if isinstance(value, float) else COMPLEX


def promote_number(op: str, dtype: str, value: Number) -> str:
    """A number takes the Tensor's dtype if its kind fits."""
    wanted = number_kind(value)
    return dtype if wanted <= kind(op, dtype) else promote(op, dtype, DEFAULT[wanted])


def fit(op: str, value: Any, dtype: str) -> Number:
    """The number as a value of the dtype. An integer never wraps around; a float overflows to infinity."""
    target = kind(op, dtype)
    if target == COMPLEX:
        return complex(value)
    if isinstance(value, complex) or (target < FLOAT and isinstance(value, float) and not value.is_integer()):
        raise TypeError(f"{op}: the number {value} is not a value of dtype {dtype}. Cast the Tensor with rfx.cast.")
    if target == FLOAT:
        if value == value and abs(value) > FLOAT_MAX[dtype]:  # torch.compile cannot compare NaN with a symbol
            return math.inf if value > 0 else -math.inf
        return float(value)
    low, high = INT_RANGE.get(dtype, (0, 1))
    if not low <= value <= high:
        raise ValueError(f"{op}: the number {value} does not fit dtype {dtype}. Cast the Tensor with rfx.cast.")
    return int(value) if target == INT else bool(value)


def identity(op: str, dtype: str) -> Number:
    """The value that changes no ``sum``, ``max`` or ``min``."""
    top = FLOAT_MAX[dtype] if dtype == "float8_e4m3fn" else math.inf  # that one has no infinity
    low, high = INT_RANGE.get(dtype, (-top, top))
    return 0 if op == "sum" else high if op == "min" else low


def accumulator(op: str, dtype: str) -> str:
    """The dtype in which to sum: int64 for bools and integers, and at least float32 for floats."""
    return "int64" if kind(op, dtype) <= INT else "float32" if BITS[dtype] < 32 else dtype


def sum_dtype(op: str, dtype: str) -> str:
    return dtype if kind(op, dtype) > INT or dtype == "uint64" else "int64"


def float_dtype(op: str, dtype: str, complex_too: bool) -> str:
    if kind(op, dtype) == COMPLEX and not complex_too:
        raise TypeError(f"{op}: it is not defined on {dtype}. Pass real values.")
    return "float32" if kind(op, dtype) <= INT else dtype


def reduced_dtype(op: str, mode: str, dtype: str) -> str:
    """The dtype of a reduction's result. It checks the mode, too."""
    if mode not in MODES:
        raise ValueError(f"{op}: {mode!r} is not a mode. Use one of {', '.join(MODES)}.")
    if mode in ("mean", "logsumexp"):
        return float_dtype(op, dtype, mode == "mean")
    if mode != "sum" and kind(op, dtype) == COMPLEX:
        raise TypeError(f"{op}: {dtype} values have no order. Reduce their abs.")
    return sum_dtype(op, dtype) if mode == "sum" else dtype


def fill_value(op: str, value: Any, dtype: str) -> Number | None:
    """A number to write into an array of this dtype. Zero becomes None, which every dtype has, strings too."""
    if type(value) is int and value == 0:
        return None
    number = as_number(value)
    if number is None:
        raise TypeError(f"{op}: the value to fill with must be a number, got {type(value).__name__}.")
    return None if isinstance(number, int) and number == 0 else fit(op, number, dtype)


def working_dtype(backend: Backend, dtype: str) -> str:
    """The dtype in which to compute. A backend that has none wider computes in this one."""
    if not backend._narrows:
        return WORKING.get(dtype, dtype)
    dtype = backend.held_dtype(dtype)
    working = backend.held_dtype(WORKING.get(dtype, dtype))
    return dtype if dtype == "uint32" and working == "int32" else working


def to_ordered(backend: Backend, raw: Raw, dtype: str) -> tuple[Raw, str]:
    """The values in a dtype that every framework can compare, in the same order; and that dtype."""
    working = "uint8" if dtype == "bool" else working_dtype(backend, dtype)
    raw = raw if working == dtype else backend.cast(raw, working)
    return _sign_flipped(backend, raw, dtype), working


def from_ordered(backend: Backend, raw: Raw, dtype: str) -> Raw:
    return backend.cast(_sign_flipped(backend, raw, dtype), dtype)


def _sign_flipped(backend: Backend, raw: Raw, dtype: str) -> Raw:
    return backend.elementwise("xor", raw, -(2**63)) if dtype == "uint64" and backend._index == "int64" else raw


def to_index(backend: Backend, raw: Raw) -> Raw:
    """Integers in the backend's dtype for indices. Those too large for it saturate, so they stay out of range."""
    dtype, index = backend.dtype(raw), backend._index
    if dtype == index:
        return raw
    raw = backend.cast(raw, index)
    return backend.where(raw < 0, INT_RANGE[index][1], raw) if dtype == f"u{index}" else raw


def index_beside(backend: Backend, raw: Raw, like: Raw) -> Raw:
    """``to_index`` of an array that may be NumPy's, and wider than the backend can hold."""
    if backend._narrows and type(raw) is np.ndarray and raw.itemsize == 8 and backend._index == "int32":
        raw = np.asarray(raw.clip(0 if raw.dtype.kind == "u" else -FAR, FAR), np.int32)
    return to_index(backend, backend.convert(raw, like))


def index_number(backend: Backend, number: int) -> int:
    """An index or an offset that leaves room to add a position. If it was out of range, it still is."""
    return max(-FAR, min(number, FAR)) if backend._index == "int32" else number


def check_positions(backend: Backend, count: int) -> int:
    """Refuse more positions than the backend's indices can count."""
    if backend._index == "int32" and count >= FAR:
        raise ValueError(
            f"{count} positions are too many for the 32-bit indices of {backend.name}, which count up to {FAR - 1}. "
            "Split the batch, or turn on 64 bits (jax_enable_x64)."
        )
    return count


def narrowed(backend: Backend, array: Array) -> Array:
    """A NumPy array in the dtype that the backend holds it in. No integer wraps around."""
    if array.itemsize < 8 or (dtype := backend.held_dtype(array.dtype.name)) == array.dtype.name:
        return array
    if dtype in INT_RANGE and array.size:
        for value in (int(array.min()), int(array.max())):
            if not INT_RANGE[dtype][0] <= value <= INT_RANGE[dtype][1]:
                raise TooWide(
                    f"{backend.name} holds {array.dtype} as {dtype}, which the value {value} does not fit. "
                    "Turn on 64 bits (jax_enable_x64), or keep such values on NumPy."
                )
    with np.errstate(over="ignore"):
        return array.astype(dtype)
