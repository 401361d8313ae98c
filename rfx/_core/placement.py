"""Where an op runs, and arrays that are aligned by Dim there."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .._backends import NUMPY, Backend, Number, Raw, backend_of, host_backend, unwrap
from .._backends.dtypes import BYTES, index_beside
from .._engines.choice import choose
from .._engines.interface import Engine
from .._engines.lines import Lines, arranged
from .dim import Dim
from .recipes import recipe
from .structure import MAX_RANK, axes_of, check_not_captured, check_replayed, describe, extents
from .tensor import Tensor, make, type_name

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
        return index_beside(self.backend, x._raw if x._backend is NUMPY else self.raw(x), self.like)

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
            check_replayed((dim,), self.backend, self.like)
            held = None if dim._mirror is None else dim._mirror.beside(self.backend, self.like)
            return self.arrange(
                self.index(dim._size) if held is None else index_beside(self.backend, held, self.like), dim._deps, dims
            )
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


class Beside(Place):
    """Where a user's ``like`` is. Arrays come here from any backend and device, even if that has to wait."""

    __slots__ = ("_op",)

    def __init__(self, op: str, backend: Backend, like: Raw) -> None:
        self._op, self.backend, self.like = op, backend, like

    def fetch(self, raw: Raw, holder: Backend) -> Raw:
        """An array of ``holder`` that has no gradient."""
        backend = self.backend
        if holder is not backend and holder is not NUMPY:
            if holder.tracing() and not holder._takes_adjoints():  # not so under a mode that only watches
                raise TypeError(
                    f"{self._op}: like is a {backend.name} array, but the lengths are being traced by {holder.name}. "
                    "Pass a like that is traced too."
                )
            raw = holder.to_numpy(raw)
        raw = backend.convert(raw, self.like)
        if self.like is None:
            return backend.to_device(raw, "cpu") if backend.on_device(raw) else raw
        device = backend.device(self.like)
        return raw if backend.device(raw) == device else backend.to_device(raw, device)

    def raw(self, x: Tensor) -> Raw:
        return self.fetch(x._raw, x._backend)

    def size_tensor(self, dim: Dim) -> Tensor:
        if dim._size is None:
            size = dim._extent
            if type(size) is int or dim._backend is self.backend:
                return self.tensor(self.backend.full((), size, self.backend._index, self.like), ())
            return self.bring(dim.get_size_tensor())
        backend, size = self.backend, dim._size
        check_replayed((dim,), backend, self.like)
        there = size._backend is backend and backend.on_device(size._raw) == (self.like is not None)
        held = None if there or dim._mirror is None else dim._mirror.beside(backend, self.like)
        if held is None:
            size = self.bring(size)
            held = size._raw
        raw = backend._copy(held) if backend.dtype(held) == size._dtype else backend.cast(held, size._dtype)
        return size._like(raw, size._dims, backend)

    def bring(self, x: Tensor) -> Tensor:
        raw = self.raw(x)
        return x if raw is x._raw else make(raw, x._dims, self.backend, self.backend.dtype(raw), x._name, x._sparse)

    def nearest_plan(self, lines: Lines) -> Lines:
        """The same plan, from which there is the least to fetch."""
        return lines.on_host() or lines if self.like is None else choose(self.backend, [self.like]).near(lines)


def beside(op: str, like: object) -> Beside:
    """The backend and device of a user's ``like``: a Tensor or a raw array."""
    raw = like._raw if isinstance(like, Tensor) else unwrap(like)
    backend = backend_of(raw)
    if backend is None:
        raise TypeError(f"{op}: like must be a Tensor or a raw array, got {type_name(like)}. Pass the data.")
    backend = host_backend() if backend is NUMPY else backend
    return Beside(op, backend, raw if backend.owns(raw) and backend.on_device(raw) else None)


@recipe
def _known_site(op: str, tensors: Sequence[Tensor], dims: Sequence[Dim], start: Backend) -> Site:
    return site_of(op, tensors, dims, start)


def place(op: str, tensors: Sequence[Tensor], dims: Sequence[Dim] = (), start: Backend = NUMPY) -> Place:
    """Beside these Tensors and the sizes of all their Dims."""
    engine = engine_at(_known_site(op, tensors, dims, start))
    return Place(engine.backend, engine.like)


def nearest(op: str, tensors: Sequence[Tensor], dims: Iterable[Dim]) -> Place:
    """Where to check lengths, masks and indices: in NumPy, whose calls are the cheapest, if all are readable."""
    dims = list(dims)
    at = place(op, tensors, dims)
    if at.backend.tracing():
        return at
    unmirrored = [dim for dim in dims if dim._mirror is None or dim._mirror.on_host() is None]
    parts = [*tensors, *[dim._size for dim in unmirrored if dim._size is not None]]
    return HOST if all([x._view() is not None for x in parts]) else at
