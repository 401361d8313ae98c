"""Each move beside its definition as a loop. Results must have the same bytes."""

import itertools

import numpy as np

from rfx._engines import _kernels as kernels
from rfx._engines.plans import CLIP, FLIP_SOURCE, FLIP_TARGET, FROM_END, MIRROR, STRICT
from tests.engines.kernels.helpers import HOST, byte_mask, noise, ragged, same


def filled(shape, dtype, fill):
    result = np.zeros(shape, dtype)
    if fill is not None:
        result[...] = np.frombuffer(fill, dtype)[0]
    return result


def check_pack_pad_and_keep(source, plan, fill=None, hosts=(HOST,), spare=1):
    row, extent = source.shape[len(plan.shape) :], plan.largest + spare
    packed = filled((*plan.groups, extent, *row), source.dtype, fill)
    padded = filled(source.shape, source.dtype, fill)
    for line in np.ndindex(plan.outer):
        packed[plan.rows_of(line)] = padded[line][plan.valid[line]] = source[line][plan.valid[line]]
    backup, backed, stuffed = np.flip(source), padded.copy(), padded.copy()
    backed[plan.within & ~plan.valid] = backup[plan.within & ~plan.valid]
    if plan.largest:
        stuffed[~plan.valid] = source[plan.valid][0]
    for host in hosts:
        assert same(kernels.pack(host, plan.handle, source, None, extent, fill), packed)
        assert same(kernels.pad(host, plan.handle, packed, None, fill, None, None), padded)
        assert same(kernels.pad(host, plan.handle, packed, None, fill, backup, None), backed)
        assert same(kernels.keep(host, plan.handle, source, fill, False), padded)
        assert same(kernels.keep(host, plan.handle, source, fill, True), stuffed)


def named_rows(source, target, index, mode):
    """For each line of the target, its valid positions and the rows that they name; or None if one is refused."""
    named = {}
    for line in np.ndindex(target.outer):
        limit, places = int(source.lengths[line[: target.group_axes]]), np.flatnonzero(target.valid[line])
        rows = [i + limit if mode == FROM_END else i for i in index[line][places].tolist()]
        rows = [limit - 1 - abs(limit - 1 - abs(i)) for i in rows] if mode == MIRROR else rows
        if mode in (CLIP, MIRROR):
            rows = [min(max(i, 0), limit - 1) for i in rows]
        elif not all(0 <= i < limit for i in rows):
            return None
        if limit:
            named[line] = places, rows
    return named


def check_take(array, source, target, index, mode, hosts=(HOST,)):
    named = named_rows(source, target, index, mode)
    expected = np.zeros((*target.shape, *array.shape[len(source.shape) :]), array.dtype)
    for line, (places, rows) in (named or {}).items():
        expected[line][places] = array[line[: target.group_axes]][rows]
    for host in hosts:
        result = kernels.take(host, source.handle, target.handle, index, None, mode, array, None)
        assert result is None if named is None else same(result, expected)


def check_copy(array, source, target, first, flips, fill=None, between=0, hosts=(HOST,)):
    axis = len(source.outer) + between
    expected = filled((*array.shape[:axis], target.width, *array.shape[axis + 1 :]), array.dtype, fill)
    for at in np.ndindex(array.shape[:axis]):
        line = at[: len(source.outer)]
        rows, into = array[at][: source.lengths[line]], expected[at][: target.lengths[line]]
        rows, into = rows[::-1] if flips & FLIP_SOURCE else rows, into[::-1] if flips & FLIP_TARGET else into
        shift = first if isinstance(first, int) else int(first[line])
        places = [j for j in range(len(into)) if 0 <= shift + j < len(rows)]
        into[places] = rows[[shift + j for j in places]]
    for host in hosts:
        result = kernels.copy(host, source.handle, target.handle, array, None, between, first, flips, fill)
        assert same(result, expected)


def check_join(arrays, plans, spare=0, between=0, hosts=(HOST,)):
    outer, first = plans[0].outer, arrays[0]
    axis, width = len(outer) + between, int(np.max(sum(plan.lengths for plan in plans), initial=0)) + spare
    expected = np.zeros((*first.shape[:axis], width, *first.shape[axis + 1 :]), first.dtype)
    for at in np.ndindex(first.shape[:axis]):
        rows = np.concatenate([array[at][: plan.lengths[at[: len(outer)]]] for array, plan in zip(arrays, plans)])
        expected[at][: len(rows)] = rows
    target, _ = kernels.chain([plan.handle for plan in plans], width if spare else None)
    parts = tuple((plan.handle, array, None) for array, plan in zip(arrays, plans))
    for host in hosts:
        assert same(kernels.join(host, target, parts, between), expected)


def check_every_move(rng, array, rank=2):
    """The first ``rank`` axes of the array are the plans'."""
    shape, fill = array.shape[:rank], noise(rng, (), array.dtype).tobytes()
    for mask, value in itertools.product([None, byte_mask(rng, shape)], [None, fill]):
        plan = ragged(rng, shape, int(rng.integers(rank)), mask=mask, longest_first=bool(rng.integers(2)))
        check_pack_pad_and_keep(array, plan, value)
    source, over = ragged(rng, shape, rank - 1), (*shape[:-1], 2, 5)
    for mask in [None, byte_mask(rng, over)]:
        target = ragged(rng, over, rank - 1, mask=mask)
        check_take(array, source, target, rng.integers(-2, shape[-1] + 2, over), CLIP)
        index = (rng.random(over) * source.lengths[..., None, None]).astype(int)
        check_take(array, source, target, index, STRICT)
        check_take(array, source, target, -1 - index, FROM_END)
    for flips in range(4):
        target, first = ragged(rng, (*shape[:-1], 8), rank - 1), rng.integers(-3, 4, shape[:-1])
        check_copy(array, source, target, first, flips, fill if flips % 2 else None)
    check_join([array, np.flip(array), array], [source, ragged(rng, shape), ragged(rng, shape)], int(rng.integers(2)))
