import itertools
import math

import numpy as np
import pytest
import torch
from torch.nn.utils import rnn

import rfx
from rfx.testing import assert_close
from rfx_torch import from_nested, from_packed_sequence, to_nested, to_packed_sequence

LAYOUTS = pytest.mark.parametrize("to, back", [(to_nested, from_nested), (to_packed_sequence, from_packed_sequence)])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(params=["kernels", "portable"], autouse=True)
def _kernels(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(rfx._engines.native, "kernels", None)


def sequences(lengths, features=(3,), device="cpu"):
    """The rows, and a Tensor of them that has NaN in its padding and is wider than needed."""
    torch.manual_seed(0)
    rows = [torch.randn(n, *features, device=device, requires_grad=True) for n in lengths]
    raw = rnn.pad_sequence([*rows, torch.zeros(9, *features, device=device)], True, math.nan)[:-1]
    return rows, rfx.from_padded(raw, torch.tensor(lengths, device=device, dtype=torch.int32))


@pytest.mark.parametrize("features", [(), (3,)])
def test_the_axes_are_found_in_any_order(features, device):
    rows, x = sequences([2, 4, 1, 2], features, device)
    expected = rnn.pack_sequence(rows, enforce_sorted=False)
    for order in itertools.permutations(x.dims):
        nested, packed = to_nested(x.copy_transpose(order)), to_packed_sequence(x.copy_transpose(order))
        assert nested.layout == torch.jagged
        torch.testing.assert_close(nested.unbind(), rows)
        torch.testing.assert_close(packed.batch_sizes, expected.batch_sizes)
        torch.testing.assert_close(rnn.unpack_sequence(packed), rows)


@LAYOUTS
@pytest.mark.parametrize("features", [(), (3,), (2, 3)])
def test_a_round_trip_keeps_values_names_and_gradients(to, back, features, device):
    rows, x = sequences([2, 4, 1], features, device)
    y = back(to(x))
    assert_close(y, rows)
    assert [dim.name for dim in y.dims] == [dim.name for dim in x.dims] and y.feature_dim == x.feature_dim
    gradients = torch.autograd.grad(rfx.reduce_sum(y * y, axis=y.dims).raw_tensor, rows)
    torch.testing.assert_close(gradients, [2 * row for row in rows])


@LAYOUTS
@pytest.mark.parametrize("count", [1, 2, 3])
def test_given_dims_are_used_again(to, back, count, device):
    rows, x = sequences([2, 4, 1], device=device)
    y = back(to(x), dims=x.dims[:count])
    assert y.dims[:count] == x.dims[:count]
    assert_close(y, rows)


@LAYOUTS
def test_given_dims_of_other_sizes_are_refused(to, back):
    value = to(sequences([2, 4, 1])[1])
    for other in [sequences([4, 2, 1]), sequences([2, 4]), sequences([2, 4, 1], (5,))]:
        with pytest.raises(ValueError, match=f"{back.__name__}: the sizes .* differ"):
            back(value, dims=other[1].dims)
    with pytest.raises(ValueError, match="more than there are axes"):
        back(value, dims=[rfx.Dim(3) for _ in range(4)])


@LAYOUTS
def test_numpy_and_a_batch_with_padding_convert(to, back):
    batch = rfx.Dim(rfx.convert_to_tensor(2), name="batch", capacity=3)
    time = rfx.Dim(rfx.convert_to_tensor([1, 2, 99], dims=[batch]), name="time")
    x = rfx.convert_to_tensor(np.arange(6).reshape(3, 2), dims=[batch, time])
    assert back(to(x)).to_list() == back(to(x), dims=x.dims).to_list() == [[0], [2, 3]]


@pytest.mark.parametrize("rows", [[[1.0], [], [2.0, 3.0]], [[], []], []])
def test_nested_tensors_hold_empty_sequences(rows):
    assert from_nested(to_nested(rfx.from_list(rows))).to_list() == rows


def test_without_padding_nothing_is_copied():
    raw = torch.randn(2, 3, 4)
    nested = to_nested(rfx.from_padded(raw, [3, 3]))
    assert nested.values().data_ptr() == from_nested(nested).raw_tensor.data_ptr() == raw.data_ptr()


def test_torch_pads_a_nested_tensor_to_its_longest_sequence():
    assert to_nested(sequences([2, 4, 1])[1]).to_padded_tensor(0.0).shape == (3, 4, 3)


def test_a_layer_runs_on_a_nested_tensor(device):
    (rows, x), layer = sequences([2, 0, 4], device=device), torch.nn.Linear(3, 5, device=device)
    y = from_nested(layer(to_nested(x)), dims=x.dims[:2])
    assert_close(y, [layer(row) for row in rows])
    torch.testing.assert_close(
        torch.autograd.grad(rfx.reduce_sum(y, axis=y.dims).raw_tensor, layer.weight),
        torch.autograd.grad(layer(torch.cat(rows)).sum(), layer.weight),
    )


def test_a_transposed_nested_tensor_has_its_ragged_axis_second():
    rows, x = sequences([2, 4, 1], (2, 3))
    assert_close(from_nested(to_nested(x).transpose(1, 2)), rows)


def test_a_nested_tensor_with_holes_converts(device):
    raw, starts, lengths = (
        torch.tensor(x, device=device) for x in ([[0, 0, 7], [5, 5, 5], [0, 8, 9]], [2, 0, 1], [1, 0, 2])
    )
    assert from_nested(torch.nested.narrow(raw, 1, starts, lengths, layout=torch.jagged)).to_list() == [[7], [], [8, 9]]


def test_rows_outside_the_offsets_are_left_out():
    nested = torch.nested.nested_tensor_from_jagged(torch.arange(6), torch.tensor([1, 3, 4], dtype=torch.int32))
    assert from_nested(nested).to_list() == [[1, 2], [3]]


def test_an_lstm_sees_each_sequence_as_if_alone(device):
    rows, x = sequences([2, 4, 1, 2], device=device)
    lstm = torch.nn.LSTM(3, 2, bidirectional=True, device=device)
    output, (final, _) = lstm(to_packed_sequence(x))
    y, alone = from_packed_sequence(output, dims=x.dims[:2]), [lstm(row) for row in rows]
    close = {"rtol": 1e-3, "atol": 1e-3 if device == "cuda" else 1e-5}  # cuDNN may compute in TF32
    assert_close(y, [states for states, _ in alone], **close)
    torch.testing.assert_close(final, torch.stack([state for _, (state, _) in alone], 1), **close)
    leaves = [*rows, *lstm.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(rfx.reduce_sum(y, axis=y.dims).raw_tensor, leaves),
        torch.autograd.grad(sum(states.sum() for states, _ in alone), leaves),
        **close,
    )


@pytest.mark.parametrize("lengths, is_sorted", [([4, 2, 2], True), ([1, 3, 2], False)])
def test_torchs_own_packed_sequences_convert(lengths, is_sorted):
    rows, _ = sequences(lengths)
    assert_close(from_packed_sequence(rnn.pack_sequence(rows, enforce_sorted=is_sorted)), rows)


def test_a_packed_sequence_cannot_be_empty():
    with pytest.raises(ValueError, match="sequence 1 is empty.*masked_select"):
        to_packed_sequence(rfx.from_list([[1], []]))
    with pytest.raises(ValueError, match="the batch is empty"):
        to_packed_sequence(rfx.from_list([]))


@LAYOUTS
def test_what_the_layout_cannot_hold_is_refused(to, back):
    x = rfx.from_list([[1, 2], [3]])
    inner = rfx.Dim(x, name="inner")
    with pytest.raises(ValueError, match="one batch Dim.*pack_padded"):
        to(rfx.range_over_dim(inner))
    with pytest.raises(ValueError, match="has a length per sequence"):
        to(rfx.reduce_sum(x, axis=x.dim("time")))
    with pytest.raises(TypeError, match="must be an rfx.Tensor"):
        to(torch.zeros(2, 3))
    with pytest.raises(TypeError, match=f"{back.__name__}: expected"):
        back(torch.zeros(2, 3))
