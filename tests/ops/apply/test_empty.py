"""apply on a batch in which there is nothing to see."""

import numpy as np
import pytest
import torch

import rfx

EMPTY = [([0, 0], 0), ([0, 0], 4), ([], 4)]


def _batch(lengths, width):
    return rfx.from_padded(torch.full((len(lengths), width, 2), np.nan, requires_grad=True), lengths)


def _assert_zero_gradients(y, x, layer):
    loss = rfx.reduce_sum(y, axis=y.dims).raw_tensor
    assert all((gradient == 0).all() for gradient in torch.autograd.grad(loss, [x.raw_tensor, *layer.parameters()]))


POOLS = {
    "deviation": lambda layer, rows, mask: layer(rows).var(1).sqrt(),
    "logit": lambda layer, rows, mask: layer(rows.logit()).sum(1),
    "mask": lambda layer, rows, mask: layer(rows).sum(1) / mask.sum(1, keepdim=True),
    "inverted mask": lambda layer, rows, mask: layer(rows).sum(1) / (~mask).sum(1, keepdim=True),
}


@pytest.mark.parametrize(("lengths", "width"), EMPTY)
@pytest.mark.parametrize("name", POOLS)
def test_the_dummy_puts_no_nan_in_a_gradient(name, lengths, width):
    x, layer = _batch(lengths, width), torch.nn.Linear(2, 2)
    _, time, feature = x.dims
    inputs, dims = (x, rfx.sequence_mask(time, like=x)), ([time, feature], [time])
    y = rfx.apply(lambda *raws: POOLS[name](layer, *raws), inputs, in_dims=dims, out_dims=[feature])
    assert y.to_list() == [[0, 0]] * len(lengths)
    _assert_zero_gradients(y, x, layer)


@pytest.mark.parametrize("dtype", ["float16", "complex64", "int32", "bool"])
def test_the_dummy_has_the_dtype_and_the_proportions_of_the_inputs(eager, dtype):
    x = rfx.from_padded(eager.array(np.zeros((2, 8), dtype)), [0, 0])
    y = rfx.convert_to_tensor(x.raw_tensor[:, :4], dims=[x.dims[0], rfx.conv_dim(x.dims[1], size=2, step=2)])
    dims, seen = (x.dims[1:], y.dims[1:]), []
    z = rfx.apply(
        lambda a, b: seen.append((*a.shape, *b.shape)) or b, (x, y), in_dims=dims, out_dims=dims[1], per_sequence=True
    )
    assert seen == [(1, 8, 1, 4)] and z.dtype == dtype and z.to_list() == [[], []]


@pytest.mark.parametrize(("lengths", "width"), EMPTY)
def test_a_function_that_fails_without_rows_gets_a_dummy_row(lengths, width):
    x, layer = _batch(lengths, width), torch.nn.Linear(2, 2)
    feature = x.dims[2:]

    def fn(rows):
        return layer(rows.view(len(rows), -1)), torch.fft.fft(rows).abs().amax(1)

    y, peak = rfx.apply(fn, x, in_dims=feature, out_dims=(feature, []))
    assert y.dims == x.dims and y.to_list() == peak.to_list() == [[]] * len(lengths)
    _assert_zero_gradients(y, x, layer)
    with pytest.raises(RuntimeError, match="cannot be multiplied .0x2"):
        rfx.apply(torch.nn.Linear(3, 3), x, in_dims=feature, out_dims=feature)


def test_a_batch_of_zero_without_padding_is_ordinary_too(eager):
    x = rfx.convert_to_tensor(eager.array(np.zeros((0, 2))), dims=[rfx.Dim(0), rfx.Dim(2)])
    y = rfx.apply(lambda rows: eager.array(eager.numpy(rows).reshape(len(rows), -1)[:, 0]), x, in_dims=x.dims[1])
    assert y.dims == x.dims[:1] and y.to_list() == []


@pytest.mark.parametrize(("lengths", "width"), EMPTY)
def test_batch_normalisation_learns_nothing_from_no_rows(lengths, width):
    x, layer = _batch(lengths, width), torch.nn.BatchNorm1d(2)
    _assert_zero_gradients(rfx.apply(layer, x, in_dims=x.dims[2], out_dims=x.dims[2]), x, layer)
    assert layer.running_mean.tolist() == [0, 0] and layer.running_var.tolist() == [1, 1]


@pytest.mark.tf
@pytest.mark.parametrize(("lengths", "width"), EMPTY)
def test_nor_does_that_of_keras(lengths, width):
    import keras
    import tensorflow as tf

    x, layer = rfx.from_padded(tf.zeros((len(lengths), width, 2)), lengths), keras.layers.BatchNormalization()
    with tf.GradientTape() as tape:
        y = rfx.apply(lambda rows: layer(rows, training=True), x, in_dims=x.dims[2], out_dims=x.dims[2])
        loss = rfx.reduce_sum(y, axis=y.dims).raw_tensor
    assert [gradient.numpy().tolist() for gradient in tape.gradient(loss, layer.trainable_weights)] == [[0, 0]] * 2
    assert layer.moving_mean.numpy().tolist() == [0, 0] and layer.moving_variance.numpy().tolist() == [1, 1]
