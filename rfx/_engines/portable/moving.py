"""Moving rows by a flat index, in the framework's own ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..._backends import NUMPY, Backend, Number, Raw, Size, under_dynamo
from ..._backends.dtypes import index_number
from ..axes import Axes, arranged, both, product, take_vector
from ..plans import FLIP_SOURCE, FLIP_TARGET, Copy, Lines
from .grouping import take_often
from .indices import lasts, multiples, steps, within
from .planning import beside
from .time_major import SPARSE

if TYPE_CHECKING:
    from .engine import Engine, Part

_FEW_PARTS = 3  # each of so many takes a pass over the index of a join; more take one together


class Lookup(NamedTuple):
    """``[over..., row...] -> [into..., row...]``, by an ``index`` into the flat ``over`` that ``lines`` has made."""

    lines: Lines
    flat: Raw
    over: Sequence[Size]
    into: Sequence[Size]
    holes: bool = True  # the index may hold -1
    repeats: Size | None = None  # how often it may name a position, if more than once


def taken(engine: Engine, lookup: Lookup, raw: Raw, axes: Axes, fill: Number | None) -> Raw:
    """The array may hold the axes of ``over`` in any order, or in part. Then the index is translated, not the data."""
    lines, index, over, into, holes, repeats = lookup
    backend, shape = engine.backend, engine.backend.shape(raw)
    order = tuple(range(len(shape))) if axes is None else axes
    given, rest = order[: len(over)], order[len(over) :]
    own = tuple(sorted([axis for axis in given if axis >= 0]))
    sizes, row = [over[given.index(axis)] for axis in own], [shape[axis] for axis in rest]
    if own != given:
        index = _translated(lookup, sizes, tuple([own.index(axis) if axis >= 0 else -1 for axis in given]))
    holes = holes and (lines.backend is not NUMPY or bool((index < 0).any()))
    rows = backend.reshape(arranged(backend, raw, own + rest), [product(sizes), product(row)])
    index = engine.bring(index)
    if (repeats is not None or -1 in given) and backend.records_gradient(rows):
        most = product([size for size, axis in zip(over, given) if axis < 0]) * (1 if repeats is None else repeats)
        return backend.reshape(take_often(engine, rows, index, most, holes=holes, fill=fill), [*into, *row])
    return backend.reshape(backend.take_rows(rows, index, holes, fill), [*into, *row])


def _translated(lookup: Lookup, sizes: Sequence[Size], axes: tuple[int, ...]) -> Raw:
    """The flat index into ``over``, as one into an array of the shape ``sizes`` that has those Axes.

    Looking it up takes fewer ops than dividing, but a number for each padded position.
    """
    lines, index, over, _, holes, _ = lookup
    backend = lines.backend
    if not under_dynamo() and (product(over) > SPARSE * backend.shape(index)[0]) is True:  # and not a symbol
        result, rest = index * 0, index
        for size, axis in zip(over[::-1], axes[::-1]):
            result = result if axis < 0 else result + rest % size * product(sizes[axis + 1 :])
            rest = rest // size
        return backend.where(index >= 0, result, -1) if holes else result
    numbers = arranged(backend, backend.reshape(backend._multiples(product(sizes), 1, lines.device), sizes), axes)
    numbers = backend.reshape(backend.broadcast_to(numbers, over), [product(over)])
    return take_vector(backend, numbers, index, holes, -1)


def together(engine: Engine, a: Lines, b: Lines) -> tuple[Lines, Lines]:
    """Two plans on one backend."""
    if a.backend is b.backend:
        return a, b
    return beside(a, engine.backend, engine.device), beside(b, engine.backend, engine.device)


def copy(engine: Engine, plan: Copy, raw: Raw, axes: Axes, fill: Number | None) -> Raw:
    """``Engine.copy``."""
    (source, target), first, flips = together(engine, plan.source, plan.target), plan.first, plan.flips
    backend, elementwise, number = target.backend, target.backend.elementwise, isinstance(first, int)
    if number:
        first = index_number(backend, first)
    else:
        first = backend.reshape(backend.convert(first, target.device), [*target.outer, 1])
    plan = Copy(source, target, first, flips, plan.between, plan.complete)
    if number and not flips and _fixed_widths(source, target) and (axes is None or -1 not in axes):
        return _shifted(engine, plan, arranged(engine.backend, raw, axes), fill)
    along: Raw = None if target.widthless else steps(target)  # None stands for 0
    if flips & FLIP_TARGET and along is not None:
        along = elementwise("sub", target.limits() - 1, along)
    inside = within(target)
    if not plan.complete:
        if not number or first < 0:
            along = backend.full([1], 0, backend._index, target.device) if along is None else along
            inside = both(backend, inside, elementwise("ge", along, first * -1))
        if not number or first > 0 or source is not target:
            room = source.limits() if number and first == 0 else elementwise("sub", source.limits(), first)
            inside = both(backend, inside, elementwise("gt", room, 0 if along is None else along))
    index = lasts(source) if flips & FLIP_SOURCE else multiples(target, source.width)
    if not number or first != 0:
        index = elementwise("sub" if flips & FLIP_SOURCE else "add", index, first)
    index = index if along is None else elementwise("sub" if flips & FLIP_SOURCE else "add", index, along)
    index = index if inside is None else backend.where(inside, index, -1)
    lookup = _along_lines(target, index, [] if source.widthless else [source.width], holes=True)
    return _taken_around(engine, lookup, raw, axes, plan.between, fill=fill)


def _fixed_widths(*plans: Lines) -> bool:
    return not under_dynamo() and all([not lines.widthless and type(lines.width) is int for lines in plans])


def _shifted(engine: Engine, plan: Copy, raw: Raw, fill: Number | None) -> Raw:
    """A copy in which all lines move alike takes no index."""
    source, target, first, _, between, _ = plan
    backend, shape = engine.backend, engine.backend.shape(raw)
    axis, head, start = len(target.outer) + between, min(max(-first, 0), target.width), min(max(first, 0), source.width)
    moved, blank = min(source.width - start, target.width - head), backend._constant(fill, raw)
    before, after = [
        [backend.broadcast_to(blank, [*shape[:axis], size, *shape[axis + 1 :]])] if size else []
        for size in (head, target.width - head - moved)
    ]
    raw = raw if moved == source.width else backend._split(raw, axis, [start, moved, source.width - start - moved])[1]
    raw, inside = backend._concat_along([*before, raw, *after], axis), within(target)
    if not source.whole and (first > 0 or source is not target):
        room = source.limits() - first if first else source.limits()
        inside = both(target.backend, inside, target.backend.elementwise("gt", room, steps(target)))
    if inside is None:
        return raw
    *outer, width = target.backend.shape(inside)
    inside = target.backend.reshape(inside, [*outer, *[1] * between, width, *[1] * (len(shape) - axis - 1)])
    return backend.where(engine.bring(inside), raw, fill)


def _along_lines(target: Lines, index: Raw, width: list[Size], *, holes: bool) -> Lookup:
    """The rows that an aligned index names among those of all lines of that width."""
    backend, outer = target.backend, target.outer
    index = backend.reshape(backend.broadcast_to(index, [*outer, target.width]), [product(target.shape)])
    return Lookup(target, index, [*outer, *width], target.shape, holes)


def _taken_around(engine: Engine, lookup: Lookup, raw: Raw, axes: Axes, between: int, *, fill: Number | None) -> Raw:
    """``taken``, of an array that has axes ``between`` those of the lines and the width."""
    backend, count, end = engine.backend, len(lookup.lines.outer), len(lookup.over) + between
    order = tuple(range(len(backend.shape(raw)))) if axes is None else axes
    order = order[:count] + order[count + between : end] + order[count : count + between] + order[end:]
    raw = taken(engine, lookup, raw, order, fill)
    if lookup.lines.widthless or not between:
        return raw
    rank, end = len(backend.shape(raw)), count + 1 + between
    return backend.transpose(raw, [*range(count), *range(count + 1, end), count, *range(end, rank)])


def join(engine: Engine, target: Lines, parts: Sequence[Part], between: int) -> Raw:
    """``Engine.join``."""
    backend, outer, last = engine.backend, target.outer, len(target.outer) + between
    raws, sources = [], []
    for source, raw, axes in parts:
        source, target = together(engine, source, target)
        raw = arranged(backend, raw, axes)
        shape = backend.shape(raw)
        middle, row = shape[len(outer) : last], shape[last + (not source.widthless) :]
        raw = backend.reshape(raw, [*shape[:last], 1, *row]) if source.widthless else raw
        raws.append(backend.broadcast_to(raw, [*outer, *middle, source.width, *row]))
        sources.append(source)
    sources = [beside(source, target.backend, target.device) for source in sources]
    if gapless(backend, target, sources):
        return backend._concat_along(raws, last)
    width = sum([source.width for source in sources])
    blank = backend.broadcast_to(backend._constant(None, raws[0]), [*outer, *middle, 1, *row])  # for the padding
    wide = backend._concat_along([*raws, blank], last)
    index = _past_the_gaps(target, sources, width + 1)
    index = target.backend.where(within(target), index, multiples(target, width + 1, width))
    return _taken_around(engine, _along_lines(target, index, [width + 1], holes=False), wide, None, between, fill=None)


def gapless(backend: Backend, target: Lines, sources: Sequence[Lines]) -> bool:
    """Whether a join is known to be the sources side by side."""
    whole = all([source.whole for source in sources])
    return whole and bool(backend.decide(sum([source.width for source in sources]) == target.width))


def _past_the_gaps(target: Lines, sources: Sequence[Lines], step: Size) -> Raw:
    """Where each position of the target lies, with the padded sources side by side in lines of ``step`` rows."""
    backend, device, width, count = target.backend, target.device, target.width, product(target.outer)
    along, firsts, elementwise = steps(target), multiples(target, step), target.backend.elementwise
    if len(sources) <= _FEW_PARTS:
        end, start, shift = None, 0, firsts
        for source in sources[:-1]:
            end = source.limits() if end is None else elementwise("add", end, source.limits())
            start = start + source.width
            later = elementwise("sub", multiples(target, step, start), end)
            shift = backend.where(elementwise("lt", along, end), shift, later)
        return elementwise("add", shift, along)
    lengths = backend.concat([backend.reshape(source.lengths(), [1, count]) for source in sources[:-1]])
    widths = backend.concat([backend.full([1, 1], source.width, backend._index, device) for source in sources[:-1]])
    ends = elementwise("minimum", backend.cumsum(lengths, 0), width)
    places = backend.reshape(ends + backend.arange(count, device) * (width + 1), [(len(sources) - 1) * count])
    gaps = backend.reshape(widths - lengths, [(len(sources) - 1) * count, 1])
    gaps = backend.reshape(backend.scatter_rows("sum", gaps, places, count * (width + 1), 0), [count, width + 1])
    skipped = backend.reshape(backend.cumsum(backend.narrow(gaps, 1, width), 1), [*target.outer, width])
    return elementwise("add", elementwise("add", along, skipped), firsts)
