"""Sequences are counted and cut along time, wherever they stand in a sample, or they are refused."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
import torch

from rfx.data import Batcher, BucketBatcher, Chunker, LaplaceOrdering, PaddingStats, RowPacker, Source

WAVE = np.zeros(16_000, np.float32)


@dataclass
class Clip:
    wave: np.ndarray


NESTED = {
    "dict": {"array": WAVE, "rate": 16_000},
    "list in a dict": {"array": WAVE.tolist()},
    "deep": {"channels": [{"array": torch.tensor(WAVE)}]},
    "wave first": (WAVE, 16_000),
    "rate first": [16_000, WAVE],
    "path first": ("a.wav", WAVE),
    "dataclass": Clip(WAVE),
    "Arrow array": pa.array(WAVE),
    "Arrow list": pa.scalar(WAVE.tolist()),
    "bfloat16": torch.tensor(WAVE).bfloat16(),
}
#: Each has room for two waves.
BATCHERS = {
    "batch_size": lambda samples: Batcher(samples, batch_size=40_000),
    "packed_batch_size": lambda samples: Batcher(samples, packed_batch_size=40_000),
    "by key": lambda samples: Batcher(samples, batch_size={"audio": 40_000}),
    "schedule": lambda samples: Batcher(samples, batch_size=lambda **_: 40_000),
    "buckets": lambda samples: BucketBatcher(samples, buckets=[(9, 9), (16_000, 2)], length_key="audio"),
    "rows": lambda samples: RowPacker(samples, length=40_000, length_key="audio"),
}
batchers = pytest.mark.parametrize("batcher", BATCHERS.values(), ids=BATCHERS)


@batchers
@pytest.mark.parametrize("audio", NESTED.values(), ids=NESTED)
def test_a_wave_is_counted_in_any_form(audio, batcher):
    assert [len(batch) for batch in batcher([{"audio": audio, "y": [1]}] * 5)] == [2, 2, 1]


@pytest.mark.parametrize("size", [3, {"audio": 3}])
def test_a_wave_is_cut_inside_its_record_which_keeps_its_form(size):
    def chunks(audio):
        return [chunk["audio"] for chunk in Chunker([{"audio": audio}], size=size)]

    wave = [1, 2, 3, 4]
    assert chunks({"array": wave, "rate": 8}) == [{"array": [1, 2, 3], "rate": 8}, {"array": [4], "rate": 8}]
    assert chunks((wave, 8)) == [([1, 2, 3], 8), ([4], 8)]
    assert chunks(Clip(wave)) == [Clip([1, 2, 3]), Clip([4])]


def test_a_short_array_inside_a_dict_stays_whole():
    answer = {"span": [0, 1], "text": ["a"]}
    chunks = Chunker([{"x": [1, 2, 3, 4, 5], "answer": answer}], size=3)
    assert [(chunk["x"], chunk["answer"]) for chunk in chunks] == [([1, 2, 3], answer), ([4, 5], answer)]


def test_samples_are_sorted_by_a_nested_wave():
    samples = [{"audio": (np.zeros(length), 8)} for length in (5, 3, 4)]
    ordered = LaplaceOrdering(samples, num_seqs_per_bin=3, length_key="audio")
    assert [len(sample["audio"][0]) for sample in ordered] == [3, 4, 5]


CHANNELS_FIRST = {
    "mono": lambda length: np.zeros((1, length)),
    "stereo": lambda length: torch.zeros(2, length),
    "lists": lambda length: [[0] * length],
    "mel": lambda length: np.zeros((80, length), np.int8),
}
channels_first = pytest.mark.parametrize("audio", CHANNELS_FIRST.values(), ids=CHANNELS_FIRST)


@batchers
@channels_first
def test_time_on_a_later_axis_is_refused_until_it_is_named(audio, batcher):
    samples = [{"audio": audio(16_000 - n)} for n in range(5)]
    with pytest.raises(ValueError, match=r"first axis does not look like time.*time_axes=\{'audio': -1\}"):
        list(batcher(Source(samples)))
    for lengths in (None, {"audio": [16_000 - n for n in range(5)]}):
        source = Source(samples, lengths=lengths, time_axes={"audio": -1})
        assert [len(batch) for batch in batcher(source)] == [2, 2, 1]


@channels_first
def test_a_named_time_axis_is_cut_and_its_padding_counted(audio):
    chunks = Chunker(Source([{"audio": audio(5)}], time_axes={"audio": 1}), size=3)
    assert [np.shape(chunk["audio"])[1:] for chunk in chunks] == [(3,), (2,)]
    assert PaddingStats(Batcher(chunks)).padded == {"audio": 6}


def test_frames_with_many_features_and_axes_that_no_stage_counts_are_accepted():
    assert len(list(Batcher([{"x": np.zeros((n, 4096))} for n in (9, 1, 2)], batch_size=9))) == 2
    samples = [{"audio": np.zeros((1, 16_000)), "y": [1]}] * 2
    assert len(list(Batcher(samples, max_seqs=2))) == len(list(Batcher(samples, batch_size={"y": 2}))) == 1
    assert len(list(Batcher(Source(samples, time_axes={"audio": 0}), batch_size=2))) == 1


def test_a_time_axis_that_a_sequence_lacks_is_named():
    with pytest.raises(ValueError, match=r"time_axes gives 'x' the axis 1, but it has the shape \(2,\)"):
        list(Batcher(Source([{"x": [1, 2]}], time_axes={"x": 1})))


@pytest.mark.parametrize("channels", [1, 80])
def test_short_channels_first_sequences_are_refused_as_nested_lists_too(channels):
    samples = [{"mel": np.zeros((channels, 300 - n)).tolist()} for n in range(5)]
    with pytest.raises(ValueError, match="first axis does not look like time"):
        list(Batcher(samples, batch_size=1000))
