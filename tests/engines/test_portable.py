"""The moves under TensorFlow's vectorizer."""

import numpy as np
import pytest

import rfx

pytestmark = pytest.mark.tf


def pack(raw, **options):
    x = rfx.from_padded(raw, [1, 2])
    return rfx.pack_padded(x, dims=x.dims, **options)[0].raw_tensor


def test_a_tapes_jacobian_passes_through_the_padding():
    import tensorflow as tf

    raw = tf.Variable(np.ones((2, 2)))
    with tf.GradientTape() as tape:
        packed = pack(raw)
    np.testing.assert_array_equal(tape.jacobian(packed, raw), np.eye(4)[[0, 2, 3]].reshape(3, 2, 2))


def test_a_tapes_jacobian_passes_by_a_fill_value():
    import tensorflow as tf

    raw = tf.Variable(np.ones((1, 2)))
    with tf.GradientTape() as tape:
        x = rfx.from_padded(raw, [2])
        shifted = rfx.shift_right(x, axis=x.dim("time"), pad_value=9).raw_tensor
    assert tape.jacobian(shifted, raw).numpy().ravel().tolist() == [0, 0, 1, 0]


def test_vectorized_map_leaves_zeros_where_there_is_nothing_to_take():
    import tensorflow as tf

    packed = tf.vectorized_map(lambda raw: pack(raw, capacity=4), tf.reshape(tf.range(1.0, 9.0), [2, 2, 2]))
    assert packed.numpy().tolist() == [[1, 3, 4, 0], [5, 7, 8, 0]]
