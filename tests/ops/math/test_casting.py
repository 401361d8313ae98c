"""A cast to integers gives the value itself, less its fraction, or fails."""

import math

import numpy as np
import pytest

import rfx
from rfx._backends.dtypes import INT_RANGE
from rfx._backends.on_numpy import numpy_dtype
from tests.support import modes

SOURCES = ["float16", "bfloat16", "float32", "float64", *INT_RANGE]
JAX = pytest.param(modes.JAX, marks=pytest.mark.jax)


def near_the_limits(source, target):
    """The values of ``source`` on either side of each limit of ``target``."""
    dtype, (low, high) = numpy_dtype(source), INT_RANGE[target]
    if source in INT_RANGE:
        wanted = {low - 1, low, high, high + 1, *INT_RANGE[source]}
        return [dtype.type(n) for n in wanted if INT_RANGE[source][0] <= n <= INT_RANGE[source][1]]
    with np.errstate(over="ignore"):
        edges = np.array([low - 1, low, high + 1], np.float64).astype(dtype)
    return [*edges, *np.nextafter(edges, np.zeros_like(edges)), *np.array([math.nan, math.inf, -math.inf], dtype)]


@pytest.mark.parametrize("source", SOURCES)
def test_a_value_is_kept_or_refused(backend, array, source):
    for target in INT_RANGE if backend == "numpy" else ["int8", "uint8", "int32", "int64"]:
        for value in near_the_limits(source, target):
            x = rfx.convert_to_tensor(array(np.array([value])), dims=[rfx.Dim(1)])
            number = int(value) if source in INT_RANGE else float(value)
            if math.isfinite(number) and INT_RANGE[target][0] <= int(number) <= INT_RANGE[target][1]:
                assert rfx.cast(x, target).to_list() == [int(number)]
            else:
                with pytest.raises(ValueError, match=f"cast: a value of {source} does not fit {target}"):
                    rfx.cast(x, target)


@pytest.mark.parametrize("mode", [*modes.params(modes.EAGER + modes.TRACED), JAX], ids=str)
def test_padding_may_hold_anything_and_a_valid_value_may_not(mode):
    def narrowed(values, lengths):
        return [rfx.cast(rfx.from_padded(values, lengths), "int8").copy_masked(0).raw_tensor]

    values = np.float32([[1.5, -128.9], [127.9, math.nan]])
    assert mode.run(narrowed, [values, np.array([2, 1])])[0].tolist() == [[1, -128], [127, 0]]
    with pytest.raises(mode.errors(ValueError), match="does not fit int8"):
        mode.run(narrowed, [values, np.array([2, 2])])


def test_the_error_shows_the_value_and_where_it_is():
    with pytest.raises(ValueError, match="does not fit int8: 200.0 at batch 1, time 0. Clip the values"):
        rfx.cast(rfx.from_list([[1.0], [200.0]]), "int8")


def test_converting_an_array_checks_it_as_a_cast_does(array):
    with pytest.raises(ValueError, match="does not fit int32: 4294967297"):
        rfx.convert_to_tensor(array(np.array([2**32 + 1])), dims=[rfx.Dim(1)], dtype="int32")


@pytest.mark.jax
def test_without_64_bits_a_value_must_fit_the_32_that_there_are():
    with pytest.raises(ValueError, match="does not fit int32"):
        rfx.cast(rfx.from_list([[3e9]]).to("jax"), "int64")
