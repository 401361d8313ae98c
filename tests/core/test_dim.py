import copy
import pickle

import numpy as np
import pytest

import rfx
from rfx import Dim
from tests.support import modes

BATCH = Dim(2, name="batch")


def sizes(raw, *dims):
    return rfx.convert_to_tensor(raw, dims=dims)


def test_a_named_static_dim_is_a_value_and_any_other_equals_only_itself():
    assert Dim(2, name="batch") == BATCH and len({BATCH, Dim(np.int32(2), name="batch")}) == 1
    assert pickle.loads(pickle.dumps(BATCH)) == BATCH
    assert BATCH not in (Dim(3, name="batch"), Dim(2, name="other"), Dim(2), Dim(sizes(2), name="batch"), 2, None)
    for make in (lambda: Dim(2), lambda: Dim(sizes(2), name="n"), lambda: Dim(sizes([1, 2], BATCH), name="time")):
        dim = make()
        assert dim == dim and dim != make() and copy.deepcopy(dim) == dim


def test_a_static_dim_has_no_dynamic_size():
    assert (BATCH.name, BATCH.dimension, BATCH.dyn_size_ext, BATCH.capacity) == ("batch", 2, None, None)
    assert BATCH.get_dim_value() == BATCH.get_size_tensor().to_list() == 2


def test_the_extent_is_the_capacity_or_the_largest_valid_size(array):
    lengths = sizes(array([2, 1]), BATCH)
    hyps = Dim(lengths, name="hyps")
    assert (hyps.dimension, hyps.capacity, hyps.get_dim_value()) == (None, None, 2)
    assert hyps.dyn_size_ext.to_list() == hyps.get_size_tensor().to_list() == [2, 1]
    assert hyps.dyn_size_ext.dims == (BATCH,) and hyps.dyn_size_ext.dtype == lengths.dtype
    assert Dim(lengths, capacity=5).get_dim_value() == Dim(lengths, capacity=5).capacity == 5
    for wild in (-5, 2**62):
        assert Dim(sizes(array([[2, 1], [3, wild]]), BATCH, hyps)).get_dim_value() == 3
    assert Dim(sizes(array(np.zeros(0, np.int32)), Dim(0))).get_dim_value() == 0


def test_bad_sizes_are_refused(array):
    for error, message, call in [
        (TypeError, "integers, got float64", lambda: Dim(sizes(array([1.0, 2.0]), BATCH))),
        (TypeError, "integers, got bool", lambda: Dim(sizes(array([True, True]), BATCH))),
        (TypeError, "convert_to_tensor", lambda: Dim(array([1, 2]))),
        (TypeError, "must be an int", lambda: Dim(2.0)),
        (TypeError, "must be an int", lambda: Dim(True)),
        (TypeError, "must be an int", lambda: Dim(None)),
        (TypeError, "name", lambda: Dim(2, name=3)),
        (ValueError, "is -1", lambda: Dim(-1)),
        (ValueError, f"is {10**30}", lambda: Dim(10**30)),
        (ValueError, "'t' has the negative size -1", lambda: Dim(sizes(array([1, -1]), BATCH), name="t")),
        (ValueError, "size 4, .* only 3", lambda: Dim(sizes(array([1, 4]), BATCH), capacity=3)),
        (ValueError, f"is {2**64 - 1}", lambda: Dim(sizes(array(np.array([1, 2**64 - 1], np.uint64)), BATCH))),
        (ValueError, "capacity 3", lambda: Dim(2, capacity=3)),
    ]:
        with pytest.raises(error, match=f"Dim: .*{message}"):
            call()


def test_a_bad_length_fails_in_every_mode(mode):
    def total(raw, lengths):
        x = rfx.from_padded(raw, lengths)
        return [rfx.reduce_sum(x, axis=x.dims).raw_tensor]

    assert mode.run(total, [np.ones((2, 3)), np.array([3, 1])]) == [4]
    for lengths in [[4, 1], [3, -1]] if mode.device is None else []:  # a failed assert would end the CUDA context
        with pytest.raises(mode.errors(ValueError), match="from_padded: .*time"):
            mode.run(total, [np.ones((2, 3)), np.array(lengths)])


def test_a_dim_is_immutable():
    for name in ("name", "dimension", "dyn_size_ext", "capacity", "anything"):
        with pytest.raises(AttributeError):
            setattr(BATCH, name, None)


@pytest.mark.parametrize("target", modes.params(modes.BY_BACKEND.values()))
def test_sizes_come_beside_a_tensor_or_an_array_whatever_holds_them(array, target):
    batch, time = rfx.from_padded(array(np.zeros((2, 3))), array(np.array([3, 1], np.int32))).dims
    raw = target.array([0.0])
    for like in (raw, rfx.convert_to_tensor(raw, dims=[rfx.Dim(1)])):
        for dim, sizes in ((time, [3, 1]), (batch, 2), (rfx.Dim(5), 5)):
            found = dim.get_size_tensor(like=like)
            assert (type(found.raw_tensor), found.to_list()) == (type(raw), sizes)
    assert (time.get_size_tensor(raw).dims, time.get_size_tensor(raw).dtype) == ((batch,), "int32")


def test_sizes_come_beside_the_data_in_every_mode(mode):
    def run(raw):
        x = rfx.from_padded(raw, [3, 1])
        return [raw[:, 0] + dim.get_size_tensor(like=x).raw_tensor for dim in x.dims]

    assert [y.tolist() for y in mode.run(run, [np.zeros((2, 3), np.int64)])] == [[2, 2], [3, 1]]


def test_sizes_come_to_the_device_of_like():
    import torch

    x = rfx.from_list([[1, 2], [3]])
    assert [dim.get_size_tensor(torch.ones(1, device="meta")).device for dim in x.dims] == ["meta"] * 2
    assert x.dims[1].get_size_tensor().device == "cpu"
    with pytest.raises(TypeError, match="get_size_tensor: like must be a Tensor or a raw array, got str"):
        x.dims[1].get_size_tensor("cuda")
