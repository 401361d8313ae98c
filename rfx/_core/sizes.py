"""The checks of a new Dim's sizes, and its extent."""

from __future__ import annotations

from .._backends import NUMPY, Size
from .._backends.dtypes import INT_RANGE, check_positions, index_number
from .._engines.choice import choose
from .._engines.lines import Unfixed, largest_of
from .dim import MAX_EXTENT, as_size
from .frames import masked
from .placement import place
from .structure import has_padding, volume
from .tensor import Tensor


def checked_sizes(op: str, size: Tensor, name: str | None, capacity: Size | None) -> tuple[Tensor, Size]:
    """Check the sizes of a new Dim. Returns them and its extent. Only a missing capacity waits for a device."""
    if capacity is not None:
        capacity, symbolic = as_size(op, f"the capacity of {name!r}", capacity)
        if size._backend is NUMPY and symbolic is not NUMPY:
            size = size._like(symbolic.convert(size._raw, None), size._dims, symbolic)
    return size, extent_for(op, masked(op, size, None) if has_padding(size._dims) else size, name, capacity)


def extent_for(op: str, size: Tensor, name: str | None, capacity: Size | None) -> Size:
    """Check sizes that have no padding, and return the extent of their Dim."""
    if size._dtype not in INT_RANGE:
        raise TypeError(f"{op}: the sizes of {name!r} must be integers, got {size._dtype}. Cast them to int64.")
    extremes = choose(size._backend, [size._raw]).extremes(size._raw)
    if extremes is None:
        return _unread_extent(op, size, name, capacity)
    low, high = extremes
    if low < 0:
        raise ValueError(f"{op}: {name!r} has the negative size {low}. Sizes are 0 or more.")
    if capacity is None:
        return high if high <= MAX_EXTENT else as_size(op, f"a size of {name!r}", high)[0]
    check_room(op, name, high, capacity)
    return capacity


def check_room(op: str, name: str | None, size: int, capacity: int) -> None:
    if size > capacity:
        raise ValueError(
            f"{op}: {name!r} has the size {size}, but there is room for only {capacity}. "
            "Check the lengths, or make the array or the capacity larger."
        )


def _unread_extent(op: str, size: Tensor, name: str | None, capacity: Size | None) -> Size:
    at = place(op, [size])
    backend = at.backend
    values = backend.reshape(at.index(size), [volume(size._dims)])
    limit = index_number(backend, MAX_EXTENT) if capacity is None else check_positions(backend, capacity)
    backend.check((values >= 0) & (values <= limit), f"{op}: a size of '{name}' is negative or above its capacity.")
    if capacity is not None:
        return capacity
    try:
        return largest_of(backend, values)
    except Unfixed as error:
        raise needs_capacity(op, name, error.mode) from None


def needs_capacity(op: str, name: str | None, mode: str) -> ValueError:
    """The extent of a new Dim without a capacity was to be computed from values, in a mode that forbids it."""
    return ValueError(
        f"{op}: {mode} lets no shape depend on values, so the Dim {name!r} needs a capacity. "
        "Pass capacity=, here or for the Dims that it is made from."
    )
