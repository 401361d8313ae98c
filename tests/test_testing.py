import math
import subprocess
import sys

import numpy as np
import pytest

import rfx
from rfx._backends import backend_of
from rfx.testing import assert_backends_agree, assert_close, assert_padding_invariant
from tests.support import modes


@pytest.fixture
def on(backend):
    return lambda x: rfx.TensorDict(x=x).to(backend)["x"]


def ragged(rows=((1.0, -2.0, 3.0), (), (4.0,))):
    return rfx.from_list([list(row) for row in rows])


def nested():
    batch = rfx.Dim(2, name="batch")
    hyps = rfx.Dim(rfx.convert_to_tensor([2, 1], dims=[batch]), name="hyps")
    time = rfx.Dim(rfx.convert_to_tensor([[2, 0], [3, 0]], dims=[batch, hyps]), name="time")
    return rfx.convert_to_tensor(np.arange(12.0).reshape(2, 2, 3), dims=[batch, hyps, time])


def on_raw(function, keep=None):
    """A function of the raw array, which is where leaks come from."""
    return lambda x: rfx.convert_to_tensor(function(np.asarray(x.raw_tensor)), dims=x.dims[:keep])


def test_close_ignores_padding_capacity_axis_order_and_backend(on):
    wide = rfx.from_padded([[1, -2, 3, 9], [math.nan] * 4, [4.0, 9, 9, 9]], [3, 0, 1])
    assert_close(on(wide.copy_transpose(wide.dims[::-1])), ragged())
    assert_close({"a": [on(wide), wide.dim("time")]}, {"a": ([[1, -2, 3], [], [4]], ragged().dim("time"))})


def test_close_pairs_dims_by_name_and_the_rest_in_order():
    a, b = rfx.Dim(2, name="a"), rfx.Dim(2, name="b")
    raw = np.array([[1, 2], [3, 4]])
    assert_close(rfx.convert_to_tensor(raw, dims=[a, b]), rfx.convert_to_tensor(raw, dims=[a, rfx.Dim(2, name="c")]))
    with pytest.raises(AssertionError, match="at a 0, b 1: 2 and 3"):
        assert_close(rfx.convert_to_tensor(raw, dims=[a, b]), rfx.convert_to_tensor(raw, dims=[b, a]))


@pytest.mark.parametrize(
    "a, b, message",
    [
        (ragged(), [[1, -2, 3.01], [], [4]], "values differ at batch 0, time 2: 3.0 and 3.01"),
        (ragged(), [[1, -2, 3], [0], [4]], "lengths differ at batch 1: 0 and 1"),
        (ragged(), [[1, -2, 3], [], [math.nan]], "4.0 and nan"),
        (ragged(), [[1, -2, 3], [], [math.inf]], "4.0 and inf"),
        (ragged(), [[1, -2, 3], [], 4], r"\[4.0\] and 4"),
        (ragged(), rfx.cast(ragged(), "float32"), "dtypes differ: float64 and float32"),
        (ragged(), nested(), "Dims differ"),
        (nested(), [[[0, 1]], [[6, 7, 8]]], "lengths differ at batch 0: 2 and 1"),
        (rfx.from_list([[2**62]]), [[2**62 + 1]], "values differ"),
        ({"x": ragged()}, {"y": ragged()}, "keys differ"),
        ({"x": [ragged()]}, {"x": [ragged() + 1]}, r"values of \['x'\]\[0\] differ"),
        ([ragged()], [ragged()] * 2, "lengths differ: 1 and 2"),
        (np.array([1, 2]), [1, 3], "2 and 3"),
        (ragged(), None, "and None"),
    ],
)
def test_close_says_what_differs_and_where(a, b, message):
    with pytest.raises(AssertionError, match=message):
        assert_close(a, b)


def test_tolerance_follows_the_dtype_unless_given():
    x = ragged([[1.0, math.nan, -math.inf]])
    assert_close(rfx.cast(x, "float32"), x + 1e-6, check_dtype=False)
    assert_close(x, x + 1e-6, atol=1e-5)
    assert_close(x, [np.array([1.0, math.nan, -math.inf])])
    with pytest.raises(AssertionError):
        assert_close(x, x + 1e-6)


@pytest.mark.tf
def test_backends_agree_runs_each_backend_and_keeps_host_dims():
    x, seen = ragged(), []

    def fn(y):
        seen.append(type(y.raw_tensor).__module__.split(".")[0])
        return rfx.masked_select(y, mask=y > 0, dims=[x.dim("time")])

    assert_backends_agree(fn, x)
    assert seen == ["numpy", "torch", "tensorflow"]


@pytest.mark.jax
def test_jax_joins_the_default_backends_for_its_own_inputs_or_as_the_only_framework(monkeypatch):
    def seen(x, *installed):
        monkeypatch.setattr("importlib.util.find_spec", lambda name: name in ("numpy", "jax", *installed))
        names = []
        assert_backends_agree(lambda x: names.append(x._backend.name) or x, x)
        return names

    on_jax = ragged().to("jax")
    ragged().to("torch")  # it is imported with the real find_spec
    assert seen(on_jax, "torch") == ["numpy", "torch", "jax"] and seen(ragged()) == ["numpy", "jax"]
    assert seen(ragged(), "torch") == ["numpy", "torch"]


@pytest.mark.tf
def test_backends_agree_starts_from_any_backend(on):
    x = on(nested())
    assert_backends_agree(lambda x, axis: rfx.reduce_max(x, axis=axis), [x, x.dim("time")])


def test_backends_agree_catches_a_promotion_that_differs():
    with pytest.raises(AssertionError, match="numpy and torch disagree: the dtypes differ: float64 and float32"):
        assert_backends_agree(
            lambda x: rfx.convert_to_tensor(x.raw_tensor + 0.5, dims=x.dims),
            rfx.from_list([[1, 2], [3]]),
            backends=["numpy", "torch"],
        )


@pytest.mark.tf
@pytest.mark.parametrize("check", [assert_backends_agree, assert_padding_invariant])
def test_inputs_are_spread_by_position_or_keyword_or_passed_whole(check):
    x = ragged()
    check(lambda a, b, scale: a + b * scale, (x, -x, 2))
    check(lambda b, a: a + b, {"a": x, "b": -x})
    check(lambda b, a: a + b, rfx.TensorDict(a=x, b=-x))
    check(lambda data: data["a"] + data["b"] * data.meta["scale"], rfx.TensorDict(a=x, b=-x, meta={"scale": 2}))


@pytest.mark.parametrize("x", [ragged(), nested(), rfx.from_list([[1, 2], [3]]), ragged() > 0])
def test_rfx_ops_are_padding_invariant(on, x):
    def fn(x):
        time = x.dim("time")
        return {
            "mean": rfx.reduce_mean(x, axis=time),
            "total": rfx.reduce_sum(x, axis=x.dims),
            "kept": rfx.masked_select(x, mask=x > 0, dims=[time]),
            "packed": rfx.pack_padded(x, dims=x.dims),
        }

    assert_padding_invariant(fn, on(x))


@pytest.mark.parametrize(
    "leaky, x",
    [
        (on_raw(lambda raw: raw.sum(1), 1), ragged()),
        (on_raw(lambda raw: (raw > 0).sum(1), 1), ragged()),
        (on_raw(lambda raw: (raw < 0).sum(1), 1), ragged()),
        (on_raw(lambda raw: raw[:, -1], 1), ragged([[1.0, 2.0], [3.0, 4.0]])),
        (on_raw(lambda raw: raw.any(1), 1), ragged() > 0),
        (on_raw(lambda raw: raw.sum(1), 1), rfx.from_list([[1, 2], [3]])),
        (on_raw(lambda raw: raw.sum(), 0), ragged()),
        (lambda x: rfx.reduce_sum(x, axis=x.dim("time")) / x.dim("time").get_dim_value(), ragged()),
        (lambda x: on_raw(lambda raw: raw.sum(1), 1)(x.dim("time").dyn_size_ext), nested()),
    ],
)
def test_a_leak_from_padding_is_caught(on, leaky, x):
    with np.errstate(all="ignore"), pytest.raises(AssertionError, match="padding leaks"):
        assert_padding_invariant(leaky, on(x))


def test_an_index_read_from_padding_is_caught():
    with pytest.raises(AssertionError, match="fn fails with more padding.*IndexError"):
        assert_padding_invariant(on_raw(lambda raw: np.arange(5.0)[raw]), rfx.from_list([[1, 2], [3]]))


def previous_packed_row(x):
    packing = rfx.Packing(x.dims)
    return packing.pad(rfx.shift_right(packing.pack(x), axis=packing.dim, pad_value=0))


@pytest.mark.parametrize(
    "leaky, sequence", [(previous_packed_row, 2), (lambda x: x - rfx.reduce_mean(x, axis=x.dims), 0)]
)
def test_a_leak_between_sequences_is_caught(on, leaky, sequence):
    with pytest.raises(AssertionError, match=f"sequence {sequence} depends on the rest of the batch"):
        assert_padding_invariant(leaky, on(ragged()))


def test_the_batch_is_found_in_any_axis_and_under_any_name():
    rows = rfx.Dim(2)
    time = rfx.Dim(rfx.convert_to_tensor([2, 1], dims=[rows]), name="time")
    x = rfx.convert_to_tensor([[1.0, 5.0], [2.0, 0.0]], dims=[time, rows])
    assert_padding_invariant(lambda x, time: rfx.softmax(x, axis=time), [x, time])
    with pytest.raises(AssertionError, match="sequence 0 depends"):
        assert_padding_invariant(lambda x: rfx.softmax(x, axis=x.dims), x)


def test_a_check_that_could_not_fail_is_refused():
    plain = rfx.convert_to_tensor([1.0, 2.0], dims=[rfx.Dim(2, name="rows")])
    with pytest.raises(ValueError, match="Pass it as batch"):
        assert_padding_invariant(abs, plain)
    assert_padding_invariant(abs, plain, batch=plain.dim("rows"))
    with pytest.raises(ValueError, match="outermost"):
        assert_padding_invariant(abs, nested(), batch=plain.dim("rows"))
    with pytest.raises(TypeError, match="hold no rfx.Tensor"):
        assert_padding_invariant(abs, [np.zeros(2)])
    with pytest.raises(TypeError, match="returned None"):
        assert_backends_agree(lambda x: None, ragged())
    with pytest.raises(TypeError, match="raw array"):
        assert_padding_invariant(lambda x: x.raw_tensor, ragged())
    with pytest.raises(ValueError, match="at least two"):
        assert_backends_agree(abs, ragged(), backends=["torch"])


def test_importing_loads_no_framework():
    code = "import sys, rfx.testing; sys.exit(len({'torch', 'tensorflow', 'jax'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_runs_alone_can_be_skipped():
    def centred(x):
        return x - rfx.reduce_mean(x, axis=x.dims)

    assert_padding_invariant(centred, ragged(), alone=False)
    with pytest.raises(AssertionError, match="padding leaks"):
        assert_padding_invariant(on_raw(lambda raw: raw.sum(1), 1), ragged(), alone=False)
    with pytest.raises(ValueError, match="no padding"):
        assert_padding_invariant(abs, rfx.convert_to_tensor([1.0], dims=[rfx.Dim(1, name="batch")]), alone=False)


# Gradients

FRAMEWORKS = [pytest.param(name, marks=modes.marks(name)) for name in ("torch", "tf", "jax")]
each_framework = pytest.mark.parametrize("backend", FRAMEWORKS)


def like(x, raw):
    return rfx.convert_to_tensor(raw, dims=x.dims)


def only_gradient(x):
    """Zero, with the gradient of x."""
    return x - like(x, backend_of(x.raw_tensor).stop_gradient(x.raw_tensor))


@pytest.fixture
def weight(backend):
    raw = rfx.convert_to_tensor(1.5, dtype="float32").to(backend).raw_tensor
    return raw.requires_grad_() if backend == "torch" else raw


@pytest.mark.parametrize("backend", [*FRAMEWORKS[:2], pytest.param("jax", marks=[pytest.mark.jax, pytest.mark.slow])])
def test_rfx_ops_pass_with_their_gradients(on, weight):
    def fn(x, same, shared, weight):
        y = rfx.softmax(x * same * shared * rfx.convert_to_tensor(weight), axis=x.dim("time"))
        return {
            "y": y,
            "best": rfx.reduce_max(x, axis=x.dim("time")),
            "loss": rfx.reduce_mean(y, axis=y.dims).raw_tensor,
        }

    x = on(rfx.cast(ragged(), "float32"))
    assert_padding_invariant(fn, [x, x, on(rfx.convert_to_tensor(0.25, dtype="float32")), weight], weights=[weight])
    assert getattr(weight, "grad", None) is None


@each_framework
@pytest.mark.parametrize(
    "fn, message",
    [
        (lambda x, w: like(x, x.raw_tensor * w).copy_masked(0), r"gradient of weights\['w'\] is not finite with more"),
        (lambda x, w: like(x, x.raw_tensor * x.raw_tensor) * w, r"padding of inputs\[0\] gets the gradient nan at"),
        (lambda x, w: x * w + only_gradient(x) * x.dim("time").get_dim_value(), "padding leaks into the gradients"),
        (lambda x, w: x * w + only_gradient(rfx.reduce_sum(x, axis=x.dims)), "of sequence 0 depend on the rest"),
        (
            lambda x, w: x + only_gradient(rfx.convert_to_tensor(w)) * x.dim("batch").get_dim_value(),
            r"not the sum of those of each sequence alone.* of weights\['w'\] differ",
        ),
    ],
)
def test_a_fault_that_only_gradients_show_is_caught(on, weight, fn, message):
    inputs = [on(rfx.cast(ragged(), "float32")), weight]
    assert_padding_invariant(fn, inputs)
    with pytest.raises(AssertionError, match=message):
        assert_padding_invariant(fn, inputs, weights={"w": weight})


def test_weights_may_be_a_torch_module_with_sparse_and_frozen_parts():
    import torch

    model = torch.nn.Sequential(torch.nn.Embedding(5, 2, sparse=True), torch.nn.Linear(2, 2))
    model[1].bias.requires_grad_(False)
    ids = rfx.from_list([torch.tensor([1, 2, 2]), torch.tensor([4])])
    for weights in (model, model.parameters()):
        with torch.no_grad():
            assert_padding_invariant(lambda x: rfx.apply(model, x, out_dims=[rfx.Dim(2)]), ids, weights=weights)


@pytest.mark.tf
def test_weights_may_be_a_keras_layer_that_is_not_built_yet():
    import keras

    layer, x = keras.layers.Dense(2), rfx.from_padded(modes.TF.array(np.ones((2, 3, 2), np.float32)), [3, 1])
    assert_padding_invariant(lambda x: rfx.apply(layer, x, in_dims=x.dims[2], out_dims=x.dims[2]), x, weights=layer)
    with pytest.raises(AssertionError, match=r"kernel\) is not finite"):
        assert_padding_invariant(lambda x: like(x, layer(x.raw_tensor)), x, weights=layer)


@pytest.mark.tf
def test_backends_agree_on_gradients_or_are_caught():
    def tie(x):  # torch shares the gradient of a tie, and TensorFlow does not
        return like(x, backend_of(x.raw_tensor).elementwise("maximum", x.raw_tensor, 1.0))

    assert_backends_agree(lambda x: rfx.maximum(x, 1.0), ragged(), gradients=True)
    assert_backends_agree(tie, ragged())
    with pytest.raises(AssertionError, match="gradients of torch and tf disagree.* at batch 0, time 0"):
        assert_backends_agree(tie, ragged(), gradients=True)


@each_framework
def test_a_check_of_gradients_that_could_not_fail_is_refused(on, weight):
    x = on(ragged())
    with pytest.raises(ValueError, match="no gradient reaches the inputs"):
        assert_padding_invariant(lambda x: x > 0, x, gradients=True)
    with pytest.raises(ValueError, match="no gradient reaches the weights"):
        assert_padding_invariant(lambda x, w: x, [x, weight], weights=weight)
    with pytest.raises(ValueError, match="holds no float array"):
        assert_padding_invariant(abs, x, weights=[])
    with pytest.raises(TypeError, match=r"weights\[0\] is a str"):
        assert_padding_invariant(abs, x, weights=["layer"])
    with pytest.raises(ValueError, match="gradients need float Tensors"):
        assert_padding_invariant(abs, ragged(), gradients=True)
    with pytest.raises(ValueError, match="no gradients to compare"):
        assert_backends_agree(abs, x, backends=["numpy", "torch"], gradients=True)


def test_a_function_that_draws_numbers_is_not_said_to_leak():
    random = np.random.default_rng(0)
    with pytest.raises(AssertionError, match="two results for the same inputs. Turn dropout off"):
        assert_padding_invariant(lambda x: x * random.random(), rfx.from_list([[1.0, 2.0], [3.0]]))
