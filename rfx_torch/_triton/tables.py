"""Plans as the kernels read them: made on the device, or uploaded from the host. ``kernels.places`` has the layout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rfx._backends import NUMPY, Backend, Raw, Size
from rfx._engines.choice import choose
from rfx._engines.lines import Axes, Bound, Lines, Unfixed, largest_of

from . import Unsupported, launch
from .kernels import planning
from .operands import BLOCK, blocks, checked, dense, integers

_READ_WHOLE = 1024  # so many integers reach the host sooner than their maximum would


class Plan(NamedTuple):
    table: Raw
    ranks: Raw
    starts: Raw  # of each line in its group, unless the lines are packed in order
    lines: int
    per_group: int
    width: int


def _sizes(shape: Sequence[int], kept: int, unit: bool) -> tuple[int, int, int]:
    outer = shape if unit else shape[:-1]
    return checked(math.prod(outer)), math.prod(outer[kept:]), 1 if unit else checked(shape[-1])


def largest(backend: Backend, vector: Raw) -> Size:
    """``largest_of``, mostly without a launch."""
    if backend.tracing() or vector.numel() > _READ_WHOLE:
        return largest_of(backend, vector)
    mode = backend.fixed_shapes(vector)
    if mode is not None:
        raise Unfixed(mode)
    return max([0, *vector.tolist()])


class TritonLines(Lines):
    """A plan that a kernel made. It shows its parts as torch arrays, so that the portable engine can use it."""

    __slots__ = ("plan", "all_groups_count", "unchecked")
    _inside = None

    def __init__(self, backend: Backend, plan: Plan, shape: list[Size], kept: int, unit: bool) -> None:
        self.backend, self.like, self.plan, self.shape, self.kept, self.unit = (
            backend,
            plan.table,
            plan,
            shape,
            kept,
            unit,
        )
        self.in_order, self._starts, self._known = plan.starts is None, plan.starts, {}
        self.all_groups_count = False  # True if it is known that no group is padding
        self.unchecked = None

    @property
    def _lengths(self) -> Raw:
        return self.lengths()[..., None]

    @property
    def _mask(self) -> Raw:
        return None if self.plan.ranks is None else (self.plan.ranks >= 0).view([*self.outer, self.width])

    @property
    def masked(self) -> bool:
        return self.plan.ranks is not None

    @property
    def whole(self) -> bool:
        return False

    def ready(self) -> Lines:
        return self.regrouped(0)

    def regrouped(self, kept: int) -> Lines:
        table, _, _, count, _, width = self.plan
        plan = Plan(table, None, None, count, math.prod(self.shape[kept:-1]), width)
        lines = TritonLines(self.backend, plan, self.shape, kept, False)
        lines.all_groups_count = True
        return lines

    def lengths(self) -> Raw:
        return self.plan.table[: self.plan.lines].view(self.outer)

    def offsets(self) -> Raw:
        return self.plan.table[self.plan.lines :]

    def counts(self) -> Raw:
        offsets = self.offsets()
        return (offsets[1:] - offsets[:-1]).view(self.flat_shape[:2])

    def totals(self) -> Raw:
        if self.kept == 0:
            return self.plan.table[-1]
        ends = self.offsets()[:: self.plan.per_group]
        return (ends[1:] - ends[:-1]).view(self.shape[: self.kept])

    def largest(self) -> Size:
        if self.twin is not None:
            return self.twin.host().largest()
        return largest(self.backend, self.totals().view(-1) if self.kept else self.plan.table[-1:])

    def positions(self, extent: Size) -> Raw:
        engine: Any = choose(self.backend, [self.like])
        result = engine.positions(self, extent) if engine.name == "triton" else None
        return super().positions(extent) if result is None else result


def new_table(like: Raw, lines: int) -> Raw:
    return torch.empty(2 * lines + 1, dtype=torch.int64, device=like.device)


def sum_up(table: Raw, lines: int, masked: bool = False) -> None:
    """Turn the counts into their running sum, unless the kernel has."""
    if masked or lines > BLOCK:
        table[lines:].cumsum_(0)


def measured(
    backend: Backend,
    like: Raw,
    device: int,
    shape: list[int],
    kept: int,
    unit: bool,
    bounds: Sequence[Bound],
    mask: Raw,
    mask_axes: Axes,
    longest_first: bool,
) -> TritonLines:
    """``Engine.plan`` for arrays on the device."""
    lines, per_group, width = _sizes(shape, kept, unit)
    outer = shape if unit else shape[:-1]
    last, starts, all_groups_count = len(outer), None, all([axis >= kept for axis, _, _ in bounds])
    among = [bound for bound in bounds if bound[0] != last]
    time_major = not unit and any([axes is None or axes[last] >= 0 for _, _, axes in among])
    if longest_first or time_major or len(among) > 1:  # the portable plan turns these into lengths and a mask
        general = Lines(backend, like, shape, kept, unit, bounds, mask, mask_axes, longest_first)
        bounds, among = [(last, general.lengths(), None)], []
        mask, mask_axes = general.selected().reshape(shape) if general.masked else None, None
        starts = general.starts().contiguous() if longest_first else None
    lengths, sizes, along = (None, 1, 1), (None, 1, 1), (1, 1)
    for axis, raw, axes in bounds:
        if axis == last:
            lengths = integers(backend, raw, axes, outer)
        else:
            sizes, along = integers(backend, raw, axes, outer), (math.prod(outer[axis + 1 :]), outer[axis])
    table, ranks, tile = new_table(like, lines), None, (BLOCK, 1)
    if mask is not None:
        mask = dense(backend, mask, mask_axes, shape, True)
        ranks = torch.empty(lines * width, dtype=torch.int32, device=like.device)
        tile = (32, 32) if width <= 64 else (1, 1024)
    arrays, numbers = (table, ranks, lengths[0], sizes[0], mask), (lines, width, *lengths[1:], *sizes[1:], *along)
    if mask is None and sizes[0] is None and lengths[0] is not None and lengths[1:] == (1, lines):
        planning.tabulate(device, blocks(lines), (table, lengths[0]), (lines, width, 0))
    else:
        planning.measure(device, -(-lines // tile[0]), arrays, numbers, *tile)
    sum_up(table, lines, mask is not None)
    result = TritonLines(backend, Plan(table, ranks, starts, lines, per_group, width), shape, kept, unit)
    result.all_groups_count = all_groups_count
    return result


def admitted(backend: Backend, device: int, sizes: Raw, width: int) -> TritonLines:
    """``Engine.admit``."""
    shape = [*sizes.shape, width]
    lines, per_group, width = _sizes(shape, 0, False)
    table = new_table(sizes, lines)
    planning.tabulate(device, blocks(lines), (table, integers(backend, sizes, None, sizes.shape)[0]), (lines, width, 1))
    sum_up(table, lines)
    return TritonLines(backend, Plan(table, None, None, lines, per_group, width), shape, 0, False)


def plan_of(backend: Backend, like: Raw, device: int, lines: Lines) -> Plan:
    """A plan of any engine's, beside ``like``."""
    if type(lines) is TritonLines:
        if lines.plan.table.device != like.device:
            raise Unsupported
        checked(lines.plan.width)
        return lines.plan
    if lines.backend is NUMPY:
        return _uploaded(backend, like, device, lines)
    if lines.whole:
        return Plan(None, None, None, *_sizes(lines.shape, lines.kept, lines.unit))
    raise Unsupported


def _uploaded(backend: Backend, like: Raw, device: int, lines: Lines) -> Plan:
    """The upload is kept for the stream that it was made on: another one would not wait for it."""
    key = f"triton {device} {launch.current_stream(device)}"
    plan = lines._known.get(key)
    if plan is not None:
        return plan
    sizes = _sizes(lines.shape, lines.kept, lines.unit)
    table, ranks, starts = np.concatenate([lines.lengths().reshape(-1), lines.offsets()], dtype=np.int64), None, None
    if lines.masked:
        selected = lines.selected()
        ranks = backend.convert(np.where(selected, selected.cumsum(2, np.int32) - 1, -1).ravel(), like)
    if not lines.in_order:
        starts = backend.convert(lines.starts().astype(np.int64).ravel(), like)
    plan = Plan(backend.convert(table, like), ranks, starts, *sizes)
    if backend.fixed_shapes(plan.table) is None:  # what a CUDA graph captures has not happened yet
        lines._known[key] = plan
    return plan
