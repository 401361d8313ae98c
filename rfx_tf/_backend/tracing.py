"""TensorFlow's graphs, and checks in them."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from rfx._frameworks import Backend, Raw, Size, verdicts

from .. import _flags, _hooks


class TensorFlowTracing(Backend):
    def tracing(self) -> bool:
        return not tf.executing_eagerly()

    def size(self, raw: Raw) -> Size:
        return int(raw) if tf.executing_eagerly() else tf.cast(raw, tf.int64)

    def fixed_shapes(self, raw: Raw) -> str | None:
        return "XLA" if self.tracing() and _hooks.under_xla() else None

    def decide(self, condition: Any) -> bool | None:
        known = tf.get_static_value(condition) if tf.is_tensor(condition) else condition
        return None if known is None else bool(known)

    def check(self, condition: Any, message: str) -> None:
        passed = tf.reduce_all(condition)
        if not self.fixed_shapes(passed):
            assertion = tf.raw_ops.Assert(condition=passed, data=[message])
            if self.tracing() and not tf.inside_function():  # a session runs only what its results depend on
                with tf.control_dependencies([assertion]):
                    verdicts.defer(self, tf.logical_not(passed))
        elif verdicts.enabled:  # XLA drops asserts
            failed = tf.logical_not(passed)
            _flags.collect(failed, message)
            verdicts.defer(self, failed)

    def _equal(self, a: Size, b: Size) -> Any:
        if a is b:
            return True
        if not tf.is_tensor(a) and not tf.is_tensor(b):
            return a == b
        return tf.equal(tf.cast(a, tf.int64), tf.cast(b, tf.int64))  # in a plain tf.Graph, == compares identities

    def _trace(self) -> Any:
        return tf.compat.v1.get_default_graph()
