"""Checks on a mesh of simulated devices. test_meshes.py runs them, since the devices are fixed once JAX has started."""

import contextlib
import pickle

import jax
import numpy as np
import pytest
from jax import numpy as jnp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import rfx
import rfx_jax
from tests.support import modes, programs

jax.config.update("jax_num_cpu_devices", 4)
MESH = jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)
ROWS = [[1.0, 2.0, 3.0], [4.0], [], [5.0, 6.0]]


def put(values, *spec):
    return jax.device_put(values, NamedSharding(MESH, P(*spec)))


def spec(raw):
    sharding = jax.typeof(raw).sharding
    assert sharding.mesh == MESH.abstract_mesh
    return tuple(sharding.spec)


def batch():
    return rfx.from_list(ROWS).to("jax", NamedSharding(MESH, P("data")))


def check_program(name, first_axes, *, wrap, lengths):
    """Values and gradients, and what the first axis of each result is sharded over."""
    program, arrays = programs.PROGRAMS[name], programs.batch(programs.OTHER_LENGTHS)
    narrow = {key: array.clip(-99, 99).astype("int32") for key, array in arrays.items() if array.dtype == np.int64}
    raws = {key: put(narrow.get(key, arrays[key]), "data") for key in program.arguments}
    known = {"lengths": arrays["lengths"]} if lengths == "numpy" else {}
    if lengths == "replicated":
        raws["lengths"] = put(narrow["lengths"])
    fn = program.bind(programs.CAPACITY)

    def run(values, others):
        def forward(values):
            results = fn(values, *[(others | known)[key] for key in program.arguments[1:]])
            return [y for y in results if y.dtype == np.float32], results

        floats, backward, results = jax.vjp(forward, values, has_aux=True)
        return results, backward([jnp.isnan(y) + modes.weights(y.shape).astype("float32") for y in floats])[0]

    results, gradient = wrap(run)(raws.pop(program.arguments[0]), raws)
    program.assert_results([np.asarray(y) for y in results], arrays)
    program.assert_gradients([np.asarray(gradient)], arrays)
    assert [spec(y)[:1] for y in (*results, gradient)] == [*first_axes, ("data",)], name


def check_programs():
    data, whole = ("data",), (None,)
    with jax.set_mesh(MESH):
        check_program("pack_and_pad", [data, (), data], wrap=jax.jit, lengths="numpy")
        check_program("reductions", [data, whole, data, data, data, data], wrap=jax.jit, lengths="replicated")
        check_program("reorder_beams", [data, data], wrap=jax.jit, lengths="sharded")
        check_program("gather", [data], wrap=lambda fn: fn, lengths="sharded")
    check_program("packing", [data, data, data, whole, data], wrap=jax.jit, lengths="replicated")
    check_program("select_sequences", [data, data], wrap=jax.jit, lengths="sharded")
    check_program("gather", [data], wrap=lambda fn: fn, lengths="numpy")


def check_rows_that_cannot_be_divided_come_back_to_a_sharded_batch():
    x = rfx.from_padded(put(np.float32([[1, 2], [3, 0]]), "data"), [2, 1])
    packed, rows = rfx.pack_padded(x, dims=x.dims)
    y = rfx.pad_packed(packed, in_dim=rows, dims=x.dims)
    assert (packed.to_list(), spec(packed.raw_tensor)) == ([1, 2, 3], (None,))
    assert (y.to_list(), spec(y.raw_tensor)) == ([[1, 2], [3]], ("data", None))


def check_a_packing_crosses_the_boundary_both_ways():
    @rfx_jax.jit
    def planned(x):
        packing = rfx.Packing(x.dims, mask=x != 2, capacity=6)
        return packing, packing.pack(x)

    packing, packed = planned(batch())
    assert packing.position_ids.to_list() == [0, 1, 0, 0, 1] and spec(packing.position_ids.raw_tensor)
    sums = rfx_jax.jit(lambda packing, packed: packing.reduce(packed))(packing, packed)
    assert (sums.to_list(), spec(sums.raw_tensor)) == ([4, 4, 0, 11], ("data",))


def check_the_function_of_apply_meets_its_sharded_weights():
    def layer(weights, rows):
        assert spec(rows) == ("data", None)
        return rows @ weights

    def loss(weights, x):
        y = rfx.apply(lambda rows: layer(weights, rows), x, in_dims=x.dims[2], out_dims=rfx.Dim(2, name="out"))
        assert spec(y.raw_tensor) == ("data", None, None)
        return rfx.reduce_sum(y, axis=y.dims)

    x = rfx.from_padded(put(np.float32([[[1], [2]], [[4], [np.nan]]]), "data"), put(np.int32([2, 1]), "data"))
    gradient = rfx_jax.jit(rfx_jax.grad(loss))(put(np.ones((1, 2), "float32"), None, "model"), x)
    assert (np.asarray(gradient).tolist(), spec(gradient)) == ([[7, 7]], (None, "model"))


def check_other_axes_keep_their_sharding():
    x = rfx.from_padded(put(np.ones((2, 3, 2), "float32"), "data", None, "model"), [3, 1])
    y = rfx_jax.jit(lambda x: rfx.cumsum(x, axis=x.dims[1]))(x)
    assert spec(y.raw_tensor) == ("data", None, "model") and spec(y.to_raw(*y.dims[::-1])) == ("model", None, "data")


def check_failed_checks():
    def total(x):
        packed, rows = rfx.pack_padded(x, dims=x.dims, capacity=4)
        return rfx.reduce_sum(packed, axis=rows)

    loss, gradient = rfx_jax.jit(rfx_jax.value_and_grad(total))(batch())
    assert np.isnan(float(loss)) and np.isnan(gradient.to_list()[0]).all()
    outside = jax.sharding.get_abstract_mesh()
    with pytest.raises(ValueError, match="capacity"):
        total(batch())
    assert jax.sharding.get_abstract_mesh() == outside


def check_what_reads_the_lengths():
    x = batch()
    assert rfx.Packing(x.dims).max_seqlen == 3 and [row.to_list() for row in x.unbind(x.dims[0])] == ROWS
    assert pickle.loads(pickle.dumps(rfx.Packing(x.dims, mask=x > 1))).cu_seqlens.tolist() == [0, 2, 3, 3, 5]


if __name__ == "__main__":
    check_programs()
    for context in (contextlib.nullcontext, lambda: jax.set_mesh(MESH)):
        with context():
            check_rows_that_cannot_be_divided_come_back_to_a_sharded_batch()
            check_a_packing_crosses_the_boundary_both_ways()
            check_other_axes_keep_their_sharding()
            check_failed_checks()
    with jax.set_mesh(MESH):
        check_the_function_of_apply_meets_its_sharded_weights()
        check_what_reads_the_lengths()
