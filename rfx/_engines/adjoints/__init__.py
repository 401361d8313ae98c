"""The primitives with their gradients, written once for all engines. Ops use these for all that may have one.

The adjoint of a move is another move, so it is differentiable to any order. The engine is chosen anew for it, since
the gradient may be traced or batched when the forward pass was not. Where a framework takes no adjoint, as while it
traces, the portable engine runs, and the framework differentiates its ops. That is also how the kernels for the
gradients of reductions, softmax and clipping get their own gradients.

No gradient that arrives in padding is used, and padding gets the gradient zero.
"""

from .arithmetic import clip, combine, matmul, reduce, softmax, tanh
from .broadcasting import expand
from .moves import drop_padding_gradient, join, move, pad_over, scatter

__all__ = [
    "clip",
    "combine",
    "drop_padding_gradient",
    "expand",
    "join",
    "matmul",
    "move",
    "pad_over",
    "reduce",
    "scatter",
    "softmax",
    "tanh",
]
