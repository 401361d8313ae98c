"""Tensor and TensorDict as the dataclasses that trainers take apart."""

import copy
import dataclasses
import pprint

import numpy as np
import pytest
import torch
from lightning_utilities.core.apply_func import apply_to_collection

import rfx


def a_batch():
    x = rfx.from_padded(torch.tensor([[1.0, 2.0], [3.0, 9.0]], requires_grad=True) * 1, torch.tensor([2, 1]))
    ids = rfx.Tensor("ids", x.dims, raw_tensor=torch.tensor([[5, 6], [7, 0]]), sparse_dim=rfx.Dim(8, name="vocab"))
    return rfx.TensorDict(x=x, ids=ids, meta={"epoch": 3, "starts": torch.tensor([0.1, 1000.1])})


def test_replace_gives_a_tensor_of_the_new_dtype_over_the_same_dims(array):
    x = rfx.from_padded(array([[1, 2], [3, 9]]), [2, 1])
    y = dataclasses.replace(x, raw_tensor=array(np.full((2, 2), 0.5, np.float32)))
    assert (y.dims, y.dtype, y.to_list()) == (x.dims, "float32", [[0.5, 0.5], [0.5]])
    with pytest.raises(ValueError, match="needs 2 positions"):
        dataclasses.replace(x, raw_tensor=array([[1, 2]]))


def test_replace_keeps_the_entries_and_the_meta_of_a_batch():
    batch = a_batch()
    assert dataclasses.replace(batch) == batch and dataclasses.replace(batch).meta["epoch"] == 3
    assert dataclasses.replace(batch, meta={"epoch": 4}).meta == {"epoch": 4}
    assert list(rfx.TensorDict(entries=batch["x"])) == ["entries"]
    assert pprint.pformat(batch, width=10) == repr(batch)


@pytest.mark.slow
def test_true_half_precision_casts_the_floats_and_keeps_all_else():
    from lightning.fabric.plugins.precision import HalfPrecision

    batch = a_batch()
    cast = HalfPrecision("bf16-true").convert_input({"batch": batch})["batch"]
    assert [(x.dtype, x.raw_tensor.dtype) for x in cast.values()] == [
        ("bfloat16", torch.bfloat16),
        ("int64", torch.int64),
    ]
    assert cast["x"].dims == cast["ids"].dims == batch["x"].dims and cast["x"].raw_tensor.requires_grad
    assert (cast["ids"].name, cast["ids"].sparse_dim) == ("ids", batch["ids"].sparse_dim)
    assert cast.meta["epoch"] == 3 and cast.meta["starts"] is batch.meta["starts"]
    assert (cast["x"] + cast["ids"]).to_list() == [[6, 8], [10]] and batch["x"].dtype == "float32"


def test_a_collection_is_visited_without_its_lengths():
    batch, seen = a_batch(), []
    visited = apply_to_collection(batch, torch.Tensor, seen.append)
    assert [id(raw) for raw in seen] == [id(x.raw_tensor) for x in batch.values()]
    assert repr(visited["x"]).endswith(" of None")
    with pytest.raises(ValueError, match="needs 2 positions"):
        apply_to_collection(batch, torch.Tensor, lambda raw: raw[:1])


def test_no_tensor_that_a_user_holds_can_be_assigned_to():
    x = rfx.from_list([torch.ones(2)])
    for y in (x, copy.copy(x), copy.deepcopy(x), apply_to_collection(x, torch.Tensor, torch.neg)):
        for field in dataclasses.fields(y):
            with pytest.raises(AttributeError, match="dataclasses.replace"):
                setattr(y, field.name, getattr(y, field.name))
    assert copy.deepcopy(x).raw_tensor.data_ptr() != x.raw_tensor.data_ptr() and copy.deepcopy(x).dims == x.dims


def test_a_deep_copy_of_a_batch_shares_only_its_dims():
    batch = rfx.TensorDict(x=rfx.from_list([torch.ones(2)]), meta={"names": ["a"]})
    other = copy.deepcopy(batch)
    other["x"].raw_tensor.zero_(), other.meta["names"].clear()
    assert (batch["x"].to_list(), batch.meta["names"], other["x"].dims) == ([[1, 1]], ["a"], batch["x"].dims)
