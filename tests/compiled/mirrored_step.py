"""Takes one step on one device and on two, and prints the weights as JSON. Devices are set before TensorFlow starts."""

import json

import numpy as np
import tensorflow as tf

import rfx
import rfx_tf

LENGTHS = np.array([3, 0, 1, 2])
VALUES = np.where(np.arange(3)[:, None] < LENGTHS[:, None, None], np.arange(24).reshape(4, 3, 2) / 10, np.nan)


def make_step():
    weight = tf.Variable(np.array([1.0, -2.0]), aggregation=tf.VariableAggregation.SUM)

    @rfx_tf.function
    def loss(x):
        packed, _ = rfx.pack_padded(x, dims=x.dims[:2])
        y = packed * rfx.convert_to_tensor(weight, dims=[x.feature_dim])
        return rfx.reduce_sum(y * y, axis=y.dims)

    def step(values, lengths):
        with tf.GradientTape() as tape:
            total = loss(rfx.from_padded(values, lengths)).raw_tensor
        weight.assign_sub(0.01 * tape.gradient(total, weight))

    return weight, step


def main():
    configurations = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], configurations)
    single, step = make_step()
    step(tf.constant(VALUES), tf.constant(LENGTHS))
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    report = {"replicas": strategy.num_replicas_in_sync, "single": single.numpy().tolist()}
    (batch,) = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensor_slices((VALUES, LENGTHS)).batch(4))
    for name, wrap in [("eager", lambda fn: fn), ("traced", tf.function)]:
        with strategy.scope():
            mirrored, step = make_step()
        wrap(lambda batch, step=step: strategy.run(step, batch))(batch)
        report[name] = [copy.numpy().tolist() for copy in strategy.experimental_local_results(mirrored)]
    print(json.dumps(report))


if __name__ == "__main__":
    main()
