import numpy as np
import pytest

import rfx
from tests import oracle
from tests.oracle import check, minus
from tests.strategies import in_every_mode


@in_every_mode
def test_apply_folds_the_other_dims_into_one_axis(mode, draw):
    x = draw.ref(draw.order(draw.axes()))
    inner = draw.removable(x.axes) if draw.flag() else ()

    def run(d, x):
        return rfx.apply(lambda rows: rows * rows, x, in_dims=d(inner), out_dims=d(inner)).copy_masked(0)

    check(mode, run, lambda x: oracle.ref(minus(x.axes, inner) + inner, x.dtype, lambda at: x(at) * x(at)), x)


def test_fn_is_called_once_and_sees_zeros_in_the_padding_of_in_dims(array):
    x, seen = rfx.from_padded(array([[1.0, 2, 3], [4, np.nan, np.nan]]), [3, 1]), []
    y = rfx.apply(lambda rows: seen.append(np.asarray(rows).tolist()) or rows[:, 2], x, in_dims=[x.dim("time")])
    assert seen == [[[1, 2, 3], [4, 0, 0]]] and y.to_list() == [3, 0]


@pytest.mark.parametrize("lengths", [[2, 0], [0, 1], [0, 0]])
def test_padding_never_reaches_the_gradient_of_a_weight_inside_fn(differentiable, lengths):
    raw = np.where(np.arange(2) < np.array(lengths)[:, None], 2.0, np.nan)

    def run(raw, lengths, weight):
        y = rfx.apply(lambda rows: weight / rows, rfx.from_padded(raw, lengths))
        return [rfx.reduce_sum(y, axis=y.dims).raw_tensor]

    _, (_, gradient) = differentiable.run_with_gradients(run, [raw, np.array(lengths), np.array(3.0)])
    assert gradient == pytest.approx(sum(lengths) / 2 * (np.sin(0.3) + 0.25))


def test_wild_integers_in_the_padding_never_reach_fn(array):
    ids, table = rfx.from_padded(array([[2, 1], [0, 10**9]]), [2, 1]), np.array([[0, 1], [2, 3], [4, 5]])
    y = rfx.apply(lambda rows: array(table[np.asarray(rows)]), ids, out_dims=[rfx.Dim(2)])
    assert y.to_list() == [[[4, 5], [2, 3]], [[0, 1]]]


def test_apply_checks_what_comes_back(array):
    x = rfx.from_padded(array(np.ones((2, 3, 4))), [3, 1])
    batch, time, feature = x.dims
    for fn in (lambda rows: rows[:, :3], lambda rows: rows[:5], lambda rows: rows[:, 0]):
        with pytest.raises(ValueError, match=r"apply: fn returned the shape .* needs \(6, 4\)"):
            rfx.apply(fn, x, in_dims=[feature], out_dims=[feature])
    with pytest.raises(TypeError, match="apply: the result of fn"):
        rfx.apply(lambda rows: (rows, rows), x)
    with pytest.raises(ValueError, match="apply: the sizes of .* depend on"):
        rfx.apply(lambda rows: rows[:, 0], x, in_dims=[batch])
