"""torch's dtypes and types of arrays, as the parts of the backend tell them apart."""

from __future__ import annotations

import numpy as np
import torch

from rfx._frameworks import KINDS

DTYPES = {name: getattr(torch, name) for name in KINDS}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
NOT_IN_NUMPY = {"bfloat16": "int16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}
IN_NUMPY = {dtype for name, dtype in DTYPES.items() if name not in NOT_IN_NUMPY}
FROM_NUMPY = {np.dtype(name) for name in DTYPES if name not in NOT_IN_NUMPY}
# torch can store these but hardly move them, so they travel as integers of the same width.
STORAGE_ONLY = (torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2)
NARROW_FLOATS = (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
PLAIN = (torch.Tensor, torch.nn.Parameter)
