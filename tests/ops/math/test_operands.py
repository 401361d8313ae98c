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


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_numpy_data_goes_to_the_backend_of_its_lengths_on_either_side_of_an_operator(array, dtype):
    x = rfx.from_padded(np.ones((2, 3), dtype), array([3, 1]))
    results = [x + 1, 1 + x, x * x, x > 0, rfx.maximum(x, 0), rfx.maximum(0, x), rfx.where(x > 0, x, 0)]
    assert {type(y.raw_tensor) for y in results} == {type(array([0]))}


@pytest.mark.tf
def test_numpy_strings_move_by_tensorflows_lengths():
    import tensorflow as tf

    x = rfx.from_padded(np.array([["a", "b"], ["c", "?"]]), tf.constant([2, 1]))
    assert rfx.pack_padded(x, dims=x.dims)[0].to_list() == [b"a", b"b", b"c"]


def test_sizes_that_move_with_their_sequences_go_beside_the_data(array):
    x = rfx.from_padded(array(np.ones((2, 3))), [3, 1])
    second = rfx.convert_to_tensor(array([1]), dims=[rfx.Dim(1)])
    for y in (rfx.reverse_sequence(x, axis=x.dims[0]), rfx.gather(x, indices=second, axis=x.dims[0])):
        assert isinstance(y.dim("time").dyn_size_ext.raw_tensor, type(x.raw_tensor))


def test_a_contiguous_array_gives_contiguous_results():
    import torch

    x = rfx.from_padded(torch.ones(2, 3, 4), [3, 1])
    results = [rfx.softmax(x, axis=dim) for dim in x.dims[1:]] + [x.copy_masked(1), rfx.reduce_sum(x, axis=x.dims[1])]
    x = x.copy_transpose([x.dims[1], x.dims[0], x.dims[2]])
    results.append(rfx.apply(abs, x, in_dims=x.dims[0], out_dims=x.dims[0]))
    assert [y.raw_tensor.is_contiguous() for y in results] == [True] * 5
