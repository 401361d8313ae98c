"""Tensors made from Dims, and ops that change which Dims describe an array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._core.call import Call, call_at, call_nearest
from ..._core.dim import Dim, full_dim, trusted_dim
from ..._core.like import Like
from ..._core.padding import drop_padding_gradient
from ..._core.recipes import recipe
from ..._core.row_order import check_order, order_of, remember_order
from ..._core.site import Site, site_of
from ..._core.sizes import mapped_dim
from ..._core.structure import (
    check_closed,
    check_dims,
    check_has,
    depends_on,
    describe,
    extents,
    fresh_name,
    has_padding,
    outer_first,
    union,
    volume,
    without,
)
from ..._core.tensor import Tensor, check_tensor, make
from ..._core.totals import most_positions, remember_total
from ..carry import Carrier, carried_by, resize


@recipe
def _over_recipe(op: str, dims: Any) -> tuple[Site, tuple[Dim, ...]]:
    dims = check_dims(op, dims)
    dims = check_dims(op, without(outer_first(dims), dims) + dims)
    return site_of(op, [], dims), dims


def _over(op: str, dims: Any, like: Any) -> tuple[Call, tuple[Dim, ...]]:
    """Where a Tensor over these Dims belongs, and its Dims: first come those that their sizes depend on."""
    site, dims = _over_recipe(op, dims)
    call = Call(op, site, dims, "int64")
    return call if like is None else Like(op, like), dims


def range_over_dim(dim: Dim, *, like: Any = None) -> Tensor:
    """The positions 0, 1, 2, ... in each sequence: `T -> [B, T]`.

    They are int64, with `dim` as their `sparse_dim`. The Dims that the lengths vary along come first, outermost first.

    >>> rfx.range_over_dim(rfx.from_list([[7, 7, 7], [7]]).dim("time")).to_list()
    [[0, 1, 2], [0]]
    """
    at, dims = _over("range_over_dim", [dim], like)
    return make(
        at.expand(at.backend.arange(dim._extent, at.device), dims), dims, at.backend, at.backend._index, sparse=dim
    )


def sequence_mask(dims: Dim | Sequence[Dim], *, like: Any = None) -> Tensor:
    """The mask that is True at the valid positions of one Dim or several, and False in the padding: `T -> [B, T]`.

    Any further Dims that the lengths vary along come first, outermost first.

    >>> rfx.sequence_mask(rfx.from_list([[7, 7], [7]]).dims).raw_tensor.tolist()
    [[True, True], [True, False]]
    """
    at, dims = _over("sequence_mask", dims, like)
    valid = at.valid(dims)
    return at.tensor(at.full(dims, True, "bool") if valid is None else at.expand(valid, dims), dims, "bool")


def check_same_sizes(op: str, a: Dim, b: Dim, remedy: str) -> None:
    if a._static and b._static and a._extent == b._extent:
        return
    frame = union(a._deps, b._deps)
    at = call_nearest(op, [], [a, b, *frame])
    if not (a._padded or b._padded) and at.backend.decide(at.backend._equal(a._extent, b._extent)) is False:
        raise ValueError(f"{op}: the sizes of {describe([a])} and {describe([b])} differ. {remedy}")
    first, second = at.sizes(a, frame), at.sizes(b, frame)
    at.require(
        at.backend.elementwise("eq", first, second),
        frame,
        f"the sizes of '{a._name}' and '{b._name}' differ",
        remedy,
        shown=(first, second),
        explain=lambda where, m, n: f"the sizes of {describe([a])} and {describe([b])} differ{where}: {m} and {n}",
    )


def redescribed(op: str, x: Tensor, old: tuple[Dim, ...], new: tuple[Dim, ...], flat: Dim) -> Tensor:
    """Put ``new`` in the place of ``old``. Both describe one flat axis of equal sizes, with the extent of ``flat``."""

    def move(x: Tensor, carrier: Carrier, places: tuple[Any, ...] | None = None) -> Tensor:
        site, before, after, feature, following = places or _places(op, x, old, new)
        given, dims, wanted = before + old + after, before + new + after, volume(new)
        call = Call(op, site, dims, x._dtype)
        backend, raw = call.backend, call.raw(x) if x._dims == given else call.expand(call.align(x, given), given)
        if not backend.decide(flat._extent == wanted):
            between = (*before, flat, *after)
            raw = resize(call, backend.reshape(raw, extents(between)), between, len(before), wanted)
        y = call.moved(x, backend.reshape(raw, extents(dims)), dims, feature)
        return carrier.mend(y, following, None) if following else y

    def keep_extent(dim: Dim, sizes: Tensor) -> Dim:
        moved = trusted_dim(dim._name, sizes, dim._extent, dim._capped)
        same_lines = len(sizes._dims) == len(dim._deps) and len(old) == len(new) == 1
        return remember_order(remember_total(moved, dim._total if same_lines else None), dim._order)

    places = _checked_places(op, x, old, new)
    return drop_padding_gradient(op, move(x, Carrier(op, old, move, keep_extent), places))


@recipe
def _checked_places(op: str, x: Tensor, old: tuple[Dim, ...], new: tuple[Dim, ...]) -> tuple[Any, ...]:
    staying = without(x._dims, old)
    check_dims(op, staying + new)
    check_closed(op, (*[dim for dim in staying if not depends_on(dim, old)], *new))
    return _places(op, x, old, new)


def _places(op: str, x: Tensor, old: tuple[Dim, ...], new: tuple[Dim, ...]) -> tuple[Any, ...]:
    """The Dims before and after the flat axis, the feature Dim, and the Dims whose sizes must move with the values."""
    have = union(x._dims, *[dim._deps for dim in (*old, *new)], old)  # the sizes of a Dim may lack some
    split, carried = min([have.index(dim) for dim in old]), carried_by(x, old)
    feature = new[-1] if x._feature in old else x._feature
    following = carried if any([depends_on(dim, old) for dim in carried]) else ()
    return site_of(op, [x], [*old, *new]), have[:split], without(have[split:], old), feature, following


def replace_dim(x: Tensor, *, in_dim: Dim, out_dim: Dim | str) -> tuple[Tensor, Dim]:
    """Give an axis another Dim of the same lengths. Returns the Tensor and that Dim.

    Use it to combine two Tensors that each have their own time Dim. Lengths that differ are a ValueError. A string as
    `out_dim` makes a copy of `in_dim` with that name, so that one Tensor can have both, as attention weights do. The
    padding stays as it is.

    >>> x = rfx.from_list([[1, 2], [3]])
    >>> y = rfx.from_list([[10, 20], [30]], batch=x.dim("batch"))
    >>> (x + rfx.replace_dim(y, in_dim=y.dim("time"), out_dim=x.dim("time"))[0]).to_list()
    [[11, 22], [33]]
    """
    op = "replace_dim"
    check_has(op, "x", check_tensor(op, "x", x)._dims, check_dims(op, [in_dim]))
    if isinstance(out_dim, str):
        out_dim = remember_order(_scaled(op, in_dim, (), out_dim), in_dim._order)
    elif check_dims(op, [out_dim]) == (in_dim,):
        return x, out_dim
    else:
        check_order(op, in_dim, out_dim._order)
        check_same_sizes(op, in_dim, out_dim, "Only a Dim of the same sizes can stand for another.")
    return redescribed(op, x, (in_dim,), (out_dim,), in_dim), out_dim


def _scaled(op: str, outer: Dim, inner: Sequence[Dim], name: str | None) -> Dim:
    """The Dim of the flat axis ``[outer, *inner]``, whose padding is all at its end."""
    if has_padding(inner) or any(dim in outer._deps for dim in inner):
        raise ValueError(
            f"{op}: one axis for {describe([outer, *inner])} would have padding among its valid positions. "
            "Use pack_padded and pad_packed, which remove and restore it."
        )
    dims = [outer, *inner]
    if all([dim._static for dim in dims]):
        return Dim(volume(dims), name=name)
    call = call_at(op, [], dims)
    if not outer._padded:
        return full_dim(name, volume(dims), call.backend, all([dim._capped or dim._static for dim in dims]))
    dim = mapped_dim(call, outer, lambda backend, sizes: sizes * volume(inner), name, volume(dims))
    return remember_total(dim, most_positions([*outer._deps, *dims]))


def merge_dims(x: Tensor, *, dims: Sequence[Dim]) -> tuple[Tensor, Dim]:
    """Make one axis of several: `[B, T, H, F] -> [B, T, H*F]`. Returns the Tensor and its new Dim.

    The first of `dims` varies slowest, and only that one may have padding. To merge any others, such as batch and time,
    use `pack_padded`. The new Dim stands where the earliest of the old ones stood.

    >>> x = rfx.from_list([[[1, 2], [3, 4]], [[5, 6]]])
    >>> rfx.merge_dims(x, dims=x.dims[1:])[0].to_list()
    [[1, 2, 3, 4], [5, 6]]
    """
    op = "merge_dims"
    merged = _some(op, dims)
    check_has(op, "x", check_tensor(op, "x", x)._dims, merged)
    names = [dim._name for dim in merged if dim._name is not None]
    name = fresh_name("*".join(names), without(x._dims, merged)) if len(names) == len(merged) else None
    dim = remember_order(_scaled(op, merged[0], merged[1:], name), merged[0]._order)
    return redescribed(op, x, merged, (dim,), dim), dim


def split_dims(x: Tensor, *, axis: Dim, dims: Sequence[Dim]) -> Tensor:
    """Undo `merge_dims`: `[B, T, H*F] -> [B, T, H, F]`.

    The sizes of `dims` must multiply to that of `axis`, and only the first of them may have padding.

    >>> x = rfx.from_list([[[1, 2], [3, 4]], [[5, 6]]])
    >>> merged, axis = rfx.merge_dims(x, dims=x.dims[1:])
    >>> rfx.split_dims(merged, axis=axis, dims=x.dims[1:]).to_list()
    [[[1, 2], [3, 4]], [[5, 6]]]
    """
    op = "split_dims"
    parts = _some(op, dims)
    check_has(op, "x", check_tensor(op, "x", x)._dims, check_dims(op, [axis]))
    whole = _scaled(op, parts[0], parts[1:], "*".join([dim._name or "_" for dim in parts]))
    check_order(op, axis, parts[0]._order or order_of(parts, False))
    check_same_sizes(op, axis, whole, "Pass Dims whose sizes multiply to that of the axis.")
    return redescribed(op, x, (axis,), parts, axis)


def _some(op: str, dims: Sequence[Dim]) -> tuple[Dim, ...]:
    checked = check_dims(op, dims)
    if not checked:
        raise ValueError(f"{op}: dims is empty. Pass at least one Dim.")
    return checked
