import pickle
from collections import Counter
from pydoc_data.topics import topics
from random import Random

import numpy as np
import pytest

from rfx.data import Chunker, RowPacker, Source, collate_rows
from tests.data.helpers import lengths_in, samples_of


def rows_of(batches):
    return [
        [sample["dataset_idx"] for sample in batch if sample["row_idx"] == row]
        for batch in batches
        for row in range(batch[-1]["row_idx"] + 1)
    ]


def by_definition(lengths, length, buffer_size, max_seqs=None):
    coming, rows = list(range(len(lengths))), []
    while coming:
        row = [coming.pop(0)]
        while fitting := [i for i in coming[:buffer_size] if lengths[i] + sum(lengths[j] for j in row) <= length]:
            if len(row) == max_seqs:
                break
            row.append(max(fitting, key=lengths.__getitem__))
            coming.remove(row[-1])
        rows.append(row)
    return rows


def test_the_oldest_sample_opens_a_row_and_the_longest_that_fit_fill_it():
    for seed in range(100):
        random = Random(seed)
        length, rows, size = random.randint(1, 12), random.randint(1, 3), random.randint(1, 9)
        lengths = [random.randint(0, length) for _ in range(random.randrange(40))]
        batches = list(RowPacker(Source(samples_of(lengths)), length=length, rows=rows, buffer_size=size))
        assert rows_of(batches) == by_definition(lengths, length, size)
        assert all(batch[-1]["row_idx"] == rows - 1 for batch in batches[:-1])
        progress = [sample["complete_frac"] for batch in batches for sample in batch]
        assert progress == [(index + 1) / len(lengths) for index in range(len(lengths))]


@pytest.mark.parametrize("planned", [False, True])
def test_a_row_ends_at_max_seqs_also_after_resuming_and_pickling(planned):
    for seed in range(50):
        random = Random(seed)
        length, size, most = random.randint(4, 12), random.randint(1, 9), random.randint(1, 4)
        lengths = [random.randint(0, 4) for _ in range(random.randint(1, 40))]
        options = {"length": length, "rows": random.randint(1, 3), "buffer_size": size, "max_seqs": most}
        first, second = (
            RowPacker(Source(samples_of(lengths), lengths=lengths if planned else None), **options) for _ in range(2)
        )
        expected = by_definition(lengths, length, size, most)
        assert rows_of(pickle.loads(pickle.dumps(first))) == expected
        done = [next(iter(first))]
        second.load_state_dict(first.state_dict())
        assert rows_of([*done, *second]) == expected


def test_a_state_names_max_seqs_only_if_it_is_set():
    plain, limited = (RowPacker(samples_of([1, 2]), length=4, max_seqs=most) for most in (None, 2))
    settings = plain.state_dict()["stages"][-1]["settings"]
    assert list(settings) == ["length", "rows", "buffer_size", "overlong", "length_key"]
    with pytest.raises(ValueError, match="has no max_seqs, and here max_seqs=2"):
        limited.load_state_dict(plain.state_dict())


def test_a_row_may_hold_more_samples_than_the_buffer():
    assert lengths_in(RowPacker(samples_of([1] * 10), length=8, buffer_size=2)) == [[1] * 8, [1] * 2]


def test_rows_of_real_text_are_full_and_hold_every_token_once():
    texts = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
    data = [{"x": np.frombuffer(text.encode(), np.uint8)} for text in texts]
    packer = RowPacker(Source(data, shuffle=True), length=1024, overlong="split")
    batches = [collate_rows(batch, length=1024) for batch in packer]
    tokens = np.concatenate([batch["x"].raw_tensor[batch["segment_ids"].raw_tensor > 0] for batch in batches])
    assert Counter(tokens.tolist()) == Counter("".join(texts).encode())
    assert len(tokens) / (1024 * len(batches)) > 0.995


@pytest.mark.parametrize("lengths", [None, [2, 9, 4, 5]])
@pytest.mark.parametrize(
    "overlong, pieces, counts",
    [
        ("split", [[0, 1], [100, 101, 102, 103], [104, 105, 106, 107], [108], [300, 301, 302, 303], [304]], (0, 2, 0)),
        ("truncate", [[0, 1], [100, 101, 102, 103], [300, 301, 302, 303]], (0, 0, 2)),
        ("drop", [[0, 1]], (2, 0, 0)),
    ],
)
def test_overlong_samples_are_treated_as_chosen_and_counted(overlong, pieces, counts, lengths):
    packer = RowPacker(Source(samples_of([2, 9, 4, 5]), lengths=lengths), length=4, overlong=overlong)
    samples = [sample for batch in packer for sample in batch]
    assert sorted(sample["x"].tolist() for sample in samples) == sorted([*pieces, [200, 201, 202, 203]])
    assert (packer.dropped_samples, packer.split_samples, packer.truncated_samples) == counts
    assert samples[-1]["complete_frac"] == 1


def test_pieces_are_numbered_and_only_sequences_of_the_keys_length_are_cut():
    data = [{"x": [1, 2, 3], "labels": [4, 5, 6], "voice": [7, 8]}, {"x": [9], "labels": [9], "voice": [7, 8]}]
    (batch,) = RowPacker(data, length=2, rows=2, overlong="split", length_key="x")
    assert batch == [
        {"x": [1, 2], "labels": [4, 5], "voice": [7, 8], "chunk_idx": 0, "row_idx": 0},
        {"x": [3], "labels": [6], "voice": [7, 8], "chunk_idx": 1, "row_idx": 1},
        {"x": [9], "labels": [9], "voice": [7, 8], "chunk_idx": 0, "row_idx": 1},
    ]


def test_a_chunkers_numbers_stay_on_samples_that_are_not_split():
    (batch,) = RowPacker(Chunker(samples_of([4]), size=2), length=4, overlong="split")
    assert [sample["chunk_idx"] for sample in batch] == [0, 1]


@pytest.mark.parametrize(
    "samples, options, error, message",
    [
        ([{"x": [0] * 5, "seq_tag": "a"}], {}, ValueError, r"0 \(seq_tag 'a'\) has the length 5.*overlong='split'"),
        ([{"x": [1], "y": [1, 2]}], {}, ValueError, "differ in length: {'x': 1, 'y': 2}.*length_key"),
        ([{"text": "ab"}], {}, ValueError, "sample 0 has no sequence"),
        ([{"x": [1]}], {"length_key": "y"}, ValueError, "has no key 'y'"),
        ([[1]], {}, TypeError, "sample 0 is a list, not a dict"),
        ([], {"overlong": "cut"}, ValueError, "overlong must be one of"),
        ([], {"max_seqs": 0}, ValueError, "max_seqs must be at least 1"),
        ([], {"rows": 0}, ValueError, "rows must be at least 1"),
    ],
)
def test_bad_input_is_named(samples, options, error, message):
    with pytest.raises(error, match=f"RowPacker: .*{message}"):
        list(RowPacker(samples, length=4, **options))
