import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from tqdm import tqdm

from rfx.data import Batcher, Chunker, Map, RowPacker, Source, collate
from tests.data.helpers import Stream, dataset, plain, shuffled


def test_samples_are_stamped_and_the_users_own_are_left_alone():
    data = [{"x": [1]}, {"x": [2, 3]}]
    assert list(Source(data)) == [
        {"x": [1], "epoch": 1, "seq_idx": 0, "dataset_idx": 0, "num_seqs": 2, "complete_frac": 0.5},
        {"x": [2, 3], "epoch": 1, "seq_idx": 1, "dataset_idx": 1, "num_seqs": 2, "complete_frac": 1.0},
    ]
    assert data == [{"x": [1]}, {"x": [2, 3]}]


@pytest.mark.parametrize("wrap", [Stream, iter])
def test_progress_is_unknown_without_a_length(wrap):
    assert [(s["complete_frac"], s["num_seqs"]) for s in Source(wrap(dataset(3)))] == [(-1, -1)] * 3


def test_dataset_idx_puts_a_shuffled_epoch_back_in_order():
    samples = list(shuffled())
    assert [s["seq_idx"] for s in samples] == list(range(40)) != [s["dataset_idx"] for s in samples]
    assert plain({"x": s["x"]} for s in sorted(samples, key=lambda s: s["dataset_idx"])) == plain(dataset())


def test_the_order_depends_on_seed_and_epoch_alone():
    def order(seed, epoch):
        source = Source(dataset(), shuffle=True, seed=seed)
        source.set_epoch(epoch)
        return tuple(s["dataset_idx"] for s in source)

    assert order(1, 2) == order(np.int32(1), np.int64(2))
    assert len({order(1, 2), order(2, 1), order(1, 1), order(2**40, 1)}) == 4


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_a_hugging_face_dataset_works(form):
    data = datasets.Dataset.from_dict({"x": [[1, 2], [], [3]], "label": [4, 5, 6], "text": ["a", "b", "c"]})
    (batch,) = map(collate, Batcher(Source(data.with_format(form), shuffle=True)))
    rows = sorted(zip(batch.meta["dataset_idx"], batch["x"].to_list(), batch["label"].to_list(), batch.meta["text"]))
    assert rows == [(0, [1, 2], 4, "a"), (1, [], 5, "b"), (2, [3], 6, "c")]


def test_a_hugging_face_stream_is_told_the_epoch():
    stream = datasets.Dataset.from_dict({"n": list(range(20))}).to_iterable_dataset().shuffle(seed=0, buffer_size=20)
    source = Source(stream)
    first = [s["n"] for s in source]
    source.set_epoch(2)
    second = [s["n"] for s in source]
    assert first != second and sorted(first) == sorted(second) == list(range(20))


class SizedStream(torch.utils.data.IterableDataset):
    def __init__(self, claimed):
        self.claimed = claimed

    def __len__(self):
        return self.claimed

    def __iter__(self):
        return iter(dataset(2))


def test_a_stream_with_a_length_has_exact_progress():
    assert [s["complete_frac"] for s in Source(SizedStream(2))] == [0.5, 1.0]


@pytest.mark.parametrize("claimed, gave", [(1, "more"), (3, "2")])
def test_a_wrong_length_is_an_error(claimed, gave):
    with pytest.raises(ValueError, match=f"Source: the dataset's length is {claimed}, but it gave {gave} samples"):
        list(Source(SizedStream(claimed)))


def test_a_generator_does_not_give_a_silently_empty_second_epoch():
    source = Source(sample for sample in dataset(3))
    assert len(list(source)) == 3
    with pytest.raises(ValueError, match="Source: .* generator, which can be read only once"):
        list(source)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: Source(Stream([]), shuffle=True), TypeError, "Source: shuffle=True needs"),
        (lambda: Source({"train": []}), TypeError, "Source: expected a sequence or an iterable, got a dict"),
        (lambda: Source([], seed=-1), ValueError, "Source: seed must be at least 0"),
        (lambda: Source([]).set_epoch(0), ValueError, "Source.set_epoch: epoch must be at least 1"),
        (lambda: list(Source([{}, (1, 2)])), TypeError, "Source: sample 1 is a tuple, not a dict"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("first", [Source, lambda stream: Map(stream, dict)])
def test_a_hugging_face_stream_has_its_own_order_in_epoch_1_and_is_left_as_it_was(first):
    stream = datasets.Dataset.from_dict({"n": list(range(40))}).to_iterable_dataset(num_shards=8)
    samples = first(stream)
    assert [s["n"] for s in samples] == list(range(40))
    samples.set_epoch(2)
    next(iter(samples))
    assert [s["n"] for s in stream] == list(range(40))


def test_an_iterable_whose_len_fails_has_an_unknown_length():
    samples = [{"x": [1]}, {"x": [2]}, {"x": [3]}]
    assert [len(batch) for batch in Batcher(tqdm(Source(samples), disable=True), max_seqs=2)] == [2, 1]
    stream = tqdm((sample for sample in samples), disable=True)
    assert [sample["complete_frac"] for sample in Source(stream)] == [-1, -1, -1]


def test_a_pandas_series_is_read_by_position():
    assert [sample["x"] for sample in Source(pd.Series([{"x": [1]}, {"x": [2]}], index=[7, 0]))] == [[1], [2]]


@pytest.mark.parametrize("lengths", [None, [3]])
@pytest.mark.parametrize(
    "key, stage",
    [
        *[(key, "Source") for key in ("epoch", "seq_idx", "dataset_idx", "num_seqs", "complete_frac")],
        ("chunk_idx", "Chunker"),
        ("row_idx", "RowPacker"),
    ],
)
def test_a_column_that_a_stage_would_overwrite_is_refused(key, stage, lengths):
    with pytest.raises(ValueError, match=f"{stage}: sample 0 has a '{key}' of its own"):
        list(RowPacker(Chunker(Source([{"x": [1, 2, 3], key: 7}], lengths=lengths), size=2), length=4))


def test_such_a_column_passes_through_stages_that_do_not_set_it():
    ((sample,),) = Batcher(Source([{"x": [1], "chunk_idx": 5, "row_idx": 6}]))
    assert (sample["chunk_idx"], sample["row_idx"]) == (5, 6)


def test_the_keys_of_an_earlier_stage_or_pipeline_may_be_set_again():
    chunks = list(Chunker(Chunker(Source([{"x": [1, 2, 3, 4]}]), size=2), size=1))
    assert [(s["chunk_idx"], s["dataset_idx"]) for s in Source(chunks)] == [(0, 0), (1, 1), (0, 2), (1, 3)]
