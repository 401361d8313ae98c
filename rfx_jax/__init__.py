"""rfx on JAX: the backend, and transformations of functions that take and return Tensors and Dims."""

from . import _backend  # noqa: F401  (rfx finds the backend here)
from ._transforms import grad, jit, value_and_grad

__all__ = ["grad", "jit", "value_and_grad"]
