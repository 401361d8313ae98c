"""The conversions of 16-bit floats, the order of floats by their bits, the exponential, and tanh."""

import ml_dtypes
import numpy as np
import pytest

from rfx._engines import _kernels as kernels
from tests.engines.kernels.helpers import (
    FLOATS,
    HOST,
    LOG_SOFTMAX,
    MAXIMUM,
    MEAN,
    MINIMUM,
    OVER,
    PLUS,
    TANH,
    TANH_GRADIENT,
    TIMES,
    Plan,
    laid_out,
    same,
)

halves = pytest.mark.parametrize("dtype", [np.dtype("f2"), np.dtype(ml_dtypes.bfloat16)], ids=str)


def patterns(dtype):
    return np.arange(2**16, dtype="u2").view(dtype)


def pointwise(op, a, b):
    return kernels.pointwise(HOST, op, Plan(len(a), len(a)).handle, FLOATS[a.dtype], a, b, 0.0, 0.0)


def assert_same_but_for_nans_payload(result, expected):
    nan = np.isnan(expected)
    assert np.isnan(result[nan]).all() and same(result[~nan], expected[~nan])


@halves
@pytest.mark.parametrize("layout", ["plain", "spaced", "unaligned"])
def test_every_pattern_survives_widening_and_narrowing(dtype, layout):
    x = laid_out(patterns(dtype), layout)
    assert_same_but_for_nans_payload(pointwise(TIMES, x, 1.0), x)
    assert_same_but_for_nans_payload(
        kernels.reduce(HOST, MAXIMUM, Plan(1, 1).handle, False, FLOATS[dtype], x[None], None), x
    )


@halves
@pytest.mark.parametrize("op, function", [(PLUS, np.add), (TIMES, np.multiply), (OVER, np.divide)])
def test_every_pattern_has_its_value_and_results_round_to_the_nearest(rng, dtype, op, function):
    x = patterns(dtype)
    for y in [rng.permutation(x), np.roll(x, 1), *[np.array([value], dtype) for value in (0.5, 1.5, 3, 2**-10)]]:
        assert_same_but_for_nans_payload(pointwise(op, x, y), function(x.astype("f4"), y.astype("f4")).astype(dtype))


@halves
def test_a_value_halfway_between_two_patterns_rounds_to_the_even_one(dtype):
    x = patterns(dtype)[: 2**15]
    x = x[x.astype("f4") < 1e38]
    result = kernels.reduce(HOST, MEAN, Plan(2, 2).handle, False, FLOATS[dtype], np.stack([x[:-1], x[1:]]), None)
    lower = np.arange(len(x) - 1)
    assert result.view("u2").tolist() == (lower + lower % 2).tolist()


def exp(x):
    """The gradient of log_softmax is ``g - exp(y) * sum(g)``, which for ``g = [0, -1]`` begins with ``exp(y)``."""
    y, gradient = np.stack([x, np.zeros_like(x)]), np.broadcast_to(np.array([[0], [-1]], x.dtype), (2, len(x)))
    return kernels.softmax(HOST, LOG_SOFTMAX, Plan(2, 2).handle, False, FLOATS[x.dtype], y, None, gradient)[0]


@pytest.mark.parametrize("dtype, low, high", [("f4", -105, 88.72), ("f8", -746, 709.7)])
def test_the_exponential_is_right_to_two_last_places(rng, dtype, low, high):
    x = np.concatenate([np.linspace(low, high, 300_000), rng.normal(size=100_000) ** 5 % 2 - 1]).astype(dtype)
    expected = np.exp(x.astype(np.longdouble))
    assert (abs(exp(x) - expected) <= 2 * np.spacing(expected.astype(dtype))).all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_exponential_is_exact_at_zero_and_at_the_ends(dtype):
    x = np.array([0, -0.0, 1e-30, -1000, -1e38, -np.inf, 1000, 1e38, np.inf, np.nan], dtype)
    assert_same_but_for_nans_payload(exp(x), np.array([1, 1, 1, 0, 0, 0, np.inf, np.inf, np.inf, np.nan], dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [2, 16, 37, 1030])
def test_extrema_order_both_signs_and_find_a_nan_of_either_wherever_it_lies(dtype, width):
    info = ml_dtypes.finfo(dtype)
    sizes = np.array([0, info.smallest_subnormal, 1, info.max, np.inf, np.nan], dtype)
    values = np.concatenate([sizes, -sizes])
    for place in (0, width // 2, width - 1):
        x = np.repeat(np.repeat(values, len(values))[:, None], width, 1)
        x[:, place] = np.tile(values, len(values))
        plan = Plan(np.full(len(x), width), width, 1)
        for mode, function in [(MAXIMUM, np.max), (MINIMUM, np.min)]:
            result = kernels.reduce(HOST, mode, plan.handle, False, FLOATS[dtype], x, None)
            np.testing.assert_array_equal(result.astype("f8"), function(x.astype("f8"), 1))


def test_tanh_is_right_to_three_last_places():
    x = np.concatenate([np.linspace(-87, 87, 100_000), np.linspace(-2, 2, 200_000), np.geomspace(1e-44, 1, 9999)])
    x = x.astype("f4")
    expected = np.tanh(x.astype("f8"))
    assert (abs(pointwise(TANH, x, x) - expected) <= 3 * abs(np.spacing(expected.astype("f4")))).all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_tanh_is_exact_at_zero_and_at_the_ends(dtype):
    x = np.array([0, -0.0, 1e38, np.inf, -1e38, -np.inf, np.nan], dtype)
    assert_same_but_for_nans_payload(pointwise(TANH, x, x), np.array([0, -0.0, 1, 1, -1, -1, np.nan], dtype))


def test_the_gradient_of_tanh_follows_from_its_result():
    assert pointwise(TANH_GRADIENT, np.array([0, 0.5, 1], "f4"), np.array([3, 8, 5], "f4")).tolist() == [3, 6, 0]
