"""A state is refused where the dataset has another order, and accepted where only its augmentation differs."""

from itertools import islice
from random import Random

import numpy as np
import pytest

from rfx.data import Batcher, Source
from tests.data.helpers import Stream, indices, samples_of

SOURCES = {
    "sequence": Source,
    "shuffled": lambda data: Source(data, shuffle=True),
    "stream": lambda data: Source(Stream(data)),
    "equal lengths": lambda data: Source(data, shuffle=True, lengths=[3] * len(data)),
}
sources = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


def resumed(source, before, after, steps=5):
    first, second = Batcher(source(before), max_seqs=4), Batcher(source(after), max_seqs=4)
    seen = indices(islice(first, steps))
    second.load_state_dict(first.state_dict())
    return seen + indices(second)


@sources
@pytest.mark.parametrize("reordered", [lambda data: data[::-1], lambda data: Random(0).sample(data, len(data))])
def test_another_order_is_refused(source, reordered):
    data = samples_of([3] * 60)
    with pytest.raises(ValueError, match="Source: the dataset has other samples, or another order"):
        resumed(source, data, reordered(data))


@pytest.mark.parametrize("name", ["sequence", "stream"])
def test_a_sample_that_was_removed_late_is_noticed(name):
    data = samples_of([3] * 1001)
    with pytest.raises(ValueError, match="another order"):
        resumed(SOURCES[name], data[:1000], data[:700] + data[701:], steps=200)


class Augmented(list):
    def __getitem__(self, index):
        return {**super().__getitem__(index), "x": np.random.default_rng().random(3)}

    def __iter__(self):
        return map(self.__getitem__, range(len(self)))


@sources
def test_random_augmentation_is_no_other_order(source):
    data = Augmented({"seq_tag": f"clip {n}"} for n in range(60))
    assert sorted(resumed(source, data, data)) == list(range(60))


@pytest.mark.parametrize("name", ["sequence", "shuffled", "equal lengths"])
def test_an_indexed_dataset_needs_no_key_that_stays(name):
    data = Augmented([{}] * 60)
    assert sorted(resumed(SOURCES[name], data, data)) == list(range(60))


def test_a_finished_epoch_allows_another_order():
    data = samples_of([3] * 60)
    assert resumed(Source, data, data[::-1], steps=None) == list(range(60))
