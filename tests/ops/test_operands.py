"""NumPy operands beside a framework's arrays."""

import operator

import numpy as np
import pytest

import rfx


@pytest.mark.parametrize(
    "function, values, expected",
    [
        (lambda x, mask: rfx.where(mask, x, 0), [True, False], [1, 0]),
        (operator.mul, [2.0, 4.0], [2, 4]),
        (operator.truediv, [2.0, 4.0], [0.5, 0.25]),
    ],
)
def test_a_numpy_operand_overwritten_before_the_backward_pass_changes_no_gradient(function, values, expected):
    import torch

    raw, buffer, dims = torch.ones(2, dtype=torch.float64, requires_grad=True), np.array(values), [rfx.Dim(2)]
    y = function(rfx.convert_to_tensor(raw, dims=dims), rfx.convert_to_tensor(buffer, dims=dims))
    buffer[:] = values[::-1]
    y.raw_tensor.sum().backward()
    assert raw.grad.tolist() == expected
