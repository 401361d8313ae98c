"""scatter: the inverse of gather, and a reduction by index."""

from __future__ import annotations

from collections.abc import Sequence

from ._backend import Number, Raw
from ._dim import Dim
from ._dims import check_closed, check_dims, check_has, check_volume, extents, union, volume, without
from ._gather import as_integers, check_range, integers
from ._place import Place, place
from ._reduce import reduce_values
from ._tensor import Tensor, check_tensor, make


def scatter(x: Tensor, *, indices: Tensor, indices_dim: Dim | Sequence[Dim], out_dim: Dim, mode: str = "sum") -> Tensor:
    """Send each entry along ``indices_dim`` to its index in ``out_dim``: ``[B, I, F]`` and ``[B, I] -> [B, T, F]``.

    Entries that meet are combined by ``mode``: sum, mean, max, min or logsumexp. A position that gets none is like
    an empty sequence in the reduction of that name. Padding is not sent. An index outside its own sequence of
    ``out_dim`` is an IndexError.

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> scatter(x, indices=x % 2, indices_dim=x.dim("time"), out_dim=rfx.Dim(2, name="parity")).to_list()
    [[2, 4], [4, 0]]
    """
    op = "scatter"
    check_tensor(op, "x", x)
    as_integers(op, "indices", check_tensor(op, "indices", indices))
    sent = check_dims(op, indices_dim)
    check_dims(op, [out_dim])
    have = check_dims(op, union(x._dims, indices._dims, out_dim._deps))
    check_has(op, "indices", indices._dims, sent)
    split = min([have.index(dim) for dim in sent], default=len(have))
    dims = check_dims(op, (*have[:split], out_dim, *without(have[split:], sent)))
    check_closed(op, dims)
    check_volume(op, dims, x._dtype)
    frame = tuple([dim for dim in have if dim in indices._dims or dim in out_dim._deps])
    batch, at = without(frame, sent), place(op, [x, indices], [out_dim])
    index = integers(at, indices, frame)
    index = check_range(op, at, index, index, out_dim, frame)
    line = at.arrange(at.backend.reshape(at.backend.arange(volume(batch), at.like), extents(batch)), batch, frame)
    flat = at.backend.where(index >= 0, at.backend.elementwise("add", index, line * out_dim._extent), -1)
    return reduce_into(op, at, mode, x, at.masked(flat, frame, -1), frame, (*batch, out_dim)).copy_transpose(dims)


def reduce_into(
    op: str, at: Place, mode: str, x: Tensor, index: Raw, frame: tuple[Dim, ...], into: tuple[Dim, ...]
) -> Tensor:
    """``[frame..., rest...] -> [into..., rest...]``: each position of ``frame`` names a flat one of ``into``, or -1."""
    backend, rest, size = at.backend, without(x._dims, frame), volume(into)
    dims, matrix = frame + rest, [volume(frame), volume(rest)]
    index = backend.reshape(at.expand(index, frame), matrix[:1])
    spilled = backend.where(index >= 0, index, backend.full((), size, "int64", at.like))  # to one spare row

    def mask(raw: Raw, fill: Number) -> Raw:
        return backend.reshape(at.expand(at.masked(raw, dims, fill), dims), matrix)

    def combine(mode: str, rows: Raw, start: Number) -> Raw:
        return backend.scatter_rows(mode, rows, spilled, size + 1, start)

    raw, dtype = reduce_values(
        op,
        backend,
        mode,
        at.align(x, dims),
        x._dtype,
        mask,
        combine,
        lambda rows: backend.take_rows(rows, spilled, False, None),
        lambda: combine("sum", backend.full([matrix[0], 1], 1, "int64", at.like), 0),
    )
    raw = backend.reshape(backend.narrow(raw, 0, size), extents(into + rest))
    return make(raw, into + rest, backend, dtype, None, None, x._feature if x._feature in rest else None)
