"""The Dims of the samples in rows of a fixed length, from their segment ids."""

from __future__ import annotations

from typing import Any

from ..._backends import Backend, Raw, Size
from ..._core.call import Call, call_at
from ..._core.dim import Dim, as_size, full_dim, sized_dim
from ..._core.structure import describe, fresh_name, volume
from ..._core.tensor import Tensor
from ..sequence.copies import copy_along, copy_recipe
from .offsets import integers_of

_NAMES = ["row", "position"]  # as `collate_rows` has them


def as_segment_ids(op: str, given: Any) -> Tensor:
    """A raw matrix gets the Dims that ``collate_rows`` gives, and a vector just the second."""

    def wrap(raw: Raw, backend: Backend) -> Tensor:
        shape = backend.shape(raw)
        if len(shape) not in (1, 2):
            raise ValueError(f"{op}: the segment ids have the shape {shape}. Pass [rows, length].")
        return Tensor(None, [Dim(size, name=name) for size, name in zip(shape, _NAMES[-len(shape) :])], raw_tensor=raw)

    ids = integers_of(op, "the segment ids", given, wrap)
    if [dim._name for dim in ids._dims] == _NAMES[::-1]:
        ids = ids._transposed(op, ids._dims[::-1])
    if not ids._dims or any([ids._dims[-1] in dim._deps for dim in ids._dims]):
        raise ValueError(f"{op}: the segment ids have the Dims {describe(ids._dims)}. The last must run along a row.")
    return ids


def is_collated(given: Any) -> bool:
    return isinstance(given, Tensor) and [dim._name for dim in given._dims] in (_NAMES, _NAMES[::-1])


def dims_of_segment_ids(op: str, ids: Tensor, max_sequences: Any, *, collated: bool) -> tuple[Dim, Dim]:
    """The Dim of the samples, and that of their lengths. A row has as many samples as its largest id says."""
    at, (*outer, position) = call_at(op, [ids]), ids._dims
    backend, rows, width = at.backend, volume(outer), position._extent
    ids = at.tensor(at.masked(at.index(ids), ids._dims, 0), ids._dims)
    _check_order(op, ids)
    raw = backend.reshape(ids._raw, [rows, width])
    counts = backend.elementwise("maximum", backend.reduce("max", raw, 1, 0), 0)
    if not collated:
        _check_start(at, raw, counts, width)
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


def _check_start(at: Call, raw: Raw, counts: Raw, width: Size) -> None:
    """Other libraries number the documents of a whole batch or dataset. That would read as many empty samples."""
    backend, elementwise = at.backend, at.backend.elementwise
    from_1 = backend.reduce("max", backend.cast(elementwise("eq", raw, 1), backend._index), 1, 0)
    from_1, used = [backend.reduce("sum", backend.clamp(each, 0, 1), 0, 0) for each in (from_1, counts)]
    few = elementwise("le", backend.reduce("max", counts, 0, 0), width)
    at.require(
        elementwise("and_", elementwise("ge", from_1, elementwise("minimum", used, 2)), few),
        (),
        "the segment ids do not start again from 1 in each row, or skip many numbers",
        "Number each row's samples 1, 2, 3 and so on. If the numbers that they skip are empty samples, pass the "
        "Tensor from collate_rows.",
    )


def _check_order(op: str, ids: Tensor) -> None:
    at, position = call_at(op, [ids]), ids._dims[-1]
    before = copy_along(op, ids, copy_recipe(op, ids, position, (), True), position, first=-1, default=1)
    follows = (before > 0) & (ids >= before)
    remedy = "Number each row's samples from 1, and put 0 only in its tail."
    at.require(at.raw((ids == 0) | follows), ids._dims, "the segment ids do not count up from 1", remedy)
