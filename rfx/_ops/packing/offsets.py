"""The Dims of rows that are packed already, from their offsets or their position ids."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._backends import Backend, Raw
from ..._backends.dtypes import INT_RANGE, index_number, to_index
from ..._core.call import call_at, call_nearest
from ..._core.dim import Dim, as_size, full_dim, sized_dim
from ..._core.structure import describe, fresh_name
from ..._core.tensor import Tensor, make, take_in
from ..._engines.plans import SKIP
from ..indexing.gather import taken
from ..math.elementwise import where
from ..shape.create import as_array
from ..shape.dims import range_over_dim
from .pack import masked_select


def integers_of(op: str, what: str, value: Any, wrap: Callable[[Raw, Backend], Tensor]) -> Tensor:
    """A Tensor of integers. ``wrap`` gives a raw array or a list its Dims."""
    if not isinstance(value, Tensor):
        empty = isinstance(value, list) and all([isinstance(row, list) and not row for row in value])
        value = wrap(*take_in(op, as_array(op, value, "int64" if empty else None)))
    if value._dtype not in INT_RANGE:
        raise TypeError(f"{op}: {what} must be integers, got {value._dtype}. Cast them to int64.")
    return value


def _vector(op: str, what: str, value: Any, name: str) -> Tensor:
    """The rows of a raw matrix of ids lie end to end."""

    def wrap(raw: Raw, backend: Backend) -> Tensor:
        shape = backend.shape(raw)
        if len(shape) != 1 and (len(shape) != 2 or name != "packed"):
            raise ValueError(f"{op}: {what} have the shape {shape}. Pass a vector.")
        dim = full_dim(name, shape[0] * shape[1] if len(shape) == 2 else shape[0], backend, True)
        return make(
            raw if len(shape) == 1 else backend.reshape(raw, [dim._extent]), (dim,), backend, backend.dtype(raw)
        )

    return integers_of(op, what, value, wrap)


def dims_of_offsets(op: str, offsets: Any, max_seqlen: Any, capacity: Any) -> tuple[Dim, Dim]:
    ends = _vector(op, "the offsets", offsets, "offset")
    backend, remedy = ends._backend, "Pass 0, and then where each sequence ends."
    if len(ends._dims) != 1 or ends._dims[0]._padded or backend.decide(ends._dims[0]._extent == 0):
        raise ValueError(f"{op}: the offsets have the Dims {describe(ends._dims)}. {remedy}")
    near, count = call_nearest(op, [ends], ()), ends._dims[0]._extent
    batch, raw = full_dim("batch", count - 1, backend, True), near.index(ends)
    first, after = near.backend._split(raw, 0, [1, count - 1])
    starts_at_0 = near.backend.elementwise("eq", near.backend.reshape(first, []), 0)
    near.require(starts_at_0, (), "the first offset is not 0", remedy)
    before = near.backend.narrow(raw, 0, count - 1)
    near.require(after >= before, (batch,), "the offsets decrease", remedy)
    lengths = after - before
    what, limit = ("capacity", capacity) if max_seqlen is None else ("max_seqlen", max_seqlen)
    if limit is not None:
        limit = as_size(op, what, limit)[0]
        if type(limit) is int:
            problem = f"a sequence is longer than {what}", "Pass a larger one."
            near.require(lengths <= index_number(near.backend, limit), (batch,), *problem)
    lengths = lengths if near.backend is backend else backend.convert(lengths, None)
    return batch, sized_dim(op, make(lengths, (batch,), backend, backend._index), "time", limit)


def dims_of_position_ids(op: str, ids: Any, max_sequences: Any) -> tuple[Dim, Dim, Dim]:
    """The packed Dim, that of the sequences, and that of their lengths."""
    ids = _vector(op, "the position ids", ids, "packed")
    ids = make(to_index(ids._backend, ids._raw), ids._dims, ids._backend, ids._backend._index)
    if not ids._dims or any([ids._dims[-1] in dim._deps for dim in ids._dims]):
        raise ValueError(
            f"{op}: the position ids have the Dims {describe(ids._dims)}. The last must be the packed one."
        )
    dim, at = ids._dims[-1], call_at(op, [ids])
    rows = at.tensor(at.expand(at.positions(dim, ids._dims), ids._dims), ids._dims)
    follows = (rows > 0) & (ids == taken(op, ids, rows - 1, dim, SKIP) + 1)
    remedy = "Subtract the model's first position. For padded rows, use Packing(dims, mask=) instead."
    at.require(at.raw((ids == 0) | follows), ids._dims, "the position ids do not count up from 0", remedy)
    if max_sequences is not None:
        max_sequences = as_size(op, "max_sequences", max_sequences)[0]
        count = at.backend.reduce("sum", at.masked(at.index(ids == 0), ids._dims, 0), len(ids._dims) - 1, 0)
        messages = "there are more sequences than max_sequences", "Pass a larger one."
        at.require(count <= max_sequences, ids._dims[:-1], *messages)
    starts, found = masked_select(rows, mask=ids == 0, dims=[dim], capacity=max_sequences)
    name, size = fresh_name("batch", ids._dims), found.get_size_tensor()
    batch = (
        sized_dim(op, size, name, found._extent) if found._padded else full_dim(name, found._extent, at.backend, True)
    )
    starts = make(starts._raw, (*starts._dims[:-1], batch), at.backend, starts._dtype)
    after = range_over_dim(batch) + 1
    ends = where(after < size, taken(op, starts, after, batch, SKIP), dim.get_size_tensor())
    lengths = (ends - starts).copy_transpose(starts._dims)
    return (
        dim,
        batch,
        sized_dim(op, lengths, fresh_name("time", ids._dims), None if max_sequences is None else dim._extent),
    )
