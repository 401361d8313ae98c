import jax
import numpy as np
import pytest

from rfx._backends import backend_named

pytestmark = pytest.mark.jax


@pytest.mark.parametrize(
    "op, shape, axis",
    [("sum", (4, 1003, 80), 1), ("max", (4, 1003, 80), 1), ("min", (300, 1000), 1), ("max", (40, 1000), 1)],
)
def test_a_large_reduction_passes_nan_on_and_shares_the_gradient_of_ties(op, shape, axis):
    values = np.random.default_rng(0).integers(0, 300, shape).astype(np.float32)  # with ties, and exact sums
    values[0, -1], values[1, 5] = 300, np.nan

    def with_gradient(reduce, values):
        result, backward = jax.vjp(reduce, values)
        return result, backward(jax.numpy.ones_like(result))[0][2:]

    found = jax.jit(with_gradient, static_argnums=0)(lambda raw: backend_named("jax").reduce(op, raw, axis, 0), values)
    expected = jax.jit(with_gradient, static_argnums=0)(lambda raw: getattr(raw, op)(axis), values)
    np.testing.assert_array_equal(found[0], getattr(values, op)(axis))
    np.testing.assert_allclose(found[1], expected[1], rtol=1e-6)


@pytest.mark.parametrize("op", ["max", "min"])
@pytest.mark.parametrize("shape", [(4, 1003, 80), (4000, 80), (4, 3)], ids=str)
def test_infinities_are_not_taken_for_nan(op, shape):
    values = np.ones(shape, np.float32)
    values[0], values[1], values[2, :2] = np.inf, -np.inf, np.inf
    values[2, 0], values[3, 1] = -np.inf, np.nan
    found = jax.jit(lambda raw: backend_named("jax").reduce(op, raw, 1, 0))(values)
    np.testing.assert_array_equal(found, getattr(values, op)(1))
