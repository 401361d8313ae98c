"""Arithmetic, comparisons and choices, with operands aligned by Dim."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from ._backend import NUMPY, Backend, Number, Raw, backend_named, backend_of, host_backend, unwrap
from ._dim import Dim
from ._dims import check_dims, check_volume, describe, union
from ._dtypes import (
    BITS,
    BOOL,
    COMPLEX,
    DEFAULT,
    FLOAT,
    INT,
    INT_RANGE,
    KINDS,
    WORKING,
    as_number,
    dtype_name,
    fit,
    from_ordered,
    kind,
    number_kind,
    promote,
    promote_number,
    to_ordered,
)
from ._place import Place, masked, place
from ._tensor import Tensor, check_tensor, make

Operand = Tensor | Number

_ORDERINGS = ("lt", "le", "gt", "ge")
_COMPARISONS = (*_ORDERINGS, "eq", "ne")
_EXTREMA = ("minimum", "maximum")
_BITWISE = ("and_", "or_", "invert")
_PARTIAL = ("floordiv", "mod", "pow")  # some integers make them fail
_PLAIN_FLOATS = ("float32", "bfloat16", "float16", "float64")


def as_operand(op: str, value: Any) -> Operand:
    if isinstance(value, Tensor):
        return value
    if type(value).__name__ == "SymInt" or (type(value) is int and host_backend().decide(value < 2**62) is None):
        torch = backend_named("torch")  # its symbol for an int, which under torch.compile passes for one
        return make(torch.full((), value, "int64", None), (), torch, "int64")
    number = as_number(value)
    if number is not None:
        return number
    backend = backend_of(value) or backend_of(value := unwrap(value))
    if backend is not None and not len(backend.shape(value)):
        return Tensor(None, (), raw_tensor=value)
    return check_tensor(op, "an operand that is not a number", value)


def tensors_of(operands: Sequence[Any]) -> list[Tensor]:
    return [x for x in operands if isinstance(x, Tensor)]


def joint_dims(op: str, tensors: Sequence[Tensor], allow_broadcast_all_sources: bool) -> tuple[Dim, ...]:
    """The result's Dims: those of the first operand that holds all, or else all in the order of appearance."""
    dims = union(*[x._dims for x in tensors])
    for x in tensors:
        if len(x._dims) == len(dims):
            return x._dims
    check_dims(op, dims)
    if tensors and not allow_broadcast_all_sources:
        raise ValueError(
            f"{op}: no operand holds all the Dims of the others: {', '.join(describe(x._dims) for x in tensors)}. "
            "If every combination is meant, pass allow_broadcast_all_sources=True (to rfx.combine, for an operator)."
        )
    check_volume(op, dims, "bool")
    return dims


def joint_dtype(op: str, operands: Sequence[Operand]) -> str:
    tensors = tensors_of(operands)
    dtype = tensors[0]._dtype if tensors else "bool"
    for x in tensors:
        dtype = promote(op, dtype, x._dtype)
    for number in operands:
        if not isinstance(number, Tensor):
            dtype = promote_number(op, dtype, number)
    return dtype


def prepare(op: str, at: Place, x: Operand, dims: Sequence[Dim], dtype: str) -> Raw:
    """An operand as an aligned array of this dtype, or as a number that fits it."""
    if not isinstance(x, Tensor):
        return fit(op, x, dtype)
    raw = at.align(x, dims)
    return raw if x._dtype == dtype else at.backend.cast(raw, dtype)


def _result(at: Place, raw: Raw, dims: tuple[Dim, ...], dtype: str, tensors: Sequence[Tensor]) -> Tensor:
    """Keep the operands' ``sparse_dim`` and ``feature_dim`` where they agree."""
    sparse = union([x._sparse for x in tensors if x._sparse is not None and dtype in INT_RANGE])
    feature = union([x._feature for x in tensors if x._feature is not None])
    return make(
        raw, dims, at.backend, dtype, None, sparse[0] if len(sparse) == 1 else None, feature[0] if feature else None
    )


def records_gradient(tensors: Sequence[Tensor]) -> bool:
    return any(x._backend.records_gradient(x._raw) for x in tensors)


def _snapshot(backend: Backend, x: Any) -> Any:
    """An operand to keep for a gradient. A framework cannot tell if a NumPy array is overwritten meanwhile."""
    on_numpy = isinstance(x, Tensor) and x._backend is NUMPY and not backend.tracing()
    return x._like(x._raw.copy(), x._dims) if on_numpy else x


def _compute_dtype(op: str, dtype: str) -> str:
    category = kind(op, dtype)
    if (
        (op in _BITWISE and category > INT)
        or (category == COMPLEX and op in (*_ORDERINGS, *_EXTREMA, "floordiv", "mod"))
        or (dtype == "uint64" and op in _PARTIAL)
    ):
        raise TypeError(f"{op}: it is not defined on {dtype}. Cast the operands with rfx.cast.")
    if op == "truediv" and category <= INT:
        return "float32"
    return "int64" if category == BOOL and op not in (*_BITWISE, *_COMPARISONS, *_EXTREMA) else dtype


def compute(backend: Backend, op: str, dtype: str, *raws: Raw) -> Raw:
    """``backend.elementwise`` on arrays of any dtype, those included that the framework can only store."""
    if op in (*_ORDERINGS, *_EXTREMA) and (dtype in WORKING or dtype == "bool"):
        raw = backend.elementwise(op, *[to_ordered(backend, raw, dtype)[0] for raw in raws])
        return from_ordered(backend, raw, dtype) if op in _EXTREMA else raw
    if dtype not in WORKING:
        return backend.elementwise(op, *raws)
    raw = backend.elementwise(op, *[backend.cast(raw, WORKING[dtype]) for raw in raws])
    return raw if op in _COMPARISONS else backend.cast(raw, dtype)


def _plain(op: str, a: Any, b: Any) -> Tensor | None:
    """The common case, with nothing to align, promote or protect; None for any other."""
    if type(a) is not Tensor or a._dtype not in _PLAIN_FLOATS or op in _BITWISE:
        return None
    backend = a._backend
    if type(b) is Tensor:
        if b._backend is not backend or b._dtype != a._dtype or b._dims != a._dims[len(a._dims) - len(b._dims) :]:
            return None
        feature, b = a._feature or b._feature, b._raw
        if backend.on_device(b) != backend.on_device(a._raw) or backend.records_gradient(b):
            return None
    elif type(b) is float or (type(b) is int and backend.decide(b < 2**62)):
        feature, b = a._feature, fit(op, b, a._dtype)
    else:
        return None
    if backend.records_gradient(a._raw):
        return None
    dtype = "bool" if op in _COMPARISONS else a._dtype
    return make(backend.elementwise(op, a._raw, b), a._dims, backend, dtype, None, None, feature)


def binary(op: str, a: Any, b: Any, allow_broadcast_all_sources: bool = False) -> Tensor:
    plain = _plain(op, a, b)
    if plain is not None:
        return plain
    operands = [as_operand(op, a), as_operand(op, b)]
    tensors = tensors_of(operands)
    dims = joint_dims(op, tensors, allow_broadcast_all_sources)
    dtype = _compute_dtype(op, joint_dtype(op, operands))
    at = place(op, tensors)
    backend = at.backend
    if op in _COMPARISONS and dtype in INT_RANGE:
        low, high = INT_RANGE[dtype]
        stand_ins: list[Any] = [0 if isinstance(x, Tensor) else x for x in operands]
        if not all(low <= x <= high for x in stand_ins):  # then every value of the dtype compares as 0 does
            return _result(at, at.full(dims, getattr(operator, op)(*stand_ins), "bool"), dims, "bool", tensors)
    gradient = op not in _COMPARISONS and records_gradient(tensors)
    if gradient and op == "mul" and len(tensors) == 2:  # each factor meets the other's gradient, and 0 * NaN is NaN
        operands = [x if x._zeroed else masked(op, x, None) for x in tensors]
    if gradient and op not in ("add", "sub"):
        operands = [_snapshot(backend, x) for x in operands]
    raws = [prepare(op, at, x, dims, dtype) for x in operands]
    divides = op == "truediv" and isinstance(operands[1], Tensor)
    partial = op in _PARTIAL and KINDS[dtype] == INT
    protect = partial or (gradient and (divides or op in _PARTIAL))
    valid = at.valid(dims) if protect else None
    for i, x in enumerate(operands):
        if isinstance(x, Tensor):
            raws[i] = raws[i] if valid is None else backend.where(valid, raws[i], fit(op, 1, dtype))
        elif not tensors or dtype in WORKING or dtype == "bool" or (gradient and op in _EXTREMA):
            raws[i] = at.full((), raws[i], dtype)
    if partial:
        raws[1] = _check_integer_operand(op, at, operands[1], raws[1], dims, dtype)
    if gradient and op in _EXTREMA:  # the frameworks share a tie's gradient differently; here the first operand gets it
        first, second = raws
        wins = compute(backend, "lt" if op == "minimum" else "gt", dtype, second, first)
        raw = backend.where(
            backend.elementwise("or_", wins, compute(backend, "ne", dtype, second, second)), *raws[::-1]
        )
    else:
        raw = compute(backend, op, dtype, *raws)
    return _result(at, raw, dims, "bool" if op in _COMPARISONS else dtype, tensors)


def _check_integer_operand(op: str, at: Place, x: Any, raw: Raw, dims: Sequence[Dim], dtype: str) -> Raw:
    """Refuse a divisor of 0 or a negative exponent, and make it harmless in case the assert is dropped."""
    problem = f"{op}: an integer {'exponent is negative' if op == 'pow' else 'divisor is 0'}"
    remedy = ". Cast the operands to a float dtype, or replace it with rfx.where."
    test = "ge" if op == "pow" else "ne"
    if not isinstance(x, Tensor):
        if not getattr(operator, test)(x, 0):
            raise ValueError(problem + remedy)
        return raw
    ok = compute(at.backend, test, dtype, raw, at.full((), 0, dtype))
    at.require(ok, dims, ValueError, problem + remedy, lambda position: problem + position + remedy)
    return at.backend.where(ok, raw, 1)


def unary(op: str, x: Tensor) -> Tensor:
    dtype = _compute_dtype(op, x._dtype)
    if op == "abs" and records_gradient([x]):
        x = masked(op, x, None)
    backend = x._backend
    raw = compute(backend, op, dtype, x._raw if dtype == x._dtype else backend.cast(x._raw, dtype))
    if op == "abs" and KINDS[dtype] == COMPLEX:
        dtype = f"float{BITS[dtype] // 2}"
    return make(raw, x._dims, backend, dtype, None, x._sparse, x._feature)


_OPERATORS = dict(zip("+ - * / // % ** & |".split(), "add sub mul truediv floordiv mod pow and_ or_".split()))
_OPERATORS |= dict(zip("< <= > >= == !=".split(), _COMPARISONS))


def combine(a: Operand, op: str, b: Operand, *, allow_broadcast_all_sources: bool = False) -> Tensor:
    """``a op b`` as a call, so that it can allow each operand Dims that the other lacks: ``[T], [U] -> [T, U]``.

    >>> t, u = rfx.Dim(2, name="t"), rfx.Dim(3, name="u")
    >>> combine(rfx.range_over_dim(t), "+", rfx.range_over_dim(u), allow_broadcast_all_sources=True).to_list()
    [[0, 1, 2], [1, 2, 3]]
    """
    if not isinstance(op, str) or op not in _OPERATORS:
        raise ValueError(f"combine: {op!r} is not an operator. Use one of {' '.join(_OPERATORS)}.")
    return binary(_OPERATORS[op], a, b, allow_broadcast_all_sources)


def minimum(a: Operand, b: Operand, *, allow_broadcast_all_sources: bool = False) -> Tensor:
    """The smaller of two values. NaN wins, and at a tie the gradient goes to ``a``.

    >>> minimum(rfx.from_list([[1, 5], [7]]), 4).to_list()
    [[1, 4], [4]]
    """
    return binary("minimum", a, b, allow_broadcast_all_sources)


def maximum(a: Operand, b: Operand, *, allow_broadcast_all_sources: bool = False) -> Tensor:
    """The larger of two values. NaN wins, and at a tie the gradient goes to ``a``.

    >>> maximum(rfx.from_list([[1, 5], [7]]), 4).to_list()
    [[4, 5], [7]]
    """
    return binary("maximum", a, b, allow_broadcast_all_sources)


def logical_not(x: Tensor) -> Tensor:
    """``~x`` of a bool Tensor as a call, since torch.compile cannot trace that operator on a Tensor.

    >>> logical_not(rfx.from_list([[1, 5], [7]]) > 4).to_list()
    [[True, False], [False]]
    """
    if check_tensor("logical_not", "x", x)._dtype != "bool":
        raise TypeError(f"logical_not: x must be bool, got {x._dtype}. Compare it, as in `x == 0`.")
    return unary("invert", x)


def where(cond: Tensor | bool, a: Operand, b: Operand, *, allow_broadcast_all_sources: bool = False) -> Tensor:
    """``a`` where ``cond`` is True, else ``b``.

    >>> x = rfx.from_list([[1, 5], [7]])
    >>> where(x > 4, x, -1).to_list()
    [[-1, 5], [7]]
    """
    condition, *choices = [as_operand("where", x) for x in (cond, a, b)]
    given = condition._dtype if isinstance(condition, Tensor) else DEFAULT[number_kind(condition)]
    if given != "bool":
        raise TypeError(f"where: the condition must be bool, got {given}. Compare it, as in `cond != 0`.")
    tensors = tensors_of([*choices, condition])
    dims = joint_dims("where", tensors, allow_broadcast_all_sources)
    dtype = joint_dtype("where", choices)
    at = place("where", tensors)
    first, second = [prepare("where", at, x, dims, dtype) for x in choices]
    if not tensors_of(choices):
        first = at.full((), first, dtype)
    if records_gradient(tensors):
        condition = _snapshot(at.backend, condition)
    test = at.align(condition, dims) if isinstance(condition, Tensor) else at.full((), condition, "bool")
    return _result(at, at.backend.where(test, first, second), dims, dtype, tensors)


def cast(x: Tensor, dtype: Any) -> Tensor:
    """The values in another dtype. Floats become integers by dropping the fraction, and must then be in range.

    >>> cast(rfx.from_list([[1.5, -2.5], [0.0]]), "int32").to_list()
    [[1, -2], [0]]
    """
    check_tensor("cast", "x", x)
    dtype = dtype_name("cast", dtype)
    if dtype == x._dtype:
        return x
    if kind("cast", x._dtype) == COMPLEX and BOOL < KINDS[dtype] <= FLOAT:
        raise TypeError(f"cast: {x._dtype} to {dtype} would drop the imaginary part. Use abs, or the raw array.")
    if dtype == "bool":
        return binary("ne", x, 0)
    sparse = x._sparse if KINDS[dtype] == INT else None
    return make(x._backend.cast(x._raw, dtype), x._dims, x._backend, dtype, x._name, sparse, x._feature)
