"""pack_padded and masked_select, and their inverses pad_packed and masked_scatter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .._backends import Number, Raw
from .._core.dim import Dim
from .._core.placement import Site
from .._core.recipes import recipe
from .._core.structure import check_closed, check_dims, describe, fresh_name, union
from .._core.tensor import Tensor
from .._engines.interface import Engine
from .._engines.lines import Axes
from .backup import over_backups
from .carry import Source, check_entries, entries_of, same_kind
from .selection import (
    Choice,
    Move,
    Selection,
    as_capacity,
    check_packed,
    choice_of,
    one_engine,
    packing_moves,
    padding_moves,
    totals_of,
    whole_site,
)

Totals = tuple[Raw, Axes] | None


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
    return _select("pack_padded", source, dims, None, bool(enforce_sorted), out_dim, capacity, pad_value)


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
    return _select("masked_select", tensor, dims, _given("masked_select", mask), False, out_dim, capacity, 0)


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
    selection, moves, engine = _spread(op, entries, dims, None, bool(enforce_sorted), in_dim)
    return same_kind(source, selection.pad(op, entries, moves, pad_value, None, engine))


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
    selection, moves, engine = _spread(op, entries, dims, _given(op, mask), False, in_dim)
    if backup is None or type(backup) is int or type(backup) is float:
        return same_kind(source, selection.pad(op, entries, moves, 0 if backup is None else backup, None, engine))
    if type(backup) is not Tensor and isinstance(backup, Mapping):
        if not isinstance(source, Mapping) or any(key not in backup for key in entries):
            raise ValueError(f"{op}: a dict as backup needs a dict as source, and each of its keys: {list(entries)}.")
        return same_kind(source, over_backups(op, selection, entries, moves, [backup[key] for key in entries]))
    return same_kind(source, over_backups(op, selection, entries, moves, [backup] * len(entries)))


def _given(op: str, mask: Any) -> Tensor:
    if mask is None:
        raise TypeError(f"{op}: the mask is None. To go by lengths alone, use pack_padded and pad_packed.")
    return mask


@recipe
def _select_recipe(
    op: str, entries: dict[Any, Any], dims: Any, mask: Any, longest_first: bool, out_dim: Any, given: tuple[Dim, ...]
) -> tuple[Choice, tuple[Move, ...], Site | None, str, Totals]:
    check_entries(op, entries)
    choice = choice_of(op, dims, mask, longest_first, given + check_dims(op, [] if out_dim is None else [out_dim]))
    padded, kept = choice.frame.dims, choice.frame.kept
    if out_dim is not None:
        check_closed(op, check_dims(op, (*padded[:kept], out_dim)))
    name = fresh_name("packed" if mask is None else "selected", union(padded, *[x._dims for x in entries.values()]))
    moves = packing_moves(
        op, entries, padded, kept, given[0] if given and out_dim is None else out_dim, choice.site.backend
    )
    return choice, moves, whole_site(choice, moves), name, None if out_dim is None else totals_of(choice.frame, out_dim)


def _select(
    op: str,
    source: Any,
    dims: Any,
    mask: Tensor | None,
    longest_first: bool,
    out_dim: Dim | None,
    capacity: Any,
    value: Any,
) -> tuple[Any, Dim]:
    entries = entries_of(source)
    capacity, given = (None, ()) if capacity is None else as_capacity(op, capacity)
    choice, moves, whole, name, totals = _select_recipe(op, entries, dims, mask, longest_first, out_dim, given)
    engine = one_engine(whole)
    selection = Selection(op, choice, longest_first, engine)
    backend = selection.planner.backend
    if out_dim is None:
        selection.create_dim(op, name, capacity)
    elif capacity is not None and backend.decide(backend._equal(capacity, out_dim._extent)) is False:
        raise ValueError(f"{op}: out_dim {describe([out_dim])} lacks the capacity {capacity}. Pass only one.")
    else:
        selection.use_dim(op, out_dim, totals, "out_dim", moves)
    return same_kind(source, selection.pack(op, entries, moves, value, None, engine)), selection.dim


@recipe
def _spread_recipe(
    op: str, entries: dict[Any, Any], dims: Any, mask: Any, longest_first: bool, in_dim: Any
) -> tuple[Choice, tuple[Move, ...], Site | None, Totals]:
    check_packed(op, entries, in_dim)
    choice = choice_of(op, dims, mask, longest_first, [in_dim])
    moves = padding_moves(op, entries, choice.frame.dims, choice.frame.kept, in_dim, choice.site.backend)
    return choice, moves, whole_site(choice, moves), totals_of(choice.frame, in_dim)


def _spread(
    op: str, entries: dict[Any, Any], dims: Any, mask: Tensor | None, longest_first: bool, in_dim: Dim
) -> tuple[Selection, tuple[Move, ...], Engine | None]:
    choice, moves, whole, totals = _spread_recipe(op, entries, dims, mask, longest_first, in_dim)
    engine = one_engine(whole)
    selection = Selection(op, choice, longest_first, engine)
    selection.use_dim(op, in_dim, totals, "the source", moves)
    return selection, moves, engine
