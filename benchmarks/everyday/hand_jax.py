"""The everyday calls in hand-written jax.numpy, for ``jax.jit``, on the terms of the torch idioms."""

from functools import cached_property
from types import SimpleNamespace

import jax
from jax import numpy as jnp

from .inputs import EPSILON, Inputs


class Prepared:
    """What a hand-written model makes once a batch. Each part is made when an idiom first needs it."""

    def __init__(self, raw: SimpleNamespace, inputs: Inputs):
        vars(self).update(vars(raw))
        self.inputs, (self.count, self.width, self.features) = inputs, raw.x.shape
        self.steps, self.lines = jnp.arange(self.width), jnp.arange(self.count)
        self.flat, self.mask = raw.x.reshape(-1, self.features), self.steps < raw.lengths[:, None]
        self.keep, self.starts_of_rows = self.mask[..., None], jnp.cumsum(raw.lengths) - raw.lengths
        self.divisor = raw.lengths[:, None].astype(raw.x.dtype)

    def owners(self, size):
        return jnp.repeat(self.lines, self.lengths, total_repeat_length=size)

    def by_repeat(self, size):
        """Each packed row's place in the flat batch."""
        owners = self.owners(size)
        return owners * self.width + jnp.arange(size) - self.starts_of_rows[owners]

    def by_nonzero(self, size):
        return jnp.flatnonzero(self.mask, size=size)

    @cached_property
    def shares(self):
        """[B, 1, T]: the weights of a mean."""
        return (self.mask / self.divisor)[:, None]


def linear(rows, weight, offset):
    return rows @ weight + offset


def _rows(x, index):
    """Each sequence's rows at its own indices."""
    return x[jnp.arange(len(x))[:, None], index]


def _with_either_index(run):
    return {
        "repeat": lambda b: run(b, b.by_repeat),
        "nonzero": lambda b: run(b, b.by_nonzero),
    }


def _pack_dict(b, index):
    index = index(b.inputs.rows)
    return b.flat[index], b.labels.reshape(-1)[index]


def _scatter_by_gather(b):
    index = jnp.cumsum(b.chosen.reshape(-1)).reshape(b.chosen.shape) - 1
    return jnp.where(b.chosen[..., None], b.updates[index], b.x)


def _softmax_by_hand(masked):
    powers = jnp.exp(masked - jax.lax.stop_gradient(masked.max(1, keepdims=True)))
    return powers / powers.sum(1, keepdims=True)


def _normalise_by_sums(b):
    centred = jnp.where(b.keep, b.x - jnp.sum(b.x, 1, where=b.keep, keepdims=True) / b.divisor[..., None], 0)
    return centred * jax.lax.rsqrt(jnp.sum(centred**2, 1, keepdims=True) / b.divisor[..., None] + EPSILON)


def _normalise_by_matmul(b):
    centred = (b.x - b.shares @ b.x) * b.keep
    return centred * jax.lax.rsqrt(b.shares @ centred**2 + EPSILON)


def _sliced(rows):
    return lambda b: (rows(b, b.inputs.window), jnp.minimum(b.lengths - b.starts, b.inputs.window))


def _concat_by_gather(b):
    steps, lengths = jnp.arange(b.width + b.suffix.shape[1]), b.lengths[:, None]
    index = jnp.where(steps < lengths, steps, steps - lengths + b.width)
    return _rows(jnp.concatenate([b.x, b.suffix], 1), index), b.lengths + b.suffix_lengths


def _concat_by_update(b):
    update = jax.vmap(lambda row, suffix, length: jax.lax.dynamic_update_slice_in_dim(row, suffix, length, 0))
    return update(jnp.concatenate([b.x, b.suffix], 1), b.suffix, b.lengths), b.lengths + b.suffix_lengths


_SOFTMAX = {
    "softmax(where=)": lambda b: jax.nn.softmax(b.x, 1, where=b.keep),
    "where, exp and sum": lambda b: _softmax_by_hand(jnp.where(b.keep, b.x, -jnp.inf)),
}
IDIOMS = {
    "Packing and offsets": _with_either_index(
        lambda b, index: (jnp.pad(jnp.cumsum(b.lengths), (1, 0)), index(b.inputs.rows) % b.width)
    ),
    "Packing.pack": _with_either_index(lambda b, index: b.flat[index(b.inputs.rows)]),
    "Packing.pad": {
        "gather": lambda b: jnp.where(b.keep, b.packed[b.starts_of_rows[:, None] + b.steps], 0),
        "scatter": lambda b: jnp.zeros_like(b.flat).at[b.by_repeat(len(b.packed))].set(b.packed).reshape(b.x.shape),
    },
    "Packing.reduce": {
        "segment_sum": lambda b: jax.ops.segment_sum(b.packed, b.owners(len(b.packed)), b.count, True) / b.divisor
    },
    "pack a dict": _with_either_index(_pack_dict),
    "pack with a capacity": _with_either_index(lambda b, index: b.flat[index(b.inputs.capacity)]),
    "scatter over a Tensor": {
        "gather": _scatter_by_gather,
        "scatter": lambda b: b.x.at[jnp.nonzero(b.chosen, size=len(b.updates))].set(b.updates),
    },
    "gather + backward": {
        "indexing": lambda b: _rows(b.x, b.indices),
        "take_along_axis": lambda b: jnp.take_along_axis(b.x, b.indices[..., None], 1),
    },
    "clip + backward": {"clip": lambda b: jnp.clip(b.x, -1, 1)},
    "multiply + backward": {"raw op": lambda b: b.x * b.other},
    "copy_masked": {"where": lambda b: jnp.where(b.keep, b.x, 0), "multiply": lambda b: b.x * b.keep},
    "mean over time": {
        "mean(where=)": lambda b: jnp.mean(b.x, 1, where=b.keep),
        "multiply, sum": lambda b: (b.x * b.keep).sum(1) / b.divisor,
        "matmul": lambda b: (b.shares @ b.x)[:, 0],
    },
    "max over time": {"max(where=)": lambda b: jnp.max(b.x, 1, where=b.keep, initial=-jnp.inf)},
    "softmax over time": _SOFTMAX,
    "softmax + backward": _SOFTMAX,
    "normalise + backward": {"masked sums": _normalise_by_sums, "matmul": _normalise_by_matmul},
    "last": {"indexing": lambda b: b.x[b.lines, b.lengths - 1]},
    "reverse": {"indexing": lambda b: _rows(b.x, b.lengths[:, None] - 1 - b.steps)},
    "shift": {
        "pad": lambda b: jnp.pad(b.x[:, :-1], [(0, 0), (1, 0), (0, 0)]),
        "roll": lambda b: jnp.where(b.steps[:, None] > 0, jnp.roll(b.x, 1, 1), 0),
    },
    "slice": {
        "indexing": _sliced(lambda b, size: _rows(b.x, b.starts[:, None] + jnp.arange(size))),
        "dynamic_slice": _sliced(
            lambda b, size: jax.vmap(lambda row, start: jax.lax.dynamic_slice_in_dim(row, start, size))(b.x, b.starts)
        ),
    },
    "concat": {"concat, gather": _concat_by_gather, "concat, update": _concat_by_update},
    "feature log_softmax": {"raw op": lambda b: jax.nn.log_softmax(b.x)},
    "apply a Linear": {"raw op": lambda b: linear(b.x, b.weight, b.offset)},
    "add a bias": {"raw op": lambda b: b.x + b.bias},
}
