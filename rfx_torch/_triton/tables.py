"""Plans as the kernels read them: made on the device, or uploaded from the host. ``kernels.places`` has the layout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from rfx._engines.plans import Layout, Lines, largest_of, shaping
from rfx._engines.portable.indices import selected
from rfx._engines.portable.planning import planned
from rfx._frameworks import NUMPY, Backend, Raw, Size

from . import Unsupported, launch
from .kernels import planning
from .operands import BLOCK, blocks, checked, dense, integers

if TYPE_CHECKING:
    from .engine import Triton

_READ_WHOLE = 1024  # so many integers reach the host sooner than their maximum would


class Plan(NamedTuple):
    table: Raw
    ranks: Raw
    starts: Raw  # of each line in its group, unless the lines are packed in order
    lines: int
    per_group: int
    width: int


def _sizes(of: Layout | Lines) -> tuple[int, int, int]:
    outer = of.shape if of.widthless else of.shape[:-1]
    return checked(math.prod(outer)), math.prod(outer[of.group_axes :]), 1 if of.widthless else checked(of.shape[-1])


def largest(backend: Backend, vector: Raw) -> Size:
    """``largest_of``, mostly without a launch."""
    if backend.tracing() or vector.numel() > _READ_WHOLE:
        return largest_of(backend, vector)
    return max([0, *shaping(backend, vector).tolist()])


class TritonLines(Lines):
    """A plan that a kernel made. It shows its parts as torch arrays, so that the portable engine can use it.

    ``all_groups_count`` is True if it is known that no group is padding.
    """

    _shared = None

    def __init__(self, backend: Backend, plan: Plan, layout: Layout, all_groups_count: bool = False) -> None:
        self.backend, self.device, self.plan, self.all_groups_count = backend, plan.table, plan, all_groups_count
        self.shape, self.group_axes, self.widthless = layout[:3]
        self.in_order, self._starts, self._made = plan.starts is None, plan.starts, {}

    @property
    def sizes(self) -> Raw:
        return self.lengths()[..., None]

    @property
    def mask(self) -> Raw:
        return None if self.plan.ranks is None else (self.plan.ranks >= 0).view([*self.outer, self.width])

    @property
    def masked(self) -> bool:
        return self.plan.ranks is not None

    @property
    def whole(self) -> bool:
        return False

    def arrays(self) -> Sequence[Raw | None]:
        return self.plan[:3]

    def regrouped(self, group_axes: int) -> Lines:
        table, _, _, count, _, width = self.plan
        plan = Plan(table, None, None, count, math.prod(self.shape[group_axes:-1]), width)
        return TritonLines(self.backend, plan, Layout(self.shape, group_axes), all_groups_count=True)

    def lengths(self) -> Raw:
        return self.plan.table[: self.plan.lines].view(self.outer)

    def offsets(self) -> Raw:
        return self.plan.table[self.plan.lines :]

    def counts(self) -> Raw:
        offsets = self.offsets()
        return (offsets[1:] - offsets[:-1]).view(self.flat_shape[:2])

    def totals(self) -> Raw:
        if self.group_axes == 0:
            return self.plan.table[-1]
        ends = self.offsets()[:: self.plan.per_group]
        return (ends[1:] - ends[:-1]).view(self.groups)

    def largest(self) -> Size:
        if self.host is not None:
            return self.host.largest()
        return largest(self.backend, self.totals().view(-1) if self.group_axes else self.plan.table[-1:])


def new_table(engine: Triton, lines: int) -> Raw:
    return engine.device.new_empty(2 * lines + 1, dtype=torch.int64)


def sum_up(table: Raw, lines: int, masked: bool = False) -> None:
    """Turn the counts into their running sum, unless the kernel has."""
    if masked or lines > BLOCK:
        table[lines:].cumsum_(0)


def measured(engine: Triton, layout: Layout) -> TritonLines:
    """``Engine.plan`` for arrays on the device."""
    backend, (shape, group_axes, widthless, bounds, mask, mask_axes, longest_first) = engine.backend, layout
    lines, per_group, width = _sizes(layout)
    outer = shape if widthless else shape[:-1]
    last, starts, all_groups_count = len(outer), None, all([axis >= group_axes for axis, _, _ in bounds])
    among = [bound for bound in bounds if bound[0] != last]
    time_major = not widthless and any([axes is None or axes[last] >= 0 for _, _, axes in among])
    if longest_first or time_major or len(among) > 1:  # the portable plan turns these into lengths and a mask
        general = planned(backend, engine.device, layout)
        bounds, among = [(last, general.lengths(), None)], []
        mask, mask_axes = selected(general).reshape(shape) if general.masked else None, None
        starts = general.starts().contiguous() if longest_first else None
    lengths, sizes, along = (None, 1, 1), (None, 1, 1), (1, 1)
    for axis, raw, axes in bounds:
        if axis == last:
            lengths = integers(backend, raw, axes, outer)
        else:
            sizes, along = integers(backend, raw, axes, outer), (math.prod(outer[axis + 1 :]), outer[axis])
    table, ranks, tile = new_table(engine, lines), None, (BLOCK, 1)
    if mask is not None:
        mask = dense(backend, mask, mask_axes, shape, True)
        ranks = table.new_empty(lines * width, dtype=torch.int32)
        tile = (32, 32) if width <= 64 else (1, 1024)
    arrays, numbers = (table, ranks, lengths[0], sizes[0], mask), (lines, width, *lengths[1:], *sizes[1:], *along)
    if mask is None and sizes[0] is None and lengths[0] is not None and lengths[1:] == (1, lines):
        planning.tabulate(engine.ordinal, blocks(lines), (table, lengths[0]), (lines, width, 0))
    else:
        planning.measure(engine.ordinal, -(-lines // tile[0]), arrays, numbers, *tile)
    sum_up(table, lines, mask is not None)
    return TritonLines(backend, Plan(table, ranks, starts, lines, per_group, width), layout, all_groups_count)


def admitted(engine: Triton, sizes: Raw, width: int) -> TritonLines:
    """``Engine.admit``."""
    layout = Layout([*sizes.shape, width])
    lines, per_group, width = _sizes(layout)
    table, sizes = new_table(engine, lines), integers(engine.backend, sizes, None, sizes.shape)[0]
    planning.tabulate(engine.ordinal, blocks(lines), (table, sizes), (lines, width, 1))
    sum_up(table, lines)
    return TritonLines(engine.backend, Plan(table, None, None, lines, per_group, width), layout)


def plan_of(engine: Triton, lines: Lines) -> Plan:
    """A plan of any engine's, on this one's device."""
    if type(lines) is TritonLines:
        if not engine.holds(lines.plan.table):
            raise Unsupported
        checked(lines.plan.width)
        return lines.plan
    if lines.backend is NUMPY:
        if launch.capturing(engine.device):  # refused: a graph would not keep an earlier upload alive
            return _uploaded(engine, lines)
        # Another stream would not wait for the upload.
        return lines.once((engine.ordinal, launch.current_stream(engine.ordinal)), lambda: _uploaded(engine, lines))
    if lines.whole:
        return Plan(None, None, None, *_sizes(lines))
    raise Unsupported


def _uploaded(engine: Triton, lines: Lines) -> Plan:
    sizes = _sizes(lines)
    table, ranks, starts = np.concatenate([lines.lengths().reshape(-1), lines.offsets()], dtype=np.int64), None, None
    if lines.masked:
        chosen = selected(lines)
        ranks = engine.bring(np.where(chosen, chosen.cumsum(2, np.int32) - 1, -1).ravel())
    if not lines.in_order:
        starts = engine.bring(lines.starts().astype(np.int64).ravel())
    return Plan(engine.bring(table), ranks, starts, *sizes)
