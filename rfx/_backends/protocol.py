"""The protocol between rfx and a framework: functions on raw arrays, which never see a Dim."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import numpy as np

Raw = Any  # an array of some backend
Size = Any  # an int, or the framework's symbol for one while it traces
Number = bool | int | float | complex
Array = np.ndarray[Any, Any]
Saved = Literal["operands", "result", "nothing"]  # what a gradient is computed from


class Backend(ABC):
    """What rfx needs of a framework. Implement it, and pass an instance to :func:`register_backend`.

    Dtypes are NumPy's names. A ``like`` argument is an array whose device to use, or None for the host. rfx has
    checked, promoted and aligned all operands before it calls. It also uses ``+ - * < <= >= &`` on index arrays.
    """

    name: str
    _index = "int64"  # the dtype of indices, positions and counts: `held_dtype("int64")`, at the cost of an attribute
    _narrows = False  # `held_dtype` is overridden
    _openmp = False  # the framework's own ops run on OpenMP's threads
    _compiles_shapes = False  # in eager mode too, an op is compiled for each new shape
    _exchanges = False  # the C kernels read and make its arrays as they are, without `lend` and `adopt`

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.held_dtype is not Backend.held_dtype:
            cls._narrows, cls._index = True, property(lambda self: self.held_dtype("int64"))  # type: ignore[assignment]

    @abstractmethod
    def owns(self, raw: object) -> bool:
        """Whether ``raw`` is an array of this backend."""

    @abstractmethod
    def shape(self, raw: Raw) -> tuple[Size, ...]: ...

    @abstractmethod
    def dtype(self, raw: Raw) -> str: ...

    @abstractmethod
    def view(self, raw: Raw) -> Array | None:
        """The array's own memory (as integers, if NumPy lacks the dtype), or None if traced or on a device."""

    @abstractmethod
    def to_numpy(self, raw: Raw) -> Array: ...

    @abstractmethod
    def convert(self, raw: Raw, like: Raw) -> Raw:
        """A NumPy array, or one of this backend, as one of this backend beside ``like``. Never waits for a device."""

    @abstractmethod
    def full(self, shape: Sequence[Size], value: Number | None, dtype: str, like: Raw) -> Raw:
        """An array that holds ``value`` throughout. None stands for the dtype's zero."""

    @abstractmethod
    def arange(self, size: Size, like: Raw) -> Raw:
        """0 to ``size - 1``, as int64."""

    @abstractmethod
    def cast(self, raw: Raw, dtype: str) -> Raw: ...

    @abstractmethod
    def reshape(self, raw: Raw, shape: Sequence[Size]) -> Raw: ...

    @abstractmethod
    def transpose(self, raw: Raw, order: Sequence[int]) -> Raw: ...

    @abstractmethod
    def broadcast_to(self, raw: Raw, shape: Sequence[Size]) -> Raw: ...

    @abstractmethod
    def narrow(self, raw: Raw, axis: int, size: Size) -> Raw:
        """The first ``size`` entries along ``axis``."""

    @abstractmethod
    def concat(self, raws: Sequence[Raw]) -> Raw:
        """Join along the first axis."""

    @abstractmethod
    def elementwise(self, op: str, *operands: Raw) -> Raw:
        """Apply ``op`` with broadcasting. One operand is an array; the others may be numbers that fit its dtype.

        The ops are ``add sub mul truediv floordiv mod pow neg abs lt le gt ge eq ne and_ or_ xor invert`` as in
        Python, ``exp``, ``log``, and ``minimum`` and ``maximum``, which pass NaN on.
        """

    @abstractmethod
    def where(self, condition: Raw, a: Raw, b: Raw) -> Raw:
        """Choose bits of any dtype, with broadcasting. One of ``a`` and ``b`` may be a number, or None for zero."""

    @abstractmethod
    def reduce(self, op: str, raw: Raw, axis: int, identity: Number) -> Raw:
        """``sum``, ``max``, ``min`` or ``argmax`` (the first; int64). An empty axis acts as one ``identity``."""

    @abstractmethod
    def cumsum(self, raw: Raw, axis: int) -> Raw: ...

    @abstractmethod
    def argsort(self, raw: Raw) -> Raw:
        """The stable order of a vector, as int64."""

    @abstractmethod
    def nonzero(self, raw: Raw) -> Raw:
        """The positions at which a bool vector is True, as int64."""

    @abstractmethod
    def take_rows(self, rows: Raw, index: Raw, holes: bool, fill: Number | None) -> Raw:
        """``rows[index]`` of a matrix, with a dense gradient. With ``holes``, an index of -1 gives ``fill``."""

    @abstractmethod
    def scatter_rows(self, op: str, rows: Raw, index: Raw, size: Size, identity: Number) -> Raw:
        """Combine a matrix's rows by ``sum``, ``max`` or ``min`` into ``size`` rows that start as ``identity``."""

    # The defaults below suit a framework that is always eager, on the host, and without gradients.

    def held_dtype(self, dtype: str) -> str:
        """The dtype that an array gets when this one is asked for. A framework without 64 bits gives that of 32.

        Every method is then to take ``int64`` and its kin as asking for those, to refuse integers that they do not
        hold, and to compute in ``uint32`` itself. rfx keeps indices and positions within the range.
        """
        return dtype

    def clamp(self, raw: Raw, low: Number | None, high: Number | None) -> Raw:
        """Clip to numbers with ``low <= high``, without regard to the gradient."""
        raw = raw if low is None else self.elementwise("maximum", raw, low)
        return raw if high is None else self.elementwise("minimum", raw, high)

    def function(self, name: str, raw: Raw) -> Raw:
        """``sqrt``, ``rsqrt``, ``tanh`` or ``sigmoid`` of each of some floats."""
        compute = self.elementwise
        if name in ("sqrt", "rsqrt"):
            return compute("pow", raw, 0.5 if name == "sqrt" else -0.5)
        positive = compute("ge", raw, 0.0)
        size = self.where(positive, raw, compute("neg", raw))
        small = compute("exp", compute("mul", size, -2.0 if name == "tanh" else -1.0))  # which cannot overflow
        if name == "sigmoid":
            return compute("truediv", self.where(positive, 1.0, small), compute("add", small, 1.0))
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
        """``counts[i]`` rows for each line, filled to ``width``; or None, if ``spread_rows`` is as fast."""
        return None

    def device(self, raw: Raw) -> str:
        return "cpu"

    def on_device(self, raw: Raw) -> bool:
        """Whether the array lives elsewhere than on the host, so that host operands must be brought to it."""
        return False

    def to_device(self, raw: Raw, device: Any) -> Raw:
        if str(device) != "cpu":
            raise ValueError(f"to: the {self.name} backend has no device {device!r}. Leave out the device.")
        return raw

    def pin_memory(self, raw: Raw) -> Raw:
        return raw

    def is_variable(self, raw: Raw) -> bool:
        """Whether a slice of the array would stop following later assignments to it."""
        return False

    def tracing(self) -> bool:
        """Whether ops are being recorded or transformed, so that shapes may be symbols and values are unknown."""
        return False

    def size(self, raw: Raw) -> Size:
        """An integer scalar as a size. This is the one call, besides ``nonzero``, that may wait for a device."""
        return int(self.to_numpy(raw))

    def fixed_shapes(self, raw: Raw) -> str | None:
        """The name of the running mode, if it lets no shape depend on the values of this array."""
        return None

    def decide(self, condition: Any) -> bool | None:
        """The truth of a comparison of sizes, or None if it is known only at run time."""
        return bool(condition)

    def check(self, condition: Any, message: str) -> None:
        """Fail at run time, without waiting, unless a bool array or an undecided comparison of sizes is all True."""
        if not self.to_numpy(condition).all():
            raise ValueError(message)

    def at_most(self, counts: Raw, limit: Size) -> Raw:
        """The same integers. An export to a runtime without asserts is to fail in here if one is above the limit."""
        return counts

    def gradients_enabled(self) -> bool:
        """Whether any gradient may be recorded now, such as that of a weight which rfx does not see."""
        return False

    def records_gradient(self, raw: Raw) -> bool:
        return False

    def stop_gradient(self, raw: Raw) -> Raw:
        return raw

    def linear(self, raw: Raw, forward: Callable[[Raw], Raw], adjoint: Callable[[Raw], Raw]) -> Raw:
        """``forward(raw)`` in eager mode, with ``adjoint`` as its gradient. The adjoint is itself differentiable."""
        return forward(raw)

    def lend(self, raw: Raw) -> Raw | None:
        """``view``, called only when not tracing; or the array itself, if it has DLPack's C exchange table."""
        return self.view(raw)

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any], zeroed: bool = False) -> Array:
        """Memory for a kernel to write its result to."""
        return np.zeros(shape, dtype) if zeroed else np.empty(shape, dtype)

    def adopt(self, array: Array, dtype: str) -> Raw:
        """The memory from ``empty`` as an array of this backend: the inverse of ``view``."""
        return self.convert(array, None)

    def threads(self) -> int:
        """How many threads the kernels may use."""
        return 1

    # What follows is private to rfx's own backends.

    def _lends(self, arrays: Sequence[Raw]) -> bool:
        """Whether the C kernels can read all of these arrays, each of which is NumPy's or this backend's."""
        if self.tracing():
            return False
        if not self._lends_converted and any([type(raw) is np.ndarray for raw in arrays]):
            return False
        memories = [raw if type(raw) is np.ndarray else self.lend(self.convert(raw, None)) for raw in arrays]
        return not any(raw is None or (type(raw) is np.ndarray and raw.dtype.hasobject) for raw in memories)

    @functools.cached_property
    def _lends_converted(self) -> bool:
        """Whether NumPy's arrays stay readable when they are converted. Asking for each one could cost a copy."""
        return self.lend(self.convert(np.zeros(1, np.float32), None)) is not None

    def _memory(self, raw: Raw) -> Raw:
        """``lend`` of an array that is known to allow it."""
        return self.lend(raw)

    def _copy(self, raw: Raw) -> Raw:
        """An array that can be overwritten without changing this one."""
        return self.where(self.full((), True, "bool", raw if self.on_device(raw) else None), raw, raw)

    def _send(self, raw: Raw, device: Any) -> Raw:
        """``to_device`` of an array that its owner leaves as it is until the copy is done."""
        return self.to_device(raw, device)

    def _equal(self, a: Size, b: Size) -> Any:
        """``a == b``, for ``decide`` and ``check``."""
        return a == b

    def _trace(self) -> Any:
        """What tells the running trace from all others, for a backend whose ``check`` may defer its outcome."""
        raise NotImplementedError

    def _spoiling_gradients(self, raw: Raw, sources: Sequence[Raw], failed: Raw) -> Raw:
        """The array. If a check has ``failed``, its whole gradient is NaN, and so is that of each of the sources."""
        return raw

    def _gate(self, condition: Raw, raw: Raw) -> Raw:
        """While tracing: the array where the condition holds, and elsewhere anything, which passes no gradient."""
        return self.where(condition, raw, None)

    def _multiples(self, count: Size, step: Size, like: Raw) -> Raw:
        """``arange(count) * step``, to be read only: it may be a view of numbers that are kept."""
        return self.arange(count, like) * step

    def _numbers(self, count: Size, like: Raw) -> Raw:
        """The same with a step of 1."""
        return self.arange(count, like)

    def _constant(self, value: Number | None, raw: Raw) -> Raw:
        """A scalar of the dtype of ``raw`` and beside it, to be read only."""
        return self.full((), value, self.dtype(raw), raw if self.on_device(raw) else None)

    def _finite(self, raw: Raw) -> Raw:
        """Floats with 0 in place of NaN and the infinities, without regard to the gradient."""
        return self.where(self.elementwise("lt", self.elementwise("abs", raw), math.inf), raw, 0.0)

    def _divided(self, raw: Raw, counts: Raw) -> Raw:
        """Floats divided by integers, with broadcasting."""
        return self.elementwise("truediv", raw, self.cast(counts, self.dtype(raw)))

    def _sum_rows(self, rows: Raw, index: Raw, size: Size, most: Size) -> Raw:
        """``scatter_rows`` by sum, which keeps its digits if up to ``most`` rows meet."""
        return self.scatter_rows("sum", rows, index, size, 0)

    def _take_often(self, rows: Raw, index: Raw, holes: bool, fill: Number | None, most: Size) -> Raw:
        """``take_rows``, whose gradient keeps its digits if a row is taken up to ``most`` times."""
        return self.take_rows(rows, index, holes, fill)

    def _put_rows(self, rows: Raw, index: Raw, size: Size, fill: Number | None) -> Raw | None:
        """``size`` rows of ``fill``, with these at a distinct index each; or None, if ``spread_rows`` is as fast."""
        return None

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

    def _multiplies_into(self, dtype: str) -> bool:
        """Whether values can be read now, and ``_matmul_into`` gives for this dtype what ``matmul`` would."""
        return False

    def _matmul_into(self, a: Raw, b: Raw, result: Raw) -> None:
        """``matmul`` of slices, written to a slice. No gradient is being recorded."""
        raise NotImplementedError

    def _queue(self, like: Raw) -> Any:
        """What orders the work on the device of ``like`` now, such as a stream. An array that is made under it may be
        kept, and used under an equal one. None if nothing may be kept or used, as while tracing."""
        return None

    def _capturing(self, like: Raw) -> bool:
        """Whether the work on the device of ``like`` is being recorded to be replayed, as in a CUDA graph."""
        return False

    def _compiling(self) -> bool:
        """Whether ops are being recorded to run later. Not so under a transformation that runs them at once."""
        return self.tracing()

    def _values(self, raw: Raw) -> Array | None:
        """The values of an array, even if that has to wait for a device. None if they are not known yet."""
        return None if self._compiling() else self.to_numpy(raw)

    def _refusing_statistics(self, why: str) -> AbstractContextManager[Any]:
        """A context in which a layer that takes batch statistics is an error. ``why`` ends its message."""
        return nullcontext()

    def _refusing_sharding(self, why: str) -> AbstractContextManager[Any]:
        """The same for a layer that all ranks must call equally often."""
        return nullcontext()

    def _device_engine(self, like: Raw, arrays: Sequence[Raw]) -> Any:
        """An engine with kernels for the device of ``like`` that can read these arrays, or None."""
        return None

    def _takes_adjoints(self, sums: bool = False) -> bool:
        """Whether ``linear`` is to be called now. If not, the framework differentiates the ops that it is shown.

        ``sums`` says that the gradient adds up many values, which the framework's own might do imprecisely.
        """
        return not self.tracing() and type(self).linear is not Backend.linear

    def _nonlinear(
        self, raws: Sequence[Raw], forward: Callable[..., Raw], adjoint: Callable[..., Sequence[Raw]], saves: Saved
    ) -> Raw | None:
        """As ``linear``, for ``forward(*raws)``; or None if the framework cannot.

        ``adjoint(gradient, wanted, *saved)`` gives a gradient for each of ``raws`` that is ``wanted``, and else None.
        """
        return None
