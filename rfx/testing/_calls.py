"""Calling the function under test, and the nests that go in and come out."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._backends import backend_of
from .._core.dim import Dim
from .._core.structure import describe, has_padding, union
from .._core.tensor import Tensor
from .._core.tensor_dict import TensorDict


def matches(dim: Dim, other: Dim | None) -> bool:
    return other is not None and (dim == other or (dim._name is not None and dim._name == other._name))


def has_dim(x: Any, batch: Dim | None) -> bool:
    return isinstance(x, Tensor) and any(matches(dim, batch) for dim in x._dims)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, TensorDict):
        return TensorDict({key: function(x) for key, x in tree.items()}, meta=tree.meta)
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, x) for key, x in tree.items()}
    if isinstance(tree, (list, tuple)):
        return getattr(tree, "_make", type(tree))([map_leaves(function, x) for x in tree])
    return function(tree)


def leaves_of(tree: Any, path: str = "") -> dict[str, Any]:
    if not isinstance(tree, (Mapping, list, tuple)):
        return {path: tree}
    items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {at: leaf for key, x in items for at, leaf in leaves_of(x, f"{path}[{key!r}]").items()}


def results_of(op: str, tree: Any) -> dict[str, Any]:
    """The leaves of a result by their path, with a Dim as its sizes."""
    leaves = leaves_of(tree)
    if any(backend_of(x) and len(x.shape) for x in leaves.values()):
        raise TypeError(f"{op}: fn returned a raw array, whose padding is unknown. Wrap it with convert_to_tensor.")
    return {path: x.get_size_tensor() if isinstance(x, Dim) else x for path, x in leaves.items()}


def input_dims(op: str, inputs: Any) -> tuple[Dim, ...]:
    leaves = leaves_of(inputs).values()
    if not any(isinstance(x, Tensor) for x in leaves):
        raise TypeError(f"{op}: the inputs hold no rfx.Tensor. Wrap arrays with from_padded or convert_to_tensor.")
    return union(*[x._dims for x in leaves if isinstance(x, Tensor)])


def call(op: str, fn: Callable[..., Any], inputs: Any, case: str) -> Any:
    args, kwargs = (inputs if isinstance(inputs, (list, tuple)) else [inputs]), {}
    if isinstance(inputs, Mapping):
        try:
            inspect.signature(getattr(fn, "forward", fn)).bind(**inputs)  # a torch module's __call__ takes anything
            args, kwargs = [], dict(inputs)
        except TypeError:
            pass
    try:
        result = fn(*args, **kwargs)
    except Exception as error:
        error.add_note(f"{op} called fn {case}.")
        if isinstance(inputs, Mapping) and args and isinstance(error, TypeError):
            error.add_note(f"fn got the whole dict, since it does not take the keywords {list(inputs)}.")
        raise
    if result is None:
        raise TypeError(f"{op}: fn returned None, so there is nothing to compare. Return its result.")
    return result


def batch_of(op: str, dims: Sequence[Dim], batch: Dim | None, alone: bool) -> Dim | None:
    if not alone and not has_padding(dims):
        raise ValueError(f"{op}: {describe(dims)} have no padding, so only the runs alone check anything. Keep those.")
    if batch is not None:
        if not isinstance(batch, Dim) or batch not in dims or batch._deps:
            raise ValueError(f"{op}: batch must be an outermost Dim of the inputs {describe(dims)}, got {batch!r}.")
        return batch
    if not alone:
        return None
    roots = [dep for dim in dims for dep in dim._deps if not dep._deps]
    roots = [dim for dim in dims if dim._name == "batch" and not dim._deps] or roots
    if any(not matches(dim, roots[0]) for dim in roots) or not (roots or has_padding(dims)):
        raise ValueError(f"{op}: it is not clear which of {describe(dims)} counts the sequences. Pass it as batch.")
    return roots[0] if roots else None
