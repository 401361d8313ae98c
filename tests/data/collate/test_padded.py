import functools
import pickle

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
import torch

from rfx.data import Source, collate, collate_rows
from tests.data.helpers import Stream, dataset


def column(*values, **options):
    return collate([{"x": value} for value in values], **options)["x"]


def test_keys_share_the_batch_dim_and_have_their_own_time_dims():
    batch = collate(
        [
            {"audio": np.ones((3, 2), np.float16), "labels": np.array([7], np.uint8), "speaker": 4, "text": "a"},
            {"text": "b", "speaker": 5, "labels": np.array([8, 9], np.uint8), "audio": np.ones((1, 2), np.float16)},
        ]
    )
    assert {key: ([dim.name for dim in x.dims], x.dtype) for key, x in batch.items()} == {
        "audio": (["batch", "audio_time", "audio_feature"], "float16"),
        "labels": (["batch", "labels_time"], "uint8"),
        "speaker": (["batch"], "int64"),
    }
    assert batch["audio"].dims[0] is batch["labels"].dims[0] is batch["speaker"].dims[0]
    assert batch["audio"].to_list() == [[[1, 1]] * 3, [[1, 1]]]
    assert batch["labels"].raw_tensor.tolist() == [[7, 0], [8, 9]]
    assert (batch["speaker"].to_list(), batch.meta["text"]) == ([4, 5], ["a", "b"])


def test_keys_may_share_a_time_dim_also_after_pickling():
    samples = [{"a": [1, 2], "b": [10, 20]}, {"a": [3], "b": [30]}]
    batch = pickle.loads(pickle.dumps(collate(samples, time_dims={"a": "time", "b": "time"}, pad_to_multiple={"a": 4})))
    assert batch["a"].dim("time") is batch["b"].dim("time")
    assert (batch["a"] + batch["b"]).to_list() == [[11, 22], [33]]


def test_feature_dims_are_equal_across_batches():
    first, second = (column(np.zeros((length, 2, 2))).dims[2:] for length in (1, 3))
    assert first == second and first[0] != first[1]


@pytest.mark.parametrize("multiple, extent", [(1, 5), (4, 8), (5, 5), ({"x": np.int32(3)}, 6)])
def test_the_time_axis_is_rounded_up(multiple, extent):
    x = column([1] * 5, [2], pad_to_multiple=multiple)
    assert (x.raw_tensor.shape, x.to_list()) == ((2, extent), [[1] * 5, [2]])


@pytest.mark.parametrize(
    "values, dtype, expected",
    [
        (([1, 2], (3,), range(2)), "int64", [[1, 2], [3], [0, 1]]),
        (([1], [0.5]), "float64", [[1], [0.5]]),
        (([True], []), "bool", [[True], []]),
        (([1], np.array([2], np.int16)), "int16", [[1], [2]]),
        (([0.1], np.array([0.2])), "float64", [[0.1], [0.2]]),
        (([], [[1, 2]], np.array([])), "int64", [[], [[1, 2]], []]),
        (([np.ones(2)], np.zeros((0, 2))), "float64", [[[1, 1]], []]),
        (([], []), "int64", [[], []]),
        ((np.zeros((0, 3), np.float32),), "float32", [[]]),
        ((torch.tensor([1, 2], dtype=torch.int32), np.arange(4, dtype=np.int32)[::-2]), "int32", [[1, 2], [3, 1]]),
        ((1, 2.5), "float64", [1, 2.5]),
        ((0.5, 2.5), "float64", [0.5, 2.5]),
        ((np.int8(1), 2, torch.tensor(3, dtype=torch.int8)), "int8", [1, 2, 3]),
    ],
)
def test_values_may_come_in_any_form(values, dtype, expected):
    x = column(*values)
    assert (x.dtype, x.to_list()) == (dtype, expected)


def test_whatever_is_not_numeric_is_listed_in_the_metadata():
    batch = collate([{"words": [], "info": {"a": 1}, "seq_tag": 7}, {"words": ["b"], "info": None, "seq_tag": 8}])
    assert not batch
    assert [batch.meta[key] for key in ("words", "info", "seq_tag")] == [[[], ["b"]], [{"a": 1}, None], [7, 8]]


@pytest.mark.parametrize(
    "samples, expected",
    [
        ([{"epoch": 3, "complete_frac": 0.5}, {"epoch": 3, "complete_frac": 0.25}], (3, 0.5, 2.5)),
        ([{"epoch": np.array(2), "complete_frac": -1, "seq_idx": 2, "num_seqs": np.int32(4)}], (2, -1, 1.75)),
        ([{"epoch": 1, "complete_frac": 1.0}, {"epoch": 2, "complete_frac": 0.25}], (2, 0.25, 1.25)),
        (Source(Stream(dataset(2))), (1, -1, None)),
        ([{"x": [1]}], (None, -1, None)),
        ([{"epoch": None, "complete_frac": None, "num_seqs": None}], (None, -1, None)),
        ([], (None, -1, None)),
    ],
)
def test_a_batch_reports_its_furthest_progress(samples, expected):
    meta = collate(samples).meta
    assert (meta["epoch"], meta["complete_frac"], meta["epoch_continuous"]) == expected


@pytest.mark.parametrize(
    "first, second, message",
    [
        (np.zeros((1, 2)), np.zeros((1, 1)), r"'x' has the feature shape \(1,\) in sample 1, but \(2,\) in sample 0"),
        (np.zeros((2, 2)), np.zeros(2), r"'x' has the feature shape \(\) in sample 1"),
        (np.zeros(2), np.zeros((2, 1)), r"'x' has the feature shape \(1,\) in sample 1"),
        (np.zeros(1, "int32"), np.zeros(1, "int64"), "'x' has the dtype int64 in sample 1, but int32 in sample 0"),
        (np.zeros(1, "int32"), [0.5], "'x' has the dtype float64 in sample 1"),
        (np.zeros(1, "uint8"), [256], "'x' has the dtype int64 in sample 1"),
        (np.float32(1), np.float64(1), "'x' has the dtype float64 in sample 1"),
        ([[1]], [[1], [2, 3]], "'x' of sample 1 cannot be made a NumPy array"),
        ([1], [1, None], "'x' of sample 1 cannot be made a NumPy array"),
        ([1], np.ma.array([1], mask=[True]), "'x' of sample 1 cannot be made a NumPy array: it would lose its mask"),
        ([1], 1, "'x' is a sequence in sample 0, but 1 in sample 1"),
        (1, None, "'x' is a number in sample 0, but None in sample 1"),
    ],
)
def test_values_that_do_not_go_together_are_named(first, second, message):
    with pytest.raises(ValueError, match=f"collate: {message}"):
        column(first, second)


def test_a_missing_key_is_named_whichever_sample_lacks_it():
    samples = [{"x": [1], "y": [1], "seq_tag": "a"}, {"x": [1], "seq_tag": "b"}]
    for order in (samples, samples[::-1]):
        with pytest.raises(ValueError, match=r"collate: sample . \(seq_tag 'b'\) has no key 'y'"):
            collate(order)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"time_dims": {"a": "t", "b": "t"}}, "'a' and 'b' are to share the Dim 't', .* 1 and 2 in sample 0"),
        ({"time_dims": {"c": "t"}}, "time_dims names the key 'c'"),
        ({"pad_to_multiple": {"c": 2}}, "pad_to_multiple names the key 'c'"),
        ({"time_dims": ["a", "b"]}, "time_dims must map keys to Dim names"),
        ({"time_dims": {"a": "batch"}}, "time_dims must map keys to Dim names other than 'batch'"),
        ({"pad_to_multiple": 0}, "pad_to_multiple must be at least 1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=f"collate: {message}"):
        collate([{"a": [1], "b": [1, 2]}], **options)


@pytest.mark.parametrize("collate_fn", [collate, functools.partial(collate_rows, length=2)])
@pytest.mark.parametrize(
    "key, values",
    [
        ("epoch", [3, 17]),
        ("epoch", ["baroque", "baroque"]),
        ("epoch", [1.5, 1.5]),
        ("epoch", [np.ones(2), np.ones(2)]),
        ("num_seqs", [2, 5]),
        ("complete_frac", ["half", "all"]),
        ("epoch_continuous", ["a", "b"]),
    ],
)
def test_a_column_that_the_progress_would_replace_is_refused(key, values, collate_fn):
    with pytest.raises(ValueError, match=f"values of their own under '{key}'.* Rename that key"):
        collate_fn([{"x": [1], key: value} for value in values])


@pytest.mark.parametrize(
    "form",
    [
        lambda values: torch.tensor(values, dtype=torch.bfloat16),
        lambda values: list(torch.tensor(values, dtype=torch.bfloat16)),
        lambda values: np.array(values, ml_dtypes.bfloat16),
        lambda values: list(np.array(values, ml_dtypes.bfloat16)),
    ],
)
def test_bfloat16_stays_bfloat16(form):
    samples = [{"x": form(values), "first": form(values)[0]} for values in ([0.5, 3], [7])]
    batch = collate(samples, pad_value=-1).to("torch")
    assert [x.raw_tensor.dtype for x in batch.values()] == [torch.bfloat16] * 2
    assert (batch["x"].raw_tensor.tolist(), batch["first"].to_list()) == ([[0.5, 3], [7, -1]], [0.5, 7])
    rows = collate_rows(samples, length=4)["x"]
    assert (rows.dtype, rows.to_list()) == ("bfloat16", [[0.5, 3, 7, 0]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_is_never_cut_off_in_silence(dtype):
    with pytest.raises(ValueError, match="cannot be made a NumPy array: .*requires grad"):
        column(torch.ones(2, dtype=dtype, requires_grad=True))


def test_a_python_number_that_the_arrays_dtype_would_make_infinite_is_refused():
    half = np.ones(1, np.float16)
    assert column(half, [0.5, -np.inf]).to_list() == [[1], [0.5, -np.inf]]
    with pytest.raises(ValueError, match="has the dtype float64 in sample 1, but float16 in sample 0"):
        column(half, [1e6])


def test_a_pad_value_may_be_bfloat16():
    batch = collate([{"x": [1.0]}, {"x": []}], pad_value=torch.tensor(-2, dtype=torch.bfloat16))
    assert batch["x"].raw_tensor.tolist() == [[1], [-2]]


def test_lists_of_any_depth_in_a_data_frame_are_arrays():
    videos = [np.arange(frames * 6).reshape(frames, 2, 3).tolist() for frames in (2, 1)]
    assert collate(pa.table({"x": videos}).to_pandas())["x"].to_list() == videos
