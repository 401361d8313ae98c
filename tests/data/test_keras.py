"""rfx_tf.dataset in Keras's fit."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import rfx_tf
from rfx.data import Batcher, Source, collate

pytestmark = pytest.mark.tf

LENGTHS = [1 + index * 7 % 13 for index in range(40)]
SAMPLES = [{"x": np.full((length, 2), n, np.float32), "n": n} for n, length in enumerate(LENGTHS)]


def pipeline(lengths=None):
    return Batcher(Source(SAMPLES, shuffle=True, seed=2, lengths=lengths), batch_size=30)


def numbers(batches):
    return [batch["n"].to_list() for batch in batches]


def epoch_of(epoch):
    batches = pipeline()
    batches.set_epoch(epoch)
    return numbers(map(collate, batches))


def fitted(batches, epochs):
    """The samples of each step of each epoch, as the loss has seen them."""
    seen = []

    def loss(targets, outputs):
        seen[-1].append([int(n) for n in targets.numpy().ravel()])
        return tf.reduce_mean(outputs**2)

    model = keras.Sequential([keras.Input((None, 2)), keras.layers.GlobalMaxPooling1D(), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-5), loss, run_eagerly=True)
    data = rfx_tf.dataset(batches, advance_epoch=True).map(lambda b: (b["x"].raw_tensor, b["n"].raw_tensor))
    begin = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: seen.append([]))
    model.fit(data, epochs=epochs, callbacks=[begin], shuffle=False, verbose=0)
    return seen, int(data.cardinality())


def test_with_lengths_fit_sees_each_sample_once_in_every_epoch_in_a_new_order():
    seen, steps = fitted(pipeline(LENGTHS), 4)
    assert max(len(epoch_of(epoch)) for epoch in range(2, 5)) > steps == len(epoch_of(1))
    assert all(len(epoch) == steps and sorted(itertools.chain(*epoch)) == list(range(40)) for epoch in seen)
    assert seen[0] == epoch_of(1) and len(set(map(str, seen))) == 4

    resumed = pipeline(LENGTHS)
    resumed.set_epoch(4)
    assert fitted(resumed, 1)[0] == seen[3:]


def test_without_lengths_fit_loses_no_batch_between_epochs():
    seen, _ = fitted(pipeline(), 4)
    steps = [step for epoch in seen for step in epoch]
    assert len(steps) >= 4 * len(seen[0]) - 2
    assert steps == [step for epoch in range(1, 6) for step in epoch_of(epoch)][: len(steps)]


@pytest.mark.parametrize("lengths", [None, LENGTHS])
def test_a_look_at_the_first_batch_costs_nothing_and_set_epoch_starts_afresh(lengths):
    batches = pipeline(lengths)
    data = rfx_tf.dataset(batches, advance_epoch=True)
    next(iter(data))
    assert numbers(data) == epoch_of(1) != numbers(data)
    batches.set_epoch(1)
    assert numbers(data) == epoch_of(1)


def test_what_a_pass_leaves_comes_first_in_the_next():
    data = rfx_tf.dataset(pipeline(), advance_epoch=True)
    assert numbers(itertools.islice(data, 3)) + numbers(data) == epoch_of(1) + epoch_of(2)
    assert numbers(data) == epoch_of(3)


def test_a_batch_that_fails_to_be_collated_is_not_counted_as_delivered():
    def failing(samples):
        if next(calls) == 3:  # the first call learns the layout
            raise OSError
        return collate(samples)

    batches, resumed, calls, delivered = pipeline(), pipeline(), itertools.count(), []
    with pytest.raises(tf.errors.UnknownError):
        delivered.extend(rfx_tf.dataset(batches, collate_fn=failing))
    resumed.load_state_dict(batches.state_dict())
    assert len(delivered) == 2 and numbers(delivered) + numbers(map(collate, resumed)) == epoch_of(1)
