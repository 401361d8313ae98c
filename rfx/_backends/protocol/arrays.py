"""The part of the backend protocol that computes on arrays, and moves them between devices."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

Raw = Any  # an array of some backend
Device = Any  # an array that lies on some device, and stands for it; or None for the host
Size = Any  # an int, or the framework's symbol for one while it traces
Number = bool | int | float | complex
Array = np.ndarray[Any, Any]
Saved = Literal["operands", "result", "nothing"]  # what a gradient is computed from


class Arrays(ABC):
    """The abstract methods are all that a backend must have. The defaults of the others are made of those."""

    name: str
    """What ``TensorDict.to`` and error messages call the backend."""
    _index = "int64"  # the dtype of indices, positions and counts: `held_dtype("int64")`, at the cost of an attribute
    _narrows = False  # `held_dtype` is overridden

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.held_dtype is not Arrays.held_dtype:
            cls._narrows, cls._index = True, property(lambda self: self.held_dtype("int64"))  # type: ignore[assignment]

    @abstractmethod
    def owns(self, raw: object) -> bool:
        """Whether ``raw`` is an array of this backend."""

    @abstractmethod
    def shape(self, raw: Raw) -> tuple[Size, ...]:
        """The size of each axis: an int, or the framework's symbol for one while it traces."""

    @abstractmethod
    def dtype(self, raw: Raw) -> str:
        """NumPy's name for the array's dtype."""

    @abstractmethod
    def view(self, raw: Raw) -> Array | None:
        """The array's own memory (as integers, if NumPy lacks the dtype), or None if traced or on a device."""

    @abstractmethod
    def to_numpy(self, raw: Raw) -> Array:
        """The values as a NumPy array, even if that has to wait for a device."""

    @abstractmethod
    def convert(self, raw: Raw, like: Raw) -> Raw:
        """A NumPy array, or one of this backend, as one of this backend on the device of `like`. It never waits."""

    @abstractmethod
    def full(self, shape: Sequence[Size], value: Number | None, dtype: str, like: Raw) -> Raw:
        """An array that is filled with `value`. None stands for the dtype's zero."""

    @abstractmethod
    def arange(self, size: Size, like: Raw) -> Raw:
        """0 to ``size - 1``, as int64."""

    @abstractmethod
    def cast(self, raw: Raw, dtype: str) -> Raw:
        """The values in another dtype."""

    @abstractmethod
    def reshape(self, raw: Raw, shape: Sequence[Size]) -> Raw:
        """The same values, in row-major order, with another shape."""

    @abstractmethod
    def transpose(self, raw: Raw, order: Sequence[int]) -> Raw:
        """The array with its axes permuted, as by `np.transpose`."""

    @abstractmethod
    def broadcast_to(self, raw: Raw, shape: Sequence[Size]) -> Raw:
        """The array broadcast to a shape, as by `np.broadcast_to`."""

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
    def cumsum(self, raw: Raw, axis: int) -> Raw:
        """The running sum along `axis`."""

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

    def held_dtype(self, dtype: str) -> str:
        """The dtype that an array gets when this one is asked for. A framework without 64 bits gives that of 32.

        Every method is then to take ``int64`` and its kin as asking for those, to refuse integers that they do not
        hold, and to compute in ``uint32`` itself. rfx keeps indices and positions within the range.
        """
        return dtype

    def device(self, raw: Raw) -> str:
        """The name of the array's device."""
        return "cpu"

    def on_device(self, raw: Raw) -> bool:
        """Whether the array lives elsewhere than on the host, so that host operands must be brought to it."""
        return False

    def to_device(self, raw: Raw, device: Any) -> Raw:
        """The array on a device, which is given as the user gave it to `TensorDict.to`."""
        if str(device) != "cpu":
            raise ValueError(f"to: the {self.name} backend has no device {device!r}. Leave out the device.")
        return raw

    def _send(self, raw: Raw, device: Any) -> Raw:
        """``to_device`` of an array that its owner leaves as it is until the copy is done."""
        return self.to_device(raw, device)

    def pin_memory(self, raw: Raw) -> Raw:
        """The array in pinned memory, if the framework has that."""
        return raw

    def is_variable(self, raw: Raw) -> bool:
        """Whether a slice of the array would stop following later assignments to it."""
        return False
