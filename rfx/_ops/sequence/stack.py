"""stack, and split, which undoes concat."""

from __future__ import annotations

from collections.abc import Sequence

from ..._core.call import Call, call_nearest
from ..._core.dim import Dim, static_dim
from ..._core.padding import drop_padding_gradient
from ..._core.recipes import recipe
from ..._core.structure import check_dims, check_has, describe, extents, fresh_name, union, without
from ..._core.tensor import Tensor, check_tensor, make, type_name
from ..math.elementwise import Joint, joint_of
from ..math.operands import aligned, expanded, joint_dtype
from .copies import pieces
from .derive import as_count, chosen_name, new_name, over_out_dim
from .pairing import own_dims, paired


def stack(sources: Sequence[Tensor], *, name: str | None = None, out_dim: Dim | None = None) -> tuple[Tensor, Dim]:
    """Stack Tensors along a new first axis: `[B, T], [B, T] -> [2, B, T]`. Returns the Tensor and its new Dim.

    The other axes have the order of the first source that has them all. If each source has its own time Dim, the result
    has a new one, in which every sequence keeps its length. Several such Dims pair up by name. The sources may also
    each have their own batch Dim, if the sizes agree.

    >>> a = rfx.from_list([[1, 2], [3]])
    >>> rfx.stack([a, rfx.from_list([[4], [5, 6, 7]], batch=a.dim("batch"))])[0].to_list()
    [[[1, 2], [3]], [[4], [5, 6, 7]]]
    """
    op = "stack"
    if not isinstance(sources, (list, tuple)):
        raise TypeError(f"{op}: expected a list of Tensors, got {type_name(sources)}.")
    if not sources:
        raise ValueError(f"{op}: the list is empty. Pass at least one Tensor.")
    owns, others, default = _pairs_recipe(sources)
    dim = static_dim(chosen_name(op, name, out_dim, default, others), len(sources))
    if owns:
        y, _ = paired(op, sources, owns, [None] * len(sources), lambda parts: (_stacked(parts, dim), dim))
    else:
        y = drop_padding_gradient(op, _stacked(sources, dim))
    return over_out_dim(op, y, dim, out_dim)


@recipe
def _pairs_recipe(sources: Sequence[Tensor]) -> tuple[tuple[tuple[Dim, ...], ...], tuple[Dim, ...], str]:
    owns = own_dims([check_tensor("stack", "a source", x) for x in sources], [None] * len(sources))
    others = union(*[without(x._dims, own) for x, own in zip(sources, owns)], owns[0])
    return tuple(owns) if all([len(own) > 0 for own in owns]) else (), others, fresh_name("stack", union(others, *owns))


@recipe
def _recipe(sources: Sequence[Tensor]) -> tuple[Joint, str]:
    dtype, dims = joint_dtype("stack", sources), union(*[x._dims for x in sources])
    if not any([len(x._dims) == len(dims) for x in sources]):
        held = ", ".join([describe(x._dims) for x in sources])
        raise ValueError(f"stack: no source has all the Dims of the others: {held}. Only Dims with lengths may differ.")
    return joint_of("stack", sources, dtype, False), dtype


def _stacked(sources: Sequence[Tensor], dim: Dim) -> Tensor:
    (site, dims, axes, sparse, feature), dtype = _recipe(sources)
    call, shape = Call("stack", site), extents(dims)
    call.check_size(check_dims("stack", (dim, *dims)), dtype)
    backend = call.backend
    raws = [expanded(call, aligned(call, x, own, dtype), x, dims) for x, own in zip(sources, axes)]
    raws = [raw if len(x._dims) == len(dims) else backend.broadcast_to(raw, shape) for x, raw in zip(sources, raws)]
    raw = backend.concat([backend.reshape(raw, [1, *shape]) for raw in raws])
    return make(raw, (dim, *dims), backend, dtype, sparse=sparse, feature=feature)


def split(x: Tensor, *, axis: Dim, out_dims: Sequence[Dim | int]) -> tuple[Tensor, ...]:
    """Undo `concat`: `[B, T+U] -> [B, T], [B, U]`. Returns a Tensor for each of `out_dims`.

    Each of those is a Dim, or an int for a new static Dim, which parts of the same size share. Their lengths must add
    up to those of `axis`. Static parts of a static axis may be views.

    >>> a = rfx.from_list([[1, 2], [3]])
    >>> joined, time = rfx.concat((a, a.dim("time")), (9, None))
    >>> [y.to_list() for y in rfx.split(joined, axis=time, out_dims=[a.dim("time"), 1])]
    [[[1, 2], [3]], [[9], [9]]]
    """
    op = "split"
    check_has(op, "x", check_tensor(op, "x", x)._dims, check_dims(op, [axis]))
    if not isinstance(out_dims, (list, tuple)) or not out_dims:
        raise TypeError(f"{op}: out_dims must be a list with a Dim or an int for each part, got {out_dims!r}.")
    made: dict[int, Dim] = {}
    for size in [as_count(op, "a size", part) for part in out_dims if not isinstance(part, Dim)]:
        made[size] = made.get(size) or static_dim(new_name(axis, (*x._dims, *made.values())), size)
    parts = [part if isinstance(part, Dim) else made[int(part)] for part in out_dims]
    position, alike = _split_recipe(x, axis, parts)
    if not alike or sum(extents(parts)) != axis._extent:
        _check_sum(op, axis, parts)
        return pieces(op, x, axis, parts)
    x, backend, results = drop_padding_gradient(op, x), x._backend, []
    for raw, dim in zip(backend._split(x._raw, position, extents(parts)), parts):
        dims = (*x._dims[:position], dim, *x._dims[position + 1 :])
        feature = dim if x._feature is not None and x._feature == axis else x._feature
        results.append(make(raw, dims, backend, x._dtype, name=x._name, sparse=x._sparse, feature=feature))
    return tuple(results)


@recipe
def _split_recipe(x: Tensor, axis: Dim, parts: list[Dim]) -> tuple[int, bool]:
    """The number of the axis, and whether every sequence is cut at the same places, so that no row need move."""
    for dim in parts:
        check_dims("split", (*without(x._dims, [axis]), dim))
    static = all([dim._static for dim in (axis, *parts)])
    return x._dims.index(axis), static and not any([axis in dim._deps for dim in x._dims])


def _check_sum(op: str, axis: Dim, parts: Sequence[Dim]) -> None:
    if all([dim._static for dim in (axis, *parts)]) and sum(extents(parts)) != axis._extent:
        raise ValueError(
            f"{op}: the sizes of out_dims add up to {sum(extents(parts))}, not to that of {describe([axis])}."
        )
    outer = union(axis._deps, *[dim._deps for dim in parts])
    at = call_nearest(op, [], [axis, *parts, *outer])
    total, sizes = at.sizes(parts[0], outer), at.sizes(axis, outer)
    for dim in parts[1:]:
        total = total + at.sizes(dim, outer)
    problem = f"the sizes of out_dims do not add up to that of '{axis._name}'"
    at.require(
        at.backend.elementwise("eq", total, sizes),
        outer,
        problem,
        "For a part, use slice.",
        shown=(total, sizes),
        explain=lambda where, total, size: f"{problem}{where}: {total} and {size}",
    )
