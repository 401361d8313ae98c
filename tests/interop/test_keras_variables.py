import pytest

import rfx


@pytest.mark.tf
def test_keras_variables_are_data_and_get_gradients():
    import keras
    import tensorflow as tf

    bias, scale, f = keras.Variable([1.0, 2.0]), keras.Variable(3.0), rfx.Dim(2, name="f")
    with tf.GradientTape() as tape:
        y = (rfx.convert_to_tensor(bias, dims=[f]) + rfx.Tensor("bias", [f], raw_tensor=bias)) * scale
    assert [gradient.numpy().tolist() for gradient in tape.gradient(y.raw_tensor, [bias, scale])] == [[6, 6], 6]
