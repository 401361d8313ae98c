"""What ``attention`` knows of a call from its Dims alone: which role each of them has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._backends import Raw
from ..._backends.dtypes import float_dtype, promote
from ..._core.call import Call
from ..._core.dim import Dim
from ..._core.frames import Frame, frame_of
from ..._core.recipes import recipe
from ..._core.site import Site, site_of
from ..._core.structure import (
    check_dims,
    check_has,
    depends_on,
    describe,
    has_padding,
    outer_first,
    union,
    volume,
    without,
)
from ..._core.tensor import Tensor, check_tensor
from ..apply.folding import spread

OP = "attention"

#: An axis as the Dims that a Tensor has for it, and as those of its padded form. Its time Dim is the last of these.
Axis = tuple[tuple[Dim, ...], tuple[Dim, ...]]


class Roles(NamedTuple):
    site: Site
    lines: tuple[Dim, ...]  # the batch Dims that tell the sequences apart
    shared: tuple[Dim, ...]  # the heads that the keys or the values have
    heads: tuple[Dim, ...]  # those, and then the heads that only the queries have
    feature: Dim
    values: tuple[Dim, ...]  # the features of the values
    queries: Frame  # over the lines and their time Dim
    keys: Frame
    dims: tuple[Dim, ...]  # of the result
    dtype: str


@recipe
def roles_of(operands: tuple[Tensor, Tensor, Tensor], feature: Any, queries: Axis, keys: Axis) -> Roles:
    q, k, v = [check_tensor(OP, name, x) for name, x in zip("qkv", operands)]
    check_has(OP, "q", q._dims, check_dims(OP, [*queries[0], feature]))
    check_has(OP, "k", k._dims, check_dims(OP, [*keys[0], feature]), "For cross-attention, pass its axis as kv_axis.")
    check_has(OP, "v", v._dims, keys[0])
    time, key_time = queries[1][-1], keys[1][-1]
    batch = check_dims(OP, union(queries[1][:-1], without(q._dims, (*queries[0], feature))))
    if key_time in batch:
        raise ValueError(f"{OP}: q has the kv_axis {describe([key_time])} too. Give that another Dim with replace_dim.")
    of_keys = union(keys[1][:-1], without(k._dims, (*keys[0], feature)))
    check_has(OP, "q", batch, of_keys, "Every Dim of k but its axis must be one of the queries'.")
    values = without(v._dims, (*keys[0], *batch))
    inside = (time, key_time, *queries[0][-1:], *keys[0][-1:])
    if has_padding((feature, *values)) or any([depends_on(dim, (*inside, feature)) for dim in batch]):
        raise ValueError(
            f"{OP}: the features {describe((feature, *without(values, [feature])))} must have no padding, and no "
            f"lengths of {describe(batch)} may vary along the axis. Pack such Dims first."
        )
    padded = [dim for dim in batch if dim._padded]
    lines = outer_first(union(queries[1][:-1], keys[1][:-1], time._deps, key_time._deps, padded))
    shared = tuple([dim for dim in without(batch, lines) if dim in k._dims or dim in v._dims])
    split = q._dims.index(feature)
    return Roles(
        site=site_of(OP, [q, k, v], (*queries[1], *keys[1])),
        lines=lines,
        shared=shared,
        heads=shared + without(batch, lines + shared),
        feature=feature,
        values=values,
        queries=frame_of((), (*lines, time)),
        keys=frame_of((), (*lines, key_time)),
        dims=check_dims(OP, q._dims[:split] + values + q._dims[split + 1 :]),
        dtype=float_dtype(OP, promote(OP, promote(OP, q._dtype, k._dtype), v._dtype), False),
    )


def folded(call: Call, x: Tensor, axes: Sequence[tuple[Dim, ...]], dtype: str) -> Raw:
    """The array with one axis for each tuple of Dims. It is broadcast over those that it lacks."""
    raw = spread(call, x, union(*axes))
    return call.backend.reshape(
        raw if x._dtype == dtype else call.backend.cast(raw, dtype), [volume(dims) for dims in axes]
    )


def in_sight(call: Call, length: Any, keys: Any, causal: bool, window: int | None, *, first: int = 0) -> Raw:
    """Whether each query may see each key: ``[length, keys]``. The first query lies at the key ``first``."""
    backend = call.backend
    queries = backend.reshape(backend.arange(length, call.device), [length, 1])
    behind = (queries + first if first else queries) - backend.arange(keys, call.device)
    if window is None:
        return behind >= 0
    near = backend.elementwise("abs", behind) < min(window, 2**31 - 1)
    return near & (behind >= 0) if causal else near
