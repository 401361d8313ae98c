"""repeat: each entry several times."""

from __future__ import annotations

from typing import Any

from ..._backends import Size
from ..._backends.dtypes import FAR, INT_RANGE
from ..._core.call import Call
from ..._core.dim import MAX_EXTENT, Dim, as_size, sized_dim
from ..._core.recipes import recipe
from ..._core.site import Site, site_of
from ..._core.structure import check_dims, check_has, check_one_time_dim, extents, union, volume, without
from ..._core.tensor import Tensor, check_tensor
from ..._engines.plans import CLIP
from ..._engines.rules import Rule
from ..sequence.derive import as_count, chosen_name, derived, new_name, over_out_dim
from .gather import as_integers, check_moves_along, taken

_OP = "repeat"


def repeat(
    x: Tensor,
    *,
    axis: Dim,
    repeats: Tensor | int,
    capacity: int | None = None,
    name: str | None = None,
    out_dim: Dim | None = None,
) -> tuple[Tensor, Dim]:
    """Repeat each entry, as for upsampling by durations: `[B, T, F] -> [B, U, F]`. Returns the Tensor and its new Dim.

    `repeats` is an int, or an integer Tensor whose padding is ignored. With a Tensor, the padded length depends on the
    values unless you give `capacity` or `out_dim`.

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> rfx.repeat(x, axis=x.dim("time"), repeats=x % 3)[0].to_list()
    [[1, 2, 2], [4]]
    """
    repeats = as_integers(_OP, "repeats", repeats)
    site, outer, others, default = _recipe(x, axis, repeats)
    name, call = chosen_name(_OP, name, out_dim, default, others), Call(_OP, site)
    at, capacity = call.for_indices(), None if capacity is None else as_size(_OP, "capacity", capacity)[0]
    if isinstance(repeats, Tensor):
        counts = _counts(at, repeats, (*outer, axis))
        totals = at.tensor(call.engine.bring(_totals(at, counts, len(outer))), outer)
        if capacity is None and out_dim is not None:
            capacity = _room_in(at, out_dim, counts, outer)
        dim = sized_dim(_OP, totals._like(totals._raw, outer, call.backend), name, capacity)
        call.check_size((*others, dim), x._dtype)
        index = _owners(at, counts, outer, axis, dim)
    else:
        times = as_count(_OP, "repeats", repeats)
        dim = derived(_OP, axis, name, Rule(times))
        dim = dim if capacity is None else sized_dim(_OP, dim.get_size_tensor(), name, capacity)
        call.check_size((*others, dim), x._dtype)
        index = at.tensor(
            at.backend.elementwise("floordiv", at.backend.arange(dim._extent, at.device), times or 1), [dim]
        )
    return over_out_dim(_OP, taken(_OP, x, index, axis, CLIP), dim, out_dim)


@recipe
def _recipe(x: Tensor, axis: Dim, repeats: Tensor | int) -> tuple[Site, tuple[Dim, ...], tuple[Dim, ...], str | None]:
    check_has(_OP, "x", check_tensor(_OP, "x", x)._dims, check_dims(_OP, [axis]))
    tensors = [repeats] if isinstance(repeats, Tensor) else []
    for y in tensors:
        check_one_time_dim(_OP, "repeats", y._dims, x._dims, [axis])
    outer = without(check_dims(_OP, union(axis._deps, *[y._dims for y in tensors])), [axis])
    check_moves_along(_OP, x, axis, outer)
    dims = union(x._dims, outer)
    return site_of(_OP, [x, *tensors]), outer, without(dims, [axis]), new_name(axis, dims)


def _counts(at: Call, repeats: Tensor, dims: tuple[Dim, ...]) -> Any:
    """The repeats over ``dims``: 0 in the padding, and none so large that their sum wraps around."""
    counts = at.masked(at.expand(at.arrange(at.index(repeats), repeats._dims, dims), dims), dims, 0)
    problem = "a number of repeats is negative"
    at.require(
        counts >= 0, dims, problem, "Pass 0 or more.", shown=[counts], explain=lambda where, n: f"{problem}{where}: {n}"
    )
    limit = min(MAX_EXTENT + 1, INT_RANGE[at.backend._index][1])
    return at.backend.elementwise("minimum", at.backend.elementwise("maximum", counts, 0), limit)


def _room_in(at: Call, out_dim: Dim, counts: Any, outer: tuple[Dim, ...]) -> Size:
    fits = at.backend.elementwise("le", _totals(at, counts, len(outer)), out_dim._extent)
    at.require(
        fits, outer, "the sizes of the result and of out_dim differ", "Pass the sum of the repeats as its sizes."
    )
    return out_dim._extent


def _totals(at: Call, counts: Any, axis: int) -> Any:
    """In 32 bits even their sum may wrap around. Then it stays above every capacity."""
    backend = at.backend
    totals = backend.reduce("sum", counts, axis, 0)
    if backend._index != "int32":
        return totals
    roughly = backend.reduce("sum", backend.cast(counts, "float32"), axis, 0)
    return backend.where(roughly < 1.5 * FAR, totals, INT_RANGE["int32"][1])


def _owners(at: Call, counts: Any, outer: tuple[Dim, ...], axis: Dim, dim: Dim) -> Tensor:
    """For each position along ``dim``, its entry along ``axis``: that is how many entries have ended before it."""
    backend, lines, width = at.backend, volume(outer), dim._extent
    ends = backend.elementwise("minimum", backend.cumsum(backend.reshape(counts, [lines, axis._extent]), 1), width)
    ends = ends + backend.reshape(backend.arange(lines, at.device), [lines, 1]) * (width + 1)
    ones = backend.full([lines * axis._extent, 1], 1, backend._index, at.device)
    marks = backend.scatter_rows("sum", ones, backend.reshape(ends, [lines * axis._extent]), lines * (width + 1), 0)
    owners = backend.cumsum(backend.narrow(backend.reshape(marks, [lines, width + 1]), 1, width), 1)
    return at.tensor(backend.reshape(owners, extents((*outer, dim))), (*outer, dim))
