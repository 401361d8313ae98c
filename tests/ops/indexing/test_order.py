import math
import pickle

import numpy as np
import pytest
import torch

import rfx
from tests.support import oracle
from tests.support.oracle import check, minus, positions
from tests.support.strategies import in_every_mode


def values_to_order(draw, axes):
    """Distinct floats, whose gradient is checked, or few values with many ties."""
    dtype = draw.one_of(["float64", "float32", "float64", "int64", "bfloat16", "uint8", "bool", "uint64", "float16"])
    if dtype == "float64":
        return draw.ref(axes)
    pool = [math.nan, -math.inf, math.inf, 1.0, 0.0, -0.0] if "float" in dtype else [0, 1]
    pool += {"int64": [-(2**63), 2**63 - 1], "uint64": [2**64 - 1], "uint8": [255]}.get(dtype, [])
    return draw.ref(axes, dtype, lambda at: pool[draw.random.integers(len(pool))])


def ranked(x, where, descending):
    return sorted(where, key=lambda p: (True, 0) if x(p) != x(p) else (False, x(p)), reverse=descending)


@in_every_mode
def test_top_k_finds_the_largest_valid_values_and_ties_go_to_the_first(mode, draw):
    x = values_to_order(draw, draw.order(draw.axes(high=3)))
    over, k = draw.removable(x.axes), draw.one_of([2, 1, 5, 0])
    kept, split = minus(x.axes, over), min(x.axes.index(axis) for axis in over)
    top = oracle.axis_of("top", kept, lambda at: min(k, len(positions(over, at))))
    order = (*x.axes[:split], top, *minus(x.axes[split:], over))

    def run(d, x):
        values, indices, _ = rfx.top_k(x, axis=d(over), k=k)
        assert [index.sparse_dim for index in indices] == d(over)
        return [y.copy_masked(0) for y in (values, *indices)]

    def plain(x):
        def best(at):
            return ranked(x, positions(over, {axis.name: at[axis.name] for axis in kept}), True)[at["top"]]

        found = [oracle.ref(order, "int64", lambda at, axis=axis: best(at)[axis.name], 0) for axis in over]
        return [oracle.ref(order, x.dtype, lambda at: x(best(at)), 0), *found]

    check(mode, run, plain, x, loose=["top"])


@in_every_mode
def test_sort_is_stable_and_nan_is_largest(mode, draw):
    x, descending = values_to_order(draw, draw.order(draw.axes(high=3))), draw.flag()
    axis = draw.one_of(axis for axis in x.axes if not any(axis in other.deps for other in x.axes))

    def plain(x):
        def source(at):
            return ranked(x, positions([axis], at), descending)[at[axis.name]]

        values = oracle.ref(x.axes, x.dtype, lambda at: x(source(at)), 0)
        return values, oracle.ref(x.axes, "int64", lambda at: source(at)[axis.name], 0)

    check(mode, lambda d, x: [y.copy_masked(0) for y in rfx.sort(x, axis=d(axis), descending=descending)], plain, x)


def test_top_k_and_sort_are_torchs_on_each_sequence_alone(eager):
    rows = [np.random.default_rng(n).standard_normal((n, 3)).astype(np.float32) for n in (200, 0, 3, 41)]
    x = rfx.from_list([eager.array(row) for row in rows]).copy_masked(math.inf)
    for k in (5, 40):
        values, indices, dim = rfx.top_k(x, axis=x.dim("time"), k=k)
        expected = [torch.tensor(row).topk(min(k, len(row)), 0) for row in rows]
        assert (values.to_list(), indices.to_list()) == tuple([[y[i].tolist() for y in expected] for i in (0, 1)])
        assert dim.capacity == k and indices.sparse_dim is x.dim("time")
    expected = [torch.tensor(row).sort(0) for row in rows]
    assert [y.to_list() for y in rfx.sort(x, axis=x.dim("time"))] == [[y[i].tolist() for y in expected] for i in (0, 1)]


def test_the_padding_loses_to_minus_infinity_between_hypotheses(array):
    x = rfx.from_padded(array(np.array([[-math.inf, 9], [-math.inf, -math.inf]])), [1, 2])
    _, (hyp, step), _ = rfx.top_k(x, axis=x.dims, k=4)
    assert (hyp.to_list(), step.to_list()) == ([0, 1, 1], [0, 0, 1])


def test_argmin_is_the_first_smallest_and_nan_wins(array):
    x = rfx.from_padded(array(np.array([[2, -1, -1], [1, math.nan, 0], [5, -9, -9], [-9, -9, -9]])), [3, 3, 1, 0])
    assert rfx.reduce_argmin(x, axis=x.dim("time")).to_list() == [1, 1, 0, 0]
    for dtype in ("int8", "uint8", "uint64", "bool"):
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        x = rfx.from_padded(array(np.array([[high, low, low], [high, low, low]], dtype)), [3, 1])
        found = rfx.reduce_argmin(x, axis=x.dim("time"))
        assert found.to_list() == [1, 0] and found.sparse_dim is x.dim("time")


def test_bad_arguments_are_refused(array):
    x = rfx.from_padded(array(np.ones((2, 3), np.float32)), [3, 2])
    batch, time = x.dims
    for error, message, call in [
        (ValueError, "top_k: k is -1", lambda: rfx.top_k(x, axis=time, k=-1)),
        (TypeError, "top_k: k must be an int", lambda: rfx.top_k(x, axis=time, k=0.5)),
        (ValueError, "top_k: axis is empty", lambda: rfx.top_k(x, axis=[], k=1)),
        (ValueError, "top_k: the sizes of .* depend on", lambda: rfx.top_k(x, axis=batch, k=1)),
        (ValueError, "sort: the sizes of .* depend on", lambda: rfx.sort(x, axis=batch)),
        (TypeError, "sort: complex64 values have no order", lambda: rfx.sort(x * 1j, axis=time)),
        (TypeError, "sort: expected a Dim", lambda: rfx.sort(x, axis=[batch, time])),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("names", [("a", "b"), ("feature1", "feature2"), (None, None)])
def test_what_ops_make_of_two_static_axes_stays_two_axes(array, names):
    a, b = [rfx.convert_to_tensor(array([1.0, 2.0, 4.0]), dims=[rfx.Dim(3, name=name)]) for name in names]
    for cut in (
        lambda x: rfx.top_k(x, axis=x.dims[0], k=2)[0],
        lambda x: rfx.slice(x, axis=x.dims[0], start=1)[0],
        lambda x: rfx.window(x, axis=x.dims[0], size=rfx.Dim(2, name="frame"))[0],
        lambda x: rfx.pad(x, axis=x.dims[0], left=1)[0],
        lambda x: rfx.repeat(x, axis=x.dims[0], repeats=2)[0],
        lambda x: rfx.concat((x, x.dims[0]), (x, x.dims[0]))[0],
    ):
        assert cut(a).dims[0] != cut(b).dims[0]
    best, others = [rfx.top_k(x, axis=x.dims[0], k=2, name=name)[0] for x, name in ((a, "p"), (b * 10, "q"))]
    assert rfx.combine(best, "+", others, allow_broadcast_all_sources=True).to_list() == [[44, 24], [42, 22]]


@pytest.mark.parametrize("other", [rfx.Dim(3, name="b"), rfx.Dim(4, name="a")], ids=repr)
@pytest.mark.parametrize("passed", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x))], ids=["itself", "stored"])
def test_the_best_of_two_different_axes_are_not_paired_by_rank(array, other, passed):
    def best(dim, **options):
        x = rfx.convert_to_tensor(array(np.arange(dim.dimension)), dims=[dim])
        return passed(rfx.top_k(x, axis=dim, k=2, **options)[0])

    a = rfx.Dim(3, name="a")
    assert (best(a) + best(a)).to_list() == [4, 2]  # this fills the cache of recipes
    for call in (lambda x, y: x + y, lambda x, y: rfx.matmul(x, y, reduce=[])):
        with pytest.raises(ValueError, match="two different Dims share the name 'top'"):
            call(best(a), best(other))
    assert len((best(a, name="top") + best(other, name="top")).dims) == 1


@pytest.mark.again
def test_the_best_of_two_axes_stay_apart_in_a_compiled_function():
    import torch

    import rfx_torch

    a, b = [rfx.convert_to_tensor(torch.ones(3), dims=[rfx.Dim(3, name=name)]) for name in "ab"]
    best = rfx_torch.compile(lambda x: rfx.top_k(x, axis=x.dims[0], k=2)[2], backend="eager")
    assert best(a) == rfx.top_k(a, axis=a.dims[0], k=2)[2] != best(b)


def test_the_steps_of_a_search_take_turns_with_two_dims():
    beams, vocab = [rfx.Dim(1, name="beam")], rfx.Dim(5, name="vocab")
    for _ in range(4):
        scores = rfx.convert_to_tensor(np.zeros((beams[-1].dimension, 5)), dims=[beams[-1], vocab])
        beams.append(rfx.top_k(scores, axis=scores.dims, k=3)[2])
    assert beams[1:3] == beams[3:]
