"""What is particular to rfx_tf.function."""

import gc
import inspect
import weakref

import numpy as np
import pytest
import tensorflow as tf

import rfx
import rfx_tf
from tests.compiled.compilers import Compiler, assert_same, encoder

pytestmark = pytest.mark.tf


@pytest.fixture
def compiler():
    return Compiler("tf")


class Scale(tf.Module):
    def __init__(self, factor):
        self.factor = factor
        self.weight = None

    @rfx_tf.function
    def __call__(self, x):
        if self.weight is None:
            self.weight = tf.Variable(self.factor)
        return x * self.weight


def test_extents_of_zero_and_one_use_the_same_trace(compiler):
    compiled = compiler(encoder)
    for lengths, width in [([1], 1), ([], 0), ([0, 0], 0), ([3, 2], 4)]:
        x = compiler.batch(lengths, width)
        assert_same(compiled(x), encoder(x))
    assert compiler.graphs == 1


def test_static_dims_keep_their_size_in_the_trace(compiler):
    shapes = []
    compiler(lambda x: shapes.append(x.raw_tensor.shape.as_list()))(compiler.batch([2, 3]))
    assert shapes == [[None, None, 3]]


def test_python_arguments_retrace_as_in_tf_function_but_stay_general(compiler):
    compiled = compiler(lambda x, training: rfx.reduce_sum(x, axis=x.dims) if training else x.dims[1])
    for lengths in ([1], [2, 1]):
        x = compiler.batch(lengths, features=1)
        assert float(compiled(x, True)) == np.nansum(x.raw_tensor) and compiled(x, False) is x.dims[1]
    assert compiler.graphs == 2


def test_autograph_rewrites_the_users_branches_and_loops(compiler):
    @rfx_tf.function
    def grow(x):
        factor = 1.0
        while rfx.reduce_sum(x * factor, axis=x.dims).raw_tensor < 10:
            factor *= 2
        return x * factor

    class Module:
        @rfx_tf.function
        def flip(self, x):
            return -x if tf.constant(True) else x

    x = compiler.batch([2, 1], features=1)
    assert grow(x).to_list() == [[[0], [4]], [[8]]]
    assert rfx_tf.function(lambda x: -x.raw_tensor if tf.constant(True) else x.raw_tensor)(x)[0, 1] == -1
    assert Module().flip(x.raw_tensor)[0, 1] == -1


def test_each_instance_has_its_own_traces_and_variables_and_is_freed(compiler):
    x, two, three = compiler.batch([2], features=1), Scale(2.0), Scale(3.0)
    assert (two(x).to_list(), three(x).to_list(), Scale(4.0)(x).to_list()) == ([[[0], [2]]], [[[0], [3]]], [[[0], [4]]])
    alive = weakref.ref(two)
    del two
    gc.collect()
    assert alive() is None


def test_a_wrapped_module_shows_its_variables_and_they_get_gradients(compiler):
    compiled, x = rfx_tf.function(Scale(2.0)), compiler.batch([2, 1], features=1)
    with tf.GradientTape() as tape:
        loss = rfx.reduce_sum(compiled(x), axis=x.dims).raw_tensor
    assert [float(gradient) for gradient in tape.gradient(loss, compiled.trainable_variables)] == [3]


def test_a_variable_in_a_tensor_is_read_at_each_call():
    variable = tf.Variable([1.0, 2.0])
    x, compiled = rfx.convert_to_tensor(variable, dims=[rfx.Dim(2, name="n")]), rfx_tf.function(lambda x: x * x)
    compiled(x)
    variable.assign([3.0, 4.0])
    with tf.GradientTape() as tape:
        y = compiled(x)
    assert y.to_list() == [9, 16] and tape.gradient(y.raw_tensor, variable).numpy().tolist() == [6, 8]


def test_it_can_be_called_from_a_plain_tf_function(compiler):
    inner = compiler(encoder)

    @tf.function(input_signature=[tf.TensorSpec([None, None, 3]), tf.TensorSpec([None], tf.int64)])
    def outer(raw, lengths):
        return inner(rfx.from_padded(raw, lengths))[1].raw_tensor

    x = compiler.batch([2, 1])
    assert outer(x.raw_tensor, [2, 1]).numpy().tolist() == encoder(x)[1].to_list()


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(TypeError, match="expected a function or a module, got int"):
        rfx_tf.function(3)
    with pytest.raises(TypeError, match="leave out input_signature"):
        rfx_tf.function(encoder, input_signature=[tf.TensorSpec([None])])


def test_a_function_and_a_bound_method_keep_their_signatures():
    class Layer:
        @rfx_tf.function
        def call(self, x, training=False):
            return x

    assert str(inspect.signature(Layer.call)) == "(self, x, training=False)"
    assert str(inspect.signature(Layer().call)) == "(x, training=False)"
