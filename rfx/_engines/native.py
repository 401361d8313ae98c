"""The primitives as C loops over plain CPU arrays of any backend. What C lacks is inherited."""

from __future__ import annotations

import functools
import importlib
import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._backends import NUMPY, Array, Backend, Number, Raw, Size
from .._backends.dtypes import identity
from .interface import Engine, Part
from .lines import Axes, Bound, Lines, Picks, Refused
from .rules import Rule

# These numbers are those of the enums in csrc.
_FLOATS = {"float32": 0, "float64": 1, "bfloat16": 2, "float16": 3}
_MODES = {"centre": -2, "variance": -1, "sum": 0, "mean": 1, "max": 2, "min": 3, "logsumexp": 4}
_COMPARED = {"float32": 0, "float64": 1, "int64": 1}
_SCATTERED = {"sum": _FLOATS, "mean": _FLOATS, "max": _COMPARED, "min": _COMPARED}
_SOFTMAX = 5  # its logarithm is the next
_POINTWISE = {"add": 0, "sub": 1, "mul": 2, "truediv": 3, "clip": 4, "clip_gradient": 5}
_STARTS, _COUNTS, _LIMITS, _TOTALS, _MASK, _OFFSETS = range(6)
_PLAIN = {type(None), bool, int, float, bytes, list, np.ndarray}  # asking a backend about these would take longer
_INT64 = np.dtype(np.int64)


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

    __slots__ = ("handle",)
    backend, like, _inside = NUMPY, None, None

    def __init__(self, handle: Any, shape: list[Size], kept: int, unit: bool, in_order: bool) -> None:
        self.handle, self.shape, self.kept, self.unit, self.in_order = handle, shape, kept, unit, in_order
        self._known = {}

    def _column(self, which: int, shape: Sequence[int]) -> Array:
        return np.ndarray(shape, _INT64, _c.column(self.handle, which))

    @property
    def _lengths(self) -> Raw:
        return self._column(_LIMITS, [*self.outer, 1])

    @property
    def _mask(self) -> Raw:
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
        return self._column(_TOTALS, self.shape[: self.kept])

    def largest(self) -> Size:
        return _c.largest(self.handle)

    def positions(self, extent: Size) -> Raw:
        return np.ndarray([*self.shape[: self.kept], extent], _INT64, _c.positions(self.handle, extent))


_c = kernels  # a plan stays readable if the kernels are turned off


@functools.lru_cache(256)
def _bytes_of(backend: Backend, dtype: str, value: Number, spelling: str) -> bytes:
    """The spelling tells 0.0 from -0.0."""
    memory: Raw = backend.view(backend.full((), value, dtype, None))
    return memory.tobytes()


class Native(Engine):
    """For a backend whose arrays the kernels read and make as they are."""

    __slots__ = ("kernels",)
    name = "native"

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend, None)
        self.kernels = _c if backend._exchanges else _Lending(backend)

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

    def _item(self, value: Number | None, raw: Raw) -> bytes | None:
        return None if value is None else _bytes_of(self.backend, self.backend.dtype(raw), value, repr(value))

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
        handle = self.kernels.plan(shape, kept, unit, bounds, mask, mask_axes, longest_first)
        if handle is None:
            raise Refused
        return NativeLines(handle, shape, kept, unit, not longest_first)

    def cut(self, lines: Lines, bounds: Sequence[Raw], axes: Sequence[Axes], width: Size | None) -> tuple[Raw, Lines]:
        first, handle, width = self.kernels.cut(lines.handle, tuple(bounds), axes, width)
        outer = lines.outer
        return np.ndarray(outer, _INT64, first), NativeLines(handle, [*outer, width], lines.kept, False, True)

    def chain(self, parts: Sequence[Lines], width: Size | None) -> Lines:
        handle, width = _c.chain([lines.handle for lines in parts], width)
        return NativeLines(handle, [*parts[0].outer, width], parts[0].kept, False, True)

    def derive(self, lengths: Raw, rule: Rule) -> Raw:
        if self.backend._index != "int64":
            return super().derive(lengths, rule)
        return self.kernels.derive(self, lengths, *rule)

    def has_totals(self, lines: Lines, totals: Raw, axes: Axes) -> bool:
        return lines.handle is not None and self.kernels.has_totals(lines.handle, totals, axes)

    def pick(self, source: Lines, target: Lines, index: Raw, axes: Axes, mode: int, problem: str) -> Picks:
        return Picks(source, target, index, axes, mode)

    def extremes(self, raw: Raw) -> tuple[int, int] | None:
        return self.kernels.extremes(raw)

    def pack(self, lines: Lines, raw: Raw, axes: Axes, extent: Size, fill: Number | None, tight: bool) -> Raw:
        if lines.handle is None:
            return super().pack(lines, raw, axes, extent, fill, tight)
        return self.kernels.pack(self, lines.handle, raw, axes, extent, self._item(fill, raw))

    def pad(
        self, lines: Lines, raw: Raw, axes: Axes, fill: Number | None, tight: bool, backup: Raw, backup_axes: Axes
    ) -> Raw:
        if lines.handle is None:
            return super().pad(lines, raw, axes, fill, tight, backup, backup_axes)
        return self.kernels.pad(self, lines.handle, raw, axes, self._item(fill, raw), backup, backup_axes)

    def keep(self, lines: Lines, raw: Raw, fill: Number | None) -> Raw:
        if lines.handle is None:
            return super().keep(lines, raw, fill)
        return self.kernels.keep(self, lines.handle, raw, self._item(fill, raw), False)

    def stuff(self, lines: Lines, raw: Raw, fill: Number | None) -> Raw:
        if lines.handle is None:
            return super().stuff(lines, raw, fill)
        return self.kernels.keep(self, lines.handle, raw, self._item(fill, raw), True)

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
        if source.handle is None or target.handle is None:
            return super().copy(source, target, raw, axes, between, first, flips, fill)
        item = self._item(fill, raw)
        return self.kernels.copy(self, source.handle, target.handle, raw, axes, between, first, flips, item)

    def join(self, target: Lines, parts: Sequence[Part], between: int) -> Raw:
        if target.handle is None:
            return super().join(target, parts, between)
        handles = tuple([(source.handle, raw, axes) for source, raw, axes in parts])
        return self.kernels.join(self, target.handle, handles, between)

    def slide(
        self, lines: Lines, raw: Raw, axes: Axes, extent: Size, first: int, flags: int, fill: Number | None
    ) -> Raw:
        if lines.handle is None:
            return super().slide(lines, raw, axes, extent, first, flags, fill)
        return self.kernels.slide(self, lines.handle, raw, axes, extent, first, flags, self._item(fill, raw))

    def take(self, picks: Picks, raw: Raw, axes: Axes) -> Raw:
        source, target = picks.source.handle, picks.target.handle
        if source is None or target is None:
            return super().take(picks, raw, axes)
        result = self.kernels.take(self, source, target, picks.index, picks.axes, picks.mode, raw, axes)
        if result is None:
            raise Refused
        return result

    def scatter(self, mode: str, picks: Picks, raw: Raw, axes: Axes) -> Raw:
        source, target, dtype = picks.source.handle, picks.target.handle, self.backend.dtype(raw)
        if source is None or target is None or dtype not in _SCATTERED.get(mode, ()):
            return super().scatter(mode, picks.settle(self.backend), raw, axes)
        arguments = (self, source, target, picks.index, picks.axes, picks.mode, raw, axes, _SCATTERED[mode][dtype])
        if mode in ("max", "min"):
            start = self._item(identity(mode, dtype), raw)
            result = self.kernels.extrema(*arguments, dtype == "int64", _MODES[mode], start)
        else:
            result = (self.kernels.add if mode == "sum" else self.kernels.average)(*arguments)
        if result is None:
            raise Refused
        return result

    def _floats(self, lines: Lines, raw: Raw, holes: bool = True) -> int | None:
        """The kernels' number for the dtype, or None if they cannot compute on this array by this plan."""
        if lines.handle is None or (not holes and _c.has_mask(lines.handle)):
            return None
        return _FLOATS.get(self.backend.dtype(raw))

    def reduce(self, mode: str, lines: Lines, packed: bool, raw: Raw, axes: Axes) -> Raw:
        dtype, backend = self._floats(lines, raw, packed), self.backend
        if dtype is None:
            if mode in ("max", "min") and backend.dtype(raw) == "bool":  # any and all, which floats give exactly
                return backend.elementwise(
                    "gt", self.reduce(mode, lines, packed, backend.cast(raw, "float32"), axes), 0.0
                )
            return super().reduce(mode, lines, packed, raw, axes)
        return self.kernels.reduce(self, _MODES[mode], lines.handle, packed, dtype, raw, axes)

    def reduce_gradient(
        self, mode: str, lines: Lines, packed: bool, raw: Raw, axes: Axes, gradient: Raw, extent: Size
    ) -> Raw:
        dtype = self._floats(lines, gradient, packed)
        if dtype is None:
            return super().reduce_gradient(mode, lines, packed, raw, axes, gradient, extent)
        return self.kernels.reduce_gradient(
            self, _MODES[mode], lines.handle, packed, dtype, raw, axes, gradient, extent
        )

    def softmax(self, log: bool, lines: Lines, packed: bool, raw: Raw, axes: Axes) -> Raw:
        dtype = self._floats(lines, raw, packed)
        if dtype is None:
            return super().softmax(log, lines, packed, raw, axes)
        return self.kernels.softmax(self, _SOFTMAX + log, lines.handle, packed, dtype, raw, axes, None)

    def softmax_gradient(self, log: bool, lines: Lines, packed: bool, result: Raw, axes: Axes, gradient: Raw) -> Raw:
        dtype = self._floats(lines, result, packed)
        if dtype is None:
            return super().softmax_gradient(log, lines, packed, result, axes, gradient)
        return self.kernels.softmax(self, _SOFTMAX + log, lines.handle, packed, dtype, result, axes, gradient)

    def scan(self, lines: Lines, raw: Raw, backward: bool) -> Raw:
        dtype = self._floats(lines, raw)
        if dtype is None:
            return super().scan(lines, raw, backward)
        return self.kernels.scan(self, backward, lines.handle, True, dtype, raw)

    def order(self, lines: Lines, packed: bool, raw: Raw, k: Size | None, direction: int) -> Raw:
        dtype = self._floats(lines, raw, packed)
        if dtype is None:
            return super().order(lines, packed, raw, k, direction)
        shape = tuple(self.backend.shape(raw))
        if k is not None:
            shape = (*lines.outer, k, *shape[lines.kept + 1 if packed else len(lines.shape) :])
        result = np.zeros(shape, _INT64)
        k = k if k is not None else -1 if packed else lines.width
        self.kernels.order(self, direction, lines.handle, packed, dtype, raw, k, result)
        return self.bring(result)

    def combine(self, op: str, lines: Lines, a: Raw, b: Raw) -> Raw:
        dtype = self._floats(lines, b if type(a) is float else a)
        if dtype is None:
            return super().combine(op, lines, a, b)
        return self.kernels.pointwise(self, _POINTWISE[op], lines.handle, dtype, a, b, 0.0, 0.0)

    def clip(self, lines: Lines, raw: Raw, low: float, high: float) -> Raw:
        dtype = self._floats(lines, raw)
        if dtype is None:
            return super().clip(lines, raw, low, high)
        return self.kernels.pointwise(self, _POINTWISE["clip"], lines.handle, dtype, raw, raw, low, high)

    def clip_gradient(self, lines: Lines, raw: Raw, low: float, high: float, gradient: Raw) -> Raw:
        dtype = self._floats(lines, raw)
        if dtype is None:
            return super().clip_gradient(lines, raw, low, high, gradient)
        return self.kernels.pointwise(self, _POINTWISE["clip_gradient"], lines.handle, dtype, raw, gradient, low, high)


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
