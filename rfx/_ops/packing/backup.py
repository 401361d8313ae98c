"""masked_scatter over Tensors: the positions that take no row keep those of a backup."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._backends import Backend
from ..._backends.dtypes import promote
from ..._core.call import call_at
from ..._core.dim import Dim, sized_dim
from ..._core.padding import masked
from ..._core.recipes import recipe
from ..._core.site import Site, site_of
from ..._core.structure import axes_of, check_dims, depends_on, describe, union, without
from ..._core.tensor import Tensor, make
from ..._engines import adjoints
from ..._engines.axes import Axes
from ..._engines.rules import larger
from ..carry import with_dims
from ..math.operands import as_operand
from .selection import Arrangement, Selection, has_sequences


def over_backups(
    op: str, selection: Selection, entries: dict[Any, Tensor], moves: Sequence[Arrangement], backups: Sequence[Any]
) -> list[Tensor]:
    """``backups`` has None, a number or a Tensor for each entry."""
    backups = [0 if value is None else as_operand(op, value) for value in backups]
    results, merger, carrier = [], None, None
    for (key, x), move, backup in zip(entries.items(), moves, backups):
        if move.carried and carrier is None:
            merger = _Merger(op, selection, list(entries.values()), backups)
            carrier = selection.carrier(op, "pad", merger.adopt)
        if not isinstance(backup, Tensor):
            results += selection.move(op, "pad", {key: x}, [move], value=backup, carrier=carrier)
            continue
        rest, feature = move.rest, move.feature
        if move.carried and merger is not None and carrier is not None:
            rest = tuple([carrier.follow(dim) for dim in rest])
            feature = rest[move.rest.index(feature)] if feature in move.rest else feature
            x, backup = with_dims(op, x, move.rest, rest), with_dims(op, backup, merger.taken, merger.merged)
        dims = selection.groups + selection.dims + rest
        site, axes, dtype, exact = _recipe(op, x, backup, dims, selection.planner.backend)
        call = selection.call_for(op, site, dims, dtype)
        backend, raw, other = call.backend, call.raw(x), call.raw(backup)
        raw = raw if x._dtype == dtype else backend.cast(raw, dtype)
        other = other if backup._dtype == dtype else backend.cast(other, dtype)
        raw = adjoints.pad_over(call.engine, selection.plan, raw, move.axes, (other, axes))
        y = make(raw, dims, backend, dtype, name=x._name, sparse=x._sparse, feature=feature)
        results.append(y if exact and not move.carried else masked(op, y, None))
    return results


@recipe
def _recipe(
    op: str, x: Tensor, backup: Tensor, dims: tuple[Dim, ...], plan_backend: Backend
) -> tuple[Site, Axes, str, bool]:
    """The last item says whether a plan's lengths tell all the padding, which they do not in a time-major order."""
    extra = without(backup._dims, dims)
    if extra:
        check_dims(op, dims + extra)
        raise ValueError(
            f"{op}: the backup has the Dims {describe(extra)}, which the result {describe(dims)} lacks. "
            "Pass a backup over the result's Dims."
        )
    backend, _, symbolic = site_of(op, [backup, x], (), plan_backend)
    exact = all([has_sequences(dims[: end + 1]) for end in range(len(dims))])
    site = Site(backend, (x._raw, backup._raw), symbolic)
    return site, axes_of(backup._dims, dims), promote(op, x._dtype, backup._dtype), exact


class _Merger:
    """Where whole sequences are scattered, it pairs their Dims with those of the backup's sequences."""

    def __init__(self, op: str, selection: Selection, sources: list[Tensor], backups: Sequence[Any]) -> None:
        self._op, self._selection = op, selection
        held = union(*[x._dims for x in sources])
        spare = without(
            union(*[x._dims for x in backups if isinstance(x, Tensor)]), selection.groups + selection.dims + held
        )
        self._spare = [dim for dim in spare if depends_on(dim, selection.dims)]
        self._moving = [dim for dim in held if selection.dim in dim._deps]
        self.taken: list[Dim] = []  # the backups' Dims,
        self.merged: list[Dim] = []  # and those of the result in their place

    def adopt(self, old: Dim, sizes: Tensor) -> Dim | None:
        """A Dim pairs with the one of its name, or if just one is left on either side, with that."""
        matches = [dim for dim in self._spare if dim._name == old._name]
        if not matches and len(self._spare) == 1:
            names = [self._spare[0]._name, *[dim._name for dim in self.taken]]
            matches = self._spare if [dim for dim in self._moving if dim._name not in names] == [old] else []
        if not matches:
            return None
        dim = matches[0]
        theirs = with_dims(self._op, dim.get_size_tensor(), self.taken, self.merged)
        if without(theirs._dims, sizes._dims):
            return None
        merged = self._merged(old, sizes, dim, theirs)
        self._spare.remove(dim)
        self.taken.append(dim)
        self.merged.append(merged)
        return merged

    def _returns(self, old: Dim, dim: Dim) -> bool:
        """Whether each sequence goes back to where this very mask took it from. That needs no look at a value."""
        if old._selected is None or dim._size is None:
            return False
        sizes, mask = old._selected
        return sizes is dim._size._raw and mask is self._selection.mask

    def _merged(self, old: Dim, sizes: Tensor, dim: Dim, theirs: Tensor) -> Dim:
        """The backup's own Dim if the sizes are known to agree, and else a new one with each sequence's size."""
        op, frame, selected = self._op, sizes._dims, self._selection.selected()
        at = call_at(op, [sizes, selected, theirs])
        backend, chosen = at.backend, at.align(selected, frame)
        given, old_sizes = at.raw(sizes), at.arrange(at.index(theirs), theirs._dims, frame)
        if dim._name == old._name and all([a is b for a, b in zip(self.taken, self.merged)]):
            same = at.masked(backend.where(chosen, backend.elementwise("eq", given, old_sizes), True), frame, True)
            values = backend.view(same)
            if values is not None and values.all():
                return dim
            if values is None and self._returns(old, dim):
                remedy = "Leave the mask as it is between masked_select and masked_scatter."
                backend.check(same, f"{op}: the source and the backup differ in the sizes of '{dim._name}'. {remedy}")
                return dim
        a, b = old.capacity, dim.capacity
        capacity = None if a is None or b is None else larger(a, b)
        return sized_dim(op, at.tensor(backend.where(chosen, given, old_sizes), frame), dim._name, capacity)
