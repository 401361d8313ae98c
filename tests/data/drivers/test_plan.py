"""Source(lengths=): the same batches as without, from reading only what is delivered."""

import json
import pickle
import warnings
from collections import Counter
from itertools import islice
from random import Random

import datasets
import numpy as np
import pytest
import torch

from rfx.data import Batcher, Chunker, LaplaceOrdering, Map, RowPacker, Shard, ShuffleBuffer, Source, collate
from tests.data.helpers import Stream, dataset, lengths_in, plain, samples_of
from tests.data.random_pipelines import Dataset, build, random_spec, shown

COUNTS = ("dropped_samples", "dropped_batches", "split_samples", "truncated_samples")


def outcome(pipeline):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        items = list(map(shown, pipeline))
    counts = [getattr(stage, name, None) for stage in pipeline._stages for name in COUNTS]
    return items, counts, sorted(str(warning.message) for warning in caught)


@pytest.mark.parametrize("lengths", ["array", "dict"])
def test_lengths_change_no_batch_count_or_warning_and_give_the_len(lengths):
    for seed in range(300):
        spec = random_spec(Random(seed), streams=False, maps=seed % 3 == 0)
        planned, streamed = build(spec, lengths=lengths), build(spec)
        for pipeline in (planned, streamed):
            pipeline.set_epoch(1 + seed % 3)
        expected = outcome(streamed)
        assert outcome(planned) == expected, spec
        assert ["Map", {}] in spec or len(planned) == len(expected[0])


def test_keys_of_different_lengths_are_planned_each_by_its_own():
    data = [{"audio": np.arange(4 * n), "text": np.arange(n), "other": np.arange(n % 3)} for n in range(1, 30)]

    def pipeline(**options):
        samples = Chunker(Source(data, shuffle=True, **options), size={"audio": 40, "text": 10})
        return Batcher(LaplaceOrdering(samples, num_seqs_per_bin=9, length_key="other"), batch_size={"audio": 100})

    assert plain(pipeline(lengths={key: [len(s[key]) for s in data] for key in data[0]})) == plain(pipeline())


@pytest.mark.parametrize("length", [127_000, 128_000, 128_500])
def test_a_sample_may_give_many_pieces(length):
    for stage in (
        lambda source: Batcher(Chunker(source, size=1000), packed_batch_size=2500),
        lambda source: RowPacker(source, length=1000, overlong="split"),
    ):
        planned, streamed = (stage(Source(samples_of([length, 9]), lengths=each)) for each in ([length, 9], None))
        assert lengths_in(planned) == lengths_in(streamed)


class Counted(Dataset):
    def __init__(self, lengths):
        super().__init__(lengths)
        self.reads = Counter()

    def __getitem__(self, index):
        self.reads[index] += 1
        return super().__getitem__(index)


def sorted_batches(source):
    samples = LaplaceOrdering(source, num_seqs_per_bin=200, length_key="x")
    return ShuffleBuffer(Batcher(samples, batch_size=60), buffer_size=10)


@pytest.mark.parametrize("world_size", [8, 64])
@pytest.mark.parametrize("batcher", [sorted_batches, lambda source: RowPacker(source, length=32)])
def test_a_rank_reads_only_what_it_delivers(batcher, world_size):
    lengths, everyone = [1 + index * 7 % 23 for index in range(1500)], Counter()
    for rank in range(world_size):
        data = Counted(lengths)
        source = Source(data, shuffle=True, lengths=lengths)
        shard = Shard(batcher(source), rank=rank, world_size=world_size, drop_remainder=False)
        steps = len(shard)
        assert not data.reads
        batches = list(shard)
        delivered = Counter(sample["dataset_idx"] for batch in batches for sample in batch)
        # An empty batch reads one sample, from which collate takes its keys.
        assert len(batches) == steps and (data.reads - delivered).total() == (0 if batches[-1] else 1)
        everyone += delivered
    assert everyone == Counter(range(1500))


def test_resuming_reads_nothing_that_was_delivered_and_the_state_is_small():
    lengths = [1 + index % 9 for index in range(500)]
    first, second = (sorted_batches(Source(Counted(lengths), shuffle=True, lengths=lengths)) for _ in range(2))
    running = iter(first)
    next(running)
    state = first.state_dict()
    second.load_state_dict(state)
    rest = list(second)
    assert plain(rest) == plain(running) and len(second) == len(rest) + 1
    assert second._reader._dataset.reads.total() == sum(map(len, rest))
    assert len(json.dumps(state)) < 1500


def test_a_state_for_other_lengths_is_refused():
    state = Source(dataset(2), lengths=[0, 7]).state_dict()
    with pytest.raises(ValueError, match="its Source has lengths='.*', and here lengths='"):
        Source(dataset(2), lengths=[7, 0]).load_state_dict(state)
    with pytest.raises(ValueError, match="its Source has lengths='.*', and here no lengths"):
        Source(dataset(2)).load_state_dict(state)


def test_lengths_may_come_in_any_form_and_are_copied():
    data, given = samples_of([3, 200, 200]), np.array([3, 200, 200], np.uint8)
    column = datasets.Dataset.from_dict({"n": given})["n"]
    forms = [given, given.tolist(), tuple(given), given.astype(np.float32), torch.tensor(given), column]
    sources = [Source(data, lengths=form) for form in forms]
    given[:] = 0
    assert all(lengths_in(Batcher(source, packed_batch_size=300)) == [[3, 200], [200]] for source in sources)
    assert all(source.state_dict() == sources[0].state_dict() for source in sources)


def test_a_planned_pipeline_pickles_without_its_plan():
    pipeline = Batcher(Source(Dataset([3] * 5000), shuffle=True, lengths=[3] * 5000), max_seqs=2500)
    before = len(pickle.dumps(pipeline))
    assert len(pipeline) == 2 and len(pickle.dumps(pipeline)) == before
    assert plain(pickle.loads(pickle.dumps(pipeline))) == plain(pipeline)


def test_the_dataset_is_told_the_epoch_before_it_is_read():
    class Augmented(list):
        def set_epoch(self, epoch):
            self[:] = [{"x": [epoch]}]

    source = Source(Augmented([{"x": [0]}]), lengths=[1])
    source.set_epoch(4)
    assert [sample["x"] for sample in source] == [[4]]


def test_lengths_may_be_those_of_a_nested_array():
    data = [{"audio": {"array": np.zeros(n), "rate": 16}, "y": [1]} for n in (60, 30, 30)]
    for lengths in ([60, 30, 30], {"audio": [60, 30, 30]}, {"audio.array": [60, 30, 30]}):
        assert [len(batch) for batch in Batcher(Source(data, lengths=lengths), batch_size=60)] == [1, 2]


def test_a_batch_that_is_over_its_budget_by_a_sequence_without_lengths_is_refused():
    source = Source([{"x": [1], "y": [1, 2, 3]}] * 2, lengths={"x": [1, 1]})
    assert [len(batch) for batch in Batcher(source, batch_size=6)] == [2]
    for budget in ("batch_size", "packed_batch_size"):
        with pytest.raises(ValueError, match=r"exceeds its budget, since lengths does not cover \['y'\]"):
            list(Batcher(source, **{budget: 5}))


@pytest.mark.parametrize(
    "stage",
    [
        lambda source: ShuffleBuffer(Chunker(source, size=10), buffer_size=30),
        lambda source: RowPacker(source, length=10, overlong="split"),
    ],
)
def test_a_long_sample_is_read_once_for_all_its_pieces(stage):
    data = Counted([1000, 5, 700])
    list(stage(Source(data, lengths=data.lengths)))
    assert data.reads == {0: 1, 1: 1, 2: 1}


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
@pytest.mark.parametrize("missing", [0, None])
@pytest.mark.parametrize("lengths", [None, [2, 0, 2, 1]])
def test_a_hugging_face_dataset_is_read_in_batches_where_that_changes_nothing(form, missing, lengths, monkeypatch):
    columns = {"x": [[1, 2], [], [3, 4], [5]], "label": [{"id": n} for n in (1, 2, 3, missing)], "text": list("abcd")}
    data = datasets.Dataset.from_dict(columns).with_format(form)
    expected, calls, read = [repr(data[index]) for index in range(4)], [], datasets.Dataset.__getitem__
    monkeypatch.setattr(datasets.Dataset, "__getitem__", lambda self, key: calls.append(key) or read(self, key))
    (batch,) = Batcher(Source(data, lengths=lengths and {"x": lengths}))
    assert [repr({key: sample[key] for key in columns}) for sample in batch] == expected
    assert len(calls) == (4 if form and missing is None else 1)


def test_a_hugging_face_transform_sees_one_sample_at_a_time():
    data = datasets.Dataset.from_dict({"n": [1, 3]})
    data.set_transform(lambda batch: {"x": [[0] * max(batch["n"])] * len(batch["n"])})
    assert [batch["x"].to_list() for batch in map(collate, Batcher(Source(data, lengths=[1, 3])))] == [[[0], [0] * 3]]


TWO = [{"x": [1, 2], "y": [1] * 9, "speaker": 3}]


def per_key(**_):
    return {"y": 5}


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: Source(Stream([]), lengths=[]), TypeError, "lengths needs a dataset with a length and an index"),
        (lambda: Source(TWO, lengths=[1, 2]), ValueError, "lengths has 2 entries, but the dataset has 1"),
        (lambda: Source(TWO, lengths={"x": [-1]}), ValueError, r"lengths\['x'\] must hold whole numbers from 0"),
        (lambda: Source(TWO, lengths=[1.5]), ValueError, "got 1.5 for sample 0"),
        (lambda: Source(TWO, lengths=[np.nan]), ValueError, "got nan for sample 0"),
        (lambda: Source(TWO, lengths="x"), TypeError, "must be an array or a list with one int for each sample"),
        (lambda: Source(TWO, lengths=[[2, 9]]), TypeError, "For several keys, give a dict"),
        (lambda: Source(TWO, lengths=[[2], []]), TypeError, "For several keys, give a dict"),
        (lambda: Source(TWO, lengths={}), ValueError, "lengths names no key"),
        (lambda: list(Source(TWO, lengths={"x": [3]})), ValueError, "gives 3 for 'x' in sample 0, but .*'x': 2"),
        (lambda: list(Source(TWO, lengths=[2])), ValueError, "2 for its longest sequence .* give a dict"),
        (lambda: list(Map(Source(TWO, lengths=[2]), dict)), ValueError, "2 for its longest sequence"),
        (lambda: list(Batcher(Source(TWO, lengths=[9]), batch_size={"x": 9})), ValueError, "gives 9 for 'x'"),
        (lambda: Batcher(Source(TWO, lengths={"x": [2]}), batch_size={"y": 9}), ValueError, "only for \\['x'\\]"),
        (lambda: len(Batcher(Source(TWO, lengths=[9]), batch_size=per_key)), ValueError, "budget for 'y'"),
        (lambda: list(Chunker(Source([{"x": [], "y": [1] * 9}], lengths={"x": [0]}), size=4)), ValueError, "3 piece"),
        (lambda: len(RowPacker(Source(TWO, lengths=[9]), length=8)), ValueError, "sample 0 has the length 9"),
        (lambda: len(RowPacker(Source(TWO, lengths={"x": [2], "y": [9]}), length=9)), ValueError, "differ in length"),
        (lambda: len(Batcher(Source(TWO))), TypeError, r"Batcher has no len\(\).*Source\(dataset, lengths="),
        (lambda: len(Batcher(Map(Source(TWO, lengths=[9]), dict))), TypeError, "its Map has to see the samples"),
        (
            lambda: len(ShuffleBuffer(Source(TWO, lengths=[9]), buffer_size=2, monotonic_data_keys="speaker")),
            TypeError,
            "its ShuffleBuffer has to see the samples",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_stage_is_true_with_or_without_a_length():
    assert Batcher(Source([])) and Batcher(Source([], lengths=[]))


@pytest.mark.filterwarnings("ignore:.*dropped")
def test_a_shard_that_cuts_batches_plans_and_resumes_as_it_runs_at_any_place_in_a_pipeline():
    checked = 0
    for seed in range(120):
        random = Random(seed)
        spec = [stage for stage in random_spec(random, streams=False) if stage[0] != "Shard"]
        ranks = {"world_size": (size := random.randint(2, 4)), "rank": random.randrange(size)}
        spec.insert(random.choice([len(spec), random.randint(2, len(spec))]), ["Shard", ranks])
        try:
            expected = list(map(shown, build(spec)))
        except ValueError:
            with pytest.raises(ValueError, match="no batch is left to cut"):
                list(build(spec, lengths="dict"))
            continue
        for lengths in (None, "dict"):
            first, second = build(spec, lengths=lengths), build(spec, lengths=lengths)
            head = list(islice(first, random.choice([len(expected) // 2, max(len(expected) - 1, 0)])))
            second.load_state_dict(json.loads(json.dumps(first.state_dict())))
            assert list(map(shown, [*head, *second])) == expected, spec
        checked += 1
    assert checked > 50
