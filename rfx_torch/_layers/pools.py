"""Pools along time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from rfx._frameworks import Flow

from .._backend import is_compiling
from .convolutions import widened
from .steps import Forward, Step, channels_first, refused


def _one(option: Any) -> int:
    return option[0] if isinstance(option, (tuple, list)) else option


def _window_of(module: Any) -> tuple[int, int, int]:
    """The span, the step and the padding."""
    size = _one(module.kernel_size)
    span = _one(getattr(module, "dilation", 1)) * (size - 1) + 1
    return span, _one(module.stride or size), _one(getattr(module, "padding", 0))


def _refuse_indices(module: Any) -> None:
    if getattr(module, "return_indices", False):
        raise refused(module, "return_indices has two results")


def _maximum(module: Any, forward: Forward) -> Step:
    _refuse_indices(module)
    span, step, padding = _window_of(module)

    def of_any_width(raw: torch.Tensor) -> torch.Tensor:
        """torch.compile would give each width of a 1-d pool a graph of its own."""
        options = (1, _one(module.kernel_size)), (1, step), (0, padding), (1, _one(module.dilation))
        return functional.max_pool2d(raw[:, :, None], *options, module.ceil_mode)[:, :, 0]

    def run(flow: Flow) -> None:
        pool = of_any_width if is_compiling() else forward
        result = pool(widened(channels_first(flow, module, -math.inf), span, -math.inf))
        flow.convolve(span, step, (padding, padding), module.ceil_mode)
        flow.put_padded(result.movedim(1, -1), is_finite=False)

    return run


def _average(module: Any, forward: Forward) -> Step:
    return lambda flow: flow.put_padded(_means(module, flow, forward).movedim(1, -1))


def _means(module: Any, flow: Flow, pool: Forward) -> torch.Tensor:
    """The sums are right with zeros in the padding. But a window that hangs over the end has another divisor."""
    span, step, padding = _window_of(module)
    counted = padding if getattr(module, "count_include_pad", True) else 0

    def divisors(lengths: Any) -> torch.Tensor:
        starts = torch.arange(result.shape[2], device=result.device) * step - padding
        return ((starts + span).clamp(max=lengths + counted) - starts.clamp(min=-counted)).clamp(min=1)

    raw = widened(channels_first(flow, module), span)
    result = pool(raw)
    if module.ceil_mode or counted < padding:
        used = divisors(raw.shape[2]).to(torch.promote_types(result.dtype, torch.float32))
        result = (result * (used / divisors(flow.lengths()[:, None, None]))).to(result.dtype)
    flow.convolve(span, step, (padding, padding), module.ceil_mode)
    return result


def _power_average(module: Any, forward: Forward) -> Step:
    """No root is taken of a window that is dropped: that of a negative sum would spoil the gradient."""
    (span, step, _), power = _window_of(module), module.norm_type
    if not 0 < power < math.inf:
        raise refused(module, f"norm_type={power} is not a positive, finite power")

    def run(flow: Flow) -> None:
        means = _means(module, flow, lambda raw: functional.avg_pool1d(raw.pow(power), span, step, 0, module.ceil_mode))
        means = means.where(torch.arange(means.shape[2], device=means.device) < flow.lengths()[:, None, None], 0)
        flow.put_padded((means.sign() * means.abs().relu() * span).pow(1 / power).movedim(1, -1))

    return run


def _adaptive(module: Any, forward: Forward) -> Step:
    _refuse_indices(module)
    count, is_maximum = _one(module.output_size), isinstance(module, nn.AdaptiveMaxPool1d)
    if count is None:
        raise refused(module, "output_size=None does nothing", "Leave it out.")

    def run(flow: Flow) -> None:
        result = _pooled(
            widened(channels_first(flow, module), 1), flow.lengths()[:, None, None, None], count, is_maximum
        )
        flow.fix_length(count)
        flow.put_padded(result.movedim(1, -1))

    return run


def _pooled(raw: torch.Tensor, lengths: torch.Tensor, count: int, is_maximum: bool) -> torch.Tensor:
    """``count`` windows that divide each sequence, as torch sets them. An empty sequence gives zeros."""
    (_, channels, width), numbers = raw.shape, torch.arange(count, device=raw.device)[:, None]
    starts, ends = numbers * lengths // count, ((numbers + 1) * lengths + count - 1) // count
    positions = starts + torch.arange(width // max(count, 1) + 2, device=raw.device)
    inside = positions < ends
    index = positions.clamp(max=width - 1).flatten(2).expand(-1, channels, -1)
    values = raw.gather(2, index).unflatten(2, positions.shape[2:])
    if is_maximum:
        return values.where(inside, -math.inf).max(3).values.where(lengths[..., 0] > 0, 0)
    wide = torch.promote_types(raw.dtype, torch.float32)
    return (values.where(inside, 0).sum(3, dtype=wide) / inside.sum(3).clamp(min=1)).to(raw.dtype)


LAYERS: dict[type, Callable[[Any, Forward], Step]] = {
    nn.AdaptiveAvgPool1d: _adaptive,
    nn.AdaptiveMaxPool1d: _adaptive,
    nn.AvgPool1d: _average,
    nn.LPPool1d: _power_average,
    nn.MaxPool1d: _maximum,
}
