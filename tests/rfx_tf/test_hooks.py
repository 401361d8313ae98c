"""Each private name of TensorFlow's that rfx relies on still means what it did."""

import numpy as np
import pytest
import tensorflow as tf

from rfx_tf import _hooks

pytestmark = pytest.mark.tf


def test_taping_is_seen_only_while_a_tape_records():
    with tf.GradientTape():
        assert _hooks.taping()
        with _hooks.stop_recording():
            assert not _hooks.taping()
    assert not _hooks.taping()


def test_a_recorded_operation_has_the_given_gradient():
    x, y = tf.constant(1.0), tf.constant(5.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        _hooks.record_operation("rfx", [y], [x], lambda gradient: [3 * gradient])
    assert float(tape.gradient(y, x)) == 3


def test_memory_is_not_copied():
    x = tf.range(100)
    assert np.shares_memory(_hooks.memory(x), _hooks.memory(x)) and _hooks.memory(x).tolist() == list(range(100))


@pytest.mark.parametrize("xla", [False, True])
def test_xla_is_seen_in_its_own_traces(xla):
    seen = []
    tf.function(lambda: seen.append(_hooks.under_xla()), jit_compile=xla, autograph=False).get_concrete_function()
    assert seen == [xla] and not _hooks.under_xla()


def test_vectorizing_is_seen_in_a_vectorized_map_and_in_no_other_trace():
    seen = []

    def note(x):
        seen.append(_hooks.vectorizing())
        return x + 1

    note(tf.ones(2))
    tf.function(note, autograph=False)(tf.ones(2))
    tf.vectorized_map(note, tf.ones(2))
    assert seen == [False, False, True]


def test_saving_is_seen_in_the_traces_for_a_saved_model(tmp_path):
    seen, module = [], tf.Module()
    module.run = tf.function(lambda: seen.append(_hooks.saving()), input_signature=[], autograph=False)
    module.run()
    tf.saved_model.save(module, str(tmp_path))
    assert seen[0] is False and seen[-1] is True and not _hooks.saving()
