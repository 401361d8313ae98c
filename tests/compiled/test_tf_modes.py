"""The catalogue under XLA and in a SavedModel, for values and gradients."""

import pickle
import subprocess
import sys

import pytest
import tensorflow as tf

from tests.compiled import table
from tests.support import modes

pytestmark = pytest.mark.tf


def _traced(fn, raws, **options):
    signature = [tf.TensorSpec([None] * raw.shape.rank, raw.dtype) for raw in raws]
    return tf.function(fn, input_signature=signature, autograph=False, **options)


@pytest.mark.slow
def test_values_and_gradients_under_xla():
    table.check(modes.TF, lambda fn, raws: _traced(fn, raws, jit_compile=True), table.cases("XLA"), table.BATCHES[1:])


@pytest.mark.parametrize("program", table.SIZED, ids=str)
def test_xla_asks_for_a_capacity(program):
    raws = modes.TF.arrays(program.inputs())
    with pytest.raises(ValueError, match="XLA lets no shape depend on values.*Pass capacity="):
        _traced(program.bind(), raws, jit_compile=True)(*raws)


_SERVE = """if True:
    import pickle, sys
    sys.modules["rfx"] = sys.modules["rfx_tf"] = None  # importing them would fail
    import tensorflow as tf

    model = tf.saved_model.load(sys.argv[1])
    inputs, seeds = pickle.load(sys.stdin.buffer)
    raws = [tf.constant(values) for values in inputs]
    sources = [raw for raw in raws if raw.dtype.is_floating]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        results = model.run(*raws)
    gradients = tape.gradient([y for y in results if y.dtype.is_floating], sources, list(map(tf.constant, seeds)))
    pickle.dump([[raw.numpy() for raw in raws] for raws in (results, gradients)], sys.stdout.buffer)
"""


@pytest.mark.slow
def test_a_saved_model_gives_values_and_gradients_in_a_process_without_rfx(tmp_path):
    joint, arrays, model = table.Joint(table.cases("SavedModel")), table.BATCHES[1], tf.Module()
    model.run = _traced(joint.function(), modes.TF.arrays(joint.inputs(table.BATCHES[0])))
    tf.saved_model.save(model, str(tmp_path))
    eager = modes.NUMPY.run(joint.function(), joint.inputs(arrays))
    seeds = [modes.weights(y.shape).astype(y.dtype) for y in eager if y.dtype.kind == "f"]
    served = subprocess.run(
        [sys.executable, "-c", _SERVE, str(tmp_path)],
        input=pickle.dumps((joint.inputs(arrays), seeds)),
        stdout=subprocess.PIPE,
        check=True,
    )
    joint.assert_right(arrays, *pickle.loads(served.stdout))
