import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rfx.data import Batcher, Shard, Source, collate_rows


def lists(batch):
    return {key: x.to_list() for key, x in batch.items()}


@given(st.lists(st.tuples(st.integers(0, 2), st.lists(st.integers(1, 9), max_size=4)), min_size=1, max_size=5))
def test_each_row_holds_its_samples_end_to_end(placed):
    given = [{"x": x, "row_idx": row} for row, x in placed]
    if placed == sorted(placed, key=lambda pair: pair[0]):  # an empty sample goes with the next that is not
        placed = [(next((later for later, y in placed[i:] if y), row), x) for i, (row, x) in enumerate(placed)]
    expected = {"x": [], "segment_ids": [], "position_ids": []}
    for row in range(4):
        sequences = [x for index, x in placed if index == row]
        tail = 20 - sum(map(len, sequences))
        expected["x"].append([token for x in sequences for token in x] + [-1] * tail)
        expected["segment_ids"].append([number for number, x in enumerate(sequences, 1) for _ in x] + [0] * tail)
        expected["position_ids"].append([position for x in sequences for position in range(len(x))] + [0] * tail)
    batch = collate_rows(given, length=20, rows=4, pad_value=-1)
    assert lists(batch) == expected
    assert batch.meta["row_idx"] == [row for row, _ in placed]


def test_samples_without_a_row_fill_the_rows_in_order():
    batch = collate_rows(({"x": [length] * length} for length in (2, 1, 3, 1, 0, 2)), length=3)
    assert batch["x"].to_list() == [[2, 2, 1], [3, 3, 3], [1, 2, 2]]
    assert (batch.meta["row_idx"], batch["segment_ids"].to_list()[2]) == ([0, 0, 1, 2, 2, 2], [1, 3, 3])


def test_all_batches_have_equal_dims_and_keep_dtypes_and_features():
    first, second = (
        collate_rows([{"x": np.ones((count, 2), np.float16), "y": [1] * count}], length=4, rows=2) for count in (1, 3)
    )
    assert [(dim.name, dim.dimension) for dim in first["x"].dims] == [("row", 2), ("position", 4), ("x_feature", 2)]
    assert {key: x.dims for key, x in first.items()} == {key: x.dims for key, x in second.items()}
    assert [x.dtype for x in first.values()] == ["float16", "int64", "int64", "int64"]
    assert first["x"].feature_dim == first["x"].dims[2]


def test_values_may_come_in_any_form():
    forms = [[1], (2,), range(3, 4), np.array([4, 0], np.int32)[::2], torch.tensor([5], dtype=torch.int32)]
    rows = [0, np.uint8(1), np.array(1), torch.tensor(0), 1]
    batch = collate_rows([{"x": x, "row_idx": row} for x, row in zip(forms, rows)], length=np.int16(3))
    assert (batch["x"].dtype, batch["x"].to_list()) == ("int32", [[1, 4, 0], [2, 3, 5]])
    assert batch.meta["row_idx"] == [0, 1, 1, 0, 1]


@pytest.mark.parametrize("labels, expected", [([5], [-100, -100, 5, -100]), (None, [-100] * 4)])
def test_missing_labels_and_the_tail_get_the_pad_value(labels, expected):
    samples = [{"labels": None, "ids": [1, 2]}, {"labels": labels, "ids": [3]}]
    batch = collate_rows(samples, length=4, pad_value={"labels": -100})
    assert (batch["ids"].to_list(), batch["labels"].to_list()) == ([[1, 2, 3, 0]], [expected])


def test_whatever_is_not_in_the_rows_is_listed_in_the_metadata():
    dataset = [
        {"text": {"ids": [1, 2]}, "reward": 0.5, "answer": [7], "name": "a"},
        {"text": {"ids": [3]}, "reward": None, "answer": [8, 9], "name": "b"},
    ]
    batch = collate_rows(Source(dataset), length=3, meta_keys=["answer"])
    assert (list(batch), batch["text.ids"].to_list()) == (["text.ids", "segment_ids", "position_ids"], [[1, 2, 3]])
    meta = [batch.meta[key] for key in ("reward", "answer", "name", "dataset_idx", "epoch_continuous")]
    assert meta == [[0.5, None], [[7], [8, 9]], ["a", "b"], [0, 1], 1]


@pytest.mark.parametrize("rows, count", [(None, 0), (2, 2)])
def test_an_empty_batch_is_all_tail(rows, count):
    batches = Batcher(Source([{"x": np.ones(1, np.int16), "row_idx": 1}]), max_seqs=1)
    (empty,) = Shard(batches, rank=1, world_size=2, drop_remainder=False)
    batch = collate_rows(empty, length=2, rows=rows, pad_value=9)
    assert lists(batch) == {"x": [[9, 9]] * count, "segment_ids": [[0, 0]] * count, "position_ids": [[0, 0]] * count}
    assert (batch["x"].dtype, batch.meta["row_idx"], batch.meta["epoch"]) == ("int16", [], 1)
    assert lists(collate_rows([], length=2, rows=rows))["segment_ids"] == [[0, 0]] * count


@pytest.mark.parametrize(
    "samples, options, message",
    [
        ([{"x": [1] * 4}], {}, "with sample 0, row 0 needs 4 positions, but length=3.* RowPacker .* overlong"),
        ([{"x": [1, 2], "row_idx": 0}] * 2, {}, "with sample 1, row 0 needs 4 positions, but length=3"),
        ([{"x": [1], "row_idx": 2}], {"rows": 2}, "the samples need 3 rows, but rows=2"),
        ([{"x": [1, 2]}] * 2, {"rows": 1}, "the samples need 2 rows, but rows=1"),
        ([{"x": [1], "row_idx": -1}], {}, "the row_idx of sample 0 must be at least 0"),
        ([{"x": [1], "y": [1, 2]}], {}, "'x' and 'y' .* lengths are 1 and 2 in sample 0.* meta_keys"),
        ([{"x": [1], "position_ids": [0]}], {}, "the samples have the key 'position_ids', which it sets itself"),
        ([{"text": "a"}], {}, "sample 0 has no sequence"),
        ([{"x": [1]}, {"y": [1]}], {}, "sample 1 has no key 'x'"),
        ([{"x": [1]}, {"x": None}], {}, "'x' is a sequence in sample 0, but None .* in pad_value to fill it in"),
        ([{"x": [1], "y": 2}], {"pad_value": {"y": 1}}, r"pad_value names the key 'y', .* sequences .* are \['x'\]"),
        ([{"x": np.ones(1, np.uint16)}], {"pad_value": -100}, "pad_value -100 does not fit 'x'"),
        ([{"x": [1]}], {"rows": 0}, "rows must be at least 1"),
        ([{"x": [1]}], {"length": 0}, "length must be at least 1"),
    ],
)
def test_what_does_not_fit_is_named(samples, options, message):
    with pytest.raises(ValueError, match=f"collate_rows: {message}"):
        collate_rows(samples, **{"length": 3, **options})


def test_a_single_sample_is_refused():
    with pytest.raises(TypeError, match="collate_rows: expected a list of samples, .* RowPacker"):
        collate_rows({"x": [1]}, length=3)
