"""What the manual claims about compiled code and waiting, where no other test holds it. The rest:

| Claim | Held by |
|---|---|
| what crosses the boundary, and what traces again | tests/interop/test_boundary.py, test_compile.py, test_function.py |
| graph breaks | test_compile.py, test_plain_compile.py, test_tf_modes.py |
| ``rfx_tf.dataset`` | test_dataset.py, tests/data/test_keras.py |
| failed checks, synchronisation | test_torch_modes.py, test_tf_modes.py, test_onnx.py, test_cuda.py |
| what runs where, Keras, ``tf.distribute`` | test_table.py, test_training.py |
"""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import rfx
import rfx_torch
from rfx._core.dim import trusted_dim
from rfx._versions import older
from tests.compiled.compilers import Compiler
from tests.compiled.test_plain_compile import graphs_of

RAW, LENGTHS = torch.arange(6.0).reshape(2, 3), torch.tensor([3, 2])


@pytest.fixture(params=[pytest.param("torch", marks=pytest.mark.dynamo), pytest.param("tf", marks=pytest.mark.tf)])
def compiler(request):
    return Compiler(request.param)


# What crosses the boundary


def test_a_container_that_is_changed_in_place_does_not_reach_the_caller(compiler):
    def change(items, table):
        items.append(items[0])
        table["y"] = table["x"]
        return items

    x = compiler.batch([2, 3])
    items, table = [x], {"x": x}
    assert len(compiler(change)(items, table)) == 2
    assert (len(items), list(table)) == (1, ["x"])


def _tensor(name="x", time="time", dtype="float32", features=2, capacity=3):
    batch = rfx.Dim(2, name="batch")
    lengths = rfx.Dim(rfx.convert_to_tensor([3, 2], dims=[batch]), name=time, capacity=capacity)
    dims = [batch, lengths, rfx.Dim(features, name="feature")]
    return rfx.convert_to_tensor(np.ones((2, capacity or 3, features), dtype), dims=dims, name=name)


@pytest.mark.parametrize(
    ("change", "graphs"),
    [
        ({"capacity": 7}, 1),
        ({"name": "y"}, 2),
        ({"time": "frames"}, 2),
        ({"dtype": "int32"}, 2),
        ({"features": 4}, 2),
        ({"capacity": None}, 2),
    ],
    ids=str,
)
def test_what_traces_again(compiler, change, graphs):
    compiled = compiler(lambda x: x + x)
    for x in (_tensor(), _tensor(**change)) * 2:
        assert compiled(x).to_list() == (x + x).to_list()
    assert compiler.graphs == graphs


@pytest.mark.dynamo
def test_a_compiled_module_shares_buffers_and_hooks():
    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("factor", torch.tensor(2.0))

        def forward(self, x):
            return x * rfx.convert_to_tensor(self.factor)

    model = Scale()
    compiled = rfx_torch.compile(model, backend="eager", fullgraph=True)
    model.register_forward_hook(lambda module, args, y: y + 1)
    model.factor = torch.tensor(3.0)
    assert compiled(rfx.from_padded(RAW, LENGTHS)).to_list() == [[1, 4, 7], [10, 13]]
    assert list(compiled.state_dict()) == ["factor"]


# Graph breaks


@pytest.mark.parametrize(
    ("breaking", "instead"),
    [
        (lambda x, raw: ~(x > 1), lambda x, raw: rfx.logical_not(x > 1)),
        (lambda x, raw: x + raw, lambda x, raw: x + rfx.convert_to_tensor(raw)),
        (lambda x, raw: raw + x, lambda x, raw: rfx.convert_to_tensor(raw) + x),
    ],
    ids=["~mask", "x + raw", "raw + x"],
)
@pytest.mark.dynamo
def test_an_operator_that_breaks_the_graph_has_a_spelling_that_does_not(breaking, instead):
    compiler, args = Compiler("torch"), (rfx.from_padded(RAW, LENGTHS), torch.tensor(0.5))
    if breaking(*args).dtype == "bool" and not older(torch.__version__, "2.14"):
        assert compiler(breaking)(*args).to_list() == breaking(*args).to_list()
    else:
        with pytest.raises(torch._dynamo.exc.Unsupported):
            compiler(breaking)(*args)
    assert compiler(instead)(*args).to_list() == breaking(*args).to_list()


def _uses(count, capacity):
    def run(raw, lengths):
        x = rfx.from_padded(raw * 2, lengths)
        packing = rfx.Packing(x.dims, mask=x > 0, capacity=capacity)
        packed = packing.pack(x * 2) + 1
        return torch.relu((packing.pad(packed) if count == 2 else packed).raw_tensor)

    return run


@pytest.mark.dynamo
def test_under_plain_compile_a_packing_with_a_mask_breaks_at_each_use_unless_it_has_a_capacity():
    assert graphs_of(_uses(2, 6), RAW, LENGTHS) == 1
    assert [graphs_of(_uses(count, None), RAW, LENGTHS) for count in (1, 2)] == [3, 4]


@pytest.mark.parametrize(("capacity", "graphs"), [(6, 1), (None, 0)])
@pytest.mark.dynamo
def test_a_break_inside_a_loop_leaves_the_whole_function_eager(capacity, graphs):
    def run(raw, lengths):
        x = rfx.from_padded(raw * 2, lengths)
        for _ in range(2):
            packed, frames = rfx.pack_padded(x, dims=x.dims, capacity=capacity)
            x = rfx.pad_packed(packed * 2, in_dim=frames, dims=x.dims)
        return x.raw_tensor + 1

    assert graphs_of(run, RAW, LENGTHS) == graphs


@pytest.mark.dynamo
def test_with_fullgraph_plain_compile_needs_no_capacity():
    run = _uses(2, None)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(run, backend="eager", fullgraph=True)(RAW, LENGTHS), run(RAW, LENGTHS))


# rfx_tf.dataset


@pytest.mark.tf
def test_the_manual_has_the_signature_of_dataset():
    import rfx_tf

    page = (Path(__file__).parents[2] / "docs" / "jax-and-tensorflow.md").read_text(encoding="utf-8")
    written = re.search(r"`rfx_tf\.dataset\((.*?)\)`", page)[1]
    assert re.findall(r"(?:^|, )(\w+)", written) == list(inspect.signature(rfx_tf.dataset).parameters)


@pytest.mark.tf
def test_a_function_given_to_map_must_return_raw_arrays():
    import rfx_tf

    dataset = rfx_tf.dataset([[{"x": [1, 2]}]])
    assert [raw.numpy().tolist() for raw in dataset.map(lambda batch: batch["x"].raw_tensor)] == [[[1, 2]]]
    with pytest.raises(TypeError):
        dataset.map(lambda batch: batch["x"])


# Failed checks


def _overflow(raw, lengths):
    x = rfx.from_padded(raw, lengths)
    return rfx.pack_padded(x, dims=x.dims, capacity=5)[0].raw_tensor


def _bad_index(raw, lengths):
    x = rfx.from_padded(raw, lengths)
    return rfx.gather(x, indices=rfx.convert_to_tensor(lengths[0] - 2), axis=x.dims[1]).raw_tensor


FAILING = [(_overflow, [3, 3], ValueError), (_bad_index, [3, 1], IndexError)]


@pytest.mark.parametrize(("fn", "bad", "error"), FAILING)
@pytest.mark.again
def test_a_failed_check_on_torch(fn, bad, error):
    class Module(torch.nn.Module):
        def forward(self, raw, lengths):
            return fn(raw, lengths)

    with pytest.raises(error):
        fn(RAW, torch.tensor(bad))
    exported = torch.export.export(Module(), (RAW, LENGTHS)).module()
    for traced in (exported, torch.compile(fn, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(traced(RAW, LENGTHS), fn(RAW, LENGTHS))
        with pytest.raises(RuntimeError, match="pack_padded|gather"):
            traced(RAW, torch.tensor(bad))


@pytest.mark.tf
@pytest.mark.parametrize(("fn", "bad", "error"), FAILING)
def test_a_failed_check_on_tensorflow(fn, bad, error, tmp_path):
    import tensorflow as tf

    raw, good, bad = tf.constant(RAW.numpy()), tf.constant([3, 2]), tf.constant(bad)
    with pytest.raises(error):
        fn(raw, bad)
    model = tf.Module()
    model.run = tf.function(fn, input_signature=[tf.TensorSpec.from_tensor(each) for each in (raw, good)])
    tf.saved_model.save(model, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    for traced in (model.run, loaded.run):
        assert traced(raw, good).numpy().tolist() == fn(raw, good).numpy().tolist()
        with pytest.raises(tf.errors.InvalidArgumentError, match="pack_padded|gather"):
            traced(raw, bad)


# When rfx waits for the GPU. The meta device has no values, so whatever would wait raises an error.


def _on_meta(capacity=3):
    """``[batch, time]`` with its lengths on the device alone. ``to`` would keep them on the host too."""
    batch = rfx.Dim(2, name="batch")
    sizes = rfx.convert_to_tensor(torch.tensor([3, 2], device="meta"), dims=[batch])
    time = trusted_dim("time", sizes, capacity or 3, capacity is not None)
    return rfx.convert_to_tensor(torch.ones(2, capacity or 3, device="meta"), dims=[batch, time])


@pytest.mark.parametrize(
    "op", [rfx.pack_padded, lambda x, **options: rfx.masked_select(x, mask=x > 0, **options)], ids=["pack", "select"]
)
def test_an_out_dim_spares_the_wait(op):
    x, rows = _on_meta(), rfx.Dim(5, name="rows")
    assert op(x, dims=x.dims, out_dim=rows)[0].raw_tensor.shape == (5,)
    with pytest.raises(ValueError, match="meta device lets no shape depend on values"):
        op(x, dims=x.dims)


def test_a_mask_and_lengths_on_the_host_spare_the_wait():
    x = rfx.from_padded(RAW.to("meta"), [3, 2])
    mask = rfx.convert_to_tensor(np.array([[True, False, True], [False, True, True]]), dims=x.dims)
    assert rfx.masked_select(x, mask=mask, dims=x.dims)[0].raw_tensor.shape == (3,)
    packing = rfx.Packing(x.dims, mask=mask)
    assert (packing.pack(x).raw_tensor.shape, packing.max_seqlen) == ((3,), 2)


def test_with_a_capacity_on_a_device_max_seqlen_is_the_width():
    assert rfx.Packing(_on_meta(capacity=7).dims, capacity=9).max_seqlen == 7


def test_top_k_over_several_dims_waits_only_to_pack_one_without_a_capacity():
    x, uncapped = _on_meta(), _on_meta(capacity=None)
    assert rfx.top_k(x, axis=x.dims, k=2)[0].device == "meta"
    with pytest.raises(ValueError, match="meta device lets no shape depend on values"):
        rfx.top_k(uncapped, axis=uncapped.dims, k=2)


NEVER = {
    "clip_by_value": lambda x, time: rfx.clip_by_value(x, 0.0, x),
    "reduce_mean": lambda x, time: rfx.reduce_mean(x, axis=time),
    "moments": lambda x, time: rfx.moments(x, axis=time)[1],
    "arithmetic": lambda x, time: rfx.cast(x, "int32") // rfx.cast(x, "int32"),
    "gather": lambda x, time: rfx.gather(x, indices=rfx.range_over_dim(time), axis=time),
    "scatter": lambda x, time: rfx.scatter(x, indices=rfx.range_over_dim(time), indices_dim=time, out_dim=time),
    "apply": lambda x, time: rfx.apply(torch.relu, x),
    "softmax": lambda x, time: rfx.softmax(x, axis=time),
    "cumsum": lambda x, time: rfx.cumsum(x, spatial_dim=time),
    "reverse_sequence": lambda x, time: rfx.reverse_sequence(x, axis=time),
    "last": lambda x, time: rfx.last(x, axis=time),
    "shift_left": lambda x, time: rfx.shift_left(x, axis=time, pad_value=0),
    "top_k": lambda x, time: rfx.top_k(x, axis=time, k=2)[0],
    "sort": lambda x, time: rfx.sort(x, axis=time)[0],
    "pad": lambda x, time: rfx.pad(x, axis=time, left=1, mode="reflect")[0],
    "window": lambda x, time: rfx.window(x, axis=time, size=2, padding=1, pad_value=1)[0],
    "repeat": lambda x, time: rfx.repeat(x, axis=time, repeats=2)[0],
    "matmul": lambda x, time: rfx.matmul(x, x, reduce=time),
    "replace_dim": lambda x, time: rfx.replace_dim(x, in_dim=time, out_dim="copy")[0],
}


@pytest.mark.parametrize("op", NEVER)
def test_other_ops_never_wait_even_without_a_capacity(op):
    x = _on_meta(capacity=None)
    assert NEVER[op](x, x.dims[1]).device == "meta"


@pytest.mark.parametrize("read", [rfx.Tensor.to_list, bool, int, float])
def test_reading_a_value_always_waits(read):
    x = _on_meta()
    with pytest.raises((RuntimeError, ValueError), match="meta"):
        read(rfx.reduce_sum(x, axis=x.dims))
