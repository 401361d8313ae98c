"""Small tools on raw arrays: arranging their axes, and taking from vectors."""

from __future__ import annotations

from collections.abc import Sequence

from .._backends import Backend, Number, Raw, Size

#: For each axis that a primitive sees, the array's own axis, or -1 where it lacks one. None if they are the same.
Axes = tuple[int, ...] | None


def product(sizes: Sequence[Size]) -> Size:
    result = 1
    for size in sizes:
        result = result * size
    return result


def arranged(backend: Backend, raw: Raw, axes: Axes) -> Raw:
    """The array with these axes. Those that it lacks have the size 1."""
    if axes is None:
        return raw
    shape, order = backend.shape(raw) if -1 in axes else (), [axis for axis in axes if axis >= 0]
    if order != list(range(len(order))):
        raw = backend.transpose(raw, order)
    return backend.reshape(raw, [1 if axis < 0 else shape[axis] for axis in axes]) if -1 in axes else raw


def restored(backend: Backend, raw: Raw, axes: Axes) -> Raw:
    """The inverse of ``arranged``, for Axes without a -1."""
    return raw if axes is None else backend.transpose(raw, [axes.index(axis) for axis in range(len(axes))])


def both(backend: Backend, a: Raw, b: Raw) -> Raw:
    """Two bool arrays joined by *and*. None stands for True throughout."""
    return b if a is None else a if b is None else backend.elementwise("and_", a, b)


def take_vector(backend: Backend, vector: Raw, index: Raw, holes: bool = False, fill: Number | None = None) -> Raw:
    column = backend.reshape(vector, [backend.shape(vector)[0], 1])
    return backend.reshape(backend.take_rows(column, index, holes, fill), backend.shape(index))
