"""The everyday calls in hand-written torch: the idioms for each, by name.

An idiom may rely on finite padding and on sequences that are not empty. It checks nothing, and leaves anything in its
result's padding unless the call is defined to write zeros there.
"""

from functools import cached_property
from types import SimpleNamespace

import torch
from torch.nn import functional

from .inputs import EPSILON, Inputs


class Prepared:
    """What a hand-written model makes once a batch: all that follows from the lengths and the mask alone."""

    def __init__(self, raw: SimpleNamespace, inputs: Inputs):
        vars(self).update(vars(raw))
        self.inputs, self.shape, self.device = inputs, raw.x.shape, raw.x.device
        self.count, self.width, self.features = self.shape

    def arange(self, *bounds):
        return torch.arange(*bounds, device=self.device)

    @cached_property
    def sizes(self):
        return self.lengths.tolist()

    @cached_property
    def runs(self):
        """The rows of the flat batch: valid, padding, valid, padding and so on."""
        return [run for n in self.sizes for run in (n, self.width - n)]

    @cached_property
    def zeros(self):
        """The padding of each sequence."""
        zeros = self.x.new_zeros(self.width, self.features)
        return [zeros[n:] for n in self.sizes]

    @cached_property
    def zero_frame(self):
        return self.x.new_zeros(self.count, 1, self.features)

    @cached_property
    def steps(self):
        return self.arange(self.width)

    @cached_property
    def sequences(self):
        return self.arange(self.count)

    @cached_property
    def first(self):
        """[B, 1]: each sequence's first row in the flat batch."""
        return self.sequences[:, None] * self.width

    @cached_property
    def mask(self):
        return self.steps < self.lengths[:, None]

    @cached_property
    def keep(self):
        return self.mask[..., None]

    @cached_property
    def drop(self):
        return ~self.keep

    @cached_property
    def ones(self):
        return self.keep.to(self.x.dtype)

    @cached_property
    def penalty(self):
        return self.ones.log()

    @cached_property
    def divisor(self):
        return self.lengths[:, None].to(self.x.dtype)

    @cached_property
    def shares(self):
        """[B, 1, T]: the weights of a mean."""
        return (self.mask / self.divisor)[:, None]

    @cached_property
    def index(self):
        return self.mask.flatten().nonzero()[:, 0]

    @cached_property
    def padding_index(self):
        return self.drop.flatten().nonzero()[:, 0]

    @cached_property
    def capacity_index(self):
        return functional.pad(self.index, (0, self.inputs.capacity - len(self.index)))

    @cached_property
    def inverse(self):
        """The packed row of each position, and some row for the padding."""
        return self.mask.flatten().cumsum(0) - 1

    @cached_property
    def offsets(self):
        return functional.pad(self.lengths.cumsum(0), (1, 0))

    @cached_property
    def rows(self):
        return self.arange(self.inputs.rows)

    @cached_property
    def segments(self):
        return self.index // self.width

    @cached_property
    def pooling(self):
        """[B, N]: the weights of each sequence's mean over packed rows."""
        return (self.segments == self.sequences[:, None]) / self.divisor

    @cached_property
    def chosen_index(self):
        return self.chosen.flatten().nonzero()[:, 0]

    @cached_property
    def last_index(self):
        return self.first[:, 0] + self.lengths - 1

    @cached_property
    def reverse_index(self):
        return (self.first + (self.lengths[:, None] - 1 - self.steps).clamp(min=0)).flatten()

    @cached_property
    def window_index(self):
        return self.first + self.arange(self.inputs.window)

    @cached_property
    def suffix_index(self):
        """Where each row of the suffix goes in the joined batch."""
        more = self.suffix.shape[1]
        return ((self.sequences * (self.width + more) + self.lengths)[:, None] + self.arange(more)).flatten()

    @cached_property
    def joined_index(self):
        """For each row of the joined batch, its row in the two padded batches side by side."""
        rows = self.arange(self.count * (self.width + self.suffix.shape[1]))
        return rows.index_copy(0, self.suffix_index, rows.view(self.count, -1)[:, self.width :].flatten())

    @cached_property
    def suffix_sizes(self):
        return self.suffix_lengths.tolist()


def linear(rows, weight, offset):
    return torch.addmm(offset, rows, weight)


def _flat(b):
    return b.x.view(-1, b.features)


def _pieces(b):
    return _flat(b).split_with_sizes(b.runs)[::2]


def _joined(b, pieces):
    """The padded batch of the sequences ``pieces``, with zeros in the padding."""
    return torch.cat([run for pair in zip(pieces, b.zeros) for run in pair]).view(b.shape)


def _cu_seqlens(b):
    return functional.pad(b.lengths.cumsum(0, dtype=torch.int32), (1, 0))


def _layout_by_nonzero(b):
    index = b.mask.view(-1).nonzero().view(-1)
    return _cu_seqlens(b), index % b.width


def _layout_by_repeat(b):
    offsets, rows = _cu_seqlens(b), b.inputs.rows
    segments = torch.repeat_interleave(b.lengths, output_size=rows)
    positions = b.arange(rows) - offsets.index_select(0, segments)
    positions.add(segments, alpha=b.width)  # the index to pack with, which is part of a layout
    return offsets, positions


def _jagged(b):
    return torch.ops.aten._padded_dense_to_jagged_forward(b.x, [b.offsets], b.inputs.rows)


def _pad_by_index_copy(b, packed):
    return packed.new_zeros(b.count * b.width, packed.shape[1]).index_copy_(0, b.index, packed).view(*b.shape[:2], -1)


def _bags(b, index, rows, mode):
    return functional.embedding_bag(index, rows, b.offsets, mode=mode, include_last_offset=True)


def _gather_flat(b):
    return _flat(b).index_select(0, (b.indices + b.first).view(-1)).view(b.count, -1, b.features)


def _normalise_by_sums(b):
    centred = (b.x - (b.x * b.ones).sum(1, keepdim=True) / b.divisor[..., None]) * b.ones
    return centred * ((centred * centred).sum(1, keepdim=True) / b.divisor[..., None] + EPSILON).rsqrt()


def _normalise_by_bmm(b):
    centred = (b.x - b.shares.bmm(b.x)) * b.ones
    return centred * (b.shares.bmm(centred * centred) + EPSILON).rsqrt()


def _normalise_by_batch_norm(b):
    return _joined(b, [functional.batch_norm(rows, None, None, training=True, eps=EPSILON) for rows in _pieces(b)])


def _softmax_in_place(b):
    result = torch.empty_like(b.x)
    runs = result.view(-1, b.features).split_with_sizes(b.runs)
    for rows, out, padding in zip(_pieces(b), runs[::2], runs[1::2]):
        torch.softmax(rows, 0, out=out)
        padding.zero_()
    return result


def _valid_rows_only(write):
    """Spends no time or memory on the padding: ``write(b, rows, out)`` gets one sequence at a time."""

    def idiom(b):
        result = torch.empty_like(b.x)
        for rows, out in zip(_pieces(b), result.view(-1, b.features).split_with_sizes(b.runs)[::2]):
            write(b, rows, out)
        return result

    return idiom


def _shift_rows(b, rows, out):
    out[0], out[1:] = 0, rows[:-1]


def _slice_lengths(b):
    return (b.lengths - b.starts).clamp_(max=b.inputs.window)


def _slice_by_index(b):
    rows = _flat(b).index_select(0, (b.window_index + b.starts[:, None]).view(-1))
    return rows.view(b.count, -1, b.features), _slice_lengths(b)


def _slice_by_stack(b):
    size = b.inputs.window
    return torch.stack([row[i : i + size] for row, i in zip(b.x.unbind(), b.starts.tolist())]), _slice_lengths(b)


def _concat_by_index_copy(b):
    result = torch.cat([b.x, b.suffix], 1)
    result.view(-1, b.features).index_copy_(0, b.suffix_index, b.suffix.view(-1, b.features))
    return result, b.lengths + b.suffix_lengths


def _concat_by_index_select(b):
    rows = torch.cat([b.x, b.suffix], 1).view(-1, b.features).index_select(0, b.joined_index)
    return rows.view(b.count, -1, b.features), b.lengths + b.suffix_lengths


def _concat_by_loop(b):
    result = b.x.new_empty(b.count, b.width + b.suffix.shape[1], b.features)
    for out, rows, more, n, m in zip(result.unbind(), _pieces(b), b.suffix.unbind(), b.sizes, b.suffix_sizes):
        torch.cat([rows, more[:m]], out=out[: n + m])
    return result, b.lengths + b.suffix_lengths


_PACK = {
    "index_select": lambda b: _flat(b).index_select(0, b.index),
    "cat of slices": lambda b: torch.cat(_pieces(b)),
    "padded to jagged": _jagged,
}
_SOFTMAX = {
    "masked_fill": lambda b: b.x.masked_fill(b.drop, -torch.inf).softmax(1),
    "add -inf": lambda b: (b.x + b.penalty).softmax(1),
    "each sequence, cat": lambda b: _joined(b, [rows.softmax(0) for rows in _pieces(b)]),
}
IDIOMS = {
    "wrap": {"arange < lengths": lambda b: torch.arange(b.width, device=b.device) < b.lengths.unsqueeze(1)},
    "Packing and offsets": {"nonzero": _layout_by_nonzero, "repeat_interleave": _layout_by_repeat},
    "Packing.pack": _PACK,
    "Packing.pad": {
        "index_copy_": lambda b: _pad_by_index_copy(b, b.packed),
        "index_select, index_fill_": lambda b: (
            b.packed.index_select(0, b.inverse).index_fill_(0, b.padding_index, 0).view(b.shape)
        ),
        "cat of slices": lambda b: _joined(b, b.packed.split_with_sizes(b.sizes)),
        "jagged to padded": lambda b: torch.ops.aten._jagged_to_padded_dense_forward(b.packed, [b.offsets], [b.width]),
    },
    "Packing.reduce": {
        "segment_reduce": lambda b: torch.segment_reduce(b.packed, "mean", offsets=b.offsets, unsafe=True),
        "index_add_": lambda b: (
            b.packed.new_zeros(b.count, b.features).index_add_(0, b.segments, b.packed).div_(b.divisor)
        ),
        "embedding_bag": lambda b: _bags(b, b.rows, b.packed, "sum").div_(b.divisor),
        "mm": lambda b: b.pooling.mm(b.packed),
        "each sequence": lambda b: torch.stack([rows.sum(0) for rows in b.packed.split(b.sizes)]).div_(b.divisor),
    },
    "pack a dict": {name: lambda b, f=f: (f(b), b.labels.take(b.index)) for name, f in _PACK.items()},
    "pack with a capacity": {
        "index_select": lambda b: _flat(b).index_select(0, b.capacity_index),
        "cat of slices": lambda b: torch.cat([*_pieces(b), _flat(b)[: b.inputs.capacity - b.inputs.rows]]),
    },
    "scatter over a Tensor": {
        "index_copy": lambda b: _flat(b).index_copy(0, b.chosen_index, b.updates).view(b.shape),
        "index_put": lambda b: _flat(b).index_put((b.chosen_index,), b.updates).view(b.shape),
    },
    "gather + backward": {
        "index_select": _gather_flat,
        "embedding": lambda b: functional.embedding(b.indices + b.first, _flat(b)),
        "gather": lambda b: b.x.gather(1, b.indices[..., None].expand(-1, -1, b.features)),
    },
    "clip + backward": {
        "clamp": lambda b: b.x.clamp(-1, 1),
        "hardtanh": lambda b: functional.hardtanh(b.x),  # its gradient differs only exactly on a bound
    },
    "multiply + backward": {"raw op": lambda b: b.x * b.other},
    "copy_masked": {
        "masked_fill": lambda b: b.x.masked_fill(b.drop, 0),
        "where": lambda b: torch.where(b.keep, b.x, 0),
        "multiply": lambda b: b.x * b.ones,
        "cat of slices": lambda b: _joined(b, _pieces(b)),
    },
    "mean over time": {
        "multiply, sum": lambda b: (b.x * b.ones).sum(1).div_(b.divisor),
        "bmm": lambda b: b.shares.bmm(b.x).squeeze(1),
        "embedding_bag": lambda b: _bags(b, b.index, _flat(b), "sum").div_(b.divisor),
        "each sequence": lambda b: torch.stack([rows.sum(0) for rows in _pieces(b)]).div_(b.divisor),
    },
    "max over time": {
        "masked_fill": lambda b: b.x.masked_fill(b.drop, -torch.inf).amax(1),
        "add -inf": lambda b: (b.x + b.penalty).amax(1),
        "embedding_bag": lambda b: _bags(b, b.index, _flat(b), "max"),
        "each sequence": lambda b: torch.stack([rows.amax(0) for rows in _pieces(b)]),
    },
    "softmax over time": _SOFTMAX | {"each sequence, in place": _softmax_in_place},
    "softmax + backward": _SOFTMAX,
    "normalise + backward": {
        "masked sums": _normalise_by_sums,
        "bmm": _normalise_by_bmm,
        "batch_norm of each sequence": _normalise_by_batch_norm,
    },
    "last": {"index_select": lambda b: _flat(b).index_select(0, b.last_index)},
    "reverse": {
        "index_select": lambda b: _flat(b).index_select(0, b.reverse_index).view(b.shape),
        "each sequence": _valid_rows_only(lambda b, rows, out: out.copy_(rows.flip(0))),
    },
    "shift": {
        "pad": lambda b: functional.pad(b.x, (0, 0, 1, -1)),
        "cat": lambda b: torch.cat([b.zero_frame, b.x[:, :-1]], 1),
        "each sequence": _valid_rows_only(_shift_rows),
    },
    "slice": {"index_select": _slice_by_index, "stack of slices": _slice_by_stack},
    "concat": {
        "cat, index_copy_": _concat_by_index_copy,
        "cat, index_select": _concat_by_index_select,
        "each sequence": _concat_by_loop,
    },
    "feature log_softmax": {
        "raw op": lambda b: b.x.log_softmax(2),
        "each sequence": _valid_rows_only(lambda b, rows, out: torch.log_softmax(rows, 1, out=out)),
    },
    "apply a Linear": {
        "raw op": lambda b: linear(_flat(b), b.weight, b.offset).view(b.count, b.width, -1),
        "pack first": lambda b: _pad_by_index_copy(b, linear(_PACK["index_select"](b), b.weight, b.offset)),
    },
    "add a bias": {
        "raw op": lambda b: b.x + b.bias,
        "each sequence": _valid_rows_only(lambda b, rows, out: torch.add(rows, b.bias, out=out)),
    },
}
