"""The backend protocol on PyTorch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true, statically_known_true

from rfx._frameworks import (
    KINDS,
    Array,
    Backend,
    Number,
    Raw,
    Saved,
    Size,
    native,
    numpy_dtype,
    older,
    product,
    verdicts,
)

from . import _hooks, _triton, _watching
from ._autograd import Cumsum, apply_linear, apply_nonlinear, loses_digits
from ._hooks import dispatch_modes, forward_mode, has_storage, jit_tracing, transformed

_DTYPES = {name: getattr(torch, name) for name in KINDS}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NOT_IN_NUMPY = {"bfloat16": "int16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}
_IN_NUMPY = {dtype for name, dtype in _DTYPES.items() if name not in _NOT_IN_NUMPY}
_FROM_NUMPY = {np.dtype(name) for name in _DTYPES if name not in _NOT_IN_NUMPY}
# torch can store these but hardly move them, so they travel as integers of the same width.
_STORAGE_ONLY = (torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2)
_NARROW_FLOATS = (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name)
    for name in "add sub mul truediv mod pow neg abs lt le gt ge eq ne and_ or_ xor invert".split()
}
_FUNCTIONS |= {"exp": torch.exp, "log": torch.log, "minimum": torch.minimum, "maximum": torch.maximum}
_FUNCTIONS["floordiv"] = lambda a, b: torch.div(a, b, rounding_mode="floor")  # unlike //, this has a gradient
_LONG_LINE = 4096  # elements; from here on, a slice per line costs less than an index per row
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_EXCHANGES = type(getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)).__name__ == "PyCapsule"
_ONE_QUEUE = ("cpu", "mps", "meta")  # these devices have no streams and capture no graphs
_FEWEST_KEPT, _MOST_KEPT = 1 << 16, (1 << 20) - 1  # of the numbers that stay on a device
_MAPPED_BYTES = 1 << 25  # malloc takes more than this from the system


def _sparing_minus_one(function: Callable[..., Raw], factor: int) -> Callable[..., Raw]:
    """``function(a, b)``, which is ``a * factor`` for the divisor -1."""

    def divide(a: Raw, b: Any) -> Raw:
        if a.dtype not in (torch.int32, torch.int64):
            return function(a, b)
        if not isinstance(b, torch.Tensor):
            return a * factor if b == -1 else function(a, b)
        return torch.where(b == -1, a * factor, function(a, torch.where(b == -1, 1, b)))

    return divide


if older(torch.__version__, "2.10"):  # there the least integer, divided by -1, ends the process
    _FUNCTIONS["floordiv"] = _sparing_minus_one(_FUNCTIONS["floordiv"], -1)
    _FUNCTIONS["mod"] = _sparing_minus_one(operator.mod, 0)


def is_compiling() -> bool:
    """Whether this thread compiles or exports. torch's own function of this name is true if any thread does."""
    return is_dynamo_compiling() or (torch.compiler.is_compiling() and _hooks.recording_graph())


def _is_exporting() -> bool:
    return is_exporting() and is_compiling()


def _for_inductor(raw: Raw) -> bool:
    """On the CPU, some of its loops add one value after the other."""
    return is_dynamo_compiling() and raw.is_cpu


def _jit_refused() -> RuntimeError:
    return RuntimeError("torch.jit.trace would record this batch's lengths as constants. Use torch.export.")


def _as_literal(message: str) -> str:
    """inductor pastes a message between the quotes of a C++ string, and that code into a Python string."""
    printable = message if message.isprintable() else repr(message)
    return printable.replace("\\", "%5C").replace('"', "%22").replace("''", "'%27")


@torch.library.custom_op("rfx::all_batches", mutates_args=())
def _all_batches(condition: torch.Tensor) -> torch.Tensor:
    """``all``, over the axes of vmap too. It is an op because torch.compile cannot trace the unwrapping."""
    return condition.all()


_all_batches.register_fake(lambda condition: condition.new_empty(()))
_all_batches.register_vmap(lambda info, axes, condition: (_hooks.of_all_batches(condition).all(), None))


def _device(like: Raw) -> Any:
    return "cpu" if like is None else like.device


def _copies_aside(raw: Raw, device: Any) -> bool:
    """Whether an upload may return before it is done. CUDA first copies ordinary memory aside, and keeps pinned memory
    alive. Other devices, such as Apple's, would read memory that has been freed."""
    return raw.is_cpu and torch.device(device).type == "cuda"


def _scalar(value: Any, like: Raw) -> Raw:
    """A number as an operand beside ``like``. Making one is a launch, so it is kept where that is safe."""
    if isinstance(value, torch.Tensor):
        return value
    queue = None if TORCH.tracing() or isinstance(value, torch.SymInt) else TORCH._queue(like)
    if queue is None:
        return TORCH.full((), value, _NAMES[like.dtype], like)
    return _kept_scalar(0 if value is None else value, like.dtype, like.device, queue, repr(value))


@functools.lru_cache(256)
def _kept_scalar(value: Number, dtype: torch.dtype, device: torch.device, queue: Any, spelling: str) -> Raw:
    """The spelling tells 0.0 from -0.0."""
    with torch.inference_mode(False):  # or no backward pass could save it
        return torch.full((), value, dtype=dtype, device=device)


@functools.lru_cache(16)
def _kept_numbers(count: int, device: torch.device, queue: Any) -> Raw:
    """0, 1, 2, ... A view of these takes no launch."""
    with torch.inference_mode(False):
        return torch.arange(count, device=device)


def _cat(raws: Sequence[Raw], axis: int = 0, out: Raw = None) -> Raw:
    """On the CPU, autocast refuses to join narrow floats other than its own."""
    if out is not None:
        return torch.cat(list(raws), axis, out=out)
    if raws[0].dtype in _NARROW_FLOATS and torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):
            return torch.cat(list(raws), axis)
    return torch.cat(list(raws), axis)


def _savable(raw: Raw) -> Raw:
    """A plan's array from inference mode cannot be saved for a backward pass."""
    return raw.clone() if not is_dynamo_compiling() and raw.is_inference() and is_grad_enabled() else raw


def _with_identity(raw: Raw, axis: int, identity: Number) -> Raw:
    """The array with one more entry along the axis, unless that is known not to be empty."""
    if guard_or_false(raw.shape[axis] > 0):
        return raw
    return _cat([raw, raw.new_full([*raw.shape[:axis], 1, *raw.shape[axis + 1 :]], identity)], axis)


def _order_by_unstable_sorts(raw: Raw, descending: bool) -> Raw:
    """ONNX has no stable sort, and no place for NaN. The first sort numbers the distinct values."""
    nan, width = raw != raw, raw.shape[1]
    values, found = (torch.where(nan, 0, raw) if raw.is_floating_point() else raw.long()).sort(1, descending)
    before = (torch.arange(width, device=raw.device) - 1).clamp(min=0)  # roll would ask whether the width is 0
    ranks = (values != values.index_select(1, before)).long().cumsum(1)
    ranks = torch.where(nan.gather(1, found), -1 if descending else width + 1, ranks)
    return found.gather(1, (ranks * width + found).argsort(1))


class TorchBackend(Backend):
    name = "torch"
    _openmp = torch.backends.openmp.is_available()
    _exchanges = _EXCHANGES

    def owns(self, raw: object) -> bool:
        return isinstance(raw, torch.Tensor)

    def shape(self, raw: Raw) -> tuple[Size, ...]:
        if raw.is_nested or raw.layout is not torch.strided:
            raise TypeError("A Tensor needs a dense array. Use rfx_torch.from_nested, or the array's to_dense().")
        return tuple(raw.shape)

    def dtype(self, raw: Raw) -> str:
        return _NAMES.get(raw.dtype) or str(raw.dtype).removeprefix("torch.")

    def view(self, raw: Raw) -> Array | None:
        if self.tracing() or type(raw) not in _PLAIN or not raw.is_cpu:
            return None
        try:
            raw = raw.detach() if raw.requires_grad else raw
            return (raw if raw.dtype in _IN_NUMPY else raw.view(_INTEGERS[raw.element_size()])).numpy()
        except RuntimeError:  # a lazy conjugate or negation, or a batch of gradients without memory of its own
            return None

    def lend(self, raw: Raw) -> Raw | None:
        if type(raw) not in _PLAIN or not raw.is_cpu or raw.is_neg() or raw.is_conj() or not has_storage(raw):
            return None
        if forward_mode() and _is_dual(raw):
            return None
        return raw if _EXCHANGES else self.view(raw)

    def to_numpy(self, raw: Raw) -> Array:
        name = self.dtype(raw)
        if name in _NOT_IN_NUMPY:
            return raw.detach().view(_INTEGERS[raw.element_size()]).numpy(force=True).view(numpy_dtype(name))
        return raw.numpy(force=True)

    def convert(self, raw: Raw, like: Raw) -> Raw:
        if type(raw) is np.ndarray or not isinstance(raw, torch.Tensor):
            raw = torch.as_tensor(raw) if is_dynamo_compiling() else self._from_numpy(np.asarray(raw))
        return raw if like is None or not raw.is_cpu else self.to_device(raw, like.device)

    def _from_numpy(self, array: Array) -> Raw:
        if not array.flags.carray:
            if not array.flags.writeable or any(stride < 0 or stride % array.itemsize for stride in array.strides):
                array = array.copy()  # torch has no such views
        if array.dtype in _FROM_NUMPY:
            return torch.from_numpy(array)
        if array.dtype.name not in _DTYPES:
            raise TypeError(f"torch cannot hold values of dtype {array.dtype}. Keep them on NumPy.")
        return self.adopt(array.view(_NOT_IN_NUMPY.get(array.dtype.name, array.dtype.name)), array.dtype.name)

    def full(self, shape: Sequence[Size], value: Number | None, dtype: str, like: Raw) -> Raw:
        return torch.full(
            tuple(shape), 0 if value is None else value, dtype=getattr(torch, dtype), device=_device(like)
        )

    def arange(self, size: Size, like: Raw) -> Raw:
        return torch.arange(size, device=_device(like))

    def cast(self, raw: Raw, dtype: str) -> Raw:
        return raw if raw.dtype is _DTYPES[dtype] else raw.to(_DTYPES[dtype])

    def reshape(self, raw: Raw, shape: Sequence[Size]) -> Raw:
        return raw.reshape(*shape) if shape else raw.reshape(())

    def transpose(self, raw: Raw, order: Sequence[int]) -> Raw:
        return raw.permute(tuple(order))

    def broadcast_to(self, raw: Raw, shape: Sequence[Size]) -> Raw:
        if raw.requires_grad and _for_inductor(raw):  # its gradient is a sum
            pairs = zip(shape, [1] * (len(shape) - raw.ndim) + list(raw.shape))
            if loses_digits(raw, product([size for size, own in pairs if statically_known_true(own == 1)])):
                return raw.double().expand(tuple(shape)).float()
        return raw.expand(tuple(shape))

    def narrow(self, raw: Raw, axis: int, size: Size) -> Raw:
        return raw.narrow(axis, 0, size)

    def concat(self, raws: Sequence[Raw]) -> Raw:
        return _cat(raws)

    def elementwise(self, op: str, *operands: Raw) -> Raw:
        if len(operands) == 1:
            return _FUNCTIONS[op](operands[0])
        a, b = operands
        if not isinstance(a, torch.Tensor):
            a = _scalar(a, b)
        elif not isinstance(b, torch.Tensor):
            if op in ("minimum", "maximum") and not a.is_floating_point():
                return a.clamp(max=b) if op == "minimum" else a.clamp(min=b)
            if op in ("minimum", "maximum") or a.element_size() == 2:  # torch would not round a number to 16 bits
                b = _scalar(b, a)
        result = _FUNCTIONS[op](a, b)
        return result.to(a.dtype) if op == "pow" else result  # autocast widens it

    def clamp(self, raw: Raw, low: Number | None, high: Number | None) -> Raw:
        return raw.clamp(low, high)

    def where(self, condition: Raw, a: Raw, b: Raw) -> Raw:
        like, condition = a if isinstance(a, torch.Tensor) else b, _savable(condition)
        if like.dtype in _STORAGE_ONLY:
            a, b = [_scalar(x, like).view(_INTEGERS[like.element_size()]) for x in (a, b)]
            return torch.where(condition, a, b).view(like.dtype)
        if like.dtype == torch.bool and _is_exporting():  # onnxruntime cannot choose between bools
            return (condition & _scalar(a, like)) | (~condition & _scalar(b, like))
        return torch.where(condition, _scalar(a, like), _scalar(b, like))

    def reduce(self, op: str, raw: Raw, axis: int, identity: Number) -> Raw:
        if op == "sum" and _for_inductor(raw) and loses_digits(raw, raw.shape[axis]):
            return raw.sum(axis, dtype=torch.float64).float()
        if op == "sum":
            return raw.sum(axis, dtype=raw.dtype)
        raw = _with_identity(raw, axis, identity)
        return raw.argmax(axis) if op == "argmax" else raw.amax(axis) if op == "max" else raw.amin(axis)

    def cumsum(self, raw: Raw, axis: int) -> Raw:
        if raw.requires_grad and is_dynamo_compiling() and not transformed():
            return Cumsum.apply(raw, axis)
        return raw.cumsum(axis)

    def argsort(self, raw: Raw) -> Raw:
        if _is_exporting():  # ONNX has no stable sort, so make the keys distinct
            return (raw * raw.shape[0] + self.arange(raw.shape[0], raw)).argsort()
        return raw.argsort(stable=True)

    def function(self, name: str, raw: Raw) -> Raw:
        return getattr(torch, name)(raw)

    def matmul(self, a: Raw, b: Raw) -> Raw:
        return torch.bmm(a, b) if a.is_cpu or a.is_floating_point() or a.is_complex() else super().matmul(a, b)

    def order(self, raw: Raw, k: Size, descending: bool) -> Raw:
        if _is_exporting():
            return _order_by_unstable_sorts(raw, descending)[:, :k]
        # Under vmap, torch 2.8 cannot view a float as an integer.
        if raw.dtype is not torch.float32 or transformed() or statically_known_true(k == raw.shape[1]):
            return raw.sort(dim=1, descending=descending, stable=True).indices[:, :k]
        # topk takes a fraction of the time of a sort, but breaks ties as it likes. So it gets distinct integers.
        bits = raw.view(torch.int32)
        size = bits & 0x7FFFFFFF
        keys = torch.where(size > 0x7F800000, 0x7FFFFFFF, torch.where(bits < 0, -size, size)).long()
        return (keys * (2**32 if descending else -(2**32)) - self.arange(raw.shape[1], raw)).topk(k).indices

    def nonzero(self, raw: Raw) -> Raw:
        return raw.nonzero()[:, 0]

    def take_rows(self, rows: Raw, index: Raw, holes: bool, fill: Number | None) -> Raw:
        if rows.dtype in _STORAGE_ONLY:
            bits = _INTEGERS[rows.element_size()]
            taken = self.take_rows(rows.view(bits), index, holes, None).view(rows.dtype)
            return taken if fill is None or not holes else self.where(index[:, None] >= 0, taken, fill)
        if not holes:
            # An index made in inference mode cannot be saved for a backward pass.
            return rows.index_select(0, index.clone() if rows.requires_grad else index)
        if is_dynamo_compiling() and not _gradient_hidden():
            if rows.is_cpu:  # this makes inductor store the index, and not work it out again for every few columns
                index = index.clamp(min=-1).as_strided(index.shape, [1])
            if fill is None and rows.is_floating_point() and not (rows.requires_grad or self.decide(rows.numel() == 0)):
                # A masked load needs no spare row, so it fuses with what makes the rows. Its gradient does not compile.
                return _hooks.masked_index(rows, index[:, None] >= 0, [index, None], 0)
        on_host = self._eager_on_host(rows)
        if not on_host and self._takes_adjoints() and not self.records_gradient(rows):  # here -1 is the last row
            if len(rows) <= 2 * len(index):  # a copy of the rows costs no more than a pass over the result
                return _cat([rows, _scalar(fill, rows).expand(1, rows.shape[1])])[index]
            return self.where(index[:, None] >= 0, rows[index], fill)
        taken = _with_identity(rows, 0, 0).index_select(0, index.clamp(min=0))
        if not on_host:
            return self.where(index[:, None] >= 0, taken, fill)
        return taken.index_fill_(0, self.nonzero(index < 0), 0 if fill is None else fill)

    def _eager_on_host(self, raw: Raw) -> bool:
        """Whether reading an index is free, and passes over memory are not fused."""
        return not self.tracing() and self.lend(raw) is not None and raw.dtype not in _STORAGE_ONLY

    def spread_rows(self, rows: Raw, index: Raw, fill: Number | None) -> Raw:
        if not self._eager_on_host(rows):
            return self.take_rows(rows, index, True, fill)
        rows = _cat([rows.new_full((1, rows.shape[1]), 0 if fill is None else fill), rows])
        return torch.index_select(rows, 0, index + 1, out=self._memory_for(len(index), rows))

    def _memory_for(self, count: int, rows: Raw) -> Raw | None:
        """NumPy asks for huge pages and torch does not, so a very large result of torch's is bound by page faults."""
        if count * rows.shape[1] * rows.itemsize <= _MAPPED_BYTES or self.records_gradient(rows):
            return None
        return torch.from_numpy(np.empty((count, rows.shape[1] * rows.itemsize), np.uint8)).view(rows.dtype)

    def pad_lines(self, rows: Raw, counts: Raw, width: Size, fill: Number | None) -> Raw | None:
        if not self._eager_on_host(rows) or not len(counts) or width * rows.shape[1] < _LONG_LINE:
            return None
        blank = rows.new_full((width, rows.shape[1]), 0 if fill is None else fill)
        parts = [part for line in rows.split(counts.tolist()) for part in (line, blank[line.shape[0] :])]
        return _cat(parts, out=self._memory_for(len(counts) * width, rows))

    def scatter_rows(self, op: str, rows: Raw, index: Raw, size: Size, identity: Number) -> Raw:
        result, index = rows.new_full((size, rows.shape[1]), identity), _savable(index)
        if op == "sum" and rows.dtype == torch.float32 and not self.on_device(rows):  # it adds one row after the other
            return result.double().index_add(0, index, rows.double()).float()
        if op == "sum":
            return result.index_add(0, index, rows)
        return result.scatter_reduce(0, index[:, None].expand(rows.shape), rows, "amax" if op == "max" else "amin")

    def _sum_rows(self, rows: Raw, index: Raw, size: Size, most: Size) -> Raw:
        if rows.is_cpu or not loses_digits(rows, most):  # on the CPU, `scatter_rows` adds widely anyway
            return self.scatter_rows("sum", rows, index, size, 0)
        return self.scatter_rows("sum", rows.double(), index, size, 0).float()

    def _take_often(self, rows: Raw, index: Raw, holes: bool, fill: Number | None, most: Size) -> Raw:
        if not loses_digits(rows, most):
            return self.take_rows(rows, index, holes, fill)
        return self.take_rows(rows.double(), index, holes, fill).float()

    def device(self, raw: Raw) -> str:
        return str(raw.device)

    def on_device(self, raw: Raw) -> bool:
        return not raw.is_cpu

    def to_device(self, raw: Raw, device: Any) -> Raw:
        if _copies_aside(raw, device) and not self.tracing() and raw.is_pinned():
            raw = torch.empty_like(raw, pin_memory=True).copy_(raw)  # it is read later, when its owner may use it again
        return self._send(raw, device)

    def _send(self, raw: Raw, device: Any) -> Raw:
        if raw.dtype in (torch.float64, torch.complex128) and str(device).startswith("mps"):
            raise TypeError(
                f"to: Apple's GPUs have no {self.dtype(raw)}. Python's floats become float64 in collate and from_list. "
                "Give float32 arrays, or use rfx.cast(x, 'float32') before the move."
            )
        return raw.to(device, non_blocking=_copies_aside(raw, device))

    def pin_memory(self, raw: Raw) -> Raw:
        return raw.contiguous().pin_memory() if raw.is_cpu else raw

    def tracing(self) -> bool:
        if is_dynamo_compiling():
            return True
        if jit_tracing():
            raise _jit_refused()
        return transformed() or dispatch_modes() > 0

    def size(self, raw: Raw) -> Size:
        size = raw.item()
        if is_compiling():
            _hooks.check(size >= 0)
        return size

    def fixed_shapes(self, raw: Raw) -> str | None:
        if is_compiling():
            return None
        raw = _hooks.unwrapped(raw)
        if raw is None:
            return "vmap"
        if raw.is_cuda and torch.cuda.is_current_stream_capturing():
            return "a CUDA graph"
        return "the meta device" if raw.is_meta else None

    def decide(self, condition: Any) -> bool | None:
        if not is_dynamo_compiling() and type(condition) is bool:
            return condition
        return True if guard_or_false(condition) else None if guard_or_true(condition) else False

    def check(self, condition: Any, message: str) -> None:
        if not isinstance(condition, torch.Tensor):
            _hooks.check(condition)
        elif is_compiling():
            every = _all_batches(condition) if _hooks.transformed() else condition  # vmap has no rule for an assert
            _hooks.assert_async(every.all() if every.ndim else every, _as_literal(message))
        else:
            every = _hooks.of_all_batches(condition)
            _hooks.assert_async(every.all() if every.ndim else every, message)
        if not is_dynamo_compiling() and _is_exporting() and verdicts.enabled:  # it may go to ONNX, which has no assert
            if not isinstance(condition, torch.Tensor):
                condition = torch.scalar_tensor(condition, dtype=torch.bool)
            verdicts.defer(self, ~condition.all())

    def at_most(self, counts: Raw, limit: Size) -> Raw:
        if not _is_exporting():
            return counts
        return counts + counts.new_zeros(1).index_select(0, (counts > limit).sum()[None])  # ONNX does check an index

    def gradients_enabled(self) -> bool:
        return is_grad_enabled()

    def records_gradient(self, raw: Raw) -> bool:
        if raw.requires_grad and is_grad_enabled():
            return True
        if transformed():  # a batched array shows no gradient or tangent, and no_grad does not stop the forward mode
            return raw.is_floating_point() and (is_grad_enabled() or is_dynamo_compiling() or forward_mode())
        if is_dynamo_compiling() or (dispatch_modes() and _is_exporting()):  # an export may be differentiated later
            return is_exporting() and is_grad_enabled() and raw.is_floating_point()
        return forward_mode() and _is_dual(raw)

    def stop_gradient(self, raw: Raw) -> Raw:
        return raw.detach()

    def linear(self, raw: Raw, forward: Callable[[Raw], Raw], adjoint: Callable[[Raw], Raw]) -> Raw:
        return apply_linear(raw, forward, adjoint)

    def adopt(self, array: Array, dtype: str) -> Raw:
        raw = torch.from_numpy(array)
        return raw if _NAMES[raw.dtype] == dtype else raw.view(getattr(torch, dtype))

    def threads(self) -> int:
        return torch.get_num_threads()

    def _lends(self, arrays: Sequence[Raw]) -> bool:
        if is_dynamo_compiling() or transformed() or dispatch_modes():
            return False  # `tracing`, written out, since every call comes here
        if jit_tracing():
            raise _jit_refused()
        if forward_mode() and any([_is_dual(raw) for raw in arrays]):
            return False
        kernels = native.kernels
        return kernels.readable(arrays, _PLAIN) if _EXCHANGES and kernels is not None else super()._lends(arrays)

    def _queue(self, like: Raw) -> Any:
        if not self._takes_adjoints() or type(like) not in _PLAIN:
            return None
        device = like.device
        if device.type != "cuda":
            return device if device.type in _ONE_QUEUE else None
        if torch.cuda.is_current_stream_capturing():
            return None
        return device, torch.accelerator.current_stream(device).stream_id  # a Stream compares only with its kind

    def _capturing(self, like: Raw) -> bool:
        return like is not None and self.on_device(like) and self.fixed_shapes(like) == "a CUDA graph"

    def _compiling(self) -> bool:
        return is_dynamo_compiling() or _hooks.recording_graph()

    def _values(self, raw: Raw) -> Array | None:
        if self._compiling() or self.fixed_shapes(raw) is not None:
            return None
        with _hooks.outside_transforms():
            return self.to_numpy(_hooks.unwrapped(raw))

    def _refusing_statistics(self, why: str) -> AbstractContextManager[Any]:
        return _watching.StatisticsRefused(why)

    def _refusing_sharding(self, why: str) -> AbstractContextManager[Any]:
        return _watching.sharding_refused(why)

    def _device_engine(self, like: Raw, arrays: Sequence[Raw]) -> Any:
        return _triton.engine_for(self, like, arrays)

    def _trace(self) -> Any:
        return _hooks.fake_mode()

    def _copy(self, raw: Raw) -> Raw:
        return raw.clone(memory_format=torch.contiguous_format)

    def _multiples(self, count: Size, step: Size, like: Raw) -> Raw:
        if not self._takes_adjoints() or step <= 0:
            return super()._multiples(count, step, like)
        queue, end = None if like is None or self.tracing() else self._queue(like), count * step
        if queue is None or end > _MOST_KEPT:
            return torch.arange(0, end, step, device=_device(like))
        return _kept_numbers(max(_FEWEST_KEPT, 1 << end.bit_length()), like.device, queue)[:end:step]

    def _numbers(self, count: Size, like: Raw) -> Raw:
        return self._multiples(count, 1, like) if self._takes_adjoints() else self.arange(count, like)

    def _constant(self, value: Number | None, raw: Raw) -> Raw:
        return _scalar(value, raw)

    def _finite(self, raw: Raw) -> Raw:
        return raw.nan_to_num(0.0, 0.0, 0.0) if self._takes_adjoints() else super()._finite(raw)

    def _divided(self, raw: Raw, counts: Raw) -> Raw:
        return super()._divided(raw, counts) if raw.requires_grad else raw / counts  # they may be from inference mode

    def _put_rows(self, rows: Raw, index: Raw, size: Size, fill: Number | None) -> Raw | None:
        if not self._takes_adjoints() or rows.dtype in _STORAGE_ONLY or self.records_gradient(rows):
            return None
        return rows.new_full((size, rows.shape[1]), 0 if fill is None else fill).index_put_((index,), rows)

    def _split(self, raw: Raw, axis: int, sizes: Sequence[int]) -> Sequence[Raw]:
        return raw.split_with_sizes(list(sizes), axis)

    def _split_apart(self, raw: Raw, axis: int, sizes: Sequence[int]) -> Sequence[Raw]:
        # Autograd refuses writes to the views of a plain split, and vmap has no rule for the other kind.
        if self.tracing():
            return [part.clone() for part in self._split(raw, axis, sizes)]
        return raw.unsafe_split_with_sizes(list(sizes), axis)

    def _concat_along(self, raws: Sequence[Raw], axis: int) -> Raw:
        return _cat(raws, axis)

    def _multiplies_into(self, dtype: str) -> bool:
        return dtype in ("float32", "float64") and self._takes_adjoints() and not torch.is_autocast_enabled("cpu")

    def _matmul_into(self, a: Raw, b: Raw, result: Raw) -> None:
        torch.bmm(a, b, out=result)

    def _takes_adjoints(self, sums: bool = False) -> bool:
        # A mode that only watches, as one that counts does, must not change what a checkpoint saves.
        return not (is_dynamo_compiling() or transformed() or forward_mode() or _hooks.recording_graph())

    def _nonlinear(
        self, raws: Sequence[Raw], forward: Callable[..., Raw], adjoint: Callable[..., Sequence[Raw]], saves: Saved
    ) -> Raw:
        return apply_nonlinear(forward, adjoint, saves, *raws)


def _is_dual(raw: Raw) -> bool:
    """Whether the array carries a tangent. The forward mode is on for all threads, or for none."""
    return isinstance(raw, torch.Tensor) and torch.autograd.forward_ad.unpack_dual(raw).tangent is not None


def _gradient_hidden() -> bool:
    return transformed() or _is_exporting()


TORCH = TorchBackend()
