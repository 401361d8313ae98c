"""torch.compile for functions of Tensors and Dims."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import re
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import torch

import rfx
from rfx._frameworks import Flat, Key, Raw, Rebuilt, call, require, scope, static_shapes

from . import _hooks
from ._backend import TORCH, is_compiling

_OP = "rfx_torch.compile"
_CONSTANT = re.compile(r"(\w+\()*(L\['key'\]|G\['__import_rfx(_torch)?(_dot__|'))")
_serials = itertools.count()
Wrapped = TypeVar("Wrapped", bound=Callable[..., Any])

# An op that reads an extent from values breaks the graph of a plain torch.compile.
for _function in rfx._entry_points():
    _hooks.run_whole_after_a_break(_function)


@overload
def compile(fn: None = None, /, **options: Any) -> Callable[[Wrapped], Wrapped]: ...
@overload
def compile(fn: Wrapped, /, **options: Any) -> Wrapped: ...
def compile(fn: Any = None, /, **options: Any) -> Any:
    """`torch.compile` for a function, method or module that takes or returns Tensors and Dims.

    It also works as a decorator, and `options` go to `torch.compile`. It needs torch 2.10. A function of raw arrays
    that calls `from_padded` inside needs only plain `torch.compile`. A compiled module shares its parameters, buffers,
    hooks and training flag with the original, and has the same `state_dict` keys.

    **Arguments and results** may be Tensors, Dims, TensorDicts and Packings, alone or in tuples, lists, dicts, named
    tuples and dataclasses. Every other value follows the framework's own rules.

    - NumPy Tensors are converted, gradients pass through, and a Dim that goes in and comes out is your own object.
    - A container with Tensors is rebuilt, so changing it in place does not reach the caller.
    - Pass dynamic Dims as arguments. Using one from outside the function is a ValueError, since the graph would keep
      its lengths as constants. Static Dims may come from outside, but name those that are also passed.
    - A TensorDict's `meta` passes through, but reading it inside is a TypeError. Pass the value as an argument.

    | A change in | Compiles again |
    |---|---|
    | batch size, padded length, lengths, a capacity, `meta` | no |
    | names, dtypes, the size of a static Dim, whether a Dim has a capacity, which Dims are shared | yes |
    | a batch size or a padded length, to 0 or 1 | once for all such batches |
    | a size that follows from those, such as a number of windows, to 0 or 1 | once for each of the two |

    Sizes of 0 and 1 take more graphs if the function branches on a size, or if its first batch is empty.

    **Graph breaks** are allowed unless `fullgraph=True`. rfx's ops cause none, but torch cannot trace two operators.
    For `x + raw` with a raw torch scalar on either side, write `x + rfx.convert_to_tensor(raw)`. For `~mask` before
    torch 2.14, use `logical_not`.

    >>> import torch, rfx_torch
    >>> @rfx_torch.compile(backend="eager")  # leave out the backend for inductor
    ... def doubled(x):
    ...     return x * 2
    >>> x = rfx.from_list([torch.tensor([1, 2]), torch.tensor([3])])
    >>> doubled(x).to_list(), doubled(x).dims == x.dims
    ([[2, 4], [6]], True)
    """
    require(_OP, "torch", torch.__version__, "2.10", "call the function as it is")
    if fn is None:
        return functools.partial(compile, **options)
    if not callable(fn):
        raise TypeError(f"{_OP}: expected a function or a module, got {type(fn).__name__}.")
    inspect.signature(torch.compile).bind(fn, **options)  # a misspelt option fails here, not at the first call
    graphs: dict[Key, _Graph] = {}

    def compiled(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return fn(*args, **kwargs)
        flat = Flat(_OP, TORCH, (*args, *kwargs.values()))
        key = flat.key, tuple(kwargs)
        graph = graphs.get(key) or graphs.setdefault(key, _Graph(fn, *key, options))
        layout, arrays, others = graph(flat)
        return Rebuilt(TORCH, layout, arrays, others, flat.dims, flat.metas).values[0]

    return _twin(fn, compiled, options) if isinstance(fn, torch.nn.Module) else _named_after(fn, compiled)


def _named_after(fn: Any, wrapper: Any) -> Any:
    return functools.update_wrapper(wrapper, fn, updated=())


class _Graph:
    """The function, compiled for one key."""

    def __init__(self, fn: Any, key: Key, keywords: Sequence[str], options: dict[str, Any]) -> None:
        shapes = static_shapes(key)

        def entry(arrays: list[Raw], others: list[Any]) -> Any:
            given = Rebuilt(TORCH, key, arrays, others)
            for raw, layout in zip(arrays, key[2]):  # all axes of one Dim get one symbol
                for size, number in zip(raw.shape, layout[0]):
                    _hooks.check(size == given.dims[number]._extent)
            flat = call(_OP, TORCH, fn, given, keywords)
            return flat.key, flat.arrays, flat.others

        # torch keeps graphs, its limit on them and its guesses at dynamic shapes per code object and name.
        self._name = f"{getattr(fn, '__name__', type(fn).__name__)}_{next(_serials)}"
        code = entry.__code__.replace(co_name=self._name)
        self._entry = types.FunctionType(code, entry.__globals__, self._name, None, entry.__closure__)
        self._dynamic = [{axis for axis, size in enumerate(shape) if size is None} for shape in shapes]
        self._options = options
        self._general = True
        # Without fullgraph, torch breaks the graph at every size that depends on data. So that is tried first.
        self._whole = torch.compile(self._entry, **_with_fewer_guards({**options, "fullgraph": True}))
        self._pieces: Callable[..., Any] | None = None

    def __call__(self, flat: Flat) -> Any:
        if self._general and any([dim._extent < 2 and not dim._static for dim in flat.dims]):
            # torch compiles once for each pattern of zeros and ones, unless it is kept from looking at the extents.
            flat.arrays = [raw if raw.numel() else _with_plain_strides(raw) for raw in flat.arrays]
            try:
                with _hooks.compiling_backward_at_once():
                    return self._marked(self._whole, flat, _hooks.UNSEEN)
            except _hooks.dynamo_errors().TorchDynamoException:  # the function has to look
                self._general = False
        return self._marked(self._run, flat, _hooks.DYNAMIC)

    def _marked(self, run: Callable[..., Any], flat: Flat, mark: str) -> Any:
        marked = []
        for raw, axes in zip(flat.arrays, self._dynamic):
            if axes and mark not in raw.__dict__:
                raw.__dict__[mark] = axes
                marked.append(raw)
        outer, scope.current = scope.current, self._name
        try:
            return run(flat.arrays, flat.others)
        finally:
            scope.current = outer
            for raw in marked:
                raw.__dict__.pop(mark, None)

    def _run(self, arrays: list[Raw], others: list[Any]) -> Any:
        errors = _hooks.dynamo_errors()
        if self._pieces is None:
            try:
                return self._whole(arrays, others)
            except (errors.Unsupported, errors.UserError, errors.FailOnRecompileLimitHit) as error:
                failure = error
            if "Observed exception" in str(failure):  # the function raised: run it, to give the caller that error
                self._entry(arrays, others)
            if self._options.get("fullgraph"):
                raise failure
            self._pieces, self._general = torch.compile(self._entry, **self._options), False
        with _hooks.capturing_sizes():
            return self._pieces(arrays, others)


def _with_plain_strides(empty: Raw) -> Raw:
    """An empty array may have any strides, but a graph's guards expect those of its shape."""
    return empty.as_strided(empty.shape, [math.prod(empty.shape[axis + 1 :]) for axis in range(empty.ndim)])


def _with_fewer_guards(options: dict[str, Any]) -> dict[str, Any]:
    """Before each call, torch would check the key and hundreds of rfx's own functions, none of which ever change."""
    options, settings = dict(options), dict(options.get("options") or {})
    if options.get("mode") is not None:  # it excludes settings, so spell it out
        if settings or options.get("backend") not in (None, "inductor"):
            return options
        settings = _hooks.mode_options(options.pop("mode"), options.get("dynamic"))
    return options | {"options": {"guard_filter_fn": _needed, **settings}}


def _needed(entries: Sequence[Any]) -> list[bool]:
    guards = [entry.orig_guard for entry in entries]
    for guard in guards:
        if "___from_numpy" in guard.name:  # torch builds the guards again, and fails on its first copy of the array
            guard.obj_weakref = None
    return [not _CONSTANT.match(guard.name) for guard in guards]


def _twin(module: torch.nn.Module, compiled: Callable[..., Any], options: dict[str, Any]) -> torch.nn.Module:
    """An instance of the module's class that has the very same attributes, but calls ``compiled``."""
    members = {
        "__module__": __name__,
        "__slots__": ("_compiled",),
        "__call__": lambda self, *args, **kwargs: self._compiled(*args, **kwargs),
        "__reduce_ex__": lambda self, _: (functools.partial(compile, **options), (self._compiled.__wrapped__,)),
    }
    cls = types.new_class(type(module).__name__, (type(module),), exec_body=lambda body: body.update(members))
    twin: Any = object.__new__(cls)
    object.__setattr__(twin, "__dict__", module.__dict__)
    object.__setattr__(twin, "_compiled", _named_after(module, compiled))
    return twin
