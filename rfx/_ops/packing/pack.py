"""pack_padded and masked_select, and their inverses pad_packed and masked_scatter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..._backends import Number
from ..._core.dim import Dim
from ..._core.recipes import recipe
from ..._core.structure import check_closed, check_dims, describe, fresh_name, union
from ..._core.tensor import Tensor
from ..carry import Entries, Source, check_entries, entries_of, same_kind
from .backup import over_backups
from .selection import (
    Arrangement,
    Positions,
    Selection,
    as_capacity,
    check_packed,
    packing_moves,
    padding_moves,
    positions_of,
    select,
    select_as,
)


def pack_padded(
    source: Source,
    *,
    dims: Sequence[Dim],
    enforce_sorted: bool = False,
    out_dim: Dim | None = None,
    capacity: int | None = None,
    pad_value: Number = 0,
) -> tuple[Source, Dim]:
    """Drop the padding: ``[B, T, F] -> [N, F]``. Returns the packed Tensor and its new Dim.

    The order of ``dims`` is the packed order, the first being major. Dims outside ``dims`` that their sizes depend
    on stay, and come first. ``enforce_sorted`` orders sequences longest first, stably. ``out_dim`` is a packed Dim
    to use again, and ``capacity`` fixes the new Dim's extent, with ``pad_value`` in the unused tail.

    >>> x = rfx.from_list([[4, 5], [], [6]])
    >>> packed, frames = pack_padded(x, dims=x.dims)
    >>> packed.to_list(), frames
    ([4, 5, 6], Dim(packed=3))
    """
    op, entries = "pack_padded", entries_of(source)
    capacity, sized = (None, ()) if capacity is None else as_capacity(op, capacity)
    positions, moves, name = _packing_recipe(op, entries, (dims, None, bool(enforce_sorted)), out_dim, sized)
    selection = select(op, positions, name, capacity) if out_dim is None else _as(op, positions, out_dim, capacity)
    return same_kind(source, selection.move(op, "pack", entries, moves, value=pad_value)), selection.dim


def masked_select(
    tensor: Source, *, mask: Tensor, dims: Sequence[Dim], out_dim: Dim | None = None, capacity: int | None = None
) -> tuple[Source, Dim]:
    """Keep the positions where ``mask`` is True. Returns the selection and its new Dim.

    With all of the mask's Dims as ``dims`` this is ``[B, T, F] -> [N, F]``; with ``dims=[T]`` it is
    ``[B, T, F] -> [B, N, F]``, and each sequence has its own N. The mask counts as False in its padding,
    and is broadcast over any of ``dims`` that it lacks. ``out_dim`` and ``capacity`` are as in :func:`pack_padded`.

    >>> x = rfx.from_list([[1, 0, 3], [0, 5]])
    >>> masked_select(x, mask=x != 0, dims=[x.dim("time")])[0].to_list()
    [[1, 3], [5]]
    """
    op, entries = "masked_select", entries_of(tensor)
    capacity, sized = (None, ()) if capacity is None else as_capacity(op, capacity)
    positions, moves, name = _packing_recipe(op, entries, (dims, _a_mask(op, mask), False), out_dim, sized)
    selection = select(op, positions, name, capacity) if out_dim is None else _as(op, positions, out_dim, capacity)
    return same_kind(tensor, selection.move(op, "pack", entries, moves)), selection.dim


def pad_packed(
    source: Source, *, in_dim: Dim, dims: Sequence[Dim], enforce_sorted: bool = False, pad_value: Number = 0
) -> Source:
    """Undo :func:`pack_padded`, given the same ``dims`` and ``enforce_sorted``: ``[N, F] -> [B, T, F]``.

    The padding holds ``pad_value``.

    >>> x = rfx.from_list([[4, 5], [], [6]])
    >>> packed, frames = pack_padded(x, dims=x.dims)
    >>> pad_packed(packed, in_dim=frames, dims=x.dims, pad_value=-1).raw_tensor.tolist()
    [[4, 5], [-1, -1], [6, -1]]
    """
    op, entries = "pad_packed", entries_of(source)
    positions, moves = _padding_recipe(op, entries, (dims, None, bool(enforce_sorted)), in_dim)
    selection = select_as(op, positions, in_dim, "the source")
    return same_kind(source, selection.move(op, "pad", entries, moves, value=pad_value))


def masked_scatter(source: Source, backup: Any = None, *, mask: Tensor, dims: Sequence[Dim], in_dim: Dim) -> Source:
    """Undo :func:`masked_select`: put the rows along ``in_dim`` where ``mask`` is True.

    ``[N, F] -> [B, T, F]``, or with ``dims=[T]``, ``[B, N, F] -> [B, T, F]``. The other positions hold ``backup``:
    None for zero, a number, or a Tensor over any of the result's Dims. For a dict of sources it may be a dict. The
    source must have exactly as many rows as the mask selects, in every sequence.

    >>> x = rfx.from_list([[1, 0, 3], [0, 5]])
    >>> picked, picks = masked_select(x, mask=x != 0, dims=x.dims)
    >>> masked_scatter(picked * 10, -1, mask=x != 0, dims=x.dims, in_dim=picks).to_list()
    [[10, -1, 30], [-1, 50]]
    """
    op, entries = "masked_scatter", entries_of(source)
    positions, moves = _padding_recipe(op, entries, (dims, _a_mask(op, mask), False), in_dim)
    selection = select_as(op, positions, in_dim, "the source")
    if backup is None or type(backup) is int or type(backup) is float:
        return same_kind(source, selection.move(op, "pad", entries, moves, value=0 if backup is None else backup))
    if type(backup) is not Tensor and isinstance(backup, Mapping):
        if not isinstance(source, Mapping) or any(key not in backup for key in entries):
            raise ValueError(f"{op}: a dict as backup needs a dict as source, and each of its keys: {list(entries)}.")
        return same_kind(source, over_backups(op, selection, entries, moves, [backup[key] for key in entries]))
    return same_kind(source, over_backups(op, selection, entries, moves, [backup] * len(entries)))


def _a_mask(op: str, mask: Any) -> Tensor:
    if mask is None:
        raise TypeError(f"{op}: the mask is None. To go by lengths alone, use pack_padded and pad_packed.")
    return mask


def _as(op: str, positions: Positions, out_dim: Dim, capacity: Any) -> Selection:
    selection = select_as(op, positions, out_dim, "out_dim")
    backend = selection.planner.backend
    if capacity is not None and backend.decide(backend._equal(capacity, out_dim._extent)) is False:
        raise ValueError(f"{op}: out_dim {describe([out_dim])} lacks the capacity {capacity}. Pass only one.")
    return selection


#: Which positions are wanted, as the user has given them: the Dims, the mask or None, and whether longest first.
_Wanted = tuple[Any, Any, bool]


@recipe
def _packing_recipe(
    op: str, entries: Entries, wanted: _Wanted, out_dim: Any, sized: tuple[Dim, ...]
) -> tuple[Positions, tuple[Arrangement, ...], str]:
    check_entries(op, entries)
    dims, mask, longest_first = wanted
    sized = check_dims(op, [] if out_dim is None else [out_dim]) + sized  # the packed Dim, or one of its extent
    positions = positions_of(op, dims, mask, sized, longest_first=longest_first)
    if out_dim is not None:
        check_closed(op, check_dims(op, (*positions.groups, out_dim)))
    held = union(positions.frame.dims, *[x._dims for x in entries.values()])
    parts = positions.groups, positions.dims, sized[0] if sized else None, positions.site.backend
    moves = packing_moves(op, entries, parts)
    return positions, moves, fresh_name("packed" if mask is None else "selected", held)


@recipe
def _padding_recipe(
    op: str, entries: Entries, wanted: _Wanted, in_dim: Any
) -> tuple[Positions, tuple[Arrangement, ...]]:
    check_packed(op, entries, in_dim)
    dims, mask, longest_first = wanted
    positions = positions_of(op, dims, mask, [in_dim], longest_first=longest_first)
    return positions, padding_moves(op, entries, (positions.groups, positions.dims, in_dim, positions.site.backend))
