import math

import numpy as np
import pytest

import rfx
from rfx._backends.dtypes import FLOAT, INT, INT_RANGE, KINDS
from rfx._backends.on_numpy import numpy_dtype
from tests.support import oracle
from tests.support.oracle import REDUCTIONS, check, key, positions
from tests.support.strategies import DTYPES, in_every_mode


@in_every_mode
def test_a_reduction_sees_only_the_valid_values(mode, draw):
    x = draw.ref(draw.order(draw.axes()))
    axes, name = draw.removable(x.axes), draw.one_of(REDUCTIONS)
    fn = getattr(rfx, f"reduce_{name}")
    check(
        mode,
        lambda d, x: fn(x, axis=d(axes)).copy_masked(0),
        lambda x: oracle.reduce(x, axes, REDUCTIONS[name]),
        x,
        exact=False,
    )


@in_every_mode
def test_any_all_and_argmax_see_only_the_valid_values(mode, draw):
    x = draw.ref(draw.order(draw.axes()), "int8", lambda at: int(draw.random.choice([-128, 0, 1])))
    axes = draw.removable(x.axes)
    counted = axes if all(axis.static for axis in axes[1:]) else []

    def argmax(at):
        best = max(positions(counted, at), key=x, default=None)
        return np.ravel_multi_index(key(counted, best), [axis.extent for axis in counted]) if best and counted else 0

    check(
        mode,
        lambda d, x: [
            rfx.reduce_any(x > 0, axis=d(axes)),
            rfx.reduce_all(x < 1, axis=d(axes)),
            rfx.reduce_argmax(x, axis=d(counted)),
        ],
        lambda x: [
            oracle.reduce(x, axes, lambda values: any(value > 0 for value in values), "bool"),
            oracle.reduce(x, axes, lambda values: all(value < 1 for value in values), "bool"),
            oracle.ref(oracle.minus(x.axes, counted), "int64", argmax),
        ],
        x,
    )


def _line(x, axes, at):
    """The valid values that differ from a position only along the axes."""
    fixed = oracle.minus(x.axes, axes)
    return {p: value for p, value in x.values.items() if all(p[x.axes.index(a)] == at[a.name] for a in fixed)}


@in_every_mode
def test_cumsum_and_softmax_run_over_the_valid_values(mode, draw):
    x = draw.ref(draw.order(draw.axes(high=3)))
    axis = draw.one_of(x.axes)
    axes = draw.order({axis: 0, **dict.fromkeys(draw.subset(x.axes))})

    def plain(x):
        def log_softmax(at):
            return x(at) - oracle.logsumexp(list(_line(x, axes, at).values()))

        return (
            oracle.ref(
                x.axes, x.dtype, lambda at: sum(v for p, v in _line(x, [axis], at).items() if p <= key(x.axes, at))
            ),
            oracle.ref(x.axes, x.dtype, lambda at: math.exp(log_softmax(at)), 0),
            oracle.ref(x.axes, x.dtype, log_softmax, 0),
        )

    def run(d, x):
        total = rfx.cumsum(x, spatial_dim=d(axis)).copy_masked(0)
        return total, rfx.softmax(x, axis=d(axes)), rfx.log_softmax(x, axis=d(axes))

    check(mode, run, plain, x, exact=False)


def _sequences(array, dtype, rows):
    values = oracle.poison(dtype, (len(rows), 4))
    for b, row in enumerate(rows):
        values[b, : len(row)] = row
    return rfx.from_padded(array(values), [len(row) for row in rows])


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_reduction_takes_every_dtype(array, dtype):
    rows = [[True, False, True], [], [False]] if dtype == "bool" else [[1, 3, 2], [], [2]]
    x, kind = _sequences(array, dtype, rows), KINDS[dtype]
    time, packing = x.dim("time"), rfx.Packing(x.dims)
    low, high = INT_RANGE.get(dtype, (False, True) if dtype == "bool" else (-math.inf, math.inf))
    summed = dtype if kind > INT or dtype == "uint64" else "int64"
    averaged = dtype if kind > INT else "float32"
    cases = {"sum": (summed, sum), "mean": (averaged, REDUCTIONS["mean"])}
    if kind <= FLOAT:
        cases["max"] = dtype, lambda row: max(row, default=low)
        cases["min"] = dtype, lambda row: min(row, default=high)
        cases["logsumexp"] = averaged, oracle.logsumexp
        assert rfx.reduce_argmax(x, axis=time).to_list() == [row.index(max(row)) if row else 0 for row in rows]
        assert rfx.reduce_argmax(x, axis=x.dims[::-1]).to_list() == (dtype != "bool") * len(rows)
        weights = rfx.softmax(x, axis=time)
        assert (weights.dtype, weights.to_list()[1:]) == (averaged, [[], [1]])
    for name in REDUCTIONS:
        if name not in cases:
            with pytest.raises(TypeError, match=f"reduce_{name}: .*{dtype}"):
                getattr(rfx, f"reduce_{name}")(x, axis=time)
            continue
        result, plain = cases[name]
        expected = [plain(row) for row in rows]
        if dtype == "float8_e4m3fn" and name in ("max", "min", "logsumexp"):  # it has no infinity
            expected[1] = math.copysign(448, expected[1])
        for y in (getattr(rfx, f"reduce_{name}")(x, axis=time), packing.reduce(packing.pack(x), mode=name)):
            assert y.dtype == result and str(y.raw_tensor.dtype).strip("'>").endswith(result)
            assert y.to_list() == pytest.approx(np.array(expected, numpy_dtype(result)).tolist(), rel=1e-6), name
    total = rfx.cumsum(x, spatial_dim=time)
    assert (total.dtype, total.to_list()) == (summed, [[sum(row[: t + 1]) for t in range(len(row))] for row in rows])


@pytest.mark.parametrize("dtype", INT_RANGE)
def test_max_and_min_are_exact_at_the_ends_of_an_integer_range(array, dtype):
    low, high = INT_RANGE[dtype]
    x = _sequences(array, dtype, [[high - 1, low, high], [low], [high]])
    packing = rfx.Packing(x.dims)
    for name, expected in [("max", [high, low, high]), ("min", [low, low, high])]:
        assert getattr(rfx, f"reduce_{name}")(x, axis=x.dim("time")).to_list() == expected
        assert packing.reduce(packing.pack(x), mode=name).to_list() == expected
    assert rfx.reduce_argmax(x, axis=x.dim("time")).to_list() == [2, 0, 0]


def test_valid_nan_and_infinities_give_the_same_on_every_backend(array):
    nan, inf = math.nan, math.inf
    x = _sequences(array, "float32", [[1, nan, 2], [-inf, -inf], [inf, 1], [1000, 1000]])
    time, packing = x.dim("time"), rfx.Packing(x.dims)
    cases = {"max": [nan, -inf, inf, 1000], "min": [nan, -inf, 1, 1000], "logsumexp": [nan, -inf, inf, 1000.6931]}
    for name, expected in cases.items():
        np.testing.assert_allclose(getattr(rfx, f"reduce_{name}")(x, axis=time).to_list(), expected, 1e-6)
        np.testing.assert_allclose(packing.reduce(packing.pack(x), mode=name).to_list(), expected, 1e-6)
    assert rfx.reduce_argmax(x, axis=time).to_list() == [1, 0, 0, 0]
    assert rfx.softmax(x, axis=time).to_list()[1::2] == [[0, 0], [0.5, 0.5]]


@pytest.mark.parametrize("width", [2, 5])
@pytest.mark.parametrize("dtype, least", [("float32", "-x"), ("uint8", "~x")])
def test_a_position_over_several_dims_does_not_count_padding(array, width, dtype, least):
    x = rfx.from_padded(array(np.pad(np.array([[1, 2], [9, 0]], dtype), [(0, 0), (0, width - 2)])), [2, 1])
    for op, ranked, best in [(rfx.reduce_argmax, "x", [[1], [0]]), (rfx.reduce_argmin, least, [[0], [0]])]:
        with pytest.raises(ValueError, match=rf"{op.__name__}: .* padding of \(time<={width}\). Use top_k\({ranked},"):
            op(x, axis=x.dims)
        remedy = rfx.top_k(eval(ranked, {"x": x}), axis=x.dims, k=1)[1]
        assert [index.to_list() for index in remedy] == best
    assert [op(x, axis=x.dims[::-1]).to_list() for op in (rfx.reduce_argmax, rfx.reduce_argmin)] == [1, 0]


def test_narrow_dtypes_sum_in_a_wider_one(array):
    for dtype, expected in [("int8", 4100), ("bool", 4100), ("float16", 4100), ("bfloat16", 4096)]:
        x = rfx.from_padded(array(np.ones((1, 4100), numpy_dtype(dtype))), [4100])
        assert rfx.reduce_sum(x, axis=x.dims).to_list() == expected
        assert rfx.cumsum(x, spatial_dim=x.dim("time")).to_list()[0][-1] == expected
        assert rfx.reduce_mean(x, axis=x.dims).to_list() == 1


def test_ties_share_the_gradient_of_max(differentiable):
    def largest(raw, lengths):
        x = rfx.from_padded(raw, lengths)
        return [rfx.reduce_max(x, axis=x.dims).raw_tensor]

    _, [gradient] = differentiable.run_with_gradients(largest, [np.array([[5.0, 5, 1], [5, 5, 5]]), np.array([3, 1])])
    np.testing.assert_allclose(gradient / gradient.sum(), np.array([[1, 1, 0], [1, 0, 0]]) / 3)


def test_a_reduction_refuses_to_orphan_the_lengths_of_another_dim(array):
    x = _sequences(array, "float32", [[1, 2], [3]])
    for fn in (rfx.reduce_sum, rfx.reduce_mean, rfx.reduce_max, rfx.reduce_logsumexp, rfx.reduce_argmax):
        with pytest.raises(ValueError, match=rf"{fn.__name__}: the sizes of \(time<=4\) depend on \(batch=2\)"):
            fn(x, axis=x.dim("batch"))
    with pytest.raises(ValueError, match="reduce_sum: .* but not"):
        rfx.reduce_sum(x, axis=rfx.Dim(2))
    with pytest.raises(TypeError, match="reduce_sum: expected a Dim"):
        rfx.reduce_sum(x, axis=1)
    with pytest.raises(TypeError, match="reduce_any: x must be bool"):
        rfx.reduce_any(x, axis=x.dims)


@in_every_mode
def test_moments_are_the_mean_and_the_population_variance(mode, draw):
    x = draw.ref(draw.order(draw.axes()))
    axes, mean = draw.removable(x.axes), oracle.REDUCTIONS["mean"]

    def plain(x):
        return oracle.reduce(x, axes, mean), oracle.reduce(x, axes, lambda v: mean([(a - mean(v)) ** 2 for a in v]))

    check(mode, lambda d, x: rfx.moments(x, axis=d(axes)), plain, x, exact=False)


def test_moments_of_packed_rows_leave_out_the_unused_tail(eager):
    x = rfx.from_padded(eager.array([[1.0, 3.0], [5.0, np.nan]]), [2, 1])
    packed, frames = rfx.pack_padded(x, dims=x.dims, capacity=8)
    assert [y.to_list() for y in rfx.moments(packed, axis=frames)] == pytest.approx([3, 8 / 3])
