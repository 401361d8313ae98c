"""rfx on PyTorch: the backend, stock layers, and glue for compiling, other layouts, loading and language models."""

import torch as _torch

from rfx import _frameworks

_frameworks.require(
    "rfx_torch", "torch", _torch.__version__, _frameworks.FLOORS["torch"]
)  # before the imports that fail

from . import _backend  # noqa: F401  (rfx finds the backend here)
from ._compile import compile
from ._interop import from_nested, from_packed_sequence, to_nested, to_packed_sequence
from ._language_models import PackedTrainer, assert_packing_safe, block_mask, register_attention, transformers_inputs
from ._layers import call, ctc_loss
from ._loader import data_loader, for_lightning

__all__ = [
    "PackedTrainer",
    "assert_packing_safe",
    "block_mask",
    "call",
    "compile",
    "ctc_loss",
    "data_loader",
    "for_lightning",
    "from_nested",
    "from_packed_sequence",
    "register_attention",
    "to_nested",
    "to_packed_sequence",
    "transformers_inputs",
]
