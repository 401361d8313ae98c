"""pad_value, meta_keys, nested dicts, and time_dims with several axes."""

import pickle
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rfx
from rfx.data import Batcher, Shard, ShuffleBuffer, Source, collate, collate_rows


def column(*values, **options):
    return collate([{"x": value} for value in values], **options)["x"]


def names(x):
    return [dim.name for dim in x.dims]


def test_each_key_may_have_its_own_pad_value():
    samples = [{"ids": [1, 2], "labels": [3, 4], "score": [0.5]}, {"ids": [5], "labels": [6], "score": []}]
    batch = collate(samples, pad_value={"labels": np.int8(-100), "score": -np.inf}, pad_to_multiple={"labels": 3})
    assert {key: x.raw_tensor.tolist() for key, x in batch.items()} == {
        "ids": [[1, 2], [5, 0]],
        "labels": [[3, 4, -100], [6, -100, -100]],
        "score": [[0.5], [-np.inf]],
    }
    assert rfx.reduce_sum(batch["labels"], axis=batch["labels"].dims[1]).to_list() == [7, 6]


@pytest.mark.parametrize(
    "dtype, value",
    [
        ("int8", -100),
        ("int32", 7.0),
        ("uint64", 2**64 - 1),
        ("bool", True),
        ("float16", 0.1),
        ("float32", -0.0),
        ("float32", np.nan),
        ("complex64", 1j),
        (ml_dtypes.bfloat16, -100),
        ("int16", torch.tensor(3)),
    ],
)
def test_the_pad_value_takes_the_dtype_of_the_data(dtype, value):
    raw = column(np.ones(2, dtype), np.ones(0, dtype), pad_value=value).raw_tensor
    assert raw.dtype == dtype
    assert raw[1].tobytes() == np.array([value, value], dtype).tobytes()


@pytest.mark.parametrize(
    "dtype, value",
    [("uint16", -100), ("uint8", -1.0), ("int64", 0.5), ("int64", np.nan), ("bool", 2), ("float16", 1e9), ("f4", 1j)],
)
def test_a_pad_value_never_wraps_around(dtype, value):
    with pytest.raises(
        ValueError, match=f"collate: pad_value .* does not fit 'x', which has the dtype {np.dtype(dtype)}"
    ):
        column(np.ones(1, dtype), pad_value=value)


@pytest.mark.parametrize(
    "values, dtype, expected",
    [
        ((3, None, 4), "int64", [3, -100, 4]),
        ((None, np.float32(0.5)), "float32", [-100, 0.5]),
        ((None, None), "int64", [-100, -100]),
        ((None,), "int64", [-100]),
        ((1, 2), "int64", [1, 2]),
    ],
)
def test_a_missing_number_becomes_its_pad_value(values, dtype, expected):
    x = column(*values, pad_value={"x": -100})
    assert (x.dtype, x.to_list()) == (dtype, expected)


@pytest.mark.parametrize(
    "values, layout, expected",
    [
        (([1, 2], None), "time", [[1, 2], []]),
        ((None, None), "time", [[], []]),
        ((None, np.ones((2, 1), int)), (None, "time"), [[[], []], [[1], [1]]]),
        ((None, [[1], []]), ("outer", ["inner"]), [[], [[1], []]]),
        ((None,), ("outer", ["inner"]), [[]]),
    ],
)
def test_a_missing_sequence_is_empty(values, layout, expected):
    assert column(*values, pad_value={"x": -100}, time_dims={"x": layout}).to_list() == expected


@pytest.mark.parametrize("order", [("ids", "labels"), ("labels", "ids")])
def test_a_missing_sequence_is_filled_to_the_length_of_the_dim_that_it_shares(order):
    samples = [{"ids": [1, 2], "labels": None}, {"ids": [3], "labels": [4]}]
    samples = [{key: sample[key] for key in order} for sample in samples]
    batch = collate(samples, pad_value={"labels": -100}, time_dims={"ids": "time", "labels": "time"})
    assert batch["labels"].to_list() == [[-100, -100], [4]]


@pytest.mark.parametrize(
    "values, options, message",
    [
        ((1, None), {"pad_value": -100}, "None in sample 1. Name the key in pad_value to .* or name it in meta_keys"),
        (([1], None), {"pad_value": {"x": 0}}, "None in sample 1. Name the key in pad_value and time_dims"),
        ((None, 1, "a"), {"pad_value": {"x": 0}}, "'x' is a number in sample 1, but 'a' in sample 2"),
        ((None, [1], 2), {"pad_value": {"x": 0}, "time_dims": {"x": "t"}}, "sequence in sample 1, but 2 in sample 2"),
        ((None, np.uint8(1)), {"pad_value": {"x": -100}}, "pad_value -100 does not fit 'x'"),
    ],
)
def test_none_is_filled_in_only_where_that_was_asked_for(values, options, message):
    with pytest.raises(ValueError, match=message):
        column(*values, **options)


@pytest.mark.parametrize("meta_keys", [["label"], "label", {"label"}, iter(["label"])])
def test_meta_keys_are_passed_on_as_they_are(meta_keys):
    labels = [1, None, np.zeros(2), [[1], [2, 3]], {"a": [1]}]
    batch = collate([{"x": [1], "label": label} for label in labels], meta_keys=meta_keys)
    assert list(batch) == ["x"]
    assert [id(label) for label in batch.meta["label"]] == [id(label) for label in labels]


def audio(length, **more):
    return {"audio": {"array": np.arange(length, dtype=np.float32), "rate": 16000, "path": f"{length}.wav", **more}}


def test_the_entries_of_a_nested_dict_are_batched_under_their_paths():
    samples = [audio(2, words={"start": [0]}), audio(1, words={"start": [0, 1]})]
    batch = collate(samples, pad_value={"audio.array": -1}, time_dims={"audio.words.start": "words"})
    assert {key: (names(x), x.raw_tensor.tolist()) for key, x in batch.items()} == {
        "audio.array": (["batch", "audio.array_time"], [[0, 1], [0, -1]]),
        "audio.rate": (["batch"], [16000, 16000]),
        "audio.words.start": (["batch", "words"], [[0, 0], [0, 1]]),
    }
    assert batch.meta["audio.path"] == ["2.wav", "1.wav"]
    assert batch.meta["audio"][1] is samples[1]["audio"]


def test_a_nested_dict_without_sequences_is_opened_only_on_request():
    samples = [{"info": {"speaker": 4}}, {"info": {"speaker": 5}}]
    assert list(collate(samples)) == []
    assert collate(samples, pad_value={"info.speaker": -1})["info.speaker"].to_list() == [4, 5]
    assert collate(samples, meta_keys=["info.speaker"]).meta["info.speaker"] == [4, 5]


def test_a_nested_entry_that_makes_no_array_stays_in_the_metadata_with_a_warning():
    samples = [audio(1, boxes=[[1], [2, 3]]), audio(2)]
    with pytest.warns(UserWarning, match=r"'audio.boxes' .* only in .meta.* meta_keys=\['audio.boxes'\]"):
        batch = collate(samples)
    assert (list(batch), batch.meta["audio.boxes"]) == (["audio.array", "audio.rate"], [[[1], [2, 3]], None])
    with pytest.raises(ValueError, match="'audio.boxes' of sample 0 cannot be made a NumPy array"):
        collate(samples, pad_value={"audio.boxes": 0}, time_dims={"audio.boxes": "boxes"})
    with warnings.catch_warnings(action="error"):
        assert collate(samples, meta_keys=["audio.boxes"]).meta["audio.boxes"] == batch.meta["audio.boxes"]
        assert list(collate(samples, meta_keys=["audio"])) == []


@pytest.mark.parametrize("dtype", ["datetime64[D]", "i4,f4"])
def test_nested_dates_and_records_do_not_keep_a_batch_from_moving(dtype):
    batch = collate([audio(1, log=np.zeros(2, dtype))]).to("torch")
    assert (list(batch), batch.meta["audio.log"][0].dtype) == (["audio.array", "audio.rate"], dtype)


def test_a_nested_entry_does_not_replace_a_key_of_the_same_name():
    samples = [{"a": {"b": [1]}, "a.b": [2]}]
    with pytest.raises(ValueError, match=r"'a.b' is both a key and an entry of 'a'.* meta_keys=\['a'\]"):
        collate(samples)
    batch = collate(samples, meta_keys=["a"])
    assert (batch["a.b"].to_list(), batch.meta["a"]) == ([[2]], [{"b": [1]}])


@pytest.mark.parametrize("form", [np.array, torch.tensor, list, lambda rows: np.array(rows, order="F")])
def test_time_may_follow_the_channels(form):
    samples = [{"wave": form([[1, 2, 3], [4, 5, 6]]), "voiced": [1, 0, 1]}, {"wave": form([[7], [8]]), "voiced": [1]}]
    batch = collate(samples, time_dims={"wave": (None, "time"), "voiced": "time"}, pad_to_multiple=2, pad_value=-1)
    wave = batch["wave"]
    assert (names(wave), wave.feature_dim.name) == (["batch", "wave_feature", "time"], "wave_feature")
    assert wave.raw_tensor.tolist() == [[[1, 2, 3, -1], [4, 5, 6, -1]], [[7, -1, -1, -1], [8, -1, -1, -1]]]
    assert rfx.reduce_sum(wave * batch["voiced"], axis=wave.dim("time")).to_list() == [[4, 10], [7, 8]]


def test_the_dims_do_not_depend_on_which_lengths_happen_to_differ():
    x = column(np.zeros((2, 3, 4)), time_dims={"x": (None, "time")})
    assert [(dim.name, dim.dimension) for dim in x.dims[1:]] == [("x_feature1", 2), ("time", None), ("x_feature2", 4)]


def test_two_padded_axes_can_each_be_shared():
    samples = [{"a": [1, 2], "b": [10], "align": [[1], [0]]}, {"a": [3], "b": [20, 30], "align": [[1, 1]]}]
    samples.append({"a": [], "b": [40], "align": []})
    batch = pickle.loads(pickle.dumps(collate(samples, time_dims={"a": "src", "b": "tgt", "align": ("src", "tgt")})))
    align = batch["align"]
    assert rfx.reduce_sum(align * batch["a"], axis=align.dim("src")).to_list() == [[1], [3, 3], [0]]
    assert rfx.reduce_sum(align * batch["b"], axis=align.dim("tgt")).to_list() == [[10, 0], [50], []]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=4), st.integers(1, 3))
def test_images_keep_their_sizes(sizes, multiple):
    images = [np.arange(2 * height * width).reshape(2, height, width) for height, width in sizes]
    x = column(*images, time_dims={"x": [None, "height", "width"]}, pad_to_multiple=multiple, pad_value=-1)
    assert x.to_list() == [image.tolist() for image in images]
    assert list(zip(*(dim.get_size_tensor().to_list() for dim in x.dims[2:]))) == sizes
    assert [extent % multiple for extent in x.raw_tensor.shape[2:]] == [0, 0]
    assert (x.raw_tensor != -1).sum() == sum(image.size for image in images)


def lists(inner):
    return st.lists(inner, max_size=3)


@given(st.lists(lists(lists(lists(st.integers(0, 9)))), min_size=1, max_size=3))
def test_lists_of_lists_keep_their_lengths_at_every_level(values):
    x = column(*values, time_dims={"x": ("lines", ["words"], ["chars"])}, pad_value=-1)
    assert (names(x), x.to_list()) == (["batch", "lines", "words", "chars"], values)
    assert rfx.reduce_sum(x, axis=x.dims[3]).to_list() == [[list(map(sum, line)) for line in text] for text in values]


def test_nested_sequences_may_be_arrays_with_features_and_share_their_dims():
    samples = [
        {"frames": [np.ones((2, 3), "f4"), np.ones((1, 3), "f4")], "marks": [[1, 2], [3]], "speaker": [7, 8]},
        {"frames": np.ones((1, 2, 3), "f4"), "marks": np.array([[4, 5]]), "speaker": [9]},
    ]
    turns = ("turns", ["time"])
    batch = collate(samples, time_dims={"speaker": "turns", "frames": turns, "marks": turns}).to("torch")
    frames = batch["frames"]
    assert (names(frames), frames.dtype) == (["batch", "turns", "time", "frames_feature"], "float32")
    total = rfx.reduce_sum(frames * batch["marks"], axis=frames.dims[2:]) + batch["speaker"]
    assert total.to_list() == [[16, 17], [36]]


def test_an_empty_batch_of_a_rank_has_the_same_dims():
    sample = {**audio(2), "wave": np.ones((2, 3)), "chars": [[1], [2, 3]], "label": None, "other": None}
    options = {"time_dims": {"wave": (None, "time"), "chars": ("words", ["chars"])}, "pad_value": {"label": -100}}
    (empty,) = Shard(Batcher(Source([sample]), max_seqs=1), rank=1, world_size=2, drop_remainder=False)
    full, batch = (collate(samples, meta_keys=["other"], **options) for samples in ([sample], empty))
    assert {key: (names(x), x.dtype) for key, x in batch.items()} == {k: (names(x), x.dtype) for k, x in full.items()}
    assert (batch["wave"].raw_tensor.shape, batch["chars"].to_list(), batch.meta["other"]) == ((0, 2, 0), [], [])


@pytest.mark.parametrize(
    "values, layout, message",
    [
        ((np.ones((2, 3)), np.ones((2, 4))), "t", r"time_dims=\{'x': \(None, 'time'\)\} for channels first"),
        ((np.ones((2, 3)), np.ones((1, 3))), (None, "t"), r"shape \(1,\) in sample 1, but \(2,\) .* time_dims names"),
        ((np.ones((2, 3)), np.ones(3)), (None, "t"), "'x' has fewer axes in sample 1 than time_dims gives it"),
        (([[1]], [[1], [2, 3]]), ("a", "b"), r"sample 1 cannot .* time_dims=\{'x': \('outer', \['inner'\]\)\}"),
        (([[1]], [1, 2]), ("a", ["b"]), "'x' has fewer axes in sample 1"),
        (([[[1]]], [1]), ("a", ["b"], ["c"]), "'x' has 1 in sample 1, where time_dims has the axis 'b'"),
        (([[[1]], [[1, 2]]],), ("a", ["b"], "c"), "'x' has both the lengths 1 and 2 along 'c' in sample 0"),
        (([[1], [2]], [np.ones(1, "i1"), np.ones(1, "i2")]), ("a", ["b"]), "dtype int16 in sample 1"),
        ((1, 2), ("a", "b"), "time_dims names the key 'x'"),
    ],
)
def test_values_that_do_not_fit_their_axes_are_named(values, layout, message):
    with pytest.raises(ValueError, match=f"collate: .*{message}"):
        column(*values, time_dims={"x": layout})


def test_a_key_that_is_none_throughout_keeps_the_axes_that_time_dims_gives_it():
    x = collate([{"x": None}], time_dims={"x": (None, "time")}, pad_value={"x": 1})["x"]
    assert (names(x), x.raw_tensor.shape) == (["batch", "x_feature", "time"], (1, 0, 0))


@pytest.mark.parametrize(
    "layout", [(), None, 1, (None,), ("t", "t"), (0, 1), (["t"],), (None, ["t"]), ("a", ["b", "c"])]
)
def test_a_layout_that_means_nothing_is_refused(layout):
    with pytest.raises(ValueError, match=r"collate: time_dims\['x'\] is .* as in \(None, 'time'\)"):
        column([[1]], time_dims={"x": layout})


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"pad_value": None}, TypeError, "pad_value must be a number, got None"),
        ({"pad_value": {"a": [0]}}, TypeError, r"pad_value\['a'\] must be a number"),
        ({"pad_value": {"lables": -100}}, ValueError, r"pad_value names the key 'lables', .* are \['a', 'b'\]"),
        ({"pad_value": {"a": 1}, "meta_keys": ["a"]}, ValueError, "pad_value names the key 'a'"),
        ({"meta_keys": ["c"]}, ValueError, r"meta_keys names the key 'c', but the keys of sample 0 are \['a', 'b'\]"),
        ({"meta_keys": ["epoch"]}, ValueError, "meta_keys names 'epoch', but .meta has one value"),
        ({"meta_keys": None}, TypeError, "meta_keys must be a list of keys"),
        ({"time_dims": {"a": ("t", "batch")}}, ValueError, "time_dims must map keys to Dim names other than 'batch'"),
        ({"time_dims": {"a": ("s", ["t"]), "b": ("s", "t")}}, ValueError, "time_dims nests the Dim 't' in different"),
        ({"time_dims": dict.fromkeys("ab", ("s", ["t"]))}, ValueError, "'a' and 'b' .* 't', .* 1 and 2 in sample 0"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=f"collate: {message}"):
        collate([{"a": [[1]], "b": [[1, 2]]}], **options)


@pytest.mark.parametrize("lengths", [None, [2] * 12])
@pytest.mark.parametrize("budget", [16, {"x": 16}, lambda **_: 16])
def test_padding_that_the_batcher_has_not_counted_is_refused(budget, lengths):
    def batches(**told):
        batcher = Batcher(Source([{"x": [1, 2]}] * 12, lengths=lengths), batch_size=budget, **told)
        return Shard(ShuffleBuffer(batcher, buffer_size=2), rank=0, world_size=1)

    with pytest.raises(ValueError, match=r"'x' would be padded to . x 8 .* batch_size=16. Give Batcher the same pad_"):
        [collate(samples, pad_to_multiple=8) for samples in batches()]
    for multiple in (8, 4):
        padded = [collate(samples, pad_to_multiple=multiple)["x"] for samples in batches(pad_to_multiple=8)]
        assert [x.raw_tensor.shape for x in padded] == [(2, multiple)] * 6


def test_a_budget_binds_neither_a_single_sample_nor_other_keys():
    alone, pair = Batcher([{"x": [1] * n, "y": [1] * 9} for n in (7, 2, 2)], batch_size={"x": 4})
    assert collate(alone, pad_to_multiple=8)["x"].raw_tensor.shape == (1, 8)
    assert collate(pair, pad_to_multiple={"y": 8})["y"].raw_tensor.shape == (2, 16)


@pytest.mark.parametrize("axis", [1, -1])
def test_the_time_axis_that_the_source_names_is_padded(axis):
    samples = [{"wave": np.arange(2 * n).reshape(2, n)} for n in (3, 1, 2)]
    first, second = Batcher(Source(samples, time_axes={"wave": axis}), batch_size=6)
    wave = collate(first)["wave"]
    assert names(wave) == ["batch", "wave_feature", "wave_time"]
    assert wave.to_list() == [[[0, 1, 2], [3, 4, 5]], [[0], [1]]]
    assert names(collate(second, time_dims={"wave": "time"})["wave"]) == ["batch", "wave_feature", "time"]
    assert collate_rows(first, length=5)["wave"].to_list() == [[[0, 3], [1, 4], [2, 5], [0, 1], [0, 0]]]


def test_a_time_axis_that_the_batcher_has_not_counted_is_refused():
    with pytest.raises(ValueError, match="time_axes"):
        for samples in Batcher([{"wave": np.ones((2, n))} for n in (5, 6, 7)], batch_size=8):
            collate(samples, time_dims={"wave": (None, "time")})


@pytest.mark.parametrize("shape, axis", [((9, 2), 0), ((2, 9), -1)])
def test_of_several_padded_axes_the_budget_binds_the_one_that_was_counted(shape, axis):
    def batches(**told):
        return Batcher(Source([{"x": np.ones(shape)}] * 4, time_axes={"x": axis}), batch_size=36, **told)

    options = {"time_dims": {"x": ("height", "width")}, "pad_to_multiple": 8}
    with pytest.raises(ValueError, match="'x' would be padded to 4 x 16 frames"):
        [collate(samples, **options) for samples in batches()]
    assert [collate(samples, **options)["x"].raw_tensor.size for samples in batches(pad_to_multiple=8)] == [256] * 2
