"""An epoch can be fitted to the number of steps that a trainer was told."""

from random import Random

import pytest

from rfx.data import Batcher, Source
from rfx.data.pipeline import pipeline_of
from tests.data.helpers import indices, samples_of

LENGTHS = [Random(n).randint(1, 12) for n in range(60)]


def pipeline(**limits):
    return pipeline_of(Batcher(Source(samples_of(LENGTHS), shuffle=True, lengths=LENGTHS), **limits), "test")


def fitted(pipeline, epoch, ranks=1):
    batches = []
    for rank in range(ranks):
        pipeline.set_epoch(epoch)
        batches += pipeline.begin(rank=rank, ranks=ranks, steps=pipeline.steps(ranks))
    return batches


@pytest.mark.parametrize("ranks", [1, 3])
def test_every_epoch_has_new_batches_as_many_as_the_others_and_each_sample_once(ranks):
    subject, earlier = pipeline(batch_size=40), []
    for epoch in range(1, 41):
        batches = fitted(subject, epoch, ranks)
        assert len(batches) == ranks * subject.steps(ranks) and sorted(indices(batches)) == list(range(60))
        groups = {frozenset(indices(batch)) for batch in batches}
        assert all(len(groups & each) < len(groups) / 4 for each in earlier)
        earlier.append(groups)


def test_a_limit_that_follows_the_epoch_takes_effect_or_is_refused():
    growing = pipeline(max_seqs=lambda epoch, **_: 2 * epoch)
    assert growing.uneven and [len(list(growing.begin())) for _ in range(3)] == [30, 15, 10]
    hidden = pipeline(max_seqs=lambda seq_idx, **others: 2 * others["epoch"])
    assert not hidden.uneven and len(fitted(hidden, 1)) == 30
    with pytest.raises(ValueError, match="epoch 2 has another number of batches.* a parameter named epoch"):
        fitted(hidden, 2)
