"""The keyword ``mask``: what it leaves out counts as padding, on padded and on packed rows."""

import math
import statistics

import numpy as np
import pytest

import rfx
from tests.ops.packing.test_within import check_on_packed_rows
from tests.support import oracle
from tests.support.oracle import REDUCTIONS, check, positions
from tests.support.strategies import in_every_mode


def _variance(values, correction):
    return statistics.pvariance(values) * len(values) / (len(values) - correction) if values[correction:] else 0.0


def _spoilt(x, mask):
    """NaN wherever the mask leaves a value out, in a way that has a gradient."""
    return x + rfx.cast(rfx.where(mask, 0, math.nan), "float64")


@in_every_mode
def test_reductions_and_softmaxes_see_only_what_the_mask_chooses(mode, draw):
    x = draw.ref(draw.order(draw.axes(high=3)))
    mask = draw.ref(draw.closed_subset(x.axes), "bool")
    axes, name, correction = draw.removable(x.axes), draw.one_of(REDUCTIONS), draw.integer(0, 1)

    def run(d, x, mask):
        x, options = _spoilt(x, mask), {"axis": d(axes), "mask": mask}
        reduced = [getattr(rfx, f"reduce_{name}")(x, **options), *rfx.moments(x, **options, correction=correction)]
        return *[y.copy_masked(0) for y in reduced], rfx.softmax(x, **options), rfx.log_softmax(x, **options)

    def plain(x, mask):
        def chosen(at):
            return [x(p) for p in positions(axes, at) if mask(p)]

        def logs(at):
            return x(at) - oracle.logsumexp(chosen(at))

        functions = [REDUCTIONS[name], REDUCTIONS["mean"], lambda values: _variance(values, correction)]
        return (
            *[oracle.ref(oracle.minus(x.axes, axes), "float64", lambda at, f=f: f(chosen(at))) for f in functions],
            oracle.ref(x.axes, "float64", lambda at: math.exp(logs(at)) if mask(at) else 0.0, 0),
            oracle.ref(x.axes, "float64", lambda at: logs(at) if mask(at) else 0.0, 0),
        )

    check(mode, run, plain, x, mask, exact=False)


@in_every_mode
def test_the_same_holds_within_packed_sequences(mode, draw):
    name, correction = draw.one_of(REDUCTIONS), draw.integer(0, 1)

    def run(y, packing):
        options = {"axis": packing, "mask": y > -1}
        y = _spoilt(y, y > -1)
        return (
            getattr(rfx, f"reduce_{name}")(y, **options),
            *rfx.moments(y, **options, correction=correction),
            rfx.reduce_argmin(y, **options),
            rfx.log_softmax(y, **options),
        )

    def plain(y, plan, rows, others):
        def chosen(at):
            return [y(p) for p in rows(at) if y(p) > -1]

        def least(at):
            return [y(p) for p in rows(at)].index(min(chosen(at))) if chosen(at) else 0

        kept = plan.padded[:-1] + others
        functions = [REDUCTIONS[name], REDUCTIONS["mean"], lambda values: _variance(values, correction)]
        return (
            *[oracle.ref(kept, "float64", lambda at, f=f: f(chosen(at))) for f in functions],
            oracle.ref(kept, "int64", least),
            oracle.ref(y.axes, "float64", lambda at: y(at) - oracle.logsumexp(chosen(at)) if y(at) > -1 else 0.0),
        )

    check_on_packed_rows(mode, draw, draw.ref, run, plain, exact=False)


def _batch(mode, rows, chosen, dtype):
    x = rfx.from_list([mode.array(np.array(row, dtype)) for row in rows])
    return x, rfx.convert_to_tensor(mode.array(np.array(chosen, bool)), dims=x.dims)


def test_a_value_that_is_left_out_never_wins_a_tie(eager):
    inf, nan = math.inf, math.nan
    x, mask = _batch(eager, [[-inf, -inf, 5], [nan, 1, nan], [7]], [[0, 1, 0], [0, 1, 1], [0, 1, 1]], "float32")
    assert rfx.reduce_argmax(x, axis=x.dims[1], mask=mask).to_list() == [1, 2, 0]
    x, mask = _batch(eager, [[127, 127, 0]], [[0, 1, 0]], "int8")
    best = rfx.reduce_argmin(x, axis=x.dims[1], mask=mask)
    assert best.to_list() == [1] and best.sparse_dim is x.dims[1]
    grid = rfx.convert_to_tensor(eager.array([[9, 1], [3, 2]]), dims=[rfx.Dim(2), rfx.Dim(2)])
    assert rfx.reduce_argmax(grid, axis=grid.dims, mask=grid < 9).to_list() == 2


def test_bools_and_large_integers_take_a_mask_too(eager):
    x, mask = _batch(eager, [[2**40 + 1, -(2**50), 2**40 + 3], [5]], [[1, 0, 1], [0, 1, 1]], "int64")
    options = {"axis": x.dims[1], "mask": mask}
    assert rfx.reduce_sum(x, **options).to_list() == [2**41 + 4, 0]
    assert rfx.moments(x, **options, correction=1)[1].to_list() == [2, 0]
    assert rfx.reduce_all(x > 9, **options).to_list() == [True, True]
    assert rfx.reduce_any(x < 9, **options).to_list() == [False, False]


def test_the_correction_counts_each_sequence_where_a_packing_keeps_a_dim(array):
    dims = [rfx.Dim(2, name="row"), rfx.Dim(4, name="position")]
    ids, x = [
        rfx.convert_to_tensor(array(v), dims=dims)
        for v in ([[0, 1, 0, 1], [0, 1, 2, 0]], [[1.0, 3, 5, 9], [1, 2, 3, 7]])
    ]
    assert rfx.moments(x, axis=rfx.Packing.from_position_ids(ids), correction=1)[1].to_list() == [[2, 8], [1, 0]]


def test_integers_have_moments_where_the_batch_dim_stays():
    x = rfx.from_padded([[[1], [3]], [[5], [0]]], [2, 1])
    packing = rfx.Packing(x.dims[1:2])
    assert rfx.moments(packing.pack(x), axis=packing)[1].to_list() == [[1], [0]]


def test_a_mask_over_the_padded_dims_serves_packed_rows(eager):
    x, mask = _batch(eager, [[1, 2, 4], [8]], [[1, 0, 1], [1, 1, 1]], "float32")
    packing = rfx.Packing(x.dims)
    assert rfx.reduce_mean(packing.pack(x), axis=packing, mask=mask).to_list() == [2.5, 8]
    assert rfx.reduce_sum(packing.pack(x), axis=packing, mask=rfx.last(x, axis=x.dims[1]) > 4).to_list() == [0, 8]


def test_a_mask_of_numpy_goes_with_any_backend_and_the_other_way_round(array):
    x = rfx.from_list([[1.0, 2.0], [4.0]])
    there = rfx.convert_to_tensor(array(x.raw_tensor), dims=x.dims)
    for values, mask in [(there, x > 1), (x, there > 1)]:
        total = rfx.reduce_sum(values, axis=x.dims[1], mask=mask)
        assert total.to_list() == [2, 4] and type(total.raw_tensor) is type(there.raw_tensor)


def test_overwriting_the_mask_does_not_change_the_gradient():
    import torch

    raw, chosen = torch.ones(1, 2, requires_grad=True), torch.tensor([[True, False]])
    x = rfx.from_padded(raw, [2])
    mean = rfx.reduce_mean(x, axis=x.dims, mask=rfx.convert_to_tensor(chosen, dims=x.dims))
    chosen.fill_(True)
    mean.raw_tensor.backward()
    assert raw.grad.tolist() == [[1, 0]]


def test_a_mask_that_does_not_fit_is_refused():
    x = rfx.from_list([[1.0, 2.0], [4.0]])
    batch, time = x.dims
    with pytest.raises(TypeError, match="reduce_mean: the mask must be bool, got float"):
        rfx.reduce_mean(x, axis=time, mask=x)
    with pytest.raises(TypeError, match="softmax: the mask must be an rfx.Tensor"):
        rfx.softmax(x, axis=time, mask=[[True, True], [True, False]])
    with pytest.raises(ValueError, match="reduce_sum: x has the Dims .batch=2., but not .time<=2.. The mask may"):
        rfx.reduce_sum(rfx.last(x, axis=time), axis=batch, mask=x > 1)
    with pytest.raises(ValueError, match="moments: correction is -1"):
        rfx.moments(x, axis=time, correction=-1)


@pytest.mark.dynamo
def test_a_mask_on_numpy_is_counted_in_a_compiled_function():
    import torch

    steps = rfx.Dim(4, name="steps")
    mask = rfx.convert_to_tensor(np.array([True, True, False, True]), dims=[steps])

    def variance(raw):
        return rfx.moments(rfx.convert_to_tensor(raw, dims=[steps]), axis=steps, mask=mask, correction=1)[1].raw_tensor

    assert torch.compile(variance, backend="eager", fullgraph=True)(torch.tensor([1.0, 2, 9, 3])) == pytest.approx(1)
