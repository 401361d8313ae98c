"""The kernels compute on sequences without holes. So the values that a mask chooses are packed first."""

from __future__ import annotations

import numpy as np

from ..._backends import Array
from ..axes import product
from ..plans import Layout, Lines, Packed
from ..portable.engine import Engine, Sequences


def compacted(engine: Engine, rows: Sequences, mask: Array) -> tuple[Packed, Sequences] | None:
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
