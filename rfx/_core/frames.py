"""Frames: Dims as the axes of a plan. A recipe works one out, and ``Call.plan`` fills in the extents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .._backends import Raw, Size
from .._engines.axes import Axes
from .._engines.plans import Bound, Layout
from .dim import Dim
from .structure import axes_of, outer_first


class Frame(NamedTuple):
    """A ``Layout``, which explains these fields, over Dims: the groups, then the lines, then the width."""

    dims: tuple[Dim, ...]
    of_one_dim: bool  # the last Dim alone decides the plan: the others are those of its lengths, and there is no mask
    group_axes: int
    widthless: bool
    bounds: tuple[Bound, ...]
    mask: Raw = None
    mask_axes: Axes = None
    longest_first: bool = False
    time_major: bool = False  # all is packed, and only the lengths of the first Dim limit it

    def layout(self, shape: list[Size]) -> Layout:
        _, _, group_axes, widthless, bounds, mask, mask_axes, longest_first, _ = self
        return Layout(shape, group_axes, widthless, bounds, mask, mask_axes, longest_first)


def frame_of(groups: Sequence[Dim], inner: Sequence[Dim], among: Sequence[Dim] | None = None) -> Frame:
    """The Dims must include all that their sizes depend on. With ``among``, only the padding of those counts."""
    dims = (*groups, *inner)
    bounds = [
        (axis, dim._size._raw, axes_of(dim._deps, dims))
        for axis, dim in enumerate(dims)
        if dim._padded and dim._size is not None and (among is None or dim in among)
    ]
    bounded = [dims[axis] for axis, _, _ in bounds]
    of_one_dim = len(dims) > 0 and dims[-1]._deps == dims[:-1] and bounded == ([dims[-1]] if dims[-1]._padded else [])
    return Frame(dims, of_one_dim, len(groups), len(inner) == 0, tuple(bounds))


def selecting(frame: Frame, mask: Raw, axes: Axes, longest_first: bool = False) -> Frame:
    """The frame with a mask that may be None, and an order."""
    of_one_dim = frame.of_one_dim and mask is None and not longest_first
    dims, _, group_axes, widthless, bounds = frame[:5]
    time_major = mask is None and group_axes == 0 and len(dims[0]._deps) > 0 and len(bounds) == 1
    return Frame(dims, of_one_dim, group_axes, widthless, bounds, mask, axes, longest_first, time_major)


def padding_of(dims: Sequence[Dim], among: Sequence[Dim] | None = None) -> Frame:
    """The frame of an array's first axes: as few as tell its padding, but one if there is any."""
    needed = outer_first([dim for dim in (dims if among is None else among) if dim._padded])
    return frame_of((), dims[: max([dims.index(dim) + 1 for dim in needed] + [1])], needed)
