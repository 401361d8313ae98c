"""Each primitive as a call of its kernel."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._backends import NUMPY, Array, Backend, Number, Raw, Size
from ..._backends.dtypes import identity
from ..axes import Axes, arranged
from ..plans import Chosen, Copy, Layout, Lines, Packed, Picks, Refused, Scan, Slide
from ..portable.engine import Part, Sequences
from ..rules import Rule
from . import loading
from .compacting import Compacting
from .lending import Lending
from .lines import INT64, NativeLines

# These numbers are those of the enums in csrc.
_FLOATS = {"float32": 0, "float64": 1, "bfloat16": 2, "float16": 3}
_MODES = {"centre": -2, "variance": -1, "sum": 0, "mean": 1, "max": 2, "min": 3, "logsumexp": 4}
_COMPARED = {"float32": 0, "float64": 1, "int64": 1}
_SCATTERED = {"sum": _FLOATS, "mean": _FLOATS, "max": _COMPARED, "min": _COMPARED}
_SOFTMAX = 5  # its logarithm is the next
_POINTWISE = {"add": 0, "sub": 1, "mul": 2, "truediv": 3}
_POINTWISE |= {"clip": 4, "clip_gradient": 5, "tanh": 6, "tanh_gradient": 7}
_SAME = Rule()


@functools.lru_cache(256)
def _bytes_of(backend: Backend, dtype: str, value: Number, spelling: str) -> bytes:
    """The spelling tells 0.0 from -0.0."""
    memory: Raw = backend.view(backend.full((), value, dtype, None))
    return memory.tobytes()


class Native(Compacting):
    """For a backend whose arrays the kernels read and make as they are."""

    __slots__ = ("kernels", "records", "_has_adjoints")
    name = "native"
    reads_numpy = True

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend, None)
        self.kernels = loading.kernels if backend._exchanges else Lending(backend)
        self.records = backend._records_eagerly  # type: ignore[method-assign]
        self._has_adjoints = type(backend).linear is not Backend.linear

    def takes_adjoints(self, sums: bool = False) -> bool:
        return self._has_adjoints  # nothing traces where the kernels run

    def copy_sizes(self, raw: Raw) -> Raw:
        """The kernels take half as long as a framework's own copy."""
        return self.derive(raw, _SAME) if self.backend.dtype(raw) == "int64" else super().copy_sizes(raw)

    exceeds: Any = staticmethod(operator.gt)  # no size is a symbol here

    def bring(self, raw: Raw) -> Raw:
        backend = self.backend
        if backend._exchanges:
            return raw if type(raw) is not np.ndarray else backend.convert(raw, None)
        if type(raw) is not np.ndarray or raw.dtype.kind != "i":
            return backend.convert(raw, None)
        memory = backend.empty(raw.shape, raw.dtype)  # a plan's integers: adopting costs a tenth of converting
        memory[...] = raw
        return backend.adopt(memory, NUMPY.dtype(raw))

    # The kernels call these two.

    def empty(self, shape: tuple[int, ...], like: Array, zeroed: bool) -> Array:
        return (NUMPY if self.backend._exchanges else self.backend).empty(shape, like.dtype, zeroed)

    def threads(self) -> int:
        """Negative, to borrow the framework's OpenMP threads."""
        return -self.backend.threads() if self.backend._openmp else self.backend.threads()

    def _item(self, value: Number, raw: Raw) -> bytes:
        return _bytes_of(self.backend, self.backend.dtype(raw), value, repr(value))

    def plan(self, layout: Layout) -> Lines:
        handle = self.kernels.plan(*layout)
        if handle is None:
            raise Refused
        return NativeLines(handle, layout, not layout.bounds and layout.mask is None)

    def cut(self, lines: Lines, bounds: Sequence[Raw], axes: Sequence[Axes], width: Size | None) -> tuple[Raw, Lines]:
        if lines.handle is None:
            return super().cut(lines, bounds, axes, width)
        outer, (first, handle, width) = lines.outer, self.kernels.cut(lines.handle, tuple(bounds), tuple(axes), width)
        return np.ndarray(outer, INT64, first), NativeLines(handle, Layout([*outer, width], lines.group_axes))

    def chain(self, parts: Sequence[Lines], width: Size | None) -> Lines:
        handles = [lines.handle for lines in parts]
        if None in handles:
            return super().chain(parts, width)
        handle, width = loading.kernels.chain(handles, width)
        return NativeLines(handle, Layout([*parts[0].outer, width], parts[0].group_axes))

    def packed(self, lines: Lines) -> Packed:
        if lines.handle is None:
            return super().packed(lines)
        return Packed(lines, loading.kernels.largest(lines.handle), lines.group_axes == 0)

    def packed_as(self, packed: Packed, totals: Raw, axes: Axes) -> Packed | None:
        handle = packed.lines.handle
        if handle is None:
            return super().packed_as(packed, totals, axes)
        return packed if self.kernels.has_totals(handle, totals, axes) else None

    def positions(self, packed: Packed) -> Raw:
        lines, extent = packed.lines, packed.extent
        if lines.handle is None:
            return super().positions(packed)
        return np.ndarray([*lines.groups, extent], INT64, loading.kernels.positions(lines.handle, extent))

    def derive(self, lengths: Raw, rule: Rule) -> Raw:
        if self.backend._index != "int64":
            return super().derive(lengths, rule)
        return self.kernels.derive(self, lengths, *rule)

    def pick(self, picks: Picks, problem: str) -> Picks:
        return picks  # the kernels read and check the indices as they move the rows

    def lasting(self, picks: Picks) -> Picks:
        indices = picks.indices
        if picks.found is not None or isinstance(indices, int):
            return picks
        return picks._replace(
            indices=np.array(indices if type(indices) is np.ndarray else self.backend.to_numpy(indices))
        )

    def extremes(self, raw: Raw) -> tuple[int, int] | None:
        return self.kernels.extremes(raw)

    def pack(self, packed: Packed, raw: Raw, axes: Axes, fill: Number | None) -> Raw:
        handle = packed.lines.handle
        if handle is None:
            return super().pack(packed, raw, axes, fill)
        return self.kernels.pack(
            self, handle, raw, axes, packed.extent, None if fill is None else self._item(fill, raw)
        )

    def pad(self, packed: Packed, raw: Raw, axes: Axes, fill: Number | None) -> Raw:
        handle = packed.lines.handle
        if handle is None:
            return super().pad(packed, raw, axes, fill)
        return self.kernels.pad(self, handle, raw, axes, None if fill is None else self._item(fill, raw), None, None)

    def pad_over(self, packed: Packed, raw: Raw, axes: Axes, backup: tuple[Raw, Axes]) -> Raw:
        if packed.lines.handle is None:
            return super().pad_over(packed, raw, axes, backup)
        return self.kernels.pad(self, packed.lines.handle, raw, axes, None, *backup)

    def fill_padding(self, lines: Lines, raw: Raw, axes: None, fill: Number | None) -> Raw:
        if lines.handle is None:
            return super().fill_padding(lines, raw, axes, fill)
        return self.kernels.keep(self, lines.handle, raw, None if fill is None else self._item(fill, raw), False)

    def repeat_valid(self, lines: Lines, raw: Raw, axes: None, fill: Number | None) -> Raw:
        if lines.handle is None:
            return super().repeat_valid(lines, raw, axes, fill)
        return self.kernels.keep(self, lines.handle, raw, None if fill is None else self._item(fill, raw), True)

    def copy(self, plan: Copy, raw: Raw, axes: Axes, fill: Number | None) -> Raw:
        source, target, first, flips, between, _ = plan
        if source.handle is None or target.handle is None:
            return super().copy(plan, raw, axes, fill)
        item = None if fill is None else self._item(fill, raw)
        return self.kernels.copy(self, source.handle, target.handle, raw, axes, between, first, flips, item)

    def join(self, target: Lines, parts: Sequence[Part], between: int) -> Raw:
        if target.handle is None:
            return super().join(target, parts, between)
        handles = tuple([(source.handle, raw, axes) for source, raw, axes in parts])
        return self.kernels.join(self, target.handle, handles, between)

    def slide(self, plan: Slide, raw: Raw, axes: Axes, fill: Number | None) -> Raw:
        packed, first, flags = plan
        if packed.lines.handle is None:
            return super().slide(plan, raw, axes, fill)
        item = None if fill is None else self._item(fill, raw)
        return self.kernels.slide(self, packed.lines.handle, raw, axes, packed.extent, first, flags, item)

    def take(self, picks: Picks, raw: Raw, axes: Axes, fill: None) -> Raw:
        source, target = picks.source.handle, picks.target.handle
        if source is None or target is None:
            return super().take(picks, raw, axes, fill)
        result = self.kernels.take(self, source, target, picks.indices, picks.axes, picks.outside, raw, axes)
        if result is None:
            raise Refused
        return result

    def scan(self, plan: Scan, raw: Raw, axes: Axes, fill: None) -> Raw:
        sequences = self._floats(plan.rows, raw)
        if sequences is None:
            return super().scan(plan, raw, axes, fill)
        return self.kernels.scan(self, plan.backward, *sequences, arranged(self.backend, raw, axes), plan.discount)

    def scatter(self, mode: str, picks: Picks, raw: Raw, axes: Axes) -> Raw:
        source, target, dtype = picks.source.handle, picks.target.handle, self.backend.dtype(raw)
        if source is None or target is None or dtype not in _SCATTERED.get(mode, ()):
            return super().scatter(mode, picks, raw, axes)
        arguments = (self, source, target, picks.indices, picks.axes, picks.outside, raw, axes, _SCATTERED[mode][dtype])
        if mode in ("max", "min"):
            start = self._item(identity(mode, dtype), raw)
            result = self.kernels.extrema(*arguments, dtype == "int64", _MODES[mode], start)
        else:
            result = (self.kernels.add if mode == "sum" else self.kernels.average)(*arguments)
        if result is None:
            raise Refused
        return result

    def _floats(self, plan: Sequences | Chosen, raw: Raw) -> tuple[Any, bool, int] | None:
        """As the kernels take them: the plan, whether it is packed, and the dtype. None if they cannot compute this."""
        if isinstance(plan, Chosen):
            return None
        packed = isinstance(plan, Packed)
        handle, dtype = (plan.lines if isinstance(plan, Packed) else plan).handle, _FLOATS.get(self.backend.dtype(raw))
        if handle is None or dtype is None or (not packed and loading.kernels.has_mask(handle)):
            return None
        return handle, packed, dtype

    def reduce(self, mode: str, plan: Sequences | Chosen, raw: Raw, axes: Axes) -> Raw:
        sequences, backend = self._floats(plan, raw), self.backend
        if sequences is not None:
            return self.kernels.reduce(self, _MODES[mode], *sequences, raw, axes)
        if mode in ("max", "min") and backend.dtype(raw) == "bool":  # any and all, which floats give exactly
            return backend.elementwise("gt", self.reduce(mode, plan, backend.cast(raw, "float32"), axes), 0.0)
        return super().reduce(mode, plan, raw, axes)

    def reduce_gradient(self, mode: str, plan: Sequences | Chosen, raw: Raw, axes: Axes, *, gradient: Raw) -> Raw:
        sequences = self._floats(plan, gradient)
        if sequences is None:
            return super().reduce_gradient(mode, plan, raw, axes, gradient=gradient)
        extent = plan.extent if isinstance(plan, Packed) else 0
        return self.kernels.reduce_gradient(self, _MODES[mode], *sequences, raw, axes, gradient, extent)

    def softmax(self, log: bool, plan: Sequences | Chosen, raw: Raw, axes: Axes) -> Raw:
        sequences = self._floats(plan, raw)
        if sequences is None:
            return super().softmax(log, plan, raw, axes)
        return self.kernels.softmax(self, _SOFTMAX + log, *sequences, raw, axes, None)

    def softmax_gradient(self, log: bool, plan: Sequences | Chosen, result: Raw, axes: Axes, *, gradient: Raw) -> Raw:
        sequences = self._floats(plan, result)
        if sequences is None:
            return super().softmax_gradient(log, plan, result, axes, gradient=gradient)
        return self.kernels.softmax(self, _SOFTMAX + log, *sequences, result, axes, gradient)

    def order(self, plan: Sequences, raw: Raw, k: Size | None, direction: int) -> Raw:
        sequences = self._floats(plan, raw)
        if sequences is None:
            return super().order(plan, raw, k, direction)
        shape = tuple(self.backend.shape(raw))
        if isinstance(plan, Packed):
            lines, row, every = plan.lines, shape[plan.lines.group_axes + 1 :], -1
        else:
            lines, row, every = plan, shape[len(plan.shape) :], plan.width
        result = np.zeros(shape if k is None else (*lines.outer, k, *row), INT64)
        self.kernels.order(self, direction, *sequences, raw, every if k is None else k, result)
        return self.bring(result)

    def _pointwise(self, op: int, lines: Lines, a: Raw, b: Raw, bounds: Sequence[float] = (0.0, 0.0)) -> Raw | None:
        """None if the kernels cannot compute this."""
        dtype = _FLOATS.get(self.backend.dtype(b if type(a) is float else a))
        if dtype is None or lines.handle is None:
            return None
        return self.kernels.pointwise(self, op, lines.handle, dtype, a, b, *bounds)

    def combine(self, op: str, lines: Lines, a: Raw, b: Raw) -> Raw:
        result = self._pointwise(_POINTWISE[op], lines, a, b)
        return super().combine(op, lines, a, b) if result is None else result

    def combine_if_faster(self, op: str, lines: Lines, a: Raw, b: Raw) -> Raw | None:
        if lines.handle is None:
            return None
        dtype = _FLOATS[self.backend.dtype(b if type(a) is float else a)]
        return self.kernels.pointwise_if_faster(self, _POINTWISE[op], lines.handle, dtype, a, b, 0.0, 0.0)

    def clip(self, lines: Lines, raw: Raw, bounds: tuple[float, float]) -> Raw:
        result = self._pointwise(_POINTWISE["clip"], lines, raw, raw, bounds)
        return super().clip(lines, raw, bounds) if result is None else result

    def clip_gradient(self, lines: Lines, raw: Raw, bounds: tuple[float, float], *, gradient: Raw) -> Raw:
        result = self._pointwise(_POINTWISE["clip_gradient"], lines, raw, gradient, bounds)
        return super().clip_gradient(lines, raw, bounds, gradient=gradient) if result is None else result

    def tanh(self, lines: Lines, raw: Raw) -> Raw:
        result = self._pointwise(_POINTWISE["tanh"], lines, raw, raw)
        return super().tanh(lines, raw) if result is None else result

    def tanh_gradient(self, lines: Lines, result: Raw, *, gradient: Raw) -> Raw:
        slope = self._pointwise(_POINTWISE["tanh_gradient"], lines, result, gradient)
        return super().tanh_gradient(lines, result, gradient=gradient) if slope is None else slope

    def zeros(self, shape: list[Size], like: Raw) -> Raw:
        return self.kernels.zeros(self, shape, like)
