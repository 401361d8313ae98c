"""The Dims of the samples in rows of a fixed length, from their segment ids."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._backends.dtypes import INT_RANGE
from ..._core.call import call_at
from ..._core.dim import Dim, as_size, full_dim, sized_dim
from ..._core.structure import describe, fresh_name, volume
from ..._core.tensor import Tensor, take_in
from ..sequence.copies import copy_along, copy_recipe
from ..shape.create import as_array


def as_segment_ids(op: str, ids: Any) -> Tensor:
    """A raw matrix gets the Dims that ``collate_rows`` gives, and a vector just the second."""
    if not isinstance(ids, Tensor):
        raw, backend = take_in(op, as_array(op, ids, "int64" if isinstance(ids, list) and not np.size(ids) else None))
        shape = backend.shape(raw)
        if len(shape) not in (1, 2):
            raise ValueError(f"{op}: the segment ids have the shape {shape}. Pass [rows, length].")
        names = ("row", "position")[2 - len(shape) :]
        ids = Tensor(None, [Dim(size, name=name) for size, name in zip(shape, names)], raw_tensor=raw)
    if ids._dtype not in INT_RANGE:
        raise TypeError(f"{op}: the segment ids must be integers, got {ids._dtype}. Cast them to int64.")
    if [dim._name for dim in ids._dims] == ["position", "row"]:
        ids = ids._transposed(op, ids._dims[::-1])
    if not ids._dims or any([ids._dims[-1] in dim._deps for dim in ids._dims]):
        raise ValueError(f"{op}: the segment ids have the Dims {describe(ids._dims)}. The last must run along a row.")
    return ids


def dims_of_segment_ids(op: str, ids: Tensor, max_sequences: Any) -> tuple[Dim, Dim]:
    """The Dim of the samples, and that of their lengths. A row has as many samples as its largest id says."""
    at, (*outer, position) = call_at(op, [ids]), ids._dims
    backend, rows, width = at.backend, volume(outer), position._extent
    ids = at.tensor(at.masked(at.index(ids), ids._dims, 0), ids._dims)
    _check_order(op, ids)
    raw = backend.reshape(ids._raw, [rows, width])
    counts = backend.elementwise("maximum", backend.reduce("max", raw, 1, 0), 0)
    count = at.tensor(backend.reduce("sum", counts, 0, 0), ())
    if max_sequences is not None:
        max_sequences = as_size(op, "max_sequences", max_sequences)[0]
        at.require(count._raw <= max_sequences, (), "there are more samples than max_sequences", "Pass a larger one.")
    name = fresh_name("batch", ids._dims)
    batch = sized_dim(op, count, name, max_sequences)
    batch = batch if batch._padded else full_dim(name, batch._extent, backend, True)
    at.check_size([batch], backend._index)
    # Each position adds 1 to the length of its sample, and one in a tail 0. A spare sample keeps all in bounds.
    samples = backend.reshape(backend.cumsum(counts, 0) - counts - 1, [rows, 1]) + raw
    samples = backend.reshape(backend.clamp(samples, 0, batch._extent), [rows * width])
    ones = backend.reshape(backend.clamp(raw, 0, 1), [rows * width, 1])
    lengths = backend.narrow(backend.scatter_rows("sum", ones, samples, batch._extent + 1, 0), 0, batch._extent)
    sizes = at.tensor(backend.reshape(lengths, [batch._extent]), (batch,))
    return batch, sized_dim(op, sizes, fresh_name("time", ids._dims), None if max_sequences is None else width)


def _check_order(op: str, ids: Tensor) -> None:
    at, position = call_at(op, [ids]), ids._dims[-1]
    before = copy_along(op, ids, copy_recipe(op, ids, position, (), True), position, first=-1, default=1)
    follows = (before > 0) & (ids >= before)
    remedy = "Number each row's samples from 1, and put 0 only in its tail."
    at.require(at.raw((ids == 0) | follows), ids._dims, "the segment ids do not count up from 1", remedy)
