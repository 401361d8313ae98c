"""The calls of a model's body in hand-written torch, under the rules of ``hand_torch``. Ties may fall either way."""

from functools import cached_property

import torch
from torch.nn import functional

from . import hand_torch
from .hand_torch import _flat, _pieces, linear  # noqa: F401
from .inputs import BEST, EDGE, FRAME, HOP


class Prepared(hand_torch.Prepared):
    @cached_property
    def mirror_index(self):
        steps, last = (self.arange(self.width + 2 * EDGE) - EDGE).abs(), self.lengths[:, None] - 1
        return (self.first + (last - (last - steps).abs()).clamp(min=0)).flatten()

    @cached_property
    def frame_index(self):
        starts = self.first[..., None] + self.arange(0, self.width - FRAME + 1, HOP)[:, None]
        return (starts + self.arange(FRAME)).flatten()

    @cached_property
    def frame_weights(self):
        return (self.arange(self.frames.shape[1]) < _windows(self)[:, None]).to(self.x.dtype)[..., None, None]

    @cached_property
    def valid_frames(self):
        return self.frame_weights.expand(-1, -1, FRAME, 1).flatten().nonzero()[:, 0]

    @cached_property
    def packed_scores(self):
        return self.scores.take(self.index)

    @cached_property
    def steps_of_rows(self):
        return self.index % self.width

    @cached_property
    def packed_reverse_index(self):
        return self.offsets[1:][self.segments] - 1 - self.steps_of_rows

    @cached_property
    def packed_last_index(self):
        return self.offsets[1:] - 1

    @cached_property
    def word_count(self):
        return (self.width + 1) // 2


def _windows(b):
    return (b.lengths + (HOP - FRAME)) // HOP


def _each(b):
    return b.packed.split_with_sizes(b.sizes)


def _pad_by_loop(b):
    result = b.x.new_empty(b.count, b.width + 2 * EDGE, b.features)
    zeros = b.x.new_zeros(EDGE, b.features)
    for out, rows, n in zip(result.unbind(), _pieces(b), b.sizes):
        torch.cat([zeros, rows, zeros], out=out[: n + 2 * EDGE])
    return result, b.lengths + 2 * EDGE


def _rows(b, index, *shape):
    return _flat(b).index_select(0, index).view(b.count, -1, *shape, b.features)


def _add_frames(b):
    result = torch.zeros_like(b.x)
    for i in range(FRAME):
        result[:, i::HOP][:, : b.frames.shape[1]].addcmul_(b.frames[:, :, i], b.frame_weights[:, :, 0])
    return result


def _index_add_frames(b):
    rows = b.frames.view(-1, b.features).index_select(0, b.valid_frames)
    return torch.zeros_like(_flat(b)).index_add_(0, b.frame_index[b.valid_frames], rows).view(b.shape)


def _repeat_by_search(b):
    ends = (b.durations * b.mask).cumsum(1)
    steps = b.arange(int(ends[:, -1].max())).expand(b.count, -1).contiguous()
    index = torch.searchsorted(ends, steps, right=True).clamp_(max=b.width - 1)
    return _rows(b, (index + b.first).view(-1)), ends[:, -1]


def _repeat_each(b):
    rows = [rows.repeat_interleave(counts[:n], 0) for rows, counts, n in zip(_pieces(b), b.durations, b.sizes)]
    return torch.nn.utils.rnn.pad_sequence(rows, True), torch.tensor([len(row) for row in rows], device=b.device)


def _top_beams(b):
    values, best = b.beams.flatten(1).topk(BEST)
    return values, best // b.beams.shape[2], best % b.beams.shape[2]


def _pairs(pairs, join):
    return tuple([join(parts) for parts in zip(*pairs)])


def _moments_by_bmm(b):
    mean = b.shares.bmm(b.x)
    return mean[:, 0], b.shares.bmm((b.x - mean).square_())[:, 0]


def _moments_of_each(rows):
    return _pairs([torch.batch_norm_update_stats(part, None, None, 0.0) for part in rows], torch.stack)


def _scores_of_each(b):
    result = b.x.new_empty(b.count, b.width, b.suffix.shape[1])
    for out, rows, keys, n in zip(result.unbind(), _pieces(b), b.suffix.unbind(), b.suffix_sizes):
        torch.mm(rows, keys[:n].T, out=out[: len(rows), :n])
    return result


def _weigh_each(b):
    result = b.x.new_empty(b.count, b.suffix.shape[1], b.features)
    for out, weights, rows, n in zip(result.unbind(), b.weights.unbind(), _pieces(b), b.suffix_sizes):
        torch.mm(weights[:n, : len(rows)], rows, out=out[:n])
    return result


def _join_batches(b):
    result = b.x.new_empty(2 * b.count, b.width, b.features)
    result[: b.count], result[b.count :, : b.suffix.shape[1]] = b.x, b.suffix
    return result, torch.cat([b.lengths, b.suffix_lengths])


def _word_rows(b):
    return (b.words + b.sequences[:, None] * b.word_count).take(b.index)


def _pool_by_index_add(b):
    index, size = _word_rows(b), b.count * b.word_count
    sums = b.x.new_zeros(size, b.features).index_add_(0, index, _flat(b).index_select(0, b.index))
    return sums.div_(torch.bincount(index, minlength=size).clamp_(min=1)[:, None]).view(b.count, -1, b.features)


def _first_of_words(b):
    size = b.count * b.word_count
    first = b.index.new_zeros(size).scatter_reduce_(0, _word_rows(b), b.index, "amin", include_self=False)
    return _rows(b, first)


def _positions_of_offsets(b):
    offsets = b.cu_seqlens.long()
    return b.arange(b.inputs.rows) - offsets[:-1].repeat_interleave(offsets.diff(), output_size=b.inputs.rows)


def _segments(b, rows, mode):
    return torch.segment_reduce(rows, mode, offsets=b.offsets, unsafe=True)


def _softmax_by_segments(b):
    weights = (b.packed - _segments(b, b.packed, "max").index_select(0, b.segments)).exp_()
    return weights.div_(_segments(b, weights, "sum").index_select(0, b.segments))


def _into_each(write):
    def idiom(b):
        result = torch.empty_like(b.packed)
        for rows, out in zip(_each(b), result.split_with_sizes(b.sizes)):
            write(rows, out)
        return result

    return idiom


def _packed_moments(mean_of):
    def idiom(b):
        mean = mean_of(b, b.packed)
        return mean, mean_of(b, (b.packed - mean.index_select(0, b.segments)).square_())

    return idiom


def _mean_by_index_add(b, rows):
    return rows.new_zeros(b.count, b.features).index_add_(0, b.segments, rows).div_(b.divisor)


def _cumsum_less_offsets(b):
    sums = functional.pad(b.packed.cumsum(0), (0, 0, 1, 0))
    return sums[1:] - sums[b.offsets[:-1]].index_select(0, b.segments)


def _padded_scores(b, fill):
    return torch.ops.aten._jagged_to_padded_dense_forward(b.packed_scores[:, None], [b.offsets], [b.width], fill)[
        ..., 0
    ]


def _sort_twice(b):
    values, order = b.packed_scores.sort()
    again = b.segments[order].argsort(stable=True)
    return values[again], b.steps_of_rows[order[again]]


IDIOMS = {
    "conv_dim": {"arithmetic": _windows},
    "pad": {
        "multiply, pad": lambda b: (functional.pad(b.x * b.ones, (0, 0, EDGE, EDGE)), b.lengths + 2 * EDGE),
        "each sequence": _pad_by_loop,
    },
    "pad, reflect": {"index_select": lambda b: (_rows(b, b.mirror_index), b.lengths + 2 * EDGE)},
    "window": {
        "unfold": lambda b: (b.x.unfold(1, FRAME, HOP).transpose(2, 3).contiguous(), _windows(b)),
        "index_select": lambda b: (_rows(b, b.frame_index, FRAME), _windows(b)),
    },
    "overlap_add": {"strided adds": _add_frames, "index_add_": _index_add_frames},
    "repeat": {"searchsorted": _repeat_by_search, "each sequence": _repeat_each},
    "top_k over time": {"add -inf": lambda b: tuple((b.scores + b.penalty[..., 0]).topk(EDGE))},
    "top_k of beams": {"topk": _top_beams},
    "sort": {
        "add inf": lambda b: tuple((b.scores - b.penalty[..., 0]).sort()),
        "each sequence": lambda b: _pairs(
            [row[:n].sort() for row, n in zip(b.scores, b.sizes)],
            lambda rows: torch.nn.utils.rnn.pad_sequence(rows, True),
        ),
    },
    "argmin": {
        "add inf": lambda b: (b.x - b.penalty).argmin(1),
        "each sequence": lambda b: torch.stack([rows.min(0).indices for rows in _pieces(b)]),
    },
    "moments": {"bmm": _moments_by_bmm, "batch_norm's statistics": lambda b: _moments_of_each(_pieces(b))},
    "matmul over features": {"bmm": lambda b: b.x.bmm(b.suffix.transpose(1, 2)), "each sequence": _scores_of_each},
    "matmul over time": {"multiply, bmm": lambda b: b.weights.bmm(b.x * b.ones), "each sequence": _weigh_each},
    "stack": {"stack": lambda b: torch.stack([b.x, b.other])},
    "concat of batches": {"two copies": _join_batches},
    "split and multiply": {"chunk": lambda b: torch.mul(*b.x.chunk(2, 2))},
    "tanh + backward": {"raw op": lambda b: b.x.tanh()},
    "scatter, mean": {"index_add_": _pool_by_index_add},
    "scatter, first": {"scatter_reduce_, index_select": _first_of_words},
    "Packing from offsets": {"repeat_interleave": _positions_of_offsets},
    "packed softmax": {
        "segment_reduce": _softmax_by_segments,
        "jagged": lambda b: (
            torch.nested.nested_tensor_from_jagged(b.packed, b.offsets, max_seqlen=b.width).softmax(1).values()
        ),
        "each sequence": _into_each(lambda rows, out: torch.softmax(rows, 0, out=out)),
    },
    "packed moments": {
        "segment_reduce": _packed_moments(lambda b, rows: _segments(b, rows, "mean")),
        "index_add_": _packed_moments(_mean_by_index_add),
        "batch_norm's statistics": lambda b: _moments_of_each(_each(b)),
    },
    "packed cumsum": {
        "less offsets": _cumsum_less_offsets,
        "each sequence": _into_each(lambda rows, out: torch.cumsum(rows, 0, out=out)),
    },
    "packed shift": {"roll, index_fill_": lambda b: b.packed.roll(1, 0).index_fill_(0, b.offsets[:-1], 0)},
    "packed reverse": {"index_select": lambda b: b.packed.index_select(0, b.packed_reverse_index)},
    "packed last": {"index_select": lambda b: b.packed.index_select(0, b.packed_last_index)},
    "packed top_k": {
        "jagged to padded": lambda b: tuple(_padded_scores(b, -torch.inf).topk(EDGE)),
        "each sequence": lambda b: _pairs([row.topk(EDGE) for row in b.packed_scores.split(b.sizes)], torch.stack),
    },
    "packed sort": {
        "two sorts": _sort_twice,
        "each sequence": lambda b: _pairs([row.sort() for row in b.packed_scores.split(b.sizes)], torch.cat),
    },
}
