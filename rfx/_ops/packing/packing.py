"""Packing: a plan to compute once and use often."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..._backends import NUMPY, Backend, Number, Raw, under_dynamo
from ..._backends.names import Mode
from ..._core import upward
from ..._core.call import Call, call_at
from ..._core.dim import Dim, trusted_dim
from ..._core.like import Like
from ..._core.recipes import recipe
from ..._core.sharding import on_meshes
from ..._core.structure import check_dims, check_has, describe, fresh_name, has_padding, volume, without
from ..._core.tensor import Tensor, check_tensor, make
from ..._engines.choose import engine_of
from ..._engines.plans import Lines, Packed
from ..carry import Source, entries_of, same_kind
from .offsets import dims_of_offsets, dims_of_position_ids
from .pack import pack_padded
from .segments import as_segment_ids, dims_of_segment_ids, is_collated
from .selection import (
    Positions,
    Selection,
    as_capacity,
    check_sequences,
    has_sequences,
    moves_recipe,
    positions_of,
    select,
    select_as,
)
from .within import reduced_within

_INT32_MAX = 2**31 - 1


class Packing:
    """A packed layout to compute once and use often, with the offsets and positions that attention kernels need.

    `dims` and `capacity` are as in `pack_padded`. With a bool `mask`, only its True positions are packed. That covers
    left padding and holes, and `Packing([expert, token], mask=chosen)` sorts tokens by expert.

    A *sequence* is one valid entry of `dims[:-1]`. A time-major order has none, so there whatever needs sequences is a
    ValueError.

    A Packing can be the `axis` of the reductions, `moments`, the softmaxes, `cumsum`, `reverse_sequence`, `last`, the
    shifts, `sort`, `top_k`, `attention` and `rfx_torch.call`. The op then takes packed rows, and works within each
    sequence as it would on the padded batch. A result for each sequence has the sequences' Dims first.

    Positions in such a result count within their sequence, like `position_ids`. To reorder other rows by those from
    `sort`, gather along `packing.dim` at `positions + range_over_dim(packing.dim) - packing.position_ids`.

    >>> ids = rfx.from_padded([[0, 0, 7], [0, 8, 9]], [3, 3])
    >>> packing = rfx.Packing(ids.dims, mask=ids != 0)
    >>> packing.pack(ids).to_list(), packing.position_ids.to_list(), packing.cu_seqlens.tolist()
    ([7, 8, 9], [0, 0, 1], [0, 1, 3])
    >>> packing.reduce(packing.pack(ids), mode="mean").to_list()
    [7.0, 8.5]
    """

    __slots__ = ("_selection", "_has_sequences", "_rows")

    def __init__(self, dims: Sequence[Dim], *, mask: Tensor | None = None, capacity: int | None = None) -> None:
        capacity, given = (None, ()) if capacity is None else as_capacity("Packing", capacity)
        positions, name, self._has_sequences = _recipe(dims, mask, given)
        self._selection = select("Packing", positions, name, capacity)
        self._rows: Packing | None = None

    @classmethod
    def from_cu_seqlens(cls, offsets: Any, *, max_seqlen: int | None = None, capacity: int | None = None) -> Packing:
        """The Packing of rows that are packed already, from their offsets: 0, and then where each sequence ends.

        Wrap the rows with its `dim`. With `capacity`, the number of rows, some at the end may be unused, and no shape
        depends on the offsets. Then also give `max_seqlen`, a bound on the lengths, or padding the rows makes each
        sequence as long as all of them.

        >>> rfx.Packing.from_cu_seqlens([0, 2, 2, 3]).dims
        (Dim(batch=3), Dim(time=[2,0,1]))
        """
        return cls(dims_of_offsets("Packing.from_cu_seqlens", offsets, max_seqlen, capacity), capacity=capacity)

    @classmethod
    def from_position_ids(cls, ids: Any, *, max_sequences: int | None = None) -> Packing:
        """The Packing of rows that are packed already, from positions that count from 0 in each sequence.

        The rows of a raw matrix are laid end to end. Of a Tensor, the last Dim is the packed one, and the others stay.
        With `max_sequences`, no shape depends on the ids.

        In a batch from `collate_rows`, each unused position would count as a sequence. Use `Packing.from_segment_ids`
        for that.

        >>> rfx.Packing.from_position_ids([0, 1, 2, 0, 0, 1]).dims
        (Dim(batch=3), Dim(time=[3,1,2]))
        """
        dim, *dims = dims_of_position_ids("Packing.from_position_ids", ids, max_sequences)
        return packing_from(None, dim, dims)

    @classmethod
    def from_segment_ids(cls, ids: Any, *, max_sequences: int | None = None) -> Packing:
        """The Packing of the samples in rows from `collate_rows`, without the unused ends of the rows.

        `ids` is a Tensor or a raw array `[row, position]` that numbers each row's samples from 1, and is 0 in its
        unused end. The sequences come row by row. A number that a row skips is an empty sample. Only those at the very
        end of a batch leave no trace in the ids, and have no sequence. With `max_sequences`, a bound for all rows
        together, no shape depends on the ids.

        Ids that count on from row to row would give empty samples too. So unless `ids` is a Tensor with the Dims of
        `collate_rows`, two rows must start with 1, or the only one with samples, and no id may exceed a row's length.

        `Packing.pack` and the ops along the Packing also take Tensors over `[row, position]`, except for `attention`
        and `rfx_torch.call`. `Packing.pad` gives the samples as a padded batch, and `packing.rows.pad` leads back to
        the rows. Positions from `sort` count within their sample, not its row: pack them before you gather with them.

        >>> batch = rfx.data.collate_rows([{"x": [5, 6]}, {"x": [7]}, {"x": [8, 9]}], length=4)
        >>> packing = rfx.Packing.from_segment_ids(batch["segment_ids"])
        >>> packing.reduce(batch["x"]).to_list(), packing.pad(packing.pack(batch["x"])).to_list()
        ([11, 7, 17], [[5, 6], [7], [8, 9]])
        """
        op = "Packing.from_segment_ids"
        ids, collated = as_segment_ids(op, ids), is_collated(ids)
        dims = dims_of_segment_ids(op, ids, max_sequences, collated=collated)
        rows = cls(ids._dims, mask=ids != 0, capacity=None if max_sequences is None else volume(ids._dims))
        return packing_from(None, rows.dim, dims, rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return upward.store_packing(self)

    def __setstate__(self, state: Any) -> None:
        """Only the first release stored a state."""
        _set_parts(self, *upward.parts_in_plan(state))

    def __repr__(self) -> str:
        groups = self._selection.groups
        return f"Packing({describe(groups + self._selection.dims)} -> {describe([*groups, self.dim])})"

    def _current(self) -> Selection:
        """torch.compile cannot read a plan that was made in C, but can make that of plain lengths again."""
        selection = self._selection
        if under_dynamo():
            if selection.mask is None and selection.plan.lines.backend is NUMPY:
                return packing_from(None, selection.dim, selection.dims)._selection
        elif selection.planner.device is not None:
            selection.guard_plan()
        return selection

    def _sequences(self, what: str) -> Selection:
        if not self._has_sequences:
            check_sequences("Packing", what, self._selection.groups + self._selection.dims)
        return self._current()

    def _packs(self, x: Tensor) -> bool:
        """Whether a Tensor is yet to be packed."""
        dims = self.dims if self._rows is None else self.dims + self._rows.dims
        return self.dim not in x._dims and any([dim in x._dims for dim in dims])

    def _beside_rows(self, y: Tensor) -> Tensor:
        """A result for each sequence, to be broadcast over that sequence's packed rows."""
        return self.pack(y) if any([dim in y._dims for dim in self._selection.dims]) else y

    def _is_over_segment_ids(self, x: Any) -> bool:
        """Whether this is a Tensor over the Dims of the segment ids."""
        return self._rows is not None and isinstance(x, Tensor) and self._rows._packs(x)

    def _rows_for(self, op: str, x: Tensor) -> Packing:
        """``rows``, for such a Tensor. Their Dims are static, so a Dim in place of one would pass for features."""
        rows: Any = self._rows
        if without(x._dims, rows.dims):
            remedy = "If you cut the rows, shift them instead. To repeat it along that Dim, use packing.rows.pack."
            check_has(op, "x", x._dims, rows.dims, remedy)
        return rows

    def _via_packed_rows(self, op: str, x: Tensor, function: Callable[[Tensor], Any]) -> Any:
        """An op along this Packing, for such a Tensor. Its results over the packed rows get the Dims of ``x`` again."""
        rows = self._rows_for(op, x)

        def as_given(y: Tensor | Dim) -> Tensor | Dim:
            if not isinstance(y, Tensor) or self.dim not in y._dims:
                return y
            padded = rows.pad(y)
            same = len(padded._dims) == len(x._dims) and len(without(x._dims, padded._dims)) == 0
            return padded._transposed(op, x._dims) if same else padded

        result = function(rows.pack(x))
        return tuple([as_given(y) for y in result]) if isinstance(result, tuple) else as_given(result)

    @property
    def rows(self) -> Packing | None:
        """After `Packing.from_segment_ids`, the Packing of `[row, position]` with the same packed Dim. Else None."""
        return self._rows

    @property
    def dim(self) -> Dim:
        """The packed Dim."""
        return self._selection.dim

    @property
    def dims(self) -> tuple[Dim, ...]:
        """The padded Dims: those that stay, if any, and then those that are packed."""
        return self._selection.groups + self._selection.dims

    def pack(self, x: Source, *, pad_value: Number = 0) -> Source:
        """`[B, T, F] -> [N, F]`, as `pack_padded` does, but without returning the Dim.

        A Tensor `[B, F]`, such as a result for each sequence, is repeated on all the rows of its sequence.
        """
        op, selection, entries = "Packing.pack", self._current(), entries_of(x)
        if self._rows is not None and any(map(self._is_over_segment_ids, entries.values())):
            packings = [self._rows_for(op, y) if self._is_over_segment_ids(y) else self for y in entries.values()]
            return same_kind(x, [own.pack(y, pad_value=pad_value) for own, y in zip(packings, entries.values())])
        moves = moves_recipe(op, "pack", entries, selection.outline)
        return same_kind(x, selection.move(op, "pack", entries, moves, value=pad_value))

    def pad(self, y: Source, *, pad_value: Number = 0) -> Source:
        """`[N, F] -> [B, T, F]`, with `pad_value` at every position that was not packed."""
        op, selection, entries = "Packing.pad", self._current(), entries_of(y)
        moves = moves_recipe(op, "pad", entries, selection.outline)
        return same_kind(y, selection.move(op, "pad", entries, moves, value=pad_value))

    def coords(self, dim: Dim, *, like: Any = None) -> Tensor:
        """Each packed row's position along one of the padded Dims, as a Tensor `[N]`.

        >>> x = rfx.from_list([[4, 5], [], [6]])
        >>> rfx.Packing(x.dims).coords(x.dim("batch")).to_list()
        [0, 0, 2]
        """
        op, selection = "Packing.coords", self._current()
        check_has(op, "the Packing", self.dims, check_dims(op, [dim]))
        at = Call(op, engine_of(selection.plan.lines))
        y = self.pack(at.tensor(at.positions(dim, (dim,)), (dim,), sparse=dim))
        return y if like is None else Like(op, like).bring(y)

    @property
    def position_ids(self) -> Tensor:
        """Each packed row's position in its sequence, as a Tensor `[N]`. It counts from 0, and only what is packed."""
        return self.get_position_ids()

    def get_position_ids(self, *, like: Any = None) -> Tensor:
        """`position_ids`, on the backend and device of `like`, a Tensor or a raw array."""
        selection = self._sequences("position_ids")
        (lines, backend, fetch), dims = _at(selection, like), (*selection.groups, selection.dim)
        Call("Packing.position_ids", selection.planner, dims, backend._index)
        plan = selection.plan if lines is selection.plan.lines else Packed(lines, *selection.plan[1:3])
        return make(fetch(engine_of(lines).positions(plan)), dims, backend, backend._index)

    @property
    def cu_seqlens(self) -> Raw:
        """Where each sequence starts and the last one ends, as the raw int32 vector that attention kernels take.

        It is on the device of the lengths or the mask. For that of the data, use `Packing.get_cu_seqlens`. All the Dims
        that the lengths vary along must be packed. With a capacity its shape is fixed too: if some entries of
        `dims[:-1]` are padding, as many empty sequences follow the real ones.
        """
        return self.get_cu_seqlens()

    def get_cu_seqlens(self, *, like: Any = None) -> Raw:
        """`cu_seqlens`, on the backend and device of `like`, a Tensor or a raw array."""
        selection = self._sequences("cu_seqlens")
        if selection.groups:
            raise ValueError(
                f"Packing: cu_seqlens needs one packed axis, but {describe(selection.groups)} stays. Add it to dims."
            )
        (lines, _, fetch), outer, dim = _at(selection, like), selection.dims[:-1], selection.dim
        backend = lines.backend
        if has_padding(outer):
            at = Call("Packing", engine_of(lines))
            counts = at.tensor(backend.reshape(lines.counts(), lines.outer), outer)
            counts = pack_padded(counts, dims=outer, capacity=volume(outer) if dim._capped else None)[0]
            ends = backend.cumsum(backend.concat([backend.full([1], 0, backend._index, at.device), at.raw(counts)]), 0)
        else:
            ends = lines.offsets()
        problem = f"Packing: cu_seqlens is int32, which holds at most {_INT32_MAX} packed rows"
        if backend is not NUMPY:
            if not backend.decide(volume(selection.dims) <= _INT32_MAX):
                backend.check(ends <= _INT32_MAX, problem)
            if dim._capped:  # where an overflow's check cannot raise at once, a kernel must still stay inside the rows
                ends = backend.elementwise("minimum", ends, dim._extent)
        elif ends[-1] > _INT32_MAX:
            raise ValueError(f"{problem}, not {ends[-1]}. Split the batch.")
        return fetch(backend.cast(ends, "int32"))

    @property
    @on_meshes
    def max_seqlen(self) -> int:
        """The length of the longest sequence.

        If the Packing has a capacity, and the lengths are traced or on a device, it is the padded length of `dims[-1]`
        instead, so that no value has to be read.
        """
        lines = self._sequences("max_seqlen").plan.lines
        if self.dim._capped and lines.backend is not NUMPY:
            return lines.width
        lines = lines.on_host() or lines
        backend = lines.backend
        counts = backend.reshape(lines.counts(), [volume(self._selection.groups + self._selection.dims[:-1])])
        return backend.size(backend.elementwise("maximum", backend.reduce("max", counts, 0, 0), 0))

    def reduce(self, y: Tensor, mode: Mode = "sum", *, mask: Tensor | None = None) -> Tensor:
        """Reduce each sequence of packed rows, without padding them first: `[N, F] -> [B, F]`.

        `mode` is `"sum"`, `"mean"`, `"max"`, `"min"` or `"logsumexp"`, each like the reduction of that name, and with
        its `mask`.
        """
        op = "Packing.reduce"
        if self._is_over_segment_ids(y):
            return self._via_packed_rows(op, y, lambda y: self.reduce(y, mode, mask=mask))
        if mask is not None:
            y, mask = with_mask(op, y, self, mask)
        return reduced_within(op, mode, self._sequences("reduce"), y, mask)


def with_mask(op: str, x: Tensor, axis: Any, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The Tensor where the mask is, and the checked mask. One over the Dims that ``axis`` packs is packed."""
    if check_tensor(op, "the mask", mask)._dtype != "bool":
        raise TypeError(f"{op}: the mask must be bool, got {mask._dtype}. Compare it, as in `mask != 0`.")
    if without(mask._dims, check_tensor(op, "x", x)._dims):
        mask = axis.pack(mask) if isinstance(axis, Packing) and axis._packs(mask) else mask
        remedy = "The mask may have only Dims of x. To make one axis of two, see collate's time_dims= and replace_dim."
        check_has(op, "x", x._dims, mask._dims, remedy)
    return call_at(op, [x, mask]).bring(x), mask


def _at(selection: Selection, like: Any) -> tuple[Lines, Backend, Callable[[Raw], Raw]]:
    """The plan to compute on, the backend of the result, and the way there."""
    if like is None:
        return selection.plan.lines, selection.planner.backend, selection.planner.bring
    at = Like("Packing", like)
    lines = at.nearest_plan(selection.plan.lines)
    return lines, at.backend, lambda raw: at.fetch(raw, lines.backend)


@recipe
def _recipe(dims: Any, mask: Any, given: tuple[Dim, ...]) -> tuple[Positions, str, bool]:
    positions = positions_of("Packing", dims, mask, given, longest_first=False)
    return positions, fresh_name("packed", positions.frame.dims), has_sequences(positions.frame.dims)


def without_holes(op: str, packing: Packing, *, narrow: bool = True) -> Packing:
    """The same packed rows, over a time Dim along which each sequence starts at 0 and has no gap.

    With ``narrow``, that Dim is not much wider than the longest sequence, where the host knows that.
    """
    selection = packing._sequences(op)
    lines, (*outer, time) = selection.plan.lines, packing.dims
    width, backend = time._extent, lines.backend
    if narrow and backend is NUMPY and 2 * (longest := int(lines.counts().max(initial=0))) < width:
        width = longest
    elif selection.mask is None:
        return packing
    counts = make(backend.reshape(lines.counts(), lines.outer), tuple(outer), backend, backend._index)
    time = trusted_dim(time._name, Call(op, selection.planner).bring(counts), width, True)
    return packing_from(None, selection.dim, (*selection.dims[:-1], time))


@on_meshes
def parts_of(packing: Packing) -> tuple[Tensor | None, Dim, tuple[Dim, ...], Packing | None]:
    """The mask, the packed Dim, the padded ones, and ``rows``: all that a Packing is made of."""
    selection = packing._selection
    if selection.planner.device is not None and not under_dynamo():
        selection.guard_plan()
    mask = None if selection.mask is None else Call("Packing", selection.planner).bring(selection.selected())
    return mask, selection.dim, selection.dims, packing._rows


@on_meshes
def packing_from(mask: Tensor | None, dim: Dim, dims: Sequence[Dim], rows: Packing | None = None) -> Packing:
    """The inverse of ``parts_of``."""
    packing = object.__new__(Packing)
    _set_parts(packing, mask, dim, dims)
    packing._rows = rows
    return packing


def _set_parts(packing: Packing, mask: Tensor | None, dim: Dim, dims: Sequence[Dim]) -> None:
    packing._rows = None
    positions, _, packing._has_sequences = _recipe(dims, mask, (dim,))
    packing._selection = select_as("Packing", positions, dim, None)
