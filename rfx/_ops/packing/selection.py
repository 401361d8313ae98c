"""Selections: which padded position each packed row is, and the moves between the two.

Packing, selecting and their inverses all look at a Tensor as ``[groups, lines, width, row]``. The Dims that stay are
the groups, the last packed Dim is the width, and the other packed Dims are the lines. An op gets its ``Positions``
from a recipe, makes a ``Selection`` of them with a new packed Dim or a given one, and moves each Tensor by that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._backends import NUMPY, Backend, Number, Size
from ..._backends.dtypes import fill_value
from ..._core.call import Call, call_nearest
from ..._core.dim import Dim, as_size, full_dim, remember_selection, sized_dim
from ..._core.frames import Frame, frame_of, selecting
from ..._core.queues import guard_lengths
from ..._core.recipes import recipe
from ..._core.row_order import RowOrder, check_order, order_of, remember_order
from ..._core.site import Site, site_of, site_of_data
from ..._core.sizes import packed_dim
from ..._core.structure import (
    axes_of,
    check_dims,
    check_has,
    check_one_time_dim,
    depends_on,
    describe,
    outer_first,
    union,
    without,
)
from ..._core.tensor import Tensor, check_tensor, make
from ..._core.totals import most_positions, remember_total
from ..._engines import adjoints
from ..._engines.axes import Axes
from ..._engines.choose import choose
from ..._engines.plans import Lines, Packed
from ..._engines.portable import Engine
from ..._engines.portable.indices import selected
from ..carry import Carrier, Entries, called, carried_by, check_entries, feature_among

#: A Selection as a recipe takes it: the Dims that stay, those that are packed, the packed Dim, the plan's backend.
Outline = tuple[tuple[Dim, ...], tuple[Dim, ...], Any, Backend]


class Positions(NamedTuple):
    """What a recipe knows of the positions that are selected."""

    site: Site  # of the lengths and the mask, wherever the data is
    frame: Frame
    groups: tuple[Dim, ...]  # the Dims that stay
    dims: tuple[Dim, ...]  # and those that are packed
    order: RowOrder


def positions_of(op: str, dims: Any, mask: Tensor | None, sized: Sequence[Dim], *, longest_first: bool) -> Positions:
    """Check ``dims`` and the mask. ``sized`` has the packed Dim if that is known, since its extent may be traced."""
    dims = check_dims(op, dims)
    if not dims:
        raise ValueError(f"{op}: dims is empty. Pass the Dims to pack, outermost first.")
    if mask is not None:
        if check_tensor(op, "the mask", mask)._dtype != "bool":
            raise TypeError(f"{op}: the mask must be bool, got {mask._dtype}. Compare it, as in `mask != 0`.")
        if not any([dim in mask._dims for dim in dims]):  # it may lack some, but lacking all is a mistake
            check_has(op, "the mask", mask._dims, dims)
    groups = without(union(() if mask is None else mask._dims, outer_first(dims)), dims)
    padded = check_dims(op, groups + dims)
    for dim in groups:
        if depends_on(dim, dims):
            raise ValueError(
                f"{op}: the sizes of {describe([dim])} depend on the Dims {describe(dims)}, "
                "so it cannot stay while they are packed. Add it to dims."
            )
    if longest_first:
        check_sequences(op, "enforce_sorted", padded)
    site = site_of(op, [] if mask is None else [mask], padded, sized=sized)
    raw, axes = (None, None) if mask is None else (mask._raw, axes_of(mask._dims, padded))
    frame = selecting(frame_of(groups, dims), raw, axes, longest_first)
    return Positions(site, frame, groups, dims, order_of(dims, longest_first))


def has_sequences(padded: Sequence[Dim]) -> bool:
    return not any([padded[-1] in dim._deps for dim in padded])


def check_sequences(op: str, what: str, padded: Sequence[Dim]) -> None:
    if not has_sequences(padded):
        raise ValueError(
            f"{op}: {what} needs each sequence to be contiguous, but {describe(padded)} is a time-major "
            "order. Put the Dim with the lengths last."
        )


def as_capacity(op: str, capacity: Any) -> tuple[Size, tuple[Dim, ...]]:
    """A capacity as an extent, and a Dim of that extent if it is a symbol, for ``positions_of``."""
    capacity, backend = as_size(op, "capacity", capacity)
    return capacity, () if backend is NUMPY else (full_dim(None, capacity, backend),)


class Arrangement(NamedTuple):
    """What a recipe knows of one Tensor's way from the padded to the packed Dims, or back."""

    site: Site
    axes: Axes
    rest: tuple[Dim, ...]
    carried: tuple[Dim, ...]
    feature: Dim | None


def _arrangement(site: Site, x: Tensor, old: tuple[Dim, ...], new: tuple[Dim, ...]) -> Arrangement:
    rest = without(x._dims, old)
    return Arrangement(site, axes_of(x._dims, old + rest), rest, carried_by(x, old), feature_among(x, new + rest))


def packing_moves(op: str, entries: Entries, outline: Outline) -> tuple[Arrangement, ...]:
    """The packed Dim is None if it is yet to be made, with a name that no other has."""
    (groups, gone, dim, plan_backend), held = outline, union(*[x._dims for x in entries.values()])
    padded, packed = groups + gone, groups if dim is None else (*groups, dim)
    if held and without(held, padded) == held:  # it may lack some, but lacking all is a mistake
        check_has(op, "the source", held, gone)
    for key, x in entries.items():
        check_dims(op, union(x._dims, padded))
        check_dims(op, packed + without(x._dims, padded))
        unaffected = [dim for dim in x._dims if not depends_on(dim, gone)]
        remedy = " To repeat the sequences, gather them at the coords of a Packing."
        check_one_time_dim(op, called(key), x._dims, (*gone, *unaffected), gone, remedy=remedy)
    return tuple([_arrangement(site_of_data(op, x, packed, plan_backend), x, padded, groups) for x in entries.values()])


def check_packed(op: str, entries: Entries, dim: Dim) -> None:
    check_entries(op, entries)
    check_dims(op, [dim])
    for key, x in entries.items():
        check_has(op, called(key), x._dims, [dim])


def padding_moves(op: str, entries: Entries, outline: Outline) -> tuple[Arrangement, ...]:
    groups, dims, dim, plan_backend = outline
    padded, packed = groups + dims, check_dims(op, (*groups, dim))
    for x in entries.values():
        check_dims(op, padded + without(x._dims, packed))
    return tuple([_arrangement(site_of_data(op, x, packed, plan_backend), x, packed, padded) for x in entries.values()])


@recipe
def moves_recipe(op: str, name: str, entries: Entries, outline: Outline) -> tuple[Arrangement, ...]:
    """For a Selection that exists."""
    if name == "pack":
        check_entries(op, entries)
        return packing_moves(op, entries, outline)
    _, _, dim, _ = outline
    check_packed(op, entries, dim)
    return padding_moves(op, entries, outline)


class Selection:
    """Some positions, and the packed Dim that has a row for each. ``planner`` has made the plan."""

    __slots__ = ("planner", "groups", "dims", "mask", "plan", "dim", "outline", "queue")

    def __init__(self, planner: Engine, positions: Positions, plan: Packed, dim: Dim) -> None:
        self.planner, self.plan, self.dim = planner, plan, dim
        self.groups, self.dims, self.mask = positions.groups, positions.dims, positions.frame.mask
        self.outline: Outline = self.groups, self.dims, dim, planner.backend
        self.queue = None if planner.device is None else planner.backend._queue(planner.device)

    def guard_plan(self) -> None:
        """Call this before a later op reads a plan on a device, which it may do on another queue."""
        if self.queue is None or self.queue != self.planner.backend._queue(self.planner.device):
            self.plan.hold_for_queue()

    def selected(self) -> Tensor:
        lines = self.plan.lines
        return make(lines.backend.reshape(selected(lines), lines.shape), self.groups + self.dims, lines.backend, "bool")

    def call_for(self, op: str, site: Site, dims: Sequence[Dim] = (), dtype: str = "bool") -> Call:
        """Beside the data, unless that is on the host and the plan is not."""
        planner = self.planner
        where: Site | Engine = site
        if self.plan.lines.backend is not NUMPY:
            where = choose(planner.backend, site.arrays if planner.device is None else (*site.arrays, planner.device))
        call = Call(op, where, dims, dtype)
        if call.device is not None:
            guard_lengths((*self.groups, *self.dims, self.dim), call.backend, call.device)
        return call

    def move(
        self,
        op: str,
        name: str,
        entries: Entries,
        moves: Sequence[Arrangement],
        *,
        value: Any = 0,
        carrier: Carrier | None = None,
    ) -> list[Tensor]:
        """``"pack"`` or ``"pad"`` each entry, from any axis order, with ``value`` wherever no row goes."""
        results, new = [], (*self.groups, self.dim) if name == "pack" else self.groups + self.dims
        if len(entries) == 0:  # no move will assert the totals
            self.planner.assert_totals(self.plan)
        for x, (site, axes, rest, carried, feature) in zip(entries.values(), moves):
            fill: Number | None = None if type(value) is int and value == 0 else fill_value(op, value, x._dtype)
            dims = new + rest
            call = self.call_for(op, site, dims, x._dtype)
            raw = adjoints.move(call.engine, name, self.plan, call.raw(x), axes=axes, fill=fill)
            y = call.moved(x, raw, dims, feature)
            if carried:
                carrier = carrier or self.carrier(op, name)
                y = carrier.mend(y, carried, fill)
            results.append(y)
        return results

    def carrier(self, op: str, name: str, adopt: Any = None) -> Carrier:
        def move(sizes: Tensor, carrier: Carrier) -> Tensor:
            entries = {None: sizes}
            return self.move(op, name, entries, moves_recipe(op, name, entries, self.outline), carrier=carrier)[0]

        def taken_along(old: Dim, sizes: Tensor) -> Dim:
            new, source = sized_dim(op, sizes, old._name, old.capacity), old._size
            return new if source is None else remember_selection(new, (source._raw, self.mask))

        return Carrier(op, self.dims, move, taken_along) if name == "pack" else Carrier(op, [self.dim], move, adopt)


def select(op: str, positions: Positions, name: str, capacity: Size | None) -> Selection:
    """With a new packed Dim of that name."""
    call = Call(op, positions.site)
    dim, plan = packed_dim(call, call.plan(positions.frame), positions.groups, name, capacity)
    if len(positions.groups) > 0:
        remember_total(dim, most_positions(positions.frame.dims))
    # A selection of packed rows leaves them in their order.
    return Selection(call.engine, positions, plan, remember_order(dim, positions.order or positions.dims[-1]._order))


def select_as(op: str, positions: Positions, dim: Dim, holder: str | None) -> Selection:
    """With the packed Dim that ``holder`` has, whose sizes are checked. None says that they are known to be right."""
    call, groups = Call(op, positions.site), positions.groups
    plan = Packed(call.plan(positions.frame), dim._extent, len(groups) == 0 and not dim._padded)
    if holder is None:
        return Selection(call.engine, positions, plan, dim)
    order = positions.order or positions.dims[-1]._order
    if dim._order != order:
        check_order(op, dim, order)
    checked = _checked_by_an_engine(call.engine, plan, groups, dim)
    if checked is None:
        _check_totals(op, positions, plan.lines, dim, holder)
    return Selection(call.engine, positions, checked or plan, dim)


def _checked_by_an_engine(planner: Engine, plan: Packed, groups: tuple[Dim, ...], dim: Dim) -> Packed | None:
    """The plan, if each group is known to select as many positions as the Dim has there, or a move will assert it."""
    if not dim._padded or dim._size is None:
        return planner.packed_as(plan, dim._extent, None) if type(dim._extent) is int else None
    if dim._deps != groups and without(dim._deps, groups):
        return None
    sizes, axes = dim._size._raw, None if dim._deps == groups else axes_of(dim._deps, groups)
    checked = choose(dim._backend, [sizes]).packed_as(plan, sizes, axes)
    return None if checked is None or (plan.lines.backend is NUMPY and plan.lines.largest() > dim._extent) else checked


def _check_totals(op: str, positions: Positions, lines: Lines, dim: Dim, holder: str) -> None:
    lines, masked = lines.on_host() or lines, positions.frame.mask is not None
    counts = make(lines.totals(), positions.groups, lines.backend, lines.backend._index)
    dims = union(positions.groups, dim._deps)
    at = call_nearest(op, [counts], [dim, *dims])
    wanted, given = at.align(counts, dims), at.sizes(dim, dims) if dim._padded else dim._extent
    subject = "the mask selects" if masked else "the lengths give"
    at.require(
        at.backend.elementwise("eq", wanted, given),
        dims,
        f"{subject} another number of positions than {holder} has",
        f"Use the {'mask' if masked else 'Dims'} that '{dim._name}' was made from.",
        shown=(wanted, given) if dim._padded else (wanted,),
        explain=lambda where, wanted, given=given: (
            f"{subject} {wanted} positions of {describe(positions.dims)}{where}, "
            f"but {holder} has {given} along {dim._name!r}"
        ),
    )
