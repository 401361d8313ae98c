"""Shapes, whose sizes may be symbols, and the ops that only rearrange an array.

TensorFlow cannot tell that two symbols are equal. So an array in a graph keeps the symbols of its shape, and hands them
on to what is made of it. Sizes that are the same object then need no check and no cut.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from rfx._frameworks import Backend, Raw, Size

from .. import _hooks

MAX_RANK = 5  # beyond this, TensorFlow's kernels or their gradients fail, so axes are collapsed first


def ints(sizes: Sequence[Size]) -> Raw:
    if all(type(size) is int and size < 2**31 for size in sizes):  # an eager op cuts a NumPy array to 32 bits
        return np.array(sizes, np.int64)
    return tf.stack([tf.convert_to_tensor(size, tf.int64) for size in sizes])


def static(sizes: Sequence[Size]) -> list[int | None]:
    return [size if type(size) is int else None for size in sizes]


def _of_this_function(raw: Raw) -> bool:
    """Only there is a symbol usable wherever its array is. Each branch and loop body is a function of its own."""
    return tf.is_symbolic_tensor(raw) and tf.inside_function() and raw.graph is tf.compat.v1.get_default_graph()


def shaped(raw: Raw, shape: Sequence[Size]) -> Raw:
    """A new array, which is known to have this shape."""
    if not tf.executing_eagerly():
        raw.set_shape(static(shape))  # the forward mode fails on tf.ensure_shape
        if _of_this_function(raw):
            raw.rfx_sizes = tuple(shape)
    return raw


class TensorFlowShapes(Backend):
    def shape(self, raw: Raw) -> tuple[Size, ...]:
        if raw.shape.rank is None:
            raise ValueError("The array's rank is unknown in this trace. Give it one with tf.ensure_shape.")
        sizes = raw.shape.as_list()
        if None not in sizes:
            return tuple(sizes)
        symbols = getattr(raw, "rfx_sizes", None) if _of_this_function(raw) else None
        if symbols is None:
            symbols = tf.unstack(tf.shape(raw, tf.int64))
            if _of_this_function(raw):
                raw.rfx_sizes = symbols
        return tuple(symbol if size is None else size for size, symbol in zip(sizes, symbols))

    def reshape(self, raw: Raw, shape: Sequence[Size]) -> Raw:
        known = static(shape)
        if known.count(None) != 1 or 0 in known:
            return shaped(tf.reshape(raw, ints(shape)), shape)
        if tf.is_symbolic_tensor(raw) and raw.shape == known:
            return raw
        sizes = [-1 if size is None else size for size in known]  # a constant takes no op to work out
        return shaped(tf.reshape(raw, ints(sizes)), shape)

    def transpose(self, raw: Raw, order: Sequence[int]) -> Raw:
        return tf.transpose(raw, list(order))

    def _around(self, raw: Raw, axis: int) -> tuple[Raw, list[Size], list[Size]]:
        """The array as ``[before, axis, after]``, and the sizes that were collapsed on either side."""
        shape = list(self.shape(raw))
        before, after = shape[:axis], shape[axis + 1 :]
        return self.reshape(raw, [math.prod(before), shape[axis], math.prod(after)]), before, after

    def broadcast_to(self, raw: Raw, shape: Sequence[Size]) -> Raw:
        if raw.shape == static(shape):  # an axis that is to be broadcast has the size 1 as a number
            return raw
        if raw.dtype.size == 2 and self.records_gradient(raw) and not self._takes_adjoints(True):
            return tf.cast(self.broadcast_to(tf.cast(raw, tf.float32), shape), raw.dtype)  # its gradient is a sum
        if len(shape) <= MAX_RANK:
            return shaped(tf.broadcast_to(raw, ints(shape)), shape)
        raw = self.reshape(raw, [1] * (len(shape) - raw.shape.rank) + list(self.shape(raw)))
        for axis, size in enumerate(shape):
            if raw.shape[axis] == 1 and static([size]) != [1]:
                raw, before, after = self._around(raw, axis)
                raw = self.broadcast_to(raw, [math.prod(before), size, math.prod(after)])
                raw = self.reshape(raw, [*before, size, *after])
        return raw

    def narrow(self, raw: Raw, axis: int, size: Size) -> Raw:
        if raw.shape.rank > MAX_RANK or _hooks.under_xla():  # there tf.slice has no second derivative
            raw, before, after = self._around(raw, axis)
            return self.reshape(raw[:, :size], [*before, size, *after])
        shape = [size if other == axis else own for other, own in enumerate(self.shape(raw))]
        return shaped(tf.slice(raw, ints([0] * len(shape)), ints(shape)), shape)  # it copies only if it must

    def concat(self, raws: Sequence[Raw]) -> Raw:
        return self._concat_along(raws, 0)

    def _joint_shape(self, operands: Sequence[Raw]) -> list[Size]:
        """An axis along which an operand is broadcast always has the size 1 as a number."""
        rank = max(raw.shape.rank for raw in operands)
        shapes = [(1,) * (rank - raw.shape.rank) + self.shape(raw) for raw in operands]
        return [next((size for size in sizes if static([size]) != [1]), 1) for sizes in zip(*shapes)]

    def _broadcasting(self, function: Callable[..., Raw], operands: Sequence[Raw]) -> Raw:
        if max(raw.shape.rank for raw in operands) <= MAX_RANK:
            result = function(*operands)
            return result if tf.executing_eagerly() else shaped(result, self._joint_shape(operands))
        shape = self._joint_shape(operands)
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
