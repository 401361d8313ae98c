"""Self-attention, and the layers that are built on it. They stay on rows throughout."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

import rfx
from rfx._frameworks import Flow

from .._hooks import has_hooks
from .steps import Step, between_hooks, checked_rank, for_hooks, from_hooks, layout_of, refused, with_hooks

#: Builds the step of a module's part. That must act on the features, unless ``on_features`` is False.
Part = Callable[..., Step]

_NAMES = "celu elu gelu hardsigmoid hardswish hardtanh leaky_relu mish relu relu6 selu sigmoid silu softplus tanh"
_ACTIVATIONS = (*[getattr(functional, name) for name in _NAMES.split()], torch.relu, torch.sigmoid, torch.tanh)


def _attention(module: Any, causal: bool, part: Part) -> Step:
    if module.bias_k is not None or module.add_zero_attn:
        raise refused(module, f"{'add_zero_attn' if module.add_zero_attn else 'add_bias_kv'} has keys of its own")
    if module.kdim != module.embed_dim or module.vdim != module.embed_dim:
        raise refused(module, "kdim or vdim cannot attend to its own input", "For cross-attention, use rfx.attention.")

    def run(flow: Flow) -> None:
        rows = checked_rank(module, flow.rows(), 2)
        _attend(module, flow, functional.linear(rows, module.in_proj_weight, module.in_proj_bias).chunk(3, 1), causal)

    def run_with_hooks(flow: Flow) -> None:
        def forward(*inputs: torch.Tensor) -> tuple[torch.Tensor, None]:
            biases, projected = [None] * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3), []
            for raw, weight, bias in zip(inputs, module.in_proj_weight.chunk(3), biases):
                from_hooks(flow, raw, layout_of(module))
                projected.append(functional.linear(checked_rank(module, flow.rows(), 2), weight, bias))
            _attend(module, flow, projected, causal)
            return for_hooks(flow, layout_of(module)), None

        raw = for_hooks(flow, layout_of(module))
        from_hooks(flow, between_hooks(module, forward, raw, raw, raw)[0], layout_of(module))

    return run_with_hooks if has_hooks(module) else run


def _attend(module: Any, flow: Flow, projected: Any, causal: bool) -> None:
    axis, size = flow.axis, rfx.Dim(module.head_dim)
    dims = (*flow.row_dims, rfx.Dim(module.num_heads), size)
    q, k, v = [rfx.Tensor(None, dims, raw_tensor=raw.reshape([dim._extent for dim in dims])) for raw in projected]
    read = rfx.attention(q, k, v, axis=axis, feature=size, causal=causal, dropout=module.dropout * module.training)
    rows = read.raw_tensor.reshape(projected[0].shape)
    flow.put_rows(functional.linear(rows, module.out_proj.weight, module.out_proj.bias))


def _activation(module: Any, part: Part) -> Step:
    function = module.activation
    if isinstance(function, nn.Module):
        return part(function)
    plain = function.func if isinstance(function, functools.partial) else function
    if not any([plain is known for known in _ACTIVATIONS]):
        problem = f"the activation {getattr(function, '__name__', function)} may not act on each value by itself"
        raise refused(module, problem, "Give it a module, such as nn.GELU(), or a function of torch.nn.functional.")
    return lambda flow: flow.put_rows(function(flow.rows()))


def _encoder_layer(module: Any, causal: bool, part: Part) -> Step:
    if not isinstance(module.self_attn, nn.MultiheadAttention):
        raise refused(module, f"a {type(module.self_attn).__name__} as self_attn is not a stock layer")
    attending = [part(module.self_attn, on_features=False), part(module.dropout1)]
    feeding = [part(module.linear1), _activation(module, part), part(module.dropout), part(module.linear2)]
    blocks = [(part(module.norm1), attending), (part(module.norm2), [*feeding, part(module.dropout2)])]

    def run(flow: Flow) -> None:
        for norm, steps in blocks:
            rows = flow.rows()
            for step in [norm, *steps] if module.norm_first else steps:
                step(flow)
            flow.put_rows(rows + flow.rows())
            if not module.norm_first:
                norm(flow)

    return with_hooks(module, run, layout_of(module.self_attn))


def _encoder(module: Any, causal: bool, part: Part) -> Step:
    steps = [part(layer, on_features=not isinstance(layer, nn.TransformerEncoderLayer)) for layer in module.layers]
    steps += [] if module.norm is None else [part(module.norm)]

    def run(flow: Flow) -> None:
        for step in steps:
            step(flow)

    return with_hooks(module, run, layout_of(module.layers[0].self_attn))


LAYERS: dict[type, Callable[[Any, bool, Part], Step]] = {
    nn.MultiheadAttention: _attention,
    nn.TransformerEncoder: _encoder,
    nn.TransformerEncoderLayer: _encoder_layer,
}
