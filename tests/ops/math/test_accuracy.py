"""Sums over a million rows, and their gradients, keep the precision of their dtype."""

import numpy as np
import pytest

import rfx
from rfx._backends.on_numpy import numpy_dtype
from tests.support import modes

ROWS = 1_000_000
TOLERANCES = {"float64": 1e-10, "float32": 3e-6, "bfloat16": 2**-7, "float16": 2**-10}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES)
_MODES = [mode for mode in modes.MODES if mode.name != "torch-compile" and "triton" not in mode.name]


def tenths(dtype, *shape):
    """Equal values, whose errors all lean one way; small enough for float16 to hold their sum."""
    values = np.full(shape, 0.1 / 16, numpy_dtype(dtype))
    return values, float(values.flat[0])


def assert_near(found, expected, dtype):
    np.testing.assert_allclose(np.asarray(found).astype(np.float64), expected, rtol=TOLERANCES[dtype])


@each_dtype
@pytest.mark.parametrize("mode", modes.params(_MODES))
@pytest.mark.parametrize("columns", [(), (2,)])
def test_sums_means_and_running_sums(mode, dtype, columns):
    def run(raw, lengths):
        x = rfx.from_padded(raw, lengths)
        batch, time = x.dims[:2]
        packing, first = rfx.Packing([batch, time]), rfx.range_over_dim(time) * 0
        results = [
            rfx.reduce_sum(x, axis=time),
            rfx.last(rfx.cumsum(x, spatial_dim=time), axis=time),
            packing.reduce(packing.pack(x)),
            rfx.scatter(x, indices=first, indices_dim=time, out_dim=rfx.Dim(1)),
            rfx.reduce_mean(x, axis=time),
            packing.reduce(packing.pack(x), "mean"),
            rfx.moments(x, axis=time)[0],
        ]
        return [y.raw_tensor for y in results]

    values, value = tenths(dtype, 1, ROWS, *columns)
    for result, wanted in zip(mode.run(run, [values, np.array([ROWS])]), [value * ROWS] * 4 + [value] * 3, strict=True):
        assert_near(result, wanted, dtype)


@each_dtype
@pytest.mark.parametrize("mode", modes.params(mode for mode in _MODES if mode.differentiable))
@pytest.mark.parametrize("spread", ["gather", "add", "multiply", "pack", "backup", "concat", "where"])
@pytest.mark.slow
def test_the_gradient_of_a_row_that_is_used_a_million_times(mode, dtype, spread):
    def run(row, ones, lengths):
        x = rfx.from_padded(ones, lengths)
        batch, time, feature = x.dims
        row = rfx.convert_to_tensor(row, dims=[batch, feature])
        if spread == "gather":
            rows, one = rfx.concat((row, None))
            y = rfx.gather(rows, indices=rfx.range_over_dim(time) * 0, axis=one)
        elif spread == "pack":
            y = rfx.pack_padded(row, dims=[time])[0]
        elif spread == "backup":
            nothing = rfx.range_over_dim(time) < 0
            picked, picks = rfx.masked_select(x, mask=nothing, dims=[time])
            y = rfx.masked_scatter(picked, row, mask=nothing, dims=[time], in_dim=picks)
        elif spread == "where":
            y = rfx.where(x > 0, row, x)
        elif spread == "concat":
            y = rfx.concat((x, feature), (row, feature))[0]
        else:
            y = x + row if spread == "add" else x * row
        return [rfx.reduce_sum(y * value, axis=y.dims).raw_tensor]

    row, value = tenths(dtype, 1, 2)
    inputs = [row, np.ones((1, ROWS, 2), row.dtype), np.array([ROWS])]
    each = (np.array(modes.weights(()), row.dtype) * np.array(value, row.dtype)).astype(row.dtype)
    assert_near(mode.run_with_gradients(run, inputs)[1][0], float(each) * ROWS, dtype)


def test_a_large_mean_cancels_no_digit_of_the_variance(eager):
    x = rfx.from_padded(eager.array(np.array([[1e6, 1e6 + 1, 1e6 + 2, np.nan]], np.float32)), [3])
    mean, variance = rfx.moments(x, axis=x.dim("time"))
    assert mean.to_list() == [1e6 + 1] and variance.to_list() == pytest.approx([2 / 3])


@pytest.mark.parametrize(
    "dtype, values, variance",
    [
        ("int64", [1_700_000_000, 1_700_000_010, 1_700_000_020], 200 / 3),
        ("int32", [20_000_001, 20_000_003], 1),
        ("int64", [-(2**63), 2**63 - 1], 2.0**126),
        ("uint64", [2**64 - 1, 2**64 - 5], 4),
        ("float32", [1.7e9] * 3, 0),
        ("float32", [1e8, 1e8 + 8], 16),
        ("float32", [1234.567] * 1000, 0),
    ],
)
@pytest.mark.parametrize("mode", modes.params(modes.EAGER + modes.TRITON[:1] + modes.CUDA[:1]))
def test_values_that_are_far_from_zero_keep_their_variance(mode, dtype, values, variance):
    def run(raw, lengths):
        x = rfx.from_padded(raw, lengths)
        packing = rfx.Packing(x.dims)
        return [rfx.moments(y, axis=axis)[1].raw_tensor for y, axis in [(x, x.dims[1]), (packing.pack(x), packing)]]

    for found in mode.run(run, [np.array([[0] * len(values), values], dtype), np.array([0, len(values)])]):
        assert found.tolist() == pytest.approx([0, variance], rel=1e-6, abs=1e-15)
