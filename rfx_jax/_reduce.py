"""Reductions of floats for XLA on the CPU, which hands a large one to a library.

That library's max and min drop NaN, so a sum of the absolute values looks for one. Nor can it fuse with the mask
before it: the whole masked array would be written out and read again. Combining the array's eighths first is
elementwise, so that does fuse, and an eighth is left to reduce.
"""

from __future__ import annotations

import functools
import math

import jax
from jax import lax
from jax import numpy as jnp

from rfx._frameworks import Raw

_PARTS = 8
_LARGE, _RUN = 2**18, 64  # the values of an array that outgrows the cache, and those in a row that are worth a loop
_PAIRWISE = {"sum": lax.add, "max": lax.max, "min": lax.min}


def _whole(op: str, raw: Raw, axis: int) -> Raw:
    if op == "sum":
        return raw.sum(axis)
    return jnp.where(jnp.isnan(jnp.abs(raw).sum(axis)), math.nan, getattr(jnp, op)(raw, axis))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 2))
@functools.partial(jax.jit, static_argnums=(0, 2))
def reduce(op: str, raw: Raw, axis: int) -> Raw:
    size = raw.shape[axis] // _PARTS
    if raw.size < _LARGE or size * math.prod(raw.shape[axis + 1 :]) < _RUN:
        return _whole(op, raw, axis)
    *parts, rest = jnp.split(raw, [size * i for i in range(1, _PARTS + 1)], axis)
    folded = functools.reduce(_PAIRWISE[op], parts)
    result = _whole(op, jnp.where(folded != folded, math.nan, folded), axis)  # or the library would take the parts too
    return _PAIRWISE[op](result, _whole(op, rest, axis)) if rest.size else result


@reduce.defjvp
def _(op: str, axis: int, primals: tuple[Raw], tangents: tuple[Raw]) -> tuple[Raw, Raw]:
    """All ties share a gradient equally, whichever parts they are in."""
    (raw,), (tangent,) = primals, tangents
    result = reduce(op, raw, axis)
    if op == "sum":
        return result, tangent.sum(axis)
    ties = (raw == jnp.expand_dims(result, axis)) | (raw != raw)
    return result, jnp.where(ties, tangent, 0).sum(axis) / ties.sum(axis).astype(result.dtype)
