"""apply: the way from a Tensor to a raw function and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ._backend import Raw
from ._dim import Dim
from ._dims import check_closed, check_dims, check_has, depends_on, describe, extents, has_padding, volume, without
from ._dtypes import FLOAT_MAX, INT_RANGE
from ._place import Place, place
from ._tensor import Tensor, check_tensor, make, take_in

_OP = "apply"


def apply(
    fn: Callable[[Raw], Raw], x: Tensor, *, in_dims: Dim | Sequence[Dim] = (), out_dims: Dim | Sequence[Dim] = ()
) -> Tensor:
    """Call a raw function or layer once: it gets ``[N, *in_dims]``, and must return ``[N, *out_dims]``.

    The other Dims are folded into N, and come first in the result. ``fn`` must treat the N rows independently,
    since some may be padding: pack first for batch normalisation. Padding along ``in_dims`` is zero. Where a
    gradient may be recorded, or ``x`` holds integers, rows of padding repeat a valid row, so that they are as safe
    for ``fn`` as real data.

    >>> x = rfx.from_list([[[1.0, 2.0], [3.0, 4.0]], [[5.0, 6.0]]])
    >>> apply(lambda rows: rows.sum(-1), x, in_dims=[x.feature_dim]).to_list()
    [[3.0, 7.0], [11.0]]
    """
    inner, produced = check_dims(_OP, in_dims), check_dims(_OP, out_dims)
    check_has(_OP, "x", check_tensor(_OP, "x", x)._dims, inner)
    folded = without(x._dims, inner)
    dims = check_dims(_OP, folded + produced)
    check_closed(_OP, dims)
    at = place(_OP, [x], produced)
    raw = at.masked(at.align(x, folded + inner), folded + inner, None, inner)
    if has_padding(folded) and (x._dtype in INT_RANGE or at.backend.gradients_enabled()):
        raw = _repeat_a_valid_row(at, raw, folded, inner)
    raw, backend = take_in(f"{_OP}: the result of fn", fn(at.backend.reshape(raw, [volume(folded), *extents(inner)])))
    at = place(_OP, [make(raw, (), backend, x._dtype)], dims)
    shape, wanted = backend.shape(raw), [volume(folded), *extents(produced)]
    fits = [at.backend.decide(size == extent) for size, extent in zip(shape, wanted)]
    if len(shape) != len(wanted) or any(fit is False for fit in fits):
        raise ValueError(
            f"{_OP}: fn returned the shape {tuple(shape)}, but out_dims {describe(produced)} needs {tuple(wanted)}. "
            "Name each axis after the first in out_dims."
        )
    for fit, size, extent in zip(fits, shape, wanted):
        if fit is None:
            at.backend.check(size == extent, f"{_OP}: fn returned another shape than out_dims needs.")
    raw = at.backend.reshape(at.backend.convert(raw, at.like), extents(dims))
    feature = x._feature if x._feature in dims else produced[-1] if produced and x._feature is not None else None
    return make(raw, dims, at.backend, at.backend.dtype(raw), None, None, feature)


def _repeat_a_valid_row(at: Place, raw: Raw, folded: tuple[Dim, ...], inner: tuple[Dim, ...]) -> Raw:
    """No constant is safe for every function: 0 breaks a logarithm, and its infinity makes a weight's gradient NaN."""
    if any(depends_on(dim, inner) for dim in folded):
        return at.masked(raw, folded + inner, None)
    backend, count = at.backend, volume(folded)
    rows = backend.reshape(raw, [count, volume(inner)])
    valid = backend.reshape(at.expand(at.valid(folded), folded), [count, 1])
    first = backend.reduce(
        "min", backend.where(valid, backend.reshape(backend.arange(count, at.like), [count, 1]), 2**62), 0, 2**62
    )
    fill = 1 if backend.dtype(rows) in FLOAT_MAX else None  # with no valid row at all, the likeliest to be safe
    spare = backend.take_rows(backend.stop_gradient(rows), backend.where(first < 2**62, first, -1), True, fill)
    return backend.where(valid, rows, spare)
