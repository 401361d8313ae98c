"""rfx_tf.dataset in Keras's fit."""

import gc
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import rfx_tf
from rfx.data import Batcher, Shard, Source, collate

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


def fitted(batches, epochs, *, initial_epoch=0, states=None, **options):
    """The samples of each step of each epoch, as the loss has seen them. `states` gets the state after each step."""
    seen = []

    def loss(targets, outputs):
        seen[-1].append([int(n) for n in targets.numpy().ravel()])
        return tf.reduce_mean(outputs**2)

    def save(batch, logs):
        if states is not None:
            states.append(batches.state_dict())

    model = keras.Sequential([keras.Input((None, 2)), keras.layers.GlobalMaxPooling1D(), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-5), loss, run_eagerly=True)
    data = rfx_tf.dataset(batches, **options).map(lambda b: (b["x"].raw_tensor, b["n"].raw_tensor))
    watch = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: seen.append([]), on_train_batch_end=save)
    model.fit(data, epochs=epochs, initial_epoch=initial_epoch, callbacks=[watch], shuffle=False, verbose=0)
    return seen


def flat(lists):
    return list(itertools.chain(*lists))


@pytest.fixture(scope="module")
def whole_run():
    states = []
    return fitted(pipeline(LENGTHS), 4, states=states), states


@pytest.mark.again
def test_with_lengths_fit_sees_each_sample_once_in_every_epoch_in_a_new_order(whole_run):
    seen, steps = whole_run[0], len(rfx_tf.dataset(pipeline(LENGTHS)))
    assert len({len(epoch_of(epoch)) for epoch in range(1, 5)}) > 1
    assert all(len(epoch) == steps and sorted(flat(epoch)) == list(range(40)) for epoch in seen)
    assert len({tuple(flat(epoch)) for epoch in seen}) == 4

    later = pipeline(LENGTHS)
    later.set_epoch(4)
    assert fitted(later, 1) == seen[3:]


@pytest.mark.parametrize("step, advance_epoch", [(3, None), (-1, None), (3, True), (0, True)])
@pytest.mark.again
def test_fit_resumes_exactly_and_its_epochs_stay_those_of_the_pipeline(whole_run, step, advance_epoch):
    seen, states = whole_run
    steps = len(seen[0])
    done = steps + step % steps
    resumed = pipeline(LENGTHS)
    resumed.load_state_dict(states[done - 1])
    rest = fitted(resumed, 3, initial_epoch=1, advance_epoch=advance_epoch)
    assert rest == [seen[1][done - steps :], seen[2]]


def test_no_map_reads_ahead_of_the_loop():
    batches = pipeline(LENGTHS)
    data = rfx_tf.dataset(batches).map(lambda batch: batch["n"].raw_tensor).map(lambda n: n + 0)
    taken, states = [], []
    for n in data:
        taken.append(n.numpy().tolist())
        states.append(batches.state_dict())
    for count, state in enumerate(states, 1):
        batches.load_state_dict(state)
        assert [n.numpy().tolist() for n in data] == taken[count:]


def growing():
    """Its epochs have 2, 3, 4 and 5 batches."""
    return Batcher(Source(SAMPLES, shuffle=True), max_seqs=lambda epoch, **_: -(-40 // (epoch + 1)))


def test_without_lengths_an_epoch_that_fit_has_cut_short_is_an_error():
    assert [sorted(flat(epoch)) for epoch in fitted(growing(), 2)] == [list(range(40))] * 2
    with pytest.raises(tf.errors.InvalidArgumentError, match="stopped before the end of its epoch.* lengths="):
        with pytest.warns(UserWarning, match="stopped before the end of its epoch"):
            fitted(growing(), 4)


def test_the_last_epoch_is_not_cut_short_in_silence():
    with pytest.warns(UserWarning, match="stopped before the end of its epoch"):
        fitted(growing(), 3)
        gc.collect()


def test_with_advance_epoch_what_fit_leaves_comes_first_in_the_next_pass():
    reference = growing()
    expected = flat(numbers(map(collate, reference)) for _ in range(4))
    assert flat(fitted(growing(), 5, advance_epoch=True)) == expected


@pytest.mark.parametrize("lengths", [None, LENGTHS])
def test_with_advance_epoch_a_pass_goes_on_where_the_last_was_stopped(lengths):
    data, whole = (rfx_tf.dataset(pipeline(lengths), advance_epoch=True) for _ in range(2))
    taken = flat(numbers(data.take(4)) for _ in range(8))
    assert len(taken) > 25 and taken == flat(numbers(whole) for _ in range(3))[: len(taken)]


@pytest.mark.parametrize("steps", [3, None])
def test_without_lengths_a_resumed_epoch_does_not_shorten_the_later_ones_in_silence(steps):
    first, resumed = pipeline(), pipeline()
    list(itertools.islice(first, steps))
    resumed.load_state_dict(first.state_dict())
    with pytest.raises(tf.errors.InvalidArgumentError, match="stopped before the end of its epoch"):
        with pytest.warns(UserWarning, match="stopped before the end of its epoch"):
            fitted(resumed, 3)


@pytest.mark.parametrize("lengths", [None, LENGTHS])
def test_a_look_does_not_use_up_the_last_batch_of_a_loaded_epoch(lengths):
    batches = pipeline(lengths)
    data = rfx_tf.dataset(batches)
    steps = [(batch["n"].to_list(), batches.state_dict()) for batch in data]
    batches.load_state_dict(steps[-2][1])
    next(iter(data))
    assert numbers(data) == [steps[-1][0]]


@pytest.mark.parametrize("lengths", [None, LENGTHS])
def test_a_look_at_the_first_batch_costs_nothing_and_set_epoch_starts_afresh(lengths):
    batches = pipeline(lengths)
    data = rfx_tf.dataset(batches)
    next(iter(data))
    first = numbers(data)
    assert flat(first) == flat(epoch_of(1)) != flat(numbers(data))
    batches.set_epoch(1)
    assert numbers(data) == first


def test_with_advance_epoch_the_ranks_of_a_shard_move_on():
    shards = [Shard(pipeline(LENGTHS), rank=rank, world_size=2) for rank in (0, 1)]
    ranks = [rfx_tf.dataset(shard, advance_epoch=True) for shard in shards]
    epochs = [flat(flat(map(numbers, ranks))) for _ in range(2)]
    assert epochs[0] != epochs[1] and list(map(sorted, epochs)) == [list(range(40))] * 2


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
