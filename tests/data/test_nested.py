"""Arrays inside other values are not counted or cut, and the stages say so."""

import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from rfx.data import Batcher, BucketBatcher, Chunker, LaplaceOrdering, RowPacker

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
}
STAGES = {
    "batch_size": lambda samples: Batcher(samples, batch_size=20_000),
    "packed_batch_size": lambda samples: Batcher(samples, packed_batch_size=20_000),
    "schedule": lambda samples: Batcher(samples, batch_size=lambda **_: 20_000),
    "chunker": lambda samples: Chunker(samples, size=100),
}


@pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)
@pytest.mark.parametrize("audio", NESTED.values(), ids=NESTED)
def test_a_stage_that_goes_by_all_sequences_warns_once_by_key(audio, stage):
    with pytest.warns(UserWarning, match="'audio' of sample 1 is a .* with an array of length 16000") as caught:
        list(stage([{"audio": None, "y": [1]}, *[{"audio": audio, "y": [1]}] * 6]))
    assert len(caught) == 1


@pytest.mark.parametrize(
    "stage",
    [
        lambda samples: Batcher(samples, batch_size={"audio": 20_000}),
        lambda samples: Chunker(samples, size={"audio": 100}),
        lambda samples: LaplaceOrdering(samples, num_seqs_per_bin=2, length_key="audio"),
        lambda samples: BucketBatcher(samples, buckets=[(20_000, 2)], length_key="audio"),
        lambda samples: RowPacker(samples, length=20_000),
    ],
)
def test_a_pair_of_wave_and_rate_is_not_silently_a_sequence_of_two(stage):
    with pytest.warns(UserWarning, match="'audio' of sample 0 is a tuple with an array of length 16000"):
        list(stage([{"audio": (WAVE, 16_000)}]))


@pytest.mark.parametrize(
    "stage, sample",
    [
        (lambda samples: Batcher(samples, max_seqs=2), {"audio": NESTED["dict"], "y": [1]}),
        (lambda samples: Batcher(samples, batch_size={"y": 9}), {"audio": NESTED["dict"], "y": [1]}),
        (lambda samples: Chunker(samples, size={"y": 9}), {"audio": NESTED["dict"], "y": [1]}),
        (STAGES["batch_size"], {"x": [1, 2, 3], "answer": {"span": [0, 1], "text": ["a"]}, "words": list("abcd")}),
        (STAGES["batch_size"], {"frames": [WAVE, WAVE], "lists": [[1, 2, 3], [4, 5, 6]], "none": []}),
    ],
)
def test_nothing_is_said_where_the_result_would_be_the_same(stage, sample):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(list(stage([sample]))) == 1
