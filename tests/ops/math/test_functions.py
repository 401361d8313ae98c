import math

import numpy as np
import pytest

import rfx
from tests.support import oracle
from tests.support.oracle import check
from tests.support.strategies import in_every_mode

FUNCTIONS = {
    rfx.exp: math.exp,
    rfx.log: math.log,
    rfx.sqrt: math.sqrt,
    rfx.rsqrt: lambda value: value**-0.5,
    rfx.tanh: math.tanh,
    rfx.sigmoid: lambda value: 1 / (1 + math.exp(-value)),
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
