"""Where an op runs, and how Tensors become raw arrays there: aligned by Dim, with their padding known."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ._backend import NUMPY, Backend, Number, Raw, host_backend
from ._dim import Dim
from ._dims import check_not_captured, extents, has_padding, outer_first, union, without
from ._dtypes import as_number, fit, to_int64
from ._tensor import Tensor, make


class Place:
    """A backend, and the device of the array ``like`` (the host, if that is None)."""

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

    def int64(self, x: Tensor) -> Raw:
        return to_int64(self.backend, self.raw(x), x._dtype)

    def tensor(self, raw: Raw, dims: Sequence[Dim], dtype: str) -> Tensor:
        return make(raw, tuple(dims), self.backend, dtype)

    def full(self, dims: Sequence[Dim], value: Number | None, dtype: str) -> Raw:
        return self.backend.full(extents(dims), value, dtype, self.like)

    def arrange(self, raw: Raw, have: Sequence[Dim], dims: Sequence[Dim]) -> Raw:
        """An array over ``have`` with one axis for each of ``dims``; those that it lacks have length 1."""
        order = [have.index(dim) for dim in dims if dim in have]
        if order != list(range(len(order))):
            raw = self.backend.transpose(raw, order)
        if len(order) < len(dims):
            raw = self.backend.reshape(raw, [dim._extent if dim in have else 1 for dim in dims])
        return raw

    def align(self, x: Tensor, dims: Sequence[Dim]) -> Raw:
        return self.arrange(self.raw(x), x._dims, dims)

    def expand(self, raw: Raw, dims: Sequence[Dim]) -> Raw:
        """An aligned array with the full extent of each Dim."""
        return self.backend.broadcast_to(raw, extents(dims))

    def positions(self, dim: Dim, dims: Sequence[Dim]) -> Raw:
        """0, 1, 2, ... along ``dim``, aligned to ``dims``."""
        return self.arrange(self.backend.arange(dim._extent, self.like), (dim,), dims)

    def sizes(self, dim: Dim, dims: Sequence[Dim]) -> Raw:
        """The Dim's sizes as int64, aligned to ``dims``. In their own padding they may be anything."""
        if dim._padded and dim._size is not None:
            return self.arrange(self.int64(dim._size), dim._deps, dims)
        return self.backend.full([1] * len(dims), dim._extent, "int64", self.like)

    def safe_sizes(self, dim: Dim, dims: Sequence[Dim]) -> Raw:
        """As ``sizes``, but from 0 to the extent even where they are padding, or where an assert was dropped."""
        sizes = self.sizes(dim, dims)
        if not dim._padded:
            return sizes
        return self.backend.elementwise("minimum", self.backend.elementwise("maximum", sizes, 0), dim._extent)

    def valid(self, dims: Sequence[Dim], among: Sequence[Dim] | None = None) -> Raw | None:
        """Whether a position is below the size of each Dim (of ``among``), aligned to ``dims``. None: all are."""
        result = None
        for dim in dims if among is None else among:
            if dim._padded:
                below = self.backend.elementwise("lt", self.positions(dim, dims), self.sizes(dim, dims))
                result = below if result is None else self.backend.elementwise("and_", result, below)
        return result

    def masked(self, raw: Raw, dims: Sequence[Dim], fill: Number | None, among: Sequence[Dim] | None = None) -> Raw:
        """An aligned array with ``fill`` in the padding."""
        valid = self.valid(dims, among)
        return raw if valid is None else self.backend.where(valid, raw, fill)

    def count(self, dims: Sequence[Dim], kept: Sequence[Dim]) -> Raw:
        """How many positions of ``dims`` are valid, aligned to ``kept``. It makes no array larger than the sizes."""
        backend = self.backend
        count, have = self.full((), 1, "int64"), union()
        for dim in reversed([dim for dim in outer_first(dims) if dim in dims]):
            if dim in have:
                count = backend.reduce("sum", self.masked(count, have, 0, [dim]), have.index(dim), 0)
                have = without(have, [dim])
            else:
                joint = union(have, dim._deps)
                count = backend.elementwise("mul", self.arrange(count, have, joint), self.safe_sizes(dim, joint))
                have = joint
        return self.arrange(count, have, kept)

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
            raise error(explain(f" at {position}" if position else "", *[other[first] for other in others]))


HOST = Place(NUMPY, None)


def _parts(tensors: Iterable[Tensor], dims: Iterable[Dim]) -> list[Tensor]:
    return [*tensors, *[dim._size for dim in dims if dim._size is not None]]


def place(op: str, tensors: Sequence[Tensor], dims: Sequence[Dim] = (), start: Place = HOST) -> Place:
    """The framework and device of these Tensors and of the sizes of all their Dims. Host operands go to the others."""
    dims = [*dims, *[dim for x in tensors for dim in x._dims]]
    check_not_captured(op, dims)
    backend, like = start.backend, start.like
    for x in _parts(tensors, dims):
        if x._backend is NUMPY:
            continue
        if backend is not NUMPY and backend is not x._backend:
            raise mixed(op, backend, x._backend)
        backend = x._backend
        if like is None and backend.on_device(x._raw):
            like = x._raw
    if backend is NUMPY:
        traced = [dim._backend for dim in dims if dim._backend.tracing()]
        backend = traced[0] if traced else host_backend()
    return Place(backend, like)


def nearest(home: Place, tensors: Sequence[Tensor], dims: Sequence[Dim]) -> Place:
    """Where to compute with lengths, masks and indices: in NumPy, whose calls are the cheapest, if all are readable."""
    if home.like is not None or home.backend.tracing():
        return home
    return HOST if all(x._view() is not None for x in _parts(tensors, dims)) else home


def mixed(op: str, a: Backend, b: Backend) -> TypeError:
    return TypeError(f"{op}: {a.name} and {b.name} arrays do not mix. Convert one side, as TensorDict.to does.")


def fill_value(op: str, value: Any, dtype: str) -> Number | None:
    """A number to write into a Tensor of this dtype. Zero becomes None, which every dtype has, strings too."""
    number = as_number(value)
    if number is None:
        raise TypeError(f"{op}: the value to fill with must be a number, got {type(value).__name__}.")
    return None if isinstance(number, int) and number == 0 else fit(op, number, dtype)


def masked(op: str, x: Tensor, fill: Number | None) -> Tensor:
    """The Tensor with ``fill`` in its padding, and so with no gradient there."""
    if not has_padding(x._dims):
        return x
    at = place(op, [x])
    result = x._like(at.masked(at.raw(x), x._dims, fill), x._dims, at.backend)
    result._zeroed = fill is None
    return result
