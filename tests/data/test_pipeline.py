"""What holds across a whole pipeline."""

import itertools
import pickle
import weakref

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rfx.data import Batcher, Shard, ShuffleBuffer, Source, collate
from tests.data.helpers import PIPELINES, dataset, everything, indices, plain, samples_of, shuffled

pytestmark = pytest.mark.filterwarnings("ignore:.*dropped")
pipelines = pytest.mark.parametrize("build", PIPELINES.values(), ids=PIPELINES)


@pipelines
@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(lengths=st.lists(st.integers(0, 12), max_size=40))
def test_progress_never_falls_and_ends_at_one(build, lengths):
    progress = [collate(batch).meta["complete_frac"] for batch in build(shuffled(samples_of(lengths)))]
    assert progress == sorted(progress)
    assert not progress or (progress[0] > 0 and progress[-1] == 1)


@pipelines
def test_each_epoch_has_its_own_repeatable_order(build):
    def frames(epoch):
        pipeline.set_epoch(epoch)
        batches = list(pipeline)
        assert {sample["epoch"] for batch in batches for sample in batch} == {epoch} == {pipeline.epoch}
        return [[sample["x"].tolist() for sample in batch] for batch in batches]

    pipeline = build(shuffled())
    assert frames(1) != frames(2) == frames(2) != frames(1) == frames(1)


@pipelines
def test_stages_pickle_even_while_they_run(build):
    pipeline = build(shuffled())
    pipeline.set_epoch(3)
    running = iter(pipeline)
    first = next(running)
    copy = pickle.loads(pickle.dumps(pipeline))
    assert copy.state_dict() == pipeline.state_dict()
    assert plain(copy) == plain([first, *running])


@pipelines
def test_no_sample_of_the_users_is_changed(build):
    data = [{**sample, "complete_frac": (index + 1) / 40, "epoch": 1} for index, sample in enumerate(dataset())]
    before = plain(data)
    list(map(collate, build(data)))
    assert plain(data) == before


@pipelines
def test_two_iterators_do_not_disturb_each_other(build):
    pipeline = build(shuffled())
    assert plain(zip(pipeline, pipeline)) == [[batch, batch] for batch in plain(build(shuffled()))]


@pipelines
def test_only_the_buffers_keep_samples_alive(build):
    alive = weakref.WeakValueDictionary()

    def endless():
        for index in itertools.count():
            alive[index] = array = np.zeros(index * 7 % 13)
            yield {"x": array}

    assert max(len(alive) for _ in itertools.islice(build(Source(endless())), 300)) < 60


def test_a_pipeline_may_be_read_by_another_as_a_plain_iterable():
    class Doubled:
        def __init__(self, samples):
            self.samples, self.set_epoch = samples, samples.set_epoch

        def __iter__(self):
            return ({**sample, "x": 2 * sample["x"]} for sample in self.samples)

    pipeline, doubled = everything(Doubled(shuffled())), everything(shuffled([{"x": 2 * s["x"]} for s in dataset()]))
    pipeline.set_epoch(2)
    doubled.set_epoch(2)
    assert plain(pipeline) == plain(doubled)


def test_an_input_that_is_not_made_of_dicts_is_named():
    with pytest.raises(TypeError, match="Batcher: sample 0 is a list, not a dict"):
        list(Batcher(Batcher(dataset())))


class Step:
    """A step of the user's own."""

    def __init__(self, *parts):
        self.parts = parts

    def __iter__(self):
        return itertools.chain(*self.parts)


class StepWithEpochs(Step):
    def set_epoch(self, epoch):
        self.parts[0].set_epoch(epoch)


def stream():
    return datasets.Dataset.from_dict({"x": [[100 * n] for n in range(40)]}).to_iterable_dataset(num_shards=4)


def ones():
    return samples_of([1] * 40)


SHUFFLING = {
    "Source": lambda: shuffled(ones()),
    "with lengths": lambda: Source(ones(), shuffle=True, lengths=[1] * 40),
    "ShuffleBuffer": lambda: ShuffleBuffer(ones(), buffer_size=9),
    "inside a Source": lambda: Source(shuffled(ones())),
    "behind a step": lambda: Step(shuffled(ones())),
    "behind a step with set_epoch": lambda: StepWithEpochs(shuffled(ones())),
    "Hugging Face": lambda: Source(stream().shuffle(seed=0).map(dict)),
    "one rank": lambda: Shard(shuffled(ones()), rank=0, world_size=1),
}


def order_of(batches):
    return [sample["x"][0] // 100 for batch in batches for sample in batch]


@pytest.mark.parametrize("samples", SHUFFLING.values(), ids=SHUFFLING)
def test_a_shuffling_pipeline_moves_on_after_each_complete_pass_and_resumes_there(samples):
    pipeline, told = (Batcher(samples(), max_seqs=4) for _ in range(2))
    orders = []
    for epoch in (1, 2, 3):
        next(iter(pipeline))  # a look is no complete pass
        orders.append(order_of(pipeline))
        told.set_epoch(epoch)
        assert pipeline.epoch == pipeline.state_dict()["epoch"] == epoch
        assert orders[-1] == order_of(told) and sorted(orders[-1]) == list(range(40))
    assert len(set(map(tuple, orders))) == 3

    seen, resumed = order_of(itertools.islice(pipeline, 3)), Batcher(samples(), max_seqs=4)
    resumed.load_state_dict(pipeline.state_dict())
    assert sorted(seen + order_of(resumed)) == list(range(40)) and resumed.epoch == 4


@pytest.mark.parametrize("data", [ones, stream, lambda: Step(Source(ones()))])
def test_a_pipeline_that_does_not_shuffle_keeps_its_order_and_epoch(data):
    pipeline = Shard(Batcher(Source(data()), max_seqs=4), rank=1, world_size=2)
    assert order_of(pipeline) == order_of(pipeline) and pipeline.epoch == 1


def test_a_pipeline_behind_a_step_keeps_the_epoch_that_the_user_gave_it():
    inner = shuffled()
    inner.set_epoch(7)
    assert {sample["epoch"] for batch in Batcher(Step(inner), max_seqs=4) for sample in batch} == {7}


def test_the_state_of_a_finished_epoch_gives_nothing_and_then_the_next():
    first, second = Batcher(shuffled(), max_seqs=4), Batcher(shuffled(), max_seqs=4)
    list(first)
    second.load_state_dict(first.state_dict())
    assert (list(second), second.epoch) == ([], 1)
    assert indices(second) == indices(first) and second.epoch == 2


@pytest.mark.parametrize("lengths", [None, [1] * 40])
def test_a_look_at_the_only_batch_that_is_left_does_not_use_it_up(lengths):
    first, second = (Batcher(Source(ones(), shuffle=True, lengths=lengths), max_seqs=20) for _ in range(2))
    seen = indices(next(iter(first)))
    second.load_state_dict(first.state_dict())
    next(iter(second))
    assert sorted(seen + indices(second)) == list(range(40)) and second.epoch == 1


def test_a_shuffling_shard_of_several_ranks_does_not_move_on_by_itself():
    pipeline = Shard(Batcher(shuffled(), max_seqs=4), rank=0, world_size=2)
    first = indices(pipeline)
    with pytest.raises(ValueError, match=r"Shard: epoch 1 is complete.* Call set_epoch\(\)"):
        iter(pipeline)
    pipeline.set_epoch(1)
    assert indices(pipeline) == first


@pytest.mark.parametrize("lengths", [None, [1] * 40])
def test_two_pipelines_on_one_source_have_their_own_epochs_and_positions(lengths):
    def pair():
        source = Source(ones(), shuffle=True, lengths=lengths)
        return Batcher(source, max_seqs=4), Batcher(source, max_seqs=5)

    (training, other), (resumed, another) = pair(), pair()
    seen = indices(itertools.islice(training, 3))
    list(other), list(other)
    resumed.load_state_dict(training.state_dict())
    assert len(indices(another)) == 40
    assert sorted(seen + indices(resumed)) == list(range(40)) and (resumed.epoch, other.epoch) == (1, 2)


def test_later_stages_follow_an_epoch_that_was_set_on_an_earlier_one():
    source = shuffled()
    batches = Batcher(source, max_seqs=4)
    for epoch in (3, 3, 5):
        source.set_epoch(epoch)
        assert {sample["epoch"] for batch in batches for sample in batch} == {epoch} == {batches.epoch}


def test_the_state_of_a_stage_that_is_not_the_last_is_refused():
    batches, alone = Batcher(shuffled(), max_seqs=4), Batcher(shuffled(), max_seqs=4)
    shard = Shard(batches, rank=0, world_size=1)
    next(iter(shard)), next(iter(alone))
    with pytest.raises(ValueError, match="Batcher.state_dict: .* last stage, which is a Shard"):
        batches.state_dict()
    batches.load_state_dict(alone.state_dict())
    with pytest.raises(ValueError, match="Batcher.load_state_dict: .* last stage, which is a Shard"):
        iter(shard)
    assert len(list(batches)) == 9


def test_a_subclass_whose_iteration_would_be_bypassed_is_refused():
    class Even(Source):
        def __iter__(self):
            return (sample for sample in super().__iter__() if sample["dataset_idx"] % 2 == 0)

    with pytest.raises(TypeError, match="Batcher: it would bypass the __iter__ of Even"):
        Batcher(Even(dataset()), max_seqs=4)
