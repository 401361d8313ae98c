"""A new Dim's sizes: their checks, their extent, and their Mirror if they are for a device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._backends import NUMPY, Array, Backend, Raw, Size, under_dynamo
from .._backends.dtypes import INT_RANGE, check_positions, index_number, to_index
from .._engines import mirrors
from .._engines.choose import choose
from .._engines.mirrors import Mirror
from .._engines.plans import Lines, Packed, Unfixed, largest_of
from .._engines.portable import Engine
from .._engines.rules import Rule
from .call import Call, call_at, needs_capacity
from .dim import MAX_EXTENT, Dim, as_size, full_dim, sized_dim, trusted_dim
from .padding import masked
from .queues import guard_lengths
from .structure import has_padding, volume
from .tensor import Tensor, make


def copied(engine: Engine, size: Tensor) -> Tensor:
    raw = engine.copy_sizes(size._raw)
    return make(raw, size._dims, size._backend, size._dtype, name=size._name, sparse=size._sparse)


def handed_out(dim: Dim, size: Tensor) -> Tensor:
    engine = choose(size._backend, [size._raw])
    if engine.device is not None:
        guard_lengths((dim,), size._backend, size._raw)
    return copied(engine, size)


def checked_sizes(
    op: str, size: Tensor, name: str | None, capacity: Size | None, data: Call | None = None
) -> tuple[Tensor, Size, Mirror | None]:
    """A checked copy of the sizes of a new Dim, its extent, and its Mirror if its ``data`` or they are on a device.

    Only a missing capacity waits for a device.
    """
    if capacity is not None and (type(capacity) is not int or under_dynamo() or not 0 <= capacity <= MAX_EXTENT):
        capacity, symbolic = as_size(op, f"the capacity of {name!r}", capacity)
        if size._backend is NUMPY and symbolic is not NUMPY:
            size = size._like(symbolic.convert(size._raw, None), size._dims, symbolic)
    if size._dtype not in INT_RANGE:
        raise TypeError(f"{op}: the sizes of {name!r} must be integers, got {size._dtype}. Cast them to int64.")
    if has_padding(size._dims):
        size = masked(op, size, None)
    engine = choose(size._backend, [size._raw])
    extremes = engine.extremes(size._raw)
    if extremes is None:
        return _unread_sizes(op, size, name, capacity)
    low, high = extremes
    if low < 0:
        raise ValueError(f"{op}: {name!r} has the negative size {low}. Sizes are 0 or more.")
    if capacity is None:
        capacity = high if high <= MAX_EXTENT else as_size(op, f"a size of {name!r}", high)[0]
    elif high > capacity:
        check_room(op, name, high, capacity)
    size = copied(engine, size)
    return size, capacity, None if data is None else uploaded(size, size._view(), capacity, data)


def uploaded(size: Tensor, host: Array | None, extent: Size, data: Call | Mirror) -> Mirror | None:
    """The Mirror of sizes whose values are ``host``, if the data is on a device."""
    if host is None or data.device is None:
        return None
    near = size._raw if size._backend.on_device(size._raw) else None
    return mirrors.from_host(data.backend, data.device, near, host, None if has_padding(size._dims) else extent)


def mapped_dim(
    call: Call, dim: Dim, function: Rule | Callable[[Backend, Raw], Raw], name: str | None, extent: Size
) -> Dim:
    """A Dim like ``dim``, whose sizes lie where ``call`` runs, with a function of those that is at most ``extent``.

    Sizes that are in both places are mapped on the host and uploaded, which costs less than a launch for each step.
    """
    backend, mirror, deps = call.backend, dim._mirror, dim._deps
    guard_lengths((dim,), backend, call.device)
    host = None if mirror is None or any([dep._size is not None for dep in deps]) else mirror.on_host()
    if mirror is None or host is None:
        size: Any = dim._size
        raw = to_index(backend, call.raw(size))
        raw = call.engine.derive(raw, function) if isinstance(function, Rule) else function(backend, raw)
        return trusted_dim(name, call.tensor(raw, deps), extent, dim._capped)
    host = np.array(function(NUMPY, to_index(NUMPY, host)))
    size = call.tensor(backend.convert(host, call.device), deps)
    return trusted_dim(name, size, extent, dim._capped, uploaded(size, host, extent, mirror))


def dim_of_lengths(call: Call, lines: Lines, outer: tuple[Dim, ...], name: str | None, capped: bool) -> Dim:
    """The Dim along the width of a new plan."""
    raw, mirror = mirrors.of_lengths(call.engine, lines)
    return trusted_dim(name, call.tensor(raw, outer), lines.width, capped, mirror)


def packed_dim(
    call: Call, lines: Lines, groups: tuple[Dim, ...], name: str | None, capacity: Size | None
) -> tuple[Dim, Packed]:
    """The Dim of the packed rows of some lines, and the plan of those."""
    if capacity is None:
        try:
            packed = call.engine.packed(lines)
        except Unfixed as error:
            raise needs_capacity(call.op, name, error.mode) from None
        if len(groups) == 0:
            return full_dim(name, packed.extent, call.backend), packed
    elif type(capacity) is int and lines.on_host() is not None:
        check_room(call.op, name, lines.largest(), capacity)
        packed = Packed(lines, capacity, False)
    else:
        dim = sized_dim(call.op, call.tensor(call.engine.bring(lines.totals()), groups), name, capacity)
        return dim, Packed(lines, dim._extent, False)
    raw, mirror = mirrors.of_totals(call.engine, lines)
    return trusted_dim(name, call.tensor(raw, groups), packed.extent, capacity is not None, mirror), packed


def check_room(op: str, name: str | None, size: int, capacity: int) -> None:
    if size > capacity:
        raise ValueError(
            f"{op}: {name!r} has the size {size}, but there is room for only {capacity}. "
            "Check the lengths, or make the array or the capacity larger."
        )


def _unread_sizes(op: str, size: Tensor, name: str | None, capacity: Size | None) -> tuple[Tensor, Size, Mirror | None]:
    at = call_at(op, [size])
    extent: Size = capacity
    backend, problem = at.backend, _out_of_range(op, name)
    if capacity is None:
        try:
            extent = largest_of(backend, backend.reshape(at.index(size), [volume(size._dims)]))
        except Unfixed as error:
            raise needs_capacity(op, name, error.mode) from None
    if at.device is not None and size._backend is backend and not backend.tracing() and extent <= MAX_EXTENT:
        raw, mirror = mirrors.of_lengths(at.engine, at.engine.admit(size._raw, extent, problem))  # which is a copy
        return size._like(backend.cast(raw, size._dtype), size._dims), extent, mirror
    values = at.index(size)
    limit = index_number(backend, MAX_EXTENT) if capacity is None else check_positions(backend, capacity)
    backend.check(backend.elementwise("eq", backend.clamp(values, 0, limit), values), problem)
    return copied(Engine(size._backend, None), size), extent, None


def _out_of_range(op: str, name: str | None) -> str:
    return f"{op}: a size of '{name}' is negative or above its capacity."
