"""Compiled rfx against the same function written by hand and compiled the same way.

python -m benchmarks.compiled [--only inductor|tf.function|XLA] [--rounds N]
"""

import argparse
import functools

import numpy as np

import rfx

from . import workloads
from .race import Rival, race

# Each job takes a Tensor [B, T, F], indices [B, I] and a capacity.


def pack(x, indices, capacity):
    return rfx.pack_padded(x, dims=x.dims[:2], capacity=capacity)[0]


def round_trip(x, indices, capacity):
    packed, frames = rfx.pack_padded(x, dims=x.dims[:2], capacity=capacity)
    return rfx.pad_packed(packed * 2 + 1, in_dim=frames, dims=x.dims[:2])


def gather(x, indices, capacity):
    return rfx.gather(x, indices=indices, axis=x.dims[1], clip_to_valid=True)


def maximum(x, indices, capacity):
    return rfx.reduce_max(x, axis=x.dims[1])


JOBS = {"pack": pack, "pack, compute, pad": round_trip, "gather": gather, "max over time": maximum}


def wrap(raw, lengths, indices):
    x = rfx.from_padded(raw, lengths)
    return x, rfx.convert_to_tensor(indices, dims=[x.dims[0], rfx.Dim(indices.shape[1], name="picks")])


class Inductor:
    """Each way to write a job by hand takes the raw values, lengths and indices. The fastest counts."""

    fixed = False

    def __init__(self):
        import torch

        import rfx_torch

        torch.set_num_threads(1)
        self.array, self.compile = torch.tensor, functools.partial(rfx_torch.compile, fullgraph=True)

        def valid(x, n):
            return torch.arange(x.shape[1]) < n[:, None]

        def rows(x, n):
            return valid(x, n).flatten().nonzero()[:, 0]

        def by_index_copy(x, n, i):
            index, flat = rows(x, n), x.flatten(0, 1)
            return torch.zeros_like(flat).index_copy(0, index, flat[index] * 2 + 1).view_as(x)

        def by_cumsum(x, n, i):
            packed, mask = x.flatten(0, 1)[rows(x, n)] * 2 + 1, valid(x, n).flatten()
            return torch.where(mask[:, None], packed[(mask.cumsum(0) - 1).clamp(min=0)], 0).view_as(x)

        self.by_hand = {
            pack: [lambda x, n, i: x.flatten(0, 1)[rows(x, n)]],
            round_trip: [by_index_copy, by_cumsum],
            gather: [lambda x, n, i: x[torch.arange(len(x))[:, None], i.clamp(min=0).minimum(n[:, None] - 1)]],
            maximum: [lambda x, n, i: torch.where(valid(x, n)[..., None], x, -torch.inf).amax(1)],
        }

    def compile_raw(self, fn, raws):
        import torch

        for raw, axes in zip(raws, ([0, 1], [0], [0])):
            torch._dynamo.maybe_mark_dynamic(raw, axes)
        return torch.compile(fn, fullgraph=True)


class TensorFlow:
    def __init__(self, xla):
        import tensorflow as tf

        import rfx_tf

        tf.config.threading.set_intra_op_parallelism_threads(1)
        self.fixed, self.array = xla, tf.constant
        self.compile = functools.partial(rfx_tf.function, jit_compile=xla)

        def valid(x, n):
            return tf.sequence_mask(n, tf.shape(x)[1])

        def flat(x):
            return tf.reshape(x, [-1, x.shape[2]])

        def packed(x, n):
            mask = tf.reshape(valid(x, n), [-1])
            if not xla:
                return tf.gather(flat(x), tf.where(mask)[:, 0])
            target = tf.where(mask, tf.cumsum(tf.cast(mask, tf.int32)) - 1, -1)
            index = tf.math.unsorted_segment_sum(tf.range(tf.size(mask)), target, self.capacity)
            used = tf.range(self.capacity, dtype=tf.int64) < tf.reduce_sum(n)
            return tf.where(used[:, None], tf.gather(flat(x), index), 0.0)

        def by_scatter(x, n, i):
            index = tf.where(valid(x, n))
            return tf.scatter_nd(index, tf.gather_nd(x, index) * 2 + 1, tf.shape(x, tf.int64))

        def by_cumsum(x, n, i):
            mask = tf.reshape(valid(x, n), [-1])
            index = tf.maximum(tf.cumsum(tf.cast(mask, tf.int32)) - 1, 0)
            return tf.reshape(tf.where(mask[:, None], tf.gather(packed(x, n) * 2 + 1, index), 0.0), tf.shape(x))

        self.by_hand = {
            pack: [lambda x, n, i: packed(x, n)],
            round_trip: [by_cumsum] if xla else [by_scatter, by_cumsum],
            gather: [lambda x, n, i: tf.gather(x, tf.minimum(tf.maximum(i, 0), n[:, None] - 1), batch_dims=1)],
            maximum: [lambda x, n, i: tf.reduce_max(tf.where(valid(x, n)[..., None], x, -np.inf), 1)],
        }

    def compile_raw(self, fn, raws):
        import tensorflow as tf

        shapes = [[None, None, raws[0].shape[2]], [None], [None, raws[2].shape[1]]]
        specs = [tf.TensorSpec(shape, raw.dtype) for shape, raw in zip(shapes, raws)]
        return tf.function(fn, input_signature=specs, jit_compile=self.fixed, autograph=False)


COMPILERS = {"inductor": Inductor, "tf.function": lambda: TensorFlow(False), "XLA": lambda: TensorFlow(True)}


def measure(compiler, workload, job, rounds, boundary):
    """The median seconds of rfx, of hand-written code, and, for ``boundary``, of rfx compiled from raw arrays."""
    data = workloads.make(workloads.SHAPES[workload])
    compiler.capacity = capacity = -(-int(data.lengths.sum()) // 128) * 128 if compiler.fixed else None

    def arrays():
        return [compiler.array(values) for values in (data.values, data.lengths, data.indices)]

    def rival(side, fn):
        raws = arrays()
        return Rival(side, fn.__name__, compiler.compile_raw(fn, raws), lambda: raws)

    tensors, compiled = wrap(*arrays()), compiler.compile(lambda x, indices: job(x, indices, capacity))
    rivals = [Rival("rfx", "rfx", compiled, lambda: tensors, lambda y: y.raw_tensor)]
    rivals += [rival("hand", fn) for fn in compiler.by_hand[job]]
    if boundary:
        rivals.append(rival("raw", lambda *raws: job(*wrap(*raws), capacity).raw_tensor))
    return {side: result["seconds"] for side, result in race(rivals, lambda raw: raw.numpy(), rounds).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=COMPILERS, action="append", help="a compiler to measure (default: all)")
    parser.add_argument(
        "--workloads", nargs="+", choices=["tiny", "speech", "text"], default=["tiny", "speech", "text"]
    )
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    for name in options.only or COMPILERS:
        compiler = COMPILERS[name]()
        for workload in options.workloads:
            tiny = workload == "tiny"
            for title, job in JOBS.items():
                if tiny and job is not round_trip:
                    continue
                seconds = measure(compiler, workload, job, options.rounds * (4 if tiny else 1), tiny)
                line = f"{name:12} {workload:7} {title:19} {seconds['rfx'] * 1e6:9.1f} us"
                line += f"  {seconds['rfx'] / seconds['hand']:5.2f} of hand-written time"
                line += f"  boundary {seconds['rfx'] / seconds['raw'] - 1:+.0%}" if tiny else ""
                print(line, flush=True)


if __name__ == "__main__":
    main()
