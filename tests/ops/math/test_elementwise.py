import math
import operator

import numpy as np
import pytest

import rfx
from rfx._backends.dtypes import BITS, BOOL, COMPLEX, FLOAT, INT, INT_RANGE, KINDS
from rfx._backends.on_numpy import numpy_dtype
from tests.support import oracle
from tests.support.oracle import check, holds, vector
from tests.support.strategies import DTYPES, in_every_mode

ARITHMETIC = {name: getattr(operator, name) for name in "add sub mul truediv floordiv mod pow".split()}
COMPARISONS = {name: getattr(operator, name) for name in "lt le gt ge eq ne".split()}
BITWISE = {"and_": operator.and_, "or_": operator.or_}
PLAIN = ARITHMETIC | COMPARISONS | BITWISE | {"minimum": min, "maximum": max}
OPS = PLAIN | {"minimum": rfx.minimum, "maximum": rfx.maximum}


@in_every_mode
def test_operands_align_by_dim_and_padding_reaches_no_gradient(mode, draw):
    axes = draw.axes()
    name = draw.one_of([*ARITHMETIC, "minimum", "maximum", "lt"])
    refs = draw.order([draw.ref(draw.order(axes)), draw.ref(draw.closed_subset(axes))])
    order = max(refs, key=lambda x: len(x.axes)).axes
    base = abs if name == "pow" else lambda a: a
    check(
        mode,
        lambda d, a, b: OPS[name](base(a), b).copy_masked(0),
        lambda a, b: oracle.ref(
            order, "bool" if name == "lt" else "float64", lambda at: PLAIN[name](base(a(at)), b(at))
        ),
        *refs,
        exact=False,
    )


@in_every_mode
def test_where_broadcasts_all_sources_when_allowed(mode, draw):
    axes = draw.axes()
    a, b, cond = [draw.ref(draw.closed_subset(axes), dtype) for dtype in ("float64", "float64", "bool")]
    joint = tuple(dict.fromkeys(a.axes + b.axes + cond.axes))
    order = next((x.axes for x in (a, b, cond) if len(x.axes) == len(joint)), joint)
    check(
        mode,
        lambda d, a, b, cond: rfx.where(cond, a, b, allow_broadcast_all_sources=True).copy_masked(0),
        lambda a, b, cond: oracle.ref(order, "float64", lambda at: (a if cond(at) else b)(at)),
        a,
        b,
        cond,
    )


def _result_dtype(name, dtype):
    """None where the op is not defined."""
    kind = KINDS[dtype]
    if name in BITWISE:
        return dtype if kind <= INT else None
    if kind == COMPLEX and name in ("lt", "le", "gt", "ge", "minimum", "maximum", "floordiv", "mod"):
        return None
    if dtype == "uint64" and name in ("floordiv", "mod", "pow"):
        return None
    if name in COMPARISONS:
        return "bool"
    if name == "truediv" and kind <= INT:
        return "float32"
    return "int64" if kind == BOOL and name in ARITHMETIC else dtype


def _rounded(values, dtype):
    if dtype in INT_RANGE:
        low, high = INT_RANGE[dtype]
        return [(value - low) % (high - low + 1) + low for value in values]
    return pytest.approx(np.array(values, numpy_dtype(dtype)).tolist(), rel=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_operator_takes_every_dtype_or_says_why_not(array, dtype):
    signed = dtype != "bool" and not dtype.startswith("uint")
    left, right = ([False, True], [True, True]) if dtype == "bool" else ([7, -3 if signed else 3, 2], [2, 2, 2])
    a, b, number = vector(array, left, dtype), vector(array, right, dtype), right[0]
    for name, op in OPS.items():
        result = _result_dtype(name, dtype)
        if result is None:
            with pytest.raises(TypeError, match=f"{name}: .*{dtype}"):
                op(a, b)
            continue
        for y in (op(a, b), op(a, number)):
            assert holds(y, array, result), name
            assert y.to_list() == _rounded(list(map(PLAIN[name], left, right)), result), name
        y = op(number, b)
        assert holds(y, array, result), name
        assert y.to_list() == _rounded(list(map(PLAIN[name], right, right)), result), name
    wide = "int64" if dtype == "bool" else dtype
    magnitude = f"float{BITS[dtype] // 2}" if KINDS[dtype] == COMPLEX else wide
    assert holds(-a, array, wide) and (-a).to_list() == _rounded([-v for v in left], wide)
    assert holds(abs(a), array, magnitude) and abs(a).to_list() == [abs(v) for v in left]
    if KINDS[dtype] <= INT:
        assert (~a).to_list() == ([True, False] if dtype == "bool" else _rounded([~v for v in left], dtype))
    assert rfx.logical_not(a == b).to_list() == (a != b).to_list()
    chosen = rfx.where(a == b, a, 0 if dtype != "bool" else False)
    assert holds(chosen, array, dtype) and chosen.to_list() == [x if x == y else 0 for x, y in zip(left, right)]


@pytest.mark.parametrize("dtype", INT_RANGE)
def test_integers_at_the_ends_of_their_range_wrap_and_compare_alike(array, dtype):
    low, high = INT_RANGE[dtype]
    left, right = [high, low, high, low + 1, low], [high, 1, 2, high, -1 if low else 3]
    a, b = vector(array, left, dtype), vector(array, right, dtype)
    for name, op in OPS.items():
        if name not in ("truediv", "pow") and _result_dtype(name, dtype):
            result = _result_dtype(name, dtype)
            assert op(a, b).to_list() == _rounded(list(map(PLAIN[name], left, right)), result), name
            assert op(a, high).to_list() == _rounded([PLAIN[name](v, high) for v in left], result), name
    assert rfx.where(a == b, high, a).to_list() == left


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_floats_give_what_numpy_gives(array, dtype):
    special = [math.nan, math.inf, -math.inf, 0.0, 1.0, -2.5, 0.1]
    left, right = np.array(np.meshgrid(special, special), dtype).reshape(2, -1)
    a, b = vector(array, left, dtype), vector(array, right, dtype)
    for name in [*ARITHMETIC, *COMPARISONS, "minimum", "maximum"]:
        with np.errstate(all="ignore"):
            expected = (getattr(np, name) if name in ("minimum", "maximum") else PLAIN[name])(left, right)
        np.testing.assert_allclose(OPS[name](a, b).to_list(), expected, 1e-6, err_msg=name)


@pytest.mark.parametrize("source", DTYPES)
def test_cast_goes_from_every_dtype_to_every_other(array, source):
    x = vector(array, [0, 1, 2.5 if KINDS[source] == FLOAT else 3], source)
    for dtype in DTYPES:
        if KINDS[source] == COMPLEX and KINDS[dtype] in (INT, FLOAT):
            with pytest.raises(TypeError, match="imaginary"):
                rfx.cast(x, dtype)
        else:
            y = rfx.cast(x, dtype)
            plain = {BOOL: bool, INT: int}.get(KINDS[dtype], lambda value: value)
            assert holds(y, array, dtype) and y.to_list() == list(map(plain, x.to_list())), dtype


@pytest.mark.parametrize(
    "a, b, expected",
    [
        ("int32", "int64", "int64"),
        ("uint8", "int8", "int16"),
        ("uint32", "int16", "int64"),
        ("uint8", "uint16", "uint16"),
        ("bool", "uint8", "uint8"),
        ("int64", "float16", "float16"),
        ("float16", "bfloat16", "float32"),
        ("float8_e5m2", "bfloat16", "bfloat16"),
        ("float32", "float64", "float64"),
        ("float64", "complex64", "complex128"),
        ("int32", 0.5, "float32"),
        ("float16", 0.5, "float16"),
        ("float16", np.float64(0.5), "float16"),
        ("uint8", 2, "uint8"),
        ("bool", 2, "int64"),
        ("float64", 1j, "complex128"),
    ],
)
def test_one_promotion_rule_holds_on_every_backend(array, a, b, expected):
    x, other = vector(array, [1], a), vector(array, [1], b) if isinstance(b, str) else b
    for y in (x + other, other + x):
        assert holds(y, array, expected) and y.to_list() == [1 + (1 if isinstance(b, str) else b)]


def test_a_number_never_wraps_around(array):
    x = vector(array, [100, 255], "uint8")
    assert [(x < 300).to_list(), (x == -1).to_list(), (-1 < x).to_list()] == [[True] * 2, [False] * 2, [True] * 2]
    for bad in (lambda: x + 300, lambda: x * -1, lambda: rfx.where(x > 0, x, 256), lambda: x.copy_masked(-1)):
        with pytest.raises(ValueError, match="does not fit dtype uint8"):
            bad()
    with pytest.raises(TypeError, match="no dtype holds both"):
        vector(array, [1], "uint64") + vector(array, [1], "int8")


def test_integer_division_and_powers_check_only_valid_positions(mode):
    def run(raw, lengths):
        x = rfx.from_padded(raw, lengths)
        return [(6 // x + 7 % x + 2**x).copy_masked(0).raw_tensor]

    raw = np.array([[2, 3, 0], [1, -1, 0]])
    assert mode.run(run, [raw, np.array([2, 1])])[0].tolist() == [[8, 11, 0], [8, 0, 0]]
    if mode.device is None:
        with pytest.raises(mode.errors(ValueError), match="an integer divisor is 0"):
            mode.run(run, [raw, np.array([3, 1])])


def test_a_tie_of_minimum_or_maximum_gives_its_gradient_to_the_first(differentiable):
    def run(a, b):
        a, b = [rfx.convert_to_tensor(raw) for raw in (a, b)]
        return [(rfx.maximum(a, b) + rfx.minimum(a, b) + rfx.maximum(a, 1)).raw_tensor]

    _, (first, second) = differentiable.run_with_gradients(run, [np.array(1.0), np.array(1.0)])
    assert first == pytest.approx(3 * (math.sin(0.3) + 0.25)) and second == 0


def test_no_operand_may_be_broadcast_by_accident(array):
    t, u = vector(array, [1, 2], "int32", rfx.Dim(2, name="t")), vector(array, [1, 2], "int32", rfx.Dim(2, name="u"))
    for bad in (lambda: t + u, lambda: rfx.maximum(t, u), lambda: rfx.where(t > 0, u, 0)):
        with pytest.raises(ValueError, match=r"\(t=2\).*allow_broadcast_all_sources"):
            bad()
    assert rfx.combine(t, "-", u, allow_broadcast_all_sources=True).to_list() == [[0, -1], [1, 0]]
    with pytest.raises(TypeError, match="must be an rfx.Tensor"):
        t + t.raw_tensor
    with pytest.raises(TypeError, match="the condition must be bool"):
        rfx.where(t, t, t)


def test_two_dims_of_one_name_point_to_replace_dim(array):
    a = rfx.from_padded(array(np.ones((2, 2))), [2, 1])
    b = rfx.from_padded(a.raw_tensor, [2, 1], batch=a.dim("batch"))
    for bad in (lambda: a + b, lambda: rfx.combine(a, "+", b, allow_broadcast_all_sources=True)):
        with pytest.raises(ValueError, match="add: two different Dims share the name 'time'.*replace_dim"):
            bad()


def test_numpy_operands_mix_with_either_framework(array):
    x, host = vector(array, [1, 2], "float32"), vector(np.array, [10, 20], "float32")
    for y in (x + host, host + x, np.float32(0) + x + np.array(0, np.float32) + host):
        assert holds(y, array, "float32") and type(y.raw_tensor) is type(x.raw_tensor) and y.to_list() == [11, 22]


def test_the_errors_of_a_first_model_name_their_usual_remedy():
    def ones(size, name):
        return rfx.convert_to_tensor(np.ones(size), dims=[rfx.Dim(size, name=name)])

    with pytest.raises(ValueError, match=r"If \(feature=2, mel=2\) are one axis, .* rfx.replace_dim"):
        ones(2, "feature") - ones(2, "mel")
    with pytest.raises(ValueError, match="size 1 is not broadcast, so drop it with rfx.reduce_sum"):
        ones(2, "feature") * ones(1, "feature")
    with pytest.raises(TypeError, match=r"an op's Tensor and Dim: take \[0\]"):
        rfx.exp(rfx.stack([ones(2, "feature")]))
