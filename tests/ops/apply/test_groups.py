"""apply along a Dim with padding: which calls it makes, and what it refuses."""

import threading

import numpy as np
import pytest
import torch

import rfx
import rfx_torch
from tests.support import modes

NAN = np.nan


def spy(seen, fn=lambda rows: rows):
    return lambda *raws: seen.append([np.asarray(raw).tolist() for raw in raws]) or fn(*raws)


def test_sequences_of_one_length_share_a_call_and_are_cut_to_it(eager):
    x, seen = rfx.from_padded(eager.array([[1, 2, NAN], [3, NAN, NAN], [NAN] * 3, [4, 5, NAN]]), [2, 1, 0, 2]), []
    y = rfx.apply(spy(seen, lambda rows: rows[:, -1]), x, in_dims=x.dims[1])
    assert seen == [[[[3]]], [[[1, 2], [4, 5]]]] and y.to_list() == [2, 3, 0, 5]


def test_two_dims_with_lengths_are_cut_together_in_any_axis_order(array):
    a = rfx.from_padded(array([[1.0, 2], [3, NAN], [4, 5], [6, 7]]), [2, 1, 2, 2])
    b = rfx.from_padded(
        array([[10.0, NAN], [20, 30], [40, 50], [60, NAN]]), [1, 2, 2, 1], batch=a.dims[0], time_name="u"
    )
    (batch, t), u, seen = a.dims, b.dims[1], []
    outer = rfx.apply(spy(seen, lambda a, b: a[:, None] + b[..., None]), (a, b), in_dims=([t], [u]), out_dims=[u, t])
    assert outer.to_list() == [[[11, 12]], [[23], [33]], [[44, 45], [54, 55]], [[66, 67]]] and len(seen) == 3
    firsts = rfx.apply(lambda both: both[:, :, 0], outer.copy_transpose([u, batch, t]), in_dims=[t, u], out_dims=[t])
    assert firsts.to_list() == [[11, 12], [23], [44, 45], [66, 67]]


def test_folded_dims_may_have_padding_of_their_own(array):
    nested = rfx.from_list([[[1, 2], [3]], [[4, 5]], []])
    x, seen = rfx.convert_to_tensor(array(nested.copy_masked(99).raw_tensor), dims=nested.dims), []
    y = rfx.apply(
        spy(seen, lambda rows: rows[:, ::-1] if not torch.is_tensor(rows) else rows.flip(1)),
        x,
        in_dims=x.dims[2],
        out_dims=x.dims[2],
    )
    assert y.to_list() == [[[2, 1], [3]], [[5, 4]], []] and seen == [[[[3]]], [[[1, 2], [4, 5]]]]


def test_an_input_without_the_batch_is_shared_and_several_results_come_back(differentiable):
    def run(raw, lengths, scale):
        x = rfx.from_padded(raw, lengths)
        time = x.dims[1]
        inputs = x, rfx.convert_to_tensor(scale)
        fn = lambda rows, scale: (rows * scale[:, None], rows[:, -1])  # noqa: E731
        return [y.raw_tensor for y in rfx.apply(fn, inputs, in_dims=([time], []), out_dims=([time], []))]

    inputs = [np.array([[1.0, 2, 3], [4, NAN, NAN]]), np.array([3, 1]), np.array(2.0)]
    results, (of_raw, of_scale) = differentiable.run_with_gradients(run, inputs)
    assert [y.tolist() for y in results] == [[[2, 4, 6], [8, 0, 0]], [3, 4]] and of_raw[1, 1:].tolist() == [0, 0]
    assert of_scale == pytest.approx(np.nansum(modes.weights((2, 3)) * inputs[0]))


def test_a_function_may_overwrite_its_argument_and_view_it():
    raw = torch.tensor([[[-1.0, 2], [3, -4]], [[-5, 6], [NAN, NAN]]], requires_grad=True)
    x = rfx.from_padded(raw, [2, 1])
    dims = x.dims[:0:-1]
    y = rfx.apply(lambda rows: rows.relu_().view(len(rows), -1).view(rows.shape), x, in_dims=dims, out_dims=dims)
    assert (x + y).to_list() == [[[-1, 4], [6, -4]], [[-5, 12]]]


@pytest.mark.parametrize("lengths", [[0, 0], [1, 2], []])
@pytest.mark.parametrize("width", [2, 9])
def test_if_no_sequence_has_a_result_the_weights_get_a_gradient_of_zero(lengths, width):
    layer, raw = torch.nn.Conv1d(3, 2, 7).double(), torch.ones(len(lengths), width, 3, dtype=torch.float64)
    x = rfx.from_padded(raw.requires_grad_(), lengths)
    _, time, feature = x.dims
    y = rfx.apply(
        lambda rows: layer(rows.log()), x, in_dims=[feature, time], out_dims=[rfx.Dim(2), rfx.conv_dim(time, size=7)]
    )
    assert y.dtype == "float64" and y.to_list() == [[[], []]] * len(lengths)
    gradients = torch.autograd.grad(rfx.reduce_sum(y, axis=y.dims).raw_tensor, [raw, *layer.parameters()])
    assert all((gradient == 0).all() for gradient in gradients)


def test_a_function_that_fails_on_every_dummy_shows_its_error():
    x = rfx.from_list([[], []])
    with pytest.raises(KeyError, match="mine"):
        rfx.apply(lambda rows: {}["mine"], x, in_dims=x.dims[1])


def test_padding_that_no_cut_removes_is_refused():
    x = rfx.from_list([[[1.0, 2], [3]], [[4]]])
    batch, outer, inner = x.dims
    for dims in ([outer, inner], [batch, outer, inner], [outer]):
        with pytest.raises(ValueError, match="apply: the lengths of .* vary along .*pad_value="):
            rfx.apply(abs, x, in_dims=dims, out_dims=dims)
        assert (
            rfx.apply(abs, x, in_dims=dims, out_dims=dims, pad_value=0).copy_transpose(x.dims).to_list() == x.to_list()
        )


def _last(raw, lengths, **options):
    x = rfx.from_padded(raw, lengths)
    return [rfx.apply(lambda rows: rows[:, -1], x, in_dims=x.dims[1], **options).raw_tensor]


INPUTS = [np.array([[1.0, 2], [3, NAN]], np.float32), np.array([2, 1])]


@pytest.mark.parametrize("mode", modes.params([*modes.TRACED, modes.JAX_JIT]))
@pytest.mark.parametrize("constant", [False, True])
def test_while_tracing_it_asks_for_a_pad_value(mode, constant):
    with pytest.raises(Exception, match="cannot be cut off while the call is traced.*pad_value=") as caught:
        mode.run(lambda raw, lengths: _last(raw, [2, 1] if constant else lengths, per_sequence=True), INPUTS)
    assert ("use rfx_torch.call" in str(caught.value)) == (mode.backend == "torch")


@pytest.mark.jax
def test_eager_jax_must_be_asked_for_a_call_for_each_length():
    with pytest.raises(ValueError, match="per_sequence=True, or pass pad_value="):
        modes.JAX.run(_last, INPUTS)
    assert modes.JAX.run(lambda *raws: _last(*raws, per_sequence=True), INPUTS)[0].tolist() == [2, 3]


def test_transformations_that_can_read_the_lengths_cut_the_sequences_too():
    raw, lengths = modes.TORCH.arrays(INPUTS)
    assert torch.func.grad(lambda raw: _last(raw, lengths)[0].sum())(raw).tolist() == [[0, 1], [1, 0]]
    assert torch.func.vmap(lambda raw: _last(raw, lengths)[0])(torch.stack([raw, -raw])).tolist() == [[2, 3], [-2, -3]]
    with pytest.raises(ValueError, match="cannot be cut off"):
        torch.func.vmap(lambda lengths: _last(raw, lengths)[0])(lengths[None])


@pytest.mark.triton
@pytest.mark.parametrize("on_host", [False, True])
def test_lengths_on_a_device_are_fetched_once(on_host):
    from tests.support.counting import Work

    with Work().counting():
        x = rfx.from_padded(torch.tensor([[1.0, 2, 3], [4, 5, NAN]]), [3, 2] if on_host else torch.tensor([3, 2]))
        frames = rfx.conv_dim(x.dims[1], size=2)
    with Work().counting() as work:
        y = rfx.apply(lambda rows: rows[:, 1:] + rows[:, :-1], x, in_dims=x.dims[1], out_dims=frames)
    assert y.to_list() == [[3, 5], [9]] and work.totals[2] == (0 if on_host else 1)


def _frames():
    return rfx.from_padded(torch.tensor([[1.0, 2, 3, 4], [5, 6, NAN, NAN]])[..., None], torch.tensor([4, 2]))


def test_batch_normalisation_counts_the_valid_frames():
    x, layer = _frames(), torch.nn.BatchNorm1d(1, momentum=1.0)
    rfx.apply(layer, x, in_dims=x.dims[2], out_dims=x.dims[2])
    assert (layer.running_mean.item(), layer.running_var.item()) == pytest.approx((3.5, 3.5))


STATISTICS = {
    "layer": lambda: torch.nn.BatchNorm1d(1),
    "nested": lambda: torch.nn.Sequential(torch.nn.ReLU(), torch.nn.SyncBatchNorm(1)),
    "without running statistics": lambda: torch.nn.BatchNorm1d(1, track_running_stats=False).eval(),
    "instance": lambda: torch.nn.InstanceNorm1d(1, track_running_stats=True),
    "function": lambda: lambda rows: torch.nn.functional.batch_norm(rows, None, None, training=True),
    "kernel": lambda: lambda rows: torch.batch_norm(rows, None, None, None, None, True, 0.1, 1e-5, False),
    "exported": lambda: torch.export.export(torch.nn.BatchNorm1d(1), (torch.ones(1, 1, 2),)).module(),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_batch_statistics_over_several_calls_are_refused(name):
    x, layer = _frames(), STATISTICS[name]()
    with pytest.raises(ValueError, match="apply: fn takes batch statistics.*Norm1d.*only the features"):
        rfx.apply(lambda rows: layer(rows), x, in_dims=x.dims[:0:-1], out_dims=x.dims[:0:-1])
    if name == "layer":
        assert layer.running_mean.item() == 0 and layer(torch.ones(2, 1)).shape == (2, 1)


def test_batch_statistics_of_torch_are_refused_on_numpy_data_too():
    x, layer = _frames().to("numpy"), torch.nn.BatchNorm1d(1)
    for dims, pad_value in [(x.dims[:0:-1], None), (x.dims[2:], 0)]:
        with pytest.raises(ValueError, match="apply: fn takes batch statistics"):
            rfx.apply(lambda rows: layer(torch.from_numpy(rows)), x, in_dims=dims, out_dims=dims, pad_value=pad_value)


def test_batch_statistics_over_repeated_rows_are_refused():
    x, layer = _frames(), torch.nn.BatchNorm1d(1)

    def normalised(x, **options):
        return rfx.apply(layer, x, in_dims=x.dims[2], out_dims=x.dims[2], **options)

    compiled = rfx_torch.compile(normalised, backend="eager", fullgraph=True)
    for call in (lambda: normalised(x, pad_value=0), lambda: compiled(x)):
        with pytest.raises(Exception, match="fn takes batch statistics.*rows are padding"):
            call()
    layer.eval()
    rfx.testing.assert_close(compiled(x), normalised(x))


def test_another_thread_may_take_batch_statistics_meanwhile():
    x, results = _frames(), []

    def fn(rows):
        thread = threading.Thread(target=lambda: results.append(torch.nn.BatchNorm1d(1)(torch.ones(2, 1))))
        thread.start(), thread.join()
        return rows

    rfx.apply(fn, x, in_dims=x.dims[1:], out_dims=x.dims[1:])
    assert len(results) == 2


@pytest.mark.tf
def test_the_batch_normalisation_of_keras_is_refused_too():
    import keras

    x, layer, call = (
        _frames().to("tf"),
        keras.layers.BatchNormalization(momentum=0.0),
        keras.layers.BatchNormalization.call,
    )
    with pytest.raises(ValueError, match="batch statistics in BatchNormalization"):
        rfx.apply(lambda rows: layer(rows, training=True), x, in_dims=x.dims[1:], out_dims=x.dims[1:])
    assert keras.layers.BatchNormalization.call is call
    rfx.apply(layer, x, in_dims=x.dims[1:], out_dims=x.dims[1:])
    layer = keras.layers.BatchNormalization(momentum=0.0)
    rfx.apply(lambda rows: layer(rows, training=True), x, in_dims=x.dims[2], out_dims=x.dims[2])
    assert float(layer.moving_mean.numpy()[0]) == 3.5


@pytest.mark.parametrize("wrapper", ["DistributedDataParallel", "FSDPLinear"])
def test_a_module_that_all_ranks_must_call_equally_often_is_refused(wrapper, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        x, layer = _frames(), torch.nn.Linear(1, 1)
        if wrapper == "FSDPLinear":
            fully_shard(layer, mesh=init_device_mesh("cpu", (1,)))
        else:
            layer = torch.nn.parallel.DistributedDataParallel(layer)
        with pytest.raises(ValueError, match=f"apply: fn calls {wrapper}, which all ranks.*inside that module"):
            rfx.apply(lambda rows: layer(rows), x, in_dims=x.dims[1:], out_dims=x.dims[1:])
        assert rfx.apply(layer, x, in_dims=x.dims[2], out_dims=x.dims[2]).dims == x.dims
    finally:
        torch.distributed.destroy_process_group()


def test_a_compiled_layer_and_a_checkpoint_work_inside():
    from torch.utils.checkpoint import checkpoint

    x, layer = _frames(), torch.nn.GRU(1, 1, batch_first=True)
    plain = lambda rows: layer(rows)[0].softmax(1)  # noqa: E731
    compiled = torch.compile(lambda rows: rows.softmax(1), backend="eager", dynamic=True, fullgraph=True)

    def gradient(run):
        y = run(x)
        return torch.autograd.grad(rfx.reduce_sum(y * x, axis=y.dims).raw_tensor, layer.weight_ih_l0)[0]

    def applied(fn):
        return lambda x: rfx.apply(fn, x, in_dims=x.dims[1:], out_dims=x.dims[1:])

    for run in (
        applied(lambda rows: compiled(layer(rows)[0])),
        applied(lambda rows: checkpoint(plain, rows, use_reentrant=False)),
        lambda x: checkpoint(applied(plain), x, use_reentrant=False),
    ):
        torch.testing.assert_close(gradient(run), gradient(applied(plain)))
