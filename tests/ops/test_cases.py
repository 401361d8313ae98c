"""Small inputs that other libraries get wrong. Each stands for a kind of fault."""

import numpy as np
import pytest

import rfx

_ = np.nan  # padding


def test_an_empty_sequence(eager):
    x = rfx.from_padded(eager.array([[4, 5], [_, _], [6, _]]), eager.array([2, 0, 1]))
    packed, dim = rfx.pack_padded(x, dims=x.dims)
    assert packed.to_list() == [4, 5, 6]
    assert rfx.pad_packed(packed, in_dim=dim, dims=x.dims).dim("time").dyn_size_ext.to_list() == [2, 0, 1]


def test_a_zero_extent(eager):
    x = rfx.from_padded(eager.array(np.zeros((2, 0))), eager.array([0, 0]))
    y, dim = rfx.masked_select(x, mask=x > 0, dims=[x.dim("time")])
    assert tuple(y.raw_tensor.shape) == (2, 0) and dim.dyn_size_ext.to_list() == [0, 0]


def test_nothing_selected(eager):
    x = rfx.from_padded(eager.array([[1, 2], [3, _]]), eager.array([2, 1]))
    y, dim = rfx.masked_select(x, mask=x > 9, dims=[x.dim("time")])
    assert rfx.masked_scatter(y, -1, mask=x > 9, dims=[x.dim("time")], in_dim=dim).to_list() == [[-1, -1], [-1]]


def test_a_length_beyond_the_array(eager):
    raw, lengths, batch = eager.array(np.zeros((2, 3))), eager.array([5, 1]), rfx.Dim(2, name="batch")
    with pytest.raises(ValueError, match="'time'.* 5.* 3"):
        rfx.from_padded(raw, lengths)
    with pytest.raises(ValueError, match="'time'.* 5.* 3"):
        rfx.convert_to_tensor(raw, dims=[batch, rfx.Dim(rfx.convert_to_tensor(lengths, dims=[batch]), name="time")])


def test_an_over_wide_array(eager):
    x = rfx.from_padded(eager.array([[1, 2, _, _], [3, _, _, _]]), eager.array([2, 1]))
    packed, dim = rfx.pack_padded(x, dims=x.dims)
    assert eager.numpy(rfx.pad_packed(packed, in_dim=dim, dims=x.dims).raw_tensor).tolist() == [
        [1, 2, 0, 0],
        [3, 0, 0, 0],
    ]


def test_true_in_the_masks_padding(eager):
    x = rfx.from_padded(eager.array([[1, _], [2, 3]]), eager.array([1, 2]))
    mask = rfx.convert_to_tensor(eager.array(np.ones((2, 2), bool)), dims=x.dims)
    y, dim = rfx.masked_select(x, mask=mask, dims=x.dims)
    assert y.to_list() == [1, 2, 3]
    assert rfx.masked_scatter(y, mask=mask, dims=x.dims, in_dim=dim).to_list() == [[1], [2, 3]]


def _mask(mode, rows):
    dims = [rfx.Dim(len(rows), name="B"), rfx.Dim(len(rows[0]), name="T")]
    return rfx.convert_to_tensor(mode.array(np.array(rows, bool)), dims=dims), *dims


def test_a_source_without_one_of_the_masks_dims(eager):
    mask, batch, time = _mask(eager, [[1, 0, 1], [0, 1, 0]])
    x = rfx.convert_to_tensor(eager.array([5, 6, 7]), dims=[time])
    assert rfx.masked_select(x, mask=mask, dims=[batch, time])[0].to_list() == [5, 7, 6]
    assert rfx.masked_select(x, mask=mask, dims=[time])[0].to_list() == [[5, 7], [6]]


def test_scatter_over_a_subset(eager):
    mask, batch, time = _mask(eager, [[1, 0, 1, 1], [0, 0, 1, 0]])
    x = rfx.from_padded(eager.array([[1, 2, 3], [4, _, _]]), eager.array([3, 1]), batch=batch)
    assert rfx.masked_scatter(x, mask=mask, dims=[time], in_dim=x.dim("time")).to_list() == [[1, 0, 2, 3], [0, 0, 4, 0]]


@pytest.mark.parametrize("count", [2, 5])
def test_counts_disagree(eager, count):
    mask, *dims = _mask(eager, [[1, 0, 1, 1], [0, 0, 1, 0]])
    x = rfx.convert_to_tensor(eager.array(np.ones(count)), dims=[rfx.Dim(count, name="packed")])
    with pytest.raises(ValueError, match=f"masked_scatter: the mask selects 4 .* has {count} along 'packed'"):
        rfx.masked_scatter(x, mask=mask, dims=dims, in_dim=x.dims[0])


def _dim(mode, name, sizes, *over):
    return rfx.Dim(rfx.convert_to_tensor(mode.array(sizes), dims=over), name=name)


def test_nested_lengths(eager):
    batch = rfx.Dim(2, name="B")
    hyps = _dim(eager, "hyps", [2, 1], batch)
    time = _dim(eager, "T", [[2, 1], [3, 10**12]], batch, hyps)
    x = rfx.convert_to_tensor(eager.array(np.ones((2, 2, 3))), dims=[batch, hyps, time])
    assert rfx.pack_padded(x, dims=x.dims)[1].dyn_size_ext.to_list() == 6
    assert rfx.pack_padded(x, dims=[hyps, time])[1].dyn_size_ext.to_list() == [3, 3]


def _two_ragged(mode):
    batch = rfx.Dim(3, name="B")
    dims = [batch, _dim(mode, "T1", [1, 3, 4], batch), _dim(mode, "T2", [3, 2, 2], batch)]
    return rfx.convert_to_tensor(mode.array(np.arange(36.0).reshape(3, 4, 3)), dims=dims)


def test_a_packed_dim_per_batch_entry(eager):
    x = _two_ragged(eager)
    packed, dim = rfx.pack_padded(x, dims=x.dims[1:])
    assert dim.dyn_size_ext.to_list() == [3, 6, 8]
    assert rfx.pad_packed(packed, in_dim=dim, dims=x.dims[1:]).to_list() == x.to_list()


def test_merging_ragged_dims(eager):
    x = _two_ragged(eager)
    with pytest.raises(ValueError, match="merge_dims: .*pack_padded"):
        rfx.merge_dims(x, dims=x.dims[1:])


def _gather(mode, rows, lengths, indices, **options):
    x = rfx.from_padded(mode.array(rows), mode.array(lengths))
    if isinstance(indices, list):
        indices = rfx.convert_to_tensor(mode.array(indices), dims=x.dims[:1])
    return rfx.gather(x, indices=indices, axis=x.dim("time"), **options).to_list()


def test_an_int_index_clipped(eager):
    assert _gather(eager, [[1, 2, 3], [4, _, _]], [3, 1], 2, clip_to_valid=True) == [3, 4]


def test_clipping_in_an_empty_sequence(eager):
    assert _gather(eager, [[7, 8, 9], [_, _, _]], [3, 0], [5, 5], clip_to_valid=True) == [9, 0]


def test_the_last_frame(eager):
    assert _gather(eager, [[1, 2, 3], [4, _, _]], [3, 1], -1) == [3, 4]


def test_an_index_in_the_padding(eager):
    with pytest.raises(IndexError, match="gather: the index 2 at batch 1 .* has 1 positions"):
        _gather(eager, [[1, 2, 3], [4, _, _]], [3, 1], [2, 2])


def test_reordering_a_beam(eager):
    x = rfx.from_padded(eager.array([[10, 11, 12], [20, _, _]]), eager.array([3, 1]))
    y = rfx.gather(x, indices=rfx.convert_to_tensor(eager.array([1, 0]), dims=x.dims[:1]), axis=x.dims[0])
    assert rfx.pack_padded(y, dims=y.dims)[0].to_list() == [20, 10, 11, 12]


def _vector(raw):
    return rfx.convert_to_tensor(raw, dims=[rfx.Dim(raw.shape[0])])


def test_crossed_bounds(eager):
    assert rfx.clip_by_value(_vector(eager.array([0, 5, 9])), 6, 3).to_list() == [3, 3, 3]


def test_gradient_on_a_bound(differentiable):
    def total(raw):
        y = rfx.clip_by_value(_vector(raw), -2, 2)
        return [rfx.reduce_sum(y, axis=y.dims).raw_tensor]

    [gradient] = differentiable.run_with_gradients(total, [np.array([-3.0, -2, 0, 2, 3])])[1]
    assert (gradient / gradient[2]).tolist() == [0, 1, 1, 1, 0]


def test_bounds_beyond_the_dtype(eager):
    y = rfx.clip_by_value(_vector(eager.array(np.array([5, 200], np.uint8))), -10, 300)
    assert (y.dtype, y.to_list()) == ("uint8", [5, 200])


def test_bounds_larger_than_x(eager):
    assert rfx.clip_by_value(rfx.convert_to_tensor(eager.array(4)), 0, _vector(eager.array([2, 6]))).to_list() == [2, 4]


def test_softmax_of_an_empty_sequence(eager):
    def softmax(raw, lengths):
        x = rfx.from_padded(raw, lengths)
        y = rfx.softmax(x, axis=x.dim("time"))
        assert y.to_list() == [[0.5, 0.5], []]
        return [y.raw_tensor]

    inputs = [np.array([[0, 0], [_, _]]), np.array([2, 0])]
    found = eager.run_with_gradients(softmax, inputs)[1] if eager.differentiable else eager.run(softmax, inputs)
    assert np.isfinite(found[0]).all()


def test_left_padding(eager):
    mask, *dims = _mask(eager, [[0, 0, 1], [0, 1, 1]])
    packing = rfx.Packing(dims, mask=mask)
    assert packing.pack(rfx.convert_to_tensor(eager.array([[_, _, 7], [_, 8, 9]]), dims=dims)).to_list() == [7, 8, 9]
    assert eager.numpy(packing.cu_seqlens).tolist() == [0, 1, 3]
    assert packing.position_ids.to_list() == [0, 0, 1]
