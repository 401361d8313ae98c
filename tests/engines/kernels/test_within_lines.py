"""The kernels that order, sum up and move within each line, against NumPy on one line at a time."""

import numpy as np
import pytest

from rfx._engines import _kernels as kernels
from rfx._engines.plans import FLIP_SOURCE, FLIP_TARGET, ONE_SOURCE, ONE_TARGET
from tests.engines.kernels.helpers import FLOATS, HOST, LAYOUTS, Host, Plan, laid_out, noise, ragged, same

LENGTHS = [0, 1, 24, 25, 300, 2, 1100]  # around the insertion sort, and beyond a tile
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def ranked(column, descending):
    """Stable, with NaN as the largest value."""
    values = np.nan_to_num(column.astype("f8"), nan=1e30, posinf=1e20, neginf=-1e20)
    return np.argsort(-values if descending else values, kind="stable").tolist()


@each_dtype
@pytest.mark.parametrize("descending", [0, 1])
def test_each_line_is_ordered_whole_or_up_to_k(rng, dtype, descending):
    plan, choices = Plan(LENGTHS, 1100), [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, *rng.normal(size=60)]
    padded = rng.choice(choices, (*plan.shape, 2)).astype(dtype)
    expected = [[ranked(column, descending) for column in line[:n].T] for line, n in zip(padded, LENGTHS)]
    for k in [1, 24, 25, 2000]:
        out = np.zeros((len(LENGTHS), k, 2), np.int64)
        kernels.order(HOST, descending, plan.handle, False, FLOATS[dtype], padded, k, out)
        assert [line[:n].T.tolist() for line, n in zip(out, LENGTHS)] == [[c[:k] for c in line] for line in expected]
    out = np.zeros((plan.largest, 2), np.int64)
    kernels.order(HOST, descending, plan.handle, True, FLOATS[dtype], padded[plan.valid], -1, out)
    assert [out[plan.rows_of(line)].T.tolist() for line in np.ndindex(plan.outer)] == expected


@each_dtype
@pytest.mark.parametrize("row", [(), (3,), (1030,)])
def test_each_line_has_its_own_running_sum_and_the_tail_is_zero(rng, dtype, row):
    plan = Plan(LENGTHS if row != (1030,) else [3, 0, 2], 1100)
    values = rng.integers(-2, 3, (plan.largest + 2, *row)).astype(dtype)  # whose sums are exact
    for number, layout in enumerate(LAYOUTS):
        rows, expected, step = laid_out(values, layout), np.zeros(values.shape), -1 if number % 2 else 1
        for line in map(plan.rows_of, np.ndindex(plan.outer)):
            expected[line] = rows[line].astype("f8")[::step].cumsum(0)[::step]
        assert same(kernels.scan(HOST, number % 2, plan.handle, True, FLOATS[dtype], rows, 1.0), expected.astype(dtype))


@pytest.mark.parametrize("backward", [0, 1])
@pytest.mark.parametrize("row", [(), (3,)])
def test_padded_lines_have_discounted_sums_and_zeros_in_their_padding(rng, backward, row):
    plan, values = Plan(LENGTHS, 1100), rng.random((len(LENGTHS), 1100, *row))
    expected = np.zeros(values.shape)
    for line, length in enumerate(LENGTHS):
        values[line, length:], total = np.nan, 0
        for t in range(length)[:: -1 if backward else 1]:
            expected[line, t] = total = total * 0.5 + values[line, t]
    assert same(kernels.scan(HOST, backward, plan.handle, False, FLOATS[values.dtype], values, 0.5), expected)


def test_threads_change_neither(rng):
    plan, rows, hosts = Plan([1000] * 9, 1000), rng.random((9000, 64), "f4"), [Host(1), Host(3)]
    orders = np.zeros((2, *rows.shape), np.int64)
    for host, out in zip(hosts, orders):
        kernels.order(host, 0, plan.handle, True, 0, rows, -1, out)
    assert same(*orders) and same(*[kernels.scan(host, 0, plan.handle, True, 0, rows, 0.9) for host in hosts])
    assert all(host.asked for host in hosts)


def slid(plan, source, extent, first, flags, fill):
    shape = plan.outer if flags & ONE_TARGET else (*plan.groups, extent)
    result = np.full((*shape, source.shape[-1]), fill, source.dtype)
    for line in np.ndindex(plan.outer):
        given = source[line][None][: plan.counts[line]] if flags & ONE_SOURCE else source[plan.rows_of(line)]
        rows = result[line][None] if flags & ONE_TARGET else result[plan.rows_of(line)]
        given, rows = given[:: -1 if flags & FLIP_SOURCE else 1], rows[:: -1 if flags & FLIP_TARGET else 1]
        for step in range(max(0, -first), min(len(rows), len(given) - first)):
            rows[step] = given[first + step]
    return result


@pytest.mark.parametrize("flags", range(16))
def test_rows_slide_within_their_lines(rng, flags):
    for number, layout in enumerate(LAYOUTS):
        plan = ragged(rng, (2, 3, 5), number % 3, mask=rng.random((2, 3, 5)) < 0.7 if number % 2 else None)
        extent, first, fill = plan.largest + number % 2, [0, -1, 1, 2, -(2**63), 2**63 - 1, 0][number], number % 3
        source = laid_out(
            noise(rng, (*(plan.outer if flags & ONE_SOURCE else (*plan.groups, extent)), 3), "i2"), layout
        )
        item = np.int16(fill).tobytes() if fill else None
        result = kernels.slide(HOST, plan.handle, source, None, extent, first, flags, item)
        assert same(result, slid(plan, source, extent, first, flags, fill))


def test_threads_share_the_few_long_lines_of_a_slide(rng):
    plan, host = Plan([[9000, 0], [1, 5000]], 9000, 1), Host(3)
    rows = noise(rng, (2, 9003, 64), "i4")
    for first, flags in [(-2, 0), (1, FLIP_SOURCE), (3, FLIP_TARGET)]:
        result = kernels.slide(host, plan.handle, rows, None, 9003, first, flags, np.int32(7).tobytes())
        assert same(result, slid(plan, rows, 9003, first, flags, 7)) and host.asked
