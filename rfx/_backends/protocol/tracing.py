"""The part of the backend protocol for compilers, transformations and queues of work."""

from __future__ import annotations

from typing import Any

from .arrays import Array, Arrays, Raw, Size


class Tracing(Arrays):
    """The defaults suit a framework that is always eager."""

    _compiles_shapes = False  # in eager mode too, an op is compiled for each new shape
    _has_meshes = False  # its methods may open a Mesh; see meshes.py

    def tracing(self) -> bool:
        """Whether ops are being recorded or transformed, so that shapes may be symbols and values are unknown."""
        return False

    def _compiling(self) -> bool:
        """Whether ops are being recorded to run later. Not so under a transformation that runs them at once."""
        return self.tracing()

    def size(self, raw: Raw) -> Size:
        """An integer scalar as a size. This is the one call, besides ``nonzero``, that may wait for a device."""
        return int(self.to_numpy(raw))

    def _values(self, raw: Raw) -> Array | None:
        """The values of an array, even if that has to wait for a device. None if they are not known yet."""
        return None if self._compiling() else self.to_numpy(raw)

    def fixed_shapes(self, raw: Raw) -> str | None:
        """The name of the running mode, if it lets no shape depend on the values of this array."""
        return None

    def decide(self, condition: Any) -> bool | None:
        """The truth of a comparison of sizes, or None if it is known only at run time."""
        return bool(condition)

    def _equal(self, a: Size, b: Size) -> Any:
        """``a == b``, for ``decide`` and ``check``."""
        return a == b

    def check(self, condition: Any, message: str) -> None:
        """Fail at run time, without waiting, unless a bool array or an undecided comparison of sizes is all True."""
        if not self.to_numpy(condition).all():
            raise ValueError(message)

    def at_most(self, counts: Raw, limit: Size) -> Raw:
        """The same integers. An export to a runtime without asserts is to fail in here if one is above the limit."""
        return counts

    def _trace(self) -> Any:
        """What tells the running trace from all others, for a backend whose ``check`` may defer its outcome."""
        raise NotImplementedError

    def _queue(self, like: Raw) -> Any:
        """What orders the work on the device of ``like`` now, such as a stream. An array that is made under it may be
        kept, and used under an equal one. None if nothing may be kept or used, as while tracing."""
        return None

    def _hold_for_queue(self, raw: Raw) -> None:
        """The present queue reads an array that another may have made. Once that is freed, its memory is not to be
        used again before this queue has done its work."""

    def _capturing(self, like: Raw) -> bool:
        """Whether the work on the device of ``like`` is being recorded to be replayed, as in a CUDA graph."""
        return False
