"""split_batch: a batch as micro-batches of similar lengths."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._backends import NUMPY, Array
from ..._core.dim import Dim, full_dim, remember_label, trusted_dim
from ..._core.padding import masked
from ..._core.sizes import uploaded
from ..._core.structure import check_dims, check_has, describe, has_namesake, outer_first, union
from ..._core.tensor import Tensor, make
from ..._engines.plans import STRICT
from ..carry import Entries, Source, called, check_entries, entries_of, same_kind, with_dims
from ..indexing.gather import taken
from ..shape.unbind import lengths_on_the_host
from .budgets import Budget, grouped
from .pairing import relabelled
from .parts import Parts, Split, count_of, items_at, meta_of

_OP = "split_batch"


def split_batch(x: Source, *, axis: Dim, batch_size: Budget = None, packed_batch_size: Budget = None) -> Parts[Source]:
    """Split a batch into micro-batches of similar lengths, each padded only to its own longest sequence.

    `x` is a Tensor, a dict or a TensorDict, and `axis` is its batch Dim. As in `Batcher`, `batch_size` limits a part's
    number of sequences times its longest length, and `packed_batch_size` the sum of its lengths. Each is one number for
    all entries, or a dict for some. A sequence that is over a limit by itself forms a part alone, and an empty batch
    gives one empty part.

    It returns `Parts`, a tuple with the longest sequences first, and gradients pass through. A part has new Dims of the
    same names, and zeros in its padding. In a TensorDict's `meta`, each list, tuple or array with an item for every
    sequence is split too. The parts depend on the lengths, so split outside a compiled function.

    >>> x = rfx.from_list([[1], [2, 3, 4, 5], [6, 7]])
    >>> parts = rfx.split_batch(x, axis=x.dim("batch"), batch_size=4)
    >>> [part.raw_tensor.tolist() for part in parts]
    [[[2, 3, 4, 5]], [[6, 7], [1, 0]]]
    >>> parts.join([part * 10 for part in parts]).to_list()
    [[10], [20, 30, 40, 50], [60, 70]]
    """
    entries = entries_of(x)
    check_entries(_OP, entries)
    dims = outer_first(union(*[y._dims for y in entries.values()]))
    check_has(_OP, "x", dims, check_dims(_OP, [axis]))
    if axis._deps:
        raise ValueError(f"{_OP}: the lengths of {describe([axis])} vary, so it is no batch Dim. Pass the outermost.")
    _check_all_follow(entries, meta_of(x), axis)
    following: list[Dim] = [dim for dim in dims if axis in dim._deps]
    if not following:
        raise ValueError(f"{_OP}: no lengths vary along {describe([axis])}. For parts of equal size, use rfx.split.")
    lengths = [lengths_on_the_host(_OP, dim, "Split the batch outside, and compile the step.") for dim in following]
    count = axis._extent if axis._size is None else int(lengths_on_the_host(_OP, axis, "Split it outside.")._raw)
    by_sequence = [np.moveaxis(size._raw, size._dims.index(axis), 0)[:count] for size in lengths]
    keys = [[key for key, y in entries.items() if dim in y._dims] for dim in following]
    groups = grouped(_OP, by_sequence, keys, padded=batch_size, packed=packed_batch_size)
    old: list[Dim] = [axis, *following]
    parts: list[Any] = []
    new = [_dims_of_a_part(old, lengths, group) for group in groups]
    for group, own in zip(groups, new):
        values = [_part(y, old, own, group) if axis in y._dims else y for y in entries.values()]
        parts.append(same_kind(x, values, {key: _of_a_part(value, group, count) for key, value in meta_of(x).items()}))
    return Parts(parts, Split(old, new, groups, dict(entries), meta_of(x)))


def _check_all_follow(entries: Entries, meta: Mapping[str, Any], axis: Dim) -> None:
    """What lacks the batch Dim goes whole into each part. That is a mistake if it holds the sequences another way."""
    for key, y in entries.items():
        if has_namesake(y._dims, axis):
            check_has(_OP, called(key), y._dims, [axis])
        elif any([dim._order is not None and (axis._name or axis) in dim._order[2] for dim in y._dims]):
            raise ValueError(f"{_OP}: {called(key)} has the batch's packed rows. Split first, and pack each part.")
    for key, value in meta.items():
        if isinstance(value, Tensor) and has_namesake(value._dims, axis):
            raise ValueError(f"{_OP}: meta[{key!r}] is a Tensor over the batch. Make it an entry, which is split.")


def _dims_of_a_part(old: list[Dim], lengths: list[Tensor], group: Array) -> list[Dim]:
    """Their sizes lie where the old ones do."""
    axis = old[0]
    new = [remember_label(full_dim(axis._name, len(group), axis._backend, True), object())]
    for dim, size in zip(old[1:], lengths):
        deps = tuple([new[old.index(dep)] if dep in old else dep for dep in size._dims])
        own = size._raw.take(group, size._dims.index(axis))[tuple([slice(dep._extent) for dep in deps])]
        held: Any = dim._size
        backend, extent, own = held._backend, int(own.max(initial=0)), np.ascontiguousarray(own)
        raw = backend.convert(own, held._raw if backend.on_device(held._raw) else None)
        sizes = make(raw, deps, backend, backend.dtype(raw))
        mirror = None if dim._mirror is None else uploaded(sizes, own, extent, dim._mirror)
        new.append(remember_label(trusted_dim(dim._name, sizes, extent, True, mirror), object()))
    return new


def _part(x: Tensor, old: list[Dim], new: list[Dim], group: Array) -> Tensor:
    """It is cut to the part's widths first, so that only those are copied."""
    wide = [full_dim(dim._name, dim._extent, NUMPY, True) for dim in new[1:]]
    y = taken(_OP, with_dims(_OP, x, old[1:], wide), make(group, (new[0],), NUMPY, "int64"), old[0], STRICT, overlap=1)
    return masked(_OP, relabelled(y, [*wide, *old[1:]], new[1:] * 2), None)  # a sparse_dim is still an old one


def _of_a_part(value: Any, group: Array, count: int) -> Any:
    return items_at(value, group) if count_of(value) == count else value
