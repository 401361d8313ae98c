"""How kernels read and make TensorFlow's arrays."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rfx._frameworks import Array, Backend, Raw, numpy_dtype

from .. import _hooks

_ALIGNMENT = 64  # TensorFlow's kernels crash on memory that is aligned to less


class TensorFlowMemory(Backend):
    def view(self, raw: Raw) -> Array | None:
        if isinstance(raw, np.generic):  # a size that NumPy has worked out
            return np.asarray(raw) if tf.executing_eagerly() else None
        if not tf.executing_eagerly() or self.on_device(raw) or raw.dtype == tf.string:
            return None
        return self._memory(raw)

    def _memory(self, raw: Raw) -> Array:
        array = np.asarray(_hooks.memory(self.convert(raw, None)))
        return array if array.dtype.isbuiltin == 1 else array.view(f"uint{8 * array.itemsize}")

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any], zeroed: bool = False) -> Array:
        memory = (np.zeros if zeroed else np.empty)(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # `memory.ctypes` takes longer
        return np.ndarray(shape, dtype, memory, -start % _ALIGNMENT)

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
