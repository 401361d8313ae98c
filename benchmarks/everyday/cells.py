"""The rivals of each everyday call, and what counts when their results are compared."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

import rfx

from ..cells import Framework
from ..race import Rival
from . import model_calls
from .calls import CALLS, WRAP, Call, Wrapped
from .inputs import Inputs


def _valid_part(call: Call, inputs: Inputs, array: np.ndarray) -> np.ndarray:
    if call.valid == "rows":
        return array[: inputs.rows]
    if call.valid is None or array.ndim == 1:  # a vector beside a padded result is its new lengths
        return array
    valid = np.arange(array.shape[1]) < inputs.lengths[call.valid][:, None]
    if call.columns is not None:
        valid = valid[..., None] & (np.arange(array.shape[2]) < inputs.lengths[call.columns][:, None, None])
    return array[valid]


def rivals(job: str, inputs: Inputs, framework: Framework) -> list[Rival]:
    """In eager mode, each side prepares its batch outside the timing.

    A graph takes raw arrays and is run once a batch, so there each side prepares inside it what the call needs.
    """
    call, hand, wrapped = CALLS.get(job), framework.everyday, Wrapped
    if call is None:
        from . import model_torch  # the other calls run without torch

        call, hand, wrapped = model_calls.CALLS[job], model_torch, model_calls.Wrapped
    names = ("x", "lengths", *call.needs, *([call.upstream] if call.leaves else []))
    arrays = {name: framework.array(inputs.arrays[name]) for name in names}
    arrays |= {name: framework.leaf(arrays[name]) for name in call.leaves}
    raws = tuple(arrays.values())
    prepare = {
        "rfx": functools.partial(wrapped, inputs=inputs, linear=hand.linear),
        "hand": functools.partial(hand.Prepared, inputs=inputs),
    }

    def named(raws):
        return SimpleNamespace(**dict(zip(names, raws)))

    def with_gradients(forward: Callable, raw: SimpleNamespace) -> Callable:
        if not call.leaves:
            return forward
        leaves, upstream = [getattr(raw, name) for name in call.leaves], getattr(raw, call.upstream)
        return functools.partial(framework.backward, forward, leaves, upstream)

    def result(value: Any) -> list[np.ndarray]:
        if isinstance(value, rfx.Tensor):  # wrapping stands for making the mask
            value = rfx.sequence_mask(value.dims[1]).raw_tensor
        parts = value if isinstance(value, tuple) else (value,)
        return [_valid_part(call, inputs, framework.to_numpy(part)) for part in parts]

    def eager(side, run):
        raw = named(raws)
        return with_gradients(functools.partial(run, prepare[side](raw)), raw)

    def traced(side, run):
        def whole(*given):
            raw = named(given)
            return with_gradients(lambda: run(prepare[side](raw)), raw)()

        shapes = [[*[None] * (a.ndim - 1), a.shape[-1] if a.dtype.is_floating else None] for a in raws]
        return functools.partial(framework.trace(whole, raws, shapes), *raws)

    def rival(side, name, run):
        timed = traced(side, run) if framework.trace else eager(side, run)
        return Rival(side, name, timed, result=result, tolerance=0 if call.exact else framework.tolerance)

    return [rival("rfx", "rfx", call.run), *(rival("hand", name, idiom) for name, idiom in hand.IDIOMS[job].items())]


EVERYDAY, MODEL = tuple(CALLS), tuple(model_calls.CALLS)
EVERYDAY_IN_A_GRAPH = tuple(job for job in CALLS if job != WRAP)  # there every call wraps
