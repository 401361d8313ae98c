import copy
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest

import rfx
from rfx import _stored

# sample(), pickled by rfx 0.1.0. Never write it anew: a new format gets a file of its own.
FORMAT_1 = Path(__file__).with_name("batch_v1.pkl")


def sample():
    batch, vocabulary, feature = rfx.Dim(2, name="batch"), rfx.Dim(9, name="vocabulary"), rfx.Dim(1)
    hyps = rfx.Dim(rfx.convert_to_tensor([2, 1], dims=[batch], dtype="int32"), name="hyps")
    time = rfx.Dim(rfx.convert_to_tensor([[1, 2], [0, -7]], dims=[batch, hyps]), name="time", capacity=3)
    labels = np.arange(12, dtype=np.int16).reshape(2, 2, 3)
    labels = rfx.convert_to_tensor(labels, dims=[batch, hyps, time], sparse_dim=vocabulary, name="labels")
    scores = np.array([[[0.5], [-1.5]], [[2.5], [np.nan]]], np.float32)
    scores = rfx.convert_to_tensor(scores, dims=[batch, hyps, feature], feature_dim=feature)
    entries = dict(labels=labels, scores=scores, audio=rfx.from_padded([[1.0, 2.0], [3.0, 9.0]], [2, 1]))
    entries["packed"] = rfx.pack_padded(labels, dims=labels.dims)[0]
    entries["capped"] = rfx.pack_padded(labels, dims=labels.dims, capacity=5)[0]
    return rfx.TensorDict(entries, meta={"epoch": 3, "tags": ["a", "b"]})


def check(batch):
    assert isinstance(batch, rfx.TensorDict) and batch.meta == {"epoch": 3, "tags": ["a", "b"]}
    assert {key: (x.dtype, x.to_list()) for key, x in batch.items()} == {
        "labels": ("int16", [[[0], [3, 4]], [[]]]),
        "scores": ("float32", [[[0.5], [-1.5]], [[2.5]]]),
        "audio": ("float64", [[1.0, 2.0], [3.0]]),
        "packed": ("int16", [0, 3, 4]),
        "capped": ("int16", [0, 3, 4]),
    }
    described = {
        key: [(d.name, d.dimension, d.capacity, d.get_dim_value()) for d in x.dims] for key, x in batch.items()
    }
    assert described == {
        "labels": [("batch", 2, None, 2), ("hyps", None, None, 2), ("time", None, 3, 3)],
        "scores": [("batch", 2, None, 2), ("hyps", None, None, 2), (None, 1, None, 1)],
        "audio": [("batch", None, 2, 2), ("time", None, 2, 2)],
        "packed": [("packed", None, None, 3)],
        "capped": [("packed", None, 5, 5)],
    }
    labels, scores, packed = batch["labels"], batch["scores"], batch["packed"]
    assert (labels.name, labels.sparse_dim) == ("labels", rfx.Dim(9, name="vocabulary"))
    assert scores.feature_dim is scores.dims[2]
    assert labels.dim("hyps") is scores.dim("hyps") is labels.dim("time").dyn_size_ext.dims[1]
    assert rfx.pad_packed(packed, in_dim=packed.dims[0], dims=labels.dims).to_list() == labels.to_list()


def reloaded(value, protocol=None):
    return pickle.loads(pickle.dumps(value, protocol))


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_a_batch_survives_every_pickle_protocol(protocol):
    check(reloaded(sample(), protocol))


@pytest.mark.parametrize("backend", ["torch", "tf"])
def test_a_batch_stays_on_its_backend(backend):
    batch = sample().to(backend)
    loaded = reloaded(batch)
    check(loaded)
    assert type(loaded["labels"].raw_tensor) is type(batch["labels"].raw_tensor)


def test_a_pickle_of_format_1_stays_loadable():
    check(pickle.loads(FORMAT_1.read_bytes()))


def test_a_pickle_names_nothing_of_rfx_but_the_loader():
    batch = sample()
    data = pickle.dumps([batch, rfx.Packing(batch["audio"].dims, mask=batch["audio"] > 1)], 2)
    names = {argument for code, argument, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    assert {name for name in names if name.startswith("rfx")} == {"rfx._stored load"}


def test_a_pickle_of_a_later_format_asks_for_an_upgrade(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(_stored, "_VERSION", _stored._VERSION + 1)
        data = pickle.dumps(sample())
    with pytest.raises(ValueError, match="Upgrade rfx"):
        pickle.loads(data)


def test_only_named_static_dims_are_equal_across_pickles():
    batch, hyps, unnamed = sample()["scores"].dims
    assert reloaded(batch) == batch and hash(reloaded(batch)) == hash(batch)
    assert reloaded(hyps) != hyps and reloaded(unnamed) != unnamed


def test_dims_that_look_alike_stay_distinct_and_shared_ones_shared():
    x, y = rfx.from_list([[1], [2, 3]]), rfx.from_list([[1], [2, 3]])
    first, second, other, time = reloaded([x, x * 2, y, x.dim("time")])
    assert (first + second).to_list() == [[3], [6, 9]]
    assert first.dim("time") is time and other.dim("time") != time


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize("named", [True, False])
def test_packed_rows_keep_their_order_when_moved_and_stored(backend, named):
    lengths = rfx.convert_to_tensor([2, 2], dims=[rfx.Dim(2, name="batch")])
    rows, columns = [rfx.Dim(lengths, name=name if named else None) for name in ("rows", "columns")]
    x = rfx.convert_to_tensor(np.arange(8).reshape(2, 2, 2), dims=[*lengths.dims, rows, columns])
    x, packed = reloaded(rfx.TensorDict(x=x, packed=rfx.pack_padded(x, dims=x.dims)[0]).to(backend)).values()
    batch, rows, columns = x.dims
    assert rfx.pad_packed(packed, in_dim=packed.dims[0], dims=x.dims).to_list() == x.to_list()
    with pytest.raises(ValueError, match="were packed over"):
        rfx.pad_packed(packed, in_dim=packed.dims[0], dims=[batch, columns, rows])


def test_a_deep_copy_has_its_own_values_and_the_same_dims():
    x = rfx.from_list([[1], [2, 3]])
    y = copy.deepcopy(x)
    y.raw_tensor[0, 0] = 7
    assert (x + y).to_list() == [[8], [4, 6]]
