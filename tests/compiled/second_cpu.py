"""Runs programs eagerly with their data on ``cpu:1``. Devices are set before a framework starts, so this is a process.

Usage: python -m tests.compiled.second_cpu jax|tf [PROGRAM ...]
"""

import contextlib
import sys

import numpy as np

import rfx
from tests.support import programs


def on_jax():
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    return lambda array: jax.device_put(array, jax.devices()[1]), contextlib.nullcontext()


def on_tf():
    import tensorflow as tf

    two = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)
    return lambda array: tf.identity(tf.constant(array)), tf.device("cpu:1")  # its ops run where this scope says


def main(framework, *names):
    put, scope = {"jax": on_jax, "tf": on_tf}[framework]()
    with scope:
        for name in names or programs.PROGRAMS:
            program = programs.PROGRAMS[name]
            inputs = [np.clip(a, -99, 99).astype(np.int32) if a.dtype.kind == "i" else a for a in program.inputs()]
            for lengths_too in (True, False):
                results = program.bind()(*[put(a) if lengths_too or a.dtype.kind == "f" else a for a in inputs])
                program.assert_results([np.asarray(raw) for raw in results])
                data = [raw for raw in results if (lengths_too and raw.shape) or np.asarray(raw).dtype.kind == "f"]
                assert all(str(raw.device).lower().endswith(("cpu:1", "cpu_1")) for raw in data), (name, lengths_too)
        x = rfx.from_padded(put(np.ones((2, 3), np.float32)), [3, 1])
        made = [x, x.dims[1].get_size_tensor(like=x), rfx.sequence_mask(x.dims, like=x)]
        assert [y.device for y in made] == ["cpu:1"] * 3


if __name__ == "__main__":
    main(*sys.argv[1:])
