"""to_attention_mask, the inverse of from_attention_mask."""

import numpy as np
import pytest

import rfx
from rfx.data import collate, collate_rows


def lists(*raws):
    return [np.asarray(raw).tolist() for raw in raws]


@pytest.mark.parametrize("side", ["right", "left"])
def test_it_gives_back_what_from_attention_mask_was_given(eager, side):
    step = 1 if side == "right" else -1
    ids = np.array([[4, 5, 9], [9, 9, 9], [6, 9, 9]])[:, ::step]
    mask = (ids != 9).astype(np.int64)
    given = eager.array(ids)
    found = rfx.to_attention_mask(rfx.from_attention_mask(given, eager.array(mask)), side=side, pad_value=9)
    assert lists(*found) == lists(ids, mask)
    assert all(type(raw) is type(given) and raw.dtype == given.dtype for raw in found)


def test_the_batch_comes_first_whatever_the_order_and_padding_is_overwritten(array):
    x = rfx.from_padded(array([[[1.0, 2.0], [np.nan] * 2], [[3.0, 4.0], [5.0, 6.0]]]), [1, 2])
    found = rfx.to_attention_mask(x.copy_transpose(x.dims[::-1]), side="left")
    assert lists(*found) == [[[[0, 0], [1, 2]], [[3, 4], [5, 6]]], [[0, 1], [1, 1]]]


def test_in_a_batch_for_a_model_only_the_ids_get_the_pad_token():
    samples = [{"input_ids": ids, "labels": ids, "attention_mask": [1] * len(ids), "n": 3} for ids in ([5], [6, 7])]
    arrays, mask = rfx.to_attention_mask(collate(samples), side="left", pad_value=9)
    assert {key: raw.tolist() for key, raw in arrays.items()} == {
        "input_ids": [[9, 5], [6, 7]],
        "labels": [[-100, 5], [6, 7]],
        "attention_mask": mask.tolist(),
        "n": [3, 3],
    }
    assert rfx.to_attention_mask(collate(samples), pad_value={"labels": -1})[0]["labels"].tolist() == [[5, -1], [6, 7]]


def test_labels_and_masks_keep_their_own_padding_whatever_the_tokens_are_called():
    samples = [dict.fromkeys(["tokens", "labels", "completion_mask"], ids) for ids in ([1], [1, 1])]
    arrays, _ = rfx.to_attention_mask(collate(samples), pad_value=9)
    assert [raw[0].tolist() for raw in arrays.values()] == [[1, 9], [1, -100], [1, 0]]


def test_without_lengths_the_first_two_dims_are_batch_and_time():
    x = rfx.convert_to_tensor(np.ones((1, 2, 1)), dims=[rfx.Dim(1), rfx.Dim(2), rfx.Dim(1)])
    assert lists(*rfx.to_attention_mask(x)) == [[[[1], [1]]], [[1, 1]]]
    assert [raw.shape for raw in rfx.to_attention_mask(rfx.from_padded(np.ones((0, 3)), []))] == [(0, 3)] * 2


def test_what_one_mask_cannot_describe_is_refused():
    x = rfx.from_list([[1], [2, 3]])
    y = rfx.from_list([[1], [2]], batch=x.dims[0], time_name="other")
    with pytest.raises(ValueError, match="differ at batch 1: 2 and 1. One mask cannot describe both"):
        rfx.to_attention_mask({"x": x, "y": y})
    for given in (rfx.from_list([[[1], [2, 3]]]), rfx.last(x, axis=x.dims[1])):
        with pytest.raises(ValueError, match="to_attention_mask: one mask cannot describe"):
            rfx.to_attention_mask(given)
    with pytest.raises(ValueError, match="cannot keep the samples in rows from collate_rows apart"):
        rfx.to_attention_mask(collate_rows([{"input_ids": [5]}], length=3))
    with pytest.raises(ValueError, match="side is 'Left'"):
        rfx.to_attention_mask(x, side="Left")
    with pytest.raises(ValueError, match="pad_value names 'z'"):
        rfx.to_attention_mask({"x": x}, pad_value={"z": 1})
    with pytest.raises(TypeError, match="must be a number, got NoneType"):
        rfx.to_attention_mask(x, pad_value=None)


@pytest.mark.jax
def test_a_failed_check_reaches_both_arrays():
    import jax

    step = jax.jit(lambda raw, lengths: rfx.to_attention_mask(rfx.from_padded(raw, lengths), side="left"))
    given = np.ones((1, 2), np.float32), np.array([3], np.int32)
    values, mask = jax.export.export(step)(*given).call(*given)
    assert np.isnan(values).all() and (mask == 2**31 - 1).all()
