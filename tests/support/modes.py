"""The ways to run a function from raw arrays to raw arrays: each backend, eager and traced.

A new mode subclasses ``Torch`` or ``TensorFlow`` and overrides ``wrap``. A framework is imported on first use, so the
tests of one run where the other is missing.
"""

import collections
import contextlib
import functools
from unittest import mock

import numpy as np
import pytest

import rfx
from rfx._backends import backend_of
from rfx._backends.on_numpy import numpy_dtype
from rfx._core import recipes
from rfx._engines import choose, native

BACKENDS = ("numpy", "torch", "tf")
_BITS = {"bfloat16": "int16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}  # torch cannot take these from NumPy


QUICK_XLA = {"xla_cpu_use_fusion_emitters": False}  # it compiles twice as fast


class Watched:
    """The C kernels, with a count of the calls of each."""

    def __init__(self, kernels):
        self._kernels, self.calls = getattr(kernels, "_kernels", kernels), collections.Counter()

    def __getattr__(self, name):
        kernel = getattr(self._kernels, name)
        return kernel if name == "readable" else lambda *arguments: self.calls.update([name]) or kernel(*arguments)


class Doubting:
    """The cache of recipes, each of whose answers is worked out again. One that has read an extent or an int fails."""

    def __init__(self, pattern):
        self._pattern, self.describe = pattern, pattern.describe

    def recall(self, templates, function, arguments):
        known = self._pattern.recall(templates, function, arguments)
        assert known is None or _same(known, function(*arguments)), f"{function} depends on more than its pattern"
        return known


def _same(a, b):
    if isinstance(a, tuple):
        return isinstance(b, tuple) and len(a) == len(b) and all(map(_same, a, b))
    return a is b or (isinstance(a, (int, str, rfx.Dim)) and a == b)


class Mode:
    """NumPy, and what the other modes share."""

    backend = "numpy"
    traced = False  # the function sees symbols for arrays
    fixed = False  # no shape may depend on values
    differentiable = False
    device = None

    def __init__(self, name, kernels=True):
        self.name = name
        self.kernels = kernels

    def __repr__(self):
        return self.name

    def array(self, values):
        """A NumPy array as a raw array of this mode, with memory of its own."""
        return np.array(values)

    def numpy(self, raw):
        return np.asarray(raw)

    def arrays(self, inputs):
        return [self.array(values) for values in inputs]

    def wrap(self, fn, raws):
        """``fn`` as this mode runs it on arguments like ``raws``."""
        return fn

    def errors(self, eager):
        """The type of exception of a failed check of values, given the one that it has in eager mode."""
        return eager

    @contextlib.contextmanager
    def active(self):
        """Run on this mode's engine, and fail if it was another. ``kernel_calls`` then says what C did."""
        watched = Watched(native.loading.kernels)
        switched = mock.patch.object(native, "kernels", watched if self.kernels else None)
        pattern = Doubting(recipes._pattern) if self is NUMPY else recipes._pattern
        with (
            switched,
            mock.patch.object(native.loading, "kernels", watched),
            mock.patch.object(choose, "_natives", {}),
            mock.patch.object(recipes, "_pattern", pattern),
        ):
            if not self.traced and self.device is None:
                raw = self.array([1.0])
                assert choose.choose(backend_of(raw), [raw]).name == self.engine
            yield
        self.kernel_calls = watched.calls
        assert self.kernels or not watched.calls

    @property
    def engine(self):
        return "native" if self.kernels else "portable"

    def run(self, fn, inputs):
        """Call a function that returns a sequence of raw arrays. Inputs and results are lists of NumPy arrays."""
        with self.active():
            raws = self.arrays(inputs)
            return [self.numpy(raw) for raw in self.wrap(fn, raws)(*raws)]

    def run_with_gradients(self, fn, inputs):
        """The results, and for each float input the gradient of the float results' sum under ``weights``."""
        raise NotImplementedError(f"{self.name} has no gradients")


def weights(shape):
    """A weight for each result that depends on its position but not on the shape, so that padding changes none."""
    total = np.full(shape, 0.3)
    for axis, positions in enumerate(np.indices(shape)):
        total = total + positions * (0.7 + 0.9 * axis)
    return np.sin(total) + 0.25


class Torch(Mode):
    backend = "torch"
    differentiable = True

    def array(self, values):
        import torch

        values = np.array(values)
        name = values.dtype.name
        return torch.from_numpy(values.view(_BITS.get(name, name))).view(getattr(torch, name))

    def numpy(self, raw):
        import torch

        if not isinstance(raw, torch.Tensor):
            return np.asarray(raw)
        name = str(raw.dtype).removeprefix("torch.")
        if name in _BITS:
            return raw.detach().view(getattr(torch, _BITS[name])).numpy(force=True).view(numpy_dtype(name))
        return raw.numpy(force=True)

    def run_with_gradients(self, fn, inputs):
        import torch

        with self.active():
            raws = self.arrays(inputs)
            sources = [raw.requires_grad_() for raw in raws if torch.is_tensor(raw) and raw.is_floating_point()]
            results = self.wrap(fn, raws)(*raws)
            floats = [y for y in results if getattr(y, "requires_grad", False)]
            seeds = [torch.as_tensor(weights(tuple(y.shape))).to(y) for y in floats]
            gradients = torch.autograd.grad(floats, sources, seeds, materialize_grads=True)
            return [self.numpy(raw) for raw in results], [self.numpy(raw) for raw in gradients]


class TorchCompile(Torch):
    traced = True

    def wrap(self, fn, raws):
        import torch

        torch.compiler.reset()
        return torch.compile(fn, fullgraph=True, dynamic=True, backend="aot_eager")

    def errors(self, eager):
        return RuntimeError


class TorchCuda(Torch):
    """Everything is on the GPU, or with ``host_lengths``, everything but the integer vectors."""

    device = "cuda"

    def __init__(self, name, host_lengths=False):
        super().__init__(name)
        self.host_lengths = host_lengths

    def array(self, values):
        raw = super().array(values)
        return raw if self.host_lengths and raw.ndim == 1 and np.asarray(values).dtype.kind == "i" else raw.cuda()


class TorchInterpreted(Torch):
    """The Triton engine on a stand-in for a GPU. With ``host_lengths``, the integer vectors stay NumPy's."""

    device = "triton"
    engine = "triton"

    def __init__(self, name, host_lengths=False):
        super().__init__(name)
        self.host_lengths = host_lengths

    def array(self, values):
        values = np.array(values)
        return values if self.host_lengths and values.ndim == 1 and values.dtype.kind == "i" else super().array(values)

    @contextlib.contextmanager
    def active(self):
        """``launched`` then names the kernels that ran."""
        from tests.support.interpreter import interpreting

        with interpreting() as self.launched, super().active():
            raw = self.array([1.0])
            assert choose.choose(backend_of(raw), [raw]).name == self.engine
            yield


class TensorFlow(Mode):
    backend = "tf"
    differentiable = True

    def array(self, values):
        import tensorflow as tf

        return tf.constant(np.array(values))

    def numpy(self, raw):
        return np.asarray(raw.numpy() if hasattr(raw, "numpy") else raw)

    def run_with_gradients(self, fn, inputs):
        import tensorflow as tf

        with self.active():
            raws = self.arrays(inputs)
            sources = [raw for raw in raws if raw.dtype.is_floating]
            with tf.GradientTape() as tape:
                tape.watch(sources)
                results = self.wrap(fn, raws)(*raws)
            floats = [y for y in results if tf.is_tensor(y) and y.dtype.is_floating]
            seeds = [tf.constant(weights(tuple(y.shape)).astype(y.dtype.as_numpy_dtype)) for y in floats]
            gradients = tape.gradient(floats, sources, seeds, unconnected_gradients="zero")
            assert not any(isinstance(gradient, tf.IndexedSlices) for gradient in gradients)
            return [self.numpy(raw) for raw in results], [self.numpy(raw) for raw in gradients]


class TensorFlowFunction(TensorFlow):
    traced = True

    def signature(self, raws):
        import tensorflow as tf

        return [tf.TensorSpec([None] * raw.shape.rank, raw.dtype) for raw in raws]

    def wrap(self, fn, raws):
        import tensorflow as tf

        return tf.function(fn, input_signature=self.signature(raws), autograph=False)

    def errors(self, eager):
        import tensorflow as tf

        return tf.errors.InvalidArgumentError


class Jax(Mode):
    """Eager JAX with its default 32 bits, where ``array`` narrows as rfx does: an integer saturates."""

    backend = "jax"
    differentiable = True

    def __init__(self, name, kernels=True, x64=False):
        super().__init__(name, kernels)
        self.x64 = x64

    def array(self, values):
        import jax

        values = np.array(values)
        if values.dtype == np.int64 and not jax.enable_x64.value:
            values = values.clip(-(2**31), 2**31 - 1)
        return jax.device_put(values)

    @contextlib.contextmanager
    def active(self):
        import jax

        with jax.enable_x64(self.x64), super().active():
            yield

    def with_gradients(self, fn, *raws):
        """The results and the gradients. As one function, so that a mode can compile it in one piece."""
        import jax

        floats = [i for i, raw in enumerate(raws) if jax.numpy.issubdtype(raw.dtype, np.floating)]

        def forward(*sources):
            results = list(fn(*[dict(zip(floats, sources)).get(i, raw) for i, raw in enumerate(raws)]))
            return [y for y in results if jax.numpy.issubdtype(y.dtype, np.floating)], results

        outputs, backward, results = jax.vjp(forward, *[raws[i] for i in floats], has_aux=True)
        return results, backward([np.asarray(weights(y.shape), y.dtype) for y in outputs])

    def run_with_gradients(self, fn, inputs):
        with self.active():
            raws = self.arrays(inputs)
            found = self.wrap(functools.partial(self.with_gradients, fn), raws)(*raws)
            return [[self.numpy(raw) for raw in part] for part in found]


class JaxJit(Jax):
    traced = fixed = True

    def wrap(self, fn, raws):
        import jax

        return lambda *raws: jax.block_until_ready(jax.jit(fn, compiler_options=QUICK_XLA)(*raws))

    def errors(self, eager):
        import jax

        return jax.errors.JaxRuntimeError


NUMPY, TORCH, TF = Mode("numpy"), Torch("torch"), TensorFlow("tf")
BY_BACKEND = {"numpy": NUMPY, "torch": TORCH, "tf": TF}
EAGER = [
    NUMPY,
    Mode("numpy-portable", kernels=False),
    TORCH,
    Torch("torch-portable", kernels=False),
    TF,
    TensorFlow("tf-portable", kernels=False),
]
TRACED = [TorchCompile("torch-compile"), TensorFlowFunction("tf-function")]
CUDA = [TorchCuda("torch-cuda"), TorchCuda("torch-cuda-host-lengths", host_lengths=True)]
TRITON = [TorchInterpreted("torch-triton"), TorchInterpreted("torch-triton-host-lengths", host_lengths=True)]
MODES = EAGER + TRACED + CUDA + TRITON
# XLA compiles each eager op for each new shape, so these are not among the MODES, which every test may take.
JAX, JAX_JIT = Jax("jax"), JaxJit("jax-jit")
JAX_X64 = [Jax("jax-x64", x64=True), JaxJit("jax-jit-x64", x64=True)]


def marks(backend, device=None):
    return [
        *([getattr(pytest.mark, backend)] if backend in ("tf", "jax") else []),
        *([getattr(pytest.mark, device)] if device else []),
    ]


def params(modes):
    """Modes as pytest parameters, marked ``tf``, ``jax``, ``cuda`` and ``triton`` where they need one.

    Those that repeat a test at many times its cost are left to the slow tests.
    """
    slow = dict.fromkeys(["jax-x64", "jax-jit-x64", "tf-xla", "torch-triton-host-lengths"], [pytest.mark.slow])
    slow["torch-compile"] = [pytest.mark.dynamo]
    return [pytest.param(m, id=m.name, marks=marks(m.backend, m.device) + slow.get(m.name, [])) for m in modes]
