"""Parts: the micro-batches of a batch, and their results joined again."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any, Generic, NamedTuple, NoReturn

import numpy as np

from ..._backends import NUMPY, Array, backend_of
from ..._core.dim import Dim
from ..._core.structure import describe, fresh_name, outer_first
from ..._core.tensor import Tensor, make
from ..._core.tensor_dict import TensorDict
from ..._engines.plans import STRICT
from ..carry import Entries, Source, called, check_entries, entries_of, same_kind
from ..indexing.gather import taken
from ..shape.dims import replace_dim
from .concat import concat

_OP = "Parts.join"
#: For some Dims of the results, one in each, the Dim that they are joined into.
Known = list[tuple[list[Dim], Dim]]


class Split(NamedTuple):
    """How a batch was split."""

    old: list[Dim]  # the batch Dim, and those whose lengths vary along it, outermost first
    new: list[list[Dim]]  # what stands for these in each part
    groups: list[Array]  # the numbers of each part's sequences
    entries: Entries
    meta: Mapping[str, Any]


class Parts(tuple[Source, ...], Generic[Source]):
    """The tuple of micro-batches that `split_batch` returns. To pickle or copy it, make it a list."""

    _split: Split

    def __new__(cls, parts: Iterable[Any], split: Split) -> Parts[Source]:
        self = super().__new__(cls, parts)
        self._split = split
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("split_batch: its result cannot be pickled or copied. Store the batch, or list(parts).")

    def join(self, results: Iterable[Any]) -> Any:
        """Join one result for each part into one for the whole batch, in its order and over its Dims.

        A result is a Tensor, a dict or a TensorDict that has its part's batch Dim, and gradients pass through. The part
        may have been moved with `to`. Dims with lengths that it did not have, such as that of generated tokens, are
        joined into new ones. So are the lists and arrays in `meta` that have an item for each sequence.
        """
        split, results = self._split, list(results)
        if len(results) != len(self):
            raise ValueError(f"{_OP}: there are {len(self)} parts, but {len(results)} results. Pass one for each.")
        entries, order = [entries_of(result) for result in results], np.argsort(np.concatenate(split.groups))
        for number, own in enumerate(entries):
            check_entries(_OP, own)
            if set(own) != set(entries[0]):
                raise ValueError(f"{_OP}: result {number} has the keys {list(own)}, but the first {list(entries[0])}.")
        known = [([own[place] for own in split.new], dim) for place, dim in enumerate(split.old)]
        joined = []
        for key in entries[0]:
            tensors = [own[key] for own in entries]
            shared = all([y is split.entries.get(key) for y in tensors])
            joined.append(tensors[0] if shared else _joined(key, tensors, order, known))
        metas: list[Any] = [meta_of(result) for result in results]
        meta = {key: _joined_meta(key, [own.get(key) for own in metas], order, split) for key in ChainMap(*metas)}
        return same_kind(results[0], joined, meta)


def _same(dim: Dim, other: Dim | None) -> bool:
    """Whether the other is this Dim, or what a move has made of it."""
    return other is dim or (other is not None and dim._label is not None and other._label is dim._label)


def _found(dim: Dim, x: Tensor) -> Dim | None:
    return next((own for own in x._dims if _same(dim, own)), None)


def _joined(key: Any, results: list[Tensor], order: Array, known: Known) -> Tensor:
    """``known`` starts with the batch Dims, and gains the Dims that are made here."""
    (of_the_parts, axis), first = known[0], results[0]
    batches = [_found(dim, y) for dim, y in zip(of_the_parts, results)]
    for number, (batch, y) in enumerate(zip(batches, results)):
        if batch is None:
            raise ValueError(
                f"{_OP}: {called(key)} of result {number} has the Dims {describe(y._dims)}, but not the batch Dim of "
                "its part. Keep the order of the parts, and do not pickle them. Wrap raw arrays with the part's Dims, "
                "as by from_padded(..., batch=), and pad packed rows. Results without a batch axis are added with "
                "sum()."
            )
    try:
        y, every = concat(*zip(results, batches), name=fresh_name("joined", first._dims))
    except ValueError as error:
        remedy = "Each result needs the same static Dims: make those once, with a name. Widths may differ by lengths."
        raise ValueError(f"{_OP}: the results do not fit together. {remedy} ({error})") from None
    index = np.pad(order, (0, axis._extent - len(order)))
    y = taken(_OP, y, make(index, (axis,), NUMPY, "int64"), every, STRICT, overlap=1)
    for dim in outer_first(first._dims):
        place = first._dims.index(dim)
        if dim._deps and y._dims[place] is not dim:
            same = [new for own, new in known if _found(own[0], first) is dim and all(map(_found, own, results))]
            if same:
                y = replace_dim(y, in_dim=y._dims[place], out_dim=same[0])[0]
            else:
                known.append(([_namesake(dim, result) for result in results], y._dims[place]))
    sparse_dims = [result._sparse for result in results]
    sparse = next((new for own, new in known[1:] if all(map(_same, own, sparse_dims))), y._sparse)
    return make(y._raw, y._dims, y._backend, y._dtype, name=first._name, sparse=sparse, feature=y._feature)


def _namesake(dim: Dim, x: Tensor) -> Dim:
    return next((other for other in x._dims if other._name == dim._name), dim)


def _joined_meta(key: str, values: list[Any], order: Array, split: Split) -> Any:
    if key in split.meta and all([value is split.meta[key] for value in values]):
        return values[0]
    if [count_of(value) for value in values] != [len(group) for group in split.groups]:
        raise ValueError(f"{_OP}: meta[{key!r}] cannot be joined. Give it a list with an item for each sequence.")
    backend = backend_of(values[0])
    every = type(values[0])([item for own in values for item in own]) if backend is None else backend.concat(values)
    return items_at(every, order)


def meta_of(x: Any) -> Mapping[str, Any]:
    return x.meta if isinstance(x, TensorDict) else {}


def count_of(value: Any) -> int | None:
    """How many items a value in ``meta`` has, if it is a list, a tuple or an array."""
    if type(value) in (list, tuple):
        return len(value)
    backend = backend_of(value)
    return None if backend is None else next(iter(backend.shape(value)), None)


def items_at(value: Any, numbers: Array) -> Any:
    backend = backend_of(value)
    if backend is None:
        return type(value)([value[number] for number in numbers])
    count, *row = backend.shape(value)
    index = backend.convert(numbers, value if backend.on_device(value) else None)
    rows = backend.take_rows(backend.reshape(value, [count, math.prod(row)]), index, False, None)
    return backend.reshape(rows, [len(numbers), *row])
