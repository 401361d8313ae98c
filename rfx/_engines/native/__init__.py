"""The primitives as C loops over plain CPU arrays of any backend. What C lacks is inherited:

- arithmetic and ordering in other dtypes than float16, bfloat16, float32 and float64;
- ``scatter`` by logsumexp, and by max or min of other dtypes than float32, float64 and int64, or with a gradient;
- a softmax along a Dim on which lengths depend.

The kernels read an array through Python's buffer protocol or DLPack's C exchange table, without a copy. They read each
length, mask and index once and check it, with 64-bit offsets.

A sum runs in blocks of float32, or of float64 for that dtype, and the blocks add up in float64. Its order depends only
on the sequence's own length, and not on padding, strides or threads. With GCC 12 or later on x86-64 Linux, the loops
are compiled for AVX2 too, and the exponential for AVX-512.

On a large batch, memory takes more time than arithmetic. So on Linux a torch result of 4 MiB or more gets huge pages,
and its memory is kept for the next result when it is freed. On x86-64 Linux, such a result's long padding is written
past the processor's caches. So is all of it from half the size of the last cache on, or from 16 MiB if that is less.
See ``csrc/memory.h``.

A large call releases the GIL, and uses as many threads as the framework is set to use, which is one for NumPy. A
reduction is shared by sequences and by columns, so one sequence of narrow rows gets one thread. On torch the kernels
borrow its OpenMP threads. They start their own on other backends, in a forked process, on systems without dlfcn, and
for a while after other processes have stalled torch's. Without pthreads or Windows threads they use one. See
``csrc/threads.h``.
"""

from __future__ import annotations

import functools
import importlib
import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._backends import NUMPY, Array, Backend, Number, Raw, Size
from ..._backends.dtypes import identity
from ..axes import Axes, arranged, restored
from ..plans import Chosen, Copy, Layout, Lines, Packed, Picks, Refused, Scan, Slide
from ..portable import Engine
from ..portable.engine import Part, Sequences
from ..rules import Rule
from .compacting import compacted

# These numbers are those of the enums in csrc.
_FLOATS = {"float32": 0, "float64": 1, "bfloat16": 2, "float16": 3}
_MODES = {"centre": -2, "variance": -1, "sum": 0, "mean": 1, "max": 2, "min": 3, "logsumexp": 4}
_COMPARED = {"float32": 0, "float64": 1, "int64": 1}
_SCATTERED = {"sum": _FLOATS, "mean": _FLOATS, "max": _COMPARED, "min": _COMPARED}
_SOFTMAX = 5  # its logarithm is the next
_POINTWISE = {"add": 0, "sub": 1, "mul": 2, "truediv": 3}
_POINTWISE |= {"clip": 4, "clip_gradient": 5, "tanh": 6, "tanh_gradient": 7}
_STARTS, _COUNTS, _LIMITS, _TOTALS, _MASK, _OFFSETS = range(6)
_PLAIN = {type(None), bool, int, float, bytes, list, np.ndarray}  # asking a backend about these would take longer
_INT64 = np.dtype(np.int64)
_SAME = Rule()


def _load() -> tuple[Any, str]:
    if os.environ.get("RFX_NATIVE") == "0":
        return None, "off (RFX_NATIVE=0)"
    try:
        return importlib.import_module("rfx._engines._kernels"), "on"
    except ImportError as error:
        return None, f"off (not built: {error}; reinstall with a C compiler)"


kernels, status = _load()


class NativeLines(Lines):
    """A plan that C made. It shows its parts as NumPy arrays, so that every engine can use it."""

    backend, device, _shared = NUMPY, None, None

    def __init__(self, handle: Any, layout: Layout) -> None:
        self.handle, self._made = handle, {}
        self.shape, self.group_axes, self.widthless, _, _, _, longest_first = layout
        self.in_order = not longest_first

    def _column(self, which: int, shape: Sequence[int]) -> Array:
        return np.ndarray(shape, _INT64, _c.column(self.handle, which))

    @property
    def sizes(self) -> Raw:
        return self._column(_LIMITS, [*self.outer, 1])

    @property
    def mask(self) -> Raw:
        mask = _c.column(self.handle, _MASK)
        return None if mask is None else np.ndarray([*self.outer, self.width], bool, mask)

    @property
    def masked(self) -> bool:
        return _c.has_mask(self.handle)

    def lengths(self) -> Raw:
        return self._column(_LIMITS, self.outer)

    def counts(self) -> Raw:
        return self._column(_COUNTS, self.flat_shape[:2])

    def starts(self) -> Raw:
        return self._column(_STARTS, self.flat_shape[:2])

    def offsets(self) -> Raw:
        return np.frombuffer(_c.column(self.handle, _OFFSETS), _INT64)

    def totals(self) -> Raw:
        return self._column(_TOTALS, self.groups)

    def largest(self) -> Size:
        return _c.largest(self.handle)


_c = kernels  # a plan stays readable if the kernels are turned off


@functools.lru_cache(256)
def _bytes_of(backend: Backend, dtype: str, value: Number, spelling: str) -> bytes:
    """The spelling tells 0.0 from -0.0."""
    memory: Raw = backend.view(backend.full((), value, dtype, None))
    return memory.tobytes()


class Native(Engine):
    """For a backend whose arrays the kernels read and make as they are."""

    __slots__ = ("kernels", "records", "_has_adjoints")
    name = "native"
    reads_numpy = True

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend, None)
        self.kernels = _c if backend._exchanges else _Lending(backend)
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
        return NativeLines(handle, layout)

    def cut(self, lines: Lines, bounds: Sequence[Raw], axes: Sequence[Axes], width: Size | None) -> tuple[Raw, Lines]:
        if lines.handle is None:
            return super().cut(lines, bounds, axes, width)
        outer, (first, handle, width) = lines.outer, self.kernels.cut(lines.handle, tuple(bounds), tuple(axes), width)
        return np.ndarray(outer, _INT64, first), NativeLines(handle, Layout([*outer, width], lines.group_axes))

    def chain(self, parts: Sequence[Lines], width: Size | None) -> Lines:
        handles = [lines.handle for lines in parts]
        if None in handles:
            return super().chain(parts, width)
        handle, width = _c.chain(handles, width)
        return NativeLines(handle, Layout([*parts[0].outer, width], parts[0].group_axes))

    def packed(self, lines: Lines) -> Packed:
        if lines.handle is None:
            return super().packed(lines)
        return Packed(lines, _c.largest(lines.handle), lines.group_axes == 0)

    def packed_as(self, packed: Packed, totals: Raw, axes: Axes) -> Packed | None:
        handle = packed.lines.handle
        if handle is None:
            return super().packed_as(packed, totals, axes)
        return packed if self.kernels.has_totals(handle, totals, axes) else None

    def positions(self, packed: Packed) -> Raw:
        lines, extent = packed.lines, packed.extent
        if lines.handle is None:
            return super().positions(packed)
        return np.ndarray([*lines.groups, extent], _INT64, _c.positions(lines.handle, extent))

    def derive(self, lengths: Raw, rule: Rule) -> Raw:
        if self.backend._index != "int64":
            return super().derive(lengths, rule)
        return self.kernels.derive(self, lengths, *rule)

    def pick(self, picks: Picks, problem: str) -> Picks:
        return picks  # the kernels read and check the indices as they move the rows

    def chosen(self, rows: Sequences, mask: Raw, axes: Axes) -> Chosen:
        values = self.backend.view(mask)
        if values is None or (rows.lines if isinstance(rows, Packed) else rows).handle is None:
            return super().chosen(rows, mask, axes)
        return Chosen(rows, values.copy(), compacted(self, rows, arranged(NUMPY, values, axes)))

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
        if handle is None or dtype is None or (not packed and _c.has_mask(handle)):
            return None
        return handle, packed, dtype

    def reduce(self, mode: str, plan: Sequences | Chosen, raw: Raw, axes: Axes) -> Raw:
        if isinstance(plan, Chosen) and plan.compact is not None:
            move, rows = plan.compact
            return self.reduce(mode, rows, self.pack(move, raw, axes, None), None)
        sequences, backend = self._floats(plan, raw), self.backend
        if sequences is not None:
            return self.kernels.reduce(self, _MODES[mode], *sequences, raw, axes)
        if mode in ("max", "min") and backend.dtype(raw) == "bool":  # any and all, which floats give exactly
            return backend.elementwise("gt", self.reduce(mode, plan, backend.cast(raw, "float32"), axes), 0.0)
        return super().reduce(mode, plan, raw, axes)

    def reduce_gradient(self, mode: str, plan: Sequences | Chosen, raw: Raw, axes: Axes, *, gradient: Raw) -> Raw:
        if isinstance(plan, Chosen) and plan.compact is not None:
            move, rows = plan.compact
            raw = None if raw is None else self.pack(move, raw, axes, None)
            return self._spread_again(move, self.reduce_gradient(mode, rows, raw, None, gradient=gradient), axes)
        sequences = self._floats(plan, gradient)
        if sequences is None:
            return super().reduce_gradient(mode, plan, raw, axes, gradient=gradient)
        extent = plan.extent if isinstance(plan, Packed) else 0
        return self.kernels.reduce_gradient(self, _MODES[mode], *sequences, raw, axes, gradient, extent)

    def softmax(self, log: bool, plan: Sequences | Chosen, raw: Raw, axes: Axes) -> Raw:
        if isinstance(plan, Chosen) and plan.compact is not None:
            move, rows = plan.compact
            return self._spread_again(move, self.softmax(log, rows, self.pack(move, raw, axes, None), None), axes)
        sequences = self._floats(plan, raw)
        if sequences is None:
            return super().softmax(log, plan, raw, axes)
        return self.kernels.softmax(self, _SOFTMAX + log, *sequences, raw, axes, None)

    def softmax_gradient(self, log: bool, plan: Sequences | Chosen, result: Raw, axes: Axes, *, gradient: Raw) -> Raw:
        if isinstance(plan, Chosen) and plan.compact is not None:
            move, rows = plan.compact
            result, gradient = self.pack(move, result, axes, None), self.pack(move, gradient, axes, None)
            return self._spread_again(move, self.softmax_gradient(log, rows, result, None, gradient=gradient), axes)
        sequences = self._floats(plan, result)
        if sequences is None:
            return super().softmax_gradient(log, plan, result, axes, gradient=gradient)
        return self.kernels.softmax(self, _SOFTMAX + log, *sequences, result, axes, gradient)

    def _spread_again(self, move: Packed, raw: Raw, axes: Axes) -> Raw:
        return restored(self.backend, self.pad(move, raw, None, None), axes)

    def order(self, plan: Sequences, raw: Raw, k: Size | None, direction: int) -> Raw:
        sequences = self._floats(plan, raw)
        if sequences is None:
            return super().order(plan, raw, k, direction)
        shape = tuple(self.backend.shape(raw))
        if isinstance(plan, Packed):
            lines, row, every = plan.lines, shape[plan.lines.group_axes + 1 :], -1
        else:
            lines, row, every = plan, shape[len(plan.shape) :], plan.width
        result = np.zeros(shape if k is None else (*lines.outer, k, *row), _INT64)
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


class _Lending:
    """The kernels for a backend that lends its arrays' memory, and adopts that of the results."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        backend, kernel = self._backend, getattr(_c, name)

        def lent(values: Sequence[Any], owned: list[Raw]) -> list[Any]:
            results = []
            for value in values:
                if type(value) is tuple:
                    value = tuple(lent(value, owned))
                elif type(value) not in _PLAIN and backend.owns(value):
                    owned.append(value)
                    value = backend._memory(value)
                results.append(value)
            return results

        def call(*arguments: Any) -> Any:
            owned: list[Raw] = []  # the last array among a kernel's arguments has the dtype of its result
            result = kernel(*lent(arguments, owned))
            return backend.adopt(result, backend.dtype(owned[-1])) if type(result) is np.ndarray else result

        setattr(self, name, call)
        return call
