"""Plans: which positions of an array count, and which rows an index names.

A plan sees an array as ``[groups..., lines..., width, row...]``. A *line* is one sequence's rows. Padded, they are the
first positions along the width, or those that a mask chooses. Packed, the lines of a group lie end to end, as
``[groups..., extent, row...]``. A plan copies what it needs, so an array that is overwritten later does not change it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._backends import NUMPY, Backend, Number, Raw, Size, under_dynamo
from .._backends.dtypes import check_positions, index_beside, index_number

if TYPE_CHECKING:
    from .mirrors import Twin

# For each axis that a primitive sees, the array's own axis, or -1 where it lacks one. None if they are the same.
Axes = tuple[int, ...] | None
# Positions along an axis are valid below the sizes in an array, which has those Axes.
Bound = tuple[int, Raw, Axes]
# What an index outside its line means: an error, the nearest row, an error once it is counted from the end, no row,
# or the nearest row once it is mirrored at the first row and then at the last.
STRICT, CLIP, FROM_END, SKIP, MIRROR = range(5)
FLIP_SOURCE, FLIP_TARGET = 1, 2  # which side of a copy or a slide counts its rows from the end of each line
ONE_SOURCE, ONE_TARGET = 4, 8  # which side of a slide has one row for each line, in place of its packed rows
_MOST_READY = 2**24  # positions, for which a Dim on a device holds a mask


class Refused(ValueError):
    """A length or an index on the host is out of range. The op, which knows the Dims, says which."""


class Unfixed(Exception):
    """A shape would depend on values, which the running ``mode`` forbids."""

    def __init__(self, mode: str) -> None:
        self.mode = mode


def _may_vary(backend: Backend, raw: Raw) -> Raw:
    mode = backend.fixed_shapes(raw)
    if mode is not None:
        raise Unfixed(mode)
    return raw


def largest_of(backend: Backend, vector: Raw) -> Size:
    """The largest of 0 and some integers, as an extent. This may wait for a device."""
    return backend.size(backend.elementwise("maximum", backend.reduce("max", _may_vary(backend, vector), 0, 0), 0))


def product(sizes: Sequence[Size]) -> Size:
    result = 1
    for size in sizes:
        result = result * size
    return result


def arranged(backend: Backend, raw: Raw, axes: Axes) -> Raw:
    """The array with these axes. Those that it lacks have the size 1."""
    if axes is None:
        return raw
    shape, order = backend.shape(raw) if -1 in axes else (), [axis for axis in axes if axis >= 0]
    if order != list(range(len(order))):
        raw = backend.transpose(raw, order)
    return backend.reshape(raw, [1 if axis < 0 else shape[axis] for axis in axes]) if -1 in axes else raw


def restored(backend: Backend, raw: Raw, axes: Axes) -> Raw:
    """The inverse of ``arranged``, for Axes without a -1."""
    return raw if axes is None else backend.transpose(raw, [axes.index(axis) for axis in range(len(axes))])


def take_vector(backend: Backend, vector: Raw, index: Raw, holes: bool = False, fill: Number | None = None) -> Raw:
    column = backend.reshape(vector, [backend.shape(vector)[0], 1])
    return backend.reshape(backend.take_rows(column, index, holes, fill), backend.shape(index))


def spilled(backend: Backend, index: Raw, size: Size, like: Raw) -> Raw:
    """An index into ``size`` rows, with a spare row after those in place of -1."""
    if backend.tracing():  # a compiler fuses these ops, and would divide again for every few columns
        return backend.where(index >= 0, index, backend.full((), size, backend._index, like))
    return backend.elementwise("mod", index, size + 1)


class Lines:
    """The positions of ``shape`` that count. Its first ``kept`` axes are the groups, and its last is the width.

    With ``unit`` the width is 1 and has no axis. The plan's arrays are of ``backend``, on the device of ``like``.
    """

    __slots__ = (
        "shape",
        "kept",
        "unit",
        "backend",
        "like",
        "in_order",
        "_lengths",
        "_inside",
        "_mask",
        "_starts",
        "_known",
    )
    handle: Any = None  # the plan as the C kernels read it, if they made it
    unchecked: Any = None  # totals that `Engine.has_totals` has left to a move to check: an array, or None and an int

    # Each of these is None, or has an axis for each of `outer` and one for the width, some of them of size 1.
    _lengths: Raw  # along the width
    _inside: Raw  # whether a line is valid
    _mask: Raw  # whatever else decides

    def __init__(
        self,
        backend: Backend,
        like: Raw,
        shape: list[Size],
        kept: int,
        unit: bool,
        bounds: Sequence[Bound],
        mask: Raw,
        mask_axes: Axes,
        longest_first: bool,
    ) -> None:
        self.backend, self.like, self.shape, self.kept, self.unit = backend, like, shape, kept, unit
        self.in_order = not longest_first
        self._known: dict[str, Raw] = {}
        last = len(self.outer)
        lengths = inside = None
        if backend._narrows:
            check_positions(backend, product(shape))
        mask = None if mask is None else self.aligned(mask, mask_axes)
        for axis, raw, axes in bounds:
            sizes = self.aligned(index_beside(backend, raw, like), axes)
            if axis == last:
                lengths = sizes
            elif unit or (axes is not None and axes[last] < 0):
                inside = self._both(inside, backend.elementwise("lt", self.positions_along(axis), sizes))
            else:  # a time-major order
                mask = self._both(mask, backend.elementwise("lt", self.positions_along(axis), sizes))
        if lengths is not None:
            given, lengths = lengths, backend.clamp(lengths, 0, self.width)
            if backend is NUMPY and self._both(inside, given != lengths).any():
                raise Refused
        self._lengths, self._inside, self._mask, self._starts = lengths, inside, None, None
        if mask is not None:
            self.choose(mask)
        if longest_first:
            self._starts = self._starts_longest_first()

    def choose(self, mask: Raw) -> None:
        """While the plan is being made: count only the valid positions at which an aligned array is True."""
        within = self.within()
        mask = self.backend.elementwise("or_", mask, False) if within is None else self._both(within, mask)  # a copy
        self._mask = self._known["valid"] = mask
        self._known.pop("common", None)

    @property
    def outer(self) -> list[Size]:
        return self.shape if self.unit else self.shape[:-1]

    @property
    def width(self) -> Size:
        return 1 if self.unit else self.shape[-1]

    @property
    def flat_shape(self) -> list[Size]:
        """``[groups, lines, width]``."""
        return [product(self.shape[: self.kept]), product(self.outer[self.kept :]), self.width]

    @property
    def masked(self) -> bool:
        """Whether a line may have holes."""
        return self._mask is not None

    @property
    def whole(self) -> bool:
        """Whether all positions are known to count."""
        return self._lengths is None and self._inside is None and self._mask is None

    @property
    def twin(self) -> Twin | None:
        """The way to the same plan on a device if this one is on the host, and else to that on the host."""
        return self._known.get("twin")

    def pair(self, twin: Twin | None) -> Lines:
        if twin is not None:
            self._known["twin"] = twin
        return self

    def on_host(self) -> Lines | None:
        """The same plan on the host, if that needs no waiting. Its order may not be kept."""
        if self.backend is NUMPY:
            return self
        twin = None if under_dynamo() else self.twin
        return None if twin is None else twin.host()

    def ready(self) -> Lines:
        """A plan of plain lengths on a device, for a Dim to keep: with the mask that most calls need, but no data."""
        if self.outer and product(self.shape) <= _MOST_READY:
            self._known["steps"] = self.steps()
            self._known["within"] = self.within()
        lines = self.regrouped(0)
        lines.like, lines._known["common"] = self._lengths, {}
        return lines

    def regrouped(self, kept: int) -> Lines:
        """A plan of plain lengths, with other axes as its groups."""
        lines = Lines(self.backend, self.like, self.shape, kept, False, (), None, None, False)
        lines._lengths = self._lengths
        lines._known = {name: self._known[name] for name in ("steps", "within", "common") if name in self._known}
        return lines

    def beside(self, backend: Backend, like: Raw) -> Lines:
        """This plan, or if that is on NumPy, the same on another backend. Its order is not kept."""
        if self.backend is backend:
            return self
        lines = Lines(backend, like, self.shape, self.kept, self.unit, (), None, None, False)
        arrays = [
            raw if raw is None else backend.convert(raw, like) for raw in (self._lengths, self._inside, self._mask)
        ]
        lines._lengths, lines._inside, lines._mask = arrays
        return lines

    def aligned(self, raw: Raw, axes: Axes) -> Raw:
        """An array over the shape, as one of this plan's."""
        backend = self.backend
        raw = arranged(backend, backend.convert(raw, self.like), axes)
        return backend.reshape(raw, [*backend.shape(raw), 1]) if self.unit else raw

    def positions_along(self, axis: int) -> Raw:
        sizes = [*self.outer, self.width]
        steps = self.backend._numbers(sizes[axis], self.like)
        return self.backend.reshape(steps, [size if i == axis else 1 for i, size in enumerate(sizes)])

    def steps(self) -> Raw:
        """The positions along the width."""
        return self._once("steps", lambda: self.positions_along(len(self.outer)))

    def _both(self, a: Raw, b: Raw) -> Raw:
        return b if a is None else a if b is None else self.backend.elementwise("and_", a, b)

    def _flat(self, raw: Raw, width: Size) -> Raw:
        raw = self.backend.broadcast_to(raw, [*self.outer, width])
        return self.backend.reshape(raw, [*self.flat_shape[:2], width])

    def _once(self, name: str, make: Callable[[], Raw]) -> Raw:
        """An array that is made while tracing or capturing belongs to that trace, so it is made anew each time."""
        if name in self._known:
            return self._known[name]
        raw = make()
        if not self.backend.tracing() and self.backend.fixed_shapes(raw) is None:
            self._known[name] = raw
        return raw

    def _once_for_the_dim(self, name: str, make: Callable[[], Raw]) -> Raw:
        """The same, but shared by all plans that are ``regrouped`` from the ready one of a Dim, on each stream."""
        common = None if self.backend.tracing() else self._known.get("common")
        queue = None if common is None else self.backend._queue(self.like)
        if common is None or queue is None:
            return make()
        if (name, queue) not in common:
            common[name, queue] = make()
        return common[name, queue]

    # What is known of each position. None stands for True throughout.

    def within(self) -> Raw:
        """Whether a position is valid, be it chosen or not."""
        if self._lengths is None:
            return self._inside
        return self._once(
            "within", lambda: self._both(self._inside, self.backend.elementwise("lt", self.steps(), self._lengths))
        )

    def valid(self) -> Raw:
        """Whether a position counts."""
        mask = self._mask
        return self.within() if mask is None else self._once("valid", lambda: self._both(self.within(), mask))

    def selected(self) -> Raw:
        """``valid`` as ``[groups, lines, width]``."""
        valid = self.valid()
        if valid is None:
            return self.backend.full(self.flat_shape, True, "bool", self.like)
        return self._flat(valid, self.width)

    def ones(self) -> Raw:
        """``selected`` as integers: ``[groups, lines * width]``."""
        groups, lines, width = self.flat_shape
        return self.backend.reshape(self.backend.cast(self.selected(), self.backend._index), [groups, lines * width])

    # What is known of each line and group.

    def multiples(self, step: Size) -> Raw:
        """Each line's number times ``step``, aligned."""
        return self.backend.reshape(self.backend._multiples(product(self.outer), step, self.like), [*self.outer, 1])

    def limits(self) -> Raw:
        """Each line's length, aligned."""
        lengths = self._lengths
        if lengths is None:
            lengths = self.backend.full([1] * (len(self.outer) + 1), self.width, self.backend._index, self.like)
        return lengths if self._inside is None else self.backend.where(self._inside, lengths, 0)

    def lengths(self) -> Raw:
        """Each line's length, over ``outer``."""
        return self.backend.reshape(self._flat(self.limits(), 1), self.outer)

    def counts(self) -> Raw:
        """How many positions count in each line: ``[groups, lines]``."""
        backend = self.backend
        if self._mask is None:
            return backend.reshape(self._flat(self.limits(), 1), self.flat_shape[:2])
        return self._once("counts", lambda: backend.reduce("sum", backend.cast(self.selected(), backend._index), 2, 0))

    def divisors(self, of_groups: bool) -> Raw:
        """The count of each line or group, but at least 1, in any shape."""
        of_groups = of_groups and len(self.outer) > self.kept

        def make() -> Raw:
            return self.backend.elementwise("maximum", self.totals() if of_groups else self.counts(), 1)

        name = f"divisors of {self.kept if of_groups else 'lines'}"
        return self._once(name, lambda: self._once_for_the_dim(name, make))

    def starts(self) -> Raw:
        """Each line's first packed row in its group: ``[groups, lines]``."""
        if self._starts is not None:
            return self._starts
        counts = self.counts()
        return self.backend.cumsum(counts, 1) - counts

    def offsets(self) -> Raw:
        """0, and the running sum of all counts."""
        backend = self.backend
        counts = backend.reshape(self.counts(), [product(self.outer)])
        return backend.cumsum(backend.concat([backend.reshape(backend._constant(0, counts), [1]), counts]), 0)

    def totals(self) -> Raw:
        """How many positions count in each group, over the groups' axes."""
        parts = self.ones() if self.masked else self.counts()
        return self.backend.reshape(self.backend.reduce("sum", parts, 1, 0), self.shape[: self.kept])

    def check_totals(self) -> None:
        """Assert those that are ``unchecked``, for a move that does not."""
        if self.unchecked is not None:
            (sizes, number), self.unchecked = self.unchecked, None
            wanted = number if sizes is None else index_beside(self.backend, sizes, self.like)
            problem = "rfx: the packed Dim has another number of positions than are selected."
            self.backend.check(self.backend.elementwise("eq", self.totals(), wanted), problem)

    def largest(self) -> Size:
        """The largest total. This may wait for a device."""
        backend, host = self.backend, self.on_host()
        if host is not None and host is not self:
            return host.largest()
        if self.kept == 0 and self.whole:
            return product(self.shape)
        has_mask = self.masked or "within" in self._known or backend.tracing()
        if self.kept == 0 and self._starts is None and has_mask:  # one op gives the index too
            selected = _may_vary(backend, backend.reshape(self.selected(), [product(self.shape)]))
            self._known["tight"] = self._once_for_the_dim("tight", lambda: backend.nonzero(selected))
            return backend.shape(self._known["tight"])[0]
        return largest_of(backend, backend.reshape(self.totals(), self.flat_shape[:1]))

    def with_lengths(self, lengths: Raw, width: Size | None, twin: Twin | None = None) -> Lines:
        """The same lines with other lengths, an array over ``outer`` that is 0 for a line that is padding."""
        backend, outer = self.backend, self.outer
        lengths = backend.broadcast_to(lengths, outer)
        if twin is not None:
            width = twin.host().width
        elif width is None:
            width = largest_of(backend, backend.reshape(lengths, [product(outer)]))
        lines = Lines(backend, self.like, [*outer, width], self.kept, False, (), None, None, False)
        lines._lengths = backend.reshape(lengths, [*outer, 1])
        return lines.pair(twin)

    def _starts_longest_first(self) -> Raw:
        backend, (groups, lines, width), counts = self.backend, self.flat_shape, self.counts()
        keys = backend.reshape(backend.arange(groups, self.like), [groups, 1]) * (width + 1) - counts
        order = self._known["order"] = backend.argsort(backend.reshape(keys, [groups * lines]))
        counts = backend.reshape(
            take_vector(backend, backend.reshape(counts, [groups * lines]), order), [groups, lines]
        )
        starts = backend.reshape(backend.cumsum(counts, 1) - counts, [groups * lines, 1])
        return backend.reshape(backend.scatter_rows("sum", starts, order, groups * lines, 0), [groups, lines])

    # Flat indices between the padded positions and `extent` packed rows a group. -1 has nothing to take.

    def pad_index(self, extent: Size) -> Raw:
        """For each padded position, its packed row."""
        return self._once("pad", lambda: self._pad_index(extent))

    def _pad_index(self, extent: Size) -> Raw:
        backend, (groups, lines, width), selected = self.backend, self.flat_shape, self.selected()
        # inductor would work this out again for every few columns; XLA, whose shapes are fixed, does not.
        if self._mask is None and (not backend.tracing() or backend.fixed_shapes(selected) is not None):
            index = backend.reshape(self.steps(), [width]) + backend.reshape(self.starts(), [groups, lines, 1])
        elif self.in_order:
            index = backend.reshape(backend.cumsum(self.ones(), 1), [groups, lines, width]) - 1
        else:
            index = backend.cumsum(backend.reshape(self.ones(), [groups, lines, width]), 2)
            index = index + backend.reshape(self.starts() - 1, [groups, lines, 1])
        index = backend.at_most(index, extent - 1)
        index = backend.where(selected & (index < extent), self._across_groups(index, extent), -1)
        return backend.reshape(index, [groups * lines * width])

    def pack_index(self, extent: Size, tight: bool) -> Raw:
        """For each packed row, its padded position. If ``tight``, one group fills the extent."""
        if tight and "tight" in self._known:
            return self._known["tight"]
        return self._once("pack", lambda: self._pack_index(extent))

    def _pack_index(self, extent: Size) -> Raw:
        backend, (groups, lines, width) = self.backend, self.flat_shape
        if self.masked:
            size = groups * extent
            numbers = backend.reshape(backend._numbers(groups * lines * width, self.like), [groups * lines * width, 1])
            found = backend.scatter_rows(
                "sum", numbers + 1, spilled(backend, self.pad_index(extent), size, self.like), size + 1, 0
            )
            return backend.reshape(backend.narrow(found, 0, size), [size]) - 1
        if not self.in_order:
            owners, steps = self.owners(extent)
            return backend.where(owners >= 0, owners * width + steps, -1)
        counts = self.counts()  # a row lies further on by the padding before it, which takes the tail beyond all lines
        index = self._sum_before(counts, width - counts, extent) + backend._numbers(extent, self.like)
        index = backend.where(index < lines * width, self._across_groups(index, lines * width), -1)
        return backend.reshape(index, [groups * extent])

    def _across_groups(self, index: Raw, size: Size) -> Raw:
        """Positions within each group of ``size``, with the groups as their first axis, as positions in all of them."""
        if self.kept == 0:
            return index
        backend, groups = self.backend, self.flat_shape[0]
        ones = [1] * (len(backend.shape(index)) - 1)
        return index + backend.reshape(backend._multiples(groups, size, self.like), [groups, *ones])

    def _sum_before(self, counts: Raw, values: Raw, extent: Size) -> Raw:
        """For each packed row, the sum of the values of the lines that end before it: ``[groups, extent]``.

        Both arrays are ``[groups, lines]``, in the packed order. Nothing is made for each padded position.
        """
        backend, (groups, lines, _) = self.backend, self.flat_shape
        ends = backend.elementwise("minimum", backend.at_most(backend.cumsum(counts, 1), extent), extent)
        ends = backend.reshape(self._across_groups(ends, extent + 1), [groups * lines])
        marks = backend.scatter_rows(
            "sum", backend.reshape(values, [groups * lines, 1]), ends, groups * (extent + 1), 0
        )
        return backend.cumsum(backend.narrow(backend.reshape(marks, [groups, extent + 1]), 1, extent), 1)

    def _in_packed_order(self) -> tuple[Raw, Raw | None]:
        """The counts, and unless that order is their own, the number of each line."""
        backend, (groups, lines, width), counts = self.backend, self.flat_shape, self.counts()
        if self.in_order:
            return counts, None
        order = self._known.get("order")
        if order is None:  # another engine has made the plan
            keys = self._across_groups(self.starts(), lines * width + 1)
            order = backend.argsort(backend.reshape(keys, [groups * lines]))
        counts = take_vector(backend, backend.reshape(counts, [groups * lines]), order)
        return backend.reshape(counts, [groups, lines]), order

    def tight_index(self) -> Raw | None:
        """The pack index, if it has given the extent. On the host it may only have been compared with a capacity."""
        return None if self.backend is NUMPY else self._known.get("tight")

    def owner_index(self, extent: Size) -> Raw:
        """For each packed row, its line."""
        return self._once("owners", lambda: self._owner_index(extent))

    def _owner_index(self, extent: Size) -> Raw:
        backend, (groups, lines, width), tight = self.backend, self.flat_shape, self.tight_index()
        if tight is not None:
            return backend.elementwise("floordiv", tight, width)
        counts, order = self._in_packed_order()
        owners = self._sum_before(counts, backend.full([groups, lines], 1, backend._index, self.like), extent)
        owners = backend.reshape(
            backend.where(owners < lines, self._across_groups(owners, lines), -1), [groups * extent]
        )
        return owners if order is None else take_vector(backend, order, owners, True, -1)

    def _steps_in_lines(self, extent: Size) -> Raw:
        backend, tight = self.backend, self.tight_index()
        if tight is not None and not self.masked:
            return backend.elementwise("mod", tight, self.width)
        counts = self._in_packed_order()[0]
        steps = backend._numbers(extent, self.like) - self._sum_before(counts, counts, extent)
        return backend.reshape(steps, [self.flat_shape[0] * extent])

    def owners(self, extent: Size) -> tuple[Raw, Raw]:
        """For each packed row, its line, and its place in that line if it has one."""
        return self.owner_index(extent), self._steps_in_lines(extent)

    def positions(self, extent: Size) -> Raw:
        """For each packed row, its place in its line, or 0: ``[groups..., extent]``."""
        backend, groups = self.backend, self.shape[: self.kept]
        steps = backend.reshape(self._steps_in_lines(extent), [*groups, extent])
        if self.tight_index() is not None:
            return steps
        totals = backend.reshape(self.totals(), [*groups, 1])  # the owners would take a second running sum
        return backend.where(backend.elementwise("lt", backend._numbers(extent, self.like), totals), steps, 0)


class Picks:
    """Each position of ``target`` that counts names a row of ``source``, whose lines are the target's groups.

    ``index`` is an int, or an array over the target's shape with these Axes. An op may set ``overlap``, if it knows
    that no more positions than that name the same row.
    """

    __slots__ = ("source", "target", "index", "axes", "mode", "overlap", "_flat")

    def __init__(self, source: Lines, target: Lines, index: Raw, axes: Axes, mode: int) -> None:
        self.source, self.target, self.index, self.axes, self.mode = source, target, index, axes, mode
        self.overlap: Size | None = None
        self._flat: Raw = None

    @property
    def most(self) -> Size:
        """How many positions may name the same row."""
        return product(self.target.shape[self.target.kept :]) if self.overlap is None else self.overlap

    def settle(self, backend: Backend) -> Picks:
        """Make a NumPy copy of an index of the backend's that C would read in place. Then it may be overwritten."""
        if self.target.handle is not None and self._flat is None and not isinstance(self.index, int):
            self.index = np.array(self.index if type(self.index) is np.ndarray else backend.to_numpy(self.index))
        return self

    def flat(self, problem: str = "") -> Raw:
        """The flat position in the source of each in the target, or -1. The first call checks the indices."""
        if self._flat is not None:
            return self._flat
        source, target, backend = self.source, self.target, self.target.backend
        ones = [1] * (len(target.outer) + 1 - target.kept)
        limits = backend.reshape(source.lengths(), [*source.outer, *ones])
        if isinstance(self.index, int):
            index = backend.full(
                [1] * (len(target.outer) + 1), index_number(backend, self.index), backend._index, target.like
            )
        else:
            index = target.aligned(index_beside(backend, self.index, target.like), self.axes)
        clips = self.mode in (CLIP, MIRROR)
        if self.mode == MIRROR:
            index = backend.elementwise("abs", index)
            index = backend.elementwise("minimum", index, backend.elementwise("sub", limits * 2 - 2, index))
        if clips:
            index = backend.elementwise("minimum", backend.elementwise("maximum", index, 0), limits - 1)
        elif self.mode == FROM_END:
            index = backend.elementwise("add", index, limits)
        inside, valid = index >= 0, target.valid()
        if not clips:
            inside = backend.elementwise("and_", inside, backend.elementwise("lt", index, limits))
        if self.mode in (STRICT, FROM_END):
            fine = inside if valid is None else backend.where(valid, inside, True)
            if backend is not NUMPY:
                backend.check(fine, problem)
            elif not fine.all() and product(target.shape):
                raise Refused
        flat = backend.elementwise(
            "add", index, backend.reshape(source.multiples(source.width), [*source.outer, *ones])
        )
        flat = backend.where(inside if valid is None else backend.elementwise("and_", valid, inside), flat, -1)
        self._flat = backend.reshape(backend.broadcast_to(flat, [*target.outer, target.width]), [product(target.shape)])
        return self._flat
