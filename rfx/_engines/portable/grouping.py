"""Reductions and softmax in the framework's own ops, written once for any way to group an array's values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..._backends import Backend, Number, Raw, Size, under_dynamo
from ..._backends.dtypes import FLOAT_MAX, accumulator, float_dtype, from_ordered, identity, reduced_dtype, to_ordered
from ..axes import Axes, arranged, product
from ..plans import Lines, Packed
from . import indices

if TYPE_CHECKING:
    from .engine import Engine

_OP = "rfx"  # the ops have checked the dtypes, so no error names this


class Grouping:
    """A subclass says which values count, and which belong together."""

    backend: Backend

    def masked(self, raw: Raw, fill: Number | None) -> Raw:
        """The values, with ``fill`` in place of those that do not count."""
        raise NotImplementedError

    def combine(self, mode: str, raw: Raw, start: Number) -> Raw:
        """Each group's sum, max or min of masked values."""
        raise NotImplementedError

    def spread(self, raw: Raw) -> Raw:
        """Each group's result beside its values, to be broadcast."""
        raise NotImplementedError

    def divisors(self) -> Raw:
        """How many values count in each group, but at least 1, to be broadcast."""
        raise NotImplementedError

    def spread_totals(self, raw: Raw) -> Raw:
        """``spread`` of divisors, none of which may become 0."""
        return self.spread(raw)

    def combine_valid(self, mode: str, raw: Raw, start: Number) -> Raw:
        """``combine`` of the values that count."""
        return self.combine(mode, self.masked(raw, start), start)

    def logits(self, raw: Raw) -> Raw:
        """The values, such that those which do not count have no weight in a group that counts, and no gradient."""
        return self.masked(raw, -math.inf)

    def reduce(self, mode: str, raw: Raw) -> Raw:
        backend, dtype = self.backend, self.backend.dtype(raw)
        if mode in ("max", "min"):
            raw, start = ordered(backend, mode, raw)
            raw = self._wide(raw) if backend.records_gradient(raw) else raw  # a framework counts ties in this dtype
            return from_ordered(backend, self.combine_valid(mode, raw, start), dtype)
        if mode == "variance":
            centred = self._centred(raw)
            squares = self.combine("sum", backend.elementwise("mul", centred, centred), 0)
            return backend.cast(self._averaged(squares), dtype)
        if mode == "centre":
            raw = self._wide(raw)
            mean = self.reduce("mean", raw)
            lost = self.reduce("mean", backend.stop_gradient(backend.elementwise("sub", raw, self.spread(mean))))
            lost = backend.where(backend.elementwise("lt", backend.elementwise("abs", lost), math.inf), lost, 0.0)
            return backend.cast(backend.elementwise("add", mean, lost), dtype)
        result = reduced_dtype(_OP, mode, dtype)
        raw = backend.cast(raw, accumulator(_OP, result))
        if mode == "logsumexp":
            _, total, peak = self._exponentials(self.masked(raw, -math.inf))
            empty = backend.elementwise("eq", total, 0.0)
            total = backend.where(empty, 1.0, total)  # the gradient of log(0) is not finite
            raw = backend.where(empty, identity("max", result), backend.elementwise("log", total) + peak)
        else:
            raw = self.combine_valid("sum", raw, 0)
        return backend.cast(self._averaged(raw) if mode == "mean" else raw, result)

    def softmax(self, raw: Raw, log: bool) -> Raw:
        backend, dtype = self.backend, float_dtype(_OP, self.backend.dtype(raw), False)
        return backend.cast(self._normalized(backend.cast(raw, accumulator(_OP, dtype)), log), dtype)

    def reduce_gradient(self, mode: str, raw: Raw, gradient: Raw) -> Raw:
        """To be broadcast to the values. A sum and a mean do not need those."""
        backend, dtype = self.backend, self.backend.dtype(gradient)
        gradient = self._wide(gradient)
        if mode == "logsumexp":
            gradient = backend.elementwise("mul", self._normalized(self._wide(raw), False), self.spread(gradient))
        elif mode == "variance":
            gradient = self.spread(backend.elementwise("mul", self._averaged(gradient), 2.0))
            gradient = backend.elementwise("mul", self._centred(raw), gradient)
        elif mode in ("max", "min"):
            raw, start = self._wide(backend.stop_gradient(raw)), identity(mode, "float32")
            best = backend.elementwise("eq", raw, self.spread(self.combine_valid(mode, raw, start)))
            best = self.masked(backend.elementwise("or_", best, backend.elementwise("ne", raw, raw)), False)
            ties = backend.elementwise("maximum", self.combine("sum", backend.cast(best, backend.dtype(raw)), 0), 1.0)
            gradient = backend.where(best, self.spread(backend.elementwise("truediv", gradient, ties)), None)
        else:
            gradient = self.spread(self._averaged(gradient) if mode == "mean" else gradient)
        return self.masked(backend.cast(gradient, dtype), None)

    def softmax_gradient(self, result: Raw, gradient: Raw, log: bool) -> Raw:
        backend, dtype, elementwise = self.backend, self.backend.dtype(gradient), self.backend.elementwise
        result, gradient = self._wide(result), self.masked(self._wide(gradient), None)
        total = self.spread(self.combine("sum", gradient if log else elementwise("mul", gradient, result), 0))
        if log:
            gradient = elementwise("sub", gradient, elementwise("mul", elementwise("exp", result), total))
        else:
            gradient = elementwise("mul", result, elementwise("sub", gradient, total))
        return backend.cast(self.masked(gradient, None), dtype)

    def _centred(self, raw: Raw) -> Raw:
        """The values less their group's mean, and zero in place of those that do not count."""
        raw = self._wide(raw)
        for _ in range(2):  # the second pass takes off what the first has lost in rounding a large mean
            raw = self.backend.elementwise("sub", raw, self.spread(self.reduce("mean", raw)))
        return self.masked(raw, None)

    def _wide(self, raw: Raw) -> Raw:
        return self.backend.cast(raw, accumulator(_OP, self.backend.dtype(raw)))

    def _averaged(self, sums: Raw) -> Raw:
        return self.backend._divided(sums, self.divisors())

    def _exponentials(self, raw: Raw) -> tuple[tuple[Raw, Raw], Raw, Raw]:
        """``x - peak`` and its exp; their sum, which is 0, at least 1, or NaN; and the peak.

        The peak is each group's maximum, or the nearest finite number.
        """
        backend = self.backend
        peak = self.combine("max", backend.stop_gradient(raw), -math.inf)
        largest = FLOAT_MAX[backend.dtype(peak)]
        peak = backend.clamp(peak, -largest, largest)
        raw = backend.elementwise("sub", raw, self.spread(peak))
        weights = backend.elementwise("exp", raw)
        return (raw, weights), self.combine("sum", weights, 0), peak

    def _normalized(self, raw: Raw, log: bool) -> Raw:
        backend, elementwise = self.backend, self.backend.elementwise
        (raw, weights), total, _ = self._exponentials(self.logits(raw))
        if backend.records_gradient(total):  # the frameworks differ in the gradient of a maximum that is NaN
            total = backend.where(elementwise("eq", total, 0.0), 1.0, total)
        else:
            total = backend.clamp(total, 1.0, None)
        if log:
            return self.masked(elementwise("sub", raw, self.spread(elementwise("log", total))), None)
        return self.masked(elementwise("truediv", weights, self.spread_totals(total)), None)


def ordered(backend: Backend, mode: str, raw: Raw) -> tuple[Raw, Number]:
    """The values in a dtype that every framework can compare, and the identity of ``mode`` in it."""
    dtype = backend.dtype(raw)
    raw, working = to_ordered(backend, raw, dtype)
    return raw, int(mode == "min") if dtype == "bool" else identity(mode, working if dtype == "uint64" else dtype)


class Padded(Grouping):
    """The groups of a plan, in an array of that shape whose axes stay in their own order."""

    def __init__(self, engine: Engine, lines: Lines, axes: Axes, shape: Sequence[Size]) -> None:
        backend, device = engine.backend, engine.device
        self.backend, self._device, self._lines, self._shape = backend, device, lines, shape
        self._axes = axes
        order, count = range(len(shape)) if axes is None else axes, len(lines.shape)
        self._reduced = sorted([order[axis] for axis in range(lines.group_axes, count)])
        self._valid = valid = indices.valid(lines)
        if valid is not None:
            valid = backend.convert(valid, device)
            valid = backend.reshape(valid, backend.shape(valid)[:-1]) if lines.widthless else valid
            own = [order.index(axis) for axis in range(len(shape))]
            self._valid = arranged(backend, valid, tuple([axis if axis < count else -1 for axis in own]))

    def masked(self, raw: Raw, fill: Number | None) -> Raw:
        if self._valid is None:
            return raw
        if self._axes is not None:
            return self.backend.where(self._valid, raw, fill)
        return indices.masked(self.backend, self._lines, self._valid, raw, fill)

    def combine_valid(self, mode: str, raw: Raw, start: Number) -> Raw:
        lines = self._lines
        if self._axes is None and len(self._reduced) == 1 and indices.by_sizes(self.backend, lines):
            return self.backend._reduce_lines(mode, self._valid, raw, start, sizes=lines.sizes)
        return super().combine_valid(mode, raw, start)

    def logits(self, raw: Raw) -> Raw:
        backend, valid = self.backend, self._valid
        if valid is None or self._lines.sizes is not None or self._lines.masked or len(self._reduced) != 1:
            return super().logits(raw)
        return gradient_masked(backend, raw, lambda raw: self.masked(raw, None))  # a group counts whole or not at all

    def combine(self, mode: str, raw: Raw, start: Number) -> Raw:
        backend, reduced, shape = self.backend, self._reduced, self._shape
        if mode != "sum" and len(reduced) > 1:  # in one step, so that all tied values share the gradient equally
            staying = [axis for axis in range(len(shape)) if axis not in reduced]
            sizes = [*[shape[axis] for axis in staying], product([shape[axis] for axis in reduced])]
            raw = backend.reshape(arranged(backend, raw, (*staying, *reduced)), sizes)
            return backend.reduce(mode, raw, len(staying), start)
        for axis in reversed(reduced):
            raw = backend.reduce(mode, raw, axis, start)
        return raw

    def spread(self, raw: Raw) -> Raw:
        backend, shape = self.backend, self._shape
        raw = backend.reshape(raw, [1 if axis in self._reduced else size for axis, size in enumerate(shape)])
        return backend.broadcast_to(raw, shape) if under_dynamo() else raw  # that keeps the digits of its gradient

    def divisors(self) -> Raw:
        lines, rank = self._lines, len(self._shape) - len(self._reduced)
        totals = self.backend.convert(indices.divisors(lines, True), self._device)
        return self.backend.reshape(totals, [*lines.groups, *[1] * (rank - lines.group_axes)])


class Indexed(Grouping):
    """``[over..., row...] -> [into..., row...]``, by a flat position in ``into`` for each of ``over``.

    At ``most`` so many of them are the same. With ``holes``, some may be -1, and do not count.
    """

    def __init__(
        self,
        engine: Engine,
        index: Raw,
        over: Sequence[Size],
        into: Sequence[Size],
        *,
        row: Sequence[Size],
        most: Size,
        holes: bool,
        packed: Packed | None = None,
    ) -> None:
        self.backend, self._engine, self._over, self._into, self._row = engine.backend, engine, over, into, row
        self._most, self._holes, self._packed = most, holes, packed  # the plan, if its lines are the groups
        self._index = self._spilled = engine.backend.convert(index, engine.device)
        self._valid = None
        if holes:
            self._spilled = indices.spilled(engine.backend, self._index, product(into), engine.device)

    def masked(self, raw: Raw, fill: Number | None) -> Raw:
        if not self._holes:
            return raw
        if self._valid is None:
            self._valid = self.backend.reshape(self._index >= 0, [*self._over, *[1] * len(self._row)])
        return self.backend.where(self._valid, raw, fill)

    def spread_totals(self, raw: Raw) -> Raw:
        return self.masked(self.spread(raw), 1.0)

    def combine_valid(self, mode: str, raw: Raw, start: Number) -> Raw:
        if mode != "sum" and self.backend.records_gradient(raw):  # the gradient of a maximum that is NaN is NaN
            raw = self.masked(raw, start)
        return self.combine(mode, raw, start)  # those that count for none go into a spare row

    def combine(self, mode: str, raw: Raw, start: Number) -> Raw:
        rows = self.backend.broadcast_to(raw, [*self._over, *self._row])
        return self._scattered(
            mode, self.backend.reshape(rows, [product(self._over), product(self._row)]), start, self._row
        )

    def _scattered(self, mode: str, rows: Raw, start: Number, row: Sequence[Size]) -> Raw:
        backend, size = self.backend, product(self._into)
        if mode == "sum":  # what counts for none has a spare row
            ascending = self._packed is not None and self._packed.lines.in_order and not self._packed.lines.group_axes
            rows = backend._sum_rows(rows, self._spilled, size + 1, self._most, ascending)
        else:
            rows = backend.scatter_rows(mode, rows, self._spilled, size + 1, start)
        return backend.reshape(backend.narrow(rows, 0, size), [*self._into, *row])

    def spread(self, raw: Raw) -> Raw:
        backend = self.backend
        rows = backend.reshape(raw, [product(self._into), product(self._row)])
        if backend.records_gradient(rows):
            rows = take_often(self._engine, rows, self._index, self._most, holes=self._holes)
        else:
            rows = backend.take_rows(rows, self._index, self._holes, None)
        return backend.reshape(rows, [*self._over, *self._row])

    def divisors(self) -> Raw:
        if self._packed is not None:
            counts = self.backend.convert(indices.divisors(self._packed.lines, False), self._engine.device)
            return self.backend.reshape(counts, [*self._into, *[1] * len(self._row)])
        ones = self.backend.full([product(self._over), 1], 1, self.backend._index, self._engine.device)
        return self.backend.elementwise("maximum", self._scattered("sum", ones, 0, [1] * len(self._row)), 1)


class Among(Grouping):
    """Another grouping, less the values at which a mask is False.

    The mask has the full size of each axis but those of a row, and ``counter`` groups an array of its shape.
    """

    def __init__(self, every: Grouping, mask: Raw, counter: Grouping) -> None:
        self.backend, self._every, self._counter = every.backend, every, counter
        self._mask = counter.masked(mask, False)

    def masked(self, raw: Raw, fill: Number | None) -> Raw:
        return self.backend.where(self._mask, raw, fill)

    def combine(self, mode: str, raw: Raw, start: Number) -> Raw:
        return self._every.combine(mode, raw, start)

    def spread(self, raw: Raw) -> Raw:
        return self._every.spread(raw)

    def spread_totals(self, raw: Raw) -> Raw:
        return self._every.spread_totals(raw)

    def divisors(self) -> Raw:
        counts = self._counter.combine("sum", self.backend.cast(self._mask, self.backend._index), 0)
        return self.backend.elementwise("maximum", counts, 1)


def gradient_masked(backend: Backend, raw: Raw, mask: Callable[[Raw], Raw]) -> Raw:
    """An array with the same valid values, whose gradient goes through ``mask``. It copies only if it must."""
    if not backend.records_gradient(raw):
        return raw
    if not backend._takes_adjoints(True):
        return mask(raw)
    # In a graph, the forward mode differentiates the first function, so that must not stop the gradient.
    return backend.linear(raw, lambda raw: raw, mask)


def take_often(engine: Engine, rows: Raw, index: Raw, most: Size, *, holes: bool, fill: Number | None = None) -> Raw:
    """``take_rows``, where a row's gradient is a sum of at ``most`` so many. A framework's own would lose digits."""
    backend, dtype = engine.backend, engine.backend.dtype(rows)
    if not backend._takes_adjoints(True):
        wide = backend.cast(rows, accumulator(_OP, dtype))
        return backend.cast(backend._take_often(wide, index, holes, fill, most), dtype)
    (size, columns), count = backend.shape(rows), backend.shape(index)

    def adjoint(gradient: Raw) -> Raw:
        return Indexed(engine, index, count, [size], row=[columns], most=most, holes=holes).reduce("sum", gradient)

    return backend.linear(rows, lambda rows: backend.take_rows(rows, index, holes, fill), adjoint)
