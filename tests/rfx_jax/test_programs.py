"""The whole catalogue on JAX with its default 32 bits. The drawn examples of tests/ops run with 64."""

import jax
import numpy as np
import pytest

from tests.support import modes, programs

pytestmark = pytest.mark.jax
each_program = pytest.mark.parametrize("program", programs.PROGRAMS.values(), ids=repr)


@each_program
def test_eager_calls_run_the_kernels(program):
    programs.check(modes.JAX, program, gradients=False)
    assert set(modes.JAX.kernel_calls) - {"plan", "extremes"}


@each_program
@pytest.mark.again
def test_values_and_gradients_under_jit_vmap_and_jvp(program):
    """One compilation for it all: two batches side by side, each with its gradient and a derivative forward."""
    fn, mode = program.bind(programs.CAPACITY), modes.JAX_JIT
    batches = [programs.batch(), programs.batch((1, 4, 4), seed=1)]

    def run(values, *others):
        direction = np.asarray(modes.weights(values.shape), values.dtype)
        results, tangents = jax.jvp(lambda values: fn(values, *others), [values], [direction])
        floats = [tangent for tangent in tangents if tangent.dtype == values.dtype]
        slope = sum((tangent * modes.weights(tangent.shape)).sum() for tangent in floats)
        return *results, mode.with_gradients(fn, values, *others)[1][0], slope

    stacked = mode.run(jax.vmap(run), [np.stack(arrays) for arrays in zip(*map(program.inputs, batches))])
    for arrays, (*results, gradient, slope) in zip(batches, zip(*stacked), strict=True):
        program.assert_results(results, arrays)
        program.assert_gradients([gradient], arrays)
        assert slope == pytest.approx((gradient * modes.weights(gradient.shape)).sum(), rel=1e-3, abs=1e-4)


@each_program
@pytest.mark.again
def test_a_batch_of_no_sequences_under_jit(program):
    programs.check(modes.JAX_JIT, program, programs.CAPACITY, programs.batch(()), gradients=False)


@pytest.mark.parametrize("name", ["pack_and_pad", "select_in_each_sequence"])
def test_a_gradient_outside_jit_needs_no_capacity(name):
    programs.check(modes.JAX, programs.PROGRAMS[name])
