import math

import numpy as np
import pytest

import rfx
from tests.support import modes, oracle
from tests.support.oracle import check
from tests.support.strategies import in_every_mode

FUNCTIONS = {
    rfx.exp: math.exp,
    rfx.log: math.log,
    rfx.sqrt: math.sqrt,
    rfx.rsqrt: lambda value: value**-0.5,
    rfx.tanh: math.tanh,
    rfx.sigmoid: lambda value: 1 / (1 + math.exp(-value)),
    rfx.softplus: lambda value: math.log1p(math.exp(value)),
    rfx.log_sigmoid: lambda value: -math.log1p(math.exp(-value)),
}


@in_every_mode
def test_the_functions_are_pythons_and_the_padding_spoils_no_gradient(mode, draw):
    x = draw.ref(draw.order(draw.axes(high=2)), fn=lambda at: draw.random.uniform(0.2, 2))
    chosen = draw.order(FUNCTIONS)[:3]
    check(
        mode,
        lambda d, x: [function(x).copy_masked(0) for function in chosen],
        lambda x: [oracle.ref(x.axes, "float64", lambda at, f=f: FUNCTIONS[f](x(at))) for f in chosen],
        x,
        exact=False,
    )


@pytest.mark.parametrize("dtype", ["bool", "uint32", "float16", "bfloat16", "float8_e5m2", "float32"])
def test_every_real_dtype_gives_floats(array, dtype):
    for function, plain in FUNCTIONS.items():
        y = function(oracle.vector(array, [1], dtype))
        assert oracle.holds(y, array, dtype if "float" in dtype else "float32")
        assert y.to_list() == pytest.approx([plain(1)], rel=0.13 if "float8" in dtype else 0.01)


def test_the_ends_of_the_range_are_the_same_on_every_backend(array):
    x = oracle.vector(array, [0, -1, math.inf, -math.inf, -1000], "float32")
    nan, inf = math.nan, math.inf
    for function, expected in [
        (rfx.sqrt, [0, nan, inf, nan, nan]),
        (rfx.rsqrt, [inf, nan, 0, nan, nan]),
        (rfx.log, [-inf, nan, inf, nan, nan]),
        (rfx.sigmoid, [0.5, 0.268941, 1, 0, 0]),
    ]:
        np.testing.assert_allclose(function(x).to_list(), expected, atol=1e-6)


@in_every_mode
def test_logaddexp_broadcasts_and_the_padding_spoils_no_gradient(mode, draw):
    a = draw.ref(draw.order(draw.axes(high=3)))
    b = draw.ref(draw.closed_subset(a.axes))
    check(
        mode,
        lambda d, a, b: [rfx.logaddexp(a, b).copy_masked(0), rfx.logaddexp(1, a).copy_masked(0)],
        lambda a, b: [
            oracle.ref(a.axes, "float64", lambda at, y=y: np.logaddexp(a(at), y(at))) for y in (b, lambda _: 1)
        ],
        a,
        b,
        exact=False,
    )


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("mode", modes.params(mode for mode in modes.MODES + modes.JAX_X64 if mode.differentiable))
def test_logarithms_of_sums_have_finite_values_and_gradients_far_from_zero(mode, dtype):
    inf, half = math.inf, math.log(2)

    def run(*raws):
        a, b, c, d = [rfx.convert_to_tensor(raw, dims=[rfx.Dim(5, name="n")]) for raw in raws]
        return [y.raw_tensor for y in (rfx.softplus(a), rfx.log_sigmoid(b), rfx.logaddexp(c, d))]

    x = np.array([-200, 200, 0, -inf, inf], dtype)
    values, gradients = mode.run_with_gradients(run, [x, x, x, np.array([200, 200, -inf, -inf, inf], dtype)])
    expected = [[0, 200, half, 0, inf], [-200, 0, -half, -inf, 0], [200, 200 + half, 0, -inf, inf]]
    np.testing.assert_allclose(values, expected, rtol=1e-3, atol=1e-30)
    slopes = [[0, 1, 0.5, 0, 1], [1, 0, 0.5, 1, 0], [0, 0.5, 1, 0, 1], [1, 0.5, 0, 0, 0]]
    found = np.array(gradients) / modes.weights([5])
    np.testing.assert_allclose(found[:, :3], np.array(slopes)[:, :3], atol=2e-3)
    assert np.isfinite(found).all() and not found[2:, 3].any()


def test_softplus_keeps_the_digits_of_small_results_also_on_a_backend_without_its_own(array):
    x = oracle.vector(array, [-30, -1e-3, 25], "float64")
    expected = np.logaddexp(x.to_list(), 0)
    np.testing.assert_allclose(rfx.softplus(x).to_list(), expected, rtol=1e-12)
    np.testing.assert_allclose(rfx.Backend.function(x._backend, "softplus", x.raw_tensor), expected, rtol=1e-12)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float8_e5m2", "complex64"])
def test_isfinite_is_false_for_nan_and_infinities(array, dtype):
    x = oracle.vector(array, [1, math.nan, math.inf, -math.inf], dtype)
    assert rfx.isfinite(x).to_list() == [True, False, False, False]
    assert rfx.isfinite(oracle.vector(array, [2**64 - 1], "uint64")).to_list() == [True]


def test_stop_gradient_stops_it(differentiable):
    def run(raw):
        x = rfx.from_padded(raw, [1])
        return [(x * rfx.stop_gradient(x)).raw_tensor]

    (y,), (gradient,) = differentiable.run_with_gradients(run, [np.array([[3.0]])])
    assert y == 9 and gradient == pytest.approx(3 * (np.sin(0.3) + 0.25))


@pytest.mark.parametrize("name", ["tanh", "sigmoid"])
def test_functions_of_float32_have_torchs_gradients_to_the_second_order(name):
    torch = pytest.importorskip("torch")
    nan = math.nan
    raw = torch.tensor([[0.3, -1.5, 4.0], [0.9, nan, nan]], requires_grad=True)
    valid, weights = ~raw.isnan(), torch.tensor([[1.0, 2.0, 3.0], [4.0, nan, nan]])

    def orders(y, leaf, weights):
        (first,) = torch.autograd.grad(y, leaf, weights, create_graph=True)
        return y, first, torch.autograd.grad(first, leaf, weights)[0]

    rows = raw.detach()[valid].requires_grad_()
    results = orders(getattr(rfx, name)(rfx.from_padded(raw, [3, 1])).raw_tensor, raw, weights)
    for result, expected in zip(results, orders(getattr(torch, name)(rows), rows, weights[valid])):
        torch.testing.assert_close(result[valid], expected)
    assert not results[1][~valid].any() and not results[2][~valid].any()
    (plain,) = torch.autograd.grad(getattr(rfx, name)(rfx.from_padded(raw, [3, 1])).raw_tensor, raw, weights)
    torch.testing.assert_close(plain, results[1])
