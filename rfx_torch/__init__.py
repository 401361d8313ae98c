"""rfx on PyTorch: the backend, and glue for compiling, other layouts and data loading."""

from . import _backend  # noqa: F401  (rfx finds the backend here)
from ._compile import compile
from ._interop import from_nested, from_packed_sequence, to_nested, to_packed_sequence
from ._loader import data_loader

__all__ = ["compile", "data_loader", "from_nested", "from_packed_sequence", "to_nested", "to_packed_sequence"]
