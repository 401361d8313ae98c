"""Computing on torch's arrays, and moving them between devices."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from rfx._frameworks import Array, Backend, Number, Raw, Size, numpy_dtype, older, product

from .. import _hooks
from .._autograd import Cumsum, loses_digits
from .._hooks import transformed
from .constants import device_of, scalar
from .dtypes import DTYPES, FROM_NUMPY, INTEGERS, NAMES, NARROW_FLOATS, NOT_IN_NUMPY, PLAIN, STORAGE_ONLY
from .tracing import exporting
from .transfers import moved

_STRIDED = torch.strided
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name)
    for name in "add sub mul truediv mod pow neg abs lt le gt ge eq ne and_ or_ xor invert".split()
}
_FUNCTIONS |= {"exp": torch.exp, "log": torch.log, "minimum": torch.minimum, "maximum": torch.maximum}
_FUNCTIONS["floordiv"] = lambda a, b: torch.div(a, b, rounding_mode="floor")  # unlike //, this has a gradient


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


def _for_inductor(raw: Raw) -> bool:
    """On the CPU, some of its loops add one value after the other."""
    return is_dynamo_compiling() and raw.is_cpu


def cat(raws: Sequence[Raw], axis: int = 0, out: Raw = None) -> Raw:
    """On the CPU, autocast refuses to join narrow floats other than its own."""
    if out is not None:
        return torch.cat(list(raws), axis, out=out)
    if raws[0].dtype in NARROW_FLOATS and torch.is_autocast_enabled("cpu"):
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
    return cat([raw, raw.new_full([*raw.shape[:axis], 1, *raw.shape[axis + 1 :]], identity)], axis)


def _gradient_hidden() -> bool:
    return transformed() or exporting()


class TorchArrays(Backend):
    def owns(self, raw: object) -> bool:
        return isinstance(raw, torch.Tensor)

    def shape(self, raw: Raw) -> tuple[Size, ...]:
        if raw.is_nested or raw.layout is not _STRIDED:
            raise TypeError("A Tensor needs a dense array. Use rfx_torch.from_nested, or the array's to_dense().")
        if type(raw) not in PLAIN and hasattr(raw, "device_mesh"):
            raise TypeError(
                "A Tensor cannot hold a DTensor, which does not mix with masks and indices of one rank. Pass its "
                "to_local() with this rank's lengths if it is sharded over the batch, and else its full_tensor()."
            )
        return tuple(raw.shape)

    def dtype(self, raw: Raw) -> str:
        return NAMES.get(raw.dtype) or str(raw.dtype).removeprefix("torch.")

    def to_numpy(self, raw: Raw) -> Array:
        name = self.dtype(raw)
        if name in NOT_IN_NUMPY:
            return raw.detach().view(INTEGERS[raw.element_size()]).numpy(force=True).view(numpy_dtype(name))
        return raw.numpy(force=True)

    def convert(self, raw: Raw, like: Raw) -> Raw:
        if type(raw) is np.ndarray or not isinstance(raw, torch.Tensor):
            raw = torch.as_tensor(raw) if is_dynamo_compiling() else self._from_numpy(np.asarray(raw))
        return raw if like is None or not raw.is_cpu else self.to_device(raw, like.device)

    def _from_numpy(self, array: Array) -> Raw:
        if not array.flags.carray:
            if not array.flags.writeable or any(stride < 0 or stride % array.itemsize for stride in array.strides):
                array = array.copy()  # torch has no such views
        if array.dtype in FROM_NUMPY:
            return torch.from_numpy(array)
        if array.dtype.name not in DTYPES:
            raise TypeError(f"torch cannot hold values of dtype {array.dtype}. Keep them on NumPy.")
        return self.adopt(array.view(NOT_IN_NUMPY.get(array.dtype.name, array.dtype.name)), array.dtype.name)

    def full(self, shape: Sequence[Size], value: Number | None, dtype: str, like: Raw) -> Raw:
        return torch.full(
            tuple(shape), 0 if value is None else value, dtype=getattr(torch, dtype), device=device_of(like)
        )

    def arange(self, size: Size, like: Raw) -> Raw:
        return torch.arange(size, device=device_of(like))

    def cast(self, raw: Raw, dtype: str) -> Raw:
        return raw if raw.dtype is DTYPES[dtype] else raw.to(DTYPES[dtype])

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
        return cat(raws)

    def elementwise(self, op: str, *operands: Raw) -> Raw:
        if len(operands) == 1:
            return _FUNCTIONS[op](operands[0])
        a, b = operands
        if not isinstance(a, torch.Tensor):
            a = scalar(self, a, b)
        elif not isinstance(b, torch.Tensor):
            if op in ("minimum", "maximum") and not a.is_floating_point():
                return a.clamp(max=b) if op == "minimum" else a.clamp(min=b)
            if op in ("minimum", "maximum") or a.element_size() == 2:  # torch would not round a number to 16 bits
                b = scalar(self, b, a)
        result = _FUNCTIONS[op](a, b)
        return result.to(a.dtype) if op == "pow" else result  # autocast widens it

    def where(self, condition: Raw, a: Raw, b: Raw) -> Raw:
        like, condition = a if isinstance(a, torch.Tensor) else b, _savable(condition)
        if like.dtype in STORAGE_ONLY:
            a, b = [scalar(self, x, like).view(INTEGERS[like.element_size()]) for x in (a, b)]
            return torch.where(condition, a, b).view(like.dtype)
        if like.dtype == torch.bool and exporting():  # onnxruntime cannot choose between bools
            return (condition & scalar(self, a, like)) | (~condition & scalar(self, b, like))
        return torch.where(condition, scalar(self, a, like), scalar(self, b, like))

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
        if exporting():  # ONNX has no stable sort, so make the keys distinct
            return (raw * raw.shape[0] + self.arange(raw.shape[0], raw)).argsort()
        return raw.argsort(stable=True)

    def nonzero(self, raw: Raw) -> Raw:
        return raw.nonzero()[:, 0]

    def take_rows(self, rows: Raw, index: Raw, holes: bool, fill: Number | None) -> Raw:
        if rows.dtype in STORAGE_ONLY:
            bits = INTEGERS[rows.element_size()]
            taken = self.take_rows(rows.view(bits), index, holes, None).view(rows.dtype)
            return taken if fill is None or not holes else self.where(index[:, None] >= 0, taken, fill)
        if not holes:
            # An index made in inference mode cannot be saved for a backward pass.
            return rows.index_select(0, index.clone() if rows.requires_grad and is_grad_enabled() else index)
        if is_dynamo_compiling() and not _gradient_hidden():
            if rows.is_cpu:  # this makes inductor store the index, and not work it out again for every few columns
                index = index.clamp(min=-1).as_strided(index.shape, [1])
            if fill is None and rows.is_floating_point() and not (rows.requires_grad or self.decide(rows.numel() == 0)):
                # A masked load needs no spare row, so it fuses with what makes the rows. Its gradient does not compile.
                return _hooks.masked_index(rows, index[:, None] >= 0, [index, None], 0)
        on_host = self._eager_on_host(rows)
        if not on_host and self._takes_adjoints() and not self.records_gradient(rows):  # here -1 is the last row
            if len(rows) <= 2 * len(index):  # a copy of the rows costs no more than a pass over the result
                return cat([rows, scalar(self, fill, rows).expand(1, rows.shape[1])])[index]
            return self.where(index[:, None] >= 0, rows[index], fill)
        taken = _with_identity(rows, 0, 0).index_select(0, index.clamp(min=0))
        if not on_host:
            return self.where(index[:, None] >= 0, taken, fill)
        return taken.index_fill_(0, self.nonzero(index < 0), 0 if fill is None else fill)

    def _eager_on_host(self, raw: Raw) -> bool:
        """Whether reading an index is free, and passes over memory are not fused."""
        return not self.tracing() and self.lend(raw) is not None and raw.dtype not in STORAGE_ONLY

    def scatter_rows(self, op: str, rows: Raw, index: Raw, size: Size, identity: Number) -> Raw:
        # Not an expanded scalar, though that would save a launch: inductor writes into it in place.
        result, index = rows.new_full((size, rows.shape[1]), identity), _savable(index)
        if op == "sum" and rows.dtype == torch.float32 and not self.on_device(rows):  # it adds one row after the other
            return result.double().index_add(0, index, rows.double()).float()
        if op == "sum":
            return result.index_add(0, index, rows)
        return result.scatter_reduce(0, index[:, None].expand(rows.shape), rows, "amax" if op == "max" else "amin")

    def device(self, raw: Raw) -> str:
        return str(raw.device)

    def on_device(self, raw: Raw) -> bool:
        return not raw.is_cpu

    def to_device(self, raw: Raw, device: Any) -> Raw:
        return moved(self, raw, device, stays=False)

    def _send(self, raw: Raw, device: Any) -> Raw:
        return moved(self, raw, device, stays=True)

    def pin_memory(self, raw: Raw) -> Raw:
        return raw.contiguous().pin_memory() if raw.is_cpu else raw
