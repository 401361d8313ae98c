import numpy as np
import pytest

import rfx
from rfx._backends.on_numpy import numpy_dtype
from tests.support import modes
from tests.support.strategies import DTYPES


@pytest.mark.parametrize("target", modes.params(modes.BY_BACKEND.values()))
def test_to_moves_every_dtype_and_the_shared_dims_together(array, target):
    batch, hyps = rfx.from_padded(array(np.zeros((2, 2))), array([2, 1]), time_name="hyps").dims
    time = rfx.Dim(rfx.convert_to_tensor(array([[1, 2], [0, -9]]), dims=[batch, hyps]), name="time")
    entries = {
        dtype: rfx.convert_to_tensor(array(np.ones((2, 2, 2), numpy_dtype(dtype))), dims=[batch, hyps, time])
        for dtype in DTYPES
    }
    moved = rfx.TensorDict(entries, steps=rfx.range_over_dim(time), meta={"epoch": 2}).to(target.backend, "cpu")
    kind, dims = type(target.array([0])), moved["bool"].dims
    for dtype in DTYPES:
        x = moved[dtype]
        assert (type(x.raw_tensor), x.dtype, x.dims, x.to_list()) == (kind, dtype, dims, [[[1], [1, 1]], [[]]])
    assert [type(dim.dyn_size_ext.raw_tensor) for dim in dims] == [kind] * 3
    assert moved["steps"].sparse_dim is dims[2] and moved.meta == {"epoch": 2}


@pytest.mark.cuda
def test_to_a_device_takes_the_lengths_along_and_back():
    moved = rfx.TensorDict(x=rfx.from_list([[1, 2], [3]])).to("torch", "cuda")
    assert moved["x"].device == moved["x"].dim("time").dyn_size_ext.device == "cuda:0"
    assert moved.to("numpy")["x"].to_list() == moved.to("torch", "cpu")["x"].to_list() == [[1, 2], [3]]


def test_a_tensor_dict_is_an_immutable_mapping_of_tensors():
    entries = {"x": rfx.from_list([[1]])}
    batch = rfx.TensorDict(entries)
    entries.clear()
    assert list(batch) == ["x"] and len(batch) == 1 and "'x': Tensor[batch=1" in repr(batch)
    for mapping in (batch, batch.meta):
        with pytest.raises(TypeError):
            mapping["y"] = batch["x"]
    with pytest.raises(TypeError, match="the entry 'y' must be an rfx.Tensor"):
        rfx.TensorDict(y=np.zeros(2))
    with pytest.raises(ValueError, match="no backend named 'mxnet'"):
        batch.to("mxnet")


def test_to_takes_a_device_as_torch_does():
    import torch

    batch = rfx.TensorDict(x=rfx.from_list([[1, 2], [3]]), meta={"epoch": 1})
    for moved in (batch.to("meta"), batch.to(torch.device("meta"), non_blocking=True), batch.to(device="meta")):
        assert moved["x"].device == moved["x"].dim("time").dyn_size_ext.device == "meta" and moved.meta["epoch"] == 1
    assert batch.to("cpu")["x"].raw_tensor.tolist() == [[1, 2], [3, 0]]
    with pytest.raises(TypeError, match="got torch.float16. For a dtype, use rfx.cast"):
        batch.to(torch.float16)


def test_to_takes_the_number_of_a_device(monkeypatch):
    x, asked = rfx.from_list([[1.0]]), []
    monkeypatch.setattr(type(x.to("torch")._backend), "to_device", lambda _, raw, device: asked.append(device) or raw)
    assert x.to(1).to_list() == [[1.0]] and set(asked) == {1}
