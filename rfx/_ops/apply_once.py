"""``apply`` by one call: on the valid rows if their number is known, and else on all of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._backends import Raw, Size, keras_layers, under_dynamo
from .._backends.dtypes import FLOAT_MAX, fill_value
from .._core.dim import Dim
from .._core.frames import Frame, fenced, masked, plan
from .._core.placement import Site, engine_at, site_of
from .._core.recipes import recipe
from .._core.structure import check_replayed, extents, volume
from .._core.tensor import Tensor, make, take_in
from .._engines import gradients
from .._engines.choice import choose
from .._engines.interface import Engine
from .._engines.lines import Lines
from .apply_empty import on_no_rows
from .apply_layout import OP, Layout, Way, results_of, spread, watcher_of, wrong_shape

_SKEWED = (
    "but some of its rows are padding, since their number is not known without tracing or waiting for a device, or "
    "since pad_value is given. Pack the rows without a capacity first, or normalise with rfx.moments."
)


def rows_are_known(rows: Frame) -> bool:
    """Whether the number of valid rows can be had without waiting or tracing."""
    if under_dynamo():
        return False
    for dim in rows.dims:
        size = dim._size
        if size is None:
            if type(dim._extent) is not int:
                return False
        elif dim._mirror is None or dim._mirror.on_host() is None:
            if size._backend.on_device(size._raw) or size._backend._values(size._raw) is None:
                return False
    return True


def on_valid_rows(fn: Callable[..., Any], inputs: Sequence[Tensor], layout: Layout, rows: Frame) -> Any:
    """``rows`` spans the first folded Dims. The others have no padding, so the packed rows hold them whole."""
    folded, engine = layout.folded, engine_at(layout.site)
    if engine.like is not None:
        check_replayed(folded, engine.backend, engine.like)
    lines = plan(OP, engine if engine.like is None else engine_at(_sizes_site(rows.dims)), rows)
    packed, whole = lines.largest(), extents(folded[len(rows.dims) :])
    count, arguments = packed * volume(folded[len(rows.dims) :]), []
    for x, way in zip(inputs, layout.inputs):
        raw = gradients.pack(engine, lines, spread(engine, x, folded + way.own), None, packed, None, True)
        arguments.append(engine.backend.reshape(raw, [count, *extents(way.own)]) if whole else raw)
    returned, results = on_no_rows(fn, engine, inputs, layout, arguments) if _is_empty(count) else fn(*arguments), []
    for raw, way in results_of(layout, returned):
        raw, there = _checked(engine, raw, count, folded, way)
        raw = there.backend.reshape(raw, [packed, *whole, *extents(way.own)]) if whole else raw
        y = _tensor(there, gradients.pad(there, lines, raw, None, None, True), folded, way)
        results.append(fenced(OP, y) if way.padded else y)
    return tuple(results) if isinstance(returned, (tuple, list)) else results[0]


def on_padded_rows(fn: Callable[..., Any], inputs: Sequence[Tensor], layout: Layout, values: Sequence[Any]) -> Any:
    """``values`` has what the padding within the rows of each input is to hold."""
    folded, engine = layout.folded, engine_at(layout.site)
    backend, count = engine.backend, volume(folded)
    lines = None if layout.rows is None else plan(OP, engine, layout.rows)
    arguments = []
    for x, way, value in zip(inputs, layout.inputs, values):
        among = x._dims if layout.tangled else way.padded
        filled = masked(OP, x, fill_value(OP, value, x._dtype), among) if among else x
        raw = _with_safe_rows(engine, filled, folded + way.own, lines)
        if lines is None and (filled is x or x._dims != folded + way.own):
            raw = backend._copy(raw)
        arguments.append(backend.reshape(raw, [count, *extents(way.own)]))
    if _is_empty(count) and not layout.ragged:
        returned = on_no_rows(fn, engine, inputs, layout, arguments)
    elif layout.rows is None:
        returned = fn(*arguments)
    elif under_dynamo():
        with backend._refusing_statistics(_SKEWED):
            returned = fn(*arguments)
    else:
        with watcher_of(backend)._refusing_statistics(_SKEWED), keras_layers.statistics_refused(_SKEWED):
            returned = fn(*arguments)
    results = []
    for raw, way in results_of(layout, returned):
        raw, there = _checked(engine, raw, count, folded, way)
        results.append(fenced(OP, _tensor(there, there.backend.reshape(raw, extents(folded + way.own)), folded, way)))
    return tuple(results) if isinstance(returned, (tuple, list)) else results[0]


def _is_empty(count: Size) -> bool:
    return not under_dynamo() and type(count) is int and count == 0


def _with_safe_rows(engine: Engine, x: Tensor, dims: tuple[Dim, ...], lines: Lines | None) -> Raw:
    """Rows of padding repeat a valid row. No constant is safe for every function: 0 breaks a logarithm, whose infinity
    makes a weight's gradient NaN."""
    raw = spread(engine, x, dims)
    spare = 1 if x._dtype in FLOAT_MAX else None  # with no valid row at all, the likeliest to be safe
    return raw if lines is None else gradients.stuff(engine, lines, raw, spare)


@recipe
def _sizes_site(dims: tuple[Dim, ...]) -> Site:
    return site_of(OP, [], dims)


def _checked(engine: Engine, raw: Any, count: Size, folded: tuple[Dim, ...], way: Way) -> tuple[Raw, Engine]:
    """A result of ``fn`` that has the shape of its Dims, and the engine for where it lies."""
    raw, backend = take_in(f"{OP}: the result of fn", raw)
    if backend is not engine.backend:
        engine = engine_at(site_of(OP, [make(raw, (), backend, backend.dtype(raw))], folded + way.own))
    else:
        engine = choose(backend, (raw, *_sizes_site(folded + way.own).arrays))
    raw, backend, wanted = engine.bring(raw), engine.backend, (count, *extents(way.own))
    shape = backend.shape(raw)
    if not backend.tracing() and shape == wanted:
        return raw, engine
    conditions = [backend._equal(size, extent) for size, extent in zip(shape, wanted)]
    fits = [backend.decide(condition) for condition in conditions]
    if len(shape) != len(wanted) or any([fit is False for fit in fits]):
        raise wrong_shape(shape, wanted, way)
    for fit, condition in zip(fits, conditions):
        if fit is None:
            backend.check(condition, f"{OP}: fn returned another shape than out_dims needs.")
    return raw, engine


def _tensor(engine: Engine, raw: Raw, folded: tuple[Dim, ...], way: Way) -> Tensor:
    return make(raw, folded + way.own, engine.backend, engine.backend.dtype(raw), None, None, way.feature)
