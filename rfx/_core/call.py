"""Call: what an op works with once its recipe has checked the Dims."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from .._backends import NUMPY, Backend, Number, Raw, Size, host_backend
from .._backends.dtypes import BYTES, index_beside
from .._engines import mirrors
from .._engines.axes import Axes, arranged, both
from .._engines.choose import choose
from .._engines.plans import Lines, Unfixed
from .._engines.portable import Engine
from .dim import Dim
from .frames import Frame
from .queues import guard_lengths
from .recipes import recipe
from .site import Site, site_of
from .structure import axes_of, describe, extents
from .tensor import Tensor, make

MAX_BYTES = 2**38


class Call:
    """One call of an op: its name, for errors, and the engine that runs it, on ``backend`` and ``device``.

    The engine is chosen by the arrays of a Site, unless it is given. A result over ``dims`` of that ``dtype`` must be
    within the limits; an op that learns its Dims later calls ``check_size``.
    """

    __slots__ = ("op", "engine", "backend", "device")

    def __init__(self, op: str, where: Site | Engine, dims: Sequence[Dim] = (), dtype: str = "bool") -> None:
        if isinstance(where, Site):
            backend, arrays, symbolic = where
            if backend is NUMPY:  # it cannot have a symbolic shape
                backend = host_backend()
                for other in symbolic:
                    backend = other if other.tracing() else backend
            where = choose(backend, arrays)
        self.op, self.engine, self.backend, self.device = op, where, where.backend, where.device
        if len(dims):
            self.check_size(dims, dtype)

    def check_size(self, dims: Sequence[Dim], dtype: str) -> None:
        """Refuse a result that no machine holds, before it is allocated."""
        size = BYTES.get(dtype, 1)
        for dim in dims:
            size = size * dim._extent
        if self.engine.exceeds(size, MAX_BYTES):
            raise ValueError(
                f"{self.op}: a result over {describe(dims)} would take more than {MAX_BYTES >> 30} GiB. "
                "Check the lengths and capacities."
            )

    def plan(self, frame: Frame) -> Lines:
        """A Dim never changes, so it keeps what the C kernels have planned of it alone."""
        if not frame.of_one_dim or not self.engine.reads_numpy:
            return self._planned(frame)
        plans = frame.dims[-1]._plans
        return plans.get(frame.group_axes) or plans.setdefault(frame.group_axes, self._planned(frame))

    def _planned(self, frame: Frame) -> Lines:
        dims, shape, size, mirrored = frame.dims, [], 1, False
        for dim in dims:  # one loop costs less than three comprehensions
            shape.append(dim._extent)
            size = size * dim._extent
            if dim._mirror is not None:
                mirrored = True
        layout = frame.layout(shape)
        if frame.time_major and (lean := self.engine.plan_time_major(layout)) is not None:
            return lean
        if self.engine.exceeds(size, MAX_BYTES):  # another plan may have a byte for each position
            self.check_size(dims, "bool")
        if self.device is not None:
            guard_lengths(dims, self.backend, self.device)
        if mirrored and frame.bounds:
            return mirrors.plan(self.engine, layout, [dims[axis]._mirror for axis, _, _ in frame.bounds])
        return self.engine.plan(layout)

    def cut(
        self, lines: Lines, bounds: Sequence[Raw], axes: Sequence[Axes], *, width: Size | None, name: str | None
    ) -> tuple[Raw, Lines]:
        """``Engine.cut``, for a new Dim of that name."""
        try:
            return mirrors.cut(self.engine, lines, bounds, axes, width)
        except Unfixed as error:
            raise needs_capacity(self.op, name, error.mode) from None

    def chain(self, parts: Sequence[Lines], *, width: Size | None, name: str | None) -> Lines:
        """``Engine.chain``, for a new Dim of that name."""
        try:
            return mirrors.chain(self.engine, parts, width)
        except Unfixed as error:
            raise needs_capacity(self.op, name, error.mode) from None

    # From Tensors to arrays, and back

    def raw(self, x: Tensor) -> Raw:
        """The array of a Tensor, here."""
        if x._backend is self.backend and self.device is None and self.backend._exchanges:
            return x._raw
        return x._backend.to_numpy(x._raw) if self.backend is NUMPY else self.engine.bring(x._raw)

    def index(self, x: Tensor) -> Raw:
        """The same for integers, in the backend's dtype for indices."""
        return index_beside(self.backend, x._raw if x._backend is NUMPY else self.raw(x), self.device)

    def bring(self, x: Tensor) -> Tensor:
        raw = self.raw(x)
        here = x._backend is self.backend and raw is x._raw  # to torch.compile, an array of NumPy's *is* its tensor
        return x if here else self.moved(x, raw, x._dims, x._feature)

    def tensor(
        self,
        raw: Raw,
        dims: Sequence[Dim],
        dtype: str | None = None,
        *,
        sparse: Dim | None = None,
        feature: Dim | None = None,
    ) -> Tensor:
        """A result, by default of the dtype for indices."""
        return make(raw, tuple(dims), self.backend, dtype or self.backend._index, sparse=sparse, feature=feature)

    def moved(self, x: Tensor, raw: Raw, dims: tuple[Dim, ...], feature: Dim | None) -> Tensor:
        """A result that has the values of ``x``, in other places."""
        return make(raw, dims, self.backend, x._dtype, name=x._name, sparse=x._sparse, feature=feature)

    # Arrays that are *aligned* to some Dims: they have an axis for each, of size 1 where they lack it. These serve
    # checks of values, and the ops that are the framework's own.

    def for_indices(self) -> Call:
        """Where to work out an index for this call's engine."""
        return call_on_host(self.op) if self.engine.reads_numpy else self

    def full(self, dims: Sequence[Dim], value: Number | None, dtype: str) -> Raw:
        return self.backend.full(extents(dims), value, dtype, self.device)

    def arrange(self, raw: Raw, have: Sequence[Dim], dims: Sequence[Dim]) -> Raw:
        """An array over ``have``, aligned to ``dims``."""
        return arranged(self.backend, raw, axes_of(have, dims))

    def align(self, x: Tensor, dims: Sequence[Dim]) -> Raw:
        return self.arrange(self.raw(x), x._dims, dims)

    def expand(self, raw: Raw, dims: Sequence[Dim]) -> Raw:
        """An aligned array with the full extent of each Dim."""
        return self.backend.broadcast_to(raw, extents(dims))

    def positions(self, dim: Dim, dims: Sequence[Dim]) -> Raw:
        """0, 1, 2, ... along ``dim``, aligned to ``dims``."""
        return self.arrange(self.backend.arange(dim._extent, self.device), (dim,), dims)

    def sizes(self, dim: Dim, dims: Sequence[Dim]) -> Raw:
        """The Dim's sizes, aligned to ``dims``. In their own padding they may be anything."""
        if not dim._padded or dim._size is None:
            return self.backend.full([1] * len(dims), dim._extent, self.backend._index, self.device)
        guard_lengths((dim,), self.backend, self.device)
        held = None if dim._mirror is None else dim._mirror.beside(self.backend, self.device)
        raw = self.index(dim._size) if held is None else index_beside(self.backend, held, self.device)
        return self.arrange(raw, dim._deps, dims)

    def valid(self, dims: Sequence[Dim]) -> Raw | None:
        """Whether a position is below the size of each Dim, aligned to ``dims``. None: all are."""
        result = None
        for dim in dims:
            if dim._padded:
                below = self.backend.elementwise("lt", self.positions(dim, dims), self.sizes(dim, dims))
                result = both(self.backend, result, below)
        return result

    def masked(self, raw: Raw, dims: Sequence[Dim], fill: Number | None) -> Raw:
        """An aligned array with ``fill`` in the padding."""
        valid = self.valid(dims)
        return raw if valid is None else self.backend.where(valid, raw, fill)

    def require(
        self,
        ok: Raw,
        dims: Sequence[Dim],
        problem: str,
        remedy: str,
        *,
        shown: Sequence[Raw] = (),
        explain: Callable[..., str] | None = None,
        error: type[Exception] = ValueError,
    ) -> None:
        """Check an aligned bool array at its valid positions: raise if the values are at hand, and else assert.

        The error says where the first failure is. ``explain(where, *values)`` words the problem with the values that
        the aligned arrays in ``shown`` have there.
        """
        values = self.backend.view(ok)
        if values is not None and values.all():  # then the padding need not be told apart
            return
        ok = self.masked(ok, dims, True)
        values = self.backend.view(ok)
        if values is None:
            self.backend.check(ok, f"{self.op}: {problem}. {remedy}")
        elif not values.all():
            values, *others = np.broadcast_arrays(values, *[self.backend.to_numpy(raw) for raw in shown])
            first = np.unravel_index(values.argmin(), values.shape)
            where = ", ".join(f"{dim._name or '_'} {i}" for dim, i in zip(dims, first))
            where = f" at {where}" if where else ""
            problem = problem + where if explain is None else explain(where, *[other[first] for other in others])
            raise error(f"{self.op}: {problem}. {remedy}") from None


def needs_capacity(op: str, name: str | None, mode: str) -> ValueError:
    """The extent of a new Dim without a capacity was to be computed from values, in a mode that forbids it."""
    return ValueError(
        f"{op}: {mode} lets no shape depend on values, so the Dim {name!r} needs a capacity. "
        "Pass capacity=, here or for the Dims that it is made from."
    )


_HOST = Engine(NUMPY, None)


def call_on_host(op: str) -> Call:
    return Call(op, _HOST)


def call_at(op: str, tensors: Sequence[Tensor], dims: Sequence[Dim] = (), start: Backend = NUMPY) -> Call:
    """Beside these Tensors and the sizes of all their Dims, for an op that has no recipe of its own."""
    return Call(op, _site_recipe(op, tensors, dims, start))


@recipe
def _site_recipe(op: str, tensors: Sequence[Tensor], dims: Sequence[Dim], start: Backend) -> Site:
    return site_of(op, tensors, dims, start)


def call_nearest(op: str, tensors: Sequence[Tensor], dims: Sequence[Dim]) -> Call:
    """Where to check lengths, masks and indices: in NumPy, whose calls are the cheapest, if all are readable."""
    call = call_at(op, tensors, dims)
    if call.backend.tracing():
        return call
    unmirrored = [dim for dim in dims if dim._mirror is None or dim._mirror.on_host() is None]
    parts = [*tensors, *[dim._size for dim in unmirrored if dim._size is not None]]
    return call_on_host(op) if all([x._view() is not None for x in parts]) else call


def check_own_size(op: str, x: Tensor, dtype: str) -> None:
    """``check_size`` of a result over the Dims of an operand, which may be a view that takes no memory."""
    Call(op, Engine(x._backend, None), x._dims, dtype)
