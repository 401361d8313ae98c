import numpy as np
import pytest

import rfx
from rfx import Dim
from rfx.data import collate
from tests.support.modes import weights


def test_numbers_and_lists_become_numpy_and_dtype_casts(array):
    n = Dim(2)
    assert [rfx.convert_to_tensor(value).dtype for value in (True, 1, 1.5)] == ["bool", "int64", "float64"]
    assert type(rfx.convert_to_tensor([1, 2], dims=[n]).raw_tensor) is np.ndarray
    x = rfx.convert_to_tensor(array([1, 2]), dims=[n], dtype="float16", name="x")
    assert (x.dtype, x.name, x.to_list()) == ("float16", "x", [1, 2])
    for value, dims in [(300, []), ([1, 300], [n])]:
        with pytest.raises(ValueError, match="does not fit dtype uint8"):
            rfx.convert_to_tensor(value, dims=dims, dtype="uint8")
    with pytest.raises(ValueError, match="use from_list"):
        rfx.convert_to_tensor([[1], [2, 3]], dims=[n, Dim(2)])
    with pytest.raises(TypeError, match="masked array"):
        rfx.convert_to_tensor(np.ma.array([1, 2], mask=[0, 1]), dims=[n])


def test_from_padded_names_the_dims_and_gives_them_the_arrays_capacity(array):
    raw = array(np.zeros((2, 4, 3)))
    x = rfx.from_padded(raw, array(np.array([2, 1], np.uint8)))
    batch, time, feature = x.dims
    assert x.raw_tensor is raw and x.feature_dim == feature == Dim(3, name="feature")
    assert (batch.name, batch.dimension, batch.capacity, batch.dyn_size_ext.to_list()) == ("batch", None, 2, 2)
    assert (time.name, time.capacity, time.dyn_size_ext.to_list()) == ("time", 4, [2, 1])
    y = rfx.from_padded(raw, (0, 4), batch=batch, time_name="labels")
    assert y.dims[0] is batch and y.dims[1].name == "labels"
    assert rfx.from_padded(array(np.zeros((0, 4))), []).to_list() == []


def test_from_padded_refuses_lengths_that_do_not_fit(array):
    raw = array(np.zeros((2, 4)))
    for error, message, call in [
        (TypeError, "must be integers", lambda: rfx.from_padded(raw, [2.0, 1.0])),
        (ValueError, "one per sequence", lambda: rfx.from_padded(raw, [2, 1, 1])),
        (ValueError, "one per sequence", lambda: rfx.from_padded(raw, 2)),
        (ValueError, "1 axes", lambda: rfx.from_padded(raw[0], [1] * 4)),
        (ValueError, "needs 3 positions", lambda: rfx.from_padded(raw, [2, 1], batch=Dim(3))),
        (TypeError, "expected a Dim", lambda: rfx.from_padded(raw, [2, 1], batch=2)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_from_list_pads_with_zeros_and_promotes(array):
    x = rfx.from_list([array(np.ones((2, 1), np.int32)), [], array(np.full((1, 1), 0.5, np.float32))])
    assert type(x.raw_tensor) is type(array([0])) and x.dtype == "float32"
    assert np.asarray(x.raw_tensor).tolist() == [[[1], [1]], [[0], [0]], [[0.5], [0]]]
    assert x.dim("time").dyn_size_ext.to_list() == [2, 0, 1]
    assert rfx.from_list([]).to_list() == [] and rfx.from_list([[], []]).to_list() == [[], []]
    with pytest.raises(ValueError, match="from_list: sequence 1 has the features"):
        rfx.from_list([array(np.ones((2, 1))), array(np.ones((2, 3)))])
    with pytest.raises(ValueError, match="from_list: a sequence is a scalar"):
        rfx.from_list([1, 2])


def test_from_list_passes_gradients_in_every_mode(mode):
    def run(a, b):
        return [rfx.from_list([a, b]).raw_tensor]

    inputs = [np.array([1.0, 2.0, 3.0]), np.array([4.0, 5.0])]
    if mode.differentiable:
        [result], gradients = mode.run_with_gradients(run, inputs)
        np.testing.assert_allclose(np.concatenate(gradients), weights((2, 3)).ravel()[:5])
    else:
        [result] = mode.run(run, inputs)
    assert result.tolist() == [[1, 2, 3], [4, 5, 0]]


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


@pytest.mark.parametrize(
    ("lists", "names"),
    [
        ([[[1, 2], [3]], [], [[4], [], [5, 6, 7]]], "batch time time2"),
        ([[[1, 2], [3, 4]], [[5]]], "batch time time2"),
        ([[[[1, 2]], [[3, 4], [5, 6]]], [[[7, 8]]]], "batch time time2 feature"),
        ([[[[1], [2, 3]]], [[[4]]]], "batch time time2 time3"),
    ],
)
def test_from_list_takes_lists_that_are_ragged_further_in(lists, names):
    x = rfx.from_list(lists)
    assert x.to_list() == lists and [dim.name for dim in x.dims] == names.split() and x.dtype == "int64"


def test_from_list_refuses_lists_of_uneven_depth():
    with pytest.raises(ValueError, match="from_list: .*Nest them all equally deep"):
        rfx.from_list([[[1, 2], 3]])
