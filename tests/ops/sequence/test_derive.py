import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

import rfx

LENGTHS = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 13]


def _time(array, lengths=LENGTHS, width=15):
    return rfx.from_padded(array(np.zeros((len(lengths), width))), array(lengths)).dim("time")


def _torchs(layer, n):
    try:
        return layer(torch.zeros(1, 1, n)).shape[-1] if n else 0
    except RuntimeError:  # too short for one window
        return 0


def test_conv_dim_gives_what_torchs_layers_do_to_each_sequence_and_to_the_batch():
    time = _time(np.array)
    for size, step, padding, dilation in itertools.product([1, 2, 3, 5], [1, 2, 3], [0, 1, 2, (0, 4), (3, 1)], [1, 2]):
        options = {"size": size, "step": step, "padding": padding, "dilation": dilation}
        pair = padding if isinstance(padding, tuple) else (padding, padding)

        def convolve(x, size=size, step=step, pair=pair, dilation=dilation):
            return functional.conv1d(functional.pad(x, pair), torch.ones(1, 1, size), None, step, 0, dilation)

        layers = {False: convolve}
        if pair[0] == pair[1] <= size // 2:
            layers[True] = torch.nn.MaxPool1d(size, step, padding, dilation, ceil_mode=True)
        for ceil_mode, layer in layers.items():
            dim = rfx.conv_dim(time, **options, ceil_mode=ceil_mode)
            assert dim.dyn_size_ext.to_list() == [_torchs(layer, n) for n in LENGTHS], (options, ceil_mode)
            assert dim.capacity == _torchs(layer, 15)


def test_a_strided_convolution_through_apply_equals_that_of_each_sequence_alone():
    torch.manual_seed(0)
    layer, rows = torch.nn.Conv1d(2, 3, 5, stride=2, padding=2), [torch.randn(n, 2) for n in (7, 0, 1, 4)]
    x = rfx.from_list(rows).copy_masked(np.nan)
    batch, time, feature = x.dims
    frames, channels = rfx.conv_dim(time, size=5, step=2, padding=2), rfx.Dim(3, name="channels")
    y = rfx.apply(layer, x, in_dims=[feature, time], out_dims=[channels, frames])
    for found, row in zip(y.copy_transpose([batch, frames, channels]).to_list(), rows):
        np.testing.assert_allclose(found, layer(row.T).T.tolist() if len(row) else [], atol=1e-6)


def test_a_derived_dim_is_of_its_sources_kind(array):
    batch = rfx.Dim(2, name="batch")
    tight = rfx.Dim(rfx.convert_to_tensor(array(np.array([100, 3], np.int8)), dims=[batch]), name="time")
    scalar = rfx.Dim(rfx.convert_to_tensor(array(5)), name="rows", capacity=8)
    doubled = [rfx.derive_dim(dim, lambda n: 2 * n - 7) for dim in (batch, tight, scalar, _time(array, [5, 1]))]
    assert [dim.get_size_tensor().to_list() for dim in doubled] == [0, [193, 0], 3, [3, 0]]
    assert [(dim.dimension, dim.capacity, dim.get_dim_value()) for dim in doubled] == [
        (0, None, 0),
        (None, None, 193),
        (None, 9, 9),
        (None, 23, 23),
    ]


def test_derive_dim_takes_the_ops_of_rfx_and_constants(array):
    time = _time(array, [5, 1])
    capped, constant = rfx.derive_dim(time, lambda n: rfx.minimum(n, 3)), rfx.derive_dim(time, lambda n: 2)
    assert (capped.dyn_size_ext.to_list(), capped.capacity, constant.dyn_size_ext.to_list()) == ([3, 1], 3, [2, 2])


def test_bad_arguments_are_refused(array):
    time = _time(array, [5, 1])
    for error, message, call in [
        (ValueError, "conv_dim: step is 0", lambda: rfx.conv_dim(time, size=2, step=0)),
        (ValueError, "conv_dim: size is 0", lambda: rfx.conv_dim(time, size=0)),
        (ValueError, "conv_dim: dilation is 0", lambda: rfx.conv_dim(time, size=2, dilation=0)),
        (ValueError, "conv_dim: padding is -1", lambda: rfx.conv_dim(time, size=2, padding=(0, -1))),
        (ValueError, "conv_dim: padding has 3", lambda: rfx.conv_dim(time, size=2, padding=(0, 1, 2))),
        (TypeError, "conv_dim: size must be an int", lambda: rfx.conv_dim(time, size=2.0)),
        (TypeError, "conv_dim: expected a Dim", lambda: rfx.conv_dim(5, size=2)),
        (TypeError, "derive_dim: fn must give one integer", lambda: rfx.derive_dim(time, lambda n: n / 2)),
        (TypeError, "derive_dim: fn must be a function", lambda: rfx.derive_dim(time, 2)),
        (TypeError, "derive_dim: .* rfx.maximum", lambda: rfx.derive_dim(time, lambda n: max(n - 2, 0))),
        (ValueError, "never decreases", lambda: rfx.derive_dim(time, lambda n: 20 - n)),
        (ValueError, "derive_dim: the result of fn is", lambda: rfx.derive_dim(time, lambda n: n * 2**40)),
    ]:
        with pytest.raises(error, match=message):
            call()


NEW_DIMS = {
    "conv_dim": lambda x, time, **named: (None, rfx.conv_dim(time, size=2, **named)),
    "derive_dim": lambda x, time, **named: (None, rfx.derive_dim(time, lambda n: n + 1, **named)),
    "pad": lambda x, time, **named: rfx.pad(x, axis=time, left=1, **named),
    "window": lambda x, time, **named: rfx.window(x, axis=time, size=2, **named)[:2],
    "repeat": lambda x, time, **named: rfx.repeat(x, axis=time, repeats=x, **named),
    "top_k": lambda x, time, **named: rfx.top_k(x, axis=time, k=2, **named)[1:],
    "slice": lambda x, time, **named: rfx.slice(x, axis=time, start=1, **named),
    "concat": lambda x, time, **named: rfx.concat((x, time), (x, time), **named),
    "stack": lambda x, time, **named: rfx.stack([x, x], **named),
}


@pytest.mark.parametrize("op", NEW_DIMS)
def test_a_new_dim_can_be_named_or_given(array, op):
    x = rfx.from_padded(array([[1, 2, 3, 7], [2, 7, 7, 7]]), array([3, 1]))
    call, time = NEW_DIMS[op], x.dim("time")
    y, dim = call(x, time, name="mine")
    assert dim.name == "mine"
    for capacity in (None, 11):
        given = rfx.Dim(dim.get_size_tensor(), name="given", capacity=capacity)
        z, found = call(x, time, out_dim=given)
        assert found is given and (y is None or (given in z.dims and z.to_list() == y.to_list()))
    for error, message, named in [
        (ValueError, "sizes of .* differ", {"out_dim": rfx.Dim(9, name="other")}),
        (ValueError, "only one of name and out_dim", {"out_dim": dim, "name": "mine"}),
        (ValueError, "'batch' is taken", {"name": "batch"}),
        (TypeError, "name must be a string", {"name": dim}),
    ]:
        with pytest.raises(error, match=f"{op}: .*{message}"):
            call(x, time, **named)
