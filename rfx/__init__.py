"""Axes that know their sequence lengths, and ops that respect them, on PyTorch, TensorFlow, JAX and NumPy."""

from types import FunctionType as _FunctionType

from . import _display, _html, _released, _stored, data, testing
from ._backends import Backend, register_backend
from ._core import upward as _upward
from ._core.checked import checked as _checked
from ._core.dim import Dim
from ._core.tensor import Tensor
from ._core.tensor_dict import TensorDict
from ._interop.attention_mask import to_attention_mask
from ._ops.apply.op import apply
from ._ops.attention.op import attention
from ._ops.indexing.gather import gather
from ._ops.indexing.order import sort, top_k
from ._ops.indexing.repeat import repeat
from ._ops.indexing.scatter import scatter
from ._ops.indexing.window import overlap_add, window
from ._ops.math import elementwise as _elementwise
from ._ops.math.clip import clip_by_value
from ._ops.math.cumsum import cumsum
from ._ops.math.elementwise import cast, combine, logical_not, maximum, minimum, where
from ._ops.math.functions import (
    exp,
    isfinite,
    log,
    log_sigmoid,
    logaddexp,
    rsqrt,
    sigmoid,
    softplus,
    sqrt,
    stop_gradient,
    tanh,
)
from ._ops.math.matmul import matmul
from ._ops.math.moments import moments
from ._ops.math.reduce import (
    reduce_all,
    reduce_any,
    reduce_argmax,
    reduce_argmin,
    reduce_logsumexp,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_sum,
)
from ._ops.math.softmax import log_softmax, softmax
from ._ops.packing.pack import masked_scatter, masked_select, pack_padded, pad_packed
from ._ops.packing.packing import Packing
from ._ops.sequence.concat import concat
from ._ops.sequence.derive import conv_dim, derive_dim
from ._ops.sequence.micro_batches import split_batch
from ._ops.sequence.pad import pad
from ._ops.sequence.parts import Parts
from ._ops.sequence.shifts import last, reverse_sequence, shift_left, shift_right
from ._ops.sequence.slicing import slice
from ._ops.sequence.stack import split, stack
from ._ops.shape.attention_mask import from_attention_mask
from ._ops.shape.create import convert_to_tensor, from_list, from_padded
from ._ops.shape.dims import merge_dims, range_over_dim, replace_dim, sequence_mask, split_dims
from ._ops.shape.unbind import unbind as _unbind
from ._report import show_config

__version__ = "0.2.0"

__all__ = [
    "Backend",
    "Dim",
    "Packing",
    "Parts",
    "Tensor",
    "TensorDict",
    "apply",
    "attention",
    "cast",
    "clip_by_value",
    "combine",
    "concat",
    "conv_dim",
    "convert_to_tensor",
    "cumsum",
    "data",
    "derive_dim",
    "exp",
    "from_attention_mask",
    "from_list",
    "from_padded",
    "gather",
    "isfinite",
    "last",
    "log",
    "log_sigmoid",
    "log_softmax",
    "logaddexp",
    "logical_not",
    "masked_scatter",
    "masked_select",
    "matmul",
    "maximum",
    "merge_dims",
    "minimum",
    "moments",
    "overlap_add",
    "pack_padded",
    "pad",
    "pad_packed",
    "range_over_dim",
    "reduce_all",
    "reduce_any",
    "reduce_argmax",
    "reduce_argmin",
    "reduce_logsumexp",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_sum",
    "register_backend",
    "repeat",
    "replace_dim",
    "reverse_sequence",
    "rsqrt",
    "scatter",
    "sequence_mask",
    "shift_left",
    "shift_right",
    "show_config",
    "sigmoid",
    "slice",
    "softmax",
    "softplus",
    "sort",
    "split",
    "split_batch",
    "split_dims",
    "sqrt",
    "stack",
    "stop_gradient",
    "tanh",
    "testing",
    "to_attention_mask",
    "top_k",
    "where",
    "window",
]

_upward.to_list, _upward.header, _upward.to_html = _display.to_list, _display.header, _html.to_html
_upward.tensor_repr, _upward.dim_with_sizes = _display.tensor_repr, _display.dim_with_sizes
_upward.store_dim, _upward.store_tensor = _stored.store_dim, _stored.store_tensor
_upward.store_tensor_dict, _upward.store_packing = _stored.store_tensor_dict, _stored.store_packing
_upward.unbind, _upward.to_array = _unbind, _display.to_array
_upward.parts_in_plan = _released.parts_in_plan


def _check_all_calls() -> None:
    """Have each op and method pass on the outcome of checks that cannot raise on the spot."""
    for name in __all__:
        if isinstance(op := globals()[name], _FunctionType) and op.__module__.startswith("rfx._ops"):
            globals()[name] = _checked(op, calls_back=name == "apply")
            globals()[name].__module__ = __name__  # so that a pickle names no private module
    _upward.binary, _upward.unary = _checked(_elementwise.binary), _checked(_elementwise.unary)
    plain = ("dim", "get_dim_value", "item", "to_list")  # these give nothing that is computed in a trace
    special = ("__init__", "__deepcopy__")
    for cls in (Dim, Packing, Parts, Tensor):
        for name, member in list(vars(cls).items()):
            if isinstance(member, classmethod) and name[0] != "_":
                setattr(cls, name, classmethod(_checked(member.__func__)))
            elif isinstance(member, _FunctionType) and name not in plain and (name[0] != "_" or name in special):
                setattr(cls, name, _checked(member))
    TensorDict.to = _checked(TensorDict.to)  # type: ignore[method-assign]


_check_all_calls()


def _entry_points() -> list[_FunctionType]:
    """The public functions, and the methods and properties of Dim, Packing and Tensor."""
    members = [
        getattr(member, "fget", getattr(member, "__func__", member))
        for cls in (Dim, Packing, Tensor)
        for member in vars(cls).values()
    ]
    return [function for function in [*map(globals().get, __all__), *members] if isinstance(function, _FunctionType)]


# TensorFlow's AutoGraph rewrites every function that traced code calls, unless it has this mark. Rewriting rfx
# would take seconds and gain nothing: it never branches on a value.
for _function in _entry_points():
    vars(_function)["autograph_info__"] = None

_released.answer_to_old_names({name: globals()[name] for name in __all__})
