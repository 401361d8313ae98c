"""split_batch: a batch as micro-batches of similar lengths, and their results joined again."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, NoReturn

import numpy as np

from ..._backends import NUMPY, Array, backend_of
from ..._core.dim import Dim, full_dim, trusted_dim
from ..._core.padding import masked
from ..._core.sizes import uploaded
from ..._core.structure import check_dims, check_has, describe, fresh_name, outer_first, union
from ..._core.tensor import Tensor, make
from ..._core.tensor_dict import TensorDict
from ..._engines.plans import STRICT
from ..carry import Entries, Source, called, check_entries, entries_of, with_dims
from ..indexing.gather import taken
from ..shape.dims import replace_dim
from ..shape.unbind import lengths_on_the_host
from .budgets import Budget, grouped
from .concat import concat
from .pairing import relabelled

_OP = "split_batch"


def split_batch(x: Source, *, axis: Dim, batch_size: Budget = None, packed_batch_size: Budget = None) -> Parts[Source]:
    """Split a batch into micro-batches of similar lengths, each padded only to its own longest sequence.

    `x` is a Tensor, a dict or a TensorDict, and `axis` is its batch Dim. As in `Batcher`, `batch_size` limits a part's
    number of sequences times its longest length, and `packed_batch_size` the sum of its lengths. Each is one number for
    all entries, or a dict for some. A sequence that is over a limit by itself forms a part alone, and an empty batch
    gives one empty part.

    It returns `Parts`, a tuple with the longest sequences first, and gradients pass through. A part has new Dims of the
    same names, and zeros in its padding. In a TensorDict's `meta`, each list or array with an item for every sequence
    is split too. The parts depend on the lengths, so split outside a compiled function.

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
        parts.append(_like(x, values, {key: _split(value, group, count) for key, value in _meta(x).items()}))
    return Parts(parts, old, new, groups, _meta(x))


class Parts(tuple[Source, ...], Generic[Source]):
    """The tuple of micro-batches that `split_batch` returns. To pickle or copy it, make it a list."""

    _old: list[Dim]  # the batch Dim, and those whose lengths vary along it, outermost first
    _new: list[list[Dim]]  # what stands for these in each part
    _order: Array  # the place of each sequence among those of all parts
    _meta: Mapping[str, Any]

    def __new__(
        cls, parts: Iterable[Any], old: list[Dim], new: list[list[Dim]], groups: list[Array], meta: Mapping[str, Any]
    ) -> Parts[Source]:
        self = super().__new__(cls, parts)
        self._old, self._new, self._order, self._meta = old, new, np.argsort(np.concatenate(groups)), meta
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{_OP}: its result cannot be pickled or copied. Store the batch, or list(parts).")

    def join(self, results: Iterable[Any]) -> Any:
        """Join one result for each part into one for the whole batch, in its order and over its Dims.

        A result is a Tensor, a dict or a TensorDict that has its part's batch Dim, and gradients pass through. Dims
        with lengths that the part did not have, such as that of generated tokens, are joined into new ones.
        """
        op, results = "Parts.join", list(results)
        if len(results) != len(self):
            raise ValueError(f"{op}: there are {len(self)} parts, but {len(results)} results. Pass one for each.")
        entries = [entries_of(result) for result in results]
        for number, (own, (batch, *_)) in enumerate(zip(entries, self._new)):
            check_entries(op, own)
            if set(own) != set(entries[0]):
                raise ValueError(f"{op}: result {number} has the keys {list(own)}, but the first {list(entries[0])}.")
            for key, y in own.items():
                if batch not in y._dims and y is not entries_of(self[number]).get(key):
                    raise ValueError(
                        f"{op}: {called(key)} of result {number} has the Dims {describe(y._dims)}, but not the batch "
                        "Dim of its part. Keep the order of the parts. Add up results without that Dim with sum()."
                    )
        known = [([own[place] for own in self._new], dim) for place, dim in enumerate(self._old)]
        joined = [
            self._joined(op, [own[key] for own in entries], known) if self._new[0][0] in y._dims else y
            for key, y in entries[0].items()
        ]
        metas: list[Any] = [_meta(result) for result in results]
        return _like(results[0], joined, {key: self._joined_meta(op, key, metas) for key in ChainMap(*metas)})

    def _joined_meta(self, op: str, key: str, metas: list[Mapping[str, Any]]) -> Any:
        values: list[Any] = [meta.get(key) for meta in metas]
        if key in self._meta and all(value is _meta(part)[key] for value, part in zip(values, self)):
            return self._meta[key]
        if all(isinstance(value, list) and len(value) == own[0]._extent for value, own in zip(values, self._new)):
            items = [item for value in values for item in value]
            return [items[place] for place in self._order]
        raise ValueError(f"{op}: meta[{key!r}] cannot be joined. Give it a list with an item for each sequence.")

    def _joined(self, op: str, results: list[Tensor], known: list[tuple[list[Dim], Dim]]) -> Tensor:
        """``known`` has the Dims of the parts for which there is a joined one, and gains those that are made here."""
        axis, first = self._old[0], results[0]._dims
        y, every = concat(*[(y, own[0]) for y, own in zip(results, self._new)], name=fresh_name("joined", first))
        index = np.pad(self._order, (0, axis._extent - len(self._order)))
        y = taken(op, y, make(index, (axis,), NUMPY, "int64"), every, STRICT, overlap=1)
        for dim in outer_first(first):
            place = first.index(dim)
            if dim._deps and y._dims[place] is not dim:
                same = [new for own, new in known if own[0] is dim and all(d in r._dims for d, r in zip(own, results))]
                if same:
                    y = replace_dim(y, in_dim=y._dims[place], out_dim=same[0])[0]
                else:
                    known.append(([_namesake(dim, result) for result in results], y._dims[place]))
        return y


def _namesake(dim: Dim, x: Tensor) -> Dim:
    return next((other for other in x._dims if other._name == dim._name), dim)


def _dims_of_a_part(old: list[Dim], lengths: list[Tensor], group: Array) -> list[Dim]:
    """Their sizes lie where the old ones do."""
    axis = old[0]
    new = [full_dim(axis._name, len(group), axis._backend, True)]
    for dim, size in zip(old[1:], lengths):
        deps = tuple([new[old.index(dep)] if dep in old else dep for dep in size._dims])
        own = size._raw.take(group, size._dims.index(axis))[tuple([slice(dep._extent) for dep in deps])]
        held: Any = dim._size
        backend, extent, own = held._backend, int(own.max(initial=0)), np.ascontiguousarray(own)
        raw = backend.convert(own, held._raw if backend.on_device(held._raw) else None)
        sizes = make(raw, deps, backend, backend.dtype(raw))
        mirror = None if dim._mirror is None else uploaded(sizes, own, extent, dim._mirror)
        new.append(trusted_dim(dim._name, sizes, extent, False, mirror))
    return new


def _part(x: Tensor, old: list[Dim], new: list[Dim], group: Array) -> Tensor:
    """It is cut to the part's widths first, so that only those are copied."""
    wide = [full_dim(dim._name, dim._extent, NUMPY, True) for dim in new[1:]]
    y = taken(_OP, with_dims(_OP, x, old[1:], wide), make(group, (new[0],), NUMPY, "int64"), old[0], STRICT, overlap=1)
    return masked(_OP, relabelled(y, [*wide, *old[1:]], new[1:] * 2), None)  # a sparse_dim is still an old one


def _meta(x: Any) -> Mapping[str, Any]:
    return x.meta if isinstance(x, TensorDict) else {}


def _split(value: Any, group: Array, count: int) -> Any:
    if isinstance(value, list) and len(value) == count:
        return [value[number] for number in group]
    backend = backend_of(value)
    if backend is None or backend.shape(value)[:1] != (count,):
        return value
    rows = backend.reshape(value, [count, int(np.prod(backend.shape(value)[1:]))])
    rows = backend.take_rows(rows, backend.convert(group, value if backend.on_device(value) else None), False, None)
    return backend.reshape(rows, [len(group), *backend.shape(value)[1:]])


def _like(model: Any, values: Sequence[Tensor], meta: Mapping[str, Any]) -> Any:
    if isinstance(model, Tensor):
        return values[0]
    entries: Entries = dict(zip(model, values))
    return TensorDict(entries, meta=meta) if isinstance(model, TensorDict) else entries
