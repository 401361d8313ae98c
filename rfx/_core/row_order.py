"""The order in which a packed Dim's rows were packed. Their number alone cannot tell one order from another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .dim import Dim

#: ``(longest first, time-major, axes)``. An axis is a name, or an unnamed Dim itself, or None where that is out of
#: reach. These are plain tuples, which compilers take as constants. Rows that had one axis have no order: None.
RowOrder = tuple[bool, bool, tuple[Any, ...]] | None
_IN_PARTS: RowOrder = False, False, ()  # of rows that are joined from parts, and so have no order as a whole


def order_of(dims: Sequence[Dim], longest_first: bool) -> RowOrder:
    """The order of the positions of ``dims``, the first being major."""
    if len(dims) < 2:
        return None
    time_major = any([later in dim._deps for number, dim in enumerate(dims) for later in dims[number + 1 :]])
    return longest_first, time_major, tuple([dim if dim._name is None else dim._name for dim in dims])


def joined_order(orders: Sequence[RowOrder]) -> RowOrder:
    """Of packed rows end to end. They are those of the joined batch only if each has one sequence after the other."""
    known = [order for order in orders if order is not None]
    if len(known) > 1 and any([own[0] or own[1] or own == _IN_PARTS or _axes_differ(known[0], own) for own in known]):
        return _IN_PARTS
    return known[0] if known else None


def without_dims(order: RowOrder) -> RowOrder:
    """The order as it crosses into a compiled function."""
    if order is None:
        return None
    return order[0], order[1], tuple([axis if isinstance(axis, str) else None for axis in order[2]])


def check_order(op: str, dim: Dim, wanted: RowOrder) -> None:
    """The rows may go to other Dims than they came from, but not in an order that is known to be another."""
    held = dim._order
    if held is None or wanted is None:
        return
    if (held == _IN_PARTS) != (wanted == _IN_PARTS):
        raise ValueError(
            f"{op}: the rows along {dim._name!r} do not have that order: concat has joined rows that were sorted, "
            "time-major or in different orders. Join the batches and then pack them, or split the rows again."
        )
    if held[0] != wanted[0] or _axes_differ(held, wanted):
        raise ValueError(
            f"{op}: the rows along {dim._name!r} were packed {_described(held)}, but are now taken as packed "
            f"{_described(wanted)}. Use the order of dims and the enforce_sorted that they were packed with."
        )


def _axes_differ(held: tuple[bool, bool, tuple[Any, ...]], wanted: tuple[bool, bool, tuple[Any, ...]]) -> bool:
    """The axes that both have say most: one without lengths may be time as well, as it is under a mask."""
    old, new = held[2], wanted[2]
    shared = [axis for axis in new if axis is not None and axis in old]
    places = [old.index(axis) for axis in shared]
    if len(old) != len(new):
        return held[1] != wanted[1] or places != sorted(places)
    return places != [new.index(axis) for axis in shared] or (held[1] != wanted[1] and len(shared) < len(new) - 1)


def _described(order: tuple[bool, bool, tuple[Any, ...]]) -> str:
    names = ", ".join([axis if isinstance(axis, str) else "_" for axis in order[2]])
    return f"over [{names}]" + (", longest first" if order[0] else "") + (", time-major" if order[1] else "")


def remember_order(dim: Dim, order: RowOrder) -> Dim:
    """For a Dim that is being made, and that nothing else has yet."""
    dim._order = order
    return dim
