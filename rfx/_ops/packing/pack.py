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
    """Lay the sequences end to end, without padding: `[B, T, F] -> [N, F]`. Returns the Tensor and its new Dim.

    - `dims` gives the packed order, whatever the array's own axis order: `[batch, time]` puts one sequence after the
      other, and `[time, batch]` is time-major. The new Dim remembers the order, and padding it in another is a
      ValueError.
    - `enforce_sorted=True` sorts the sequences longest first, stably. It is refused in a time-major order.
    - `capacity` fixes the number of rows, and must be enough for all. The unused rows at the end contain `pad_value`,
      and are padding to later ops.

    Dims that the lengths vary along stay if you leave them out of `dims`, and the new Dim then has a length for each of
    their entries. The result has those first, then the new Dim, then the source's other Dims.

    The source may lack some of `dims`, and is then broadcast without being expanded: packing `[B, T, F]` over
    `[B, T, U]` never builds `[B, T, U, F]`. A source that has Dims but none of these is refused. So is one with a time
    Dim of its own in place of the packed one: share the Dim, by `replace_dim` or the `time_dims` of `collate`.

    A time-major order whose lengths are traced or on a device takes a byte of memory for each padded position. To pack
    several times in one layout, use a `Packing`.

    >>> x = rfx.from_list([[4, 5], [], [6]])
    >>> packed, frames = rfx.pack_padded(x, dims=x.dims)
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
    """Keep the positions where a bool `mask` is True. Returns the selection and its new Dim.

    With `dims=[batch, time]` this is `[B, T, F] -> [N, F]`. With `dims=[time]` it is `[B, T, F] -> [B, N, F]`, where
    each sequence has its own new length: the mask's other Dims stay, and come first in the mask's order.

    The mask counts as False in its padding, and is broadcast over any of `dims` that it lacks. The call takes a byte of
    memory for each padded position. Everything else is as in `pack_padded`, and the result's padding is zero.

    >>> x = rfx.from_list([[1, 0, 3], [0, 5]])
    >>> rfx.masked_select(x, mask=x != 0, dims=[x.dim("time")])[0].to_list()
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
    """Undo `pack_padded`: `[N, F] -> [B, T, F]`, with `pad_value` in the padding.

    Pass the `dims` and the `enforce_sorted` that the rows were packed with. `in_dim` is the packed Dim, and must have
    exactly one row for each valid position. The result has any Dims that stayed, then `dims` in the order given, then
    the source's other Dims.

    >>> x = rfx.from_list([[4, 5], [], [6]])
    >>> packed, frames = rfx.pack_padded(x, dims=x.dims)
    >>> rfx.pad_packed(packed, in_dim=frames, dims=x.dims, pad_value=-1).raw_tensor.tolist()
    [[4, 5], [-1, -1], [6, -1]]
    """
    op, entries = "pad_packed", entries_of(source)
    positions, moves = _padding_recipe(op, entries, (dims, None, bool(enforce_sorted)), in_dim)
    selection = select_as(op, positions, in_dim, "the source")
    return same_kind(source, selection.move(op, "pad", entries, moves, value=pad_value))


def masked_scatter(source: Source, backup: Any = None, *, mask: Tensor, dims: Sequence[Dim], in_dim: Dim) -> Source:
    """Undo `masked_select`: put the rows along `in_dim` at the positions where `mask` is True.

    This is `[N, F] -> [B, T, F]`, or with `dims=[time]`, `[B, N, F] -> [B, T, F]`. The source must have exactly as many
    rows as the mask selects, in every sequence. The axis order is that of `pad_packed`.

    The other positions get `backup`: None for zero, a number, or a Tensor over any of the result's Dims. A Tensor takes
    part in promoting the dtype, and leaves the result's padding zero. For a dict of sources, `backup` may be a dict.

    Whole sequences can be scattered over a backup too, as with `dims=[batch]`. Their time Dim then pairs with the
    backup's of the same name, or with its only one, and each sequence keeps its length in a new Dim. If the names and
    all lengths agree, the result has the backup's Dim instead. In compiled code or on a device, where lengths cannot be
    compared, that happens only if the same mask selected the sequences from the backup's Dim.

    >>> x = rfx.from_list([[1, 0, 3], [0, 5]])
    >>> picked, picks = rfx.masked_select(x, mask=x != 0, dims=x.dims)
    >>> rfx.masked_scatter(picked * 10, -1, mask=x != 0, dims=x.dims, in_dim=picks).to_list()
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
    outline = positions.groups, positions.dims, sized[0] if sized else None, positions.site.backend
    moves = packing_moves(op, entries, outline)
    return positions, moves, fresh_name("packed" if mask is None else "selected", held)


@recipe
def _padding_recipe(
    op: str, entries: Entries, wanted: _Wanted, in_dim: Any
) -> tuple[Positions, tuple[Arrangement, ...]]:
    check_packed(op, entries, in_dim)
    dims, mask, longest_first = wanted
    positions = positions_of(op, dims, mask, [in_dim], longest_first=longest_first)
    return positions, padding_moves(op, entries, (positions.groups, positions.dims, in_dim, positions.site.backend))
