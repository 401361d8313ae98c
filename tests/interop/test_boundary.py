"""What crosses a compile boundary, on both frameworks alike."""

import collections
import dataclasses
import gc
import threading
import weakref

import numpy as np
import pytest

import rfx
from tests.compiled.compilers import Compiler, assert_same, encoder

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class State:
    x: rfx.Tensor
    time: rfx.Dim


@pytest.fixture(params=[pytest.param("torch", marks=pytest.mark.dynamo), pytest.param("tf", marks=pytest.mark.tf)])
def compiler(request):
    return Compiler(request.param)


def test_one_graph_serves_every_batch_size_width_and_lengths(compiler):
    compiled = compiler(encoder)
    for lengths, width in [([3, 1, 2], 3), ([4, 1], 5), ([2, 2, 1, 0], 7), ([0, 0], 2)]:  # at first all sizes are 3
        x = compiler.batch(lengths, width)
        assert_same(compiled(x), encoder(x))
    assert compiler.graphs == 1


def test_a_dim_that_goes_in_and_comes_out_is_the_callers_own(compiler):
    x, unnamed = compiler.batch([2, 3]), rfx.Dim(4)
    y, *dims = compiler(lambda x, other: (x + 1, *x.dims, other))(x, unnamed)
    assert all(a is b for a, b in zip((*y.dims, *dims), (*x.dims, *x.dims, unnamed), strict=True))
    assert y.feature_dim is x.feature_dim


def test_new_dims_are_shared_between_results_and_new_for_each_call(compiler):
    def select(x):
        picked, picks = rfx.masked_select(x, mask=rfx.range_over_dim(x.dims[1]) != 1, dims=[x.dims[1]])
        return picked, picked * 2, picks

    x, compiled = compiler.batch([3, 1, 4]), compiler(select)
    (a, b, picks), again = compiled(x), compiled(x)[2]
    assert a.dims[1] is b.dims[1] is picks and picks != again
    assert picks.dyn_size_ext.dims[0] is x.dims[0]
    assert (picks.dyn_size_ext.to_list(), picks.get_dim_value(), picks.capacity) == ([2, 1, 3], 3, None)


def test_another_pattern_of_shared_dims_gets_its_own_graph(compiler):
    compiled = compiler(lambda a, b: a * (1 if a.dims[1] == b.dims[1] else 2))
    x = compiler.batch([2, 3], features=1)
    y = compiler.batch([2, 3], features=1, batch=x.dims[0])
    assert [compiled(x, other).to_list()[0][1] for other in (y, x, y, x)] == [[2.0], [1.0], [2.0], [1.0]]
    assert compiler.graphs == 2


def test_equal_static_dims_count_as_one_however_many_objects_they_are(compiler):
    compiled = compiler(lambda x, feature: rfx.reduce_sum(x, axis=feature))
    x = compiler.batch([2, 2])
    assert compiled(x, x.dims[2]).to_list() == compiled(x, rfx.Dim(3, name="feature")).to_list() == [[3, 12], [21, 30]]
    assert compiler.graphs == 1


def test_dims_cross_without_a_tensor(compiler):
    def unpack(packed, time):
        padded = rfx.pad_packed(packed, in_dim=packed.dims[0], dims=[*time.dyn_size_ext.dims, time])
        return padded, rfx.slice(padded, axis=time, start=1)[1], rfx.reduce_argmax(padded, axis=time)

    compiled = compiler(unpack)
    for lengths, width in [([2, 3], 4), ([1, 5, 2], 6)]:
        x = compiler.batch(lengths, width)
        padded, rest, best = compiled(rfx.pack_padded(x, dims=x.dims[:2])[0], x.dims[1])
        assert padded.to_list() == x.to_list() and padded.raw_tensor.shape[1] == width
        assert (rest.dyn_size_ext.to_list(), rest.capacity) == ([n - 1 for n in lengths], width - 1)
        assert best.sparse_dim is x.dims[1]
    assert compiler.graphs == 1


def test_nested_lengths_cross(compiler):
    batch = rfx.Dim(2, name="batch")
    hyps = rfx.Dim(rfx.convert_to_tensor([2, 1], dims=[batch]), name="hyps")
    time = rfx.Dim(rfx.convert_to_tensor([[2, 1], [3, -99]], dims=[batch, hyps], dtype="int32"), name="time")
    x = rfx.convert_to_tensor(np.arange(12).reshape(2, 2, 3), dims=[batch, hyps, time], name="beams")
    packed = compiler(lambda x: rfx.pack_padded(x, dims=x.dims[1:])[0])(x)
    assert (packed.to_list(), packed.name) == ([[0, 1, 3], [6, 7, 8]], "beams")
    assert compiler.mode.backend == packed._backend.name


def test_nests_keywords_and_other_values_cross(compiler):
    def fn(pair, /, state, *, table, scale, raw, nothing=None):
        y = pair.first * scale + rfx.convert_to_tensor(raw) + table["list"][0]
        return Pair(y, nothing), State(y, state.time), collections.OrderedDict(raw=raw * 2, dims=[pair.second])

    x, raw = compiler.batch([2, 2], features=1), compiler.mode.array(np.float32(0.5))
    table = collections.defaultdict(list, list=[x, "text"])
    pair, state, ordered = compiler(fn)(Pair(x, x.dims[0]), state=State(x, x.dims[1]), table=table, scale=2, raw=raw)
    assert (type(pair), type(state), type(ordered)) == (Pair, State, collections.OrderedDict)
    assert pair.first.to_list() == state.x.to_list() == [[[0.5], [3.5]], [[6.5], [9.5]]] and pair.second is None
    assert state.time is x.dims[1] and ordered["dims"] == [x.dims[0]] and float(ordered["raw"]) == 1


@pytest.mark.parametrize("capacity", [None, 9])
def test_a_packing_crosses_in_both_directions(compiler, capacity):
    plan = compiler(lambda x: rfx.Packing(x.dims[:2], mask=rfx.range_over_dim(x.dims[1]) != 1, capacity=capacity))
    use = compiler(lambda packing, packed: (packing.pad(packed), packing.position_ids))
    x = compiler.batch([3, 2], features=1)
    packing = plan(x)
    padded, positions = use(packing, packing.pack(x))
    assert padded.to_list() == [[[0], [0], [2]], [[3], [0]]] and padded.dims == x.dims
    assert positions.to_list() == [0, 1, 0] and positions.dims[0] is packing.dim
    unmasked = rfx.Packing(x.dims[:2], capacity=capacity)
    assert use(unmasked, unmasked.pack(x))[0].to_list() == x.to_list()


def test_meta_passes_through_fresh_without_another_graph(compiler):
    compiled = compiler(lambda _, batch: (rfx.pack_padded(batch, dims=batch["x"].dims[:2])[0], rfx.TensorDict(batch)))
    for meta in [{"epoch": 1, "tags": ["a", "b"]}, {"epoch": 2, "other": 0.5}, {}]:
        batch = rfx.TensorDict({"x": compiler.batch([2, 3])}, meta=meta)
        results = compiled(rfx.TensorDict(meta={"epoch": -1}), batch)
        assert [dict(result.meta) for result in results] == [meta, meta]
    assert compiler.graphs == 1


def test_meta_cannot_be_read_inside_but_can_be_made_there(compiler):
    batch = rfx.TensorDict({"x": compiler.batch([2, 3])}, meta={"epoch": 1})
    with pytest.raises(TypeError, match="meta changes with each batch.*Pass the value"):
        compiler(lambda batch: batch["x"] * batch.meta.get("epoch", 0))(batch)
    made = compiler(lambda batch: rfx.TensorDict(batch, meta={"time": batch["x"].dims[1]}))(batch)
    assert made.meta["time"] is batch["x"].dims[1]


CAPTURES = {
    "as an axis": lambda x, outer: rfx.reduce_sum(x, axis=outer.dims[1]),
    "in a comparison": lambda x, outer: x if x.dims[1] == outer.dims[1] else -x,
    "for a mask": lambda x, outer: rfx.sequence_mask(outer.dims[1]).raw_tensor,
    "for its sizes": lambda x, outer: outer.dims[1].dyn_size_ext.raw_tensor,
    "for its extent": lambda x, outer: x * outer.dims[0].get_dim_value(),
    "in a Tensor": lambda x, outer: x + outer,
    "as the result": lambda x, outer: outer.dims[1],
}


@pytest.mark.parametrize("use", CAPTURES)
def test_a_captured_dynamic_dim_is_refused(compiler, use):
    x, fn = compiler.batch([2, 3]), CAPTURES[use]
    with pytest.raises(ValueError, match="captured from outside the compiled function. Pass it as an argument"):
        compiler(lambda y: fn(y, x))(x)
    assert rfx.reduce_sum(x, axis=x.dims).to_list() == 132  # and outside, the Dims work as before


def test_static_dims_and_their_tensors_may_be_captured(compiler):
    feature, unnamed = rfx.Dim(3, name="feature"), rfx.Dim(2)
    weights = rfx.convert_to_tensor(compiler.mode.array(np.float32([1, 0, 1])), dims=[feature])
    x = compiler.batch([2, 2])
    y = compiler(lambda x: rfx.apply(lambda rows: rows[:, 1:], x * weights, in_dims=[feature], out_dims=[unnamed]))(x)
    assert y.to_list() == [[[0, 2], [0, 5]], [[0, 8], [0, 11]]] and y.dims[2] is unnamed


def test_an_unnamed_static_dim_that_is_both_captured_and_passed_is_refused(compiler):
    dim = rfx.Dim(2)
    with pytest.raises(ValueError, match="unnamed Dim.*Give it a name"):
        compiler(lambda x: x if dim in x.dims else -x)(rfx.convert_to_tensor([1, 2], dims=[dim]))


def test_tracing_does_not_affect_dims_in_other_threads():
    from rfx._core.dim import scope

    x, sums = rfx.from_list([[1, 2], [3]]), []
    thread = threading.Thread(target=lambda: sums.append(rfx.reduce_sum(x, axis=x.dims).to_list()))
    scope.current = "tracing"
    try:
        thread.start()
        thread.join()
    finally:
        scope.current = None
    assert sums == [6]


def test_an_ops_own_error_reaches_the_caller(compiler):
    with pytest.raises(ValueError, match="reduce_sum: the sizes of .* depend on"):
        compiler(lambda x: rfx.reduce_sum(x, axis=x.dims[0]))(compiler.batch([2, 3]))


def test_compiled_functions_call_each_other(compiler):
    inner, x = compiler(encoder), compiler.batch([2, 3])
    assert_same(compiler(lambda x: inner(inner(x)[0]))(x), encoder(encoder(x)[0]))


def test_gradients_flow_through_and_are_zero_in_the_padding(compiler):
    compiled = compiler(encoder)
    x = np.float32([[[1], [2]], [[3], [np.nan]]])

    def gradient(fn):
        return compiler.mode.run_with_gradients(lambda raw: [fn(rfx.from_padded(raw, [2, 1]))[1].raw_tensor], [x])[1][0]

    np.testing.assert_allclose(gradient(compiled), gradient(encoder), rtol=1e-6, equal_nan=False)
    assert gradient(compiled)[1, 1] == 0 and gradient(compiled)[1, 0] != 0


def test_overflow_is_an_error(compiler):
    compiled = compiler(lambda x: rfx.pack_padded(x, dims=x.dims[:2], capacity=4)[0])
    assert compiled(compiler.batch([2, 1])).raw_tensor.shape == (4, 3)
    with pytest.raises(Exception, match="pack_padded: a size of .*packed.* is negative or above its capacity"):
        compiled(compiler.batch([2, 3]))


def test_no_batch_is_kept_alive(compiler):
    compiled = compiler(encoder)
    x = compiler.batch([2, 3])
    results = compiled(x)
    alive = [weakref.ref(item) for item in (x, x.dims[1], results[2].dims[0])]
    del x, results
    gc.collect()
    assert [ref() for ref in alive] == [None] * 3


@pytest.mark.tf
def test_a_tensor_of_the_other_framework_is_refused(compiler):
    other = Compiler("tf" if compiler.backend == "torch" else "torch")
    with pytest.raises(TypeError, match="arrays do not mix"):
        compiler(encoder)(other.batch([2, 3]))
