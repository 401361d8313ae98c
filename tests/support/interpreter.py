"""A stand-in for a GPU: every torch array counts as being on a device, and Triton's interpreter runs the kernels.

NumPy's arrays are the host's. The stand-in is stricter than a device: a load or store outside a kernel's arrays fails,
as do two stores to one item in a launch, and an item of a result that no store reaches.
"""

import contextlib
import functools
import inspect
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from rfx_torch import _triton
from rfx_torch._backend import TorchBackend
from rfx_torch._triton import engine, launch

_BUILDER = interpreter.interpreter_builder


@functools.cache
def _rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _as_bools(mask):
    """The interpreter may hold a mask as integers, which the loads and stores of Triton 3.9 refuse."""
    return interpreter.TensorHandle(mask.data.astype(bool), tl.int1)


class _Memory:
    """The arrays of one launch. The first is the result."""

    def __init__(self, arrays):
        arrays = [raw for raw in arrays if raw is not None]
        assert all(raw.is_contiguous() for raw in arrays)
        self.ranges = [(raw.data_ptr(), raw.data_ptr() + raw.nbytes) for raw in arrays]
        self.items, self.stored, self.failed = arrays[0].numel(), [], []

    def reached(self, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            low, high = addresses.min(), addresses.max()
            assert any(start <= low and high < end for start, end in self.ranges), "outside the arrays"
        return addresses

    def load(self, pointers, mask, *rest):
        self.reached(pointers, mask)
        return type(_BUILDER).create_masked_load(_BUILDER, pointers, _as_bools(mask), *rest)

    def store(self, pointers, values, mask, *rest):
        self.stored.append(self.reached(pointers, mask))
        return type(_BUILDER).create_masked_store(_BUILDER, pointers, values, _as_bools(mask), *rest)

    def add(self, op, pointers, values, mask, *rest):
        self.reached(pointers, mask)
        return type(_BUILDER).create_atomic_rmw(_BUILDER, op, pointers, values, _as_bools(mask), *rest)

    def device_assert(self, condition, message):
        if not condition.handle.data.all():
            self.failed.append(message)

    def check_stores(self):
        if self.stored:
            stored, (start, end) = np.concatenate(self.stored), self.ranges[0]
            assert len(np.unique(stored)) == len(stored), "an item is stored twice"
            assert ((start <= stored) & (stored < end)).sum() == self.items, "an item is not stored"


def _cast(source, dtype):
    """The interpreter cuts digits off on the way to bfloat16, where a device rounds."""
    if dtype.scalar == tl.bfloat16:
        rounded = torch.from_numpy(source.data.copy()).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(rounded.numpy(), tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16:
        return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return type(_BUILDER).cast_impl(_BUILDER, source, dtype)


def _argument(value, annotation):
    if annotation is tl.int64:  # the interpreter would choose a type by the value
        assert type(value) is int
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.int64), tl.int64), tl.int64)
    return value if annotation is tl.constexpr else interpreter._implicit_cvt(value)


def interpret(kernel, programs, arrays, numbers, constants):
    """Run a kernel. As with torch's checks on the CPU, a failed assertion is a RuntimeError."""
    function, memory = kernel.function.fn, _Memory(arrays)
    parameters = inspect.signature(function).parameters.values()
    given = zip([*kernel.typed(arrays), *numbers, *constants], parameters, strict=True)
    arguments = [_argument(value, parameter.annotation) for value, parameter in given]
    hooks = {"create_masked_load": memory.load, "create_masked_store": memory.store, "create_atomic_rmw": memory.add}
    with contextlib.ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(mock.patch.dict(vars(_BUILDER), hooks, cast_impl=_cast))
        for seen_by in (function, tl.sum.fn):  # what TRITON_INTERPRET=1 does, but not for the whole process
            stack.callback(interpreter._patch_lang(seen_by).restore)
        # Triton 3.6 does this in a way that NumPy has dropped.
        stack.enter_context(mock.patch.object(tl.tensor, "__index__", lambda self: self.handle.data.item()))
        stack.enter_context(mock.patch.object(tl, "device_assert", memory.device_assert))
        stack.enter_context(
            mock.patch.object(triton.JITFunction, "__call__", lambda self, *a, **k: _rewritten(self.fn)(*a, **k))
        )
        _BUILDER.set_grid_dim(programs, 1, 1)
        for program in range(programs):
            _BUILDER.set_grid_idx(program, 0, 0)
            _rewritten(function)(*arguments)
    if memory.failed:
        assert kernel.function.debug, "a device would drop this assertion"
        raise RuntimeError(memory.failed[0])
    memory.check_stores()


@contextlib.contextmanager
def on_a_device():
    """Make rfx take torch's arrays for those of a CUDA device."""
    lends = TorchBackend._lends
    backend = {
        "on_device": lambda self, raw: True,
        "view": lambda self, raw: None,
        "lend": lambda self, raw: None,
        "_lends": lambda self, arrays: not any(map(torch.is_tensor, arrays)) and lends(self, arrays),
    }
    with mock.patch.multiple(TorchBackend, **backend), mock.patch.object(_triton, "current_device", lambda like: 0):
        yield


@contextlib.contextmanager
def interpreting(run=interpret):
    """Run the Triton engine on the stand-in. Gives a list of the names of the kernels that have been launched."""
    launched = []

    def call(kernel, device, programs, arrays, numbers, *constants):
        assert programs > 0
        launched.append(kernel.function.__name__)
        run(kernel, programs, arrays, numbers, constants)

    with (
        on_a_device(),
        mock.patch.multiple(_triton, _engine=engine.Triton, _failure=None),
        mock.patch.object(launch, "current_stream", lambda device: 0),
        mock.patch.object(launch.Kernel, "__call__", call),
    ):
        yield launched
