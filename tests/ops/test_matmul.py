import numpy as np
import pytest
import torch

import rfx
from tests import oracle
from tests.oracle import check, closure, minus, positions
from tests.strategies import in_every_mode


@in_every_mode
def test_matmul_sums_the_products_of_valid_values(mode, draw):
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


def test_bad_arguments_are_refused(array):
    x = rfx.from_padded(array(np.ones((2, 3))), [3, 2])
    batch, time = x.dims
    with pytest.raises(ValueError, match="matmul: b has the Dims .* but not"):
        rfx.matmul(x, rfx.reduce_sum(x, axis=time), reduce=time)
    with pytest.raises(ValueError, match="matmul: the sizes of .* depend on"):
        rfx.matmul(x, x, reduce=batch)
