"""Selections: which padded position each packed row is, and the moves between the two.

Packing, selecting and their inverses all look at a Tensor as ``[groups, lines, width, row]``. The Dims that stay are
the groups, the last packed Dim is the width, and the other packed Dims are the lines.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._backends import NUMPY, Backend, Number, Raw, Size
from .._backends.dtypes import fill_value
from .._core.dim import Dim, as_size, full_dim, remember_selection, sized_dim
from .._core.frames import Frame, frame_of, plan
from .._core.placement import Site, check_volume, engine_at, nearest, site_of
from .._core.recipes import recipe
from .._core.row_order import RowOrder, check_order, order_of, remember_order
from .._core.sizes import dim_of_totals
from .._core.structure import (
    axes_of,
    check_dims,
    check_has,
    check_replayed,
    depends_on,
    describe,
    extents,
    outer_first,
    union,
    without,
)
from .._core.tensor import Tensor, check_tensor, make
from .._engines import gradients, time_major
from .._engines.choice import choose
from .._engines.interface import Engine
from .._engines.lines import Axes
from .carry import Carrier, called, carried_by, check_entries, feature_among


class Choice(NamedTuple):
    """What a recipe knows of a selection."""

    site: Site
    frame: Frame
    mask: Raw
    mask_axes: Axes
    order: RowOrder


def choice_of(op: str, dims: Any, mask: Tensor | None, longest_first: bool, given: Sequence[Dim]) -> Choice:
    """Check ``dims`` and the mask. If the packed Dim is ``given`` and traced, the plan must be traced too."""
    dims = check_dims(op, dims)
    if not dims:
        raise ValueError(f"{op}: dims is empty. Pass the Dims to pack, outermost first.")
    if mask is None:
        groups = without(outer_first(dims), dims)
        check_dims(op, groups + dims)
    else:
        if check_tensor(op, "the mask", mask)._dtype != "bool":
            raise TypeError(f"{op}: the mask must be bool, got {mask._dtype}. Compare it, as in `mask != 0`.")
        if not any([dim in mask._dims for dim in dims]):  # it may lack some, but lacking all is a mistake
            check_has(op, "the mask", mask._dims, dims)
        groups = without(union(mask._dims, outer_first(dims)), dims)
        check_dims(op, groups + dims)
    for dim in groups:
        if depends_on(dim, dims):
            raise ValueError(
                f"{op}: the sizes of {describe([dim])} depend on the Dims {describe(dims)}, "
                "so it cannot stay while they are packed. Add it to dims."
            )
    if longest_first:
        check_sequences(op, "enforce_sorted", groups + dims)
    site = site_of(op, [] if mask is None else [mask], groups + dims)
    if site.backend is NUMPY:
        site = Site(NUMPY, site.arrays, (*site.others, *[dim._backend for dim in given if dim._backend is not NUMPY]))
    frame, order = frame_of(groups, dims), order_of(dims, longest_first)
    if mask is None:
        return Choice(site, frame, None, None, order)
    return Choice(site, frame, mask._raw, axes_of(mask._dims, groups + dims), order)


def has_sequences(padded: Sequence[Dim]) -> bool:
    return not any([padded[-1] in dim._deps for dim in padded])


def check_sequences(op: str, what: str, padded: Sequence[Dim]) -> None:
    if not has_sequences(padded):
        raise ValueError(
            f"{op}: {what} needs each sequence to be contiguous, but {describe(padded)} is a time-major "
            "order. Put the Dim with the lengths last."
        )


def as_capacity(op: str, capacity: Any) -> tuple[Size, tuple[Dim, ...]]:
    """A capacity as an extent, and what to give ``choice_of`` for it."""
    capacity, backend = as_size(op, "capacity", capacity)
    return capacity, () if backend is NUMPY else (full_dim(None, capacity, backend),)


class Move(NamedTuple):
    """What a recipe knows of one Tensor's way from the padded to the packed Dims, or back."""

    site: Site
    axes: Axes
    rest: tuple[Dim, ...]
    carried: tuple[Dim, ...]
    feature: Dim | None


def _move(op: str, x: Tensor, over: tuple[Dim, ...], kept: tuple[Dim, ...], dims: Sequence[Dim], home: Backend) -> Move:
    rest, site = without(x._dims, over), site_of(op, [x], dims, home)
    feature = feature_among(x, kept + rest)
    return Move(
        Site(site.backend, (x._raw,), site.others), axes_of(x._dims, over + rest), rest, carried_by(x, over), feature
    )


def packing_moves(
    op: str, entries: dict[Any, Any], padded: tuple[Dim, ...], kept: int, dim: Dim | None, home: Backend
) -> tuple[Move, ...]:
    """``dim`` is None if it is yet to be made, with a name that no other has."""
    packed = padded[:kept] + (() if dim is None else (dim,))
    held = union(*[x._dims for x in entries.values()])
    if held and without(held, padded) == held:  # it may lack some, but lacking all is a mistake
        check_has(op, "the source", held, padded[kept:])
    for x in entries.values():
        check_dims(op, union(x._dims, padded))
        check_dims(op, packed + without(x._dims, padded))
        _refuse_a_second_time_dim(op, x, padded[kept:])
    return tuple([_move(op, x, padded, padded[:kept], packed, home) for x in entries.values()])


def _refuse_a_second_time_dim(op: str, x: Tensor, dims: tuple[Dim, ...]) -> None:
    lacking = [dim for dim in without(dims, x._dims) if dim._deps]
    own = [dim for dim in without(x._dims, dims) if depends_on(dim, dims)]
    if lacking and own:
        raise ValueError(
            f"{op}: a source over {describe(x._dims)} lacks {describe(lacking)}, so each row would get a whole "
            f"sequence along {describe(own)}. If these are one axis, share its Dim by collate's time_dims= or "
            "replace_dim. To repeat the sequences, gather them at the coords of a Packing."
        )


def whole_site(choice: Choice, moves: Sequence[Move]) -> Site | None:
    """For a recipe: the site of the plan and the data together, if they are of one backend."""
    backend, arrays, others = choice.site
    if any([move.site.backend is not backend or move.site.others != others for move in moves]):
        return None
    return Site(backend, arrays + tuple([move.site.arrays[0] for move in moves]), others)


def one_engine(whole: Site | None) -> Engine | None:
    """The engine for both the plan and the moves, if C can read all of their arrays. Else each chooses its own."""
    engine = None if whole is None else engine_at(whole)
    return engine if engine is not None and engine.name == "native" else None


def check_packed(op: str, entries: dict[Any, Any], dim: Dim) -> None:
    check_entries(op, entries)
    check_dims(op, [dim])
    for key, x in entries.items():
        check_has(op, called(key), x._dims, [dim])


def padding_moves(
    op: str, entries: dict[Any, Any], padded: tuple[Dim, ...], kept: int, dim: Dim, home: Backend
) -> tuple[Move, ...]:
    packed = check_dims(op, (*padded[:kept], dim))
    for x in entries.values():
        check_dims(op, padded + without(x._dims, packed))
    return tuple([_move(op, x, packed, padded, packed, home) for x in entries.values()])


@recipe
def _moves(
    op: str,
    packing: bool,
    entries: dict[Any, Any],
    groups: tuple[Dim, ...],
    dims: tuple[Dim, ...],
    dim: Dim,
    home: Backend,
) -> tuple[tuple[Move, ...]]:
    check_entries(op, entries) if packing else check_packed(op, entries, dim)
    return ((packing_moves if packing else padding_moves)(op, entries, groups + dims, len(groups), dim, home),)


def totals_of(frame: Frame, dim: Dim) -> tuple[Raw, Axes] | None:
    """For a recipe: the sizes of a packed Dim as an engine compares them with a plan's totals, if it can."""
    groups = frame.dims[: frame.kept]
    if not dim._padded or dim._size is None:
        return None, None
    return None if without(dim._deps, groups) else (dim._size._raw, axes_of(dim._deps, groups))


class Selection:
    """The selected positions of some Dims. With a packed Dim, from ``create_dim`` or ``use_dim``, it can move."""

    __slots__ = ("planner", "lines", "groups", "dims", "mask", "masked", "order", "dim")
    dim: Dim

    def __init__(self, op: str, choice: Choice, longest_first: bool, engine: Engine | None = None) -> None:
        site, frame, mask, mask_axes, order = choice
        self.planner = planner = engine or engine_at(site)  # beside the lengths and the mask, wherever the data is
        dims, kept = frame.dims, frame.kept
        self.groups, self.dims, self.mask, self.masked = dims[:kept], dims[kept:], mask, mask is not None
        self.order = order or dims[-1]._order  # a selection of packed rows leaves them in their order
        lines = None
        if dims[0]._deps and kept == 0 and mask is None:  # a time-major order
            lines = time_major.sparse_plan(planner, extents(dims), frame.bounds)
        self.lines = lines or plan(op, planner, frame, mask, mask_axes, longest_first)

    def create_dim(self, op: str, name: str, capacity: Size | None) -> None:
        self.dim = dim_of_totals(op, self.planner, self.lines, self.groups, name, capacity)
        remember_order(self.dim, self.order)

    def use_dim(self, op: str, dim: Dim, totals: tuple[Raw, Axes] | None, holder: str, moves: Sequence[Move]) -> None:
        """The number of selected positions must be the size of ``dim``, in every group. A move may check that."""
        self.dim = dim
        if dim._order != self.order:
            check_order(op, dim, self.order)
        planner, lines = self.planner, self.lines
        if totals is None:
            known = False
        elif dim._padded:
            known = choose(dim._backend, totals[:1]).has_totals(lines, *totals)
            known = known and (lines.backend is not NUMPY or lines.largest() <= dim._extent)
        else:
            known = type(dim._extent) is int and planner.has_totals(lines, dim._extent, None)
        if not known:
            self._check_totals(op, holder)
        elif not moves:
            lines.check_totals()

    def _check_totals(self, op: str, holder: str) -> None:
        dim, lines = self.dim, self.lines.on_host() or self.lines
        counts = make(lines.totals(), self.groups, lines.backend, lines.backend._index)
        frame = union(self.groups, dim._deps)
        at = nearest(op, [counts], [dim, *frame])
        wanted, given = at.align(counts, frame), at.sizes(dim, frame)
        subject = "the mask selects" if self.masked else "the lengths give"
        remedy = f"Use the {'mask' if self.masked else 'Dims'} that '{dim._name}' was made from."
        at.require(
            at.backend.elementwise("eq", wanted, given),
            frame,
            ValueError,
            f"{op}: {subject} another number of positions than {holder} has. {remedy}",
            lambda position, wanted, given: (
                f"{op}: {subject} {wanted} positions of {describe(self.dims)}{position}, "
                f"but {holder} has {given} along {dim._name!r}. {remedy}"
            ),
            wanted,
            given,
        )

    def selected(self) -> Tensor:
        backend = self.lines.backend
        return make(backend.reshape(self.lines.selected(), self.lines.shape), self.groups + self.dims, backend, "bool")

    def engine_for(self, site: Site) -> Engine:
        """Beside the data, unless that is on the host and the plan is not."""
        planner, lines = self.planner, self.lines
        if lines.backend is NUMPY:
            engine = engine_at(site)
        else:
            engine = choose(planner.backend, site.arrays if planner.like is None else (*site.arrays, planner.like))
        if engine.like is not None:
            check_replayed((*self.groups, *self.dims, self.dim), engine.backend, engine.like)
        return engine

    def moves(self, op: str, packing: bool, entries: dict[Any, Any]) -> tuple[Move, ...]:
        return _moves(op, packing, entries, self.groups, self.dims, self.dim, self.planner.backend)[0]

    def pack(
        self,
        op: str,
        entries: dict[Any, Tensor],
        moves: Sequence[Move],
        value: Any,
        carrier: Carrier | None = None,
        shared: Engine | None = None,
    ) -> list[Tensor]:
        """``[padded..., rest...] -> [groups..., packed, rest...]``, from any axis order, with ``value`` in the tail."""
        dim, results = self.dim, []
        packed, tight = (*self.groups, dim), len(self.groups) == 0 and not dim._padded
        for x, (site, axes, rest, carried, feature) in zip(entries.values(), moves):
            engine, dims = shared or self.engine_for(site), packed + rest
            check_volume(op, engine, dims, x._dtype)
            fill = None if type(value) is int and value == 0 else fill_value(op, value, x._dtype)
            raw = gradients.pack(engine, self.lines, engine.bring(x._raw), axes, dim._extent, fill, tight)
            y = make(raw, dims, engine.backend, x._dtype, x._name, x._sparse, feature)
            if carried:
                carrier = carrier or self.carrier(op, True)
                y = carrier.mend(y, carried, fill)
            results.append(y)
        return results

    def pad(
        self,
        op: str,
        entries: dict[Any, Tensor],
        moves: Sequence[Move],
        value: Any,
        carrier: Carrier | None = None,
        shared: Engine | None = None,
    ) -> list[Tensor]:
        """``[groups..., packed, rest...] -> [padded..., rest...]``, from any axis order, with ``value`` elsewhere."""
        padded, tight, results = self.groups + self.dims, len(self.groups) == 0 and not self.dim._padded, []
        for x, (site, axes, rest, carried, feature) in zip(entries.values(), moves):
            fill: Number | None = fill_value(op, value, x._dtype)
            engine, dims = shared or self.engine_for(site), padded + rest
            check_volume(op, engine, dims, x._dtype)
            raw = gradients.pad(engine, self.lines, engine.bring(x._raw), axes, fill, tight)
            y = make(raw, dims, engine.backend, x._dtype, x._name, x._sparse, feature)
            if carried:
                carrier = carrier or self.carrier(op, False)
                y = carrier.mend(y, carried, fill)
            results.append(y)
        return results

    def carrier(self, op: str, packing: bool, adopt: Any = None) -> Carrier:
        def move(sizes: Tensor, carrier: Carrier) -> Tensor:
            entries = {None: sizes}
            moves = self.moves(op, packing, entries)
            return (self.pack if packing else self.pad)(op, entries, moves, 0, carrier)[0]

        def selected(old: Dim, sizes: Tensor) -> Dim:
            new, source = sized_dim(op, sizes, old._name, old.capacity), old._size
            return new if source is None else remember_selection(new, (source._raw, self.mask))

        return Carrier(op, self.dims, move, selected) if packing else Carrier(op, [self.dim], move, adopt)
