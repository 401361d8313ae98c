"""reduce, softmax, their gradients, pointwise and add against NumPy in float64, with NaN in all padding."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from rfx._engines import _kernels as kernels
from rfx._engines.plans import CLIP, FROM_END, STRICT
from tests.engines.kernels.checks import named_rows
from tests.engines.kernels.helpers import (
    CLAMP,
    CLAMP_GRADIENT,
    FLOATS,
    HOST,
    LAYOUTS,
    LOG_SOFTMAX,
    LOGSUMEXP,
    MAXIMUM,
    MEAN,
    MINIMUM,
    MINUS,
    OVER,
    PLUS,
    SOFTMAX,
    SUM,
    TIMES,
    WILD,
    Plan,
    byte_mask,
    laid_out,
    ragged,
    same,
)

# Around the sizes of a vector, of the rows that share a tile, and of a tile.
COLUMNS = [1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, 65, 127, 128, 129, 1023, 1024, 1025, 2049]
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0]


@pytest.fixture(params=FLOATS, ids=str)
def dtype(request):
    return request.param


def floats(rng, shape, dtype, valid=None, layout="plain", choices=None):
    values = np.asarray(rng.normal(size=shape) if choices is None else rng.choice(choices, shape))
    if valid is not None:
        values[~valid] = np.nan
    return laid_out(values.astype(dtype), layout)


def assert_close(result, expected, dtype, scale=1.0):
    """One rounding to the dtype, after a few of the working precision on numbers as large as ``scale``."""
    assert (result.shape, result.dtype) == (expected.shape, dtype)
    info, working = ml_dtypes.finfo(dtype), np.finfo("f8" if dtype.itemsize == 8 else "f4").eps
    result = result.astype("f8")
    allowed = (
        abs(expected) * (0.51 * float(info.eps) + 8 * working) + 8 * working * scale + float(info.smallest_subnormal)
    )
    near = np.isfinite(expected) & (abs(result - expected) <= allowed)
    assert (near | (result == expected) | (np.isnan(result) & np.isnan(expected))).all()


# Each definition takes one sequence's rows in float64.


def log_terms(x):
    """The peak that is taken off, and the sum of the exponentials after that."""
    peak = x.max(0, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    return peak, np.exp(x - peak).sum(0)


def reduced(mode, x):
    if mode == LOGSUMEXP:
        peak, total = log_terms(x)
        return peak + np.log(total)
    if mode in (SUM, MEAN):
        return x.sum(0) / (max(len(x), 1) if mode == MEAN else 1)
    return x.max(0, initial=-np.inf) if mode == MAXIMUM else x.min(0, initial=np.inf)


def normalized(mode, x):
    peak, total = log_terms(x)
    total = np.where(total == 0, 1, total)
    return np.exp(x - peak) / total if mode == SOFTMAX else x - peak - np.log(total)


def reduce_gradient(mode, x, gradient):
    if mode == LOGSUMEXP:
        return normalized(SOFTMAX, x) * gradient
    if mode in (SUM, MEAN):
        return np.ones(x.shape) * gradient / (max(len(x), 1) if mode == MEAN else 1)
    best = (x == reduced(mode, x)) | np.isnan(x)
    return np.where(best, gradient / best.sum(0), 0)


def softmax_gradient(mode, y, gradient):
    return y * (gradient - (gradient * y).sum(0)) if mode == SOFTMAX else gradient - np.exp(y) * gradient.sum(0)


def sequences(plan, packed):
    """The shape of the rows, that of the sequences, and for each sequence which rows it has."""
    over, each = ((*plan.groups, plan.largest + 2), plan.outer) if packed else (plan.shape, plan.groups)
    members = {at: np.zeros(over, bool) for at in np.ndindex(each)}
    for at, own in members.items():
        own[plan.rows_of(at) if packed else at] = True if packed else plan.valid[at]
    return over, each, members


def check_along(rng, plan, packed, row, dtype, layout="plain", choices=None):
    over, each, members = sequences(plan, packed)
    valid = sum(members.values(), np.zeros(over, bool))
    x, given = floats(rng, over + row, dtype, valid, layout, choices), floats(rng, over + row, dtype, valid, layout)
    totals, common = floats(rng, each + row, dtype, None, layout), (plan.handle, packed, FLOATS[dtype])
    scale = 3 * max([1, *[own.sum() for own in members.values()]]) ** 0.5

    def by_rows(function, *arrays):
        result = np.zeros(over + row)
        for at, own in members.items():
            result[own] = function(at, *[array[own].astype("f8") for array in arrays])
        return result

    def check_reduction(mode):
        expected = np.zeros(each + row)
        for at, own in members.items():
            expected[at] = reduced(mode, x[own].astype("f8"))
        assert_close(kernels.reduce(HOST, mode, *common, x, None), expected, dtype, scale)
        result = kernels.reduce_gradient(HOST, mode, *common, x if mode > MEAN else None, None, totals, over[-1])
        assert_close(result, by_rows(lambda at, x: reduce_gradient(mode, x, totals[at].astype("f8")), x), dtype)
        assert not any(result[~valid].tobytes())

    def check_softmax(mode):
        y = kernels.softmax(HOST, mode, *common, x, None, None)
        assert_close(y, by_rows(lambda at, x: normalized(mode, x), x), dtype, 4 * (mode == LOG_SOFTMAX) + 0.1)
        assert not any(y[~valid].tobytes())
        y[~valid] = np.nan
        result = kernels.softmax(HOST, mode, *common, y, None, given)
        assert_close(result, by_rows(lambda at, y, g: softmax_gradient(mode, y, g), y, given), dtype, scale)
        assert not any(result[~valid].tobytes())

    for mode in (SUM, MEAN, MAXIMUM, MINIMUM, LOGSUMEXP):
        check_reduction(mode)
    for mode in (SOFTMAX, LOG_SOFTMAX):
        check_softmax(mode)


@pytest.mark.parametrize("packed", [False, True])
class TestAlongSequences:
    def test_rows_of_every_width(self, rng, dtype, packed):
        for columns in COLUMNS:
            check_along(rng, Plan([[19, 1], [0, 8]], 20, 1), packed, (columns,), dtype)

    def test_sequences_of_every_length(self, rng, dtype, packed):
        for row in [(), (3,), (64,)]:
            check_along(rng, Plan([*range(19), 31, 32, 33, 63, 64, 65, 129, 257], 257, 1 - packed), packed, row, dtype)
        check_along(rng, Plan([2047, 2049, 20_001], 20_001, 1 - packed), packed, (), dtype)

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_arrays_of_every_layout(self, rng, dtype, packed, layout):
        for row in [(), (3,), (2, 3), (130,)]:
            check_along(rng, ragged(rng, (2, 2, 9), 1, longest_first=packed), packed, row, dtype, layout)

    def test_any_extent_may_be_zero(self, rng, dtype, packed):
        for shape, group_axes in itertools.product(itertools.product([0, 2], repeat=4), [0, 1, 2]):
            check_along(rng, ragged(rng, shape[:3], group_axes), packed, shape[3:], dtype)

    def test_nan_infinities_and_ties_stay_in_their_own_sequence_and_column(self, rng, dtype, packed):
        for row in [(), (5,), (130,)]:
            check_along(rng, ragged(rng, (40, 4), 1 - packed), packed, row, dtype, choices=SPECIAL)

    def test_large_values_do_not_overflow_the_exponentials(self, rng, dtype, packed):
        check_along(rng, ragged(rng, (9, 4), 1 - packed), packed, (3,), dtype, choices=[-8192.0, -512.0, 512.0, 8192.0])

    def test_a_result_over_the_rows_has_the_operands_axis_order(self, rng, dtype, packed):
        plan = ragged(rng, (2, 3, 5), 1)
        over, each, _ = sequences(plan, packed)
        x, totals, common = (
            floats(rng, (*over, 4), dtype),
            floats(rng, (*each, 4), dtype),
            (plan.handle, packed, FLOATS[dtype]),
        )

        def results(x, axes):
            yield kernels.softmax(HOST, SOFTMAX, *common, x, axes, None)
            yield kernels.softmax(HOST, LOG_SOFTMAX, *common, x, axes, x)
            yield kernels.reduce_gradient(HOST, MAXIMUM, *common, x, axes, totals, over[-1])

        for order in itertools.permutations(range(len(over))):
            order = (*order, len(over))
            axes = tuple(np.argsort(order).tolist())
            for result, expected in zip(results(x.transpose(order).copy(), axes), results(x, None)):
                assert same(result.transpose(axes), expected)


def test_packed_rows_may_have_been_chosen_by_a_mask(rng, dtype):
    check_along(rng, ragged(rng, (2, 3, 9), 1, mask=byte_mask(rng, (2, 3, 9))), True, (3,), dtype)


def test_a_sequence_has_the_same_bits_alone_padded_and_packed(rng, dtype):
    for row, mode in itertools.product([(), (3,), (200,)], [SUM, LOGSUMEXP]):
        x, plan = floats(rng, (2, 300, *row), dtype), Plan([7, 211], 300, 1)
        alone = kernels.reduce(HOST, mode, Plan([211], 211, 1).handle, False, FLOATS[dtype], x[1:, :211], None)
        assert same(kernels.reduce(HOST, mode, plan.handle, False, FLOATS[dtype], x, None)[1:], alone)
        packed = kernels.reduce(HOST, mode, Plan([7, 211], 300).handle, True, FLOATS[dtype], x[plan.valid], None)
        assert same(packed[1:], alone)


@pytest.mark.parametrize("row", [(), (130,)])
def test_a_long_sum_loses_no_precision(dtype, row):
    count = 50_000
    x, plan, one = np.broadcast_to(np.array(0.1, dtype), (count, *row)), Plan(count, count).handle, Plan(1, 1).handle
    expected = np.full(row, float(x.flat[0]) * count)
    scale = 0 if dtype.itemsize < 8 else expected * 1000  # doubles are summed in blocks, but in nothing wider
    assert_close(kernels.reduce(HOST, SUM, plan, False, FLOATS[dtype], x, None), expected, dtype, scale)
    assert_close(kernels.add(HOST, one, plan, 0, None, STRICT, x, None, FLOATS[dtype]), expected[None], dtype, scale)


# Pointwise


def check_pointwise(plan, a, b, dtype):
    """Each of these ops rounds once, so the results are exact."""
    x, y = np.broadcast_arrays(*[np.array(v, dtype).astype("f8") for v in (a, b)])
    low, high = [float(np.array(bound, dtype)) for bound in (-0.3, 0.7)]
    results = {PLUS: x + y, MINUS: x - y, TIMES: x * y, OVER: x / y, CLAMP: np.clip(x, low, high)}
    results[CLAMP_GRADIENT] = np.where((x < low) | (x > high), 0, y)
    for op, values in results.items():
        expected = np.where(plan.valid.reshape(plan.shape + (1,) * (x.ndim - len(plan.shape))), values, 0).astype(dtype)
        result = kernels.pointwise(HOST, op, plan.handle, FLOATS[dtype], a, b, -0.3, 0.7)
        nan = np.isnan(expected)
        assert result.shape == expected.shape and np.isnan(result[nan]).all() and same(result[~nan], expected[~nan])


def test_pointwise_takes_rows_of_every_width(rng, dtype):
    for columns, mask in itertools.product([0, *COLUMNS], [None, byte_mask(rng, (2, 9))]):
        plan = Plan([9, 4], 9, 0, mask)
        check_pointwise(plan, *[floats(rng, (2, 9, columns), dtype, plan.valid) for _ in "ab"], dtype)
    plan = Plan([0, 1023, 1024, 1025, 2100], 2100)
    check_pointwise(plan, *[floats(rng, plan.shape, dtype, plan.valid) for _ in "ab"], dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pointwise_takes_every_layout(rng, dtype, layout):
    for row in [(), (3,), (2, 3), (40,)]:
        plan = ragged(rng, (2, 3, 5))
        a, b = [floats(rng, plan.shape + row, dtype, plan.valid, own) for own in (layout, "plain")]
        for pair in [(a, b), (b, a), (a, a)]:
            check_pointwise(plan, *pair, dtype)


@pytest.mark.parametrize("shape", [(3, 5, 2, 3), (3, 5, 2, 20), (3, 5, 2, 600), (0, 5, 2, 3), (3, 0, 2, 3)])
def test_pointwise_broadcasts_arrays_and_numbers(rng, dtype, shape):
    plan = ragged(rng, shape[:2])
    a = floats(rng, shape, dtype, plan.valid)
    shapes = [*itertools.product(*[(1, n) for n in shape]), shape[2:], shape[3:], ()]
    for b in [*[floats(rng, own, dtype) for own in shapes], 0.1, -0.0, 1e300, float("nan")]:
        check_pointwise(plan, a, b, dtype)
        check_pointwise(plan, b, a, dtype)


def test_pointwise_follows_ieee_on_nan_infinities_zeros_and_the_bounds(dtype):
    values = np.array([*SPECIAL, -0.3, 0.7], dtype)
    check_pointwise(Plan([8] * 8, 8), values[:, None], values[None], dtype)


def test_pointwise_leaves_to_the_framework_what_that_does_faster(rng):
    plan = Plan([40, 7], 40)
    x = floats(rng, (2, 40, 2, 16), "f4")

    def run(kernel, a, b, plan=plan):
        return kernel(HOST, TIMES, plan.handle, FLOATS[a.dtype], a, b, 0.0, 0.0)

    for b in [x, 2.0, x[0, 0], x[:, :1], x[..., :1, :1], x[::-1]]:
        assert same(run(kernels.pointwise_if_faster, x, b), run(kernels.pointwise, x, b))
    for b in [np.asfortranarray(x), x[0, 0, 0], x[..., :1]]:
        assert run(kernels.pointwise_if_faster, x, b) is None
    assert run(kernels.pointwise_if_faster, x, x, Plan([40, 30], 40)) is None
    assert run(kernels.pointwise_if_faster, x.astype("f2"), 2.0) is None
    assert run(kernels.pointwise_if_faster, x[:, :3, 0, 0].copy(), 2.0, Plan([3, 1], 3)) is None


# Adding by an index


def check_add(rng, source, target, index, mode, row, dtype, layout="plain", choices=None):
    rows = floats(rng, target.shape + row, dtype, target.valid, layout, choices)
    result = kernels.add(HOST, source.handle, target.handle, index, None, mode, rows, None, FLOATS[dtype])
    named, expected = named_rows(source, target, index, mode), np.zeros(source.shape + row)
    if named is None:
        assert result is None
        return
    for line, (places, into) in named.items():
        for place, i in zip(places, into):
            expected[line[: target.group_axes]][i] += rows[line][place].astype("f8")
    assert_close(result, expected, dtype, 10)


def test_add_sums_rows_of_every_width(rng, dtype):
    for columns, mask in itertools.product([0, *COLUMNS], [None, byte_mask(rng, (3, 2, 9))]):
        target, index = ragged(rng, (3, 2, 9), 1, mask=mask), rng.integers(-1, 7, (3, 2, 9))
        check_add(rng, Plan([6, 0, 2], 6, 1), target, index, CLIP, (columns,), dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_add_takes_every_layout(rng, dtype, layout):
    for row, choices in itertools.product([(), (3,), (2, 3)], [None, SPECIAL]):
        index = laid_out(rng.integers(0, 5, (2, 9)), layout)
        check_add(rng, Plan([5, 6], 6, 1), Plan([9, 4], 9, 1), index, STRICT, row, dtype, layout, choices)


@pytest.mark.parametrize("name", ["f4", "f8", "i8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_extrema_keep_the_largest_or_smallest_of_what_meets(rng, name, layout):
    choices = [-(2**63), 2**63 - 1, 2**53, 2**53 + 1, -1, 0] if name == "i8" else [np.nan, np.inf, -np.inf, *range(9)]
    for row, (mode, better), width in zip(
        [(), (37,), (2, 3), (0,)], [(MAXIMUM, np.maximum), (MINIMUM, np.minimum)] * 2, [600, 9, 9, 9]
    ):
        target = ragged(rng, (3, 2, width), 1, mask=byte_mask(rng, (3, 2, width)) if row else None)
        source, index = Plan([200 if width > 9 else 6, 0, 2], 200, 1), rng.integers(-1, width // 2, target.shape)
        rows, start = laid_out(rng.choice(np.array(choices, name), target.shape + row), layout), np.array(3, name)
        given = (rows, None, int(name != "f4"), name == "i8", mode, start.tobytes())
        expected = np.full(source.shape + row, start)
        for line, (places, into) in named_rows(source, target, index, CLIP).items():
            for place, i in zip(places, into):
                expected[line[0], i] = better(expected[line[0], i], rows[line][place])
        np.testing.assert_array_equal(
            kernels.extrema(HOST, source.handle, target.handle, index, None, CLIP, *given), expected, strict=True
        )
        assert (
            not target.valid.any()
            or kernels.extrema(HOST, source.handle, target.handle, -1, None, STRICT, *given) is None
        )


def test_any_extent_of_add_may_be_zero(rng, dtype):
    for groups, width, lines, count, columns in itertools.product([0, 2], repeat=5):
        source, target = ragged(rng, (groups, width), 1), ragged(rng, (groups, lines, count), 1)
        check_add(rng, source, target, np.ones(target.shape, int), CLIP, (columns,), dtype)


def test_add_into_no_lines_needs_no_memory_however_wide_they_are():
    source, target = kernels.plan([0, 2**50], 1, False, (), None, None, False), Plan(np.zeros(0, int), 2, 1).handle
    assert kernels.add(HOST, source, target, 0, None, STRICT, np.zeros((0, 2), "f4"), None, 0).shape == (0, 2**50)


@pytest.mark.parametrize("mode", [STRICT, CLIP, FROM_END])
def test_add_survives_wild_indices(rng, dtype, mode):
    for wild, counts in itertools.product([4, -5, *WILD], [[2, 2], [1, 0]]):
        index = np.array([[-1 if mode == FROM_END else 1, wild]] * 2)
        check_add(rng, Plan([4, 2], 4, 1), Plan(counts, 2, 1), index, mode, (3,), dtype)
