"""``attention`` by one call of the kernel on padded arrays, with a mask."""

from __future__ import annotations

import math

from ..._backends import Raw
from ..._backends.dtypes import FLOAT_MAX
from ..._backends.protocol import Attending
from ..._core.call import Call
from ..._core.dim import Dim
from ..._core.padding import masked
from ..._core.structure import check_has, describe, extents, volume, without
from ..._core.tensor import Tensor
from ..carry import resize
from ..shape.dims import check_same_sizes
from .roles import OP, Roles, folded, in_sight


def on_padded(call: Call, roles: Roles, operands: list[Tensor], bias: Tensor | None, how: Attending) -> Tensor:
    """The operands have zeros in their padding. The result has finite values there, and passes a gradient."""
    backend, (q, k, v), dtype = call.backend, operands, roles.dtype
    time, key_time = roles.queries.dims[-1], roles.keys.dims[-1]
    arrays = [
        folded(call, q, [roles.lines, roles.heads, (time,), (roles.feature,)], dtype),
        folded(call, k, [roles.lines, roles.shared, (key_time,), (roles.feature,)], dtype),
        folded(call, v, [roles.lines, roles.shared, (key_time,), roles.values], dtype),
    ]
    if how.window is None and bias is None:  # a softmax needs a key, so an empty sequence shows its first zeros
        mask = None
        if key_time._padded and not how.causal:  # or else no valid query sees padding
            first = backend.arange(key_time._extent, call.device) < 1
            mask = backend.elementwise("or_", _seen(call, roles, None, how), first)
        raw = backend._attention(arrays[0], arrays[1], arrays[2], mask, how)
    else:
        added = None if bias is None else _bias(call, roles, bias)
        seen = _seen(call, roles, added, how)
        has_keys = backend.reduce("max", backend.cast(seen, "uint8"), 3, 0) >= 1
        has_keys = backend.reshape(has_keys, [*backend.shape(has_keys), 1])
        mask = backend.elementwise("or_", seen, backend.elementwise("invert", has_keys))
        mask = mask if added is None else backend.where(mask, backend.where(seen, added, None), -math.inf)
        raw = backend._attention(arrays[0], arrays[1], arrays[2], mask, Attending(how.scale, dropout=how.dropout))
        raw = backend.where(has_keys, raw, None)
    dims = (*roles.lines, *roles.heads, time, *roles.values)
    return call.tensor(backend.reshape(raw, extents(dims)), dims, backend.dtype(raw))


def _seen(call: Call, roles: Roles, added: Raw, how: Attending) -> Raw:
    """Whether a query sees a key, to be broadcast to the scores."""
    backend, time, (*lines, key_time) = call.backend, roles.queries.dims[-1], roles.keys.dims
    valid = call.valid((*lines, key_time)) if key_time._padded else None
    if valid is None:
        seen = backend.full([1, 1, 1, key_time._extent], True, "bool", call.device)
    else:
        seen = backend.reshape(call.expand(valid, (*lines, key_time)), [volume(lines), 1, 1, key_time._extent])
    if how.causal or how.window is not None:
        seen = seen & in_sight(call, time._extent, key_time._extent, how.causal, how.window)
    return seen if added is None else seen & backend.elementwise("ne", added, -math.inf)


def _bias(call: Call, roles: Roles, bias: Tensor) -> Raw:
    """To be broadcast to the scores. In self-attention, its axis for the keys may be a copy of the time Dim."""
    if bias._dtype not in FLOAT_MAX:
        raise TypeError(f"{OP}: bias must hold floats, got {bias._dtype}. For a mask, pass rfx.where(mask, 0, -inf).")
    time, key_time = roles.queries.dims[-1], roles.keys.dims[-1]
    rows: tuple[Dim, ...] = (time,)
    columns, others = key_time, without(bias._dims, (*roles.lines, *roles.heads, time, key_time))
    if time == key_time and len(others) == 1:
        columns = others[0]
        remedy = f"A Dim of the bias that q lacks stands for the keys, so it needs the sizes of {describe([time])}."
        check_same_sizes(OP, columns, time, remedy)
    else:
        check_has(OP, "q", (*roles.lines, *roles.heads, time), others, "The bias takes the Dims of the scores.")
        rows = () if time == key_time else rows
    axes = [dims if without(dims, bias._dims) != dims else () for dims in (roles.lines, roles.heads, rows, (columns,))]
    raw = folded(call, masked(OP, bias, None), axes, roles.dtype)
    return resize(call, raw, [columns] * 4, 3, key_time._extent) if len(axes[3]) and columns != key_time else raw
