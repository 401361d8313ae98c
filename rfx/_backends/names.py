"""The names of dtypes and of reductions, for type checkers."""

from typing import Any, Literal, Protocol

import numpy as np

Mode = Literal["sum", "mean", "max", "min", "logsumexp"]
DTypeName = Literal[
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float8_e4m3fn",
    "float8_e5m2",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "complex128",
]


class _TorchOrTensorFlowDType(Protocol):
    @property
    def is_complex(self) -> bool: ...


DType = DTypeName | np.dtype[Any] | type | _TorchOrTensorFlowDType
