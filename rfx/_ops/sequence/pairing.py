"""Joining batches whose Dims with lengths differ: each such Dim pairs with one of every other source."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..._core.call import call_at
from ..._core.dim import Dim, full_dim, trusted_dim
from ..._core.padding import drop_padding_gradient, masked
from ..._core.structure import check_dims, depends_on, describe, has_padding, outer_first, union, without
from ..._core.tensor import Tensor, make
from ..._engines.rules import larger
from ..carry import with_dims
from ..shape.dims import check_same_sizes


def own_dims(sources: Sequence[Tensor], axes: Sequence[Dim | None]) -> list[tuple[Dim, ...]]:
    """For each source, outermost first, the dynamic Dims that some other lacks or that vary along its axis."""
    shared = [dim for dim in sources[0]._dims if all([dim in x._dims for x in sources])]
    return [
        tuple(
            [
                dim
                for dim in outer_first(x._dims)
                if not dim._static and dim is not axis
                if dim not in shared or (axis is not None and depends_on(dim, [axis]))
            ]
        )
        for x, axis in zip(sources, axes)
    ]


def paired(
    op: str,
    sources: Sequence[Tensor],
    owns: Sequence[tuple[Dim, ...]],
    axes: Sequence[Dim | None],
    join: Callable[[list[Tensor]], tuple[Tensor, Dim]],
) -> tuple[Tensor, Dim]:
    """``join(sources)``, with each pair of Dims as one axis without padding. Then their sizes are joined likewise."""
    owns = [_in_the_order_of(op, own, owns[0]) for own in owns]
    at, common = call_at(op, sources), []
    for group in zip(*owns):
        if not has_padding(group):  # such as the batch of each source, which then is the first one's
            for dim in group[1:]:
                check_same_sizes(op, group[0], dim, "Only Dims with lengths may differ. Join batches with concat.")
            common.append(group[0])
            continue
        extent = group[0]._extent
        for dim in group[1:]:
            extent = larger(extent, dim._extent)
        common.append(full_dim(group[0]._name, extent, at.backend, True))
    y, joined = join([with_dims(op, x, own, common) for x, own in zip(sources, owns)])
    new: list[Dim] = []
    for group, wide in zip(zip(*owns), common):
        if not has_padding(group):
            new.append(wide)
            continue
        deps = union(*[[_standing_for(dep, own, common) for dep in dim._deps] for dim, own in zip(group, owns)])
        deps, sizes = without(deps, [axis for axis in axes if axis is not None]), []
        for dim, own, axis in zip(group, owns, axes):
            size = with_dims(op, masked(op, at.tensor(at.sizes(dim, dim._deps), dim._deps), None), own, common)
            dims = check_dims(op, deps if axis is None else (*deps, axis))
            sizes.append(at.tensor(at.expand(at.align(size, dims), dims), dims))
        size, again = join(sizes)
        size = relabelled(size, [again, *common], [joined, *new])
        new.append(trusted_dim(wide._name, size, wide._extent, any([dim._capped for dim in group])))
    return drop_padding_gradient(op, relabelled(y, common, new)), joined


def _standing_for(dim: Dim, old: Sequence[Dim], new: Sequence[Dim]) -> Dim:
    return new[old.index(dim)] if dim in old[: len(new)] else dim


def relabelled(x: Tensor, old: Sequence[Dim], new: Sequence[Dim]) -> Tensor:
    dims = tuple([_standing_for(dim, old, new) for dim in x._dims])
    feature = None if x._feature is None else _standing_for(x._feature, old, new)
    sparse = None if x._sparse is None else _standing_for(x._sparse, old, new)
    return make(x._raw, dims, x._backend, x._dtype, name=x._name, sparse=sparse, feature=feature)


def _in_the_order_of(op: str, own: tuple[Dim, ...], first: tuple[Dim, ...]) -> tuple[Dim, ...]:
    """Dims pair by their names, unless each source has just one."""
    names = [dim._name for dim in own]
    if len(own) == len(first) == 1:
        return own
    if len(own) != len(first) or any([dim._name is None or dim._name not in names for dim in first]):
        raise ValueError(
            f"{op}: one source has the Dims {describe(first)} and another {describe(own)}, which do not pair up. "
            "Each needs as many Dims with lengths, and where there are several, the same names: see replace_dim."
        )
    return tuple([own[names.index(dim._name)] for dim in first])
