"""The forward mode of every framework gives the derivative: by differences, and at a kink the backward pass's."""

import numpy as np
import pytest

import rfx
from tests.support import modes

LENGTHS = np.array([4, 1, 0, 2])
VALID = np.arange(4) < LENGTHS[:, None]


def by_torch_func(fn, values, direction):
    import torch

    return torch.func.jvp(fn, (values,), (direction,))[1]


def by_a_jacobian(fn, values, direction):
    import torch

    return [(jacobian * direction.nan_to_num()).sum((-2, -1)) for jacobian in torch.func.jacfwd(fn)(values)]


def by_dual_arrays(fn, values, direction):
    from torch.autograd import forward_ad

    with forward_ad.dual_level():
        pairs = [forward_ad.unpack_dual(y) for y in fn(forward_ad.make_dual(values, direction))]
    return [y.new_zeros(y.shape) if tangent is None else tangent for y, tangent in pairs]


def without_gradients(forward):
    def run(*arguments):
        import torch

        with torch.no_grad():  # which turns off only the backward mode
            return forward(*arguments)

    return run


def by_accumulator(fn, values, direction):
    import tensorflow as tf

    with tf.autodiff.ForwardAccumulator(values, direction) as accumulator:
        results = fn(values)
    return accumulator.jvp(results, unconnected_gradients="zero")


def by_accumulator_in_a_graph(fn, values, direction):
    import tensorflow as tf

    return tf.function(lambda *raws: by_accumulator(fn, *raws), autograph=False)(values, direction)


def by_accumulator_around_a_graph(fn, values, direction):
    import tensorflow as tf

    return by_accumulator(tf.function(fn, autograph=False), values, direction)


def by_accumulator_under_xla(fn, values, direction):
    import tensorflow as tf

    return tf.function(lambda *raws: by_accumulator(fn, *raws), autograph=False, jit_compile=True)(values, direction)


def by_jax(fn, values, direction):
    import jax

    return jax.jit(lambda *raws: jax.jvp(fn, raws[:1], raws[1:])[1], compiler_options=modes.QUICK_XLA)(
        values, direction
    )


WAYS = [
    pytest.param(modes.TORCH, by_torch_func, id="torch.func"),
    pytest.param(modes.TORCH, without_gradients(by_torch_func), id="torch.func-no_grad"),
    pytest.param(modes.TORCH, by_a_jacobian, id="jacfwd"),
    pytest.param(modes.TORCH, by_dual_arrays, id="forward_ad"),
    pytest.param(modes.TORCH, without_gradients(by_dual_arrays), id="forward_ad-no_grad"),
    *[pytest.param(mode, by_dual_arrays, id=mode.name, marks=pytest.mark.triton) for mode in modes.TRITON[:1]],
    pytest.param(modes.JAX_X64[0], by_jax, id="jax", marks=pytest.mark.jax),
    pytest.param(modes.TF, by_accumulator, id="tf", marks=[pytest.mark.tf, pytest.mark.slow]),
]
GRAPHS = [  # each takes long to trace
    pytest.param(modes.TF, forward, id=forward.__name__, marks=[pytest.mark.tf, pytest.mark.slow])
    for forward in (by_accumulator_in_a_graph, by_accumulator_around_a_graph, by_accumulator_under_xla)
]


def along(op, **options):
    """The op's first result, along the padded Dim and within packed rows."""

    def run(x, time, packing):
        results = [op(x, axis=time, **options), op(packing.pack(x), axis=packing, **options)]
        return [y[0] if isinstance(y, tuple) else y for y in results]

    return run


def scattered(mode):
    def run(x, time, _):
        return [rfx.scatter(x, indices=rfx.range_over_dim(time) // 2, indices_dim=time, out_dim=time, mode=mode)]

    return run


def windows(x, time, _):
    y, *dims = rfx.window(x, axis=time, size=2, padding=1, pad_value=rfx.reduce_sum(x, axis=time))
    return [y, rfx.overlap_add(y, dims=dims, out_dim=time, padding=1, mode="mean")]


def selections(x, time, _):
    mask = rfx.range_over_dim(time) % 2 == 0
    y, picks = rfx.masked_select(x, mask=mask, dims=[time], capacity=4)
    return [y, rfx.masked_scatter(y * 2, x, mask=mask, dims=[time], in_dim=picks)]


def products(x, time, _):
    other = rfx.replace_dim(x, in_dim=time, out_dim="other")[0]
    return [rfx.matmul(x, x, reduce=time), rfx.matmul(x, other, reduce=[])]


def shapes(x, time, _):
    both, pair = rfx.stack([x, x * x])
    merged, flat = rfx.merge_dims(both, dims=[time, pair])
    return [merged, rfx.split_dims(merged, axis=flat, dims=[time, pair]), *rfx.split(both, axis=pair, out_dims=[1, 1])]


def ends(x, time, _):
    value = rfx.reduce_sum(x, axis=time)
    longer, more = rfx.pad(x, axis=time, left=2, value=value)
    return [rfx.pad(longer, axis=more, right=1, mode="reflect")[0], rfx.shift_left(x, axis=time, pad_value=value)]


def back(x):
    return rfx.reverse_sequence(x, axis=x.dim("time"))


SMOOTH = {
    "arithmetic": lambda x, *_: [x + back(x), 1 - x, x * back(x), x / back(x), 2 / x, -x, x**2, 1.01**x],
    "broadcasts": lambda x, t, _: [x * rfx.last(x, axis=t), x - rfx.last(x, axis=t), x / rfx.last(x, axis=t)],
    "functions": lambda x, *_: [rfx.exp(x / 100), rfx.tanh(x), rfx.sigmoid(x), rfx.cast(x, "float64")],
    "roots": lambda x, *_: [rfx.log(x * x), rfx.sqrt(x * x), rfx.rsqrt(x * x)],
    "sum": along(rfx.reduce_sum),
    "mean": along(rfx.reduce_mean),
    "moments": lambda x, t, p: [*rfx.moments(x, axis=t), *rfx.moments(p.pack(x), axis=p)],
    "logsumexp": along(rfx.reduce_logsumexp),
    "softmax": along(rfx.softmax),
    "log_softmax": along(rfx.log_softmax),
    "cumsum": along(rfx.cumsum),
    "last": along(rfx.last),
    "reverse": along(rfx.reverse_sequence),
    "shift": along(rfx.shift_right, pad_value=1.0),
    "pack": lambda x, t, p: [p.pad(p.pack(x)), rfx.pack_padded(x, dims=[t, x.dims[0]], capacity=8)[0]],
    "gather": lambda x, t, _: [rfx.gather(x, indices=rfx.range_over_dim(t) // 2, axis=t)],
    "joins": lambda x, t, _: [rfx.concat((x, t), (x, t))[0], rfx.stack([x, x])[0], rfx.slice(x, axis=t, start=1)[0]],
    "pads": lambda x, t, _: [rfx.pad(x, axis=t, left=1, mode="replicate")[0], rfx.repeat(x, axis=t, repeats=2)[0]],
    **{f"scatter {mode}": scattered(mode) for mode in ("sum", "mean", "logsumexp", "first")},
    "shapes": shapes,
    "ends": ends,
    "from_attention_mask": lambda x, *_: [rfx.from_attention_mask(x.raw_tensor, VALID)],
    "from_list": lambda x, *_: [rfx.from_list([x.raw_tensor[0], x.raw_tensor[3, :2]])],
    "windows": windows,
    "selections": selections,
    "products": products,
    "apply": lambda x, *_: [rfx.apply(lambda rows: rows * rows, x)],
    "apply along": lambda x, t, _: [rfx.apply(lambda rows: rows * rows, x, in_dims=[t], out_dims=[t], pad_value=0)],
}
KINKED = {
    "extrema": lambda x, *_: [rfx.maximum(x, back(x)), rfx.minimum(x, back(x)), rfx.maximum(x, 3), rfx.minimum(3, x)],
    "clip": lambda x, *_: [rfx.clip_by_value(x, 0, 3), rfx.clip_by_value(x, 3, 3), rfx.clip_by_value(x, back(x))],
    "choices": lambda x, *_: [abs(x), abs(x - 3), rfx.where(x > 0, x, back(x)), x % 7, x // 7],
    "max": along(rfx.reduce_max),
    "min": along(rfx.reduce_min),
    "sort": along(rfx.sort),
    "top_k": along(rfx.top_k, k=2),
    **{f"scatter {mode}": scattered(mode) for mode in ("max", "min")},
}
APART = [[0.3, -1.2, 2.1, 0.9], [1.7], [], [-0.4, 0.6]]
EXTREME = [[300.0, -500.0, 299.0, -40.0], [-701.0], [], [3.1, -50.0]]
TIED = [[3.0, 3.0, 3.0, -1.0], [3.0], [], [-2.0, -2.0]]


def padded(rows):
    return np.array([row + [np.nan] * (4 - len(row)) for row in rows])


DIRECTION = np.where(VALID, modes.weights((4, 4)), np.nan)


def joined(cases):
    """The cases as one function of a raw array, and a name for each of its results once it has run."""
    names = []

    def run(raw):
        x = rfx.from_padded(raw, LENGTHS)
        packing = rfx.Packing(x.dims, capacity=8)
        found = [(name, y) for name, case in cases.items() for y in case(x, x.dims[1], packing)]
        names[:] = [name for name, _ in found]
        return [y.copy_masked(0).raw_tensor for _, y in found]

    return run, names


def by_differences(fn, values, step=1e-6):
    with np.errstate(all="ignore"):
        pairs = zip(fn(values + step * DIRECTION), fn(values - step * DIRECTION))
        return [np.where(above == below, 0, (above - below) / (2 * step)) for above, below in pairs]


def by_the_backward_pass(fn, values):
    import torch

    jacobians = torch.autograd.functional.jacobian(lambda raw: tuple(fn(raw)), torch.tensor(values))
    return [(jacobian.numpy() * np.nan_to_num(DIRECTION)).sum((-2, -1)) for jacobian in jacobians]


def assert_tangents(mode, forward, cases, rows, reference):
    (fn, names), values = joined(cases), padded(rows)
    wanted = reference(fn, values)
    with mode.active():
        found = [mode.numpy(raw) for raw in forward(fn, *mode.arrays([values, DIRECTION]))]
    triples = zip(names, found, wanted, strict=True)
    wrong = [f"{name}: {a.tolist()} for {b.tolist()}" for name, a, b in triples if not np.allclose(a, b, 1e-5, 1e-5)]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("mode, forward", WAYS)
@pytest.mark.parametrize("rows", [APART, EXTREME], ids=["apart", "extreme"])
@pytest.mark.again
def test_tangents_are_the_difference_quotients(mode, forward, rows):
    assert_tangents(mode, forward, SMOOTH | KINKED, rows, by_differences)


@pytest.mark.parametrize("mode, forward", WAYS)
def test_a_logit_of_minus_infinity_has_no_part_in_a_tangent(mode, forward):
    cases = {name: SMOOTH[name] for name in ("softmax", "logsumexp", "scatter logsumexp")}
    rows = [[1.0, -np.inf, -np.inf, 0.5], [-np.inf], [], [-np.inf, 2.0]]
    assert_tangents(mode, forward, cases, rows, by_differences)


@pytest.mark.parametrize("mode, forward", WAYS + GRAPHS)
@pytest.mark.again
def test_at_ties_tangents_agree_with_the_backward_pass(mode, forward):
    assert_tangents(mode, forward, SMOOTH | KINKED, TIED, by_the_backward_pass)


@pytest.mark.slow
def test_compiled_tangents_at_ties_and_near_one_hot():
    import torch

    def run(raw):
        x = rfx.from_padded(raw, lengths)
        time = x.dims[1]
        results = [rfx.softmax(x, axis=time), rfx.maximum(x, 3), rfx.clip_by_value(x, 0, 3)]
        return [y.copy_masked(0).raw_tensor for y in results]

    lengths, values, direction = modes.TORCH.arrays(
        [[2, 1], [[3.0, -50.0], [3.0, np.nan]], [[1.0, 0.0], [1.0, np.nan]]]
    )
    found = torch.compile(by_torch_func, fullgraph=True, backend="aot_eager")(run, values, direction)
    np.testing.assert_allclose(torch.stack(found), [[[0, 0]] * 2, [[1, 0]] * 2, [[1, 0]] * 2], atol=1e-12)
