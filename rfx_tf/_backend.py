"""The backend protocol on TensorFlow."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rfx._frameworks import Array, Backend, Number, Raw, Saved, Size, numpy_dtype, verdicts

from . import _flags, _hooks

_MAX_RANK = 5  # beyond this, TensorFlow's kernels or their gradients fail, so axes are collapsed first
_ALIGNMENT = 64  # TensorFlow's kernels crash on memory that is aligned to less
_WIDER = {tf.float32: tf.float64, tf.complex64: tf.complex128}
_SHORT_SUM = 2048  # values
_RAGGED = (tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.int32, tf.int64)


def _widely(add_up: Callable[[Raw], Raw], raw: Raw, count: int | None) -> Raw:
    """TensorFlow adds one value after the other, so a long sum in 32 bits would lose most of its digits."""
    if raw.dtype not in _WIDER or (count is not None and count <= _SHORT_SUM):
        return add_up(raw)
    return tf.cast(add_up(tf.cast(raw, _WIDER[raw.dtype])), raw.dtype)


def _floordiv(a: Raw, b: Raw) -> Raw:
    if a.dtype.is_integer:
        return tf.math.floordiv(a, b)
    if a.dtype.size == 2:  # rint has no 16-bit kernel
        return tf.cast(_floordiv(tf.cast(a, tf.float32), tf.cast(b, tf.float32)), a.dtype)
    # floor(a / b) is one too many where the quotient rounds up to a whole number, as 1 / 0.1 does.
    exact = tf.math.rint((a - tf.math.floormod(a, b)) / b)
    exact = tf.where(tf.math.is_inf(b) & (a * b < 0) & tf.math.is_finite(a), -tf.ones_like(exact), exact)
    return tf.stop_gradient(tf.where(tf.equal(b, 0), a / b, exact))


def _either(logical: Callable[..., Raw], bitwise: Callable[..., Raw]) -> Callable[..., Raw]:
    return lambda *operands: (logical if operands[0].dtype == tf.bool else bitwise)(*operands)


_FUNCTIONS: dict[str, Callable[..., Raw]] = {
    "add": tf.add,
    "sub": tf.subtract,
    "mul": tf.multiply,
    "truediv": tf.realdiv,
    "floordiv": _floordiv,
    "mod": tf.math.floormod,
    "pow": tf.pow,
    "neg": tf.negative,
    "abs": tf.abs,
    "lt": tf.less,
    "le": tf.less_equal,
    "gt": tf.greater,
    "ge": tf.greater_equal,
    "eq": tf.equal,
    "ne": tf.not_equal,
    "and_": _either(tf.logical_and, tf.bitwise.bitwise_and),
    "or_": _either(tf.logical_or, tf.bitwise.bitwise_or),
    "xor": tf.bitwise.bitwise_xor,
    "invert": _either(tf.logical_not, tf.bitwise.invert),
    "exp": tf.exp,
    "log": tf.math.log,
    "minimum": tf.minimum,
    "maximum": tf.maximum,
}
_NEED_32_BITS = ("pow", "neg", "abs", "floordiv", "mod")  # on integers


def _ints(sizes: Sequence[Size]) -> Raw:
    if all(type(size) is int and size < 2**31 for size in sizes):  # an eager op cuts a NumPy array to 32 bits
        return np.array(sizes, np.int64)
    return tf.stack([tf.convert_to_tensor(size, tf.int64) for size in sizes])


def _static(sizes: Sequence[Size]) -> list[int | None]:
    return [size if type(size) is int else None for size in sizes]


def _scalar(value: Any, dtype: Any) -> Raw:
    if tf.is_tensor(value):
        return value
    if value is None:
        return tf.constant("") if dtype == tf.string else tf.constant(np.zeros((), dtype.as_numpy_dtype))
    with np.errstate(over="ignore"):
        return tf.constant(np.asarray(value, dtype.as_numpy_dtype))


def _gather(rows: Raw, index: Raw) -> Raw:
    """The gradient of ``squeeze`` turns that of ``gather``, which is sparse, into a dense one."""
    return tf.gather(tf.squeeze(tf.expand_dims(rows, 0), 0), index)


class TensorFlowBackend(Backend):
    name = "tf"

    def owns(self, raw: object) -> bool:
        return isinstance(raw, (tf.Tensor, tf.Variable))

    def shape(self, raw: Raw) -> tuple[Size, ...]:
        if raw.shape.rank is None:
            raise ValueError("The array's rank is unknown in this trace. Give it one with tf.ensure_shape.")
        sizes = raw.shape.as_list()
        if None not in sizes:
            return tuple(sizes)
        symbols = tf.unstack(tf.shape(raw, tf.int64))
        return tuple(symbol if size is None else size for size, symbol in zip(sizes, symbols))

    def dtype(self, raw: Raw) -> str:
        return raw.dtype.name

    def view(self, raw: Raw) -> Array | None:
        if isinstance(raw, np.generic):  # a size that NumPy has worked out
            return np.asarray(raw) if tf.executing_eagerly() else None
        if not tf.executing_eagerly() or self.on_device(raw) or raw.dtype == tf.string:
            return None
        return self._memory(raw)

    def _memory(self, raw: Raw) -> Array:
        array = np.asarray(_hooks.memory(self.convert(raw, None)))
        return array if array.dtype.isbuiltin == 1 else array.view(f"uint{8 * array.itemsize}")

    def to_numpy(self, raw: Raw) -> Array:
        return np.asarray(raw.numpy())

    def convert(self, raw: Raw, like: Raw) -> Raw:
        return raw if isinstance(raw, tf.Tensor) else tf.convert_to_tensor(raw)

    def full(self, shape: Sequence[Size], value: Number | None, dtype: str, like: Raw) -> Raw:
        scalar = _scalar(value, tf.as_dtype(dtype))
        return self.broadcast_to(scalar, shape) if len(shape) else scalar

    def arange(self, size: Size, like: Raw) -> Raw:
        return tf.range(tf.convert_to_tensor(size, tf.int64))

    def cast(self, raw: Raw, dtype: str) -> Raw:
        if raw.dtype.name != dtype and "float8" in raw.dtype.name + dtype:  # these convert only to and from floats
            raw = tf.cast(raw, tf.float32)
        if dtype.startswith("complex") and not raw.dtype.is_complex:
            raw = tf.cast(raw, tf.as_dtype(dtype).real_dtype)
        return tf.cast(raw, dtype)

    def reshape(self, raw: Raw, shape: Sequence[Size]) -> Raw:
        result = tf.reshape(raw, _ints(shape))
        if not tf.executing_eagerly():
            result.set_shape(_static(shape))
        return result

    def transpose(self, raw: Raw, order: Sequence[int]) -> Raw:
        return tf.transpose(raw, list(order))

    def _around(self, raw: Raw, axis: int) -> tuple[Raw, list[Size], list[Size]]:
        """The array as ``[before, axis, after]``, and the sizes that were collapsed on either side."""
        shape = list(self.shape(raw))
        before, after = shape[:axis], shape[axis + 1 :]
        return self.reshape(raw, [math.prod(before), shape[axis], math.prod(after)]), before, after

    def broadcast_to(self, raw: Raw, shape: Sequence[Size]) -> Raw:
        if None not in _static(shape) and raw.shape == _static(shape):
            return raw
        if raw.dtype.size == 2 and self.records_gradient(raw) and not self._takes_adjoints(True):
            return tf.cast(self.broadcast_to(tf.cast(raw, tf.float32), shape), raw.dtype)  # its gradient is a sum
        if len(shape) <= _MAX_RANK:
            result = tf.broadcast_to(raw, _ints(shape))
            result.set_shape(_static(shape))  # the forward mode fails on tf.ensure_shape
            return result
        raw = self.reshape(raw, [1] * (len(shape) - raw.shape.rank) + list(self.shape(raw)))
        for axis, size in enumerate(shape):
            if raw.shape[axis] == 1 and _static([size]) != [1]:
                raw, before, after = self._around(raw, axis)
                raw = self.broadcast_to(raw, [math.prod(before), size, math.prod(after)])
                raw = self.reshape(raw, [*before, size, *after])
        return raw

    def narrow(self, raw: Raw, axis: int, size: Size) -> Raw:
        raw, before, after = self._around(raw, axis)
        return self.reshape(raw[:, :size], [*before, size, *after])  # under XLA, tf.slice has no second derivative

    def concat(self, raws: Sequence[Raw]) -> Raw:
        return self._concat_along(raws, 0)

    def _broadcasting(self, function: Callable[..., Raw], operands: Sequence[Raw]) -> Raw:
        rank = max(raw.shape.rank for raw in operands)
        if rank <= _MAX_RANK:
            return function(*operands)
        shapes = [(1,) * (rank - raw.shape.rank) + self.shape(raw) for raw in operands]
        shape = [next((size for size in sizes if _static([size]) != [1]), 1) for sizes in zip(*shapes)]
        flat = [
            self.reshape(self.broadcast_to(raw, shape), [math.prod(shape)]) if raw.shape.rank else raw
            for raw in operands
        ]
        return self.reshape(function(*flat), shape)

    def elementwise(self, op: str, *operands: Raw) -> Raw:
        dtype = next(raw.dtype for raw in operands if tf.is_tensor(raw))
        raws = [_scalar(raw, dtype) for raw in operands]
        if op in _NEED_32_BITS and dtype.is_integer and dtype.size < 4:
            return tf.cast(self._broadcasting(_FUNCTIONS[op], [tf.cast(raw, tf.int32) for raw in raws]), dtype)
        return self._broadcasting(_FUNCTIONS[op], raws)

    def where(self, condition: Raw, a: Raw, b: Raw) -> Raw:
        dtype = (a if tf.is_tensor(a) else b).dtype
        a, b = _scalar(a, dtype), _scalar(b, dtype)
        if dtype.name.startswith("float8"):  # TensorFlow can neither choose nor bitcast these
            return tf.cast(self.where(condition, tf.cast(a, tf.float32), tf.cast(b, tf.float32)), dtype)
        return self._broadcasting(tf.where, [condition, a, b])

    def reduce(self, op: str, raw: Raw, axis: int, identity: Number) -> Raw:
        if raw.shape.rank > _MAX_RANK:
            raw, before, after = self._around(raw, axis)
            return self.reshape(self.reduce(op, raw, 1, identity), [*before, *after])
        if op == "sum":
            return self._sum(raw, axis)
        if op != "argmax":
            result = (tf.reduce_max if op == "max" else tf.reduce_min)(raw, axis)
            return result if raw.shape[axis] else self.where(tf.shape(raw, tf.int64)[axis] > 0, result, identity)
        if not raw.shape[axis]:  # it is empty, or may be
            shape = self.shape(raw)
            raw = tf.concat([raw, self.full([*shape[:axis], 1, *shape[axis + 1 :]], identity, raw.dtype, None)], axis)
        if not raw.dtype.is_floating:
            return tf.argmax(raw, axis)
        nan = tf.math.is_nan(raw)
        return tf.where(tf.reduce_any(nan, axis), tf.argmax(nan, axis), tf.argmax(raw, axis))

    def cumsum(self, raw: Raw, axis: int) -> Raw:
        return _widely(lambda raw: tf.cumsum(raw, axis), raw, raw.shape[axis])

    def _sum(self, raw: Raw, axis: int) -> Raw:
        if raw.dtype not in _WIDER or self.fixed_shapes(raw):  # XLA adds in a tree
            return tf.reduce_sum(raw, axis)

        def total(count: int | None) -> Raw:
            return _widely(lambda raw: tf.reduce_sum(raw, axis), raw, count)

        if raw.shape[axis] is not None or _hooks.vectorizing():
            return total(raw.shape[axis])
        return tf.cond(tf.shape(raw)[axis] <= _SHORT_SUM, lambda: total(0), lambda: total(None))

    def argsort(self, raw: Raw) -> Raw:
        return tf.cast(tf.argsort(raw, stable=True), tf.int64)

    def function(self, name: str, raw: Raw) -> Raw:
        return getattr(tf.math, name)(raw)

    def matmul(self, a: Raw, b: Raw) -> Raw:
        if a.dtype.is_integer and a.dtype.size < 4:
            return tf.cast(tf.matmul(tf.cast(a, tf.int32), tf.cast(b, tf.int32)), a.dtype)
        return tf.matmul(a, b)

    def order(self, raw: Raw, k: Size, descending: bool) -> Raw:
        if raw.dtype.is_floating:  # top_k has no place for NaN, and under XLA it tells the zeros apart
            integers = tf.int32 if raw.dtype == tf.float32 else tf.int64
            bits = tf.bitcast(raw, integers)
            size = tf.bitwise.bitwise_and(bits, integers.max)
            raw = tf.where(tf.math.is_nan(raw), tf.constant(integers.max, integers), tf.where(bits < 0, -size, size))
        raw = tf.cast(raw, tf.int32) if raw.dtype.size < 4 else raw
        found = tf.math.top_k(
            raw if descending else tf.bitwise.invert(raw), k if type(k) is int else tf.cast(k, tf.int32)
        )
        return tf.cast(found.indices, tf.int64)

    def nonzero(self, raw: Raw) -> Raw:
        return tf.squeeze(tf.where(raw), 1)

    def take_rows(self, rows: Raw, index: Raw, holes: bool, fill: Number | None) -> Raw:
        if holes and rows.dtype.name.startswith("float8"):  # TensorFlow can neither pad nor scatter these
            return tf.cast(self.take_rows(tf.cast(rows, tf.float32), index, True, fill), rows.dtype)
        if not holes:
            return _gather(self._not_empty(rows) if self.fixed_shapes(rows) else rows, index)
        simply = self.fixed_shapes(rows) or _hooks.vectorizing() or _hooks.has_tangent(rows)
        if fill is None and rows.shape[1] and rows.dtype in _RAGGED and self.tracing() and not simply:
            return self._take_or_zero(rows, index)
        taken = _gather(self._not_empty(rows), tf.maximum(index, 0))
        if simply or self.records_gradient(rows):  # the gradient of what follows cannot be vectorized
            return self.where(tf.expand_dims(index >= 0, 1), taken, fill)
        # Overwriting the gaps in place saves a pass over the result. TensorFlow refuses to if that has no columns.
        columns = self.shape(rows)[1]
        gaps = tf.where(index < 0 if rows.shape[1] else (index < 0) & (columns > 0))
        return tf.tensor_scatter_nd_update(
            taken, gaps, self.full([self.shape(gaps)[0], columns], fill, rows.dtype, None)
        )

    def _take_or_zero(self, rows: Raw, index: Raw) -> Raw:
        """In one pass over the result, and with no shape that depends on the index."""
        count = self.shape(rows)[0]

        def forward(rows: Raw) -> Raw:
            return tf.squeeze(tf.gather_nd(self._not_empty(rows), index[None, :, None], bad_indices_policy="IGNORE"), 0)

        if not self.records_gradient(rows):
            return forward(rows)
        # The op's own gradient fails at the holes when it is differentiated again.
        return self.linear(rows, forward, lambda gradient: tf.math.unsorted_segment_sum(gradient, index, count))

    def _not_empty(self, rows: Raw) -> Raw:
        """Gathering from no rows fails. Padding by nothing copies nothing."""
        if rows.shape[0]:
            return rows
        missing = tf.maximum(1 - tf.shape(rows)[0], 0)
        return tf.pad(rows, [[0, missing], [0, 0]], constant_values=_scalar(None, rows.dtype))

    def spread_rows(self, rows: Raw, index: Raw, fill: Number | None) -> Raw:
        if rows.dtype.name.startswith("float8") or self.fixed_shapes(rows):
            return self.take_rows(rows, index, True, fill)
        return _gather(tf.concat([self.full([1, self.shape(rows)[1]], fill, rows.dtype, None), rows], 0), index + 1)

    def pad_lines(self, rows: Raw, counts: Raw, width: Size, fill: Number | None) -> Raw | None:
        # The ragged op runs on the CPU only.
        if (
            rows.dtype not in _RAGGED
            or self.fixed_shapes(rows)
            or _hooks.vectorizing()
            or tf.config.list_physical_devices("GPU")
        ):
            return None
        ragged = tf.RaggedTensor.from_row_lengths(rows, counts, validate=False)
        return ragged.to_tensor(
            _scalar(fill, rows.dtype), shape=_ints([self.shape(counts)[0], width, self.shape(rows)[1]])
        )

    def scatter_rows(self, op: str, rows: Raw, index: Raw, size: Size, identity: Number) -> Raw:
        size = tf.convert_to_tensor(size, tf.int64)
        if op == "sum":
            return _widely(lambda rows: tf.math.unsorted_segment_sum(rows, index, size), rows, rows.shape[0])
        # The segment ops start from the largest finite value, and may drop NaN; so count the values that they miss.
        result = (tf.math.unsorted_segment_max if op == "max" else tf.math.unsorted_segment_min)(rows, index, size)

        def anywhere(flags: Raw) -> Raw:
            return tf.math.unsorted_segment_sum(tf.cast(flags, tf.int32), index, size) > 0

        start = _scalar(identity, rows.dtype)
        result = tf.where(anywhere(tf.not_equal(rows, start)), result, start)
        if rows.dtype.is_floating:
            result = tf.where(anywhere(tf.math.is_nan(rows)), _scalar(math.nan, rows.dtype), result)
        return result

    def _take_often(self, rows: Raw, index: Raw, holes: bool, fill: Number | None, most: Size) -> Raw:
        return _widely(lambda rows: self.take_rows(rows, index, holes, fill), rows, _static([most])[0])

    def device(self, raw: Raw) -> str:
        spec = tf.DeviceSpec.from_string(raw.device)
        return f"{(spec.device_type or 'cpu').lower()}:{spec.device_index or 0}".replace("cpu:0", "cpu")

    def on_device(self, raw: Raw) -> bool:
        device = raw.device
        return "CPU" not in device and device != ""

    def to_device(self, raw: Raw, device: Any) -> Raw:
        with tf.device(device):
            return tf.identity(raw)

    def is_variable(self, raw: Raw) -> bool:
        return isinstance(raw, tf.Variable)

    def tracing(self) -> bool:
        return not tf.executing_eagerly()

    def size(self, raw: Raw) -> Size:
        return int(raw) if tf.executing_eagerly() else tf.cast(raw, tf.int64)

    def fixed_shapes(self, raw: Raw) -> str | None:
        return "XLA" if self.tracing() and _hooks.under_xla() else None

    def decide(self, condition: Any) -> bool | None:
        known = tf.get_static_value(condition) if tf.is_tensor(condition) else condition
        return None if known is None else bool(known)

    def check(self, condition: Any, message: str) -> None:
        passed = tf.reduce_all(condition)
        if not self.fixed_shapes(passed):
            assertion = tf.raw_ops.Assert(condition=passed, data=[message])
            if self.tracing() and not tf.inside_function():  # a session runs only what its results depend on
                with tf.control_dependencies([assertion]):
                    verdicts.defer(self, tf.logical_not(passed))
        elif verdicts.enabled:  # XLA drops asserts
            failed = tf.logical_not(passed)
            _flags.collect(failed, message)
            verdicts.defer(self, failed)

    def gradients_enabled(self) -> bool:
        return _hooks.taping() or not tf.executing_eagerly()  # a graph may be differentiated later

    def records_gradient(self, raw: Raw) -> bool:
        return self.gradients_enabled() and (raw.dtype.is_floating or raw.dtype.is_complex)

    def stop_gradient(self, raw: Raw) -> Raw:
        return tf.stop_gradient(raw)

    def linear(self, raw: Raw, forward: Callable[[Raw], Raw], adjoint: Callable[[Raw], Raw]) -> Raw:
        return self._nonlinear([raw], forward, lambda gradient, wanted: [adjoint(gradient)], "nothing")

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any], zeroed: bool = False) -> Array:
        memory = (np.zeros if zeroed else np.empty)(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)

    def adopt(self, array: Array, dtype: str) -> Raw:
        if not array.size or dtype.startswith("float8"):
            return tf.constant(array.view(numpy_dtype(dtype)))
        raw = tf.experimental.dlpack.from_dlpack(array.__dlpack__())
        return tf.bitcast(raw, dtype) if dtype == "bfloat16" else raw

    def threads(self) -> int:
        chosen = tf.config.threading.get_intra_op_parallelism_threads() or int(
            os.environ.get("TF_NUM_INTRAOP_THREADS", 0)
        )
        return chosen or (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)

    def _lends(self, arrays: Sequence[Raw]) -> bool:
        if not tf.executing_eagerly():
            return False
        for raw in arrays:  # the kernels' results are on the first CPU
            on_numpy = isinstance(raw, (np.ndarray, np.generic))
            if raw.dtype.kind in "OSUT" if on_numpy else not raw.device.endswith("CPU:0") or raw.dtype is tf.string:
                return False
        return True

    def _copy(self, raw: Raw) -> Raw:
        return tf.convert_to_tensor(raw) if self.is_variable(raw) else raw  # no tensor can be overwritten

    def _takes_adjoints(self, sums: bool = False) -> bool:
        return tf.executing_eagerly() or (sums and not _hooks.under_xla() and not _hooks.vectorizing())

    def _equal(self, a: Size, b: Size) -> Any:
        if not tf.is_tensor(a) and not tf.is_tensor(b):
            return a == b
        return tf.equal(tf.cast(a, tf.int64), tf.cast(b, tf.int64))  # in a plain tf.Graph, == compares identities

    def _trace(self) -> Any:
        return tf.compat.v1.get_default_graph()

    def _spoiling_gradients(self, raw: Raw, sources: Sequence[Raw], failed: Raw) -> Raw:
        def adjoint(gradient: Raw, wanted: Sequence[bool], *raws: Raw) -> list[Raw]:
            blanks = [self.where(failed, math.nan, _scalar(0, source.dtype)) for source in raws[1:]]
            spread = [self.broadcast_to(blank, self.shape(source)) for blank, source in zip(blanks, raws[1:])]
            return [self.where(failed, math.nan, gradient), *spread]

        return self._nonlinear([raw, *sources], lambda raw, *_: raw, adjoint, "operands")

    def _drop_gradient(self, condition: Raw, raw: Raw) -> Raw:
        if not self._takes_adjoints(True):
            return self.where(condition, raw, None)
        return self.linear(raw, tf.identity, lambda gradient: self.where(condition, gradient, None))  # no pass forward

    def _split(self, raw: Raw, axis: int, sizes: Sequence[int]) -> Sequence[Raw]:
        if raw.shape.rank > _MAX_RANK:
            raw, before, after = self._around(raw, axis)
            return [
                self.reshape(part, [*before, size, *after]) for part, size in zip(self._split(raw, 1, sizes), sizes)
            ]
        if "float8" in raw.dtype.name:
            return super()._split(raw, axis, sizes)
        return tf.split(raw, list(sizes), axis)

    def _concat_along(self, raws: Sequence[Raw], axis: int) -> Raw:
        if raws[0].shape.rank <= _MAX_RANK:
            return tf.concat(list(raws), axis)
        parts = [self._around(raw, axis) for raw in raws]
        joined = tf.concat([part[0] for part in parts], 1)
        return self.reshape(joined, [*parts[0][1], self.shape(joined)[1], *parts[0][2]])

    def _nonlinear(
        self, raws: Sequence[Raw], forward: Callable[..., Raw], adjoint: Callable[..., Sequence[Raw]], saves: Saved
    ) -> Raw:
        raws, wanted = [self.convert(raw, None) for raw in raws], [True] * len(raws)

        def with_gradient(*raws: Raw) -> tuple[Raw, Callable[[Raw], Sequence[Raw]]]:
            result = forward(*raws)
            result = tf.identity(result) if any(result is raw for raw in raws) else result
            saved = raws if saves == "operands" else [result] if saves == "result" else []
            return result, lambda gradient: adjoint(tf.convert_to_tensor(gradient), wanted, *saved)

        if not tf.executing_eagerly():
            return tf.custom_gradient(with_gradient)(*raws)
        with _hooks.stop_recording():  # as tf.custom_gradient does, but without its slow search for variables
            result, backward = with_gradient(*raws)
        _hooks.record_operation("rfx", [result], raws, backward)
        return result


TF = TensorFlowBackend()
