"""``apply`` by one call: on the valid rows if their number is known, and else on all of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..._backends import Raw, Size, keras_layers, under_dynamo
from ..._backends.dtypes import FLOAT_MAX, fill_value
from ..._core.call import Call
from ..._core.dim import Dim
from ..._core.frames import Frame
from ..._core.padding import drop_padding_gradient, masked
from ..._core.queues import guard_lengths
from ..._core.recipes import recipe
from ..._core.site import Site, site_of
from ..._core.structure import extents, volume
from ..._core.tensor import Tensor, make, take_in
from ..._engines import adjoints
from ..._engines.choose import choose
from ..._engines.plans import Lines
from .empty import on_no_rows
from .folding import OP, Folding, Way, results_of, spread, watcher_of, wrong_shape

_SKEWED = (
    "but some of its rows are padding, since their number is not known without tracing or waiting for a device, or "
    "since pad_value is given. Pack the rows without a capacity first, or normalise with rfx.moments."
)


def rows_are_known(dims: Sequence[Dim]) -> bool:
    """Whether the number of valid rows can be had without waiting or tracing."""
    if under_dynamo():
        return False
    for dim in dims:
        size = dim._size
        if size is None:
            if type(dim._extent) is not int:
                return False
        elif dim._mirror is None or dim._mirror.on_host() is None:
            backend, raw = size._backend, size._raw
            if not backend._lends([raw]) and (backend.on_device(raw) or backend._values(raw) is None):
                return False
    return True


def on_valid_rows(fn: Callable[..., Any], inputs: Sequence[Tensor], folding: Folding, rows: Frame) -> Any:
    """``rows`` spans the first folded Dims. The others have no padding, so the packed rows hold them whole."""
    folded, call = folding.folded, Call(OP, folding.site)
    if call.device is not None:
        guard_lengths(folded, call.backend, call.device)
    planner = call if call.device is None else Call(OP, _sizes_site(rows.dims))
    packed, whole = planner.engine.packed(planner.plan(rows)), extents(folded[len(rows.dims) :])
    count, arguments = packed.extent * volume(folded[len(rows.dims) :]), []
    for x, way in zip(inputs, folding.inputs):
        raw = adjoints.move(call.engine, "pack", packed, spread(call, x, folded + way.own))
        arguments.append(call.backend.reshape(raw, [count, *extents(way.own)]) if whole else raw)
    returned, results = on_no_rows(fn, call, inputs, folding, arguments) if _is_empty(count) else fn(*arguments), []
    for raw, way in results_of(folding, returned):
        raw, there = _checked(call, raw, count, folded, way)
        raw = there.backend.reshape(raw, [packed.extent, *whole, *extents(way.own)]) if whole else raw
        y = _tensor(there, adjoints.move(there.engine, "pad", packed, raw), folded, way)
        results.append(drop_padding_gradient(OP, y) if way.padded else y)
    return tuple(results) if isinstance(returned, (tuple, list)) else results[0]


def on_padded_rows(fn: Callable[..., Any], inputs: Sequence[Tensor], folding: Folding, values: Sequence[Any]) -> Any:
    """``values`` has what the padding within the rows of each input is to hold."""
    folded, call = folding.folded, Call(OP, folding.site)
    backend, count = call.backend, volume(folded)
    lines = None if folding.rows is None else call.plan(folding.rows)
    arguments = []
    for x, way, value in zip(inputs, folding.inputs, values):
        among = x._dims if folding.tangled else way.padded
        filled = masked(OP, x, fill_value(OP, value, x._dtype), among) if among else x
        raw = with_safe_rows(call, filled, folded + way.own, lines)
        if lines is None and (filled is x or x._dims != folded + way.own):
            raw = backend._copy(raw)
        arguments.append(backend.reshape(raw, [count, *extents(way.own)]))
    if _is_empty(count) and not folding.ragged:
        returned = on_no_rows(fn, call, inputs, folding, arguments)
    elif folding.rows is None:
        returned = fn(*arguments)
    elif under_dynamo():
        with backend._refusing_statistics(_SKEWED):
            returned = fn(*arguments)
    else:
        with watcher_of(backend)._refusing_statistics(_SKEWED), keras_layers.statistics_refused(_SKEWED):
            returned = fn(*arguments)
    results = []
    for raw, way in results_of(folding, returned):
        raw, there = _checked(call, raw, count, folded, way)
        y = _tensor(there, there.backend.reshape(raw, extents(folded + way.own)), folded, way)
        results.append(drop_padding_gradient(OP, y))
    return tuple(results) if isinstance(returned, (tuple, list)) else results[0]


def _is_empty(count: Size) -> bool:
    return not under_dynamo() and type(count) is int and count == 0


def with_safe_rows(call: Call, x: Tensor, dims: tuple[Dim, ...], lines: Lines | None) -> Raw:
    """Rows of padding repeat a valid row. No constant is safe for every function: 0 breaks a logarithm, whose infinity
    makes a weight's gradient NaN."""
    raw = spread(call, x, dims)
    spare = 1 if x._dtype in FLOAT_MAX else None  # with no valid row at all, the likeliest to be safe
    return raw if lines is None else adjoints.move(call.engine, "repeat_valid", lines, raw, fill=spare)


@recipe
def _sizes_site(dims: tuple[Dim, ...]) -> Site:
    return site_of(OP, [], dims)


def _checked(call: Call, raw: Any, count: Size, folded: tuple[Dim, ...], way: Way) -> tuple[Raw, Call]:
    """A result of ``fn`` that has the shape of its Dims, and the Call for where it lies."""
    raw, backend = take_in(f"{OP}: the result of fn", raw)
    if backend is not call.backend:
        call = Call(OP, site_of(OP, [make(raw, (), backend, backend.dtype(raw))], folded + way.own))
    else:
        call = Call(OP, choose(backend, (raw, *_sizes_site(folded + way.own).arrays)))
    raw, backend, wanted = call.engine.bring(raw), call.backend, (count, *extents(way.own))
    shape = backend.shape(raw)
    if not backend.tracing() and shape == wanted:
        return raw, call
    conditions = [backend._equal(size, extent) for size, extent in zip(shape, wanted)]
    fits = [backend.decide(condition) for condition in conditions]
    if len(shape) != len(wanted) or any([fit is False for fit in fits]):
        raise wrong_shape(shape, wanted, way)
    for fit, condition in zip(fits, conditions):
        if fit is None:
            backend.check(condition, f"{OP}: fn returned another shape than out_dims needs.")
    return raw, call


def _tensor(call: Call, raw: Raw, folded: tuple[Dim, ...], way: Way) -> Tensor:
    return call.tensor(raw, folded + way.own, call.backend.dtype(raw), feature=way.feature)
