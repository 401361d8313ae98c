import numpy as np
import pytest
import torch

from rfx.data import Chunker, Source


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
@pytest.mark.parametrize(
    "length, size, step, expected",
    [
        (0, 3, None, [[]]),
        (3, 3, 1, [[0, 1, 2]]),
        (6, 3, None, [[0, 1, 2], [3, 4, 5]]),
        (4, 3, None, [[0, 1, 2], [3]]),
        (5, 3, 2, [[0, 1, 2], [2, 3, 4]]),
        (6, 2, 3, [[0, 1], [3, 4]]),
    ],
)
def test_chunks_go_on_until_one_reaches_the_end(form, length, size, step, expected):
    chunks = Chunker([{"x": form(list(range(length)))}], size=size, step=step)
    assert [np.asarray(chunk["x"]).tolist() for chunk in chunks] == expected


def test_keys_are_cut_at_their_own_rates_and_others_stay_whole():
    sample = {"audio": list(range(8)), "labels": [1, 2, 3, 4], "speaker": [7] * 9}
    chunks = Chunker([sample], size={"audio": 4, "labels": 2}, step={"audio": 4})
    assert [(c["audio"], c["labels"], c["speaker"], c["chunk_idx"]) for c in chunks] == [
        ([0, 1, 2, 3], [1, 2], [7] * 9, 0),
        ([4, 5, 6, 7], [3, 4], [7] * 9, 1),
    ]


def test_metadata_is_never_cut():
    metadata = {"text": "a long text", "words": ["a", "b", "c"], "label": np.array(3), "seq_tag": [1, 2, 3]}
    chunks = list(Chunker([{"x": [1, 2], "none": [], **metadata}], size=1))
    assert chunks == [{"x": [x], "none": [], **metadata, "chunk_idx": x - 1} for x in (1, 2)]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"size": 2}, r"keys of sample 0 \(seq_tag 'a'\) give different numbers of chunks: 3 of 'x' .*, 1 of 'y'"),
        ({"size": {"z": 2}}, "sample 0 .* has no key 'z'"),
        ({"size": 9, "step": {"z": 2}}, "sample 0 .* has no key 'z'"),
        ({"size": {"seq_tag": 2}}, "sample 0 .* holds metadata, not a sequence, under 'seq_tag'"),
        ({"size": {"x": 0}}, r"size\['x'\] must be at least 1"),
        ({"size": 2, "step": 0}, "step must be at least 1"),
        ({"size": {"x": 2}, "step": {"y": 1}}, "step names the key 'y'"),
        ({"size": {}}, "size names no key"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=f"Chunker: .*{message}"):
        list(Chunker(Source([{"x": [0] * 6, "y": [0], "seq_tag": "a"}]), **options))


def test_a_subsampled_key_may_run_out_a_frame_early():
    chunks = list(Chunker([{"a": list(range(9)), "b": [0, 1, 2, 3]}], size={"a": 8, "b": 4}))
    assert [(chunk["a"][-1], chunk["b"]) for chunk in chunks] == [(7, [0, 1, 2, 3]), (8, [])]
