"""The primitives: what each does, and its definition in the framework's own ops."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..._backends import NUMPY, Array, Backend, Device, Number, Raw, Size, under_dynamo
from ..._backends.dtypes import index_beside
from ..axes import Axes, arranged, both, product
from ..plans import ONE_SOURCE, ONE_TARGET, Chosen, Copy, Layout, Lines, Packed, Picks, Scan, Slide
from ..rules import Rule
from . import indices, moving, ordering, planning, products, scanning, sliding, time_major
from .grouping import Among, Grouping, Indexed, Padded
from .moving import Lookup, taken

Part = tuple[Lines, Raw, Axes]
Sequences = Lines | Packed  # padded, all lines of a group are one sequence; packed, each line is one


class Engine:
    """Runs primitives on the arrays of ``backend``, on ``device``.

    An operand comes with the Axes that arrange it as its plan sees it; one of -1 is broadcast. A result is arranged
    already, unless it has the operand's shape. Padding is never used, and a result has zeros or ``fill`` there.
    """

    __slots__ = ("backend", "device")
    name = "portable"
    reads_numpy = False  # it reads an index of NumPy's as it is, and NumPy's calls cost least

    def __init__(self, backend: Backend, device: Device) -> None:
        self.backend = backend
        self.device = device

    @property
    def portable(self) -> Engine:
        """The engine whose ops the framework can differentiate by itself."""
        return Engine(self.backend, self.device)

    def bring(self, raw: Raw) -> Raw:
        """An array of NumPy or of this backend, as this engine takes it."""
        return self.backend.convert(raw, self.device)

    def records(self, raw: Raw) -> bool:
        """Whether the gradient of one of its arrays is being recorded."""
        return self.backend.records_gradient(raw)

    def takes_adjoints(self, sums: bool = False) -> bool:
        """Whether a gradient is to be attached to a primitive. ``sums`` says that it adds up many values."""
        return self.backend._takes_adjoints(sums)

    def copy_sizes(self, raw: Raw) -> Raw:
        """Integers in an array that nobody else has."""
        return self.backend._copy(raw)

    def exceeds(self, size: Size, limit: int) -> bool:
        """Whether a size, which may be a symbol, is known to be above a limit."""
        return isinstance(size, int) and bool(self.backend.decide(size > limit))

    # Planning

    def plan(self, layout: Layout) -> Lines:
        """Lengths and a mask as lines. What can be read on the host is planned in NumPy, whose calls cost least."""
        on_host = self._layout_on_host(layout)
        if on_host is None:
            return planning.planned(self.backend, self.device, layout)
        return planning.planned(NUMPY, None, on_host)

    def plan_time_major(self, layout: Layout) -> Lines | None:
        """A leaner plan for ``[time, sequences...]``, where that matters and the host can read the lengths."""
        on_host = self._layout_on_host(layout)
        return None if on_host is None else time_major.sparse_plan(on_host)

    def admit(self, sizes: Raw, width: Size, problem: str) -> Lines:
        """The plan of a line for each of some sizes on the device. It asserts that they are from 0 to ``width``."""
        backend, outer = self.backend, self.backend.shape(sizes)
        sizes = index_beside(backend, sizes, self.device)
        lengths = backend.clamp(sizes, 0, width)
        backend.check(backend.elementwise("eq", lengths, sizes), problem)
        return Lines(backend, self.device, Layout([*outer, width]), sizes=backend.reshape(lengths, [*outer, 1]))

    def upload(self, lines: Lines) -> Lines:
        """A plan of the host's, on this device."""
        return planning.beside(lines, self.backend, self.device)

    def near(self, lines: Lines) -> Lines:
        """The plan; or if that is on the host, and its lengths are on this device too, the same one there."""
        if self.device is None or lines.near is None or under_dynamo():
            return lines
        twin, queue = lines.near
        return twin if queue == self.backend._queue(self.device) else lines

    def cut(self, lines: Lines, bounds: Sequence[Raw], axes: Sequence[Axes], width: Size | None) -> tuple[Raw, Lines]:
        """``line[start:stop][:size]`` of each line: where that begins, and its plan, by default as wide as the longest.

        Each of the three ``bounds`` is an int or an array over the lines, and the last two may be None.
        """
        views = self.on_host(bounds, [] if width is None else [width]) if lines.backend is NUMPY else None
        if views is None:
            return planning.cut(planning.beside(lines, self.backend, self.device), bounds, axes, width)
        return planning.cut(lines, views, axes, width)

    def chain(self, parts: Sequence[Lines], width: Size | None) -> Lines:
        """The plan of lines that are as long as those of the parts together, by default as wide as the longest."""
        if any([lines.backend is not NUMPY for lines in parts]):
            parts = [planning.beside(lines, self.backend, self.device) for lines in parts]
        lengths = parts[0].lengths()
        for lines in parts[1:]:
            lengths = lines.backend.elementwise("add", lengths, lines.lengths())
        return planning.with_lengths(parts[0], lengths, width)

    def packed(self, lines: Lines) -> Packed:
        """The lines in as few packed rows as hold the largest group. This may wait for a device."""
        return indices.packed_tightly(lines)

    def packed_as(self, packed: Packed, totals: Raw, axes: Axes) -> Packed | None:
        """The plan, if each group is known to have as many rows as an int or an array says. If not, the op must check.

        An engine may instead return a plan that has ``pack`` and ``pad`` assert it.
        """
        host = packed.lines.on_host() if isinstance(totals, int) else None
        return packed if host is not None and (host.totals() == totals).all() else None

    def assert_totals(self, packed: Packed) -> Packed:
        """The nearest plan, once its totals are asserted."""
        if packed.totals is not None:
            (sizes, number), lines = packed.totals, packed.lines
            wanted = number if sizes is None else index_beside(lines.backend, sizes, lines.device)
            problem = "rfx: the packed Dim has another number of positions than are selected."
            lines.backend.check(lines.backend.elementwise("eq", lines.totals(), wanted), problem)
        return self._near(packed)

    def positions(self, packed: Packed) -> Raw:
        """For each packed row, its place in its line, or 0: ``[groups..., extent]``, on the plan's backend."""
        return indices.positions(packed)

    def derive(self, lengths: Raw, rule: Rule) -> Raw:
        """New lengths for those in an array of the backend's dtype for indices."""
        return rule(self.backend, lengths)

    def pick(self, picks: Picks, problem: str) -> Picks:
        """The picks, ready for use. A bad index raises ``Refused``, here or on use, or asserts ``problem``."""
        source, target, index = picks[:3]
        if not isinstance(index, int):
            views = self.on_host([index]) if target.backend is NUMPY else None
            index = index if views is None else views[0]
            if views is None or source.backend is not NUMPY:
                target = planning.beside(target, self.backend, self.device)
        parts = (*moving.together(self, source, target), index, *picks[3:6])
        return Picks(*parts, indices.picked(Picks(*parts), problem))

    def chosen(self, rows: Sequences, mask: Raw, axes: Axes) -> Chosen:
        """The sequences with a mask, for an operand that has these Axes."""
        return Chosen(rows, self.backend._copy(mask))

    def lasting(self, picks: Picks) -> Picks:
        """The picks for a backward pass, before which the user may overwrite the indices."""
        return picks

    def extremes(self, raw: Raw) -> tuple[int, int] | None:
        """The smallest and the largest of 0 and some integers, or None if they cannot be read now."""
        values = self.backend.view(raw)
        return None if values is None else (int(values.min(initial=0)), int(values.max(initial=0)))

    def on_host(self, values: Sequence[Raw], shape: Sequence[Size] = ()) -> list[Raw] | None:
        """Arrays as NumPy's, if all can be read and the shape has no symbol. An int or None stays as it is."""
        if self.device is not None or under_dynamo() or not all([type(size) is int for size in shape]):
            return None
        views = []
        for raw in values:
            view = raw if raw is None or isinstance(raw, (int, np.ndarray)) else self.backend.view(raw)
            if view is None and raw is not None:
                return None
            views.append(view)
        return views

    # Moves. Each is linear, and takes a plan, an array of any dtype, its Axes, and what to put where no row goes.

    def pack(self, packed: Packed, raw: Raw, axes: Axes, fill: Number | None) -> Raw:
        """``[groups..., lines..., width, row...] -> [groups..., extent, row...]``."""
        packed = self.assert_totals(packed)
        lines, into, holes = packed.lines, [*packed.lines.groups, packed.extent], not packed.tight
        last = len(lines.shape) - 1
        if axes is not None and axes[last] < 0 and not lines.widthless:  # a line's rows are all the same one
            lookup = Lookup(lines, indices.owner_index(packed), lines.outer, into, holes, lines.width)
            return taken(self, lookup, raw, axes[:last] + axes[last + 1 :], fill)
        return taken(self, Lookup(lines, indices.pack_index(packed), lines.shape, into, holes), raw, axes, fill)

    def pad(self, packed: Packed, raw: Raw, axes: Axes, fill: Number | None) -> Raw:
        """The inverse of ``pack``."""
        backend, raw, packed = self.backend, arranged(self.backend, raw, axes), self.assert_totals(packed)
        lines = packed.lines
        extent, *row = backend.shape(raw)[lines.group_axes :]
        if axes is not None and -1 in axes:
            raw = backend.broadcast_to(raw, [*lines.groups, extent, *row])
        rows, result = backend.reshape(raw, [product(lines.groups) * extent, product(row)]), None
        if packed.tight and lines.in_order and not lines.masked and self.device is None:
            counts = self.bring(lines.backend.reshape(lines.counts(), [product(lines.outer)]))
            result = backend.pad_lines(rows, counts, lines.width, fill)
        elif packed.sources is not None and lines.backend is not NUMPY:
            result = backend._put_rows(rows, packed.sources, product(lines.shape), fill)
        if result is None:
            result = backend.spread_rows(rows, self.bring(indices.pad_index(packed)), fill)
        return backend.reshape(result, [*lines.shape, *row])

    def fill_padding(self, lines: Lines, raw: Raw, axes: None, fill: Raw) -> Raw:
        """The array with ``fill`` in its padding. This engine also takes a row that has no gradient."""
        valid = self.valid(lines, len(self.backend.shape(raw)))
        return raw if valid is None else indices.masked(self.backend, lines, valid, raw, fill)

    def repeat_valid(self, lines: Lines, raw: Raw, axes: None, fill: Number | None) -> Raw:
        """The array with a valid row in its padding, or ``fill`` if it has none. That passes no gradient."""
        backend, planner, size = self.backend, lines.backend, product(lines.shape)
        row = backend.shape(raw)[len(lines.shape) :]
        numbers = planner.where(
            planner.reshape(indices.selected(lines), [size]), planner._multiples(size, 1, lines.device), -1
        )
        last = planner.reduce("max", planner.reshape(numbers, [size, 1]), 0, -1)
        rows = backend.reshape(backend.stop_gradient(raw), [size, product(row)])
        spare = backend.take_rows(rows, self.bring(last), True, fill)
        return Engine.fill_padding(self, lines, raw, None, backend.reshape(spare, [*[1] * len(lines.shape), *row]))

    def copy(self, plan: Copy, raw: Raw, axes: Axes, fill: Number | None) -> Raw:
        return moving.copy(self, plan, raw, axes, fill)

    def slide(self, plan: Slide, raw: Raw, axes: Axes, fill: Number | None) -> Raw:
        packed = self._near(plan.packed)
        lines, rows = packed.lines, [*packed.lines.groups, packed.extent]
        over, into = [lines.outer if plan.flags & side else rows for side in (ONE_SOURCE, ONE_TARGET)]
        lookup = Lookup(lines, sliding.index_for(packed, plan.first, plan.flags), over, into)
        return taken(self, lookup, raw, axes, fill)

    def take(self, picks: Picks, raw: Raw, axes: Axes, fill: None) -> Raw:
        """``[groups..., width, row...] -> [groups..., positions..., row...]``."""
        target, flat, holes = self._found(picks)
        return taken(self, Lookup(target, flat, picks.source.shape, target.shape, holes, picks.most), raw, axes, None)

    def add(self, picks: Picks, raw: Raw, axes: Axes, fill: None) -> Raw:
        """The inverse of ``take``. Rows that meet are added."""
        return self.scatter("sum", picks, raw, axes)

    def scan(self, plan: Scan, raw: Raw, axes: Axes, fill: None) -> Raw:
        (rows, backward, discount), raw = plan, arranged(self.backend, raw, axes)
        if isinstance(rows, Packed):
            return scanning.scan_packed(self, self._near(rows), raw, backward, discount)
        sums = scanning.scan_padded(self, rows, self.fill_padding(rows, raw, None, None), backward, discount)
        return self.fill_padding(rows, sums, None, None)

    # Moves of several arrays

    def pad_over(self, packed: Packed, raw: Raw, axes: Axes, backup: tuple[Raw, Axes]) -> Raw:
        """``pad``, but valid positions that take no row have those of the backup."""
        backend, packed = self.backend, self.assert_totals(packed)._replace(totals=None)
        lines, other = packed.lines, arranged(backend, *backup)
        other = Engine.fill_padding(self, planning.unmasked(lines), other, None, None)
        shape = backend.shape(other)
        plain = axes is None and backup[1] is None and packed.tight and lines.sizes is not None  # so `other` is new
        sources = indices.listed(packed) if plain else None
        if sources is not None:
            size, columns = product(lines.shape), product(shape[len(lines.shape) :])
            rows, others = backend.reshape(raw, [packed.extent, columns]), backend.reshape(other, [size, columns])
            result = backend._put_rows(rows, self.bring(sources), size, others)
            if result is not None:
                return backend.reshape(result, shape)
        chosen = lines.backend.reshape(indices.selected(lines), [*lines.shape, *[1] * (len(shape) - len(lines.shape))])
        return backend.where(self.bring(chosen), Engine.pad(self, packed, raw, axes, None), other)

    def join(self, target: Lines, parts: Sequence[Part], between: int) -> Raw:
        """Each line of the result is the parts' lines, one after the other. The parts are arranged as for a Copy."""
        return moving.join(self, target, parts, between)

    # Computing

    def scatter(self, mode: str, picks: Picks, raw: Raw, axes: Axes) -> Raw:
        """The inverse of ``take``. Rows that meet are combined as in ``reduce``."""
        raw, (target, flat, holes) = arranged(self.backend, raw, axes), self._found(picks)
        over, row = target.shape, self.backend.shape(raw)[len(target.shape) :]
        return Indexed(self, flat, over, picks.source.shape, row=row, most=picks.most, holes=holes).reduce(mode, raw)

    def reduce(self, mode: str, plan: Sequences | Chosen, raw: Raw, axes: Axes) -> Raw:
        """One row for each sequence.

        Packed rows come arranged, and the Axes of padded ones leave those of a row last and in their order. Beside the
        modes of ``scatter`` there are two of floats: ``variance``, and ``centre``, a mean that is exact for equal
        values.
        """
        return self._grouping(plan, self.backend.shape(raw), axes).reduce(mode, raw)

    def reduce_gradient(self, mode: str, plan: Sequences | Chosen, raw: Raw, axes: Axes, *, gradient: Raw) -> Raw:
        """For the operand of ``reduce``. A sum and a mean do not need ``raw``."""
        rows = plan.rows if isinstance(plan, Chosen) else plan
        if isinstance(rows, Packed):
            shape = [*rows.lines.groups, rows.extent, *self.backend.shape(gradient)[len(rows.lines.outer) :]]
        else:
            shape = [*rows.shape, *self.backend.shape(gradient)[rows.group_axes :]]
        if axes is not None:
            shape = [shape[axes.index(axis)] for axis in range(len(axes))]
        return self.backend.broadcast_to(self._grouping(plan, shape, axes).reduce_gradient(mode, raw, gradient), shape)

    def softmax(self, log: bool, plan: Sequences | Chosen, raw: Raw, axes: Axes) -> Raw:
        """Over each sequence, as ``reduce`` has them."""
        return self._grouping(plan, self.backend.shape(raw), axes).softmax(raw, log)

    def softmax_gradient(self, log: bool, plan: Sequences | Chosen, result: Raw, axes: Axes, *, gradient: Raw) -> Raw:
        return self._grouping(plan, self.backend.shape(result), axes).softmax_gradient(result, gradient, log)

    def order(self, plan: Sequences, raw: Raw, k: Size | None, direction: int) -> Raw:
        """The positions of each line's first ``k`` values in their stable order: ``[lines..., k, row...]``.

        The array is arranged, and each column of a row is ordered on its own. ``ordering`` has the directions. Without
        ``k`` all positions are found, and lie as the array does. Padded lines have no holes, and ``k`` is 1 or at most
        their width.
        """
        return ordering.order(
            self, self._near(plan) if isinstance(plan, Packed) else self.near(plan), raw, k, direction
        )

    def matmul(self, a: Raw, b: Raw, sizes: Array) -> Raw:
        """``[G, M, K]`` times ``[G, K, N]`` of floats, of which only what ``products`` says of the sizes counts."""
        return products.matmul(self, a, b, sizes)

    def zeros(self, shape: list[Size], like: Raw) -> Raw:
        """An array on the host, with the dtype of ``like``, that may be written to."""
        dtype = self.backend.dtype(like)
        return self.backend.adopt(self.backend.empty(shape, np.dtype(dtype), True), dtype)

    def combine(self, op: str, lines: Lines, a: Raw, b: Raw) -> Raw:
        """``add``, ``sub``, ``mul`` or ``truediv`` of floats, with broadcasting. One operand may be a Python float."""
        backend = self.backend
        gradient = any([not isinstance(raw, float) and backend.records_gradient(raw) for raw in (a, b)])
        if not gradient or op in ("add", "sub") or isinstance(a, float) or isinstance(b, float):
            if gradient and op == "truediv" and not isinstance(b, float):
                b = Engine.fill_padding(self, lines, b, None, 1.0)
            return Engine.fill_padding(self, lines, backend.elementwise(op, a, b), None, None)
        # Each operand meets the other's gradient, and 0 * NaN is NaN. So both are masked, and the result need not be.
        valid = self.valid(lines, max(len(backend.shape(a)), len(backend.shape(b))))
        if valid is not None:
            a = indices.masked(backend, lines, valid, a, None)
            b = indices.masked(backend, lines, valid, b, None if op == "mul" else 1.0)
        return backend.elementwise(op, a, b)

    def combine_if_faster(self, op: str, lines: Lines, a: Raw, b: Raw) -> Raw | None:
        """``combine`` of large arrays, or None if the framework's own op on all the padding would take less time."""
        return None

    def clip(self, lines: Lines, raw: Raw, bounds: tuple[float, float]) -> Raw:
        """Floats within a low and a high bound. On a bound, the gradient passes. The padding may hold anything."""
        backend = self.backend
        if not backend.records_gradient(raw):
            return backend.clamp(raw, *bounds)
        inside = backend.elementwise("invert", self._outside(raw, *bounds))
        inside = both(backend, inside, self.valid(lines, len(backend.shape(raw))))
        return backend.where(inside, raw, backend.clamp(backend.stop_gradient(raw), *bounds))

    def clip_gradient(self, lines: Lines, raw: Raw, bounds: tuple[float, float], *, gradient: Raw) -> Raw:
        return self.fill_padding(lines, self.backend.where(self._outside(raw, *bounds), None, gradient), None, None)

    def tanh(self, lines: Lines, raw: Raw) -> Raw:
        """The padding may hold anything."""
        return self.backend.function("tanh", raw)

    def tanh_gradient(self, lines: Lines, result: Raw, *, gradient: Raw) -> Raw:
        return self.combine("mul", lines, gradient, 1 - result * result)

    def valid(self, lines: Lines, rank: int) -> Raw:
        """Whether a position counts, to be broadcast over an array of that rank. None stands for True throughout."""
        valid = indices.valid(lines)
        if valid is None:
            return None
        count = len(lines.shape)
        return self.bring(lines.backend.reshape(valid, [*lines.backend.shape(valid)[:count], *[1] * (rank - count)]))

    # What the definitions share

    def _layout_on_host(self, layout: Layout) -> Layout | None:
        views = self.on_host([layout.mask, *[raw for _, raw, _ in layout.bounds]], layout.shape)
        if views is None:
            return None
        bounds = [(axis, view, axes) for (axis, _, axes), view in zip(layout.bounds, views[1:])]
        return layout._replace(bounds=bounds, mask=views[0])

    def _near(self, packed: Packed) -> Packed:
        lines = self.near(packed.lines)
        return packed if lines is packed.lines else Packed(lines, packed.extent, packed.tight)

    def _found(self, picks: Picks) -> tuple[Lines, Raw, bool]:
        """Whichever engine has picked: the target, each of its positions in the flat source, and if any may be -1."""
        picks = Engine.pick(self, picks, "") if picks.found is None else picks
        return picks.target, picks.found() if callable(picks.found) else picks.found, indices.has_holes(picks)

    def _outside(self, raw: Raw, low: float, high: float) -> Raw:
        elementwise = self.backend.elementwise
        return elementwise("or_", elementwise("lt", raw, low), elementwise("gt", raw, high))

    def _grouping(self, plan: Sequences | Chosen, shape: Sequence[Size], axes: Axes) -> Grouping:
        if isinstance(plan, Chosen):
            rows, mask = plan.rows, self.bring(plan.mask)
            count = rows.lines.group_axes + 1 if isinstance(rows, Packed) else len(rows.shape)
            planned = range(count) if axes is None else axes[:count]
            narrow = [shape[axis] if axis in planned else size for axis, size in enumerate(self.backend.shape(mask))]
            mask = self.backend.broadcast_to(mask, narrow)
            return Among(self._grouping(rows, shape, axes), mask, self._grouping(rows, narrow, axes))
        if not isinstance(plan, Packed):
            return Padded(self, self.near(plan), axes, shape)
        packed = self._near(plan)
        lines, split = packed.lines, packed.lines.group_axes + 1
        owners, over, row, holes = indices.owner_index(packed), shape[:split], shape[split:], packed.sources is None
        return Indexed(self, owners, over, lines.outer, row=row, most=lines.width, holes=holes, packed=packed)
