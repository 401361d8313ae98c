"""Norms whose statistics run along time. Where the module's own would count padding, they are taken here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rfx._frameworks import Flow

from .steps import Forward, Step, channels_first, checked_rank, refused

Tensor = torch.Tensor


def _normalised(raw: Tensor, valid: Tensor, count: Tensor, axes: tuple[int, ...], eps: float) -> tuple[Tensor, ...]:
    """The result in 32 bits or more, the mean and the unbiased variance, over the ``count`` values that are valid."""
    raw, divisor = raw.to(torch.promote_types(raw.dtype, torch.float32)).where(valid, 0), count.clamp(min=1)
    mean = raw.sum(axes, keepdim=True) / divisor
    centred = (raw - mean).where(valid, 0)
    squares = centred.square().sum(axes, keepdim=True)
    scale = (squares / divisor + eps).where(count > 0, 1).rsqrt()
    return centred * scale, mean, squares / (count - 1).clamp(min=1)


def _affine(module: Any, raw: Tensor, dtype: torch.dtype) -> Tensor:
    """With the channels as the second axis."""
    weight, bias, shape = module.weight, module.bias, (-1, *[1] * (raw.ndim - 2))
    raw = raw if weight is None else raw * weight.view(shape)
    return (raw if bias is None else raw + bias.view(shape)).to(dtype)


def _check_channels(module: Any, raw: Tensor, expected: int) -> None:
    if raw.shape[1] != expected:
        raise refused(module, f"{expected} channels is given {raw.shape[1]}", "Check the size of the feature Dim.")


@torch.no_grad()
def _track(running: Tensor, found: Tensor, momentum: Any, is_defined: Tensor) -> None:
    running.copy_(torch.where(is_defined, running + momentum * (found.flatten() - running), running))


def _batch_norm(module: Any, forward: Forward) -> Step:
    def run(flow: Flow) -> None:
        rows = checked_rank(module, flow.rows(), 2)
        valid = flow.valid_rows() if module.training or module.running_mean is None else None
        if valid is None:
            flow.put_rows(forward(rows))
        elif isinstance(module, nn.SyncBatchNorm):
            raise refused(module, "rows of padding would count them", "Call it eagerly, with the lengths on the host.")
        else:
            flow.put_rows(_over_valid_rows(module, valid[:, None], rows))

    return run


def _over_valid_rows(module: Any, valid: Tensor, rows: Tensor) -> Tensor:
    _check_channels(module, rows, module.num_features)
    count = valid.sum()
    result, mean, variance = _normalised(rows, valid, count, (0,), module.eps)
    if module.training and module.track_running_stats and module.running_mean is not None:
        module.num_batches_tracked.add_(1)
        momentum = 1 / module.num_batches_tracked.to(mean.dtype) if module.momentum is None else module.momentum
        _track(module.running_mean, mean, momentum, count > 0)
        _track(module.running_var, variance, momentum, count > 1)
    return _affine(module, result, rows.dtype)


def _for_each_sequence(module: Any, flow: Flow, norm: Callable[[Any, Tensor, Tensor], Tensor]) -> None:
    raw, lengths = channels_first(flow, module), flow.lengths()[:, None, None]
    flow.put_padded(norm(module, lengths, raw).movedim(1, -1))


def _instance_norm(module: Any, forward: Forward) -> Step:
    def run(flow: Flow) -> None:
        if module.training or not module.track_running_stats:
            _for_each_sequence(module, flow, _over_each_channel)
        else:
            raw = channels_first(flow, module)
            flow.put_padded((forward(raw) if raw.numel() > 0 else _affine(module, raw, raw.dtype)).movedim(1, -1))

    return run


def _over_each_channel(module: Any, lengths: Tensor, raw: Tensor) -> Tensor:
    if module.affine or module.running_mean is not None:
        _check_channels(module, raw, module.num_features)
    valid = torch.arange(raw.shape[2], device=raw.device) < lengths
    result, mean, variance = _normalised(raw, valid, lengths, (2,), module.eps)
    if module.running_mean is not None:  # as torch does, by the mean over the sequences
        for running, found, has_one in (
            (module.running_mean, mean, lengths > 0),
            (module.running_var, variance, lengths > 1),
        ):
            count = has_one.sum()
            _track(running, found.sum(0) / count.clamp(min=1), module.momentum or 0.0, count > 0)
    return _affine(module, result, raw.dtype)


def _group_norm(module: Any, forward: Forward) -> Step:
    return lambda flow: _for_each_sequence(module, flow, _over_each_group)


def _over_each_group(module: Any, lengths: Tensor, raw: Tensor) -> Tensor:
    _check_channels(module, raw, module.num_channels)
    size, lengths = module.num_channels // module.num_groups, lengths[..., None]
    valid = torch.arange(raw.shape[2], device=raw.device) < lengths
    result = _normalised(raw.unflatten(1, (module.num_groups, size)), valid, lengths * size, (2, 3), module.eps)[0]
    return _affine(module, result.flatten(1, 2), raw.dtype)


LAYERS: dict[type, Callable[[Any, Forward], Step]] = {
    nn.BatchNorm1d: _batch_norm,
    nn.GroupNorm: _group_norm,
    nn.InstanceNorm1d: _instance_norm,
    nn.SyncBatchNorm: _batch_norm,
}
