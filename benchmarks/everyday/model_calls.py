"""The calls of a model's body as a user of rfx writes them: convolutions' lengths, windows, search, and packed rows."""

from functools import cached_property

import rfx

from . import calls
from .calls import Call
from .inputs import BEST, EDGE, FRAME, HOP


class Wrapped(calls.Wrapped):
    @cached_property
    def frames(self):
        windows = rfx.conv_dim(self.time, size=FRAME, step=HOP)
        return rfx.convert_to_tensor(self.raw.frames, dims=[self.batch, windows, rfx.Dim(FRAME), self.feature])

    @cached_property
    def durations(self):
        return rfx.convert_to_tensor(self.raw.durations, dims=self.dims)

    @cached_property
    def scores(self):
        return rfx.convert_to_tensor(self.raw.scores, dims=self.dims)

    @cached_property
    def packed_scores(self):
        return self.packing.pack(self.scores)

    @cached_property
    def beams(self):
        return rfx.convert_to_tensor(self.raw.beams, dims=[self.batch, rfx.Dim(BEST), rfx.Dim(self.raw.beams.shape[2])])

    @cached_property
    def words(self):
        return rfx.convert_to_tensor(self.raw.words, dims=self.dims)

    @cached_property
    def word(self):
        return rfx.derive_dim(self.time, lambda n: (n + 1) // 2)

    @cached_property
    def keys(self):
        return rfx.replace_dim(self.suffix, in_dim=self.suffix.dims[1], out_dim="key")[0]

    @cached_property
    def weights(self):
        return rfx.convert_to_tensor(self.raw.weights, dims=[self.batch, self.suffix.dims[1], self.time])

    @cached_property
    def second(self):
        return rfx.from_padded(self.raw.suffix, self.raw.suffix_lengths)

    @cached_property
    def halves(self):
        return [rfx.Dim(self.feature.dimension // 2, name="half")] * 2


def _raws(*tensors):
    return tuple([x.raw_tensor for x in tensors])


def _with_lengths(y, dim, *_):
    return _raws(y, dim.get_size_tensor())


def _top_beams(b):
    values, indices, _ = rfx.top_k(b.beams, axis=b.beams.dims[1:], k=BEST)
    return _raws(values, *indices)


def _join_batches(b):
    y, _ = rfx.concat((b.x, b.batch), (b.second, b.second.dims[0]))
    return _with_lengths(y, y.dims[1])


def _pool(mode):
    return lambda b: rfx.scatter(b.x, indices=b.words, indices_dim=b.time, out_dim=b.word, mode=mode).raw_tensor


def _glu(b):
    values, gates = rfx.split(b.x, axis=b.feature, out_dims=b.halves)
    return (values * gates).raw_tensor


def _of_offsets(b):
    return rfx.Packing.from_cu_seqlens(b.raw.cu_seqlens).position_ids.raw_tensor


_SUFFIX, _PACKED = ("suffix", "suffix_lengths"), ("packed",)
CALLS = {
    "conv_dim": Call(lambda b: rfx.conv_dim(b.time, size=FRAME, step=HOP).get_size_tensor().raw_tensor),
    "pad": Call(lambda b: _with_lengths(*rfx.pad(b.x, axis=b.time, left=EDGE, right=EDGE)), valid="pad"),
    "pad, reflect": Call(
        lambda b: _with_lengths(*rfx.pad(b.x, axis=b.time, left=EDGE, right=EDGE, mode="reflect")), valid="pad"
    ),
    "window": Call(lambda b: _with_lengths(*rfx.window(b.x, axis=b.time, size=FRAME, step=HOP)), valid="windows"),
    "overlap_add": Call(
        lambda b: rfx.overlap_add(b.frames, dims=b.frames.dims[1:3], out_dim=b.time, step=HOP).raw_tensor,
        ("frames",),
        "time",
        exact=False,
    ),
    "repeat": Call(
        lambda b: _with_lengths(*rfx.repeat(b.x, axis=b.time, repeats=b.durations)), ("durations",), "repeat"
    ),
    "top_k over time": Call(lambda b: _raws(*rfx.top_k(b.scores, axis=b.time, k=EDGE)[:2]), ("scores",)),
    "top_k of beams": Call(_top_beams, ("beams",)),
    "sort": Call(lambda b: _raws(*rfx.sort(b.scores, axis=b.time)), ("scores",), "time"),
    "argmin": Call(lambda b: rfx.reduce_argmin(b.x, axis=b.time).raw_tensor),
    "moments": Call(lambda b: _raws(*rfx.moments(b.x, axis=b.time)), exact=False),
    "matmul over features": Call(
        lambda b: rfx.matmul(b.x, b.keys, reduce=b.feature).raw_tensor, _SUFFIX, "time", False, columns="suffix"
    ),
    "matmul over time": Call(
        lambda b: rfx.matmul(b.weights, b.x, reduce=b.time).raw_tensor, (*_SUFFIX, "weights"), "suffix", False
    ),
    "stack": Call(lambda b: rfx.stack([b.x, b.other])[0].raw_tensor, ("other",)),
    "concat of batches": Call(_join_batches, _SUFFIX, "batches"),
    "split and multiply": Call(_glu, valid="time"),
    "tanh + backward": Call(lambda b: rfx.tanh(b.x).raw_tensor, valid="time", exact=False, leaves=("x",)),
    "scatter, mean": Call(_pool("mean"), ("words",), "words", exact=False),
    "scatter, first": Call(_pool("first"), ("words",), "words"),
    "Packing from offsets": Call(_of_offsets, ("cu_seqlens",)),
    "packed softmax": Call(lambda b: rfx.softmax(b.packed, axis=b.packing).raw_tensor, _PACKED, exact=False),
    "packed moments": Call(lambda b: _raws(*rfx.moments(b.packed, axis=b.packing)), _PACKED, exact=False),
    "packed cumsum": Call(lambda b: rfx.cumsum(b.packed, axis=b.packing).raw_tensor, _PACKED, exact=False),
    "packed shift": Call(lambda b: rfx.shift_right(b.packed, axis=b.packing, pad_value=0).raw_tensor, _PACKED),
    "packed reverse": Call(lambda b: rfx.reverse_sequence(b.packed, axis=b.packing).raw_tensor, _PACKED),
    "packed last": Call(lambda b: rfx.last(b.packed, axis=b.packing).raw_tensor, _PACKED),
    "packed top_k": Call(lambda b: _raws(*rfx.top_k(b.packed_scores, axis=b.packing, k=EDGE)[:2]), ("scores",)),
    "packed sort": Call(lambda b: _raws(*rfx.sort(b.packed_scores, axis=b.packing)), ("scores",)),
}
