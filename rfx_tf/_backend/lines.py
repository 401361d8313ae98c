"""Padding, masking and reducing whole lines on the CPU, by ops that take each line's valid rows in one piece."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow as tf

from rfx._frameworks import Number, Raw, Size, older

from .. import _hooks
from .arrays import is_wide, scalar
from .rows import PLAIN, TensorFlowRows, stays_on_the_cpu
from .shapes import ints, shaped

_SEGMENTS_DROP_NAN = older(tf.__version__, "2.22")  # from a maximum or a minimum


class TensorFlowLines(TensorFlowRows):
    def pad_lines(self, rows: Raw, counts: Raw, width: Size, fill: Number | None) -> Raw | None:
        if rows.dtype not in PLAIN or not stays_on_the_cpu() or _hooks.has_tangent(rows):
            return None
        ragged = tf.RaggedTensor.from_row_lengths(rows, counts, validate=False)
        return ragged.to_tensor(
            scalar(fill, rows.dtype), shape=ints([self.shape(counts)[0], width, self.shape(rows)[1]])
        )

    def _goes_by_lines(self, raw: Raw, row: Sequence[Size]) -> bool:
        """Whether the few more ops pay. In eager mode each would cost a call of Python's."""
        return self.tracing() and is_wide(row) and raw.dtype in PLAIN and stays_on_the_cpu()

    def _mask_lines(self, valid: Raw, raw: Raw, fill: Raw, sizes: Raw) -> Raw:
        shape, split = self._joint_shape([valid, raw]), sizes.shape.rank
        if not self._goes_by_lines(raw, shape[split:]) or _hooks.has_tangent(raw):
            return self.where(valid, raw, fill)
        *outer, width = shape[:split]
        count, columns = math.prod(outer), math.prod(shape[split:])
        # As a ragged array, each line has two parts: its valid rows and its padding. Only the first gets any room.
        starts = self._multiples(count, width, None)
        ends = starts + self.reshape(self.broadcast_to(sizes, [*outer, 1]), [count])
        parts = tf.concat([tf.reshape(tf.stack([starts, ends], 1), [-1]), ints([count * width])], 0)
        partitions = [self._multiples(count + 1, 2, None), parts]
        blank = self.reshape(fill, [columns]) if tf.is_tensor(fill) else scalar(fill, raw.dtype)

        def forward(raw: Raw) -> Raw:
            result = tf.raw_ops.RaggedTensorToTensor(
                shape=ints([count, 1, width, columns]),
                values=self.reshape(raw, [count * width, columns]),
                default_value=blank,
                row_partition_tensors=partitions,
                row_partition_types=["ROW_SPLITS"] * 2,
            )
            return self.reshape(result, shape)

        raw = self.broadcast_to(raw, shape)
        if not self.records_gradient(raw):
            return forward(raw)
        return shaped(self.linear(raw, forward, lambda gradient: self._mask_lines(valid, gradient, None, sizes)), shape)

    def _reduce_lines(self, op: str, valid: Raw, raw: Raw, identity: Number, *, sizes: Raw) -> Raw:
        *outer, width = self.shape(raw)[: sizes.shape.rank]
        row = self.shape(raw)[sizes.shape.rank :]
        if not self._goes_by_lines(raw, row) or (op != "sum" and _SEGMENTS_DROP_NAN):
            return super()._reduce_lines(op, valid, raw, identity, sizes=sizes)
        # A line's valid rows are one segment, and its padding is the next, whose result is dropped.
        count, columns = math.prod(outer), math.prod(row)
        padding = self.reshape(self.broadcast_to(~valid, [*outer, width, *[1] * len(row)]), [count, width])
        index = tf.reshape(self.reshape(self._multiples(count, 2, None), [count, 1]) + tf.cast(padding, tf.int64), [-1])
        rows = self.reshape(raw, [count * width, columns])
        if op == "sum":
            return self.reshape(self._sum_rows(rows, index, count * 2, width, True)[::2], [*outer, *row])
        best = (tf.math.segment_max if op == "max" else tf.math.segment_min)(rows, index)
        best = self.reshape(self._lengthened(best, count * 2)[::2], [*outer, *row])  # an empty segment gives 0
        return self.where(self.reshape(sizes > 0, [*self.shape(sizes)[:-1], *[1] * len(row)]), best, identity)
