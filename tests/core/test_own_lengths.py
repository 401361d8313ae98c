"""Nothing that a Dim was given, or hands out, can change its lengths."""

import numpy as np
import pytest
import torch

import rfx
import rfx_torch

ROWS = [[1.0, 2.0, 3.0, 4.0], [5.0, 6.0, 9.0, 9.0]]
WAYS_IN = {
    "from_padded": lambda raw, n: rfx.from_padded(raw, n),
    "Dim": lambda raw, n: _over(raw, n, None),
    "Dim with a capacity": lambda raw, n: _over(raw, n, 4),
}
WAYS_OUT = {
    "dyn_size_ext": lambda x: x.dim("time").dyn_size_ext.raw_tensor,
    "get_size_tensor": lambda x: x.dim("time").get_size_tensor().raw_tensor,
    "get_size_tensor beside the data": lambda x: x.dim("time").get_size_tensor(like=x).raw_tensor,
    "sequence_mask": lambda x: rfx.sequence_mask(x.dim("time")).raw_tensor,
    "cu_seqlens": lambda x: rfx.Packing(x.dims).cu_seqlens,
    "derive_dim": lambda x: _seen_by(lambda fn: rfx.derive_dim(x.dim("time"), fn)),
}


def _over(raw, lengths, capacity):
    batch = rfx.Dim(2, name="batch")
    time = rfx.Dim(rfx.convert_to_tensor(lengths, dims=[batch]), name="time", capacity=capacity)
    return rfx.convert_to_tensor(raw, dims=[batch, time])


def _seen_by(call):
    seen = []
    call(lambda n: seen.append(n) or n)
    return next(n.raw_tensor for n in seen if isinstance(n, rfx.Tensor))


def _check(x):
    assert x.to_list() == [ROWS[0], ROWS[1][:2]]
    assert rfx.reduce_sum(x, axis=x.dim("time")).to_list() == [10, 11]
    assert rfx.pack_padded(x, dims=x.dims)[0].to_list() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("new", [[2, 1], [4, 4]])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("way", WAYS_IN)
def test_overwriting_the_given_lengths_changes_nothing(eager, way, dtype, new):
    on_host = np.array([4, 2], dtype)
    own = on_host.copy() if eager.backend == "tf" else eager.array(on_host)
    for lengths in (on_host, own):
        x = WAYS_IN[way](eager.array(ROWS), lengths)
        lengths[0], lengths[1] = new
        _check(x)


@pytest.mark.tf
@pytest.mark.parametrize("way", WAYS_IN)
def test_assigning_to_a_variable_of_lengths_changes_nothing(way):
    import tensorflow as tf

    lengths = tf.Variable([4, 2])
    x = WAYS_IN[way](tf.constant(ROWS), lengths)
    lengths.assign_add([-2, 2])
    _check(x)


@pytest.mark.parametrize("array", [np.array, torch.tensor])
@pytest.mark.parametrize("way", WAYS_OUT)
def test_overwriting_what_a_dim_hands_out_changes_nothing(array, way):
    x = rfx.from_padded(array(ROWS), array([4, 2]))
    WAYS_OUT[way](x)[...] = 1
    _check(x)


def test_a_batch_that_is_moved_shares_no_lengths_that_can_be_overwritten():
    x = rfx.from_padded(np.array(ROWS), [4, 2])
    moved = x.to("torch")
    moved.dim("time").dyn_size_ext.raw_tensor.zero_()
    _check(x)
    _check(moved)


def test_other_ragged_layouts_share_no_lengths():
    x = rfx.from_padded(torch.tensor(ROWS), torch.tensor([4, 2]))
    nested = rfx_torch.to_nested(x)
    y = rfx_torch.from_nested(nested)
    nested.offsets()[1] = 3
    _check(x)
    _check(y)


def test_a_packing_keeps_its_offsets_and_its_mask():
    offsets, mask = np.array([0, 4, 6]), np.array([[True] * 4, [True, True, False, False]])
    x = rfx.convert_to_tensor(np.array(ROWS), dims=[rfx.Dim(2), rfx.Dim(4)])
    by_offsets = rfx.Packing.from_cu_seqlens(offsets)
    by_mask = rfx.Packing(x.dims, mask=rfx.convert_to_tensor(mask, dims=x.dims))
    offsets[1], mask[...] = 1, True
    assert by_offsets.cu_seqlens.tolist() == by_mask.cu_seqlens.tolist() == [0, 4, 6]
    assert by_mask.pack(x).to_list() == [1, 2, 3, 4, 5, 6]
