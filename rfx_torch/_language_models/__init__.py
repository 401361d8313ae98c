"""Language models on packed sequences: their inputs, a check that they honour these, and a mask for attention."""

from rfx._frameworks import old_module

from .attention.register import register_attention
from .flex import block_mask
from .inputs import transformers_inputs
from .packing_safe import assert_packing_safe
from .trainer.mixin import PackedTrainer

# A pickle names a function's module, so that is the public one, which never moves.
block_mask.__module__ = transformers_inputs.__module__ = assert_packing_safe.__module__ = "rfx_torch"
register_attention.__module__ = PackedTrainer.__module__ = "rfx_torch"
old_module("rfx_torch._block_mask", block_mask=block_mask)
old_module("rfx_torch._packing_safe", assert_packing_safe=assert_packing_safe)
old_module("rfx_torch._transformers", transformers_inputs=transformers_inputs)

__all__ = ["PackedTrainer", "assert_packing_safe", "block_mask", "register_attention", "transformers_inputs"]
