import numpy as np
import pytest

import rfx
from tests.support import modes, oracle
from tests.support.oracle import check, minus
from tests.support.strategies import in_every_mode


@in_every_mode
def test_apply_folds_the_other_dims_into_one_axis(mode, draw):
    x = draw.ref(draw.order(draw.axes()))
    inner = draw.removable(x.axes) if draw.flag() else ()
    padded = draw.flag()

    def run(d, x):
        dims = d(inner)
        nested = any(dep in dims for dim in x.dims for dep in dim._deps)
        pad_value = 0 if padded or nested or (dims and (mode.traced or mode.backend == "jax")) else None
        return rfx.apply(lambda rows: rows * rows, x, in_dims=dims, out_dims=dims, pad_value=pad_value).copy_masked(0)

    check(mode, run, lambda x: oracle.ref(minus(x.axes, inner) + inner, x.dtype, lambda at: x(at) * x(at)), x)


def test_with_a_pad_value_fn_is_called_once_and_sees_it(array):
    x, seen = rfx.from_padded(array([[1.0, 2, 3], [4, np.nan, np.nan]]), [3, 1]), []
    y = rfx.apply(lambda rows: seen.append(np.asarray(rows).tolist()) or rows[:, 2], x, in_dims=x.dims[1], pad_value=0)
    assert seen == [[[1, 2, 3], [4, 0, 0]]] and y.to_list() == [3, 0]


@pytest.mark.parametrize("time_major", [False, True])
def test_fn_gets_the_valid_rows_alone_in_one_call(eager, time_major):
    x, seen = rfx.from_padded(eager.array([[[1.0, 2], [3, 4]], [[5, 6], [np.nan] * 2]]), [2, 1]), []
    batch, time, feature = x.dims
    x = x.copy_transpose([time, batch, feature]) if time_major else x
    for in_dims in ([feature], []):
        y = rfx.apply(
            lambda rows: seen.append(eager.numpy(rows).tolist()) or -rows, x, in_dims=in_dims, out_dims=in_dims
        )
        assert y.copy_transpose([batch, time, feature]).to_list() == [[[-1, -2], [-3, -4]], [[-5, -6]]]
    rows = [[1, 2], [5, 6], [3, 4]] if time_major else [[1, 2], [3, 4], [5, 6]]
    assert seen == [rows, sum(rows, [])]


def test_the_unused_tail_of_a_capacity_is_not_shown(array):
    x, seen = rfx.from_padded(array([[1.0, 2], [3, 9]]), [2, 1]), []
    packed, rows = rfx.pack_padded(x, dims=x.dims, capacity=7)
    for in_dims in ([], [rows]):
        y = rfx.apply(
            lambda raw: seen.append(np.asarray(raw).tolist()) or raw, packed, in_dims=in_dims, out_dims=in_dims
        )
        assert y.to_list() == [1, 2, 3] and y.dims == (rows,)
    assert seen == [[1, 2, 3], [[1, 2, 3]]]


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
    for fn in (lambda rows: rows[:, :3], lambda rows: rows[:3], lambda rows: rows[:, 0]):
        with pytest.raises(ValueError, match=r"apply: fn returned the shape .* needs \(4, 4\)"):
            rfx.apply(fn, x, in_dims=[feature], out_dims=[feature])
    with pytest.raises(TypeError, match="apply: the result of fn"):
        rfx.apply(lambda rows: {0: rows}, x)
    with pytest.raises(ValueError, match="apply: the sizes of .* depend on"):
        rfx.apply(lambda rows: rows[:, 0], x, in_dims=[batch])


@pytest.mark.parametrize("capacity", [None, 5])
def test_nan_in_the_gradient_of_padding_never_reaches_a_weight(mode, capacity):
    def run(raw, weight, lengths):
        x = rfx.from_padded(raw, lengths)
        x = rfx.pack_padded(x, dims=x.dims, capacity=capacity)[0] if capacity else x
        y = rfx.apply(lambda rows: weight * rows, x)
        return [y.raw_tensor * rfx.where(y == y, 1.0, 1.0).copy_masked(np.nan).raw_tensor]  # a careless raw kernel

    raw, lengths = np.array([[1, 2], [3, np.nan]], np.float32), np.array([2, 1])
    if not mode.differentiable:
        assert np.nansum(mode.run(run, [raw, np.float32(2), lengths])) == 12
        return
    _, (of_raw, of_weight) = mode.run_with_gradients(run, [raw, np.float32(2), lengths])
    seeds = modes.weights((3,)) if capacity else modes.weights((2, 2)).ravel()[:3]
    assert of_weight == pytest.approx(seeds @ [1, 2, 3], 1e-5) and of_raw[1, 1] == 0


@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize("lengths", [None, [2]])
def test_fn_may_overwrite_its_argument(records, lengths):
    import torch

    raw = torch.tensor([[-1.0, 2.0]], requires_grad=records)
    x = rfx.from_padded(raw, lengths) if lengths else rfx.convert_to_tensor(raw, dims=[rfx.Dim(1), rfx.Dim(2)])
    with torch.set_grad_enabled(records):
        assert (x + rfx.apply(torch.nn.ReLU(inplace=True), x)).to_list() == [[-1, 4]]
    assert raw.tolist() == [[-1, 2]]


def test_fn_may_overwrite_a_numpy_argument():
    x = rfx.from_list([[-1.0, 2.0]])
    assert (x + rfx.apply(lambda rows: np.maximum(rows, 0, out=rows), x)).to_list() == [[-1, 4]]


def _halved(time):
    return rfx.derive_dim(time, lambda n: (n + 1) // 2)


def test_pad_value_keeps_padding_out_of_a_maximum(eager):
    def pool(rows):
        return eager.array(eager.numpy(rows).reshape(-1, 2, 2).max(2))

    x = rfx.from_padded(eager.array([[-5, -6, -7, np.nan]]), [3])
    time = x.dim("time")
    assert rfx.apply(pool, x, in_dims=[time], out_dims=[_halved(time)], pad_value=-np.inf).to_list() == [[-5, -7]]


@pytest.mark.parametrize("pad_value", [None, 0])
def test_a_result_that_is_wider_than_its_dim_is_refused(array, pad_value):
    x = rfx.from_padded(array(np.ones((2, 8))), [8, 8])
    with pytest.raises(ValueError, match=r"apply: fn returned the shape \(2, 8\).* needs \(2, 4\).*conv_dim"):
        rfx.apply(
            lambda rows: rows,
            x,
            in_dims=x.dims[1],
            out_dims=rfx.conv_dim(x.dims[1], size=1, step=2),
            pad_value=pad_value,
        )


@pytest.mark.parametrize("mode", modes.params(modes.TRACED))
def test_a_traced_result_is_not_cut_either(mode):
    def run(raw, lengths):
        x = rfx.from_padded(raw, lengths)
        return [rfx.apply(lambda rows: rows, x, in_dims=x.dims[1], out_dims=_halved(x.dims[1]), pad_value=0).raw_tensor]

    with pytest.raises(Exception, match="apply: fn returned|Input to reshape"):  # whichever the graph runs first
        mode.run(run, [np.ones((2, 8)), np.array([3, 1])])


def test_a_result_that_is_too_narrow_is_refused(array):
    x = rfx.from_padded(array(np.ones((1, 4))), [4])
    with pytest.raises(ValueError, match=r"apply: fn returned the shape \(1, 1\).* \(1, 2\). Check their sizes"):
        rfx.apply(lambda rows: rows[:, :1], x, in_dims=x.dims[1], out_dims=_halved(x.dims[1]))


def test_a_mask_travels_with_its_data_and_several_results_come_back(differentiable):
    def run(raw, lengths, scale):
        x = rfx.from_padded(raw, lengths)
        batch, time = x.dims
        inputs = (x, rfx.sequence_mask(time, like=x), rfx.convert_to_tensor(scale))

        def fn(rows, mask, scale):
            return rows * scale[:, None], mask[:, 2], rows[:, 2]

        results = rfx.apply(
            fn, inputs, in_dims=([time], [time], []), out_dims=([time], [], []), pad_value=(7, False, 0)
        )
        return [y.copy_masked(0).raw_tensor for y in results]

    inputs = [np.array([[1.0, 2, 3], [4, np.nan, np.nan]]), np.array([3, 1]), np.array(2.0)]
    results, (_, gradient) = differentiable.run_with_gradients(run, inputs)
    assert [y.tolist() for y in results] == [[[2, 4, 6], [8, 0, 0]], [True, False], [3, 7]]
    assert gradient == pytest.approx(np.nansum(modes.weights((2, 3)) * inputs[0]))


def test_rows_of_padding_repeat_the_same_row_of_every_input(array):
    ids, seen = rfx.from_padded(array([[9, 9], [3, 9]]), [0, 1]), []
    rfx.apply(lambda *rows: seen.extend(np.asarray(row).tolist() for row in rows) or rows, (ids, ids / 2), pad_value=0)
    assert seen == [[3] * 4, [1.5] * 4]


def test_rows_of_padding_repeat_a_valid_row_where_no_gradient_is_recorded_too():
    import torch

    x = rfx.from_padded(torch.tensor([[[0.0, 1], [1, 0]], [[0, 1], [np.nan, -1]]]), [2, 1])
    with torch.no_grad():
        y = rfx.apply(lambda rows: torch.multinomial(rows, 1)[:, 0], x, in_dims=x.dims[2], pad_value=0)
    assert y.to_list() == [[1, 0], [1]]


def test_one_pad_value_for_all_leaves_a_mask_false(array):
    x, seen = rfx.from_padded(array([[1.0, 2]]), [1]), []
    inputs, time = (x, rfx.sequence_mask(x.dims, like=x)), x.dims[1:]
    rfx.apply(
        lambda *rows: seen.extend(rows) or rows[0], inputs, in_dims=(time, time), out_dims=time, pad_value=-np.inf
    )
    assert [np.asarray(rows).tolist() for rows in seen] == [[[1, -np.inf]], [[True, False]]]


def test_tuples_that_do_not_match_are_refused(array):
    x = rfx.from_padded(array(np.ones((2, 3))), [3, 1])
    time = x.dim("time")
    for error, message, call in [
        (TypeError, "needs a list of Dims for each", lambda: rfx.apply(max, (x, x), in_dims=[time])),
        (ValueError, "in_dims has 1 lists", lambda: rfx.apply(max, (x, x), in_dims=[[time]])),
        (ValueError, "another has it too", lambda: rfx.apply(max, (x, x), in_dims=([time], []))),
        (ValueError, "pad_value has 1 entries", lambda: rfx.apply(max, (x, x), pad_value=[1])),
        (ValueError, "Pass only one", lambda: rfx.apply(max, x, pad_value=0, per_sequence=True)),
        (TypeError, "fn returned 2 results", lambda: rfx.apply(lambda r: (r, r), x, in_dims=[time], out_dims=[time])),
        (TypeError, "fn returned 1 results", lambda: rfx.apply(lambda r: r, x, out_dims=([], []))),
    ]:
        with pytest.raises(error, match=f"apply: .*{message}"):
            call()
