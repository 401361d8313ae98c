"""rfx on TensorFlow: the backend, and glue for compiling, other layouts and data loading."""

from . import _backend  # noqa: F401  (rfx finds the backend here)
from ._dataset import dataset
from ._function import function
from ._interop import from_ragged, to_ragged

__all__ = ["dataset", "from_ragged", "function", "to_ragged"]
