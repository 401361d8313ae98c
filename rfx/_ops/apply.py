"""apply: the way from a Tensor to a raw function and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._backends import Number, Raw
from .._backends.dtypes import FLOAT_MAX, INT_RANGE, fill_value
from .._core.dim import Dim
from .._core.frames import Frame, fenced, masked, padding_of, plan
from .._core.placement import Site, check_volume, engine_at, site_of
from .._core.recipes import recipe
from .._core.structure import axes_of, check_closed, check_dims, check_has, depends_on, describe, has_padding, without
from .._core.tensor import Tensor, check_tensor, make, take_in
from .._engines import gradients
from .._engines.choice import choose
from .._engines.interface import Engine
from .._engines.lines import Axes, arranged

_OP = "apply"


def apply(
    fn: Callable[[Raw], Raw],
    x: Tensor,
    *,
    in_dims: Dim | Sequence[Dim] = (),
    out_dims: Dim | Sequence[Dim] = (),
    pad_value: Number = 0,
) -> Tensor:
    """Call a raw function or layer once: it gets ``[N, *in_dims]``, and must return ``[N, *out_dims]``.

    The other Dims are folded into N, and come first in the result. ``fn`` must treat the N rows independently,
    since some may be padding, as is the unused tail of a capacity: for batch statistics, use :func:`moments`.
    Padding along ``in_dims`` holds ``pad_value``. Where a gradient may be recorded, or ``x`` holds integers, rows of
    padding repeat a valid row, so that they are as safe for ``fn`` as real data. ``fn`` gets its own copy, which it
    may overwrite. A result that is wider than a Dim with lengths is cut.

    >>> x = rfx.from_list([[[1.0, 2.0], [3.0, 4.0]], [[5.0, 6.0]]])
    >>> apply(lambda rows: rows.sum(-1), x, in_dims=[x.feature_dim]).to_list()
    [[3.0, 7.0], [11.0]]
    """
    how = _recipe(x, in_dims, out_dims)
    engine, fill, given = engine_at(how.site), fill_value(_OP, pad_value, x._dtype), x._raw
    check_volume(_OP, engine, x._dims, x._dtype)
    x = masked(_OP, x, fill, how.masked) if how.masked else x
    backend, count = engine.backend, 1
    raw = arranged(backend, engine.bring(x._raw), how.axes)
    if how.rows is not None and (x._dtype in INT_RANGE or backend.gradients_enabled()):
        # No constant is safe for every function: 0 breaks a logarithm, whose infinity makes a weight's gradient NaN.
        spare = 1 if x._dtype in FLOAT_MAX else None  # with no valid row at all, the likeliest to be safe
        raw = gradients.stuff(engine, plan(_OP, engine, how.rows), raw, spare)
    elif x._raw is given or how.axes is not None:
        raw = backend._copy(raw)
    for dim in how.folded:
        count = count * dim._extent
    raw, backend = take_in(
        f"{_OP}: the result of fn", fn(backend.reshape(raw, [count, *[dim._extent for dim in how.inner]]))
    )
    dims = how.folded + how.produced
    if backend is not engine.backend:
        engine = engine_at(site_of(_OP, [make(raw, (), backend, x._dtype)], dims))
    elif engine.like is not None:
        engine = choose(backend, (raw, *_sizes_recipe(dims).arrays))
    raw = _fitted(engine, engine.bring(raw), count, how.produced)
    raw = engine.backend.reshape(raw, [dim._extent for dim in dims])
    return fenced(_OP, make(raw, dims, engine.backend, engine.backend.dtype(raw), None, None, how.feature))


class _Apply(NamedTuple):
    site: Site
    folded: tuple[Dim, ...]
    inner: tuple[Dim, ...]
    produced: tuple[Dim, ...]
    axes: Axes
    masked: tuple[Dim, ...]  # the Dims whose padding gets the pad_value
    rows: Frame | None  # the padding among the rows
    feature: Dim | None


@recipe
def _recipe(x: Tensor, in_dims: Any, out_dims: Any) -> _Apply:
    inner, produced = check_dims(_OP, in_dims), check_dims(_OP, out_dims)
    check_has(_OP, "x", check_tensor(_OP, "x", x)._dims, inner)
    folded = without(x._dims, inner)
    dims = check_dims(_OP, folded + produced)
    check_closed(_OP, dims)
    feature = x._feature if x._feature in dims else produced[-1] if produced and x._feature is not None else None
    tangled = any([depends_on(dim, inner) for dim in folded])  # then no row is valid or padding as a whole
    filled = x._dims if tangled else inner if has_padding(inner) else ()
    rows = padding_of(folded) if has_padding(folded) and not tangled else None
    return _Apply(
        site_of(_OP, [x], produced), folded, inner, produced, axes_of(x._dims, folded + inner), filled, rows, feature
    )


@recipe
def _sizes_recipe(dims: tuple[Dim, ...]) -> Site:
    return site_of(_OP, [], dims)


def _fitted(engine: Engine, raw: Raw, count: Any, produced: tuple[Dim, ...]) -> Raw:
    """The result of ``fn``, checked against its Dims, and cut where it may be wider."""
    backend, wanted = engine.backend, (count, *[dim._extent for dim in produced])
    shape = backend.shape(raw)
    if not backend.tracing() and shape == wanted:
        return raw
    cuts = [False, *[len(dim._deps) > 0 for dim in produced]]
    conditions = [size >= extent if cut else size == extent for size, extent, cut in zip(shape, wanted, cuts)]
    fits = [backend.decide(condition) for condition in conditions]
    if len(shape) != len(wanted) or any([fit is False for fit in fits]):
        remedy = "Name each axis after the first in out_dims." if len(shape) != len(wanted) else "Check their sizes."
        raise ValueError(
            f"{_OP}: fn returned the shape {tuple(shape)}, but out_dims {describe(produced)} needs {wanted}. {remedy}"
        )
    for axis, (fit, condition) in enumerate(zip(fits, conditions)):
        if fit is None:
            backend.check(condition, f"{_OP}: fn returned another shape than out_dims needs.")
        if cuts[axis] and not backend.decide(shape[axis] == wanted[axis]):
            raw = backend.narrow(raw, axis, wanted[axis])
    return raw
