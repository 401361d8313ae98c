"""What the steps of all layers share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rfx._frameworks import Flow

from .._hooks import backward_hooks, forward_hooks, has_hooks

OP = "rfx_torch.call"
Step = Callable[[Flow], None]
Forward = Callable[[torch.Tensor], torch.Tensor]  # a module; or if its hooks are run around its step, its `forward`
BATCH_FIRST, TIME_FIRST, CHANNELS_FIRST = range(3)


def refused(module: nn.Module, option: str, remedy: str = "") -> ValueError:
    remedy = remedy or "Use rfx.apply, with the Dims that the function works along as in_dims."
    return ValueError(f"{OP}: {type(module).__name__} with {option}. {remedy}")


def channels_first(flow: Flow, module: nn.Module, fill: float = 0, rank: int = 3) -> torch.Tensor:
    """The padded array as ``[B, C, T]``, or with a ``rank`` of 4 as ``[B, C, T, static]``."""
    return checked_rank(module, flow.padded(fill), rank).movedim(-1, 1)


def checked_rank(module: nn.Module, raw: torch.Tensor, rank: int) -> torch.Tensor:
    if raw.ndim < rank:
        raise refused(module, "integers as its input is not defined", "Embed them, or use rfx.cast.")
    if raw.ndim > rank:
        problem = "a static Dim beside the features, as a Conv2d has it, would not know which of them to use"
        raise refused(module, problem, "Call the modules one by one, with rfx.merge_dims in between.")
    return raw


def between_hooks(module: nn.Module, forward: Callable[..., Any], *args: torch.Tensor) -> Any:
    """``module(*args)``, with another function in place of its ``forward``."""
    (before, after), backward = forward_hooks(module), backward_hooks(module)
    if backward is False:
        raise refused(module, "a hook from register_backward_hook", "Use register_full_backward_hook.")
    for hook, takes_keywords in before:
        keywords: dict[str, Any] = {}
        changed = hook(module, args, keywords) if takes_keywords else hook(module, args)
        changed, keywords = changed if changed is not None and takes_keywords else (changed, keywords)
        changed = args if changed is None else changed if isinstance(changed, tuple) else (changed,)
        if keywords or len(changed) != len(args):
            raise refused(module, "a hook that adds or removes arguments is not followed")
        args = tuple([_of_the_same_shape(module, old, new) for old, new in zip(args, changed)])
    args = args if backward is None else backward.setup_input_hook(args)
    result = forward(*args)
    for hook, takes_keywords in after:
        changed = hook(module, args, {}, result) if takes_keywords else hook(module, args, result)
        result = result if changed is None else _of_the_same_shape(module, result, changed)
    return result if backward is None else backward.setup_output_hook(result)


def _of_the_same_shape(module: nn.Module, old: Any, new: Any) -> Any:
    """What a hook has made of an array, or of a tuple that begins with one."""
    before, after = (old[0], new[0]) if isinstance(old, tuple) and isinstance(new, (tuple, list)) else (old, new)
    if not isinstance(before, torch.Tensor) or not isinstance(after, torch.Tensor) or before.shape != after.shape:
        remedy = "Do that with rfx.pad or rfx.slice beside the call, or use rfx.apply."
        raise refused(module, "a hook that changes the shape would leave the lengths unknown", remedy)
    return new


def with_hooks(module: nn.Module, step: Step, layout: int = BATCH_FIRST) -> Step:
    """A step between the hooks of its module. They see the padded array, and what they do to its padding is undone."""
    if not has_hooks(module):
        return step

    def run(flow: Flow) -> None:
        def forward(raw: torch.Tensor) -> torch.Tensor:
            from_hooks(flow, raw, layout)
            step(flow)
            return for_hooks(flow, layout)

        from_hooks(flow, between_hooks(module, forward, for_hooks(flow, layout)), layout)

    return run


def layout_of(module: Any) -> int:
    return BATCH_FIRST if module.batch_first else TIME_FIRST


def for_hooks(flow: Flow, layout: int) -> torch.Tensor:
    if flow.time is None:
        return flow.rows()
    raw = flow.padded()
    return raw.movedim(-1, 1) if layout == CHANNELS_FIRST else raw.transpose(0, 1) if layout == TIME_FIRST else raw


def from_hooks(flow: Flow, raw: torch.Tensor, layout: int) -> None:
    if flow.time is None:
        flow.put_rows(raw)
    else:
        raw = raw.movedim(1, -1) if layout == CHANNELS_FIRST else raw.transpose(0, 1) if layout == TIME_FIRST else raw
        flow.put_padded(raw, is_finite=False)
