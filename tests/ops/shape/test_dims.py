from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume

import rfx
from tests.support import modes, oracle
from tests.support.oracle import Axis, check, closure, minus
from tests.support.strategies import in_every_mode


@in_every_mode
def test_range_and_mask_cover_the_dims_that_the_sizes_depend_on(mode, draw):
    axes = draw.axes()
    axis = draw.one_of(axes[::-1])
    dims = draw.order({axis: 0, **dict.fromkeys(draw.subset(axes))})
    check(
        mode,
        lambda d: [rfx.range_over_dim(d(axis)), rfx.sequence_mask(d(dims))],
        lambda: [
            oracle.ref(closure([axis]), "int64", lambda at: at[axis.name]),
            oracle.ref(minus(closure(dims), dims) + dims, "bool", lambda at: True, False),
        ],
        axes=axes,
    )


@in_every_mode
def test_replace_dim_takes_an_equal_dim_of_any_extent(mode, draw):
    axes = draw.axes()
    x, old = draw.ref(draw.order(axes), draw.dtype()), draw.one_of(axes)
    new = replace(old, name="new", static=False, capacity=draw.capacity(max(old.sizes.values(), default=0)))
    out_dim = draw.one_of([new, "new"])
    new.capacity = old.capacity if out_dim == "new" else new.capacity
    order = [new if axis is old else axis for axis in x.axes]

    def run(d, x):
        y, dim = rfx.replace_dim(x, in_dim=d(old), out_dim="new" if out_dim == "new" else d(new))
        assert dim in y.dims
        return y.copy_masked(0)

    def plain(x):
        return oracle.move(x, [old], (*old.deps, new), lambda at: {old.name: at["new"]}, order)

    check(mode, run, plain, x, axes=[new])


@in_every_mode
def test_merge_dims_is_row_major_and_split_dims_undoes_it(mode, draw):
    inner = Axis("s", (), {(): draw.one_of([2, 1, 3, 0])}, static=draw.flag())
    axes = draw.axes(high=3)
    outer, width = draw.one_of(axes), inner.extent
    x = draw.ref(draw.order([*axes, inner]), draw.dtype())
    merged = oracle.axis_of(f"{outer.name}*s", outer.deps, lambda at: outer.size(at) * width)
    split = min(x.axes.index(outer), x.axes.index(inner))
    order = (*x.axes[:split], merged, *minus(x.axes[split:], [outer, inner]))

    def run(d, x):
        y, dim = rfx.merge_dims(x, dims=d([outer, inner]))
        back = rfx.split_dims(y, axis=dim, dims=d([outer, inner]))
        return y.copy_masked(0), back.copy_transpose([back.dim(old.name) for old in x.dims]).copy_masked(0)

    def source(at):
        return dict(zip([outer.name, "s"], divmod(at[merged.name], width)))

    assume(width or not any(outer in axis.deps for axis in axes))  # else the merged Tensor has lost their sizes
    check(mode, run, lambda x: [oracle.move(x, [outer, inner], (*outer.deps, merged), source, order), x], x)


def test_dims_of_other_sizes_cannot_stand_for_each_other(array):
    x = rfx.from_padded(array(np.ones((2, 3, 4))), [3, 1])
    batch, time, feature = x.dims
    other = rfx.from_padded(x.raw_tensor, [3, 2], batch=batch).dim("time")
    with pytest.raises(ValueError, match="replace_dim: .* differ at batch 1: 1 and 2"):
        rfx.replace_dim(x, in_dim=time, out_dim=other)
    with pytest.raises(ValueError, match="replace_dim: .* differ at batch 1: 1 and 3"):
        rfx.replace_dim(x, in_dim=time, out_dim=rfx.Dim(3))
    with pytest.raises(ValueError, match="replace_dim: .*share the name 'batch'"):
        rfx.replace_dim(x, in_dim=time, out_dim="batch")
    with pytest.raises(ValueError, match="split_dims: .* differ"):
        rfx.split_dims(x, axis=feature, dims=[rfx.Dim(2), rfx.Dim(3)])


def test_merging_padding_among_valid_positions_points_to_pack_padded(array):
    x = rfx.from_padded(array(np.ones((2, 3, 4))), [3, 1])
    batch, time, feature = x.dims
    for dims in ([batch, time], [time, batch], [feature, time]):
        with pytest.raises(ValueError, match="merge_dims: .*pack_padded"):
            rfx.merge_dims(x, dims=dims)


@pytest.mark.parametrize("holder", modes.params(modes.BY_BACKEND.values()))
def test_with_like_the_layout_lies_beside_the_data_whatever_holds_the_lengths(array, holder):
    x = rfx.from_padded(np.ones((2, 2)), holder.array([2, 1]))
    time, packing, data = x.dim("time"), rfx.Packing(x.dims), array([1.0])
    for like in (data, rfx.convert_to_tensor(data, dims=[rfx.Dim(1)])):
        tensors = [rfx.sequence_mask(time, like=like), rfx.range_over_dim(time, like=like)]
        tensors += [packing.get_position_ids(like=like), packing.coords(x.dims[0], like=like)]
        raws = [*[y.raw_tensor for y in tensors], packing.get_cu_seqlens(like=like)]
        assert {type(raw) for raw in raws} == {type(data)}
        expected = [[[1, 1], [1, 0]], [[0, 1], [0, 1]], [0, 1, 0], [0, 0, 1], [0, 2, 3]]
        assert [np.asarray(raw).tolist() for raw in raws] == expected
