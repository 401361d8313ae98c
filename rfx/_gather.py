"""gather."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from . import _native, _shortcuts
from ._backend import NUMPY, Number, Raw
from ._dim import Dim
from ._dims import check_dims, check_has, check_volume, describe, extents, union, volume, without
from ._dtypes import INT_RANGE, as_number
from ._elementwise import as_operand
from ._mover import Mover, Source, called, entries_of, same_kind
from ._place import Place, nearest, place
from ._rows import FEW_HOLES, take_positions
from ._tensor import Tensor

_OP = "gather"


def gather(source: Source, *, indices: Tensor | int, axis: Dim | None = None, clip_to_valid: bool = False) -> Source:
    """Take the entries at ``indices`` along ``axis``: ``[B, T, F]`` and ``[B, I] -> [B, I, F]``.

    Dims that source and indices share are batch Dims; the indices' other Dims take the place of ``axis``, which
    defaults to ``indices.sparse_dim``. An index outside its own sequence is an IndexError, though a negative Python
    int counts from each sequence's end. Sizes that depend on ``axis`` are gathered too, into a new Dim.

    ``clip_to_valid`` clips each index to its own sequence instead, and an empty sequence gives zero. Then -1 gives
    the *first* frame: for the last one, use :func:`last`.

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> gather(x, indices=2, axis=x.dim("time"), clip_to_valid=True).to_list()
    [3, 4]
    """
    if (quick := _shortcuts.gather(source, indices, axis, clip_to_valid)) is not None:
        return quick
    entries = entries_of(_OP, source)
    index = as_integers(_OP, "indices", indices)
    if axis is None:
        axis = index._sparse if isinstance(index, Tensor) else None
        if axis is None:
            raise ValueError(f"{_OP}: there is no axis to gather along. Pass axis, or indices with a sparse_dim.")
    check_dims(_OP, [axis])
    for key, x in entries.items():
        check_has(_OP, called(key), x._dims, [axis])
    tensors = [index] if isinstance(index, Tensor) else []
    frame: tuple[Dim, ...] = check_dims(_OP, union(axis._deps, *[x._dims for x in tensors]))
    # With nothing else to say where the index belongs, it is made beside the data.
    anchors = tensors if tensors or axis._size is not None else list(entries.values())[:1]
    home = place(_OP, anchors, [axis, *frame])
    at = nearest(home, anchors, [axis, *frame])
    backend, sizes = at.backend, at.safe_sizes(axis, frame)
    raw = integers(at, index, frame)
    if clip_to_valid:
        raw = backend.elementwise("minimum", backend.elementwise("maximum", raw, 0), sizes - 1)
    elif isinstance(index, int) and index < 0:
        raw = check_range(_OP, at, backend.elementwise("add", raw, sizes), raw, axis, frame)
    else:
        raw = check_range(_OP, at, raw, raw, axis, frame)
    return same_kind(source, take_along(_OP, home, at, entries, raw, frame, axis))


def as_integers(op: str, what: str, value: Any) -> Tensor | int:
    value = as_operand(op, value) if value is not None else value
    if isinstance(value, Tensor) and value._dtype in INT_RANGE:
        return value
    if isinstance(as_number(value), int) and not isinstance(value, bool):
        return value if abs(value) < 2**62 else 2**62 if value > 0 else -(2**62)  # as far out of range, and int64
    given = value._dtype if isinstance(value, Tensor) else type(value).__name__
    raise TypeError(f"{op}: {what} must be an int or an integer Tensor, got {given}. For a mask, use masked_select.")


def integers(at: Place, value: Tensor | int, frame: Sequence[Dim]) -> Raw:
    """An int or an integer Tensor as an int64 array, aligned to ``frame``."""
    if isinstance(value, Tensor):
        return at.arrange(at.int64(value), value._dims, frame)
    return at.backend.full([1] * len(frame), value, "int64", at.like)


def check_range(op: str, at: Place, index: Raw, shown: Raw, axis: Dim, frame: Sequence[Dim]) -> Raw:
    """Refuse a valid index outside its sequence. Returns the index with -1 for those, in case the assert is dropped."""
    backend, sizes = at.backend, at.safe_sizes(axis, frame)
    inside = backend.elementwise("and_", index >= 0, backend.elementwise("lt", index, sizes))
    remedy = "Check the indices" + (", or pass clip_to_valid=True." if op == _OP else ".")
    at.require(
        inside,
        frame,
        IndexError,
        f"{op}: an index is outside its sequence along '{axis._name}'. {remedy}",
        lambda position, index, size: (
            f"{op}: the index {index}{position} is outside its sequence, "
            f"which has {size} positions along {describe([axis])}. {remedy}"
        ),
        shown,
        sizes,
    )
    return backend.where(inside, index, -1)


def take_along(
    op: str,
    home: Place,
    at: Place,
    entries: dict[Any, Tensor],
    index: Raw,
    frame: tuple[Dim, ...],
    axis: Dim,
    fill: Number | None = None,
) -> dict[Any, Tensor]:
    """Gather by an index at the place ``at``, aligned to ``frame``, that is in range or else -1 for ``fill``."""
    resolved = at.tensor(at.expand(at.masked(index, frame, -1), frame), frame, "int64")
    for x in entries.values():
        for dim in x._dims:
            if axis in dim._deps and dim in frame:
                raise ValueError(
                    f"{op}: the sizes of {describe([dim])} depend on the axis {describe([axis])}, so they move with "
                    "it, and the indices cannot differ along that Dim. Use indices without it."
                )
        check_dims(op, union(without(x._dims, [axis]), frame))
    mover = Mover(op, lambda x, fill: _take(op, home, at, x, resolved, axis, fill), [axis], (*frame, axis))
    return {key: mover(x, fill) for key, x in entries.items()}


def _take(op: str, home: Place, planner: Place, x: Tensor, index: Tensor, axis: Dim, fill: Raw) -> Tensor:
    at = place(op, [x], start=home)
    x, backend = at.bring(x), at.backend
    over = tuple([dim for dim in x._dims if dim in index._dims or dim == axis])
    batch, rest = without(over, [axis]), without(x._dims, over)
    into = union(batch, index._dims)
    check_volume(op, into + rest, x._dtype)
    positions = planner.align(index, into)
    memory = _native.view(backend, x._raw) if planner.backend is NUMPY and fill is None else None
    if memory is not None and not backend.records_gradient(x._raw):
        source = _native.strided(memory, x, (*batch, axis, *rest))
        raw = _native.take_or_zero(backend, source, len(batch), positions, extents(into + rest), x._dtype)
    else:
        flat = positions * volume(over[over.index(axis) + 1 :])
        for i, dim in enumerate(over):
            if dim != axis:
                flat = planner.backend.elementwise("add", flat, planner.positions(dim, into) * volume(over[i + 1 :]))
        flat = planner.backend.reshape(planner.backend.where(positions >= 0, flat, -1), [volume(into)])
        raw = take_positions(at, x, over, into, planner, flat, FEW_HOLES, fill)
    split = x._dims.index(axis)
    dims = x._dims[:split] + into[len(batch) :] + x._dims[split + 1 :]
    return x._like(at.arrange(raw, into + rest, dims), dims)
