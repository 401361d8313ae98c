import pickle
import pickletools

import pytest

from rfx.data import Batcher, PaddingStats, Shard, Source, collate
from rfx.data.state import pickles
from tests.data.helpers import dataset, everything, plain, shuffled


def again(value):
    return pickle.loads(pickle.dumps(value))


class Named(Batcher):
    def __init__(self, samples, name):
        super().__init__(samples, max_seqs=3)
        self.name = name


def test_a_pickle_names_one_module_of_rfx():
    pipeline = everything(shuffled())
    blob = pickle.dumps([pipeline, next(iter(pipeline)), PaddingStats()])
    names = {text for _, text, _ in pickletools.genops(blob) if str(text).startswith("rfx")}
    assert names == {pickles.load.__module__}


def test_a_subclass_keeps_its_class_and_attributes():
    copy = again(Named(shuffled(), "mine"))
    assert (type(copy), copy.name, plain(copy)) == (Named, "mine", plain(Batcher(shuffled(), max_seqs=3)))


def test_an_empty_batch_and_statistics_keep_what_they_know():
    batches = Batcher(Source(dataset(2)))
    (empty,) = Shard(batches, rank=1, world_size=2, drop_remainder=False)
    assert collate(again(empty))["x"].raw_tensor.shape == (0, 0)
    assert again(PaddingStats(batches)).padded == {"x": 14}


def test_a_pickle_of_a_later_version_says_so():
    with pytest.raises(ValueError, match="This pickle has format 99.*Upgrade rfx"):
        pickles.load(99, "stage")
