"""Trains a Keras layer that uses rfx, on the backend that KERAS_BACKEND names, and prints what it learnt as JSON."""

import json

import keras
import numpy as np

import rfx


class PooledDense(keras.layers.Layer):
    """A dense layer on the packed frames, then the mean of each sequence."""

    def build(self, values_shape):
        self.kernel = self.add_weight(shape=(values_shape[-1], 1), initializer="zeros")

    def call(self, values, lengths):
        x = rfx.from_padded(values, lengths)
        batch, time, feature = x.dims
        packed, frames = rfx.pack_padded(x, dims=[batch, time])
        y = rfx.apply(lambda rows: keras.ops.matmul(rows, self.kernel)[:, 0], packed, in_dims=[feature])
        return rfx.reduce_mean(rfx.pad_packed(y, in_dim=frames, dims=[batch, time]), axis=time).raw_tensor

    def compute_output_shape(self, values_shape):
        return values_shape[:1]


def main():
    random = np.random.default_rng(0)
    values, lengths = random.standard_normal((30, 5, 2), np.float32), random.integers(0, 6, 30)
    targets = np.float32([(row[:n] @ [2, -1]).sum() / max(n, 1) for row, n in zip(values, lengths)])
    values[np.arange(5) >= lengths[:, None]] = np.nan
    inputs, layer = [keras.Input((None, 2)), keras.Input((), dtype="int64")], PooledDense()
    model = keras.Model(inputs, layer(*inputs))
    model.compile(keras.optimizers.SGD(0.5), "mse", jit_compile=False)
    history = model.fit([values, lengths], targets, batch_size=8, epochs=12, shuffle=False, verbose=0).history
    kernel = keras.ops.convert_to_numpy(layer.kernel).ravel().tolist()
    print(json.dumps({"backend": keras.backend.backend(), "losses": history["loss"], "kernel": kernel}))


if __name__ == "__main__":
    main()
