"""rfx_torch.compile and rfx_tf.function behind one interface that counts graphs."""

import functools

import numpy as np

import rfx
from tests.support.modes import BY_BACKEND


class Compiler:
    def __init__(self, backend):
        self.backend = backend
        self.mode = BY_BACKEND[backend]
        self.graphs = 0

    def __call__(self, fn, **options):
        return self._torch(fn, **options) if self.backend == "torch" else self._tf(fn, **options)

    def _torch(self, fn, fullgraph=True, then="eager", **options):
        import torch

        import rfx_torch

        def counting(graph, inputs):
            self.graphs += 1
            return torch._dynamo.lookup_backend(then)(graph, inputs)

        return rfx_torch.compile(fn, backend=counting, fullgraph=fullgraph, **options)

    def _tf(self, fn, **options):
        import rfx_tf

        @functools.wraps(fn)
        def counting(*args, **kwargs):
            self.graphs += 1
            return fn(*args, **kwargs)

        return rfx_tf.function(counting, autograph=False, **options)

    def batch(self, lengths, width=None, features=3, **names):
        """``[batch, time, feature]`` with NaN in the padding, and with its lengths on NumPy."""
        lengths = np.array(lengths, np.int64)
        shape = (len(lengths), lengths.max(initial=0) if width is None else width, features)
        values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        values[np.arange(shape[1]) >= lengths[:, None]] = np.nan
        return rfx.from_padded(self.mode.array(values), lengths, **names)


def encoder(x):
    """Pack, compute, pad and reduce."""
    batch, time, _ = x.dims
    packed, frames = rfx.pack_padded(x, dims=[batch, time])
    y = rfx.pad_packed(packed * packed + 1, in_dim=frames, dims=[batch, time])
    return y, rfx.reduce_sum(y, axis=time), packed


def assert_same(results, expected):
    assert [y.to_list() for y in results] == [y.to_list() for y in expected]
    assert [y.raw_tensor.shape for y in results] == [y.raw_tensor.shape for y in expected]
