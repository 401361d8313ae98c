"""Packing: a plan to compute once and use often."""

from __future__ import annotations

from collections.abc import Sequence

from . import _moves
from ._backend import NUMPY, Number, Raw
from ._dim import Dim
from ._dims import check_closed, check_dims, check_has, describe, extents, fresh_name, has_padding, volume, without
from ._mover import Source, entries_of, same_kind
from ._pack import pack_entries, packed_entries, pad_entries
from ._place import place
from ._plan import Plan
from ._rows import take_vector
from ._scatter import reduce_into
from ._tensor import Tensor, check_tensor, make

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

    __slots__ = ("_plan",)

    def __init__(self, dims: Sequence[Dim], *, mask: Tensor | None = None, capacity: int | None = None) -> None:
        self._plan = plan = Plan("Packing", dims, mask, False, [capacity])
        plan.create_dim(fresh_name("packed", plan.padded), capacity)
        self._complete()

    def _complete(self) -> None:
        plan = self._plan
        if plan.at.backend is not NUMPY:  # made on first use, they could belong to a trace that has ended by the next
            plan.pack_index(), plan.pad_index()

    def __repr__(self) -> str:
        return f"Packing({describe(self._plan.padded)} -> {describe([*self._plan.groups, self.dim])})"

    @property
    def dim(self) -> Dim:
        """The packed Dim."""
        return self._plan.dim

    def pack(self, x: Source) -> Source:
        """``[B, T, F] -> [N, F]``, as :func:`pack_padded` does."""
        return same_kind(x, pack_entries("Packing.pack", self._plan, entries_of("Packing.pack", x)))

    def pad(self, y: Source, *, pad_value: Number = 0) -> Source:
        """``[N, F] -> [B, T, F]``, with ``pad_value`` at every position that was not packed."""
        op = "Packing.pad"
        return same_kind(y, pad_entries(op, self._plan, packed_entries(op, y, self.dim), pad_value))

    def coords(self, dim: Dim) -> Tensor:
        """For each packed row, its position along one of the padded Dims."""
        plan = self._plan
        check_has("Packing.coords", "the Packing", plan.padded, check_dims("Packing.coords", [dim]))
        return self._packed(plan.at.positions(dim, plan.padded), dim)

    @property
    def position_ids(self) -> Tensor:
        """For each packed row, its position in its sequence: from 0, and counting only what is packed."""
        plan = self._plan
        plan.check_sequences("position_ids")
        backend = plan.at.backend
        return self._packed(backend.cumsum(backend.cast(plan.selected()._raw, "int64"), len(plan.padded) - 1) - 1, None)

    def _packed(self, numbers: Raw, sparse: Dim | None) -> Tensor:
        """Pack an int64 array that is aligned to the padded Dims."""
        plan, at = self._plan, self._plan.at
        return _moves.pack(plan, make(at.expand(numbers, plan.padded), plan.padded, at.backend, "int64", None, sparse))

    @property
    def cu_seqlens(self) -> Raw:
        """Where each sequence starts, and the last one ends: a raw int32 vector, as attention kernels take it.

        It lies beside the lengths or the mask. With a capacity its shape is static too: if some entries of
        ``dims[:-1]`` are padding, as many empty sequences follow the real ones.
        """
        plan, at, backend = self._plan, self._plan.at, self._plan.at.backend
        plan.check_sequences("cu_seqlens")
        if plan.groups:
            raise ValueError(
                f"Packing: cu_seqlens needs one packed axis, but {describe(plan.groups)} stays. Add it to dims."
            )
        lines = plan.dims[:-1]
        counts = backend.reshape(plan.line_counts(), [volume(lines)])
        if has_padding(lines):
            sequences = Plan("Packing", lines, None)
            sequences.create_dim("sequences", volume(lines) if self.dim._capped else None)
            counts = at.raw(_moves.pack(sequences, at.tensor(backend.reshape(counts, extents(lines)), lines, "int64")))
        ends = backend.cumsum(backend.concat([backend.full([1], 0, "int64", at.like), counts]), 0)
        problem = f"Packing: cu_seqlens is int32, which holds at most {_INT32_MAX} packed rows"
        total = backend.reduce("sum", counts, 0, 0)
        at.require(
            total <= _INT32_MAX, (), ValueError, problem, lambda _, n: f"{problem}, not {n}. Split the batch.", total
        )
        if self.dim._capped:  # where an overflow's assert is dropped, a kernel must still stay inside the rows
            ends = backend.elementwise("minimum", ends, self.dim._extent)
        return plan.home.backend.convert(backend.cast(ends, "int32"), plan.home.like)

    @property
    def max_seqlen(self) -> int:
        """The length of the longest sequence. Traced or on a device, a Packing with a capacity gives an upper bound
        instead, the extent of ``dims[-1]``, so that no value is read."""
        plan, backend = self._plan, self._plan.at.backend
        plan.check_sequences("max_seqlen")
        if self.dim._capped and backend is not NUMPY:
            return plan.dims[-1]._extent
        counts = backend.reshape(plan.line_counts(), [volume(plan.padded[:-1])])
        return backend.size(backend.elementwise("maximum", backend.reduce("max", counts, 0, 0), 0))

    def reduce(self, y: Tensor, mode: str = "sum") -> Tensor:
        """One result per sequence, without padding first: ``[N, F] -> [B, F]``.

        ``mode`` is sum, mean, max, min or logsumexp, each like the reduction of that name.
        """
        op, plan = "Packing.reduce", self._plan
        plan.check_sequences("reduce")
        check_has(op, "y", check_tensor(op, "y", y)._dims, [self.dim])
        frame, lines, planner = (*plan.groups, self.dim), plan.padded[:-1], plan.at.backend
        check_closed(op, check_dims(op, lines + without(y._dims, frame)))
        at = place(op, [y], start=plan.home)
        numbers = planner.reshape(planner.arange(volume(lines), plan.at.like), [*extents(lines), 1])
        numbers = planner.reshape(plan.at.expand(numbers, plan.padded), [volume(plan.padded)])
        index = planner.reshape(take_vector(plan.at, numbers, plan.pack_index(), True, -1), extents(frame))
        return reduce_into(op, at, mode, y, at.backend.convert(index, at.like), frame, lines)
