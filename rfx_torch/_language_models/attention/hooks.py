"""Forward hooks on the models that use "rfx", for what an attention function cannot see: arguments and caches.

Importing this imports torch's compiler.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .calls import RUNNING, Call
from .mask import NO_GRAPH, OP
from .sequences import BOUNDARIES, is_packed

#: An attribute of a model, with the handles of its hooks.
_HANDLES = "_rfx_hooks"
#: An attribute of a cache, so that its copies have it too.
_PACKED = "_rfx_holds_packed_rows"


def hook_models_that_choose_rfx() -> None:
    """Each model submits an implementation's name to this method, when it is made and when it is switched.

    torch's global hooks are no substitute: they see no keywords before a call, and slow down every module there is.
    """
    from transformers import PreTrainedModel

    choose = PreTrainedModel.get_correct_attn_implementation
    if hasattr(choose, _HANDLES):
        return

    @functools.wraps(choose)
    def choose_and_hook(model: Any, *args: Any, **kwargs: Any) -> str:
        name = choose(model, *args, **kwargs)
        for part in model.modules():
            if isinstance(part, PreTrainedModel) and part.config is model.config:
                _set_hooks(part, name == "rfx")
        return name

    setattr(choose_and_hook, _HANDLES, True)
    PreTrainedModel.get_correct_attn_implementation = choose_and_hook  # type: ignore[method-assign, assignment]


def _set_hooks(model: Any, wanted: bool) -> None:
    for handle in vars(model).pop(_HANDLES, ()):
        handle.remove()
    if wanted:
        vars(model)[_HANDLES] = (
            model.register_forward_pre_hook(_before, with_kwargs=True),
            model.register_forward_hook(_after, with_kwargs=True, always_call=True),
        )
        if not hasattr(type(model).forward, _HANDLES):
            type(model).forward = _with_hooks(type(model).forward)


def _with_hooks(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The ``forward`` of a class, for wrappers such as PEFT's that call it directly, and so run no hooks."""

    @functools.wraps(forward)
    def call(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(model, _HANDLES):
            return forward(model, *args, **kwargs)
        is_direct = not _is_running(model)
        if is_direct:
            _before(model, args, kwargs)
        try:
            output = forward(model, *args, **kwargs)
        except BaseException:
            _end_call(model)
            raise
        if is_direct:
            _after(model, args, kwargs, output)
        return output

    setattr(call, _HANDLES, True)
    return call


@torch.compiler.disable(reason=NO_GRAPH)
def _is_running(model: Any) -> bool:
    return any(call.model_id == id(model) for call in RUNNING.get())


@torch.compiler.disable(reason=NO_GRAPH)
def _before(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _end_call(model)  # a KeyboardInterrupt skips `_after`
    if not _reads_text_with_rfx(model):
        return
    given = _by_name(model, args, kwargs)
    for cache in _caches_in(given):
        if getattr(cache, _PACKED, False):
            if cache.get_seq_length():
                raise ValueError(
                    f"{OP}: the cache was filled from rows with several sequences, and new tokens would see all of "
                    "them. Fill it from a padded batch, with one sequence in each row."
                )
            delattr(cache, _PACKED)
    boundaries = {name: given[name] for name in BOUNDARIES if name in given}
    RUNNING.set((*RUNNING.get(), Call(id(model), model.config, boundaries, "attention_mask" in given)))


@torch.compiler.disable(reason=NO_GRAPH)
def _after(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    """The output is None if the model has raised."""
    call = _end_call(model)
    if call is None:
        return
    if call.divided:
        for cache in _caches_in(args, kwargs, output):
            setattr(cache, _PACKED, True)
    elif output is not None and call.boundaries and is_packed(_by_name(model, args, kwargs)):
        raise ValueError(
            f"{OP}: a row holds several sequences, but {type(model).__name__} has mixed them. Its layers do not use "
            "that attention, or do not tell it where the sequences start. Pass padded batches, not packed rows."
        )


def _end_call(model: Any) -> Call | None:
    calls = RUNNING.get()
    outer = tuple(itertools.takewhile(lambda call: call.model_id != id(model), calls))
    RUNNING.set(outer)
    return calls[len(outer)] if len(outer) < len(calls) else None


def _reads_text_with_rfx(model: Any) -> bool:
    try:
        config = model.config.get_text_config()
    except ValueError:  # it has several parts that read text, each with hooks of its own
        return False
    return hasattr(config, "vocab_size") and config._attn_implementation == "rfx"


def _by_name(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    positional = dict(zip(inspect.signature(model.forward).parameters, args)) if args else {}
    return {name: value for name, value in {**positional, **kwargs}.items() if value is not None}


def _caches_in(*groups: Any) -> list[Any]:
    from transformers import Cache

    entries = [group.values() if isinstance(group, Mapping) else group for group in groups]
    lists = [each for each in entries if not isinstance(each, torch.Tensor) and hasattr(each, "__iter__")]
    return [value for values in lists for value in values if isinstance(value, Cache)]
