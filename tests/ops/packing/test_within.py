"""A Packing as the axis: each op on packed rows against loops over their sequences."""

import statistics
import tracemalloc

import numpy as np
import pytest

import rfx
from tests.ops.indexing.test_order import ranked, values_to_order
from tests.ops.packing.test_packing import _plan, _sequence
from tests.support import oracle
from tests.support.oracle import check, minus
from tests.support.strategies import in_every_mode


def check_on_packed_rows(mode, draw, values, run, plain, **options):
    """``plain(y, plan, rows, others)`` gets ``rows(at)``: the positions in ``y`` of the sequence that ``at`` is in."""
    axes, masks, plan = _plan(draw)
    others = tuple([axis for axis in minus(axes, plan.padded) if not set(axis.deps) & set(plan.dims)])

    def rows(at):
        inside = plan.position(at) if "packed" in at else at
        return [{**at, **plan.row(p)} for p in _sequence(plan, inside)]

    def packed(d, y, mask=None):
        packing = rfx.Packing(d(plan.dims), mask=mask, capacity=plan.axis.capacity)
        y, _ = rfx.replace_dim(y, in_dim=d(plan.axis), out_dim=packing.dim)
        return [z.copy_masked(0) for z in run(y, packing)]

    y = values((*plan.packed, *draw.order(others)) if draw.flag() else (*others, *plan.packed))
    check(
        mode,
        packed,
        lambda y, *_: plain(y, plan, rows, minus(y.axes, plan.packed)),
        y,
        *masks,
        axes=plan.dims,
        **options,
    )


@in_every_mode
def test_shifts_reverse_and_last_stay_within_each_sequence(mode, draw):
    amount, fill = draw.one_of([1, 2, 0]), draw.one_of([0, 1])

    def run(y, packing):
        shifted = [fn(y, axis=packing, pad_value=fill, amount=amount) for fn in (rfx.shift_right, rfx.shift_left)]
        return *shifted, rfx.reverse_sequence(y, axis=packing), rfx.last(y, axis=packing, default=fill)

    def plain(y, plan, rows, others):
        def shifted(at, step):
            source = rows(at).index(at) + step
            return y(rows(at)[source]) if 0 <= source < len(rows(at)) else fill

        return [
            *[oracle.ref(y.axes, y.dtype, lambda at, step=step: shifted(at, step)) for step in (-amount, amount)],
            oracle.ref(y.axes, y.dtype, lambda at: y(rows(at)[-1 - rows(at).index(at)])),
            oracle.ref(plan.padded[:-1] + others, y.dtype, lambda at: y(rows(at)[-1]) if rows(at) else fill),
        ]

    check_on_packed_rows(mode, draw, lambda axes: draw.ref(axes, draw.dtype()), run, plain)


@in_every_mode
def test_cumsum_and_moments_start_anew_in_each_sequence(mode, draw):
    def plain(y, plan, rows, others):
        def of_each(fn):
            return oracle.ref(plan.padded[:-1] + others, "float64", lambda at: fn([y(p) for p in rows(at)] or [0.0]))

        sums = oracle.ref(y.axes, "float64", lambda at: sum(y(p) for p in rows(at)[: rows(at).index(at) + 1]))
        return sums, of_each(statistics.fmean), of_each(statistics.pvariance)

    def run(y, packing):
        return rfx.cumsum(y, axis=packing), *rfx.moments(y, axis=packing)

    check_on_packed_rows(mode, draw, draw.ref, run, plain, exact=False)


@in_every_mode
def test_top_k_and_sort_order_each_sequence(mode, draw):
    k, descending = draw.one_of([2, 1, 5]), draw.flag()

    def run(y, packing):
        return *rfx.top_k(y, axis=packing, k=k, name="top")[:2], *rfx.sort(y, axis=packing, descending=descending)

    def plain(y, plan, rows, others):
        top = oracle.axis_of("top", plan.padded[:-1], lambda at: min(k, len(rows(at))))
        results = []
        for axes, source in [
            ((*plan.padded[:-1], top, *others), lambda at: ranked(y, rows(at), True)[at["top"]]),
            (y.axes, lambda at: ranked(y, rows(at), descending)[rows(at).index(at)]),
        ]:
            results.append(oracle.ref(axes, y.dtype, lambda at, source=source: y(source(at))))
            results.append(oracle.ref(axes, "int64", lambda at, source=source: rows(at).index(source(at))))
        return results

    check_on_packed_rows(mode, draw, lambda axes: values_to_order(draw, axes), run, plain, loose=["top"])


def test_the_other_ops_equal_the_padded_ones(eager):
    x = rfx.from_list([eager.array(np.array(row, np.int32).reshape(-1, 2)) for row in ([1, 5, 7, 0, 7, 0], [], [2, 2])])
    time, packing = x.dim("time"), rfx.Packing(x.dims[:2], capacity=6)
    y, state = packing.pack(x, pad_value=-9), rfx.reduce_sum(x, axis=time)
    assert eager.numpy(y.raw_tensor)[4:].tolist() == [[-9, -9]] * 2
    for op in (rfx.reduce_argmax, rfx.reduce_argmin, lambda x, axis: rfx.last(x, axis=axis, default=state + 1)):
        assert op(y, axis=packing).to_list() == op(x, axis=time).to_list()
    for op in (rfx.cumsum, lambda x, axis: rfx.shift_right(x, axis=axis, pad_value=state)):
        found, expected = packing.pad(op(y, axis=packing)), op(x, axis=time)
        assert (found.dtype, found.to_list()) == (expected.dtype, expected.to_list())
    assert rfx.reduce_any(y > 6, axis=packing).to_list() == rfx.reduce_any(x > 6, axis=time).to_list()


def test_rows_that_have_lengths_of_their_own_are_treated_as_by_the_padded_ops(eager):
    x = rfx.from_list([[[1.0, 5.0], [3.0]], [[4.0, 9.0, 1.0]]]).to(eager.backend).copy_masked(np.nan)
    packing, time = rfx.Packing(x.dims[:2]), x.dim("time")
    y = packing.pack(x)
    assert rfx.last(y, axis=packing).to_list() == rfx.last(x, axis=time).to_list()
    for op in (
        rfx.reverse_sequence,
        rfx.cumsum,
        rfx.log_softmax,
        lambda x, axis: rfx.shift_left(x, axis=axis, pad_value=1),
    ):
        rfx.testing.assert_close(packing.pad(op(y, axis=packing)), op(x, axis=time).to_list())


ALONG = {
    "cumsum": rfx.cumsum,
    "moments": rfx.moments,
    "reverse": rfx.reverse_sequence,
    "last": rfx.last,
    "sort": rfx.sort,
    "argmax": rfx.reduce_argmax,
    "top_k": lambda y, axis: rfx.top_k(y, axis=axis, k=2),
    "shift": lambda y, axis: rfx.shift_left(y, axis=axis, pad_value=1),
}


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("op", ALONG)
def test_nothing_is_made_for_each_padded_position(op, dtype):
    packing = rfx.Packing.from_cu_seqlens([0, *range(4000, 8001)])
    y = rfx.convert_to_tensor(np.ones(8000, dtype), dims=[packing.dim])
    tracemalloc.start()
    try:
        ALONG[op](y, axis=packing)
        assert tracemalloc.get_traced_memory()[1] < 4000 * 4000 / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("op", ALONG)
def test_rows_that_are_not_the_packings_are_refused(op):
    x = rfx.from_list([[1.0, 2.0], [3.0]])
    with pytest.raises(ValueError, match="has the Dims .* but not .packed=3"):
        ALONG[op](x, axis=rfx.Packing(x.dims))
    packing = rfx.Packing(x.dims[::-1])
    with pytest.raises(ValueError, match="time-major"):
        ALONG[op](packing.pack(x), axis=packing)
