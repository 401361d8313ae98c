"""Carrying out a plan: natively or portably, and with the opposite move as the gradient."""

from __future__ import annotations

from . import _native
from ._backend import Number, Raw
from ._dim import Dim
from ._dims import check_volume, extents, volume, without
from ._place import Place, place
from ._plan import Plan
from ._rows import FEW_HOLES, MANY_HOLES, NO_HOLES, take_positions
from ._tensor import Tensor, make


def pack(plan: Plan, x: Tensor, fill: Number | None = None) -> Tensor:
    """``[padded..., rest...] -> [groups..., packed, rest...]``, from any axis order."""
    return _move(plan, x, True, fill)


def pad(plan: Plan, x: Tensor, fill: Number | None = None) -> Tensor:
    """``[groups..., packed, rest...] -> [padded..., rest...]``, from any axis order."""
    return _move(plan, x, False, fill)


def _sides(plan: Plan, packing: bool) -> tuple[tuple[Dim, ...], tuple[Dim, ...]]:
    packed = (*plan.groups, plan.dim)
    return (plan.padded, packed) if packing else (packed, plan.padded)


def _move(plan: Plan, x: Tensor, packing: bool, fill: Number | None) -> Tensor:
    over, into = _sides(plan, packing)
    at = place(plan.op, [x], [plan.dim], plan.home)
    x, backend, dtype, have = at.bring(x), at.backend, x._dtype, x._dims
    dims = into + without(have, over)
    check_volume(plan.op, dims, dtype)
    if backend.tracing() or not backend.records_gradient(x._raw):
        return x._like(_forward(plan, at, x, packing, fill), dims)
    if len(without(over, have)) > 0:  # x is broadcast, so its gradient is a sum
        return x._like(_portably(plan, at, x, packing, fill), dims)

    def forward(raw: Raw) -> Raw:
        return _forward(plan, at, make(raw, have, backend, dtype), packing, fill)

    def adjoint(raw: Raw) -> Raw:  # the move is one-to-one, so its gradient is the opposite move
        return at.align(_move(plan, make(raw, dims, backend, dtype), not packing, None), have)

    return x._like(backend.linear(x._raw, forward, adjoint), dims)


def _forward(plan: Plan, at: Place, x: Tensor, packing: bool, fill: Number | None) -> Raw:
    backend, (over, into) = at.backend, _sides(plan, packing)
    memory = None if plan.runs is None else _native.view(backend, x._raw)
    if plan.runs is None or memory is None:
        return _portably(plan, at, x, packing, fill)
    rest = without(x._dims, over)
    source, shape = _native.strided(memory, x, over + rest), tuple(extents(into + rest))
    item = _native.item(backend, fill, x._dtype)
    result = plan.runs.move(backend, source, packing, len(over) - 1, shape, plan.dim._extent, item)
    return backend.adopt(result, x._dtype)


def _portably(plan: Plan, at: Place, x: Tensor, packing: bool, fill: Number | None) -> Raw:
    backend, (over, into) = at.backend, _sides(plan, packing)
    if packing:
        holes = NO_HOLES if plan.tight and len(plan.groups) == 0 else FEW_HOLES
        return take_positions(at, x, over, into, plan.at, plan.pack_index(), holes, fill)
    if plan.by_lengths and len(plan.groups) == 0 and not plan.dim._padded and at.like is None:
        rest = without(x._dims, over)
        rows = backend.reshape(at.align(x, over + rest), [plan.dim._extent, volume(rest)])
        counts = backend.convert(plan.at.backend.reshape(plan.line_counts(), [volume(into[:-1])]), None)
        lines = backend.pad_lines(rows, counts, into[-1]._extent, fill)
        if lines is not None:
            return backend.reshape(lines, extents(into + rest))
    return take_positions(at, x, over, into, plan.at, plan.pad_index(), MANY_HOLES, fill)
