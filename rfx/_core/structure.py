"""Lists of Dims: checks of their structure, and set operations that keep their order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .._backends import Size
from .._engines.axes import Axes
from .dim import Dim, scope

MAX_RANK = 16


def check_dims(op: str, dims: Dim | Iterable[Dim]) -> tuple[Dim, ...]:
    """An ordered list of Dims as a tuple, if no Dim and no name occurs twice."""
    if not isinstance(dims, (list, tuple)):
        if isinstance(dims, Dim):
            return (dims,)
        if isinstance(dims, (set, frozenset, str)) or not isinstance(dims, Iterable):
            raise TypeError(f"{op}: expected a Dim or an ordered list of Dims, got {dims!r}.")
    dims = tuple(dims)
    if len(dims) > MAX_RANK:
        raise ValueError(f"{op}: {len(dims)} Dims are more than the limit of {MAX_RANK}. Merge some with merge_dims.")
    for i, dim in enumerate(dims):
        if not isinstance(dim, Dim):
            raise TypeError(f"{op}: expected a Dim, got {dim!r}. Axes are named by Dims, as in x.dim('time').")
        for other in dims[:i]:
            if other is dim or (other._name == dim._name and dim._name is not None):
                raise _twice(op, other, dim)
    return dims


def _twice(op: str, a: Dim, b: Dim) -> ValueError:
    if a == b:
        return ValueError(f"{op}: the Dim {describe([a])} occurs twice. Give each axis its own Dim.")
    if a._static and b._static and (a._extent == 1) != (b._extent == 1):
        return ValueError(
            f"{op}: two different Dims share the name {a._name!r}: {describe([a, b])}. A Dim of size 1 is not "
            "broadcast, so drop it with rfx.reduce_sum. To keep both, rename one with rfx.replace_dim."
        )
    return ValueError(
        f"{op}: two different Dims share the name {a._name!r}: {describe([a, b])}. "
        "Wrap arrays of one batch with the same Dims, as by batch= or dims=. "
        "To make one axis of the two, or to rename one, use rfx.replace_dim."
    )


def check_not_captured(op: str, dims: Iterable[Dim]) -> None:
    """A graph would keep the sizes of a dynamic Dim from outside as constants."""
    if scope.current is not None:
        for dim in dims:
            if not dim._static and dim._scope != scope.current:
                raise ValueError(
                    f"{op}: the dynamic Dim {dim._name!r} is captured from outside the compiled function. Pass it as "
                    "an argument (alone, or in a Tensor, tuple, list, dict or dataclass), or take it from one: x.dim()."
                )


def check_comparable(a: Dim, b: Dim) -> None:
    """Inside a compiled function the arguments' Dims are stand-ins, which equal no Dim from outside by identity."""
    check_not_captured("Dim", (a, b))
    if a._static and b._static and a._name is None and b._name is None and a._extent == b._extent:
        raise ValueError(
            f"Dim: the unnamed Dim {describe([a])} is captured from outside the compiled function, where it cannot be "
            "told from an argument's. Give it a name, or pass it as an argument."
        )


def check_closed(op: str, dims: Sequence[Dim]) -> None:
    """A Tensor that has a Dim also has the Dims on which its sizes depend."""
    for dim in dims:
        for dep in dim._deps:
            if dep not in dims:
                raise ValueError(
                    f"{op}: the sizes of {describe([dim])} depend on {describe([dep])}, which is not among the "
                    f"resulting Dims {describe(dims)}. Keep both or neither."
                )


def check_has(
    op: str, what: str, dims: Sequence[Dim], wanted: Sequence[Dim], remedy: str = "Pass one of its Dims."
) -> None:
    for dim in wanted:
        if dim not in dims:
            remedy = "It has another Dim of that name: see rfx.replace_dim." if has_namesake(dims, dim) else remedy
            raise ValueError(f"{op}: {what} has the Dims {describe(dims)}, but not {describe([dim])}. {remedy}")


def check_one_time_dim(
    op: str, what: str, dims: Sequence[Dim], others: Sequence[Dim], along: Sequence[Dim], *, remedy: str = ""
) -> None:
    """An operand may lack the op's axis. But a Dim with lengths in its place, which ``others`` lack, is a mistake."""
    lacking = [dim for dim in without(along, dims) if dim._deps]
    own = [dim for dim in without(dims, others) if dim._deps]
    if lacking and own:
        raise ValueError(
            f"{op}: {what} has {describe(own)} in place of {describe(lacking)}, so each position of one would meet all "
            f"of the other. If these are one axis, share its Dim by collate's time_dims= or replace_dim.{remedy}"
        )


def axes_of(have: Sequence[Dim], wanted: Sequence[Dim]) -> Axes:
    """How an engine is to arrange an array over ``have``, so that it has an axis for each of ``wanted``."""
    axes = tuple([have.index(dim) if dim in have else -1 for dim in wanted])
    return None if axes == tuple(range(len(have))) else axes


def describe(dims: Iterable[Dim]) -> str:
    """Dims as errors show them, without reading a value: ``(batch=2, time<=3)``."""
    parts = []
    for dim in dims:
        extent = dim._extent if isinstance(dim._extent, int) else "?"
        parts.append(f"{dim._name or '_'}{'<=' if dim._padded else '='}{extent}")
    return f"({', '.join(parts)})"


def fresh_name(name: str, dims: Iterable[Dim]) -> str:
    taken = {dim._name for dim in dims}
    candidate, count = name, 1
    while candidate in taken:
        count += 1
        candidate = f"{name}{count}"
    return candidate


def has_namesake(dims: Sequence[Dim], dim: Dim) -> bool:
    """Whether the Dim, or another of its name, is among them."""
    return dim in dims or (dim._name is not None and dim._name in [other._name for other in dims])


def has_padding(dims: Iterable[Dim]) -> bool:
    for dim in dims:
        if dim._padded:
            return True
    return False


def depends_on(dim: Dim, dims: Sequence[Dim]) -> bool:
    return any(dep in dims for dep in dim._deps)


def extents(dims: Iterable[Dim]) -> list[Size]:
    return [dim._extent for dim in dims]


def volume(dims: Iterable[Dim]) -> Size:
    size = 1
    for dim in dims:
        size = size * dim._extent
    return size


def union(*groups: Iterable[Dim]) -> tuple[Dim, ...]:
    """The Dims of all groups, in the order of their first appearance."""
    result: list[Dim] = []
    for group in groups:
        for dim in group:
            if dim not in result:
                result.append(dim)
    return tuple(result)


def without(dims: Iterable[Dim], removed: Sequence[Dim]) -> tuple[Dim, ...]:
    return tuple([dim for dim in dims if dim not in removed])


def outer_first(dims: Sequence[Dim]) -> tuple[Dim, ...]:
    """The Dims and all that their sizes depend on, each after those that it depends on."""
    return union(*[(*outer_first(dim._deps), dim) for dim in dims])
