"""cumsum from either end and with a discount, on padded and on packed rows."""

import math

import numpy as np
import pytest

import rfx
from tests.ops.packing.test_within import check_on_packed_rows
from tests.support import modes, oracle
from tests.support.oracle import check
from tests.support.strategies import in_every_mode


def _running(values, reverse, discount):
    sums, total = [], 0.0
    for value in values[::-1] if reverse else values:
        sums.append(total := value + discount * total)
    return sums[::-1] if reverse else sums


@in_every_mode
def test_each_value_gets_the_discounted_sum_of_those_before_or_after_it(mode, draw):
    x = draw.ref(draw.order(draw.axes(high=3)))
    axis, reverse, discount = draw.one_of(x.axes), draw.flag(), draw.one_of([0.5, 1, 0.9, 0])

    def total(x, at):
        line = [oracle.key(x.axes, {**at, axis.name: i}) for i in range(axis.extent)]
        return _running([x.values.get(place, 0.0) for place in line], reverse, discount)[at[axis.name]]

    check(
        mode,
        lambda d, x: rfx.cumsum(x, axis=d(axis), reverse=reverse, discount=discount),
        lambda x: oracle.ref(x.axes, "float64", lambda at: total(x, at), 0),
        x,
        exact=False,
    )


@in_every_mode
def test_packed_sequences_each_have_their_own_returns(mode, draw):
    reverse, discount = not draw.flag(), draw.one_of([0.5, 1, 0.9, 0])

    def plain(y, plan, rows, others):
        def total(at):
            return _running([y(p) for p in rows(at)], reverse, discount)[rows(at).index(at)]

        return oracle.ref(y.axes, "float64", total)

    def run(y, packing):
        return [rfx.cumsum(y, axis=packing, reverse=reverse, discount=discount)]

    check_on_packed_rows(mode, draw, draw.ref, run, plain, exact=False)


@pytest.mark.parametrize("discount", [0.5, 0.9999])
@pytest.mark.parametrize("mode", modes.params(modes.EAGER + modes.TRACED[1:]))
def test_long_sequences_keep_their_digits_in_float32(mode, discount):
    lengths = np.array([40_000, 0, 3, 17_000, *[1] * 8])
    values = np.random.default_rng(0).random((len(lengths), 40_000), np.float32)

    def run(raw, lengths):
        x = rfx.from_padded(raw, lengths)
        packing, options = rfx.Packing(x.dims), {"reverse": True, "discount": discount}
        packed = rfx.cumsum(packing.pack(x), axis=packing, **options)
        return rfx.cumsum(x, axis=x.dims[1], **options).raw_tensor, packing.pad(packed).raw_tensor

    for found in mode.run(run, [values, lengths]):
        for row, own, length in zip(found, values, lengths):
            np.testing.assert_allclose(row[:length], _running(own[:length].tolist(), True, discount), rtol=2e-5)


def test_an_infinite_value_reaches_only_what_follows_it_and_stays_infinite(eager):
    x = rfx.from_list([eager.array(np.array(row, np.float32)) for row in ([1, math.inf, *[0] * 300], [2])])
    packing = rfx.Packing(x.dims)
    padded = rfx.cumsum(x, axis=x.dims[1], discount=0.1)
    for y in (padded, packing.pad(rfx.cumsum(packing.pack(x), axis=packing, discount=0.1))):
        assert y.to_list() == [[1, *[math.inf] * 301], [2]]


def test_a_huge_value_fades_to_nothing(eager):
    x = oracle.vector(eager.array, [*[0] * 599, np.finfo(np.float32).min], "float32")
    assert max(map(abs, rfx.cumsum(x, axis=x.dims[0], reverse=True, discount=np.array(0.5)).to_list()[:400])) < 1e-9


@pytest.mark.parametrize(
    "dtype, plain, discounted",
    [("bool", "int64", "float32"), ("uint8", "int64", "float32"), ("bfloat16",) * 3, ("complex64",) * 3],
)
def test_integers_stay_exact_without_a_discount(array, dtype, plain, discounted):
    x = oracle.vector(array, [1, 0, 1], dtype)
    y, z = [rfx.cumsum(x, axis=x.dims[0], reverse=True, discount=discount) for discount in (1.0, np.float32(0.5))]
    assert oracle.holds(y, array, plain) and y.to_list() == [2, 1, 1]
    assert oracle.holds(z, array, discounted) and z.to_list() == [1.25, 0.5, 1]


@pytest.mark.parametrize("discount", [99, -0.5, math.nan, "0.9", rfx.convert_to_tensor(0.9)])
def test_a_discount_is_a_number_from_0_to_1(discount):
    x = rfx.from_list([[1.0]])
    with pytest.raises((TypeError, ValueError), match="cumsum: discount"):
        rfx.cumsum(x, axis=x.dims[1], discount=discount)
