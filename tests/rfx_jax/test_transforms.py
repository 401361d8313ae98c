import dataclasses
import functools
import inspect
import math

import jax
import numpy as np
import pytest
from jax import numpy as jnp
from jax.experimental import checkify

import rfx
import rfx_jax

pytestmark = pytest.mark.jax
jit = rfx_jax.jit


def ragged(lengths=(3, 1), width=3):
    values = np.arange(1.0, len(lengths) * width + 1).reshape(-1, width)
    return rfx.from_padded(np.where(np.arange(width) < np.array(lengths)[:, None], values, math.nan), lengths)


def total(x):
    return rfx.reduce_sum(x, axis=x.dims)


@dataclasses.dataclass
class Plain:
    x: object
    scale: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    x: object
    name: str = dataclasses.field(metadata={"static": True})


def test_one_trace_serves_each_shape_whatever_the_lengths_and_their_holder():
    traces = []

    @jit
    def mean(batch):
        traces.append(None)
        return rfx.reduce_mean(batch["x"], axis=batch["x"].dim("time"))

    assert mean(rfx.TensorDict(x=ragged(), meta={"step": 1})).to_list() == [2, 4]
    assert mean(rfx.TensorDict(x=ragged((0, 2)), meta={"step": 2}).to("jax")).to_list() == [0, 4.5]
    assert len(traces) == 1
    assert mean(rfx.TensorDict(x=ragged((1, 4), 4))).to_list() == [1, 6.5] and len(traces) == 2


def test_shared_dims_stay_shared_across_any_nest_and_come_back_as_the_callers():
    x = ragged()

    @jit
    def fn(first, second, *, batch, time):
        y = first.x * first.scale + second.x + batch["x"]
        return Registered(y, second.name), {"sums": rfx.reduce_sum(y, axis=time), "time": time}, batch

    batch = rfx.TensorDict(x=x, meta={"ids": ["a", "b"]})
    y, more, same = fn(Plain(x, 2.0), Registered(x, "y"), batch=batch, time=x.dims[1])
    assert (y.x.to_list(), y.name, more["sums"].to_list()) == ([[4, 8, 12], [16]], "y", [24, 16])
    assert y.x.dims == same["x"].dims == x.dims and more["time"] is x.dims[1] and same.meta == batch.meta
    with pytest.raises(ValueError, match="two different Dims share the name"):
        jit(lambda a, b: a + b)(x, ragged())


def test_a_packing_goes_in_and_comes_out():
    x = ragged()
    packing, rows = jit(lambda x: (plan := rfx.Packing(x.dims, mask=x != 2, capacity=4), plan.pack(x)))(x)
    assert rows.dims == (packing.dim,) and rows.to_list() == [1, 3, 4] and packing.cu_seqlens.tolist() == [0, 2, 3]
    assert jit(lambda packing, rows: packing.pad(rows))(packing, rows).to_list() == [[1, 0, 3], [4]]


def test_an_overflow_is_raised_when_its_dim_is_returned_and_checkify_sees_it():
    def pack(x):
        return rfx.pack_padded(x, dims=x.dims, capacity=3)[0]

    with pytest.raises(ValueError, match="pack_padded: a size of 'packed' is negative or above its capacity"):
        jit(pack)(ragged())
    error, _ = jit(checkify.checkify(lambda x: total(pack(x)).raw_tensor))(ragged())
    assert "pack_padded" in error.get()


def test_integers_that_do_not_fit_are_refused_at_the_boundary():
    assert jit(total)(rfx.from_padded([[1, 2**40]], [1])).to_list() == 1
    with pytest.raises(ValueError, match="rfx_jax.jit: jax holds int64 as int32"):
        jit(total)(rfx.from_padded([[1, 2**40]], [2]))


def test_a_dynamic_dim_cannot_be_captured():
    x = ragged()
    with pytest.raises(ValueError, match="captured from outside"):
        jit(lambda y: rfx.reduce_sum(y, axis=x.dims[1]))(x)


def test_the_options_of_jit_name_the_functions_own_arguments():
    def fn(weights, x, name):
        """Doc."""
        return weights + 1, rfx.reduce_sum(x, axis=x.dim(name))

    compiled, weights = jit(static_argnames="name", donate_argnums=0)(fn), jnp.ones(2)
    assert compiled(weights, ragged(), "time")[1].to_list() == [6, 4] and weights.is_deleted()
    assert inspect.signature(compiled) == inspect.signature(fn) and compiled.__doc__ == "Doc."
    for option in ({"donate_argnums": 1}, {"donate_argnames": ["x"]}):
        with pytest.raises(TypeError, match="cannot be donated"):
            jit(fn, static_argnums=2, **option)(jnp.ones(2), x=ragged(), name="time")
    with pytest.raises(ValueError, match="cannot be static"):
        jit(fn, static_argnums=(1, 2))(jnp.ones(2), ragged(), "time")


@pytest.mark.parametrize("nesting", ["eager", "jit outside", "jit inside"])
def test_gradients_have_the_structure_and_the_dims_of_their_arguments(nesting):
    x, jitted = ragged(), functools.partial(jit, static_argnames="capacity")
    batch = rfx.TensorDict(x=x, ids=rfx.range_over_dim(x.dims[1]), meta={"step": 1})

    def loss(weights, batch, *, capacity):
        picked, picks = rfx.masked_select(batch["x"], mask=batch["ids"] < 2, dims=batch["x"].dims, capacity=capacity)
        return total(picked * picked * weights["w"]), {"picked": picked, "picks": picks, "x": batch["x"]}

    both = rfx_jax.value_and_grad(jitted(loss) if nesting == "jit inside" else loss, argnums=(0, 1), has_aux=True)
    both = jitted(both) if nesting == "jit outside" else both
    (value, aux), (weights, gradients) = both({"w": 0.5}, batch, capacity=None if nesting == "eager" else 4)
    assert (value.to_list(), float(weights["w"]), aux["picked"].to_list()) == (10.5, 21, [1, 2, 4])
    assert aux["picked"].dims == (aux["picks"],) and gradients["x"].dims == aux["x"].dims == x.dims
    assert gradients["x"].raw_tensor.tolist() == [[1, 2, 0], [4, 0, 0]]
    assert gradients["ids"].to_list() == [[0, 0, 0], [0]] and gradients.meta == {"step": 1}


def test_grad_may_capture_dims_and_be_taken_again():
    x = ragged()
    first = rfx_jax.grad(lambda y: rfx.reduce_sum(y * y * y, axis=x.dims).raw_tensor)
    second, aux = rfx_jax.grad(lambda y: (total(first(y)), 7), has_aux=True)(x)
    assert second.raw_tensor.tolist() == [[6, 12, 18], [24, 0, 0]] and aux == 7


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: rfx_jax.grad(abs)(x), r"the loss has the Dims \(batch=2, time<=3\)"),
        (lambda x: rfx_jax.grad(total)(x > 0), "no floats to differentiate by"),
        (lambda x: rfx_jax.grad(total, 1)(x), "1 positional arguments"),
        (lambda x: rfx_jax.grad(total, (0, -1))(x), "at most once"),
        (lambda x: rfx_jax.grad(total, has_aux=True)(x), "as a pair"),
        (rfx_jax.grad, "expected a function"),
        (rfx_jax.jit, "expected a function"),
    ],
)
def test_a_wrong_call_says_what_to_do(call, message):
    with pytest.raises(TypeError, match=message):
        call(ragged())
