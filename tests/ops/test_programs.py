"""The whole catalogue in every mode: values and gradients against plain loops, and gradients of the second order."""

import numpy as np
import pytest

from rfx._core.recipes import recipe
from tests.support import modes, programs

each_program = pytest.mark.parametrize("program", programs.PROGRAMS.values(), ids=repr)


@each_program
def test_values_and_gradients_are_those_of_plain_loops(mode, program):
    programs.check(mode, program)
    if mode.device is None:  # a plan alone would not show that the work was C's
        assert bool(set(mode.kernel_calls) - {"plan", "extremes"}) == (mode.engine == "native" and not mode.traced)


@each_program
@pytest.mark.parametrize("mode", modes.params(modes.EAGER + modes.CUDA))
def test_a_capacity_other_lengths_and_empty_batches_change_nothing(mode, program):
    programs.check(mode, program, programs.CAPACITY, programs.batch(programs.OTHER_LENGTHS), gradients=False)
    for lengths in [(0, 0), ()]:
        programs.check(mode, program, None, programs.batch(lengths))


def _float64(program):
    """The program's inputs with finite padding, which a numerical gradient needs."""
    return [
        np.nan_to_num(a, nan=0.5).astype(np.float64) if a.dtype.kind == "f" else a
        for a in program.inputs(programs.batch((2, 0, 3)))
    ]


@pytest.fixture
def unfused_attention():
    """torch's fused kernels have no second order."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel(SDPBackend.MATH):
        yield


@each_program
@pytest.mark.usefixtures("unfused_attention")
@pytest.mark.parametrize("mode", modes.params(mode for mode in modes.EAGER if mode.backend == "torch"))
def test_gradcheck_and_gradgradcheck_pass(mode, program):
    import torch

    def finite(*raws):
        return tuple(
            torch.where(y.isfinite(), y, 0) for y in program.bind()(*raws) if getattr(y, "requires_grad", False)
        )

    def run(values):
        return finite(values if values.requires_grad else values.detach().requires_grad_(), *others)

    values, *others = mode.arrays(_float64(program))
    with mode.active(), torch.random.fork_rng([]):
        torch.manual_seed(0)
        assert torch.autograd.gradcheck(run, values.requires_grad_(), fast_mode=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(run, values, fast_mode=True)


@each_program
@pytest.mark.usefixtures("unfused_attention")
@pytest.mark.parametrize("mode", modes.params(mode for mode in modes.EAGER if mode.backend == "tf"))
def test_torch_and_tensorflow_agree_on_second_order_gradients(mode, program):
    import tensorflow as tf
    import torch

    def loss(results, total_of_finite):
        return sum(total_of_finite(y) ** 3 for y in results if "float" in str(y.dtype))

    def with_torch(values, *others):
        total = loss(program.bind()(values, *others), lambda y: y[y.isfinite()].sum())
        return torch.autograd.grad(total, values, create_graph=True)

    def with_tensorflow(values, *others):
        with tf.GradientTape() as tape:
            tape.watch(values)
            results = program.bind()(values, *others)
            total = loss(results, lambda y: tf.reduce_sum(tf.where(tf.math.is_finite(y), y, 0)))
        return [tape.gradient(total, values)]

    inputs = [a.astype(np.float64) if a.dtype.kind == "f" else a for a in program.inputs()]
    expected = modes.TORCH.run_with_gradients(with_torch, inputs)
    np.testing.assert_allclose(mode.run_with_gradients(with_tensorflow, inputs), expected, 1e-7, 1e-9, equal_nan=False)


def test_the_suite_notices_a_recipe_that_reads_an_int():
    stale = recipe(lambda count: (count + 1,))
    with modes.NUMPY.active(), pytest.raises(AssertionError, match="depends on more than its pattern"):
        stale(1), stale(5)
