"""Two functions of one batch that between them reach every Triton kernel, for arrays of any size and dtype."""

import importlib

import numpy as np

import rfx
from rfx._backends.on_numpy import numpy_dtype

MODES = ("sum", "mean", "max", "min", "logsumexp")
ALONG = (*[f"reduce_{mode}" for mode in MODES], "softmax", "log_softmax")


def kernels():
    from rfx_torch._triton.launch import Kernel

    modules = [f"rfx_torch._triton.kernels.{name}" for name in ("planning", "moving", "pointwise", "reducing")]
    return [item for name in modules for item in vars(importlib.import_module(name)).values() if type(item) is Kernel]


def batch(shape, dtype):
    """Values, lengths, a mask and indices. Of more than two sequences, the first is empty."""
    random = np.random.default_rng(0)
    lengths = random.integers(1, shape[1] + 1, shape[0])
    lengths[0], lengths[-1] = lengths[0] * (shape[0] == 2), shape[1]
    values = random.uniform(0.5, 2, shape) if "float" in dtype else random.integers(0, 3, shape)
    mask = random.random(shape[:2]) < 0.6
    mask[-1, 0] = True
    return [values.astype(numpy_dtype(dtype)), lengths, mask, random.integers(-2, shape[1] + 2, shape[:2])]


def _wrapped(raw, lengths, *others):
    x = rfx.from_padded(raw, lengths)
    return x, *x.dims[:2], *[rfx.convert_to_tensor(other, dims=x.dims[:2]) for other in others]


def moves(raw, lengths, mask, indices):
    x, batch, time, mask, indices = _wrapped(raw, lengths, mask, indices)
    packing = rfx.Packing([batch, time], capacity=raw.shape[0] * raw.shape[1] + 3)
    results = [packing.pack(x), packing.pad(packing.pack(x), pad_value=1), packing.position_ids, x.copy_masked(1)]
    results += [rfx.shift_right(results[0], axis=packing, pad_value=1), rfx.last(results[0], axis=packing, default=1)]
    packed, frames = rfx.pack_padded(x, dims=[batch, time], enforce_sorted=True)
    results += [packed, rfx.pad_packed(packed, in_dim=frames, dims=[batch, time], enforce_sorted=True)]
    results.append(rfx.pack_padded(x, dims=[time], out_dim=rfx.pack_padded(x, dims=[time])[1])[0])
    backup = rfx.reverse_sequence(x, axis=time)
    for dims in ([batch, time], [time]):
        picked, picks = rfx.masked_select(x, mask=mask, dims=dims)
        results += [picked, rfx.masked_scatter(picked, backup, mask=mask, dims=dims, in_dim=picks)]
    tail = rfx.slice(x, axis=time, start=time.dyn_size_ext // 2, end=-1)
    return [
        *[y.raw_tensor for y in results],
        rfx.gather(x, indices=indices, axis=time, clip_to_valid=True).raw_tensor,
        rfx.last(x, axis=time, default=1).raw_tensor,
        rfx.concat(tail, (rfx.last(x, axis=time), None), (x, time))[0].raw_tensor,
        rfx.apply(lambda rows: rows, x, in_dims=x.dims[2:], out_dims=x.dims[2:]).copy_masked(0).raw_tensor,
    ]


def sums(raw, lengths, mask, indices):
    x, batch, time, mask, indices = _wrapped(raw, lengths, mask, indices)
    packing, mean = rfx.Packing([batch, time], mask=mask), rfx.reduce_mean(x, axis=time)
    results = [getattr(rfx, name)(x, axis=time) for name in ALONG]
    results += [packing.reduce(packing.pack(x), mode) for mode in ("mean", "max")]
    results += [rfx.reduce_mean(x, axis=[batch, time]), (x - mean) * x + 0.1, 3.0 / x, rfx.clip_by_value(x, 0.7, 1.5)]
    results += [move(packing.pack(x), axis=packing) for move in (rfx.reverse_sequence, rfx.last)]
    results += rfx.moments(x, axis=time)
    results.append(rfx.gather(x, indices=indices, axis=time, clip_to_valid=True))
    return [y.copy_masked(0).raw_tensor for y in results]
