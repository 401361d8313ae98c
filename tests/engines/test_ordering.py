"""The primitives that order and scan lines, and the backends' methods under them, against Python's own."""

import itertools
import math

import numpy as np
import pytest

import rfx
from rfx._backends import NUMPY, backend_of
from rfx._backends.on_numpy import numpy_dtype
from rfx._engines.choose import choose
from rfx._engines.plans import Layout, Packed, Scan
from rfx._engines.portable.ordering import NAN_FIRST
from tests.support import modes

LENGTHS = [0, 1, 23, 24, 25, 0, 33, 1100, 97]
SPECIAL = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0]


def _values(dtype, shape):
    random = np.random.default_rng(0)
    values = random.integers(-40, 40, shape) / 4
    if "float" in dtype:
        values = np.where(random.random(shape) < 0.1, random.choice(SPECIAL, shape), values)
    return values.astype(numpy_dtype(dtype))


def _ranked(values, descending):
    values = -values.astype(float) if descending == NAN_FIRST else values
    keys = [(True, 0) if value != value else (False, value) for value in values.astype(float).tolist()]
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=bool(descending))


def _planned(mode, values):
    raw = mode.array(values)
    engine = choose(backend_of(raw), [raw])
    shape, bounds = [len(LENGTHS), max(LENGTHS)], ((1, np.array(LENGTHS), (0, -1)),)
    return engine, engine.plan(Layout(shape, bounds=bounds)), raw


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16", "int8"])
def test_lines_are_ordered_stably_with_nan_as_the_largest(eager, dtype):
    padded = _values(dtype, (len(LENGTHS), max(LENGTHS), 2))
    rows = np.concatenate([line[:n] for line, n in zip(padded, LENGTHS)] + [padded[0, :3]])
    for packed, k, descending in itertools.product([False, True], [None, 1, 24, 30], range(3)):
        engine, lines, raw = _planned(eager, rows if packed else padded)
        expected = np.zeros(padded.shape, int)
        for line, column in itertools.product(range(len(LENGTHS)), range(2)):
            expected[line, : LENGTHS[line], column] = _ranked(padded[line, : LENGTHS[line], column], descending)
        if packed and k is None:
            expected = np.concatenate([line[:n] for line, n in zip(expected, LENGTHS)] + [np.zeros((3, 2))])
        found = eager.numpy(engine.order(Packed(lines, len(rows), False) if packed else lines, raw, k, descending))
        np.testing.assert_array_equal(found, expected if k is None else expected[:, :k])


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("columns, k", [(1, 1), (1, 3), (1, 30), (9, 1), (1030, 1)])
def test_the_best_are_found_along_a_vector_and_in_many_columns(dtype, columns, k):
    padded = np.random.default_rng(0).standard_normal((len(LENGTHS), max(LENGTHS), columns)).astype(numpy_dtype(dtype))
    padded[7, [1099, 64, 700], 0] = math.nan, 9, -9
    for direction in range(3):
        engine, lines, raw = _planned(modes.NUMPY, padded)
        found = engine.order(lines, raw, k, direction)
        for line, column in itertools.product(range(len(LENGTHS)), {0, columns - 1}):
            expected = _ranked(padded[line, : LENGTHS[line], column], direction)
            assert found[line, :, column].tolist() == (expected + [0] * k)[:k]


@pytest.mark.parametrize("columns", [1, 3, 1030])
@pytest.mark.parametrize("backward", [False, True])
def test_a_running_sum_is_not_spoilt_by_the_line_before(eager, columns, backward):
    parts = [_values("int32", (n, columns)).astype(np.float32) for n in LENGTHS]
    parts[1][:], parts[3][:], parts[6][5] = 1e30, math.nan, math.inf
    tail = np.full((2, columns), math.nan, np.float32)
    engine, lines, raw = _planned(eager, np.concatenate([*parts, tail]))
    step = -1 if backward else 1
    expected = np.concatenate([*[part[::step].cumsum(0)[::step] for part in parts], np.zeros_like(tail)])
    np.testing.assert_array_equal(
        eager.numpy(engine.scan(Scan(Packed(lines, len(expected), False), backward), raw, None, None)), expected
    )


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("descending", [False, True])
def test_a_backend_without_its_own_order_gets_the_same(dtype, descending):
    values = _values(dtype, (3, 40))
    expected = [_ranked(row, descending)[:35] for row in values]
    assert rfx.Backend.order(NUMPY, values, 35, descending).tolist() == expected


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["sqrt", "rsqrt", "tanh", "sigmoid"])
def test_a_backend_without_its_own_functions_gets_close_ones(name, dtype):
    values = np.array([0, 1e-9, -1e-6, 2e-5, 1e-3, 6e-3, 0.5, -3, 800, -800, math.inf, math.nan], dtype)
    found = rfx.Backend.function(NUMPY, name, values)
    np.testing.assert_allclose(found, NUMPY.function(name, values), rtol=2e-5 if dtype == "float32" else 1e-10)


def test_a_backend_without_its_own_product_gets_the_same():
    a, b = _values("int32", (2, 3, 4)), _values("int32", (2, 4, 5))
    np.testing.assert_array_equal(rfx.Backend.matmul(NUMPY, a, b), a @ b)
