"""The Dims of rows that are packed already, from their offsets or their position ids."""

from __future__ import annotations

from typing import Any

from .._backends import Raw
from .._backends.dtypes import INT_RANGE
from .._core.dim import Dim, full_dim, sized_dim
from .._core.placement import place
from .._core.structure import describe, extents, fresh_name
from .._core.tensor import Tensor, make, take_in
from .._engines.lines import CLIP, SKIP
from .create import as_array
from .elementwise import where
from .gather import taken
from .pack import masked_select
from .shape import range_over_dim


def _integers(op: str, what: str, value: Any, name: str) -> Tensor:
    """A raw array or a list becomes a vector. Several rows lie end to end."""
    if not isinstance(value, Tensor):
        raw, backend = take_in(op, as_array(op, value, "int64" if isinstance(value, list) and not value else None))
        shape = backend.shape(raw)
        if len(shape) != 1 and (len(shape) != 2 or name != "packed"):
            raise ValueError(f"{op}: {what} have the shape {shape}. Pass a vector.")
        dim = full_dim(name, shape[0] * shape[1] if len(shape) == 2 else shape[0], backend, True)
        value = make(backend.reshape(raw, [dim._extent]), (dim,), backend, backend.dtype(raw))
    if value._dtype not in INT_RANGE:
        raise TypeError(f"{op}: {what} must be integers, got {value._dtype}. Cast them to int64.")
    at = place(op, [value])
    return at.tensor(at.index(value), value._dims)


def _require(op: str, ok: Tensor, problem: str, remedy: str) -> None:
    at = place(op, [ok])
    message: Any = lambda position: f"{op}: {problem}{position}. {remedy}"  # noqa: E731
    at.require(at.raw(ok), ok._dims, ValueError, message(""), message)


def dims_of_offsets(op: str, offsets: Any, max_seqlen: Any) -> tuple[Dim, Dim]:
    ends = _integers(op, "the offsets", offsets, "offset")
    backend, remedy = ends._backend, "Pass 0, and then where each sequence ends."
    if len(ends._dims) != 1 or ends._dims[0]._padded or backend.decide(ends._dims[0]._extent == 0):
        raise ValueError(f"{op}: the offsets have the Dims {describe(ends._dims)}. {remedy}")
    (axis,), like = ends._dims, place(op, [ends]).like
    _require(op, taken(op, ends, 0, axis, CLIP) == 0, "the first offset is not 0", remedy)
    batch = full_dim("batch", axis._extent - 1, backend, True)
    numbers: Raw = backend.arange(batch._extent, like)
    before, after = [taken(op, ends, make(numbers + i, (batch,), backend, ends._dtype), axis, CLIP) for i in (0, 1)]
    _require(op, after >= before, "the offsets decrease", remedy)
    return batch, sized_dim(op, after - before, "time", max_seqlen)


def dims_of_position_ids(op: str, ids: Any, max_sequences: Any) -> tuple[Dim, Dim, Dim]:
    """The packed Dim, that of the sequences, and that of their lengths."""
    ids = _integers(op, "the position ids", ids, "packed")
    if not ids._dims or any([ids._dims[-1] in dim._deps for dim in ids._dims]):
        raise ValueError(
            f"{op}: the position ids have the Dims {describe(ids._dims)}. The last must be the packed one."
        )
    dim, at = ids._dims[-1], place(op, [ids])
    rows = at.tensor(at.expand(at.positions(dim, ids._dims), ids._dims), ids._dims)
    follows = (rows > 0) & (ids == taken(op, ids, rows - 1, dim, SKIP) + 1)
    _require(
        op, (ids == 0) | follows, "the position ids do not count up from 0", "Subtract the model's first position."
    )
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
        sized_dim(op, lengths, fresh_name("time", ids._dims), None if max_sequences is None else extents([dim])[0]),
    )
