"""Axes that know their sequence lengths, and ops that respect them, on PyTorch, TensorFlow and NumPy."""

from . import (
    _dim,  # noqa: F401  (first, since Dim, Tensor and the modules behind their methods import each other)
    data,
    testing,
)
from ._apply import apply
from ._attention_mask import from_attention_mask
from ._backend import Backend, register_backend
from ._clip import clip_by_value
from ._convert import convert_to_tensor, from_list, from_padded
from ._dim import Dim
from ._elementwise import cast, combine, logical_not, maximum, minimum, where
from ._gather import gather
from ._native import show_config
from ._pack import masked_scatter, masked_select, pack_padded, pad_packed
from ._packing import Packing
from ._reduce import (
    cumsum,
    log_softmax,
    reduce_all,
    reduce_any,
    reduce_argmax,
    reduce_logsumexp,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_sum,
    softmax,
)
from ._scatter import scatter
from ._sequence import concat, last, reverse_sequence, shift_left, shift_right, slice
from ._shape import merge_dims, range_over_dim, replace_dim, sequence_mask, split_dims
from ._tensor import Tensor
from ._tensor_dict import TensorDict

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "Dim",
    "Packing",
    "Tensor",
    "TensorDict",
    "apply",
    "cast",
    "clip_by_value",
    "combine",
    "concat",
    "convert_to_tensor",
    "cumsum",
    "data",
    "from_attention_mask",
    "from_list",
    "from_padded",
    "gather",
    "last",
    "log_softmax",
    "logical_not",
    "masked_scatter",
    "masked_select",
    "maximum",
    "merge_dims",
    "minimum",
    "pack_padded",
    "pad_packed",
    "range_over_dim",
    "reduce_all",
    "reduce_any",
    "reduce_argmax",
    "reduce_logsumexp",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_sum",
    "register_backend",
    "replace_dim",
    "reverse_sequence",
    "scatter",
    "sequence_mask",
    "shift_left",
    "shift_right",
    "show_config",
    "slice",
    "softmax",
    "split_dims",
    "testing",
    "where",
]

# TensorFlow's AutoGraph rewrites every function that traced code calls, unless it has this mark. Rewriting rfx
# would take seconds and gain nothing: it never branches on a value.
for _function in [*map(globals().get, __all__), *[m for cls in (Dim, Packing, Tensor) for m in vars(cls).values()]]:
    if type(_function) is type(gather):
        vars(_function)["autograph_info__"] = None
