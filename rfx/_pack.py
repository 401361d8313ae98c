"""pack_padded and masked_select, and their inverses pad_packed and masked_scatter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from . import _moves, _shortcuts
from ._backend import Number
from ._dim import Dim
from ._dims import check_dims, check_has, depends_on, describe, fresh_name, union, volume, without
from ._elementwise import as_operand, where
from ._mover import Mover, Source, called, entries_of, same_kind
from ._place import HOST, fill_value, masked, nearest, place
from ._plan import Plan, check_counts, split_dims_of
from ._tensor import Tensor

_LARGE_PLAN = 2**24  # positions


def pack_padded(
    source: Source,
    *,
    dims: Sequence[Dim],
    enforce_sorted: bool = False,
    out_dim: Dim | None = None,
    capacity: int | None = None,
) -> tuple[Source, Dim]:
    """Drop the padding: ``[B, T, F] -> [N, F]``. Returns the packed Tensor and its new Dim.

    The order of ``dims`` is the packed order, the first being major. Dims outside ``dims`` that their sizes depend
    on stay, and come first. ``enforce_sorted`` orders sequences longest first, stably. ``out_dim`` is a packed Dim
    to use again, and ``capacity`` fixes the new Dim's extent, with zeros in the unused tail.

    >>> x = rfx.from_list([[4, 5], [], [6]])
    >>> packed, frames = pack_padded(x, dims=x.dims)
    >>> packed.to_list(), frames
    ([4, 5, 6], Dim(packed=3))
    """
    if out_dim is None and capacity is None and not enforce_sorted:
        if quick := _shortcuts.flatten_batch(source, dims, None, "packed") or _shortcuts.select(
            source, dims, None, "packed"
        ):
            return quick
    return _select("pack_padded", source, dims, None, enforce_sorted, out_dim, capacity)


def masked_select(
    tensor: Source, *, mask: Tensor, dims: Sequence[Dim], out_dim: Dim | None = None, capacity: int | None = None
) -> tuple[Source, Dim]:
    """Keep the positions where ``mask`` is True. Returns the selection and its new Dim.

    With all of the mask's Dims as ``dims`` this is ``[B, T, F] -> [N, F]``; with ``dims=[T]`` it is
    ``[B, T, F] -> [B, N, F]``, and each sequence has its own N. The mask counts as False in its padding.
    ``out_dim`` and ``capacity`` are as in :func:`pack_padded`.

    >>> x = rfx.from_list([[1, 0, 3], [0, 5]])
    >>> masked_select(x, mask=x != 0, dims=[x.dim("time")])[0].to_list()
    [[1, 3], [5]]
    """
    if out_dim is None and capacity is None and mask is not None:
        if quick := _shortcuts.flatten_batch(tensor, dims, mask, "selected") or _shortcuts.select(
            tensor, dims, mask, "selected"
        ):
            return quick
    return _select("masked_select", tensor, dims, _given("masked_select", mask), False, out_dim, capacity)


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
    op = "pad_packed"
    if not enforce_sorted and (quick := _shortcuts.scatter(op, source, dims, None, in_dim, pad_value)) is not None:
        return quick
    entries = packed_entries(op, source, in_dim)
    groups, dims = split_dims_of(op, dims, None)
    at = nearest(place(op, [], groups + dims), [], groups + dims)
    if at is HOST and volume(groups + dims) > _LARGE_PLAN:  # absurd lengths must fail before the plan is allocated
        check_counts(
            op, at.tensor(at.expand(at.count(dims, groups), groups), groups, "int64"), dims, in_dim, "the source", False
        )
    plan = Plan(op, dims, None, enforce_sorted, [in_dim])
    plan.use_dim(in_dim, "the source")
    return same_kind(source, pad_entries(op, plan, entries, pad_value))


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
    op = "masked_scatter"
    quick = _shortcuts.scatter(op, source, dims, _given(op, mask), in_dim, 0 if backup is None else backup)
    if quick is not None:
        return quick
    entries = packed_entries(op, source, in_dim)
    plan = Plan(op, dims, mask, False, [in_dim])
    plan.use_dim(in_dim, "the source")
    if isinstance(backup, Mapping):
        if not isinstance(source, Mapping) or any(key not in backup for key in entries):
            raise ValueError(f"{op}: a dict as backup needs a dict as source, and each of its keys: {list(entries)}.")
        backups = {key: _backup(backup[key]) for key in entries}
    else:
        backups = {key: _backup(backup) for key in entries}
    tensors = [x for x in backups.values() if isinstance(x, Tensor)]
    known = union(plan.padded, *[x._dims for x in entries.values()])
    spare = list(without(union(*[x._dims for x in tensors]), known))
    mover = _padder(op, plan, entries, lambda old, sizes: _adopt(plan, spare, old, sizes))
    results = {}
    for key, x in entries.items():
        other = backups[key]
        if isinstance(other, Tensor):
            results[key] = _over_backup(plan, mover(x), other)
        else:
            results[key] = mover(x, fill_value(op, other, x._dtype))
    return same_kind(source, results)


def _given(op: str, mask: Any) -> Tensor:
    if mask is None:
        raise TypeError(f"{op}: the mask is None. To go by lengths alone, use pack_padded and pad_packed.")
    return mask


def _select(
    op: str, source: Any, dims: Any, mask: Tensor | None, longest_first: bool, out_dim: Dim | None, capacity: Any
) -> tuple[Any, Dim]:
    name = "packed" if mask is None else "selected"
    entries = entries_of(op, source)
    plan = Plan(op, dims, mask, longest_first, [capacity, *check_dims(op, [] if out_dim is None else [out_dim])])
    if out_dim is None:
        plan.create_dim(fresh_name(name, union(plan.padded, *[x._dims for x in entries.values()])), capacity)
    else:
        plan.use_out_dim(out_dim, capacity)
    return same_kind(source, pack_entries(op, plan, entries)), plan.dim


def pack_entries(op: str, plan: Plan, entries: dict[Any, Tensor]) -> dict[Any, Tensor]:
    held = union(*[x._dims for x in entries.values()])
    if held and without(held, plan.padded) == held:  # it may lack some, but lacking all is a mistake
        check_has(op, "the source", held, plan.dims)
    for x in entries.values():
        check_dims(op, union(x._dims, plan.padded))
        check_dims(op, (*plan.groups, plan.dim, *without(x._dims, plan.padded)))
    mover = Mover(op, lambda x, fill: _moves.pack(plan, x, fill), plan.dims, plan.padded)
    return {key: mover(x) for key, x in entries.items()}


def pad_entries(op: str, plan: Plan, entries: dict[Any, Tensor], pad_value: Any) -> dict[Any, Tensor]:
    mover = _padder(op, plan, entries, None)
    return {key: mover(x, fill_value(op, pad_value, x._dtype)) for key, x in entries.items()}


def packed_entries(op: str, source: Any, in_dim: Dim) -> dict[Any, Tensor]:
    entries = entries_of(op, source)
    check_dims(op, [in_dim])
    for key, x in entries.items():
        check_has(op, called(key), x._dims, [in_dim])
    return entries


def _padder(op: str, plan: Plan, entries: dict[Any, Tensor], adopt: Any) -> Mover:
    packed = check_dims(op, [*plan.groups, plan.dim])
    for x in entries.values():
        check_dims(op, plan.padded + without(x._dims, packed))
    return Mover(op, lambda x, fill: _moves.pad(plan, x, fill), [plan.dim], packed, adopt)


def _backup(value: Any) -> Any:
    return 0 if value is None else as_operand("masked_scatter", value)


def _adopt(plan: Plan, spare: list[Dim], old: Dim, sizes: Tensor) -> Dim | None:
    """The backup's Dim that stands for a Dim of the source, if the selected sequences have the same sizes in both."""
    matches = [dim for dim in spare if dim._name == old._name and depends_on(dim, plan.dims)]
    matches = [dim for dim in matches if not without(dim._deps, sizes._dims)]
    if not matches:
        return None
    dim, frame, selected = matches[0], sizes._dims, plan.selected()
    spare.remove(dim)
    at = place(plan.op, [sizes, selected], [dim])
    given, wanted = at.raw(sizes), at.sizes(dim, frame)
    problem = f"{plan.op}: the source and the backup differ in the sizes of '{dim._name}'"
    remedy = ". Scatter without a backup, to get a new Dim."
    at.require(
        at.backend.where(at.align(selected, frame), at.backend.elementwise("eq", given, wanted), True),
        frame,
        ValueError,
        problem + remedy,
        lambda position, given, wanted: f"{problem}{position}: {given} and {wanted}{remedy}",
        given,
        wanted,
    )
    return dim


def _over_backup(plan: Plan, moved: Tensor, backup: Tensor) -> Tensor:
    extra = without(backup._dims, moved._dims)
    if extra:
        check_dims(plan.op, moved._dims + extra)
        raise ValueError(
            f"{plan.op}: the backup has the Dims {describe(extra)}, which the result {describe(moved._dims)} lacks. "
            "Pass a backup over the result's Dims."
        )
    place(plan.op, [moved, backup])
    result = masked(plan.op, where(plan.selected(), moved, backup).copy_transpose(moved._dims), None)
    result._name, result._sparse, result._feature = moved._name, moved._sparse, moved._feature
    return result
