"""Hand-written NumPy, with the same jobs and arguments as the torch idioms."""

import numpy as np


def _valid(lengths, width):
    return np.arange(width) < lengths[:, None]


def _assign(packed, mask):
    result = np.zeros(mask.shape + packed.shape[1:], packed.dtype)
    result[mask] = packed
    return result


def _pad_rows(rows, width, like):
    result = np.zeros((len(rows), width, *like.shape[1:]), like.dtype)
    for i, row in enumerate(rows):
        result[i, : len(row)] = row
    return result


def _copy_slices(packed, lengths, sizes, width):
    ends = lengths.cumsum().tolist()
    return _pad_rows([packed[start:end] for start, end in zip([0, *ends], ends)], width, packed)


SELECT_ALL = {
    "boolean index": lambda x, mask: x[mask],
    "take": lambda x, mask: x.reshape(-1, *x.shape[2:]).take(mask.ravel().nonzero()[0], axis=0),
}
PACK = {name: lambda x, n, _, f=f: f(x, _valid(n, x.shape[1])) for name, f in SELECT_ALL.items()}
PACK["concatenate of slices"] = lambda x, n, _: np.concatenate([row[:size] for row, size in zip(x, n.tolist())])
PAD = {"boolean assignment": lambda p, n, _, width: _assign(p, _valid(n, width)), "copy slices": _copy_slices}


def _select(select_all, pad):
    def select(x, mask):
        counts = mask.sum(1)
        return pad(select_all(x, mask), counts, None, counts.max())

    return select


SELECT = {f"{a}, {b}": _select(f, g) for a, f in SELECT_ALL.items() for b, g in PAD.items()}
SCATTER = {name: lambda y, counts, mask, f=f: _assign(f(y, counts, None), mask) for name, f in PACK.items()}


def _clipped(indices, lengths):
    return np.minimum(np.maximum(indices, 0), lengths[:, None] - 1)


def _gather_flat(x, indices, lengths):
    first = np.arange(0, len(x) * x.shape[1], x.shape[1])[:, None]
    return x.reshape(-1, *x.shape[2:]).take(_clipped(indices, lengths) + first, axis=0)


GATHER = {"take": _gather_flat, "indexing": lambda x, i, n: x[np.arange(len(x))[:, None], _clipped(i, n)]}
