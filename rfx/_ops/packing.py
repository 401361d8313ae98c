"""Packing: a plan to compute once and use often."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from .._backends import NUMPY, Backend, Number, Raw, under_dynamo
from .._backends.dtypes import float_dtype, reduced_dtype
from .._backends.names import Mode
from .._core import upward
from .._core.dim import Dim
from .._core.frames import masked
from .._core.placement import Place, Site, beside, check_volume, site_of
from .._core.recipes import recipe
from .._core.structure import (
    axes_of,
    check_closed,
    check_dims,
    check_has,
    describe,
    fresh_name,
    has_padding,
    volume,
    without,
)
from .._core.tensor import Tensor, check_tensor, make
from .._engines import gradients
from .._engines.lines import Axes, Lines, arranged, restored
from .carry import Source, carried_by, entries_of, feature_among, same_kind
from .elementwise import as_dtype
from .offsets import dims_of_offsets, dims_of_position_ids
from .pack import pack_padded
from .selection import Choice, Selection, as_capacity, check_sequences, choice_of, has_sequences

_INT32_MAX = 2**31 - 1


class Packing:
    """The packed layout of ``dims``, for running a model without padding.

    With a ``mask``, only its True positions are packed, which covers left padding and holes. A *sequence* is one
    valid entry of ``dims[:-1]``. ``capacity`` fixes the extent of the packed Dim.

    >>> ids = rfx.from_padded([[0, 0, 7], [0, 8, 9]], [3, 3])
    >>> packing = Packing(ids.dims, mask=ids != 0)
    >>> packing.pack(ids).to_list(), packing.position_ids.to_list(), packing.cu_seqlens.tolist()
    ([7, 8, 9], [0, 0, 1], [0, 1, 3])
    >>> packing.reduce(packing.pack(ids), mode="mean").to_list()
    [7.0, 8.5]
    """

    __slots__ = ("_selection", "_has_sequences")

    def __init__(self, dims: Sequence[Dim], *, mask: Tensor | None = None, capacity: int | None = None) -> None:
        capacity, given = (None, ()) if capacity is None else as_capacity("Packing", capacity)
        choice, name, self._has_sequences = _recipe(dims, mask, given)
        self._selection = Selection("Packing", choice, False)
        self._selection.create_dim("Packing", name, capacity)

    @classmethod
    def from_cu_seqlens(cls, offsets: Any, *, max_seqlen: int | None = None, capacity: int | None = None) -> Packing:
        """The Packing of rows that are packed already, from 0 and where each sequence ends.

        ``capacity`` is the number of rows, if some at the end are unused or the offsets are not to be read. Then
        ``max_seqlen``, a bound on the lengths, keeps the padded Dims from being as wide as that.

        >>> Packing.from_cu_seqlens([0, 2, 2, 3]).dims
        (Dim(batch=3), Dim(time=[2,0,1]))
        """
        return cls(dims_of_offsets("Packing.from_cu_seqlens", offsets, max_seqlen, capacity), capacity=capacity)

    @classmethod
    def from_position_ids(cls, ids: Any, *, max_sequences: int | None = None) -> Packing:
        """The Packing of rows that are packed already, from positions that start at 0 in each sequence.

        The rows of a raw matrix lie end to end. Of a Tensor, the last Dim is the packed one, and the others stay.
        With ``max_sequences``, no shape depends on the ids.

        >>> Packing.from_position_ids([0, 1, 2, 0, 0, 1]).dims
        (Dim(batch=3), Dim(time=[3,1,2]))
        """
        dim, *dims = dims_of_position_ids("Packing.from_position_ids", ids, max_sequences)
        return packing_from(None, dim, dims)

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
        if under_dynamo() and selection.lines.backend is NUMPY and not selection.masked:
            return packing_from(None, selection.dim, selection.dims)._selection
        return selection

    def _sequences(self, what: str) -> Selection:
        if not self._has_sequences:
            check_sequences("Packing", what, self._selection.groups + self._selection.dims)
        return self._current()

    @property
    def dim(self) -> Dim:
        """The packed Dim."""
        return self._selection.dim

    @property
    def dims(self) -> tuple[Dim, ...]:
        """The padded Dims: those that stay, if any, and then those that are packed."""
        return self._selection.groups + self._selection.dims

    def pack(self, x: Source, *, pad_value: Number = 0) -> Source:
        """``[B, T, F] -> [N, F]``, as :func:`pack_padded` does."""
        op, selection, entries = "Packing.pack", self._current(), entries_of(x)
        return same_kind(x, selection.pack(op, entries, selection.moves(op, True, entries), pad_value))

    def pad(self, y: Source, *, pad_value: Number = 0) -> Source:
        """``[N, F] -> [B, T, F]``, with ``pad_value`` at every position that was not packed."""
        op, selection, entries = "Packing.pad", self._current(), entries_of(y)
        return same_kind(y, selection.pad(op, entries, selection.moves(op, False, entries), pad_value))

    def coords(self, dim: Dim, *, like: Any = None) -> Tensor:
        """For each packed row, its position along one of the padded Dims. ``like`` is as in ``get_position_ids``."""
        op, selection = "Packing.coords", self._current()
        padded, at = selection.groups + selection.dims, Place(selection.lines.backend, selection.lines.like)
        check_has(op, "the Packing", padded, check_dims(op, [dim]))
        y = self.pack(make(at.positions(dim, (dim,)), (dim,), at.backend, at.backend._index, None, dim))
        return y if like is None else beside(op, like).bring(y)

    @property
    def position_ids(self) -> Tensor:
        """For each packed row, its position in its sequence: from 0, and counting only what is packed."""
        return self.get_position_ids()

    def get_position_ids(self, *, like: Any = None) -> Tensor:
        """``position_ids``, on the backend and device of ``like``, a Tensor or a raw array."""
        selection = self._sequences("position_ids")
        planner, dims, (lines, backend, fetch) = (
            selection.planner,
            (*selection.groups, selection.dim),
            _at(selection, like),
        )
        check_volume("Packing.position_ids", planner, dims, backend._index)
        return make(fetch(lines.positions(selection.dim._extent)), dims, backend, backend._index)

    @property
    def cu_seqlens(self) -> Raw:
        """Where each sequence starts, and the last one ends: a raw int32 vector, as attention kernels take it.

        It lies beside the lengths or the mask. With a capacity its shape is static too: if some entries of
        ``dims[:-1]`` are padding, as many empty sequences follow the real ones.
        """
        return self.get_cu_seqlens()

    def get_cu_seqlens(self, *, like: Any = None) -> Raw:
        """``cu_seqlens``, on the backend and device of ``like``, a Tensor or a raw array."""
        selection = self._sequences("cu_seqlens")
        if selection.groups:
            raise ValueError(
                f"Packing: cu_seqlens needs one packed axis, but {describe(selection.groups)} stays. Add it to dims."
            )
        (lines, _, fetch), outer, dim = _at(selection, like), selection.dims[:-1], selection.dim
        backend = lines.backend
        if has_padding(outer):
            at = Place(backend, lines.like)
            counts = at.tensor(backend.reshape(lines.counts(), lines.outer), outer)
            counts = pack_padded(counts, dims=outer, capacity=volume(outer) if dim._capped else None)[0]
            ends = backend.cumsum(backend.concat([backend.full([1], 0, backend._index, at.like), at.raw(counts)]), 0)
        else:
            ends = lines.offsets()
        problem = f"Packing: cu_seqlens is int32, which holds at most {_INT32_MAX} packed rows"
        if backend is not NUMPY:
            if not backend.decide(volume(selection.dims) <= _INT32_MAX):
                backend.check(ends <= _INT32_MAX, problem)
            if dim._capped:  # where an overflow's assert is dropped, a kernel must still stay inside the rows
                ends = backend.elementwise("minimum", ends, dim._extent)
        elif ends[-1] > _INT32_MAX:
            raise ValueError(f"{problem}, not {ends[-1]}. Split the batch.")
        return fetch(backend.cast(ends, "int32"))

    @property
    def max_seqlen(self) -> int:
        """The length of the longest sequence. Traced or on a device, a Packing with a capacity gives an upper bound
        instead, the extent of ``dims[-1]``, so that no value is read."""
        lines = self._sequences("max_seqlen").lines
        if self.dim._capped and lines.backend is not NUMPY:
            return lines.width
        lines = lines.on_host() or lines
        backend = lines.backend
        counts = backend.reshape(lines.counts(), [volume(self._selection.groups + self._selection.dims[:-1])])
        return backend.size(backend.elementwise("maximum", backend.reduce("max", counts, 0, 0), 0))

    def reduce(self, y: Tensor, mode: Mode = "sum") -> Tensor:
        """One result per sequence, without padding first: ``[N, F] -> [B, F]``.

        ``mode`` is sum, mean, max, min or logsumexp, each like the reduction of that name.
        """
        return within("Packing.reduce", self, y, mode)


def _at(selection: Selection, like: Any) -> tuple[Lines, Backend, Callable[[Raw], Raw]]:
    """The plan to compute on, the backend of the result, and the way there."""
    if like is None:
        return selection.lines, selection.planner.backend, selection.planner.bring
    at = beside("Packing", like)
    lines = at.nearest_plan(selection.lines)
    return lines, at.backend, lambda raw: at.fetch(raw, lines.backend)


def check_packed_rows(op: str, what: str, y: Tensor, packed: Sequence[Dim]) -> None:
    if packed[-1]._name not in [dim._name for dim in check_tensor(op, what, y)._dims]:
        raise ValueError(
            f"{op}: {what} has the Dims {describe(y._dims)}, but not {describe(packed[-1:])}. "
            "Pack it with this Packing, or wrap packed rows with its dim."
        )
    check_has(op, what, y._dims, packed)


def within(op: str, packing: Packing, y: Tensor, mode: str, normalizes: bool = False) -> Tensor:
    """A reduction within each sequence of packed rows; or if it ``normalizes``, the softmax or log_softmax."""
    selection = packing._sequences(op.removeprefix("Packing."))
    groups, home = selection.groups, selection.planner.backend
    site, axes, dims, dtype, feature, carried = _within_recipe(
        op, y, mode, normalizes, groups, selection.dims, selection.dim, home
    )
    if carried:  # where its lengths vary from row to row, that padding lies within a sequence
        y = masked(op, as_dtype(y, dtype), -math.inf, carried) if normalizes else masked(op, y, None, carried)
    engine = selection.engine_for(site)
    check_volume(op, engine, dims, dtype)
    backend, raw = engine.backend, arranged(engine.backend, engine.bring(y._raw), axes)
    if normalizes:
        raw = restored(
            backend, gradients.softmax(engine, mode == "log_softmax", selection.lines, True, raw, None), axes
        )
    else:
        raw = gradients.reduce(engine, mode, selection.lines, True, raw, None)
    result = make(raw, dims, backend, dtype, None, None, feature)
    return masked(op, result, None, carried) if carried and normalizes else result


@recipe
def _recipe(dims: Any, mask: Any, given: tuple[Dim, ...]) -> tuple[Choice, str, bool]:
    choice = choice_of("Packing", dims, mask, False, given)
    return choice, fresh_name("packed", choice.frame.dims), has_sequences(choice.frame.dims)


@recipe
def _within_recipe(
    op: str, y: Tensor, mode: str, normalizes: bool, groups: tuple[Dim, ...], dims: tuple[Dim, ...], dim: Dim, home: Any
) -> tuple[Site, Axes, tuple[Dim, ...], str, Dim | None, tuple[Dim, ...]]:
    check_packed_rows(op, "y" if op == "Packing.reduce" else "x", y, [dim])
    packed = (*groups, dim)
    rest = without(y._dims, packed)
    result = y._dims if normalizes else check_dims(op, groups + dims[:-1] + rest)
    check_closed(op, result)
    dtype = (
        float_dtype(op, y._dtype, False)
        if normalizes or op == "moments" and mode in ("centre", "variance")
        else reduced_dtype(op, mode, y._dtype)
    )
    site = site_of(op, [y], (), home)
    site = Site(site.backend, (y._raw,), site.others)
    return site, axes_of(y._dims, packed + rest), result, dtype, feature_among(y, result), carried_by(y, packed)


def parts_of(packing: Packing) -> tuple[Tensor | None, Dim, tuple[Dim, ...]]:
    """The mask, the packed Dim and the padded ones: all that a Packing is made of."""
    selection, planner = packing._selection, packing._selection.planner
    mask = Place(planner.backend, planner.like).bring(selection.selected()) if selection.masked else None
    return mask, selection.dim, selection.dims


def packing_from(mask: Tensor | None, dim: Dim, dims: Sequence[Dim]) -> Packing:
    """The inverse of ``parts_of``. Pickles of format 1 name this function, so it stays in this module."""
    packing = object.__new__(Packing)
    _set_parts(packing, mask, dim, dims)
    return packing


def _set_parts(packing: Packing, mask: Tensor | None, dim: Dim, dims: Sequence[Dim]) -> None:
    choice, _, packing._has_sequences = _recipe(dims, mask, (dim,))
    packing._selection = Selection("Packing", choice, False)
    packing._selection.dim = dim
