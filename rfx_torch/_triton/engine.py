"""The primitives as launches of Triton kernels. What those lack is inherited."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch

from rfx._engines.axes import Axes, restored
from rfx._engines.choose import choose
from rfx._engines.plans import (
    CLIP,
    ONE_SOURCE,
    ONE_TARGET,
    SKIP,
    Chosen,
    Copy,
    Layout,
    Lines,
    Packed,
    Picks,
    Refused,
    Slide,
)
from rfx._engines.portable import Engine
from rfx._engines.portable.engine import Part, Sequences
from rfx._frameworks import NUMPY, Backend, Device, Number, Raw, Size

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
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except Unsupported:
            pass
        return inherited(*arguments, **options)

    return cast(_Method, call)


class _Found:
    """Gives the flat positions of some picks. The first call that needs them works them out and checks them, which
    ``take`` does within its own launch. ``arrays`` and ``numbers`` are the picks as the kernels take them."""

    def __init__(self, engine: Triton, picks: Picks, problem: str, *, arrays: Any, numbers: tuple[int, ...]) -> None:
        self.engine, self._picks, self._problem, self._arrays, self._numbers = engine, picks, problem, arrays, numbers
        self.flat: Raw = None

    def launch(self, kernel: Kernel, moved: tuple[Raw, ...], columns: int = 1, wide: int = 1) -> None:
        count, outside = self._numbers[0] * self._numbers[2], self._picks.outside
        flat = self.engine.device.new_empty(count, dtype=torch.int64)
        rest = ((*self._numbers, columns), outside, wide) if moved else (self._numbers, outside)
        kernel(self.engine.ordinal, blocks(count * columns), (*moved, flat, *self._arrays), *rest)
        self.flat = flat

    def __call__(self) -> Raw:
        if self.flat is None:
            try:
                self.launch(planning.pick, ())
            except Unsupported:
                self.flat = self.engine.bring(Engine.pick(self.engine, self._picks, self._problem).found)
        return self.flat


class Triton(Engine):
    """For plain torch arrays on the current CUDA device, whose number is ``ordinal``, and for lengths on the host."""

    __slots__ = ("ordinal",)
    name = "triton"

    def __init__(self, backend: Backend, device: Device, ordinal: int) -> None:
        self.backend, self.device, self.ordinal = backend, device, ordinal

    def holds(self, raw: Raw) -> bool:
        return raw.device == self.device.device

    def _plan(self, lines: Lines) -> Plan:
        return tables.plan_of(self, self.near(lines))

    def _host(self, arrays: Sequence[Raw], *plans: Lines) -> Engine | None:
        """The host's engine, if these arrays and plans are all there."""
        for raw in arrays:
            if type(raw) is not np.ndarray and self.backend.on_device(raw):
                return None
        return choose(self.backend, arrays) if all([lines.backend is NUMPY for lines in plans]) else None

    # Planning

    @_or_portable
    def plan(self, layout: Layout) -> Lines:
        arrays = [raw for _, raw, _ in layout.bounds] + ([] if layout.mask is None else [layout.mask])
        if not arrays:  # all positions count, which takes no table
            return Lines(self.backend, self.device, layout)
        host = self._host(arrays)
        if host is not None:
            return host.plan(layout)
        bounds = [(axis, self.bring(raw), axes) for axis, raw, axes in layout.bounds]
        mask = None if layout.mask is None else self.bring(layout.mask)
        return tables.measured(self, layout._replace(bounds=bounds, mask=mask))

    @_or_portable
    def admit(self, sizes: Raw, width: Size, problem: str) -> Lines:
        return tables.admitted(self, sizes, width)

    @_or_portable
    def upload(self, lines: Lines) -> Lines:
        return TritonLines(self.backend, self._plan(lines), Layout(lines.shape, lines.group_axes, lines.widthless))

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
        table = tables.new_table(self, plan.lines)
        first = table.new_empty(outer)
        planning.cut(
            self.ordinal, blocks(plan.lines), (table, first, plan.table, *arrays), (plan.lines, plan.width, *numbers)
        )
        return first, self._with_table(lines, plan, table, width)

    @_or_portable
    def chain(self, parts: Sequence[Lines], width: Size | None) -> Lines:
        host = self._host([], *parts)
        if host is not None:
            return host.chain(parts, width)
        plans = self._parts(parts)
        table, count = tables.new_table(self, plans[0].lines), plans[0].lines
        arrays, widths = [plan.table for plan in plans], [plan.width for plan in plans]
        planning.chain(self.ordinal, blocks(count), (table, *arrays), (count, *widths))
        return self._with_table(parts[0], plans[0], table, width)

    def _parts(self, parts: Sequence[Lines]) -> list[Plan]:
        """Their plans, and empty ones for the kernel's other places."""
        if len(parts) > _PARTS:
            raise Unsupported
        return [self._plan(lines) for lines in parts] + [Plan(None, None, None, 0, 0, 0)] * (_PARTS - len(parts))

    def _for_each_line(self, raw: Raw, axes: Axes, outer: Sequence[int]) -> Raw:
        raw = self.bring(raw)
        return dense(self.backend, integers(self.backend, raw, None, raw.shape)[0], axes, outer, True)

    def _with_table(self, lines: Lines, plan: Plan, table: Raw, width: Size | None) -> Lines:
        """The same lines with the lengths in a table that a kernel has just written."""
        tables.sum_up(table, plan.lines)
        width = tables.largest(self.backend, table[: plan.lines]) if width is None else width
        plan = Plan(table, None, None, plan.lines, plan.per_group, width)
        return TritonLines(self.backend, plan, Layout([*lines.outer, width], lines.group_axes))

    def packed(self, lines: Lines) -> Packed:
        return super().packed(lines) if type(lines) is Lines else Packed(lines, lines.largest(), lines.group_axes == 0)

    @_or_portable
    def packed_as(self, packed: Packed, totals: Raw, axes: Axes) -> Packed | None:
        """A move asserts it, unless a group may be padding: the table shows such a one as empty."""
        lines, number = packed.lines, isinstance(totals, int)
        if lines.host is not None and number:
            return super().packed_as(packed, totals, axes)
        if type(lines) is not TritonLines or not lines.all_groups_count or not self.holds(lines.device):
            return None
        return packed._replace(
            totals=(None, totals) if number else (self._for_each_line(totals, axes, lines.groups), 0)
        )

    @_or_portable
    def pick(self, picks: Picks, problem: str) -> Picks:
        given, plan, index = self._plan(picks.source), self._plan(picks.target), picks.indices
        raw, every, size, number = None, 1, 1, index
        if not isinstance(index, int):
            (raw, every, size), number = integers(self.backend, self.bring(index), picks.axes, picks.target.shape), 0
        elif given.table is None and plan.table is None and not -given.width <= index < given.width:
            if picks.outside not in (CLIP, SKIP):
                raise Refused  # an error, where an assertion would end the CUDA context
        arrays, numbers = (raw, given.table, plan.table, plan.ranks), (*plan[3:], given.width, every, size, number)
        engine = Triton(self.backend, self.device.new_empty(0), self.ordinal)  # a backward pass is not to hold the data
        return picks._replace(found=_Found(engine, picks, problem, arrays=arrays, numbers=numbers))

    @_or_portable
    def positions(self, packed: Packed) -> Raw:
        plan = self._plan(packed.lines)
        result = self.device.new_empty([*packed.lines.groups, packed.extent], dtype=torch.int64)
        self._pack(packed._replace(tight=False, totals=None), plan, (result, None), 0, (1, 1))
        return result

    # Moving rows of any dtype

    @_or_portable
    def pack(self, packed: Packed, raw: Raw, axes: Axes, fill: Number | None) -> Raw:
        lines = packed.lines
        plan, raw = self._plan(lines), dense(self.backend, raw, axes, lines.shape)
        row = raw.shape[len(lines.shape) :]
        result = raw.new_empty([*lines.groups, packed.extent, *row])
        self._pack(packed, plan, (result, raw), fill_bits(fill, raw), vectors(row, result, raw))
        return result

    def _pack(self, packed: Packed, plan: Plan, moved: tuple[Raw, Raw], fill: int, row: tuple[int, int]) -> None:
        rows, (columns, wide) = max(plan.lines * plan.width, plan.lines // plan.per_group * checked(packed.extent)), row
        kernel, (sizes, wanted) = moving.checked_pack if packed.totals else moving.pack, packed.totals or (None, -1)
        numbers = (*plan[3:], packed.extent, columns, fill, wanted)
        kernel(self.ordinal, blocks(rows * columns), (*moved, *plan[:3], sizes), numbers, not packed.tight, wide)

    @_or_portable
    def pad(self, packed: Packed, raw: Raw, axes: Axes, fill: Number | None) -> Raw:
        return self._pad(packed, dense(self.backend, raw, axes, packed.lines.groups), fill, None)

    @_or_portable
    def pad_over(self, packed: Packed, raw: Raw, axes: Axes, backup: tuple[Raw, Axes]) -> Raw:
        return self._pad(packed, dense(self.backend, raw, axes, packed.lines.groups), None, backup)

    def _pad(self, packed: Packed, raw: Raw, fill: Number | None, backup: tuple[Raw, Axes] | None) -> Raw:
        lines, plan = packed.lines, self._plan(packed.lines)
        extent, row = checked(raw.shape[lines.group_axes]), raw.shape[lines.group_axes + 1 :]
        result = raw.new_empty([*lines.shape, *row])
        other = None if backup is None else dense(self.backend, *backup, result.shape, True)
        columns, wide = vectors(row, result, raw, other)
        kernel, (sizes, wanted) = moving.checked_pad if packed.totals else moving.pad, packed.totals or (None, -1)
        arrays, numbers = (result, raw, other, *plan[:3], sizes), (*plan[3:], extent, columns, fill_bits(fill, raw))
        kernel(self.ordinal, blocks(plan.lines * plan.width * columns), arrays, (*numbers, wanted), wide)
        return result

    @_or_portable
    def fill_padding(self, lines: Lines, raw: Raw, axes: None, fill: Number | None) -> Raw:
        return self._fill(lines, raw, fill, repeats=False)

    @_or_portable
    def repeat_valid(self, lines: Lines, raw: Raw, axes: None, fill: Number | None) -> Raw:
        return self._fill(lines, raw, fill, repeats=True)

    def _fill(self, lines: Lines, raw: Raw, fill: Number | None, *, repeats: bool) -> Raw:
        plan = self._plan(lines)
        if plan.table is None or (repeats and plan.ranks is not None):
            raise Unsupported
        raw = dense(self.backend, raw, None, lines.shape)
        result = raw.new_empty(raw.shape)
        columns, wide = vectors(raw.shape[len(lines.shape) :], result, raw)
        arrays, numbers = (result, raw, plan.table, plan.ranks), (plan.lines, plan.width, columns, fill_bits(fill, raw))
        moving.keep(self.ordinal, blocks(plan.lines * plan.width * columns), arrays, numbers, repeats, wide)
        return result

    @_or_portable
    def copy(self, copy: Copy, raw: Raw, axes: Axes, fill: Number | None) -> Raw:
        source, target, first, flips, between, _ = copy
        given, plan, outer = self._plan(source), self._plan(target), target.outer
        raw = dense(self.backend, raw, axes, outer)
        front, row = _around(source, raw, between)
        result, sequences = raw.new_empty([*front, *target.shape[len(outer) :], *row]), checked(math.prod(front))
        columns, wide = vectors(row, result, raw)
        firsts, first = (None, first) if isinstance(first, int) else (self._for_each_line(first, None, outer), 0)
        numbers = (plan.lines, sequences // plan.lines, plan.width, given.width, first, flips, columns)
        arrays, programs = (result, raw, plan.table, given.table, firsts), blocks(sequences * plan.width * columns)
        moving.copy(self.ordinal, programs, arrays, (*numbers, fill_bits(fill, raw)), wide)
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
        moving.join(self.ordinal, blocks(sequences * width * columns), arrays, numbers, wide)
        return result

    @_or_portable
    def slide(self, slide: Slide, raw: Raw, axes: Axes, fill: Number | None) -> Raw:
        (lines, extent, *_), first, flags = slide
        plan, packed = self._plan(lines), [*lines.groups, checked(extent)]
        if plan.starts is not None:
            raise Unsupported
        sides = bool(flags & ONE_SOURCE), bool(flags & ONE_TARGET)
        over, into = [lines.outer if one else packed for one in sides]
        raw, steps = dense(self.backend, raw, axes, over), 1 if sides[1] else plan.width
        result = raw.new_empty([*into, *raw.shape[len(over) :]])
        columns, wide = vectors(raw.shape[len(over) :], result, raw)
        programs = blocks(max(plan.lines * steps, math.prod(into)) * columns)
        numbers = (*plan[3:], extent, steps, first, flags, columns, fill_bits(fill, raw))
        moving.slide(self.ordinal, programs, (result, raw, plan.table), numbers, *sides, wide)
        return result

    @_or_portable
    def take(self, picks: Picks, raw: Raw, axes: Axes, fill: None) -> Raw:
        raw = dense(self.backend, raw, axes, picks.source.shape)
        row = raw.shape[len(picks.source.shape) :]
        result, found = raw.new_empty([*picks.target.shape, *row]), picks.found
        if isinstance(found, _Found) and found.flat is None and found.engine.holds(raw) and raw.numel():
            found.launch(planning.pick_and_take, (result, raw), *vectors(row, result, raw))
        else:
            self._by_index(moving.take, picks, result, raw, vectors(row, result, raw))
        return result

    def _by_index(self, kernel: Kernel, picks: Picks, result: Raw, raw: Raw, row: tuple[int, int]) -> None:
        if not (raw.numel() and result.numel()):
            raise Unsupported
        flat, (columns, wide) = self.bring(self._found(picks)[1]).contiguous(), row
        if flat.device != raw.device:
            raise Unsupported
        kernel(self.ordinal, blocks(flat.numel() * columns), (result, raw, flat), (flat.numel(), columns), wide)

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
    def reduce(self, mode: str, plan: Sequences | Chosen, raw: Raw, axes: Axes) -> Raw:
        check_floats(raw)
        over, into = _shapes(plan)
        raw = dense(self.backend, raw, axes, over)
        result = raw.new_empty([*into, *raw.shape[len(over) :]])
        self._along(reducing.reduce, mode, plan, raw.shape[len(over) :], result, raw)
        return result

    @_or_portable
    def reduce_gradient(self, mode: str, plan: Sequences | Chosen, raw: Raw, axes: Axes, *, gradient: Raw) -> Raw:
        check_floats(gradient)
        if axes is not None and -1 in axes:
            raise Unsupported
        over, into = _shapes(plan)
        gradient, row = dense(self.backend, gradient, None, into), gradient.shape[len(into) :]
        result = gradient.new_empty([*over, *row])
        raw = None if mode in ("sum", "mean") else dense(self.backend, raw, axes, result.shape)
        self._along(reducing.spread, mode, plan, row, result, raw, gradient)
        return restored(self.backend, result, axes)

    @_or_portable
    def softmax(self, log: bool, plan: Sequences | Chosen, raw: Raw, axes: Axes) -> Raw:
        return self._normalize("log_softmax" if log else "softmax", plan, raw, axes, gradient=None).contiguous()

    @_or_portable
    def softmax_gradient(self, log: bool, plan: Sequences | Chosen, result: Raw, axes: Axes, *, gradient: Raw) -> Raw:
        return self._normalize(
            "log_softmax_gradient" if log else "softmax_gradient", plan, result, axes, gradient=gradient
        )

    def _normalize(self, mode: str, plan: Sequences | Chosen, raw: Raw, axes: Axes, *, gradient: Raw) -> Raw:
        check_floats(raw)
        over = _shapes(plan)[0]
        raw = dense(self.backend, raw, axes, over)
        gradient = None if gradient is None else dense(self.backend, gradient, axes, raw.shape)
        result = raw.new_empty(raw.shape)
        self._along(reducing.spread, mode, plan, raw.shape[len(over) :], result, raw, gradient)
        return restored(self.backend, result, axes)

    def _along(self, kernel: Kernel, mode: str, along: Any, row: Sequence[int], *arrays: Raw) -> None:
        """Launch along each sequence."""
        lines, extent = along[:2] if isinstance(along, Packed) else (along, None)
        plan = self._plan(lines)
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
        kernel(self.ordinal, programs, (*arrays, plan.table, ranks), numbers, mode, layout, rows, items, wide)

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
        pointwise.combine(self.ordinal, programs, arrays, numbers, op, a_spread, b_spread, wide)
        return result

    @_or_portable
    def clip(self, lines: Lines, raw: Raw, bounds: tuple[float, float]) -> Raw:
        return self._clip(lines, raw, bounds, None)

    @_or_portable
    def clip_gradient(self, lines: Lines, raw: Raw, bounds: tuple[float, float], *, gradient: Raw) -> Raw:
        return self._clip(lines, raw, bounds, dense(self.backend, gradient, None, raw.shape))

    def _clip(self, lines: Lines, raw: Raw, bounds: tuple[float, float], gradient: Raw) -> Raw:
        check_floats(raw)
        plan, raw = self._plan(lines), dense(self.backend, raw, None, lines.shape)
        result = raw.new_empty(raw.shape)
        columns, wide = vectors(raw.shape[len(lines.shape) :], result, raw, gradient)
        numbers = (plan.lines, plan.width, columns, *[number_bits(bound, raw) for bound in bounds])
        programs = blocks(plan.lines * plan.width * columns)
        pointwise.clip(self.ordinal, programs, (result, raw, gradient, *plan[:2]), numbers, wide)
        return result


def _shapes(plan: Sequences | Chosen) -> tuple[list[int], list[int]]:
    """The axes before those of a row: in the operand of a reduction, and in its result."""
    if isinstance(plan, Chosen):
        raise Unsupported
    if isinstance(plan, Packed):
        return [*plan.lines.groups, plan.extent], plan.lines.outer
    return plan.shape, plan.groups


def _around(lines: Lines, raw: Raw, between: int) -> tuple[Sequence[int], Sequence[int]]:
    """The axes before and after the width, in an array that is arranged as in ``copy``."""
    shape, end = raw.shape, len(lines.outer) + between
    if lines.widthless:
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
