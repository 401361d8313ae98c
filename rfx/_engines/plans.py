"""Plans: what a primitive is told about which positions of an array count, and where each row goes.

A plan sees an array as ``[groups..., lines..., width, row...]``. A *line* is one sequence's rows. Padded, they are the
first positions along the width, or those that a mask chooses. Packed, the lines of a group lie end to end, as
``[groups..., extent, row...]``.

An engine turns a ``Layout`` into ``Lines``, and the other plans here are made of those. No plan changes once it is
made, and it copies what it needs, so an array that is overwritten later does not change it either.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._backends import NUMPY, Backend, Device, Raw, Size, under_dynamo
from .axes import Axes, product

#: Positions along an axis are valid below the sizes in an array, which has those Axes.
Bound = tuple[int, Raw, Axes]
# What an index outside its line means: an error, the nearest row, an error once it is counted from the end, no row,
# or the nearest row once it is mirrored at the first row and then at the last.
STRICT, CLIP, FROM_END, SKIP, MIRROR = range(5)
FLIP_SOURCE, FLIP_TARGET = 1, 2  # which side of a Copy or a Slide counts its rows from the end of each line
ONE_SOURCE, ONE_TARGET = 4, 8  # which side of a Slide has one row for each line, in place of its packed rows
MOST_SHARED = 2**24  # positions, for which a Dim on a device holds a mask


class Refused(ValueError):
    """A length or an index on the host is out of range. The op, which knows the Dims, says which."""


class Unfixed(Exception):
    """A shape would depend on values, which the running ``mode`` forbids."""

    def __init__(self, mode: str) -> None:
        self.mode = mode


def shaping(backend: Backend, raw: Raw) -> Raw:
    """An array whose values are about to decide a shape."""
    mode = backend.fixed_shapes(raw)
    if mode is not None:
        raise Unfixed(mode)
    return raw


def largest_of(backend: Backend, vector: Raw) -> Size:
    """The largest of 0 and some integers, as an extent. This may wait for a device."""
    return backend.size(backend.elementwise("maximum", backend.reduce("max", shaping(backend, vector), 0, 0), 0))


class Layout(NamedTuple):
    """What is to be planned: the positions of ``shape`` that are within all bounds, and that the mask chooses."""

    shape: list[Size]
    group_axes: int = 0  # so many of its first axes are the groups
    widthless: bool = False  # each line is one position, so the width has no axis
    bounds: Sequence[Bound] = ()
    mask: Raw = None
    mask_axes: Axes = None
    longest_first: bool = False  # the order in which the lines are packed


class Lines:
    """The positions of ``shape`` that count. The plan's arrays are of ``backend``, on ``device``.

    An array is *aligned* if it has an axis for each of ``outer`` and one for the width, some of them of size 1.
    """

    # These are aligned, or None if they would limit nothing.
    sizes: Raw = None  # of each line
    inside: Raw = None  # whether a line is valid
    mask: Raw = None  # whether a position counts, if the two above cannot tell
    in_order = True
    handle: Any = None  # the plan as the C kernels read it, if they made it
    # Where the lengths are on the host and on a device, `mirrors` gives a new plan its twin on the other side.
    host: Lines | None = None
    near: tuple[Lines, Any] | None = None  # with the queue that it serves

    def __init__(
        self,
        backend: Backend,
        device: Device,
        layout: Layout,
        *,
        sizes: Raw = None,
        inside: Raw = None,
        mask: Raw = None,
        starts: Raw = None,
        shared: dict[Any, Raw] | None = None,
    ) -> None:
        self.backend, self.device = backend, device
        self.shape, self.group_axes, self.widthless = layout[:3]
        self.sizes, self.inside, self.mask = sizes, inside, mask
        self._starts, self.in_order = starts, starts is None
        self._made: dict[Any, Raw] = {}
        self._shared = shared

    @property
    def groups(self) -> list[Size]:
        return self.shape[: self.group_axes]

    @property
    def outer(self) -> list[Size]:
        """The axes of the groups and of the lines."""
        return self.shape if self.widthless else self.shape[:-1]

    @property
    def width(self) -> Size:
        return 1 if self.widthless else self.shape[-1]

    @property
    def flat_shape(self) -> list[Size]:
        """``[groups, lines, width]``."""
        return [product(self.groups), product(self.outer[self.group_axes :]), self.width]

    @property
    def masked(self) -> bool:
        """Whether a line may have holes."""
        return self.mask is not None

    @property
    def whole(self) -> bool:
        """Whether all positions are known to count."""
        return self.sizes is None and self.inside is None and self.mask is None

    def arrays(self) -> Sequence[Raw | None]:
        """Those that the plan is made of."""
        return self.sizes, self.inside, self.mask, self._starts

    def on_host(self) -> Lines | None:
        """The same plan on the host, if that needs no waiting. Its order may not be kept."""
        return self if self.backend is NUMPY else None if under_dynamo() else self.host

    def regrouped(self, group_axes: int) -> Lines:
        """A plan of plain lengths on a device, with other axes as its groups. It holds on to no data."""
        shared = {} if self._shared is None and product(self.shape) <= MOST_SHARED else self._shared
        return Lines(self.backend, self.sizes, Layout(self.shape, group_axes), sizes=self.sizes, shared=shared)

    def once(self, name: Any, make: Callable[[], Raw], shared: bool = False) -> Raw:
        """``make()``, which follows from the plan alone, and so is kept: a Packing makes each of its indices once.

        What is ``shared`` follows from the lengths alone, and serves all plans that are regrouped from a Dim's. On a
        device an array serves only the queue that made it, since no other would wait for it. One that is made while
        tracing or capturing belongs to that trace, and is not kept.
        """
        made = self._made
        if self.device is not None and (queue := self.backend._queue(self.device)) is not None:
            made, name = self._shared if shared and self._shared is not None else made, (name, queue)
        if name in made:
            return made[name]
        raw = make()
        if not self.backend.tracing() and self.backend.fixed_shapes(raw) is None:
            made[name] = raw
        return raw

    def flat(self, aligned: Raw, width: Size) -> Raw:
        """An aligned array as ``[groups, lines, width]``."""
        raw = self.backend.broadcast_to(aligned, [*self.outer, width])
        return self.backend.reshape(raw, [*self.flat_shape[:2], width])

    def limits(self) -> Raw:
        """Each line's length, aligned."""
        sizes = self.sizes
        if sizes is None:
            sizes = self.backend.full([1] * (len(self.outer) + 1), self.width, self.backend._index, self.device)
        return sizes if self.inside is None else self.backend.where(self.inside, sizes, 0)

    # Another engine's plan may have these at hand.

    def lengths(self) -> Raw:
        """Each line's length, over ``outer``."""
        return self.backend.reshape(self.flat(self.limits(), 1), self.outer)

    def counts(self) -> Raw:
        """How many positions count in each line: ``[groups, lines]``."""
        if self.mask is None:
            return self.backend.reshape(self.flat(self.limits(), 1), self.flat_shape[:2])
        return self.once("counts", lambda: self.backend.reduce("sum", self._ones(), 2, 0))

    def starts(self) -> Raw:
        """Each line's first packed row in its group: ``[groups, lines]``."""
        if not self.in_order:
            return self._starts
        counts = self.counts()
        return self.backend.cumsum(counts, 1) - counts

    def offsets(self) -> Raw:
        """0, and the running sum of all counts."""
        backend = self.backend
        counts = backend.reshape(self.counts(), [product(self.outer)])
        return backend.cumsum(backend.concat([backend.reshape(backend._constant(0, counts), [1]), counts]), 0)

    def totals(self) -> Raw:
        """How many positions count in each group, over ``groups``."""
        backend, (groups, lines, width) = self.backend, self.flat_shape
        parts = backend.reshape(self._ones(), [groups, lines * width]) if self.masked else self.counts()
        return backend.reshape(backend.reduce("sum", parts, 1, 0), self.groups)

    def largest(self) -> Size:
        """The largest total. This may wait for a device."""
        host = self.on_host()
        if host is not None and host is not self:
            return host.largest()
        if self.group_axes == 0 and self.whole:
            return product(self.shape)
        return largest_of(self.backend, self.backend.reshape(self.totals(), self.flat_shape[:1]))

    def _ones(self) -> Raw:
        return self.backend.cast(self.flat(self.mask, self.width), self.backend._index)


class Packed(NamedTuple):
    """The lines of each group end to end, in ``extent`` rows."""

    lines: Lines
    extent: Size
    tight: bool  # there is one group, and it fills the extent
    sources: Raw = None  # each row's flat padded position, if those were found in order to count them
    totals: tuple[Raw, int] | None = None  # what a move is to assert of each group: an array, or else None and an int

    def reversed(self) -> Packed:
        """For the move back, which need not check again."""
        return self if self.totals is None else self._replace(totals=None)

    def hold_for_queue(self) -> None:
        """Call this before another queue than the one that made the plan reads it."""
        backend = self.lines.backend
        if backend is not NUMPY:  # each queue uploads a plan of the host's for itself
            for raw in (*self.lines.arrays(), self.sources):
                if raw is not None:
                    backend._hold_for_queue(raw)


class Copy(NamedTuple):
    """Row j of each target line is row ``first + j`` of the source's line, if it has one."""

    source: Lines
    target: Lines
    first: Raw = 0  # an int, or an array over the lines
    flips: int = 0
    between: int = 0  # the array has so many axes between those of the lines and the width
    complete: bool = False  # it is known that the source has each of these rows

    def reversed(self) -> Copy:
        return Copy(self.target, self.source, self.first * -1, _swapped(self.flips), self.between)


class Slide(NamedTuple):
    """A Copy within the lines of packed rows. A side that the flags name is ``[lines..., row...]`` instead."""

    packed: Packed
    first: int
    flags: int

    def reversed(self) -> Slide:
        return Slide(self.packed, -self.first, _swapped(self.flags))


def _swapped(flags: int) -> int:
    """What held for the source holds for the target, and the other way round."""
    return (flags & (FLIP_SOURCE | ONE_SOURCE)) << 1 | (flags & (FLIP_TARGET | ONE_TARGET)) >> 1


class Scan(NamedTuple):
    """The running sum within each line, padded or packed: from its start, or ``backward`` from its end.

    At each step the sum so far is multiplied by ``discount``, which is above 0 and at most 1.
    """

    rows: Lines | Packed
    backward: bool = False
    discount: float = 1.0

    def reversed(self) -> Scan:
        return Scan(self.rows, not self.backward, self.discount)


class Chosen(NamedTuple):
    """Of the values in some sequences, those count at which a mask is True. It has an axis for each of the array's."""

    rows: Lines | Packed
    mask: Raw
    compact: tuple[Packed, Lines | Packed] | None = None  # how to pack just those values, and their sequences then


class Picks(NamedTuple):
    """Each position of ``target`` that counts names a row of ``source``, whose lines are the target's groups."""

    source: Lines
    target: Lines
    indices: Raw  # an int, or an array over the target's shape
    axes: Axes
    outside: int  # STRICT and its kin
    overlap: Size | None = None  # no more positions than this name the same row, if the op knows that
    found: Any = None  # what `Engine.pick` has worked out of these

    @property
    def most(self) -> Size:
        """How many positions may name the same row."""
        return product(self.target.shape[self.target.group_axes :]) if self.overlap is None else self.overlap
