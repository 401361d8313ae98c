"""Every check of values fails in TensorFlow's graphs, and gives NaN under plain XLA."""

import re

import numpy as np
import pytest
import tensorflow as tf

import rfx
import rfx_tf
from tests.support import failing, modes, programs
from tests.support.failing import CASES, VALUES

pytestmark = pytest.mark.tf
run = failing.joint(CASES)


def arrays(case=None):
    return modes.TF.arrays(failing.inputs(CASES, case))


def with_gradients(fn, raws):
    with tf.GradientTape() as tape:
        tape.watch(raws[::2])
        results = fn(*raws)
    return results, tape.gradient(list(results[::2]), list(raws[::2]))


def assert_each_raises(call, in_order=False):
    """Asserts run in any order, so one that follows from the first may be the one that is reported."""
    failing.assert_right(call(None), CASES)
    for case in CASES:
        message = re.escape(case.message) if in_order else r"assertion failed: \[[\w.]+: "
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            call(case)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["tf.function", "XLA", "XLA in tf.function", "XLA in XLA"])
def test_each_check_raises(way):
    compiled = rfx_tf.function(run, jit_compile=True, autograph=False)
    if way == "tf.function":
        compiled = tf.function(run, autograph=False)
    elif way != "XLA":
        compiled = tf.function(compiled) if way == "XLA in tf.function" else rfx_tf.function(compiled, jit_compile=True)
    assert_each_raises(lambda case: compiled(*arrays(case)), in_order="tf.function" not in way)


@pytest.mark.slow
def test_each_check_raises_in_a_plain_graph_which_runs_only_what_a_result_needs():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        holders = [tf.compat.v1.placeholder(array.dtype, array.shape) for array in failing.inputs(CASES)]
        results = run(*holders)
        assert_each_raises(lambda case: session.run(results, dict(zip(holders, failing.inputs(CASES, case)))))


@pytest.mark.slow
@pytest.mark.parametrize("tape", ["inside", "outside"])
def test_plain_xla_gives_nan_for_values_and_gradients_and_the_limit_for_integers(tape):
    compiled = tf.function(run if tape == "outside" else lambda *raws: with_gradients(run, raws), jit_compile=True)
    call = compiled if tape == "inside" else lambda *raws: with_gradients(compiled, raws)
    results, gradients = call(*arrays())
    failing.assert_right(results, CASES)
    for found, wanted in zip(gradients, with_gradients(run, arrays())[1], strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-6)
    for case in CASES:
        results, gradients = call(*arrays(case))
        failing.assert_spoilt(results, CASES, case, gradients)


def test_under_xla_a_loss_raises_although_no_dim_is_returned():
    @rfx_tf.function(jit_compile=True)
    def loss(x):
        rows, frames = rfx.pack_padded(x, dims=x.dims, capacity=4)
        return rfx.reduce_mean(rows * rows, axis=frames).raw_tensor

    assert loss(rfx.from_padded(VALUES, [3, 1])) == 7.5
    with pytest.raises(ValueError, match="pack_padded: a size of 'packed' is negative or above its capacity"):
        loss(rfx.from_padded(VALUES, [3, 2]))


def test_a_function_that_has_run_without_xla_keeps_its_checks_under_it():
    inner = rfx_tf.function(CASES[0].__call__)
    good, bad = [(tf.constant(VALUES), tf.constant(lengths)) for lengths in (CASES[0].good, CASES[0].bad)]
    assert inner(*good)[0] == 10
    assert np.isnan(tf.function(lambda *raws: inner(*raws), jit_compile=True)(*bad)[0])
    with pytest.raises(tf.errors.InvalidArgumentError, match=CASES[0].message):
        rfx_tf.function(inner, jit_compile=True)(*bad)


def test_the_rows_of_a_ragged_tensor_keep_their_check():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x, indices = rfx.from_padded(tf.constant(VALUES), [3, 1]), tf.compat.v1.placeholder(tf.int32, [2])
        rows = rfx_tf.to_ragged(x * rfx.gather(x, indices=failing.over(x, indices), axis=x.dims[1])).flat_values
        assert session.run(rows, {indices: [0, 0]}).tolist() == [1, 2, 3, 16]
        with pytest.raises(tf.errors.InvalidArgumentError, match="gather: an index"):
            session.run(rows, {indices: [0, 1]})


def test_under_xla_a_check_in_a_loop_gives_nan():
    @rfx_tf.function(jit_compile=True)
    def total(x, count):
        result = tf.zeros(2)
        for index in tf.range(count):
            result += tf.ensure_shape(rfx.gather(x, indices=rfx.convert_to_tensor(index), axis=x.dims[1]).raw_tensor, 2)
        return result

    x = rfx.from_padded(VALUES, [3, 2])
    assert total(x, tf.constant(2)).numpy().tolist() == [3, 9] and np.isnan(total(x, tf.constant(3))).all()


def test_a_plain_graph_compares_sizes_by_their_values():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        assert session.run(rfx.convert_to_tensor(tf.ones(2), dims=[rfx.Dim(tf.constant(2))]).raw_tensor).sum() == 2
        size = tf.compat.v1.placeholder(tf.int32, [])
        x = rfx.convert_to_tensor(tf.ones(2), dims=[rfx.Dim(size)])
        assert session.run(x.raw_tensor, {size: 2}).sum() == 2
        with pytest.raises(tf.errors.InvalidArgumentError, match="axis 0 of the array does not fit"):
            session.run(x.raw_tensor, {size: 3})


@pytest.mark.slow
@pytest.mark.parametrize("program", programs.PROGRAMS.values(), ids=repr)
def test_the_catalogue_runs_in_a_plain_graph_of_unknown_shapes(program):
    inputs = program.inputs()
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        holders = [tf.compat.v1.placeholder(array.dtype, [None] * array.ndim) for array in inputs]
        program.assert_results(session.run(program.bind()(*holders), dict(zip(holders, inputs))))


def _overlapped(x):
    y, windows, frame = rfx.window(x, axis=x.dims[1], size=2)
    return rfx.overlap_add(y, dims=[windows, frame], out_dim=x.dims[1])


def _reduced(x):
    packing = rfx.Packing(x.dims, capacity=6)
    return packing.reduce(packing.pack(x), "mean")


def _narrowed(x):
    return rfx.convert_to_tensor(tf.concat([x.raw_tensor] * 2, 1), dims=x.dims)


@pytest.mark.parametrize("fn", [_overlapped, _reduced, _narrowed])
def test_second_order_gradients_under_xla(fn):
    def curvature(values, lengths):
        with tf.GradientTape() as outer:
            outer.watch(values)
            with tf.GradientTape() as inner:
                inner.watch(values)
                y = fn(rfx.from_padded(values, lengths))
                loss = rfx.reduce_sum(y * y * y, axis=y.dims).raw_tensor
            slope = inner.gradient(loss, values)
        return outer.gradient(slope, values)

    raws = tf.constant(VALUES), tf.constant([3, 2])
    assert curvature(*raws).numpy().any()
    np.testing.assert_allclose(tf.function(curvature, jit_compile=True)(*raws), curvature(*raws), rtol=1e-5)
