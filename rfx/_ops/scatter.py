"""scatter: the inverse of gather, and a reduction by index."""

from __future__ import annotations

from collections.abc import Sequence

from .._backends.dtypes import reduced_dtype
from .._core.dim import Dim
from .._core.frames import masked
from .._core.placement import Site, check_volume, engine_at, site_of
from .._core.recipes import recipe
from .._core.structure import axes_of, check_closed, check_dims, check_has, union, without
from .._core.tensor import Tensor, check_tensor, make
from .._engines import gradients
from .._engines.lines import STRICT, Axes, Refused, arranged
from .carry import carried_by, feature_among
from .gather import Indexing, as_integers, explain_refusal, indexing_of, pick

_OP = "scatter"


def scatter(x: Tensor, *, indices: Tensor, indices_dim: Dim | Sequence[Dim], out_dim: Dim, mode: str = "sum") -> Tensor:
    """Send each entry along ``indices_dim`` to its index in ``out_dim``: ``[B, I, F]`` and ``[B, I] -> [B, T, F]``.

    Entries that meet are combined by ``mode``: sum, mean, max, min or logsumexp. A position that gets none is like
    an empty sequence in the reduction of that name. Padding is not sent. An index outside its own sequence of
    ``out_dim`` is an IndexError.

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> scatter(x, indices=x % 2, indices_dim=x.dim("time"), out_dim=rfx.Dim(2, name="parity")).to_list()
    [[2, 4], [4, 0]]
    """
    site, indexing, axes, order, dims, dtype, feature, carried = _recipe(x, indices, indices_dim, out_dim, mode)
    engine = engine_at(site)
    check_volume(_OP, engine, dims, dtype)
    raw = engine.bring((masked(_OP, x, None, carried) if carried else x)._raw)
    try:
        raw = gradients.scatter(engine, mode, pick(_OP, engine, indexing, indices, STRICT), raw, axes)
    except Refused:
        explain_refusal(_OP, indices, out_dim)
        raise
    return make(arranged(engine.backend, raw, order), dims, engine.backend, dtype, None, None, feature)


@recipe
def _recipe(
    x: Tensor, indices: Tensor, indices_dim: Dim | Sequence[Dim], out_dim: Dim, mode: str
) -> tuple[Site, Indexing, Axes, Axes, tuple[Dim, ...], str, Dim | None, tuple[Dim, ...]]:
    check_tensor(_OP, "x", x)
    as_integers(_OP, "indices", check_tensor(_OP, "indices", indices))
    sent = check_dims(_OP, indices_dim)
    check_dims(_OP, [out_dim])
    have = check_dims(_OP, union(x._dims, indices._dims, out_dim._deps))
    check_has(_OP, "indices", indices._dims, sent)
    split = min([have.index(dim) for dim in sent], default=len(have))
    dims = check_dims(_OP, (*have[:split], out_dim, *without(have[split:], sent)))
    check_closed(_OP, dims)
    frame = tuple([dim for dim in have if dim in indices._dims or dim in out_dim._deps])
    batch, rest = without(frame, sent), without(x._dims, frame)
    sent = without(frame, batch)
    return (
        site_of(_OP, [x, indices], [out_dim]),
        indexing_of(_OP, indices, batch, out_dim, sent),
        axes_of(x._dims, batch + sent + rest),
        axes_of((*batch, out_dim, *rest), dims),
        dims,
        reduced_dtype(_OP, mode, x._dtype),
        feature_among(x, rest),
        carried_by(x, frame),
    )
