"""A transformer block under jax.jit."""

import functools

import jax
import numpy as np
from jax import numpy as jnp

import rfx

from ..race import Rival
from .lengths import TINY, lengths_of, total_of

HEADS = 4


def _norm(x):
    return jax.nn.standardize(x, epsilon=1e-5)


def _projected(weights, x):
    """``[..., size] -> 3 x [..., heads, size / heads]``."""
    return tuple(part.reshape(*x.shape[:-1], HEADS, -1) for part in jnp.split(_norm(x) @ weights["qkv"], 3, -1))


def _fed(weights, x, read):
    x = x + read.reshape(x.shape) @ weights["out"]
    return x + jax.nn.gelu(_norm(x) @ weights["up"]) @ weights["down"]


def _by_rfx(total, weights, raw, lengths):
    x = rfx.from_padded(raw, lengths, total=total)
    _, time, feature = x.dims
    heads = [rfx.Dim(HEADS, name="head"), rfx.Dim(raw.shape[2] // HEADS, name="size")]
    q, k, v = rfx.apply(functools.partial(_projected, weights), x, in_dims=[feature], out_dims=[heads] * 3)
    read = rfx.attention(q, k, v, axis=time, feature=heads[1])
    y = rfx.apply(functools.partial(_fed, weights), (x, read), in_dims=([feature], heads), out_dims=[feature])
    return rfx.reduce_sum(y * y, axis=y.dims).raw_tensor


def _by_hand(weights, x, lengths):
    valid = jnp.arange(x.shape[1]) < lengths[:, None]
    x = jnp.where(valid[..., None], x, 0)
    y = _fed(weights, x, jax.nn.dot_product_attention(*_projected(weights, x), mask=valid[:, None, None]))
    return jnp.square(jnp.where(valid[..., None], y, 0)).sum()


def rivals(workload: str) -> list[Rival]:
    count, width, size = (4, 50, 64) if workload == TINY else (12, 300, 192)
    random, lengths = np.random.default_rng(0), lengths_of(workload, count, width).astype(np.int32)
    shapes = {"qkv": (size, 3 * size), "out": (size, size), "up": (size, 4 * size), "down": (4 * size, size)}
    weights = {name: random.normal(0, shape[0] ** -0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    x = np.where((np.arange(width) < lengths[:, None])[..., None], random.normal(size=(count, width, size)), np.nan)
    arguments = jax.device_put((weights, x.astype(np.float32), lengths))

    def step(jitted):
        loss, gradients = jax.block_until_ready(jitted(*arguments))
        return [np.asarray(loss), np.asarray(gradients["qkv"])]

    losses = {"rfx": functools.partial(_by_rfx, total_of(lengths)), "hand": _by_hand}
    return [
        Rival(side, side, functools.partial(step, jax.jit(jax.value_and_grad(loss))), tolerance=1e-3)
        for side, loss in losses.items()
    ]
