import pickle

import numpy as np
import pytest

import rfx
from tests.compiled.compilers import Compiler
from tests.support import modes

EACH = pytest.mark.parametrize("mode", modes.params([*modes.MODES, modes.JAX, modes.JAX_JIT]))


@EACH
def test_a_batch_beyond_its_total_is_an_error(mode):
    def run(raw, lengths):
        return [rfx.apply(lambda rows: rows * 2, rfx.from_padded(raw, lengths, total=4)).copy_masked(0).raw_tensor]

    raw = np.array([[1, 2, 3], [4, 5, np.nan]], np.float32)
    assert mode.run(run, [raw, np.array([3, 1])])[0].tolist() == [[2, 4, 6], [8, 0, 0]]
    with pytest.raises((mode.errors(ValueError), ValueError, RuntimeError), match="total"):
        mode.run(run, [raw, np.array([3, 2])])


def test_the_error_names_the_sum_and_only_valid_lengths_count():
    hyps = rfx.from_list([[0, 0], [0]]).dims
    sizes = rfx.convert_to_tensor([[3, 4], [2, 99]], dims=hyps)
    assert rfx.Dim(sizes, total=9).total == 9 and rfx.Dim(sizes).total is None
    with pytest.raises(ValueError, match="Dim: the lengths of 'steps' add up to 9, but its total is 8"):
        rfx.Dim(sizes, name="steps", total=8)
    with pytest.raises(TypeError, match="the total of 'time' must be an int"):
        rfx.from_padded([[1]], [1], total=1.5)


DERIVED = {
    "conv_dim": lambda x, time: rfx.conv_dim(time, size=3, step=2, padding=2),
    "derive_dim": lambda x, time: rfx.derive_dim(time, lambda n: rfx.minimum(3 * n, 7 + n // 2)),
    "pad": lambda x, time: rfx.pad(x, axis=time, left=2)[1],
    "window": lambda x, time: rfx.window(x, axis=time, size=2, step=3, ceil_mode=True)[1],
    "repeat": lambda x, time: rfx.repeat(x, axis=time, repeats=3)[1],
    "top_k": lambda x, time: rfx.top_k(x, axis=time, k=4)[2],
    "slice": lambda x, time: rfx.slice(x, axis=time, start=rfx.convert_to_tensor([0, 1], dims=[rfx.Dim(2)]))[1],
    "concat": lambda x, time: rfx.concat((x, time), (0, None), (x, time))[1],
    "masked_select": lambda x, time: rfx.masked_select(x, mask=x > 0, dims=[time])[1],
    "replace_dim": lambda x, time: rfx.replace_dim(x, in_dim=time, out_dim="key")[1],
    "merge_dims": lambda x, time: rfx.merge_dims(x, dims=x.dims[1:])[1],
    "to": lambda x, time: x.to("torch").dim("time"),
    "pickle": lambda x, time: pickle.loads(pickle.dumps(x)).dim("time"),
}


@pytest.mark.parametrize("op", DERIVED)
def test_a_derived_dim_has_a_total_that_holds_and_saves(op):
    random = np.random.default_rng(0)
    for lengths in [[40, 0, 0, 0, 0], *[random.multinomial(40, random.dirichlet([0.5] * 5)) for _ in range(20)]]:
        x = rfx.from_padded(np.ones((5, 40, 2)), lengths, total=40)
        dim = DERIVED[op](x, x.dim("time"))
        sizes = np.array(dim.get_size_tensor().to_list())
        assert sizes.sum() <= dim.total <= 3 * 40 + 5 * 7


@pytest.mark.parametrize("mode", modes.params([*modes.TRACED, modes.JAX_JIT]))
def test_a_traced_apply_gets_as_many_rows_as_the_total(mode):
    def run(raw, lengths, other):
        x = rfx.from_padded(raw, lengths, total=5)
        (batch, _, feature), seen = x.dims, []
        other = rfx.convert_to_tensor(other, dims=[batch, feature])

        def layer(rows, other):
            seen.append(rows.shape[0])
            return other / rows, rows[:, 0] * 2

        results = rfx.apply(layer, (x, other), in_dims=([feature], [feature]), out_dims=([feature], []))
        assert seen == [5] and [y.dims for y in results] == [x.dims, x.dims[:2]]
        return [y.copy_masked(0).raw_tensor for y in results]

    raw = np.array([[[1], [2], [4]], [[np.nan]] * 3, [[8], [0], [0]]], np.float32)
    inputs = [raw, np.array([3, 0, 1]), np.array([[4], [1], [2]], np.float32)]
    for found, wanted in zip(
        *[m.run_with_gradients(run if m is mode else _eagerly, inputs) for m in (mode, modes.TORCH)]
    ):
        for a, b in zip(found, wanted, strict=True):
            np.testing.assert_allclose(a, b, 1e-6, equal_nan=False)


def _eagerly(raw, lengths, other):
    x = rfx.from_padded(raw, lengths)
    other = rfx.convert_to_tensor(other, dims=x.dims[::2])
    return [y.copy_masked(0).raw_tensor for y in (other / x, rfx.reduce_sum(x, axis=x.dims[2]) * 2)]


@pytest.mark.parametrize(
    "backend", [pytest.param("torch", marks=pytest.mark.dynamo), pytest.param("tf", marks=pytest.mark.tf)]
)
def test_a_total_crosses_a_compile_boundary_in_one_graph(backend):
    def halved(x):
        y, time, _ = rfx.window(x, axis=x.dim("time"), size=2, step=2, ceil_mode=True)
        y = rfx.reduce_sum(y, axis=y.dims[2])
        return rfx.attention(y, y, rfx.apply(lambda rows: rows * 2, y), axis=time, feature=y.dims[2])

    compiler = Compiler(backend)
    compiled = compiler(halved)
    for lengths, total in [([5, 2, 4], 12), ([9, 0, 3, 6], 20)]:
        x = rfx.from_padded(compiler.batch(lengths).raw_tensor / 20, lengths, total=total)
        found, wanted = compiled(x), halved(x)
        assert found.dims[1].total == wanted.dims[1].total == (total + len(lengths)) // 2
        np.testing.assert_allclose(found.raw_tensor, wanted.raw_tensor, 1e-5)
    assert compiler.graphs == 1


@pytest.mark.jax
def test_a_total_crosses_into_jax_jit():
    import jax.numpy as jnp

    import rfx_jax

    seen = []
    doubled = rfx_jax.jit(lambda x: rfx.apply(lambda rows: seen.append(rows.shape) or rows * 2, x))
    for lengths in ([3, 1], [2, 0]):
        y = doubled(rfx.from_padded(jnp.ones((2, 3)), jnp.array(lengths), total=4))
        assert y.to_list() == [[2] * n for n in lengths] and y.dims[1].total == 4
    assert seen == [(4,)]
