"""What holds across a whole pipeline."""

import itertools
import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rfx.data import Batcher, Source, collate
from tests.data.helpers import PIPELINES, dataset, everything, plain, samples_of, shuffled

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
    assert plain(zip(pipeline, pipeline)) == [[batch, batch] for batch in plain(pipeline)]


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
