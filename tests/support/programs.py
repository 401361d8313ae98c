"""A catalogue of small programs from raw arrays to raw arrays, each with its meaning as plain loops.

``check(mode, program)`` holds a mode to a program's values and gradients. A program names the arrays of ``batch()``
that it takes, and their padding is poisoned. The plain version gets them as nested lists without padding.
"""

import inspect
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import rfx
from tests.support.modes import weights

WILD = 2**40
CAPACITY = 24  # enough for every program on the batches below
LENGTHS = (4, 0, 2)
OTHER_LENGTHS = (3, 6, 1, 0)  # another batch size, width and total, to show that a trace is general


def batch(lengths=LENGTHS, seed=0):
    """Arrays by name: ``x[B,T,2]``, ``mask[B,T]`` and ``indices[B,T]`` within ``lengths[B]``; and ``beams[B,H,T]``
    within ``hyps[B]`` and ``steps[B,H]``. ``T`` is one wider than the longest sequence."""
    random, lengths = np.random.default_rng(seed), np.array(lengths, np.int64)
    count, width = len(lengths), int(lengths.max(initial=0)) + 1
    valid = np.arange(width) < lengths[:, None]
    hyps = (lengths + 2) % 3
    alive = np.arange(2) < hyps[:, None]
    steps = random.integers(1, 4, (count, 2))

    def values(*shape):  # distinct and well apart, so that no difference quotient straddles a tie or a bound
        size = math.prod(shape)
        return ((random.permutation(size) - size // 2 + 0.37) / 8).reshape(shape).astype(np.float32)

    return {
        "x": np.where(valid[:, :, None], values(count, width, 2), np.float32("nan")),
        "lengths": lengths,
        "mask": ~valid | (np.add.outer(np.arange(count), np.arange(width) + seed) % 3 != 1),
        "indices": np.where(valid, random.integers(0, 99, valid.shape) % np.maximum(lengths, 1)[:, None], WILD),
        "beams": np.where(
            alive[:, :, None] & (np.arange(3) < steps[:, :, None]), values(count, 2, 3), np.float32("nan")
        ),
        "hyps": hyps,
        "steps": np.where(alive, steps, -WILD),
    }


def _lists(arrays):
    """A batch as nested lists without padding."""
    lists = {name: array.tolist() for name, array in arrays.items()}
    for name, sizes in [("x", "lengths"), ("mask", "lengths"), ("indices", "lengths"), ("steps", "hyps")]:
        lists[name] = [row[:n] for row, n in zip(lists[name], lists[sizes])]
    lists["beams"] = [[hyp[:n] for hyp, n in zip(beam, sizes)] for beam, sizes in zip(lists["beams"], lists["steps"])]
    return lists


@dataclass(frozen=True)
class Program:
    name: str
    fn: Callable  # (*raw arrays[, capacity]) -> a tuple of raw arrays with zeros in their padding
    plain: Callable  # (*nested lists) -> a tuple of nested lists
    arguments: tuple[str, ...]
    takes_capacity: bool  # if so, only a capacity makes its shapes independent of the values; else they always are

    def __repr__(self):
        return self.name

    def bind(self, capacity=None):
        """The program as a function of its arrays alone."""
        fn = self.fn
        return (lambda *raws: fn(*raws, capacity)) if self.takes_capacity else fn

    def inputs(self, arrays=None):
        arrays = arrays or batch()
        return [arrays[name] for name in self.arguments]

    def expected(self, arrays=None):
        lists = _lists(arrays or batch())
        return self.plain(*[lists[name] for name in inspect.signature(self.plain).parameters])

    def expected_gradients(self, arrays=None):
        """What ``Mode.run_with_gradients`` must give, from difference quotients of the plain version."""
        arrays = arrays or batch()
        gradients = []
        for name in self.arguments:
            if arrays[name].dtype.kind == "f":
                gradients.append(np.zeros(arrays[name].shape))
                for position in np.argwhere(~np.isnan(arrays[name])):
                    step = np.zeros(arrays[name].shape)
                    step[tuple(position)] = 1e-5
                    above, below = [self._loss({**arrays, name: arrays[name] + sign * step}) for sign in (1, -1)]
                    gradients[-1][tuple(position)] = (above - below) / 2e-5
        return gradients

    def _loss(self, arrays):
        total = 0.0
        for result in self.expected(arrays):
            found = [(at, value) for at, value in _leaves(result) if isinstance(value, float) and math.isfinite(value)]
            if found:
                table = weights([max(axis) + 1 for axis in zip(*[at for at, _ in found])])
                total += sum(table[at] * value for at, value in found)
        return total

    def assert_results(self, results, arrays=None):
        """Each NumPy result must be the plain one, followed by zeros along every axis."""
        expected = self.expected(arrays)
        assert len(results) == len(expected)
        for number, (result, nested) in enumerate(zip(results, expected)):
            padded = np.zeros(result.shape)
            for position, value in _leaves(nested):
                assert len(position) == result.ndim
                padded[position] = value
            message = f"{self.name}, result {number}"
            np.testing.assert_allclose(result, padded, rtol=1e-5, atol=1e-5, equal_nan=False, err_msg=message)

    def assert_gradients(self, gradients, arrays=None):
        expected = self.expected_gradients(arrays)
        assert len(gradients) == len(expected)
        for gradient, wanted in zip(gradients, expected):
            np.testing.assert_allclose(gradient, wanted, rtol=1e-4, atol=1e-4, equal_nan=False, err_msg=self.name)


def check(mode, program, capacity=None, arrays=None, gradients=True):
    """Run a program in a mode, and compare its values, and its gradients if the mode has any, with the plain loops."""
    fn, inputs = program.bind(capacity), program.inputs(arrays)
    if gradients and mode.differentiable:
        results, found = mode.run_with_gradients(fn, inputs)
        program.assert_gradients(found, arrays)
    else:
        results = mode.run(fn, inputs)
    program.assert_results(results, arrays)


def _leaves(nested, position=()):
    if not isinstance(nested, (list, tuple)):
        return [(position, nested)]
    return [leaf for i, item in enumerate(nested) for leaf in _leaves(item, (*position, i))]


PROGRAMS: dict[str, Program] = {}


def _program(plain):
    def register(fn):
        names = list(inspect.signature(fn).parameters)
        arguments = tuple(name for name in names if name != "capacity")
        PROGRAMS[fn.__name__] = Program(fn.__name__, fn, plain, arguments, "capacity" in names)
        return fn

    return register


def _raws(*tensors):
    return tuple([x.copy_masked(0).raw_tensor for x in tensors])


def _wrap(x, lengths, *others):
    """``x`` as a Tensor, its three Dims, and the other arrays over its batch and time."""
    x = rfx.from_padded(x, lengths)
    return (x, *x.dims, *[rfx.convert_to_tensor(raw, dims=x.dims[:2]) for raw in others])


def _wrap_beams(beams, hyps, steps):
    batch, hyp = rfx.from_padded(steps, hyps, time_name="hyp").dims
    width = rfx.from_padded(beams, hyps).dims[2].get_dim_value()
    time = rfx.Dim(rfx.convert_to_tensor(steps, dims=[batch, hyp]), name="time", capacity=width)
    return rfx.convert_to_tensor(beams, dims=[batch, hyp, time]), batch, hyp, time


def _map(fn, *nested):
    return [_map(fn, *items) for items in zip(*nested)] if isinstance(nested[0], list) else fn(*nested)


def _flat(rows):
    return [item for row in rows for item in row]


def _kept(x, mask):
    return [[frame for frame, keep in zip(*pair) if keep] for pair in zip(x, mask)]


def _over_time(fn, x):
    """``fn`` of each feature's values over time."""
    return [[fn([frame[f] for frame in row]) for f in range(2)] for row in x]


def _mean(values):
    return sum(values) / max(1, len(values))


def _logsumexp(values):
    return math.log(sum(map(math.exp, values))) if values else -math.inf


def _square(value):
    return value * value


# The six ops


@_program(lambda x: (_flat(x), sum(map(len, x)), _map(_square, x)))
def pack_and_pad(x, lengths, capacity=None):
    x, batch, time, _ = _wrap(x, lengths)
    packed, frames = rfx.pack_padded(x, dims=[batch, time], capacity=capacity)
    padded = rfx.pad_packed(packed * packed, in_dim=frames, dims=[batch, time])
    return packed.raw_tensor, frames.get_size_tensor().raw_tensor, padded.raw_tensor


@_program(lambda x: (_flat(sorted(x, key=len, reverse=True)), x))
def pack_sorted(x, lengths, capacity=None):
    x, batch, time, _ = _wrap(x, lengths)
    packed, frames = rfx.pack_padded(x, dims=[batch, time], enforce_sorted=True, capacity=capacity)
    return _raws(packed, rfx.pad_packed(packed, in_dim=frames, dims=[batch, time], enforce_sorted=True, pad_value=-1))


@_program(lambda x: ([row[t] for t in range(max(map(len, x), default=0)) for row in x if t < len(row)], x))
def pack_time_major(x, lengths, capacity=None):
    x, batch, time, _ = _wrap(x, lengths)
    packed, frames = rfx.pack_padded(x, dims=[time, batch], capacity=capacity)
    return _raws(packed, rfx.pad_packed(packed, in_dim=frames, dims=[time, batch]).copy_transpose(x.dims))


@_program(lambda beams: ([_flat(beam) for beam in beams], [len(_flat(beam)) for beam in beams], beams))
def pack_nested(beams, hyps, steps, capacity=None):
    x, _, hyp, time = _wrap_beams(beams, hyps, steps)
    packed, tokens = rfx.pack_padded(x, dims=[hyp, time], capacity=capacity)
    return _raws(packed, tokens.dyn_size_ext, rfx.pad_packed(packed, in_dim=tokens, dims=[hyp, time]))


@_program(
    lambda x, mask, indices: (
        _flat(_kept(x, mask)),
        _flat(_kept(indices, mask)),
        [[frame if keep else [-1, -1] for frame, keep in zip(*pair)] for pair in zip(x, mask)],
    )
)
def select_all(x, lengths, mask, indices, capacity=None):
    x, batch, time, _, mask, indices = _wrap(x, lengths, mask, indices)
    picked, picks = rfx.masked_select({"x": x, "indices": indices}, mask=mask, dims=[batch, time], capacity=capacity)
    back = rfx.masked_scatter(picked["x"], -1, mask=mask, dims=[batch, time], in_dim=picks)
    return _raws(picked["x"], picked["indices"], back)


@_program(
    lambda x, mask: (
        _kept(x, mask),
        [sum(row) for row in mask],
        [[_map(_square, frame) if keep else frame for frame, keep in zip(*pair)] for pair in zip(x, mask)],
    )
)
def select_in_each_sequence(x, lengths, mask, capacity=None):
    x, _, time, _, mask = _wrap(x, lengths, mask)
    picked, picks = rfx.masked_select(x, mask=mask, dims=[time], capacity=capacity)
    return _raws(
        picked, picks.dyn_size_ext, rfx.masked_scatter(picked * picked, x, mask=mask, dims=[time], in_dim=picks)
    )


@_program(lambda x: ([row for row in x if len(row) > 1], [_map(_square, row) if len(row) > 1 else row for row in x]))
def select_sequences(x, lengths, capacity=None):
    x, batch, time, _ = _wrap(x, lengths)
    long = time.dyn_size_ext > 1
    picked, picks = rfx.masked_select(x, mask=long, dims=[batch], capacity=capacity)
    return _raws(picked, rfx.masked_scatter(picked * picked, x, mask=long, dims=[batch], in_dim=picks))


@_program(lambda x, indices: ([[row[i] for i in picks] for row, picks in zip(x, indices)],))
def gather(x, lengths, indices):
    x, _, time, _, indices = _wrap(x, lengths, indices)
    return (rfx.gather(x, indices=indices, axis=time).raw_tensor,)


@_program(
    lambda x, indices: (
        [row[min(2, len(row) - 1)] if row else [0, 0] for row in x],
        [[row[max(0, min(3 * i - 2, len(row) - 1))] for i in picks] for row, picks in zip(x, indices)],
    )
)
def gather_clipped(x, lengths, indices):
    x, _, time, _, indices = _wrap(x, lengths, indices)
    return _raws(*[rfx.gather(x, indices=index, axis=time, clip_to_valid=True) for index in (2, 3 * indices - 2)])


@_program(lambda beams, steps: ([beam[::-1] for beam in beams], [sizes[::-1] for sizes in steps]))
def reorder_beams(beams, hyps, steps):
    x, _, hyp, _ = _wrap_beams(beams, hyps, steps)
    y = rfx.gather(x, indices=hyp.dyn_size_ext - 1 - rfx.range_over_dim(hyp), axis=hyp)
    return _raws(y, y.dim("time").dyn_size_ext)


@_program(
    lambda x: (
        _map(lambda value: min(max(value, -0.5), 0.75), x),
        [[_map(lambda value, high: min(max(value, -1), high), f, _map(abs, row[0])) for f in row[1:]] for row in x],
    )
)
def clip(x, lengths):
    x, _, time, _ = _wrap(x, lengths)
    high = abs(rfx.gather(x, indices=0, axis=time, clip_to_valid=True))
    return _raws(rfx.clip_by_value(x, -0.5, 0.75), rfx.clip_by_value(rfx.slice(x, axis=time, start=1)[0], -1, high))


# Basics and reductions


@_program(
    lambda x, mask, indices: (
        [
            [
                [v / (v * v + 1) - t if keep else max(-v, 0.25) ** 2 for v in frame]
                for t, (frame, keep) in enumerate(row)
            ]
            for row in map(zip, x, mask)
        ],
        _map(lambda i: 7 // (i + 1) + i % 2, indices),
        _map(lambda i, keep: i > 0 and not keep, indices, mask),
    )
)
def arithmetic(x, lengths, mask, indices):
    x, _, time, _, mask, indices = _wrap(x, lengths, mask, indices)
    y = rfx.where(mask, x / (x * x + 1) - rfx.range_over_dim(time), rfx.maximum(-x, 0.25) ** 2)
    return _raws(y, 7 // (indices + 1) + indices % 2, (indices > 0) & rfx.logical_not(mask) & rfx.sequence_mask(time))


@_program(lambda x: ([[sum(_flat(row)[: i + 1]) for i in range(2 * len(row))] for row in x], x))
def merge_and_split(x, lengths):
    x, _, time, feature = _wrap(x, lengths)
    merged, axis = rfx.merge_dims(x, dims=[time, feature])
    return _raws(rfx.cumsum(merged, spatial_dim=axis), rfx.split_dims(merged, axis=axis, dims=[time, feature]))


@_program(
    lambda x: (
        _over_time(sum, x),
        [_mean([frame[f] for frame in _flat(x)]) for f in range(2)],
        _over_time(lambda values: max(values, default=-math.inf), x),
        _over_time(_logsumexp, x),
        _over_time(lambda values: values.index(max(values)) if values else 0, x),
        _over_time(lambda values: all(value > -1 for value in values), x),
    )
)
def reductions(x, lengths):
    x, batch, time, _ = _wrap(x, lengths)
    return _raws(
        rfx.reduce_sum(x, axis=time),
        rfx.reduce_mean(x, axis=[batch, time]),
        rfx.reduce_max(x, axis=time),
        rfx.reduce_logsumexp(x, axis=time),
        rfx.reduce_argmax(x, axis=time),
        rfx.reduce_all(x > -1, axis=time),
    )


def _plain_attention(x):
    scores = [[[query[0] * key[0] + query[1] * key[1] for key in row] for query in row] for row in x]
    logs = [[[score - _logsumexp(line) for score in line] for line in row] for row in scores]
    return _map(math.exp, logs), logs


@_program(_plain_attention)
def attention(x, lengths):
    x, batch, time, feature = _wrap(x, lengths)
    keys, key = rfx.replace_dim(x, in_dim=time, out_dim="key")
    scores = rfx.reduce_sum(rfx.combine(x, "*", keys, allow_broadcast_all_sources=True), axis=feature)
    return _raws(rfx.softmax(scores, axis=key), rfx.log_softmax(scores, axis=key))


def _plain_attending(x):
    def read(query, keys):
        scores = [(query[0] * key[0] + query[1] * key[1]) * 0.25 for key in keys]
        weights = [math.exp(score - _logsumexp(scores)) for score in scores]
        return [sum(weight * key[column] for weight, key in zip(weights, keys)) for column in range(2)]

    near = [[read(query, row[max(t - 1, 0) : t + 1]) for t, query in enumerate(row)] for row in x]
    return [[read(query, row) for query in row] for row in x], near


@_program(_plain_attending)
def attending(x, lengths):
    x, _, time, feature = _wrap(x, lengths)
    options = {"axis": time, "feature": feature, "scale": 0.25}
    return _raws(rfx.attention(x, x, x, **options), rfx.attention(x, x, x, causal=True, window=2, **options))


# Packing, sequence ops, scatter and apply


@_program(
    lambda x, mask: (
        _flat(_kept(x, mask)),
        [t for row in mask for t in range(sum(row))],
        [t for row in mask for t, keep in enumerate(row) if keep],
        [sum(map(sum, mask[:b])) for b in range(len(mask) + 1)],
        [[frame if keep else [0, 0] for frame, keep in zip(*pair)] for pair in zip(x, mask)],
    )
)
def packing(x, lengths, mask, capacity=None):
    x, batch, time, _, mask = _wrap(x, lengths, mask)
    plan = rfx.Packing([batch, time], mask=mask, capacity=capacity)
    packed = plan.pack(x)
    return *_raws(packed, plan.position_ids, plan.coords(time)), plan.cu_seqlens, plan.pad(packed).raw_tensor


@_program(
    lambda x: (
        _over_time(_mean, x),
        _over_time(lambda values: min(values, default=math.inf), x),
        _over_time(_logsumexp, x),
    )
)
def packed_reductions(x, lengths, capacity=None):
    x, batch, time, _ = _wrap(x, lengths)
    plan = rfx.Packing([batch, time], capacity=capacity)
    packed = plan.pack(x)
    return _raws(*[plan.reduce(packed, mode=mode) for mode in ("mean", "min", "logsumexp")])


@_program(
    lambda x: (
        [row[::-1] for row in x],
        [row[-1] if row else [3, 3] for row in x],
        [([[2, 2]] + row)[: len(row)] for row in x],
        [(row + [[5, 5]] * 2)[2:] for row in x],
    )
)
def reverse_and_shift(x, lengths):
    x, _, time, _ = _wrap(x, lengths)
    return _raws(
        rfx.reverse_sequence(x, axis=time),
        rfx.last(x, axis=time, default=3),
        rfx.shift_right(x, axis=time, pad_value=2),
        rfx.shift_left(x, axis=time, pad_value=5, amount=2),
    )


@_program(lambda x: ([row[len(row) // 2 :][:2] + [[1.5, 1.5]] + row for row in x],))
def slice_and_concat(x, lengths):
    x, _, time, _ = _wrap(x, lengths)
    return _raws(rfx.concat(rfx.slice(x, axis=time, start=time.dyn_size_ext // 2, size=2), (1.5, None), (x, time))[0])


def _plain_scatter(x, indices):
    sent = [[_kept([row], [[i == t for i in picks]])[0] for t in range(len(row))] for row, picks in zip(x, indices)]
    return tuple([_over_time(fn, row) for row in sent] for fn in (sum, lambda values: max(values, default=-math.inf)))


@_program(_plain_scatter)
def scatter(x, lengths, indices):
    x, _, time, _, indices = _wrap(x, lengths, indices)
    return _raws(*[rfx.scatter(x, indices=indices, indices_dim=time, out_dim=time, mode=m) for m in ("sum", "max")])


@_program(lambda x: ([[frame[0] / frame[1] for frame in row] for row in x],))
def apply(x, lengths):
    x, _, _, feature = _wrap(x, lengths)
    return _raws(rfx.apply(lambda rows: rows[:, 0] / rows[:, 1], x, in_dims=[feature]))


# Ops for model bodies


def _plain_windows(x):
    def covered(row):  # the frames at 2w - 1, 2w and 2w + 1 overlap at the odd positions
        return [[value * (1 + (t % 2 and t + 1 < len(row))) for value in frame] for t, frame in enumerate(row)]

    framed = [[[[0, 0], *row, [0, 0]][start : start + 3] for start in range(0, len(row), 2)] for row in x]
    return framed, list(map(covered, x))


@_program(_plain_windows)
def windows(x, lengths):
    x, _, time, _ = _wrap(x, lengths)
    y, *dims = rfx.window(x, axis=time, size=3, step=2, padding=1)
    return _raws(y, rfx.overlap_add(y, dims=dims, out_dim=time, step=2, padding=1))


@_program(
    lambda x, indices: (
        [[[2, 2], *row, [2, 2], [2, 2]] for row in x],
        [row[:1] + row if row else [[0, 0]] for row in x],
        [[frame for frame, i in zip(*pair) for _ in range(i % 3)] for pair in zip(x, indices)],
    )
)
def pad_and_repeat(x, lengths, indices, capacity=None):
    x, _, time, _, indices = _wrap(x, lengths, indices)
    return _raws(
        rfx.pad(x, axis=time, left=1, right=2, value=2)[0],
        rfx.pad(x, axis=time, left=1, mode="replicate")[0],
        rfx.repeat(x, axis=time, repeats=indices % 3, capacity=capacity)[0],
    )


def _by_column(fn, row):
    """``fn`` turns each feature's values over time into new ones."""
    return [list(frame) for frame in zip(*[fn(list(column)) for column in zip(*row)])]


@_program(
    lambda x: (
        [sorted(_flat(row), reverse=True)[:3] for row in x],
        [[_flat(row).index(value) // 2 for value in sorted(_flat(row), reverse=True)[:3]] for row in x],
        [_by_column(sorted, row) for row in x],
    )
)
def ordering(x, lengths):
    x, _, time, feature = _wrap(x, lengths)
    values, (steps, _), _ = rfx.top_k(x, axis=[time, feature], k=3)
    return _raws(values, steps, rfx.sort(x, axis=time)[0])


@_program(
    lambda x: (
        [[[sum(math.tanh(frame[i]) * frame[j] for frame in row) for j in range(2)] for i in range(2)] for row in x],
        [x, [row[1:] for row in x]],
    )
)
def products_and_stacks(x, lengths):
    x, _, time, feature = _wrap(x, lengths)
    other, _ = rfx.replace_dim(x, in_dim=feature, out_dim="other")
    return _raws(rfx.matmul(rfx.tanh(x), other, reduce=time), rfx.stack([x, rfx.slice(x, axis=time, start=1)[0]])[0])


@_program(
    lambda x: (
        _flat([_by_column(lambda values: list(itertools.accumulate(values)), row) for row in x]),
        _flat([([[2, 2]] + row)[: len(row)] for row in x]),
        [_by_column(lambda values: [max(values)], row) for row in x],
    )
)
def within_packed_rows(x, lengths, capacity=None):
    x, batch, time, _ = _wrap(x, lengths)
    plan = rfx.Packing([batch, time], capacity=capacity)
    y = plan.pack(x)
    return _raws(rfx.cumsum(y, axis=plan), rfx.shift_right(y, axis=plan, pad_value=2), rfx.top_k(y, axis=plan, k=1)[0])


# Post-training


def _returns(values):
    return [sum(value * 0.5**k for k, value in enumerate(values[t:])) for t in range(len(values))]


def _plain_advantages(x, mask):
    def spread(values):
        return sum((value - _mean(values)) ** 2 for value in values) / max(1, len(values) - 1)

    def smooth(value):
        return _logsumexp([-_logsumexp([0, -value]), -1])

    returns, kept = [_by_column(_returns, row) for row in x], _kept(x, mask)
    return returns, _over_time(_mean, kept), _over_time(spread, kept), _map(smooth, x)


@_program(_plain_advantages)
def advantages(x, lengths, mask):
    x, _, time, _, mask = _wrap(x, lengths, mask)
    returns = rfx.cumsum(x, axis=time, reverse=True, discount=0.5)
    return _raws(returns, *rfx.moments(x, axis=time, mask=mask, correction=1), rfx.logaddexp(rfx.log_sigmoid(x), -1))


def _plain_segments(x):
    samples = [row[start : start + 2] for row in x for start in range(0, len(row), 2)]
    return _over_time(sum, samples), _flat([_by_column(_returns, sample) for sample in samples])


@_program(_plain_segments)
def segments(x, lengths, capacity=None):
    x, _, time, _ = _wrap(x, lengths)
    plan = rfx.Packing.from_segment_ids(rfx.range_over_dim(time) // 2 + 1, max_sequences=capacity)
    return _raws(plan.reduce(x), rfx.cumsum(plan.pack(x), axis=plan, reverse=True, discount=0.5))


@_program(lambda x: ([row[::-1] for row in x], [[1] * len(row) for row in x]))
def left_padding(x, lengths):
    x = _wrap(x, lengths)[0]
    raw, mask = rfx.to_attention_mask(x, side="left")
    widths = lengths * 0 + x.dims[1].get_dim_value()
    flipped = [rfx.from_padded(array, widths) for array in (raw, mask)]
    return _raws(*[rfx.reverse_sequence(y, axis=y.dims[1]) for y in flipped])
