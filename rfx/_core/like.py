"""The keyword ``like=``: results on the backend and device of the user's data, wherever the lengths are."""

from __future__ import annotations

from .._backends import NUMPY, Backend, Raw, backend_of, host_backend, unwrap
from .._engines.plans import Lines
from .._engines.portable import Engine
from .call import Call
from .dim import Dim
from .queues import guard_lengths
from .tensor import Tensor, make, type_name


class Like(Call):
    """A Call where the user's ``like`` is. Arrays come here from any backend and device, even if that has to wait."""

    __slots__ = ()

    def __init__(self, op: str, like: object) -> None:
        raw = like._raw if isinstance(like, Tensor) else unwrap(like)
        backend = backend_of(raw)
        if backend is None:
            raise TypeError(f"{op}: like must be a Tensor or a raw array, got {type_name(like)}. Pass the data.")
        backend = host_backend() if backend is NUMPY else backend
        super().__init__(op, Engine(backend, raw if backend.owns(raw) and backend.on_device(raw) else None))

    def fetch(self, raw: Raw, holder: Backend) -> Raw:
        """An array of ``holder`` that has no gradient."""
        backend = self.backend
        if holder is not backend and holder is not NUMPY:
            if holder.tracing() and not holder._takes_adjoints():  # not so under a mode that only watches
                raise TypeError(
                    f"{self.op}: like is a {backend.name} array, but the lengths are being traced by {holder.name}. "
                    "Pass a like that is traced too."
                )
            raw = holder.to_numpy(raw)
        raw = backend.convert(raw, self.device)
        if self.device is None:
            return backend.to_device(raw, "cpu") if backend.on_device(raw) else raw
        device = backend.device(self.device)
        return raw if backend.device(raw) == device else backend.to_device(raw, device)

    def raw(self, x: Tensor) -> Raw:
        return self.fetch(x._raw, x._backend)

    def bring(self, x: Tensor) -> Tensor:
        raw = self.raw(x)
        if x._backend is self.backend and raw is x._raw:
            return x
        return make(raw, x._dims, self.backend, self.backend.dtype(raw), name=x._name, sparse=x._sparse)

    def size_tensor(self, dim: Dim) -> Tensor:
        """A copy of the Dim's sizes."""
        backend, size = self.backend, dim._size
        if size is None:
            if type(dim._extent) is int or dim._backend is backend:
                return self.tensor(backend.full((), dim._extent, backend._index, self.device), ())
            return self.bring(dim.get_size_tensor())
        guard_lengths((dim,), backend, self.device)
        there = size._backend is backend and backend.on_device(size._raw) == (self.device is not None)
        held = None if there or dim._mirror is None else dim._mirror.beside(backend, self.device)
        if held is None:
            size = self.bring(size)
            held = size._raw
        raw = backend._copy(held) if backend.dtype(held) == size._dtype else backend.cast(held, size._dtype)
        return size._like(raw, size._dims, backend)

    def nearest_plan(self, lines: Lines) -> Lines:
        """The same plan, from which there is the least to fetch."""
        return lines.on_host() or lines if self.device is None else self.engine.near(lines)
