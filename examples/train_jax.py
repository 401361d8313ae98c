"""Train a small language model with JAX on packed rows, with one compilation for the whole run:

    python examples/train_jax.py

Sequences of any length lie end to end in rows of one shape, so XLA never sees another. The text is Python's own manual.
"""

from __future__ import annotations

import itertools
import math
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

import rfx
import rfx_jax
from rfx.data import RowPacker, Source, collate_rows

ROWS, LENGTH = 8, 128
BYTE, PLACE = rfx.Dim(256, name="byte"), rfx.Dim(LENGTH, name="place")
MODEL, HIDDEN = rfx.Dim(64, name="model"), rfx.Dim(128, name="hidden")
SHAPES = {
    "bytes": (BYTE, MODEL),
    "places": (PLACE, MODEL),
    "query": (MODEL, HIDDEN),
    "key": (MODEL, HIDDEN),
    "up": (MODEL, HIDDEN),
    "down": (HIDDEN, MODEL),
    "out": (MODEL, BYTE),
}
Arrays = dict[str, Any]


def lines() -> list[Arrays]:
    texts = dict.fromkeys(line.strip().encode() for topic in topics.values() for line in topic.splitlines())
    return [{"bytes": list(text[:-1]), "labels": list(text[1:])} for text in texts if len(text) > 1]


def initial_weights() -> Arrays:
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.1, [dim.dimension for dim in dims]).astype("f") for name, dims in SHAPES.items()}


def loss(weights: Arrays, batch: rfx.TensorDict) -> rfx.Tensor:
    """The mean cross-entropy of the next byte, after one layer of attention and one of features."""
    w = {name: rfx.convert_to_tensor(raw, dims=SHAPES[name]) for name, raw in weights.items()}
    segments, position = batch["segment_ids"], batch["bytes"].dim("position")
    earlier = rfx.Dim(position.dimension, name="earlier")

    def as_earlier(x: rfx.Tensor) -> rfx.Tensor:
        return rfx.replace_dim(x, in_dim=position, out_dim=earlier)[0]

    def pairs(x: rfx.Tensor, op: Any) -> rfx.Tensor:
        return rfx.combine(x, op, as_earlier(x), allow_broadcast_all_sources=True)

    x = rfx.gather(w["bytes"], indices=batch["bytes"], axis=BYTE)
    x = x + rfx.gather(w["places"], indices=batch["position_ids"], axis=PLACE)
    query, key = rfx.matmul(x, w["query"], reduce=MODEL), rfx.matmul(x, w["key"], reduce=MODEL)
    scores = rfx.matmul(query, as_earlier(key), reduce=HIDDEN) / math.sqrt(HIDDEN.get_dim_value())
    visible = pairs(segments, "==") & pairs(batch["position_ids"], ">=")  # its own sequence, up to itself
    x = x + rfx.matmul(rfx.softmax(rfx.where(visible, scores, -math.inf), axis=earlier), as_earlier(x), reduce=earlier)
    x = x + rfx.matmul(rfx.maximum(rfx.matmul(x, w["up"], reduce=MODEL), 0), w["down"], reduce=HIDDEN)
    logs = rfx.log_softmax(rfx.matmul(x, w["out"], reduce=MODEL), axis=BYTE)
    logs = rfx.gather(logs, indices=batch["labels"], axis=BYTE)
    real, tokens = rfx.masked_select(logs, mask=segments > 0, dims=segments.dims, capacity=ROWS * LENGTH)
    return -rfx.reduce_mean(real, axis=tokens)


@rfx_jax.jit(donate_argnums=(0, 1))
def step(weights: Arrays, squares: Arrays, batch: rfx.TensorDict) -> tuple[Arrays, Arrays, rfx.Tensor]:
    """One step of RMSProp."""
    value, gradients = rfx_jax.value_and_grad(loss)(weights, batch)
    squares = jax.tree.map(lambda s, g: 0.9 * s + 0.1 * g * g, squares, gradients)
    return (
        jax.tree.map(lambda w, s, g: w - 3e-3 * g / (jnp.sqrt(s) + 1e-8), weights, squares, gradients),
        squares,
        value,
    )


def main(steps: int = 300) -> list[float]:
    pipeline = RowPacker(Source(lines(), shuffle=True), length=LENGTH, rows=ROWS, overlong="split")
    weights = initial_weights()
    weights, squares = jax.device_put((weights, jax.tree.map(np.zeros_like, weights)))
    losses = []
    for number, samples in enumerate(itertools.islice(pipeline, steps)):
        weights, squares, value = step(weights, squares, collate_rows(samples, length=LENGTH, rows=ROWS))
        losses.append(float(value))
        if number % 50 == 0:
            print(f"step {number:3}: {len(samples)} sequences, loss {losses[-1]:.2f}")
    return losses


if __name__ == "__main__":
    main()
