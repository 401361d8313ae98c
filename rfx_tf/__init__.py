"""rfx on TensorFlow: the backend, and glue for compiling, other layouts and data loading."""

from . import _backend  # noqa: F401  (rfx finds the backend here)

__all__: list[str] = []
