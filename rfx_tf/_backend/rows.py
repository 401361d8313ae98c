"""Taking and combining rows by an index."""

from __future__ import annotations

import math

import tensorflow as tf

from rfx._frameworks import Number, Raw, Size

from .. import _hooks
from .arrays import TensorFlowArrays, is_wide, scalar
from .shapes import shaped
from .sums import widely

PLAIN = (tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.int32, tf.int64)  # every op here takes these


def stays_on_the_cpu() -> bool:
    """Whether ops on ragged arrays, on sorted segments and with shapes that depend on values may be used for speed.

    XLA and the vectorizer lack them, a GPU would wait for them, and a SavedModel may be run by any of these.
    """
    elsewhere = _hooks.under_xla() or _hooks.vectorizing() or _hooks.saving() or tf.config.list_physical_devices("GPU")
    return not elsewhere


def _gather(rows: Raw, index: Raw) -> Raw:
    """With a dense gradient. That of a plain gather is sparse, unless it passes through an op such as ``squeeze``."""
    if is_wide(rows.shape[1:].as_list()) and rows.dtype in PLAIN and stays_on_the_cpu():  # there it is faster
        return tf.squeeze(tf.gather_nd(rows, tf.reshape(index, [1, -1, 1])), 0)
    return tf.gather(rows if rows.dtype.is_integer else tf.squeeze(tf.expand_dims(rows, 0), 0), index)


class TensorFlowRows(TensorFlowArrays):
    def take_rows(self, rows: Raw, index: Raw, holes: bool, fill: Number | None) -> Raw:
        if holes and rows.dtype.name.startswith("float8"):  # TensorFlow can neither pad nor scatter these
            return tf.cast(self.take_rows(tf.cast(rows, tf.float32), index, True, fill), rows.dtype)
        if not holes:
            return _gather(self._not_empty(rows) if self.fixed_shapes(rows) else rows, index)
        simply = self.fixed_shapes(rows) or _hooks.vectorizing() or _hooks.has_tangent(rows)
        if fill is None and rows.shape[1] and rows.dtype in PLAIN and self.tracing() and not simply:
            return self._take_or_zero(rows, index)
        taken = _gather(self._not_empty(rows), tf.maximum(index, 0))
        if simply or self.records_gradient(rows):  # the gradient of what follows cannot be vectorized
            return self.where(tf.expand_dims(index >= 0, 1), taken, fill)
        # Overwriting the gaps in place saves a pass over the result. TensorFlow refuses to if that has no columns.
        columns = self.shape(rows)[1]
        gaps = tf.where(index < 0 if rows.shape[1] else (index < 0) & (columns > 0))
        return tf.tensor_scatter_nd_update(
            taken, gaps, self.full([self.shape(gaps)[0], columns], fill, rows.dtype, None)
        )

    def _take_or_zero(self, rows: Raw, index: Raw) -> Raw:
        """In one pass over the result, and with no shape that depends on the index."""
        count = self.shape(rows)[0]

        def forward(rows: Raw) -> Raw:
            return tf.gather_nd(self._not_empty(rows), tf.expand_dims(index, 1), bad_indices_policy="IGNORE")

        if not self.records_gradient(rows):
            return forward(rows)
        # The op's own gradient fails at the holes when it is differentiated again.
        return self.linear(rows, forward, lambda gradient: tf.math.unsorted_segment_sum(gradient, index, count))

    def _not_empty(self, rows: Raw) -> Raw:
        """Gathering from no rows fails. Padding by nothing copies nothing."""
        if rows.shape[0]:
            return rows
        missing = tf.maximum(tf.constant([[0, 1], [0, 0]], tf.int64) - self.shape(rows)[0], 0)
        return tf.pad(rows, missing, constant_values=scalar(None, rows.dtype))

    def spread_rows(self, rows: Raw, index: Raw, fill: Number | None) -> Raw:
        if rows.dtype.name.startswith("float8") or self.fixed_shapes(rows):
            return self.take_rows(rows, index, True, fill)
        return _gather(tf.concat([self.full([1, self.shape(rows)[1]], fill, rows.dtype, None), rows], 0), index + 1)

    def _put_rows(self, rows: Raw, index: Raw, size: Size, fill: Raw) -> Raw | None:
        if not tf.is_tensor(fill) or not rows.shape[1] or rows.dtype not in PLAIN or not stays_on_the_cpu():
            return None
        return tf.tensor_scatter_nd_update(fill, tf.expand_dims(tf.maximum(index, 0), 1), rows)

    def _first_nonzero(self, raw: Raw, size: Size) -> Raw | None:
        if not stays_on_the_cpu():
            return None
        found = self.nonzero(raw)[:size]
        return shaped(tf.pad(found, [[0, size - self.shape(found)[0]]], constant_values=-1), [size])

    def scatter_rows(self, op: str, rows: Raw, index: Raw, size: Size, identity: Number) -> Raw:
        if op == "sum":
            return self._sum_rows(rows, index, size, self.shape(rows)[0], False)
        size = tf.convert_to_tensor(size, tf.int64)
        # The segment ops start from the largest finite value, and may drop NaN; so count the values that they miss.
        result = (tf.math.unsorted_segment_max if op == "max" else tf.math.unsorted_segment_min)(rows, index, size)

        def anywhere(flags: Raw) -> Raw:
            return tf.math.unsorted_segment_sum(tf.cast(flags, tf.int32), index, size) > 0

        start = scalar(identity, rows.dtype)
        result = tf.where(anywhere(tf.not_equal(rows, start)), result, start)
        if rows.dtype.is_floating:
            result = tf.where(anywhere(tf.math.is_nan(rows)), scalar(math.nan, rows.dtype), result)
        return result

    def _sum_rows(self, rows: Raw, index: Raw, size: Size, most: Size, ascending: bool) -> Raw:
        if not ascending or rows.dtype not in PLAIN or not stays_on_the_cpu():
            count = tf.convert_to_tensor(size, tf.int64)
            return widely(lambda rows: tf.math.unsorted_segment_sum(rows, index, count), rows, most)
        return self._lengthened(widely(lambda rows: tf.math.segment_sum(rows, index), rows, most), size)

    def _lengthened(self, rows: Raw, size: Size) -> Raw:
        """The result of an op on sorted segments, which ends with the last index, with zeros up to ``size`` rows."""
        count, columns = self.shape(rows)
        return shaped(tf.pad(rows, [[0, size - count], [0, 0]]), [size, columns])

    def _take_often(self, rows: Raw, index: Raw, holes: bool, fill: Number | None, most: Size) -> Raw:
        return widely(lambda rows: self.take_rows(rows, index, holes, fill), rows, most)
