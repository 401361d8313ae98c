"""Layers that act on each frame by itself. They get rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from rfx._frameworks import Flow

from .steps import Step, checked_rank, refused

_NAMES = (
    "AlphaDropout CELU Dropout ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid Mish "
    "ReLU ReLU6 RReLU SELU Sigmoid SiLU Softplus Softshrink Softsign Tanh Tanhshrink Threshold"
)
ELEMENTWISE = tuple([getattr(nn, name) for name in _NAMES.split()])


def _elementwise(module: Any) -> Step:
    """It is not worth packing for."""

    def run(flow: Flow) -> None:
        raw, as_rows = flow.as_it_is()
        raw = raw.clone() if getattr(module, "inplace", False) else raw  # the array may be the caller's
        flow.put_as_it_was(module(raw), as_rows)

    return run


def _on_features(module: Any) -> Step:
    def run(flow: Flow) -> None:
        rows = flow.rows()
        flow.put_rows(module(rows if rows.ndim > 2 else checked_rank(module, rows, 2)))

    return run


def _along_a_dim(module: Any) -> Step:
    if module.dim != -1:
        raise refused(module, f"dim={module.dim} could mean time", "For the features, give it dim=-1.")
    return _on_features(module)


def spans_two_dims(module: Any) -> bool:
    return isinstance(module, (nn.LayerNorm, nn.RMSNorm)) and len(module.normalized_shape) == 2


def _layer_norm(module: Any) -> Step:
    if len(module.normalized_shape) > 2:
        raise refused(module, f"normalized_shape={tuple(module.normalized_shape)} would reach along time")
    return _on_features(module)


def _prelu(module: Any) -> Step:
    """It takes the second axis for the channels."""

    def run(flow: Flow) -> None:
        rows = flow.rows()
        flow.put_rows(module(rows.movedim(-1, 1)).movedim(1, -1) if rows.ndim > 2 else module(rows))

    return run


def _embedding(module: Any) -> Step:
    def run(flow: Flow) -> None:
        ids = flow.rows()
        if ids.ndim > 1 or ids.is_floating_point():
            raise refused(module, f"an input of {ids.dtype} is not defined", "Pass integers.")
        if module.scale_grad_by_freq and flow.valid_rows() is not None:
            raise refused(module, "scale_grad_by_freq would count rows of padding here", "Call it eagerly.")
        flow.put_rows(module(ids.long() if ids.element_size() < 4 else ids))

    return run


LAYERS: dict[type, Callable[[Any], Step]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **{cls: _along_a_dim for cls in (nn.GLU, nn.LogSoftmax, nn.Softmax, nn.Softmin)},
    nn.Embedding: _embedding,
    nn.LayerNorm: _layer_norm,
    nn.Linear: _on_features,
    nn.PReLU: _prelu,
    nn.RMSNorm: _layer_norm,
}
