"""The primitives that compute. Their gradients need the operands or the result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ..._backends import Array, Backend, Raw
from ..._backends.dtypes import PLAIN_FLOATS
from ..._backends.protocol import Saved
from ..axes import Axes
from ..choose import choose
from ..plans import Chosen, Lines
from ..portable.engine import Engine, Sequences
from .broadcasting import summed
from .moves import drop_padding_gradient, move


def _for_gradient(backend: Backend, *arrays: Raw) -> Engine:
    """The engine for a gradient's kernel, which has no adjoint."""
    engine = choose(backend, arrays)
    return engine.portable if backend.gradients_enabled() and any(map(backend.records_gradient, arrays)) else engine


def reduce(engine: Engine, mode: str, plan: Sequences | Chosen, raw: Raw, axes: Axes) -> Raw:
    if not engine.records(raw):
        return engine.reduce(mode, plan, raw, axes)
    backend, slope, result = engine.backend, "mean" if mode == "centre" else mode, None

    def adjoint(gradient: Raw, wanted: Sequence[bool], *saved: Raw) -> list[Raw]:
        engine, raw = _for_gradient(backend, gradient, *saved), saved[0] if saved else None
        return [engine.reduce_gradient(slope, plan, raw, axes, gradient=gradient)]

    if engine.takes_adjoints() and backend.dtype(raw) in PLAIN_FLOATS:
        saves: Saved = "nothing" if slope in ("sum", "mean") else "operands"
        result = backend._with_adjoint(partial(engine.reduce, mode, plan, axes=axes), adjoint, saves, raw)
    return engine.portable.reduce(mode, plan, raw, axes) if result is None else result


def softmax(engine: Engine, log: bool, plan: Sequences | Chosen, raw: Raw, axes: Axes) -> Raw:
    if not engine.records(raw):
        return engine.softmax(log, plan, raw, axes)
    backend, result = engine.backend, None

    def adjoint(gradient: Raw, wanted: Sequence[bool], result: Raw) -> list[Raw]:
        return [_for_gradient(backend, gradient, result).softmax_gradient(log, plan, result, axes, gradient=gradient)]

    if engine.takes_adjoints(True) and backend.dtype(raw) in PLAIN_FLOATS:
        result = backend._with_adjoint(partial(engine.softmax, log, plan, axes=axes), adjoint, "result", raw)
    return engine.portable.softmax(log, plan, raw, axes) if result is None else result


def matmul(engine: Engine, a: Raw, b: Raw, sizes: Array) -> Raw:
    backend = engine.backend
    if not (backend.records_gradient(a) or backend.records_gradient(b)):
        return engine.matmul(a, b, sizes)

    def adjoint(gradient: Raw, wanted: Sequence[bool], a: Raw, b: Raw) -> list[Raw]:
        engine, (a, b) = choose(backend, (gradient, a, b)), [backend.transpose(raw, [0, 2, 1]) for raw in (a, b)]
        return [
            matmul(engine, gradient, b, sizes[:, [0, 2, 1]]) if wanted[0] else None,
            matmul(engine, a, gradient, sizes[:, [1, 0, 2]]) if wanted[1] else None,
        ]

    result = None
    if engine.takes_adjoints():
        result = backend._with_adjoint(partial(engine.matmul, sizes=sizes), adjoint, "operands", a, b)
    return engine.portable.matmul(a, b, sizes) if result is None else result


def clip(engine: Engine, lines: Lines, raw: Raw, bounds: tuple[float, float]) -> Raw:
    """For an array whose gradient is recorded."""
    backend = engine.backend

    def adjoint(gradient: Raw, wanted: Sequence[bool], raw: Raw) -> list[Raw]:
        return [_for_gradient(backend, gradient, raw).clip_gradient(lines, raw, bounds, gradient=gradient)]

    def forward(raw: Raw) -> Raw:  # in a graph, the engine would prepare for the framework's own gradient
        return backend.clamp(raw, *bounds) if backend.tracing() else engine.clip(lines, raw, bounds)

    result = None
    if engine.takes_adjoints(True):
        result = backend._with_adjoint(forward, adjoint, "operands", raw)
    return engine.portable.clip(lines, raw, bounds) if result is None else result


def tanh(engine: Engine, lines: Lines, raw: Raw) -> Raw:
    backend, result = engine.backend, None
    if not backend.records_gradient(raw):
        return engine.tanh(lines, raw)

    def adjoint(gradient: Raw, wanted: Sequence[bool], result: Raw) -> list[Raw]:
        return [_for_gradient(backend, gradient, result).tanh_gradient(lines, result, gradient=gradient)]

    if engine.takes_adjoints():
        result = backend._with_adjoint(partial(engine.tanh, lines), adjoint, "result", raw)
    return backend.function("tanh", drop_padding_gradient(engine, lines, raw)) if result is None else result


def combine(engine: Engine, op: str, lines: Lines, a: Raw, b: Raw, *, lacking: Sequence[tuple[int, ...]]) -> Raw:
    """For operands of which one has its gradient recorded. ``lacking`` has the axes along which each is broadcast."""
    backend = engine.backend
    if not engine.takes_adjoints(len(lacking[0]) > 0 or len(lacking[1]) > 0):
        return _combined_by_the_framework(engine, op, lines, a, b, lacking=lacking)
    first, second = a if type(a) is float else None, b if type(b) is float else None  # the adjoint must hold no array
    raws = [a, b] if first is None and second is None else [a] if first is None else [b]
    shapes = backend.shape(a) if lacking[0] else (), backend.shape(b) if lacking[1] else ()
    square, lean = a is b and op == "mul", backend.tracing()  # in a graph, zeros in the padding would take a pass

    def forward(*raws: Raw) -> Raw:
        a, b = raws[0] if first is None else first, raws[-1] if second is None else second
        return backend.elementwise(op, a, b) if lean else engine.combine(op, lines, a, b)

    def adjoint(gradient: Raw, wanted: Sequence[bool], *saved: Raw) -> list[Raw]:
        engine = choose(backend, (gradient, *saved))
        a, b = saved[0] if saved and first is None else first, saved[-1] if saved and second is None else second
        for_a, for_b = first is None and wanted[0], second is None and wanted[-1]
        if op == "mul":
            left = _combined(engine, op, lines, gradient, b, lacking=lacking[1]) if for_a else None
            right = left if square else _combined(engine, op, lines, gradient, a, lacking=lacking[0]) if for_b else None
        elif op == "truediv":
            left = _combined(engine, op, lines, gradient, b, lacking=lacking[1])
            right = _combined(engine, "mul", lines, left, a, lacking=lacking[0]) if for_b else None
            right = _combined(engine, op, lines, right, b, lacking=lacking[1]) if for_b else None
        else:
            left = right = move(engine, "fill_padding", lines, gradient)
        if for_a and lacking[0]:
            left = backend.reshape(summed(backend, left, lacking[0]), shapes[0])
        if for_b and lacking[1]:
            right = backend.reshape(summed(backend, right, lacking[1]), shapes[1])
        if for_b and op in ("sub", "truediv"):
            right = backend.elementwise("neg", right)
        results = [left if for_a else None, right if for_b else None]
        return results if len(wanted) == 2 else results[:1] if first is None else results[1:]

    saves: Saved = "operands" if (op == "mul" and len(raws) == 2) or (op == "truediv" and second is None) else "nothing"
    result = backend._with_adjoint(forward, adjoint, saves, *raws)
    return engine.portable.combine(op, lines, a, b) if result is None else result


def _combined(engine: Engine, op: str, lines: Lines, gradient: Raw, other: Raw, *, lacking: tuple[int, ...]) -> Raw:
    """A step of the adjoint of ``combine``, which a second order differentiates in turn."""
    backend = engine.backend
    records = backend.records_gradient(gradient) or (type(other) is not float and backend.records_gradient(other))
    if records and not backend.tracing():
        return combine(engine, op, lines, gradient, other, lacking=[(), lacking])
    return engine.combine(op, lines, gradient, other)


def _combined_by_the_framework(
    engine: Engine, op: str, lines: Lines, a: Raw, b: Raw, *, lacking: Sequence[tuple[int, ...]]
) -> Raw:
    """``combine`` where the framework takes no adjoint, with as few masks as keep padding from the gradients."""
    backend = engine.backend
    if lacking[0] or lacking[1]:  # the backend's own broadcast keeps the digits of their gradients
        first, second = backend.shape(a), backend.shape(b)  # one of them may lack the first axes
        rank = max(len(first), len(second))
        shape = [(second if axis in lacking[0] else first)[axis - rank] for axis in range(rank)]
        a, b = backend.broadcast_to(a, shape) if lacking[0] else a, backend.broadcast_to(b, shape) if lacking[1] else b
    if op in ("add", "sub") or (op == "mul" and type(a) is float) or type(b) is float:
        return drop_padding_gradient(engine, lines, backend.elementwise(op, a, b))
    if op == "mul" and not lacking[0] and not lacking[1]:
        left = drop_padding_gradient(engine, lines, a)
        return backend.elementwise(op, left, left if a is b else drop_padding_gradient(engine, lines, b))
    return engine.portable.combine(op, lines, a, b)
