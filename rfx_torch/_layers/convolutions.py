"""Convolutions. With zeros after its end, a sequence in a padded batch gets what it would get alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from rfx._frameworks import Flow

from .._backend import TORCH, is_compiling
from .steps import Forward, Step, channels_first, checked_rank

_WORTH_A_LINE = 2**16  # values of padding, whose convolution takes about as long as the calls that skip them


def widened(raw: torch.Tensor, width: int, fill: float = 0) -> torch.Tensor:
    """``[B, C, T, ...]`` with at least that T. torch refuses an array that is shorter than a kernel."""
    if raw.shape[2] >= width:
        return raw
    return functional.pad(raw, (*[0, 0] * (raw.ndim - 3), 0, width - raw.shape[2]), value=fill)


def _padding_of(module: Any, span: int) -> tuple[int, int]:
    if module.padding == "same":
        return (span - 1) // 2, span // 2
    return (0, 0) if module.padding == "valid" else (module.padding[0], module.padding[0])


def _convolution(module: Any, forward: Forward) -> Step:
    span, step = module.dilation[0] * (module.kernel_size[0] - 1) + 1, module.stride[0]
    (left, right), rank = _padding_of(module, span), len(module.kernel_size) + 2

    def on_rows(flow: Flow) -> None:
        rows = checked_rank(module, flow.rows(), rank - 1)
        result = forward(widened(rows.movedim(-1, 0)[None], 1))
        flow.put_rows(result[0].movedim(0, -1)[: rows.shape[0]])

    def on_padded(flow: Flow) -> None:
        raw, skipped = channels_first(flow, module, rank=rank), 0
        if module.padding_mode != "zeros" and right > 0:
            skipped = -(-left // step)
            raw = _with_own_ends(flow, module, widened(raw, 1), (skipped * step, right), span - left - right)
        result = forward(widened(raw, max(span - left - right, 1)))
        flow.convolve(span, step, (left, right))
        flow.put_padded((result[:, :, skipped:] if skipped else result).movedim(1, -1))

    def run(flow: Flow) -> None:
        gap = max(right, left + right - span + 1)
        if (span, step, right) == (1, 1, 0):
            on_rows(flow)
        elif (module.padding_mode == "zeros" or right == 0) and _gains_from_one_line(flow, module, gap + step):
            rows, lengths = checked_rank(module, flow.rows(), rank - 1), flow.lengths()
            flow.convolve(span, step, (left, right))
            flow.put_rows(_on_one_line(flow, forward, rows, lengths, step=step, gap=gap, span=span))
        else:
            on_padded(flow)

    return run


def _gains_from_one_line(flow: Flow, module: Any, room: int) -> bool:
    """Whether so much of the batch is padding that it pays to lay the sequences end to end, with room between them."""
    count, width = flow.padded_shape()
    if is_compiling():  # a total says so
        return flow.time is not None and flow.time.total is not None and TORCH.decide(count > 0) is True
    packing = flow.packing() if flow.is_on_the_host() and count * width * module.in_channels > _WORTH_A_LINE else None
    saved = 0 if packing is None else count * width - (packing.dim.get_dim_value() + count * room)
    return 4 * saved > count * width and saved * module.in_channels > _WORTH_A_LINE


def _on_one_line(
    flow: Flow, forward: Forward, rows: torch.Tensor, lengths: torch.Tensor, *, step: int, gap: int, span: int
) -> torch.Tensor:
    """The flow has the new lengths already. Each sequence starts on a step, and is followed by a gap of zeros."""
    slots, width = (lengths + gap + step - 1) // step, rows.shape[0] + lengths.shape[0] * (gap + step) + span
    starts, new_rows = slots.cumsum(0) - slots, flow.packing().dim.get_dim_value()  # type: ignore[union-attr]
    line = rows.new_zeros(width + 1, *rows.shape[1:]).index_copy(
        0, _places(lengths, starts * step, rows.shape[0], width), rows
    )
    result = forward(line[:width].movedim(-1, 0)[None])[0].movedim(0, -1).contiguous()
    return result.index_select(0, _places(flow.lengths(), starts, new_rows, 0))


def _places(lengths: torch.Tensor, starts: torch.Tensor, count: int, spare: int) -> torch.Tensor:
    """Where each packed row lies, if its sequence starts there. A row of padding has the spare place."""
    ends, rows = lengths.cumsum(0), torch.arange(count, device=lengths.device)
    owners = torch.searchsorted(ends, rows, right=True).clamp(max=lengths.shape[0] - 1)
    return torch.where(rows < ends[-1], rows + (starts + lengths - ends)[owners], spare)


def _with_own_ends(flow: Flow, module: Any, raw: torch.Tensor, room: tuple[int, int], shortest: int) -> torch.Tensor:
    """Each sequence with what the padding mode puts around it, since the module would look at the batch's end.

    The module adds padding of its own around that, which reaches only results that are dropped. A sequence that is
    below the ``shortest`` has no result.
    """
    mode, (before, after), lengths = module.padding_mode, room, flow.lengths()[:, None]
    if mode != "replicate":
        problem = f"a sequence is too short for the {mode} padding of {type(module).__name__}"
        flow.require_length(after + (mode == "reflect"), max(shortest, 1), problem, "Drop it, or pad with zeros.")
    positions = torch.arange(-before, raw.shape[2] + after, device=raw.device)
    if mode == "reflect":
        positions = torch.minimum(positions.abs(), 2 * lengths - 2 - positions.abs())
    elif mode == "circular":
        positions = positions % lengths.clamp(min=1)
    positions = torch.minimum(positions, lengths - 1).clamp(min=0)[:, None, :, None]
    positions = positions if raw.ndim == 4 else positions[..., 0]
    return raw.gather(2, positions.expand(-1, raw.shape[1], -1, *raw.shape[3:]))


def _transposed(module: Any, forward: Forward) -> Step:
    step = module.stride[0]
    plus = (
        module.dilation[0] * (module.kernel_size[0] - 1) + 1 + module.output_padding[0] - 2 * module.padding[0] - step
    )

    def run(flow: Flow) -> None:
        result = forward(widened(channels_first(flow, module), max(-plus // step + 1, 1)))
        flow.stretch(step, plus)
        flow.put_padded(result.movedim(1, -1))

    return run


def _channel_dropout(module: Any, forward: Forward) -> Step:
    def run(flow: Flow) -> None:
        raw = channels_first(flow, module)
        flow.put_padded(forward(raw.clone() if module.inplace else raw).movedim(1, -1))

    return run


LAYERS: dict[type, Callable[[Any, Forward], Step]] = {
    nn.Conv1d: _convolution,
    nn.Conv2d: _convolution,
    nn.ConvTranspose1d: _transposed,
    nn.Dropout1d: _channel_dropout,
}
