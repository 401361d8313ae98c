"""The Dim logic of the converters to and from other layouts of sequences.

Those layouts hold one array of rows, without padding. They nest in *levels*: a number of sequences, and then for each
level the length of every entry of the level above, as a flat vector, or as one number if the level is uniform.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._backends import NUMPY, Array, Backend, Raw, Size
from .._core.call import Call, call_at, call_nearest, call_on_host
from .._core.dim import Dim, full_dim, sized_dim, trusted_dim
from .._core.frames import frame_of
from .._core.sizes import copied
from .._core.structure import check_closed, check_dims, describe, extents, outer_first, volume, without
from .._core.tensor import Tensor, check_tensor, make, take_in
from .._engines.portable import Engine
from .._ops.indexing.gather import gather
from .._ops.packing.pack import pack_padded, pad_packed
from .._ops.shape.create import feature_dims
from .._ops.shape.dims import check_same_sizes, range_over_dim

Dims = Sequence[Dim] | Dim | None
_OTHER_SIZES = "Pass the Dims that it was made from, or none."


def _levels(op: str, x: Tensor, backend: Backend, nested: bool) -> tuple[Call, tuple[Dim, ...]]:
    """Where the result belongs, and the Dims that have lengths or that lengths vary along, outermost first."""
    ragged = [dim for dim in check_tensor(op, "x", x)._dims if dim._deps]
    if not ragged:
        raise ValueError(f"{op}: none of {describe(x._dims)} has a length per sequence. Wrap it with from_padded.")
    levels = outer_first(ragged + [dim for dim in x._dims if dim._padded])
    if len(levels) > 2 and not nested:
        raise ValueError(
            f"{op}: this layout has one batch Dim and one Dim with lengths, but x has {describe(levels)}. "
            f"Make one Dim of {describe(levels[:-1])} with pack_padded."
        )
    return call_at(op, [x], start=backend), levels


def _is_full(levels: Sequence[Dim]) -> bool:
    """Whether lengths that are on the host show that there is no padding."""
    if call_nearest("", [], levels).backend is not NUMPY:
        return False
    return bool(call_at("", [], levels).plan(frame_of((), levels)).largest() == volume(levels))


def _rows(at: Call, x: Tensor, levels: tuple[Dim, ...]) -> Raw:
    """The valid rows, as a view where that is possible."""
    rest = without(x._dims, levels)
    if _is_full(levels):
        return at.backend.reshape(at.align(x, levels + rest), [volume(levels), *extents(rest)])
    return pack_padded(at.bring(x), dims=levels)[0]._raw


def to_levels(op: str, x: Tensor, backend: Backend, nested: bool) -> tuple[Raw, list[tuple[Size, Any]]]:
    """The rows of ``x``, and for each level below the first, its number of sequences and their int64 lengths."""
    at, levels = _levels(op, x, backend, nested)
    x, lengths = x._like(x.raw_tensor, x._dims), []  # the values leave rfx, so a failed check takes effect
    for depth, dim in enumerate(levels[1:], 1):
        outer = levels[:depth]
        sizes = at.tensor(at.expand(at.sizes(dim, outer), outer), outer)
        flat = at.backend._copy(_rows(at, sizes, outer))  # it may be a view of the Dim's own
        lengths.append((at.backend.shape(flat)[0], flat if dim._padded else dim._extent))
    return _rows(at, x, levels), lengths


def _flat(op: str, raw: Raw, features: Sequence[Dim] = ()) -> Tensor:
    raw, backend = take_in(op, raw)
    rows = full_dim("rows", backend.shape(raw)[0], backend)
    return make(raw, (rows, *features), backend, backend.dtype(raw), feature=features[-1] if features else None)


def _padded(flat: Tensor, levels: Sequence[Dim]) -> Tensor:
    """The inverse of ``_rows``."""
    rows, rest, backend = flat._dims[0], flat._dims[1:], flat._backend
    if _is_full(levels) and backend.decide(rows._extent == volume(levels)):
        return flat._like(backend.reshape(flat._raw, extents((*levels, *rest))), (*levels, *rest))
    return pad_packed(flat, in_dim=rows, dims=levels)


def _describe(op: str, rows: Raw, count: Size, lengths: Sequence[Any], dims: Dims) -> tuple[Tensor, list[Dim]]:
    """The rows as a Tensor, and a Dim for each level. The first Dims are ``dims``, whose sizes are checked."""
    rows, backend = take_in(op, rows)
    given, features = check_dims(op, () if dims is None else dims), feature_dims(backend.shape(rows)[1:])
    if len(given) > 1 + len(lengths) + len(features):
        raise ValueError(f"{op}: dims {describe(given)} are more than there are axes. {_OTHER_SIZES}")
    for depth in range(len(given)):
        check_closed(op, given[: depth + 1])
    call_at(op, [make(rows, (), backend, backend.dtype(rows))], given)
    result: list[Dim] = []

    def add(dim: Dim) -> None:
        if len(result) < len(given):
            check_same_sizes(op, given[len(result)], dim, _OTHER_SIZES)
        result.append(given[len(result)] if len(result) < len(given) else dim)

    add(full_dim("batch", count, backend, True))
    for depth, sizes in enumerate(lengths, 1):
        name = "time" if len(lengths) == 1 else f"time{depth}"
        if not len(getattr(sizes, "shape", ())):
            add(Dim(sizes, name=name))
        elif depth < len(given):  # its extent is known, so no length is read from a device
            size = _padded(_flat(op, sizes), result)
            add(trusted_dim(name, copied(Engine(size._backend, None), size), given[depth]._extent, False))
        else:
            add(sized_dim(op, _padded(_flat(op, sizes), result), name, None))
    for dim in features:
        add(dim)
    check_dims(op, result)
    return _flat(op, rows, result[1 + len(lengths) :]), result[: 1 + len(lengths)]


def from_levels(op: str, rows: Raw, count: Size, lengths: Sequence[Any], dims: Dims) -> Tensor:
    """The inverse of :func:`to_levels`, for ``count`` sequences."""
    return _padded(*_describe(op, rows, count, lengths, dims))


def from_spans(op: str, rows: Raw, starts: Raw, lengths: Raw, dims: Dims) -> Tensor:
    """Sequences that start anywhere among the rows."""
    flat, (batch, time) = _describe(op, rows, len(lengths), [lengths], dims)
    return gather(flat, indices=_padded(_flat(op, starts), [batch]) + _steps(batch, time), axis=flat._dims[0])


def _steps(batch: Dim, time: Dim) -> Tensor:
    steps = range_over_dim(time)
    at = call_at("range_over_dim", [steps], [batch])
    return at.tensor(at.expand(at.align(steps, (batch, time)), (batch, time)), (batch, time))


def to_time_major(op: str, x: Tensor, backend: Backend) -> tuple[Raw, Array, Array]:
    """The rows step by step, longest sequence first; how many sequences each step has; and their order."""
    at, (batch, time) = _levels(op, x, backend, False)
    lengths = np.array(time.get_size_tensor().to_list(), np.int64)
    if not len(lengths) or not lengths.all():
        problem = f"sequence {lengths.argmin()} is empty" if len(lengths) else "the batch is empty"
        raise ValueError(f"{op}: {problem}, which this layout cannot hold. Drop empty sequences with masked_select.")
    order, steps = np.argsort(-lengths, kind="stable"), np.arange(lengths.max())[:, None]
    running = steps < lengths[order]
    index, rest = (order * time._extent + steps)[running], without(x._dims, (batch, time))
    flat, picks = Dim(volume((batch, time))), Dim(len(index))
    rows = at.backend.reshape(at.align(x, (batch, time, *rest)), extents((flat, *rest)))
    rows = gather(at.tensor(rows, (flat, *rest), x._dtype), indices=call_on_host(op).tensor(index, [picks]), axis=flat)
    return rows._raw, running.sum(1), order


def from_time_major(op: str, rows: Raw, counts: Array, ranks: Array, dims: Dims) -> Tensor:
    """The inverse of :func:`to_time_major`. ``ranks`` gives each sequence's place in the order."""
    running = ranks[:, None] < counts
    flat, levels = _describe(op, rows, len(ranks), [running.sum(1)], dims)
    index = np.full(extents(levels), -1, np.int64)
    index[: len(ranks), : len(counts)] = np.where(running, ranks[:, None] + counts.cumsum() - counts, -1)
    return gather(flat, indices=call_on_host(op).tensor(index, levels), axis=flat._dims[0])
