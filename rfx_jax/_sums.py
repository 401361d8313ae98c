"""Sums by an index that keep their digits in 32 bits, however many rows meet.

XLA adds one row after the other, and by default JAX has no wider floats. So a result that gets many rows has further
slots after the last result, among which its rows are dealt. Adding those up is the same problem again, with fewer rows.
"""

from __future__ import annotations

import jax
import numpy as np
from jax import numpy as jnp

from rfx._frameworks import Raw

_PER_SLOT = 256  # rows, on average
_GOLDEN = np.uint32(2654435761)  # multiples of it are spread evenly, so no period of an index meets a single slot


def _dealt(index: Raw, size: int) -> tuple[Raw, Raw]:
    """Each row's slot, and the result that each further slot belongs to. What has none gets an index past the end."""
    inside, spare = index < size, len(index) // _PER_SLOT
    counts = jnp.zeros(size, index.dtype).at[index].add(1, mode="drop")
    further = jnp.maximum(counts - 1, 0) // _PER_SLOT
    ends = jnp.cumsum(further)
    scrambled = ((jnp.arange(len(index), dtype=np.uint32) * _GOLDEN) >> 8).astype(index.dtype)
    lane = scrambled % (further.at[index].get(mode="clip") + 1)
    slots = jnp.where(lane == 0, index, size + ends.at[index].get(mode="clip") - lane)
    owners = jnp.cumsum(jnp.zeros(spare, index.dtype).at[ends].add(1, mode="drop"))
    return jnp.where(inside, slots, size + spare), owners


@jax.jit
def add_rows(start: Raw, rows: Raw, index: Raw) -> Raw:
    """``start`` with each row added to the one that its index names. One past the end names none."""
    if len(index) <= _PER_SLOT:
        return start.at[index].add(rows, mode="drop")
    size = len(start)
    slots, owners = _dealt(index, size)
    sums = jnp.pad(start, [(0, len(owners)), (0, 0)]).at[slots].add(rows, mode="drop")
    return add_rows(sums[:size], sums[size:], owners)


@jax.custom_jvp
def take_rows(rows: Raw, index: Raw) -> Raw:
    """``rows[index]``, whose gradient is added up as by ``add_rows``. An index past the end gives zero."""
    return rows.at[index].get(mode="fill", fill_value=0)


@take_rows.defjvp
def _(primals: tuple[Raw, Raw], tangents: tuple[Raw, Raw]) -> tuple[Raw, Raw]:
    return take_rows(*primals), _taken_from_slots(tangents[0], primals[1])


@jax.jit
def _taken_from_slots(rows: Raw, index: Raw) -> Raw:
    if len(index) > _PER_SLOT:
        index, owners = _dealt(index, len(rows))
        rows = jnp.concatenate([rows, _taken_from_slots(rows, owners)])
    return rows.at[index].get(mode="fill", fill_value=0)
