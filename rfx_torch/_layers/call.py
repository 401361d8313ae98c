"""call: which layers it knows, and how it tells them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

import rfx
from rfx._frameworks import Flow, checked, type_name

from .. import _hooks
from . import convolutions, features, norms, pools, recurrent, transformers
from .steps import CHANNELS_FIRST, OP, Forward, Step, refused, with_hooks

_CHANNELS_FIRST: dict[type, Callable[[Any, Forward], Step]] = {**convolutions.LAYERS, **pools.LAYERS, **norms.LAYERS}
_CLASSES = {nn.Sequential, *features.LAYERS, *_CHANNELS_FIRST, *recurrent.LAYERS, *transformers.LAYERS}
# A subclass that overrides one of these computes something else.
_COMPUTING = ("forward", "__call__", "_call_impl", "_conv_forward", "_sa_block", "_ff_block", "_apply_instance_norm")


@checked
def call(
    module: nn.Module, x: rfx.Tensor, *, axis: rfx.Dim | rfx.Packing | None = None, causal: bool = False
) -> rfx.Tensor:
    """Run a stock torch module on a batch, so that each sequence gets the result that it would get alone.

    The result is `[batch, time, feature]`, and `x` has those Dims in any order. Each layer sees the layout that it is
    made for, also within a Sequential, so write no transposes and no masks. `batch_first` makes no difference. The
    layers skip the padding where they can.

    - The features are a static Dim: `x.feature_dim`, or else the last one. Integers have none. Further Dims count as
      batch Dims.
    - The feature Dim keeps its name, and the time Dim stays the same object if the module leaves the lengths as they
      were, so residuals add. Two calls that each change the lengths, such as two strided branches, give two time Dims.
      Join them with `replace_dim`.
    - `axis` says which Dim is time, if several have lengths or none has. For packed rows it is their `Packing`, and the
      result is packed too unless the lengths change. Layers on the features need no `axis` there.
    - With `causal=True`, attention layers see no later frame. It is an error if the module has none.

    | Layers | Notes |
    |---|---|
    | Linear, Embedding, LayerNorm, RMSNorm, PReLU | They see the valid frames. A run of them packs once. |
    | GLU, Softmax, LogSoftmax, Softmin | The same. Their `dim` must be -1. |
    | the other activations, Dropout, AlphaDropout, Identity | They work on each value. |
    | Conv1d, ConvTranspose1d, Dropout1d | Every padding mode acts at each sequence's own ends. |
    | Conv2d | It takes and returns `[batch, time, static, channel]`. |
    | MaxPool1d, AvgPool1d, LPPool1d, the adaptive 1-d pools | An adaptive pool gives a static time Dim. |
    | BatchNorm1d, SyncBatchNorm | The statistics count each valid frame of the batch once. |
    | InstanceNorm1d, GroupNorm | The statistics are each sequence's own. |
    | RNN, GRU, LSTM | Their output, from a state of zeros. The second direction starts at each sequence's own end. |
    | MultiheadAttention | Self-attention. For cross-attention, use `rfx.attention`. |
    | TransformerEncoderLayer, TransformerEncoder | They stay on the valid frames throughout. |
    | Sequential | Of any of these. |

    A sequence that is shorter than a kernel becomes empty. As in torch, one that is too short for `reflect` or
    `circular` padding is an error. If a Conv2d comes first, its channels are the Dim that has the size `in_channels`,
    or the features if both have.

    The module changes only as by its own `forward`, as in its running statistics. Weight norm, autocast and
    checkpointing work. Compiled layers skip the padding only with a `Dim.total`. `torch.compile` does not trace
    recurrent layers, so a call with one breaks the graph and runs eagerly.

    **Hooks** run once for the batch. On a layer that works along time they see the padded array in that layer's layout,
    and on the others the valid frames. So a hook may change values frame by frame, but must not mix frames, which rfx
    cannot detect. One on MultiheadAttention gets None for the weights.

    **Any other module** is a TypeError, and so is a subclass with a `forward` of its own. Write that `forward` with
    `call`, or use `apply`. These are a ValueError that says what to do instead:

    - `return_indices`, `add_bias_kv`, `add_zero_attn`, `kdim`, `vdim`, and LPPool1d with an infinite power;
    - a LayerNorm or RMSNorm over more than two axes, and LazyConv2d before its first call;
    - a transformer layer whose activation is a function of yours, and not a module or one of torch's;
    - a hook that changes a shape or adds arguments, or is from `register_backward_hook`;
    - SyncBatchNorm in training, or `scale_grad_by_freq`, where the number of frames is traced or only on a device;
    - a recurrent layer with hooks or with ReLU, where the lengths are traced or in a CUDA graph.

    >>> import torch, rfx_torch
    >>> from torch import nn
    >>> layers = nn.Sequential(nn.Conv1d(4, 8, 3, stride=2), nn.ReLU(), nn.Linear(8, 2))
    >>> rfx_torch.call(layers, rfx.from_list([torch.ones(9, 4), torch.ones(4, 4)])).dims
    (Dim(batch=2), Dim(time=[4,1]), Dim(feature=2))
    """
    if not isinstance(x, rfx.Tensor) or x._backend.name != "torch":
        given = f"one on {x._backend.name}" if isinstance(x, rfx.Tensor) else type_name(x)
        remedy = (
            "If an op gave a Tensor and its Dim, take [0]."
            if isinstance(x, tuple)
            else 'Use rfx.from_padded, or x.to("torch").'
        )
        raise TypeError(f"{OP}: x must be an rfx.Tensor on torch, got {given}. {remedy}")
    met: list[nn.Module] = []
    step = _step(module, bool(causal), met, within=None)
    if causal and not any([isinstance(layer, nn.MultiheadAttention) for layer in met]):
        raise ValueError(f"{OP}: causal is for attention layers, but {type(module).__name__} has none. Leave it out.")
    two_inner = any([isinstance(layer, nn.Conv2d) or features.spans_two_dims(layer) for layer in met])
    flow = Flow(OP, x, axis, two_inner=two_inner, channels=_channels_of(met) if two_inner else None)
    step(flow)
    return flow.result()


_hooks.run_whole_after_a_break(call)  # torch.compile does not trace recurrent layers


def _step(module: Any, causal: bool, met: list[nn.Module], *, within: nn.Module | None) -> Step:
    """A part ``within`` a transformer layer must act on the features. ``met`` gets all modules on the way."""
    cls = _known_class(module)
    met.append(module)
    if cls in features.LAYERS:
        return features.LAYERS[cls](module)
    if cls is nn.Sequential:
        return with_hooks(module, _in_turn([_step(part, causal, met, within=within) for part in module]))
    if within is not None:
        raise _unknown(f"{type(within).__name__} holds a {type(module).__name__} where a layer on features belongs")
    if cls in _CHANNELS_FIRST:
        forward = module.forward if _hooks.has_hooks(module) else module
        return with_hooks(module, _CHANNELS_FIRST[cls](module, forward), CHANNELS_FIRST)
    if cls in recurrent.LAYERS:
        return recurrent.step_of(module)

    def part(inner: Any, on_features: bool = True) -> Step:
        return _step(inner, causal, met, within=module if on_features else None)

    return transformers.LAYERS[cls](module, causal, part)


def _channels_of(met: list[nn.Module]) -> int | None:
    """How many the input has, if a Conv2d is the first layer to care."""
    first = [layer for layer in met if not isinstance(layer, (nn.Sequential, *features.ELEMENTWISE))][0]
    if isinstance(first, nn.Conv2d) and first.in_channels == 0:
        raise refused(first, "no in_channels yet cannot tell which Dim has the channels", "Use nn.Conv2d.")
    return first.in_channels if isinstance(first, nn.Conv2d) else None


def _in_turn(steps: list[Step]) -> Step:
    def run(flow: Flow) -> None:
        for step in steps:
            step(flow)

    return run


def _known_class(module: Any) -> type:
    """A subclass counts as its stock class while it computes as that does, as one with weight norm does."""
    own = type(module)
    if own not in _CLASSES and not isinstance(module, nn.Module):
        raise _unknown(f"expected a torch.nn.Module, got {type_name(module)}")
    if "forward" in module.__dict__:
        raise _unknown(f"this {own.__name__} has been given another forward")
    if own in _CLASSES:
        return own
    for cls in own.__mro__:
        if cls in _CLASSES:
            for name in _COMPUTING:
                if getattr(own, name, None) is not getattr(cls, name, None):
                    raise _unknown(f"{own.__name__} has a {name} of its own")
            return cls
    raise _unknown(f"{own.__name__} is not among the layers that it knows")


def _unknown(problem: str) -> TypeError:
    return TypeError(
        f"{OP}: {problem}. Use rfx.apply, which runs any function on each sequence alone, or pass the Tensor on to the "
        "module's own layers one by one."
    )
