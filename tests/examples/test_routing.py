import pytest
import torch

import rfx
from examples.routing import Mixture, main
from rfx.testing import assert_close, assert_padding_invariant


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = Mixture(size=4, count=3)
    model.router.bias.data = torch.tensor([0.0, -100.0, 0.0, 0.0])
    return model


def route_one(model, token):
    gate, choice = model.router(token).softmax(0).max(0)
    return model.experts[choice](token) * gate if choice < len(model.experts) else token


def test_values_and_gradients_are_those_of_a_loop_over_the_tokens(model):
    rows = [torch.randn(n, 4, requires_grad=True) for n in [9, 0, 5]]
    y, loads = model(rfx.from_list(rows).copy_masked(float("nan")))
    expected = [[route_one(model, token) for token in row] for row in rows]
    assert_close(y, expected)
    assert loads[1] == 0 < min(loads[0], loads[2]) and sum(loads) < 14
    leaves = [*rows, *model.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(rfx.reduce_sum(y, axis=y.dims).raw_tensor, leaves),  # the idle expert is in the graph too
        torch.autograd.grad(sum(token.sum() for row in expected for token in row), leaves, materialize_grads=True),
    )


def test_nothing_leaks(model):
    assert_padding_invariant(lambda x: model(x)[0], rfx.from_list([torch.randn(n, 4) for n in [9, 0, 5]]))


def test_it_prints_the_idle_expert(capsys):
    main()
    assert "expert 1: 0 tokens, gradient norm 0.00" in capsys.readouterr().out
