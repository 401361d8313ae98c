"""The everyday calls in hand-written TensorFlow, on the terms of the torch idioms. Only the features' size is known."""

from functools import cached_property
from types import SimpleNamespace

import numpy as np
import tensorflow as tf

from .inputs import EPSILON, OUTPUTS, Inputs


class Prepared:
    """What a hand-written model makes once a batch. Each part is made when an idiom first needs it."""

    def __init__(self, raw: SimpleNamespace, inputs: Inputs):
        vars(self).update(vars(raw))
        self.inputs, self.features, self.shape = inputs, raw.x.shape[2], tf.shape(raw.x, tf.int64)
        self.count, self.width = self.shape[0], self.shape[1]
        self.flat_shape, self.vector_shape = tf.constant([-1, self.features]), tf.constant([-1])
        self.zero, self.lowest = tf.constant(0.0), tf.constant(-np.inf)

    @cached_property
    def steps(self):
        return tf.range(self.width)

    @cached_property
    def first(self):
        """[B, 1]: each sequence's first row in the flat batch."""
        return tf.range(self.count)[:, None] * self.width

    @cached_property
    def mask(self):
        return self.steps < self.lengths[:, None]

    @cached_property
    def keep(self):
        return self.mask[..., None]

    @cached_property
    def ones(self):
        return tf.cast(self.keep, tf.float32)

    @cached_property
    def penalty(self):
        return tf.where(self.keep, self.zero, self.lowest)

    @cached_property
    def divisor(self):
        return tf.cast(self.lengths, tf.float32)[:, None]

    @cached_property
    def shares(self):
        """[B, 1, T]: the weights of a mean."""
        return (tf.cast(self.mask, tf.float32) / self.divisor)[:, None]

    @cached_property
    def coords(self):
        return tf.where(self.mask)

    @cached_property
    def index(self):
        return tf.where(tf.reshape(self.mask, [-1]))[:, 0]

    @cached_property
    def capacity_index(self):
        return tf.pad(self.index, [[0, self.inputs.capacity - tf.size(self.index)]])

    @cached_property
    def segments(self):
        return self.coords[:, 0]

    @cached_property
    def ragged(self):
        return tf.RaggedTensor.from_row_lengths(self.packed, self.lengths, validate=False)

    @cached_property
    def chosen_coords(self):
        return tf.where(self.chosen)

    @cached_property
    def last_coords(self):
        return tf.stack([tf.range(self.count), self.lengths - 1], 1)

    @cached_property
    def reverse_index(self):
        return self.first + tf.maximum(self.lengths[:, None] - 1 - self.steps, 0)

    @cached_property
    def window(self):
        return tf.constant(self.inputs.window, tf.int64)

    @cached_property
    def window_index(self):
        return self.first + tf.range(self.window)

    @cached_property
    def zero_frame(self):
        return tf.zeros([self.count, 1, self.features])

    @cached_property
    def suffix_coords(self):
        """Where each row of the suffix goes in the joined batch."""
        steps = self.lengths[:, None] + tf.range(tf.shape(self.suffix, tf.int64)[1])
        return tf.stack([tf.broadcast_to(tf.range(self.count)[:, None], tf.shape(steps, tf.int64)), steps], 2)

    @cached_property
    def joined_index(self):
        """For each row of the joined batch, its row in the flat batch followed by the flat suffix."""
        more = tf.shape(self.suffix, tf.int64)[1]
        steps, lengths = tf.range(self.width + more), self.lengths[:, None]
        later = self.count * self.width + tf.range(self.count)[:, None] * more + tf.minimum(steps - lengths, more - 1)
        return tf.where(steps < lengths, self.first + steps, later)

    @cached_property
    def output_shape(self):
        return tf.stack([self.count, self.width, OUTPUTS])


def linear(rows, weight, offset):
    return tf.nn.bias_add(tf.matmul(rows, weight), offset)


def _flat(b):
    return tf.reshape(b.x, b.flat_shape)


def _layout(b):
    ends = tf.cumsum(tf.cast(b.lengths, tf.int32))
    return tf.pad(ends, [[1, 0]]), tf.where(b.mask)[:, 1]


def _softmax_by_hand(masked):
    """tf.nn.softmax transposes twice for any axis but the last."""
    powers = tf.exp(masked - tf.stop_gradient(tf.reduce_max(masked, 1, keepdims=True)))
    return powers * tf.math.reciprocal(tf.reduce_sum(powers, 1, keepdims=True))


def _normalise_by_sums(b):
    divisor = tf.expand_dims(b.divisor, 2)
    centred = (b.x - tf.reduce_sum(b.x * b.ones, 1, keepdims=True) / divisor) * b.ones
    return centred * tf.math.rsqrt(tf.reduce_sum(tf.square(centred), 1, keepdims=True) / divisor + EPSILON)


def _normalise_by_matmul(b):
    centred = (b.x - tf.matmul(b.shares, b.x)) * b.ones
    return centred * tf.math.rsqrt(tf.matmul(b.shares, tf.square(centred)) + EPSILON)


def _slice(b):
    rows = tf.gather(_flat(b), b.window_index + tf.expand_dims(b.starts, 1))
    return rows, tf.minimum(b.lengths - b.starts, b.window)


def _concat_by_gather(b):
    rows = tf.concat([_flat(b), tf.reshape(b.suffix, b.flat_shape)], 0)
    return tf.gather(rows, b.joined_index), b.lengths + b.suffix_lengths


def _concat_by_scatter(b):
    result = tf.tensor_scatter_nd_update(tf.concat([b.x, b.suffix], 1), b.suffix_coords, b.suffix)
    return result, b.lengths + b.suffix_lengths


_SOFTMAX = {
    "where": lambda b: tf.nn.softmax(tf.where(b.keep, b.x, b.lowest), 1),
    "add -inf": lambda b: tf.nn.softmax(b.x + b.penalty, 1),
    "add -inf, exp and sum": lambda b: _softmax_by_hand(b.x + b.penalty),
}
IDIOMS = {
    "wrap": {
        "sequence_mask": lambda b: tf.sequence_mask(b.lengths, b.width),
        "range < lengths": lambda b: tf.range(b.width) < tf.expand_dims(b.lengths, 1),
    },
    "Packing and offsets": {"where": _layout},
    "Packing.pack": {
        "gather": lambda b: tf.gather(_flat(b), b.index),
        "gather_nd": lambda b: tf.gather_nd(b.x, b.coords),
    },
    "Packing.pad": {
        "scatter_nd": lambda b: tf.scatter_nd(b.coords, b.packed, b.shape),
        "RaggedTensor.to_tensor": lambda b: b.ragged.to_tensor(),
    },
    "Packing.reduce": {
        "segment_mean": lambda b: tf.math.segment_mean(b.packed, b.segments),
        "unsorted_segment_sum": lambda b: tf.math.unsorted_segment_sum(b.packed, b.segments, b.count) / b.divisor,
    },
    "pack a dict": {
        "gather": lambda b: (tf.gather(_flat(b), b.index), tf.gather(tf.reshape(b.labels, b.vector_shape), b.index)),
        "gather_nd": lambda b: (tf.gather_nd(b.x, b.coords), tf.gather_nd(b.labels, b.coords)),
    },
    "pack with a capacity": {"gather": lambda b: tf.gather(_flat(b), b.capacity_index)},
    "scatter over a Tensor": {
        "tensor_scatter_nd_update": lambda b: tf.tensor_scatter_nd_update(b.x, b.chosen_coords, b.updates)
    },
    "gather + backward": {
        "batched gather": lambda b: tf.gather(b.x, b.indices, batch_dims=1),
        "flat gather": lambda b: tf.gather(_flat(b), b.indices + b.first),
    },
    "clip + backward": {
        "clip_by_value": lambda b: tf.clip_by_value(b.x, -1.0, 1.0),
        "minimum, maximum": lambda b: tf.minimum(tf.maximum(b.x, -1.0), 1.0),
    },
    "multiply + backward": {"raw op": lambda b: b.x * b.other},
    "copy_masked": {"where": lambda b: tf.where(b.keep, b.x, b.zero), "multiply": lambda b: b.x * b.ones},
    "mean over time": {
        "multiply, sum": lambda b: tf.reduce_sum(b.x * b.ones, 1) / b.divisor,
        "matmul": lambda b: tf.squeeze(tf.matmul(b.shares, b.x), 1),
        "sparse.segment_mean": lambda b: tf.sparse.segment_mean(_flat(b), b.index, b.segments),
    },
    "max over time": {
        "where": lambda b: tf.reduce_max(tf.where(b.keep, b.x, b.lowest), 1),
        "add -inf": lambda b: tf.reduce_max(b.x + b.penalty, 1),
        "segment_max": lambda b: tf.math.segment_max(tf.gather_nd(b.x, b.coords), b.segments),
    },
    "softmax over time": _SOFTMAX,
    "softmax + backward": _SOFTMAX,
    "normalise + backward": {"masked sums": _normalise_by_sums, "matmul": _normalise_by_matmul},
    "last": {"gather_nd": lambda b: tf.gather_nd(b.x, b.last_coords)},
    "reverse": {
        "reverse_sequence": lambda b: tf.reverse_sequence(b.x, b.lengths, 1, 0),
        "gather": lambda b: tf.gather(_flat(b), b.reverse_index),
    },
    "shift": {
        "pad": lambda b: tf.pad(b.x[:, :-1], [[0, 0], [1, 0], [0, 0]]),
        "concat": lambda b: tf.concat([b.zero_frame, b.x[:, :-1]], 1),
    },
    "slice": {"gather": _slice},
    "concat": {"concat, gather": _concat_by_gather, "concat, scatter": _concat_by_scatter},
    "feature log_softmax": {"raw op": lambda b: tf.nn.log_softmax(b.x)},
    "apply a Linear": {
        "raw op": lambda b: tf.reshape(linear(_flat(b), b.weight, b.offset), b.output_shape),
        "pack first": lambda b: tf.scatter_nd(
            b.coords, linear(tf.gather_nd(b.x, b.coords), b.weight, b.offset), b.output_shape
        ),
    },
    "add a bias": {"raw op": lambda b: b.x + b.bias, "bias_add": lambda b: tf.nn.bias_add(b.x, b.bias)},
}
