"""Broadcasting, whose gradient is a sum. A framework's own would add narrow floats up in their own dtype."""

from __future__ import annotations

from collections.abc import Sequence

from ..._backends import Backend, Raw, Size
from ..._backends.dtypes import accumulator
from ..axes import Axes, arranged, restored


def expand(backend: Backend, raw: Raw, shape: Sequence[Size], lacking: Sequence[int]) -> Raw:
    """Broadcast an array along the axes that it is ``lacking``."""
    if len(lacking) == 0 or not backend.records_gradient(raw) or not backend._takes_adjoints(True):
        return backend.broadcast_to(raw, shape)
    own = backend.shape(raw)
    return backend.linear(
        raw,
        lambda raw: backend.broadcast_to(raw, shape),
        lambda gradient: backend.reshape(summed(backend, gradient, lacking), own),
    )


def arranged_over(backend: Backend, raw: Raw, axes: Axes, first: Sequence[Size]) -> Raw:
    """The arranged array, broadcast to these ``first`` sizes where it lacks an axis."""
    raw = arranged(backend, raw, axes)
    if axes is None or -1 not in axes:
        return raw
    lacking = [number for number, axis in enumerate(axes) if axis < 0]
    return expand(backend, raw, [*first, *backend.shape(raw)[len(first) :]], lacking)


def summed_to(backend: Backend, gradient: Raw, axes: Axes) -> Raw:
    """The adjoint of arranging an array by these Axes, and broadcasting it."""
    if axes is None or -1 not in axes:
        return restored(backend, gradient, axes)
    gradient = summed(backend, gradient, [i for i, axis in enumerate(axes) if axis < 0])
    own = tuple([axis for axis in axes if axis >= 0])
    return restored(backend, gradient, None if own == tuple(range(len(own))) else own)


def summed(backend: Backend, raw: Raw, axes: Sequence[int]) -> Raw:
    dtype = backend.dtype(raw)
    raw = backend.cast(raw, accumulator("rfx", dtype))
    for axis in reversed(axes):
        raw = backend.reduce("sum", raw, axis, 0)
    return backend.cast(raw, dtype)
