"""The planner: which padded position each packed row is.

Packing, selecting and their inverses all look at a Tensor as ``[groups, lines, width, row]``. The Dims that stay
are the groups, the last packed Dim is the width, and the other packed Dims are the lines. A plan says which
positions of each line are selected. They become consecutive rows of their group: ``[groups, extent, row]``.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _native
from ._backend import NUMPY, Raw, Size
from ._dim import Dim, as_size, check_shape_may_vary, full_dim, sized_dim
from ._dims import (
    check_closed,
    check_dims,
    check_has,
    check_volume,
    depends_on,
    describe,
    extents,
    has_padding,
    outer_first,
    union,
    volume,
    without,
)
from ._place import HOST, nearest, place
from ._rows import take_vector
from ._tensor import Tensor, check_tensor


def split_dims_of(op: str, dims: Any, mask: Tensor | None) -> tuple[tuple[Dim, ...], tuple[Dim, ...]]:
    """Check ``dims`` and the mask. Returns the Dims that stay as groups, and those that are packed."""
    dims = check_dims(op, dims)
    if not dims:
        raise ValueError(f"{op}: dims is empty. Pass the Dims to pack, outermost first.")
    if mask is None:
        groups = without(outer_first(dims), dims)
        check_dims(op, groups + dims)
    else:
        if check_tensor(op, "the mask", mask)._dtype != "bool":
            raise TypeError(f"{op}: the mask must be bool, got {mask._dtype}. Compare it, as in `mask != 0`.")
        check_has(op, "the mask", mask._dims, dims)
        groups = without(mask._dims, dims)
    for dim in groups:
        if depends_on(dim, dims):
            raise ValueError(
                f"{op}: the sizes of {describe([dim])} depend on the Dims {describe(dims)}, "
                "so it cannot stay while they are packed. Add it to dims."
            )
    check_volume(op, groups + dims, "bool")
    return groups, dims


def check_counts(op: str, counts: Tensor, dims: Sequence[Dim], dim: Dim, holder: str, masked: bool) -> None:
    """The number of positions of ``dims`` that are selected must be the size of ``dim``, in every group."""
    frame = union(counts._dims, dim._deps)
    at = nearest(place(op, [counts], [dim, *frame]), [counts], [dim, *frame])
    wanted, given = at.align(counts, frame), at.sizes(dim, frame)
    subject = "the mask selects" if masked else "the lengths give"
    remedy = f"Use the {'mask' if masked else 'Dims'} that '{dim._name}' was made from."
    at.require(
        at.backend.elementwise("eq", wanted, given),
        frame,
        ValueError,
        f"{op}: {subject} another number of positions than {holder} has. {remedy}",
        lambda position, wanted, given: (
            f"{op}: {subject} {wanted} positions of {describe(dims)}{position}, "
            f"but {holder} has {given} along {dim._name!r}. {remedy}"
        ),
        wanted,
        given,
    )


class Plan:
    """The selected positions of ``dims``. Once it has a packed Dim, from ``create_dim`` or ``use_dim``, it can move."""

    dim: Dim
    tight = False  # the Dim was made from the counts, so its extent is the largest of them

    def __init__(
        self, op: str, dims: Any, mask: Tensor | None, longest_first: bool = False, given: Sequence[Any] = ()
    ) -> None:
        """``given`` holds the packed Dim or the capacity to come: if that is traced, the plan must be too."""
        self.op = op
        self.groups, self.dims = split_dims_of(op, dims, mask)
        self.padded = self.groups + self.dims
        self._masked = mask is not None
        masks = [] if mask is None else [mask]
        given = [
            x if isinstance(x, Dim) else full_dim(None, *as_size(op, "capacity", x)) for x in given if x is not None
        ]
        self.home = place(op, masks, [*self.padded, *[dim for dim in given if dim._backend.tracing()]])
        self.at = nearest(self.home, masks, self.padded)
        self.has_sequences = not any(self.dims[-1] in dim._deps for dim in self.padded)
        if longest_first:
            self.check_sequences("enforce_sorted")
        self._shape = [volume(self.groups), volume(self.dims[:-1]), self.dims[-1]._extent]
        self.runs: _native.Runs | None = None
        self._starts: Raw = None
        self._pack_index: Raw = None
        self._pad_index: Raw = None
        lengths, chosen = self._lengths_and_mask(mask)
        self.by_lengths = chosen is None and not longest_first  # each line is a prefix, and they are in order
        if self.at.backend is NUMPY and _native.kernels is not None:
            self._plan_natively(lengths, chosen)
        else:
            self._plan_portably(lengths, chosen)
        if longest_first:
            self._starts = self._starts_longest_first()
            if self.runs is not None:
                self.runs.runs[:, 0] = self._starts

    def check_sequences(self, what: str) -> None:
        if not self.has_sequences:
            raise ValueError(
                f"{self.op}: {what} needs each sequence to be contiguous, but {describe(self.dims)} is a time-major "
                "order. Put the Dim with the lengths last."
            )

    # Planning. It copies what it needs, so that a mask that is overwritten later does not change a gradient.

    def _lengths_and_mask(self, mask: Tensor | None) -> tuple[Raw, Raw]:
        """A length for each line, and a mask for what lengths cannot say. Either may be None."""
        at, lines, last = self.at, self.padded[:-1], self.padded[-1]
        chosen = None if mask is None else at.align(mask, self.padded)
        if not has_padding(self.padded):
            return None, chosen
        if not self.has_sequences:
            valid = at.valid(self.padded)
            return None, valid if chosen is None else at.backend.elementwise("and_", valid, chosen)
        lengths = at.expand(at.masked(at.sizes(last, lines), lines, 0), lines)
        return at.backend.reshape(lengths, self._shape[:2]), chosen

    def _plan_natively(self, lengths: Raw, chosen: Raw) -> None:
        groups, lines, width = self._shape
        lengths = None if lengths is None else np.ascontiguousarray(lengths)
        chosen = None if chosen is None else np.array(HOST.expand(chosen, self.padded), order="C")
        try:
            self.runs = _native.Runs(NUMPY, None, lengths, chosen, groups, groups * lines, width)
        except ValueError:
            raise self._changed_lengths() from None

    def _plan_portably(self, lengths: Raw, chosen: Raw) -> None:
        at, backend, width = self.at, self.at.backend, self._shape[2]
        check_volume(self.op, self.padded, "int64")  # this plan has an index for each position
        if lengths is None:
            selected = backend.full(self._shape, True, "bool", at.like)
        else:
            if backend is NUMPY and ((lengths < 0) | (lengths > width)).any():
                raise self._changed_lengths()
            selected = backend.arange(width, at.like) < backend.reshape(lengths, [*self._shape[:2], 1])
        if chosen is not None:
            selected = selected & backend.reshape(at.expand(chosen, self.padded), self._shape)
        self._selected = selected
        self._counts = None if lengths is None or chosen is not None else backend.elementwise("maximum", lengths, 0)

    def _changed_lengths(self) -> ValueError:
        return ValueError(f"{self.op}: the lengths of {describe(self.dims)} changed in place. Make a new Dim for them.")

    def line_counts(self) -> Raw:
        """How many positions are selected in each line: ``[groups, lines]``."""
        if self.runs is not None:
            return self.runs.runs[:, 1].reshape(self._shape[:2])
        if self._counts is not None:
            return self.at.backend.elementwise("minimum", self._counts, self._shape[2])
        return self.at.backend.reduce("sum", self.at.backend.cast(self._selected, "int64"), 2, 0)

    def _totals(self) -> Tensor:
        at = self.at
        totals = at.backend.reduce("sum", self.line_counts(), 1, 0) if self.runs is None else self.runs.totals.copy()
        return at.tensor(at.backend.reshape(totals, extents(self.groups)), self.groups, "int64")

    def _starts_longest_first(self) -> Raw:
        at, backend, (groups, lines, width) = self.at, self.at.backend, self._shape
        counts = self.line_counts()
        keys = backend.reshape(backend.arange(groups, at.like), [groups, 1]) * (width + 1) - counts
        order = backend.argsort(backend.reshape(keys, [groups * lines]))
        counts = backend.reshape(take_vector(at, backend.reshape(counts, [groups * lines]), order), [groups, lines])
        starts = backend.reshape(backend.cumsum(counts, 1) - counts, [groups * lines, 1])
        return backend.reshape(backend.scatter_rows("sum", starts, order, groups * lines, 0), [groups * lines])

    def create_dim(self, name: str, capacity: Size | None) -> None:
        backend = self.at.backend
        self.tight = capacity is None
        dense = self.tight and len(self.groups) == 0
        if dense and self.runs is None:
            check_shape_may_vary(self.op, name, backend, self._selected)
        if not dense:
            totals = self._totals()
            self.dim = sized_dim(self.op, self.home.bring(totals) if self.at is HOST else totals, name, capacity)
        elif self.runs is not None:
            self.dim = full_dim(name, self.runs.extent(), self.home.backend)
        elif self._starts is not None:
            self.dim = full_dim(name, backend.size(self._totals()._raw), self.home.backend)
        else:
            self._pack_index = backend.nonzero(backend.reshape(self._selected, [volume(self.padded)]))
            self.dim = full_dim(name, backend.shape(self._pack_index)[0], self.home.backend)

    def use_dim(self, dim: Dim, holder: str) -> None:
        check_counts(self.op, self._totals(), self.dims, dim, holder, self._masked)
        self.dim = dim

    def use_out_dim(self, dim: Dim, capacity: Size | None) -> None:
        check_closed(self.op, check_dims(self.op, [*self.groups, dim]))
        if capacity is not None and self.at.backend.decide(capacity == dim._extent) is False:
            raise ValueError(f"{self.op}: out_dim {describe([dim])} lacks the capacity {capacity}. Pass only one.")
        self.use_dim(dim, "out_dim")

    # Flat indices, for the portable way. -1 marks a position that has nothing to take.

    def pad_index(self) -> Raw:
        """For each padded position, its packed row."""
        if self._pad_index is None:
            at, backend, (groups, lines, width), extent = self.at, self.at.backend, self._shape, self.dim._extent
            if self.runs is not None:
                index = self.runs.index(False, extent)
            else:
                # Count the selected positions up to each one: the cumsum of "cumsum + gather".
                ones = backend.cast(self._selected, "int64")
                if self._starts is None:
                    count = backend.reshape(
                        backend.cumsum(backend.reshape(ones, [groups, lines * width]), 1), self._shape
                    )
                else:
                    count = backend.cumsum(ones, 2) + backend.reshape(self._starts, [groups, lines, 1])
                count = backend.at_most(count, extent) if self.dim._capped else count
                first = backend.reshape(backend.arange(groups, at.like), [groups, 1, 1]) * extent - 1
                index = backend.where(self._selected & (count <= extent), count + first, -1)
            self._pad_index = backend.reshape(index, [groups * lines * width])
        return self._pad_index

    def pack_index(self) -> Raw:
        """For each packed row, its padded position."""
        if self._pack_index is None:
            backend, positions, rows = self.at.backend, volume(self.padded), self._shape[0] * self.dim._extent
            if self.runs is not None:
                index = self.runs.index(True, self.dim._extent)
            elif self.tight and self._starts is None and self.at.like is None:  # on a device, nonzero would wait again
                index = self._spread(backend.nonzero(backend.reshape(self._selected, [positions])))
            else:  # invert the other index; positions that are not selected go to one spare row
                numbers = backend.arange(positions, self.at.like)
                target = backend.where(
                    self.pad_index() >= 0, self.pad_index(), backend.full((), rows, "int64", self.at.like)
                )
                index = backend.scatter_rows("sum", backend.reshape(numbers + 1, [positions, 1]), target, rows + 1, 0)
                index = backend.reshape(backend.narrow(index, 0, rows), [rows]) - 1
            self._pack_index = index
        return self._pack_index

    def _spread(self, positions: Raw) -> Raw:
        """All groups' positions, one after the other, as ``[groups, extent]``."""
        backend, groups, extent = self.at.backend, self._shape[0], self.dim._extent
        totals = backend.reshape(self._totals()._raw, [groups, 1])
        rows = backend.arange(extent, None)
        index = backend.where(rows < totals, backend.cumsum(totals, 0) - totals + rows, -1)
        return take_vector(self.at, positions, backend.reshape(index, [groups * extent]), True, -1)

    def selected(self) -> Tensor:
        return self.at.tensor(self.at.backend.reshape(self.pad_index() >= 0, extents(self.padded)), self.padded, "bool")
