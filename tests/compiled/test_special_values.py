"""NaN and infinities among the valid values give under each compiler what they give on NumPy."""

import numpy as np
import pytest

import rfx

_ROWS = [[1, np.nan, 3, 2], [-np.inf, -np.inf, 9, 9], [np.inf, 1, -np.inf, 9], [-1, 2, np.nan, 9], [9, 9, 9, 9]]
LENGTHS = [4, 2, 3, 2, 0]
_ALONG = [rfx.reduce_sum, rfx.reduce_mean, rfx.reduce_max, rfx.reduce_min, rfx.reduce_logsumexp, rfx.reduce_argmax]
_ALONG += [rfx.reduce_argmin, rfx.softmax, rfx.log_softmax, rfx.cumsum]
_OF_EACH = [rfx.exp, rfx.log, rfx.sqrt, rfx.tanh, rfx.sigmoid, rfx.softplus, rfx.log_sigmoid, rfx.isfinite]


def results(raw):
    x = rfx.from_padded(raw, LENGTHS)
    batch, time, _ = x.dims
    packing, found = rfx.Packing([batch, time], capacity=12), {}
    for form, y, axis in [("padded", x, time), ("packed", packing.pack(x), packing)]:
        found |= {f"{op.__name__}, {form}": op(y, axis=axis) for op in _ALONG}
        found[f"reduce_max with a mask, {form}"] = rfx.reduce_max(y, axis=axis, mask=y != 3)
        found[f"variance, {form}"] = rfx.moments(y, axis=axis)[1]
        found[f"sort, {form}"] = rfx.sort(y, axis=axis)[1]
        found[f"top_k, {form}"] = rfx.top_k(y, axis=axis, k=2)[1]
    found |= {op.__name__: op(x) for op in _OF_EACH}
    found |= {op.__name__: op(x, 1.5) for op in (rfx.minimum, rfx.maximum, rfx.logaddexp, rfx.clip_by_value)}
    found["reduce_max of all"] = rfx.reduce_max(x, axis=[batch, time])
    pairs, two = rfx.range_over_dim(time) // 2, rfx.Dim(2, name="two")
    for mode in ("sum", "max", "min", "logsumexp"):
        found[f"scatter by {mode}"] = rfx.scatter(x, indices=pairs, indices_dim=time, out_dim=two, mode=mode)
    return {name: y.copy_masked(0).raw_tensor for name, y in found.items()}


def _on_tf(values, xla):
    import tensorflow as tf

    return tf.function(results, jit_compile=xla)(tf.constant(values))


def _on_jax(values):
    import jax

    return jax.jit(results)(values)


def _on_torch(values):
    import torch

    return torch.compile(results, fullgraph=True)(torch.from_numpy(values))


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(lambda values: _on_tf(values, False), marks=[pytest.mark.tf, pytest.mark.again], id="graph"),
        pytest.param(lambda values: _on_tf(values, True), marks=[pytest.mark.tf, pytest.mark.again], id="xla"),
        pytest.param(_on_jax, marks=[pytest.mark.jax, pytest.mark.again], id="jax"),
        pytest.param(_on_torch, marks=pytest.mark.slow, id="inductor"),
    ],
)
def test_each_op_gives_what_it_gives_on_numpy(run):
    values = np.array(_ROWS, np.float32)[..., None].repeat(32, 2)
    found = run(values)
    differing = [name for name, y in results(values).items() if not np.allclose(found[name], y, 1e-5, equal_nan=True)]
    assert differing == []
