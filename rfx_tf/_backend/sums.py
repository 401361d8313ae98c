"""Sums that keep their digits."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from rfx._frameworks import Raw

_WIDER = {tf.float32: tf.float64, tf.complex64: tf.complex128}
_SHORT_SUM = 2048  # values


def widely(add_up: Callable[[Raw], Raw], raw: Raw, count: int | None) -> Raw:
    """TensorFlow adds one value after the other, so a long sum in 32 bits would lose most of its digits."""
    if raw.dtype not in _WIDER or (count is not None and count <= _SHORT_SUM):
        return add_up(raw)
    return tf.cast(add_up(tf.cast(raw, _WIDER[raw.dtype])), raw.dtype)
