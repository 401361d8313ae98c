"""Ops that move the entries of each sequence within its own length: reversing, shifting, and taking the last."""

from __future__ import annotations

from typing import Any

from ..._core.dim import Dim
from ..._core.structure import without
from ..._core.tensor import Tensor, check_tensor
from ..._engines.plans import FLIP_SOURCE, ONE_TARGET, Slide
from ..indexing.gather import as_integers
from ..math.operands import Operand
from ..packing.packing import Packing
from ..packing.within import found_within, moved_within
from .copies import as_default, copy_along, copy_recipe, or_default


def _along(op: str, x: Tensor, axis: Dim | Packing, *, first: int = 0, flags: int = 0, default: Any) -> Tensor:
    """A Copy along a Dim, or a Slide within the sequences of a Packing. With ``ONE_TARGET`` the axis goes."""
    has_axis = not flags & ONE_TARGET
    if not isinstance(axis, Packing):
        how = copy_recipe(op, x, axis, (), has_axis)
        dim = how.frame.dims[-1] if has_axis else None
        return copy_along(op, x, how, dim, first=first, flips=flags & FLIP_SOURCE, default=default)
    if axis._is_over_segment_ids(x):
        default = axis.pack(default) if axis._is_over_segment_ids(default) else default
        return axis._via_packed_rows(op, x, lambda x: _along(op, x, axis, first=first, flags=flags, default=default))
    default, selection = as_default(op, default, check_tensor(op, "x", x)), axis._sequences(op)
    slide = Slide(selection.plan, first, flags)
    if not isinstance(default, Tensor):
        return moved_within(op, selection, x, slide, fill=default)
    y, found = moved_within(op, selection, x, slide), found_within(op, selection, x, slide)
    if has_axis and any([dim in default._dims for dim in without(axis.dims, found._dims)]):
        default = axis.pack(default)  # one for each sequence
    return or_default(op, found, y, default)


def reverse_sequence(x: Tensor, *, axis: Dim | Packing) -> Tensor:
    """Reverse each sequence within its own length. The padding stays at the end, and is zero.

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> rfx.reverse_sequence(x, axis=x.dim("time")).to_list()
    [[3, 2, 1], [4]]
    """
    return _along("reverse_sequence", x, axis, flags=FLIP_SOURCE, default=0)


def last(x: Tensor, *, axis: Dim | Packing, default: Operand = 0) -> Tensor:
    """The last valid entry of each sequence, or `default` for an empty one: `[B, T, F] -> [B, F]`.

    >>> x = rfx.from_list([[1, 2, 3], [], [4]])
    >>> rfx.last(x, axis=x.dim("time"), default=-1).to_list()
    [3, -1, 4]
    """
    return _along("last", x, axis, flags=FLIP_SOURCE | ONE_TARGET, default=default)


def _amount(op: str, amount: Any) -> int:
    steps = as_integers(op, "amount", amount)
    if not isinstance(steps, int) or steps < 0:
        raise ValueError(f"{op}: amount must be an int of 0 or more, got {amount!r}. Shift the other way, or gather.")
    return steps


def shift_right(x: Tensor, *, axis: Dim | Packing, pad_value: Operand, amount: int = 1) -> Tensor:
    """Delay each sequence by `amount` positions. The Dims and the lengths stay.

    `pad_value`, a number or a Tensor, enters at the start, and the last entries drop out.

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> rfx.shift_right(x, axis=x.dim("time"), pad_value=9).to_list()
    [[9, 1, 2], [9]]
    """
    return _along("shift_right", x, axis, first=-_amount("shift_right", amount), default=pad_value)


def shift_left(x: Tensor, *, axis: Dim | Packing, pad_value: Operand, amount: int = 1) -> Tensor:
    """Advance each sequence by `amount` positions. The Dims and the lengths stay.

    The first entries drop out, and `pad_value`, a number or a Tensor, enters at the sequence's own end.

    >>> x = rfx.from_list([[1, 2, 3], [4]])
    >>> rfx.shift_left(x, axis=x.dim("time"), pad_value=9).to_list()
    [[2, 3, 9], [9]]
    """
    return _along("shift_left", x, axis, first=_amount("shift_left", amount), default=pad_value)
