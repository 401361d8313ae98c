"""Every private name of TensorFlow's that rfx relies on. A test fails when one of them goes, or changes its meaning."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.eager import forwardprop_util, record
from tensorflow.python.saved_model import save_context

CompositeTensor: Any = tf.__internal__.CompositeTensor
taping = record.could_possibly_record
stop_recording = record.stop_recording
record_operation = record.record_operation
saving = save_context.in_save_context


def memory(raw: Any) -> Any:
    """An eager tensor's values, without a copy."""
    return raw._numpy()


def has_tangent(raw: Any) -> bool:
    """Whether a ForwardAccumulator follows the array. In a graph, that one ignores custom gradients."""
    return len(forwardprop_util.pack_tangents([raw])[1]) > 0


def under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def vectorizing() -> bool:
    """Whether ``tape.jacobian`` or ``vectorized_map`` will rewrite this trace, which breaks the ops that skip holes."""
    return not tf.executing_eagerly() and "loop_body" in tf.get_current_name_scope()
