"""What a graph does for wide rows, and that it knows its own shapes."""

import numpy as np
import pytest
import tensorflow as tf

import rfx
from rfx_tf._backend import arrays
from tests.support import modes, programs

pytestmark = pytest.mark.tf
LENGTHS = np.array([3, 0, 1])
VALID = np.arange(3) < LENGTHS[:, None]
VALUES = np.where(VALID[..., None], np.sin(np.arange(3 * 3 * 32.0)).reshape(3, 3, 32) * 2, np.nan)
ON_THE_CPU_ONLY = {"RaggedTensorToTensor", "SegmentSum"}


class KnownFeatures(modes.TensorFlowFunction):
    def signature(self, raws):
        known = [raw.shape[-1:] if raw.dtype.is_floating else [] for raw in raws]
        return [tf.TensorSpec([*[None] * (raw.ndim - len(last)), *last], raw.dtype) for raw, last in zip(raws, known)]


GRAPH = KnownFeatures("tf-function")


def model(raw, lengths):
    x = rfx.from_padded(raw, lengths)
    batch, time, feature = x.dims
    centred = rfx.clip_by_value(x, -1, 1) - rfx.reduce_mean(x * x, axis=time)
    y = rfx.softmax(centred, axis=time) + rfx.log_softmax(x, axis=feature) - rfx.reduce_max(x, axis=time)
    y = rfx.apply(tf.tanh, y, in_dims=[feature], out_dims=[feature])
    packing = rfx.Packing([batch, time], capacity=6)
    return [(y.copy_masked(0.5)).raw_tensor, packing.reduce(packing.pack(x), "mean").raw_tensor]


def kinds_of_ops(function):
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *[node for inner in graph.library.function for node in inner.node_def]]
    return {node.op for node in nodes}


def traced(fn):
    raws = GRAPH.arrays([VALUES, LENGTHS])
    return GRAPH.wrap(fn, raws).get_concrete_function()


@pytest.mark.parametrize("program", programs.PROGRAMS.values(), ids=repr)
@pytest.mark.again
def test_the_ops_for_wide_rows_give_the_values_and_gradients_of_plain_loops(program, monkeypatch):
    monkeypatch.setattr(arrays, "_WIDE_ROW", 1)
    programs.check(GRAPH, program)


@pytest.mark.parametrize("lengths, width", [(LENGTHS, 3), ([0, 0], 3), ([0, 0], 0), ([], 3)])
def test_wide_rows_give_what_eager_mode_gives(lengths, width):
    inputs = [VALUES[: len(lengths), :width], np.array(lengths, np.int64)]
    for found, wanted in zip(*[sum(mode.run_with_gradients(model, inputs), []) for mode in (GRAPH, modes.TF)]):
        np.testing.assert_allclose(found, wanted, atol=1e-12, equal_nan=False)


@pytest.mark.again
def test_wide_rows_have_a_second_order_and_a_forward_mode():
    def loss(raw, lengths):
        return sum(tf.reduce_sum(y**3) for y in model(raw, lengths))

    def derivatives(raw, lengths):
        with tf.GradientTape() as outer:
            outer.watch(raw)
            with tf.GradientTape() as inner:
                inner.watch(raw)
                total = loss(raw, lengths)
            size = tf.reduce_sum(inner.gradient(total, raw) ** 2)
        with tf.autodiff.ForwardAccumulator(raw, tf.ones_like(raw)) as forward:
            total = loss(raw, lengths)
        return [outer.gradient(size, raw), forward.jvp(total)]

    for found, wanted in zip(*[mode.run(derivatives, [VALUES, LENGTHS]) for mode in (GRAPH, modes.TF)]):
        np.testing.assert_allclose(found, wanted, 1e-9, equal_nan=False)


def test_a_graph_that_was_traced_before_can_be_vectorized():
    function = tf.function(lambda raw: rfx.from_padded(raw, tf.constant(LENGTHS)).copy_masked(7).raw_tensor)
    wanted = function(tf.constant(VALUES))
    found = tf.vectorized_map(function, tf.constant(np.stack([VALUES] * 2)))
    assert (found == wanted).numpy().all() and (wanted[~VALID] == 7).numpy().all()


def test_a_saved_model_has_no_op_that_only_the_cpu_runs(tmp_path):
    module, raws = tf.Module(), GRAPH.arrays([VALUES, LENGTHS])
    module.run = GRAPH.wrap(model, raws)
    assert ON_THE_CPU_ONLY <= kinds_of_ops(module.run.get_concrete_function())
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert not ON_THE_CPU_ONLY & kinds_of_ops(loaded.run.concrete_functions[0])


@pytest.mark.parametrize("length", [2048, 200_000])
def test_a_long_mean_of_wide_rows_keeps_its_digits(length):
    def run(raw, lengths):
        x = rfx.from_padded(raw, lengths)
        return [rfx.reduce_mean(x, axis=x.dims[1]).raw_tensor]

    np.testing.assert_allclose(GRAPH.run(run, [np.full((1, length, 32), 0.1, np.float32), [length]])[0], 0.1, 3e-5)


@pytest.mark.parametrize("reduce", [rfx.reduce_max, rfx.reduce_min])
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_an_extreme_of_wide_rows_passes_on_nan_and_infinities(reduce, special):
    def run(raw, lengths):
        x = rfx.from_padded(raw, lengths)
        return [reduce(x, axis=x.dims[1]).raw_tensor]

    values = np.ones((9, 9, 41), np.float32)
    values[range(9), range(9)] = special
    inputs = [values, np.array([1, 9, 9, 0, 4, 9, 7, 9, 9])]
    np.testing.assert_array_equal(GRAPH.run(run, inputs), modes.NUMPY.run(run, inputs))


def test_an_array_is_not_cut_to_its_own_width():
    function = traced(lambda raw, lengths: rfx.from_padded(raw, lengths).raw_tensor)
    assert not {"Slice", "StridedSlice", "Reshape"} & kinds_of_ops(function)


def test_a_shape_that_is_first_read_in_a_branch_serves_after_it():
    def run(raw, lengths):
        def total():
            x = rfx.from_padded(raw, lengths)
            return rfx.reduce_sum(x, axis=x.dims).raw_tensor

        return [tf.cond(lengths[0] > 0, total, lambda: -total()) + total()]

    np.testing.assert_allclose(GRAPH.run(run, [VALUES, LENGTHS])[0], 2 * np.nansum(VALUES))
