import numpy as np
import pytest
import tensorflow as tf

import rfx
import rfx_tf
from rfx.data import Batcher, Source, collate
from tests.compiled.compilers import Compiler

pytestmark = pytest.mark.tf

SAMPLES = [{"x": np.full((n % 5, 2), n, np.float32), "y": n, "text": f"sample {n}"} for n in range(11)]


def pipeline(samples=SAMPLES, shuffle=True):
    return Batcher(Source(samples, shuffle=shuffle), batch_size=9)


def contents(batches):
    return [({key: x.to_list() for key, x in batch.items()}, dict(batch.meta)) for batch in batches]


def total(batch):
    return rfx.reduce_sum(batch["x"] + batch["y"], axis=batch["x"].dims)


def test_elements_are_the_collated_batches_with_shared_dims_and_meta():
    batches = list(rfx_tf.dataset(pipeline()).prefetch(2))
    assert contents(batches) == contents(map(collate, pipeline()))
    assert all(tf.is_tensor(b["x"].raw_tensor) and b["x"].dims[0] is b["y"].dims[0] for b in batches)


def test_all_elements_reach_one_trace():
    compiler = Compiler("tf")
    step, batches = compiler(total), list(rfx_tf.dataset(pipeline()))
    assert len({batch["x"].raw_tensor.shape for batch in batches}) > 2
    assert sum(float(step(batch)) for batch in batches) == sum(4 * n * (n % 5) for n in range(11))
    assert compiler.graphs == 1


def test_elements_are_tensor_dicts_in_map_and_in_a_traced_loop():
    dataset, step = rfx_tf.dataset(pipeline()), rfx_tf.function(total)

    @tf.function
    def epoch():
        result = 0.0
        for batch in dataset:
            result += step(batch).raw_tensor
        return result

    mapped = dataset.map(lambda batch: total(batch).raw_tensor)
    assert float(epoch()) == sum(map(float, mapped)) == sum(4 * n * (n % 5) for n in range(11))


@pytest.mark.parametrize(
    "shuffle, advance, epochs",
    [(True, None, [1, 2, 3]), (False, None, [1, 1, 1]), (False, True, [1, 2, 3]), (True, False, [1, 1, 1])],
)
def test_a_complete_pass_moves_the_epoch_if_the_pipeline_shuffles_or_the_caller_says_so(shuffle, advance, epochs):
    dataset = rfx_tf.dataset(pipeline(shuffle=shuffle), advance_epoch=advance)
    next(iter(dataset))
    assert [{batch.meta["epoch"] for batch in dataset} for _ in epochs] == [{epoch} for epoch in epochs]


def test_each_pass_follows_the_pipelines_epoch():
    batches, reference = pipeline(), pipeline()
    dataset = rfx_tf.dataset(batches)
    first = contents(dataset)
    for stage in (batches, reference):
        stage.set_epoch(5)
    assert contents(dataset) == contents(map(collate, reference)) != first


def test_the_pipelines_state_resumes_after_the_last_batch_that_was_taken():
    batches, resumed = pipeline(), pipeline()
    iterator = iter(rfx_tf.dataset(batches))
    taken = [next(iterator), next(iterator)]
    resumed.load_state_dict(batches.state_dict())
    assert contents([*taken, *rfx_tf.dataset(resumed)]) == contents(map(collate, pipeline()))


def test_no_batch_of_a_generator_is_lost():
    dataset = rfx_tf.dataset(pipeline(iter(SAMPLES), shuffle=False))
    assert [y for batch in dataset for y in batch["y"].to_list()] == list(range(11))


def test_a_batch_of_another_layout_is_refused():
    dataset = rfx_tf.dataset([[{"x": [1, 2]}], [{"x": [0.5]}]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="batch 1 is .*float.* but the first was .*int64"):
        list(dataset)


def test_an_empty_pipeline_and_a_wrong_collate_fn_are_refused():
    with pytest.raises(ValueError, match="no batch to learn"):
        rfx_tf.dataset([])
    with pytest.raises(TypeError, match="must return an rfx.TensorDict, got list"):
        rfx_tf.dataset(pipeline(), collate_fn=list)
