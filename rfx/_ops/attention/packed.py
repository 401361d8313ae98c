"""``attention`` on packed rows: by a kernel for those, or on the host by one call for each sequence."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ..._backends import Raw
from ..._backends.protocol import Attending
from ..._core.call import Call
from ..._core.padding import drop_padding_gradient, masked
from ..._core.structure import extents, volume
from ..._core.tensor import Tensor
from ..packing.packing import Packing
from .roles import OP, Roles, folded, in_sight

# Each run takes a few calls of the framework, forward and backward. In that time one thread does about so many
# multiplications of the forward pass.
_WORTH_A_RUN = 2**19

# With a window, so many queries share a call, which gets only the keys that they can see.
_BAND = 256

#: So many sequences in a row, each with so many queries and keys.
Run = tuple[int, int, int]


def runs_that_gain(call: Call, roles: Roles) -> list[Run] | None:
    """The sequences in runs of equal lengths, if a call for each takes less time than one with all the padding.

    A checkpoint asks twice and must get one answer, so only the sizes count here.
    """
    backend = call.backend
    if call.device is not None or backend._compiles_shapes or backend._compiling():
        return None
    counts: list[list[int]] = []
    for frame in (roles.queries, roles.keys):
        lines = call.plan(frame)
        values = lines.backend._values(lines.counts())
        if values is None:
            return None
        counts.append(values.ravel().tolist())
    runs = [(len(list(equal)), length, keys) for (length, keys), equal in itertools.groupby(zip(*counts))]
    pairs = sum([count * length * keys for count, length, keys in runs])
    padding = volume(roles.queries.dims) * roles.keys.dims[-1]._extent - pairs
    saved = padding * volume(roles.heads) * (roles.feature._extent + volume(roles.values))
    return runs if pairs > 0 and saved >= _WORTH_A_RUN * (len(runs) - 1) else None


def by_runs(
    call: Call,
    roles: Roles,
    operands: Sequence[Tensor],
    packings: Sequence[Packing],
    runs: list[Run],
    *,
    how: Attending,
) -> Tensor:
    backend, parts = call.backend, []
    for raw, side in zip(_rows(call, roles, operands, packings), (1, 2, 2)):
        sizes = [run[0] * run[side] for run in runs]
        raw = backend.transpose(backend.reshape(raw, [1, *backend.shape(raw)]), [0, 2, 1, 3])
        parts.append(backend._split(raw, 2, [*sizes, backend.shape(raw)[2] - sum(sizes)]))
    near, longest = None, max([max(run[1:]) for run in runs])
    if how.window is not None and how.window < longest:
        band, reach = min(_BAND, longest), how.window - 1
        near = in_sight(call, band, band + reach * (1 if how.causal else 2), how.causal, how.window, first=reach)
    results = [_run(call, run, arrays, near, how) if run[1] and run[2] else None for run, *arrays in zip(runs, *parts)]
    first = next(raw for raw in results if raw is not None)
    row, dtype, pieces = backend.shape(first)[1:], backend.dtype(first), []
    for (count, length, _), raw in zip(runs, results):
        if length:
            pieces.append(backend.full([count * length, *row], None, dtype, None) if raw is None else raw)
    unused = backend.shape(parts[0][-1])[2]
    pieces += [backend.full([unused, *row], None, dtype, None)] if unused else []
    return _tensor(call, roles, backend.concat(pieces), packings[0])


def _run(call: Call, run: Run, arrays: Sequence[Raw], near: Raw, how: Attending) -> Raw:
    """From ``[1, heads, rows, features]`` to ``[rows, heads, features]``."""
    backend, (count, length, keys) = call.backend, run
    if count > 1:
        shapes = [backend.shape(raw) for raw in arrays]
        arrays = [backend.reshape(raw, [h, count, n // count, d]) for raw, (_, h, n, d) in zip(arrays, shapes)]
        arrays = [backend.transpose(raw, [1, 0, 2, 3]) for raw in arrays]
    q, k, v = arrays
    if how.window is None or how.window >= max(length, keys):
        raw = backend._attention(q, k, v, None, Attending(how.scale, how.causal, dropout=how.dropout))
    else:
        raw = _in_bands(call, arrays, near, how.window - 1, how)
    raw = backend.transpose(raw, [0, 2, 1, 3])
    return backend.reshape(raw, [count * length, *backend.shape(raw)[2:]])


def _in_bands(call: Call, arrays: Sequence[Raw], near: Raw, reach: int, how: Attending) -> Raw:
    """``near`` is the mask of one band of queries, over the keys from ``reach`` before its first."""
    backend, (q, k, v), plain = call.backend, arrays, Attending(how.scale, dropout=how.dropout)
    (count, heads, length, _), (_, _, keys, size) = backend.shape(q), backend.shape(v)
    seeing, bands = min(length, keys + reach), []  # a query that is a window beyond the last key sees none
    for start in range(0, seeing, _BAND):
        end, before = min(start + _BAND, seeing), start - reach
        low, high = max(before, 0), min(end if how.causal else end + reach, keys)
        mask = near[: end - start, low - before : high - before]
        bands.append(backend._attention(q[:, :, start:end], k[:, :, low:high], v[:, :, low:high], mask, plain))
    if seeing < length:
        bands.append(backend.full([count, heads, length - seeing, size], None, backend.dtype(bands[0]), None))
    return bands[0] if len(bands) == 1 else backend._concat_along(bands, 2)


def by_a_kernel(
    call: Call, roles: Roles, operands: Sequence[Tensor], packings: Sequence[Packing], how: Attending
) -> Tensor:
    q, k, v = _rows(call, roles, [drop_padding_gradient(OP, x) for x in operands], packings)
    first, second = [packing.get_cu_seqlens(like=q) for packing in packings]
    raw = call.backend._attention_on_rows(
        (q, k, v), (first, second), (packings[0].max_seqlen, packings[1].max_seqlen), how
    )
    return masked(OP, _tensor(call, roles, raw, packings[0]), None)


def _rows(call: Call, roles: Roles, operands: Sequence[Tensor], packings: Sequence[Packing]) -> list[Raw]:
    (q, k, v), (queries, keys) = operands, packings
    return [
        folded(call, q, [(queries.dim,), roles.heads, (roles.feature,)], roles.dtype),
        folded(call, k, [(keys.dim,), roles.shared, (roles.feature,)], roles.dtype),
        folded(call, v, [(keys.dim,), roles.shared, roles.values], roles.dtype),
    ]


def _tensor(call: Call, roles: Roles, raw: Raw, queries: Packing) -> Tensor:
    dims = (queries.dim, *roles.heads, *roles.values)
    return call.tensor(call.backend.reshape(raw, extents(dims)), dims, call.backend.dtype(raw))
