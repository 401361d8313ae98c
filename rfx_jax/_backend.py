"""The backend protocol on JAX."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp
from jax.core import Tracer

from rfx._frameworks import (
    INT_RANGE,
    KINDS,
    NUMPY,
    PLAIN_FLOATS,
    Array,
    Backend,
    Number,
    Raw,
    Size,
    check_positions,
    narrowed,
    verdicts,
)

from . import _check, _hooks, _meshes, _reduce, _sums

_CONFIG: Any = jax.config  # its options are no declared attributes
_ALIGNMENT = 64  # XLA takes over memory that is aligned to this, and copies any other
_SHORT_SUM = 2048  # values
_IN_32_BITS = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}
_ROWS = lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(0,), start_index_map=(0,))
_INTO_ROWS = lax.ScatterDimensionNumbers((1,), inserted_window_dims=(0,), scatter_dims_to_operand_dims=(0,))
_SCATTERS = {"sum": lax.scatter_add, "max": lax.scatter_max, "min": lax.scatter_min}
with jax.core.eval_context():
    _EAGER = _hooks.trace_state()


def _floordiv(a: Raw, b: Raw) -> Raw:
    if a.dtype.kind in "iu":
        return a // b
    return lax.stop_gradient(jnp.where(b == 0, a / b, a // b))  # JAX's own gives NaN there


_FUNCTIONS: dict[str, Callable[..., Raw]] = {"add": jnp.add, "sub": jnp.subtract, "mul": jnp.multiply}
_FUNCTIONS |= {"truediv": jnp.divide, "floordiv": _floordiv, "mod": jnp.mod, "pow": jnp.power, "neg": jnp.negative}
_FUNCTIONS |= {"lt": jnp.less, "le": jnp.less_equal, "gt": jnp.greater, "ge": jnp.greater_equal}
_FUNCTIONS |= {"eq": jnp.equal, "ne": jnp.not_equal, "minimum": jnp.minimum, "maximum": jnp.maximum}
_FUNCTIONS |= {"and_": jnp.bitwise_and, "or_": jnp.bitwise_or, "xor": jnp.bitwise_xor, "invert": jnp.invert}
_FUNCTIONS |= {"exp": jnp.exp, "log": jnp.log, "sqrt": lax.sqrt, "rsqrt": lax.rsqrt, "tanh": lax.tanh}
_FUNCTIONS |= {"sigmoid": lax.logistic, "softplus": jax.nn.softplus}
_FUNCTIONS["abs"] = lambda raw: jnp.abs(jnp.where(raw == 0, lax.stop_gradient(raw), raw))  # no gradient at 0
_name = functools.cache(lambda dtype: dtype.name)


def _loses_digits(rows: Raw, count: int) -> bool:
    """Whether that would happen to a sum of so many of the rows, one after the other."""
    return count > _SHORT_SUM and rows.size > 0 and _name(rows.dtype) in ("float32", "complex64")


class JaxBackend(Backend):
    name = "jax"
    _compiles_shapes = True
    _has_meshes = _hooks.reshard is not None

    def owns(self, raw: object) -> bool:
        return isinstance(raw, jax.Array)

    def shape(self, raw: Raw) -> tuple[Size, ...]:
        return raw.shape

    def dtype(self, raw: Raw) -> str:
        return _name(raw.dtype)

    def held_dtype(self, dtype: str) -> str:
        return dtype if _CONFIG.jax_enable_x64 else _IN_32_BITS.get(dtype, dtype)

    def view(self, raw: Raw) -> Array | None:
        if type(raw) is not np.ndarray:
            if isinstance(raw, Tracer) or _name(raw.dtype) not in KINDS or not self.device(raw).startswith("cpu"):
                return None
            raw = np.asarray(raw)
        return raw if raw.dtype.isbuiltin == 1 else raw.view(f"uint{8 * raw.itemsize}")

    def lend(self, raw: Raw) -> Array | None:
        on_first_cpu = jax.default_backend() == "cpu" and getattr(_CONFIG.jax_default_device, "id", 0) == 0
        return self.view(raw) if on_first_cpu and not self.on_device(raw) else None  # results go to the default device

    def to_numpy(self, raw: Raw) -> Array:
        return np.array(lax.stop_gradient(raw) if isinstance(raw, Tracer) else raw)

    def convert(self, raw: Raw, like: Raw) -> Raw:
        if isinstance(raw, jax.Array):
            return raw
        array = narrowed(self, np.asarray(raw))
        if _name(array.dtype) not in KINDS:
            raise TypeError(f"JAX cannot hold values of dtype {array.dtype}. Keep them on NumPy.")
        memory = self.empty(array.shape, array.dtype)  # JAX reads it later, when the owner may have overwritten its own
        memory[...] = array
        with jax.core.eval_context():  # under jit too, what is known stays readable, and so needs no capacity
            return self._beside(jax.device_put(memory), like)

    def _beside(self, raw: Raw, like: Raw) -> Raw:
        """A new array, which JAX has put on its default device, on that of ``like``."""
        return jax.device_put(raw, *like.devices()) if self.on_device(like) and not isinstance(raw, Tracer) else raw

    def _scalar(self, value: Any, dtype: Any) -> Raw:
        if isinstance(value, jax.Array):
            return value
        if type(value) is int and _name(dtype) in ("int32", "uint32"):
            narrowed(self, np.asarray(value, _name(dtype).replace("32", "64")))
        with np.errstate(over="ignore"):
            return np.asarray(0 if value is None else value, dtype)

    def full(self, shape: Sequence[Size], value: Number | None, dtype: str, like: Raw) -> Raw:
        scalar = self._scalar(value, np.dtype(self.held_dtype(dtype)))
        if dtype in INT_RANGE and math.prod(shape) == 1:  # a size
            return self.convert(scalar.reshape(shape), like)
        return self._beside(lax.full(shape, scalar, scalar.dtype), like)

    def arange(self, size: Size, like: Raw) -> Raw:
        return self._beside(lax.iota(self.held_dtype("int64"), check_positions(self, size)), like)

    def cast(self, raw: Raw, dtype: str) -> Raw:
        held = self.held_dtype(dtype)
        if held == "int32" != dtype and raw.dtype == np.uint32:  # int64 would have held them all
            raw = jnp.minimum(raw, np.uint32(INT_RANGE[held][1]))
        return raw if _name(raw.dtype) == held else raw.astype(held)

    def reshape(self, raw: Raw, shape: Sequence[Size]) -> Raw:
        check_positions(self, max(shape, default=0))
        return lax.reshape(raw, tuple(shape))

    def transpose(self, raw: Raw, order: Sequence[int]) -> Raw:
        return lax.transpose(raw, order)

    def broadcast_to(self, raw: Raw, shape: Sequence[Size]) -> Raw:
        if raw.dtype.itemsize < 4 and self.records_gradient(raw):  # XLA would add up the gradient in this dtype
            return jnp.broadcast_to(raw.astype(np.float32), shape).astype(raw.dtype)
        return jnp.broadcast_to(raw, shape)

    def narrow(self, raw: Raw, axis: int, size: Size) -> Raw:
        return lax.slice_in_dim(raw, 0, size, axis=axis)

    def concat(self, raws: Sequence[Raw]) -> Raw:
        if all(raw.shape == (1,) and not isinstance(raw, Tracer) for raw in raws):  # sizes, which stay readable
            return self.convert(NUMPY.concat(raws), None)
        return lax.concatenate([raw for raw in raws if len(raw)] or raws[:1], 0)  # older XLAs crash on empty parts

    def elementwise(self, op: str, *operands: Raw) -> Raw:
        dtype = next(raw.dtype for raw in operands if isinstance(raw, jax.Array))
        if op == "pow" and isinstance(operands[1], float) and operands[1] in (0, 1, 2, 3):
            return lax.integer_pow(operands[0], int(operands[1]))  # faster, and x ** 0 has a gradient at 0
        return _FUNCTIONS[op](*[self._scalar(raw, dtype) for raw in operands])

    def function(self, name: str, raw: Raw) -> Raw:
        return _FUNCTIONS[name](raw)

    def where(self, condition: Raw, a: Raw, b: Raw) -> Raw:
        dtype = (a if isinstance(a, jax.Array) else b).dtype
        return jnp.where(condition, self._scalar(a, dtype), self._scalar(b, dtype))

    def reduce(self, op: str, raw: Raw, axis: int, identity: Number) -> Raw:
        if not check_positions(self, raw.shape[axis]):
            value, dtype = (0, "int64") if op == "argmax" else (identity, _name(raw.dtype))
            return self.full(raw.shape[:axis] + raw.shape[axis + 1 :], value, dtype, raw)
        if op != "argmax" and _name(raw.dtype) in PLAIN_FLOATS and jax.default_backend() == "cpu":
            return _reduce.reduce(op, raw, axis)
        return jnp.sum(raw, axis, raw.dtype) if op == "sum" else getattr(jnp, op)(raw, axis)

    def cumsum(self, raw: Raw, axis: int) -> Raw:
        return lax.cumsum(raw, axis)

    def _flipped(self, table: Raw) -> Raw:
        return lax.rev(table, [1])

    def matmul(self, a: Raw, b: Raw) -> Raw:
        return jnp.matmul(a, b)

    def argsort(self, raw: Raw) -> Raw:
        return jnp.argsort(raw, stable=True)

    def order(self, raw: Raw, k: Size, descending: bool) -> Raw:
        if not descending or not 0 < k < check_positions(self, raw.shape[1]):
            return jnp.argsort(raw, 1, stable=True, descending=descending)[:, :k]
        if raw.dtype.kind not in "iu":  # top_k orders by the bits, which differ among NaNs, and among zeros
            raw = self.where(raw != raw, math.nan, self.where(raw == 0, 0.0, raw))
        return self.cast(lax.top_k(raw, k)[1], "int64")

    def nonzero(self, raw: Raw) -> Raw:
        return self.convert(np.flatnonzero(raw), None)

    def take_rows(self, rows: Raw, index: Raw, holes: bool, fill: Number | None) -> Raw:
        if not rows.size:
            return self.full([len(index), rows.shape[1]], fill, _name(rows.dtype), rows)
        taken = lax.gather(rows, index[:, None], _ROWS, (1, rows.shape[1]), mode="clip")
        return self.where(index[:, None] >= 0, taken, fill) if holes else taken

    def scatter_rows(self, op: str, rows: Raw, index: Raw, size: Size, identity: Number) -> Raw:
        result = self.full([check_positions(self, size), rows.shape[1]], identity, _name(rows.dtype), None)
        return _SCATTERS[op](result, index[:, None], rows, _INTO_ROWS, mode="drop")

    def _sum_rows(self, rows: Raw, index: Raw, size: Size, most: Size, ascending: bool) -> Raw:
        if not _loses_digits(rows, most):
            return super()._sum_rows(rows, index, size, most, ascending)
        start = self.full([check_positions(self, size), rows.shape[1]], 0, _name(rows.dtype), None)
        return _sums.add_rows(start, rows, index)

    def _take_often(self, rows: Raw, index: Raw, holes: bool, fill: Number | None, most: Size) -> Raw:
        if not _loses_digits(rows, most):
            return super()._take_often(rows, index, holes, fill, most)
        taken = _sums.take_rows(rows, jnp.where(index >= 0, index, len(rows)))
        return taken if fill is None else self.where(index[:, None] >= 0, taken, fill)

    def device(self, raw: Raw) -> str:
        device, *others = jax.local_devices()[:1] if isinstance(raw, Tracer) else raw.devices()
        return "sharded" if others else f"{device.platform}:{device.id}".replace("cpu:0", "cpu")

    def on_device(self, raw: Raw) -> bool:
        return self.owns(raw) and not isinstance(raw, Tracer) and self.device(raw) not in ("cpu", "sharded")

    def to_device(self, raw: Raw, device: Any) -> Raw:
        if isinstance(device, str):
            platform, _, number = device.partition(":")
            found = [one for one in jax.local_devices(backend=platform) if number in ("", str(one.id))]
            if not found:
                raise ValueError(f"to: JAX has no device {device!r}. Pass one of jax.local_devices().")
            device = found[0]
        return jax.device_put(raw, device)

    def tracing(self) -> bool:
        return _hooks.trace_state() != _EAGER

    def fixed_shapes(self, raw: Raw) -> str | None:
        return "JAX's jit or vmap" if isinstance(raw, Tracer) else None

    def check(self, condition: Any, message: str) -> None:
        if not isinstance(condition, Tracer):
            if not np.all(jax.device_get(condition) if condition.is_fully_addressable else condition):
                raise ValueError(message)
        elif verdicts.enabled:
            failed, earlier = ~condition.all(), verdicts.thread.deferred
            failed = failed | earlier[-1].failed if earlier else failed  # so that a call's checks raise in their order
            verdicts.defer(self, _check.raising(failed, message))

    def gradients_enabled(self) -> bool:
        return self.tracing()  # what is jitted may be differentiated later

    def records_gradient(self, raw: Raw) -> bool:
        return isinstance(raw, Tracer) and jnp.issubdtype(raw.dtype, jnp.inexact)

    def stop_gradient(self, raw: Raw) -> Raw:
        return lax.stop_gradient(raw) if isinstance(raw, Tracer) else raw

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any], zeroed: bool = False) -> Array:
        memory = (np.zeros if zeroed else np.empty)(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)

    def adopt(self, array: Array, dtype: str) -> Raw:
        return jax.device_put(narrowed(self, array.view(dtype)))

    def threads(self) -> int:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    def _copy(self, raw: Raw) -> Raw:
        return raw  # no array can be overwritten

    def _compiling(self) -> bool:
        return self.tracing() and isinstance(lax.iota("int32", 1), Tracer)  # grad and vmap work constants out at once

    def _values(self, raw: Raw) -> Array | None:
        return None if isinstance(raw, Tracer) else np.asarray(raw)

    def _trace(self) -> Any:
        return _hooks.trace_state()

    def _spoiling_gradients(self, raw: Raw, sources: Sequence[Raw], failed: Raw) -> Raw:
        return _check.spoiling_gradients(raw, sources, failed)

    def _split(self, raw: Raw, axis: int, sizes: Sequence[int]) -> Sequence[Raw]:
        return lax.split(raw, sizes, axis)  # only for speed: the default gathers


if JaxBackend._has_meshes:
    _meshes.serve(JaxBackend)
JAX = JaxBackend()
