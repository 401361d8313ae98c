import gc

import numpy as np
import pytest

import rfx
from rfx import Dim, Tensor
from tests.support import modes, oracle, programs
from tests.support.strategies import in_every_mode

BATCH = Dim(2, name="batch")
TIME = Dim(rfx.convert_to_tensor([2, 1], dims=[BATCH]), name="time")


@in_every_mode
def test_transposing_and_masking_keep_the_valid_values(mode, draw):
    x = draw.ref(draw.order(draw.axes()), draw.dtype())
    order = draw.order(x.axes)
    oracle.check(
        mode, lambda d, x: x.copy_transpose(d(order)).copy_masked(1), lambda x: oracle.ref(order, x.dtype, x, 1), x
    )


def test_a_tensor_wraps_its_array_and_tells_what_it_is(array):
    raw, vocab = array(np.array([[1, 2], [3, 4]], np.int32)), Dim(5)
    x = Tensor("ids", [BATCH, TIME], "int32", raw_tensor=raw, sparse_dim=vocab, feature_dim=BATCH)
    assert x.raw_tensor is raw and x.dim("time") is TIME
    assert (x.name, x.dims, x.dims_set, x.dtype, x.device) == ("ids", (BATCH, TIME), {BATCH, TIME}, "int32", "cpu")
    assert (x.sparse_dim, x.feature_dim) == (vocab, BATCH)
    assert np.asarray(x.to_raw(TIME, BATCH)).tolist() == [[1, 3], [2, 4]]
    assert x.to_list() == x.copy_transpose([TIME, BATCH]).to_list() == [[1, 2], [3]]
    for name in ("name", "dims", "dtype", "raw_tensor", "sparse_dim", "feature_dim", "anything"):
        with pytest.raises(AttributeError):
            setattr(x, name, None)


def test_only_an_axis_with_sizes_per_sequence_may_be_wider(backend, array):
    raw = array(np.arange(8).reshape(2, 4))
    x = rfx.convert_to_tensor(raw, dims=[BATCH, TIME])
    assert np.asarray(x.raw_tensor).tolist() == [[0, 1], [4, 5]]
    assert backend == "tf" or np.shares_memory(np.asarray(x.raw_tensor), np.asarray(raw))
    for dim in (Dim(3, name="t"), Dim(5, name="t"), Dim(rfx.convert_to_tensor(3), name="t")):
        with pytest.raises(ValueError, match=f"'t' needs {dim.get_dim_value()} positions, but axis 1 .* has 4"):
            rfx.convert_to_tensor(raw, dims=[BATCH, dim])


@pytest.mark.tf
def test_a_variable_is_followed_and_never_cut():
    import tensorflow as tf

    variable = tf.Variable([[1.0, 2.0], [3.0, 4.0]])
    x = rfx.convert_to_tensor(variable, dims=[BATCH, TIME])
    variable.assign_add(tf.ones((2, 2)))
    with tf.GradientTape() as tape:
        packed = rfx.pack_padded(x, dims=x.dims)[0]
        total = tf.reduce_sum(packed.raw_tensor) + tf.reduce_sum(rfx.gather(x, indices=0, axis=BATCH).raw_tensor)
    assert packed.to_list() == [2, 3, 4] and tape.gradient(total, variable).numpy().tolist() == [[2, 2], [1, 0]]
    with pytest.raises(ValueError, match="A Variable cannot be cut"):
        rfx.convert_to_tensor(tf.Variable(tf.ones((2, 3))), dims=[BATCH, TIME])


def test_a_parameter_gets_its_gradient():
    import torch

    parameter = torch.nn.Parameter(torch.ones(2, 3))
    packed = rfx.pack_padded(rfx.convert_to_tensor(parameter, dims=[BATCH, TIME]), dims=[BATCH, TIME])[0].raw_tensor
    packed.mul_(2).sum().backward()
    assert parameter.grad.tolist() == [[2, 2, 0], [2, 0, 0]]


def test_dims_that_do_not_describe_the_array_are_refused(array):
    raw = array(np.ones((2, 2), np.float32))
    x = Tensor(None, [BATCH, TIME], raw_tensor=raw)
    for error, message, call in [
        (ValueError, "2 axes, but there are 1 Dims", lambda: Tensor(None, [BATCH], raw_tensor=raw)),
        (ValueError, "occurs twice", lambda: Tensor(None, [BATCH, BATCH], raw_tensor=raw)),
        (ValueError, "depend on .batch=2.", lambda: Tensor(None, [Dim(2), TIME], raw_tensor=raw)),
        (ValueError, "share the name 'time'", lambda: Tensor(None, [Dim(2, name="time"), TIME], raw_tensor=raw)),
        (ValueError, "limit of 16", lambda: Tensor(None, [Dim(1) for _ in range(17)], raw_tensor=raw)),
        (ValueError, "but not", lambda: Tensor(None, x.dims, raw_tensor=raw, feature_dim=Dim(2))),
        (TypeError, "float32, not int32", lambda: Tensor(None, x.dims, "int32", raw_tensor=raw)),
        (TypeError, "expected a dense", lambda: Tensor(None, x.dims, raw_tensor=[[1, 2], [3, 4]])),
        (ValueError, "to_raw: ", lambda: x.to_raw(TIME)),
        (ValueError, "none is named 'mel'", lambda: x.dim("mel")),
        (TypeError, "Reduce it to a scalar", lambda: bool(x > 0)),
        (TypeError, "to_raw", lambda: np.asarray(x)),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.tf
def test_torch_and_tensorflow_do_not_mix():
    a, b = [rfx.convert_to_tensor(mode.array([[1, 0], [0, 0]]), dims=[BATCH, TIME]) for mode in (modes.TORCH, modes.TF)]
    for x, y in [(a, b), (b, a)]:
        packed, dim = rfx.masked_select(x, mask=x >= 0, dims=x.dims)
        for call in (
            lambda x=x, y=y: x + y,
            lambda x=x, y=y: rfx.clip_by_value(x, y, None),
            lambda x=x, y=y: rfx.gather(x, indices=y, axis=TIME),
            lambda x=x, y=y: rfx.masked_select(x, mask=y > 0, dims=x.dims),
            lambda x=x, y=y: rfx.pack_padded({"x": x, "y": y}, dims=x.dims),
            lambda x=packed, y=y, dim=dim: rfx.masked_scatter(x, mask=y >= 0, dims=y.dims, in_dim=dim),
            lambda x=x, y=y: rfx.from_padded(x.raw_tensor, y.raw_tensor[0]),
            lambda x=x, y=y: rfx.from_list([x.raw_tensor, y.raw_tensor]),
        ):
            with pytest.raises(TypeError, match="arrays do not mix"):
                call()


def test_no_op_leaves_a_reference_cycle_that_holds_a_tensor(eager):
    gc.collect()
    gc.disable()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        for program in programs.PROGRAMS.values():
            (eager.run_with_gradients if eager.differentiable else eager.run)(program.bind(), program.inputs())
        x = rfx.from_padded(eager.array(np.ones((2, 2))), [2, 1])
        x.to_list(), repr(x), rfx.TensorDict(x=x).to(eager.backend)
        del x
        gc.collect()
        cyclic = {type(item).__name__ for item in gc.garbage if type(item).__module__.startswith("rfx")}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()
    assert not cyclic


def test_a_tensor_prints_its_names_sizes_and_backend_but_no_padding(backend, array):
    x = rfx.from_padded(array(np.array([[1, 2, 3], [4, 77, 77]], np.float32)), array([3, 1]))
    assert repr(x) == f"Tensor[batch=2, time=[3,1]] float32 {backend}:cpu\n[[1., 2., 3.],\n [4.]]"
    assert repr(x.dim("time")) == "Dim(time=[3,1])"
    assert len(repr(rfx.from_padded(array(np.zeros((99, 99, 9, 9))), [99] * 99))) < 5000


def test_to_moves_a_tensor_with_its_lengths(backend):
    x = rfx.convert_to_tensor(rfx.from_list([[[1], [2]], [[3]]]), name="x")
    moved = x.to(backend)
    assert (moved.to_list(), moved.name, moved.feature_dim) == (x.to_list(), "x", x.feature_dim)
    assert type(moved.raw_tensor) is type(moved.dim("time").dyn_size_ext.raw_tensor)
    assert moved.to("meta", non_blocking=True).dim("time").dyn_size_ext.device == "meta"


def test_a_scalar_is_an_item_and_takes_a_format(array):
    x = rfx.from_padded(array([[1.0, 2.0, 9.0], [0.5, 9.0, 9.0]]), [2, 1])
    loss = rfx.reduce_mean(x, axis=x.dims)
    assert (x.shape, loss.shape, loss.item(), f"{loss:.3f}", f"{x}") == ((2, 3), (), 3.5 / 3, "1.167", repr(x))
    for read in (x.item, lambda: format(x, ".3f")):
        with pytest.raises(TypeError, match="Reduce it to a scalar first"):
            read()


def test_numpy_takes_a_tensor_that_has_no_padding(array):
    x = rfx.from_padded(array([[1, 2], [3, 4]]), [2, 1])
    with pytest.raises(TypeError, match=r"has padding along \(time<=2\)"):
        np.asarray(x)
    assert np.asarray(rfx.reduce_sum(x, axis=x.dims[1]), float).tolist() == [3.0, 3.0]
    full = rfx.from_padded(x.raw_tensor, [2, 2])
    np.array(full)[0] = 0
    assert np.asarray(full).tolist() == [[1, 2], [3, 4]]
    with pytest.raises(TypeError, match="Join them with rfx.stack"):
        rfx.convert_to_tensor([full, full], dims=[rfx.Dim(2), *full.dims])


def test_a_recorded_gradient_is_shown_and_is_not_lost_to_numpy():
    import torch

    x = rfx.from_padded(torch.ones(1, 2, requires_grad=True), [2])
    assert repr(x).startswith("Tensor[batch=1, time=[2]] float32 torch:cpu requires_grad\n")
    assert "grad" not in repr(rfx.stop_gradient(x))
    with pytest.raises(TypeError, match="gradient of the Tensor would be lost"):
        np.asarray(x)


def test_backward_names_the_raw_tensor():
    loss = Tensor(None, [], raw_tensor=np.ones(()))
    assert not hasattr(loss, "backward")
    with pytest.raises(AttributeError, match="raw_tensor.backward"):
        loss.backward()
