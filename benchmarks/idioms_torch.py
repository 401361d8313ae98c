"""Hand-written torch. Each function gives the idioms for one job, by name.

``lengths`` lie beside the data. ``sizes`` are the same lengths as a tensor on the host, which loops prefer.
"""

import itertools

import torch
from torch.nn.functional import pad as pad_axis
from torch.nn.utils.rnn import pad_sequence


def _valid(lengths, width):
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def _rows(mask):
    return mask.flatten().nonzero()[:, 0]


def _offsets(lengths):
    return [pad_axis(lengths.cumsum(0), (1, 0))]


def _wide(mask, x):
    return mask.view(*mask.shape, *[1] * (x.ndim - mask.ndim))


def _assign(packed, mask):
    result = packed.new_zeros(*mask.shape, *packed.shape[1:])
    result[mask] = packed
    return result


def _index_copy(packed, mask):
    result = packed.new_zeros(mask.numel(), *packed.shape[1:])
    return result.index_copy_(0, _rows(mask), packed).unflatten(0, mask.shape)


def _masked_scatter(packed, mask):
    result = packed.new_zeros(*mask.shape, *packed.shape[1:])
    return result.masked_scatter_(_wide(mask, result), packed)


def _cumsum_gather(packed, mask):
    rows = torch.cat([packed.new_zeros(1, *packed.shape[1:]), packed])
    return rows.index_select(0, mask.flatten().cumsum(0) * mask.flatten()).unflatten(0, mask.shape)


def _copy_slices(packed, sizes, width):
    result = packed.new_empty(len(sizes), width, *packed.shape[1:])
    for i, rows in enumerate(packed.split(sizes.tolist())):
        result[i, : len(rows)] = rows
        result[i, len(rows) :] = 0
    return result


def _jagged_to_padded(packed, lengths, width):
    matrix = packed.reshape(len(packed), -1)
    result = torch.ops.aten._jagged_to_padded_dense_forward(matrix, _offsets(lengths), [width], 0.0)
    return result.view(len(lengths), width, *packed.shape[1:])


def _padded_to_jagged(x, lengths):
    result = torch.ops.aten._padded_dense_to_jagged_forward(x.reshape(*x.shape[:2], -1), _offsets(lengths))
    return result.view(-1, *x.shape[2:])


SELECT_ALL = {
    "boolean index": lambda x, mask: x[mask],
    "index_select": lambda x, mask: x.flatten(0, mask.ndim - 1).index_select(0, _rows(mask)),
    "masked_select": lambda x, mask: x.masked_select(_wide(mask, x)).view(-1, *x.shape[mask.ndim :]),
}
SCATTER_ALL = {
    "boolean assignment": _assign,
    "index_copy_": _index_copy,
    "masked_scatter_": _masked_scatter,
    "cumsum + index_select": _cumsum_gather,
}
PACK = {name: lambda x, lengths, sizes, f=f: f(x, _valid(lengths, x.shape[1])) for name, f in SELECT_ALL.items()}
PACK["cat of slices"] = lambda x, lengths, sizes: torch.cat([row[:n] for row, n in zip(x.unbind(), sizes.tolist())])
PACK["padded to jagged"] = lambda x, lengths, sizes: _padded_to_jagged(x, lengths)
PAD = {name: lambda p, lengths, sizes, width, f=f: f(p, _valid(lengths, width)) for name, f in SCATTER_ALL.items()}
PAD["pad_sequence"] = lambda p, lengths, sizes, width: pad_sequence(p.split(sizes.tolist()), batch_first=True)
PAD["copy slices"] = lambda p, lengths, sizes, width: _copy_slices(p, sizes, width)
PAD["jagged to padded"] = lambda p, lengths, sizes, width: _jagged_to_padded(p, lengths, width)


def _select(select_all, pad):
    def select(x, mask):
        counts = mask.sum(1)
        sizes = counts.cpu()
        return pad(select_all(x, mask), counts, sizes, int(sizes.max()))

    return select


def _select_in_one_move(x, mask):
    counts = mask.sum(1)
    valid = _valid(counts, int(counts.max()))
    index = _assign(_rows(mask), valid).flatten()
    result = x.flatten(0, 1).index_select(0, index).index_fill_(0, _rows(~valid), 0)
    return result.unflatten(0, valid.shape)


def _select_by_loop(x, mask):
    rows = [keep.nonzero()[:, 0] for keep in mask]
    result = x.new_empty(len(x), max(map(len, rows)), *x.shape[2:])
    for i, index in enumerate(rows):
        torch.index_select(x[i], 0, index, out=result[i, : len(index)])
        result[i, len(index) :] = 0
    return result


def _scatter_in_one_move(y, counts, mask):
    first = torch.arange(len(y), device=y.device)[:, None] * y.shape[1]
    index = ((mask.cumsum(1) - 1).clamp_(min=0) + first).flatten()
    return y.flatten(0, 1).index_select(0, index).index_fill_(0, _rows(~mask), 0).unflatten(0, mask.shape)


def _scatter_by_gather(y, counts, mask):
    index = _wide((mask.cumsum(1) - 1).clamp_(min=0), y).expand(*mask.shape, *y.shape[2:])
    return torch.where(_wide(mask, y), y.gather(1, index), 0)


def _pairs(first, second, join):
    return {f"{a}, {b}": join(f, g) for (a, f), (b, g) in itertools.product(first.items(), second.items())}


def _only(idioms, *names):
    return {name: idioms[name] for name in names}


# Two-step idioms pair those steps that win some cell on their own.
_PACKS = _only(PACK, "boolean index", "index_select", "cat of slices")
_PADS = _only(PAD, "boolean assignment", "index_copy_", "pad_sequence", "copy slices", "jagged to padded")
SELECT = _pairs(_only(SELECT_ALL, "boolean index", "index_select"), _PADS, _select)
SELECT |= {"one index_select": _select_in_one_move, "loop of index_select": _select_by_loop}
SCATTER = _pairs(
    _PACKS,
    _only(SCATTER_ALL, "boolean assignment", "index_copy_", "cumsum + index_select"),
    lambda pack, scatter: lambda y, counts, mask: scatter(pack(y, counts, counts), mask),
)
SCATTER |= {"one index_select": _scatter_in_one_move, "cumsum + gather": _scatter_by_gather}
ROUND_TRIP = _pairs(
    _PACKS,
    _only(PAD, "boolean assignment", "index_copy_", "cumsum + index_select", "pad_sequence"),
    lambda pack, pad: lambda x, lengths, sizes: pad(pack(x, lengths, sizes), lengths, sizes, x.shape[1]),
)


def _clipped(indices, lengths):
    return torch.minimum(indices.clamp(min=0), lengths[:, None] - 1)


def _gather_flat(x, indices, lengths):
    first = torch.arange(0, len(x) * x.shape[1], x.shape[1], device=x.device)[:, None]
    return x.flatten(0, 1).index_select(0, (_clipped(indices, lengths) + first).flatten()).unflatten(0, indices.shape)


GATHER = {
    "index_select": _gather_flat,
    "indexing": lambda x, i, n: x[torch.arange(len(x), device=x.device)[:, None], _clipped(i, n)],
    "gather": lambda x, i, n: x.gather(1, _wide(_clipped(i, n), x).expand(*i.shape, *x.shape[2:])),
}


def _pack_time_major(x, lengths, sizes):
    batch, time = _valid(lengths, len(x)).nonzero(as_tuple=True)
    return x.flatten(0, 1).index_select(0, time * x.shape[1] + batch)


PACK_TIME_MAJOR = {name: lambda x, *n, f=f: f(x.transpose(0, 1), *n) for name, f in _PACKS.items()}
PACK_TIME_MAJOR["index_select in place"] = _pack_time_major


def _nested_valid(hyps, lengths, shape):
    return _valid(hyps, shape[1])[..., None] & (torch.arange(shape[2], device=hyps.device) < lengths[..., None])


PACK_NESTED = {name: lambda x, h, n, f=f: f(x, _nested_valid(h, n, x.shape)) for name, f in SELECT_ALL.items()}
PACK_NESTED["cat of slices"] = lambda x, h, n: torch.cat(
    [
        x[b, i, :size]
        for b, (count, sizes) in enumerate(zip(h.tolist(), n.tolist()))
        for i, size in enumerate(sizes[:count])
    ]
)
