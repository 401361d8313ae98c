"""Forward hooks on the models that use "rfx", for what an attention function cannot see: arguments and caches.

Importing this imports torch's compiler.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import torch

from .calls import RUNNING, ModelCall
from .mask import NO_GRAPH, OP
from .sequences import BOUNDARIES, is_packed

#: An attribute of a model, with its `_Hooks`, and a mark on the functions that are wrapped here.
_HOOKS = "_rfx_hooks"
#: An attribute of a cache, so that its copies have it too.
_PACKED = "_rfx_holds_packed_rows"


def hook_models_that_choose_rfx() -> None:
    """Each model submits an implementation's name to this method, when it is made and when it is switched.

    torch's global hooks are no substitute: they see no keywords before a call, and slow down every module there is.
    """
    from transformers import PreTrainedModel

    choose = PreTrainedModel.get_correct_attn_implementation
    if hasattr(choose, _HOOKS):
        return

    @functools.wraps(choose)
    def choose_and_hook(model: Any, *args: Any, **kwargs: Any) -> str:
        name = choose(model, *args, **kwargs)
        for part in model.modules():
            if isinstance(part, PreTrainedModel) and part.config is model.config:
                _set_hooks(part, name == "rfx")
        return name

    setattr(choose_and_hook, _HOOKS, True)
    PreTrainedModel.get_correct_attn_implementation = choose_and_hook  # type: ignore[method-assign, assignment]


def _set_hooks(model: Any, wanted: bool) -> None:
    hooks = vars(model).pop(_HOOKS, None)
    for handle in () if hooks is None else hooks.handles:
        handle.remove()
    if wanted:
        vars(model)[_HOOKS] = _Hooks(model)


class _Hooks:
    """The hooks of one model. Its ``forward`` runs them too, since wrappers such as PEFT's call that directly."""

    def __init__(self, model: Any) -> None:
        self.handles = (
            model.register_forward_pre_hook(_before, with_kwargs=True),
            model.register_forward_hook(_after, with_kwargs=True, always_call=True),
        )
        self.model_class: Any = type(model)
        wrapped = self._wrap_the_class()
        for name, value in vars(model).items():  # accelerate keeps the bound method that it has replaced
            if isinstance(value, MethodType) and value.__func__ in wrapped:
                vars(model)[name] = MethodType(wrapped[value.__func__], value.__self__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._wrap_the_class()  # this may be another process

    def _wrap_the_class(self) -> dict[Any, Any]:
        """Each ``forward`` of the class and its bases, and what now stands in its place."""
        classes = [cls for cls in self.model_class.__mro__ if "forward" in vars(cls) and hasattr(cls, "config_class")]
        for cls in classes:
            if not hasattr(cls.forward, _HOOKS):
                cls.forward = _with_hooks(cls.forward)
        return {cls.forward.__wrapped__: cls.forward for cls in classes}


def _with_hooks(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, _HOOKS):
            return forward(self, *args, **kwargs)
        is_direct = _enter(self, forward, args, kwargs)
        try:
            output = forward(self, *args, **kwargs)
        except BaseException:  # a KeyboardInterrupt too, for which torch runs no hook
            _after(self, args, kwargs, None)
            raise
        if is_direct:
            _after(self, args, kwargs, output)
        return output

    setattr(call, _HOOKS, True)
    return call


@torch.compiler.disable(reason=NO_GRAPH)
def _enter(model: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this begins a call of the model. If not, a subclass may be passing on arguments that it has unpacked."""
    given = _by_name(MethodType(forward, model), args, kwargs)
    running = [call for call in RUNNING.get() if call.model_id == id(model)]
    if not running:
        _before(model, (), given)
    for call in running:
        _take_arguments(call, given)
    return not running


@torch.compiler.disable(reason=NO_GRAPH)
def _before(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _end_call(model)  # a KeyboardInterrupt skips `_after`
    if not _reads_text_with_rfx(model):
        return
    call = ModelCall(id(model), model.config, boundaries={}, has_mask=False)
    _take_arguments(call, _by_name(model.forward, args, kwargs))
    RUNNING.set((*RUNNING.get(), call))


def _take_arguments(call: ModelCall, given: Mapping[str, Any]) -> None:
    """Note what tells the sequences apart, and refuse a cache that packed rows have filled."""
    call.boundaries |= {name: given[name] for name in BOUNDARIES if name in given}
    call.has_mask |= "attention_mask" in given
    for cache in _caches_in(given):
        if getattr(cache, _PACKED, False):
            if cache.get_seq_length():
                raise ValueError(
                    f"{OP}: the cache was filled from rows with several sequences, and new tokens would see all of "
                    "them. Fill it from a padded batch, with one sequence in each row."
                )
            delattr(cache, _PACKED)


@torch.compiler.disable(reason=NO_GRAPH)
def _after(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    """The output is None if the model has raised."""
    call = _end_call(model)
    if call is None:
        return
    if call.divided:
        for cache in _caches_in(args, kwargs, output):
            setattr(cache, _PACKED, True)
    elif output is not None and call.boundaries and is_packed(_by_name(model.forward, args, kwargs)):
        raise ValueError(
            f"{OP}: a row holds several sequences, but {type(model).__name__} has mixed them. Its layers do not use "
            "that attention, or do not tell it where the sequences start. Pass padded batches, not packed rows."
        )


def _end_call(model: Any) -> ModelCall | None:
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


def _by_name(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    positional = dict(zip(inspect.signature(forward).parameters, args)) if args else {}
    return {name: value for name, value in {**positional, **kwargs}.items() if value is not None}


def _caches_in(*groups: Any) -> list[Any]:
    from transformers import Cache

    entries = [group.values() if isinstance(group, Mapping) else group for group in groups]
    lists = [each for each in entries if not isinstance(each, torch.Tensor) and hasattr(each, "__iter__")]
    return [value for values in lists for value in values if isinstance(value, Cache)]
