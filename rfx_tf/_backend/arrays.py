"""Computing on TensorFlow's arrays, and moving them between devices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rfx._frameworks import Array, Number, Raw, Size

from .. import _hooks
from .shapes import MAX_RANK, TensorFlowShapes, shaped, static
from .sums import widely

_WIDE_ROW = 32  # values


def is_wide(row: Sequence[Size]) -> bool:
    """Whether an op that takes each row of this shape whole is known to be faster than one that takes each value."""
    return None not in static(row) and math.prod(row) >= _WIDE_ROW


def _floordiv(a: Raw, b: Raw) -> Raw:
    if a.dtype.is_integer:
        return tf.math.floordiv(a, b)
    if a.dtype.size == 2:  # rint has no 16-bit kernel
        return tf.cast(_floordiv(tf.cast(a, tf.float32), tf.cast(b, tf.float32)), a.dtype)
    # floor(a / b) is one too many where the quotient rounds up to a whole number, as 1 / 0.1 does.
    exact = tf.math.rint((a - tf.math.floormod(a, b)) / b)
    exact = tf.where(tf.math.is_inf(b) & (a * b < 0) & tf.math.is_finite(a), -tf.ones_like(exact), exact)
    return tf.stop_gradient(tf.where(tf.equal(b, 0), a / b, exact))


def _either(logical: Callable[..., Raw], bitwise: Callable[..., Raw]) -> Callable[..., Raw]:
    return lambda *operands: (logical if operands[0].dtype == tf.bool else bitwise)(*operands)


_FUNCTIONS: dict[str, Callable[..., Raw]] = {
    "add": tf.add,
    "sub": tf.subtract,
    "mul": tf.multiply,
    "truediv": tf.realdiv,
    "floordiv": _floordiv,
    "mod": tf.math.floormod,
    "pow": tf.pow,
    "neg": tf.negative,
    "abs": tf.abs,
    "lt": tf.less,
    "le": tf.less_equal,
    "gt": tf.greater,
    "ge": tf.greater_equal,
    "eq": tf.equal,
    "ne": tf.not_equal,
    "and_": _either(tf.logical_and, tf.bitwise.bitwise_and),
    "or_": _either(tf.logical_or, tf.bitwise.bitwise_or),
    "xor": tf.bitwise.bitwise_xor,
    "invert": _either(tf.logical_not, tf.bitwise.invert),
    "exp": tf.exp,
    "log": tf.math.log,
    "minimum": tf.minimum,
    "maximum": tf.maximum,
}
_NEED_32_BITS = ("pow", "neg", "abs", "floordiv", "mod")  # on integers


def scalar(value: Any, dtype: Any) -> Raw:
    if tf.is_tensor(value):
        return value
    if value is None:
        return tf.constant("") if dtype == tf.string else tf.constant(np.zeros((), dtype.as_numpy_dtype))
    with np.errstate(over="ignore"):
        return tf.constant(np.asarray(value, dtype.as_numpy_dtype))


class TensorFlowArrays(TensorFlowShapes):
    def owns(self, raw: object) -> bool:
        return isinstance(raw, (tf.Tensor, tf.Variable))

    def dtype(self, raw: Raw) -> str:
        return raw.dtype.name

    def to_numpy(self, raw: Raw) -> Array:
        return np.asarray(raw.numpy())

    def convert(self, raw: Raw, like: Raw) -> Raw:
        return raw if isinstance(raw, tf.Tensor) else tf.convert_to_tensor(raw)

    def full(self, shape: Sequence[Size], value: Number | None, dtype: str, like: Raw) -> Raw:
        filler = scalar(value, tf.as_dtype(dtype))
        return self.broadcast_to(filler, shape) if len(shape) else filler

    def arange(self, size: Size, like: Raw) -> Raw:
        return shaped(tf.range(tf.convert_to_tensor(size, tf.int64)), [size])

    def cast(self, raw: Raw, dtype: str) -> Raw:
        if raw.dtype.name != dtype and "float8" in raw.dtype.name + dtype:  # these convert only to and from floats
            raw = tf.cast(raw, tf.float32)
        if dtype.startswith("complex") and not raw.dtype.is_complex:
            raw = tf.cast(raw, tf.as_dtype(dtype).real_dtype)
        return tf.cast(raw, dtype)

    def elementwise(self, op: str, *operands: Raw) -> Raw:
        dtype = next(raw.dtype for raw in operands if tf.is_tensor(raw))
        raws = [scalar(raw, dtype) for raw in operands]
        if op in _NEED_32_BITS and dtype.is_integer and dtype.size < 4:
            return tf.cast(self._broadcasting(_FUNCTIONS[op], [tf.cast(raw, tf.int32) for raw in raws]), dtype)
        return self._broadcasting(_FUNCTIONS[op], raws)

    def where(self, condition: Raw, a: Raw, b: Raw) -> Raw:
        dtype = (a if tf.is_tensor(a) else b).dtype
        a, b = scalar(a, dtype), scalar(b, dtype)
        if dtype.name.startswith("float8"):  # TensorFlow can neither choose nor bitcast these
            return tf.cast(self.where(condition, tf.cast(a, tf.float32), tf.cast(b, tf.float32)), dtype)
        if self.tracing() and not _hooks.under_xla() and 0 < condition.shape.rank <= MAX_RANK:
            shape = self._joint_shape([condition, a, b])
            if is_wide(shape[-1:]) and len(shape) <= MAX_RANK:
                return self._choose(condition, self.broadcast_to(a, shape), self.broadcast_to(b, shape))
        return self._broadcasting(tf.where, [condition, a, b])

    def _choose(self, condition: Raw, a: Raw, b: Raw) -> Raw:
        """``where`` between arrays of one shape, by an op that does not broadcast, and so is twice as fast."""
        shape = self.shape(a)
        if condition.shape[-1] != 1:
            return shaped(tf.where(condition, a, b), shape)
        count = math.prod(shape[:-1])
        condition = self.reshape(self.broadcast_to(condition, [*shape[:-1], 1]), [count])
        a, b = [self.reshape(raw, [count, shape[-1]]) for raw in (a, b)]
        return self.reshape(tf.raw_ops.Select(condition=condition, x=a, y=b), shape)

    def reduce(self, op: str, raw: Raw, axis: int, identity: Number) -> Raw:
        if raw.shape.rank > MAX_RANK:
            raw, before, after = self._around(raw, axis)
            return self.reshape(self.reduce(op, raw, 1, identity), [*before, *after])
        if op == "sum":
            count = 0 if _hooks.under_xla() else self.shape(raw)[axis]  # XLA adds in a tree
            return widely(lambda raw: tf.reduce_sum(raw, axis), raw, count)
        if op != "argmax":
            result = (tf.reduce_max if op == "max" else tf.reduce_min)(raw, axis)
            if raw.dtype.is_floating and _hooks.under_xla():  # there these drop NaN
                result = tf.where(tf.reduce_any(tf.math.is_nan(raw), axis), scalar(math.nan, raw.dtype), result)
            return result if raw.shape[axis] else self.where(tf.greater(self.shape(raw)[axis], 0), result, identity)
        if not raw.shape[axis]:  # it is empty, or may be
            shape = self.shape(raw)
            raw = tf.concat([raw, self.full([*shape[:axis], 1, *shape[axis + 1 :]], identity, raw.dtype, None)], axis)
        if not raw.dtype.is_floating:
            return tf.argmax(raw, axis)
        nan = tf.math.is_nan(raw)
        return tf.where(tf.reduce_any(nan, axis), tf.argmax(nan, axis), tf.argmax(raw, axis))

    def cumsum(self, raw: Raw, axis: int) -> Raw:
        return widely(lambda raw: tf.cumsum(raw, axis), raw, self.shape(raw)[axis])

    def _flipped(self, table: Raw) -> Raw:
        return tf.reverse(table, [1])

    def argsort(self, raw: Raw) -> Raw:
        return tf.cast(tf.argsort(raw, stable=True), tf.int64)

    def function(self, name: str, raw: Raw) -> Raw:
        return getattr(tf.math, name)(raw)

    def matmul(self, a: Raw, b: Raw) -> Raw:
        if a.dtype.is_integer and a.dtype.size < 4:
            return tf.cast(tf.matmul(tf.cast(a, tf.int32), tf.cast(b, tf.int32)), a.dtype)
        return tf.matmul(a, b)

    def order(self, raw: Raw, k: Size, descending: bool) -> Raw:
        if raw.dtype.is_floating:  # top_k has no place for NaN, and under XLA it tells the zeros apart
            integers = tf.int32 if raw.dtype == tf.float32 else tf.int64
            bits = tf.bitcast(raw, integers)
            size = tf.bitwise.bitwise_and(bits, integers.max)
            raw = tf.where(tf.math.is_nan(raw), tf.constant(integers.max, integers), tf.where(bits < 0, -size, size))
        raw = tf.cast(raw, tf.int32) if raw.dtype.size < 4 else raw
        found = tf.math.top_k(
            raw if descending else tf.bitwise.invert(raw), k if type(k) is int else tf.cast(k, tf.int32)
        )
        return tf.cast(found.indices, tf.int64)

    def nonzero(self, raw: Raw) -> Raw:
        return tf.squeeze(tf.where(raw), 1)

    def device(self, raw: Raw) -> str:
        spec = tf.DeviceSpec.from_string(raw.device)
        return f"{(spec.device_type or 'cpu').lower()}:{spec.device_index or 0}".replace("cpu:0", "cpu")

    def on_device(self, raw: Raw) -> bool:
        device = raw.device
        return "CPU" not in device and device != ""

    def to_device(self, raw: Raw, device: Any) -> Raw:
        with tf.device(device):
            return tf.identity(raw)

    def is_variable(self, raw: Raw) -> bool:
        return isinstance(raw, tf.Variable)

    def _copy(self, raw: Raw) -> Raw:
        return tf.convert_to_tensor(raw) if self.is_variable(raw) else raw  # no tensor can be overwritten
