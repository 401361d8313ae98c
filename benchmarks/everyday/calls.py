"""Each everyday call as a user of rfx writes it, for any framework."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import rfx

from .inputs import EPSILON, OUTPUTS, Inputs


class Wrapped:
    """What a model that uses rfx makes once a batch. Each part is made when a call first needs it."""

    def __init__(self, raw: SimpleNamespace, inputs: Inputs, linear: Callable):
        self.raw, self.inputs, self.linear = raw, inputs, linear
        self.x = rfx.from_padded(raw.x, raw.lengths)
        self.batch, self.time, self.feature = self.x.dims
        self.dims, self.outputs = [self.batch, self.time], rfx.Dim(OUTPUTS, name="outputs")

    @cached_property
    def packing(self):
        return rfx.Packing(self.dims)

    @cached_property
    def packed(self):
        return rfx.convert_to_tensor(self.raw.packed, dims=[self.packing.dim, self.feature])

    @cached_property
    def other(self):
        return rfx.convert_to_tensor(self.raw.other, dims=self.x.dims)

    @cached_property
    def labels(self):
        return rfx.convert_to_tensor(self.raw.labels, dims=self.dims)

    @cached_property
    def chosen(self):
        return rfx.convert_to_tensor(self.raw.chosen, dims=self.dims)

    @cached_property
    def updates(self):
        return rfx.convert_to_tensor(self.raw.updates, dims=[rfx.Dim(self.inputs.picks, name="picks"), self.feature])

    @cached_property
    def indices(self):
        return rfx.convert_to_tensor(self.raw.indices, dims=[self.batch, rfx.Dim(self.inputs.window, name="picks")])

    @cached_property
    def starts(self):
        return rfx.convert_to_tensor(self.raw.starts, dims=[self.batch])

    @cached_property
    def suffix(self):
        x = rfx.from_padded(self.raw.suffix, self.raw.suffix_lengths, batch=self.batch, time_name="suffix")
        return rfx.convert_to_tensor(x.raw_tensor, dims=[*x.dims[:2], self.feature])

    @cached_property
    def bias(self):
        return rfx.convert_to_tensor(self.raw.bias, dims=[self.feature])


def _layout(b):
    packing = rfx.Packing(b.dims)
    return packing.cu_seqlens, packing.position_ids.raw_tensor


def _pack_dict(b):
    packed, _ = rfx.pack_padded({"x": b.x, "labels": b.labels}, dims=b.dims)
    return packed["x"].raw_tensor, packed["labels"].raw_tensor


def _pack_with_capacity(b):
    return rfx.pack_padded(b.x, dims=b.dims, capacity=b.inputs.capacity)[0].raw_tensor


def _scatter(b):
    return rfx.masked_scatter(b.updates, b.x, mask=b.chosen, dims=b.dims, in_dim=b.updates.dims[0]).raw_tensor


def _softmax(b):
    return rfx.softmax(b.x, axis=b.time).raw_tensor


def _normalise(b):
    centred = b.x - rfx.reduce_mean(b.x, axis=b.time)
    variance = rfx.reduce_mean(centred * centred, axis=b.time)
    return (centred * (variance + EPSILON) ** -0.5).raw_tensor


def _slice(b):
    y, time = rfx.slice(b.x, axis=b.time, start=b.starts, size=b.inputs.window)
    return y.raw_tensor, time.get_size_tensor().raw_tensor


def _concat(b):
    y, time = rfx.concat((b.x, b.time), (b.suffix, b.suffix.dims[1]))
    return y.raw_tensor, time.get_size_tensor().raw_tensor


def _linear(b):
    def layer(rows):
        return b.linear(rows, b.raw.weight, b.raw.offset)

    return rfx.apply(layer, b.x, in_dims=[b.feature], out_dims=[b.outputs]).raw_tensor


@dataclass
class Call:
    run: Callable[[Wrapped], Any]  # gives a raw array or a tuple of them, as the hand-written idioms do
    needs: tuple[str, ...] = ()  # arrays besides x and lengths
    valid: str | None = None  # one of Inputs.lengths, or "rows": what counts of the results. None is all of them.
    exact: bool = True
    leaves: tuple[str, ...] = ()  # the arrays whose gradients are taken
    upstream: str = "upstream"
    columns: str | None = None  # as ``valid``, for a result whose next axis has lengths too


WRAP = "wrap"
CALLS = {
    WRAP: Call(lambda b: rfx.from_padded(b.raw.x, b.raw.lengths)),
    "Packing and offsets": Call(_layout),
    "Packing.pack": Call(lambda b: b.packing.pack(b.x).raw_tensor),
    "Packing.pad": Call(lambda b: b.packing.pad(b.packed).raw_tensor, ("packed",)),
    "Packing.reduce": Call(lambda b: b.packing.reduce(b.packed, "mean").raw_tensor, ("packed",), exact=False),
    "pack a dict": Call(_pack_dict, ("labels",)),
    "pack with a capacity": Call(_pack_with_capacity, valid="rows"),
    "scatter over a Tensor": Call(_scatter, ("updates", "chosen"), "time"),
    "gather + backward": Call(
        lambda b: rfx.gather(b.x, indices=b.indices, axis=b.time).raw_tensor,
        ("indices",),
        exact=False,
        leaves=("x",),
        upstream="upstream_gathered",
    ),
    "clip + backward": Call(lambda b: rfx.clip_by_value(b.x, -1, 1).raw_tensor, valid="time", leaves=("x",)),
    "multiply + backward": Call(lambda b: (b.x * b.other).raw_tensor, ("other",), "time", leaves=("x", "other")),
    "copy_masked": Call(lambda b: b.x.copy_masked(0).raw_tensor),
    "mean over time": Call(lambda b: rfx.reduce_mean(b.x, axis=b.time).raw_tensor, exact=False),
    "max over time": Call(lambda b: rfx.reduce_max(b.x, axis=b.time).raw_tensor),
    "softmax over time": Call(_softmax, exact=False),
    "softmax + backward": Call(_softmax, exact=False, leaves=("x",)),
    "normalise + backward": Call(_normalise, valid="time", exact=False, leaves=("x",)),
    "last": Call(lambda b: rfx.last(b.x, axis=b.time).raw_tensor),
    "reverse": Call(lambda b: rfx.reverse_sequence(b.x, axis=b.time).raw_tensor, valid="time"),
    "shift": Call(lambda b: rfx.shift_right(b.x, axis=b.time, pad_value=0).raw_tensor, valid="time"),
    "slice": Call(_slice, ("starts",), "slice"),
    "concat": Call(_concat, ("suffix", "suffix_lengths"), "concat"),
    "feature log_softmax": Call(lambda b: rfx.log_softmax(b.x, axis=b.feature).raw_tensor, valid="time", exact=False),
    "apply a Linear": Call(_linear, ("weight", "offset"), "time", exact=False),
    "add a bias": Call(lambda b: (b.x + b.bias).raw_tensor, ("bias",), "time"),
}
