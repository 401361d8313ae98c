"""The catalogue in torch's further modes, for values and gradients."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import rfx
from rfx._core.dim import trusted_dim
from tests.compiled import table
from tests.compiled.torch_modes import INDUCTOR_CASES, Module, dynamic_shapes, inductor
from tests.support import modes

EAGER_MODES = {}


def _mode(name):
    return lambda wrap: EAGER_MODES.setdefault(name, wrap)


@_mode("autocast")
def _autocast(fn, raws):
    return torch.autocast("cpu", torch.bfloat16)(fn)


@_mode("inference_mode")
def _inference_then_training(fn, raws):
    def run(*raws):
        with torch.inference_mode():
            inferred = fn(*raws)
        results = fn(*raws)
        torch.testing.assert_close(inferred, results)
        return results

    return run


@_mode("checkpoint")
def _checkpoint(fn, raws):
    return lambda *raws: checkpoint(fn, *raws, use_reentrant=False)


@_mode("torch.func.vmap")
def _vmap(fn, raws):
    """Beside the real batch runs one whose sequences are all empty."""
    return lambda *raws: [y[1] for y in torch.func.vmap(fn)(*[torch.stack([torch.zeros_like(x), x]) for x in raws])]


def _export(fn, raws):
    return torch.export.export(Module(fn), tuple(raws), dynamic_shapes=dynamic_shapes(raws)).module()


@pytest.mark.parametrize("name", EAGER_MODES)
def test_values_and_gradients(name):
    table.check(modes.TORCH, EAGER_MODES[name], table.cases(name))


@pytest.mark.slow
@pytest.mark.parametrize("case", table.cases("torch.export"), ids=str)
def test_one_export_serves_other_shapes_and_lengths(case):
    table.check(modes.TORCH, _export, [case])


@pytest.mark.slow
@pytest.mark.parametrize("case", INDUCTOR_CASES, ids=str)
def test_one_inductor_graph_serves_other_shapes_and_lengths(case):
    table.check(modes.TORCH, inductor, case)


def test_func_grad():
    joint, arrays = table.Joint(table.cases("torch.func.grad")), table.BATCHES[1]
    fn, raws = joint.function(), modes.TORCH.arrays(joint.inputs(arrays))

    def loss(*raws):
        results = fn(*raws)
        floats = [y.nan_to_num(np.nan, 0, 0) for y in results if y.is_floating_point()]
        return sum((y * torch.as_tensor(modes.weights(y.shape))).sum() for y in floats), results

    floats = tuple(i for i, raw in enumerate(raws) if raw.is_floating_point())
    gradients, results = torch.func.grad(loss, floats, has_aux=True)(*raws)
    joint.assert_right(arrays, [y.numpy() for y in results], [gradient.numpy() for gradient in gradients])


def test_vmap_of_grad_gives_each_batch_its_own_gradient():
    def loss(raw, lengths):
        x = rfx.from_padded(raw, lengths)
        packed, frames = rfx.pack_padded(x, dims=x.dims, capacity=4)
        return rfx.reduce_sum(packed * packed, axis=frames).raw_tensor

    raw = torch.tensor([[[1, 2], [3, np.nan]], [[np.nan, np.nan], [4, 5]]])
    gradients = torch.func.vmap(torch.func.grad(loss))(raw, torch.tensor([[2, 1], [0, 2]]))
    assert gradients.tolist() == [[[2, 4], [6, 0]], [[0, 0], [8, 10]]]


@pytest.mark.parametrize("case", table.cases("meta device"), ids=str)
def test_with_a_capacity_no_value_is_read(case):
    """The meta device has no values, so any read would fail."""
    program, capacity = case
    raws = modes.TORCH.arrays(program.inputs())
    metas = [raw.to("meta").requires_grad_(raw.is_floating_point()) for raw in raws]
    results, expected = program.bind(capacity)(*metas), program.bind(capacity)(*raws)
    assert [(y.shape, y.dtype, y.is_meta) for y in results] == [(y.shape, y.dtype, True) for y in expected]
    (gradient,) = torch.autograd.grad(sum(y.sum() for y in results if y.requires_grad), metas[0])
    assert gradient.shape == raws[0].shape


@pytest.mark.parametrize("lengths", [[3, 0, 2], torch.tensor([3, 0, 2])], ids=["numpy", "torch"])
def test_with_lengths_on_the_host_packing_reads_no_value_without_a_capacity(lengths):
    x = rfx.from_padded(torch.empty(3, 4, 2, device="meta"), lengths)
    packed, frames = rfx.pack_padded(x, dims=x.dims[:2], enforce_sorted=True)
    padded = rfx.pad_packed(packed, in_dim=frames, dims=x.dims[:2], enforce_sorted=True)
    assert (packed.raw_tensor.shape, padded.raw_tensor.shape, padded.device) == ((5, 2), (3, 4, 2), "meta")


@pytest.mark.parametrize("program", table.SIZED, ids=str)
def test_vmap_and_meta_ask_for_a_capacity(program):
    raws = modes.TORCH.arrays(program.inputs())
    with pytest.raises(ValueError, match="vmap lets no shape depend on values.*Pass capacity="):
        _vmap(program.bind(), raws)(*raws)
    with pytest.raises(ValueError, match="meta device lets no shape depend on values.*Pass capacity="):
        program.bind()(*[raw.to("meta") for raw in raws])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e5m2], ids=str)
def test_other_narrow_floats_than_autocasts_own_move_as_they_are(dtype):
    x = rfx.from_padded(torch.tensor([[1, 2], [3, 0]]).to(dtype), [2, 1])
    with modes.Torch("torch-portable", kernels=False).active(), torch.autocast("cpu", torch.bfloat16):
        time, packing = x.dims[1], rfx.Packing(x.dims, capacity=4)
        results = [rfx.shift_right(x, axis=time, pad_value=0), rfx.concat((x, time), (x, time))[0]]
        results += [rfx.stack([x, x])[0], packing.pad(packing.pack(x))]
    assert {y.raw_tensor.dtype for y in results} == {dtype}
    rows = [[1, 2], [3]]
    assert [y.to_list() for y in results] == [[[0, 1], [0]], [[1, 2, 1, 2], [3, 3]], [rows, rows], rows]


def test_autocast_narrows_a_layer_between_pack_and_pad():
    layer, x = torch.nn.Linear(2, 2), rfx.from_padded(torch.ones(2, 3, 2), [3, 1])
    with torch.autocast("cpu", torch.bfloat16):
        packed, frames = rfx.pack_padded(x, dims=x.dims[:2])
        y = rfx.apply(layer, packed, in_dims=x.dims[2], out_dims=x.dims[2])
        y = rfx.pad_packed(y, in_dim=frames, dims=x.dims[:2])
    rfx.reduce_sum(y, axis=y.dims).raw_tensor.backward()
    assert y.dtype == "bfloat16" and layer.bias.grad.tolist() == [4, 4]


@pytest.mark.parametrize("mode", [modes.TORCH, modes.Torch("portable", kernels=False)], ids=str)
def test_dims_and_a_packing_made_in_inference_mode_serve_training(mode):
    with mode.active():
        with torch.inference_mode():
            x = rfx.from_padded(torch.zeros(2, 3), torch.tensor([3, 1]))
            packing = rfx.Packing(x.dims, mask=rfx.range_over_dim(x.dims[1]) != 1)
            packing.pad(packing.pack(x))
        raw = torch.ones(2, 3, requires_grad=True)
        packed = packing.pack(rfx.convert_to_tensor(raw, dims=x.dims))
        y = rfx.reduce_sum(packing.pad(packed), axis=x.dims[1]) + packing.reduce(packed)
        y.raw_tensor.sum().backward()
    assert raw.grad.tolist() == [[2, 0, 2], [2, 0, 0]]


def test_checkpointing_takes_and_returns_tensors():
    def block(x):
        packed, frames = rfx.pack_padded(x, dims=x.dims)
        return rfx.pad_packed(packed * packed, in_dim=frames, dims=x.dims)

    raw = torch.tensor([[1, 2], [3, np.nan]], requires_grad=True)
    checkpoint(block, rfx.from_padded(raw, [2, 1]), use_reentrant=False).raw_tensor.sum().backward()
    assert raw.grad.tolist() == [[2, 4], [6, 0]]


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("program", table.ALL, ids=str)
def test_jit_trace_is_refused(program):
    with pytest.raises(RuntimeError, match="torch.jit.trace would record this batch's lengths.*Use torch.export"):
        torch.jit.trace(program.bind(), tuple(modes.TORCH.arrays(program.inputs())))


def _reorder(x):
    return rfx.gather(x, indices=rfx.range_over_dim(x.dims[0]) * rfx.reduce_argmax(x, axis=x.dims[1]), axis=x.dims[0])


WAITING = {
    "Dim": lambda x: rfx.Dim(x.dims[1].dyn_size_ext, capacity=x.dims[1].capacity),
    "slice": lambda x: rfx.slice(x, axis=x.dims[1], start=1),
    "concat": lambda x: rfx.concat((x, x.dims[1]), (1, None)),
    "gather": _reorder,
}


@pytest.mark.parametrize("op", WAITING)
def test_a_dim_made_from_one_without_a_capacity_is_what_reads_a_value(op):
    def on_meta(capacity):
        batch = rfx.Dim(2, name="batch")
        sizes = rfx.convert_to_tensor(torch.tensor([3, 1], device="meta"), dims=[batch])
        time = trusted_dim("time", sizes, 3, capacity is not None)  # `to` would keep the lengths on the host too
        return rfx.convert_to_tensor(torch.ones(2, 3, device="meta"), dims=[batch, time])

    WAITING[op](on_meta(3))
    with pytest.raises(ValueError, match=f"{op}: the meta device lets no shape depend on values"):
        WAITING[op](on_meta(None))


@pytest.mark.parametrize("program", table.ALL, ids=str)
def test_a_checkpoint_may_run_its_forward_pass_alone_under_a_mode_that_watches(program):
    def counted(*raws):
        with FlopCounterMode(display=False):
            return checkpoint(program.bind(), *raws, use_reentrant=False)

    table.check(modes.TORCH, lambda fn, raws: counted, [(program, None)], table.BATCHES[:1])


def test_a_numpy_operand_overwritten_after_a_call_under_such_a_mode_changes_no_gradient():
    raw, buffer = torch.ones(2, 2, dtype=torch.float64, requires_grad=True), np.array([[1.0, 2.0], [3.0, 4.0]])
    lengths, mask, index = np.array([2, 1]), np.array([[True, False], [True, True]]), np.array([1, 0])
    x = rfx.from_padded(raw, lengths)
    with FlopCounterMode(display=False):
        results = [
            x * rfx.convert_to_tensor(buffer, dims=x.dims),
            rfx.where(rfx.convert_to_tensor(mask, dims=x.dims), x, 0) * 10,
            rfx.gather(x, indices=rfx.convert_to_tensor(index, dims=x.dims[:1]), axis=x.dims[1]) * 100,
        ]
        total = sum(rfx.reduce_sum(y, axis=y.dims).raw_tensor for y in results)
    buffer[:] = lengths[:] = mask[:] = index[:] = 0
    total.backward()
    assert raw.grad.tolist() == [[11, 102], [113, 0]]


@pytest.mark.parametrize("program", table.ALL, ids=str)
def test_the_forward_mode_agrees_with_the_backward_pass(program):
    values, *others = modes.TORCH.arrays(program.inputs())
    direction = torch.linspace(-1, 1, values.numel()).reshape(values.shape)
    with forward_ad.dual_level():
        duals = map(torch.as_tensor, program.bind()(forward_ad.make_dual(values, direction), *others))
        pairs = [forward_ad.unpack_dual(y) for y in duals if y.is_floating_point()]
        slope = sum(
            (t * torch.as_tensor(modes.weights(y.shape)))[y.isfinite()].sum() for y, t in pairs if t is not None
        )
    assert float(slope) == pytest.approx((program.expected_gradients()[0] * direction.numpy()).sum(), abs=1e-3)
