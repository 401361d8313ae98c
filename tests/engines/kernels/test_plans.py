"""Plans from lengths and masks, plans from plans, and what Python may ask of them."""

import itertools

import numpy as np
import pytest

from rfx._backends import NUMPY
from rfx._engines import _kernels as kernels
from rfx._engines.rules import Rule
from tests.engines.kernels.helpers import (
    COUNTS,
    HOST,
    LAYOUTS,
    LIMITS,
    MASK,
    OFFSETS,
    STARTS,
    TOTALS,
    WILD,
    Plan,
    byte_mask,
    column,
    laid_out,
    ragged,
)

INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]


def check(handle, plan):
    columns = {STARTS: plan.starts, COUNTS: plan.counts, LIMITS: plan.lengths, TOTALS: plan.totals}
    for which, expected in columns.items():
        assert column(handle, which) == expected.ravel().tolist()
    assert column(handle, OFFSETS) == [0, *np.cumsum(plan.counts).tolist()]
    assert kernels.largest(handle) == plan.largest
    assert kernels.column(handle, MASK) == (plan.valid.tobytes() if kernels.has_mask(handle) else None)
    assert kernels.has_totals(handle, plan.totals, None)
    assert kernels.has_totals(handle, plan.totals + 1, None) == (plan.totals.size == 0)
    positions = np.zeros((*plan.groups, plan.largest + 2), np.int64)
    for line in np.ndindex(plan.outer):
        positions[plan.rows_of(line)] = range(plan.counts[line])
    assert kernels.positions(handle, plan.largest + 2) == positions.tobytes()


@pytest.mark.parametrize("shape", [(5,), (9, 4), (2, 3, 4, 6), *itertools.product([0, 2], repeat=3)])
@pytest.mark.parametrize("longest_first", [False, True])
def test_a_plan_lays_the_lines_of_each_group_end_to_end(rng, shape, longest_first):
    for group_axes, mask in itertools.product(range(len(shape)), [None, byte_mask(rng, shape)]):
        plan = ragged(rng, shape, group_axes, mask=mask, longest_first=longest_first)
        assert kernels.has_mask(plan.handle) == (mask is not None)
        check(plan.handle, plan)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", INTEGERS)
def test_lengths_and_masks_may_have_any_layout_and_integer_dtype(rng, layout, dtype):
    lengths, mask = rng.integers(0, 8, (3, 4)).astype(dtype), byte_mask(rng, (3, 4, 7))
    plan = Plan(laid_out(lengths, layout), 7, 1, laid_out(mask, layout))
    check(plan.handle, plan)


@pytest.mark.parametrize("length", [5, *WILD])
def test_a_length_outside_its_line_is_refused(length):
    for mask in [None, np.ones((2, 4), bool)]:
        assert Plan([1, length], 4, 0, mask).handle is None


@pytest.mark.parametrize("length", WILD)
def test_a_line_that_is_padding_is_empty_whatever_its_length(length):
    bounds = ((1, np.array([2, 1]), (0, -1, -1)), (2, np.array([[1, 2], [3, length]]), (0, 1, -1)))
    check(kernels.plan([2, 2, 3], 1, False, bounds, None, None, False), Plan([[1, 2], [3, 0]], 3, 1))


def test_lengths_along_an_outer_axis_that_vary_along_the_width_become_a_mask():
    lengths = np.array([3, 0, 2, 1])
    handle = kernels.plan([3, 4], 0, False, ((0, lengths, (-1, 0)),), None, None, False)
    check(handle, Plan([4] * 3, 4, 0, np.arange(3)[:, None] < lengths))


def test_a_plan_without_a_width_has_one_row_for_each_valid_line():
    handle = kernels.plan([2, 3], 1, True, ((1, np.array([3, 1]), (0, -1)),), None, None, False)
    check(handle, Plan([[1, 1, 1], [1, 0, 0]], 1, 1))


def test_a_plan_keeps_its_own_copy_of_lengths_and_mask(rng):
    lengths, mask = np.array([3, 2]), byte_mask(rng, (2, 4))
    plan, expected = Plan(lengths, 4, 0, mask), Plan(lengths.copy(), 4, 0, mask.copy())
    lengths[:], mask[:] = 99, True
    check(plan.handle, expected)


@pytest.mark.parametrize("shape", [[-1], [0, -1], [2**62], [2**32, 2**32], [2**55, 0], [2**64], [1] * 21, [1.5], []])
def test_an_impossible_shape_is_refused(shape):
    with pytest.raises((ValueError, TypeError, OverflowError, MemoryError)):
        kernels.plan(shape, 0, False, (), None, None, False)


def test_a_plan_without_lines_needs_no_memory_to_sort_them():
    assert kernels.largest(kernels.plan([0, 2**50, 1], 1, False, (), None, None, True)) == 0


def test_cut_slices_each_line_as_python_does():
    plan, values = Plan([[0, 1, 2], [3, 5, 5]], 5, 1), [-7, -2, 0, 1, 3, 9, 2**63 - 1, -(2**63)]
    for start, stop, size in itertools.product(values, [None, *values], [None, -(2**63), 0, 2, 2**63 - 1]):
        first, handle, width = kernels.cut(plan.handle, (start, stop, size), (None,) * 3, None)
        lines = [range(n)[start:stop] for n in plan.lengths.flat]
        lengths = [len(line if size is None else line[: max(size, 0)]) for line in lines]
        assert np.frombuffer(first, np.int64).tolist() == [line.start for line in lines]
        assert (column(handle, LIMITS), width) == (lengths, max(lengths))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cut_takes_bounds_for_each_line(rng, layout):
    plan = ragged(rng, (3, 4, 9), 1)
    start, stop, size = laid_out(rng.integers(-9, 5, (4, 3), "i2"), layout), np.array([9, -1, 7]), np.arange(4) + 2
    _, handle, width = kernels.cut(plan.handle, (start, stop, size), ((1, 0), (0, -1), (-1, 0)), 6)
    lengths = [[len(range(plan.lengths[i, j])[start[j, i] : stop[i]][: size[j]]) for j in range(4)] for i in range(3)]
    assert width == 6
    check(handle, Plan(lengths, 6, 1))


@pytest.mark.parametrize("shape", [(3, 4, 5), (0, 4, 5), (3, 0, 5), (3, 4, 0)])
def test_chain_adds_the_lengths(rng, shape):
    plans = [ragged(rng, shape, 1) for _ in range(3)]
    lengths = sum(plan.lengths for plan in plans)
    for given in [None, 15]:
        handle, width = kernels.chain([plan.handle for plan in plans], given)
        assert width == (given or lengths.max(initial=0))
        check(handle, Plan(lengths, width, 1))


@pytest.mark.parametrize("width", [2, -1, 2**62])
def test_a_width_that_does_not_fit_the_new_lines_is_refused(width):
    handle = Plan([3, 1], 3).handle
    with pytest.raises(ValueError):
        kernels.chain([handle], width)
    with pytest.raises(ValueError):
        kernels.cut(handle, (0, None, None), (None,) * 3, width)


def test_chain_refuses_plans_of_other_lines_and_lengths_that_overflow():
    long = kernels.plan([2**55], 0, False, (), None, None, False)
    for plans in [[], [Plan(np.ones(shape, int), 1).handle for shape in [(2, 3), (3, 2)]], [long] * 300]:
        with pytest.raises(ValueError):
            kernels.chain(plans, None)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_extremes_are_exact_and_include_zero(dtype, layout):
    info = np.iinfo(dtype)
    for values in [[[1, info.max], [info.min, 2]], [[3, 5]], [[info.min]], [[]]]:
        array = laid_out(np.array(values, dtype), layout)
        assert kernels.extremes(array) == (array.min(initial=0), array.max(initial=0))


@pytest.mark.parametrize("dtype", ["f4", "f8", "S4", np.dtype("i4").newbyteorder(), np.dtype("u8").newbyteorder()])
def test_what_is_no_integer_in_the_processors_byte_order_is_refused(dtype):
    with pytest.raises(ValueError, match="expected integers"):
        kernels.plan([2, 4], 0, False, ((1, np.zeros(2, dtype), (0, -1)),), None, None, False)


@pytest.mark.parametrize(
    "rule", list(itertools.product([0, 1, 3], [-5, 0, 4], [1, 3], [None, 2], [False, True])), ids=str
)
def test_new_lengths_follow_their_rule(rule):
    (times, plus, step, most, spares_empty), lengths = rule, np.arange(12).reshape(3, 4).T
    expected = np.clip((lengths * times + plus) // step, 0, most) * ((lengths > 0) | (not spares_empty))
    for sizes in (kernels.derive(HOST, lengths, *rule), Rule(*rule)(NUMPY, lengths)):
        assert sizes.tolist() == expected.tolist() and not np.shares_memory(sizes, lengths)
