"""Single calls on a small batch, many of them with numbers as operands, which must reach a device without a copy."""

import torch

import rfx

SHAPE = (5, 7, 8)


def batch(seed=0, device="cpu"):
    """Values from 1 to 3, and lengths from 2."""
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, SHAPE[1] + 1, SHAPE[:1], generator=random)
    return (1 + 2 * torch.rand(SHAPE, generator=random)).to(device), lengths.to(device)


def _packed(x, then):
    packing = rfx.Packing(x.dims[:2], capacity=SHAPE[0] * SHAPE[1])
    return then(packing, packing.pack(x))


CALLS = {
    "arithmetic": lambda x, time: (1.0 - x * 0.5) ** 2,
    "choosing": lambda x, time: rfx.where(x > 2, rfx.maximum(x, 2.5), -1.0),
    "choosing among numbers": lambda x, time: rfx.where(x > 2, 1.0, 0.0),
    "clip": lambda x, time: rfx.clip_by_value(x, 1.5, 2.5),
    "a step": lambda x, time: rfx.gather(x, indices=1, axis=time),
    "a feature": lambda x, time: rfx.gather(x, indices=-1, axis=x.feature_dim),
    "last": lambda x, time: rfx.last(x, axis=time, default=0.0),
    "shift": lambda x, time: rfx.shift_left(rfx.reverse_sequence(x, axis=time), axis=time, pad_value=7),
    "slice and concat": lambda x, time: rfx.concat(rfx.slice(x, axis=time, start=1), (7, None), (x, time))[0],
    "pad": lambda x, time: rfx.pad(x, axis=time, left=2, value=5.0)[0],
    "mean": lambda x, time: rfx.reduce_mean(x, axis=time),
    "softmax and cumsum": lambda x, time: rfx.cumsum(rfx.softmax(x, axis=time), axis=time),
    "sort": lambda x, time: rfx.sort(x, axis=time)[0],
    "argmax": lambda x, time: rfx.reduce_argmax(x, axis=time),
    "steps": lambda x, time: x * rfx.cast(rfx.range_over_dim(time), "float32"),
    "features": lambda x, time: x * rfx.cast(rfx.range_over_dim(x.feature_dim, like=x), "float32"),
    "mask": lambda x, time: rfx.sequence_mask(time),
    "pack and pad": lambda x, time: _packed(x, lambda packing, rows: packing.pad(rows)),
    "packed mean": lambda x, time: _packed(x, lambda packing, rows: packing.reduce(rows, "mean")),
    "position ids": lambda x, time: _packed(x, lambda packing, rows: packing.position_ids),
}


def run(name, raw, lengths):
    x = rfx.from_padded(raw, lengths)
    return CALLS[name](x, x.dims[1]).copy_masked(0).raw_tensor


def assert_as_on_the_host(name, result, seed=0):
    torch.testing.assert_close(result.cpu(), run(name, *batch(seed)), rtol=1e-5, atol=1e-5, msg=name)
