"""``apply`` with nothing to show: ``fn`` still has to tell its dtype, and give its weights a gradient of zero."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._backends import Raw, Size, keras_layers
from ..._backends.dtypes import INT_RANGE
from ..._core.call import Call
from ..._core.structure import volume
from ..._core.tensor import Tensor
from .folding import Folding, spread, watcher_of

_LONGEST_DUMMY = 2**14


def on_a_dummy(fn: Callable[..., Any], call: Call, inputs: Sequence[Tensor], folding: Folding, why: str) -> Any:
    """Only ``fn`` knows how long a sequence it needs, as for a kernel, so the dummy grows until it is long enough.

    It starts with the padded lengths, whose proportions ``fn`` may count on. ``why`` refuses batch statistics.
    """
    lengths, errors = {dim: max(dim._extent, 2) for way in folding.inputs for dim in way.padded}, []
    while True:
        shapes = [[1, *[lengths.get(dim, dim._extent) for dim in way.own]] for way in folding.inputs]
        arguments = [_dummy(call, x, shape) for x, shape in zip(inputs, shapes)]
        try:
            with watcher_of(call.backend)._refusing_statistics(why):
                return fn(*arguments)
        except Exception as error:
            errors.append(error)
        lengths = {dim: 2 * length for dim, length in lengths.items()}
        if not lengths or any(math.prod(map(lengths.__getitem__, w.padded)) > _LONGEST_DUMMY for w in folding.inputs):
            raise errors[0]


def _dummy(call: Call, x: Tensor, shape: list[Size]) -> Raw:
    """Values at which a derivative is likely to be finite, since zero times infinity would be a weight's gradient.

    So floats differ and lie between 0 and 1, and a mask has valid positions whichever value stands for them.
    """
    backend, device = call.backend, call.device
    nothing = backend.reshape(spread(call, x, x._dims), [volume(x._dims)])[:0]  # so that x gets a gradient too
    if x._dtype in INT_RANGE:
        return backend.full(shape, None, backend.dtype(nothing), device)
    if x._dtype == "bool":
        return backend.convert(np.broadcast_to(2 * np.arange(shape[-1]) < shape[-1], shape).copy(), device)
    values = backend.convert(np.random.default_rng(0).uniform(0.25, 0.75, shape).astype(np.float32), device)
    flat = backend.reshape(backend.cast(values, backend.dtype(nothing)), [math.prod(shape)])
    return backend.reshape(backend.concat([nothing, flat]), shape)


def on_no_rows(
    fn: Callable[..., Any], call: Call, inputs: Sequence[Tensor], folding: Folding, arguments: Sequence[Raw]
) -> Any:
    """What ``fn`` gives for ``arguments``, which have no rows.

    Layers that count rows, or that all ranks must call once, need just that call. An FFT or ``view(n, -1)`` fails in
    it, and gets a dummy row.
    """
    try:
        with keras_layers.statistics_skipped():
            return fn(*arguments)
    except Exception:
        with contextlib.suppress(Exception), call.backend._refusing_sharding(""), keras_layers.statistics_refused(""):
            returned = on_a_dummy(fn, call, inputs, folding, "")
            return [raw[:0] for raw in returned] if isinstance(returned, (tuple, list)) else returned[:0]
        raise
