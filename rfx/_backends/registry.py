"""Which backend an array belongs to."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from .on_numpy import NUMPY
from .protocol import Backend

_registered: list[Backend] = []


def register_backend(backend: Backend) -> None:
    """Let Tensors wrap the arrays of another framework, given an instance of your subclass of `Backend`.

    From then on rfx takes every array that the backend `owns`, and `TensorDict.to` takes its `name`. The names
    `"numpy"`, `"torch"` and `"tf"` are taken. A backend for JAX's arrays, or one named `"jax"`, replaces rfx's own, but
    the functions of `rfx_jax` do not work with it.
    """
    if not isinstance(backend, Backend):
        raise TypeError(f"register_backend: expected an instance of rfx.Backend, got {backend!r}.")
    if backend.name in ["numpy", "torch", "tf", *(other.name for other in _registered)]:
        raise ValueError(f"register_backend: the name {backend.name!r} is taken. Choose another.")
    _registered.append(backend)


def backend_named(name: str) -> Backend:
    # These are import statements, and the result is not cached, because torch.compile must trace this.
    if name == "numpy":
        return NUMPY
    if name == "torch":
        import rfx_torch

        return rfx_torch._backend.TORCH
    if name == "tf":
        import rfx_tf

        return rfx_tf._backend.TF
    for backend in _registered:
        if backend.name == name:
            return backend
    if name == "jax":
        import rfx_jax

        return rfx_jax._backend.JAX
    names = dict.fromkeys(["numpy", "torch", "tf", "jax", *[backend.name for backend in _registered]])
    raise ValueError(f"There is no backend named {name!r}. Use one of {', '.join(map(repr, names))}.")


def backend_of(raw: object) -> Backend | None:
    """The backend whose array this is. A framework that is not loaded has made no array, so none is imported."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(raw, torch.Tensor):
        return backend_named("torch")
    if isinstance(raw, (np.ndarray, np.generic)):
        return NUMPY
    if sys.modules.get("tensorflow") is not None and backend_named("tf").owns(raw):
        return backend_named("tf")
    for backend in _registered:
        if backend.owns(raw):
            return backend
    if not under_dynamo() and isinstance(raw, getattr(sys.modules.get("jax"), "Array", ())):
        backend = backend_named("jax")
        return backend if backend.owns(raw) else None
    return None


def is_torch_device(value: Any) -> bool:
    torch = sys.modules.get("torch")
    # A backend's name is ruled out first, since torch's refusal of it costs more than moving a small batch.
    if torch is None or value in ["numpy", "torch", "tf", "jax", *[backend.name for backend in _registered]]:
        return False
    try:
        return torch.device(value) is not None
    except (RuntimeError, TypeError):
        return False


def unwrap(raw: Any) -> Any:
    """The framework's own variable inside a Keras variable; anything else as it is."""
    variable: Any = getattr(sys.modules.get("keras"), "Variable", ())
    return raw.value if isinstance(raw, variable) else raw


def host_backend() -> Backend:
    """Where arrays without a framework belong: NumPy, except under torch.compile, which cannot read their values."""
    return backend_named("torch") if under_dynamo() else NUMPY


def under_dynamo() -> bool:
    """Whether torch.compile is reading this very code. Unlike ``is_compiling``, it says nothing of other threads."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()
