import numpy as np
import pytest

import rfx


def test_each_entry_is_cut_to_its_own_length(array):
    x = rfx.from_padded(array([[[1, 2], [3, 4], [0, 0]], [[0, 0]] * 3, [[5, 6], [9, 9], [9, 9]]]), [2, 0, 1])
    x = x.copy_transpose(x.dims[::-1])
    entries = x.unbind(x.dim("batch"))
    assert [np.asarray(entry).tolist() for entry in entries] == [[[1, 3], [2, 4]], [[], []], [[5], [6]]]
    assert all(entry.feature_dim is x.feature_dim and entry.dims[1].name == "time" for entry in entries)
    assert [entry.to_list() for entry in x.unbind(x.feature_dim)] == [[[1, 3], [], [5]], [[2, 4], [], [6]]]


def test_nested_lengths_stay_with_their_entry():
    lists = [[[1, 2, 3], [4]], [], [[5], [], [6, 7]]]
    x = rfx.from_list(lists)
    entries = x.unbind(x.dim("batch"))
    assert [entry.to_list() for entry in entries] == lists and [e.shape for e in entries] == [(2, 3), (0, 0), (3, 2)]
    assert [entry.to_list() for entry in entries[2].unbind(entries[2].dim("time"))] == lists[2]
    with pytest.raises(ValueError, match=r"another length for each of \(batch=3\). Unbind that first"):
        x.unbind(x.dim("time"))


def test_the_unused_rows_of_a_capacity_are_no_entries():
    x = rfx.from_list([[1, 2], [3]])
    rows, dim = rfx.pack_padded(x, dims=x.dims, capacity=5)
    assert [entry.item() for entry in rows.unbind(dim)] == [1, 2, 3]


def test_gradients_pass_and_the_padding_gets_zero(differentiable):
    def run(raw, lengths):
        x = rfx.from_padded(raw, lengths)
        return [entry.raw_tensor for entry in x.unbind(x.dims[0])]

    results, [gradient] = differentiable.run_with_gradients(run, [np.array([[1, 2], [3, np.nan]]), np.array([2, 1])])
    assert [result.tolist() for result in results] == [[1, 2], [3]] and (gradient != 0).tolist() == [[1, 1], [1, 0]]


@pytest.mark.tf
def test_traced_lengths_cannot_be_cut():
    import tensorflow as tf

    def entries(raw, lengths):
        x = rfx.from_padded(raw, lengths)
        return x.unbind(x.dims[0])

    with pytest.raises(ValueError, match="take one entry with rfx.gather"):
        tf.function(entries, autograph=False)(tf.ones((2, 3)), tf.constant([3, 1]))
