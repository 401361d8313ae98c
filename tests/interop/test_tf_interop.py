import itertools

import numpy as np
import pytest

import rfx

pytestmark = pytest.mark.tf

CASES = {
    "flat": ([[1.0, 2.0], [], [3.0]], 1),
    "features": ([[[1.0, 2.0]], [[3.0, 4.0], [5.0, 6.0]]], 1),
    "nested": ([[[1.0, 2.0], []], [], [[3.0]]], 2),
    "deep": ([[[[1.0], [2.0, 3.0]]], [[], [[4.0]]]], 3),
    "all empty": ([[], []], 1),
    "no sequences": ([], 1),
    "strings": ([[b"a", b"bc"], [b""]], 1),
}


@pytest.fixture
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture
def rfx_tf():
    import rfx_tf

    return rfx_tf


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_a_round_trip_keeps_the_values(tf, rfx_tf, case, traced):
    rows, rank = CASES[case]
    ragged = tf.ragged.constant(rows, ragged_rank=rank, row_splits_dtype=tf.int32 if traced else tf.int64)

    def there_and_back(ragged):
        x = rfx_tf.from_ragged(ragged)
        return x.raw_tensor, rfx_tf.to_ragged(rfx_tf.from_ragged(rfx_tf.to_ragged(x), dims=x.dims))

    if traced:
        spec = tf.RaggedTensorSpec([None, *ragged.shape[1:]], ragged.dtype, rank, tf.int32)
        there_and_back = tf.function(there_and_back, input_signature=[spec])
    padded, result = there_and_back(ragged)
    assert padded.numpy().tolist() == ragged.to_tensor().numpy().tolist()
    assert result.to_list() == rows and result.ragged_rank == rank and result.shape[1:] == ragged.shape[1:]


def test_the_axes_are_found_in_any_order_and_wild_lengths_are_ignored(rfx_tf):
    batch = rfx.Dim(2, name="batch")
    hyps = rfx.Dim(rfx.convert_to_tensor([2, 1], dims=[batch]), name="hyps")
    time = rfx.Dim(rfx.convert_to_tensor([[2, 1], [1, 99]], dims=[batch, hyps]), name="time")
    x = rfx.convert_to_tensor(np.arange(8).reshape(2, 2, 2, 1), dims=[batch, hyps, time, rfx.Dim(1)])
    for order in itertools.permutations(x.dims):
        assert rfx_tf.to_ragged(x.copy_transpose(order)).to_list() == [[[[0], [1]], [[2]]], [[[4]]]]


def test_a_static_level_is_uniform(tf, rfx_tf):
    ragged = tf.RaggedTensor.from_uniform_row_length(tf.ragged.constant([[1], [], [2, 3], [4]]), 2)
    x = rfx_tf.from_ragged(ragged)
    assert x.dims[1].dimension == 2 and x.to_list() == ragged.to_list()
    assert rfx_tf.to_ragged(x).shape == [2, 2, None] and rfx_tf.to_ragged(x).to_list() == ragged.to_list()


def test_two_dims_over_one_batch_nest(rfx_tf):
    t = rfx.from_list([[1, 2], [3]])
    u = rfx.from_list([[10], [20, 30]], batch=t.dim("batch"), time_name="u")
    lattice = rfx.combine(t, "+", u, allow_broadcast_all_sources=True)
    assert rfx_tf.to_ragged(lattice).to_list() == [[[11], [12]], [[23, 33]]]


@pytest.mark.parametrize("traced", [False, True])
def test_gradients_pass_both_ways(tf, rfx_tf, traced):
    def gradient(raw):
        with tf.GradientTape() as tape:
            tape.watch(raw)
            y = rfx_tf.from_ragged(rfx_tf.to_ragged(rfx.from_padded(raw, [2, 1])) ** 2).raw_tensor
        return tape.gradient(y, raw)

    raw = tf.constant([[1.0, 2.0], [3.0, np.nan]])
    assert (tf.function(gradient) if traced else gradient)(raw).numpy().tolist() == [[2, 4], [6, 0]]


def test_without_padding_nothing_is_copied(tf, rfx_tf):
    raw = tf.ones([2, 3, 4])
    ragged = rfx_tf.to_ragged(rfx.from_padded(raw, [3, 3]))
    for result in [ragged.flat_values, rfx_tf.from_ragged(ragged).raw_tensor]:
        assert np.shares_memory(memoryview(result), memoryview(raw))


def test_bad_input_is_refused(tf, rfx_tf):
    x = rfx.from_list([[1, 2], [3]])
    with pytest.raises(ValueError, match="from_ragged: the sizes .* differ at batch 0: 2 and 1"):
        rfx_tf.from_ragged(tf.ragged.constant([[1], [2, 3]]), dims=x.dims)
    with pytest.raises(TypeError, match="expected a tf.RaggedTensor"):
        rfx_tf.from_ragged(tf.ones([2, 3]))
    with pytest.raises(TypeError, match="do not mix"):
        rfx_tf.to_ragged(rfx.TensorDict(x=x).to("torch")["x"])
