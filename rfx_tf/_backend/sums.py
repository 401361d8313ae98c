"""Sums that keep their digits."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from rfx._frameworks import Raw, Size

from .. import _hooks

_WIDER = {tf.float32: tf.float64, tf.complex64: tf.complex128}
_SHORT_SUM = 2048  # values


def widely(add_up: Callable[[Raw], Raw], raw: Raw, count: Size) -> Raw:
    """``add_up(raw)``, which makes sums of at most ``count`` values.

    TensorFlow adds one value after the other, so a long sum in 32 bits would lose most of its digits.
    """
    if raw.dtype not in _WIDER or (not tf.is_tensor(count) and count <= _SHORT_SUM):
        return add_up(raw)

    def in_64_bits() -> Raw:
        return tf.cast(add_up(tf.cast(raw, _WIDER[raw.dtype])), raw.dtype)

    if not tf.is_tensor(count) or _hooks.under_xla() or _hooks.vectorizing():
        return in_64_bits()
    return tf.cond(count <= _SHORT_SUM, lambda: add_up(raw), in_64_bits)
