"""attention against a formula on each sequence alone, which NumPy evaluates and differences."""

import itertools
import re
from unittest import mock

import numpy as np
import pytest

import rfx
from tests.support import modes

QUERIES, KEYS = np.array([4, 0, 2, 2, 3]), np.array([2, 3, 0, 1, 5])
HEADS, GROUP, FEATURE, VALUE = [rfx.Dim(n, name=name) for n, name in [(2, "h"), (2, "g"), (3, "f"), (2, "e")]]
EAGER_JAX = pytest.param(modes.JAX, id="jax", marks=[pytest.mark.jax, pytest.mark.again])  # it compiles each op
EACH = pytest.mark.parametrize("mode", [*modes.params([*modes.MODES, modes.JAX_JIT]), EAGER_JAX])


def _alone(q, k, v, bias, causal=False, window=None, scale=3**-0.5):
    """``[T, h, g, f]``, ``[S, h, f]``, ``[S, e]`` and ``[h, T, S]``."""
    behind = np.subtract.outer(np.arange(len(q)), np.arange(len(k)))
    seen = ((behind >= 0) | (not causal)) & (abs(behind) < (window or 99))
    weights = np.exp(np.einsum("thgf,shf->hgts", q, k) * scale + bias[:, None]) * seen
    return np.einsum("hgts,se->thge", weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300), v)


def _expected(arrays, lengths, has_bias, options):
    q, k, v, bias = arrays
    result = np.zeros((*q.shape[:4], 2))
    for b, (n, m) in enumerate(zip(*lengths)):
        own = bias[b, :, :n, :m] if has_bias else np.zeros((2, n, m))
        result[b, :n] = _alone(q[b, :n], k[b, :m], v[b, :m], own, **options)
    return result


def _arrays(lengths):
    random, (rows, columns) = np.random.default_rng(0), [np.arange(6) < own[:, None] for own in lengths]
    bias = random.normal(size=(5, 2, 6, 6))
    bias[0, 0, 1], bias[4, 1, :, 0] = -np.inf, -np.inf
    shapes = [(rows[..., None, None, None], (2, 2, 3)), (columns[..., None, None], (2, 3)), (columns[..., None], (2,))]
    arrays = [np.where(valid, random.normal(size=(5, 6, *row)), np.nan) for valid, row in shapes]
    return [*arrays, np.where(rows[:, None, :, None] & columns[:, None, None], bias, np.nan)]


def _check(mode, *, cross=False, packed=(False, False), has_bias=False, **options):
    lengths = QUERIES, KEYS if cross else QUERIES

    def run(q, k, v, bias, *sizes):
        batch, time = rfx.from_padded(q, sizes[0]).dims[:2]
        keys = rfx.from_padded(k, sizes[1], batch=batch, time_name="keys").dims[1]
        bias = rfx.convert_to_tensor(bias, dims=[batch, HEADS, time, keys]) if has_bias else None
        axes = [time, keys if cross else time]
        q = rfx.convert_to_tensor(q, dims=[batch, time, HEADS, GROUP, FEATURE])
        k = rfx.convert_to_tensor(k, dims=[batch, axes[1], HEADS, FEATURE])
        v = rfx.convert_to_tensor(v, dims=[batch, axes[1], VALUE])
        axes = [rfx.Packing([batch, axis], capacity=13) if flag else axis for axis, flag in zip(axes, packed)]
        axes[1] = axes[1] if cross else axes[0]
        q, k, v = [
            axis.pack(x, pad_value=np.nan) if isinstance(axis, rfx.Packing) else x
            for x, axis in zip((q, k, v), (*axes, axes[1]))
        ]
        q = q.copy_transpose(q.dims[::-1])
        y = rfx.attention(
            q, k, v, axis=axes[0], feature=FEATURE, kv_axis=axes[1] if cross else None, bias=bias, **options
        )
        assert y.dims == (VALUE, *q.dims[1:])
        return [(axes[0].pad(y) if packed[0] else y).to_raw(batch, time, HEADS, GROUP, VALUE)]

    arrays = _arrays(lengths)
    inputs = [*[array.astype(np.float32) for array in arrays], *lengths]
    if not mode.differentiable:
        np.testing.assert_allclose(mode.run(run, inputs)[0], _expected(arrays, lengths, has_bias, options), 1e-4, 1e-5)
        return
    if not has_bias:  # so that every float input has a gradient
        inputs[3] = np.zeros(1, np.int32)
    [found], gradients = mode.run_with_gradients(run, inputs)
    np.testing.assert_allclose(found, _expected(arrays, lengths, has_bias, options), 1e-4, 1e-5)
    for number, gradient in enumerate(gradients):
        direction = np.random.default_rng(number).normal(size=gradient.shape)
        moved = [
            [a + sign * direction * (i == number) if i == number else a for i, a in enumerate(arrays)]
            for sign in (1e-6, -1e-6)
        ]
        above, below = [
            (_expected(one, lengths, has_bias, options) * modes.weights(found.shape)).sum() for one in moved
        ]
        assert not gradient[np.isnan(arrays[number])].any()
        assert (gradient * direction).sum() == pytest.approx((above - below) / 2e-6, rel=1e-3, abs=1e-4)


CASES = {
    "plain": {},
    "causal, packed": {"causal": True, "packed": (True, True)},
    "cross, window": {"cross": True, "window": 2, "packed": (False, True), "scale": 0.3},
    "bias, causal": {"has_bias": True, "causal": True},
}


@EACH
@pytest.mark.parametrize("case", CASES)
def test_each_sequence_gets_what_it_would_alone(mode, case):
    _check(mode, **CASES[case])


@pytest.mark.parametrize("mode", modes.params([modes.NUMPY, modes.TORCH, modes.TF]))
@pytest.mark.parametrize("worth_a_run", [0, 2**60], ids=["by sequence", "padded"])
def test_all_options_together(mode, worth_a_run):
    flags = itertools.product([False, True], repeat=4)
    with mock.patch("rfx._ops.attention.packed._WORTH_A_RUN", worth_a_run):
        for (cross, first, second, has_bias), window in zip(flags, itertools.cycle([None, 1, 2])):
            for causal in [False] if cross else [False, True]:
                options = {"causal": causal, "window": window, "packed": (first, second if cross else first)}
                _check(mode, cross=cross, has_bias=has_bias, **options)


@pytest.mark.parametrize("mode", modes.params([modes.NUMPY, modes.TORCH, modes.TF]))
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"cross": True}], ids=str)
def test_a_window_is_computed_in_bands_of_queries(mode, options):
    with mock.patch.multiple("rfx._ops.attention.packed", _WORTH_A_RUN=0, _BAND=2):
        _check(mode, window=2, **options)


def test_a_window_takes_no_memory_for_all_pairs_of_one_long_sequence():
    from benchmarks.growth import peak

    packing = rfx.Packing.from_cu_seqlens([0, 4000])
    x = rfx.convert_to_tensor(np.ones((4000, 2), np.float32), dims=[packing.dim, rfx.Dim(2)])
    assert peak(lambda: rfx.attention(x, x, x, axis=packing, feature=x.dims[1], window=8))[1] < 4000**2 / 4


def _means(x, **options):
    """Attention with equal scores."""
    return rfx.attention(x * 0, x, x, feature=x.feature_dim, **options)


def test_a_packing_with_holes_counts_positions_among_its_rows(array):
    x = rfx.from_padded(array([[[1.0], [50.0], [3.0], [8.0]], [[50.0], [50.0], [4.0], [6.0]]]), [4, 4])
    packing = rfx.Packing(x.dims[:2], mask=rfx.reduce_all(x < 50, axis=x.feature_dim))
    y = _means(packing.pack(x), axis=packing, causal=True, window=2)
    assert y.dims[0] is packing.dim and y.to_list() == [[1.0], [2.0], [5.5], [4.0], [5.0]]


def test_a_bias_over_the_one_axis_is_for_the_keys(array):
    x = rfx.from_padded(array([[[1.0], [3.0], [8.0]], [[4.0], [6.0], [np.nan]]]), [3, 2])
    time, packing = x.dim("time"), rfx.Packing(x.dims[:2])
    bias = rfx.where(rfx.range_over_dim(time) == 1, -np.inf, 0.0)
    assert _means(x, axis=time, bias=bias).to_list() == [[[4.5]] * 3, [[4.0]] * 2]
    assert _means(packing.pack(x), axis=packing, bias=packing.pack(bias)).to_list() == [[4.5]] * 3 + [[4.0]] * 2


@pytest.mark.parametrize("worth_a_run", [0, 2**60])
def test_each_hypothesis_of_a_ragged_beam_reads_its_own_utterance(array, worth_a_run):
    memory = rfx.from_padded(array([[[1.0], [3.0]], [[7.0], [np.nan]]]), [2, 1], time_name="frames")
    q = rfx.from_list([[[[0.0], [0.0]], [[0.0]]], [[[0.0]]]], batch=memory.dim("batch"))
    with mock.patch("rfx._ops.attention.packed._WORTH_A_RUN", worth_a_run):
        y = rfx.attention(q, memory, memory, axis=q.dim("time2"), feature=q.dims[3], kv_axis=memory.dim("frames"))
    assert y.to_list() == [[[[2.0], [2.0]], [[2.0]]], [[[7.0]]]]


@pytest.mark.parametrize("count, width", [(0, 3), (2, 0), (2, 3)])
def test_a_batch_without_frames(array, count, width):
    x = rfx.from_padded(array(np.full((count, width, 2), np.nan)), np.zeros(count, int))
    for options in ({}, {"causal": True}, {"window": 2}):
        y = _means(x, axis=x.dim("time"), **options)
        assert y.shape == x.shape and not np.asarray(y.raw_tensor).any()


def test_packed_rows_take_no_memory_for_all_their_pairs():
    from benchmarks.growth import peak

    packing = rfx.Packing.from_cu_seqlens([0, *np.cumsum([200, *[2] * 1900])], capacity=4000)
    x = rfx.convert_to_tensor(np.ones((4000, 2), np.float32), dims=[packing.dim, rfx.Dim(2)])
    assert peak(lambda: rfx.attention(x, x, x, axis=packing, feature=x.dims[1]))[1] < 4000**2 / 8


def test_dropout_keeps_the_mean_or_is_refused(backend, array):
    x = rfx.from_padded(array(np.ones((2, 400, 1), np.float32)), [400, 300])
    if backend == "numpy":
        with pytest.raises(ValueError, match="numpy has no global generator"):
            _means(x, axis=x.dim("time"), dropout=0.5)
        return
    values = np.concatenate(_means(x, axis=x.dim("time"), dropout=0.5).to_list())
    assert abs(values.mean() - 1) < 0.02 and 0.02 < values.std() < 0.1
    assert not np.concatenate(_means(x, axis=x.dim("time"), dropout=1).to_list()).any()


@pytest.mark.parametrize("scale", [0, -1])
def test_a_causal_mask_holds_at_any_scale(array, scale):
    x = rfx.from_padded(array(np.array([[[1], [2]], [[5], [9]]], np.float32)), [2, 1])
    y = rfx.attention(x, x, x, axis=x.dims[1], feature=x.dims[2], causal=True, scale=scale)
    second = np.average([1, 2], weights=np.exp(np.array([2, 4]) * scale))
    np.testing.assert_allclose(np.concatenate(y.to_list())[:, 0], [1, second, 5], rtol=1e-6)


def test_narrow_floats_and_integers(array):
    x = rfx.from_padded(array(np.array([[[1], [2]], [[5], [9]]])), [2, 1])
    for dtype, result in [("int64", "float32"), ("float16", "float16"), ("bfloat16", "bfloat16")]:
        y = _means(rfx.cast(x, dtype), axis=x.dim("time"))
        assert (y.dtype, y.to_list()) == (result, [[[1.5], [1.5]], [[5.0]]])


def test_mistakes_are_named():
    x = rfx.from_padded(np.ones((2, 3, 4)), [3, 1])
    (batch, time, feature), other = x.dims, rfx.from_padded(np.ones((2, 3, 4)), [2, 2], batch=x.dims[0], time_name="u")
    shorter = rfx.convert_to_tensor(np.ones((2, 3, 3)), dims=[batch, time, other.dim("u")])
    heads = rfx.stack([x, x], name="heads")[0]
    for error, named, keys, options in [
        (ValueError, "causal needs one axis", other, {"kv_axis": other.dim("u"), "causal": True}),
        (ValueError, "pass its axis as kv_axis", other, {}),
        (ValueError, "Every Dim of k but its axis", heads, {}),
        (ValueError, "window is 0", x, {"window": 0}),
        (ValueError, "dropout is 2", x, {"dropout": 2}),
        (ValueError, "stands for the keys", x, {"bias": shorter}),
        (TypeError, "bias must hold floats", x, {"bias": rfx.sequence_mask(time)}),
        (TypeError, "multiply q by it", x, {"scale": x}),
        (TypeError, "k must be an rfx.Tensor", x.raw_tensor, {}),
    ]:
        with pytest.raises(error, match=re.escape(named)):
            rfx.attention(x, keys, keys, axis=time, feature=feature, **options)


@pytest.mark.triton
@pytest.mark.parametrize("options", [{"causal": True, "window": 2}, {"cross": True, "packed": (True, False)}])
def test_a_device_with_a_kernel_for_packed_rows_uses_that(options):
    """The stand-in leaves NaN wherever torch's kernel leaves memory unwritten."""
    import torch

    from rfx_torch._backend import attention

    class Unwritten(torch.autograd.Function):
        forward = staticmethod(lambda ctx, rows, used: setattr(ctx, "used", used) or rows.clone())
        backward = staticmethod(
            lambda ctx, g: (g.where(torch.arange(len(g))[:, None, None] < ctx.used, torch.nan), None)
        )

    def varlen_attn(q, k, v, first, second, longest, most_keys, *, scale, window_size, enable_gqa):
        calls.append(window_size)
        assert (
            enable_gqa
            and first.dtype == torch.int32
            and longest >= first.diff().max()
            and most_keys >= second.diff().max()
        )
        q, k, v = Unwritten.apply(q, first[-1]), Unwritten.apply(k, second[-1]), Unwritten.apply(v, second[-1])
        parts = []
        for (a, b), (c, d) in zip(itertools.pairwise(first.tolist()), itertools.pairwise(second.tolist())):
            behind = torch.arange(b - a)[:, None] - torch.arange(d - c)
            seen = ((behind <= window_size[0]) | (window_size[0] < 0)) & (
                (-behind <= window_size[1]) | (window_size[1] < 0)
            )
            heads = [
                x.transpose(0, 1) for x in (q[a:b], k[c:d].repeat_interleave(2, 1), v[c:d].repeat_interleave(2, 1))
            ]
            weights = (heads[0] @ heads[1].mT * scale).where(seen, -torch.inf).softmax(2)
            parts.append((weights @ heads[2]).transpose(0, 1))
        return torch.cat([*parts, torch.full((len(q) - first[-1], 4, 2), torch.nan)])

    calls = []
    with mock.patch.object(attention, "varlen_attn", varlen_attn, create=True):
        with mock.patch("rfx._ops.attention.op._has_a_kernel", lambda *_: True):
            _check(modes.TRITON[0], **{"packed": (True, True), **options})
    assert calls == [(-1, -1) if "cross" in options else (1, 0)]
