"""The primitives as launches of Triton kernels. What those lack is inherited."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch

from rfx._backends import NUMPY, Backend, Number, Raw, Size
from rfx._engines.choice import choose
from rfx._engines.interface import Engine, Part
from rfx._engines.lines import CLIP, ONE_SOURCE, ONE_TARGET, SKIP, Axes, Bound, Lines, Picks, Refused, restored
from rfx._engines.mirrors import Twin

from .._autograd import loses_digits
from . import Unsupported, tables
from .kernels import moving, planning, pointwise, reducing
from .launch import Kernel
from .operands import blocks, check_floats, checked, dense, fill_bits, integers, number_bits, repeats, vectors
from .tables import Plan, TritonLines

_PARTS = 3  # the most that one launch joins
_FAR = 2**62  # beyond any line
# A reduction has a program for each sequence and block of items. With fewer programs than these, and more steps for
# each, most of the device would idle, and torch's own reductions are the better choice.
_FEW_PROGRAMS, _MANY_STEPS = 128, 64

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _or_portable(method: _Method) -> _Method:
    inherited = getattr(Engine, method.__name__)

    @functools.wraps(method)
    def call(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except Unsupported:
            pass
        return inherited(*arguments)

    return cast(_Method, call)


class TritonPicks(Picks):
    """The first call that uses these picks works them out, and checks them. ``take`` does so within its own launch."""

    __slots__ = ("device", "place", "problem", "arrays", "numbers", "backend")
    backend: Backend
    device: int
    place: torch.device
    problem: str
    arrays: tuple[Raw, ...]  # as the kernels take them
    numbers: tuple[int, ...]

    def launch(self, kernel: Kernel, moved: tuple[Raw, ...], columns: int = 1, wide: int = 1) -> None:
        count = self.numbers[0] * self.numbers[2]
        flat = torch.empty(count, dtype=torch.int64, device=self.place)
        rest = ((*self.numbers, columns), self.mode, wide) if moved else (self.numbers, self.mode)
        kernel(self.device, blocks(count * columns), (*moved, flat, *self.arrays), *rest)
        self._flat = flat

    def flat(self, problem: str = "") -> Raw:
        if self._flat is None:
            try:
                self.launch(planning.pick, ())
            except Unsupported:
                near = [
                    lines.beside(self.backend, torch.empty(0, device=self.place))
                    for lines in (self.source, self.target)
                ]
                self._flat = Picks(near[0], near[1], self.index, self.axes, self.mode).flat(self.problem)
        return self._flat


class Triton(Engine):
    """For plain torch arrays on the current CUDA device, whose number is ``device``, and for lengths on the host."""

    __slots__ = ("device",)
    name = "triton"

    def __init__(self, backend: Backend, like: Raw, device: int) -> None:
        self.backend, self.like, self.device = backend, like, device

    def _plan(self, lines: Lines) -> Plan:
        return tables.plan_of(self.backend, self.like, self.device, self.near(lines))

    def _host(self, arrays: Sequence[Raw], *plans: Lines) -> Engine | None:
        """The host's engine, if these arrays and plans are all there."""
        for raw in arrays:
            if type(raw) is not np.ndarray and self.backend.on_device(raw):
                return None
        if any([lines.backend is not NUMPY for lines in plans]):
            return None
        return (
            choose(self.backend, arrays)
            if all([lines.handle is not None for lines in plans])
            else Engine(self.backend, None)
        )

    # Planning

    @_or_portable
    def plan(
        self,
        shape: list[Size],
        kept: int,
        unit: bool,
        bounds: Sequence[Bound],
        mask: Raw = None,
        mask_axes: Axes = None,
        longest_first: bool = False,
    ) -> Lines:
        arrays = [raw for _, raw, _ in bounds] + ([] if mask is None else [mask])
        if not arrays:  # all positions count, which takes no table
            return Lines(self.backend, self.like, shape, kept, unit, (), None, None, False)
        host = self._host(arrays)
        if host is not None:
            return host.plan(shape, kept, unit, bounds, mask, mask_axes, longest_first)
        bounds = [(axis, self.bring(raw), axes) for axis, raw, axes in bounds]
        mask = None if mask is None else self.bring(mask)
        return tables.measured(
            self.backend, self.like, self.device, shape, kept, unit, bounds, mask, mask_axes, longest_first
        )

    @_or_portable
    def admit(self, sizes: Raw, width: Size, problem: str) -> Lines:
        return tables.admitted(self.backend, self.device, sizes, width)

    @_or_portable
    def own(self, lines: Lines) -> Lines:
        return TritonLines(self.backend, self._plan(lines), lines.shape, lines.kept, lines.unit)

    @_or_portable
    def cut(self, lines: Lines, bounds: Sequence[Raw], axes: Sequence[Axes], width: Size | None) -> tuple[Raw, Lines]:
        host = self._host([raw for raw in bounds if raw is not None and not isinstance(raw, int)], lines)
        if host is not None:
            return host.cut(lines, bounds, axes, width)
        plan, outer = self._plan(lines), lines.outer
        arrays = [
            None if raw is None or isinstance(raw, int) else self._for_each_line(raw, own, outer)
            for raw, own in zip(bounds, axes)
        ]
        numbers = [raw if isinstance(raw, int) else _FAR for raw in bounds]
        table = tables.new_table(self.like, plan.lines)
        first = table.new_empty(outer)
        planning.cut(
            self.device, blocks(plan.lines), (table, first, plan.table, *arrays), (plan.lines, plan.width, *numbers)
        )
        return first, self._with_table(lines, plan, table, width, self._cut_twin(lines, bounds, axes, width))

    @_or_portable
    def chain(self, parts: Sequence[Lines], width: Size | None) -> Lines:
        host = self._host([], *parts)
        if host is not None:
            return host.chain(parts, width)
        plans = self._parts(parts)
        table, count = tables.new_table(self.like, plans[0].lines), plans[0].lines
        arrays, widths = [plan.table for plan in plans], [plan.width for plan in plans]
        planning.chain(self.device, blocks(count), (table, *arrays), (count, *widths))
        return self._with_table(parts[0], plans[0], table, width, self._chain_twin(parts, width))

    def _parts(self, parts: Sequence[Lines]) -> list[Plan]:
        """Their plans, and empty ones for the kernel's other places."""
        if len(parts) > _PARTS:
            raise Unsupported
        return [self._plan(lines) for lines in parts] + [Plan(None, None, None, 0, 0, 0)] * (_PARTS - len(parts))

    def _for_each_line(self, raw: Raw, axes: Axes, outer: Sequence[int]) -> Raw:
        raw = self.bring(raw)
        return dense(self.backend, integers(self.backend, raw, None, raw.shape)[0], axes, outer, True)

    def _with_table(self, lines: Lines, plan: Plan, table: Raw, width: Size | None, twin: Twin | None) -> Lines:
        """``Lines.with_lengths``, from a table that a kernel has just written."""
        tables.sum_up(table, plan.lines)
        if twin is not None:
            width = twin.host().width
        elif width is None:
            width = tables.largest(self.backend, table[: plan.lines])
        plan = Plan(table, None, None, plan.lines, plan.per_group, width)
        return TritonLines(self.backend, plan, [*lines.outer, width], lines.kept, False).pair(twin)

    @_or_portable
    def has_totals(self, lines: Lines, totals: Raw, axes: Axes) -> bool:
        """The next pack or pad asserts it, unless a group may be padding: the table shows such a one as empty."""
        if lines.twin is not None and isinstance(totals, int):
            return super().has_totals(lines, totals, axes)
        if type(lines) is not TritonLines or not lines.all_groups_count or lines.like.device != self.like.device:
            return False
        groups = lines.shape[: lines.kept]
        lines.unchecked = (None, totals) if isinstance(totals, int) else (self._for_each_line(totals, axes, groups), 0)
        return True

    @_or_portable
    def pick(self, source: Lines, target: Lines, index: Raw, axes: Axes, mode: int, problem: str) -> Picks:
        given, plan = self._plan(source), self._plan(target)
        raw, every, size, number = None, 1, 1, index
        if not isinstance(index, int):
            (raw, every, size), number = integers(self.backend, self.bring(index), axes, target.shape), 0
        elif given.table is None and plan.table is None and not -given.width <= index < given.width:
            if mode not in (CLIP, SKIP):
                raise Refused  # an error, where an assertion would end the CUDA context
        picks = TritonPicks(source, target, index, axes, mode)
        picks.backend, picks.device, picks.place, picks.problem = self.backend, self.device, self.like.device, problem
        picks.arrays = raw, given.table, plan.table, plan.ranks
        picks.numbers = (*plan[3:], given.width, every, size, number)
        return picks

    def positions(self, lines: Lines, extent: int) -> Raw | None:
        """``Lines.positions``, or None if the kernel cannot tell them."""
        try:
            plan = self._plan(lines)
            result = plan.table.new_empty([*lines.shape[: lines.kept], extent])
            self._pack(plan, result, None, extent, 0, False, 1, 1, None)
        except Unsupported:
            return None
        return result

    # Moving rows of any dtype

    @_or_portable
    def pack(self, lines: Lines, raw: Raw, axes: Axes, extent: Size, fill: Number | None, tight: bool) -> Raw:
        plan, raw = self._plan(lines), dense(self.backend, raw, axes, lines.shape)
        row = raw.shape[len(lines.shape) :]
        result = raw.new_empty([*lines.shape[: lines.kept], extent, *row])
        columns, wide = vectors(row, result, raw)
        self._pack(plan, result, raw, extent, fill_bits(fill, raw), tight, columns, wide, lines.unchecked)
        return _checked(lines, result)

    def _pack(
        self,
        plan: Plan,
        result: Raw,
        raw: Raw,
        extent: int,
        fill: int,
        tight: bool,
        columns: int,
        wide: int,
        totals: Any,
    ) -> None:
        rows = max(plan.lines * plan.width, plan.lines // plan.per_group * checked(extent))
        kernel, (sizes, wanted) = moving.checked_pack if totals else moving.pack, totals or (None, -1)
        numbers = (*plan[3:], extent, columns, fill, wanted)
        kernel(self.device, blocks(rows * columns), (result, raw, *plan[:3], sizes), numbers, not tight, wide)

    @_or_portable
    def pad(
        self, lines: Lines, raw: Raw, axes: Axes, fill: Number | None, tight: bool, backup: Raw, backup_axes: Axes
    ) -> Raw:
        plan, raw = self._plan(lines), dense(self.backend, raw, axes, lines.shape[: lines.kept])
        extent, row = checked(raw.shape[lines.kept]), raw.shape[lines.kept + 1 :]
        result = raw.new_empty([*lines.shape, *row])
        if backup is not None:
            backup = dense(self.backend, backup, backup_axes, result.shape, True)
        columns, wide = vectors(row, result, raw, backup)
        kernel, (sizes, wanted) = moving.checked_pad if lines.unchecked else moving.pad, lines.unchecked or (None, -1)
        arrays, numbers = (result, raw, backup, *plan[:3], sizes), (*plan[3:], extent, columns, fill_bits(fill, raw))
        kernel(self.device, blocks(plan.lines * plan.width * columns), arrays, (*numbers, wanted), wide)
        return _checked(lines, result)

    @_or_portable
    def keep(self, lines: Lines, raw: Raw, fill: Number | None) -> Raw:
        return self._keep(lines, raw, fill, False)

    @_or_portable
    def stuff(self, lines: Lines, raw: Raw, fill: Number | None) -> Raw:
        return self._keep(lines, raw, fill, True)

    def _keep(self, lines: Lines, raw: Raw, fill: Number | None, stuff: bool) -> Raw:
        plan = self._plan(lines)
        if plan.table is None or (stuff and plan.ranks is not None):
            raise Unsupported
        raw = dense(self.backend, raw, None, lines.shape)
        result = raw.new_empty(raw.shape)
        columns, wide = vectors(raw.shape[len(lines.shape) :], result, raw)
        arrays, numbers = (result, raw, plan.table, plan.ranks), (plan.lines, plan.width, columns, fill_bits(fill, raw))
        moving.keep(self.device, blocks(plan.lines * plan.width * columns), arrays, numbers, stuff, wide)
        return result

    @_or_portable
    def copy(
        self,
        source: Lines,
        target: Lines,
        raw: Raw,
        axes: Axes,
        between: int,
        first: Raw,
        flips: int,
        fill: Number | None,
    ) -> Raw:
        given, plan, outer = self._plan(source), self._plan(target), target.outer
        raw = dense(self.backend, raw, axes, outer)
        front, row = _around(source, raw, between)
        result, sequences = raw.new_empty([*front, *target.shape[len(outer) :], *row]), checked(math.prod(front))
        columns, wide = vectors(row, result, raw)
        firsts, first = (None, first) if isinstance(first, int) else (self._for_each_line(first, None, outer), 0)
        numbers = (plan.lines, sequences // plan.lines, plan.width, given.width, first, flips, columns)
        arrays, programs = (result, raw, plan.table, given.table, firsts), blocks(sequences * plan.width * columns)
        moving.copy(self.device, programs, arrays, (*numbers, fill_bits(fill, raw)), wide)
        return result

    @_or_portable
    def join(self, target: Lines, parts: Sequence[Part], between: int) -> Raw:
        plans, width = self._parts([source for source, _, _ in parts]), checked(target.width)
        raws = [dense(self.backend, raw, axes, target.outer, True) for _, raw, axes in parts]
        front, row = _around(parts[0][0], raws[0], between)
        if any([_around(part[0], raw, between) != (front, row) for part, raw in zip(parts[1:], raws[1:])]):
            raise Unsupported
        result, sequences, count = raws[0].new_empty([*front, width, *row]), checked(math.prod(front)), plans[0].lines
        columns, wide = vectors(row, result, *raws)
        arrays = (result, *raws, *[None] * (_PARTS - len(raws)), *[plan.table for plan in plans])
        numbers = (count, sequences // count, width, *[plan.width for plan in plans], columns)
        moving.join(self.device, blocks(sequences * width * columns), arrays, numbers, wide)
        return result

    @_or_portable
    def slide(
        self, lines: Lines, raw: Raw, axes: Axes, extent: Size, first: int, flags: int, fill: Number | None
    ) -> Raw:
        plan, packed = self._plan(lines), [*lines.shape[: lines.kept], checked(extent)]
        if plan.starts is not None:
            raise Unsupported
        sides = bool(flags & ONE_SOURCE), bool(flags & ONE_TARGET)
        over, into = [lines.outer if one else packed for one in sides]
        raw, steps = dense(self.backend, raw, axes, over), 1 if sides[1] else plan.width
        result = raw.new_empty([*into, *raw.shape[len(over) :]])
        columns, wide = vectors(raw.shape[len(over) :], result, raw)
        programs = blocks(max(plan.lines * steps, math.prod(into)) * columns)
        numbers = (*plan[3:], extent, steps, first, flags, columns, fill_bits(fill, raw))
        moving.slide(self.device, programs, (result, raw, plan.table), numbers, *sides, wide)
        return result

    @_or_portable
    def take(self, picks: Picks, raw: Raw, axes: Axes) -> Raw:
        raw = dense(self.backend, raw, axes, picks.source.shape)
        row = raw.shape[len(picks.source.shape) :]
        result = raw.new_empty([*picks.target.shape, *row])
        if type(picks) is TritonPicks and picks._flat is None and picks.place == raw.device and raw.numel():
            picks.launch(planning.pick_and_take, (result, raw), *vectors(row, result, raw))
        else:
            self._by_index(moving.take, picks, result, raw, vectors(row, result, raw))
        return result

    def _by_index(self, kernel: Kernel, picks: Picks, result: Raw, raw: Raw, row: tuple[int, int]) -> None:
        if not (raw.numel() and result.numel()):
            raise Unsupported
        flat, (columns, wide) = self.bring(picks.flat()).contiguous(), row
        if flat.device != raw.device:
            raise Unsupported
        kernel(self.device, blocks(flat.numel() * columns), (result, raw, flat), (flat.numel(), columns), wide)

    # Computing

    @_or_portable
    def scatter(self, mode: str, picks: Picks, raw: Raw, axes: Axes) -> Raw:
        check_floats(raw)
        if mode != "sum" or torch.are_deterministic_algorithms_enabled():  # then torch's own sum is in a fixed order
            raise Unsupported
        raw = dense(self.backend, raw, axes, picks.target.shape)
        row = raw.shape[len(picks.target.shape) :]
        result = raw.new_zeros([*picks.source.shape, *row], dtype=torch.float32 if raw.itemsize == 2 else raw.dtype)
        result = result.double() if loses_digits(result, picks.most) else result
        self._by_index(pointwise.add_rows, picks, result, raw, vectors(row, raw))
        return result.to(raw.dtype)

    @_or_portable
    def reduce(self, mode: str, lines: Lines, packed: bool, raw: Raw, axes: Axes) -> Raw:
        check_floats(raw)
        groups, plan = lines.shape[: lines.kept], self._plan(lines)
        raw = dense(self.backend, raw, axes, groups if packed else lines.shape)
        row = raw.shape[lines.kept + 1 if packed else len(lines.shape) :]
        result = raw.new_empty([*(lines.outer if packed else groups), *row])
        self._along(reducing.reduce, mode, plan, raw.shape[lines.kept] if packed else None, row, result, raw)
        return result

    @_or_portable
    def reduce_gradient(
        self, mode: str, lines: Lines, packed: bool, raw: Raw, axes: Axes, gradient: Raw, extent: Size
    ) -> Raw:
        check_floats(gradient)
        if axes is not None and -1 in axes:
            raise Unsupported
        groups, plan = lines.shape[: lines.kept], self._plan(lines)
        reduced = lines.outer if packed else groups
        gradient, row = dense(self.backend, gradient, None, reduced), gradient.shape[len(reduced) :]
        result = gradient.new_empty([*groups, extent, *row] if packed else [*lines.shape, *row])
        raw = None if mode in ("sum", "mean") else dense(self.backend, raw, axes, result.shape)
        self._along(reducing.spread, mode, plan, extent if packed else None, row, result, raw, gradient)
        return restored(self.backend, result, axes)

    @_or_portable
    def softmax(self, log: bool, lines: Lines, packed: bool, raw: Raw, axes: Axes) -> Raw:
        return self._normalize("log_softmax" if log else "softmax", lines, packed, raw, axes, None).contiguous()

    @_or_portable
    def softmax_gradient(self, log: bool, lines: Lines, packed: bool, result: Raw, axes: Axes, gradient: Raw) -> Raw:
        mode = "log_softmax_gradient" if log else "softmax_gradient"
        return self._normalize(mode, lines, packed, result, axes, gradient)

    def _normalize(self, mode: str, lines: Lines, packed: bool, raw: Raw, axes: Axes, gradient: Raw) -> Raw:
        check_floats(raw)
        plan, over = self._plan(lines), lines.shape[: lines.kept] if packed else lines.shape
        raw = dense(self.backend, raw, axes, over)
        extent, row = raw.shape[lines.kept] if packed else None, raw.shape[len(over) + packed :]
        gradient = None if gradient is None else dense(self.backend, gradient, axes, raw.shape)
        result = raw.new_empty(raw.shape)
        self._along(reducing.spread, mode, plan, extent, row, result, raw, gradient)
        return restored(self.backend, result, axes)

    def _along(
        self, kernel: Kernel, mode: str, plan: Plan, extent: int | None, row: Sequence[int], *arrays: Raw
    ) -> None:
        """Launch along each sequence. The ``extent`` is None unless the rows are packed."""
        columns, wide = vectors(row, *arrays)
        size, ranks = columns * wide, None
        if extent is not None:
            layout, sequences, length = "packed", plan.lines, checked(extent) // plan.per_group
        elif plan.per_group == 1 and plan.ranks is None:
            layout, sequences, length = "line", plan.lines, plan.width
        else:
            layout, sequences, ranks = "group", plan.lines // plan.per_group, plan.ranks
            length = checked(plan.per_group * plan.width)
        rows, items = (512, 1) if size == 1 else (128, 8) if size <= 16 else (32, 64)
        programs = sequences * -(-size // items)
        if plan.starts is not None or (programs < _FEW_PROGRAMS and length > rows * _MANY_STEPS):
            raise Unsupported
        numbers = (*plan[3:], extent or 0, columns)
        kernel(self.device, programs, (*arrays, plan.table, ranks), numbers, mode, layout, rows, items, wide)

    @_or_portable
    def combine(self, op: str, lines: Lines, a: Raw, b: Raw) -> Raw:
        given = [raw for raw in (a, b) if not isinstance(raw, float)]
        like, plan, count = given[0], self._plan(lines), len(lines.shape)
        check_floats(like)
        shape = like.shape if like.shape == given[-1].shape else np.broadcast_shapes(like.shape, given[-1].shape)
        if shape[:count] != tuple(lines.shape):
            raise Unsupported
        result = like.new_empty(shape)
        (a, a_spread, *a_numbers), (b, b_spread, *b_numbers) = [_operand(raw, result, count) for raw in (a, b)]
        columns, wide = vectors(shape[count:], result, a, b)
        arrays, numbers = (result, a, b, *plan[:2]), (plan.lines, plan.width, columns, *a_numbers, *b_numbers)
        programs = blocks(plan.lines * plan.width * columns)
        pointwise.combine(self.device, programs, arrays, numbers, op, a_spread, b_spread, wide)
        return result

    @_or_portable
    def clip(self, lines: Lines, raw: Raw, low: float, high: float) -> Raw:
        return self._clip(lines, raw, low, high, None)

    @_or_portable
    def clip_gradient(self, lines: Lines, raw: Raw, low: float, high: float, gradient: Raw) -> Raw:
        return self._clip(lines, raw, low, high, dense(self.backend, gradient, None, raw.shape))

    def _clip(self, lines: Lines, raw: Raw, low: float, high: float, gradient: Raw) -> Raw:
        check_floats(raw)
        plan, raw = self._plan(lines), dense(self.backend, raw, None, lines.shape)
        result = raw.new_empty(raw.shape)
        columns, wide = vectors(raw.shape[len(lines.shape) :], result, raw, gradient)
        numbers = (plan.lines, plan.width, columns, number_bits(low, raw), number_bits(high, raw))
        programs = blocks(plan.lines * plan.width * columns)
        pointwise.clip(self.device, programs, (result, raw, gradient, *plan[:2]), numbers, wide)
        return result


def _checked(lines: Lines, result: Raw) -> Raw:
    """After the launch that has made the result."""
    if lines.unchecked is not None:
        lines.unchecked = None
    return result


def _around(lines: Lines, raw: Raw, between: int) -> tuple[Sequence[int], Sequence[int]]:
    """The axes before and after the width, in an array that is arranged as in ``copy``."""
    shape, end = raw.shape, len(lines.outer) + between
    if lines.unit:
        return shape[:end], shape[end:]
    if shape[end] != lines.width:
        raise Unsupported
    return shape[:end], shape[end + 1 :]


def _operand(raw: Raw, result: Raw, count: int) -> tuple[Raw, bool, int, int, int]:
    """For ``combine``, whose plan has ``count`` axes: the array, how its rows repeat, or a number's bits."""
    if isinstance(raw, float):
        return None, False, number_bits(raw, result), 1, 1
    if raw.shape != result.shape and raw.ndim == result.ndim and raw.shape[count:] == result.shape[count:]:
        found = repeats(raw.shape[:count], result.shape[:count])
        if found is not None:
            return raw.contiguous(), True, 0, *found
    return (raw if raw.shape == result.shape else raw.expand(result.shape)).contiguous(), False, 0, 1, 1
