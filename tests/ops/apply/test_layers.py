"""apply with real layers, against each sequence alone: values, and the gradients of the input and of the weights."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import rfx
from tests.support import modes

LENGTHS, WIDTH, FEATURES = [7, 0, 4, 1, 7], 8, 2


class Case(NamedTuple):
    layer: Callable  # from [N, T, F] to [N, T', F'], or to [N, F'] if there is no `length`
    features: int = FEATURES
    length: Callable | None = lambda n: n
    weights: Callable = list


def batch(lengths):
    raw = np.random.default_rng(0).uniform(0.5, 2, (len(lengths), WIDTH, FEATURES)).astype(np.float32)
    return np.where((np.arange(WIDTH) < np.array(lengths)[:, None])[..., None], raw * np.sign(raw - 1), np.nan)


def by_rfx(case, raw, lengths, **options):
    """The result for each sequence, and a loss."""
    x = rfx.from_padded(raw, lengths)
    time = [] if case.length is None else [rfx.derive_dim(x.dims[1], case.length)]
    y = rfx.apply(case.layer, x, in_dims=x.dims[1:], out_dims=[*time, rfx.Dim(case.features)], **options)
    factors = rfx.convert_to_tensor(modes.weights(y.raw_tensor.shape).astype(np.float32), dims=y.dims)
    return y, rfx.reduce_sum(y * factors, axis=y.dims).raw_tensor


def alone(case, raw, lengths, total):
    results, loss = [], 0
    for number, length in enumerate(lengths):
        if length == 0 or (case.length is not None and case.length(length) <= 0):
            results.append(np.zeros([case.features] if case.length is None else [0, case.features]))
            continue
        results.append(case.layer(raw[number : number + 1, :length])[0])
        loss = loss + total(results[-1], modes.weights((len(lengths), *results[-1].shape))[number].astype(np.float32))
    return results, loss


def assert_same(mode, y, expected, gradients, wanted):
    for found, sequence in zip(y.to_list(), expected, strict=True):
        np.testing.assert_allclose(np.reshape(found, sequence.shape), mode.numpy(sequence), 1e-4, 1e-5, equal_nan=False)
    assert np.abs(mode.numpy(wanted[0])).max() > 0
    for found, gradient in zip(gradients, wanted, strict=True):
        np.testing.assert_allclose(mode.numpy(found), mode.numpy(gradient), 1e-3, 1e-4, equal_nan=False)


def torch_cases():
    import torch
    from torch import nn

    def case(module, call=lambda module, rows: module(rows), **options):
        return Case(lambda rows: call(module, rows), weights=lambda: list(module.parameters()), **options)

    def channels_first(*layers, **options):
        return case(nn.Sequential(*layers), lambda module, rows: module(rows.mT).mT, **options)

    def spectrum(module, rows):
        found = torch.stft(
            module(rows)[..., 0], 4, 2, window=torch.hann_window(4), pad_mode="constant", return_complex=True
        )
        return found.real.mT

    def first(module, rows):
        return module(rows)[0]

    def last_state(module, rows):
        return module(rows)[1][0][0]

    def halved(n):
        return (n + 1) // 2

    return {
        "bidirectional GRU": case(nn.GRU(2, 3, batch_first=True, bidirectional=True), first, features=6),
        "last state of an LSTM": case(nn.LSTM(2, 3, batch_first=True), last_state, features=3, length=None),
        "two convolutions": channels_first(nn.Conv1d(2, 3, 3, padding=1), nn.Conv1d(3, 2, 3, padding=1)),
        "strided": channels_first(nn.Conv1d(2, 2, 3, 2), length=lambda n: (n - 1) // 2),
        "circular": channels_first(nn.Conv1d(2, 2, 3, padding=1, padding_mode="circular")),
        "transposed": channels_first(nn.ConvTranspose1d(2, 2, 2, 2), length=lambda n: 2 * n),
        "average pooling": channels_first(nn.AvgPool1d(2, ceil_mode=True), length=halved),
        "max pooling": channels_first(nn.MaxPool1d(2, ceil_mode=True), length=halved),
        "group norm": channels_first(nn.Conv1d(2, 4, 1), nn.GroupNorm(1, 4), features=4),
        "batch norm in evaluation": channels_first(nn.BatchNorm1d(2).eval()),
        "L2 norm": case(nn.Linear(2, 2, bias=False), lambda m, rows: m(rows) / m(rows).norm(dim=2, keepdim=True)),
        "logarithm": case(nn.Linear(2, 2), lambda module, rows: module(rows.abs().log())),
        "stft": case(nn.Linear(2, 1), spectrum, features=3, length=lambda n: n // 2 + at_most(n, 1)),
        "transformer": case(nn.TransformerEncoderLayer(2, 1, 4, 0.0, batch_first=True, norm_first=True)),
    }


def at_most(n, most):
    return rfx.minimum(n, most) if isinstance(n, rfx.Tensor) else min(n, most)


@pytest.mark.parametrize("name", torch_cases())
def test_a_torch_layer_gives_what_it_gives_each_sequence_alone(name):
    import torch

    torch.manual_seed(0)
    case, raw = torch_cases()[name], torch.tensor(batch(LENGTHS), requires_grad=True)
    y, loss = by_rfx(case, raw, LENGTHS)
    expected, wanted = alone(case, raw, LENGTHS, lambda result, factors: (result * torch.tensor(factors)).sum())
    assert_same(modes.TORCH, y, expected, *[torch.autograd.grad(one, [raw, *case.weights()]) for one in (loss, wanted)])


def test_an_inverted_mask_of_the_padding_masks_nothing_that_is_valid():
    import torch

    layer = torch.nn.TransformerEncoderLayer(2, 1, 4, 0.0, batch_first=True, norm_first=True)
    x = rfx.from_padded(torch.tensor(batch(LENGTHS)), LENGTHS)
    inputs, dims = (x, ~rfx.sequence_mask(x.dims[1], like=x)), x.dims[1:]
    y = rfx.apply(
        lambda rows, mask: layer(rows, src_key_padding_mask=mask), inputs, in_dims=(dims, dims[:1]), out_dims=dims
    )
    for number, length in enumerate(LENGTHS):
        if length:
            torch.testing.assert_close(y.raw_tensor[number, :length], layer(x.raw_tensor[None, number, :length])[0])


def keras_case(name):
    import keras
    from keras import layers

    def spectrum(rows):
        return keras.ops.stft(rows[..., 0], 4, 2, 4, center=False)[0]

    def halved(n):
        return (n + 1) // 2

    made, options = {
        "bidirectional GRU": lambda: ([layers.Bidirectional(layers.GRU(2, return_sequences=True))], {"features": 4}),
        "strided": lambda: ([layers.Conv1D(2, 3, 2, "same")], {"length": halved}),
        "average pooling": lambda: ([layers.AveragePooling1D(2, padding="same")], {"length": halved}),
        "global max pooling": lambda: ([layers.GlobalMaxPooling1D()], {"length": None}),
        "group norm": lambda: ([layers.Dense(4), layers.GroupNormalization(1)], {"features": 4}),
        "stft": lambda: ([layers.Dense(1), spectrum], {"features": 3, "length": lambda n: (n - 2) // 2}),
    }[name]()

    def layer(rows):
        for one in made:
            rows = one(rows)
        return rows

    return Case(layer, weights=lambda: [w for one in made for w in getattr(one, "trainable_weights", [])], **options)


@pytest.mark.tf
@pytest.mark.parametrize(
    "name", ["bidirectional GRU", "strided", "average pooling", "global max pooling", "group norm", "stft"]
)
def test_a_keras_layer_gives_what_it_gives_each_sequence_alone(name):
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    case, raw = keras_case(name), tf.constant(batch(LENGTHS))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(raw)
        y, loss = by_rfx(case, raw, LENGTHS)
        expected, wanted = alone(case, raw, LENGTHS, lambda result, factors: tf.reduce_sum(result * factors))
    assert_same(modes.TF, y, expected, *[tape.gradient(one, [raw, *case.weights()]) for one in (loss, wanted)])


def jax_case(name, weight):
    import jax
    from jax import lax
    from jax import numpy as jnp

    def backward(rows):
        step = lambda state, frame: (jnp.tanh(state @ weight + frame),) * 2  # noqa: E731
        return lax.scan(step, jnp.zeros_like(rows[:, 0]), rows.swapaxes(0, 1), reverse=True)[1].swapaxes(0, 1)

    def strided(rows):
        kernel = jnp.stack([weight, -weight, weight.T])
        return lax.conv_general_dilated(rows, kernel, [2], "SAME", dimension_numbers=("NWC", "WIO", "NWC"))

    layer, length = {
        "recurrent": (backward, lambda n: n),
        "strided": (strided, lambda n: (n + 1) // 2),
        "pooling": (lambda rows: (rows @ weight).max(1), None),
        "normalising": (lambda rows: jax.nn.standardize(rows @ weight, (1, 2)), lambda n: n),
        "spectral": (lambda rows: jnp.fft.fft(rows @ weight, axis=1).real, lambda n: n),
    }[name]
    return Case(jax.jit(layer), length=length)


@pytest.mark.jax
@pytest.mark.parametrize("name", ["recurrent", "strided", "pooling", "normalising", "spectral"])
@pytest.mark.again
def test_a_jax_layer_gives_what_it_gives_each_sequence_alone(name):
    import jax

    lengths, weight = [5, 0, 2, 5], jax.numpy.array([[0.5, -1.0], [0.3, 0.8]])
    raw = jax.numpy.array(batch(lengths))

    def together(raw, weight):
        return by_rfx(jax_case(name, weight), raw, lengths, per_sequence=True)[::-1]

    def apart(raw, weight):
        return alone(jax_case(name, weight), raw, lengths, lambda result, factors: (result * factors).sum())[::-1]

    gradients = jax.grad(lambda *raws: together(*raws)[0], (0, 1))(raw, weight)
    wanted, expected = jax.jit(jax.grad(apart, (0, 1), has_aux=True))(raw, weight)
    assert_same(modes.JAX, together(raw, weight)[1], expected, gradients, wanted)
