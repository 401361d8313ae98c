"""The primitives, each defined in the framework's own ops: the portable engine, which all others extend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._backends import NUMPY, Array, Backend, Number, Raw, Size, under_dynamo
from .._backends.dtypes import index_beside, index_number
from . import ordering, products, scanning, sliding
from .grouping import Grouping, Indexed, Padded, take_often
from .lines import (
    FLIP_SOURCE,
    FLIP_TARGET,
    ONE_SOURCE,
    ONE_TARGET,
    Axes,
    Bound,
    Lines,
    Picks,
    arranged,
    product,
    take_vector,
)
from .rules import Rule

if TYPE_CHECKING:
    from .mirrors import Twin

_FEW_PARTS = 3  # each of so many takes a pass over the index of a join; more take one together
SPARSE = 8  # padded positions for each row, beyond which nothing is to be made for each position
Part = tuple[Lines, Raw, Axes]


class Engine:
    """Runs primitives on the arrays of ``backend``, on the device of the array ``like`` (the host, if that is None).

    An operand comes with the Axes that arrange it as its plan sees it; one of -1 is broadcast. A result is arranged
    already, unless it has the operand's shape. Padding is never used, and a result has zeros or ``fill`` there.
    """

    __slots__ = ("backend", "like")
    name = "portable"

    def __init__(self, backend: Backend, like: Raw) -> None:
        self.backend = backend
        self.like = like

    @property
    def portable(self) -> Engine:
        """The engine whose ops the framework can differentiate by itself."""
        return Engine(self.backend, self.like)

    def bring(self, raw: Raw) -> Raw:
        """An array of NumPy or of this backend, as this engine takes it."""
        return self.backend.convert(raw, self.like)

    def exceeds(self, size: Size, limit: int) -> bool:
        """Whether a size, which may be a symbol, is known to be above a limit."""
        return isinstance(size, int) and bool(self.backend.decide(size > limit))

    # Planning

    def plan(
        self,
        shape: list[Size],
        kept: int,
        unit: bool,
        bounds: Sequence[Bound],
        mask: Raw = None,
        mask_axes: Axes = None,
        longest_first: bool = False,
    ) -> Lines:
        """Lengths and a mask as lines. What can be read on the host is planned in NumPy, whose calls cost least."""
        views = self._on_host([*[bound[1] for bound in bounds], *([] if mask is None else [mask])], shape)
        if views is None:
            return Lines(self.backend, self.like, shape, kept, unit, bounds, mask, mask_axes, longest_first)
        bounds = [(axis, view, axes) for (axis, _, axes), view in zip(bounds, views)]
        return Lines(
            NUMPY, None, shape, kept, unit, bounds, mask if mask is None else views[-1], mask_axes, longest_first
        )

    def admit(self, sizes: Raw, width: Size, problem: str) -> Lines:
        """The plan of a line for each of some sizes on the device. It asserts that they are from 0 to ``width``."""
        backend, outer = self.backend, self.backend.shape(sizes)
        sizes = index_beside(backend, sizes, self.like)
        lines = Lines(backend, self.like, [*outer, width], 0, False, (), None, None, False)
        lengths = backend.clamp(sizes, 0, width)
        backend.check(backend.elementwise("eq", lengths, sizes), problem)
        return lines.with_lengths(lengths, width)

    def own(self, lines: Lines) -> Lines:
        """A plan of the host's, uploaded."""
        return lines.beside(self.backend, self.like)

    def near(self, lines: Lines) -> Lines:
        """The plan; or if that is on the host, and its lengths are on this device too, the same one there."""
        if self.like is None or lines.backend is not NUMPY or under_dynamo() or lines.twin is None:
            return lines
        return lines.twin.near(self) or lines

    def cut(self, lines: Lines, bounds: Sequence[Raw], axes: Sequence[Axes], width: Size | None) -> tuple[Raw, Lines]:
        """``line[start:stop][:size]`` of each line: where that begins, and its plan, by default as wide as the longest.

        Each of the three ``bounds`` is an int or an array over the lines, and the last two may be None.
        """
        arrays = [raw for raw in bounds if raw is not None and not isinstance(raw, int)]
        if lines.backend is NUMPY and self._on_host(arrays, [] if width is None else [width]) is None:
            lines = lines.beside(self.backend, self.like)
        planner, lengths = lines.backend, lines.lengths()
        elementwise = planner.elementwise

        def given(raw: Raw, own: Axes) -> Raw:
            if isinstance(raw, int):
                return index_number(planner, raw)
            raw = self.backend.view(raw) if planner is NUMPY and type(raw) is not np.ndarray else raw
            return arranged(planner, index_beside(planner, raw, lines.like), own)

        def not_negative(raw: Raw) -> Raw:
            return max(raw, 0) if isinstance(raw, int) else elementwise("maximum", raw, 0)

        def position(raw: Raw) -> Raw:
            if isinstance(raw, int):
                return not_negative(lengths + raw) if raw < 0 else elementwise("minimum", lengths, raw)
            raw = planner.where(raw < 0, elementwise("add", raw, lengths), raw)
            return elementwise("minimum", not_negative(raw), lengths)

        start, stop, size = [None if raw is None else given(raw, own) for raw, own in zip(bounds, axes)]
        first = position(start)
        kept = lengths - first if stop is None else not_negative(elementwise("sub", position(stop), first))
        kept = kept if size is None else elementwise("minimum", kept, not_negative(size))
        result = lines.with_lengths(kept, width, self._cut_twin(lines, bounds, axes, width))
        result._known["cut"] = True  # so a copy finds each of its rows
        return first, result

    def chain(self, parts: Sequence[Lines], width: Size | None) -> Lines:
        """The plan of lines that are as long as those of the parts together, by default as wide as the longest."""
        twin = self._chain_twin(parts, width)
        if any([lines.backend is not NUMPY for lines in parts]):
            parts = [lines.beside(self.backend, self.like) for lines in parts]
        lengths = parts[0].lengths()
        for lines in parts[1:]:
            lengths = lines.backend.elementwise("add", lengths, lines.lengths())
        return parts[0].with_lengths(lengths, width, twin)

    def derive(self, lengths: Raw, rule: Rule) -> Raw:
        """New lengths for those in an array of the backend's dtype for indices."""
        return rule(self.backend, lengths)

    def _cut_twin(self, lines: Lines, bounds: Sequence[Raw], axes: Sequence[Axes], width: Size | None) -> Twin | None:
        twin = None if lines.backend is NUMPY else lines.twin
        return None if twin is None else twin.cut(self.backend, bounds, axes, width)

    def _chain_twin(self, parts: Sequence[Lines], width: Size | None) -> Twin | None:
        for lines in parts:
            if lines.backend is not NUMPY and lines.twin is not None:
                return lines.twin.chain(parts, width)
        return None

    def has_totals(self, lines: Lines, totals: Raw, axes: Axes) -> bool:
        """Whether each group is known to have as many rows as an int or an array says. If not, the op must check.

        An engine may leave the check to the next ``pack`` or ``pad`` by this plan, and say True.
        """
        twin = lines.twin if lines.backend is not NUMPY and isinstance(totals, int) else None
        return twin is not None and twin.has_totals(totals)

    def pick(self, source: Lines, target: Lines, index: Raw, axes: Axes, mode: int, problem: str) -> Picks:
        """An index as a plan. One that is refused raises ``Refused``, here or on use, or asserts with ``problem``."""
        if not isinstance(index, int):
            views = self._on_host([index], []) if target.backend is NUMPY else None
            index = index if views is None else views[0]
            if views is None or source.backend is not NUMPY:
                target = target.beside(self.backend, self.like)
        source, target = self._together(source, target)
        picks = Picks(source, target, index, axes, mode)
        picks.flat(problem)
        return picks

    def extremes(self, raw: Raw) -> tuple[int, int] | None:
        """The smallest and the largest of 0 and some integers, or None if they cannot be read now."""
        values = self.backend.view(raw)
        return None if values is None else (int(values.min(initial=0)), int(values.max(initial=0)))

    def _on_host(self, arrays: Sequence[Raw], shape: Sequence[Size]) -> list[Raw] | None:
        if self.like is not None or under_dynamo() or not all([type(size) is int for size in shape]):
            return None
        views = [raw if type(raw) is np.ndarray else self.backend.view(raw) for raw in arrays]
        return None if any([view is None for view in views]) else views

    # Moving rows of any dtype

    def pack(self, lines: Lines, raw: Raw, axes: Axes, extent: Size, fill: Number | None, tight: bool) -> Raw:
        """``[groups..., lines..., width, row...] -> [groups..., extent, row...]``. ``tight``: one group fills it."""
        lines.check_totals()
        lines, into = self.near(lines), [*lines.shape[: lines.kept], extent]
        last = len(lines.shape) - 1
        if axes is not None and axes[last] < 0 and not lines.unit:  # a line's rows are all the same one
            axes, owners = axes[:last] + axes[last + 1 :], lines.owner_index(extent)
            return self._taken(lines, raw, axes, lines.outer, into, owners, not tight, fill, lines.width)
        return self._taken(lines, raw, axes, lines.shape, into, lines.pack_index(extent, tight), not tight, fill)

    def pad(
        self, lines: Lines, raw: Raw, axes: Axes, fill: Number | None, tight: bool, backup: Raw, backup_axes: Axes
    ) -> Raw:
        """The inverse of ``pack``. Valid positions that take no row have those of ``backup``, if there is one."""
        lines.check_totals()
        backend, raw, lines = self.backend, arranged(self.backend, raw, axes), self.near(lines)
        shape = backend.shape(raw)
        groups, extent, row = lines.shape[: lines.kept], shape[lines.kept], shape[lines.kept + 1 :]
        if axes is not None and -1 in axes:
            raw = backend.broadcast_to(raw, [*groups, extent, *row])
        rows = backend.reshape(raw, [product(groups) * extent, product(row)])
        result, size = None, product(lines.shape)
        if tight and lines.in_order and not lines.masked and self.like is None:
            counts = self.bring(lines.backend.reshape(lines.counts(), [product(lines.outer)]))
            result = backend.pad_lines(rows, counts, lines.width, fill)
        elif tight and lines.tight_index() is not None:
            result = backend._put_rows(rows, lines.tight_index(), size, fill)
        if result is None:
            result = backend.spread_rows(rows, self.bring(lines.pad_index(extent)), fill)
        result = backend.reshape(result, [*lines.shape, *row])
        if backup is None:
            return result
        backup = self._chosen(lines, lines.within(), arranged(backend, backup, backup_axes), fill)
        chosen = lines.backend.reshape(lines.selected(), lines.shape)
        return backend.where(backend.reshape(self.bring(chosen), [*lines.shape, *[1] * len(row)]), result, backup)

    def keep(self, lines: Lines, raw: Raw, fill: Number | None) -> Raw:
        """The array with ``fill`` in its padding."""
        return self._chosen(lines, lines.valid(), raw, fill)

    def valid(self, lines: Lines, rank: int) -> Raw:
        """Whether a position counts, to be broadcast over an array of that rank. None stands for True throughout."""
        valid = lines.valid()
        return None if valid is None else self._spread(lines, valid, rank)

    def gate(self, lines: Lines, raw: Raw) -> Raw:
        """While tracing: the array with anything in its padding, which passes no gradient."""
        valid = self.valid(lines, len(self.backend.shape(raw)))
        return raw if valid is None else self.backend._gate(valid, raw)

    def stuff(self, lines: Lines, raw: Raw, fill: Number | None) -> Raw:
        """The array with a valid row in its padding, or ``fill`` if it has none. That passes no gradient."""
        backend, planner, size = self.backend, lines.backend, product(lines.shape)
        row = backend.shape(raw)[len(lines.shape) :]
        numbers = planner.where(planner.reshape(lines.selected(), [size]), planner._numbers(size, lines.like), -1)
        last = planner.reduce("max", planner.reshape(numbers, [size, 1]), 0, -1)
        rows = backend.reshape(backend.stop_gradient(raw), [size, product(row)])
        spare = backend.take_rows(rows, self.bring(last), True, fill)
        return self._chosen(lines, lines.valid(), raw, backend.reshape(spare, [*[1] * len(lines.shape), *row]))

    def copy(
        self,
        source: Lines,
        target: Lines,
        raw: Raw,
        axes: Axes,
        between: int,
        first: Raw,
        flips: int,
        fill: Number | None,
    ) -> Raw:
        """Row j of each target line is row ``first + j`` of the source's, if it has one, and else ``fill``.

        ``first`` is an int, or an array over the lines. The array has ``between`` axes between those and the width.
        """
        source, target = self._together(source, target)
        planner, elementwise, number = target.backend, target.backend.elementwise, isinstance(first, int)
        if number:
            first = index_number(planner, first)
            if not flips and _fixed_widths(source, target) and (axes is None or -1 not in axes):
                return self._shifted(source, target, arranged(self.backend, raw, axes), between, first, fill)
        else:
            first = planner.reshape(planner.convert(first, target.like), [*target.outer, 1])
        steps: Raw = None if target.unit else target.steps()  # None stands for 0
        if flips & FLIP_TARGET and steps is not None:
            steps = elementwise("sub", target.limits() - 1, steps)
        inside = target.within()
        if "cut" not in target._known:
            if not number or first < 0:
                steps = planner.full([1], 0, planner._index, target.like) if steps is None else steps
                inside = target._both(inside, elementwise("ge", steps, first * -1))
            if not number or first > 0 or source is not target:
                room = source.limits() if number and first == 0 else elementwise("sub", source.limits(), first)
                inside = target._both(inside, elementwise("gt", room, 0 if steps is None else steps))
        index = target.multiples(source.width)
        if flips & FLIP_SOURCE:
            index = elementwise("sub", elementwise("add", index, source.limits()), first + 1)
        elif not number or first != 0:
            index = elementwise("add", index, first)
        index = index if steps is None else elementwise("sub" if flips & FLIP_SOURCE else "add", index, steps)
        return self._along_lines(target, raw, axes, between, [] if source.unit else [source.width], index, inside, fill)

    def join(self, target: Lines, parts: Sequence[Part], between: int) -> Raw:
        """Each line of the result is the parts' lines, one after the other. The parts are arranged as in ``copy``."""
        backend, outer, last = self.backend, target.outer, len(target.outer) + between
        raws, sources = [], []
        for source, raw, axes in parts:
            source, target = self._together(source, target)
            raw = arranged(backend, raw, axes)
            shape = backend.shape(raw)
            middle, row = shape[len(outer) : last], shape[last + (not source.unit) :]
            raw = backend.reshape(raw, [*shape[:last], 1, *row]) if source.unit else raw
            raws.append(backend.broadcast_to(raw, [*outer, *middle, source.width, *row]))
            sources.append(source)
        wide = backend._concat_along(raws, last)
        width, sources = backend.shape(wide)[last], [source.beside(target.backend, target.like) for source in sources]
        if all([source.whole for source in sources]) and backend.decide(width == target.width):  # there are no gaps
            return wide
        index = _past_the_gaps(target, sources, target.multiples(width))
        return self._along_lines(target, wide, None, between, [width], index, target.within(), None)

    def slide(
        self, lines: Lines, raw: Raw, axes: Axes, extent: Size, first: int, flags: int, fill: Number | None
    ) -> Raw:
        """``copy`` within the lines of ``[groups..., extent, row...]``, or on a side that the ``flags`` name, of
        ``[lines..., row...]``. An empty line has no row to give."""
        lines, packed = self.near(lines), [*lines.shape[: lines.kept], extent]
        over, into = [lines.outer if flags & side else packed for side in (ONE_SOURCE, ONE_TARGET)]
        return self._taken(lines, raw, axes, over, into, sliding.index_for(lines, extent, first, flags), True, fill)

    def take(self, picks: Picks, raw: Raw, axes: Axes) -> Raw:
        """``[groups..., width, row...] -> [groups..., positions..., row...]``."""
        over, into = picks.source.shape, picks.target.shape
        return self._taken(picks.target, raw, axes, over, into, picks.flat(), True, None, picks.most)

    # Computing

    def scatter(self, mode: str, picks: Picks, raw: Raw, axes: Axes) -> Raw:
        """The inverse of ``take``. Rows that meet are combined as in ``reduce``."""
        raw, over = arranged(self.backend, raw, axes), picks.target.shape
        into, row = picks.source.shape, self.backend.shape(raw)[len(over) :]
        return Indexed(self.backend, self.like, picks.flat(), over, into, row, picks.most).reduce(mode, raw)

    def reduce(self, mode: str, lines: Lines, packed: bool, raw: Raw, axes: Axes) -> Raw:
        """One row for each sequence. That is all lines of a group if they are padded, and one line if ``packed``.

        Packed rows come arranged, and the Axes of padded ones leave those of a row last and in their order. Beside the
        modes of ``scatter`` there are two of floats: ``variance``, and ``centre``, a mean that is exact for equal
        values.
        """
        return self._grouping(lines, packed, self.backend.shape(raw), axes).reduce(mode, raw)

    def reduce_gradient(
        self, mode: str, lines: Lines, packed: bool, raw: Raw, axes: Axes, gradient: Raw, extent: Size
    ) -> Raw:
        """For the operand of ``reduce``, which has ``extent`` rows if packed. A sum and a mean do not need ``raw``."""
        backend = self.backend
        row = backend.shape(gradient)[len(lines.outer) if packed else lines.kept :]
        shape = [*lines.shape[: lines.kept], extent, *row] if packed else [*lines.shape, *row]
        if axes is not None:
            shape = [shape[axes.index(axis)] for axis in range(len(axes))]
        result = self._grouping(lines, packed, shape, axes).reduce_gradient(mode, raw, gradient)
        return backend.broadcast_to(result, shape)

    def softmax(self, log: bool, lines: Lines, packed: bool, raw: Raw, axes: Axes) -> Raw:
        """Over each sequence, as ``reduce`` has them."""
        return self._grouping(lines, packed, self.backend.shape(raw), axes).softmax(raw, log)

    def softmax_gradient(self, log: bool, lines: Lines, packed: bool, result: Raw, axes: Axes, gradient: Raw) -> Raw:
        return self._grouping(lines, packed, self.backend.shape(result), axes).softmax_gradient(result, gradient, log)

    def scan(self, lines: Lines, raw: Raw, backward: bool) -> Raw:
        """The running sum within each line of arranged packed rows: from its start, or ``backward`` from its end."""
        return scanning.scan(self.backend, self.like, self.near(lines), raw, backward)

    def order(self, lines: Lines, packed: bool, raw: Raw, k: Size | None, direction: int) -> Raw:
        """The positions of each line's first ``k`` values in their stable order: ``[lines..., k, row...]``.

        The array is arranged, and each column of a row is ordered on its own. ``ordering`` has the directions. Without
        ``k`` all positions are found, and lie as the array does. Padded lines have no holes, and ``k`` is 1 or at most
        their width.
        """
        return ordering.order(self.backend, self.like, self.near(lines), packed, raw, k, direction)

    def matmul(self, a: Raw, b: Raw, sizes: Array) -> Raw:
        """``[G, M, K]`` times ``[G, K, N]`` of floats, of which only what ``products`` says of the sizes counts."""
        return products.matmul(self.backend, self.like, a, b, sizes)

    def combine(self, op: str, lines: Lines, a: Raw, b: Raw) -> Raw:
        """``add``, ``sub``, ``mul`` or ``truediv`` of floats, with broadcasting. One operand may be a Python float."""
        backend, valid = self.backend, lines.valid()
        if not any([not isinstance(raw, float) and backend.records_gradient(raw) for raw in (a, b)]):
            return self._chosen(lines, valid, backend.elementwise(op, a, b), None)
        if op in ("add", "sub") or isinstance(a, float) or isinstance(b, float):
            if op == "truediv" and not isinstance(b, float):
                b = self._chosen(lines, valid, b, 1.0)
            return self._chosen(lines, valid, backend.elementwise(op, a, b), None)
        # Each operand meets the other's gradient, and 0 * NaN is NaN. So both are masked, and the result need not be.
        rank = max(len(backend.shape(a)), len(backend.shape(b)))
        b = self._chosen(lines, valid, b, None if op == "mul" else 1.0, rank)
        return backend.elementwise(op, self._chosen(lines, valid, a, None, rank), b)

    def clip(self, lines: Lines, raw: Raw, low: float, high: float) -> Raw:
        """Floats within ``low <= high``. On a bound, the gradient passes. The padding may hold anything."""
        backend = self.backend
        if not backend.records_gradient(raw):
            return backend.clamp(raw, low, high)
        inside = backend.elementwise("invert", self._outside(raw, low, high))
        valid = self.valid(lines, len(backend.shape(raw)))
        inside = inside if valid is None else backend.elementwise("and_", inside, valid)
        return backend.where(inside, raw, backend.clamp(backend.stop_gradient(raw), low, high))

    def clip_gradient(self, lines: Lines, raw: Raw, low: float, high: float, gradient: Raw) -> Raw:
        return self.keep(lines, self.backend.where(self._outside(raw, low, high), None, gradient), None)

    # What the definitions share

    def _outside(self, raw: Raw, low: float, high: float) -> Raw:
        elementwise = self.backend.elementwise
        return elementwise("or_", elementwise("lt", raw, low), elementwise("gt", raw, high))

    def _together(self, a: Lines, b: Lines) -> tuple[Lines, Lines]:
        if a.backend is b.backend:
            return a, b
        return a.beside(self.backend, self.like), b.beside(self.backend, self.like)

    def _chosen(self, lines: Lines, valid: Raw, raw: Raw, other: Raw, rank: int | None = None) -> Raw:
        """``raw`` where an aligned array of the plan's is True, and else ``other``."""
        if valid is None:
            return raw
        rank = len(self.backend.shape(raw)) if rank is None else rank
        return self.backend.where(self._spread(lines, valid, rank), raw, other)

    def _spread(self, lines: Lines, valid: Raw, rank: int) -> Raw:
        """An aligned array of the plan's, to be broadcast over rows."""
        count = len(lines.shape)
        return self.bring(lines.backend.reshape(valid, [*lines.backend.shape(valid)[:count], *[1] * (rank - count)]))

    def _grouping(self, lines: Lines, packed: bool, shape: Sequence[Size], axes: Axes) -> Grouping:
        lines = self.near(lines)
        if not packed:
            return Padded(self.backend, self.like, lines, axes, shape)
        over, row = shape[: lines.kept + 1], shape[lines.kept + 1 :]
        return Indexed(self.backend, self.like, lines.owner_index(over[-1]), over, lines.outer, row, lines.width, lines)

    def _taken(
        self,
        plan: Lines,
        raw: Raw,
        axes: Axes,
        over: Sequence[Size],
        into: Sequence[Size],
        index: Raw,
        holes: bool,
        fill: Number | None,
        repeats: Size | None = None,
    ) -> Raw:
        """``[over..., row...] -> [into..., row...]``: by an index of the plan's into the flat ``over``.

        The array may hold those axes in any order, or only in part. Then the index is translated, not the data.
        If it may name a position more than once, ``repeats`` says how often.
        """
        backend, planner, shape = self.backend, plan.backend, self.backend.shape(raw)
        order = tuple(range(len(shape))) if axes is None else axes
        given, rest = order[: len(over)], order[len(over) :]
        own = tuple(sorted([axis for axis in given if axis >= 0]))
        sizes, row = [over[given.index(axis)] for axis in own], [shape[axis] for axis in rest]
        if own != given:
            places = tuple([own.index(axis) if axis >= 0 else -1 for axis in given])
            index = _translated(plan, index, holes, over, sizes, places)
        holes = holes and (planner is not NUMPY or bool((index < 0).any()))
        rows = backend.reshape(arranged(backend, raw, own + rest), [product(sizes), product(row)])
        index = self.bring(index)
        if (repeats is not None or -1 in given) and backend.records_gradient(rows):
            most = product([size for size, axis in zip(over, given) if axis < 0]) * (1 if repeats is None else repeats)
            return backend.reshape(take_often(backend, self.like, rows, index, holes, fill, most), [*into, *row])
        return backend.reshape(backend.take_rows(rows, index, holes, fill), [*into, *row])

    def _shifted(self, source: Lines, target: Lines, raw: Raw, between: int, first: int, fill: Number | None) -> Raw:
        """A copy in which all lines move alike takes no index."""
        backend, shape, count = self.backend, self.backend.shape(raw), len(target.outer)
        axis, head, start = count + between, min(max(-first, 0), target.width), min(max(first, 0), source.width)
        kept, blank = min(source.width - start, target.width - head), backend._constant(fill, raw)
        before, after = [
            [backend.broadcast_to(blank, [*shape[:axis], size, *shape[axis + 1 :]])] if size else []
            for size in (head, target.width - head - kept)
        ]
        raw = raw if kept == source.width else backend._split(raw, axis, [start, kept, source.width - start - kept])[1]
        raw, inside = backend._concat_along([*before, raw, *after], axis), target.within()
        if not source.whole and (first > 0 or source is not target):
            room = source.limits() - first if first else source.limits()
            inside = target._both(inside, target.backend.elementwise("gt", room, target.steps()))
        if inside is None:
            return raw
        *outer, width = target.backend.shape(inside)
        inside = target.backend.reshape(inside, [*outer, *[1] * between, width, *[1] * (len(shape) - axis - 1)])
        return backend.where(self.bring(inside), raw, fill)

    def _along_lines(
        self,
        target: Lines,
        raw: Raw,
        axes: Axes,
        between: int,
        width: list[Size],
        index: Raw,
        inside: Raw,
        fill: Number | None,
    ) -> Raw:
        """Take the rows that an aligned index names among those of all lines, where it is ``inside``."""
        backend, planner, outer, count = self.backend, target.backend, target.outer, len(target.outer)
        index = index if inside is None else planner.where(inside, index, -1)
        index = planner.reshape(planner.broadcast_to(index, [*outer, target.width]), [product(target.shape)])
        order, end = tuple(range(len(backend.shape(raw)))) if axes is None else axes, count + between + len(width)
        order = order[:count] + order[count + between : end] + order[count : count + between] + order[end:]
        raw = self._taken(target, raw, order, [*outer, *width], target.shape, index, True, fill)
        if target.unit or not between:
            return raw
        rank, end = len(backend.shape(raw)), count + 1 + between
        return backend.transpose(raw, [*range(count), *range(count + 1, end), count, *range(end, rank)])


def _translated(
    plan: Lines, index: Raw, holes: bool, over: Sequence[Size], sizes: Sequence[Size], axes: tuple[int, ...]
) -> Raw:
    """A flat index into ``over``, as one into an array of the shape ``sizes`` that has those Axes.

    Looking it up takes fewer ops than dividing, but a number for each padded position.
    """
    backend = plan.backend
    if not under_dynamo() and (product(over) > SPARSE * backend.shape(index)[0]) is True:  # and not a symbol
        result, rest = index * 0, index
        for size, axis in zip(over[::-1], axes[::-1]):
            result = result if axis < 0 else result + rest % size * product(sizes[axis + 1 :])
            rest = rest // size
        return backend.where(index >= 0, result, -1) if holes else result
    numbers = arranged(backend, backend.reshape(backend._numbers(product(sizes), plan.like), sizes), axes)
    numbers = backend.reshape(backend.broadcast_to(numbers, over), [product(over)])
    return take_vector(backend, numbers, index, holes, -1)


def _fixed_widths(*plans: Lines) -> bool:
    return not under_dynamo() and all([not lines.unit and type(lines.width) is int for lines in plans])


def _past_the_gaps(target: Lines, sources: Sequence[Lines], firsts: Raw) -> Raw:
    """Where each position of the target lies, with the padded sources side by side from the rows ``firsts`` on."""
    backend, like, width, count = target.backend, target.like, target.width, product(target.outer)
    steps, elementwise = target.steps(), target.backend.elementwise
    if len(sources) <= _FEW_PARTS:
        end, start, shift = None, 0, firsts
        for source in sources[:-1]:
            end, start = (
                source.limits() if end is None else elementwise("add", end, source.limits()),
                start + source.width,
            )
            shift = backend.where(elementwise("lt", steps, end), shift, elementwise("sub", firsts + start, end))
        return elementwise("add", shift, steps)
    lengths = backend.concat([backend.reshape(source.lengths(), [1, count]) for source in sources[:-1]])
    widths = backend.concat([backend.full([1, 1], source.width, backend._index, like) for source in sources[:-1]])
    ends = backend.elementwise("minimum", backend.cumsum(lengths, 0), width)
    places = backend.reshape(ends + backend.arange(count, like) * (width + 1), [(len(sources) - 1) * count])
    gaps = backend.reshape(widths - lengths, [(len(sources) - 1) * count, 1])
    gaps = backend.reshape(backend.scatter_rows("sum", gaps, places, count * (width + 1), 0), [count, width + 1])
    skipped = backend.reshape(backend.cumsum(backend.narrow(gaps, 1, width), 1), [*target.outer, width])
    return elementwise("add", elementwise("add", steps, skipped), firsts)
