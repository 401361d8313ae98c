"""The primitives with their gradients, written once for all engines. Ops call these, and not an engine's methods.

The adjoint of a move is another move, so it is differentiable to any order. The engine is chosen anew for it, since
the gradient may be traced or batched when the forward pass was not. Where a framework takes no adjoint, as while it
traces, the portable engine runs, and the framework differentiates its ops. That is also how the kernels for the
gradients of reductions, softmax and clipping get their own gradients.

No gradient that arrives in padding is used, and padding gets the gradient zero.
"""

from __future__ import annotations

from collections.abc import Sequence

from .._backends import Array, Backend, Number, Raw, Size
from .._backends.dtypes import PLAIN_FLOATS, accumulator
from .._backends.protocol import Saved
from .choice import choose
from .interface import Engine, Part
from .lines import FLIP_SOURCE, FLIP_TARGET, ONE_SOURCE, ONE_TARGET, Axes, Lines, Picks, arranged, restored


def _takes(engine: Engine, axes: Axes = None) -> bool:
    """Whether to attach a move's adjoint. That of a broadcast operand is a sum, which the portable engine has."""
    return (axes is None or -1 not in axes) and engine.backend._takes_adjoints()


def _takes_floats(engine: Engine, raw: Raw, sums: bool = False) -> bool:
    return engine.backend._takes_adjoints(sums) and engine.backend.dtype(raw) in PLAIN_FLOATS


def _for_gradient(backend: Backend, *arrays: Raw) -> Engine:
    """The engine for a gradient's kernel, which has no adjoint."""
    engine = choose(backend, arrays)
    return engine.portable if backend.gradients_enabled() and any(map(backend.records_gradient, arrays)) else engine


def pack(engine: Engine, lines: Lines, raw: Raw, axes: Axes, extent: Size, fill: Number | None, tight: bool) -> Raw:
    backend = engine.backend
    if not backend.records_gradient(raw):
        return engine.pack(lines, raw, axes, extent, fill, tight)
    if not _takes(engine, axes):
        return engine.portable.pack(lines, raw, axes, extent, fill, tight)
    return backend.linear(
        raw,
        lambda raw: engine.pack(lines, raw, axes, extent, fill, tight),
        lambda gradient: restored(backend, pad(choose(backend, [gradient]), lines, gradient, None, None, tight), axes),
    )


def pad(engine: Engine, lines: Lines, raw: Raw, axes: Axes, fill: Number | None, tight: bool) -> Raw:
    backend = engine.backend
    if not backend.records_gradient(raw):
        return engine.pad(lines, raw, axes, fill, tight, None, None)
    if not _takes(engine, axes):
        raw = _arranged_over(backend, raw, axes, lines.shape[: lines.kept])
        return engine.portable.pad(lines, raw, None, fill, tight, None, None)
    extent = backend.shape(raw)[lines.kept if axes is None else axes[lines.kept]]
    return backend.linear(
        raw,
        lambda raw: engine.pad(lines, raw, axes, fill, tight, None, None),
        lambda gradient: _unpadded(backend, lines, gradient, axes, extent),
    )


def _unpadded(backend: Backend, lines: Lines, gradient: Raw, axes: Axes, extent: Size) -> Raw:
    return restored(backend, pack(choose(backend, [gradient]), lines, gradient, None, extent, None, False), axes)


def pad_over(engine: Engine, lines: Lines, raw: Raw, axes: Axes, backup: Raw, backup_axes: Axes) -> Raw:
    """``pad`` with a backup."""
    backend = engine.backend
    if not (backend.records_gradient(raw) or backend.records_gradient(backup)):
        return engine.pad(lines, raw, axes, None, False, backup, backup_axes)
    shape, dtype = backend.shape(raw), backend.dtype(raw)
    extent = shape[lines.kept if axes is None else axes[lines.kept]]

    def adjoint(gradient: Raw, wanted: Sequence[bool]) -> list[Raw]:
        results = [_unpadded(backend, lines, gradient, axes, extent) if wanted[0] else None, None]
        if wanted[1]:  # what remains if zeros are padded over it
            engine = choose(backend, [gradient])
            zeros = backend.broadcast_to(backend.full((), None, dtype, engine.like), shape)
            results[1] = _summed_to(backend, pad_over(engine, lines, zeros, axes, gradient, None), backup_axes)
        return results

    def forward(raw: Raw, backup: Raw) -> Raw:
        return engine.pad(lines, raw, axes, None, False, backup, backup_axes)

    takes = (axes is None or -1 not in axes) and backend._takes_adjoints(backup_axes is not None and -1 in backup_axes)
    result = backend._nonlinear([raw, backup], forward, adjoint, "nothing") if takes else None
    if result is not None:
        return result
    raw = _arranged_over(backend, raw, axes, lines.shape[: lines.kept])
    backup = _arranged_over(backend, backup, backup_axes, [*lines.shape, *backend.shape(raw)[lines.kept + 1 :]])
    return engine.portable.pad(lines, raw, None, None, False, backup, None)


def _summed_to(backend: Backend, gradient: Raw, axes: Axes) -> Raw:
    """The adjoint of arranging an array by these Axes, and broadcasting it."""
    if axes is None or -1 not in axes:
        return restored(backend, gradient, axes)
    gradient = _summed(backend, gradient, [i for i, axis in enumerate(axes) if axis < 0])
    own = tuple([axis for axis in axes if axis >= 0])
    return restored(backend, gradient, None if own == tuple(range(len(own))) else own)


def _summed(backend: Backend, raw: Raw, axes: Sequence[int]) -> Raw:
    dtype = backend.dtype(raw)
    raw = backend.cast(raw, accumulator("rfx", dtype))
    for axis in reversed(axes):
        raw = backend.reduce("sum", raw, axis, 0)
    return backend.cast(raw, dtype)


def expand(backend: Backend, raw: Raw, shape: Sequence[Size], lacking: Sequence[int]) -> Raw:
    """Broadcast an array along the axes that it is ``lacking``."""
    if len(lacking) == 0 or not backend.records_gradient(raw) or not backend._takes_adjoints(True):
        return backend.broadcast_to(raw, shape)
    own = backend.shape(raw)
    return backend.linear(
        raw,
        lambda raw: backend.broadcast_to(raw, shape),
        lambda gradient: _unbroadcast(backend, gradient, lacking, own),
    )


def _arranged_over(backend: Backend, raw: Raw, axes: Axes, first: Sequence[Size]) -> Raw:
    """The arranged array, broadcast to these ``first`` sizes where it lacks an axis."""
    raw = arranged(backend, raw, axes)
    if axes is None or -1 not in axes:
        return raw
    lacking = [number for number, axis in enumerate(axes) if axis < 0]
    return expand(backend, raw, [*first, *backend.shape(raw)[len(first) :]], lacking)


def keep(engine: Engine, lines: Lines, raw: Raw, fill: Number | None) -> Raw:
    backend = engine.backend
    if not backend.records_gradient(raw):
        return engine.keep(lines, raw, fill)
    if not _takes(engine):
        return engine.portable.keep(lines, raw, fill)
    return backend.linear(
        raw, lambda raw: engine.keep(lines, raw, fill), lambda gradient: _kept(backend, lines, gradient)
    )


def _kept(backend: Backend, lines: Lines, gradient: Raw) -> Raw:
    return keep(choose(backend, [gradient]), lines, gradient, None)


def stuff(engine: Engine, lines: Lines, raw: Raw, fill: Number | None) -> Raw:
    backend = engine.backend
    if not backend.records_gradient(raw):
        return engine.stuff(lines, raw, fill)
    if not _takes(engine):
        return engine.portable.stuff(lines, raw, fill)
    return backend.linear(
        raw, lambda raw: engine.stuff(lines, raw, fill), lambda gradient: _kept(backend, lines, gradient)
    )


def fence(engine: Engine, lines: Lines, raw: Raw) -> Raw:
    """The same valid values, but a gradient that arrives in the padding is dropped. It copies only if it must."""
    backend = engine.backend
    if not _takes(engine):
        return engine.gate(lines, raw)
    return backend.linear(raw, backend.stop_gradient, lambda gradient: _kept(backend, lines, gradient))


def copy(
    engine: Engine, source: Lines, target: Lines, raw: Raw, axes: Axes, between: int, first: Raw, flips: int, fill: Raw
) -> Raw:
    backend = engine.backend
    if not backend.records_gradient(raw):
        return engine.copy(source, target, raw, axes, between, first, flips, fill)
    if not _takes(engine, axes):
        return engine.portable.copy(source, target, raw, axes, between, first, flips, fill)
    back = _swapped(flips)

    def adjoint(gradient: Raw) -> Raw:
        moved = copy(choose(backend, [gradient]), target, source, gradient, None, between, first * -1, back, None)
        return restored(backend, moved, axes)

    return backend.linear(raw, lambda raw: engine.copy(source, target, raw, axes, between, first, flips, fill), adjoint)


def _swapped(flags: int) -> int:
    """What held for the source holds for the target, and the other way round."""
    return (flags & (FLIP_SOURCE | ONE_SOURCE)) << 1 | (flags & (FLIP_TARGET | ONE_TARGET)) >> 1


def slide(engine: Engine, lines: Lines, raw: Raw, axes: Axes, extent: Size, first: int, flags: int, fill: Raw) -> Raw:
    backend = engine.backend
    if not backend.records_gradient(raw):
        return engine.slide(lines, raw, axes, extent, first, flags, fill)
    if not _takes(engine, axes):
        return engine.portable.slide(lines, raw, axes, extent, first, flags, fill)

    def adjoint(gradient: Raw) -> Raw:
        moved = slide(choose(backend, [gradient]), lines, gradient, None, extent, -first, _swapped(flags), None)
        return restored(backend, moved, axes)

    return backend.linear(raw, lambda raw: engine.slide(lines, raw, axes, extent, first, flags, fill), adjoint)


def join(engine: Engine, target: Lines, parts: Sequence[Part], between: int) -> Raw:
    backend, raws = engine.backend, [raw for _, raw, _ in parts]
    if not any([backend.records_gradient(raw) for raw in raws]):
        return engine.join(target, parts, between)
    layouts = [(source, axes) for source, _, axes in parts]

    def forward(*raws: Raw) -> Raw:
        return engine.join(target, [(source, raw, axes) for (source, axes), raw in zip(layouts, raws)], between)

    def adjoint(gradient: Raw, wanted: Sequence[bool]) -> list[Raw]:
        engine, results = choose(backend, [gradient]), []
        first: Raw = 0
        for (source, axes), is_wanted in zip(layouts, wanted):
            moved = copy(engine, target, source, gradient, None, between, first, 0, None) if is_wanted else None
            results.append(_summed_to(backend, moved, axes) if is_wanted else None)
            first = source.beside(target.backend, target.like).lengths() + first
        return results

    result = backend._nonlinear(raws, forward, adjoint, "nothing") if _takes(engine) else None
    return engine.portable.join(target, parts, between) if result is None else result


def take(engine: Engine, picks: Picks, raw: Raw, axes: Axes) -> Raw:
    backend = engine.backend
    if not backend.records_gradient(raw):
        return engine.take(picks, raw, axes)
    picks = picks.settle(backend)
    if not _takes(engine, axes):
        return engine.portable.take(picks, raw, axes)
    return backend.linear(
        raw,
        lambda raw: engine.take(picks, raw, axes),
        lambda gradient: restored(backend, scatter(choose(backend, [gradient]), "sum", picks, gradient, None), axes),
    )


def scatter(engine: Engine, mode: str, picks: Picks, raw: Raw, axes: Axes) -> Raw:
    backend = engine.backend
    if not backend.records_gradient(raw):
        return engine.scatter(mode, picks, raw, axes)
    picks = picks.settle(backend)
    if not (_takes(engine) if mode == "sum" else mode == "mean" and _takes_floats(engine, raw)):
        return engine.portable.scatter(mode, picks, _arranged_over(backend, raw, axes, picks.target.shape), None)

    def adjoint(gradient: Raw) -> Raw:
        engine = choose(backend, [gradient])
        gradient = gradient if mode == "sum" else _shared_out(engine, picks, gradient)
        return _summed_to(backend, take(engine, picks, gradient, None), axes)

    return backend.linear(raw, lambda raw: engine.scatter(mode, picks, raw, axes), adjoint)


def _shared_out(engine: Engine, picks: Picks, gradient: Raw) -> Raw:
    """Each row divided by the number of rows that are sent to it."""
    backend, dtype, shape = engine.backend, engine.backend.dtype(gradient), picks.source.shape
    ones = backend.full(picks.target.shape, 1.0, accumulator("rfx", dtype), engine.like)
    counts = backend.elementwise("maximum", engine.scatter("sum", picks, ones, None), 1.0)
    counts = backend.reshape(counts, [*shape, *[1] * (len(backend.shape(gradient)) - len(shape))])
    return backend.cast(backend.elementwise("truediv", backend.cast(gradient, backend.dtype(ones)), counts), dtype)


def reduce(engine: Engine, mode: str, lines: Lines, packed: bool, raw: Raw, axes: Axes) -> Raw:
    backend = engine.backend
    if not backend.records_gradient(raw):
        return engine.reduce(mode, lines, packed, raw, axes)
    extent = backend.shape(raw)[lines.kept] if packed else 0
    slope = "mean" if mode == "centre" else mode

    def forward(raw: Raw) -> Raw:
        return engine.reduce(mode, lines, packed, raw, axes)

    def adjoint(gradient: Raw, wanted: Sequence[bool], *saved: Raw) -> list[Raw]:
        engine, raw = _for_gradient(backend, gradient, *saved), saved[0] if saved else None
        return [engine.reduce_gradient(slope, lines, packed, raw, axes, gradient, extent)]

    result = None
    if _takes_floats(engine, raw):
        result = backend._nonlinear([raw], forward, adjoint, "nothing" if slope in ("sum", "mean") else "operands")
    return engine.portable.reduce(mode, lines, packed, raw, axes) if result is None else result


def softmax(engine: Engine, log: bool, lines: Lines, packed: bool, raw: Raw, axes: Axes) -> Raw:
    backend = engine.backend
    if not backend.records_gradient(raw):
        return engine.softmax(log, lines, packed, raw, axes)

    def forward(raw: Raw) -> Raw:
        return engine.softmax(log, lines, packed, raw, axes)

    def adjoint(gradient: Raw, wanted: Sequence[bool], result: Raw) -> list[Raw]:
        return [_for_gradient(backend, gradient, result).softmax_gradient(log, lines, packed, result, axes, gradient)]

    result = backend._nonlinear([raw], forward, adjoint, "result") if _takes_floats(engine, raw, True) else None
    return engine.portable.softmax(log, lines, packed, raw, axes) if result is None else result


def scan(engine: Engine, lines: Lines, raw: Raw, backward: bool) -> Raw:
    backend = engine.backend
    if not backend.records_gradient(raw):
        return engine.scan(lines, raw, backward)
    if not _takes(engine):
        return engine.portable.scan(lines, raw, backward)
    return backend.linear(
        raw,
        lambda raw: engine.scan(lines, raw, backward),
        lambda gradient: scan(choose(backend, [gradient]), lines, gradient, not backward),
    )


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
    if _takes(engine):
        result = backend._nonlinear([a, b], lambda a, b: engine.matmul(a, b, sizes), adjoint, "operands")
    return engine.portable.matmul(a, b, sizes) if result is None else result


def clip(engine: Engine, lines: Lines, raw: Raw, low: float, high: float) -> Raw:
    """For an array whose gradient is recorded."""
    backend = engine.backend

    def adjoint(gradient: Raw, wanted: Sequence[bool], raw: Raw) -> list[Raw]:
        return [_for_gradient(backend, gradient, raw).clip_gradient(lines, raw, low, high, gradient)]

    result = None
    if _takes(engine):
        result = backend._nonlinear([raw], lambda raw: engine.clip(lines, raw, low, high), adjoint, "operands")
    return engine.portable.clip(lines, raw, low, high) if result is None else result


def combine(engine: Engine, op: str, lines: Lines, a: Raw, b: Raw, lacking: Sequence[tuple[int, ...]]) -> Raw:
    """For operands of which one has its gradient recorded. ``lacking`` has the axes along which each is broadcast."""
    backend = engine.backend
    sums = len(lacking[0]) > 0 or len(lacking[1]) > 0
    if not backend._takes_adjoints(sums):
        if sums:
            a, b = _broadcast(backend, a, b, lacking)  # the backend's own way keeps the digits of their gradients
        if op in ("add", "sub") or (op == "mul" and type(a) is float) or type(b) is float:
            return engine.gate(lines, backend.elementwise(op, a, b))
        if op == "mul" and not lacking[0] and not lacking[1]:
            return backend.elementwise(op, engine.gate(lines, a), engine.gate(lines, b))
        return engine.portable.combine(op, lines, a, b)
    first, second = a if type(a) is float else None, b if type(b) is float else None  # the adjoint must hold no array
    raws = [a, b] if first is None and second is None else [a] if first is None else [b]
    shapes = [backend.shape(raw) if axes else None for raw, axes in zip((a, b), lacking)]
    square = a is b and op == "mul"

    def operands(raws: Sequence[Raw]) -> tuple[Raw, Raw]:
        return raws[0] if first is None else first, raws[-1] if second is None else second

    def adjoint(gradient: Raw, wanted: Sequence[bool], *saved: Raw) -> list[Raw]:
        engine, (a, b) = choose(backend, (gradient, *saved)), operands(saved or [None])
        for_a, for_b = first is None and wanted[0], second is None and wanted[-1]
        if op == "mul":
            left = _combined(engine, op, lines, gradient, b, lacking[1]) if for_a else None
            right = left if square else _combined(engine, op, lines, gradient, a, lacking[0]) if for_b else None
        elif op == "truediv":
            left = _combined(engine, op, lines, gradient, b, lacking[1])
            right = _combined(engine, "mul", lines, left, a, lacking[0]) if for_b else None
            right = _combined(engine, op, lines, right, b, lacking[1]) if for_b else None
        else:
            left = right = keep(engine, lines, gradient, None)
        results = [_unbroadcast(backend, left, lacking[0], shapes[0]) if for_a else None] if first is None else []
        if second is None:
            right = _unbroadcast(backend, right, lacking[1], shapes[1]) if for_b else None
            results.append(backend.elementwise("neg", right) if for_b and op in ("sub", "truediv") else right)
        return results

    saves: Saved = "operands" if (op == "mul" and len(raws) == 2) or (op == "truediv" and second is None) else "nothing"

    def forward(*raws: Raw) -> Raw:
        return backend.elementwise(op, *operands(raws)) if lean else engine.combine(op, lines, *operands(raws))

    lean = backend.tracing()  # in a graph, zeros in the padding would take a pass of their own
    result = backend._nonlinear(raws, forward, adjoint, saves)
    return engine.portable.combine(op, lines, a, b) if result is None else result


def _broadcast(backend: Backend, a: Raw, b: Raw, lacking: Sequence[tuple[int, ...]]) -> tuple[Raw, Raw]:
    """Two aligned arrays in their joint shape. One of them may lack the first axes."""
    first, second = backend.shape(a), backend.shape(b)
    rank = max(len(first), len(second))
    shape = [(second if axis in lacking[0] else first)[axis - rank] for axis in range(rank)]
    return backend.broadcast_to(a, shape) if lacking[0] else a, backend.broadcast_to(b, shape) if lacking[1] else b


def _combined(engine: Engine, op: str, lines: Lines, gradient: Raw, other: Raw, lacking: tuple[int, ...]) -> Raw:
    backend = engine.backend
    records = backend.records_gradient(gradient) or (type(other) is not float and backend.records_gradient(other))
    if records and not backend.tracing():
        return combine(engine, op, lines, gradient, other, [(), lacking])
    return engine.combine(op, lines, gradient, other)


def _unbroadcast(backend: Backend, gradient: Raw, axes: Sequence[int], shape: Sequence[Size] | None) -> Raw:
    return gradient if shape is None else backend.reshape(_summed(backend, gradient, axes), shape)
