import itertools

import pytest

from rfx.data import Batcher, Chunker, Map, Shard, Source, collate
from tests.data.helpers import dataset, laplace, plain, shuffled
from tests.data.random_pipelines import Dataset


def test_a_new_dict_keeps_the_sources_keys_and_the_epoch_passes_through():
    samples = Map(Source([{"text": "ab", "seq_tag": "first"}]), lambda sample: {"x": list(sample["text"].encode())})
    samples.set_epoch(3)
    stamps = {"epoch": 3, "seq_idx": 0, "dataset_idx": 0, "num_seqs": 1, "complete_frac": 1.0, "seq_tag": "first"}
    assert list(samples) == [{"x": [97, 98], **stamps}]


def test_none_drops_a_sample_and_progress_still_ends_at_one():
    samples = Map(Source(dataset(6)), lambda sample: sample if sample["dataset_idx"] in (1, 3) else None)
    assert [(sample["dataset_idx"], sample["complete_frac"]) for sample in samples] == [(1, 0.5), (3, 1.0)]
    assert samples.dropped_samples == 4


def test_a_function_may_change_its_dict_in_place():
    def renamed(sample):
        sample["y"] = sample.pop("x")
        return sample

    data = [{"x": [1]}]
    assert list(Map(data, renamed)) == [{"y": [1]}]
    assert list(Map(Batcher(data), lambda batch: list(map(renamed, batch)))) == [[{"y": [1]}]]
    assert data == [{"x": [1]}]


def test_after_a_shard_it_maps_batches_and_only_those_of_the_rank_are_read():
    reads, lengths = [], [2] * 8
    source = Source(Dataset(lengths, hook=lambda: reads.append(1)), lengths=lengths)
    batches = list(Map(Shard(Batcher(source, max_seqs=2), rank=1, world_size=2), collate))
    assert [batch["n"].to_list() for batch in batches] == [[2, 3], [6, 7]] and len(reads) == 4


def test_resuming_calls_the_function_once_for_each_sample_that_was_waiting():
    def pipeline(calls):
        return laplace(Chunker(Map(shuffled(), lambda s: calls.append(s["seq_idx"]) or {"x": -s["x"]}), size=2))

    first, second = pipeline([]), pipeline(calls := [])
    running = iter(first)
    list(itertools.islice(running, 30))
    second.load_state_dict(first.state_dict())
    assert plain(second) == plain(running)
    assert sorted(calls) == sorted(set(calls)) and 0 not in calls


def test_a_function_that_drops_on_resuming_what_it_had_kept_is_an_error():
    first, second = Map(shuffled(), dict), Map(shuffled(), lambda sample: None)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="Map: on resuming, fn returned None for a sample that it had kept"):
        list(second)


def test_a_function_that_returns_nothing_is_warned_of():
    with pytest.warns(UserWarning, match="Map: dropped all 3 samples of epoch 1"):
        assert list(Map(dataset(3), lambda sample: sample.update(y=1))) == []


def test_swapped_arguments_are_named():
    with pytest.raises(TypeError, match=r"Map: fn must be a function, got a list. Call it as Map\(samples, fn\)"):
        Map(len, [])
