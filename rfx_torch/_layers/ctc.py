"""ctc_loss."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

import rfx
from rfx._frameworks import checked, ctc

from .._backend import is_compiling
from .._hooks import ctc_backward, ctc_forward

Tensor = torch.Tensor


@checked
def ctc_loss(log_probs: rfx.Tensor, labels: rfx.Tensor, *, blank: int = 0, zero_infinity: bool = False) -> rfx.Tensor:
    """torch's CTC loss of each sequence, with the lengths from the Dims: `[B, T, V]` and `[B, U] -> [B]`.

    `log_probs` must be the result of a `log_softmax` over the vocabulary, which torch's gradient takes for granted. The
    two Tensors must share their batch Dim. A label that is `blank` or outside the vocabulary is an error. Where the
    frames are too few for the labels, the loss is inf, or 0 with `zero_infinity=True`. Unlike torch's own, this loss
    compiles.

    >>> import torch, rfx_torch
    >>> log_probs = rfx.from_list([torch.full((2, 2), 0.5).log(), torch.full((1, 2), 0.5).log()])
    >>> labels = rfx.from_list([[1], []], batch=log_probs.dim("batch"), time_name="words")
    >>> rfx.exp(-rfx_torch.ctc_loss(log_probs, labels)).to_list()
    [0.75, 0.5]
    """

    def losses(log_probs: Tensor, labels: Tensor, frames: Tensor, words: Tensor) -> Tensor:
        log_probs = log_probs.to(torch.promote_types(log_probs.dtype, torch.float32))
        if log_probs.shape[0] == 0:
            return log_probs.sum((1, 2))
        log_probs = log_probs if log_probs.shape[1] > 0 else functional.pad(log_probs, (0, 0, 0, 1))
        arguments = log_probs.transpose(0, 1), labels.long(), frames, words, int(blank)
        if is_compiling():
            return _losses(*arguments, bool(zero_infinity))[0]
        return functional.ctc_loss(*arguments, "none", bool(zero_infinity))

    return ctc.for_each_sequence("rfx_torch.ctc_loss", losses, log_probs, labels, blank)


@torch.library.custom_op("rfx::ctc_loss", mutates_args=())
def _losses(
    log_probs: Tensor, labels: Tensor, frames: Tensor, words: Tensor, blank: int, zero_infinity: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """torch.compile cannot trace torch's op, whose table of paths has a width that depends on the lengths."""
    losses, paths = ctc_forward(log_probs, labels, frames, words, blank, zero_infinity)
    paths = functional.pad(paths, (0, 2 * labels.shape[1] + 1 - paths.shape[2]), value=-torch.inf)
    return losses.where(losses != torch.inf, 0) if zero_infinity else losses.clone(), losses, paths


@_losses.register_fake
def _(log_probs: Tensor, labels: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    width, count = log_probs.shape[:2]
    return (
        log_probs.new_empty(count),
        log_probs.new_empty(count),
        log_probs.new_empty(count, width, 2 * labels.shape[1] + 1),
    )


@torch.library.custom_op("rfx::ctc_gradient", mutates_args=())
def _gradient(gradient: Tensor, saved: list[Tensor], blank: int, zero_infinity: bool) -> Tensor:
    return ctc_backward(gradient.contiguous(), *saved, blank, zero_infinity).contiguous()


_gradient.register_fake(lambda gradient, saved, *_: saved[0].new_empty(saved[0].shape))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.options = inputs[4:]


_losses.register_autograd(
    lambda ctx, gradient, *_: (_gradient(gradient, list(ctx.saved_tensors), *ctx.options), *[None] * 5),
    setup_context=_save,
)
