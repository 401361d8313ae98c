"""The moves, which are linear: the gradient of each is another move."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..._backends import Backend, Number, Raw
from ..._backends.dtypes import PLAIN_FLOATS, accumulator
from ..axes import Axes, restored
from ..choose import choose
from ..plans import Copy, Lines, Packed, Picks, Scan, Slide
from ..portable.engine import Engine, Part
from ..portable.grouping import gradient_masked
from ..portable.moving import gapless
from ..portable.planning import beside
from .broadcasting import arranged_over, summed_to

#: For each move, the one that takes a gradient back, and how its plan follows, if that is another.
_ADJOINTS: dict[str, tuple[str, Callable[[Any], Any] | None]] = {
    "pack": ("pad", Packed.reversed),
    "pad": ("pack", Packed.reversed),
    "fill_padding": ("fill_padding", None),
    "repeat_valid": ("fill_padding", None),
    "copy": ("copy", Copy.reversed),
    "slide": ("slide", Slide.reversed),
    "take": ("add", None),
    "add": ("take", None),
    "scan": ("scan", Scan.reversed),
}


def move(engine: Engine, name: str, plan: Any, raw: Raw, *, axes: Axes = None, fill: Number | None = None) -> Raw:
    """The engine's move of that name. The gradient of a broadcast operand is a sum, which the portable engine has."""
    if not engine.records(raw):
        return getattr(engine, name)(plan, raw, axes, fill)
    backend, plan = engine.backend, engine.lasting(plan) if name == "take" else plan
    if name == "pad" and axes is not None and -1 in axes:  # all groups have the same rows
        raw, axes = arranged_over(backend, raw, axes, plan.lines.groups), None
    if (axes is not None and -1 in axes) or not engine.takes_adjoints():
        return getattr(engine.portable, name)(plan, raw, axes, fill)
    forward = partial(getattr(engine, name), plan, axes=axes, fill=fill)
    return backend.linear(raw, forward, partial(_moved_back, backend, name, plan, axes=axes))


def _moved_back(backend: Backend, name: str, plan: Any, gradient: Raw, axes: Axes = None) -> Raw:
    adjoint, reverse = _ADJOINTS[name]
    gradient = move(choose(backend, [gradient]), adjoint, plan if reverse is None else reverse(plan), gradient)
    return gradient if axes is None else restored(backend, gradient, axes)


def drop_padding_gradient(engine: Engine, lines: Lines, raw: Raw) -> Raw:
    """The same valid values, but a gradient that arrives in the padding is dropped. It copies only if it must."""
    backend = engine.backend
    if engine.takes_adjoints():
        return backend.linear(raw, backend.stop_gradient, partial(_moved_back, backend, "fill_padding", lines))
    return gradient_masked(backend, raw, lambda raw: engine.portable.fill_padding(lines, raw, None, None))


def pad_over(engine: Engine, packed: Packed, raw: Raw, axes: Axes, backup: tuple[Raw, Axes]) -> Raw:
    backend, lines, (other, other_axes) = engine.backend, packed.lines, backup
    if not (engine.records(raw) or engine.records(other)):
        return engine.pad_over(packed, raw, axes, backup)
    raw = arranged_over(backend, raw, axes, lines.groups)
    shape, dtype = backend.shape(raw), backend.dtype(raw)

    def forward(raw: Raw, other: Raw) -> Raw:
        return engine.pad_over(packed, raw, None, (other, other_axes))

    def adjoint(gradient: Raw, wanted: Sequence[bool]) -> list[Raw]:
        results = [_moved_back(backend, "pad", packed, gradient) if wanted[0] else None, None]
        if wanted[1]:  # what remains if zeros are padded over it
            engine = choose(backend, [gradient])
            zeros = backend.broadcast_to(backend.full((), None, dtype, engine.device), shape)
            remains = pad_over(engine, packed.reversed(), zeros, None, (gradient, None))
            results[1] = summed_to(backend, remains, other_axes)
        return results

    if engine.takes_adjoints(other_axes is not None and -1 in other_axes):
        result = backend._with_adjoint(forward, adjoint, "nothing", raw, other)
        if result is not None:
            return result
    other = arranged_over(backend, other, other_axes, [*lines.shape, *shape[lines.group_axes + 1 :]])
    return engine.portable.pad_over(packed, raw, None, (other, None))


def join(engine: Engine, target: Lines, parts: Sequence[Part], between: int) -> Raw:
    backend, raws = engine.backend, [raw for _, raw, _ in parts]
    if not any([engine.records(raw) for raw in raws]):
        return engine.join(target, parts, between)
    sources, orders = [source for source, _, _ in parts], [axes for _, _, axes in parts]

    def forward(*raws: Raw) -> Raw:
        return engine.join(target, list(zip(sources, raws, orders)), between)

    def adjoint(gradient: Raw, wanted: Sequence[bool]) -> list[Raw]:
        pieces = _pieces(backend, target, sources, gradient, between=between, wanted=wanted)
        return [summed_to(backend, *pair) if is_wanted else None for *pair, is_wanted in zip(pieces, orders, wanted)]

    result = backend._with_adjoint(forward, adjoint, "nothing", *raws) if engine.takes_adjoints() else None
    return engine.portable.join(target, parts, between) if result is None else result


def _pieces(
    backend: Backend, target: Lines, sources: Sequence[Lines], raw: Raw, *, between: int, wanted: Sequence[bool]
) -> list[Raw]:
    """The inverse of ``join``, at least for the sources that are wanted. Without gaps, views serve."""
    if gapless(backend, target, sources):
        axis, shape = len(target.outer) + between, backend.shape(raw)
        views = backend._split(raw, axis, [source.width for source in sources])
        single = [*shape[:axis], *shape[axis + 1 :]]
        return [backend.reshape(view, single) if source.widthless else view for source, view in zip(sources, views)]
    engine, pieces = choose(backend, [raw]), []
    first: Raw = 0
    for source, is_wanted in zip(sources, wanted):
        pieces.append(move(engine, "copy", Copy(target, source, first, between=between), raw) if is_wanted else None)
        first = beside(source, target.backend, target.device).lengths() + first
    return pieces


def scatter(engine: Engine, mode: str, picks: Picks, raw: Raw, axes: Axes) -> Raw:
    """Only the sum and the mean are linear."""
    backend = engine.backend
    if not engine.records(raw):
        return engine.scatter(mode, picks, raw, axes)
    picks, raw = engine.lasting(picks), arranged_over(backend, raw, axes, picks.target.shape)
    if mode == "sum":
        return move(engine, "add", picks, raw)
    if mode != "mean" or not engine.takes_adjoints() or backend.dtype(raw) not in PLAIN_FLOATS:
        return engine.portable.scatter(mode, picks, raw, None)
    return backend.linear(
        raw,
        lambda raw: engine.scatter(mode, picks, raw, None),
        lambda gradient: _moved_back(backend, "add", picks, _shared_out(choose(backend, [gradient]), picks, gradient)),
    )


def _shared_out(engine: Engine, picks: Picks, gradient: Raw) -> Raw:
    """Each row divided by the number of rows that are sent to it."""
    backend, dtype, shape = engine.backend, engine.backend.dtype(gradient), picks.source.shape
    ones = backend.full(picks.target.shape, 1.0, accumulator("rfx", dtype), engine.device)
    counts = backend.elementwise("maximum", engine.scatter("sum", picks, ones, None), 1.0)
    counts = backend.reshape(counts, [*shape, *[1] * (len(backend.shape(gradient)) - len(shape))])
    return backend.cast(backend.elementwise("truediv", backend.cast(gradient, backend.dtype(ones)), counts), dtype)
