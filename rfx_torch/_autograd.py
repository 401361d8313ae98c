"""How the engines' adjoints become nodes of torch's graph of gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from rfx._frameworks import Raw, Saved, Size

from . import _containers  # noqa: F401  (gradients are found through them)
from ._hooks import is_view, is_zero, plain_apply

_SHORT_SUM = 2**16  # values; a compiled function gets one more graph when its sums grow beyond this


def loses_digits(rows: Raw, count: Size) -> bool:
    """Whether to add up so many of the rows in float64, which Apple's GPUs lack."""
    holds = statically_known_true if torch.compiler.is_exporting() else guard_or_false  # an export serves all sizes
    return rows.dtype is torch.float32 and rows.device.type != "mps" and holds(count > _SHORT_SUM)


def _dense(gradient: Raw) -> Raw:
    """sgn and a sparse embedding give gradients that have no rows in memory."""
    return gradient.to_dense().clone() if is_zero(gradient) or gradient.is_sparse else gradient


# A Function's result must be no view, or it could not be changed in place later.


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, raw: Raw, forward: Callable[[Raw], Raw], adjoint: Callable[[Raw], Raw]) -> Raw:
        ctx.adjoint, result = adjoint, forward(raw)
        return result.detach() if is_view(result) else result

    @staticmethod
    def backward(ctx: Any, gradient: Raw) -> Any:
        return ctx.adjoint(_dense(gradient)), None, None


class _Nonlinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, forward: Callable[..., Raw], adjoint: Callable[..., Sequence[Raw]], saves: Saved, *raws: Raw
    ) -> Raw:
        ctx.adjoint, result = adjoint, forward(*raws)
        result = result.detach() if is_view(result) else result
        if saves == "result":
            ctx.save_for_backward(result)
        elif saves == "operands":  # an array that was made in inference mode cannot be saved
            ctx.save_for_backward(*[raw.clone() if raw.is_inference() else raw for raw in raws])
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Raw) -> Any:
        return None, None, None, *ctx.adjoint(_dense(gradient), ctx.needs_input_grad[3:], *ctx.saved_tensors)


apply_linear, apply_nonlinear = plain_apply(_Linear), plain_apply(_Nonlinear)


class Cumsum(torch.autograd.Function):
    """torch's own gradient branches on the array's size, which torch.compile may not know."""

    @staticmethod
    def forward(ctx: Any, raw: Raw, axis: int) -> Raw:
        ctx.axis = axis
        return raw.cumsum(axis)

    @staticmethod
    def backward(ctx: Any, gradient: Raw) -> Any:
        return gradient.flip(ctx.axis).cumsum(ctx.axis).flip(ctx.axis), None
