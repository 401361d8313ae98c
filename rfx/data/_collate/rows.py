"""`collate_rows`: rows of a fixed length, in which the sequences lie end to end."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

import rfx

from .._samples import Sample, check_int
from .axes import Axis
from .columns import Column, check_bytes, read_sequences
from .fill import Fill
from .keys import Keys
from .values import Values

_OP = "collate_rows"
_POSITION = Axis("position")


def collate_rows(
    samples: Iterable[Sample],
    *,
    length: int,
    rows: int | None = None,
    pad_value: complex | Mapping[str, complex] = 0,
    meta_keys: Iterable[str] = (),
) -> rfx.TensorDict:
    """Lay samples end to end in rows of a fixed `length`, as a TensorDict on NumPy over `[row, position]`.

    A sample goes into the row that its `row_idx` from `RowPacker` names, after the samples before it. Without that key,
    the rows are filled in order. What does not fit is an error, and nothing is cut. With `rows` given, every batch has
    the same shape and equal Dims. Otherwise there are as many rows as the samples need.

    Two int64 entries are added. `segment_ids` is k for the kth sample of a row, also if one before it is empty, and
    `position_ids` counts from 0 in each sample. In the unused end of a row both are 0, and the sequences contain
    `pad_value`. An empty sample that would end its row counts for the next sample's row, also in `meta["row_idx"]`.

    The Dims are static, so rfx's ops see whole rows, and not the samples in them or the unused ends. For ops on each
    sample, use `Packing.from_segment_ids`.

    All sequences of a sample must have one length, so name any other in `meta_keys`. A key that the dict `pad_value`
    names may be None in a sample, and is then filled. Everything else is as in `collate`, except that numbers are lists
    in `meta` too, as is `row_idx`.

    >>> from rfx.data import collate_rows
    >>> batch = collate_rows([{"x": [5, 6]}, {"x": [7]}, {"x": [8, 9]}], length=4)
    >>> for key, x in batch.items():
    ...     print(key, x.to_list())
    x [[5, 6, 7, 0], [8, 9, 0, 0]]
    segment_ids [[1, 1, 2, 0], [1, 1, 0, 0]]
    position_ids [[0, 1, 0, 0], [0, 1, 0, 0]]
    """
    length, fill = check_int(_OP, "length", length), Fill(_OP, pad_value)
    rows = None if rows is None else check_int(_OP, "rows", rows)

    def read(values: Values) -> Column | None:
        return read_sequences(values.without_none([]) if values.key in fill.named else values, (_POSITION,))

    keys = Keys(_OP, samples, read, meta_keys, fill.named)
    keys.check("pad_value", fill.named, keys.columns, "sequences")
    for key in ("segment_ids", "position_ids"):
        if key in keys.columns:
            raise ValueError(
                f"{_OP}: the samples have the key {key!r}, which it sets itself. Rename it, or name it in meta_keys."
            )
    if keys.size and not keys.columns:
        raise ValueError(f"{_OP}: {keys.name(0)} has no sequence. Give it an array or a list of numbers.")
    known = keys.lengths(_POSITION, "A sample's sequences share their places in the row: name any other in meta_keys.")
    lengths = [known.get(index, 0) for index in range(keys.size)]
    row_idx = keys.meta["row_idx"] if "row_idx" in keys.meta else _rows_in_order(lengths, length)
    if not all(type(row) is int and row >= 0 for row in row_idx):
        row_idx = [check_int(_OP, f"the row_idx of {keys.name(index)}", row, 0) for index, row in enumerate(row_idx)]
    needed, row_idx = max(row_idx, default=-1) + 1, _with_no_empty_sample_last(row_idx, lengths)
    if rows is not None and needed > rows:
        raise ValueError(
            f"{_OP}: the samples need {needed} rows, but rows={rows}. Give it the same length and rows as RowPacker."
        )
    shape = (rows or needed, length)
    frame_bytes = 2 * 8 + sum(column.frame_bytes for column in keys.columns.values())  # with the two ids
    check_bytes(_OP, shape[0] * length * frame_bytes, "length, rows and the samples' row_idx")
    dims = (rfx.Dim(shape[0], name="row"), rfx.Dim(length, name="position"))

    segment_ids, position_ids = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    counting = np.arange(max(lengths, default=0))
    spans, used, members = [], [0] * shape[0], [0] * shape[0]
    for index, (row, count) in enumerate(zip(row_idx, lengths)):
        span = row, slice(used[row], used[row] + count)
        used[row] += count
        members[row] += 1
        if used[row] > length:
            raise ValueError(
                f"{_OP}: with {keys.name(index)}, row {row} needs {used[row]} positions, but length={length}. "
                "Give it one batch at a time from a RowPacker of that length, whose option overlong can cut a sample."
            )
        segment_ids[span], position_ids[span] = members[row], counting[:count]
        spans.append(span)

    tensors = {}
    for key, column in keys.columns.items():
        raw = fill.array(key, (*shape, *column.features), column.dtype)
        for index, array in zip(column.places, column.arrays):
            raw[spans[index]] = array if len(column.axes) == 1 else np.moveaxis(array, len(column.axes) - 1, 0)
        features = column.feature_dims(key)
        feature_dim = features[-1] if features else None
        tensors[key] = rfx.Tensor(key, (*dims, *features), raw_tensor=raw, feature_dim=feature_dim)
    for key, raw in (("segment_ids", segment_ids), ("position_ids", position_ids)):
        tensors[key] = rfx.Tensor(key, dims, raw_tensor=raw)
    return rfx.TensorDict(tensors, meta={**keys.meta, "row_idx": row_idx})


def _with_no_empty_sample_last(row_idx: list[int], lengths: list[int]) -> list[int]:
    """It would leave no trace in the segment ids, so it goes to the row of the next sample that has a position."""
    moved, following = list(row_idx), None
    for index in reversed(range(len(lengths) if row_idx == sorted(row_idx) else 0)):  # else the ids lose the order
        if lengths[index]:
            following = row_idx[index]
        elif following is not None:
            moved[index] = following
    return moved


def _rows_in_order(lengths: list[int], length: int) -> list[int]:
    row_idx, row, used = [], 0, 0
    for count in lengths:
        if used and used + count > length:
            row, used = row + 1, 0
        row_idx.append(row)
        used += count
    return row_idx
