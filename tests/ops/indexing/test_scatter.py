import numpy as np
import pytest
from hypothesis import assume

import rfx
from tests.support import oracle
from tests.support.oracle import REDUCTIONS, check, minus, positions
from tests.support.strategies import INTEGERS, in_every_mode


@in_every_mode
def test_scatter_combines_the_valid_entries_that_meet(mode, draw):
    axes = draw.axes(high=3)
    sent, name = draw.removable(axes), draw.one_of(REDUCTIONS)
    out = draw.axis("out", minus(axes, sent))
    x, frame = draw.ref(draw.order(axes)), draw.closed_subset(axes, [*sent, *out.deps])
    assume(all(out.size(at) for at in positions(frame)))
    indices = draw.ref(frame, draw.one_of(INTEGERS), lambda at: draw.random.integers(out.size(at)))
    split = min(map(x.axes.index, sent))

    def plain(x, indices):
        return oracle.ref(
            (*x.axes[:split], out, *minus(x.axes[split:], sent)),
            "float64",
            lambda at: REDUCTIONS[name]([x(p) for p in positions(sent, at) if indices(p) == at["out"]]),
        )

    def run(d, x, indices):
        return rfx.scatter(x, indices=indices, indices_dim=d(sent), out_dim=d(out), mode=name).copy_masked(0)

    check(mode, run, plain, x, indices, axes=[out], exact=False)


def test_scatter_undoes_a_gather_by_a_permutation(array):
    x = rfx.from_padded(array([[1.0, 2, 3], [4, 5, np.nan]]), [3, 2])
    time, order = x.dim("time"), rfx.convert_to_tensor(array([[2, 0, 1], [1, 0, 99]]), dims=x.dims)
    moved = rfx.gather(x, indices=order, axis=time)
    assert moved.to_list() == [[3, 1, 2], [5, 4]]
    assert rfx.scatter(moved, indices=order, indices_dim=time, out_dim=time).to_list() == x.to_list()


def test_scatter_refuses_an_index_outside_its_own_sequence(array):
    x = rfx.from_padded(array([[0, 1, 2], [1, 0, 0]]), [3, 1])
    batch, time = x.dims
    with pytest.raises(IndexError, match="scatter: the index 1 at batch 1, time 0 .* has 1 positions"):
        rfx.scatter(x, indices=x, indices_dim=time, out_dim=time)
    with pytest.raises(IndexError, match="scatter: the index -1"):
        rfx.scatter(x, indices=x - 1, indices_dim=time, out_dim=rfx.Dim(3))
    with pytest.raises(ValueError, match="scatter: 'prod' is not a mode"):
        rfx.scatter(x, indices=x, indices_dim=time, out_dim=rfx.Dim(3), mode="prod")
    with pytest.raises(ValueError, match="scatter: the sizes of .* depend on"):
        rfx.scatter(x, indices=x, indices_dim=batch, out_dim=rfx.Dim(3))
    with pytest.raises(TypeError, match="scatter: indices must be"):
        rfx.scatter(x, indices=x / 2, indices_dim=time, out_dim=rfx.Dim(3))


@in_every_mode
def test_first_keeps_the_earliest_entry_that_is_not_ignored(mode, draw):
    axes, out = draw.axes(high=3), oracle.Axis("out", (), {(): 3}, static=True)
    sent = draw.removable(axes)
    indices = draw.ref(draw.closed_subset(axes, sent), "int32", lambda at: draw.random.choice([0, 1, 1, -7]))
    x = draw.ref(draw.order(axes), draw.dtype())
    split = min(x.axes.index(axis) for axis in sent)

    def run(d, x, indices):
        options = {"indices": indices, "indices_dim": d(sent), "out_dim": d(out), "ignore_index": -7}
        return rfx.scatter(x, **options, mode="first").copy_masked(0)

    def plain(x, indices):
        def first(at):
            return next((x(p) for p in oracle.positions(sent, at) if indices(p) == at["out"]), 0)

        return oracle.ref((*x.axes[:split], out, *oracle.minus(x.axes[split:], sent)), x.dtype, first)

    check(mode, run, plain, x, indices, axes=[out])


def test_an_ignored_entry_does_not_count_in_a_mean(eager):
    x = rfx.from_padded(eager.array([[np.nan, 1, 2, 8]]), [4])
    words = rfx.convert_to_tensor(eager.array([[-1, 0, 0, 2]]), dims=x.dims)
    options = {"indices_dim": x.dim("time"), "out_dim": rfx.Dim(3), "ignore_index": -1}
    assert rfx.scatter(x, indices=words, mode="mean", **options).to_list() == [[1.5, 0, 8]]
    with pytest.raises(IndexError, match="the index 4 at batch 0, time 3"):
        rfx.scatter(x, indices=words * abs(words), **options)


def test_values_along_another_time_dim_than_the_indices_are_refused():
    batch = rfx.data.collate([{"pitch": [1.0, 2.0], "phone": [0, 0]}, {"pitch": [3.0], "phone": [0]}])
    with pytest.raises(ValueError, match=r"x has \(pitch_time<=2\) in place of .*time_dims="):
        rfx.scatter(batch["pitch"], indices=batch["phone"], indices_dim=batch["phone"].dims[1], out_dim=rfx.Dim(1))
