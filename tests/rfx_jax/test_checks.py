"""Every check of values fails under each of JAX's transformations, and gives NaN where a program cannot raise."""

import functools
import logging
import os
import re
import subprocess
import sys

import jax
import jax.export
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp
from jax.experimental import checkify

import rfx
import rfx_jax
from tests.support import failing, modes
from tests.support.failing import CASES, VALUES

pytestmark = pytest.mark.jax
RAISED = (jax.errors.JaxRuntimeError, ValueError)  # JAX's choice depends on whether an earlier call has succeeded
jit = functools.partial(jax.jit, compiler_options=modes.QUICK_XLA)
run = failing.joint(CASES)


@pytest.fixture(autouse=True)
def _quiet():
    logging.disable(logging.ERROR)  # JAX logs each error of a callback
    yield
    logging.disable(logging.NOTSET)


def gradients(fn):
    """Of the totals, without the results: so the program keeps only what the gradients need."""
    return jax.grad(lambda *raws: sum(fn(*raws)[::2]), range(0, 2 * len(CASES), 2))


def mapped(transform):
    """The good integers first, and then those that are given."""

    def both(*raws):
        stacked = [jnp.stack(pair) for pair in zip(failing.inputs(CASES), raws)]
        return [raw[1] for raw in transform(run)(*stacked)]

    return both


def scanned(fn):
    return lambda *raws: lax.map(lambda raws: fn(*raws), raws)


def assert_each_raises(compiled):
    for case in CASES:
        with pytest.raises(RAISED, match=re.escape(case.message)):
            jax.block_until_ready(compiled(*failing.inputs(CASES, case)))


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


PROGRAMS = {"jit": run, "vmap": mapped(jax.vmap), "scan": mapped(scanned), "checkpoint": jax.checkpoint(run)}


@pytest.mark.parametrize("name", ["jit", slow("vmap"), slow("scan"), slow("checkpoint")])
def test_each_check_raises(name):
    compiled = jit(PROGRAMS[name])
    failing.assert_right(compiled(*failing.inputs(CASES)), CASES)
    assert_each_raises(compiled)


@pytest.mark.parametrize("name", ["jit", slow("vmap"), slow("scan"), slow("checkpoint")])
def test_each_check_raises_in_a_program_that_only_gives_gradients(name):
    compiled = jit(gradients(PROGRAMS[name]))
    assert all(np.isfinite(gradient).all() for gradient in compiled(*failing.inputs(CASES)))
    assert_each_raises(compiled)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=repr)
def test_each_check_raises_under_vmap_without_jit(case):
    with pytest.raises(ValueError, match=re.escape(case.message)):
        jax.vmap(case)(np.stack([VALUES, VALUES]), np.array([case.good, case.bad], np.int32))


@pytest.mark.again
def test_checkify_reports_each_check_and_nothing_raises():
    compiled = jit(checkify.checkify(run))
    assert compiled(*failing.inputs(CASES))[0].get() is None
    for case in CASES:
        assert case.message in compiled(*failing.inputs(CASES, case))[0].get()


def test_checkify_keeps_the_errors_that_came_before():
    def checked(values, lengths):
        checkify.check(lengths[0] == 1, "the user's own")
        return CASES[0](values, lengths)

    compiled = jit(checkify.checkify(checked))
    assert all("the user's own" in compiled(VALUES, np.int32(n))[0].get() for n in (CASES[0].good, CASES[0].bad))


@pytest.mark.again
def test_an_export_gives_nan_for_values_and_gradients_and_the_limit_for_integers():
    both = jax.jit(lambda *raws: (run(*raws), gradients(run)(*raws)))
    compiled = jit(jax.export.export(both)(*failing.inputs(CASES)).call)
    failing.assert_right(compiled(*failing.inputs(CASES))[0], CASES)
    for case in CASES:
        results, found = compiled(*failing.inputs(CASES, case))
        failing.assert_spoilt(results, CASES, case, found)


def packed(values, lengths):
    x = rfx.from_padded(values, lengths)
    packing = rfx.Packing(x.dims, capacity=4)
    rows = packing.pack(x)
    arrays = [rows.to_raw(*rows.dims), packing.cu_seqlens, packing.position_ids.raw_tensor]
    return *arrays, packing.dim.dyn_size_ext.raw_tensor, (rows > 0).raw_tensor


def test_every_way_out_of_rfx_is_spoilt_in_an_export():
    exported = jax.export.export(jax.jit(packed))(VALUES, np.int32([3, 1])).call
    found = [raw.tolist() for raw in exported(VALUES, np.int32([3, 1]))]
    assert found == [[1, 2, 3, 4], [0, 3, 4], [0, 1, 2, 0], 4, [True] * 4]
    rows, *integers, bools = exported(VALUES, np.int32([3, 2]))
    assert np.isnan(rows).all() and all((raw == 2**31 - 1).all() for raw in integers) and not bools.any()


@pytest.mark.parametrize("result", range(5))
def test_every_way_out_of_rfx_keeps_its_check(result):
    with pytest.raises(RAISED, match="above its capacity"):
        jit(lambda *raws: packed(*raws)[result])(VALUES, np.int32([3, 2])).block_until_ready()


def test_a_passed_check_changes_no_bit():
    values = np.array([[0x80000000, 1, 0x7FC00123], [0xFF800000, 0, 0]], np.uint32)  # -0, subnormal, NaN, -inf
    rows = jit(packed)(values.view(np.float32), np.int32([3, 1]))[0]
    assert np.asarray(rows).view(np.uint32).tolist() == values.ravel()[:4].tolist()


def test_a_check_follows_its_tensor_into_an_inner_trace_and_never_out_of_one():
    def step(values, lengths, indices):
        x = rfx.from_padded(values, lengths)

        def pick(index):
            return rfx.gather(x, indices=rfx.convert_to_tensor(index), axis=x.dims[1]).raw_tensor

        def in_apply(rows):
            return lax.map(lambda index: rows * pick(index).sum(), indices).sum(0)

        slope = jax.grad(lambda w: rfx.reduce_sum(x * rfx.convert_to_tensor(w), axis=x.dims).raw_tensor)(1.0)
        return slope, lax.map(pick, indices), rfx.apply(in_apply, x).copy_masked(0).raw_tensor

    compiled = jit(step)
    with jax.checking_leaks():
        found = [raw.tolist() for raw in compiled(VALUES, np.int32([3, 1]), np.int32([0]))]
    assert found == [10, [[1, 4]], [[5, 10, 15], [20, 0, 0]]]
    with pytest.raises(RAISED, match="gather: an index"):
        jax.block_until_ready(compiled(VALUES, np.int32([3, 1]), np.int32([1])))
    with pytest.raises(RAISED, match="from_padded: a size"):
        jit(lambda *raws: step(*raws)[0])(VALUES, np.int32([4, 1]), np.int32([0])).block_until_ready()


def test_a_tensor_that_a_trace_captures_is_left_as_it_was():
    x = rfx.from_padded(jnp.asarray(VALUES), jnp.asarray([3, 1]))

    def gathered(indices):
        return rfx.gather(x, indices=rfx.convert_to_tensor(indices, dims=x.dims), axis=x.dims[1]).raw_tensor

    with jax.checking_leaks():
        jit(gathered)(np.zeros((2, 3), np.int32))
    assert (x * 2).raw_tensor[0].tolist() == [2, 4, 6] and x.dims[1].dyn_size_ext.raw_tensor.tolist() == [3, 1]


def test_rfx_jax_jit_raises_a_value_error_with_just_the_message():
    def loss(x):
        rows, frames = rfx.pack_padded(x, dims=x.dims, capacity=4)
        return rfx.reduce_mean(rows * rows, axis=frames)

    for compiled in (rfx_jax.jit(loss), rfx_jax.jit(rfx_jax.grad(loss)), rfx_jax.jit(rfx_jax.jit(loss))):
        for _ in range(2):
            with pytest.raises(ValueError, match="^pack_padded: a size of 'packed' is negative or above .*ity.$"):
                compiled(rfx.from_list([[1.0, 2.0, 3.0], [4.0, 5.0]]))
            compiled(rfx.from_list([[1.0, 2.0, 3.0], [4.0]]))


def test_a_bad_index_among_constants_is_an_index_error_while_tracing():
    def picked(values, index):
        x = rfx.from_padded(values, np.array([3, 1]))
        return rfx.gather(x, indices=index if index == 1 else failing.over(x, index), axis=x.dims[1])

    for index in (1, [1, 1]):
        with pytest.raises(IndexError, match="gather: the index 1 at batch 1 is outside its sequence"):
            jax.eval_shape(functools.partial(picked, index=index), VALUES)

    def sent(values):
        x = failing.whole(values)
        return rfx.scatter(x, indices=failing.over(x, [0, 1]), indices_dim=x.dims[0], out_dim=rfx.Dim(1))

    with pytest.raises(IndexError, match="scatter: the index 1 at batch 1 is outside its sequence"):
        jax.eval_shape(sent, VALUES)


_TOTAL = """
import math, jax, numpy as np, rfx
jax.config.update("jax_num_cpu_devices", 2)
def total(values, lengths):
    x = rfx.from_padded(values, lengths)
    return rfx.reduce_sum(x, axis=x.dims).raw_tensor
good, bad = [(np.ones((2, 3), np.float32), np.int32([1, n])) for n in (3, 4)]
"""


def test_on_several_devices_a_failed_check_is_nan_and_no_device_waits_for_another():
    code = """
mesh, rows = jax.sharding.Mesh(jax.devices(), "rows"), jax.sharding.PartitionSpec("rows")
each = jax.shard_map(lambda *raws: jax.lax.psum(total(*raws), "rows"), mesh=mesh, in_specs=rows, out_specs=type(rows)())
for compiled in (jax.jit(total, in_shardings=jax.NamedSharding(mesh, rows)), jax.jit(each)):
    assert compiled(*good) == 4 and math.isnan(compiled(*bad))
"""
    subprocess.run([sys.executable, "-c", _TOTAL + code], check=True)


def test_the_switch_leaves_no_check_in_the_program():
    code = "assert jax.jit(total)(*bad) == 4 and 'rfx_check' not in str(jax.make_jaxpr(total)(*bad))"
    subprocess.run([sys.executable, "-c", _TOTAL + code], check=True, env=os.environ | {"RFX_CHECKS": "0"})
    assert "rfx_check" in str(jax.make_jaxpr(CASES[0])(*failing.inputs(CASES[:1])))
