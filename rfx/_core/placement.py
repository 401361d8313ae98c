"""Where an op runs, and how Dims become an engine's plans and aligned arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .._backends import NUMPY, Backend, Number, Raw, Size, host_backend
from .._backends.dtypes import BYTES, INT_RANGE, to_index
from .._engines import gradients
from .._engines.choice import choose
from .._engines.interface import Engine
from .._engines.lines import Axes, Bound, Lines, Refused, Unfixed, arranged, largest_of
from .dim import MAX_EXTENT, Dim, as_size
from .recipes import recipe
from .structure import MAX_RANK, axes_of, check_not_captured, describe, extents, has_padding, outer_first, volume
from .tensor import Tensor, make

MAX_BYTES = 2**38


class Site(NamedTuple):
    """What a recipe knows of where its op will run."""

    backend: Backend
    arrays: tuple[Raw, ...]
    others: tuple[Backend, ...]  # those of the Dims, if all arrays are NumPy's


def site_of(op: str, tensors: Sequence[Tensor], dims: Sequence[Dim] = (), start: Backend = NUMPY) -> Site:
    """The framework of these Tensors and of the sizes of all their Dims. NumPy mixes with any."""
    dims = [*dims, *[dim for x in tensors for dim in x._dims]]
    check_not_captured(op, dims)
    backend, parts = start, [*tensors]
    for dim in dims:
        if dim._size is not None and not any([dim._size is part for part in parts[-MAX_RANK:]]):
            parts.append(dim._size)
    for x in parts:
        if x._backend is not NUMPY:
            if backend is not NUMPY and backend is not x._backend:
                raise mixed(op, backend, x._backend)
            backend = x._backend
    others = [dim._backend for dim in dims if dim._backend is not NUMPY and backend is NUMPY]
    return Site(backend, tuple([x._raw for x in parts]), tuple(others))


def engine_at(site: Site) -> Engine:
    backend, arrays, others = site
    if backend is NUMPY:  # it cannot have a symbolic shape
        backend = host_backend()
        for other in others:
            backend = other if other.tracing() else backend
    return choose(backend, arrays)


def mixed(op: str, a: Backend, b: Backend) -> TypeError:
    return TypeError(f"{op}: {a.name} and {b.name} arrays do not mix. Convert one side, as TensorDict.to does.")


def check_volume(op: str, engine: Engine, dims: Sequence[Dim], dtype: str) -> None:
    """Refuse a result that no machine holds, before it is allocated."""
    size = BYTES.get(dtype, 1)
    for dim in dims:
        size = size * dim._extent
    if engine.exceeds(size, MAX_BYTES):
        raise ValueError(
            f"{op}: a result over {describe(dims)} would take more than {MAX_BYTES >> 30} GiB. "
            "Check the lengths and capacities."
        )


def check_own_volume(op: str, x: Tensor, dtype: str) -> None:
    """The same for a result over the Dims of an operand, which may be a view that takes no memory."""
    check_volume(op, Engine(x._backend, None), x._dims, dtype)


# Plans


class Frame(NamedTuple):
    """Dims as the axes of a plan: ``kept`` groups, then lines, then the width, unless the frame is ``unit``."""

    dims: tuple[Dim, ...]
    kept: int
    unit: bool
    bounds: tuple[Bound, ...]


def frame_of(groups: Sequence[Dim], inner: Sequence[Dim], among: Sequence[Dim] | None = None) -> Frame:
    """The Dims must include all that their sizes depend on. With ``among``, only the padding of those counts."""
    dims = (*groups, *inner)
    bounds = [
        (axis, dim._size._raw, axes_of(dim._deps, dims))
        for axis, dim in enumerate(dims)
        if dim._padded and dim._size is not None and (among is None or dim in among)
    ]
    return Frame(dims, len(groups), len(inner) == 0, tuple(bounds))


def padding_of(dims: Sequence[Dim], among: Sequence[Dim] | None = None) -> Frame:
    """The frame of an array's first axes: as few as tell its padding, but one if there is any."""
    needed = outer_first([dim for dim in (dims if among is None else among) if dim._padded])
    return frame_of((), dims[: max([dims.index(dim) + 1 for dim in needed] + [1])], needed)


def plan(
    op: str, engine: Engine, frame: Frame, mask: Raw = None, mask_axes: Axes = None, longest_first: bool = False
) -> Lines:
    dims, kept, unit, bounds = frame
    shape = []
    for dim in dims:  # a loop costs less than a comprehension
        shape.append(dim._extent)
    try:
        return engine.plan(shape, kept, unit, bounds, mask, mask_axes, longest_first)
    except Refused:
        raise ValueError(f"{op}: the lengths of {describe(dims)} changed in place. Make a new Dim for them.") from None


@recipe
def _padding(op: str, x: Tensor, among: Sequence[Dim] | None) -> tuple[Site, Frame]:
    return site_of(op, [x]), padding_of(x._dims, among)


def masked(op: str, x: Tensor, fill: Number | None, among: Sequence[Dim] | None = None) -> Tensor:
    """The Tensor with ``fill`` in its padding (along ``among``), and so with no gradient there."""
    site, frame = _padding(op, x, among)
    if not frame.bounds:
        return x
    engine = engine_at(site)
    check_volume(op, engine, x._dims, x._dtype)
    raw = gradients.keep(engine, plan(op, engine, frame), engine.bring(x._raw), fill)
    return make(raw, x._dims, engine.backend, x._dtype, x._name, x._sparse, x._feature)


def fenced(op: str, x: Tensor) -> Tensor:
    """The Tensor, but a gradient that arrives in its padding goes no further."""
    if not x._backend.records_gradient(x._raw) or not has_padding(x._dims):
        return x
    site, frame = _padding(op, x, None)
    engine = engine_at(site)
    return x._like(gradients.fence(engine, plan(op, engine, frame), engine.bring(x._raw)), x._dims)


# The sizes of new Dims


def checked_sizes(op: str, size: Tensor, name: str | None, capacity: Size | None) -> tuple[Tensor, Size]:
    """Check the sizes of a new Dim. Returns them and its extent. Only a missing capacity waits for a device."""
    if capacity is not None:
        capacity, symbolic = as_size(op, f"the capacity of {name!r}", capacity)
        if size._backend is NUMPY and symbolic is not NUMPY:
            size = size._like(symbolic.convert(size._raw, None), size._dims, symbolic)
    return size, extent_for(op, masked(op, size, None) if has_padding(size._dims) else size, name, capacity)


def extent_for(op: str, size: Tensor, name: str | None, capacity: Size | None) -> Size:
    """Check sizes that have no padding, and return the extent of their Dim."""
    if size._dtype not in INT_RANGE:
        raise TypeError(f"{op}: the sizes of {name!r} must be integers, got {size._dtype}. Cast them to int64.")
    extremes = choose(size._backend, [size._raw]).extremes(size._raw)
    if extremes is None:
        return _unread_extent(op, size, name, capacity)
    low, high = extremes
    if low < 0:
        raise ValueError(f"{op}: {name!r} has the negative size {low}. Sizes are 0 or more.")
    if capacity is None:
        return high if high <= MAX_EXTENT else as_size(op, f"a size of {name!r}", high)[0]
    check_room(op, name, high, capacity)
    return capacity


def check_room(op: str, name: str | None, size: int, capacity: int) -> None:
    if size > capacity:
        raise ValueError(
            f"{op}: {name!r} has the size {size}, but there is room for only {capacity}. "
            "Check the lengths, or make the array or the capacity larger."
        )


def _unread_extent(op: str, size: Tensor, name: str | None, capacity: Size | None) -> Size:
    at = place(op, [size])
    backend = at.backend
    values = backend.reshape(at.index(size), [volume(size._dims)])
    limit = MAX_EXTENT if capacity is None else capacity
    backend.check((values >= 0) & (values <= limit), f"{op}: a size of '{name}' is negative or above its capacity.")
    if capacity is not None:
        return capacity
    try:
        return largest_of(backend, values)
    except Unfixed as error:
        raise needs_capacity(op, name, error.mode) from None


def needs_capacity(op: str, name: str | None, mode: str) -> ValueError:
    """The extent of a new Dim without a capacity was to be computed from values, in a mode that forbids it."""
    return ValueError(
        f"{op}: {mode} lets no shape depend on values, so the Dim {name!r} needs a capacity. "
        "Pass capacity=, here or for the Dims that it is made from."
    )


# Arrays by Dim


class Place:
    """Arrays that are aligned by Dim, on a backend and the device of ``like``: for checks of values, and for the ops
    that are the framework's own."""

    __slots__ = ("backend", "like")

    def __init__(self, backend: Backend, like: Raw) -> None:
        self.backend = backend
        self.like = like

    def raw(self, x: Tensor) -> Raw:
        if self.backend is NUMPY and x._backend is not NUMPY:
            return x._backend.to_numpy(x._raw)
        return self.backend.convert(x._raw, self.like)

    def bring(self, x: Tensor) -> Tensor:
        raw = self.raw(x)
        return x if raw is x._raw else x._like(raw, x._dims, self.backend)

    def index(self, x: Tensor) -> Raw:
        """Integers in the backend's dtype for indices."""
        return to_index(self.backend, self.raw(x))

    def tensor(self, raw: Raw, dims: Sequence[Dim], dtype: str | None = None) -> Tensor:
        return make(raw, tuple(dims), self.backend, dtype or self.backend._index)

    def full(self, dims: Sequence[Dim], value: Number | None, dtype: str) -> Raw:
        return self.backend.full(extents(dims), value, dtype, self.like)

    def arrange(self, raw: Raw, have: Sequence[Dim], dims: Sequence[Dim]) -> Raw:
        """An array over ``have`` with one axis for each of ``dims``; those that it lacks have length 1."""
        return arranged(self.backend, raw, axes_of(have, dims))

    def align(self, x: Tensor, dims: Sequence[Dim]) -> Raw:
        return self.arrange(self.raw(x), x._dims, dims)

    def expand(self, raw: Raw, dims: Sequence[Dim]) -> Raw:
        """An aligned array with the full extent of each Dim."""
        return self.backend.broadcast_to(raw, extents(dims))

    def positions(self, dim: Dim, dims: Sequence[Dim]) -> Raw:
        """0, 1, 2, ... along ``dim``, aligned to ``dims``."""
        return self.arrange(self.backend.arange(dim._extent, self.like), (dim,), dims)

    def sizes(self, dim: Dim, dims: Sequence[Dim]) -> Raw:
        """The Dim's sizes, aligned to ``dims``. In their own padding they may be anything."""
        if dim._padded and dim._size is not None:
            return self.arrange(self.index(dim._size), dim._deps, dims)
        return self.backend.full([1] * len(dims), dim._extent, self.backend._index, self.like)

    def valid(self, dims: Sequence[Dim]) -> Raw | None:
        """Whether a position is below the size of each Dim, aligned to ``dims``. None: all are."""
        result = None
        for dim in dims:
            if dim._padded:
                below = self.backend.elementwise("lt", self.positions(dim, dims), self.sizes(dim, dims))
                result = below if result is None else self.backend.elementwise("and_", result, below)
        return result

    def masked(self, raw: Raw, dims: Sequence[Dim], fill: Number | None) -> Raw:
        """An aligned array with ``fill`` in the padding."""
        valid = self.valid(dims)
        return raw if valid is None else self.backend.where(valid, raw, fill)

    def require(
        self,
        ok: Raw,
        dims: Sequence[Dim],
        error: type[Exception],
        problem: str,
        explain: Callable[..., str],
        *shown: Raw,
    ) -> None:
        """Check an aligned bool array at its valid positions.

        With values at hand, ``explain`` completes the message from those of ``shown`` at the first failure.
        Otherwise the framework asserts, without waiting.
        """
        ok = self.masked(ok, dims, True)
        values = self.backend.view(ok)
        if values is None:
            self.backend.check(ok, problem)
        elif not values.all():
            values, *others = np.broadcast_arrays(values, *[self.backend.to_numpy(raw) for raw in shown])
            first = np.unravel_index(values.argmin(), values.shape)
            position = ", ".join(f"{dim._name or '_'} {i}" for dim, i in zip(dims, first))
            raise error(explain(f" at {position}" if position else "", *[other[first] for other in others])) from None


HOST = Place(NUMPY, None)


def place(op: str, tensors: Sequence[Tensor], dims: Sequence[Dim] = (), start: Backend = NUMPY) -> Place:
    """Beside these Tensors and the sizes of all their Dims."""
    engine = engine_at(site_of(op, tensors, dims, start))
    return Place(engine.backend, engine.like)


def nearest(op: str, tensors: Sequence[Tensor], dims: Iterable[Dim]) -> Place:
    """Where to check lengths, masks and indices: in NumPy, whose calls are the cheapest, if all are readable."""
    dims = list(dims)
    at = place(op, tensors, dims)
    if at.like is not None or at.backend.tracing():
        return at
    parts = [*tensors, *[dim._size for dim in dims if dim._size is not None]]
    return HOST if all([x._view() is not None for x in parts]) else at
