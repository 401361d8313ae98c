import ml_dtypes
import numpy as np
import pytest
import torch

from rfx.data import BucketBatcher, Chunker, RowPacker, Source


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, lambda x: np.array(x, ml_dtypes.bfloat16)])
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


def flat(batches):
    return [sample for batch in batches for sample in batch]


#: Each cuts into pieces of the given size.
CUTS = {
    "Chunker": lambda samples, size: Chunker(samples, size=size),
    "Chunker by key": lambda samples, size: Chunker(samples, size={"x": size}),
    "RowPacker": lambda samples, size: flat(RowPacker(samples, length=size, overlong="split")),
    "BucketBatcher": lambda samples, size: flat(
        BucketBatcher(samples, buckets=[(size, 1)], length_key="x", overlong="split")
    ),
}


@pytest.mark.parametrize("lengths", [None, [4]])
@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
@pytest.mark.parametrize("words", [list("abcd"), tuple("abcd"), np.array(list("abcd")), [{"id": n} for n in range(4)]])
def test_words_are_cut_with_their_tags(words, cut, lengths):
    pieces = cut(Source([{"words": words, "x": [0, 1, 2, 3], "authors": ["me"]}], lengths=lengths), 2)
    assert [(list(piece["words"]), piece["x"], piece["authors"]) for piece in pieces] == [
        (list(words[:2]), [0, 1], ["me"]),
        (list(words[2:]), [2, 3], ["me"]),
    ]


@pytest.mark.parametrize("size", [100, 128, 200])
def test_a_speaker_vector_is_never_cut(size):
    samples = [{"x": np.zeros((250, 4)), "speaker": np.zeros(192)}]
    for name in ("Chunker", "RowPacker"):
        with pytest.raises(ValueError, match=f"{name}: .*'speaker'.*192"):
            list(CUTS[name](samples, size))
    for name in ("Chunker by key", "BucketBatcher"):
        assert {len(piece["speaker"]) for piece in CUTS[name](samples, size)} == {192}


def test_a_vector_that_has_a_samples_length_by_chance_is_not_cut_with_it():
    samples = [{"x": np.zeros(length), "speaker": np.zeros(192)} for length in (250, 192)]
    with pytest.raises(ValueError, match=r"in sample 1, \['speaker'\] would be cut.* Put a Chunker before it"):
        CUTS["BucketBatcher"](samples, 128)
    pieces = CUTS["BucketBatcher"](Chunker(samples, size={"x": 128}), 128)
    assert [(len(piece["x"]), len(piece["speaker"])) for piece in pieces] == [(n, 192) for n in (128, 122, 128, 64)]


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("length", [400, 15_999, 16_001, 16_200, 16_399, 16_400, 32_100, 40_000])
def test_labels_of_overlapping_frames_are_cut_beside_their_audio(length, planned):
    sample = {"audio": np.arange(length), "labels": np.arange(1 + (length - 400) // 160)}  # 25 ms every 10 ms
    lengths = {key: [len(value)] for key, value in sample.items()} if planned else None
    chunks = list(Chunker(Source([sample], lengths=lengths), size={"audio": 16_000, "labels": 100}))
    for key, size in (("audio", 16_000), ("labels", 100)):
        expected = [sample[key][start * size :][:size].tolist() for start in range(-(-length // 16_000))]
        assert [chunk[key].tolist() for chunk in chunks] == expected
