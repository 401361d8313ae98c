"""``apply`` where rows have padding inside: one call for each group of sequences of equal lengths, cut to them.

A *sequence* is one valid position of the folded Dims. Each input is gathered once, so that its sequences lie end to end
and group by group, and each result is gathered back once. So the gradient costs no pass over the batch for each group.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._backends import NUMPY, Array, Backend, Raw, keras_layers
from .._backends.dtypes import FLOAT_MAX
from .._core.dim import Dim, static_dim
from .._core.placement import HOST, engine_at, place
from .._core.structure import axes_of, depends_on, describe, extents, union, volume, without
from .._core.tensor import Tensor, make, take_in
from .._engines.interface import Engine
from .._engines.lines import SKIP, arranged
from .apply_layout import OP, Layout, Way, results_of, spread, wrong_shape
from .gather import taken

_LONGEST_DUMMY = 2**14
_ONE_PADDED_CALL = "pass pad_value= for one padded call, if padding that holds this value cannot change a valid result"
_SEVERAL_CALLS = "but it is called once for each group of sequences of equal lengths."
_STATISTICS = f"{_SEVERAL_CALLS} Apply that layer on its own, with only the features as in_dims."
_SHARDING = f"{_SEVERAL_CALLS} Call apply inside that module, or {_ONE_PADDED_CALL}."


class Groups(NamedTuple):
    """The sequences that ``fn`` is to see, in the order of their groups."""

    places: Array  # of each sequence, among the flat positions of the folded Dims
    lengths: dict[Dim, Array]  # of each sequence, along each Dim with padding
    counts: list[int]  # of the sequences in each group
    sizes: dict[Dim, list[int]]  # the lengths in each group


def by_groups(fn: Callable[..., Any], inputs: Sequence[Tensor], layout: Layout, per_sequence: bool) -> Any:
    engine = engine_at(layout.site)
    backend = engine.backend
    _check_possible(backend, layout, per_sequence)
    groups = _groups_of(layout)
    with backend._refusing_sharding(_SHARDING), keras_layers.statistics_refused(_STATISTICS):
        if groups.counts:
            pieces = [_pieces(engine, x, layout.folded, way, groups) for x, way in zip(inputs, layout.inputs)]
            with backend._refusing_statistics(_STATISTICS):
                returned = [fn(*arguments) for arguments in zip(*pieces)]
        else:
            returned = [_on_a_dummy(fn, engine, inputs, layout)]
    results = [_joined(parts, layout.folded, groups) for parts in zip(*[results_of(layout, one) for one in returned])]
    return tuple(results) if isinstance(returned[0], (tuple, list)) else results[0]


def _check_possible(backend: Backend, layout: Layout, per_sequence: bool) -> None:
    for way in (*layout.inputs, *layout.outputs):
        nested = [dim for dim in (*layout.folded, *way.padded) if depends_on(dim, way.own)]
        if nested:
            raise ValueError(
                f"{OP}: the lengths of {describe(nested)} vary along {describe(way.own)}, so fn would see padding "
                f"however its rows are cut. Fold the Dims that they vary along, pack them, or {_ONE_PADDED_CALL}."
            )
    if backend._compiling():
        raise _unknown(layout)
    if backend._compiles_shapes and not per_sequence:
        raise ValueError(
            f"{OP}: in_dims has padding along {_padded(layout)}, and {backend.name} would compile fn anew for each "
            f"length. Accept that with per_sequence=True, or {_ONE_PADDED_CALL}."
        )


def _padded(layout: Layout) -> str:
    return describe(union(*[way.padded for way in layout.inputs]))


def _unknown(layout: Layout) -> ValueError:
    return ValueError(
        f"{OP}: in_dims has padding along {_padded(layout)}, which cannot be cut off while the call is traced or "
        f"captured. Call it eagerly, or {_ONE_PADDED_CALL}."
    )


def _sizes_on_the_host(layout: Layout, dims: Sequence[Dim]) -> list[Array]:
    """Those that only a device has are fetched together, so there is one wait."""
    found: list[Any] = []
    far: dict[int, Tensor] = {}
    for number, dim in enumerate(dims):
        size: Any = dim._size
        host = None if dim._mirror is None else dim._mirror.on_host()
        if host is None and size._backend.on_device(size._raw):
            far[number] = size
        elif host is None and (host := size._backend._values(size._raw)) is None:
            raise _unknown(layout)
        found.append(host)
    if far:
        at = place(OP, list(far.values()))
        values = at.backend._values(
            at.backend.concat([at.backend.reshape(at.index(size), [volume(size._dims)]) for size in far.values()])
        )
        if values is None:
            raise _unknown(layout)
        for number, size in far.items():
            own, values = np.split(values, [volume(size._dims)])
            found[number] = own.reshape(extents(size._dims))
    return found


def _groups_of(layout: Layout) -> Groups:
    folded, shape = layout.folded, extents(layout.folded)
    ragged = union(*[way.padded for way in (*layout.inputs, *layout.outputs)])
    dims = (*ragged, *[dim for dim in folded if dim._padded])
    table = np.empty((len(dims), *shape), np.int64)
    for number, (dim, sizes) in enumerate(zip(dims, _sizes_on_the_host(layout, dims))):
        table[number] = arranged(NUMPY, sizes, axes_of(dim._deps, folded))
    wanted = _has_entries(layout.inputs, ragged, table) & _has_entries(layout.outputs, ragged, table)
    for number, dim in enumerate(dims[len(ragged) :], len(ragged)):
        wanted = wanted & (HOST.positions(dim, folded) < table[number])
    places = np.flatnonzero(wanted)
    table = table.reshape(len(dims), math.prod(shape))[: len(ragged), places]
    order = np.lexsort(table)
    places, table = places[order], table[:, order]
    first = np.ones(len(places) + 1, bool)  # of its group; and the end of the last
    first[1:-1] = (table[:, 1:] != table[:, :-1]).any(0)
    starts = np.flatnonzero(first)
    sizes = table[:, starts[:-1]].tolist()
    return Groups(places, dict(zip(ragged, table)), (starts[1:] - starts[:-1]).tolist(), dict(zip(ragged, sizes)))


def _has_entries(ways: Sequence[Way], ragged: tuple[Dim, ...], table: Array) -> Array:
    """For each position of the folded Dims, whether any of these arrays has a valid position there."""
    found = np.zeros(table.shape[1:], bool)
    for way in ways:
        found |= table[[ragged.index(dim) for dim in way.padded]].all(0)
    return found


def _positions(groups: Groups, way: Way) -> Array:
    """The valid positions of an array over the folded Dims and ``way.padded``, flat, and group by group."""
    positions, owners = groups.places, None
    for dim in way.padded:
        counts = groups.lengths[dim] if owners is None else groups.lengths[dim][owners]
        before = counts.cumsum() - counts
        positions = np.repeat(positions * dim._extent - before, counts)
        positions += np.arange(len(positions))
        if dim is not way.padded[-1]:
            owners = np.repeat(np.arange(len(counts)) if owners is None else owners, counts)
    return positions


def _rows_at(backend: Backend, rows: Raw, positions: Array) -> Raw:
    """Rows of a matrix, and zeros for a position of -1."""
    count, width = [static_dim(None, size) for size in backend.shape(rows)]
    index = HOST.tensor(positions, [static_dim(None, len(positions))])
    return taken(OP, make(rows, (count, width), backend, backend.dtype(rows)), index, count, SKIP)._raw


def _as_matrix(engine: Engine, x: Tensor, outer: tuple[Dim, ...], way: Way) -> Raw:
    """An input with a row for each position of ``outer`` and of the Dims with padding."""
    outer, rest = outer + way.padded, without(way.own, way.padded)
    return engine.backend.reshape(spread(engine, x, outer + rest), [volume(outer), volume(rest)])


def _pieces(engine: Engine, x: Tensor, folded: tuple[Dim, ...], way: Way, groups: Groups) -> list[Raw]:
    """An input as ``fn`` gets it in each call."""
    backend, rest = engine.backend, without(way.own, way.padded)
    rows = _rows_at(backend, _as_matrix(engine, x, folded, way), _positions(groups, way))
    shapes, row = list(zip(groups.counts, *[groups.sizes[dim] for dim in way.padded])), extents(rest)
    order = _behind_the_rows(way.padded + rest, way.own)
    pieces = backend._split(rows, 0, [math.prod(shape) for shape in shapes])
    return [
        backend._copy(arranged(backend, backend.reshape(piece, [*shape, *row]), order))
        for piece, shape in zip(pieces, shapes)
    ]


def _behind_the_rows(have: tuple[Dim, ...], wanted: tuple[Dim, ...]) -> tuple[int, ...] | None:
    return None if have == wanted else (0, *[have.index(dim) + 1 for dim in wanted])


def _on_a_dummy(fn: Callable[..., Any], engine: Engine, inputs: Sequence[Tensor], layout: Layout) -> Any:
    """With no sequence to see, ``fn`` still has to tell its dtype, and give its weights a gradient of zero.

    Only ``fn`` knows how long a sequence it needs, as for a kernel, so the dummy grows until it is long enough.
    """
    backend, errors = engine.backend, []
    length = max([1, *[dim._extent for way in layout.inputs for dim in way.padded]])
    while True:
        arguments = []
        for x, way in zip(inputs, layout.inputs):
            nowhere = np.full(length ** len(way.padded), -1)
            raw = _rows_at(backend, _as_matrix(engine, x, layout.folded, way), nowhere)
            raw = backend.reshape(raw, [1, *[length if dim._padded else dim._extent for dim in way.own]])
            arguments.append(backend.elementwise("add", raw, 1.0) if x._dtype in FLOAT_MAX else raw)  # 0 breaks a log
        try:
            with backend._refusing_statistics(_STATISTICS):
                return fn(*arguments)
        except Exception as error:
            errors.append(error)
        length *= 2
        if length ** max([len(way.padded) for way in layout.inputs]) > _LONGEST_DUMMY:
            raise errors[0]


def _joined(parts: Sequence[tuple[Any, Way]], folded: tuple[Dim, ...], groups: Groups) -> Tensor:
    """One result of all calls as a Tensor. Its padding, and the sequences that were skipped, hold zeros."""
    way, rows = parts[0][1], []
    rest = without(way.own, way.padded)
    stored, width = way.padded + rest, volume(rest)
    order = _behind_the_rows(way.own, stored)
    for number, (raw, _) in enumerate(parts):
        raw, backend = take_in(f"{OP}: the result of fn", raw)
        shape = backend.shape(raw)
        wanted = _wanted_shape(way, groups, number, shape)
        if shape != wanted:
            raise wrong_shape(shape, wanted, way)
        count = math.prod([shape[0], *[size for size, dim in zip(shape[1:], way.own) if dim._padded]])
        rows.append(backend.reshape(arranged(backend, raw, order), [count, width]))
    positions, sources = _positions(groups, way), np.full(volume(folded + way.padded), -1)
    sources[positions] = np.arange(len(positions))
    raw = backend.reshape(_rows_at(backend, backend.concat(rows), sources), extents(folded + stored))
    raw = arranged(backend, raw, None if order is None else axes_of(folded + stored, folded + way.own))
    y = make(raw, folded + way.own, backend, backend.dtype(raw), None, None, way.feature)
    return place(OP, [y]).bring(y)


def _wanted_shape(way: Way, groups: Groups, number: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    if groups.counts:
        return groups.counts[number], *[groups.sizes[dim][number] if dim._padded else dim._extent for dim in way.own]
    given = dict(zip(way.own, shape[1:]))  # a dummy's result may have any length
    return 1, *[given.get(dim, 0) if dim._padded else dim._extent for dim in way.own]
