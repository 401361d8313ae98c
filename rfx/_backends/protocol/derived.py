"""The part of the backend protocol that a framework overrides for speed or precision alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .arrays import Number, Raw, Size
from .tracing import Tracing


class Derived(Tracing):
    """Each default is made of the methods of ``Arrays``."""

    def clamp(self, raw: Raw, low: Number | None, high: Number | Raw | None) -> Raw:
        """Clip without regard to the gradient. Where ``high``, which may be an array, is below ``low``, it wins."""
        raw = raw if low is None else self.elementwise("maximum", raw, low)
        return raw if high is None else self.elementwise("minimum", raw, high)

    def function(self, name: str, raw: Raw) -> Raw:
        """``sqrt``, ``rsqrt``, ``tanh``, ``sigmoid`` or ``softplus`` of each of some floats."""
        compute = self.elementwise
        if name in ("sqrt", "rsqrt"):
            return compute("pow", raw, 0.5 if name == "sqrt" else -0.5)
        positive = compute("ge", raw, 0.0)
        size = self.where(positive, raw, compute("neg", raw))
        small = compute("exp", compute("mul", size, -2.0 if name == "tanh" else -1.0))  # which cannot overflow
        if name == "sigmoid":
            return compute("truediv", self.where(positive, 1.0, small), compute("add", small, 1.0))
        if name == "softplus":
            total = compute("add", small, 1.0)
            lost = compute("sub", small, compute("sub", total, 1.0))  # in rounding that sum
            rest = compute("add", compute("log", total), compute("truediv", lost, total))
            return compute("add", self.where(positive, raw, None), rest)
        result = compute("truediv", compute("sub", 1.0, small), compute("add", small, 1.0))
        result = self.where(compute("lt", size, 5e-3 if self.dtype(raw) != "float64" else 1e-5), size, result)
        return self.where(positive, result, compute("neg", result))

    def matmul(self, a: Raw, b: Raw) -> Raw:
        """``[G, M, K]`` times ``[G, K, N]``, of one dtype."""
        (groups, rows, inner), columns = self.shape(a), self.shape(b)[2]
        a, b = self.reshape(a, [groups, rows, inner, 1]), self.reshape(b, [groups, 1, inner, columns])
        return self.reduce("sum", self.elementwise("mul", a, b), 2, 0)

    def order(self, raw: Raw, k: Size, descending: bool) -> Raw:
        """The positions of the first ``k`` values of each row of a matrix, in their stable order. NaN is largest."""
        (rows, width), like = self.shape(raw), raw if self.on_device(raw) else None
        size, floats = rows * width, "float" in self.dtype(raw)
        values = self.reshape(raw, [size])
        nan = self.elementwise("ne", values, values)
        values = self.where(nan, math.inf, values) if floats else values
        by_value = self.argsort(self.elementwise("neg" if floats else "invert", values) if descending else values)
        keys = self.broadcast_to(self.reshape(self.arange(rows, like), [rows, 1]), [rows, width])
        keys = self.reshape(keys, [size]) * 2 + self.cast(nan, self._index) * (-1 if descending else 1)
        keys = self.reshape(self.take_rows(self.reshape(keys, [size, 1]), by_value, False, None), [size])
        found = self.take_rows(self.reshape(by_value, [size, 1]), self.argsort(keys), False, None)
        found = self.reshape(found, [rows, width]) - self.reshape(self.arange(rows, like), [rows, 1]) * width
        return self.narrow(found, 1, k)

    def spread_rows(self, rows: Raw, index: Raw, fill: Number | None) -> Raw:
        """``take_rows`` with holes, where these are many and the result is the larger array."""
        return self.take_rows(rows, index, True, fill)

    def pad_lines(self, rows: Raw, counts: Raw, width: Size, fill: Number | None) -> Raw | None:
        """Packed rows, `counts[i]` for each sequence, padded to `width`; or None if `spread_rows` is as fast."""
        return None

    def _put_rows(self, rows: Raw, index: Raw, size: Size, fill: Raw) -> Raw | None:
        """``size`` rows, with these at a distinct index each; or None, if ``spread_rows`` is as fast.

        ``fill`` is a number or None, or else the other rows as a matrix that may be overwritten. An index is -1 only
        where a check has failed.
        """
        return None

    def _mask_lines(self, valid: Raw, raw: Raw, fill: Raw, sizes: Raw) -> Raw:
        """``where(valid, raw, fill)``, if that keeps the first ``sizes`` rows of ``[lines..., width, row...]``.

        ``sizes`` is ``[lines..., 1]``, to be broadcast. ``fill`` may be a row, which has no gradient.
        """
        return self.where(valid, raw, fill)

    def _reduce_lines(self, op: str, valid: Raw, raw: Raw, identity: Number, *, sizes: Raw) -> Raw:
        """The ``sum``, ``max`` or ``min`` of the rows that ``_mask_lines`` keeps of each line."""
        return self.reduce(op, self._mask_lines(valid, raw, identity, sizes), len(self.shape(sizes)) - 1, identity)

    def _first_nonzero(self, raw: Raw, size: Size) -> Raw | None:
        """``nonzero``, cut or filled with -1 to ``size``, without waiting; or None, if the framework has no such op."""
        return None

    def _copy(self, raw: Raw) -> Raw:
        """An array that can be overwritten without changing this one."""
        return self.where(self.full((), True, "bool", raw if self.on_device(raw) else None), raw, raw)

    def _split(self, raw: Raw, axis: int, sizes: Sequence[int]) -> Sequence[Raw]:
        """The inverse of ``_concat_along``: views, where the framework has them."""
        shape, like, start, parts = self.shape(raw), raw if self.on_device(raw) else None, 0, []
        others = [*range(axis), *range(axis + 1, len(shape))]
        rest = [shape[other] for other in others]
        rows = self.reshape(self.transpose(raw, [axis, *others]), [shape[axis], math.prod(rest)])
        for size in sizes:
            part = self.reshape(self.take_rows(rows, self.arange(size, like) + start, False, None), [size, *rest])
            parts.append(self.transpose(part, [*range(1, axis + 1), 0, *range(axis + 1, len(shape))]))
            start += size
        return parts

    def _split_apart(self, raw: Raw, axis: int, sizes: Sequence[int]) -> Sequence[Raw]:
        """``_split`` of an array that nothing else holds, into parts that may each be overwritten."""
        return self._split(raw, axis, sizes)

    def _concat_along(self, raws: Sequence[Raw], axis: int) -> Raw:
        rank = len(self.shape(raws[0]))
        joined = self.concat([self.transpose(raw, [axis, *range(axis), *range(axis + 1, rank)]) for raw in raws])
        return self.transpose(joined, [*range(1, axis + 1), 0, *range(axis + 1, rank)])

    def _flipped(self, table: Raw) -> Raw:
        """``table[:, ::-1]`` of an array with three axes."""
        (count, width, columns), like = self.shape(table), table if self.on_device(table) else None
        ends = self.reshape(self.arange(count, like) * width + (width - 1), [count, 1])
        index = self.reshape(ends - self.arange(width, like), [count * width])
        rows = self.take_rows(self.reshape(table, [count * width, columns]), index, False, None)
        return self.reshape(rows, [count, width, columns])

    def _multiples(self, count: Size, step: Size, like: Raw, start: Size = 0) -> Raw:
        """``arange(count) * step + start``, to be read only: it may be a view of numbers that are kept from -1 on."""
        numbers = self.arange(count, like)
        numbers = numbers if type(step) is int and self.decide(step == 1) else numbers * step
        return numbers if type(start) is int and self.decide(start == 0) else numbers + start

    def _constant(self, value: Number | None, raw: Raw) -> Raw:
        """A scalar of the dtype of ``raw`` and beside it, to be read only."""
        return self.full((), value, self.dtype(raw), raw if self.on_device(raw) else None)

    def _divided(self, raw: Raw, counts: Raw) -> Raw:
        """Floats divided by integers, with broadcasting."""
        return self.elementwise("truediv", raw, self.cast(counts, self.dtype(raw)))

    def _sum_rows(self, rows: Raw, index: Raw, size: Size, most: Size, ascending: bool) -> Raw:
        """``scatter_rows`` by sum, which keeps its digits if up to ``most`` rows meet. The index may ascend."""
        return self.scatter_rows("sum", rows, index, size, 0)

    def _take_often(self, rows: Raw, index: Raw, holes: bool, fill: Number | None, most: Size) -> Raw:
        """``take_rows``, whose gradient keeps its digits if a row is taken up to ``most`` times."""
        return self.take_rows(rows, index, holes, fill)
