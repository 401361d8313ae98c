"""Tables of pandas and Arrow, and Hugging Face's formats for them, give the samples that a list of dicts gives."""

import pickle

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from rfx.data import Batcher, Source, collate

COLUMNS = {"x": [[1, 2, 3], [], [4], [5, 6]], "id": [2**60 + 1, 1, 2, 3], "score": [0.5, 1, 2, 3], "text": list("abcd")}
TABLES = {
    "DataFrame": lambda: pd.DataFrame(COLUMNS, index=[7, 3, 3, 0]),
    "DataFrame from Arrow": lambda: pa.table(COLUMNS).to_pandas(),
    "DataFrame of Arrow types": lambda: pa.table(COLUMNS).to_pandas(types_mapper=pd.ArrowDtype),
    "Table": lambda: pa.concat_tables([pa.table(COLUMNS)[:1], pa.table(COLUMNS)[1:]]),
    "RecordBatch": lambda: pa.record_batch(COLUMNS),
    "pandas format": lambda: datasets.Dataset.from_dict(COLUMNS).with_format("pandas"),
    "arrow format": lambda: datasets.Dataset.from_dict(COLUMNS).with_format("arrow"),
    "pandas stream": lambda: datasets.Dataset.from_dict(COLUMNS).to_iterable_dataset().with_format("pandas"),
    "arrow stream": lambda: datasets.Dataset.from_dict(COLUMNS).to_iterable_dataset().with_format("arrow"),
    "Arrow scalars": lambda: [{key: pa.array(each)[row] for key, each in COLUMNS.items()} for row in range(4)],
}


def columns(*batches):
    return {
        key: [entry for batch in batches for entry in (batch[key].to_list() if key in batch else batch.meta[key])]
        for key in COLUMNS
    }


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_a_table_is_collated_by_its_rows(table):
    batch = collate(table())
    assert (list(batch), batch["x"].dtype, columns(batch)) == (["x", "id", "score"], "int64", COLUMNS)


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_a_pipeline_reads_a_table_and_counts_its_lists(table):
    batches = pickle.loads(pickle.dumps(Batcher(Source(table()), batch_size=4)))
    batches = list(map(collate, batches))
    assert ([len(batch.meta["text"]) for batch in batches], columns(*batches)) == ([1, 2, 1], COLUMNS)


def test_a_format_keeps_its_choice_of_columns_and_the_dataset_its_format():
    dataset = datasets.Dataset.from_dict(COLUMNS).with_format("pandas", columns=["x"])
    assert (list(collate(dataset)), dataset.format["type"]) == (["x"], "pandas")
    dataset = dataset.with_format("pandas", columns=["x"], output_all_columns=True)
    assert list(collate(dataset)) == ["x", "id", "score"]


def test_arrow_lists_keep_their_dtype_and_a_missing_entry_is_no_number():
    assert collate([{"x": pa.array([1, 2], pa.int16())}])["x"].dtype == "int16"
    assert collate(pa.table({"x": pa.array([[1.0]], pa.list_(pa.float32()))}))["x"].dtype == "float32"
    with pytest.raises(ValueError, match="'x' of sample 0 cannot be made a NumPy array"):
        collate([{"x": pa.array([1, None])}])


def test_what_pandas_marks_as_missing_is_none():
    frame = pd.DataFrame({"label": pd.array([3, None], "Int64")})
    assert collate(frame, pad_value={"label": -100})["label"].to_list() == [3, -100]


def test_columns_of_one_name_are_refused():
    with pytest.raises(ValueError, match="several columns of one name"):
        collate(pd.DataFrame(np.ones((1, 2)), columns=["a", "a"]))
    with pytest.raises(ValueError, match="several columns of one name"):
        collate(pa.table([[1], [2]], names=["a", "a"]))


def test_a_missing_string_or_list_in_pandas_is_none():
    frame = pd.DataFrame({"s": ["a", None], "c": pd.Categorical(["a", None]), "x": [[1], np.nan], "f": [1, np.nan]})
    _, sample = Source(frame)
    assert [sample[key] for key in "scx"] == [None] * 3 and np.isnan(sample["f"])


def test_arrows_frames_and_numbers_keep_their_dtype():
    frames = pa.array([[[1, 2], [3, 4], [5, 6]], [[7, 8]]], pa.list_(pa.list_(pa.float32())))
    batch = collate(pa.table({"x": frames, "n": pa.array([1, 2], pa.float32())}))
    assert (batch["x"].to_list(), batch["x"].dtype, batch["n"].dtype) == (frames.to_pylist(), "float32", "float32")
