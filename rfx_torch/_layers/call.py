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
    """A stock torch module on ``[batch, time, feature]``, in any axis order, with the result of each sequence alone.

    Each layer sees the layout that it is made for, and skips the padding where it can. BatchNorm counts all valid
    frames. The result is ``[batch, time, feature]``. Its feature Dim keeps its name, and its time Dim is the same
    object if the lengths are, so residuals add. ``axis`` says which Dim is time if several have lengths, or is the
    Packing of packed rows. With ``causal``, attention layers see no later frame.

    >>> import torch
    >>> x = rfx.from_list([torch.ones(9, 4), torch.ones(4, 4)])
    >>> call(nn.Sequential(nn.Conv1d(4, 8, 3, stride=2), nn.ReLU(), nn.Linear(8, 2)), x).dims
    (Dim(batch=2), Dim(time=[4,1]), Dim(feature=2))
    """
    if not isinstance(x, rfx.Tensor) or x._backend.name != "torch":
        given = f"one on {x._backend.name}" if isinstance(x, rfx.Tensor) else type_name(x)
        raise TypeError(f'{OP}: x must be an rfx.Tensor on torch, got {given}. Use rfx.from_padded, or x.to("torch").')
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
