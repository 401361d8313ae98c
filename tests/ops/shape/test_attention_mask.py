import numpy as np
import pytest

import rfx
from rfx.testing import assert_close

IDS = [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
MASKS = {
    "right": [[1, 1, 0], [0, 0, 0], [1, 0, 0]],
    "left": [[0, 1, 1], [0, 0, 0], [0, 0, 1]],
    "holes": [[1, 0, 1], [0, 1, 0], [1, 1, 1]],
}


def tokens(rows, mask):
    return [[token for token, kept in zip(row, flags) if kept] for row, flags in zip(rows, mask)]


@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool", "float32"])
@pytest.mark.parametrize("side", MASKS)
def test_the_tokens_come_first_wherever_the_padding_was(array, side, dtype):
    x = rfx.from_attention_mask(array(np.array(IDS)), array(np.array(MASKS[side], dtype)))
    assert x.to_list() == tokens(IDS, MASKS[side])
    assert [(dim.name, dim.capacity) for dim in x.dims] == [("batch", 3), ("time", 3)]


def test_an_array_that_is_padded_on_the_right_is_not_copied(array):
    raw = array(np.array(IDS))
    assert rfx.from_attention_mask(raw, array(np.array(MASKS["right"]))).raw_tensor is raw


@pytest.mark.parametrize("side", MASKS)
def test_the_entries_of_a_dict_share_their_dims(side):
    batch, states = rfx.Dim(3, name="batch"), np.arange(18.0).reshape(3, 3, 2)
    data = rfx.from_attention_mask({"ids": IDS, "states": states}, MASKS[side], batch=batch, time_name="tokens")
    assert data["ids"].dims == data["states"].dims[:2] == (batch, data["ids"].dim("tokens"))
    assert_close(data, {"ids": tokens(IDS, MASKS[side]), "states": tokens(states, MASKS[side])})


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_an_empty_batch_is_ordinary(array, shape):
    empty = array(np.zeros(shape, np.int64))
    assert rfx.from_attention_mask(empty, empty).to_list() == [[]] * shape[0]


@pytest.mark.parametrize("side", MASKS)
def test_only_tokens_get_a_gradient(side):
    import torch

    raw = torch.ones(3, 3, requires_grad=True)
    x = rfx.from_attention_mask(raw, torch.tensor(MASKS[side]))
    rfx.reduce_sum(x, axis=x.dims).raw_tensor.backward()
    assert raw.grad.tolist() == MASKS[side]


@pytest.mark.again
def test_it_compiles_with_torch():
    import torch

    compiled = torch.compile(lambda *raw: rfx.from_attention_mask(*raw).raw_tensor, fullgraph=True, backend="eager")
    assert compiled(torch.tensor(IDS), torch.tensor(MASKS["left"])).tolist() == [[2, 3, 0], [0, 0, 0], [9, 0, 0]]


@pytest.mark.tf
def test_it_traces_with_tf():
    import tensorflow as tf

    signature = [tf.TensorSpec([None, None], tf.int32)] * 2
    traced = tf.function(lambda raw, mask: rfx.from_attention_mask(raw, mask).raw_tensor, input_signature=signature)
    assert traced(IDS, MASKS["left"]).numpy().tolist() == [[2, 3, 0], [0, 0, 0], [9, 0, 0]]


@pytest.mark.parametrize(
    "raw, mask, message",
    [
        ([[1, 2]], [[0.0, -np.inf]], "other than 0 and 1 at batch 0, position 1"),
        ([[1, 2]], [[1, 2]], "other than 0 and 1"),
        ([[1, 2]], [[[1, 1]]], r"mask has the shape \(1, 1, 2\)"),
        ([[1, 2, 3]], [[1, 1]], r"the array has the shape \(1, 3\), but the mask \(1, 2\)"),
        ({"ids": [[1, 2]], "length": [2]}, [[1, 1]], "the entry 'length'"),
    ],
)
def test_another_kind_of_mask_or_shape_is_refused(raw, mask, message):
    with pytest.raises(ValueError, match=message):
        rfx.from_attention_mask(raw, mask)


def test_a_batch_of_another_size_is_refused():
    with pytest.raises(ValueError, match=r"the mask has 3 rows, but the batch is \(batch=2\)"):
        rfx.from_attention_mask(IDS, MASKS["left"], batch=rfx.Dim(2, name="batch"))
