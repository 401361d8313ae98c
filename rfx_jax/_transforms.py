"""jit and grad for functions of Tensors and Dims.

A Tensor is no pytree of its own, since two of them would then lose the Dims that they share. JAX takes a nest apart
by its own rules, and all leaves that are rfx's cross together.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax
from jax import numpy as jnp

from rfx import Dim, Tensor
from rfx._frameworks import Flat, Key, Raw, Rebuilt, describe, may_hold_dims, scope

from ._backend import JAX
from ._check import FAILED

P = ParamSpec("P")
R = TypeVar("R")
_OP = "rfx_jax.jit"
_serials = itertools.count()


@jax.tree_util.register_pytree_node_class
class _Slot:
    """Stands for a leaf of rfx's. The first in a nest has the key and the arrays of them all."""

    def __init__(self, key: Key = (), parts: Sequence[Any] = ()) -> None:
        self.key, self.parts = key, parts

    def tree_flatten(self) -> tuple[Sequence[Any], Key]:
        return self.parts, self.key

    @classmethod
    def tree_unflatten(cls, key: Key, parts: Sequence[Any]) -> _Slot:
        return cls(key, parts)

    def __hash__(self) -> int:
        raise TypeError(f"{_OP}: Tensors and Dims cannot be static arguments. Pass them as ordinary ones.")


def _is_slot(value: Any) -> bool:
    return type(value) is _Slot


def _split(nest: Any, is_leaf: Any = None) -> tuple[list[Any], list[int], Callable[[Sequence[Any]], Any]]:
    """All leaves, the places of rfx's among them, and a function that gives the nest with others in those places."""
    leaves, tree = jax.tree.flatten(nest, is_leaf)
    places = [i for i, leaf in enumerate(leaves) if (is_leaf or may_hold_dims)(leaf)]

    def replaced(values: Sequence[Any]) -> Any:
        new = dict(zip(places, values))
        return jax.tree.unflatten(tree, [new.get(i, leaf) for i, leaf in enumerate(leaves)])

    return leaves, places, replaced


def _packed(nest: Any, known: Sequence[Dim] | None = None) -> tuple[Any, Flat]:
    leaves, places, replaced = _split(nest)
    flat = Flat(_OP, JAX, [leaves[i] for i in places], known)
    return replaced([_Slot(flat.key, (flat.arrays, flat.others)), *[_Slot()] * len(places)]), flat


def _unpacked(nest: Any, *outside: Any) -> tuple[Any, Sequence[Dim]]:
    leaves, places, replaced = _split(nest, _is_slot)
    if not places:
        return nest, ()
    first = leaves[places[0]]
    rebuilt = Rebuilt(JAX, first.key, first.parts[0], first.parts[1], *outside)
    return replaced(rebuilt.values), rebuilt.dims


@overload
def jit(fn: Callable[P, R], /, **options: Any) -> Callable[P, R]: ...
@overload
def jit(fn: None = None, /, **options: Any) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def jit(fn: Any = None, /, **options: Any) -> Any:
    """`jax.jit` for a function that takes or returns Tensors, Dims, TensorDicts and Packings, in any pytree.

    A Tensor is not a pytree itself, since Tensors that JAX took apart one by one would no longer share their Dims. A
    function of raw arrays that calls `from_padded` inside needs only JAX's own transformations, and that is the way to
    use `vmap`, `jvp` and `scan`.

    It also works as a decorator, and `options` go to `jax.jit`. Arguments and results follow the rules of
    `rfx_torch.compile`, and these:

    - It compiles once for each shape, whatever the lengths. Limit the shapes with `pad_to_multiple`, or have only one
      with `RowPacker` and `collate_rows`.
    - No shape may depend on values, so an op such as `pack_padded` needs a `capacity`.
    - An argument with a Tensor or a Dim in it can be neither static nor donated. To shard one, move it with
      `Tensor.to`.
    - A Python number that is not static becomes a 32-bit array inside, and so promotes a narrower Tensor.
    - On one CPU device, a failed check of values is a ValueError.

    >>> import rfx_jax
    >>> @rfx_jax.jit
    ... def doubled(x):
    ...     return x * 2
    >>> x = rfx.from_list([[1, 2], [3]])
    >>> doubled(x).to_list(), doubled(x).dims == x.dims
    ([[2, 4], [6]], True)
    """
    if fn is None:
        return functools.partial(jit, **options)
    if not callable(fn):
        raise TypeError(f"{_OP}: expected a function, got {type(fn).__name__}.")

    @functools.wraps(fn, updated=())
    def inside(*args: Any, **kwargs: Any) -> Any:
        _check_donated(fn, args, kwargs, options)
        outer, scope.current = scope.current, f"jax_{next(_serials)}"
        try:
            (args, kwargs), dims = _unpacked((args, kwargs))
            return _packed(fn(*args, **kwargs), dims)[0]
        finally:
            scope.current = outer

    compiled = jax.jit(inside, **options)

    @functools.wraps(fn, updated=())
    def outside(*args: Any, **kwargs: Any) -> Any:
        (args, kwargs), flat = _packed((args, kwargs))
        try:
            result = compiled(*args, **kwargs)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if FAILED not in str(error):
                raise
            raise ValueError(str(error).partition(FAILED)[2]) from None
        return _unpacked(result, flat.dims, flat.metas, _OP)[0]

    return outside


def _check_donated(fn: Any, args: Sequence[Any], kwargs: dict[str, Any], options: dict[str, Any]) -> None:
    """Donating a Tensor would take the lengths from Dims that are still in use."""
    donated = jax.tree.leaves([options.get("donate_argnums"), options.get("donate_argnames")])
    names = list(inspect.signature(fn).parameters) if donated else []
    given = [({i, i - len(args), *names[i : i + 1]}, value) for i, value in enumerate(args)]
    given += [({name, names.index(name) if name in names else None}, value) for name, value in kwargs.items()]
    if any(aliases & set(donated) and _split(value, _is_slot)[1] for aliases, value in given):
        raise TypeError(f"{_OP}: an argument with Tensors or Dims cannot be donated. Donate only plain arrays.")


def _opened(op: str, nest: Any) -> tuple[Any, Callable[..., Any]]:
    """A nest as its plain leaves and its Tensors' floats; and the way back, over the very same Dims."""
    leaves, places, replaced = _split(nest)
    flat = Flat(op, JAX, [leaves[i] for i in places], keep_dims=True)
    floats = {i: raw for i, raw in enumerate(flat.arrays) if jnp.issubdtype(raw.dtype, jnp.inexact)}

    def closed(opened: Any, others: Callable[[Raw], Raw] = lambda raw: raw) -> Any:
        arrays = [opened[1][i] if i in floats else others(raw) for i, raw in enumerate(flat.arrays)]
        values = Rebuilt(JAX, flat.key, arrays, flat.others, flat.dims, flat.metas).values
        return _split(opened[0], _is_slot)[2](values)

    return (replaced([_Slot()] * len(places)), floats), closed


def _differentiated(op: str, fn: Any, argnums: int | Sequence[int], has_aux: bool, options: dict[str, Any]) -> Any:
    if not callable(fn):
        raise TypeError(f"{op}: expected a function, got {type(fn).__name__}.")
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(fn, updated=())
    def both(*args: Any, **kwargs: Any) -> Any:
        if len({i % len(args) for i in numbers if -len(args) <= i < len(args)}) < len(numbers):
            raise TypeError(f"{op}: argnums={argnums} must name each of {len(args)} positional arguments at most once.")
        (primals, closed), close_result = _opened(op, tuple([args[i] for i in numbers])), []
        if not jax.tree.leaves(primals):
            raise TypeError(f"{op}: argnums={argnums} names no floats to differentiate by. Name another argument.")

        def inside(primals: Any) -> Any:
            given = dict(zip([i % len(args) for i in numbers], closed(primals)))
            result = fn(*[given.get(i, value) for i, value in enumerate(args)], **kwargs)
            if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
                raise TypeError(f"{op}: with has_aux, fn must return the loss and one more value, as a pair.")
            loss = result[0] if has_aux else result
            if isinstance(loss, Tensor) and loss.dims:
                raise TypeError(f"{op}: the loss has the Dims {describe(loss.dims)}. Reduce it to a scalar.")
            opened, close = _opened(op, result)
            close_result.append(close)
            return (loss.raw_tensor if isinstance(loss, Tensor) else loss), opened

        (_, result), gradients = jax.value_and_grad(inside, has_aux=True, **options)(primals)
        gradients = closed(gradients, jnp.zeros_like)
        return close_result[0](result), gradients[0] if isinstance(argnums, int) else gradients

    return both


def value_and_grad(
    fn: Callable[P, R], argnums: int | Sequence[int] = 0, has_aux: bool = False, **options: Any
) -> Callable[P, tuple[R, Any]]:
    """`jax.value_and_grad` for a function of Tensors and Dims, whose loss is a scalar Tensor or array.

    A gradient has the structure and the Dims of its argument. It is zero in padding, and for a Tensor of integers or
    bools. `options` go to JAX.

    >>> import rfx_jax
    >>> x = rfx.from_list([[1.0, 2.0], [3.0]])
    >>> loss, gradient = rfx_jax.value_and_grad(lambda x: rfx.reduce_sum(x * x, axis=x.dims))(x)
    >>> float(loss), gradient.to_list()
    (14.0, [[2.0, 4.0], [6.0]])
    """
    return _differentiated("rfx_jax.value_and_grad", fn, argnums, has_aux, options)


def grad(
    fn: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, **options: Any
) -> Callable[P, Any]:
    """`jax.grad` for a function of Tensors and Dims: as `value_and_grad`, but without the loss.

    >>> import rfx_jax
    >>> rfx_jax.grad(lambda x: rfx.reduce_mean(x, axis=x.dims))(rfx.from_list([[1.0, 2.0, 3.0], [4.0]])).to_list()
    [[0.25, 0.25, 0.25], [0.25]]
    """
    both = _differentiated("rfx_jax.grad", fn, argnums, has_aux, options)

    @functools.wraps(fn, updated=())
    def gradient(*args: P.args, **kwargs: P.kwargs) -> Any:
        result, gradients = both(*args, **kwargs)
        return (gradients, result[1]) if has_aux else gradients

    return gradient
