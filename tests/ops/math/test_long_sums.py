"""Long sums keep their digits where a framework is left to differentiate or compile them, and so do equal values."""

import numpy as np
import pytest

import rfx
from rfx._backends.on_numpy import numpy_dtype
from tests.support import modes


class Xla(modes.TensorFlowFunction):
    def run_with_gradients(self, fn, inputs):
        import tensorflow as tf

        def both(*raws):
            with tf.GradientTape() as tape:
                tape.watch(raws[0])
                results = fn(*raws)
            seeds = [tf.constant(modes.weights(()).astype(y.dtype.as_numpy_dtype)) for y in results]
            return results, [tape.gradient(results, raws[0], seeds)]

        return [[raw.numpy() for raw in part] for part in self.wrap(both, None)(*self.arrays(inputs))]

    def wrap(self, fn, raws):
        import tensorflow as tf

        return tf.function(fn, jit_compile=True, autograph=False)


class TorchFunc(modes.Torch):
    def run_with_gradients(self, fn, inputs):
        import torch

        first, *others = self.arrays(inputs)
        results, backward = torch.func.vjp(lambda first: fn(first, *others), first)
        gradients = backward([torch.as_tensor(modes.weights(())).to(y) for y in results])
        return [[self.numpy(raw) for raw in part] for part in (results, gradients)]


class StaticGraph(modes.TensorFlowFunction):
    def signature(self, raws):
        return None


class Inductor(modes.TorchCompile):
    def wrap(self, fn, raws):
        import torch

        torch.compiler.reset()
        return torch.compile(fn, fullgraph=True)


XLA, TORCH_FUNC = Xla("tf-xla"), TorchFunc("torch.func")
STATIC_GRAPH, INDUCTOR = StaticGraph("tf-function"), Inductor("inductor")
ROWS = 200_000  # added up one after the other in float32, so many tenths are wrong in the third digit


@pytest.mark.slow
@pytest.mark.parametrize("mode", modes.params([modes.JAX_JIT, XLA, TORCH_FUNC]))
@pytest.mark.parametrize("columns", [(), (2,)])
def test_two_million_tenths(mode, columns):
    count = 2_000_000

    def run(raw, lengths):
        x = rfx.from_padded(raw, lengths)
        packing, time = rfx.Packing(x.dims[:2], capacity=count), x.dims[1]
        first = dict(indices=rfx.range_over_dim(time) * 0, indices_dim=time, out_dim=rfx.Dim(1))
        results = [rfx.scatter(x, **first, mode="mean")]
        for y, axis in [(x, time), (packing.pack(x), packing)]:
            results += [rfx.reduce_mean(y, axis=axis), rfx.last(rfx.cumsum(y, axis=axis), axis=axis) / count]
            results.append(rfx.reduce_sum(rfx.softmax(y, axis=axis), axis=axis) / 10)
        return [y.raw_tensor for y in results]

    found = mode.run(run, [np.full((1, count, *columns), 0.1, np.float32), np.array([count])])
    np.testing.assert_allclose([raw.flat[0] for raw in found], 0.1, rtol=1e-5)


@pytest.mark.triton
def test_triton_keeps_the_digits_of_a_long_scatter():
    def run(raw, index):
        rows = rfx.Dim(len(raw))
        x, index = [rfx.convert_to_tensor(part, dims=[rows]) for part in (raw, index)]
        return [rfx.scatter(x, indices=index, indices_dim=rows, out_dim=rfx.Dim(1)).raw_tensor]

    mode = modes.TRITON[0]
    np.testing.assert_allclose(mode.run(run, [np.full(70_000, 0.1, np.float32), np.zeros(70_000, int)])[0], 7000, 1e-6)
    assert "add_rows" in mode.launched


@pytest.mark.slow
def test_inductor_keeps_the_digits_of_sums_over_few_columns():
    def run(raw, lengths):
        x = rfx.from_padded(raw, lengths)
        joined, time = rfx.concat((x, x.dims[1]), (x, x.dims[1]))
        return [y.raw_tensor for y in (rfx.reduce_mean(x, axis=x.dims[1]), rfx.reduce_mean(joined, axis=time))]

    np.testing.assert_allclose(INDUCTOR.run(run, [np.full((1, ROWS, 2), 0.1, np.float32), np.array([ROWS])]), 0.1, 1e-6)


@pytest.mark.slow
def test_an_export_serves_short_and_long_sums():
    import torch

    class Model(torch.nn.Module):
        def forward(self, raw, lengths):
            x = rfx.from_padded(raw, lengths)
            first = rfx.gather(x, indices=rfx.range_over_dim(x.dims[1]) * 0, axis=x.dims[1])
            return rfx.reduce_max(rfx.softmax(first, axis=x.dims[1]), axis=x.dims[1]).raw_tensor

    for strict in (False, True):
        inputs, shapes = (torch.ones(2, 5), torch.tensor([5, 2])), [{1: torch.export.Dim("time", max=ROWS)}, None]
        program = torch.export.export(Model(), inputs, dynamic_shapes=shapes, strict=strict).module()
        assert program(torch.ones(2, ROWS), torch.tensor([2**17, 4])).tolist() == [2**-17, 0.25]


@pytest.mark.parametrize("mode", modes.params([modes.JAX_JIT, modes.JAX, XLA, *modes.CUDA[:1]]))
def test_one_long_sum_among_many_short_ones(mode):
    def run(raw, lengths):
        x = rfx.from_padded(raw, lengths)
        batch, time = x.dims
        index = rfx.maximum(rfx.range_over_dim(time) - (ROWS - 1), 0)
        options = dict(indices=index, indices_dim=time, out_dim=time)
        return [rfx.scatter(x, mode=how, **options).raw_tensor for how in ("sum", "mean")]

    sums, means = mode.run(run, [np.full((1, 2 * ROWS), 0.1, np.float32), np.array([2 * ROWS - 1])])
    np.testing.assert_allclose(sums[0], [0.1 * ROWS] + [0.1] * (ROWS - 1) + [0] * ROWS, rtol=1e-5)
    np.testing.assert_allclose(means[0, :ROWS], 0.1, rtol=1e-5)


@pytest.mark.jax
@pytest.mark.parametrize("period", [1, 2, 7, 256, 5000])
@pytest.mark.again
def test_rows_that_are_dealt_to_slots_reach_their_own_results(period):
    import jax

    random = np.random.default_rng(period)
    index = np.where(random.random(70_000) < 0.3, period, np.arange(70_000) % (period + 1) - 1).astype(np.int32)
    values = random.integers(-9, 9, (70_000, 2)).astype(np.float32)
    rows, results, feature = rfx.Dim(70_000), rfx.Dim(period + 2), rfx.Dim(2)
    wanted = np.zeros((period + 2, 2), np.float32)
    np.add.at(wanted, index[index >= 0], values[index >= 0])

    def sent(raw, index):
        options = dict(indices=rfx.convert_to_tensor(index, dims=[rows]), ignore_index=-1)
        x = rfx.convert_to_tensor(raw, dims=[rows, feature])
        sums = rfx.scatter(x, indices_dim=rows, out_dim=results, **options).raw_tensor

        def taken(raw):
            return rfx.gather(rfx.convert_to_tensor(raw, dims=[results, feature]), axis=results, **options).raw_tensor

        again, backward = jax.vjp(taken, sums)
        return sums, backward(raw)[0], again

    sums, gradient, again = jax.jit(sent, compiler_options=modes.QUICK_XLA)(values, index)
    assert (sums == wanted).all() and (gradient == wanted).all()
    assert (again == np.where(index[:, None] >= 0, wanted[index], 0)).all()


def spread_by(how, row, x):
    """A result that has each entry of the row once at each position of ``x``, or as good as."""
    batch, time, feature = x.dims
    capacity = time.capacity
    if how == "gather":
        rows, one = rfx.concat((row, None))
        return rfx.gather(rows, indices=rfx.range_over_dim(time) * 0, axis=one)
    if how == "pack":
        return rfx.pack_padded(row, dims=[time], capacity=capacity)[0]
    if how == "backup":
        nothing = rfx.range_over_dim(time) < 0
        picked, picks = rfx.masked_select(x, mask=nothing, dims=[time], capacity=2)
        return rfx.masked_scatter(picked, row, mask=nothing, dims=[time], in_dim=picks)
    if how == "pow":  # without padding
        return rfx.convert_to_tensor(x.raw_tensor * np.e, dims=[batch, rfx.Dim(capacity), feature]) ** (row - 1) - 1
    steps, packing = rfx.range_over_dim(time), rfx.Packing([batch, time], capacity=capacity)
    each, first = dict(indices=steps, indices_dim=time, out_dim=time), dict(indices=steps * 0, indices_dim=time)
    return {
        "scatter": lambda: rfx.scatter(row, **each),
        "scatter_max": lambda: rfx.scatter(row, **each, mode="max"),
        "log_softmax": lambda: rfx.log_softmax(x + row, axis=time) + row,
        "ties": lambda: rfx.reduce_max(x + row, axis=time) * capacity,
        "packed_ties": lambda: rfx.reduce_min(packing.pack(x + row), axis=packing) * capacity,
        "scattered_ties": lambda: rfx.scatter(x + row, **first, out_dim=rfx.Dim(1), mode="max") * capacity,
        "add": lambda: x + row,
        "subtract": lambda: row - x,
        "multiply": lambda: x * row,
        "divide": lambda: row / x,
        "maximum": lambda: rfx.maximum(row, x),
        "clip": lambda: rfx.clip_by_value(x * 0, row),
        "where": lambda: rfx.where(x > 0, row, x),
        "concat": lambda: rfx.concat((x, feature), (row, feature))[0],
        "stack": lambda: rfx.stack([x, row])[0],
        "shift": lambda: rfx.shift_right(x, axis=time, pad_value=row, amount=2**20),
        "matmul": lambda: rfx.matmul(x, row, reduce=feature),
    }[how]()


SPREADS = "gather pack backup pow add subtract multiply divide maximum clip where concat stack shift".split()
SPREADS += "scatter scatter_max log_softmax ties packed_ties scattered_ties".split()


@pytest.mark.parametrize("dtype, count", [("float16", 6000), ("bfloat16", 6000), ("float32", ROWS)])
@pytest.mark.parametrize(
    "mode",
    [
        *modes.params([TORCH_FUNC, modes.TORCH, modes.TF]),
        pytest.param(modes.JAX_JIT, id="jax-jit", marks=[pytest.mark.jax, pytest.mark.slow]),
        *[pytest.param(mode, id=mode.name, marks=[pytest.mark.tf, pytest.mark.slow]) for mode in (XLA, STATIC_GRAPH)],
    ],
)
def test_the_gradient_of_a_row_that_is_used_at_every_position(mode, dtype, count):
    assert_precise_gradients(mode, dtype, count)


@pytest.mark.slow
def test_inductor_keeps_the_digits_of_that_gradient():
    assert_precise_gradients(INDUCTOR, "float32", ROWS)


def assert_precise_gradients(mode, dtype, count):
    spreads = SPREADS if dtype == "float32" else [*SPREADS, "matmul"]  # the frameworks' products add in float32

    def run(rows, ones, lengths):
        x = rfx.from_padded(ones, lengths)
        batch, _, feature = x.dims
        results = []
        for number, how in enumerate(spreads):
            y = spread_by(how, rfx.convert_to_tensor(rows[number], dims=[batch, feature]), x)
            results.append(rfx.reduce_sum(y, axis=y.dims).raw_tensor)
        return results

    kind = numpy_dtype(dtype)
    inputs = [np.ones((len(spreads), 1, 2), kind), np.ones((1, count, 2), kind), np.array([count])]
    found = mode.run_with_gradients(run, inputs)[1][0].astype(np.float64)[:, 0, 0]
    wanted, tolerance = float(modes.weights(()).astype(kind)) * count, 1e-5 if dtype == "float32" else 2**-6
    assert {how: one / wanted for how, one in zip(spreads, found) if not abs(one / wanted - 1) < tolerance} == {}


@pytest.mark.parametrize("mode", modes.params([*modes.EAGER, *modes.TRACED, modes.TRITON[0], modes.JAX_JIT, XLA]))
@pytest.mark.parametrize("dtype, columns", [("float32", ()), ("float32", (3,)), ("float64", (3,))])
def test_equal_values_normalise_to_zero(mode, dtype, columns):
    def run(raw, lengths):
        x = rfx.from_padded(raw, lengths)
        packing = rfx.Packing(x.dims[:2], capacity=1024)
        return [y.raw_tensor for y in (*rfx.moments(x, axis=x.dims[1]), *rfx.moments(packing.pack(x), axis=packing))]

    rewards, lengths = np.array([0.3, 0.1, -1234.567, 0.7, 1e-20, np.inf], dtype), np.array([8, 3, 7, 300, 49, 2])
    values = np.broadcast_to(rewards, (*columns, 300, 6)).T
    with np.errstate(invalid="ignore"):
        found = mode.run(run, [values, lengths])
    for mean, variance in (found[:2], found[2:]):
        assert (mean == values[:, 0].astype(mean.dtype)).all()
        assert (variance[:-1] <= (1e-11 * mean[:-1]) ** 2).all()  # XLA fuses a product: 300 rows times eps squared
