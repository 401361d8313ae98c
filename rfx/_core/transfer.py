"""Tensors and their Dims on another backend or device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._backends import Backend, Raw, backend_named
from .._backends.dtypes import TooWide
from .._backends.registry import is_torch_device
from .._engines.mirrors import Mirror
from .._engines.portable import Engine
from .call import Call
from .dim import Dim, full_dim, remember_label, sized_dim, trusted_dim
from .padding import masked
from .rebuild import rebuilder
from .sizes import uploaded
from .tensor import Tensor, make


def mover(op: str, backend: Any, device: Any, non_blocking: bool) -> Callable[[Tensor], Tensor]:
    """``to`` as a function of each Tensor. Its results share their new Dims as the Tensors did the old ones."""
    if backend is None or (device is None and (type(backend) is int or is_torch_device(backend))):
        backend, device = "torch", device if backend is None else backend
    if not isinstance(backend, str):
        raise TypeError(
            f"{op}: expected the name of a backend, or a device, got {backend!r}. For a dtype, use rfx.cast."
        )
    target = backend_named(backend)

    def move(x: Tensor) -> Raw:
        raw = x._raw if x._backend is target else converted(op, x, target)
        if device is None:
            return raw
        target._hold_for_queue(raw)  # it may be a Dim's sizes, and a copy between devices does not wait
        return target._send(raw, device) if non_blocking else target.to_device(raw, device)

    return replacer(op, target, move)


def converted(op: str, x: Tensor, target: Backend) -> Raw:
    """The array of a Tensor on another backend. Only its valid values must fit a narrower dtype there."""
    try:
        return target.convert(x._backend.to_numpy(x._raw), None)
    except TooWide:
        pass
    try:
        x = masked(op, x, None)
        return target.convert(x._backend.to_numpy(x._raw), None)
    except TooWide as error:
        raise ValueError(f"{op}: {error}") from None


def replacer(op: str, backend: Backend | None, move: Callable[[Tensor], Raw]) -> Callable[[Tensor], Tensor]:
    """The same for any way to ``move`` an array. Without a backend, each stays on its own."""

    def new_dim(dim: Dim, size: Tensor | None) -> Dim:
        return dim if dim._static else remember_label(moved_dim(dim, size), dim._label)

    def moved_dim(dim: Dim, size: Tensor | None) -> Dim:
        if dim._size is None or size is None:
            return full_dim(dim._name, dim._extent, backend or dim._backend, dim._capped)
        arrives = dim._size._view() is None and size._view() is not None
        if dim._capped and arrives:  # its check may have been turned off
            return sized_dim(op, size, dim._name, dim._extent)
        return trusted_dim(dim._name, size, dim._extent, dim._capped, _mirror_of(dim, size))

    return rebuilder(new_dim, lambda x, dims: make(move(x), dims, backend or x._backend, x._dtype))


def _mirror_of(dim: Dim, size: Tensor) -> Mirror | None:
    """For the moved sizes of a Dim. On a device they keep their copy on the host."""
    old, mirror = dim._size, dim._mirror
    if old is None or size._raw is old._raw:
        return mirror
    if not size._backend.on_device(size._raw):
        return None
    host = old._view()
    host = mirror.on_host() if host is None and mirror is not None else host
    return uploaded(size, host, dim._extent, Call("to", Engine(size._backend, size._raw)))
