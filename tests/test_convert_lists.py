"""Lists keep their values on the way into a Tensor, or are refused."""

import numpy as np
import pytest

import rfx
from rfx.data import collate


def test_ints_of_64_unsigned_bits_are_not_rounded():
    hashes = [[2**63 + 1, 5], [7]]
    assert rfx.from_padded(hashes[:1], [2]).to_list() == hashes[:1]
    assert collate([{"x": row} for row in hashes])["x"].to_list() == hashes
    with pytest.raises(TypeError, match="from_list: .* 64 bits"):
        rfx.from_list([[2**63 + 1, -1]])


def test_an_array_made_from_an_empty_list_sets_neither_dtype_nor_features(array):
    empty = array(np.zeros(0, np.float32))
    ids = rfx.from_list([empty, array([2**24 + 1])])
    assert (ids.dtype, ids.to_list()) == ("int64", [[], [2**24 + 1]])
    assert rfx.from_list([array([[1, 2]]), empty]).to_list() == [[[1, 2]], []]
    assert rfx.from_list([array(np.zeros(0, np.int32))]).dtype == "int32"


def test_a_list_of_frames_does_not_lose_its_gradient_silently(differentiable):
    with pytest.raises(TypeError, match="from_list: .* lose its gradient"):
        differentiable.run_with_gradients(lambda a: [rfx.from_list([[a, a], [a]]).raw_tensor], [np.ones(2)])


def test_lists_of_other_things_get_an_error_that_names_the_op():
    with pytest.raises(TypeError, match="convert_to_tensor: the lists hold"):
        rfx.convert_to_tensor([None], dims=[rfx.Dim(1)], dtype="int32")


@pytest.mark.parametrize(
    "value, dtype, error",
    [
        ([None, 1], "float32", TypeError),
        (["1"], "int32", TypeError),
        ([np.int64(300)], "uint8", ValueError),
        ([float("nan")], "int32", ValueError),
        (float("nan"), "int32", ValueError),
        (1j, "float32", TypeError),
        ([np.ma.masked_array(1, True)], None, TypeError),
    ],
)
def test_a_dtype_does_not_make_numbers_of_what_it_cannot_hold(value, dtype, error):
    with pytest.raises(error, match="convert_to_tensor: "):
        rfx.convert_to_tensor(value, dims=[rfx.Dim(len(value))] if isinstance(value, list) else [], dtype=dtype)
