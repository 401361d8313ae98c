"""``apply`` where rows have padding inside: one call for each group of sequences of equal lengths, cut to them.

A *sequence* is one valid position of the folded Dims. Each input is gathered once, so that its sequences lie end to end
and group by group, and each result is gathered back once. So the gradient costs no pass over the batch for each group.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._backends import NUMPY, Array, Backend, Raw, keras_layers
from ..._core.call import Call, call_at, call_on_host
from ..._core.dim import Dim
from ..._core.structure import axes_of, describe, extents, union, volume, without
from ..._core.tensor import Tensor, make, take_in
from ..._engines.axes import arranged
from .empty import on_a_dummy
from .folding import OP, Folding, Way, results_of, spread, watcher_of, wrong_shape

_ONE_PADDED_CALL = "pass pad_value= for one padded call, if padding that holds this value cannot change a valid result"
_SEVERAL_CALLS = "but it is called once for each group of sequences of equal lengths."
_STATISTICS = f"{_SEVERAL_CALLS} Apply that layer on its own, with only the features as in_dims."
_SHARDING = f"{_SEVERAL_CALLS} Call apply inside that module, or {_ONE_PADDED_CALL}."


class Groups:
    """The sequences that ``fn`` is to see. ``members`` has their flat positions in the folded Dims, by their lengths
    along ``ragged``."""

    def __init__(self, ragged: tuple[Dim, ...], members: dict[tuple[int, ...], list[int]]) -> None:
        self._ragged, self._lengths = ragged, list(members)
        self.counts = [len(places) for places in members.values()]
        self._places = np.array([position for places in members.values() for position in places], np.int64)
        self._positions: dict[tuple[Dim, ...], Array] = {}

    def sizes(self, dim: Dim) -> list[int]:
        """The size of a Dim in each group."""
        if not dim._padded:
            return [dim._extent] * len(self.counts)
        number = self._ragged.index(dim)
        return [lengths[number] for lengths in self._lengths]

    def shapes(self, dims: Sequence[Dim]) -> list[tuple[int, ...]]:
        return list(zip(self.counts, *[self.sizes(dim) for dim in dims]))

    def positions(self, padded: tuple[Dim, ...]) -> Array:
        """The valid positions of an array over the folded Dims and ``padded``, flat, and group by group."""
        if not padded:
            return self._places
        if padded not in self._positions:  # inputs and results mostly share their Dims
            *outer, dim = padded
            lines = [math.prod(shape) for shape in self.shapes(outer)]
            lengths = np.array(self.sizes(dim), np.int64).repeat(lines)
            ends = lengths.cumsum()
            starts = (self.positions(tuple(outer)) * dim._extent + lengths - ends).repeat(lengths)
            self._positions[padded] = starts + np.arange(len(starts))
        return self._positions[padded]


def by_groups(fn: Callable[..., Any], inputs: Sequence[Tensor], folding: Folding, per_sequence: bool) -> Any:
    call = Call(OP, folding.site)
    backend = call.backend
    _check_possible(backend, folding, per_sequence)
    groups, watcher = _groups_of(folding), watcher_of(backend)
    with watcher._refusing_sharding(_SHARDING), keras_layers.statistics_refused(_STATISTICS):
        if groups.counts:
            pieces = [_pieces(call, x, folding.folded, way, groups) for x, way in zip(inputs, folding.inputs)]
            with watcher._refusing_statistics(_STATISTICS):
                returned = [fn(*arguments) for arguments in zip(*pieces)]
        else:
            returned = [on_a_dummy(fn, call, inputs, folding, _STATISTICS)]
    outputs = zip(*[results_of(folding, one) for one in returned])
    results = [_joined(parts, folding.folded, groups, backend) for parts in outputs]
    return tuple(results) if isinstance(returned[0], (tuple, list)) else results[0]


def _check_possible(backend: Backend, folding: Folding, per_sequence: bool) -> None:
    if folding.nested:
        raise ValueError(
            f"{OP}: the lengths of {describe(folding.nested)} vary along in_dims or out_dims, so fn would see padding "
            f"however its rows are cut. Fold the Dims that they vary along, pack them, or {_ONE_PADDED_CALL}."
        )
    if backend._compiling():
        raise _unknown(folding)
    if backend._compiles_shapes and not per_sequence:
        raise ValueError(
            f"{OP}: in_dims has padding along {_padded(folding)}, and {backend.name} would compile fn anew for each "
            f"length. Accept that with per_sequence=True, or {_ONE_PADDED_CALL}."
        )


def _padded(folding: Folding) -> str:
    return describe(union(*[way.padded for way in folding.inputs]))


def _unknown(folding: Folding) -> ValueError:
    stock = " For one of torch's own layers, use rfx_torch.call." if folding.site.backend.name == "torch" else ""
    return ValueError(
        f"{OP}: in_dims has padding along {_padded(folding)}, which cannot be cut off while the call is traced or "
        f"captured. Call it eagerly, or {_ONE_PADDED_CALL}.{stock}"
    )


def _sizes_on_the_host(folding: Folding, dims: Sequence[Dim]) -> list[Array]:
    """Those that only a device has are fetched together, so there is one wait."""
    found: list[Any] = []
    far: dict[int, Tensor] = {}
    for number, dim in enumerate(dims):
        size: Any = dim._size
        host = None if dim._mirror is None else dim._mirror.on_host()
        if host is None and size._backend.on_device(size._raw):
            far[number] = size
        elif host is None and (host := size._backend._values(size._raw)) is None:
            raise _unknown(folding)
        found.append(host)
    if far:
        at = call_at(OP, list(far.values()))
        values = at.backend._values(
            at.backend.concat([at.backend.reshape(at.index(size), [volume(size._dims)]) for size in far.values()])
        )
        if values is None:
            raise _unknown(folding)
        for number, size in far.items():
            own, values = np.split(values, [volume(size._dims)])
            found[number] = own.reshape(extents(size._dims))
    return found


def _groups_of(folding: Folding) -> Groups:
    folded, shape = folding.folded, extents(folding.folded)
    ragged = folding.cut
    dims = (*ragged, *[dim for dim in folded if dim._padded])
    table = np.empty((len(dims), *shape), np.int64)
    for number, (dim, sizes) in enumerate(zip(dims, _sizes_on_the_host(folding, dims))):
        table[number] = arranged(NUMPY, sizes, axes_of(dim._deps, folded))
    for number, dim in enumerate(dims[len(ragged) :], len(ragged)):
        table[0] = np.where(call_on_host(OP).positions(dim, folded) < table[number], table[0], -1)  # no sequence at all
    members: dict[tuple[int, ...], list[int]] = {}
    for position, lengths in enumerate(zip(*table.reshape(len(dims), math.prod(shape))[: len(ragged)].tolist())):
        members.setdefault(lengths, []).append(position)
    sides = [[[ragged.index(dim) for dim in way.padded] for way in ways] for ways in (folding.inputs, folding.outputs)]
    return Groups(ragged, {lengths: members[lengths] for lengths in sorted(members) if _is_wanted(lengths, sides)})


def _is_wanted(lengths: tuple[int, ...], sides: list[list[list[int]]]) -> bool:
    """Whether some input and some result have a valid position. ``sides`` says which lengths each of them has."""
    empty = [number for number, length in enumerate(lengths) if length == 0]
    if not empty:
        return lengths[0] > 0
    return lengths[0] >= 0 and all([any([set(own).isdisjoint(empty) for own in ways]) for ways in sides])


def _rows_at(backend: Backend, rows: Raw, positions: Array) -> Raw:
    return backend.take_rows(rows, backend.convert(positions, rows if backend.on_device(rows) else None), False, None)


def _with_zeros(backend: Backend, parts: Sequence[Raw]) -> Raw:
    """A matrix with a row of zeros, and then the rows of all parts, which are ``[1, rows, width]``."""
    first, width = parts[0], backend.shape(parts[0])[2]
    zeros = backend.full([1, 1, width], None, backend.dtype(first), first if backend.on_device(first) else None)
    joined = backend._concat_along([zeros, *parts], 1)
    return backend.reshape(joined, backend.shape(joined)[1:])


def _shaped(backend: Backend, raw: Raw, shape: tuple[int, ...]) -> Raw:
    """Most groups have one sequence. Laid end to end behind an axis of 1, it has its shape already."""
    return raw if backend.shape(raw) == shape else backend.reshape(raw, shape)


def _pieces(call: Call, x: Tensor, folded: tuple[Dim, ...], way: Way, groups: Groups) -> list[Raw]:
    """An input as ``fn`` gets it in each call."""
    backend, rest = call.backend, without(way.own, way.padded)
    positions, shapes, row = groups.positions(way.padded), groups.shapes(way.padded), extents(rest)
    matrix = backend.reshape(spread(call, x, folded + way.padded + rest), [volume(folded + way.padded), volume(rest)])
    rows = backend.reshape(_rows_at(backend, matrix, positions), [1, len(positions), *row])
    pieces = backend._split_apart(rows, 1, [math.prod(shape) for shape in shapes])
    pieces = [_shaped(backend, piece, (*shape, *row)) for piece, shape in zip(pieces, shapes)]
    order = _behind_the_rows(way.padded + rest, way.own)
    return pieces if order is None else [backend._copy(backend.transpose(piece, order)) for piece in pieces]


def _behind_the_rows(have: tuple[Dim, ...], wanted: tuple[Dim, ...]) -> tuple[int, ...] | None:
    return None if have == wanted else (0, *[have.index(dim) + 1 for dim in wanted])


def _joined(parts: Sequence[tuple[Any, Way]], folded: tuple[Dim, ...], groups: Groups, home: Backend) -> Tensor:
    """One result of all calls as a Tensor. Its padding, and the sequences that were skipped, hold zeros."""
    way, rows = parts[0][1], []
    rest = without(way.own, way.padded)
    stored, width = way.padded + rest, volume(rest)
    order = _behind_the_rows(way.own, stored)
    for (raw, _), wanted in zip(parts, groups.shapes(way.own) or [()]):
        raw, backend = take_in(f"{OP}: the result of fn", raw)
        shape = backend.shape(raw)
        if not wanted:  # a dummy's result may have any length
            given = dict(zip(way.own, shape[1:]))
            wanted = 1, *[given.get(dim, 0) if dim._padded else dim._extent for dim in way.own]
        if shape != wanted:
            raise wrong_shape(shape, wanted, way)
        raw = raw if order is None else backend.transpose(raw, order)
        rows.append(_shaped(backend, raw, (1, math.prod(backend.shape(raw)[: 1 + len(way.padded)]), width)))
    positions, sources = groups.positions(way.padded), np.zeros(volume(folded + way.padded), np.int64)
    sources[positions] = np.arange(1, len(positions) + 1)
    raw = backend.reshape(_rows_at(backend, _with_zeros(backend, rows), sources), extents(folded + stored))
    raw = arranged(backend, raw, None if order is None else axes_of(folded + stored, folded + way.own))
    y = make(raw, folded + way.own, backend, backend.dtype(raw), feature=way.feature)
    return y if backend is home else call_at(OP, [y]).bring(y)
