"""The gradient of a scalar, by each framework's own means."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._backends import Raw, backend_of, unwrap
from ._calls import leaves_of, map_leaves

# Takes the inputs, and arrays for their float Tensors. The result is None if nothing in it is a float.
Loss = Callable[[Any, Sequence[Raw]], Raw]


def named_weights(op: str, weights: Any) -> dict[str, Raw]:
    """The arrays of a nest of weights and of models, by their path."""
    found = {}
    for path, leaf in leaves_of(list(weights) if isinstance(weights, Iterator) else weights).items():
        leaf = unwrap(getattr(leaf, "raw_tensor", leaf))
        if backend_of(leaf) is not None:
            found[path] = leaf
        elif hasattr(leaf, "trainable_variables"):
            named = enumerate(leaf.trainable_variables)
            found |= {f"{path}[{i}] ({getattr(w, 'path', w.name)})": unwrap(w) for i, w in named}
        elif hasattr(leaf, "named_parameters"):
            found |= {f"{path}.{name}": w for name, w in leaf.named_parameters()}
        else:
            raise TypeError(
                f"{op}: weights{path} is a {type(leaf).__name__}. Pass arrays, a torch module or a Keras layer."
            )
    return found


def _torch(op: str, loss: Loss, inputs: Any, raws: list[Raw], weights: list[Raw]) -> list[Raw]:
    torch = importlib.import_module("torch")
    with torch.inference_mode(False), torch.enable_grad():
        raws = [raw.detach().clone().requires_grad_() for raw in raws]
        total, sources = loss(inputs, raws), [*raws, *weights]
        live = [raw for raw in sources if raw.requires_grad]
        if not live or not getattr(total, "requires_grad", False):
            return [None] * len(sources)
        found = iter(torch.autograd.grad(total, live, allow_unused=True, retain_graph=True))  # fn may capture a graph
    gradients = [next(found) if raw.requires_grad else None for raw in sources]
    return [raw if raw is None else raw.to_dense() for raw in gradients]


def _tf(op: str, loss: Loss, inputs: Any, raws: list[Raw], weights: list[Raw]) -> list[Raw]:
    tf = importlib.import_module("tensorflow")
    raws = [tf.identity(raw) for raw in raws]  # each gets its own gradient, even if two are one array
    with tf.GradientTape() as tape:
        tape.watch([*raws, *weights])
        total = loss(inputs, raws)
    gradients = tape.gradient(total, [*raws, *weights]) if tf.is_tensor(total) else [None] * len([*raws, *weights])
    return [raw if raw is None else tf.convert_to_tensor(raw) for raw in gradients]


def _jax(op: str, loss: Loss, inputs: Any, raws: list[Raw], weights: list[Raw]) -> list[Raw]:
    jax = importlib.import_module("jax")
    if not {id(raw) for raw in weights} <= {id(leaf) for leaf in jax.tree.leaves(list(leaves_of(inputs).values()))}:
        raise ValueError(f"{op}: JAX differentiates only arguments. Pass the same weights among the inputs too.")

    def total(raws: list[Raw], traced: list[Raw]) -> Raw:
        swaps = {id(raw): tracer for raw, tracer in zip(weights, traced)}
        result = loss(map_leaves(lambda x: jax.tree.map(lambda leaf: swaps.get(id(leaf), leaf), x), inputs), raws)
        return 0.0 if result is None else result

    first, second = jax.grad(total, (0, 1))(raws, weights)
    return [*first, *second]


# Each gives the gradients of the arrays and then of the weights. None stands for zero.
AUTODIFF = {"torch": _torch, "tf": _tf, "jax": _jax}
