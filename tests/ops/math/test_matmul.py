import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import rfx
from rfx._engines.portable import products
from tests.support import modes, oracle
from tests.support.oracle import check, closure, minus, positions
from tests.support.strategies import in_every_mode


@pytest.fixture
def in_runs():
    """Even the smallest products leave out their padding. Gives the mock that does it."""
    with (
        mock.patch.object(products, "_WORTH_A_RUN", 1e-9),
        mock.patch.object(products, "by_runs", wraps=products.by_runs) as by_runs,
    ):
        yield by_runs


@in_every_mode
def test_matmul_sums_the_products_of_valid_values(mode, draw):
    with mock.patch.object(products, "_WORTH_A_RUN", draw.one_of([1e-9, products._WORTH_A_RUN])):
        check_against_loops(mode, draw)


def check_against_loops(mode, draw):
    axes = draw.axes()
    inner = draw.removable(axes) if draw.flag() else axes[-1:]
    a, b = [draw.ref(draw.closed_subset(axes, inner)) for _ in range(2)]
    rows, columns = minus(a.axes, b.axes), minus(b.axes, a.axes)
    order = minus(a.axes, rows + inner) + rows + columns
    assert set(closure(order)) == set(order)
    check(
        mode,
        lambda d, a, b: rfx.matmul(a, b, reduce=d(inner)).copy_masked(0),
        lambda a, b: oracle.ref(order, "float64", lambda at: sum([a(p) * b(p) for p in positions(inner, at)], 0.0)),
        a,
        b,
        exact=False,
    )


@pytest.mark.parametrize(
    "a, b, dtype",
    [
        ("bool", "bool", "int64"),
        ("int8", "uint8", "int64"),
        ("uint64", "uint32", "uint64"),
        ("int64", "float16", "float16"),
    ]
    + [(name, name, name) for name in ("bfloat16", "float8_e4m3fn", "complex64")],
)
def test_the_operands_are_promoted(array, a, b, dtype):
    n = rfx.Dim(3, name="n")
    y = rfx.matmul(oracle.vector(array, [1, 1, 0], a, n), oracle.vector(array, [1, 1, 1], b, n), reduce=n)
    assert y.to_list() == 2 and oracle.holds(y, array, dtype)


def test_a_sum_of_small_integers_does_not_wrap_around(array):
    x = rfx.from_padded(array(np.full((1, 300), 16, np.uint8)), [300])
    assert rfx.matmul(x, x, reduce=x.dim("time")).to_list() == [76800]


def test_under_autocast_the_product_is_narrowed_as_torchs_own():
    x = rfx.from_padded(torch.ones(2, 3), [3, 1])
    with torch.autocast("cpu", torch.bfloat16):
        y = rfx.matmul(x, x, reduce=x.dim("time"))
    assert (y.dtype, y.raw_tensor.dtype, y.to_list()) == ("bfloat16", torch.bfloat16, [3, 1])


def attention(q, k, v, queries, keys):
    """Over [batch, time, head, feature], and with the heads first."""
    q, k = rfx.from_padded(q, queries), rfx.from_padded(k, keys)
    batch, _, head, feature = q.dims
    key = rfx.Dim(rfx.convert_to_tensor(keys, dims=[batch]), name="key", capacity=k.dims[1].capacity)
    k, v = [rfx.convert_to_tensor(raw, dims=[batch, key, head, feature]) for raw in (k.raw_tensor, v)]
    scores = rfx.matmul(q, k, reduce=feature)
    pooled = rfx.matmul(q, q.copy_transpose([head, *q.dims[:2], feature]), reduce=[q.dims[1], feature])
    return [y.copy_masked(0).raw_tensor for y in (scores, rfx.matmul(scores, v, reduce=key), pooled)]


def heads(queries=(5, 0, 3, 2), keys=(2, 4, 0, 3)):
    random, arrays = np.random.default_rng(0), []
    for lengths in (queries, keys, keys):
        arrays.append(random.normal(size=(len(lengths), max(lengths) + 1, 2, 3)))
        arrays[-1][np.arange(max(lengths) + 1) >= np.array(lengths)[:, None]] = np.nan
    return [*arrays, np.array(queries), np.array(keys)]


def test_products_that_leave_out_the_padding_give_what_masked_ones_do(in_runs):
    with mock.patch.object(products, "_WORTH_A_RUN", np.inf):
        results, gradients = modes.TORCH.run_with_gradients(attention, heads())
    assert not in_runs.called
    found = [*modes.NUMPY.run(attention, heads()), *sum(modes.TORCH.run_with_gradients(attention, heads()), [])]
    for got, wanted in zip(found, results + results + gradients, strict=True):
        np.testing.assert_allclose(got, wanted, 1e-12, 1e-12, equal_nan=False)
    assert in_runs.call_count == 3 + 3 * 3


def test_such_products_have_gradients_of_the_second_order_and_in_batches(in_runs):
    *arrays, queries, keys = heads((2, 0), (1, 2))
    raws = [torch.tensor(np.nan_to_num(array), requires_grad=True) for array in arrays]

    def run(*raws):
        return tuple(attention(*raws, queries, keys))

    assert torch.autograd.gradcheck(run, raws, fast_mode=True, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run, raws, fast_mode=True) and in_runs.called


def test_such_a_product_drops_the_gradient_of_its_padding_and_yields_to_autocast(in_runs):
    raw = torch.tensor([[1.0, np.nan], [2.0, 3.0]], requires_grad=True)
    x = rfx.from_padded(raw, [1, 2])
    other = rfx.replace_dim(x, in_dim=x.dims[1], out_dim="other")[0]
    rfx.matmul(x, other, reduce=[]).raw_tensor.backward(torch.tensor([[[1, np.nan], [np.nan] * 2], [[1, 1], [1, 1]]]))
    assert raw.grad.tolist() == [[2, 0], [10, 10]] and in_runs.called
    with torch.autocast("cpu", torch.bfloat16):
        assert rfx.matmul(x, other, reduce=[]).dtype == "bfloat16"


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_checkpoint_finds_the_same_operands_whichever_pass_is_watched(in_runs, watched):
    def run(*raws):
        with FlopCounterMode(display=False) if watched == "forward" else contextlib.nullcontext():
            results = checkpoint(attention, *raws, use_reentrant=False)
        with FlopCounterMode(display=False) if watched == "backward" else contextlib.nullcontext():
            return torch.autograd.grad(sum(y.sum() for y in results), raws[:3])

    raws = [torch.tensor(array, requires_grad=array.ndim > 1) for array in heads()]
    torch.testing.assert_close(run(*raws), torch.autograd.grad(sum(y.sum() for y in attention(*raws)), raws[:3]))


def test_only_products_with_much_padding_are_cut_into_runs():
    def in_runs(shape, length):
        x = rfx.from_padded(np.ones(shape, np.float32), [length] * shape[0])
        with mock.patch.object(products, "by_runs", wraps=products.by_runs) as by_runs:
            rfx.matmul(x, rfx.replace_dim(x, in_dim=x.dims[1], out_dim="key")[0], reduce=x.dims[2])
        return by_runs.called

    assert [in_runs((2, 256, 64), 100), in_runs((2, 256, 64), 256), in_runs((500, 16, 64), 4)] == [True, False, False]


def test_bad_arguments_are_refused(array):
    x = rfx.from_padded(array(np.ones((2, 3))), [3, 2])
    batch, time = x.dims
    with pytest.raises(ValueError, match="matmul: b has the Dims .* but not"):
        rfx.matmul(x, rfx.reduce_sum(x, axis=time), reduce=time)
    with pytest.raises(ValueError, match="matmul: the sizes of .* depend on"):
        rfx.matmul(x, x, reduce=batch)
