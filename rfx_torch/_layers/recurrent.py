"""RNN, GRU and LSTM, from a state of zeros. The result is their output.

No output depends on a later frame, so one direction can run on the padded array. On the CPU that is several times as
fast as a PackedSequence, whose backward pass is quadratic in the length.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from rfx._frameworks import Array, Flow

from .._hooks import has_hooks
from .steps import Step, between_hooks, checked_rank, refused

_KERNELS: dict[str, Any] = {"GRU": torch.gru, "LSTM": torch.lstm, "RNN_TANH": torch.rnn_tanh}


def step_of(module: Any) -> Step:
    # A hook is to see each sequence's own last state, and ReLU could overflow in the padding.
    reason = "hooks" if has_hooks(module) else "relu" if module.mode == "RNN_RELU" else None

    def run(flow: Flow) -> None:
        raw = checked_rank(module, flow.padded(), 3)
        raw = raw if raw.shape[1] > 0 else functional.pad(raw, (0, 0, 0, 1))
        wants_lengths = reason is not None or (module.bidirectional and not raw.is_cpu)  # as cuDNN does
        lengths = flow.lengths_on_the_host() if wants_lengths else None
        if lengths is None and reason is not None:
            problem = f"{reason} needs the lengths, which are not known while the call is traced or captured"
            raise refused(module, problem, "Call it eagerly.")
        if lengths is None and module.bidirectional:
            flow.put_padded(_in_both_directions(module, raw, flow.lengths()[:, None]))
            return
        raw = raw if module.batch_first else raw.transpose(0, 1)
        if lengths is None or len(lengths) == 0:
            result = module(raw)[0]
        else:
            result = between_hooks(module, functools.partial(_step_by_step, module, lengths), raw)[0]
        flow.put_padded(result if module.batch_first else result.transpose(0, 1), is_finite=reason is None)

    return run


def _in_both_directions(module: Any, raw: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Layer by layer. The second direction runs on each sequence reversed within its own length."""
    (count, width, _), steps = raw.shape, torch.arange(raw.shape[1], device=raw.device)
    index = torch.where(steps < lengths, lengths - 1 - steps, steps)
    index = (index + torch.arange(count, device=raw.device)[:, None] * width).flatten()

    def reversed_(raw: torch.Tensor) -> torch.Tensor:
        return raw.flatten(0, 1).index_select(0, index).unflatten(0, (count, width))

    for layer in range(module.num_layers):
        raw = functional.dropout(raw, module.dropout, module.training) if layer > 0 else raw
        forward, backward = _one_way(module, raw, f"l{layer}"), _one_way(module, reversed_(raw), f"l{layer}_reverse")
        raw = torch.cat([forward, reversed_(backward)], 2)
    return raw


def _one_way(module: Any, raw: torch.Tensor, suffix: str) -> torch.Tensor:
    names = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * module.bias, *["weight_hr"] * (module.proj_size > 0)]
    weights = [getattr(module, f"{name}_{suffix}") for name in names]
    if raw.shape[2] != weights[0].shape[1]:  # the kernel would not check
        raise refused(module, f"input_size={module.input_size} is given {raw.shape[2]}", "Check the feature Dim.")
    state: Any = raw.new_zeros(1, raw.shape[0], module.proj_size or module.hidden_size)
    state = (state, raw.new_zeros(1, raw.shape[0], module.hidden_size)) if module.mode == "LSTM" else state
    return _KERNELS[module.mode](raw, state, weights, module.bias, 1, 0.0, module.training, False, True)[0]


def _step_by_step(module: Any, lengths: Array, raw: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """torch cannot pack an empty sequence, so that gets one frame of its padding."""
    first, sizes = module.batch_first, torch.from_numpy(lengths.clip(1))
    output, state = module.forward(pack_padded_sequence(raw, sizes, first, enforce_sorted=False))
    return pad_packed_sequence(output, first, total_length=raw.shape[first])[0], state


LAYERS = (nn.GRU, nn.LSTM, nn.RNN)
