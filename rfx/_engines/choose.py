"""The one place that chooses an engine."""

from __future__ import annotations

from collections.abc import Sequence

from .._backends import Backend, Raw
from . import native
from .plans import Lines
from .portable import Engine

_natives: dict[Backend, native.Native] = {}


def choose(backend: Backend, arrays: Sequence[Raw]) -> Engine:
    """The engine for arrays of NumPy and of this backend. If one is on a device, it works there."""
    if backend._lends(arrays) and native.kernels is not None:
        return _natives.get(backend) or _natives.setdefault(backend, native.Native(backend))
    for raw in arrays:
        if backend.owns(raw) and backend.on_device(raw):
            engine = None if backend.tracing() or native.kernels is None else backend._device_engine(raw, arrays)
            return engine or Engine(backend, raw)
    return Engine(backend, None)


def engine_of(lines: Lines) -> Engine:
    """The engine for where a plan's own arrays are."""
    return choose(lines.backend, () if lines.device is None else [lines.device])
