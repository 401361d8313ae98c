"""rfx on JAX: the backend, and transformations of functions that take and return Tensors and Dims."""

import jax as _jax

from rfx import _frameworks

_frameworks.require("rfx_jax", "jax", _jax.__version__, _frameworks.FLOORS["jax"])  # before the imports that fail

from . import _backend  # noqa: F401  (rfx finds the backend here)
from ._transforms import grad, jit, value_and_grad

__all__ = ["grad", "jit", "value_and_grad"]
