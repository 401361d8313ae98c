"""What is JAX's own: 32-bit integers, checks of traced values, and how its arrays are found."""

import math
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax import numpy as jnp
from jax.experimental import checkify

import rfx
from rfx._backends import backend_named, registry
from rfx.testing import assert_backends_agree, assert_padding_invariant
from tests.support import modes

pytestmark = pytest.mark.jax
VALUES, LENGTHS = np.array([[1.0, 2.0, 3.0], [4.0, math.nan, math.nan]], np.float32), np.array([3, 1], np.int32)
WIDE = rfx.Dim(2**16, name="wide")
either_way = pytest.mark.parametrize("traced", [False, True], ids=["eager", "jit"])


def jit(fn):
    return jax.jit(fn, compiler_options=modes.QUICK_XLA)


def batch():
    return rfx.from_padded(jnp.asarray(VALUES), jnp.asarray(LENGTHS))


def run(fn, traced):
    """The raw result of a function of a Tensor [B, T] and its two Dims."""

    def wrapped(values, lengths):
        x = rfx.from_padded(values, lengths)
        return fn(x, *x.dims).copy_masked(0).raw_tensor

    return (jit(wrapped) if traced else wrapped)(jnp.asarray(VALUES), jnp.asarray(LENGTHS)).tolist()


@pytest.mark.parametrize("bits", [32, 64])
def test_a_tensor_names_the_dtype_that_its_array_has(bits):
    with jax.enable_x64(bits == 64):
        x = rfx.from_list([[1, 2], [3]]).to("jax")
        time, wide = x.dim("time"), rfx.convert_to_tensor(np.ones((2, 2)), dims=x.dims)
        integers = [x, time.dyn_size_ext, rfx.reduce_sum(x > 1, axis=time), rfx.range_over_dim(time)]
        floats = [rfx.cast(x, "float64"), x * wide]
        assert {(y.dtype, y.raw_tensor.dtype.name) for y in integers} == {(f"int{bits}",) * 2}
        assert {(y.dtype, y.raw_tensor.dtype.name) for y in floats} == {(f"float{bits}",) * 2}


@either_way
@pytest.mark.parametrize("far", [2**31 - 1, 2**32 + 1, 2**62])
def test_a_python_int_beyond_32_bits_stays_out_of_range(traced, far):
    def fn(x, batch, time):
        ends = [rfx.gather(x, indices=index, axis=time, clip_to_valid=True) for index in (far, -far)]
        parts = [rfx.shift_left(x, axis=time, pad_value=7, amount=far), rfx.slice(x, axis=time, start=-far, end=far)[0]]
        parts += [rfx.slice(x, axis=time, start=far)[0], rfx.slice(x, axis=time, size=far)[0]]
        return rfx.concat(*[(y, None) for y in ends + [rfx.reduce_sum(y, axis=y.dims[1]) for y in parts]])[0]

    assert run(fn, traced) == [[3, 1, 21, 6, 0, 6], [4, 4, 7, 4, 0, 4]]


@either_way
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_a_numpy_index_beyond_32_bits_stays_out_of_range(traced, dtype):
    def fn(x, batch, time):
        index = rfx.convert_to_tensor(np.array(2**32, dtype))
        rest = rfx.slice(x, axis=time, start=index)[0]
        return rfx.gather(x, indices=index, axis=time, clip_to_valid=True) + rfx.reduce_sum(rest, axis=rest.dims[1])

    assert run(fn, traced) == [3, 4]


def test_an_eager_index_or_length_beyond_32_bits_is_an_error():
    x = batch()
    with pytest.raises(IndexError, match="outside its sequence"):
        rfx.gather(x, indices=rfx.convert_to_tensor([2**32, 0], dims=x.dims[:1]), axis=x.dims[1])
    with pytest.raises(IndexError, match="outside its sequence"):
        rfx.gather(x, indices=2**32, axis=x.dims[1])
    with pytest.raises(ValueError, match="room for only 3"):
        rfx.from_padded(x.raw_tensor, np.array([2**32 + 1, 1]))


def test_data_beyond_32_bits_is_refused_unless_it_is_padding():
    ids = rfx.from_padded([[1, 2**40], [2, 3]], [1, 2])
    assert ids.to("jax").to_list() == [[1], [2, 3]]
    with pytest.raises(ValueError, match="TensorDict.to: jax holds int64 as int32, which the value 1099511627776"):
        rfx.TensorDict(ids=rfx.from_list([[2**40]])).to("jax")
    small = rfx.from_list([[1]]).to("jax")
    for wide in (lambda: small + rfx.convert_to_tensor(2**32), lambda: (small > 0) * 2**32, lambda: small + 2**32):
        with pytest.raises(ValueError, match="does not fit"):
            wide()
    with jax.enable_x64():
        assert rfx.from_list([[2**40]]).to("jax").to_list() == [[2**40]]


def test_uint32_keeps_its_upper_half():
    x = rfx.from_list([np.array([2**32 - 1, 5], np.uint32), np.array([2**31], np.uint32)]).to("jax")
    time = x.dim("time")
    assert (x % 10).to_list() == [[5, 5], [8]] and (x > 6).to_list() == [[True, False], [True]]
    assert rfx.reduce_max(x, axis=time).to_list() == [2**32 - 1, 2**31]
    assert rfx.gather(x, indices=x, axis=time, clip_to_valid=True).to_list() == [[5, 5], [2**31]]
    assert rfx.matmul(x, x // x, reduce=time).to_list()[1] == rfx.reduce_sum(x, axis=time).to_list()[1] == 2**31 - 1
    assert (x > rfx.cast(x * 0, "int32")).to_list() == [[True, True], [True]]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: rfx.pack_padded(x, dims=x.dims, capacity=8)[0],
        lambda x: rfx.Packing(x.dims, capacity=8).dim.dyn_size_ext,
        lambda x: rfx.last(x, axis=x.dims[1]),
        lambda x: rfx.gather(x, indices=0, axis=x.dims[1]),
        lambda x: rfx.reduce_argmax(x, axis=x.dims[::-1]),
        lambda x: rfx.merge_dims(rfx.convert_to_tensor(x.raw_tensor, dims=[x.dims[0], WIDE]), dims=[x.dims[0], WIDE])[
            0
        ],
    ],
)
def test_more_positions_than_32_bits_count_are_refused(fn):
    def trace():
        shapes = jax.ShapeDtypeStruct((2**16, 2**16), np.uint8), jax.ShapeDtypeStruct((2**16,), np.int32)
        return jax.eval_shape(lambda values, lengths: fn(rfx.from_padded(values, lengths)).raw_tensor, *shapes)

    with pytest.raises(ValueError, match="too many for the 32-bit indices of jax"):
        trace()
    with jax.enable_x64():
        trace()


def overflowing(values, lengths):
    x = rfx.from_padded(values, lengths)
    packed, frames = rfx.pack_padded(x, dims=x.dims, capacity=3)
    return packed.raw_tensor, frames.dyn_size_ext.raw_tensor


def third(values, lengths):
    x = rfx.from_padded(values, lengths, time_name="{time}")
    return rfx.gather(x, indices=2, axis=x.dims[1]).raw_tensor


@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        lambda fn: lambda *raws: jax.vmap(fn)(*[raw[None] for raw in raws]),
        lambda fn: jax.grad(jax.jit(jax.checkpoint(lambda *raws: fn(*raws).sum()))),
    ],
    ids=["jit", "vmap", "grad"],
)
def test_checkify_reports_a_bad_index(transform):
    checked = jit(checkify.checkify(transform(third)))
    assert "gather: an index is outside its sequence along '{time}'" in checked(VALUES, LENGTHS)[0].get()
    assert checked(VALUES, np.array([3, 3], np.int32))[0].get() is None


def test_checkify_reports_an_overflow_and_a_bad_length():
    checked = jit(checkify.checkify(overflowing))
    assert "pack_padded: a size of 'packed' is negative or above its capacity" in checked(VALUES, LENGTHS)[0].get()
    assert "from_padded: a size of 'time'" in checked(VALUES, np.array([-1, 1], np.int32))[0].get()


def test_a_check_has_no_effect_that_would_slow_calls_or_stop_an_export():
    assert not jax.make_jaxpr(third)(VALUES, LENGTHS).effects
    exported = jax.export.deserialize(jax.export.export(jax.jit(third))(VALUES, LENGTHS).serialize())
    assert exported.call(np.float32([[1, 2, 3], [4, 5, 6]]), np.int32([3, 3])).tolist() == [3, 6]
    assert np.isnan(exported.call(VALUES, LENGTHS)).all()


def test_traced_lengths_need_a_capacity_and_known_ones_do_not():
    def pack(values, lengths):
        x = rfx.from_padded(values, lengths)
        packed = rfx.pack_padded(x, dims=x.dims)[0]
        assert repr(packed) == "Tensor[packed=4] float32 jax:cpu"
        return packed.raw_tensor

    with pytest.raises(ValueError, match="pack_padded: JAX's jit or vmap lets no shape depend on values"):
        jit(pack)(VALUES, LENGTHS)
    for lengths in (LENGTHS, jnp.asarray(LENGTHS)):
        assert jit(lambda values, lengths=lengths: pack(values, lengths))(VALUES).tolist() == [1, 2, 3, 4]
    assert jit(lambda *rows: rfx.from_list(rows).raw_tensor)(VALUES[0], VALUES[1, :1]).tolist() == [
        [1, 2, 3],
        [4, 0, 0],
    ]


def test_a_packing_outlives_the_traces_that_use_it():
    x = batch()
    packing = rfx.Packing(x.dims)

    def pack(values):
        return packing.pack(rfx.convert_to_tensor(values, dims=x.dims)).raw_tensor

    with jax.checking_leaks():
        assert jit(pack)(VALUES).tolist() == jit(lambda v: pack(v))(VALUES).tolist() == pack(x.raw_tensor).tolist()


def test_a_numpy_array_may_be_overwritten_once_it_is_converted():
    values = backend_named("jax").empty([4096], np.dtype(np.float32), True)  # aligned, so that XLA could take it over
    x = rfx.convert_to_tensor(values, dims=[rfx.Dim(4096)]).to("jax")
    values += 1
    assert not x.to("numpy").raw_tensor.any() and x.to("numpy").raw_tensor.flags.writeable


def test_a_long_sum_of_packed_rows_keeps_its_digits():
    def mean(values, lengths):
        x = rfx.from_padded(values, lengths)
        packing = rfx.Packing(x.dims, capacity=values.size)
        return packing.reduce(packing.pack(x), "mean").raw_tensor

    found = jit(mean)(np.full((2, 500_000), 0.1, np.float32), np.array([500_000, 7], np.int32))
    np.testing.assert_allclose(found, 0.1, rtol=3e-5)


def test_the_gradient_of_a_row_that_is_used_a_million_times_keeps_its_digits():
    def total(rows, index):
        rows, index = [rfx.convert_to_tensor(raw, dims=[rfx.Dim(len(raw))]) for raw in (rows, index)]
        return (rfx.gather(rows, indices=index, axis=rows.dims[0], ignore_index=-1) * 0.1).raw_tensor.sum()

    value, found = jit(jax.value_and_grad(total))(np.float32([1, 2]), np.int32([0] * 10**6 + [-1, 1, -1]))
    np.testing.assert_allclose([value, *found], [1e5 + 0.2, 1e5, 0.1], rtol=3e-5)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("k", [5, 7])
def test_the_order_takes_all_nans_and_all_zeros_as_equal(k, descending):
    values = np.array([[-0.0, -math.nan, 0.0, math.inf, math.nan, -0.0, -1]], np.float32)
    found = backend_named("jax").order(jnp.asarray(values), k, descending)
    assert found.tolist() == backend_named("numpy").order(values, k, descending).tolist()


def test_edge_cases_of_arithmetic_agree_with_torch():
    x = rfx.from_list([np.array([0.0, -1.5, 2.0], np.float32), np.array([1.0], np.float32)])
    assert_backends_agree(
        lambda x: (abs(x), x // 0.1, x % -0.75, x**0, x**2), x, backends=["torch", "jax"], gradients=True
    )
    assert_backends_agree(lambda x: (x // 0.0, rfx.cast(x, "int64") // 2), x, backends=["numpy", "jax"])


def test_weights_must_be_among_the_inputs():
    weight = jnp.ones(())
    with pytest.raises(ValueError, match="Pass the same weights among the inputs"):
        assert_padding_invariant(lambda x: x * weight, batch(), alone=False, weights=weight)


def test_a_device_is_named_as_jax_names_it():
    assert batch().to("jax", "cpu").device == batch().to("jax", jax.devices("cpu")[0]).device == "cpu"
    with pytest.raises(ValueError, match="no device 'cpu:99'"):
        batch().to("jax", "cpu:99")
    with pytest.raises(TypeError, match="JAX cannot hold"):
        rfx.from_padded(np.array([["a"]]), [1]).to("jax")


@pytest.mark.parametrize("name", ["jax", "mine"])
def test_a_users_own_backend_for_jax_keeps_its_arrays(monkeypatch, name):
    monkeypatch.setattr(registry, "_registered", [])
    own = type("Own", (type(backend_named("jax")),), {"name": name})()
    rfx.register_backend(own)
    assert batch()._backend is rfx.from_list([[1]]).to(name)._backend is own


def test_sharded_arrays_work_and_no_other_framework_is_loaded():
    code = """
import sys, jax, numpy as np, rfx, rfx_jax
jax.config.update("jax_num_cpu_devices", 2)
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.sharding.PartitionSpec("rows"))
x = rfx.from_list([[1.0, 2.0], [4.0]]).to("jax", rows)
mean = lambda x: rfx.reduce_mean(x, axis=x.dim("time"))
y = rfx_jax.jit(mean)(x)
assert y.to_list() == mean(x).to_list() == [1.5, 4.0] and y.device == "sharded"
assert "torch" not in sys.modules and "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_sizes_of_new_dims_do_not_wrap_around():
    def repeated(values, repeats):
        x = rfx.from_padded(values, np.array([values.shape[1]]))
        repeats = rfx.convert_to_tensor(repeats, dims=x.dims)
        return rfx.repeat(x, axis=x.dims[1], repeats=repeats, capacity=2**16)[1].dyn_size_ext.raw_tensor

    ones = np.ones((1, 2**16), np.int32)
    assert "above its capacity" in jit(checkify.checkify(repeated))(ones, ones * 2**16)[0].get()  # 2**32 would be 0
    assert run(lambda x, batch, time: rfx.top_k(x, axis=time, k=2**32)[0], True) == [[3, 2, 1], [4, 0, 0]]
    with pytest.raises(ValueError, match="too many for the 32-bit indices"):
        rfx.conv_dim(batch().dims[1], size=1, step=2**20, padding=(2**31 - 2**20 - 1, 2**20 - 1))


@either_way
def test_derive_dim_does_not_overflow_in_32_bits(traced):
    def resampled(lengths):
        time = rfx.Dim(rfx.convert_to_tensor(lengths, dims=[rfx.Dim(2)]), capacity=441000)
        return rfx.derive_dim(time, lambda n: n * 16000 // 44100).dyn_size_ext.raw_tensor

    assert (jit(resampled) if traced else resampled)(jnp.asarray([441000, 220500])).tolist() == [160000, 80000]
