"""gather."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._backends import NUMPY, Raw
from ..._backends.dtypes import INT_RANGE
from ..._core.call import Call, call_nearest, call_on_host
from ..._core.dim import Dim
from ..._core.frames import Frame, frame_of, selecting
from ..._core.recipes import recipe
from ..._core.site import Site, site_of
from ..._core.structure import axes_of, check_dims, check_has, describe, extents, union, without
from ..._core.tensor import Tensor
from ..._engines import adjoints
from ..._engines.axes import Axes, arranged
from ..._engines.plans import CLIP, FROM_END, SKIP, STRICT, Picks, Refused
from ..carry import Carrier, Entries, Source, called, carried_by, check_entries, entries_of, feature_among, same_kind
from ..math.operands import aligned, as_operand, expanded

_OP = "gather"


def gather(
    source: Source,
    *,
    indices: Tensor | int,
    axis: Dim | None = None,
    clip_to_valid: bool = False,
    ignore_index: int | None = None,
) -> Source:
    """Take the entries at `indices` along `axis`: `[B, T, F]` and `[B, U] -> [B, U, F]`.

    `indices` is an int or a Tensor of any integer dtype, and `axis` defaults to its `sparse_dim`. The Dims that it
    shares with the source are batch Dims, and its others take the place of `axis`. Indices in padding are ignored.

    | Index | By default | With `clip_to_valid=True` |
    |---|---|---|
    | at or beyond its sequence's length | IndexError | the last entry, or zero for an empty sequence |
    | negative, in a Tensor | IndexError | the first entry |
    | a negative Python int | counts from each sequence's end | the **first** entry; for the last one, use `last` |
    | equal to `ignore_index` | zero | zero |

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> rfx.gather(x, indices=2, axis=x.dim("time"), clip_to_valid=True).to_list()
    [3, 4]
    """
    index = indices if type(indices) is Tensor else as_integers(_OP, "indices", indices)
    mode = CLIP if clip_to_valid else FROM_END if isinstance(index, int) and index < 0 else STRICT
    wanted = None if ignore_index is None else not_ignored(_OP, index, ignore_index)
    if wanted is False:
        index, mode = -1, SKIP
    mask = wanted if isinstance(wanted, Tensor) else None
    return same_kind(source, _gather(_OP, entries_of(source), Index(index, mode, mask), axis))


class Index(NamedTuple):
    """Indices along an axis, and how to take them."""

    values: Tensor | int
    outside: int  # what one means that is outside its sequence: STRICT and its kin
    mask: Tensor | None = None  # over their Dims: only those count at which it is True
    overlap: int | None = None  # no more than so many name the same position


def taken(op: str, x: Tensor, index: Tensor | int, axis: Dim, outside: int, *, overlap: int | None = None) -> Tensor:
    """``gather`` for another op. The index may lack Dims that its lengths depend on, if those of ``axis`` do too."""
    return _gather(op, {None: x}, Index(index, outside, None, overlap), axis)[0]


def flattened(op: str, x: Tensor, dims: tuple[Dim, ...], flat: Dim) -> Tensor:
    """To be ``taken`` from: the Tensor with one axis for all positions of ``dims``, be they padding or not."""
    site, axes, before, after = _flat_recipe(op, x, dims)
    call, wanted = Call(op, site), before + dims + after
    raw = expanded(call, aligned(call, x, axes, x._dtype), x, wanted)
    raw = raw if len(wanted) == len(x._dims) else call.backend.broadcast_to(raw, extents(wanted))
    dims = (*before, flat, *after)
    return x._like(call.backend.reshape(raw, extents(dims)), dims, call.backend)


@recipe
def _flat_recipe(op: str, x: Tensor, dims: tuple[Dim, ...]) -> tuple[Site, Axes, tuple[Dim, ...], tuple[Dim, ...]]:
    split = min([x._dims.index(dim) for dim in dims if dim in x._dims] + [len(x._dims)])
    before, after = x._dims[:split], without(x._dims[split:], dims)
    return site_of(op, [x], dims), axes_of(x._dims, before + dims + after), before, after


def not_ignored(op: str, index: Tensor | int, ignore_index: Any) -> Tensor | bool:
    ignored = as_integers(op, "ignore_index", ignore_index)
    if isinstance(ignored, Tensor):
        raise TypeError(f"{op}: ignore_index must be an int, got a Tensor.")
    return index != ignored


class Indexing(NamedTuple):
    """What a recipe knows of an index: each position of ``target`` names a row of ``source``."""

    site: Site
    source: Frame
    target: Frame
    axes: Axes
    problem: str


class _Take(NamedTuple):
    site: Site
    indexing: Indexing
    axes: Axes
    order: Axes  # of the result
    dims: tuple[Dim, ...]
    carried: tuple[Dim, ...]
    feature: Dim | None


def indexing_of(op: str, index: Tensor | int, batch: tuple[Dim, ...], axis: Dim, own: tuple[Dim, ...]) -> Indexing:
    """For an index over any of ``batch`` and its ``own`` Dims, into ``axis``."""
    site = site_of(op, [index] if isinstance(index, Tensor) else [], (*batch, axis, *own))
    axes = axes_of(index._dims, batch + own) if isinstance(index, Tensor) else None
    problem = f"{op}: an index is outside its sequence along '{axis._name}'. {_remedy(op)}"
    return Indexing(site, frame_of(batch, (axis,)), frame_of(batch, own), axes, problem)


def pick(call: Call, indexing: Indexing, index: Index) -> Picks:
    site, source, target, axes, problem = indexing
    values, outside, mask, overlap = index
    if call.device is not None and site.arrays:  # an index on the host is checked there
        call = Call(call.op, site)
    target = target if mask is None else selecting(target, mask._raw, axes)
    raw = values._raw if isinstance(values, Tensor) else values
    return call.engine.pick(Picks(call.plan(source), call.plan(target), raw, axes, outside, overlap), problem)


@recipe
def _recipe(op: str, entries: dict[Any, Any], index: Tensor | int, axis: Any) -> tuple[Dim, tuple[_Take, ...]]:
    check_entries(op, entries)
    tensors = [index] if isinstance(index, Tensor) else []
    if tensors:
        as_integers(op, "indices", index)
    if axis is None:
        axis = tensors[0]._sparse if tensors else None
        if axis is None:
            raise ValueError(f"{op}: there is no axis to gather along. Pass axis, or indices with a sparse_dim.")
    check_dims(op, [axis])
    for key, x in entries.items():
        check_has(op, called(key), x._dims, [axis])
    frame, takes = check_dims(op, union(axis._deps, *[x._dims for x in tensors])), []
    for x in entries.values():
        check_moves_along(op, x, axis, frame)
        batch = tuple([dim for dim in without(x._dims, [axis]) if dim in frame])
        own, rest, split = without(frame, batch), without(x._dims, (*batch, axis)), x._dims.index(axis)
        dims = x._dims[:split] + own + x._dims[split + 1 :]
        axes, order = axes_of(x._dims, (*batch, axis, *rest)), axes_of(batch + own + rest, dims)
        site, indexing = site_of(op, [x, *tensors]), indexing_of(op, index, batch, axis, own)
        takes.append(_Take(site, indexing, axes, order, dims, carried_by(x, (*frame, axis)), feature_among(x, dims)))
    return axis, tuple(takes)


def check_moves_along(op: str, x: Tensor, axis: Dim, frame: Sequence[Dim]) -> None:
    """The positions of ``frame`` are to take the place of ``axis``."""
    for dim in x._dims:
        if axis in dim._deps and dim in frame:
            raise ValueError(
                f"{op}: the sizes of {describe([dim])} depend on the axis {describe([axis])}, so they move with "
                "it, and the indices cannot differ along that Dim. Use indices without it."
            )
    check_dims(op, union(without(x._dims, [axis]), frame))


def _gather(op: str, entries: Entries, index: Index, axis: Any, carrier: Carrier | None = None) -> list[Tensor]:
    axis, takes = _recipe(op, entries, index.values, axis)
    results = []
    for x, (site, indexing, axes, order, dims, carried, feature) in zip(entries.values(), takes):
        call = Call(op, site, dims, x._dtype)
        try:
            raw = adjoints.move(call.engine, "take", pick(call, indexing, index), call.raw(x), axes=axes)
        except Refused:
            explain_refusal(op, index, axis)
            raise
        y = call.moved(x, raw if order is None else arranged(call.backend, raw, order), dims, feature)
        if carried:
            carrier = carrier or Carrier(op, [axis], lambda sizes, own: _gather(op, {None: sizes}, index, axis, own)[0])
            y = carrier.mend(y, carried, None)
        results.append(y)
    return results


def as_integers(op: str, what: str, value: Any) -> Tensor | int:
    value = as_operand(op, value) if value is not None else value
    if isinstance(value, Tensor) and value._dtype in INT_RANGE:
        return value
    if isinstance(value, int) and not isinstance(value, bool):
        return value if abs(value) < 2**62 else 2**62 if value > 0 else -(2**62)  # as far out of range, and int64
    given = value._dtype if isinstance(value, Tensor) else type(value).__name__
    remedy = "For a mask, use masked_select." if given == "bool" else 'To round it, use rfx.cast(x + 0.5, "int64").'
    raise TypeError(f"{op}: {what} must be an int or an integer Tensor, got {given}. {remedy}")


def _remedy(op: str) -> str:
    return "Check the indices" + (", or pass clip_to_valid=True." if op == _OP else ".")


def explain_refusal(op: str, refused: Index, axis: Dim) -> None:
    """Raise the error for an index on the host that an engine has refused."""
    index, _, mask, _ = refused
    tensors = [index] if isinstance(index, Tensor) else []
    frame = union(axis._deps, *[x._dims for x in tensors])
    at = call_nearest(op, tensors, [axis, *frame])
    at = call_on_host(op) if at.backend.tracing() else at  # what has been refused is known, even in a trace
    sizes = at.sizes(axis, frame)
    if isinstance(index, Tensor):
        shown: Raw = at.arrange(at.index(index), index._dims, frame)
    else:
        shown = at.backend.full([1] * len(frame), index, NUMPY._index, None)
    counted = at.backend.elementwise("add", shown, sizes) if isinstance(index, int) and index < 0 else shown
    inside = at.backend.elementwise("and_", counted >= 0, at.backend.elementwise("lt", counted, sizes))
    at.require(
        inside if mask is None else at.backend.where(at.align(mask, frame), inside, True),
        frame,
        "an index is outside its sequence",
        _remedy(op),
        shown=(shown, sizes),
        explain=lambda where, index, size: (
            f"the index {index}{where} is outside its sequence, which has {size} positions along {describe([axis])}"
        ),
        error=IndexError,
    )
