"""Peak memory, a very large move and growth, on the native way: ``python -m benchmarks.scaling``.

It uses NumPy, whose arrays tracemalloc counts exactly. The figures leave out what the kernels take from malloc, which
tracemalloc does not see: scratch space, and a plan of 24 bytes a line and, with a mask or in a time-major order,
a byte a position.
"""

import numpy as np

import rfx

from . import frameworks, workloads
from .cells import FORWARD, Cell, Library
from .growth import growth, peak


def _rfx_rival(shape, job):
    return Cell(workloads.make(shape), frameworks.on_numpy(), [Library()]).rivals(job)[0]


def _row(name, raw, rows, held):
    print(f"  {name:28} result {raw.nbytes / 2**20:7.2f} MiB, and {(held - raw.nbytes) / rows:5.2f} bytes per row more")


def memory():
    print("Peak memory, without the kernels' plan of 24 bytes a line and, with a mask, a byte a position")
    for job in FORWARD:
        rival = _rfx_rival(workloads.SHAPES["speech"], job)
        result, held = peak(rival.call, *rival.fresh())
        raw = rival.result(result)
        _row(f"speech, {job}", raw, raw.size // raw.shape[-1], held)
    frames, labels = workloads.make((16, 200, 256)), workloads.make((16, 50))
    enc = rfx.from_padded(frames.values, frames.lengths)
    batch, time, _ = enc.dims
    target = rfx.from_padded(labels.values, labels.lengths, batch=batch, time_name="target").dim("target")
    (packed, rows), held = peak(lambda: rfx.pack_padded(enc, dims=[batch, time, target]))
    _row("enc[B,T,D] over [B,T,U]", packed.raw_tensor, rows.get_dim_value(), held)
    print(f"  {'':28} [B,T,U,D] would be {frames.values.nbytes * 50 / 2**20:.2f} MiB")


def beyond_32_bits():
    width, features = 2**20, 1024
    lengths = np.array([width - 5, 3, width, width - 1])
    raw = np.resize(np.arange(251, dtype=np.uint8), (len(lengths), width, features))  # a prime, so no two offsets align
    x = rfx.from_padded(raw, lengths)
    batch, time, _ = x.dims
    packed, frames = rfx.pack_padded(x, dims=[batch, time])
    padded = rfx.pad_packed(packed, in_dim=frames, dims=[batch, time]).raw_tensor
    final = rfx.gather(x, indices=width, axis=time, clip_to_valid=True).raw_tensor
    for i, (size, end) in enumerate(zip(lengths, lengths.cumsum())):
        right = np.array_equal(packed.raw_tensor[end - size : end], raw[i, :size])
        right &= np.array_equal(padded[i, :size], raw[i, :size]) and not padded[i, size:].any()
        if not (right and np.array_equal(final[i], raw[i, size - 1])):
            raise AssertionError(f"sequence {i} was moved wrongly")
    print(f"uint8: {raw.size:,} elements packed to {packed.raw_tensor.size:,}, padded again and gathered, all correct")


if __name__ == "__main__":
    rfx.show_config()
    memory()
    beyond_32_bits()
    growth()
