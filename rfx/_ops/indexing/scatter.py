"""scatter: the inverse of gather, and a reduction by index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from ..._backends.dtypes import MODES, reduced_dtype
from ..._backends.names import Mode
from ..._core.call import Call, call_at
from ..._core.dim import Dim, full_dim
from ..._core.padding import masked
from ..._core.recipes import recipe
from ..._core.site import Site, site_of
from ..._core.structure import (
    axes_of,
    check_closed,
    check_dims,
    check_has,
    check_one_time_dim,
    extents,
    outer_first,
    union,
    volume,
    without,
)
from ..._core.tensor import Tensor, check_tensor
from ..._engines import adjoints
from ..._engines.axes import Axes, arranged
from ..._engines.plans import SKIP, STRICT, Refused
from ..carry import carried_by, feature_among
from .gather import Index, Indexing, as_integers, explain_refusal, flattened, indexing_of, not_ignored, pick, taken

_OP = "scatter"


def scatter(
    x: Tensor,
    *,
    indices: Tensor,
    indices_dim: Dim | Sequence[Dim],
    out_dim: Dim,
    mode: Mode | Literal["first"] = "sum",
    ignore_index: int | None = None,
) -> Tensor:
    """Send each entry to its index along `out_dim`, as the inverse of `gather`: `[B, U, F]` and `[B, U] -> [B, T, F]`.

    `indices_dim` is the Dim U, or a list of Dims. `out_dim` takes its place, and any Dims that only `indices` has come
    last. Padding is not sent, nor is an entry whose index is `ignore_index`. Any other index outside its sequence is an
    IndexError.

    | `mode` | Entries with the same index | A position that gets none |
    |---|---|---|
    | `"sum"`, `"mean"`, `"max"`, `"min"`, `"logsumexp"` | are combined by that reduction | is like an empty sequence |
    | `"first"` | give the earliest | is zero |

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> rfx.scatter(x, indices=x % 2, indices_dim=x.dim("time"), out_dim=rfx.Dim(2, name="parity")).to_list()
    [[2, 4], [4, 0]]
    """
    if mode != "first" and mode not in MODES:
        raise ValueError(f"{_OP}: {mode!r} is not a mode. Use one of {', '.join(MODES)}, first.")
    mask: Any = None
    if ignore_index is not None:
        mask = not_ignored(_OP, as_integers(_OP, "indices", check_tensor(_OP, "indices", indices)), ignore_index)
    if mode == "first":
        return _first(x, indices, check_dims(_OP, indices_dim), out_dim, mask)
    return sent(_OP, x, Index(indices, STRICT, mask), indices_dim, out_dim, mode=mode)


def sent(op: str, x: Tensor, index: Index, indices_dim: Any, out_dim: Dim, *, mode: str) -> Tensor:
    """``scatter`` for any op. Its indices may lack Dims, as those of ``taken`` may."""
    site, indexing, axes, order, dims, dtype, feature, carried = _recipe(
        op, mode, x, index.values, (indices_dim, out_dim)
    )
    call = Call(op, site, dims, dtype)
    raw = call.raw(masked(op, x, None, carried) if carried else x)
    try:
        raw = adjoints.scatter(call.engine, mode, pick(call, indexing, index), raw, axes)
    except Refused:
        explain_refusal(op, index, out_dim)
        raise
    return call.tensor(arranged(call.backend, raw, order), dims, dtype, feature=feature)


def _first(x: Tensor, indices: Tensor, over: tuple[Dim, ...], out_dim: Dim, mask: Tensor | None) -> Tensor:
    """Each entry sends its own number, and the least that arrives says which to take."""
    dims = _recipe(_OP, "first", x, indices, (over, out_dim))[4]
    at, flat = call_at(_OP, [indices]), volume(over)
    numbers = at.tensor(at.backend.reshape(at.backend.arange(flat, at.device), extents(over)), over)
    numbers = at.tensor(at.expand(at.align(numbers, indices._dims), indices._dims), indices._dims)
    least = sent(_OP, numbers, Index(indices, STRICT, mask), over, out_dim, mode="min")
    axis = full_dim(None, flat, at.backend)
    return taken(_OP, flattened(_OP, x, over, axis), least, axis, SKIP).copy_transpose(dims)


@recipe
def _recipe(
    op: str, mode: str, x: Tensor, indices: Any, along: tuple[Any, Dim]
) -> tuple[Site, Indexing, Axes, Axes, tuple[Dim, ...], str, Dim | None, tuple[Dim, ...]]:
    check_tensor(op, "x", x)
    as_integers(op, "indices", check_tensor(op, "indices", indices))
    over, out_dim = check_dims(op, along[0]), along[1]
    check_dims(op, [out_dim])
    have = check_dims(op, union(x._dims, indices._dims, out_dim._deps))
    check_has(op, "indices", indices._dims, over)
    check_one_time_dim(op, "x", x._dims, (*indices._dims, *out_dim._deps), over)
    split = min([have.index(dim) for dim in over], default=len(have))
    dims = check_dims(op, (*have[:split], out_dim, *without(have[split:], over)))
    check_closed(op, dims)
    frame = tuple([dim for dim in have if dim in outer_first(indices._dims) or dim in out_dim._deps])
    batch, rest = without(frame, over), without(x._dims, frame)
    over = without(frame, batch)
    return (
        site_of(op, [x, indices], [out_dim]),
        indexing_of(op, indices, batch, out_dim, over),
        axes_of(x._dims, batch + over + rest),
        axes_of((*batch, out_dim, *rest), dims),
        dims,
        x._dtype if mode == "first" else reduced_dtype(op, mode, x._dtype),
        feature_among(x, rest),
        carried_by(x, frame),
    )
