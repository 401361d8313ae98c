"""The protocol between rfx and a framework: functions on raw arrays, which never see a Dim."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Raw = Any  # an array of some backend
Size = Any  # an int, or the framework's symbol for one while it traces
Number = bool | int | float | complex
Array = np.ndarray[Any, Any]


class Backend(ABC):
    """What rfx needs of a framework. Implement it, and pass an instance to :func:`register_backend`.

    Dtypes are NumPy's names. A ``like`` argument is an array whose device to use, or None for the host. rfx has
    checked, promoted and aligned all operands before it calls. It also uses ``+ - * < <= >= &`` on index arrays.
    """

    name: str
    _openmp = False  # the framework's own ops run on OpenMP's threads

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

    def clamp(self, raw: Raw, low: Number | None, high: Number | None) -> Raw:
        """Clip to numbers with ``low <= high``, without regard to the gradient."""
        raw = raw if low is None else self.elementwise("maximum", raw, low)
        return raw if high is None else self.elementwise("minimum", raw, high)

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

    def _device_kernels(self, raw: Raw) -> Any:
        """A module like ``rfx._native`` that moves this array on its device, or None. Called only when not tracing."""
        return None


_registered: list[Backend] = []


def register_backend(backend: Backend) -> None:
    """Let Tensors hold the arrays of another framework."""
    if not isinstance(backend, Backend):
        raise TypeError(f"register_backend: expected an instance of rfx.Backend, got {backend!r}.")
    if backend.name in ["numpy", "torch", "tf", *(other.name for other in _registered)]:
        raise ValueError(f"register_backend: the name {backend.name!r} is taken. Choose another.")
    _registered.append(backend)


def backend_named(name: str) -> Backend:
    # These are import statements, and the result is not cached, because torch.compile must trace this.
    if name == "numpy":
        return NUMPY
    if name == "torch":
        import rfx_torch

        return rfx_torch._backend.TORCH
    if name == "tf":
        import rfx_tf

        return rfx_tf._backend.TF
    for backend in _registered:
        if backend.name == name:
            return backend
    raise ValueError(f"There is no backend named {name!r}. Use 'numpy', 'torch' or 'tf'.")


def backend_of(raw: object) -> Backend | None:
    """The backend whose array this is. A framework that is not loaded has made no array, so none is imported."""
    if isinstance(raw, (np.ndarray, np.generic)):
        return NUMPY
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(raw, torch.Tensor):
        return backend_named("torch")
    if sys.modules.get("tensorflow") is not None and backend_named("tf").owns(raw):
        return backend_named("tf")
    for backend in _registered:
        if backend.owns(raw):
            return backend
    return None


def unwrap(raw: Any) -> Any:
    """The framework's own variable inside a Keras variable; anything else as it is."""
    variable: Any = getattr(sys.modules.get("keras"), "Variable", ())
    return raw.value if isinstance(raw, variable) else raw


def host_backend() -> Backend:
    """Where arrays without a framework belong: NumPy, except under torch.compile, which cannot read their values."""
    torch = sys.modules.get("torch")
    return backend_named("torch") if torch is not None and torch.compiler.is_compiling() else NUMPY


from ._numpy_backend import NumpyBackend  # noqa: E402  (it subclasses Backend)

NUMPY: Backend = NumpyBackend()
