"""apply: the way from a Tensor to a raw function and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, overload

from .._backends import Number, Raw, Size
from .._backends.dtypes import FLOAT_MAX, INT_RANGE, fill_value
from .._core.dim import Dim
from .._core.frames import Frame, fenced, masked, padding_of, plan
from .._core.placement import Site, check_volume, engine_at, site_of
from .._core.recipes import recipe
from .._core.structure import (
    axes_of,
    check_closed,
    check_dims,
    check_has,
    depends_on,
    describe,
    extents,
    has_padding,
    union,
    volume,
    without,
)
from .._core.tensor import Tensor, check_tensor, make, take_in
from .._engines import gradients
from .._engines.choice import choose
from .._engines.interface import Engine
from .._engines.lines import Axes, Lines, arranged
from .operands import expanded

_OP = "apply"


Dims = Dim | Sequence[Dim]


@overload
def apply(
    fn: Callable[..., Raw],
    x: Tensor | Sequence[Tensor],
    *,
    in_dims: Dims | Sequence[Dims] = (),
    out_dims: Dims = (),
    pad_value: Number | Sequence[Number] = 0,
) -> Tensor: ...
@overload
def apply(
    fn: Callable[..., Sequence[Raw]],
    x: Tensor | Sequence[Tensor],
    *,
    in_dims: Dims | Sequence[Dims] = (),
    out_dims: Sequence[Sequence[Dim]],
    pad_value: Number | Sequence[Number] = 0,
) -> tuple[Tensor, ...]: ...
def apply(fn: Callable[..., Any], x: Any, *, in_dims: Any = (), out_dims: Any = (), pad_value: Any = 0) -> Any:
    """Call a raw function or layer once: it gets ``[N, *in_dims]``, and must return ``[N, *out_dims]``.

    The other Dims are folded into N, and come first in the result. ``fn`` must treat the N rows independently,
    since some may be padding, as is the unused tail of a capacity: for batch statistics, use :func:`moments`.
    Padding along ``in_dims`` holds ``pad_value``. Where a gradient may be recorded, or ``x`` holds integers, rows of
    padding repeat a valid row, so that they are as safe for ``fn`` as real data. ``fn`` gets its own copy, which it
    may overwrite. A result that is wider than a Dim with lengths is cut.

    For a tuple of Tensors, ``fn`` gets an array for each, and ``in_dims`` has a list for each. So may ``pad_value``; a
    single one leaves the padding of a mask False. If ``fn`` returns a tuple, ``out_dims`` has a list for each array.

    >>> x = rfx.from_list([[[1.0, 2.0], [3.0, 4.0]], [[5.0, 6.0]]])
    >>> apply(lambda rows: rows.sum(-1), x, in_dims=[x.feature_dim]).to_list()
    [[3.0, 7.0], [11.0]]
    """
    several = isinstance(x, (tuple, list))
    inputs = x if several else (x,)
    site, folded, rows, ways, outputs, listed = _recipe(inputs, in_dims, out_dims, several)
    values = pad_value if several and isinstance(pad_value, (tuple, list)) else _shared(inputs, pad_value)
    if len(values) != len(inputs):
        raise ValueError(f"{_OP}: pad_value has {len(values)} entries, but x has {len(inputs)}. Pass one each, or one.")
    engine, count, lines = engine_at(site), volume(folded), None
    if rows is not None and (engine.backend.gradients_enabled() or any([y._dtype in INT_RANGE for y in inputs])):
        lines = plan(_OP, engine, rows)
    result = fn(*[_argument(engine, *given, lines, count) for given in zip(inputs, ways, values)])
    if not isinstance(result, (tuple, list)) and len(outputs) == 1:
        return _result(engine, result, folded, *outputs[0], count)
    found = len(result) if isinstance(result, (tuple, list)) else 1
    if not listed and not outputs[0][0]:
        outputs = outputs * found
    elif found != len(outputs) or not listed:
        raise TypeError(
            f"{_OP}: fn returned {found} results{' in a tuple' * isinstance(result, (tuple, list))}, but out_dims "
            f"describes {len(outputs) if listed else 'a single array'}. Give it one list of Dims for each result."
        )
    return tuple([_result(engine, raw, folded, *output, count) for raw, output in zip(result, outputs)])


def _shared(inputs: Sequence[Tensor], value: Any) -> list[Any]:
    """One pad_value for all inputs. Beside data, bools are a mask, whose padding stays False."""
    masks = [x._dtype == "bool" for x in inputs]
    return [0 if is_mask and not all(masks) else value for is_mask in masks]


class _Way(NamedTuple):
    """What a recipe knows of a Tensor's way into ``fn``."""

    dims: tuple[Dim, ...]  # the folded ones, and then its own
    inner: tuple[Dim, ...]
    axes: Axes
    masked: tuple[Dim, ...]  # the Dims whose padding gets the pad_value


def _argument(engine: Engine, x: Tensor, way: _Way, value: Any, rows: Lines | None, count: Size) -> Raw:
    backend, fill, given = engine.backend, fill_value(_OP, value, x._dtype), x._raw
    check_volume(_OP, engine, way.dims, x._dtype)
    x = masked(_OP, x, fill, way.masked) if way.masked else x
    raw = arranged(backend, engine.bring(x._raw), way.axes)
    if len(x._dims) < len(way.dims):
        raw = backend.broadcast_to(expanded(engine, raw, x, way.dims), extents(way.dims))
    if rows is not None:
        # No constant is safe for every function: 0 breaks a logarithm, whose infinity makes a weight's gradient NaN.
        spare = 1 if x._dtype in FLOAT_MAX else None  # with no valid row at all, the likeliest to be safe
        raw = gradients.stuff(engine, rows, raw, spare)
    elif x._raw is given or way.axes is not None:
        raw = backend._copy(raw)
    return backend.reshape(raw, [count, *[dim._extent for dim in way.inner]])


def _result(
    engine: Engine, raw: Any, folded: tuple[Dim, ...], produced: tuple[Dim, ...], feature: Dim | None, count: Size
) -> Tensor:
    (raw, backend), dims = take_in(f"{_OP}: the result of fn", raw), folded + produced
    if backend is not engine.backend:
        engine = engine_at(site_of(_OP, [make(raw, (), backend, backend.dtype(raw))], dims))
    elif engine.like is not None:
        engine = choose(backend, (raw, *_sizes_recipe(dims).arrays))
    raw = _fitted(engine, engine.bring(raw), count, produced)
    raw = engine.backend.reshape(raw, [dim._extent for dim in dims])
    return fenced(_OP, make(raw, dims, engine.backend, engine.backend.dtype(raw), None, None, feature))


class _Apply(NamedTuple):
    site: Site
    folded: tuple[Dim, ...]
    rows: Frame | None  # the padding among the rows
    ways: tuple[_Way, ...]
    outputs: tuple[tuple[tuple[Dim, ...], Dim | None], ...]  # the Dims and the feature_dim of each
    listed: bool  # out_dims has a list for each


@recipe
def _recipe(inputs: Sequence[Tensor], in_dims: Any, out_dims: Any, several: bool) -> _Apply:
    inners = [check_dims(_OP, dims) for dims in (_for_each(inputs, in_dims) if several else [in_dims])]
    listed = isinstance(out_dims, (tuple, list)) and any([isinstance(dims, (tuple, list)) for dims in out_dims])
    produced = [check_dims(_OP, dims) for dims in (out_dims if listed else [out_dims])]
    for x, inner in zip(inputs, inners):
        check_has(_OP, "x", check_tensor(_OP, "x", x)._dims, inner)
    folded, first = union(*[without(x._dims, inner) for x, inner in zip(inputs, inners)]), inputs[0]._feature
    if without(folded, union(*inners)) != folded:
        raise ValueError(
            f"{_OP}: {describe(without(folded, without(folded, union(*inners))))} is among the in_dims of one Tensor, "
            "and another has it too. Put it in that one's in_dims as well."
        )
    outputs = []
    for own in produced:
        check_closed(_OP, check_dims(_OP, folded + own))
        outputs.append((own, first if first in folded + own else own[-1] if own and first is not None else None))
    tangled = any([depends_on(dim, union(*inners)) for dim in folded])  # then no row is valid or padding as a whole
    ways = [
        _Way(
            folded + inner, inner, axes_of(x._dims, folded + inner), x._dims if tangled else inner * has_padding(inner)
        )
        for x, inner in zip(inputs, inners)
    ]
    rows = padding_of(folded) if has_padding(folded) and not tangled else None
    return _Apply(site_of(_OP, inputs, union(*produced)), folded, rows, tuple(ways), tuple(outputs), listed)


def _for_each(inputs: Sequence[Tensor], in_dims: Any) -> Sequence[Any]:
    if not inputs:
        raise ValueError(f"{_OP}: x is empty. Pass at least one Tensor.")
    if not isinstance(in_dims, (tuple, list)) or any([isinstance(dims, Dim) for dims in in_dims]):
        raise TypeError(
            f"{_OP}: x is a tuple, so in_dims needs a list of Dims for each, as in ([time, feature], [time])."
        )
    if len(in_dims) not in (0, len(inputs)):
        raise ValueError(f"{_OP}: in_dims has {len(in_dims)} lists, but x has {len(inputs)} Tensors. Pass one each.")
    return in_dims or [()] * len(inputs)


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
