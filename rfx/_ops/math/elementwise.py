"""Arithmetic, comparisons and choices, with operands aligned by Dim."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ..._backends import Backend, Raw
from ..._backends.dtypes import (
    BITS,
    BOOL,
    COMPLEX,
    DEFAULT,
    FLOAT,
    INT,
    INT_RANGE,
    KINDS,
    PLAIN_FLOATS,
    WORKING,
    dtype_name,
    fit,
    from_ordered,
    kind,
    number_kind,
    to_ordered,
    working_dtype,
)
from ..._backends.names import DType
from ..._core.call import Call, check_own_size
from ..._core.dim import Dim
from ..._core.frames import Frame, padding_of
from ..._core.padding import drop_padding_gradient, masked
from ..._core.recipes import recipe
from ..._core.site import Site, site_of
from ..._core.structure import has_padding, union, volume
from ..._core.tensor import Tensor, check_tensor, make
from ..._engines import adjoints
from ..._engines.axes import Axes
from .casting import check_fits
from .operands import Operand, aligned, as_operand, broadcast_axes, expanded, joint_dims, joint_dtype, tensors_of

_ORDERINGS = ("lt", "le", "gt", "ge")
_COMPARISONS = (*_ORDERINGS, "eq", "ne")
_EXTREMA = ("minimum", "maximum")
_BITWISE = ("and_", "or_", "invert")
_PARTIAL = ("floordiv", "mod", "pow")  # some integers make them fail
_EXACT = {"bool", *INT_RANGE}  # these dtypes have no gradient
_ARITHMETIC = ("add", "sub", "mul", "truediv")  # the engines have these, with their gradients
_LARGE = 2**20  # values, from which on skipping the padding saves more time than a plan takes


class Joint(NamedTuple):
    """What a recipe knows of operands that meet position by position."""

    site: Site
    dims: tuple[Dim, ...]
    axes: tuple[Axes, ...]  # of each operand
    sparse: Dim | None
    feature: Dim | None


def joint_of(op: str, operands: Sequence[Any], dtype: str | None, allow_broadcast_all_sources: bool) -> Joint:
    """The result keeps the operands' ``sparse_dim`` and ``feature_dim`` where they agree."""
    tensors = tensors_of(operands)
    dims = joint_dims(op, tensors, allow_broadcast_all_sources)
    sparse = union([x._sparse for x in tensors if x._sparse is not None and dtype in INT_RANGE])
    feature = union([x._feature for x in tensors if x._feature is not None])
    return Joint(
        site_of(op, tensors),
        dims,
        tuple([broadcast_axes(x, dims) for x in operands]),
        sparse[0] if len(sparse) == 1 else None,
        feature[0] if feature else None,
    )


def records_gradient(operands: Sequence[Any]) -> bool:
    for x in operands:
        if isinstance(x, Tensor) and x._backend.records_gradient(x._raw):
            return True
    return False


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
    raw = backend.elementwise(op, *[backend.cast(raw, working_dtype(backend, dtype)) for raw in raws])
    return raw if op in _COMPARISONS else backend.cast(raw, dtype)


class _Binary(NamedTuple):
    site: Site
    dims: tuple[Dim, ...]
    axes: tuple[Axes, ...]
    sparse: Dim | None
    feature: Dim | None
    dtype: str  # in which the operands meet
    result: str
    plain: bool  # without a gradient, the framework's op needs nothing more
    frame: Frame | None  # the padding, if an engine has the op with its gradient
    lacking: tuple[tuple[int, ...], ...]  # the axes along which each operand is broadcast


@recipe
def _binary_recipe(op: str, a: Operand, b: Operand, allow_broadcast_all_sources: bool) -> _Binary:
    dims = joint_dims(op, tensors_of([a, b]), allow_broadcast_all_sources)
    dtype = _compute_dtype(op, joint_dtype(op, [a, b]))
    result = "bool" if op in _COMPARISONS else dtype
    plain = dtype not in WORKING and dtype != "bool" and len(tensors_of([a, b])) > 0
    plain = plain and not (op in _PARTIAL and dtype in INT_RANGE)
    spread = any([len(x._dims) < len(dims) for x in tensors_of([a, b])])
    frame = padding_of(dims) if op in _ARITHMETIC and dtype in PLAIN_FLOATS and (spread or has_padding(dims)) else None
    held = [x._dims if isinstance(x, Tensor) else dims for x in (a, b)]  # a number has no gradient to sum
    lacking = tuple([tuple([axis for axis, dim in enumerate(dims) if dim not in own]) for own in held])
    joint = joint_of(op, [a, b], result, allow_broadcast_all_sources)
    return _Binary(*joint, dtype, result, plain, frame, lacking)


def binary(op: str, a: Any, b: Any, allow_broadcast_all_sources: bool = False) -> Tensor:
    a, b = a if type(a) is Tensor else as_operand(op, a), b if type(b) is Tensor else as_operand(op, b)
    how = _binary_recipe(op, a, b, bool(allow_broadcast_all_sources))
    site, dims, axes, sparse, feature, dtype, result, plain, frame, lacking = how
    call = Call(op, site, dims, result)
    backend, gradient = call.backend, result not in _EXACT and records_gradient((a, b))
    if result == "bool" and dtype in INT_RANGE and (known := _beyond_range(op, a, b, dtype)) is not None:
        return make(call.full(dims, known, "bool"), dims, backend, result, sparse=sparse, feature=feature)
    saved = gradient and op != "add" and op != "sub"
    first = aligned(call, a, axes[0], dtype, saved) if isinstance(a, Tensor) else fit(op, a, dtype)
    second = aligned(call, b, axes[1], dtype, saved) if isinstance(b, Tensor) else fit(op, b, dtype)
    if gradient and frame is not None:
        raw = adjoints.combine(call.engine, op, call.plan(frame), first, second, lacking=lacking)
    elif plain and (not gradient or (op not in _EXTREMA and not has_padding(dims) and not any(lacking))):
        raw = None
        if frame is not None and frame.bounds and call.engine.reads_numpy and volume(dims) >= _LARGE:
            raw = call.engine.combine_if_faster(op, call.plan(frame), first, second)
        raw = backend.elementwise(op, first, second) if raw is None else raw
    else:
        raw = _guarded(call, [a, b], [first, second], dims, dtype, gradient=gradient)
    return make(raw, dims, backend, result, sparse=sparse, feature=feature)


def _beyond_range(op: str, a: Operand, b: Operand, dtype: str) -> bool | None:
    """The outcome of comparing integers with a number that their dtype cannot hold: each compares as 0 does."""
    low, high = INT_RANGE[dtype]
    first: Any = 0 if isinstance(a, Tensor) else a
    second: Any = 0 if isinstance(b, Tensor) else b
    return None if low <= first <= high and low <= second <= high else getattr(operator, op)(first, second)


@recipe
def _padding_recipe(dims: tuple[Dim, ...]) -> Frame:
    return padding_of(dims)


def _guarded(
    call: Call, operands: list[Operand], raws: list[Raw], dims: tuple[Dim, ...], dtype: str, *, gradient: bool
) -> Raw:
    """The framework's op, kept from dtypes that it lacks, and from padding that fails it or spoils a gradient."""
    op, backend = call.op, call.backend
    partial = op in _PARTIAL and KINDS[dtype] == INT
    valid = None
    if (partial or gradient) and has_padding(dims):
        valid = call.engine.valid(call.plan(_padding_recipe(dims)), len(dims))
    for i, x in enumerate(operands):
        if isinstance(x, Tensor):
            raws[i] = expanded(call, raws[i], x, dims)
            raws[i] = raws[i] if valid is None else backend.where(valid, raws[i], fit(op, 1, dtype))
        elif not tensors_of(operands) or dtype in WORKING or dtype == "bool" or (gradient and op in _EXTREMA):
            raws[i] = call.full((), raws[i], dtype)
    if partial:
        raws[1] = _check_integer_operand(call, operands[1], raws[1], dims, dtype)
    if not gradient or op not in _EXTREMA:
        return compute(backend, op, dtype, *raws)
    first, second = raws  # the frameworks share a tie's gradient differently; here the first operand gets it
    wins = compute(backend, "lt" if op == "minimum" else "gt", dtype, second, first)
    return backend.where(backend.elementwise("or_", wins, compute(backend, "ne", dtype, second, second)), second, first)


def _check_integer_operand(at: Call, x: Any, raw: Raw, dims: Sequence[Dim], dtype: str) -> Raw:
    """Refuse a divisor of 0 or a negative exponent, and make it harmless for where the check cannot raise at once."""
    op = at.op
    problem = f"an integer {'exponent is negative' if op == 'pow' else 'divisor is 0'}"
    remedy = "Cast the operands to a float dtype, or replace it with rfx.where."
    test = "ge" if op == "pow" else "ne"
    if not isinstance(x, Tensor):
        if not getattr(operator, test)(x, 0):
            raise ValueError(f"{op}: {problem}. {remedy}")
        return raw
    ok = compute(at.backend, test, dtype, raw, at.full((), 0, dtype))
    shape = at.backend.shape(ok)
    ok = at.backend.reshape(ok, [*[1] * (len(dims) - len(shape)), *shape])
    at.require(ok, dims, problem, remedy)
    return at.backend.where(ok, raw, 1)


def unary(op: str, x: Tensor) -> Tensor:
    dtype = _compute_dtype(op, x._dtype)
    check_own_size(op, x, dtype)
    if records_gradient([x]):
        x = masked(op, x, None) if op == "abs" else drop_padding_gradient(op, x)
    backend = x._backend
    raw = compute(backend, op, dtype, x._raw if dtype == x._dtype else backend.cast(x._raw, dtype))
    if op == "abs" and KINDS[dtype] == COMPLEX:
        dtype = f"float{BITS[dtype] // 2}"
    return make(raw, x._dims, backend, dtype, sparse=x._sparse, feature=x._feature)


Operator = Literal["+", "-", "*", "/", "//", "%", "**", "&", "|", "<", "<=", ">", ">=", "==", "!="]
_OPERATORS = dict(zip("+ - * / // % ** & |".split(), "add sub mul truediv floordiv mod pow and_ or_".split()))
_OPERATORS |= dict(zip("< <= > >= == !=".split(), _COMPARISONS))


def combine(a: Operand, op: Operator, b: Operand, *, allow_broadcast_all_sources: bool = False) -> Tensor:
    """An operator as a call, as in `combine(a, "+", b)`. Each operand is a Tensor or a number.

    `op` is one of `+ - * / // % ** & | < <= > >= == !=`. `//` and `%` round down, as in Python. An integer divisor of 0
    or a negative integer exponent is a ValueError.

    All elementwise ops align their operands by Dim. One operand must have all the Dims of the others, and the first
    that does gives the axis order. So a mistake cannot become an outer product. If you want every combination, as in
    `[T]` and `[U] -> [T, U]`, pass `allow_broadcast_all_sources=True`. The Dims then come in their order of appearance.

    >>> t, u = rfx.Dim(2, name="t"), rfx.Dim(3, name="u")
    >>> rfx.combine(rfx.range_over_dim(t), "+", rfx.range_over_dim(u), allow_broadcast_all_sources=True).to_list()
    [[0, 1, 2], [1, 2, 3]]
    """
    if not isinstance(op, str) or op not in _OPERATORS:
        raise ValueError(f"combine: {op!r} is not an operator. Use one of {' '.join(_OPERATORS)}.")
    return binary(_OPERATORS[op], a, b, allow_broadcast_all_sources)


def minimum(a: Operand, b: Operand, *, allow_broadcast_all_sources: bool = False) -> Tensor:
    """The smaller of two values, which broadcast as in `combine`. NaN wins, and at a tie the gradient goes to `a`.

    >>> rfx.minimum(rfx.from_list([[1, 5], [7]]), 4).to_list()
    [[1, 4], [4]]
    """
    return binary("minimum", a, b, allow_broadcast_all_sources)


def maximum(a: Operand, b: Operand, *, allow_broadcast_all_sources: bool = False) -> Tensor:
    """The larger of two values, which broadcast as in `combine`. NaN wins, and at a tie the gradient goes to `a`.

    >>> rfx.maximum(rfx.from_list([[1, 5], [7]]), 4).to_list()
    [[4, 5], [7]]
    """
    return binary("maximum", a, b, allow_broadcast_all_sources)


def logical_not(x: Tensor) -> Tensor:
    """`~x` of a bool Tensor as a call, since `torch.compile` cannot trace that operator before torch 2.14.

    >>> rfx.logical_not(rfx.from_list([[1, 5], [7]]) > 4).to_list()
    [[True, False], [False]]
    """
    if check_tensor("logical_not", "x", x)._dtype != "bool":
        raise TypeError(f"logical_not: x must be bool, got {x._dtype}. Compare it, as in `x == 0`.")
    return unary("invert", x)


def where(cond: Tensor | bool, a: Operand, b: Operand, *, allow_broadcast_all_sources: bool = False) -> Tensor:
    """`a` where the bool `cond` is True, and `b` elsewhere.

    The three broadcast as in `combine`. For the axis order, `a` counts first, then `b`, then `cond`.

    >>> x = rfx.from_list([[1, 5], [7]])
    >>> rfx.where(x > 4, x, -1).to_list()
    [[-1, 5], [7]]
    """
    op = "where"
    given, a, b = as_operand(op, cond), as_operand(op, a), as_operand(op, b)
    (site, dims, axes, sparse, feature), dtype = _where_recipe(given, a, b, bool(allow_broadcast_all_sources))
    call = Call(op, site, dims, dtype)
    backend, gradient = call.backend, records_gradient((a, b))
    first = aligned(call, a, axes[0], dtype) if isinstance(a, Tensor) else fit(op, a, dtype)
    second = aligned(call, b, axes[1], dtype) if isinstance(b, Tensor) else fit(op, b, dtype)
    if gradient:
        first, second = expanded(call, first, a, dims), expanded(call, second, b, dims)
    if not tensors_of([a, b]):
        first = backend.full((), first, dtype, call.device)
    if isinstance(given, Tensor):
        test = aligned(call, given, axes[2], "bool", gradient)
    else:
        test = backend.full((), given, "bool", call.device)
    return drop_padding_gradient(
        op, make(backend.where(test, first, second), dims, backend, dtype, sparse=sparse, feature=feature)
    )


@recipe
def _where_recipe(cond: Operand, a: Operand, b: Operand, allow_broadcast_all_sources: bool) -> tuple[Joint, str]:
    given = cond._dtype if isinstance(cond, Tensor) else DEFAULT[number_kind(cond)]
    if given != "bool":
        raise TypeError(f"where: the condition must be bool, got {given}. Compare it, as in `cond != 0`.")
    dtype = joint_dtype("where", [a, b])
    return joint_of("where", [a, b, cond], dtype, allow_broadcast_all_sources), dtype


def cast(x: Tensor, dtype: DType) -> Tensor:
    """The values in another dtype. A float becomes an integer by dropping its fraction.

    A valid value that the integer dtype cannot represent, such as NaN, is a ValueError. Padding is not checked.

    >>> rfx.cast(rfx.from_list([[1.5, -2.5], [0.0]]), "int32").to_list()
    [[1, -2], [0]]
    """
    return as_dtype(check_tensor("cast", "x", x), dtype_name("cast", dtype))


def as_dtype(x: Tensor, dtype: str) -> Tensor:
    if dtype == x._dtype:
        return x
    if kind("cast", x._dtype) == COMPLEX and BOOL < KINDS[dtype] <= FLOAT:
        raise TypeError(f"cast: {x._dtype} to {dtype} would drop the imaginary part. Use abs, or the raw array.")
    if dtype == "bool":
        return binary("ne", x, 0)
    sparse = x._sparse if KINDS[dtype] == INT else None
    check_own_size("cast", x, dtype)
    check_fits(x, dtype)
    x = drop_padding_gradient("cast", x) if KINDS[dtype] >= FLOAT else x
    return make(
        x._backend.cast(x._raw, dtype), x._dims, x._backend, dtype, name=x._name, sparse=sparse, feature=x._feature
    )
