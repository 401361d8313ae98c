"""The everyday calls under ``jax.jit``, which takes raw arrays and lets no shape depend on values."""

from functools import cached_property
from types import SimpleNamespace
from unittest import mock

import numpy as np

import rfx
from rfx._backends import verdicts

from ..cells import Framework
from ..race import Rival
from .calls import CALLS, Wrapped
from .cells import _valid_part
from .inputs import Inputs

BOUNDARY = "rfx_jax.jit"  # the mean over time again, but of a Tensor that crosses the boundary
JOBS = (
    *("Packing and offsets", "Packing.pack", "Packing.pad", "Packing.reduce", "pack a dict", "pack with a capacity"),
    *("scatter over a Tensor", "gather + backward", "clip + backward", "multiply + backward", "copy_masked"),
    *("mean over time", "max over time", "softmax over time", "softmax + backward", "normalise + backward"),
    *("last", "reverse", "shift", "slice", "concat", "feature log_softmax", "apply a Linear", "add a bias", BOUNDARY),
)


class _Fixed(Wrapped):
    @cached_property
    def packing(self):
        return rfx.Packing(self.dims, capacity=self.inputs.rows)


def _pack_dict(b):
    packed, _ = rfx.pack_padded({"x": b.x, "labels": b.labels}, dims=b.dims, capacity=b.inputs.rows)
    return packed["x"].raw_tensor, packed["labels"].raw_tensor


_WITH_A_CAPACITY = {
    "Packing and offsets": lambda b: (b.packing.cu_seqlens, b.packing.position_ids.raw_tensor),
    "pack a dict": _pack_dict,
}


def rivals(job: str, inputs: Inputs, framework: Framework) -> list[Rival]:
    import jax

    import rfx_jax

    name = "mean over time" if job == BOUNDARY else job
    call, hand = CALLS[name], framework.everyday
    names = ("x", "lengths", *call.needs, *([call.upstream] if call.leaves else []))
    arrays = {name: framework.array(inputs.arrays[name]) for name in names}

    def result(value) -> list[np.ndarray]:
        return [_valid_part(call, inputs, np.asarray(part)) for part in jax.tree.leaves(value)]

    def rival(side, title, timed):
        return Rival(side, title, timed, result=result, tolerance=0 if call.exact else framework.tolerance)

    def jitted(prepare, run):
        @jax.jit
        def whole(raws):
            def forward(*leaves):
                return run(prepare(SimpleNamespace(**raws | dict(zip(call.leaves, leaves)))))

            if not call.leaves:
                return forward()
            value, backward = jax.vjp(forward, *[raws[name] for name in call.leaves])
            return value, *backward(raws[call.upstream])

        return lambda: jax.block_until_ready(whole(arrays))

    def own():
        if job != BOUNDARY:
            return jitted(lambda raw: _Fixed(raw, inputs, hand.linear), _WITH_A_CAPACITY.get(job, call.run))
        x = rfx.from_padded(arrays["x"], arrays["lengths"])
        mean = rfx_jax.jit(lambda x: rfx.reduce_mean(x, axis=x.dim("time")))
        return lambda: mean(x).raw_tensor.block_until_ready()

    with mock.patch.object(verdicts, "enabled", False):  # as RFX_CHECKS=0 does, for this one trace
        unchecked = own()
        unchecked()
    idioms = hand.IDIOMS[name].items()
    return [
        rival("rfx", "rfx", own()),
        rival("unchecked", "rfx with RFX_CHECKS=0", unchecked),
        *(rival("hand", title, jitted(lambda raw: hand.Prepared(raw, inputs), run)) for title, run in idioms),
    ]
