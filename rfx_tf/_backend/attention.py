"""TensorFlow has no attention kernel, but a fused softmax and a generator for dropout."""

from __future__ import annotations

import tensorflow as tf

from rfx._frameworks import Backend, Raw


class TensorFlowAttention(Backend):
    _has_generator = True

    def _weights(self, scores: Raw, dropout: float) -> Raw:
        weights = tf.nn.softmax(scores)
        if dropout == 1:  # which TensorFlow refuses
            return weights * 0
        return tf.nn.dropout(weights, dropout) if dropout else weights
