"""The cache of recipes. NumPy only, so that it runs under sanitizers."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import rfx
from rfx._backends import NUMPY
from rfx._core import recipes


@pytest.fixture(autouse=True)
def empty_cache():
    recipes._templates.clear()


def runs(*calls):
    """How often a recipe runs for these arguments, one call each."""
    count = []
    cached = recipes.recipe(lambda value: count.append(1) or ("done",))
    assert [cached(value) for value in calls] == [("done",)] * len(calls)
    return len(count)


def batch(lengths, features=2, dtype="f4", name="time", capacity=None):
    lines = rfx.Dim(len(lengths), name="batch")
    time = rfx.Dim(rfx.convert_to_tensor(np.array(lengths, int), dims=[lines]), name=name, capacity=capacity)
    shape = len(lengths), time.get_dim_value(), features
    raw = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    return rfx.convert_to_tensor(raw, dims=[lines, time, rfx.Dim(features, name="feature")])


def check_ops(lengths, features=2, name="time"):
    x = batch(lengths, features, name=name)
    lines, time, feature = x.dims
    rows = [x.raw_tensor[i, :n] for i, n in enumerate(lengths)]
    packed, frames = rfx.pack_padded(x, dims=[lines, time])
    assert packed.to_list() == [row for own in rows for row in own.tolist()]
    padded = rfx.pad_packed(packed * 2, in_dim=frames, dims=[lines, time])
    assert padded.to_list() == [(own * 2).tolist() for own in rows] and padded.dims[1] is time
    total = rfx.reduce_sum(x, axis=time)
    assert total.to_list() == [own.sum(0).tolist() for own in rows] and total.dims == (lines, feature)


SHAPES = [([3, 1], 2), ([1], 1), ([0, 0, 0], 3), ([2, 5, 0, 4], 4), ([], 2)]


def test_other_lengths_shapes_and_static_sizes_hit_and_give_their_own_results():
    check_ops(*SHAPES[0])
    known = len(recipes._templates)
    for shape in SHAPES:
        check_ops(*shape)
    assert len(recipes._templates) == known > 0
    assert runs(*[batch(*shape) for shape in SHAPES]) == 1


def test_a_hit_returns_the_dims_and_arrays_of_its_own_call():
    class Found(NamedTuple):
        label: str
        dims: tuple
        raw: object

    cached = recipes.recipe(lambda x: (Found("x", x.dims[::-1], x.raw_tensor), None, (1, 2)))
    for x in [batch(*shape) for shape in SHAPES]:
        found, *rest = cached(x)
        assert (type(found), found.label, rest) == (Found, "x", [None, (1, 2)]) and found.raw is x.raw_tensor
        assert list(map(id, found.dims)) == list(map(id, x.dims[::-1]))


def different_patterns():
    x, y, free = batch([2, 1]), batch([2, 1]), rfx.Dim(2)

    def wrap(raw):
        return rfx.convert_to_tensor(raw, dims=[free])

    raw = np.zeros(2)
    return {
        "shared dynamic Dim": [(x.dims[1], x.dims[1]), (x.dims[1], y.dims[1])],
        "shared unnamed Dim": [(free, free), (free, rfx.Dim(2))],
        "equal static Dims": [(rfx.Dim(2, name="a"), rfx.Dim(size, name="a")) for size in (2, 3)],
        "names": [x, batch([2, 1], name="other")],
        "kinds": [free, rfx.Dim(rfx.convert_to_tensor(2))],
        "dtypes": [x, batch([2, 1], dtype="f8")],
        "backends": [NUMPY, type(NUMPY)()],
        "capacities": [x, batch([2, 1], capacity=2)],
        "shared array": [(wrap(raw), wrap(raw)), (wrap(raw), wrap(raw.copy()))],
        "options": [True, False, 1, 1.0, 1j, None, "a", "b", (), {}, free],
        "nesting": [((1,), 1), ((1, 1),), (1, (1,)), {"a": 1, "b": 1}, (1, 1)],
    }


@pytest.mark.parametrize("what", different_patterns())
def test_patterns_that_must_differ_do(what):
    calls = different_patterns()[what]
    assert runs(*calls, *calls) == len(calls)


def test_a_hit_does_not_hide_that_static_dims_are_unequal():
    def vector(size):
        return rfx.convert_to_tensor(np.ones(size), dims=[rfx.Dim(size, name="a")])

    assert (vector(2) + vector(2)).to_list() == [2, 2]
    with pytest.raises(ValueError):
        vector(2) + vector(3)


def test_an_error_is_not_cached_and_tells_of_its_own_call():
    for size in (2, 3):
        with pytest.raises(ValueError, match=f"other={size}"):
            rfx.reduce_sum(batch([1]), axis=rfx.Dim(size, name="other"))
    known = len(recipes._templates)
    with pytest.raises(ZeroDivisionError):
        recipes.recipe(lambda: (1 / 0,))()
    assert len(recipes._templates) == known


def test_the_cache_keeps_no_dim_tensor_or_array_alive():
    for _ in ("miss", "hit"):
        x = batch([3, 1])
        packed, frames = rfx.pack_padded(x, dims=x.dims[:2])
        rfx.reduce_sum(x * x, axis=x.dims[1])
        sizes = x.dims[1].dyn_size_ext
        references = list(map(weakref.ref, [x, *x.dims, x.raw_tensor, sizes, sizes.raw_tensor, packed, frames]))
        del x, packed, frames, sizes
        gc.collect()
        assert recipes._templates and [reference() for reference in references] == [None] * len(references)


def test_more_patterns_than_it_holds_leave_the_cache_bounded_and_right():
    cached = recipes.recipe(lambda dim: (dim.name, dim))
    for number in range(2 * recipes.MAX_PATTERNS + 9):
        dim = rfx.Dim(1, name=str(number))
        assert cached(dim) == cached(dim) == (str(number), dim)
        assert 0 < len(recipes._templates) <= recipes.MAX_PATTERNS


def test_several_threads_may_fill_and_empty_the_cache_at_once(monkeypatch):
    monkeypatch.setattr(recipes, "MAX_PATTERNS", 8)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: check_ops(*SHAPES[i % 5], name=f"time{i % 7}"), range(300)))
    assert len(recipes._templates) <= 8 + 4


def test_arguments_without_a_pattern_run_the_recipe_each_time():
    class Special(rfx.Dim):
        pass

    loop = []
    loop.append(loop)
    for value in [(i for i in ()), {1}, Special(2), [rfx.Dim(1) for _ in range(300)], [None] * 5000, loop]:
        assert runs(value, value) == 2
    assert not recipes._templates


def test_ops_take_arguments_without_a_pattern():
    x = batch([2, 1], 1)
    assert rfx.reduce_sum(x, axis=set(x.dims)).to_list() == 3
    assert rfx.pack_padded(x, dims=(dim for dim in x.dims))[0].to_list() == [0, 1, 2]
    packed, _ = rfx.pack_padded({str(i): x + i for i in range(300)}, dims=x.dims)
    assert [y.to_list() for y in packed.values()] == [[i, i + 1, i + 2] for i in range(300)]


def test_results_are_the_same_without_the_c_module(monkeypatch):
    monkeypatch.setattr(recipes, "_pattern", None)
    for shape in SHAPES:
        check_ops(*shape)
    assert runs(1, 1) == 2 and not recipes._templates
