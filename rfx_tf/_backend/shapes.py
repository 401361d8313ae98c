"""Shapes, whose sizes may be symbols, and the ops that only rearrange an array."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from rfx._frameworks import Backend, Raw, Size

MAX_RANK = 5  # beyond this, TensorFlow's kernels or their gradients fail, so axes are collapsed first


def ints(sizes: Sequence[Size]) -> Raw:
    if all(type(size) is int and size < 2**31 for size in sizes):  # an eager op cuts a NumPy array to 32 bits
        return np.array(sizes, np.int64)
    return tf.stack([tf.convert_to_tensor(size, tf.int64) for size in sizes])


def static(sizes: Sequence[Size]) -> list[int | None]:
    return [size if type(size) is int else None for size in sizes]


class TensorFlowShapes(Backend):
    def shape(self, raw: Raw) -> tuple[Size, ...]:
        if raw.shape.rank is None:
            raise ValueError("The array's rank is unknown in this trace. Give it one with tf.ensure_shape.")
        sizes = raw.shape.as_list()
        if None not in sizes:
            return tuple(sizes)
        symbols = tf.unstack(tf.shape(raw, tf.int64))
        return tuple(symbol if size is None else size for size, symbol in zip(sizes, symbols))

    def reshape(self, raw: Raw, shape: Sequence[Size]) -> Raw:
        result = tf.reshape(raw, ints(shape))
        if not tf.executing_eagerly():
            result.set_shape(static(shape))
        return result

    def transpose(self, raw: Raw, order: Sequence[int]) -> Raw:
        return tf.transpose(raw, list(order))

    def _around(self, raw: Raw, axis: int) -> tuple[Raw, list[Size], list[Size]]:
        """The array as ``[before, axis, after]``, and the sizes that were collapsed on either side."""
        shape = list(self.shape(raw))
        before, after = shape[:axis], shape[axis + 1 :]
        return self.reshape(raw, [math.prod(before), shape[axis], math.prod(after)]), before, after

    def broadcast_to(self, raw: Raw, shape: Sequence[Size]) -> Raw:
        if None not in static(shape) and raw.shape == static(shape):
            return raw
        if raw.dtype.size == 2 and self.records_gradient(raw) and not self._takes_adjoints(True):
            return tf.cast(self.broadcast_to(tf.cast(raw, tf.float32), shape), raw.dtype)  # its gradient is a sum
        if len(shape) <= MAX_RANK:
            result = tf.broadcast_to(raw, ints(shape))
            result.set_shape(static(shape))  # the forward mode fails on tf.ensure_shape
            return result
        raw = self.reshape(raw, [1] * (len(shape) - raw.shape.rank) + list(self.shape(raw)))
        for axis, size in enumerate(shape):
            if raw.shape[axis] == 1 and static([size]) != [1]:
                raw, before, after = self._around(raw, axis)
                raw = self.broadcast_to(raw, [math.prod(before), size, math.prod(after)])
                raw = self.reshape(raw, [*before, size, *after])
        return raw

    def narrow(self, raw: Raw, axis: int, size: Size) -> Raw:
        raw, before, after = self._around(raw, axis)
        return self.reshape(raw[:, :size], [*before, size, *after])  # under XLA, tf.slice has no second derivative

    def concat(self, raws: Sequence[Raw]) -> Raw:
        return self._concat_along(raws, 0)

    def _broadcasting(self, function: Callable[..., Raw], operands: Sequence[Raw]) -> Raw:
        rank = max(raw.shape.rank for raw in operands)
        if rank <= MAX_RANK:
            return function(*operands)
        shapes = [(1,) * (rank - raw.shape.rank) + self.shape(raw) for raw in operands]
        shape = [next((size for size in sizes if static([size]) != [1]), 1) for sizes in zip(*shapes)]
        flat = [
            self.reshape(self.broadcast_to(raw, shape), [math.prod(shape)]) if raw.shape.rank else raw
            for raw in operands
        ]
        return self.reshape(function(*flat), shape)

    def _split(self, raw: Raw, axis: int, sizes: Sequence[int]) -> Sequence[Raw]:
        if raw.shape.rank > MAX_RANK:
            raw, before, after = self._around(raw, axis)
            return [
                self.reshape(part, [*before, size, *after]) for part, size in zip(self._split(raw, 1, sizes), sizes)
            ]
        if "float8" in raw.dtype.name:
            return super()._split(raw, axis, sizes)
        return tf.split(raw, list(sizes), axis)

    def _concat_along(self, raws: Sequence[Raw], axis: int) -> Raw:
        if raws[0].shape.rank <= MAX_RANK:
            return tf.concat(list(raws), axis)
        parts = [self._around(raw, axis) for raw in raws]
        joined = tf.concat([part[0] for part in parts], 1)
        return self.reshape(joined, [*parts[0][1], self.shape(joined)[1], *parts[0][2]])
