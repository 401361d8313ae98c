"""The kernels compute on sequences without holes. So the values that a mask chooses are packed first."""

from __future__ import annotations

import numpy as np

from ..._backends import NUMPY, Array, Raw
from ..axes import Axes, arranged, product, restored
from ..plans import Chosen, Layout, Lines, Packed
from ..portable.engine import Engine, Sequences


class Compacting(Engine):
    """Runs a primitive with a mask as the same one without, on the chosen values alone."""

    __slots__ = ()

    def chosen(self, rows: Sequences, mask: Raw, axes: Axes) -> Chosen:
        values = self.backend.view(mask)
        if values is None or (rows.lines if isinstance(rows, Packed) else rows).handle is None:
            return super().chosen(rows, mask, axes)
        return Chosen(rows, values.copy(), _compacted(self, rows, arranged(NUMPY, values, axes)))

    def reduce(self, mode: str, plan: Sequences | Chosen, raw: Raw, axes: Axes) -> Raw:
        if not isinstance(plan, Chosen) or plan.compact is None:
            return super().reduce(mode, plan, raw, axes)
        move, rows = plan.compact
        return self.reduce(mode, rows, self.pack(move, raw, axes, None), None)

    def reduce_gradient(self, mode: str, plan: Sequences | Chosen, raw: Raw, axes: Axes, *, gradient: Raw) -> Raw:
        if not isinstance(plan, Chosen) or plan.compact is None:
            return super().reduce_gradient(mode, plan, raw, axes, gradient=gradient)
        move, rows = plan.compact
        raw = None if raw is None else self.pack(move, raw, axes, None)
        return self._spread(move, self.reduce_gradient(mode, rows, raw, None, gradient=gradient), axes)

    def softmax(self, log: bool, plan: Sequences | Chosen, raw: Raw, axes: Axes) -> Raw:
        if not isinstance(plan, Chosen) or plan.compact is None:
            return super().softmax(log, plan, raw, axes)
        move, rows = plan.compact
        return self._spread(move, self.softmax(log, rows, self.pack(move, raw, axes, None), None), axes)

    def softmax_gradient(self, log: bool, plan: Sequences | Chosen, result: Raw, axes: Axes, *, gradient: Raw) -> Raw:
        if not isinstance(plan, Chosen) or plan.compact is None:
            return super().softmax_gradient(log, plan, result, axes, gradient=gradient)
        move, rows = plan.compact
        result, gradient = self.pack(move, result, axes, None), self.pack(move, gradient, axes, None)
        return self._spread(move, self.softmax_gradient(log, rows, result, None, gradient=gradient), axes)

    def _spread(self, move: Packed, raw: Raw, axes: Axes) -> Raw:
        return restored(self.backend, self.pad(move, raw, None, None), axes)


def _compacted(engine: Engine, rows: Sequences, mask: Array) -> tuple[Packed, Sequences] | None:
    """``Chosen.compact`` of an arranged mask. None if that varies within a row, or the lines have holes already."""
    lines = rows.lines if isinstance(rows, Packed) else rows
    groups, count = lines.groups, lines.group_axes
    shape = [*groups, rows.extent] if isinstance(rows, Packed) else lines.shape
    lengths = lines.lengths() if lines is rows else lines.totals()
    if product(mask.shape[len(shape) :]) != 1 or (lines is rows and (lines.masked or lines.widthless)):
        return None
    mask = np.broadcast_to(mask.reshape(mask.shape[: len(shape)]), shape)
    move = engine.packed(_planned(engine, shape, count, lengths, mask))
    if lines is rows:
        return move, _planned(engine, [*groups, move.extent], count, move.lines.totals())
    before = np.zeros([product(groups), shape[-1] + 1], np.int64)  # how many are chosen before each packed row
    np.cumsum(mask.reshape(len(before), shape[-1]), 1, out=before[:, 1:])
    starts = lines.starts()
    counts = np.take_along_axis(before, starts + lines.counts(), 1) - np.take_along_axis(before, starts, 1)
    return move, Packed(_planned(engine, lines.shape, count, counts.reshape(lines.outer)), move.extent, move.tight)


def _planned(engine: Engine, shape: list[int], group_axes: int, lengths: Array, mask: Array | None = None) -> Lines:
    last = len(shape) - 1
    return engine.plan(Layout(shape, group_axes, bounds=((last, lengths, (*range(last), -1)),), mask=mask))
